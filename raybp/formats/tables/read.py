"""Streams a table in blocks of columns: a CSV, xlsx or Parquet file, a folder of them, a DataFrame or a Dataset."""

import io
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, NamedTuple

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, error_in, excerpt, suffix_of, without_secrets
from raybp.files.reading import open_bytes, reading
from raybp.formats.tables.cells import Column, cell_list
from raybp.formats.tables.datasets import dataset_tables, is_dataset
from raybp.formats.tables.delimited import ALIGNED, Lines, Row, split_columns, split_plain_columns, split_rows
from raybp.formats.tables.parts import Part, table_parts
from raybp.formats.tables.sniff import Expected, IsKnown, TableLayout, first_lines, sniff
from raybp.formats.tables.write import unguarded

MISSING = ("NA", "NaN", "<NA>", "\\N")  # How R, pandas and databases write a gap.
PARQUET_MAGIC, ZIP_MAGIC = b"PAR1\x15", b"PK\x03\x04"
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_TYPED_CELLS_PER_BLOCK = 2**21
# Text is cut in blocks that fit the cache, unless that would leave few rows to each column.
_CHARACTERS_PER_BLOCK, _CHARACTERS_PER_COLUMN, _MOST_CHARACTERS = 2**16, 2**12, 2**21
_CHARACTERS_WORTH_ARROW = 2**21  # Reading so many without it takes as long as importing it.
_SHEET_ROWS_PER_BLOCK = 256


class Block(NamedTuple):
    """Some rows: the number of each, and their cells by column."""

    numbers: Sequence[int]
    columns: list[Column]


# From a file, the first is the header: its line, which in Parquet is 0, and the name of each column.
Blocks = Generator[Block, None, None]
_NO_HEADER = Block([0], [])


@dataclass(frozen=True)
class Table:
    """Each of the `blocks` has one column per name in `header`. They can be read once.

    Cells of CSV and xlsx are text, while those of Parquet and DataFrames keep their types.
    """

    header: list[Any]
    blocks: Iterator[Block]
    shown: str  # The path without secrets, or "" for a DataFrame.
    unit: str  # What the numbers count: a file's "Line", or else the "Row", from 0 in a DataFrame.


@contextmanager
def open_table(source: Any, is_known: IsKnown, encoding: str | None = None) -> Iterator[Table]:
    """Open a DataFrame, a Ray Dataset, or the path or URI of a table, which may be compressed.

    is_known: whether a cell names a column that the caller expects. It finds the separator, the sheet and
    the header under a title. A header is returned even if it has no known name.
    """
    if is_dataset(source):
        with closing(_dataset_blocks(source)) as blocks:
            yield Table(next(blocks).columns, blocks, "", "Row")
        return
    if not isinstance(source, str | os.PathLike):
        yield Table(list(source.columns), _frame_blocks(source), "", "Row")
        return
    shown, parts = without_secrets(source), table_parts(source)
    is_folder = parts[0].path != os.fspath(source)
    blocks = (
        _folder_blocks(parts, is_known, encoding) if is_folder else _file_blocks(source, is_known, encoding)
    )
    with closing(blocks):
        (line,), header = next(blocks, _NO_HEADER)
        if not header:
            raise FormatError(f"{shown}: The table is empty. It needs a header that names the variables.")
        repeated, count = Counter(header).most_common(1)[0]
        if count > 1:
            raise FormatError(f"{shown}: The header has the column {excerpt(repeated)} twice.")
        yield Table(header, blocks, shown, "Line" if line else "Row")


def _frame_blocks(frame: Any) -> Blocks:
    step = _TYPED_CELLS_PER_BLOCK // (frame.shape[1] + 1) + 1
    for first in range(0, len(frame), step):
        some = frame if len(frame) <= step else frame.iloc[first : first + step]
        # The public way makes a Series of each column, which takes longer than reading a thousand cells.
        arrays = getattr(some, "_iter_column_arrays", None)
        columns = list(arrays()) if arrays else [column.values for _, column in some.items()]
        yield Block(range(first, first + len(some)), columns)


def _dataset_blocks(dataset: Any) -> Blocks:
    """Yield the header, then the rows, numbered from 0."""
    header, number = None, 0
    with closing(dataset_tables(dataset)) as tables:
        for table in tables:
            if header is None:
                yield Block([0], header := table.column_names)
            if added := set(table.column_names).difference(header):
                raise FormatError(
                    f"The Dataset's first rows lack the column {excerpt(min(added))}. Give all rows the same columns."
                )
            columns = dict(zip(table.column_names, table.columns, strict=True))
            yield Block(
                range(number, number := number + len(table)),
                [
                    _readable(columns[name].combine_chunks()) if name in columns else [None] * len(table)
                    for name in header
                ],
            )
    if header is None:
        yield Block([0], dataset.columns() or [])


def _folder_blocks(parts: list[Part], is_known: IsKnown, encoding: str | None) -> Blocks:
    """Yield the header, then the rows of all parts, numbered from 1."""
    header: list[str] = []
    number = 1
    for path, partition in parts:
        with closing(_file_blocks(path, is_known, encoding)) as blocks:
            if not (own := next(blocks, _NO_HEADER).columns):
                continue
            added = {name: value for name, value in partition.items() if name not in own}
            names = [*own, *added]
            if not header:
                yield Block([0], header := names)
            if sorted(names) != sorted(header):
                raise error_in(
                    path,
                    f"The columns are {excerpt(', '.join(names))}, but an earlier part "
                    f"has {excerpt(', '.join(header))}. Give every part the same header.",
                )
            order = list(map({name: column for column, name in enumerate(names)}.__getitem__, header))
            for numbers, columns in blocks:
                columns = [*columns, *([value] * len(numbers) for value in added.values())]
                yield Block(range(number, number := number + len(numbers)), [columns[at] for at in order])


def _file_blocks(path: AnyPath, is_known: IsKnown, encoding: str | None) -> Blocks:
    """An empty file yields nothing."""
    suffix = suffix_of(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise error_in(path, f"{suffix} files are not read. Save the table as CSV or xlsx.")
    with open_bytes(path) as stream:
        with reading(path):
            magic = stream.peek(5)[:5]
        if suffix == ".parquet" or magic == PARQUET_MAGIC:
            with _seekable(path, stream) as file:
                yield from _parquet_blocks(path, file)
        elif magic.startswith(ZIP_MAGIC) or suffix in (".xlsx", ".xlsm"):
            from raybp.formats.tables.workbook import open_sheet

            with _seekable(path, stream) as file, open_sheet(without_secrets(path), file, is_known) as sheet:
                named = _NamedColumns(path, sheet[0])
                yield named.header
                while block := named.of_rows(islice(sheet[1], _SHEET_ROWS_PER_BLOCK)):
                    yield block
        else:
            lines = Lines(path, stream, encoding)
            opening = first_lines(path, lines)
            if layout := sniff(path, opening, Expected(is_known)):
                lines.put_back("".join(opening[layout.line - 1 :]).removeprefix("\ufeff"), layout.line - 1)
                yield from _delimited_blocks(path, layout, lines)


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


def _readable(column: Any) -> Column:
    """Dates can be out of Python's range, and text undecodable. That must show here, where the path is known."""
    import pyarrow as pa

    column.validate(full=True)
    kind = getattr(column.type, "value_type", column.type)
    is_plain = not (
        pa.types.is_temporal(kind) or pa.types.is_nested(kind) or isinstance(kind, pa.ExtensionType)
    )
    return column if is_plain else column.to_pylist()


def _parquet_blocks(path: AnyPath, file: IO[bytes]) -> Blocks:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        parquet, number = pyarrow.parquet.ParquetFile(file), 1
        header = parquet.schema_arrow.names
        yield Block([0], header)
        for batch in parquet.iter_batches(_TYPED_CELLS_PER_BLOCK // (len(header) + 32), use_threads=False):
            yield Block(range(number, number := number + len(batch)), list(map(_readable, batch.columns)))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise error_in(path, f"The file is not valid Parquet: {error}") from None


def _delimited_blocks(path: AnyPath, layout: TableLayout, lines: Lines) -> Blocks:
    """`lines` begin with the header."""
    named, separator, width = _NamedColumns(path, layout), layout.separator, len(layout.header or ())
    mark = re.escape(separator)
    bare_missing = re.compile(rf'("[^"]*")|(?<![^{mark}\r\n])NA(?![^{mark}\r\n])')

    def gaps_quoted(text: str) -> str:
        is_gap = layout.quotes_text and "NA" in text
        return bare_missing.sub(lambda match: match[1] or '""', text) if is_gap else text

    def row_by_row() -> Iterator[Row]:
        """Yield rows until the lines that were put back are taken. The last row may go on past them."""
        for line, cells in split_rows(path, map(gaps_quoted, lines), separator, lines.number + 1):
            if separator == ALIGNED and 0 < len(cells) < width:
                raise error_at(
                    path,
                    line,
                    f"The row has {len(cells)} cells, not {width}, and spaces do not show which are empty. "
                    "Write NA there, or save the table as CSV.",
                )
            if cells:
                yield line, cells
            if not lines.is_behind:
                return

    yield named.header
    next(split_rows(path, lines, separator, layout.line))
    size = min(max(_CHARACTERS_PER_BLOCK, _CHARACTERS_PER_COLUMN * width), _MOST_CHARACTERS)
    taken, plain, plain_size = 0, None, min(_CHARACTERS_PER_BLOCK * width, _MOST_CHARACTERS)
    while text := lines.take_text(plain_size if plain else size):
        taken, quoted = taken + len(text), gaps_quoted(text)
        plain = split_plain_columns(quoted, separator, width) if taken > _CHARACTERS_WORTH_ARROW else None
        columns = plain or split_columns(quoted, separator, width)
        if block := columns and named.of_columns(lines.number + 1, columns):
            lines.number += len(block.numbers)
        else:
            lines.put_back(text, lines.number)
            block = named.of_rows(row_by_row())
        if block and ("'" in text or not columns):
            block = block._replace(columns=[_unguarded(cells) for cells in block.columns])
        if block:
            yield block


def _unguarded(cells: list[str]) -> list[str]:
    return list(map(unguarded, cells)) if "'" in "".join(cells) else cells


class _NamedColumns:
    """Leaves out the columns that have no name. Only an index, at the left edge, may have values."""

    def __init__(self, path: AnyPath, layout: TableLayout) -> None:
        names = layout.header or []
        self._path, self._named = path, [column for column, name in enumerate(names) if name.strip()]
        self._width, first = self._named[-1] + 1, self._named[0] if layout.has_index else 0
        self._gaps = sorted(set(range(first, self._width)).difference(self._named))
        self.header = Block([layout.line], [names[column] for column in self._named])

    def of_rows(self, rows: Iterable[Row]) -> Block | None:
        numbers, filled, width = [], [], self._width
        for line, cells in rows:
            cells += [""] * (width - len(cells))
            for column in (*self._gaps, *range(width, len(cells))):
                if cells[column].strip():
                    raise error_at(self._path, line, _stray_cell(cells[column], column, width))
            numbers.append(line)
            filled += cells[:width]
        return Block(numbers, [filled[column::width] for column in self._named]) if numbers else None

    def of_columns(self, first: int, columns: list[Column]) -> Block | None:
        """Return None if there is a stray value, whose line `of_rows` then names."""
        if any(
            "".join(cell_list(columns[at])).strip() for at in (*self._gaps, *range(self._width, len(columns)))
        ):
            return None
        return Block(range(first, first + len(columns[0])), [columns[column] for column in self._named])


def _stray_cell(cell: str, column: int, width: int) -> str:
    found = f"{excerpt(cell)} stands in column {column + 1}"
    if column < width:
        return f"{found}, which has no name in the header. Name the column or remove it."
    return (
        f"The row has more cells than the header's {width}: {found}. Quote a cell that holds the separator."
    )
