"""Reads CSV or Parquet too long for one process: find the columns once, then read chunks anywhere."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from raybp.errors import FormatError, InputError
from raybp.files import limits
from raybp.files.folder import Folder
from raybp.files.paths import AnyPath, error_at, excerpt, is_uri
from raybp.files.reading import open_bytes, reading
from raybp.formats.tables.columns import NUMBER, as_text, decimal_points, whole_numbers, without_guards
from raybp.formats.tables.delimited import ALIGNED, Lines, decoded
from raybp.formats.tables.parts import Part, table_parts
from raybp.formats.tables.read import MISSING, PARQUET_MAGIC, ZIP_MAGIC
from raybp.formats.tables.sniff import COMMENT, Expected, first_lines, sniff

CHUNK_BYTES = 48 * 2**20
_ROWS_PER_CHUNK = 2_000_000
_LINE_SEARCH_BYTES = 2**16
_MISSING = [*MISSING, "nan", "NULL", "null", "None", "N/A", "#N/A"]  # Unless quoted.
_COMMENT_LINE = re.compile(rb"[\r\n][#%]+(?: [^\r\n]*)?(?=[\r\n])")
_LINE_ENDS = (b"\n", b"\r")
_BYTE_ORDER_MARK = "\ufeff".encode()
_OPEN_QUOTE = (
    "A quotation mark is not closed on its line, near {}. Close or remove it: a row must be one line."
)


@dataclass(frozen=True)
class Columns:
    """The columns to read: `ids` that name something, and then any that hold numbers."""

    expected: Expected
    in_header: Callable[[list[str]], list[int] | None]  # Returns their positions, if a header has them.
    in_order: Callable[[int], list[int] | None]  # The same without a header, given the number of columns.
    ids: int


class Block(NamedTuple):
    """Some rows of the picked columns, as text with null for a missing value, and counts of what was left out."""

    table: Any
    skipped: int  # Comments, and rows with nothing in the picked columns.
    like_header: int  # Rows that equal the header in every column.


@dataclass(frozen=True)
class TableFile:
    path: str  # Absolute, since a worker has another working directory.
    shown: str
    folder: Folder
    name: str
    size: int
    partition: dict[str, str]  # Columns that follow the file's own.
    header: list[str] | None
    width: int
    picked: Sequence[int] = ()
    ids: int = 0
    numeric: Sequence[int] = ()  # The columns of text whose first rows are all numbers.
    separator: str | None = None  # None: Parquet.
    data_start: int = 0  # In bytes of UTF-8.
    encoding: str | None = None
    is_streamed: bool = False  # Compressed or in another encoding, so it is read from its start.

    @property
    def names(self) -> list[str]:
        own = self.header or [f"column {column + 1}" for column in range(self.width)]
        return [*own, *self.partition]

    @property
    def stored(self) -> list[int]:
        """The picked columns that are in the file itself."""
        return [column for column in dict.fromkeys(self.picked) if column < self.width] or [0]

    def is_in_reach(self) -> bool:
        return self.folder.reaches(self.name, self.size)

    def chunks(self) -> list["Chunk"]:
        if self.separator is None:
            with _parquet(self.folder, self.name) as file:
                rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            step = max(_ROWS_PER_CHUNK // max(rows, default=1), 1) if any(rows) else 1
            return [Chunk(self, first, min(first + step, len(rows))) for first in range(0, len(rows), step)]
        if self.is_streamed:
            return [Chunk(self, self.data_start, self.size)]
        starts = range(self.data_start, self.size, CHUNK_BYTES)
        return [Chunk(self, start, min(start + CHUNK_BYTES, self.size)) for start in starts]


@dataclass(frozen=True)
class Chunk:
    """Some row groups, the lines that begin within some bytes, or all of a streamed file."""

    file: TableFile
    start: int
    end: int

    def blocks(self) -> Iterator[Block]:
        """Yield the rows in blocks of bounded size."""
        file = self.file
        try:
            if file.separator is None:
                yield from self._parquet_blocks()
            else:
                for text in self._streamed_text() if file.is_streamed else [self._text()]:
                    yield _CsvBlock(file, text).read()
        except UnicodeError:
            with open_bytes(file.path) as stream:
                deque(Lines(file.path, stream, file.encoding), 0)  # Finds the line, and raises.
            raise FormatError(f"{file.shown}: The text cannot be decoded.") from None
        except FormatError:
            raise
        except InputError as error:
            raise FormatError(f"{file.shown}: {error}") from None

    def _parquet_blocks(self) -> Iterator[Block]:
        file = self.file
        names = {column: file.names[column] for column in file.stored}
        ids, groups, wanted = file.picked[: file.ids], range(self.start, self.end), list(names.values())
        with _parquet(file.folder, file.name) as parquet:
            for batch in parquet.iter_batches(_ROWS_PER_CHUNK, groups, wanted, use_threads=False):
                texts = {column: as_text(batch[name], column in ids) for column, name in names.items()}
                yield _block(file, texts)

    def _text(self) -> bytes:
        start = self.start if self.start == self.file.data_start else self._line_start(self.start)
        return self.file.folder.read(self.file.name, start, max(self._line_start(self.end), start))

    def _streamed_text(self) -> Iterator[bytes]:
        """Yield whole lines in UTF-8."""
        file, rest, unread = self.file, b"", self.start
        with open_bytes(file.path) as stream, decoded(stream, file.encoding) as text, reading(file.path):
            while block := text.read(CHUNK_BYTES).encode() if file.encoding else stream.read(CHUNK_BYTES):
                block, unread = rest + block[unread:], max(unread - len(block), 0)
                end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
                rest = block[end:]
                if len(rest) > max(limits.MAX_LINE_CHARACTERS, CHUNK_BYTES):
                    raise _long_line()
                yield block[:end]
            yield rest

    def _line_start(self, offset: int) -> int:
        """Return where the first line that begins at or after `offset` does."""
        file = self.file
        for at in range(offset - 1, offset + limits.MAX_LINE_CHARACTERS, _LINE_SEARCH_BYTES):
            if at >= file.size - 1:
                return file.size
            text = file.folder.read(file.name, at, min(at + _LINE_SEARCH_BYTES, file.size))
            if end := re.search(rb"[\r\n]", text):
                return at + end.end()
        raise _long_line()


class _CsvBlock:
    """Whole lines of delimited text. Each line that is not empty becomes a row, is counted, or is an error."""

    def __init__(self, file: TableFile, text: bytes) -> None:
        assert file.separator is not None
        self._file, self._separator, self._comments = file, file.separator, 0
        if _BYTE_ORDER_MARK[:1] in text:  # Files that were joined end to end each bring one.
            text = text.replace(_BYTE_ORDER_MARK, b"")
        if (file.header is None or file.separator == ALIGNED) and (b"#" in text or b"%" in text):
            # Here a comment may happen to have as many words as a row has cells.
            text, self._comments = _COMMENT_LINE.subn(b"", b"\n" + text + b"\n")
        if file.separator == ALIGNED:
            text = _single_spaced(text)
        # An empty last row shows, by being swallowed, a quotation mark that is never closed.
        last_row = b'""' + file.separator.encode() * (file.width - 1) + b"\n"
        self._has_quotes = b'"' in text
        spaces = {" ", "\t"} - {file.separator}
        self._may_be_padded = (
            self._has_quotes or not text.isascii() or any(space.encode() in text for space in spaces)
        )
        self._text = text + (last_row if text.endswith(_LINE_ENDS) else b"\n" + last_row)

    def read(self) -> Block:
        file = self._file
        columns, misfits = self._parse(file.stored, pa.string())
        count = len(columns[file.stored[0]])
        if self._has_quotes and count + len(misfits) != _line_count(self._text):
            self._refuse_swallowed_rows()
        columns = {number: self._cleaned(column[:-1]) for number, column in columns.items()}
        if file.header is not None and not file.partition and _equal_to(file.header, columns).true_count:
            every = self._parse(range(file.width), pa.string())[0]
            repeats = _equal_to(
                file.header, {number: self._cleaned(cells[:-1]) for number, cells in every.items()}
            )
            columns = {number: column.filter(pc.invert(repeats)) for number, column in columns.items()}
        like_header = count - 1 - len(columns[file.stored[0]])
        return _block(file, columns, self._comments + sum(misfits), like_header)

    def _parse(self, wanted: Sequence[int], cell_type: Any) -> tuple[dict[int, Any], list[bool]]:
        """Return some columns, and for each row of another width whether it is a comment or else blank."""
        width, names = self._file.width, list(map(str, range(self._file.width)))
        misfits, faults = [], []

        def misfit(row: Any) -> str:
            if re.search("[\r\n]", row.text):
                faults.append(_OPEN_QUOTE.format(excerpt(row.text)))
            elif not row.text.strip(f"{self._separator} \t\x1a") or COMMENT.match(row.text):
                misfits.append(bool(COMMENT.match(row.text)))
                return "skip"
            faults.append(f"The row {excerpt(row.text)} has {row.actual_columns} cells, not {width}.")
            return "error"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(self._text),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(self._text) + 2
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, invalid_row_handler=misfit),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, cell_type),
                    include_columns=[names[column] for column in wanted],
                    null_values=_MISSING,
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid as error:
            if not faults:
                self._text.decode()  # Raises if the encoding is the cause.
            raise InputError(faults[0] if faults else str(error)[:300]) from None
        return {column: table[names[column]].combine_chunks() for column in wanted}, misfits

    def _refuse_swallowed_rows(self) -> None:
        """Allow a cell of several lines only in a column that is not read, and with too few separators for a row."""
        file = self._file
        for number, cells in self._parse(range(file.width), pa.binary())[0].items():
            broken = cells.filter(pc.match_substring_regex(cells, r"[\r\n]"))
            for cell in broken.to_pylist():
                if number in file.picked or cell.count(self._separator.encode()) >= file.width - 1:
                    raise InputError(_OPEN_QUOTE.format(excerpt(cell.decode(errors="replace"))))

    def _cleaned(self, cells: Any) -> Any:
        """Remove padding, quotes after padding, and the guards of raybp's own output."""
        trimmed = pc.utf8_trim_whitespace(cells) if self._may_be_padded else cells
        if self._may_be_padded and not trimmed.equals(cells):
            padded = pc.not_equal(trimmed, cells)
            trimmed = pc.if_else(pc.and_(padded, pc.is_in(trimmed, pa.array(_MISSING))), None, trimmed)
            if self._has_quotes:
                trimmed = pc.if_else(padded, pc.replace_substring_regex(trimmed, r'^"(.*)"$', r"\1"), trimmed)
        return without_guards(trimmed) if b"'" in self._text else trimmed


def _line_count(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def _single_spaced(text: bytes) -> bytes:
    """Return aligned columns with one space between cells and none around them. Quoted text stays."""
    pieces = text.split(b'"')
    bare = b'"'.join(pieces[::2]).replace(b"\t", b" ")
    while b"  " in bare:
        bare = bare.replace(b"  ", b" ")
    for end in _LINE_ENDS:
        if end in bare:
            bare = bare.replace(b" " + end, end).replace(end + b" ", end)
    pieces[::2] = bare.strip(b" ").split(b'"')
    return b'"'.join(pieces)


def _equal_to(header: list[str], columns: dict[int, Any]) -> Any:
    matches = (pc.equal(cells, header[number]) for number, cells in columns.items())
    return reduce(pc.and_, matches).fill_null(False)


def _block(file: TableFile, stored: dict[int, Any], skipped: int = 0, like_header: int = 0) -> Block:
    count, values = len(stored[file.stored[0]]), list(file.partition.values())
    columns = []
    for position, number in enumerate(file.picked):
        cells = stored[number] if number < file.width else pa.repeat(values[number - file.width], count)
        if position >= file.ids:
            cells = decimal_points(cells, file.separator)
        elif number in file.numeric:
            cells = whole_numbers(cells)
        columns.append(cells)
    table = pa.table(columns, names=list(map(str, range(len(columns)))))
    filled = reduce(pc.or_, (pc.not_equal(cells, "").fill_null(False) for cells in columns))
    return Block(
        table.filter(filled) if filled.false_count else table, skipped + filled.false_count, like_header
    )


def _long_line() -> InputError:
    return InputError(f"A line is past the limit of {limits.MAX_LINE_CHARACTERS:,} characters.")


@dataclass(frozen=True)
class ChunkedTable:
    shown: str
    files: list[TableFile]

    def chunks(self) -> list[Chunk]:
        return [chunk for file in self.files for chunk in file.chunks()]

    @property
    def ignored(self) -> list[str]:
        """The columns that are not read."""
        first = self.files[0]
        return [name for column, name in enumerate(first.names) if name and column not in first.picked]


def open_chunked(locations: Sequence[AnyPath], columns: Columns, encoding: str | None = None) -> ChunkedTable:
    """Open files and folders of files as one table. Empty files are passed over."""
    parts = [part for location in locations for part in table_parts(location)]
    if not parts:
        raise FormatError("The list of files is empty.")
    files = [file for part in parts if (file := _open_file(part, columns, encoding))]
    if not files:
        raise FormatError(f"{Folder(locations[0]).shown}: The table is empty.")
    bare = [file for file in files if file.header is None]
    for file in files if bare else ():
        if file.picked != bare[0].picked:
            raise FormatError(
                f"{bare[0].shown}: This file has no header, and {file.shown} has its columns in another order. "
                "Give every file a header."
            )
    return ChunkedTable(files[0].shown + (f" and {len(files) - 1:,} more" if files[1:] else ""), files)


def _open_file(part: Part, columns: Columns, encoding: str | None) -> TableFile | None:
    folder, name = Folder.around(part.path)
    if not folder.has(name):
        raise FormatError(f"{folder.label(name)}: There is no such file.")
    size = folder.info(name).size
    magic = folder.read(name, 0, min(size, 5))
    path = part.path if is_uri(part.path) else os.path.abspath(part.path)
    file, line = TableFile(path, folder.label(name), folder, name, size, {}, None, 0, ids=columns.ids), 0
    if magic.startswith(ZIP_MAGIC):
        raise FormatError(
            f"{file.shown}: This is a workbook or a zip archive. Save the table as CSV or Parquet."
        )
    if magic == PARQUET_MAGIC:
        with _parquet(folder, name) as parquet:
            file = replace(file, header=parquet.schema_arrow.names, width=len(parquet.schema_arrow))
    else:
        with open_bytes(part.path) as stream:
            with reading(part.path):
                is_streamed = bool(encoding) or stream.peek(5)[:5] != magic
            lines = first_lines(part.path, Lines(part.path, stream, encoding))
        if not (layout := sniff(part.path, lines, columns.expected)):
            return None
        line, header = layout.line, layout.header and [cell.strip() for cell in layout.header]
        width = len(header or layout.rows[0][1])
        above = line + "".join(layout.header).count("\n") if layout.header else line - 1
        rows = [cells for _, cells in layout.rows if len(cells) == width and cells != layout.header]
        file = replace(
            file,
            header=header,
            width=width,
            numeric=[number for number, column in enumerate(zip(*rows, strict=True)) if _all_numbers(column)],
            separator=layout.separator,
            data_start=len("".join(lines[:above]).encode()),
            encoding=encoding,
            is_streamed=is_streamed,
        )
    added = {column: value for column, value in part.partition.items() if column not in (file.header or ())}
    numeric = [file.width + number for number, value in enumerate(added.values()) if _all_numbers([value])]
    file = replace(file, partition=added, numeric=[*file.numeric, *numeric])
    picked = columns.in_header(file.names) if file.header else columns.in_order(file.width)
    if picked is None:
        cause = f"The columns are {excerpt(', '.join(file.names))}. {columns.expected.advice}"
        raise error_at(part.path, line, cause) if line else FormatError(f"{file.shown}: {cause}")
    return replace(file, picked=picked)


def _all_numbers(cells: Sequence[str]) -> bool:
    return all(NUMBER.fullmatch(text) for text in map(str.strip, cells) if text and text not in _MISSING)


@contextmanager
def _parquet(folder: Folder, name: str) -> Iterator[Any]:
    with folder.failures("read the file", name), folder.system.open_input_file(folder.path(name)) as file:
        yield pq.ParquetFile(file)
