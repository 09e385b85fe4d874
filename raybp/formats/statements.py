"""Cuts BIF and NET text into statements that end in `;`, `{` or `}`, so that tables parse in bulk."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, excerpt
from raybp.files.reading import read_text


class Statement(NamedTuple):
    """The text before `end`, without comments. At the end of the file, `end` is empty."""

    line: int
    text: str
    end: str


class Statements:
    """Reads a file's statements in order, without recursion.

    comment: a pattern for a comment, which starts with the character `comment_mark`.
    quoted: a pattern for a string in double quotes.
    """

    def __init__(
        self, path: AnyPath, encoding: str | None, comment_mark: str, comment: str, quoted: str
    ) -> None:
        self.path = path
        self._text = read_text(path, encoding)
        self._plain = re.compile(f'[^;{{}}"{comment_mark}]*')
        self._rows = re.compile(rf"(?:\s*+\({self._plain.pattern}+;)*+")
        self._blank = rf"\s*(?:(?:{comment})\s*)*+"
        self._starts: dict[re.Pattern[str] | None, re.Pattern[str]] = {}
        self._comment = re.compile(comment)
        self._quoted = re.compile(quoted)
        self._position = 0
        self._line = 1
        self._counted = 0

    def next(self, ignored: re.Pattern[str] | None = None) -> Statement:
        """Return the next statement. One that `ignored` matches is returned without its text."""
        if ignored not in self._starts:
            skipped = f"(?:{ignored.pattern})?" if ignored else ""
            self._starts[ignored] = re.compile(
                f"{self._blank}(?P<at>){skipped}(?P<text>{self._plain.pattern})"
            )
        match = self._starts[ignored].match(self._text, self._position)
        assert match is not None
        line, pieces, self._position = self._line_at(match.start("at")), [match["text"]], match.end()
        while (mark := self._text[self._position : self._position + 1]) not in ";{}":
            pieces += [self._take_marked(mark), self._take(self._plain)]
        self._position += len(mark)
        return Statement(line, "".join(pieces).strip(), mark)

    def block(self, opening: Statement, ignored: re.Pattern[str] | None = None) -> Iterator[Statement]:
        """Yield the statements that are not empty, up to the `}` that closes `opening`."""
        yield from self._plain_rows()
        while (statement := self.next(ignored)).end:
            if statement.text or statement.end == "{":
                yield statement
            if statement.end == "}":
                return
        raise error_at(
            self.path, opening.line, f"The file ends inside {excerpt(opening.text)}, with no '}}'."
        )

    def _plain_rows(self) -> Iterator[Statement]:
        """Take at once the statements that start with `(` and have no comment or string, as a table's rows do."""
        line, texts = self._line_at(self._position), self._take(self._rows).split(";")
        for text in texts[:-1]:
            own = text.lstrip()
            yield Statement(line + text.count("\n", 0, len(text) - len(own)), own.rstrip(), ";")
            line += text.count("\n")

    def unexpected(self, statement: Statement, expected: str) -> FormatError:
        found = excerpt(statement.text + statement.end)
        return error_at(self.path, statement.line, f"Expected {expected}, but found {found}.")

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        if match is None:
            return ""
        self._position = match.end()
        return match[0]

    def _take_marked(self, mark: str) -> str:
        if mark == '"':
            if quoted := self._take(self._quoted):
                return quoted
            raise error_at(self.path, self._line_at(self._position), "A quotation mark is never closed.")
        if self._take(self._comment):
            return " "
        if self._text.startswith("/*", self._position):
            raise error_at(self.path, self._line_at(self._position), "A comment is never closed.")
        self._position += 1
        return mark

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line
