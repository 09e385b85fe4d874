"""Which variables share which factors: the only thing that planning needs to know about a model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raybp.arrays import Flags, Ints, Longs, inverse, row_of_each, starts_of, take_rows
from raybp.graph import traversal
from raybp.model import FrozenModel


def positions_by_key(keys: Ints, count: int) -> tuple[Longs, Ints]:
    """Return, as ragged rows, the positions that hold each key below `count`."""
    starts = starts_of(np.bincount(keys, minlength=count))
    positions = np.empty(keys.size, np.int32)
    traversal.sort_by_key(keys, starts.copy(), positions)
    return starts, positions


@dataclass(frozen=True, eq=False)
class Incidence:
    """A factor graph without its tables: the variables of each factor, as ragged rows."""

    cardinalities: Ints
    scope_starts: Longs
    scopes: Ints

    @classmethod
    def of(cls, model: FrozenModel) -> "Incidence":
        return cls(model.cardinalities, *model.scopes)

    @property
    def variable_count(self) -> int:
        return self.cardinalities.size

    @property
    def factor_count(self) -> int:
        return self.scope_starts.size - 1

    @cached_property
    def factors_by_variable(self) -> tuple[Longs, Ints]:
        starts, positions = positions_by_key(self.scopes, self.variable_count)
        return starts, row_of_each(self.scope_starts)[positions]

    def as_graph(self) -> tuple[Longs, Ints]:
        """Return each node's neighbours, with the factors numbered after the variables."""
        starts, factors = self.factors_by_variable
        neighbours = np.concatenate([factors + np.int32(self.variable_count), self.scopes])
        return np.concatenate([starts, self.scope_starts[1:] + starts[-1]]), neighbours

    def as_forest(self) -> tuple[Ints, Ints] | None:
        """Return `order_forest` of the factor graph, or None if it has a loop."""
        nodes = self.variable_count + self.factor_count
        return order_forest(*self.as_graph(), np.arange(nodes)) if self.scopes.size < max(nodes, 1) else None

    def with_factors(self, factors: np.ndarray) -> "Incidence":
        return Incidence(self.cardinalities, *take_rows(self.scope_starts, self.scopes, factors))

    def with_scope(self, scope: Ints) -> "Incidence":
        starts = np.concatenate([self.scope_starts, self.scope_starts[-1:] + scope.size])
        return Incidence(self.cardinalities, starts, np.concatenate([self.scopes, scope]))

    def on_variables(self, kept: Flags) -> "Incidence":
        """Return the same factors with only the kept variables, renumbered in order."""
        if kept.all():
            return self
        stays = kept[self.scopes]
        new_ids = np.cumsum(kept, dtype=np.int32) - 1
        starts = starts_of(stays)[self.scope_starts]
        return Incidence(self.cardinalities[kept], starts, new_ids[self.scopes[stays]])

    def breadth_first(self, sources: np.ndarray, most: int | None = None) -> tuple[Ints, Ints]:
        """Return variables in the order reached from each source in turn, and all distances (-1: unreached)."""
        distances = np.full(self.variable_count, -1, np.int32)
        return self.reach(sources, distances, np.empty(most or self.variable_count, np.int32)), distances

    @cached_property
    def breadth_first_order(self) -> Ints:
        return self.breadth_first(np.arange(self.variable_count))[0]

    def ancestors(self, table_of: Ints, seeds: np.ndarray, without_parents: Ints) -> Flags:
        """Flag the seeds and their ancestors in a belief network."""
        has_table = np.ones(self.variable_count, np.bool_)
        has_table[without_parents] = False
        distances, order = np.full((2, self.variable_count), -1, np.int32)
        self.reach(seeds, distances, order, (starts_of(has_table), table_of[has_table]))
        return distances >= 0

    def reach(
        self, sources: np.ndarray, distances: Ints, order: Ints, rows: tuple[Longs, Ints] | None = None
    ) -> Ints:
        """Return the start of `order`, filled breadth first with variables whose `distances` were negative.

        rows: the factors that each variable leads to, if not all its own.
        """
        rows = rows or self.factors_by_variable
        arrays = *rows, self.scope_starts, self.scopes, sources.astype(np.int32)
        at = np.zeros(3, np.int64)
        while traversal.spread_from(*arrays, distances, order, at) == traversal.PAUSED:
            pass
        return order[: at[2]]


def order_forest(starts: Longs, neighbours: Ints, roots: np.ndarray) -> tuple[Ints, Ints] | None:
    """Return nodes children first and their parents in that numbering, or None if there is a cycle."""
    count = starts.size - 1
    parents, order = np.full(count, traversal.UNSEEN, np.int32), np.empty(count, np.int32)
    arrays = starts, neighbours, roots.astype(np.int32), starts.copy(), parents, order, np.array([0, -1, 0])
    while (status := traversal.walk_forest(*arrays)) != traversal.DONE:
        if status == traversal.CYCLE:
            return None
    return order, np.append(inverse(order), np.int32(-1))[parents[order]]
