"""Streams the rows of a table: a CSV, xlsx or Parquet file, a folder of such files, or a DataFrame."""

import io
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, error_in, excerpt, suffix_of, without_secrets
from raybp.files.reading import open_bytes, reading
from raybp.formats.tables.delimited import ALIGNED, Row, split_rows, text_lines
from raybp.formats.tables.parts import Part, table_parts
from raybp.formats.tables.sniff import Expected, IsKnown, TableLayout, first_lines, sniff
from raybp.formats.tables.write import unguarded

MISSING = ("NA", "NaN", "<NA>", "\\N")  # How R, pandas and databases write a gap.
PARQUET_MAGIC, ZIP_MAGIC = b"PAR1\x15", b"PK\x03\x04"
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_CELLS_PER_BATCH = 200_000

Rows = Generator[tuple[int, Sequence[Any]], None, None]


@dataclass(frozen=True)
class Table:
    """`rows` yields each row's number and one cell per name in `header`. It can be read once.

    Cells of CSV and xlsx are text, while those of Parquet and DataFrames keep their types.
    """

    header: list[Any]
    rows: Iterator[tuple[int, Sequence[Any]]]
    shown: str  # The path without secrets, or "" for a DataFrame.
    unit: str  # What the numbers count: a file's "Line", or else the "Row", from 0 in a DataFrame.


@contextmanager
def open_table(source: Any, is_known: IsKnown, encoding: str | None = None) -> Iterator[Table]:
    """Open a DataFrame, or the path or URI of a table, which may be compressed.

    is_known: whether a cell names a column that the caller expects. It finds the separator, the sheet and
    the header under a title. A header is returned even if it has no known name.
    """
    if not isinstance(source, str | os.PathLike):
        # Through `array`, a float32 stays one, and so still reads as 0.1.
        columns = [column.array if column.dtype == np.float32 else column for _, column in source.items()]
        cells = zip(*columns, strict=True) if columns else [()] * len(source)
        yield Table(list(source.columns), enumerate(cells), "", "Row")
        return
    shown, parts = without_secrets(source), table_parts(source)
    is_folder = parts[0].path != os.fspath(source)
    rows = _folder_rows(parts, is_known, encoding) if is_folder else _file_rows(source, is_known, encoding)
    with closing(rows):
        line, header = next(rows, (0, []))
        if not header:
            raise FormatError(f"{shown}: The table is empty. It needs a header that names the variables.")
        repeated, count = Counter(header).most_common(1)[0]
        if count > 1:
            raise FormatError(f"{shown}: The header has the column {excerpt(repeated)} twice.")
        yield Table(list(header), rows, shown, "Line" if line else "Row")


def _folder_rows(parts: list[Part], is_known: IsKnown, encoding: str | None) -> Rows:
    """Yield the header, then the rows of all parts, numbered from 1."""
    header: list[str] = []
    number = 0
    for path, partition in parts:
        with closing(_file_rows(path, is_known, encoding)) as rows:
            if not (own := next(rows, (0, []))[1]):
                continue
            added = {name: value for name, value in partition.items() if name not in own}
            names = [*own, *added]
            if not header:
                yield 0, (header := names)
            if sorted(names) != sorted(header):
                raise error_in(
                    path,
                    f"The columns are {excerpt(', '.join(names))}, but an earlier part "
                    f"has {excerpt(', '.join(header))}. Give every part the same header.",
                )
            order = list(map({name: column for column, name in enumerate(names)}.__getitem__, header))
            for _, cells in rows:
                number, cells = number + 1, [*cells, *added.values()]
                yield number, [cells[column] for column in order]


def _file_rows(path: AnyPath, is_known: IsKnown, encoding: str | None) -> Rows:
    """Yield the header, which in Parquet is row 0, then the rows. An empty file yields nothing."""
    suffix = suffix_of(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise error_in(path, f"{suffix} files are not read. Save the table as CSV or xlsx.")
    with open_bytes(path) as stream:
        with reading(path):
            magic = stream.peek(5)[:5]
        if suffix == ".parquet" or magic == PARQUET_MAGIC:
            with _seekable(path, stream) as file:
                yield from _parquet_rows(path, file)
        elif magic.startswith(ZIP_MAGIC) or suffix in (".xlsx", ".xlsm"):
            from raybp.formats.tables.workbook import open_sheet

            with _seekable(path, stream) as file, open_sheet(without_secrets(path), file, is_known) as sheet:
                yield from _named_cells(path, *sheet)
        else:
            lines = text_lines(path, stream, encoding)
            opening = first_lines(path, lines)
            if layout := sniff(path, opening, Expected(is_known)):
                rows = _delimited_rows(path, layout, chain(opening[layout.line - 1 :], lines))
                yield from _named_cells(path, layout, rows)


@contextmanager
def _seekable(path: AnyPath, stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    """Parquet and zip are read from their end, which a pipe or a compressed stream does not offer."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as file:
        with reading(path):
            shutil.copyfileobj(stream, file)
        yield file


def _parquet_rows(path: AnyPath, file: IO[bytes]) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet

    def cells(column: Any) -> list[Any]:
        if column.type == pa.float32():  # By way of text, it still reads as 0.1.
            column = column.cast(pa.string()).cast(pa.float64())
        return column.to_pylist()

    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        header = parquet.schema_arrow.names
        yield 0, header
        batches = parquet.iter_batches(_CELLS_PER_BATCH // len(header) + 1, use_threads=False)
        rows = chain.from_iterable(zip(*map(cells, batch.columns), strict=True) for batch in batches)
        yield from enumerate(rows, 1)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise error_in(path, f"The file is not valid Parquet: {error}") from None


def _delimited_rows(path: AnyPath, layout: TableLayout, lines: Iterator[str]) -> Iterator[Row]:
    """Yield the rows under the header, with which `lines` begin."""
    separator, width = layout.separator, len(layout.header or ())
    lines = chain([next(lines).removeprefix("\ufeff")], lines)
    if layout.quotes_text:
        mark = re.escape(separator)
        bare_missing = re.compile(rf'("[^"]*")|(?<![^{mark}])NA(?![^{mark}\r\n])')
        lines = (bare_missing.sub(lambda m: m[1] or '""', line) if "NA" in line else line for line in lines)
    for line, cells in islice(split_rows(path, lines, separator, layout.line), 1, None):
        if separator == ALIGNED and 0 < len(cells) < width:
            raise error_at(
                path,
                line,
                f"The row has {len(cells)} cells, not {width}, and spaces do not show which are empty. "
                "Write NA there, or save the table as CSV.",
            )
        if cells:
            yield line, list(map(unguarded, cells)) if "'" in "".join(cells) else cells


def _named_cells(path: AnyPath, layout: TableLayout, rows: Iterator[Row]) -> Rows:
    """Yield the header and the rows without the columns that have no name."""
    names = layout.header or []
    named = [column for column, name in enumerate(names) if name.strip()]
    yield layout.line, [names[column] for column in named]
    width = named[-1] + 1
    gaps = sorted(set(range(named[0] if layout.has_index else 0, width)).difference(named))
    for line, cells in rows:
        if len(named) < width or len(cells) != width:
            cells += [""] * (width - len(cells))
            for column in (*gaps, *range(width, len(cells))):
                if cells[column].strip():
                    raise error_at(path, line, _stray_cell(cells[column], column, width))
            cells = [cells[column] for column in named]
        yield line, cells


def _stray_cell(cell: str, column: int, width: int) -> str:
    found = f"{excerpt(cell)} stands in column {column + 1}"
    if column < width:
        return f"{found}, which has no name in the header. Name the column or remove it."
    return (
        f"The row has more cells than the header's {width}: {found}. Quote a cell that holds the separator."
    )
