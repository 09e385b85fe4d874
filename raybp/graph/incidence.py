"""Which variables share which factors: the only thing that planning needs to know about a model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raybp.arrays import Flags, Ints, Longs, inverse, row_of_each, starts_of, take_rows
from raybp.graph import traversal as graphs
from raybp.model import FrozenModel


def positions_by_key(keys: Ints, count: int) -> tuple[Longs, Ints]:
    """Return, as ragged rows, the positions that hold each key below `count`."""
    starts = starts_of(np.bincount(keys, minlength=count))
    positions = np.empty(keys.size, np.int32)
    graphs.sort_by_key(keys, starts.copy(), positions)
    return starts, positions


@dataclass(frozen=True, eq=False)
class Incidence:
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

    def with_factors(self, factors: np.ndarray) -> "Incidence":
        return Incidence(self.cardinalities, *take_rows(self.scope_starts, self.scopes, factors))

    def with_scope(self, scope: Ints) -> "Incidence":
        starts = np.append(self.scope_starts, self.scope_starts[-1] + scope.size)
        return Incidence(self.cardinalities, starts, np.concatenate([self.scopes, scope]))

    def on_variables(self, kept: Flags) -> "Incidence":
        """Return the same factors with only the kept variables, renumbered in order."""
        if kept.all():
            return self
        stays = kept[self.scopes]
        new_ids = np.cumsum(kept, dtype=np.int32) - 1
        return Incidence(
            self.cardinalities[kept], starts_of(stays)[self.scope_starts], new_ids[self.scopes[stays]]
        )

    def breadth_first(self, sources: np.ndarray, most: int | None = None) -> tuple[Ints, Ints]:
        """Return variables in the order reached from each source in turn, and all distances (-1: unreached)."""
        return self._spread(*self.factors_by_variable, sources, most)

    def ancestors(self, table_of: Ints, seeds: np.ndarray, without_parents: Ints) -> Flags:
        """Flag the seeds and their ancestors in a belief network."""
        has_table = np.ones(self.variable_count, np.bool_)
        has_table[without_parents] = False
        return self._spread(starts_of(has_table), table_of[has_table], seeds, None)[1] >= 0

    def _spread(
        self, starts: Longs, factors: Ints, sources: np.ndarray, most: int | None
    ) -> tuple[Ints, Ints]:
        count = self.variable_count
        distances, order = np.full(count, -1, np.int32), np.empty(count, np.int32)
        reached = graphs.spread_from(
            starts,
            factors,
            self.scope_starts,
            self.scopes,
            sources.astype(np.int32),
            most or count,
            distances,
            order,
        )
        return order[:reached], distances


def order_forest(starts: Longs, neighbours: Ints, roots: np.ndarray) -> tuple[Ints, Ints] | None:
    """Return nodes children first and their parents in that numbering, or None if there is a cycle."""
    count = starts.size - 1
    parents, order = np.full(count, graphs.UNSEEN, np.int32), np.empty(count, np.int32)
    if not graphs.walk_forest(starts, neighbours, roots.astype(np.int32), starts.copy(), parents, order):
        return None
    return order, np.append(inverse(order), np.int32(-1))[parents[order]]
