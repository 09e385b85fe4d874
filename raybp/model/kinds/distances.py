"""Pairwise kinds that depend only on how far apart two states are. A message costs O(states)."""

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import Floats
from raybp.errors import ModelError
from raybp.model.base import as_floats
from raybp.model.kind import Kind, Shape


class Distance(Kind):
    """A row is (near, slope, reach, far): log f = near - slope * d while d = |a - b| <= reach, and far beyond."""

    compiled = True

    def _rows(self, shape: Shape, *columns: ArrayLike) -> Floats:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ModelError(
                f"{type(self).__name__} needs two variables with as many states each, not {shape}."
            )
        return np.stack(np.broadcast_arrays(*columns), axis=-1).astype(np.float64)

    @classmethod
    def log_values(cls, parameters: Floats, states: np.ndarray, shape: Shape) -> Floats:
        near, slope, reach, far = parameters.T
        distance = np.abs(states[:, 0] - states[:, 1])
        return np.where(distance <= reach, near - slope * distance, far)

    @classmethod
    def log_range(cls, parameters: Floats, shape: Shape) -> float:
        near, slope, reach, far = np.abs(np.nan_to_num(parameters, neginf=0.0)).T
        return float(np.max(near + np.maximum(slope * reach, far)))


class Potts(Distance):
    """log f = `coupling` when the two states are equal, and 0 otherwise. One coupling for all, or one each."""

    def __init__(self, coupling: ArrayLike) -> None:
        self.coupling = coupling

    def rows(self, shape: Shape) -> Floats:
        return self._rows(shape, as_floats(self.coupling, "The coupling"), 0, 0, 0)


class TruncatedLinear(Distance):
    """log f = -min(slope * |a - b|, cap). Each is one number for all factors, or one each."""

    def __init__(self, slope: ArrayLike, cap: ArrayLike = np.inf) -> None:
        self.slope, self.cap = slope, cap

    def rows(self, shape: Shape) -> Floats:
        slope, cap = as_floats(self.slope, "The slope"), as_floats(self.cap, "The cap")
        if not ((slope >= 0).all() and np.isfinite(slope).all() and (cap >= 0).all()):
            raise ModelError("TruncatedLinear needs a finite slope and a cap that are 0 or more.")
        cap = np.minimum(cap, slope * (shape[0] - 1))
        return self._rows(shape, 0, slope, np.floor(cap / np.where(slope > 0, slope, 1)), -cap)
