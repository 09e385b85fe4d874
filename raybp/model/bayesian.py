"""Belief networks: a conditional table per variable, on a graph without directed cycles."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from raybp import tuning
from raybp.arrays import NO_IDS, Flags, Floats, Ints, Longs, are_weights, is_increasing
from raybp.display import listed
from raybp.errors import ModelError
from raybp.model.base import Model
from raybp.model.factors import Factor, FactorGroup, FrozenModel, merge_groups
from raybp.model.kind import Kind, Shape
from raybp.model.names import Name, Names
from raybp.model.scopes import Scopes

# How far a row may sum from 1 and still count as rounded, such as 0.33 three times.
ROUNDING = 0.0101
_SUMS_TO_ONE = 1e-13
_LEFT_AS_IT_IS = _SUMS_TO_ONE / 10  # Such a row keeps its digits, so that saving and loading changes nothing.

Node = TypeVar("Node", int, str)


class BayesianNetwork(Model):
    """p(x) = prod P(variable | its parents). Every variable needs a table before inference."""

    _SUMMARY_HEADER = ("States", "Parents")

    def __init__(self, name: str = "") -> None:
        super().__init__(name)
        self._table_of = NO_IDS  # Each variable's factor, or -1. An entry is written once.
        self._groups_normalised = 0  # How many are known to have rows that sum to 1.
        # Variables whose zeros keep a row that the file left undefined from being used, each with that row's child.
        self.guards: dict[int, Name] = {}

    def add_table(
        self,
        variable: Name,
        table: ArrayLike | Kind,
        parents: Name | Iterable[Name] = (),
        *,
        normalise: bool = True,
    ) -> None:
        """Set P(variable | parents). The table has an axis per parent, in order, and the variable's last.

        Rows that miss 1 by rounding are normalised, and others refused. With `normalise=False` the
        table is kept as it is, as when evidence has been folded into it.
        """
        self.add_tables(self._scope_of(parents, variable), table, normalise=normalise)

    def add_tables(self, scopes: ArrayLike, tables: ArrayLike | Kind, *, normalise: bool = True) -> None:
        """Set n tables of one shape.

        scopes: (n, parents + 1) variable ids, the child last. tables: (n, ..., k), or one shared by all.
        """
        checked = self._checked_scopes(scopes, tables)
        ids = checked.ids
        if not ids.shape[1]:
            raise ModelError("A conditional table needs a variable.")
        if not len(ids):
            return
        what = f"The table of {self._names.variable(ids[0, -1])}" if len(ids) == 1 else "The array of tables"
        self._refuse_second_table(checked)
        if isinstance(tables, Kind):
            if not tables.conditional:
                raise ModelError(
                    f"{type(tables).__name__} is not a conditional distribution, so it needs a FactorGraph."
                )
            self._append_kind(checked, tables)
            return
        values = self._checked_tables(checked, tables, "weights", what)
        self._append_group(checked, self._normalised(ids, values) if normalise else values, False)
        self._groups_normalised += bool(normalise)

    def add_rows(
        self, scopes: list[list[int]], shapes: list[Shape], entries: Floats, as_weights: bool
    ) -> Iterator[int]:
        """Add a table on each of a reader's checked scopes, from all their entries end to end, in a few passes.

        Yield the position of each table that is left out, since it needs `add_table` to mend it or name its fault.
        as_weights: rows are normalised whatever they sum to.
        """
        ends, widths = list(accumulate(map(math.prod, shapes))), [shape[-1] for shape in shapes]
        lengths = np.array(widths).repeat([math.prod(shape[:-1]) for shape in shapes])
        values, doubtful = _normalised_rows(entries, lengths, as_weights)
        left_out = set(np.searchsorted(ends, doubtful, "right").tolist()) if doubtful.size else ()
        ids, first, start = np.array([list(chain.from_iterable(scopes))], np.int32), 0, 0
        for at, (shape, end) in enumerate(zip(shapes, ends, strict=True)):
            last = first + len(shape)
            if at in left_out:
                yield at
            else:
                self.add_checked(ids[:, first:last], values[start:end].reshape(1, *shape))
                self._groups_normalised += 1
            first, start = last, end

    @property
    def has_ties(self) -> bool:
        """Whether any variables were given one table between them."""
        return any(map(_is_tied, self._groups))

    def tied_and_other_groups(self) -> tuple[list[FactorGroup], tuple[FactorGroup, ...]]:
        """Return the groups of variables that were given one table between them, and the rest, merged."""
        others = [group for group in self._groups if not _is_tied(group)]
        return list(filter(_is_tied, self._groups)), merge_groups(others)

    def untie(self) -> None:
        """Give each variable a table of its own, for when tables were shared only because they were equal."""
        for at, group in enumerate(self._groups):
            if _is_tied(group):  # A view takes no memory, and is frozen as one table again.
                values = np.broadcast_to(group.values, (len(group), *group.values.shape[1:]))
                self._groups[at] = replace(group, values=values)

    def parents(self, variable: Name) -> list[Name]:
        group, row = self._row_of(variable)
        return [self._names.variable(v) for v in group.scopes[row, :-1].tolist()]

    def table(self, variable: Name) -> Floats:
        """Return P(variable | parents), read-only, with the variable's axis last."""
        group, row = self._row_of(variable)
        return Factor(variable, (), group, row).table

    def intervene(self, do: Mapping[Name, Name]) -> Self:
        """Return a new network in which each variable of `do` has no parents and is fixed at its state."""
        tables = {}
        for name, state in do.items():
            variable = self.id_of(name)
            cardinality = int(self._cardinalities[variable])
            tables[variable] = np.arange(cardinality) == self._names.state_of(variable, cardinality, state)
        other = self._without_tables(list(tables))
        for variable, table in tables.items():
            other.add_tables([[variable]], table)
        return other

    def with_table(
        self, variable: Name, table: ArrayLike | Kind, parents: Name | Iterable[Name] = ()
    ) -> Self:
        """Return a new network in which `variable` follows a distribution, or a policy on `parents`."""
        other = self._without_tables([self.id_of(variable)])
        other.add_table(variable, table, parents)
        other.freeze()
        return other

    def copy(self) -> Self:
        other = super().copy()
        other.guards = dict(self.guards)
        return other

    def _summary_of(self, variable: int) -> tuple[str, ...]:
        has_table = self._table_of[variable] >= 0
        parents = listed(self.parents(self._names.variable(variable))) if has_table else "(no table yet)"
        return (*super()._summary_of(variable), parents)

    def _without_tables(self, variables: list[int]) -> Self:
        check_unguarded(self.guards, variables, self._names)
        kept = (
            group.take(np.flatnonzero(~np.isin(group.scopes[:, -1], variables))) for group in self._groups
        )
        other = self.from_groups(self.name, self._names.copy(), self.cardinalities, kept, {})
        other.guards = dict(self.guards)
        return other

    def _reserve_variables(self, count: int, states: int | np.ndarray, what: str) -> int:
        first = super()._reserve_variables(count, states, what)
        if (known := self._table_of).size < self._cardinalities.size:
            self._table_of = np.empty_like(self._cardinalities)
            self._table_of[: known.size], self._table_of[known.size :] = known, -1
        return first

    def _refuse_second_table(self, scopes: Scopes) -> None:
        children = scopes.ids[:, -1]
        if children.size == 1 or scopes.consecutive or is_increasing(children):
            repeated = self._table_of[scopes.column(-1)] >= 0
        else:
            children = np.sort(children)
            repeated = self._table_of[children] >= 0
            repeated[1:] |= children[1:] == children[:-1]
        if np.count_nonzero(repeated):
            name = self._names.variable(children[repeated.argmax()])
            raise ModelError(f"Variable {name!r} is given a table twice.")

    def _append_group(
        self,
        scopes: Scopes,
        values: Floats,
        logarithmic: bool,
        kind: str = "table",
        states: Shape | None = None,
    ) -> Ints:
        if kind == "table" and logarithmic:  # A small kind that was written out.
            values, logarithmic = np.exp(values), False
        ids = super()._append_group(scopes, values, logarithmic, kind, states)
        self._table_of[scopes.column(-1)] = ids
        return ids

    def _row_of(self, variable: Name) -> tuple[FactorGroup, int]:
        if (factor := self._table_of.item(self.id_of(variable))) < 0:
            raise ModelError(f"Variable {variable!r} has no table.")
        group = self._groups[bisect_right(self._groups, factor, key=lambda group: group.ids.item(0)) - 1]
        return group, factor - group.ids.item(0)

    def _normalised(self, scopes: Ints, values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            totals = _row_totals(values)[..., None]
        if max(totals.max() - 1, 1 - totals.min()) <= _LEFT_AS_IT_IS:
            return values
        divisors, fits = _divisors(totals)
        if not fits.all():
            where = np.unravel_index(fits.argmin(), totals.shape)
            *parents, child = scopes[where[0]].tolist()
            given = ", ".join(
                f"{self._names.variable(parent)}={self._names.states(parent, size)[int(state)]}"
                for parent, size, state in zip(parents, values.shape[1:], where[1:], strict=False)
            )
            row = f"The row for {given} in the table" if given else "The table"
            raise ModelError(f"{row} of {self._names.variable(child)} sums to {totals[where]:.6g}, not 1.")
        return values / divisors

    def _build_frozen(self) -> FrozenModel:
        frozen = super()._build_frozen()
        table_of = self._table_of[: self.variable_count]
        normalised = np.ones(self.variable_count, np.bool_)
        parents_come_first = True
        for group in frozen.groups:
            if self._groups_normalised < len(self._groups) and not group.rule:
                misses = np.abs(_row_totals(group.values) - 1).reshape(len(group.values), -1)
                if misses.max() > _SUMS_TO_ONE:
                    normalised[group.scopes[:, -1]] = misses.max(axis=1) <= _SUMS_TO_ONE
            if parents_come_first:
                rows = Scopes(group.scopes, group.consecutive).extremes
                parents_come_first = not np.count_nonzero(rows[:, :-1] > rows[:, -1:])
        if table_of.min(initial=0) < 0:
            raise ModelError(f"Variable {self._names.variable(int(table_of.argmin()))!r} has no table.")
        frozen = replace(frozen, table_of=table_of, normalised=normalised, guards=dict(self.guards))
        if not parents_come_first:
            _refuse_cycle(frozen, table_of)
        return frozen


def check_unguarded(guards: Mapping[int, Name], replaced: list[int], names: Names) -> None:
    """Refuse to replace a table if that could bring an undefined row into use."""
    for variable in guards.keys() & replaced:
        raise ModelError(
            f"Setting {names.variable(variable)} could reach a row of {guards[variable]} that is all zeros in the "
            "file, so the answer is not defined. Give that row weights, such as a count of 1 for each state."
        )


def _is_tied(group: FactorGroup) -> bool:
    return group.shared and len(group) > 1


def _row_totals(tables: Floats) -> Floats:
    """Sum the last axis. numpy adds a short one in this same order, but takes ten times as long."""
    if not 1 < tables.shape[-1] < 8 or tables.size < 1000:
        return tables.sum(axis=-1)
    totals = tables[..., 0] + tables[..., 1]
    for state in range(2, tables.shape[-1]):
        totals += tables[..., state]
    return totals


def _divisors(totals: Floats) -> tuple[Floats, Flags]:
    """Return what to divide rows with these totals by, and which of them miss 1 by no more than rounding."""
    misses = np.abs(totals - 1)
    return np.where(misses > _LEFT_AS_IT_IS, totals, 1), misses <= ROUNDING


def _normalised_rows(entries: Floats, lengths: Longs, as_weights: bool) -> tuple[Floats, np.ndarray]:
    """Normalise rows of these lengths. Also return the positions of entries that are no weights, or in faulty rows."""
    starts = (lengths + 1).cumsum() - lengths - 1
    is_entry, spaced = np.ones(entries.size + lengths.size, np.bool_), np.zeros(entries.size + lengths.size)
    is_entry[starts] = False  # With a zero before each row, the totals are those of `sum` to the last bit.
    spaced[is_entry] = entries
    with np.errstate(all="ignore"):
        totals = np.add.reduceat(spaced, starts)
        divisors, fits = (totals, (totals > 0) & (totals < np.inf)) if as_weights else _divisors(totals)
        values = entries / divisors.repeat(lengths)
    if are_weights(entries) and fits.all():
        return values, NO_IDS
    return values, np.flatnonzero(~(fits.repeat(lengths) & (entries >= 0)))


def _is_acyclic(model: FrozenModel, table_of: Ints) -> bool:
    from raybp.model.kernels import count_acyclic

    (starts, variables), count = model.scopes, model.variable_count
    children = (np.bincount(variables, minlength=count) - 1).astype(np.int32)
    rows = starts.take(table_of), starts[1:].take(table_of) - 1
    return count_acyclic(*rows, variables, children, np.empty(count, np.int32)) == count


def find_cycle(parents: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """Return a directed cycle, with its first variable again at its end, or nothing if there is none."""
    children = dict.fromkeys(parents, 0)
    for parent in chain.from_iterable(parents.values()):
        children[parent] += 1
    removed = [variable for variable, count in children.items() if not count]
    for variable in removed:
        for parent in parents[variable]:
            children[parent] -= 1
            if not children[parent]:
                removed.append(parent)
    if len(removed) < len(parents):
        from graphlib import CycleError, TopologicalSorter  # It is slower, but tells which cycle.

        try:
            TopologicalSorter(dict(sorted(parents.items()))).prepare()
        except CycleError as error:
            return list(error.args[1])
    return []


def _refuse_cycle(model: FrozenModel, table_of: Ints) -> None:
    if model.factor_count >= tuning.FACTORS_WORTH_A_KERNEL and _is_acyclic(model, table_of):
        return
    parents = {scope.pop(): scope for group in model.groups for scope in group.scopes.tolist()}
    if cycle := [str(model.names.variable(v)) for v in find_cycle(parents)]:
        shown = cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]]
        raise ModelError(f"The network has a cycle: {' -> '.join(shown)}.")
