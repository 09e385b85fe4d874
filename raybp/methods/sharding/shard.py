"""One shard's share of the factor graph itself, and the base of the shards that hold one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import (
    NO_FLAGS,
    NO_IDS,
    Flags,
    Floats,
    Ints,
    Longs,
    distinct,
    find_sorted,
    row_of_each,
    spans,
    starts_of,
    take_rows,
)
from raybp.graph.partition import Cut
from raybp.methods.iterative import Beliefs, IterativeShard
from raybp.methods.sharding.kernels import add_unary
from raybp.model import FactorGroup, FrozenModel
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox


class Term(NamedTuple):
    """Log weights to add to some of a shard's states."""

    columns: Longs | slice  # Distinct states, or all.
    values: Floats  # For each of them, or a row of that for each case.


@dataclass(frozen=True, eq=False)
class GraphPart:
    """Both ends of a link list its variables in the order of their ids in the model."""

    variable_ids: np.ndarray
    cardinalities: Ints
    is_home: Flags
    groups: list[FactorGroup]  # Scopes are local; ids are the model's.
    homes: dict[int, Ints]  # Per shard: the variables mirrored here whose home it is.
    mirrors: dict[int, Ints]  # Per shard: the variables at home here that it mirrors.
    threads: int
    ranks: Ints | None = None  # The local ids in the order of `variable_ids`. None: those increase.

    @cached_property
    def state_starts(self) -> Longs:
        return starts_of(self.cardinalities)

    @cached_property
    def common_size(self) -> int:
        """The number of states of every variable, which spares `state_starts`; or 0 if they differ."""
        sizes = self.cardinalities
        return int(sizes[0]) if sizes.size and not np.ptp(sizes) else 0

    @property
    def state_count(self) -> int:
        return int(self.first_states(self.cardinalities.size))

    def first_states(self, variables: Any) -> Any:
        return np.int64(self.common_size) * variables if self.common_size else self.state_starts[variables]

    def states_of(self, variables: np.ndarray) -> Longs:
        """Return where these variables' states lie in an array of all the local states."""
        return spans(self.first_states(variables), self.cardinalities[variables])

    def find(self, variables: np.ndarray) -> tuple[Longs, np.ndarray]:
        """Return the positions in `variables` of those that are here, and their local ids."""
        if self.ranks is None:
            return find_sorted(self.variable_ids, variables)
        found, places = find_sorted(self._sorted_ids, variables)
        return found, self.ranks[places]

    @cached_property
    def _sorted_ids(self) -> np.ndarray:
        return self.variable_ids[self.ranks]

    def at_home(self, variables: Ints) -> tuple[Longs, Longs]:
        """`find`, for those at home here."""
        found, local = self.find(variables)
        return found[self.is_home[local]], local[self.is_home[local]]

    def local_potentials(self, query: Query, logs: Floats) -> float:
        """Write each state's log weight from the unary factors here and, at home, from the query.

        Return the log of the product of the constant factors here.
        """
        constant = self.unary_potentials(query.masked, logs)
        for columns, values in self.terms_of(query):
            logs[columns] += values
        return constant

    def unary_potentials(self, masked: Ints, logs: Floats) -> float:
        """`local_potentials` for a query that only removes factors."""
        starts, constant = np.empty(0, np.int64) if self.common_size else self.state_starts, 0.0
        logs[:] = 0.0
        for group in (group for group in self.groups if group.arity < 2):
            if masked.size:
                group = group.take(np.flatnonzero(~np.isin(group.ids, masked)))
            rows = group.log_rows()
            if group.arity:
                add_unary(logs, starts, group.scopes.ravel(), rows.ravel(), rows.shape[1])
            else:
                constant += float(np.broadcast_to(rows, (len(group), 1)).sum())
        return constant

    def terms_of(self, query: Query) -> Iterator[Term]:
        """Yield what a query's likelihoods and evidence add to the states at home here."""
        if query.weighted.size:
            if np.array_equal(query.weighted, self.variable_ids) and not self.homes:
                yield Term(slice(None), query.log_weights)
            else:
                found, weighted = self.at_home(query.weighted)
                yield Term(
                    self.states_of(weighted), take_rows(query.weight_starts, query.log_weights, found)[1]
                )
        if query.fixed.size:
            found, fixed = self.at_home(query.fixed)
            yield self.observing(fixed, query.states[found])

    def observing(self, variables: np.ndarray, states: Ints) -> Term:
        """Rule out all other states of these local variables. `states` may have a row per case; negative is unknown."""
        columns, sizes = self.states_of(variables), self.cardinalities[variables]
        observed, own = (
            np.repeat(states, sizes, axis=-1),
            columns - np.repeat(self.first_states(variables), sizes),
        )
        return Term(columns, np.where((observed >= 0) & (observed != own), -np.inf, 0.0))


def whole_graph(model: FrozenModel, threads: int) -> GraphPart:
    ids, is_home = np.arange(model.variable_count, dtype=np.int32), np.ones(model.variable_count, np.bool_)
    return GraphPart(ids, model.cardinalities, is_home, list(model.groups), {}, {}, threads)


def graph_parts(model: FrozenModel, cut: Cut, threads: int) -> list[GraphPart]:
    starts, scopes = model.scopes
    users = cut.factor_shards[row_of_each(starts)]
    away = users != cut.homes[scopes]
    mirror_shards, mirrored = np.divmod(
        distinct([users[away].astype(np.int64) * model.variable_count + scopes[away]]),
        max(model.variable_count, 1),
    )
    home_shards = cut.homes[mirrored]
    parts = []
    for shard in range(cut.count):
        here, there = mirror_shards == shard, home_shards == shard
        used = cut.homes == shard
        used[mirrored[here]] = True
        ids, local = np.flatnonzero(used).astype(np.int32), np.cumsum(used, dtype=np.int32) - 1
        own = (group.take(np.flatnonzero(cut.factor_shards[group.ids] == shard)) for group in model.groups)
        parts.append(
            GraphPart(
                ids,
                model.cardinalities[ids],
                cut.homes[ids] == shard,
                [replace(g, scopes=local[g.scopes]) for g in own if len(g)],
                by_shard(home_shards[here], local[mirrored[here]]),
                by_shard(mirror_shards[there], local[mirrored[there]]),
                threads,
            )
        )
    return parts


def by_shard(shards: np.ndarray, variables: Ints) -> dict[int, Ints]:
    return {shard: variables[shards == shard] for shard in np.unique(shards).tolist()}


class GraphShard(IterativeShard):
    """Its `origin` is its part, or a StoredPart from which commands then read that.

    A method leaves its answer in `found`: the probabilities, or the state, of every local variable.
    """

    def __init__(self, index: int, origin: Any) -> None:
        super().__init__(index, origin)
        self.origin: Any = None if isinstance(origin, GraphPart) else origin
        self.part: GraphPart = GraphPart(NO_IDS, NO_IDS, NO_FLAGS, [], {}, {}, 1) if self.origin else origin
        self.found: np.ndarray = NO_IDS

    def set_tables(self, mail: Mailbox, groups: list[FactorGroup]) -> None:
        self.part = replace(self.part, groups=groups)

    def deliver(self, mail: Mailbox) -> tuple[np.ndarray | range, np.ndarray]:
        """Give up the variables at home here, with what was found of them."""
        found, self.found = self.found, NO_IDS
        _, variables, values = self.at_home(0.0, found)
        is_range = (
            variables.size and self.part.ranks is None and variables[-1] - variables[0] < variables.size
        )
        return range(variables[0], variables[-1] + 1) if is_range else variables, values

    def release(self, mail: Mailbox) -> None:
        self.found = NO_IDS

    def found_between(self, first: int, end: int) -> np.ndarray:
        """Return what was found of a range of the local variables."""
        if self.found.dtype.kind == "i":
            return self.found[first:end]
        return self.found[self.part.first_states(first) : self.part.first_states(end)]

    def at_home(self, log_z: float, values: np.ndarray) -> Beliefs:
        """Leave the mirrors out of an array with an entry per local state, or an integer per local variable."""
        part = self.part
        if not part.homes:
            return Beliefs(log_z, part.variable_ids, values)
        first, count = (
            int(np.argmax(part.is_home)) if part.is_home.size else 0,
            np.count_nonzero(part.is_home),
        )
        if part.is_home[first : first + count].all():
            variables: Any = slice(first, first + count)
            states: Any = slice(part.first_states(first), part.first_states(first + count))
        else:
            variables, states = np.flatnonzero(part.is_home), np.repeat(part.is_home, part.cardinalities)
        return Beliefs(
            log_z, part.variable_ids[variables], values[variables if values.dtype.kind == "i" else states]
        )
