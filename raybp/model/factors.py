"""Factors as arrays, and the frozen form of a model that inference reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raybp.arrays import Flags, Floats, Ints, Longs, log, starts_of
from raybp.model.names import Name, Names

_SMALL_GROUP_ENTRIES = 4096


@dataclass(frozen=True, eq=False)
class Factor:
    """One factor, for inspection. Its table has an axis per variable of `scope`, in that order."""

    name: Name
    scope: tuple[Name, ...]
    values: Floats
    logarithmic: bool

    @property
    def table(self) -> Floats:
        """The weights. These overflow past log-values of 709; `log_table` never does."""
        return np.exp(self.values) if self.logarithmic else self.values

    @property
    def log_table(self) -> Floats:
        return self.values if self.logarithmic else log(self.values)


@dataclass(frozen=True, eq=False)
class FactorGroup:
    """Factors of one shape.

    ids: (n,), each factor's position in its model. scopes: (n, arity).
    values: (n, *shape), or (1, *shape) when all share a table; logs if `logarithmic`.
    For a `kind` other than "table", a row of `values` is that kind's parameters, and `states` is the shape.
    """

    ids: Ints
    scopes: Ints
    values: Floats
    logarithmic: bool
    kind: str = "table"
    states: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:] if self.states is None else self.states

    @property
    def arity(self) -> int:
        return self.scopes.shape[1]

    @property
    def shared(self) -> bool:
        return len(self.values) == 1

    def log_rows(self) -> Floats:
        """Return the log tables, each flattened to a row."""
        rows = self.values.reshape(len(self.values), -1)
        return rows if self.logarithmic else log(rows)

    def take(self, rows: np.ndarray) -> "FactorGroup":
        values = self.values if self.shared else self.values[rows]
        return replace(self, ids=self.ids[rows], scopes=self.scopes[rows], values=values)


def merge_groups(groups: Sequence[FactorGroup]) -> tuple[FactorGroup, ...]:
    """Join small groups of one shape, so that a model built factor by factor runs as a few arrays."""
    alike: dict[object, list[FactorGroup]] = {}
    for position, group in enumerate(groups):
        small = len(group) == 1 or len(group) * math.prod(group.shape) <= _SMALL_GROUP_ENTRIES
        alike.setdefault((group.shape, group.logarithmic) if small else position, []).append(group)
    return tuple(members[0] if len(members) == 1 else _join(members) for members in alike.values())


def _join(groups: list[FactorGroup]) -> FactorGroup:
    tables = [g.values if len(g.values) == len(g) else np.repeat(g.values, len(g), axis=0) for g in groups]
    return FactorGroup(
        np.concatenate([group.ids for group in groups]),
        np.concatenate([group.scopes for group in groups]),
        np.concatenate(tables),
        groups[0].logarithmic,
    )


@dataclass(frozen=True, eq=False)
class FrozenModel:
    """A model as it stood at one moment. Nothing here is ever written to.

    In a belief network, `table_of[v]` is the id of the factor that holds v's table, with v last in its
    scope, and `normalised[v]` says whether that table's rows sum to 1. Other models have neither.
    """

    names: Names
    cardinalities: Ints
    groups: tuple[FactorGroup, ...]
    factor_names: dict[int, str]
    table_of: Ints | None = None
    normalised: Flags | None = None

    @property
    def variable_count(self) -> int:
        return self.cardinalities.size

    @cached_property
    def factor_count(self) -> int:
        return sum(map(len, self.groups))

    @cached_property
    def state_starts(self) -> Longs:
        """Where each variable's states start in an array of all states."""
        return starts_of(self.cardinalities)

    @cached_property
    def scopes(self) -> tuple[Longs, Ints]:
        """Every factor's variables, as ragged rows in the order of factor ids."""
        arities = np.zeros(self.factor_count, np.int32)
        for group in self.groups:
            arities[group.ids] = group.arity
        starts = starts_of(arities)
        variables = np.empty(starts[-1], np.int32)
        for group in self.groups:
            variables[starts[group.ids][:, None] + np.arange(group.arity)] = group.scopes
        return starts, variables

    def scope(self, factor: int) -> Ints:
        starts, variables = self.scopes
        return variables[starts[factor] : starts[factor + 1]]

    def factor_name(self, factor: int) -> Name:
        return self.factor_names.get(factor, int(factor))

    def factor_label(self, factor: int) -> str:
        return self.factor_names.get(factor, f"f{factor}")

    def states(self, variable: int) -> Sequence[Name]:
        return self.names.states(variable, int(self.cardinalities[variable]))

    def state_of(self, variable: int, state: object, *, loosely: bool = False) -> int:
        return self.names.state_of(variable, int(self.cardinalities[variable]), state, loosely=loosely)

    def log_values_at(self, states: np.ndarray) -> Floats:
        """Return each factor's log value at a full assignment."""
        result = np.empty(self.factor_count)
        for group in self.groups:
            rows = np.zeros(len(group), np.intp) if group.shared else np.arange(len(group))
            values = group.values[(rows, *states[group.scopes].T)]
            result[group.ids] = values if group.logarithmic else log(values)
        return result
