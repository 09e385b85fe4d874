"""The edges of an imported graph: 8 bytes each, and 8 more for a weight. Their tables are in the schema."""

import io
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Floats, Ints, Longs, log
from raybp.errors import ModelError


class Edges(NamedTuple):
    """Edges with one coupling. Each is source << 32 | target << 1 | whether its anchor is the target."""

    packed: Longs
    weights: Floats | None = None

    @staticmethod
    def pack(sources: np.ndarray, targets: np.ndarray, at_target: np.ndarray) -> Longs:
        return (
            sources.astype(np.int64, copy=False) << 32 | targets.astype(np.int64, copy=False) << 1 | at_target
        )

    @property
    def scopes(self) -> Ints:
        scopes = np.empty((self.packed.size, 2), np.int32)
        np.right_shift(self.packed, 32, out=scopes[:, 0], casting="unsafe")
        np.right_shift(self.packed.astype(np.uint32), 1, out=scopes[:, 1], casting="unsafe")
        return scopes

    @property
    def anchors(self) -> np.ndarray:
        return self.packed.astype(np.uint8) & 1

    def take(self, rows: np.ndarray) -> "Edges":
        return Edges(self.packed[rows], None if self.weights is None else self.weights[rows])

    def sorted(self) -> "Edges":
        """Equal edges go by weight, so that their sum does not depend on the order of the input."""
        if self.weights is None:
            return Edges(np.sort(self.packed))
        edges = self.take(np.argsort(self.packed))
        assert edges.weights is not None
        repeats = edges.repeats()
        tied = np.flatnonzero(repeats | np.append(repeats[1:], False))
        edges.weights[tied] = edges.weights[tied][np.lexsort((edges.weights[tied], edges.packed[tied]))]
        return edges

    def repeats(self) -> np.ndarray:
        """Of sorted edges, flag those that equal the one before."""
        return np.diff(self.packed, prepend=-1) == 0

    def merged(self) -> "Edges":
        """Of sorted edges, return one for each pair of ends, with the sum of their weights."""
        firsts = np.flatnonzero(~self.repeats())
        return Edges(
            self.packed[firsts], None if self.weights is None else np.add.reduceat(self.weights, firsts)
        )


def edge_tables(coupling: Floats, weights: Floats | None) -> tuple[Floats, bool]:
    """Return the factors' tables, and whether these are logs. A weight raises the coupling to its power."""
    if weights is None:
        return coupling[None], False
    with np.errstate(invalid="ignore"):
        logs = weights[:, None, None] * log(coupling)
    logs[weights == 0] = 0.0
    return logs, True


EdgeFile = dict[int, Edges]  # By series.


def joined(pieces: list[Edges]) -> Edges:
    if len(pieces) == 1:
        return pieces[0]
    weights = [piece.weights for piece in pieces if piece.weights is not None]
    return Edges(
        np.concatenate([piece.packed for piece in pieces]), np.concatenate(weights) if weights else None
    )


def by_series(files: Iterable[EdgeFile]) -> dict[int, list[Edges]]:
    pieces: dict[int, list[Edges]] = {}
    for file in files:
        for series, edges in file.items():
            pieces.setdefault(series, []).append(edges)
    return dict(sorted(pieces.items()))


def encode_edges(file: EdgeFile) -> Any:
    arrays: dict[str, Any] = {f"edges{series}": edges.packed for series, edges in file.items()}
    arrays |= {
        f"weights{series}": edges.weights for series, edges in file.items() if edges.weights is not None
    }
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    return packed.getbuffer()


def decode_edges(content: Any) -> EdgeFile:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        listed = [name.removeprefix("edges") for name in arrays if name.startswith("edges")]
        file = {
            int(series): Edges(arrays[f"edges{series}"], arrays.get(f"weights{series}")) for series in listed
        }
    for packed, weights in file.values():
        fits = weights is None or (weights.shape, weights.dtype) == (packed.shape, np.float64)
        if packed.dtype != np.int64 or packed.ndim != 1 or not fits:
            raise ModelError("its arrays do not fit each other.")
    return file
