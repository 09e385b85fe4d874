"""Tables too long for one process, as CSV or Parquet: find the columns once, then read chunks anywhere."""

import csv
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.folder import Folder
from raybp.files.paths import AnyPath, error_at, excerpt
from raybp.files.reading import not_utf8
from raybp.formats.tables.sniff import SEARCHED_ROWS
from raybp.model.names import fold

CHUNK_BYTES = 48 * 2**20
_ROWS_PER_CHUNK = 2_000_000
_OPENING_BYTES, _LINE_SEARCH_BYTES = 2**20, 2**16
_SEPARATORS = ",\t;| "
_COMMENT = re.compile(r"[#%]([\s#%]|$)")

Picker = Callable[[list[str]], list[int] | None]


@dataclass(frozen=True)
class Columns:
    """`in_header` returns the wanted columns if a row is their header, and `in_data` if there is no header."""

    in_header: Picker
    in_data: Picker
    advice: str


def named(*choices: Sequence[str]) -> Picker:
    """Pick the columns of the first choice of names that a header has, whatever their case and punctuation."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_.-]", "", fold(name))

    def pick(cells: list[str]) -> list[int] | None:
        for names in choices:
            for header, wanted in ((cells, names), (list(map(plain, cells)), list(map(plain, names)))):
                if all(header.count(name) == 1 for name in wanted):
                    return [header.index(name) for name in wanted]
        return None

    return pick


EVIDENCE_COLUMNS = Columns(
    named(("variable", "state"), ("id", "state"), ("node", "state")),
    lambda _: None,
    "It needs the columns variable and state.",
)


@dataclass(frozen=True)
class TableFile:
    folder: Folder
    name: str
    size: int
    header: list[str] | None
    width: int
    picked: list[int]
    separator: str | None  # None: Parquet.
    data_start: int = 0
    compression: str | None = None

    @property
    def shown(self) -> str:
        return self.folder.label(self.name)

    def is_in_reach(self) -> bool:
        try:
            return bool(self.folder.info(self.name).size == self.size)
        except FormatError:
            return False

    def chunks(self) -> list["Chunk"]:
        if self.separator is None:
            with _parquet(self.folder, self.name) as file:
                rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            step = max(_ROWS_PER_CHUNK // max(rows, default=1), 1) if any(rows) else 1
            return [Chunk(self, first, min(first + step, len(rows))) for first in range(0, len(rows), step)]
        if self.compression:
            return [Chunk(self, self.data_start, None)]
        starts = range(self.data_start, self.size, CHUNK_BYTES)
        return [Chunk(self, start, min(start + CHUNK_BYTES, self.size)) for start in starts]


@dataclass(frozen=True)
class Chunk:
    """Some row groups, the lines that begin within some bytes, or all of a compressed file."""

    file: TableFile
    start: int
    end: int | None

    def tables(self) -> Iterator[Any]:
        """Yield the picked columns as text, in tables of bounded size. Empty rows are left out."""
        for table in (
            self._parquet_tables() if self.file.separator is None else map(self._parsed, self._blocks())
        ):
            yield table.filter(_any([pc.not_equal(column, "") for column in table.columns]))

    def _parquet_tables(self) -> Iterator[Any]:
        file = self.file
        assert file.header is not None and self.end is not None
        names = [file.header[column] for column in file.picked]
        with _parquet(file.folder, file.name) as parquet:
            for batch in parquet.iter_batches(
                _ROWS_PER_CHUNK, range(self.start, self.end), names, use_threads=False
            ):
                yield _numbered([batch[name].cast(pa.string()).fill_null("") for name in names])

    def _blocks(self) -> Iterator[bytes]:
        file = self.file
        if self.end is not None:
            start = self.start if self.start == file.data_start else self._line_start(self.start)
            yield file.folder.read(file.name, start, max(self._line_start(self.end), start))
            return
        with _stream(file.folder, file.name, file.compression) as stream:
            stream.read(self.start)
            rest = b""
            while block := stream.read(CHUNK_BYTES):
                lines, _, rest = (rest + block).rpartition(b"\n")
                if len(rest) > max(limits.MAX_LINE_CHARACTERS, CHUNK_BYTES):
                    raise self._long_line()
                yield lines
            yield rest

    def _line_start(self, offset: int) -> int:
        """Return where the first line that begins at or after `offset` does."""
        file = self.file
        for at in range(offset - 1, offset + limits.MAX_LINE_CHARACTERS, _LINE_SEARCH_BYTES):
            if at >= file.size - 1:
                return file.size
            if end := re.search(
                rb"[\r\n]", file.folder.read(file.name, at, min(at + _LINE_SEARCH_BYTES, file.size))
            ):
                return at + end.end()
        raise self._long_line()

    def _long_line(self) -> FormatError:
        return FormatError(
            f"{self.file.shown}: A line is past the limit of {limits.MAX_LINE_CHARACTERS:,} characters."
        )

    def _parsed(self, block: bytes) -> Any:
        file, faults = self.file, []
        names = list(map(str, range(file.width)))

        def misfit(row: Any) -> str:
            if not row.text.strip(f"{file.separator} \t\x1a") or _COMMENT.match(row.text):
                return "skip"
            faults.append(f"The row {excerpt(row.text)} has {row.actual_columns} cells, not {file.width}.")
            return "error"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block + b"\n"),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 2),
                pyarrow.csv.ParseOptions(delimiter=file.separator, invalid_row_handler=misfit),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[c] for c in file.picked],
                ),
            )
        except pa.ArrowInvalid as error:
            cause = (
                "The text is not UTF-8. Save the file as UTF-8." if "UTF8" in str(error) else str(error)[:300]
            )
            raise FormatError(f"{file.shown}: {faults[0] if faults else cause}") from None
        columns = table.columns
        if b'"' in block:
            columns = [pc.replace_substring_regex(column, r'^\s+"(.*)"\s*$', r"\1") for column in columns]
            broken = any(pc.any(pc.match_substring_regex(column, r"[\r\n]")).as_py() for column in columns)
            if broken or (block.count(b'"') % 2 and file.size > CHUNK_BYTES):
                raise FormatError(
                    f"{file.shown}: A quotation mark is not closed on its line. A row must be one line."
                )
        table = _numbered([pc.utf8_trim_whitespace(column) for column in columns])
        if file.header is None:  # A comment may happen to have as many words as a row has cells.
            return table.filter(pc.invert(pc.match_substring_regex(table[0], f"^{_COMMENT.pattern}")))
        # Files that were joined end to end repeat their header.
        return table.filter(_any([pc.not_equal(table[i], file.header[c]) for i, c in enumerate(file.picked)]))


@dataclass(frozen=True)
class Source:
    shown: str
    files: list[TableFile]

    def chunks(self) -> list[Chunk]:
        return [chunk for file in self.files for chunk in file.chunks()]

    def empty(self) -> Any:
        return _numbered([pa.array([], pa.string())] * len(self.files[0].picked))

    @property
    def ignored(self) -> list[str]:
        """The columns that are not read."""
        first = self.files[0]
        names = first.header or [f"column {column + 1}" for column in range(first.width)]
        return [name for column, name in enumerate(names) if name and column not in first.picked]


def open_source(location: AnyPath | Sequence[AnyPath], columns: Columns) -> Source:
    """Open a file, a folder of files, or a list of either."""
    found = []
    for each in [location] if isinstance(location, str | os.PathLike) else location:
        whole = Folder(each)
        inside = {} if whole.has("") else whole.entries()
        names = sorted(name for name in inside if not name.startswith((".", "_")))
        for name in (name for name in names if not inside[name].is_file):
            raise FormatError(f"{whole.label(name)}: Folders within folders are not read. List each of them.")
        if not (names or whole.has("")):
            raise FormatError(f"{whole.shown}: There is no such file, or it is an empty folder.")
        found += [(whole, name) for name in names] or [Folder.around(each)]
    if not found:
        raise FormatError("The list of files is empty.")
    files = [open_file(folder, name, columns) for folder, name in found]
    return Source(files[0].shown + (f" and {len(files) - 1:,} more" if files[1:] else ""), files)


def opening_rows(folder: Folder, name: str) -> dict[str, list[tuple[int, int, int, list[str]]]]:
    """For each separator, return a file's first rows: the line, where it starts and ends, and its cells."""
    with _stream(folder, name, _compression(folder, name)) as stream:
        opening = stream.read(_OPENING_BYTES)
    lines = opening.splitlines(keepends=True)[: -1 if len(opening) == _OPENING_BYTES else None]
    rows: dict[str, list[tuple[int, int, int, list[str]]]] = {separator: [] for separator in _SEPARATORS}
    end = 0
    for number, line in enumerate(lines, 1):
        start, end = end, end + len(line)
        text = line.decode("utf-8-sig", "replace").rstrip("\r\n")
        if "\0" in text or "\ufffd" in text:
            raise not_utf8(folder.label(name), number)
        for separator in _SEPARATORS if not _COMMENT.match(text) else ():
            try:
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=separator != " "))
            except csv.Error as error:
                raise error_at(folder.label(name), number, f"The row cannot be read ({error}).") from None
            if any(map(str.strip, cells)):
                rows[separator].append((number, start, end, [cell.strip() for cell in cells]))
        if len(rows[","]) > 10 * SEARCHED_ROWS:
            break
    return rows


def open_file(folder: Folder, name: str, columns: Columns) -> TableFile:
    size, shown = folder.info(name).size, folder.label(name)
    magic = folder.read(name, 0, min(size, 4))
    if magic == b"PAR1":
        with _parquet(folder, name) as file:
            header = file.schema_arrow.names
        picked = columns.in_header(header)
        if picked is None:
            raise FormatError(f"{shown}: The columns are {excerpt(', '.join(header))}. {columns.advice}")
        return TableFile(folder, name, size, header, len(header), picked, None)
    if magic == b"PK\x03\x04":
        raise FormatError(f"{shown}: This is a workbook or a zip archive. Save the table as CSV or Parquet.")
    rows, compression = opening_rows(folder, name), _compression(folder, name)
    for separator, found in rows.items():
        if found and (picked := columns.in_data(found[0][3])) is not None:
            return TableFile(
                folder, name, size, None, len(found[0][3]), picked, separator, found[0][1], compression
            )
    for position in range(SEARCHED_ROWS):
        for separator, found in rows.items():
            if position < len(found) and (picked := columns.in_header(found[position][3])) is not None:
                line, _, end, header = found[position]
                for above, _, _, cells in found[:position]:
                    if len(cells) == len(header) and all(cells) and above == line - 1:
                        raise error_at(
                            shown, above, f"This row could be data, but the header is on line {line}."
                        )
                return TableFile(folder, name, size, header, len(header), picked, separator, end, compression)
    if not rows[","]:
        raise FormatError(f"{shown}: The table is empty.")
    line, _, _, cells = rows[","][0]
    raise error_at(shown, line, f"The table begins with {excerpt(','.join(cells))}. {columns.advice}")


def _compression(folder: Folder, name: str) -> str | None:
    magic = folder.read(name, 0, min(folder.info(name).size, 4))
    return "gzip" if magic.startswith(b"\x1f\x8b") else "zstd" if magic == b"\x28\xb5\x2f\xfd" else None


@contextmanager
def _stream(folder: Folder, name: str, compression: str | None) -> Iterator[Any]:
    with (
        folder.failures("read the file", name),
        folder.system.open_input_stream(folder.path(name), compression) as stream,
    ):
        yield stream


@contextmanager
def _parquet(folder: Folder, name: str) -> Iterator[Any]:
    with folder.failures("read the file", name), folder.system.open_input_file(folder.path(name)) as file:
        yield pq.ParquetFile(file)


def _numbered(columns: list[Any]) -> Any:
    return pa.table(columns, names=list(map(str, range(len(columns)))))


def _any(masks: list[Any]) -> Any:
    return masks[0] if len(masks) == 1 else pc.or_(masks[0], _any(masks[1:]))
