"""A part whose ids take no memory where they count up by one, as most do in a store. Reading them writes them out."""

from typing import Any

import numpy as np

from raybp.arrays import Flags, Ints
from raybp.methods.sharding.shard import GraphPart
from raybp.model import FactorGroup

_LEAST_MEAN_RUN = 16


class Runs:
    """A column of ids, as the rows at which they do not follow the last, and the ids there."""

    def __init__(self, ids: Ints, starts: np.ndarray) -> None:
        self.shape, self._starts, self._firsts = ids.shape, starts, ids.reshape(-1)[starts]

    @classmethod
    def if_smaller(cls, ids: Ints) -> "Runs | Ints":
        if ids.size != len(ids) or ids.size < _LEAST_MEAN_RUN:
            return ids
        breaks = np.diff(ids.reshape(-1)) != 1
        if np.count_nonzero(breaks) * _LEAST_MEAN_RUN > ids.size:
            return ids
        return cls(ids, np.append(0, np.flatnonzero(breaks) + 1))

    def __getitem__(self, rows: np.ndarray | slice) -> Ints:
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        rows = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        runs = np.searchsorted(self._starts, rows, "right") - 1
        return (
            (self._firsts[runs] + (rows - self._starts[runs])).astype(np.int32).reshape(-1, *self.shape[1:])
        )

    def whole(self) -> Ints:
        steps = np.ones(self.shape[0], np.int32)
        steps[self._starts] = self._firsts - np.append(0, self[self._starts[1:] - 1])
        return np.cumsum(steps, dtype=np.int32, out=steps).reshape(self.shape)


def _kept_as_runs(name: str) -> Any:
    def read(owner: Any) -> Ints:
        kept = vars(owner)[name]
        return kept.whole() if isinstance(kept, Runs) else kept

    return property(read, lambda owner, ids: vars(owner).update({name: Runs.if_smaller(ids)}))


class CompactGroup(FactorGroup):
    ids, scopes = _kept_as_runs("ids"), _kept_as_runs("scopes")

    def __len__(self) -> int:
        return vars(self)["ids"].shape[0]

    @property
    def arity(self) -> int:
        return vars(self)["scopes"].shape[1]

    def take(self, rows: np.ndarray | slice) -> FactorGroup:
        return FactorGroup(**vars(self)).take(rows)


class CompactPart(GraphPart):
    """The variables at home are consecutive, and `home` is their range."""

    variable_ids = _kept_as_runs("variable_ids")
    home: slice

    @property
    def is_home(self) -> Flags:
        flags = np.zeros(self.cardinalities.size, np.bool_)
        flags[self.home] = True
        return flags

    @is_home.setter
    def is_home(self, flags: Flags) -> None:
        first = int(np.argmax(flags))
        vars(self)["home"] = slice(first, first + np.count_nonzero(flags))
