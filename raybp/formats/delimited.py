"""Streams the rows of a CSV or TSV file, from its header on."""

import csv
import io
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.paths import AnyPath, error_at, suffix_of
from raybp.files.reading import not_utf8, reading
from raybp.formats.table_header import SEARCHED_ROWS, IsKnown, Opening, Row

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def delimited_rows(path: AnyPath, stream: io.BufferedReader, is_known: IsKnown) -> Generator[Row, None, None]:
    lines = _lines(path, stream)
    first_lines = list(islice(lines, SEARCHED_ROWS))
    separators = "\t" + _SEPARATORS if suffix_of(path) in (".tsv", ".tab") else _SEPARATORS
    if first_lines and (declared := _SEPARATOR_LINE.fullmatch(first_lines[0])):
        separators, first_lines[0] = declared[1], "\n"
    openings = {mark: Opening(_trial_rows(path, first_lines, mark), is_known) for mark in separators}
    separator = max(openings, key=lambda mark: openings[mark].plausibility)
    start = openings[separator].header_line(path)
    rows = _records(path, chain(first_lines[start - 1 :], lines), separator, start, strict=True)
    yield from (row for row in rows if row[1])


def _lines(path: AnyPath, stream: io.BufferedReader) -> Iterator[str]:
    # The decoder works ahead of the lines, so bad bytes are let through and reported on their own line.
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="")
    with text, reading(path):
        for number, line in enumerate(iter(lambda: text.readline(limits.MAX_LINE_CHARACTERS + 1), ""), 1):
            if _UNDECODED.search(line):
                raise not_utf8(path, number)
            if len(line) > limits.MAX_LINE_CHARACTERS:
                raise error_at(
                    path, number, f"The line is past the limit of {limits.MAX_LINE_CHARACTERS:,} characters."
                )
            yield line


def _trial_rows(path: AnyPath, lines: list[str], separator: str) -> list[Row]:
    """Return the rows that a separator gives. Faults wait for the real reading, which reports them."""
    rows: list[Row] = []
    with suppress(FormatError):
        rows.extend(_records(path, lines, separator, 1, strict=False))
    return rows


def _records(
    path: AnyPath, lines: Iterable[str], separator: str, start: int, *, strict: bool
) -> Iterator[Row]:
    last = ""
    # The parser cannot tell a line of spaces, which is empty, from "", which is a case.
    reader = csv.reader(
        (last := text for text in lines),
        delimiter=separator,
        skipinitialspace=separator != " ",
        strict=strict,
    )
    line = start
    try:
        for cells in reader:
            yield line, cells if len(cells) > 1 or last.strip() else []
            line = start + reader.line_num
    except csv.Error as error:
        raise error_at(path, line, f"The row cannot be read ({error}). Check its quotation marks.") from None
