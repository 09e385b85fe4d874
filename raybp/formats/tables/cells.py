"""A column of a table that is being read: a list, or an array of numpy, pandas or Arrow."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from numbers import Real
from typing import Any

import numpy as np

from raybp.arrays import starts_of
from raybp.model.names import is_blank, name_text

Column = Any

# Cells of these types that are equal also read alike. That is not so of True and 1.
_PLAIN = {str, np.str_, type(None), int, np.int32, np.int64, float, np.float64}
_TRUTH = {str, type(None), bool, np.bool_}
_JOINED_TYPES = re.compile(r"(large_)?string|bool|u?int\d+|float|double")  # Arrow can filter and hash these.


def cell_list(column: Column) -> list[Any]:
    """Return the cells as Python's values. A float32 still reads as 0.1."""
    if isinstance(column, list):
        return column
    if hasattr(column, "dtype"):
        return list(column) if column.dtype == np.float32 else column.tolist()
    if column.type == "float32":
        column = column.cast("string").cast("float64")
    if column.type in ("string", "large_string"):  # Far quicker than Arrow's own conversion.
        return column.to_numpy(zero_copy_only=False).tolist()
    return column.to_pylist()


def arrow_array(cells: Any) -> Any:
    """Return cells as an Arrow array: of their own type, or else of text."""
    import pyarrow as pa

    try:
        array = cells if isinstance(cells, pa.Array | pa.ChunkedArray) else pa.array(cells, from_pandas=True)
        if not (pa.types.is_list(array.type) and isinstance(next(iter(cells), None), tuple)):
            return array
    except (pa.ArrowException, OverflowError):  # Mixed types, or objects such as UUIDs.
        pass
    return pa.array([None if is_blank(cell) else name_text(cell) for cell in cells], pa.string())


def coded(column: Column) -> tuple[list[Any], np.ndarray]:
    """Return the distinct cells, and the position of each row's cell among them. -1 is the last."""
    with suppress(NotImplementedError):  # Arrow does not hash lists or records.
        # pandas would take True for 1 in a column of objects.
        if hasattr(column, "dtype") and column.dtype != object:
            import pandas

            codes, distinct = pandas.factorize(column)
            return [*_cells_of(distinct), None], codes
        if hasattr(column, "dictionary_encode"):
            encoded = column.dictionary_encode()
            codes = encoded.indices.cast("int64").fill_null(-1).to_numpy()
            return [*cell_list(encoded.dictionary), None], codes
    cells = cell_list(column)
    with suppress(TypeError):
        distinct, codes = factorized(cells, len(cells))
        if all(cell is None or type(cell) is str for cell in distinct):
            return distinct, codes
        if (types := set(map(type, cells))) <= _PLAIN or types <= _TRUTH:
            return distinct, codes
    typed, codes = factorized(map(_typed, cells), len(cells))
    return [cell for _, cell in typed], codes


def _cells_of(values: Any) -> list[Any]:
    """Return the few values of an array of pandas or numpy, none of them null. Those of a float32 stay float32."""
    array = np.asarray(values)
    return list(array if array.dtype == np.float32 else values)


def filled_cells(columns: list[Column]) -> Iterator[tuple[list[int], np.ndarray, list[Any], np.ndarray]]:
    """Code columns of one type together, and without their nulls. That saves a tenth of a millisecond on each.

    Yield the positions of some columns, those of their filled cells if laid end to end, and those cells `coded`.
    """
    alike: dict[tuple[Any, str], dict[int, Column]] = defaultdict(dict)
    for at, column in enumerate(columns):
        is_held = getattr(getattr(column, "dtype", None), "storage", None) == "pyarrow"
        arrow = column.__arrow_array__() if is_held else column
        if hasattr(arrow, "drop_null") and _JOINED_TYPES.fullmatch(kind := str(arrow.type)):
            alike[_join_arrow, kind][at] = arrow
        elif type(column) is np.ndarray:
            alike[_join_numpy, column.dtype.char][at] = column
        else:
            alike[_join_coded, ""][at] = column
    for (join, _), group in alike.items():
        places, cells, codes = join(list(group.values()))
        yield list(group), places, cells, codes


def _join_arrow(columns: list[Column]) -> tuple[np.ndarray, list[Any], np.ndarray]:
    import pyarrow as pa

    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
    joined = pa.concat_arrays(chunks)
    return np.flatnonzero(joined.is_valid().to_numpy(zero_copy_only=False)), *coded(joined.drop_null())


def _join_numpy(columns: list[Column]) -> tuple[np.ndarray, list[Any], np.ndarray]:
    import pandas

    places = np.flatnonzero(pandas.notna(joined := np.concatenate(columns)))
    return places, *coded(joined.take(places))


def _join_coded(columns: list[Column]) -> tuple[np.ndarray, list[Any], np.ndarray]:
    cells, codes = zip(
        *((_cells_of(c.categories), c.codes) if hasattr(c, "categories") else coded(c) for c in columns),
        strict=True,
    )
    places, firsts = np.flatnonzero((joined := np.concatenate(codes)) >= 0), starts_of(list(map(len, cells)))
    return (
        places,
        list(chain.from_iterable(cells)),
        joined.take(places) + firsts.take(places // codes[0].size),
    )


def factorized(cells: Iterable[Any], size: int) -> tuple[list[Any], np.ndarray]:
    positions: dict[Any, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(positions.__getitem__, cells), np.intp, size)
    return list(positions), codes


def _typed(cell: Any) -> tuple[type | None, Any]:
    if is_blank(cell):
        return None, None
    return type(cell), cell if isinstance(cell, str | Real | np.bool_) else str(cell)
