"""Streams the rows of an xlsx workbook, as the text that its owner sees."""

import datetime
import os
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice, repeat
from typing import IO, Any, NamedTuple

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils import range_boundaries

from raybp.errors import FormatError, RaybpError
from raybp.files import limits
from raybp.files.paths import error_at
from raybp.formats.tables.delimited import Row
from raybp.formats.tables.sniff import SEARCHED_ROWS, IsKnown, Opening, TableLayout

_PERCENT = re.compile(r"0(?:\.(0+))?%")
_ZERO_PADDED = re.compile(r"00+")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")
# A program that cannot compute formulas stores 0 for each, and leaves one of these marks.
_NEVER_COMPUTED = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)|calcOnSave=["'](?:0|false)""")


class Rounded(str):
    """A number as a sheet shows it, with fewer digits than its `exact` text."""

    exact: str


class _Merge(NamedTuple):
    """A range of merged cells, counted from 1 and inclusive."""

    left: int
    top: int
    right: int
    bottom: int


@contextmanager
def open_sheet(shown: str, file: IO[bytes], is_known: IsKnown) -> Iterator[tuple[TableLayout, Iterator[Row]]]:
    """Yield the layout of the sheet that holds the table, and the rows under its header."""
    with _understanding(shown):
        zeros_are_suspect = _inspect_archive(shown, file)
        with closing(_open(file, formulas=False)) as book:
            sheet = _choose_sheet(shown, book, is_known)
            merges = _merges(sheet)
            first_rows = list(islice(_unmerged(_texts(_cell_rows(sheet)), merges), SEARCHED_ROWS))
            layout = Opening(first_rows, is_known).layout(shown)
            named = {column for column, name in enumerate(layout.header or (), 1) if name.strip()}
            checked = _checked(shown, _cell_rows(sheet), _formula_rows(file, sheet.title), zeros_are_suspect)
            rows = _unmerged(_texts(checked), merges, named)
            yield layout, (row for row in rows if row[0] > layout.line and any(row[1]))


@contextmanager
def _understanding(shown: str) -> Iterator[None]:
    try:
        yield
    except (RaybpError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged archive makes its parts raise.
        raise FormatError(f"{shown}: The file is not a valid xlsx workbook: {error}") from None


def _inspect_archive(shown: str, file: IO[bytes]) -> bool:
    """Refuse an archive that unpacks past the limit. Return whether its formulas were never computed."""
    packed = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        if fault := limits.unpacking_fault(packed, sum(member.file_size for member in archive.infolist())):
            raise FormatError(f"{shown}: {fault}")
        books = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        return any(map(_NEVER_COMPUTED.search, books))


def _open(file: IO[bytes], *, formulas: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        return openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)


def _cell_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
    return enumerate(sheet.iter_rows(), 1)


def _texts(rows: Iterator[tuple[int, Any]]) -> Iterator[Row]:
    return ((line, list(map(_shown, cells))) for line, cells in rows)


def _choose_sheet(shown: str, book: Any, is_known: IsKnown) -> Any:
    openings = {
        sheet: Opening(list(islice(_texts(_cell_rows(sheet)), SEARCHED_ROWS)), is_known)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [sheet for sheet, opening in openings.items() if not opening.empty]
    chosen = [sheet for sheet in filled if openings[sheet].known_count] or filled
    if not chosen:
        raise FormatError(f"{shown}: The workbook is empty. It needs a header that names the variables.")
    if len(chosen) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in chosen)
        raise FormatError(
            f"{shown}: The table could be on any of the sheets {titles}. Hide or remove the others."
        )
    return chosen[0]


def _merges(sheet: Any) -> set[_Merge]:
    """Return a sheet's merged ranges. openpyxl gives them only if it holds the whole sheet in memory."""
    found, tail = set(), b""
    with sheet._get_source() as source:
        while block := source.read(2**20):
            found.update(_MERGED.findall(tail + block))
            tail = block[-200:]
    return {_Merge(*range_boundaries(text.decode())) for text in found}


def _unmerged(rows: Iterator[Row], merges: set[_Merge], across: Container[int] = ()) -> Iterator[Row]:
    """Repeat each merged range's value down its first column, and in the columns `across` that it covers."""
    starting = defaultdict(list)
    for merge in merges:
        starting[merge.top].append(merge)
    end = min(max((merge.bottom for merge in merges), default=0), limits.MAX_SHEET_ROWS)
    covered: dict[int, tuple[int, str]] = {}  # By column: the last row, and the value.
    for line, row in enumerate(chain(rows, repeat(None)), 1):
        if row is None and line > end:
            return
        texts = row[1] if row else []
        for left, _, right, bottom in starting.get(line, ()):
            value = texts[left - 1] if left <= len(texts) else ""
            covered |= {c: (bottom, value) for c in range(left, right + 1) if c == left or c in across}
        covered = {column: held for column, held in covered.items() if held[0] >= line}
        for column, (_, value) in covered.items():
            texts += [""] * (column - len(texts))
            texts[column - 1] = value
        yield line, texts


def _formula_rows(file: IO[bytes], title: str) -> Iterator[tuple[int, Any]]:
    with closing(_open(file, formulas=True)) as book:
        yield from _cell_rows(book[title])


def _checked(
    shown: str, rows: Iterator[tuple[int, Any]], formulas: Iterator[tuple[int, Any]], zeros_are_suspect: bool
) -> Iterator[tuple[int, Any]]:
    """Refuse a formula that was never computed. Only a cell that could be one costs a second reading."""

    def is_suspect(cell: Any) -> bool:
        if zeros_are_suspect:
            return not cell.value
        return cell.value is None and cell.data_type == "n"

    for line, cells in rows:
        if line > limits.MAX_SHEET_ROWS:
            raise error_at(shown, line, f"The sheet is past the limit of {limits.MAX_SHEET_ROWS:,} rows.")
        if suspects := [cell for cell in cells if cell is not EMPTY_CELL and is_suspect(cell)]:
            written = next(row for number, row in formulas if number == line)
            for cell in suspects:
                if written[cell.column - 1].data_type == "f":
                    raise error_at(
                        shown,
                        line,
                        f"Cell {cell.coordinate} has a formula that was never computed. "
                        "Open the workbook in a spreadsheet program, recalculate it and save it.",
                    )
        yield line, cells


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_shown(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _number_shown(value: float, number_format: str) -> str:
    if percent := _PERCENT.fullmatch(number_format):
        text = f"{value:.{len(percent[1] or '')}%}"
    elif isinstance(value, float) and not value.is_integer():
        text = f"{value:.15g}"  # A spreadsheet shows 15 digits at most.
    else:
        return str(int(value)).zfill(len(number_format) if _ZERO_PADDED.fullmatch(number_format) else 0)
    if float(text.replace("%", "e-2")) == value:
        return text
    rounded = Rounded(text)
    rounded.exact = repr(value)
    return rounded
