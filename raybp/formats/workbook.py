"""Streams the rows of an xlsx workbook, from its header on, as the text that its owner sees."""

import datetime
import io
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.paths import AnyPath, error_at
from raybp.files.reading import reading
from raybp.formats.table_header import SEARCHED_ROWS, IsKnown, Opening, Row

_PERCENT = re.compile(r"0(?:\.(0+))?%")
_ZERO_PADDED = re.compile(r"00+")


def workbook_rows(path: AnyPath, stream: io.BufferedReader, is_known: IsKnown) -> Generator[Row, None, None]:
    # A zip archive needs seeking, which a pipe or gzip does not offer.
    with tempfile.TemporaryFile() as file, _understanding(path):
        with reading(path):
            shutil.copyfileobj(stream, file)
        _check_expansion(path, file)
        with closing(_open(file, formulas=False)) as book:
            sheet, opening = _choose_sheet(path, book, is_known)
            start = opening.header_line(path)
            formulas = _formula_rows(file, sheet.title)
            for line, cells in _cell_rows(sheet):
                if line > limits.MAX_SHEET_ROWS:
                    raise error_at(
                        path, line, f"The sheet is past the limit of {limits.MAX_SHEET_ROWS:,} rows."
                    )
                if line >= start:
                    _refuse_uncomputed(path, line, cells, formulas)
                    texts = list(map(_shown, cells))
                    if any(texts):
                        yield line, texts


@contextmanager
def _understanding(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (FormatError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged archive makes its parts raise.
        raise FormatError(f"{path}: The file is not a valid xlsx workbook: {error}") from None


def _check_expansion(path: AnyPath, file: IO[bytes]) -> None:
    packed = file.tell()
    with zipfile.ZipFile(file) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if fault := limits.unpacking_fault(packed, unpacked):
        raise FormatError(f"{path}: {fault}")


def _open(file: IO[bytes], *, formulas: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        return openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)


def _cell_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
    return enumerate(sheet.iter_rows(), 1)


def _choose_sheet(path: AnyPath, book: Any, is_known: IsKnown) -> tuple[Any, Opening]:
    openings = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            rows = [
                (line, list(map(_shown, cells))) for line, cells in islice(_cell_rows(sheet), SEARCHED_ROWS)
            ]
            openings[sheet] = Opening(rows, is_known)
    filled = [sheet for sheet, opening in openings.items() if not opening.empty]
    chosen = [sheet for sheet in filled if openings[sheet].known_count] or filled
    if not chosen:
        raise FormatError(f"{path}: The workbook is empty. It needs a header that names the variables.")
    if len(chosen) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in chosen)
        raise FormatError(
            f"{path}: The cases could be on any of the sheets {titles}. Hide or remove the others."
        )
    return chosen[0], openings[chosen[0]]


def _formula_rows(file: IO[bytes], title: str) -> Iterator[tuple[int, Any]]:
    with closing(_open(file, formulas=True)) as book:
        yield from _cell_rows(book[title])


def _refuse_uncomputed(path: AnyPath, line: int, cells: Any, formulas: Iterator[tuple[int, Any]]) -> None:
    """A formula with no stored value looks empty. Only stored, empty cells cost a second reading."""
    suspects = [
        cell for cell in cells if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"
    ]
    if suspects:
        written = next(row for number, row in formulas if number == line)
        for cell in suspects:
            if written[cell.column - 1].data_type == "f":
                raise error_at(
                    path,
                    line,
                    f"Cell {cell.coordinate} has a formula with no stored value. "
                    "Open the workbook in a spreadsheet program and save it.",
                )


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
        return f"{value:.{len(percent[1] or '')}%}"
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.15g}"  # A spreadsheet shows 15 digits at most.
    return str(int(value)).zfill(len(number_format) if _ZERO_PADDED.fullmatch(number_format) else 0)
