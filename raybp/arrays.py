"""Array types, and helpers for ragged rows stored as (starts, values)."""

from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Flags = NDArray[np.bool_]

# A kernel argument marked this way accepts read-only arrays too, such as a model's or Ray's.
ReadFloats = Annotated[Floats, "readonly"]
ReadInts = Annotated[Ints, "readonly"]
ReadLongs = Annotated[Longs, "readonly"]

NO_IDS, NO_FLOATS, NO_FLAGS = np.empty(0, np.int32), np.empty(0), np.empty(0, np.bool_)


def starts_of(lengths: ArrayLike) -> Longs:
    """Return where each row starts, and the total length last."""
    lengths = np.asarray(lengths)
    starts = np.zeros(lengths.size + 1, np.int64)
    lengths.cumsum(dtype=np.int64, out=starts[1:])
    return starts


def spans(first: np.ndarray, lengths: np.ndarray) -> Longs:
    """Return range(first[i], first[i] + lengths[i]) for every i, joined."""
    starts = starts_of(lengths)
    return (first - starts[:-1]).repeat(lengths) + np.arange(starts[-1])


def take_rows(starts: Longs, values: np.ndarray, rows: np.ndarray) -> tuple[Longs, np.ndarray]:
    """Return the given rows as a new (starts, values) pair."""
    lengths = starts[rows + 1] - starts[rows]
    many = rows.size > 1000 and starts.size < 4 * rows.size and values.shape == (starts[-1] - starts[0],)
    if many and values.size and (np.diff(starts) == lengths[0]).all():  # These need no index for each value.
        return starts_of(lengths), values.reshape(-1, lengths[0]).take(rows, axis=0).reshape(-1)
    return starts_of(lengths), values[spans(starts[rows], lengths)]


def row_of_each(starts: Longs) -> Ints:
    """Return the row that each value belongs to."""
    return np.arange(starts.size - 1, dtype=np.int32).repeat(starts[1:] - starts[:-1])


def find_sorted(known: np.ndarray, wanted: np.ndarray) -> tuple[Longs, Longs]:
    """Return the positions in `wanted` of the values that sorted `known` has, and their positions in `known`."""
    positions = known.searchsorted(wanted)
    found = (positions < known.size).ravel().nonzero()[0]
    found = found[known[positions[found]] == wanted[found]]
    return found, positions[found]


def are_weights(values: Floats) -> bool:
    """Whether all are finite and without a sign. Any other float has larger bits, so one pass tells."""
    return bool(values.view(np.uint64).max(initial=0) < 0x7FF << 52)


def are_below(ids: np.ndarray, count: int) -> bool:
    """Whether all are from 0 to count - 1. Read as unsigned, a negative integer is large, so one pass tells."""
    if ids.itemsize < 4 or not ids.dtype.isnative:
        ids = ids.astype(np.int64)
    return not ids.size or bool(ids.view(f"u{ids.itemsize}").max() < count)


def is_increasing(values: np.ndarray) -> bool:
    values = np.ascontiguousarray(values)  # numpy copies a column far more quickly than it compares one.
    rises = values[1:] > values[:-1]
    return np.count_nonzero(rises) == rises.size  # On a few values, `all` takes four times as long.


def as_index(ids: np.ndarray) -> Any:
    """Return a slice in place of many ids that follow each other. It indexes many times faster, but gives a view."""
    if ids.size > 1000 and ids.ndim == 1 and ids[-1] - ids[0] == ids.size - 1 and is_increasing(ids):
        return slice(int(ids[0]), int(ids[-1]) + 1)
    return ids


def distinct(arrays: list[np.ndarray]) -> np.ndarray:
    """Return the ids in any of the arrays, sorted. Sorting is far quicker here than np.unique's hashing."""
    values = np.sort(np.concatenate([np.empty(0, np.int32), *arrays]))
    return values[np.concatenate([values[:1] >= 0, values[1:] > values[:-1]])]


def batches(work: np.ndarray, most: float) -> list[slice]:
    """Cut items into runs that each have about `most` of the `work`."""
    edges = [0, *(np.flatnonzero(np.diff(np.cumsum(work) // most)) + 1).tolist(), work.size]
    return [slice(first, last) for first, last in pairwise(edges) if last > first]


def log(values: ArrayLike) -> Floats:
    """Return natural logs, with -inf for zero and no warning."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def table_sizes(cardinalities: Ints, starts: Longs, variables: Ints) -> Floats:
    """Return the entries of a table on each row's variables. Floats, because a plan may be astronomical."""
    states = np.concatenate([cardinalities[variables], [1.0]])
    with np.errstate(over="ignore"):
        return np.where(starts[1:] > starts[:-1], np.multiply.reduceat(states, starts[:-1]), 1.0)


def inverse(permutation: Ints) -> Ints:
    positions = np.empty_like(permutation)
    positions[permutation] = np.arange(permutation.size, dtype=permutation.dtype)
    return positions


def along(rows: np.ndarray, axis: int, arity: int) -> np.ndarray:
    """Shape (n, states) to broadcast along one axis of n tables."""
    return rows.reshape(len(rows), *(-1 if each == axis else 1 for each in range(arity)))
