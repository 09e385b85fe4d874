"""Sums over many edges that share a coupling, each raised to its own weight. The last axis counts edges."""

import numpy as np

from raybp.arrays import Floats

_TINY = 1e-300


class Powers:
    """The edges' tables, each scaled to a largest entry of 1. Without weights there is one for all."""

    def __init__(self, log_table: Floats, weights: Floats | None) -> None:
        self._weights = weights
        if weights is None:
            self._tables = np.exp(log_table - log_table.max())
        else:
            peaks = np.maximum(weights * log_table.max(), weights * log_table.min())
            self._tables = np.exp(log_table[:, :, None] * weights - peaks)

    def messages(self, cavities: Floats) -> Floats:
        """Return what each edge tells the end of its table's rows, given the cavity of the other end."""
        if self._weights is None:
            return self._tables @ cavities + _TINY
        return np.einsum("abe,be->ae", self._tables, cavities) + _TINY

    def total(self, left: Floats, right: Floats) -> Floats:
        """Return the sum over edges of left[a] * table[a, b] * right[b]."""
        if self._weights is None:
            return self._tables * (left @ right.T)
        return np.einsum("ae,abe,be->ab", left, self._tables, right)

    def totals(self, left: Floats, right: Floats, bins: np.ndarray, count: int) -> Floats:
        """Return `total` for each of `count` bins of weighted edges."""
        cells = (left[:, None] * self._tables * right).reshape(-1, bins.size)
        return np.array([np.bincount(bins, row, count) for row in cells], np.float64).T.reshape(
            count, len(left), len(right)
        )
