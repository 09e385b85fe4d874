"""Which tree answers a query exactly, and what it costs."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raybp import tuning
from raybp._numba.arithmetic import LINEAR_SPREAD
from raybp.arrays import NO_IDS, Flags, Ints
from raybp.display import duration_text, size_text
from raybp.errors import InputError, TooLargeError
from raybp.graph.relevance import Focus, focus_on, whole_model
from raybp.methods.junction_tree.cliques import junction_layout
from raybp.methods.junction_tree.layout import TreeLayout, forest_layout, split_tree
from raybp.methods.junction_tree.part import Extra, stacked_offsets
from raybp.methods.tasks import Task
from raybp.model import FrozenModel
from raybp.model.base import as_name_list
from raybp.model.query import Query
from raybp.runtime.run import Session

_LARGEST_CLIQUE = 2.0**52  # Past this, counts of work would overflow.


@dataclass(frozen=True, eq=False)
class TreePlan:
    """With `sliced` variables the tree is run once for each of their joint states, on `copies` workers.

    Each of those then runs `lanes` slices at a time, and shares its threads out among them.
    """

    model: FrozenModel
    method: str
    key: Hashable
    layout: TreeLayout
    owners: Ints
    shards: int
    extras: list[Extra]
    distributes: bool
    frees_messages: bool
    threads: int
    sliced: tuple[int, ...] = ()
    copies: int = 1
    lanes: int = 1

    @property
    def slices(self) -> int:
        return math.prod(self.model.cardinalities[list(self.sliced)].tolist())

    @property
    def work(self) -> float:
        return float(self.layout.node_work.sum()) * (3 if self.distributes else 1) * self.slices

    @cached_property
    def seconds(self) -> float:
        work, passes = self.layout.node_work, 2 if self.distributes else 1
        if work.sum() > tuning.TREE_WORK_FOR_THREADS:
            work = work * np.where(self._in_logs(), tuning.SLOWDOWN_IN_LOGS, 1)
        spared = tuning.THREADED_SHARE * (1 - 1 / max(self.threads // self.lanes, 1))
        products = float(work.sum() - spared * work[work > tuning.TREE_WORK_FOR_THREADS].sum()) * (
            2 * passes - 1
        )
        messages = float(self.layout.message_sizes.sum()) * passes
        one = products * tuning.TREE_SECONDS_PER_WORK + messages * tuning.TREE_SECONDS_PER_MESSAGE_ENTRY
        one += tuning.SECONDS_PER_SLICE * self.lanes if self.sliced else 0.0
        return (
            one * -(-self.slices // (self.copies * self.lanes)) + self.memory * tuning.TREE_SECONDS_PER_BYTE
        )

    @cached_property
    def memory(self) -> float:
        """Bytes on the fullest shard."""
        layout, owners, sizes = self.layout, self.owners, self.layout.message_sizes
        above = owners[layout.parents]
        cut = (above != owners) & (layout.parents >= 0)
        # A message between shards is also packed, and held in transit.
        entries = 3 * (
            np.bincount(owners[cut], sizes[cut], self.shards)
            + np.bincount(above[cut], sizes[cut], self.shards)
        )
        if self.frees_messages and sizes.sum() < _LARGEST_CLIQUE:
            entries = entries + stacked_offsets(layout.parents, sizes.astype(np.int64))[1]
        else:
            entries = (entries + np.bincount(owners, sizes, self.shards)) * (2 if self.distributes else 1)
        extra = 3 * sum(math.prod(map(float, layout.cardinalities[scope])) for _, scope in self.extras)
        return self.lanes * float(
            (8 * entries + tuning.BYTES_PER_NODE * np.bincount(owners, minlength=self.shards)).max()
            + 8 * extra
            + sum(group.values.nbytes for group in self.model.groups) / self.shards
        )

    def _in_logs(self) -> Flags:
        """Flag the nodes whose own factors span too wide a range for plain weights. Messages may add others."""
        spreads, nodes = np.zeros(self.model.factor_count), self.layout.factor_nodes
        for group in self.model.groups:
            logs = group.log_rows()
            lowest = logs.min(axis=1, where=logs > -np.inf, initial=np.inf)
            spreads[group.ids] = np.maximum(logs.max(axis=1) - lowest, 0.0)
        spreads[spreads > LINEAR_SPREAD] = np.inf
        return np.bincount(nodes[nodes >= 0], spreads[nodes >= 0], self.layout.node_count) > 2 * LINEAR_SPREAD

    def obstacle(self, memory_limit: float, seconds: float) -> str | None:
        """Return why this plan cannot run, if it cannot."""
        largest = int(self.layout.node_sizes.argmax())
        width, entries = self.layout.scope(largest).size, self.layout.node_sizes[largest]
        clique = f"Its largest clique has {width} variables and {entries:.3g} entries."
        if self.memory > memory_limit:
            needed, allowed = size_text(self.memory), size_text(memory_limit)
            return f"The exact plan needs {needed}, but the memory limit is {allowed}. {clique}"
        if self.seconds > seconds or entries > _LARGEST_CLIQUE:
            limit = f", but the limit is {duration_text(max(seconds, 0))}" if seconds < math.inf else ""
            return f"The exact plan would take about {duration_text(self.seconds)}{limit}. {clique}"
        return None


def refusal(obstacle: str, task: Task) -> TooLargeError:
    approximable = task.kind in ("marginals", "log_z", "map", "factors")
    remedy = (
        "use method='auto' or 'bp' for an approximate answer" if approximable else "ask about fewer variables"
    )
    return TooLargeError(f"{obstacle} Raise the limit, observe more variables, or {remedy}.")


NO_TREE = "No junction tree was found that would fit: the graph is too densely connected."


class TreePlanner:
    """A plan depends on the query alone. The cache only spares making it again."""

    def __init__(self, session: Session) -> None:
        self._session, self._model, self._options = session, session.model, session.options
        self._layouts: dict[Hashable, TreeLayout | None] = {}
        self._order = None
        if self._options.order is not None:
            ids = [self._model.names.id_of(name) for name in as_name_list(self._options.order)]
            for variable, count in Counter(ids).most_common(1):
                if count > 1:
                    raise InputError(
                        f"The elimination order names {self._model.names.variable(variable)!r} twice."
                    )
            self._order = np.array(ids, np.int32)

    @cached_property
    def forest(self) -> TreeLayout | None:
        return forest_layout(self._model) if self._model.variable_count else None

    @cached_property
    def full_tree(self) -> TreeLayout | None:
        """The junction tree of the whole model, one-state variables included."""
        return self._triangulate(
            replace(whole_model(self._model), variables=np.ones(self._model.variable_count, np.bool_)),
            tuning.GREEDY_SECONDS_ALONE,
        )

    def plan(self, query: Query, task: Task) -> TreePlan | None:
        """Return the plan, or None if the graph has no usable tree."""
        key, layout = self._layout(query, self._as_run(task))
        return None if layout is None else self.plan_on(self._model, key, layout, task)

    def plan_on(self, model: FrozenModel, key: Hashable, layout: TreeLayout, task: Task) -> TreePlan:
        eliminates, task = self._options.method == "elimination", self._as_run(task)
        extras = self._extras(layout, task)
        distributes = task.kind in ("marginals", "factors", "cliques")
        distributes |= self._options.schedule == "dataflow" and task.kind != "marginal_map"
        frees = (
            task.kind in ("log_z", "joint")
            and not distributes
            and (eliminates or layout.message_sizes.sum() > 2**24)
        )
        if self._options.actor_per_node:
            owners, shards = np.arange(layout.node_count, dtype=np.int32), layout.node_count
        else:
            owners, shards = split_tree(layout, self._session.workers), self._session.workers
        method = "bp" if layout.origins is not None else "elimination" if eliminates else "junction-tree"
        key = (key, frees, tuple((node, scope.tobytes()) for node, scope in extras))
        threads = self._session.threads(shards)
        return TreePlan(model, method, key, layout, owners, shards, extras, distributes, frees, threads)

    def focus(self, query: Query, task: Task) -> Focus:
        model, task = self._model, self._as_run(task)
        ids = NO_IDS if task.ids is None else task.ids
        if task.kind in ("joint", "marginal_map"):
            focus = focus_on(model, query, ids)
            free = np.sort(ids[focus.variables[ids]])
            return replace(focus, together=free) if task.kind == "joint" else replace(focus, maximised=free)
        prunes = task.kind == "log_z" or (task.kind == "marginals" and task.ids is not None)
        focus = focus_on(model, query, ids if prunes else None)
        if task.kind == "factors":  # A masked factor's variables must still share a clique.
            focus = replace(focus, factors=whole_model(model).factors)
        return focus

    def _as_run(self, task: Task) -> Task:
        """Elimination towards one variable gives its marginal as a joint."""
        lone = task.kind == "marginals" and task.ids is not None and task.ids.size == 1
        return Task("joint", task.ids) if lone and self._options.method == "elimination" else task

    def plan_cases(self, query: Query, variables: Ints) -> TreePlan | None:
        """Return one tree, whole on every worker, for cases that observe or ask about only these variables."""
        key, layout = self._cached(focus_on(self._model, query, variables))
        if layout is None:
            return None
        owners = np.zeros(layout.node_count, np.int32)
        return TreePlan(self._model, "junction-tree", ("cases", key), layout, owners, 1, [], True, False, 1)

    def _layout(self, query: Query, task: Task) -> tuple[Hashable, TreeLayout | None]:
        method = self._options.method
        if task.kind == "cliques":
            return "full", self.full_tree
        if task.kind not in ("joint", "marginal_map"):
            if method in ("auto", "bp") and self._order is None and self.forest is not None:
                return "forest", self.forest
            if method != "elimination" and self._cheap_tree is not None:
                return "cheap", self._cheap_tree
        return self._cached(self.focus(query, task))

    @cached_property
    def _cheap_tree(self) -> TreeLayout | None:
        """A tree of the whole model, if it costs less to run than planning for each query would."""
        cheap = tuning.CHEAP_ENTRIES + tuning.CHEAP_ENTRIES_PER_VARIABLE * self._model.variable_count
        return junction_layout(
            self._model, whole_model(self._model), cheap, self._options.seed, 0.0, self._order
        )

    def _cached(self, focus: Focus) -> tuple[Hashable, TreeLayout | None]:
        key = focus.key
        self._layouts[key] = (
            self._layouts.pop(key)
            if key in self._layouts
            else self._triangulate(focus, tuning.GREEDY_SECONDS)
        )
        if len(self._layouts) > tuning.LAYOUTS_KEPT:
            del self._layouts[next(iter(self._layouts))]
        return key, self._layouts[key]

    def _triangulate(self, focus: Focus, effort: float) -> TreeLayout | None:
        seconds = min(self._options.time_limit or tuning.AUTO_SECONDS, 1e9)
        affordable, effort = seconds / tuning.CLIQUE_SECONDS_PER_ENTRY, min(effort, seconds / 100)
        return junction_layout(self._model, focus, affordable, self._options.seed, effort, self._order)

    def _extras(self, layout: TreeLayout, task: Task) -> list[Extra]:
        if task.kind == "cliques":
            separators = [
                (node, layout.separator(node)) for node in np.flatnonzero(layout.parents >= 0).tolist()
            ]
            return [(node, layout.scope(node)) for node in range(layout.node_count)] + separators
        if task.ids is None or task.kind not in ("factors", "joint"):
            return []
        if task.kind == "factors":
            return [
                (int(layout.factor_nodes[factor]), self._model.scope(factor)) for factor in task.ids.tolist()
            ]
        free = task.ids[layout.homes[task.ids] >= 0]
        root = int(layout.homes[free[0]]) if free.size else layout.node_count - 1
        return [(root + int(np.argmax(layout.parents[root:] < 0)), task.ids)]
