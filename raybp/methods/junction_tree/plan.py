"""Which tree answers a query exactly, and what it costs."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.arithmetic import LINEAR_RANGE
from raybp.arrays import NO_IDS, Flags, Ints
from raybp.display import duration_text, size_text
from raybp.errors import InputError
from raybp.graph.relevance import RelevantSubgraph, relevant_subgraph, whole_model
from raybp.methods.base import Problem
from raybp.methods.junction_tree.cliques import junction_layout
from raybp.methods.junction_tree.kept import kept_plan
from raybp.methods.junction_tree.kernels.blocks import BLOCK
from raybp.methods.junction_tree.layout import TreeLayout, forest_layout, split_tree
from raybp.methods.junction_tree.part import RequestedTable, stacked_offsets
from raybp.model import FrozenModel
from raybp.model.base import as_name_list
from raybp.request.tasks import Task

NO_TREE = "No junction tree was found that would fit: the graph is too densely connected."
_LARGEST_CLIQUE = 2.0**52  # Past this, counts of work would overflow.


@dataclass(frozen=True, eq=False)
class TreePlan:
    """A tree, and the shards that run it.

    With `sliced` variables the tree is run once for each of their joint states, on `copies` workers.

    Each of those then runs `lanes` slices at a time, and shares its threads out among them.
    """

    model: FrozenModel
    method: str
    layout: TreeLayout
    owners: Ints
    shards: int
    requested: list[RequestedTable]
    distributes: bool
    frees_messages: bool
    threads: int
    sliced: tuple[int, ...] = ()
    copies: int = 1
    lanes: int = 1

    @cached_property
    def key(self) -> Hashable:
        """Equal for plans that can run on the same shards."""
        requested = tuple((node, scope.tobytes()) for node, scope in self.requested)
        return self.layout, requested, self.frees_messages, self.shards, self.copies, self.lanes

    @cached_property
    def slices(self) -> int:
        return math.prod(self.model.cardinalities[list(self.sliced)].tolist())

    @cached_property
    def work(self) -> float:
        return float(self.layout.node_work.sum()) * (3 if self.distributes else 1) * self.slices

    @cached_property
    def seconds(self) -> float:
        work, passes = self.layout.node_work, 2 if self.distributes else 1
        if work.sum() > tuning.TREE_WORK_FOR_THREADS:
            work = work * np.where(self._in_logs(), tuning.SLOWDOWN_IN_LOGS, 1)
        spared = tuning.THREADED_SHARE * (1 - 1 / max(self.threads // self.lanes, 1))
        threaded = work[work > tuning.TREE_WORK_FOR_THREADS].sum()
        products = float(work.sum() - spared * threaded) * (2 * passes - 1)
        messages = float(self.layout.message_sizes.sum()) * passes
        one = products * tuning.TREE_SECONDS_PER_WORK + messages * tuning.TREE_SECONDS_PER_MESSAGE_ENTRY
        one += tuning.SECONDS_PER_SLICE * self.lanes if self.sliced else 0.0
        in_turn = -(-self.slices // (self.copies * self.lanes))
        return one * in_turn + self.memory * tuning.TREE_SECONDS_PER_BYTE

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
        # A table that was asked for is read out, and slices are then added to running sums.
        requested = sum(math.prod(map(float, layout.cardinalities[scope])) for _, scope in self.requested)
        extra = (7 if self.sliced else 3) * requested
        # Each variable has a table for a likelihood and one for its marginal, which is then read out.
        states, most = layout.cardinalities.sum(dtype=float), layout.cardinalities.max(initial=0)
        blocks = self.threads * (2 * np.diff(layout.scope_starts).max() + 5) * max(most - BLOCK, 0)
        return self.lanes * float(
            (8 * entries + tuning.BYTES_PER_NODE * np.bincount(owners, minlength=self.shards)).max()
            + 8 * (extra + blocks + 4 * states / self.shards)
            + sum(group.values.nbytes for group in self.model.groups) / self.shards
        )

    def describe(self) -> dict[str, Any]:
        """Return this tree's fields of a Plan."""
        return dict(self._fields)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "method": self.method,
            "exact": True,
            "width": max(int(np.diff(layout.scope_starts).max()) - 1, 0),
            "nodes": layout.node_count,
            "entries": float(layout.node_sizes.sum()),
            "shards": self.shards * self.copies,
        } | {name: getattr(self, name) for name in ("memory", "work", "seconds", "slices")}

    def _in_logs(self) -> Flags:
        """Flag the nodes whose own factors span too wide a range for plain weights. Messages may add others."""
        log_ranges, nodes = np.zeros(self.model.factor_count), self.layout.factor_nodes
        for group in self.model.groups:
            log_ranges[group.ids] = group.log_ranges
        log_ranges[log_ranges > LINEAR_RANGE] = np.inf
        totals = np.bincount(nodes[nodes >= 0], log_ranges[nodes >= 0], self.layout.node_count)
        return totals > 2 * LINEAR_RANGE

    def infeasible_reason(self, memory_limit: float, seconds: float) -> str | None:
        """Return why this plan cannot run within the limits, if it cannot."""
        largest = int(self.layout.node_sizes.argmax())
        width, entries = self.layout.scope(largest).size, self.layout.node_sizes[largest]
        if self.memory > memory_limit:
            excess = f"needs {size_text(self.memory)}, but the memory limit is {size_text(memory_limit)}"
        elif self.seconds > seconds or entries > _LARGEST_CLIQUE:
            limit = f", but the limit is {duration_text(max(seconds, 0))}" if seconds < math.inf else ""
            excess = f"would take about {duration_text(self.seconds)}{limit}"
        else:
            return None
        return f"The exact plan {excess}. Its largest clique has {width} variables and {entries:.3g} entries."


def exact_seconds(problem: Problem) -> float:
    """Return the time that an exact answer may take."""
    options = problem.options
    if options.timed:
        return max(problem.run.seconds_left, 1e-3)
    return (
        problem.exact_seconds
        or options.time_limit
        or (tuning.AUTO_SECONDS if options.method == "auto" else math.inf)
    )


def elimination_order(model: FrozenModel, names: Any) -> Ints | None:
    """Return the ids of the variables in the option `order`."""
    if names is None:
        return None
    ids = [model.names.id_of(name) for name in as_name_list(names, model.names)]
    for variable, count in Counter(ids).most_common(1):
        if count > 1:
            raise InputError(f"The elimination order names {model.names.variable(variable)!r} twice.")
    return np.array(ids, np.int32)


class TreePlanner:
    """Finds a tree for a problem by greedy rules. A plan depends on the problem alone, never on earlier ones."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._model, self._options = problem, problem.model, problem.options
        self._order = elimination_order(self._model, self._options.order)
        self._eliminates = self._options.method == "elimination"
        self._task, self._ids = problem.task, problem.request.ids
        if (
            self._eliminates
            and self._task is Task.MARGINALS
            and self._ids is not None
            and self._ids.size == 1
        ):
            self._task = Task.JOINT  # Elimination towards one variable gives its marginal as a joint.

    @property
    def forest(self) -> TreeLayout | None:
        """The factor graph itself, if it has no loop."""
        return self._kept(
            "forest", lambda: forest_layout(self._model) if self._model.variable_count else None
        )

    @property
    def full_tree(self) -> TreeLayout | None:
        """The junction tree of the whole model, one-state variables included."""

        def make() -> TreeLayout | None:
            variables = np.ones(self._model.variable_count, np.bool_)
            everything = replace(whole_model(self._model), variables=variables)
            return self._triangulate(everything, tuning.GREEDY_SECONDS_ALONE)

        return self._kept("full", make)

    def plan(self) -> TreePlan | None:
        """Return the plan, or None if the graph has no usable tree."""
        layout, model = self._layout(), self._model
        if layout is None:
            return None
        key = layout, model, self._task, self._ids is None or self._ids.tobytes()
        return kept_plan(self._problem, "plan", key, lambda: self.plan_on(model, layout))

    def plan_on(self, model: FrozenModel, layout: TreeLayout) -> TreePlan:
        """Return the plan that runs this layout, of this model or of a simplified one."""
        task, shards, requested = self._task, self._problem.run.shards, self._requested(layout)
        distributes = task in (Task.MARGINALS, Task.FACTORS, Task.CLIQUES)
        distributes |= self._options.schedule == "dataflow" and task is not Task.MARGINAL_MAP
        frees = task in (Task.LOG_Z, Task.JOINT) and not distributes
        frees = frees and (self._eliminates or layout.message_sizes.sum() > tuning.MOST_KEPT_MESSAGE_ENTRIES)
        if self._options.actor_per_node:
            owners, count = np.arange(layout.node_count, dtype=np.int32), layout.node_count
        else:
            owners, count = split_tree(layout, shards.workers), shards.workers
        method, threads = self.method_name(layout.origins is not None), shards.threads(count)
        return TreePlan(model, method, layout, owners, count, requested, distributes, frees, threads)

    @property
    def uses_forest(self) -> bool:
        """Whether the factor graph itself is the tree."""
        chosen = self._eliminates or self._options.method == "junction-tree" or self._order is not None
        return not chosen and self.forest is not None

    def method_name(self, is_factor_graph: bool) -> str:
        return "bp" if is_factor_graph else "elimination" if self._eliminates else "junction-tree"

    def subgraph(self) -> RelevantSubgraph:
        """Return the part of the model that the tree must hold."""
        model, query, task = self._model, self._problem.query, self._task
        ids = NO_IDS if self._ids is None else self._ids
        if task in (Task.JOINT, Task.MARGINAL_MAP):
            subgraph = relevant_subgraph(model, query, ids)
            free = np.sort(ids[subgraph.variables[ids]])
            return (
                replace(subgraph, together=free) if task is Task.JOINT else replace(subgraph, maximised=free)
            )
        prunes = task is Task.LOG_Z or (task is Task.MARGINALS and self._ids is not None)
        subgraph = relevant_subgraph(model, query, ids if prunes else None)
        if task is Task.FACTORS:  # A masked factor's variables must still share a clique.
            subgraph = replace(subgraph, factors=whole_model(model).factors)
        return subgraph

    def _layout(self) -> TreeLayout | None:
        if self._task is Task.CLIQUES:
            return self.full_tree
        if self._task not in (Task.JOINT, Task.MARGINAL_MAP) and not self._eliminates:
            if self.uses_forest:
                return self.forest
            if cheap := self._kept("cheap", self._cheap_tree):
                return cheap
        return self._for_subgraph(self.subgraph())

    def _cheap_tree(self) -> TreeLayout | None:
        """Return a tree of the whole model, if it costs less to run than planning for each query would."""
        cheap = tuning.CHEAP_ENTRIES + tuning.CHEAP_ENTRIES_PER_VARIABLE * self._model.variable_count
        whole = whole_model(self._model)
        return junction_layout(self._model, whole, cheap, self._options.seed, 0.0, self._order)

    def _for_subgraph(self, subgraph: RelevantSubgraph) -> TreeLayout | None:
        key, cache = (self._problem.source.structure, subgraph.key), self._problem.run.cache
        return cache.get(
            "layout", key, lambda: self._triangulate(subgraph, tuning.GREEDY_SECONDS), tuning.LAYOUTS_KEPT
        )

    def _kept(self, name: str, make: Callable[[], TreeLayout | None]) -> TreeLayout | None:
        return kept_plan(self._problem, name, self._problem.source.structure, make)

    def _triangulate(self, subgraph: RelevantSubgraph, effort: float) -> TreeLayout | None:
        seconds = min(self._options.time_limit or tuning.AUTO_SECONDS, 1e9)
        affordable, effort = seconds / tuning.CLIQUE_SECONDS_PER_ENTRY, min(effort, seconds / 100)
        return junction_layout(self._model, subgraph, affordable, self._options.seed, effort, self._order)

    def _requested(self, layout: TreeLayout) -> list[RequestedTable]:
        """Return the tables to compute beside the marginals, each with the node whose belief gives it."""
        ids = self._ids
        if self._task is Task.CLIQUES:
            children = np.flatnonzero(layout.parents >= 0).tolist()
            separators = [(node, layout.separator(node)) for node in children]
            return [(node, layout.scope(node)) for node in range(layout.node_count)] + separators
        if self._task is Task.FACTORS:
            factors = range(self._model.factor_count) if ids is None else ids.tolist()
            return [(int(layout.factor_nodes[factor]), self._model.scope(factor)) for factor in factors]
        if self._task is not Task.JOINT or ids is None:
            return []
        free = ids[layout.homes[ids] >= 0]
        root = int(layout.homes[free[0]]) if free.size else layout.node_count - 1
        return [(root + int(np.argmax(layout.parents[root:] < 0)), ids)]
