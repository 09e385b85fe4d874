"""Factors of mixed shapes as flat arrays, checked and added to a model a shape at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from raybp.arrays import Floats, Ints, Longs, row_of_each, starts_of
from raybp.files import limits
from raybp.formats.numeric import NumberFile
from raybp.model.base import MAX_STATES, NEGATIVE_ROUNDING, without_rounding_negatives

Batch = tuple[Ints, Floats]  # Scopes of one shape, and their tables.

# Each run of one shape costs a call. Past this many, speed is worth more than the file's order.
MAX_ORDERED_RUNS = 10_000


@dataclass(eq=False, repr=False)
class RaggedScopes:
    """The scopes of a file's factors, which messages count from 0.

    arities, places: (factors,); a place is the index in `file` of the factor's first number.
    variables: every scope's ids, joined. labels, cardinalities: (variables,).
    """

    file: NumberFile
    places: Longs
    arities: Longs
    variables: Longs
    labels: Longs
    cardinalities: Longs

    @cached_property
    def starts(self) -> Longs:
        return starts_of(self.arities)

    @cached_property
    def sizes(self) -> Floats:
        """Each table's number of entries, as floats so that an absurd size cannot wrap around."""
        sizes = np.ones(self.arities.size)
        with np.errstate(over="ignore"):
            np.multiply.at(sizes, row_of_each(self.starts), self.cardinalities[self.variables].astype(float))
        return sizes

    def describe(self, factor: int | np.integer) -> str:
        scope = self.labels[self.variables[self.starts[factor] : self.starts[factor + 1]]]
        return f"factor {factor}, on variables ({', '.join(map(str, scope.tolist()))}),"

    def check(self) -> None:
        """Refuse a scope that repeats a variable, and more states than the limit."""
        total = int(self.cardinalities.sum())
        if total > limits.MAX_TOTAL_STATES:
            raise self.file.error(
                1,
                f"The variables have {total:,} states in all, past the limit of {limits.MAX_TOTAL_STATES:,}.",
            )
        keys = np.sort(row_of_each(self.starts) * np.int64(self.labels.size) + self.variables)
        repeated = keys[1:][keys[1:] == keys[:-1]]
        if repeated.size:
            factor = repeated[0] // self.labels.size
            raise self.file.error(
                self.places[factor], f"The scope of {self.describe(factor)} repeats a variable."
            )

    def check_weights(self, weights: Floats, place_of: Callable[[int], tuple[int, int]]) -> None:
        """Refuse what is no weight. `place_of` maps a position in `weights` to its factor and file index."""
        valid = np.isfinite(weights) & (weights >= -NEGATIVE_ROUNDING)
        if not valid.all():
            position = int(valid.argmin())
            factor, index = place_of(position)
            fault = "negative" if weights[position] < 0 else "non-finite"
            raise self.file.error(
                index, f"The table of {self.describe(factor)} has a {fault} entry ({weights[position]:g})."
            )

    def batches(self, entries: Floats, offsets: Longs, last_fastest: bool) -> Iterator[Batch]:
        """Yield checked scopes and tables of one shape each. Factor f's flat table starts at entries[offsets[f]]."""
        if not self.arities.size:
            return
        order, breaks = np.arange(self.arities.size), self._changes_of_shape()
        if breaks.size >= MAX_ORDERED_RUNS:
            kinds = self._shape_kinds()
            order = np.argsort(kinds, kind="stable")
            breaks = np.flatnonzero(np.diff(kinds[order])) + 1
        ids, states = self.variables.astype(np.int32), self.cardinalities[self.variables]
        has_negatives = entries.min() < 0
        bounds, firsts = [0, *breaks.tolist(), order.size], order[[0, *breaks.tolist()]]
        runs = (each[firsts].tolist() for each in (self.starts, self.arities, offsets))
        for (first, last), start, arity, offset in zip(pairwise(bounds), *runs, strict=True):
            size = math.prod(shape := states[start : start + arity].tolist())
            if last - first == 1:
                scopes, rows = ids[None, start : start + arity], entries[offset : offset + size]
            else:
                factors = order[first:last]
                scopes = ids[self.starts[factors, None] + np.arange(arity)]
                rows = entries[offsets[factors, None] + np.arange(size)]
                rows = rows if np.count_nonzero(rows != rows[0]) else rows[0]
            tables = rows.reshape(-1, *shape, order="C" if last_fastest else "F").copy()
            yield scopes, self._without_negatives(tables, order[first:last]) if has_negatives else tables

    def _without_negatives(self, tables: Floats, factors: Longs) -> Floats:
        if (tables := without_rounding_negatives(tables)).min() < 0:
            factor = factors[tables.argmin() // tables[0].size]
            cause = f"The table of {self.describe(factor)} has a negative entry ({tables.min():g})."
            raise self.file.error(self.places[factor], cause)
        return tables

    def _changes_of_shape(self) -> Longs:
        """Return the factors whose shape is not that of the one before."""
        states, changes = self.cardinalities[self.variables], np.zeros(self.arities.size, np.bool_)
        differs = states != states[np.arange(states.size) - self.arities.repeat(self.arities)]
        changes[row_of_each(self.starts)[differs]] = True
        return (changes[1:] | (self.arities[1:] != self.arities[:-1])).nonzero()[0] + 1

    def _scopes(self, factors: Longs) -> Longs:
        return self.variables[self.starts[factors, None] + np.arange(self.arities[factors[0]])]

    def _shape_kinds(self) -> Longs:
        """Return a number per factor, equal exactly where the shapes are."""
        kinds = np.zeros(self.arities.size, np.int64)
        for arity in np.unique(self.arities):
            factors = np.flatnonzero(self.arities == arity)
            ranks = np.zeros(factors.size, np.int64)
            for column in self.cardinalities[self._scopes(factors)].T:
                if column.min() < column.max():
                    ranks = np.unique(ranks * (MAX_STATES + 1) + column, return_inverse=True)[1]
            kinds[factors] = arity * kinds.size + ranks
        return kinds
