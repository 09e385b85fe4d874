"""The driver's side of a factor graph in shards: what each will hold, loading them, and fetching the answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, distinct, row_of_each
from raybp.graph.partition import Cut, cut_graph, node_per_shard
from raybp.limits import exceeded_limit
from raybp.methods.base import MethodPlan, Problem, Solution, all_probabilities
from raybp.methods.sharding.locality import locality_order, renumbered
from raybp.methods.sharding.shard import GraphPart, GraphShard, graph_parts, whole_graph
from raybp.model.factors import Sizes
from raybp.request.tasks import Task
from raybp.runtime.shard import command

MAX_MESSAGES, MAX_MESSAGE_VALUES = 2**31 - 1, 2**32 - 2**10  # On one shard.


def most(per_shard: Any) -> float:
    """np.max of one number would be much of a small query."""
    return float(per_shard.max() if isinstance(per_shard, np.ndarray) else per_shard)


class Partition(ABC):
    """The arrays have an entry for each shard, or one for all. They are estimates, known before any is loaded."""

    count: int
    sizes: Sizes
    mirrors: Any  # Variables that a shard mirrors.
    mirrored: Any  # Its own variables that others mirror, once for each of those.
    held: Any  # Bytes that it takes to hold the part at all.
    shared_values = 0  # The entries of tables that factors share, if `sizes` leaves them out.
    cut: Cut | None = None  # Only for a model in memory on several shards.

    def __init__(self, problem: Problem) -> None:
        self.problem, self.run = problem, problem.run

    def renumber(self, memory: Any) -> None:  # noqa: B027 (a store's ids follow its graph already)
        """Let the parts number their variables and factors afresh, if that is quicker and fits beside this `memory`."""

    @abstractmethod
    def load(self, kind: type[GraphShard]) -> None:
        """Make the run's shards be of this kind, and hold their parts."""

    @abstractmethod
    def fetch(self) -> dict[str, Any]:
        """Return what the shards have `found`, as fields of a Solution."""

    @abstractmethod
    def measure_cut(self) -> tuple[np.ndarray, int, int, int]:
        """Return each shard's messages; the factors that pass messages, and those of them cut; and the mirrors."""

    def pass_seconds(self) -> float:
        """Return the least time that one pass over the fullest shard takes."""
        sizes = self.sizes
        items, work = most(sizes.messages + sizes.states), most(sizes.work)
        return tuning.LOOPY_SECONDS_PER_MESSAGE * items + tuning.LOOPY_SECONDS_PER_WORK * work

    def needs(self, memory: Any) -> float:
        """Return the bytes that the fullest process takes, if each shard has this `memory` beyond its part."""
        return most(self.held + memory) * (1 if self.run.shards.placement else self.count)

    def plan(self, method: str, title: str, memory: Any, solve: Callable[[], Solution]) -> MethodPlan:
        """Return the plan of a method that needs this `memory` on each shard, beyond its part."""
        needed, limit = self.needs(memory), self.run.shards.memory_limit
        reason = exceeded_limit(title, needed, tuning.LEAST_PASSES * self.pass_seconds())
        if (fullest := int(most(self.sizes.messages))) > MAX_MESSAGES:
            reason = f"A worker would hold {fullest:,} messages, past the limit of {MAX_MESSAGES:,}."
        elif (fullest := int(most(self.sizes.message_values + self.sizes.states))) > MAX_MESSAGE_VALUES:
            reason = (
                f"A worker would hold {fullest:,} message entries, past the limit of {MAX_MESSAGE_VALUES:,}."
            )
        enough = math.ceil(self.count * needed / limit)
        workers = (
            f"at least {enough:,} workers with this much each"
            if self.count < enough < 10**6
            else "more workers"
        )

        def describe() -> dict[str, Any]:
            messages, passing, cut, mirrors = self.measure_cut()
            balance = float(messages.max() / messages.mean()) if messages.any() else 1.0
            work = float(np.broadcast_to(self.sizes.work, self.count).sum())
            costs = {"memory": needed, "work": work, "seconds": None, "shards": self.count}
            split = {"balance": balance, "cut": cut / max(passing, 1), "mirrors": mirrors}
            return {"method": method, "exact": False} | split | costs

        remedy = f"Raise the limit, or use {workers}."
        return MethodPlan(partial(self.run.attempt, solve), describe, reason, remedy)


class MemoryPartition(Partition):
    """The shards of a model that the driver holds."""

    _order: Ints | None = None  # Of the variables, if not that of their ids.

    def __init__(self, problem: Problem, single_threaded: bool) -> None:
        super().__init__(problem)
        model, options = problem.model, problem.options
        nodes = max(model.variable_count + model.factor_count, 1)
        self.count = nodes if options.actor_per_node else self.run.shards.workers
        if single_threaded and not self.run.shards.placement:
            self.count = max(
                1, min(self.run.shards.threads(1), model.end_count // tuning.LEAST_ENDS_PER_THREAD)
            )
        self.sizes, shared_values = self.run.cache.get(
            "sizes", (problem.source.structure, self.count), self._measure
        )
        sizes, self.shared_values = self.sizes, shared_values
        self.mirrors = self.mirrored = 0
        # Kernels copy the scopes. A lone shard in this process reads all else from the model itself.
        self.held = 4 * sizes.messages + 8 * shared_values
        self._uncopied = 4 * (sizes.factors + sizes.ends) + 8 * (sizes.table_values + shared_values)
        if self.run.shards.placement or self.count > 1:
            self.held, self._uncopied = self.held + self._uncopied, 0.0

    def renumber(self, memory: Any) -> None:
        model, more = self.problem.model, self._uncopied + 16 * self.sizes.variables
        is_large = tuning.LEAST_ENDS_TO_RENUMBER * self.count <= model.end_count <= MAX_MESSAGES
        if is_large and self.needs(memory + more) <= self.run.shards.memory_limit:
            self._order = self.run.cache.get(
                "locality", self.problem.source.structure, lambda: locality_order(model)
            )
            self.held += more * (self._order is not None)

    def _measure(self) -> tuple[Sizes, int]:
        """Return a shard's share of the model, and the entries of the tables that factors share."""
        model, totals = self.problem.model, np.zeros(len(Sizes._fields))
        totals[:2] = model.variable_count, model.state_starts[-1]
        for group in model.groups:
            totals += len(group) * np.array(group.sizes, float)
        return Sizes(*(totals / self.count).tolist()), sum(g.values.size for g in model.groups if g.shared)

    @property
    def cut(self) -> Cut | None:  # type: ignore[override]
        model, options = self.problem.model, self.problem.options
        if self.count == 1 and not options.actor_per_node:
            return None
        on_threads = not self.run.shards.placement  # There METIS takes longer than it saves.
        make = partial(cut_graph, model, self.count, options.seed, on_threads)
        make = partial(node_per_shard, model) if options.actor_per_node else make
        return self.run.cache.get("cut", (self.problem.source.structure, self.count), make)

    def load(self, kind: type[GraphShard]) -> None:
        run, model = self.run, self.problem.model
        if run.options.actor_per_node:
            run.shards.check_room_for_actors(self.count, "variable and factor")

        def make_parts() -> list[GraphPart]:
            threads, cut = run.shards.threads(self.count), self.cut
            parts = graph_parts(model, cut, threads) if cut else [whole_graph(model, threads)]
            return parts if self._order is None else [renumbered(part, self._order) for part in parts]

        run.load((self.problem.source.structure, self.count, self._order is None), kind, make_parts, model)
        name = model.names.variable
        run.observer.label = lambda end: str(name(end)) if end >= 0 else model.factor_label(~end)

    def fetch(self) -> dict[str, Any]:
        problem = self.problem
        if problem.task is Task.LOG_Z:
            self.run.call(command(GraphShard.release))
            return {}
        pieces = self.run.call(command(GraphShard.deliver))
        if self.cut is None and self._order is None:
            return (
                {"states": pieces[0][1][None]}
                if problem.task is Task.MAP
                else {"probabilities": pieces[0][1]}
            )
        if problem.task is not Task.MAP:
            return {"probabilities": all_probabilities(problem.model, problem.query, pieces)}
        states = np.empty((1, problem.model.variable_count), np.int32)
        for variables, chosen in pieces:
            states[
                0, slice(variables.start, variables.stop) if isinstance(variables, range) else variables
            ] = chosen
        return {"states": states}

    def measure_cut(self) -> tuple[np.ndarray, int, int, int]:
        cut = self.cut
        if cut is None:
            return np.ones(1), 0, 0, 0
        starts, scopes = self.problem.model.scopes
        factors, passing = row_of_each(starts), np.diff(starts) > 1
        shards = cut.factor_shards[factors]
        away = shards != cut.homes[scopes]
        mirrors = distinct([scopes[away].astype(np.int64) * cut.count + shards[away]]).size
        messages = np.bincount(shards[passing[factors]], minlength=cut.count)
        return messages, int(passing.sum()), distinct([factors[away & passing[factors]]]).size, mirrors
