"""Writes a table a chunk of rows at a time, as CSV, Parquet or xlsx. Text stays text, and floats exact."""

import csv
import logging
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any, Protocol, TextIO

import numpy as np

from raybp.errors import FormatError, suggest
from raybp.files import limits
from raybp.files.paths import AnyPath, excerpt, suffix_of, without_secrets
from raybp.files.writing import binary_output, text_output

Rows = Iterable[Sequence[object]]

TABLE_FORMATS = ("csv", "tsv", "parquet", "xlsx")

# Text that already looks guarded is guarded again, so that reading it back is never ambiguous.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=@]|\s*[-+].)", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+](?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?%?\s*")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MAX_CELL_CHARACTERS = 32_767
_ROW_GROUP_CELLS = 2**20


class TableWriter(Protocol):
    def write(self, rows: Rows) -> None:
        """Add rows of text, numbers and booleans, one per column. None and NaN are empty cells."""


@contextmanager
def table_output(
    path: AnyPath, columns: Sequence[str], format: str | None = None, *, types: Sequence[type] | None = None
) -> Iterator[TableWriter]:
    """Yield a writer whose table replaces `path` if the block succeeds.

    format: one of TABLE_FORMATS. By default the suffix decides.
    types: str, float, int or bool for each column. Only Parquet needs them; without them it goes by the
    first rows, in which a column of only None is text.
    """
    chosen = (format or suffix_of(path).lstrip(".")).lower()
    shown = without_secrets(path)
    if chosen not in TABLE_FORMATS:
        raise FormatError(f"{shown}: There is no table format {chosen!r}. {suggest(chosen, TABLE_FORMATS)}")
    if chosen in ("csv", "tsv"):
        with text_output(path) as text:
            yield CsvWriter(text, columns, "," if chosen == "csv" else "\t", shown)
    elif chosen == "parquet":
        with binary_output(path) as stream, closing(_ParquetWriter(shown, stream, columns, types)) as parquet:
            yield parquet
    else:
        with binary_output(path) as stream, closing(_SheetWriter(shown, stream, columns)) as sheet:
            yield sheet


def _plain(value: object) -> object:
    """Return a Python value, with None for NaN."""
    if isinstance(value, np.generic):
        value = value.item()
    return None if value != value else value


class CsvWriter:
    """Writes the header at once. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def __init__(
        self, stream: TextIO, columns: Sequence[str], separator: str = ",", shown: str = "Output"
    ) -> None:
        self._shown, self._has_guarded = shown, False
        self._writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
        # Before Python 3.13, csv leaves a lone carriage return unquoted unless it also ends the lines.
        self._quoting_writer = csv.writer(
            stream, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
        )
        self.write([columns])

    def write(self, rows: Rows) -> None:
        for row in rows:
            cells = [self._guarded(cell) if isinstance(cell, str) else _plain(cell) for cell in row]
            has_return = any("\r" in cell for cell in cells if isinstance(cell, str))
            (self._quoting_writer if has_return else self._writer).writerow(cells)

    def _guarded(self, text: str) -> str:
        if not _needs_guard(text):
            return text
        if not self._has_guarded:
            self._has_guarded = True
            logging.getLogger("raybp").warning(
                f"{self._shown}: Text that a spreadsheet would run as a formula, such as {excerpt(text)}, was given "
                "a leading apostrophe. raybp drops it when reading; for other programs, write Parquet or xlsx."
            )
        return "'" + text


def _needs_guard(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text.lstrip("'"))


def unguarded(cell: str) -> str:
    """Return a cell of CSV without the apostrophe that `CsvWriter` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


class _ParquetWriter:
    """Gathers small chunks into row groups, since the file's footer grows with their number."""

    def __init__(
        self, path: AnyPath, stream: IO[bytes], columns: Sequence[str], types: Sequence[type] | None
    ) -> None:
        import pyarrow
        import pyarrow.parquet

        for name, count in Counter(columns).items():
            if count > 1:
                raise FormatError(f"{path}: Parquet cannot hold two columns named {name!r}.")
        self._arrow, self._path, self._stream, self._columns = pyarrow, path, stream, list(columns)
        known = {str: pyarrow.string(), float: pyarrow.float64(), int: pyarrow.int64(), bool: pyarrow.bool_()}
        self._types: list[Any] = [known[kind] for kind in types] if types else [None] * len(columns)
        self._declared = bool(types)
        self._pending: list[Sequence[object]] = []
        self._writer: Any = None

    def write(self, rows: Rows) -> None:
        for row in rows:
            self._pending.append(tuple(row))
            if len(self._pending) * len(self._columns) >= _ROW_GROUP_CELLS:
                self._flush()

    def close(self) -> None:
        try:
            if self._pending or self._writer is None:
                self._flush()
        finally:
            if self._writer is not None:
                self._writer.close()

    def _flush(self) -> None:
        rows, self._pending = self._pending, []
        columns = zip(*rows, strict=True) if rows else [()] * len(self._columns)
        arrays = [self._array(*column) for column in zip(self._columns, self._types, columns, strict=True)]
        table = self._arrow.table(arrays, names=self._columns)
        if self._writer is None:
            self._types = table.schema.types
            self._writer = self._arrow.parquet.ParquetWriter(self._stream, table.schema)
        self._writer.write_table(table)

    def _array(self, name: str, kind: Any, values: Sequence[object]) -> Any:
        if kind == self._arrow.string() and self._declared:  # A kept column of a Parquet file may be typed.
            values = [None if _plain(value) is None else str(value) for value in values]
        try:
            array = self._arrow.array(values, kind, from_pandas=True)
        except (self._arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise FormatError(f"{self._path}: Column {name!r} does not hold one type: {error}") from None
        return array.cast(self._arrow.string()) if self._arrow.types.is_null(array.type) else array


class _SheetWriter:
    def __init__(self, path: AnyPath, stream: IO[bytes], columns: Sequence[str]) -> None:
        import openpyxl

        self._path, self._stream = path, stream
        if len(columns) > limits.MAX_SHEET_COLUMNS:
            raise self._too_large(f"{limits.MAX_SHEET_COLUMNS:,} columns")
        self._book = openpyxl.Workbook(write_only=True)
        self._sheet = self._book.create_sheet("Results")
        self._new_cell = openpyxl.cell.WriteOnlyCell
        self._row_count = 0
        self.write([columns])

    def write(self, rows: Rows) -> None:
        for row in rows:
            self._row_count += 1
            if self._row_count > limits.MAX_SHEET_ROWS:
                raise self._too_large(f"{limits.MAX_SHEET_ROWS:,} rows")
            self._sheet.append([self._cell(_plain(value)) for value in row])

    def close(self) -> None:
        """Save even after a failure, since only that removes openpyxl's own temporary files."""
        with tempfile.TemporaryFile() as archive:  # A zip archive needs seeking, which gzip does not offer.
            self._book.save(archive)
            archive.seek(0)
            shutil.copyfileobj(archive, self._stream)

    def _cell(self, value: object) -> Any:
        if value is None or isinstance(value, bool):
            return value
        text = str(value)
        if len(text) > _MAX_CELL_CHARACTERS or _NOT_IN_XML.search(text):
            raise FormatError(
                f"{self._path}: A sheet cannot hold {excerpt(text)}, which has a control character or over "
                f"{_MAX_CELL_CHARACTERS:,} characters. Write CSV or Parquet."
            )
        # Left to itself, openpyxl would make formulas of text and cut floats to 16 digits.
        cell = self._new_cell(self._sheet, text)
        if isinstance(value, int):
            is_number = abs(value) < 10**15  # A spreadsheet would round a longer one, such as an id.
        else:
            is_number = isinstance(value, float) and math.isfinite(value)
        cell.data_type = "n" if is_number else "s"
        return cell

    def _too_large(self, limit: str) -> FormatError:
        return FormatError(f"{self._path}: A sheet holds at most {limit}. Write CSV or Parquet.")
