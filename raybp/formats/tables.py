"""Tables of cases, read and written a row at a time. Every cell that is read is text."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, excerpt, suffix_of
from raybp.files.reading import open_bytes, reading
from raybp.formats.delimited import delimited_rows
from raybp.formats.table_header import IsKnown, Row
from raybp.formats.table_output import CsvWriter, TableWriter, table_output

__all__ = ["CsvWriter", "Table", "TableWriter", "open_table", "table_output"]

_ZIP_MAGIC = b"PK\x03\x04"
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")


@dataclass(frozen=True)
class Table:
    """`rows` yields each case's line number and one cell per name in `header`. It can be read once."""

    header: list[str]
    rows: Iterator[Row]


@contextmanager
def open_table(path: AnyPath, is_known: IsKnown) -> Iterator[Table]:
    """Open a CSV, TSV or xlsx file, which may be gzipped.

    is_known: whether a cell names a column that the caller expects. It finds the separator, the sheet and
    the header under a title. A header is returned even if it has no known name.
    """
    suffix = suffix_of(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise FormatError(f"{path}: Cases cannot be read from {suffix} files. Save the table as CSV or xlsx.")
    with open_bytes(path) as stream:
        with reading(path):
            zipped = stream.peek(4).startswith(_ZIP_MAGIC)
        if zipped or suffix in (".xlsx", ".xlsm"):
            from raybp.formats.workbook import workbook_rows

            rows = workbook_rows(path, stream, is_known)
        else:
            rows = delimited_rows(path, stream, is_known)
        with closing(rows):
            line, names = next(rows)
            header = [name for name in names if name.strip()]
            repeated, count = Counter(header).most_common(1)[0]
            if count > 1:
                raise error_at(path, line, f"The header has the column {excerpt(repeated)} twice.")
            yield Table(header, _named_cells(path, rows, names))


def _named_cells(path: AnyPath, rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    named = [column for column, name in enumerate(names) if name.strip()]
    width = named[-1] + 1
    gaps = sorted(set(range(width)).difference(named))
    for line, cells in rows:
        if gaps or len(cells) != width:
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
