"""Factors as arrays, and the frozen form of a model that inference reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints, Longs, log, starts_of
from raybp.model.kind import Kind, checked_logs, find_kind
from raybp.model.names import Name, Names

_SMALL_GROUP_ENTRIES = 4096


class Sizes(NamedTuple):
    """Counts of what a model, or a share of one, holds. Each is a number, or an array with one per share."""

    variables: Any
    states: Any
    factors: Any
    ends: Any  # Variables in all scopes.
    messages: Any
    message_values: Any
    table_values: Any  # Shared tables aside.
    work: Any  # Table entries read in a round.


@dataclass(frozen=True, eq=False)
class Factor:
    """One factor, for inspection. Its table has an axis per variable of `scope`, in that order."""

    name: Name
    scope: tuple[Name, ...]
    group: "FactorGroup" = field(repr=False)
    row: int = field(repr=False)

    @property
    def kind(self) -> str:
        return str(self.group.kind)

    @property
    def table(self) -> Floats:
        """The weights. These overflow past log-values of 709; `log_table` never does."""
        return np.exp(self._values()) if self.group.logarithmic else self._values()

    @property
    def log_table(self) -> Floats:
        return self._values() if self.group.logarithmic else log(self._values())

    def _values(self) -> Floats:
        row = 0 if self.group.shared else self.row
        values, rule = self.group.values[row : row + 1], self.group.rule
        return (rule.log_tables(values, self.group.shape) if rule else values)[0, ...]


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

    @cached_property
    def consecutive(self) -> bool:
        """Whether each scope is the one before plus 1, as along a chain."""
        scopes = self.scopes
        may_be = scopes.size > 0 and scopes.item(-1) - scopes.item(self.arity - 1) == len(scopes) - 1
        return may_be and (len(scopes) == 1 or bool((scopes[1:] - scopes[:-1] == 1).all()))

    @property
    def rule(self) -> type[Kind] | None:
        return None if self.kind == "table" else find_kind(self.kind)

    @property
    def sizes(self) -> Sizes:
        """What each of the factors adds. A message to a binary variable counts as one number."""
        passes, row = self.arity > 1, self.values[0].size
        return Sizes(
            variables=0,
            states=0,
            factors=1,
            ends=self.arity,
            messages=passes * self.arity,
            message_values=passes * sum(1 if size == 2 else size for size in self.shape),
            table_values=0 if self.shared else row,
            work=passes * (self.arity * row if self.kind == "table" else sum(self.shape)),
        )

    def as_tables(self) -> "FactorGroup":
        """Return the same factors with any kind written out."""
        if rule := self.rule:
            return FactorGroup(self.ids, self.scopes, rule.log_tables(self.values, self.shape), True)
        return self

    def log_rows(self) -> Floats:
        """Return the log tables, each flattened to a row."""
        rows = self.as_tables().values.reshape(len(self.values), math.prod(self.shape))
        return rows if self.logarithmic else log(rows)

    @property
    def log_ranges(self) -> Floats:
        """Each table's largest log less its smallest that is finite."""
        logs = self.log_rows()
        return np.maximum(logs.max(axis=1) - logs.min(axis=1, where=logs > -np.inf, initial=np.inf), 0.0)

    def log_values_at(self, states: np.ndarray) -> Floats:
        """Return each factor's log value, given its row of `states`."""
        if rule := self.rule:
            parameters = np.broadcast_to(self.values, (len(self), self.values.shape[1]))
            return checked_logs(rule, rule.log_values(parameters, states, self.shape), (len(self),))
        entries = np.zeros(len(self), np.intp) if self.shared else np.arange(len(self))
        for size, column in zip(self.shape, states.T, strict=True):
            entries *= size
            entries += column
        values = self.values.reshape(-1).take(entries)
        return values if self.logarithmic else log(values)

    def log_total_at(self, states: np.ndarray) -> float:
        """Return the sum of the factors' log values, given the state of every variable."""
        if len(self) < tuning.FACTORS_WORTH_A_KERNEL or self.rule or not self.arity:
            return float(self.log_values_at(states.take(self.scopes)).sum())
        from raybp.model.kernels import total_log_value

        scopes, shape, states = (
            np.ascontiguousarray(a, np.int32).ravel() for a in (self.scopes, self.shape, states)
        )
        return total_log_value(scopes, shape, self.values.ravel(), self.shared, self.logarithmic, states)

    def take(self, rows: np.ndarray | slice) -> "FactorGroup":
        def taken(array: np.ndarray) -> np.ndarray:
            if isinstance(rows, np.ndarray) and rows.dtype != bool and isinstance(array, np.ndarray):
                return array.take(rows, 0)  # Indexing is slow on short rows.
            return array[rows]

        values = self.values if self.shared else taken(self.values)
        return replace(self, ids=taken(self.ids), scopes=taken(self.scopes), values=values)


def merge_groups(groups: Sequence[FactorGroup]) -> tuple[FactorGroup, ...]:
    """Join small groups of one shape, so that a model built factor by factor runs as a few arrays."""
    alike: dict[object, list[FactorGroup]] = {}
    for position, group in enumerate(groups):
        count, rule = len(group.ids), group.rule
        small = count == 1 or count * group.values[0].size <= _SMALL_GROUP_ENTRIES
        key = (group.states, group.values.shape[1:], group.logarithmic, rule)
        alike.setdefault(key if small and (rule is None or rule.mergeable) else position, []).append(group)
    return tuple(members[0] if len(members) == 1 else _join(members) for members in alike.values())


def _join(groups: list[FactorGroup]) -> FactorGroup:
    tables = [g.values if len(g.values) == len(g.ids) else g.values.repeat(len(g), axis=0) for g in groups]
    ids, scopes = np.concatenate([g.ids for g in groups]), np.concatenate([g.scopes for g in groups])
    first = groups[0]
    return FactorGroup(ids, scopes, np.concatenate(tables), first.logarithmic, first.kind, first.states)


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
    guards: dict[int, Name] = field(default_factory=dict)  # As in BayesianNetwork.

    @cached_property
    def variable_count(self) -> int:
        return self.cardinalities.size

    @cached_property
    def factor_count(self) -> int:
        return sum(map(len, self.groups))

    @cached_property
    def state_count(self) -> int:
        return int(self.cardinalities.sum(dtype=np.int64))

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

    @cached_property
    def value_places(self) -> tuple[Longs, int]:
        """Where each factor's values start if the groups' are laid end to end, and how many there are in all."""
        places, size = np.empty(self.factor_count, np.int64), 0
        for group in self.groups:
            places[group.ids] = np.arange(size, size + group.values.size, group.values[0].size)
            size += group.values.size
        return places, size

    @cached_property
    def has_kinds(self) -> bool:
        return any(group.kind != "table" for group in self.groups)

    @cached_property
    def end_count(self) -> int:
        """The edges of the factor graph."""
        return sum(group.scopes.size for group in self.groups)

    @cached_property
    def entry_count(self) -> float:
        """The entries of all factors, if each had a table of its own."""
        return float(sum(len(group) * math.prod(map(float, group.shape)) for group in self.groups))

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
