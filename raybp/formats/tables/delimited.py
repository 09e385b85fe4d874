"""Splits delimited text into lines, and lines into cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

from raybp.files import limits
from raybp.files.paths import AnyPath, error_at
from raybp.files.reading import checked_encoding, not_utf8, reading

Row = tuple[int, list[str]]  # A line number and the cells. An empty line has no cells.

ALIGNED = " "  # As a separator, it stands for any run of spaces and tabs.
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def decoded(stream: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    """Return the text of a stream, with its byte-order mark and line ends as they are."""
    codec = checked_encoding(encoding) if encoding else "utf-8"
    # The decoder works ahead of the lines, so bad bytes are let through and reported on their own line.
    return io.TextIOWrapper(stream, encoding=codec, errors="surrogateescape", newline="")


def text_lines(path: AnyPath, stream: io.BufferedReader, encoding: str | None) -> Iterator[str]:
    number = 0
    with decoded(stream, encoding) as text, reading(path):
        try:
            while line := text.readline(limits.MAX_LINE_CHARACTERS + 1):
                number += 1
                if _UNDECODED.search(line):
                    raise not_utf8(path, number, encoding)
                if len(line) > limits.MAX_LINE_CHARACTERS:
                    cause = f"The line is past the limit of {limits.MAX_LINE_CHARACTERS:,} characters."
                    raise error_at(path, number, cause)
                yield line
        except UnicodeError:
            raise not_utf8(path, number + 1, encoding) from None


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
            yield line, cells if len(cells) > 1 or last.strip(" \t\r\n\x1a") else []
            line = start + reader.line_num
    except csv.Error as error:
        raise error_at(path, line, f"The row cannot be read ({error}). Check its quotation marks.") from None
