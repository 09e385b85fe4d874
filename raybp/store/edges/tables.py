"""Opens an import's tables. One that is not in files is first written beside the store, where tasks can read it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raybp.errors import InputError
from raybp.files.staging import StagedWrite
from raybp.formats.tables.cells import arrow_array
from raybp.formats.tables.chunks import ChunkedTable, Columns, open_chunked
from raybp.formats.tables.datasets import dataset_tables, is_dataset
from raybp.formats.tables.parts import path_inside
from raybp.store.edges.scratch import SCRATCH
from raybp.store.parts import parquet_bytes

_ROWS_PER_FILE = 2_000_000


def paths_of(given: Any) -> list[Any] | None:
    """Return the files and folders that a table is, if it is in any."""
    paths = given if isinstance(given, list | tuple) else [given]
    return list(paths) if paths and all(isinstance(path, str | os.PathLike) for path in paths) else None


def is_graph(given: Any) -> bool:
    return hasattr(given, "is_directed") and hasattr(given, "edges")


def open_table(
    staged: StagedWrite, what: str, given: Any, columns: Columns, names: list[list[str]], encoding: str | None
) -> ChunkedTable:
    """names: choices for the columns of a table that has no names. The first has those that are wanted."""
    if paths := paths_of(given):
        return open_chunked(paths, columns, encoding)
    written, folder = [], os.urandom(4).hex()
    for number, table in enumerate(_arrow_tables(given, what, names)):
        if columns.in_header(table.column_names) is None:
            raise InputError(
                f"The table of {what} has the columns {table.column_names}. {columns.expected.advice}"
            )
        file = staged.folder.write(staged.name(f"{SCRATCH}/{folder}-{number}.parquet"), parquet_bytes(table))
        written.append(path_inside(staged.folder.given, file.name))
    files = open_chunked(written, columns).files if written else []
    shown = [
        f"The table of {what}" + f" (batch {number + 1})" * bool(files[1:]) for number in range(len(files))
    ]
    return ChunkedTable(
        f"the {what}", [replace(file, shown=own) for file, own in zip(files, shown, strict=True)]
    )


def _arrow_tables(given: Any, what: str, names: list[list[str]]) -> Iterator[Any]:
    if is_dataset(given):
        yield from dataset_tables(given, _ROWS_PER_FILE)
        return
    if isinstance(given, list | tuple) and any(hasattr(each, "columns") for each in given[:1]):
        yield from (table for each in given for table in _arrow_tables(each, what, names))
        return
    try:
        columns = _columns_of(given, names)
        yield (
            pa.table(given)
            if columns is None
            else pa.table(
                [arrow_array(cells) for _, cells in columns], names=[str(name) for name, _ in columns]
            )
        )
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"The table of {what} must be a file, a folder, a DataFrame, a dict of columns, an array of rows, "
            f"a networkx graph or a Ray Dataset: {error}"
        ) from None


def _columns_of(given: Any, names: list[list[str]]) -> list[tuple[Any, Any]] | None:
    if is_graph(given):
        edges = list(given.edges(data=True))
        attributes = [(name, [data.get(name) for *_, data in edges]) for name in names[0][2:]]
        return [(names[0][end], [edge[end] for edge in edges]) for end in (0, 1)] + attributes
    if hasattr(given, "iloc"):
        if given.ndim == 1:
            return [("id", given.index), (given.name if isinstance(given.name, str) else "score", given)]
        is_named = all(isinstance(name, str) and name not in given.columns for name in given.index.names)
        return list((given.reset_index() if is_named else given).items())
    if isinstance(given, dict):
        return list(given.items())
    if not isinstance(given, np.ndarray | list | tuple):
        return None
    if len(given) and isinstance(given[0], dict):
        return [(name, [row.get(name) for row in given]) for name in given[0]]
    if getattr(given, "ndim", 2) != 2:
        raise ValueError(f"it has the shape {given.shape}.")  # type: ignore[union-attr]
    if not isinstance(given, np.ndarray) and not all(
        isinstance(row, list | tuple | np.ndarray) for row in given
    ):
        raise ValueError("it is a list, but not of rows.")
    cells = list(given.T if isinstance(given, np.ndarray) else zip(*given, strict=True)) or [[]] * len(
        names[0]
    )
    for own in (own for own in names if len(own) == len(cells)):
        return list(zip(own, cells, strict=True))
    raise ValueError(f"its rows have {len(cells)} entries, not {len(names[0])} ({', '.join(names[0])}).")
