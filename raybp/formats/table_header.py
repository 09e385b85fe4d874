"""Finds the header of a table among its first rows, passing over a title but never over possible data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from raybp.files.paths import AnyPath, error_at

SEARCHED_ROWS = 100

Row = tuple[int, list[str]]  # A line number and the cells. An empty line has no cells.
IsKnown = Callable[[str], bool]


@dataclass(frozen=True)
class _Candidate:
    line: int
    filled: int
    known: frozenset[str]
    set_apart: bool  # An empty row follows.

    @property
    def numbered(self) -> bool:
        """Whether the known names are all numbers, as states may be too."""
        return all(name.strip().isdigit() for name in self.known)


class Opening:
    """The first rows of a table, under one separator or on one sheet."""

    def __init__(self, rows: Sequence[Row], is_known: IsKnown) -> None:
        filled = [[cell for cell in cells if cell.strip()] for _, cells in rows]
        self._candidates = [
            _Candidate(line, len(cells), frozenset(filter(is_known, cells)), not following)
            for (line, _), cells, following in zip(rows, filled, [*filled[1:], []], strict=False)
            if cells
        ]

    @property
    def empty(self) -> bool:
        return not self._candidates

    @cached_property
    def known_count(self) -> int:
        """The most known names in one row."""
        return max((len(row.known) for row in self._candidates), default=0)

    @property
    def plausibility(self) -> tuple[int, int]:
        """Highest for the right separator: the most known names, or without any, the most rows split."""
        return self.known_count, 0 if self.known_count else sum(row.filled > 1 for row in self._candidates)

    def header_line(self, path: AnyPath) -> int:
        if self.empty:
            raise error_at(path, 1, "The table is empty. It needs a header that names the variables.")
        best = max(self._candidates, key=lambda row: len(row.known) if self.known_count else row.filled)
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
        return first.line


def _is_title(row: _Candidate, header: _Candidate) -> bool:
    """Whether a row above the likeliest header can be neither the real header nor data."""
    if header.numbered:
        return not row.known and row.filled < header.filled
    if row.filled == 1:
        return True
    return len(row.known) < row.filled and (row.filled < header.filled or (row.set_apart and not row.known))
