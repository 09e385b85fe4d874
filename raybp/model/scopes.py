"""The scopes of factors that are being added to a model."""

from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, as_index


class Scopes(NamedTuple):
    """ids: (factors, arity). consecutive: each row is known to be the one before plus 1, as along a chain."""

    ids: Ints
    consecutive: bool = False

    @classmethod
    def copy_of(cls, given: np.ndarray) -> "Scopes":
        """An id that does not fit in 32 bits is mangled, so check the `extremes` of what was given."""
        if len(given) < tuning.FACTORS_WORTH_A_KERNEL or not given.size:
            return cls(np.array(given, np.int32, order="C"))
        from raybp.model.kernels import copy_consecutive

        ids, flat = np.empty(given.shape, np.int32), np.require(given, np.int64, ["C", "A"]).reshape(-1)
        return cls(ids, copy_consecutive(flat, ids.reshape(-1), given.shape[1]))

    def extremes(self, rows: np.ndarray) -> np.ndarray:
        """Of an array with a row for each scope, return enough to have its least and greatest ids, and any repeat."""
        return rows[[0, -1]] if self.consecutive else rows

    def column(self, axis: int) -> Any:
        """Return an index of the variables on one axis."""
        if self.consecutive:
            return slice(int(self.ids[0, axis]), int(self.ids[-1, axis]) + 1)
        return as_index(self.ids[:, axis])
