"""Splits delimited text into lines, and lines into cells."""

import csv
import io
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, Self

from raybp.files import limits
from raybp.files.paths import AnyPath, error_at
from raybp.files.reading import checked_encoding, not_utf8, reading

Row = tuple[int, list[str]]  # A line number and the cells. An empty line has no cells.

ALIGNED = " "  # As a separator, it stands for any run of spaces and tabs.
# The fence that closes a table copied from Markdown is no row either.
_EMPTY_LINE = re.compile("^[ \t\x1a]*(```)?$", re.MULTILINE)
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def decoded(stream: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    """Return the text of a stream, with its byte-order mark and line ends as they are."""
    codec = checked_encoding(encoding) if encoding else "utf-8"
    # The decoder works ahead of the lines, so bad bytes are let through and reported on their own line.
    return io.TextIOWrapper(stream, encoding=codec, errors="surrogateescape", newline="")


class Lines:
    """The lines of a stream, taken one by one and checked, or looked at many at a time."""

    def __init__(self, path: AnyPath, stream: io.BufferedReader, encoding: str | None) -> None:
        self._path, self._encoding, self._text = path, encoding, decoded(stream, encoding)
        weakref.finalize(self, self._text.close)
        self.put_back("", 0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._ahead.readline() or self._read(self._text.readline, limits.MAX_LINE_CHARACTERS + 1)
        if not line:
            raise StopIteration
        self.number += 1
        if _UNDECODED.search(line):
            raise not_utf8(self._path, self.number, self._encoding)
        if len(line) > limits.MAX_LINE_CHARACTERS:
            cause = f"The line is past the limit of {limits.MAX_LINE_CHARACTERS:,} characters."
            raise error_at(self._path, self.number, cause)
        return line

    @property
    def is_behind(self) -> bool:
        """Whether some lines that were put back have not been taken again."""
        return self._ahead.tell() < self._put_back

    def take_text(self, size: int) -> str:
        """Return whole lines, of about so many characters. They are not checked or counted."""
        text = self._ahead.read() + self._read(self._text.read, size)
        return text + self._read(self._text.readline, limits.MAX_LINE_CHARACTERS + 1)

    def put_back(self, text: str, number: int) -> None:
        """Go on with this text, which follows the line `number`."""
        self._ahead, self._put_back, self.number = io.StringIO(text, newline=""), len(text), number

    def _read(self, read: Callable[[int], str], size: int) -> str:
        try:
            with reading(self._path):
                return read(size)
        except UnicodeError:
            raise not_utf8(self._path, self.number + 1, self._encoding) from None


def split_plain_columns(text: str, separator: str, width: int) -> list[Any] | None:
    """As `split_columns`, but into Arrow arrays, which is several times quicker once Arrow is imported.

    Return None also for text with quotation marks, spreadsheet guards or padding, or a single column.
    """
    is_padded = " " in text and (f"{separator} " in text or "\n " in text or text[0] == " ")
    has_bare_return = "\r" in text and text.count("\r") != text.count("\r\n")
    if is_padded or has_bare_return or any(mark in text for mark in "\"'\0\ufeff") or not separator.isascii():
        return None
    if width < 2 or separator == ALIGNED or len(text) > limits.MAX_LINE_CHARACTERS:
        return None
    import pyarrow as pa
    from pyarrow import csv as arrow

    names = list(map(str, range(width)))
    try:
        table = arrow.read_csv(
            pa.BufferReader(content := text.encode()),
            arrow.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 2),
            arrow.ParseOptions(delimiter=separator, quote_char=False),
            arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except (pa.ArrowInvalid, UnicodeError):
        return None
    has_empty_lines = len(table) != text.count("\n") + (not text.endswith("\n"))
    return None if has_empty_lines else [column.combine_chunks() for column in table.columns]


def split_columns(text: str, separator: str, width: int) -> list[list[str]] | None:
    """Return the columns of some lines as `split_rows` would cut them, if each line is one row of `width` cells.

    Otherwise, and if the text has any fault, return None: it then has to be read line by line.
    """
    undecoded = "\0" in text or (not text.isascii() and _UNDECODED.search(text))
    if undecoded or len(text) > limits.MAX_LINE_CHARACTERS or separator == ALIGNED:
        return None
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    text = text.removesuffix("\n")
    count = text.count("\n") + 1
    if width == 1 and _EMPTY_LINE.search(text):
        return None
    # A cell of a line end follows each row but the last, which shows whether all are equally wide.
    if '"' in text or (" " in text and (f"{separator} " in text or "\n " in text or text[0] == " ")):
        reader = csv.reader(text.split("\n"), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = list(chain.from_iterable(chain.from_iterable(zip(reader, repeat("\n")))))[:-1]
        except csv.Error:
            return None
    else:
        cells = text.replace("\n", f"{separator}\n{separator}").split(separator)
    if len(cells) != count * (width + 1) - 1 or cells[width :: width + 1].count("\n") != count - 1:
        return None
    return [cells[column :: width + 1] for column in range(width)]


def split_rows(
    path: AnyPath, lines: Iterable[str], separator: str, start: int = 1, *, strict: bool = True
) -> Iterator[Row]:
    """Yield the rows of some lines, of which the first has the number `start`."""
    if separator == ALIGNED:
        lines = (text.replace("\t", " ").strip() + "\n" for text in lines)
    last = ""
    # The parser cannot tell a line of spaces, which is empty, from "", which is a case.
    reader = csv.reader(
        (last := text for text in lines), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = start
    try:
        for cells in reader:
            yield line, cells if len(cells) > 1 or last.strip(" \t\r\n\x1a") not in ("", "```") else []
            line = start + reader.line_num
    except csv.Error as error:
        raise error_at(path, line, f"The row cannot be read ({error}). Check its quotation marks.") from None
