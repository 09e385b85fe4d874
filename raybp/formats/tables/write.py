"""Writes a table a chunk of rows at a time, as CSV, Parquet or xlsx. Text stays text, and floats exact."""

import logging
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import IO, Any, TextIO

import numpy as np

from raybp.errors import FormatError, suggest
from raybp.files import limits
from raybp.files.paths import AnyPath, excerpt, suffix_of, without_secrets
from raybp.files.writing import binary_output, text_output

Rows = Iterable[Sequence[object]]
Cells = Sequence[Any] | np.ndarray  # Of one column. An array holds floats.

TABLE_FORMATS = ("csv", "tsv", "parquet", "xlsx")

# Text that already looks guarded is guarded again, so that reading it back is never ambiguous.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=@]|\s*[-+].)", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+](?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?%?\s*")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MAX_CELL_CHARACTERS = 32_767
_ROW_GROUP_CELLS = 2**20
_CELLS_AT_ONCE = 2**16


class TableWriter:
    """Cells are text, numbers and booleans. None and NaN are empty."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._rows_at_once = max(_CELLS_AT_ONCE // (len(columns) + 10), 64)

    def write(self, rows: Rows) -> None:
        """Add rows, of one cell per column."""
        rows = iter(rows)
        while some := list(islice(rows, self._rows_at_once)):
            self._add(list(zip(*some, strict=True)))

    def write_columns(self, columns: Sequence[Cells]) -> None:
        """Add rows that are given by column, which is quicker."""
        step = self._rows_at_once
        for first in range(0, len(columns[0]), step):
            self._add([cells[first : first + step] for cells in columns])

    def _add(self, columns: list[Cells]) -> None:
        raise NotImplementedError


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


def float_texts(values: np.ndarray, for_nan: str = "") -> list[str]:
    """Return the shortest text that gives each float back. That is slow, so equal values share it."""
    distinct, places = np.unique(np.ascontiguousarray(values, np.float64).view(np.int64), return_inverse=True)
    texts = np.array(list(map(repr, distinct.view(np.float64).tolist())), object)
    texts[np.isnan(distinct.view(np.float64))] = for_nan
    return texts[places].tolist()


class CsvWriter(TableWriter):
    """Writes the header at once. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def __init__(
        self, stream: TextIO, columns: Sequence[str], separator: str = ",", shown: str = "Output"
    ) -> None:
        super().__init__(columns)
        self._stream, self._separator, self._shown, self._has_guarded = stream, separator, shown, False
        self._needs_quotes = re.compile(f'["\r\n{separator}]').search
        self._may_need_care = re.compile(f'[-+=@"\t\r\n{separator}]').search
        self.write([columns])

    def _add(self, columns: list[Cells]) -> None:
        lines: Iterable[str] = map(self._separator.join, zip(*map(self._texts, columns), strict=True))
        if len(columns) == 1:  # An empty line would be no row.
            lines = (line or '""' for line in lines)
        self._stream.write("\n".join(lines) + "\n")

    def _texts(self, cells: Cells) -> Sequence[str]:
        types = {float} if isinstance(cells, np.ndarray) else set(map(type, cells))
        if types == {float}:
            return float_texts(np.asarray(cells))
        if types == {int}:
            return list(map(str, cells))
        if types == {str} and not self._may_need_care("".join(cells)):
            return list(cells)
        if types <= {str, type(None)}:
            texts = {cell: self._text(cell) for cell in dict.fromkeys(cells)}
            return list(map(texts.__getitem__, cells))
        return list(map(self._text, cells))

    def _text(self, cell: object) -> str:
        cell = self._guarded(cell) if isinstance(cell, str) else _plain(cell)
        text = "" if cell is None else str(cell)
        return '"' + text.replace('"', '""') + '"' if self._needs_quotes(text) else text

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


class _ParquetWriter(TableWriter):
    """Gathers small chunks into row groups, since the file's footer grows with their number."""

    def __init__(
        self, path: AnyPath, stream: IO[bytes], columns: Sequence[str], types: Sequence[type] | None
    ) -> None:
        import pyarrow
        import pyarrow.parquet

        super().__init__(columns)
        for name, count in Counter(columns).items():
            if count > 1:
                raise FormatError(f"{path}: Parquet cannot hold two columns named {name!r}.")
        self._arrow, self._path, self._stream, self._columns = pyarrow, path, stream, list(columns)
        known = {str: pyarrow.string(), float: pyarrow.float64(), int: pyarrow.int64(), bool: pyarrow.bool_()}
        self._types: list[Any] = [known[kind] for kind in types] if types else [None] * len(columns)
        self._declared = bool(types)
        self._pending: list[list[Cells]] = []
        self._pending_cells = 0
        self._writer: Any = None

    def _add(self, columns: list[Cells]) -> None:
        self._pending.append(columns)
        self._pending_cells += sum(map(len, columns))
        if self._pending_cells >= _ROW_GROUP_CELLS:
            self._flush()

    def close(self) -> None:
        try:
            if self._pending or self._writer is None:
                self._flush()
        finally:
            if self._writer is not None:
                self._writer.close()

    def _flush(self) -> None:
        pieces, self._pending, self._pending_cells = self._pending or [[()] * len(self._columns)], [], 0
        columns = (
            np.concatenate(own) if isinstance(own[0], np.ndarray) else list(chain.from_iterable(own))
            for own in zip(*pieces, strict=True)
        )
        arrays = [self._array(*column) for column in zip(self._columns, self._types, columns, strict=True)]
        table = self._arrow.table(arrays, names=self._columns)
        if self._writer is None:
            self._types = table.schema.types
            self._writer = self._arrow.parquet.ParquetWriter(self._stream, table.schema)
        self._writer.write_table(table)

    def _array(self, name: str, kind: Any, values: Cells) -> Any:
        is_text = kind == self._arrow.string() and self._declared
        if is_text and not set(map(type, values)) <= {str, type(None)}:  # A kept column may be typed.
            values = [None if _plain(value) is None else str(value) for value in values]
        try:
            array = self._arrow.array(values, kind, from_pandas=True)
        except (self._arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise FormatError(f"{self._path}: Column {name!r} does not hold one type: {error}") from None
        return array.cast(self._arrow.string()) if self._arrow.types.is_null(array.type) else array


class _SheetWriter(TableWriter):
    def __init__(self, path: AnyPath, stream: IO[bytes], columns: Sequence[str]) -> None:
        import openpyxl

        super().__init__(columns)
        self._path, self._stream = path, stream
        if len(columns) > limits.MAX_SHEET_COLUMNS:
            raise self._too_large(f"{limits.MAX_SHEET_COLUMNS:,} columns")
        self._book = openpyxl.Workbook(write_only=True)
        self._sheet = self._book.create_sheet("Results")
        self._new_cell = openpyxl.cell.WriteOnlyCell
        self._row_count = 0
        self.write([columns])

    def _add(self, columns: list[Cells]) -> None:
        for row in zip(*columns, strict=True):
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
