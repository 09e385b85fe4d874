"""Distributions over several variables at once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from raybp.arrays import Floats, Ints
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.model import Name
from raybp.results.base import Result
from raybp.results.plan import JunctionTree
from raybp.results.stats import filled
from raybp.results.table_groups import TableGroup


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Joint(Result):
    """`table` has an axis per variable, in the order asked. joint[state, state, ...] is one entry."""

    ids: Ints
    table: Floats
    log_z: float

    @property
    def variables(self) -> list[Name]:
        return [self.model.names.variable(variable) for variable in self.ids.tolist()]

    def __getitem__(self, states: Any) -> float:
        states = states if isinstance(states, tuple) else (states,)
        if len(states) != self.ids.size:
            raise InputError(f"Give a state for each of {self.variables}, not {len(states)}.")
        return float(self.table[tuple(map(self.model.state_of, self.ids.tolist(), states))])

    def __repr__(self) -> str:
        names = ", ".join(map(str, self.variables))
        return f"Joint of {names} ({self.quality})\n{np.array_str(self.table, precision=6)}"

    @property
    def summary(self) -> str:
        return f"log Z = {self.log_z:.6f} ({self.quality})"

    @property
    def columns(self) -> list[Any]:
        return [*self.variables, "probability"]

    def rows(self) -> Iterator[Sequence[Any]]:
        combinations = itertools.product(*map(self.model.states, self.ids.tolist()))
        return ((*states, float(value)) for states, value in zip(combinations, self.table.flat, strict=True))

    def _fields(self) -> dict[str, Any]:
        states = {
            str(name): list(map(str, self.model.states(v)))
            for name, v in zip(self.variables, self.ids.tolist(), strict=True)
        }
        return {
            "variables": list(states),
            "states": states,
            "table": self.table.tolist(),
            "log_z": self.log_z,
        }

    def _row_count(self) -> int:
        return self.table.size


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Joints(Result):
    log_z: float

    def _labelled(self) -> Iterable[tuple[str, Joint]]:
        raise NotImplementedError

    @property
    def columns(self) -> list[str]:
        return ["table", "states", "probability"]

    def rows(self) -> Iterator[Sequence[Any]]:
        for label, joint in self._labelled():
            for *states, value in joint.rows():
                yield label, ", ".join(map("{}={}".format, joint.variables, states)), value

    def _fields(self) -> dict[str, Any]:
        return {"tables": {label: joint._fields() for label, joint in self._labelled()}, "log_z": self.log_z}

    def _row_count(self) -> int:
        return sum(joint.table.size for _, joint in self._labelled())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FactorBeliefs(_Joints, Mapping[Name, Joint]):
    """The joint of each factor's variables, by factor name or id; in a belief network, by the child's name."""

    # The same beliefs as arrays: a group per shape, in the order of the factors' ids.
    groups: list[TableGroup]
    asked: dict[Name, int] | None  # The ids of the factors asked about. None: all.

    def __getitem__(self, factor: Name) -> Joint:
        if factor not in self._ids:
            raise UnknownNameError(
                f"There is no belief for the factor {factor!r}. {suggest(factor, self._ids)}"
            )
        group, row = self._places[self._ids[factor]]
        own = {"ids": group.variables[row], "table": group.probabilities[row, ...]}
        return filled(Joint, own | self._shared)

    def __iter__(self) -> Iterator[Name]:
        return iter(self._ids)

    def __len__(self) -> int:
        return self.source.factor_count if self.asked is None else len(self.asked)

    def __repr__(self) -> str:
        return f"<{self._caption()}: {len(self):,} tables>"

    @cached_property
    def _ids(self) -> dict[Name, int]:
        return self.source.factor_ids(None) if self.asked is None else self.asked

    @cached_property
    def _places(self) -> dict[int, tuple[TableGroup, int]]:
        """The group and the row of each belief, by factor id."""
        return {
            each: (group, row) for group in self.groups for row, each in enumerate(group.factors.tolist())
        }

    @cached_property
    def _shared(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(_Joints)}

    def _labelled(self) -> Iterable[tuple[str, Joint]]:
        return ((str(name), joint) for name, joint in self.items())

    def _row_count(self) -> int:
        return sum(group.probabilities.size for group in self.groups)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CliqueMarginals(_Joints):
    """Joints in the order of `tree`. The posterior is the product of the cliques over that of the separators."""

    tree: JunctionTree
    cliques: list[Joint]
    separators: list[Joint]

    def __repr__(self) -> str:
        return f"<{self._caption()}: {len(self._labelled()):,} tables>"

    def _labelled(self) -> list[tuple[str, Joint]]:
        kinds = {"clique": self.cliques, "separator": self.separators}
        return [(f"{kind} {i}", joint) for kind, joints in kinds.items() for i, joint in enumerate(joints)]
