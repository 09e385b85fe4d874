"""Finds a table's separator and header from its first rows. It passes over a title, but never over data."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, pairwise

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, suffix_of
from raybp.formats.tables.delimited import ALIGNED, Row, split_rows
from raybp.formats.tables.write import unguarded
from raybp.model.names import fold

SEARCHED_ROWS = 100
COMMENT = re.compile(r"[#%]+( |$)")  # Without the space, #python and ##ing are ids.

_MOST_FIRST_LINES = 10_000
_SEPARATORS = ";,\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)

IsKnown = Callable[[str], bool]


@dataclass(frozen=True)
class Expected:
    """What a reader knows of a table before it sees it."""

    is_known: IsKnown  # Whether a cell names a column.
    is_data: Callable[[list[str]], bool] | None = None  # Whether a first row shows that there is no header.
    headerless: bool = False  # The user says that there is none.
    advice: str = ""  # Which columns are needed, for messages.


@dataclass(frozen=True)
class TableLayout:
    """Where a table begins, and how its rows are cut."""

    separator: str
    header: list[str] | None  # Row names that the file's header leaves out are given an empty name.
    line: int  # Of the header, or without one, of the first row.
    rows: list[Row]  # The first rows of data.
    has_index: bool = False  # Whether values under leading empty names only number or label the rows.
    quotes_text: bool = False  # As R does, so that a bare NA is never text.


def plain_name(name: str) -> str:
    """Return a column's name without regard to case or punctuation."""
    return re.sub(r"[\s_.-]", "", fold(name))


def named_columns(header: Sequence[str], *choices: Sequence[str]) -> list[int] | None:
    """Return the columns of the first choice of names that a header has, exactly or else as plain names."""
    plain = list(map(plain_name, header))
    for names in choices:
        for found, wanted in ((header, names), (plain, list(map(plain_name, names)))):
            if all(found.count(name) == 1 for name in wanted):
                return [found.index(name) for name in wanted]
    return None


def first_lines(path: AnyPath, lines: Iterator[str]) -> list[str]:
    """Take the lines that `sniff` needs: up to SEARCHED_ROWS, not counting comments and empty rows."""
    taken, rows = [], 0
    for line in islice(lines, _MOST_FIRST_LINES):
        taken.append(line)
        rows += _has_cells(line) and not COMMENT.match(line)
        if rows == SEARCHED_ROWS:
            break
    if not rows and len(taken) == _MOST_FIRST_LINES:
        raise error_at(path, 1, f"The table does not begin within {_MOST_FIRST_LINES:,} lines.")
    return taken


def _has_cells(line: str) -> bool:
    return bool(line.strip(f'{_SEPARATORS} "\r\n\ufeff'))


def sniff(path: AnyPath, lines: list[str], expected: Expected) -> TableLayout | None:
    """Return the layout of delimited text that begins with `lines`, or None if they hold no table."""
    separators = "\t,;| " if suffix_of(path) in (".tsv", ".tab") else ",;\t| "
    lines = [line.removeprefix("\ufeff") for line in lines]
    if lines and (declared := _SEPARATOR_LINE.fullmatch(lines[0])):
        separators, lines[0] = declared[1], "\n"
    is_known = cache(expected.is_known)  # The same few states fill most cells.
    openings = [Opening(_trial_rows(path, lines, mark), is_known, mark, lines) for mark in separators]
    if not any(map(_has_cells, lines)):
        return None
    if not (openings := [opening for opening in openings if not opening.empty]):
        list(split_rows(path, lines, separators[0]))  # Reports why no row could be read.
        return None
    if layout := _without_header(path, openings, expected):
        return layout
    if any(opening.header_evidence[0] for opening in openings):
        return max(openings, key=lambda opening: opening.header_evidence).layout(path)
    return max(openings, key=lambda opening: opening.split_evidence).layout(path)


def _trial_rows(path: AnyPath, lines: list[str], separator: str) -> list[Row]:
    """Return the rows that a separator gives. Faults wait for the real reading, which reports them."""
    rows: list[Row] = []
    with suppress(FormatError):
        for line, cells in split_rows(path, lines, separator, strict=False):
            rows.append((line, list(map(unguarded, cells))))
    return rows


def _without_header(path: AnyPath, openings: list["Opening"], expected: Expected) -> TableLayout | None:
    """Return the layout if the table has no header, or only the column numbers that pandas writes."""
    if expected.is_data is None:
        return None
    for opening in sorted(openings, key=lambda opening: opening.split_evidence, reverse=True):
        if not opening.split_evidence[0]:
            continue
        rows = opening.uncommented
        line, cells = rows[0][0], [cell.strip() for cell in rows[0][1]]
        numbers = cells[not cells[0] :]
        counts_columns = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
        if counts_columns and line == 1 and opening.separator != ALIGNED and not expected.headerless:
            if cells[0] and all(later[0].strip().isdigit() and later[1:] for _, later in rows[1:]):
                raise error_at(
                    path,
                    line,
                    f"The row {','.join(cells)} could be data, or the column numbers that pandas writes as a "
                    f"header. {expected.advice}",
                )
            return TableLayout(opening.separator, cells, line, rows[1:], has_index=True)
        if expected.is_data(cells):
            return TableLayout(opening.separator, None, line, rows)
    return None


@dataclass(frozen=True)
class _Candidate:
    """A row that could be the header."""

    line: int
    cells: list[str]
    filled: int
    known: frozenset[str]
    set_apart: bool  # An empty row follows.
    is_comment: bool

    @property
    def numbered(self) -> bool:
        """Whether the known names are all numbers, as states may be too."""
        return all(name.strip().isdigit() for name in self.known)


class Opening:
    """The first rows of a table: on one sheet, or cut from `lines` at one separator."""

    def __init__(
        self, rows: Sequence[Row], is_known: IsKnown, separator: str = "", lines: Sequence[str] = ()
    ) -> None:
        self.separator, self._lines = separator, lines
        filled = [[cell for cell in cells if cell.strip()] for _, cells in rows]
        self._candidates = [
            _Candidate(
                line,
                cells,
                len(texts),
                frozenset(filter(is_known, texts)),
                not following,
                bool(COMMENT.match(self._text(line))),
            )
            for (line, cells), texts, following in zip(rows, filled, [*filled[1:], []], strict=False)
            if texts
        ]

    @property
    def empty(self) -> bool:
        return not self._candidates

    @property
    def uncommented(self) -> list[Row]:
        return [(row.line, row.cells) for row in self._candidates if not row.is_comment]

    @cached_property
    def known_count(self) -> int:
        """The most known names in one row."""
        return max((len(row.known) for row in self._candidates), default=0)

    @property
    def header_evidence(self) -> tuple[int, bool]:
        """Highest for the right separator, by the known names that it reveals."""
        if not self.known_count:
            return 0, False
        header, below = self._likeliest, self._below(self._likeliest)
        # Names and titles hold spaces too, so these separate only where the rows bear it out.
        if self.separator == ALIGNED and (
            not _is_clean(header.cells)
            or 2 * sum(len(cells) >= header.filled for _, cells in below) < len(below)
        ):
            return 0, False
        return self.known_count, self._has_row_names(header)

    @property
    def split_evidence(self) -> tuple[int, bool, int]:
        """Highest for the right separator where no name is known: it splits the most rows, and cleanly."""
        split = [cells for _, cells in self.uncommented if len(cells) > 1]
        clean = sum(_is_clean(cells[:2]) for cells in split)
        if self.separator == ALIGNED:
            return clean if 2 * clean > len(self.uncommented) else 0, False, 0
        # Cells often hold commas and bars, and seldom tabs or semicolons.
        return len(split), self.separator == "\t" or clean == len(split), "|,;\t".find(self.separator) + 1

    def layout(self, path: AnyPath) -> TableLayout:
        header = self._header(path)
        rows, names = self._below(header), [""] * self._has_row_names(header) + header.cells
        # Under a heading of two rows, a column's name may stand above the header.
        has_index = not any(row.known for row in self._candidates if row.line < header.line)
        quotes_text = self._text(header.line).count('"') >= 2 * len(header.cells) and any(
            '"' in self._text(line) for line, _ in rows
        )
        return TableLayout(self.separator, names, header.line, rows, has_index, quotes_text)

    def _text(self, line: int) -> str:
        return self._lines[line - 1].rstrip("\r\n") if self._lines else ""

    def _below(self, header: _Candidate) -> list[Row]:
        return [row for row in self.uncommented if row[0] > header.line]

    @cached_property
    def _likeliest(self) -> _Candidate:
        if self.known_count:
            return max(self._candidates, key=lambda row: (len(row.known), not row.is_comment))
        return max(self._candidates, key=lambda row: (not row.is_comment, row.filled + (not row.cells[0])))

    def _header(self, path: AnyPath) -> _Candidate:
        best = self._likeliest
        first = next(row for row in self._candidates if row is best or not _is_title(row, best))
        for row in [row for row in self._candidates if row.line < first.line][:-1]:
            if row.known and row.filled == 1 and not row.set_apart:
                raise error_at(
                    path,
                    row.line,
                    f"This row could head a table of one column, but line {first.line} is a header too. "
                    "Keep one table in a file.",
                )
        convincing = not best.numbered and 2 * len(best.known) > best.filled
        if convincing and not first.known:
            raise error_at(
                path,
                first.line,
                f"This row is as wide as the header on line {best.line}, so it could be data. "
                "If it is a title, remove it or leave an empty line under it.",
            )
        return first

    def _has_row_names(self, header: _Candidate) -> bool:
        """Whether the rows are numbered in a column that the header lacks, as by R's write.table or to_string."""
        rows = self._below(header)
        if not rows or any(
            len(cells) != len(header.cells) + 1 or not cells[0].isdecimal() for _, cells in rows
        ):
            return False
        quoted = all(self._text(line).startswith('"') and cells[-1] for line, cells in rows)
        indented = self.separator == ALIGNED and self._text(header.line).startswith(" ")
        return (quoted or indented) and all(a != b for a, b in pairwise(cells[0] for _, cells in rows))


def _is_clean(cells: list[str]) -> bool:
    """Whether no other separator is left in the cells."""
    return not any(mark in cell for cell in cells for mark in _SEPARATORS)


def _is_title(row: _Candidate, header: _Candidate) -> bool:
    """Whether a row above the likeliest header can be neither the real header nor data."""
    if row.is_comment:
        return True
    if header.numbered:
        return not row.known and row.filled < header.filled
    if row.filled == 1:
        return True
    if not row.known and (row.set_apart or row.filled > len(header.cells)):
        return True
    return len(row.known) < row.filled < header.filled
