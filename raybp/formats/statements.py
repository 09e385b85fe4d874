"""Cuts BIF and NET text into statements that end in `;`, `{` or `}`, so that tables parse in bulk."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, excerpt
from raybp.files.reading import read_text


class Statement(NamedTuple):
    """The text before `end`, without comments. At the end of the file, `end` is empty."""

    line: int
    text: str
    end: str


class Syntax(NamedTuple):
    """Patterns for a comment, which starts with the character `comment_mark`, and for a string in double quotes."""

    comment_mark: str
    comment: str
    quoted: str


def repeated(pattern: str) -> str:
    """Return a pattern for any number of these, in little memory. Python gets `*+` on a group wrong before 3.11.5."""
    return f"(?>(?:{pattern}){{1,999}})*"


@cache
def _statement_pattern(syntax: Syntax, ignored: str) -> re.Pattern[str]:
    mark, comment, quoted = syntax
    blank, text = (
        repeated(rf"\s++|{comment}"),
        repeated(rf'[^;{{}}"{mark}]++|{quoted}|{comment}|(?!/\*){mark}'),
    )
    return re.compile(f"{blank}(?:{ignored})?()({text})([;{{}}]?)")


class Statements:
    """Reads a file's statements in order, without recursion."""

    def __init__(self, path: AnyPath, encoding: str | None, syntax: Syntax) -> None:
        self.path, self._syntax, self._text = path, syntax, read_text(path, encoding)
        self._position = self._counted = 0
        self._line = 1

    def next(self, ignored: str = "") -> Statement:
        """Return the next statement, without any start of it that the pattern `ignored` matches."""
        match = _statement_pattern(self._syntax, ignored).match(self._text, self._position)
        assert match is not None
        line, (_, text, end), self._position = self._line_at(match.start(1)), match.groups(), match.end()
        if not end and self._position < len(self._text):
            unclosed = "quotation mark" if self._text[self._position] == '"' else "comment"
            raise error_at(self.path, self._line_at(self._position), f"A {unclosed} is never closed.")
        mark, comment, quoted = self._syntax
        if mark in text:
            has_strings = '"' in text
            text = re.sub(f"({quoted})|{comment}", _kept, text) if has_strings else re.sub(comment, " ", text)
        return Statement(line, text.strip(), end)

    def take(self, pattern: re.Pattern[str]) -> tuple[int, re.Match[str]] | None:
        """If the pattern matches here, pass over that text. Return the line of its first group, and the match."""
        if not (match := pattern.match(self._text, self._position)):
            return None
        self._position = match.end()
        return self._line_at(match.start(1)), match

    def go_back(self, line: int, match: re.Match[str]) -> None:
        """Go back to what `take` returned."""
        self._position = self._counted = match.start(1)
        self._line = line

    def block(self, opening: Statement, ignored: str = "") -> Iterator[Statement]:
        """Yield the statements that are not empty, up to the `}` that closes `opening`."""
        while (statement := self.next(ignored)).end:
            if statement.text or statement.end == "{":
                yield statement
            if statement.end == "}":
                return
        raise error_at(
            self.path, opening.line, f"The file ends inside {excerpt(opening.text)}, with no '}}'."
        )

    def unexpected(self, statement: Statement, expected: str) -> FormatError:
        found = excerpt(statement.text + statement.end)
        return error_at(self.path, statement.line, f"Expected {expected}, but found {found}.")

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line


def _kept(string_or_comment: re.Match[str]) -> str:
    return string_or_comment[1] or " "
