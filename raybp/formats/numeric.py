"""Reads numbers from text in bulk. Where a number stands is worked out only when it is at fault."""

import io
import re

import numpy as np

from raybp.arrays import Floats, Longs
from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_at, excerpt

MAX_WHOLE = 2**53 - 1  # Past this, float64 merges neighbouring integers.
_CHUNK_CHARACTERS = 2**20
_SPACE = re.compile(r"\s")
_KEYWORD = re.compile(r"\s*(\S*)")


class NotANumberError(FormatError):
    """Raised by parse_numbers, for the caller to give a place. `index` counts the words before it."""

    index = 0


def parse_numbers(text: str) -> Floats:
    """Return the numbers that white space separates. Chunks keep the list of words small."""
    chunks: list[Floats] = []
    start = 0
    while start < len(text):
        space = _SPACE.search(text, start + _CHUNK_CHARACTERS)
        end = space.end() if space else len(text)
        chunk = text[start:end].replace("_", "_ _")  # Python would read 1_0 as 10.
        try:
            chunks.append(_floats(chunk.split()))
        except ValueError:
            raise _first_fault(text[start:end].split(), sum(map(len, chunks))) from None
        start = end
    return chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0), *chunks])


def _floats(words: list[str]) -> Floats:
    """Looking a word up takes a fifth as long as parsing it, and most tables repeat a few numbers."""
    sample = words[:: len(words) // 1000 + 1]
    if 4 * len(set(sample)) > 3 * len(sample):
        return np.array(words, np.float64)
    distinct = set(words)
    numbers = dict(zip(distinct, map(float, distinct), strict=True))
    return np.fromiter(map(numbers.__getitem__, words), np.float64, len(words))


def _first_fault(words: list[str], before: int) -> NotANumberError:
    index = 0
    try:
        while "_" not in words[index]:
            float(words[index])
            index += 1
    except ValueError:
        pass
    hint = " Write decimals with a point, and spaces between numbers." if "," in words[index] else ""
    error = NotANumberError(f"{excerpt(words[index])} is not a number.{hint}")
    error.index = before + index
    return error


class NumberFile:
    """A file's text, of numbers and `#` comments, read from `position` on. It may start with one of `keywords`."""

    def __init__(self, path: AnyPath, text: str, keywords: tuple[str, ...] = ()) -> None:
        self.path = path
        self.position = 0
        self.keyword = ""
        self._text = re.sub(r"#[^\n]*", "", text) if "#" in text else text
        self._first_line = 1
        if keywords:
            self._take_keyword(keywords)
        try:
            self.numbers = parse_numbers(self._text)
        except NotANumberError as error:
            raise self.error(error.index, error) from None
        self._scalars = self.numbers.data  # A memoryview gives single numbers faster than the array.

    def _take_keyword(self, keywords: tuple[str, ...]) -> None:
        match = _KEYWORD.match(self._text)
        assert match is not None
        self.keyword = match[1].upper()
        if self.keyword not in keywords:
            found = f"starts with {excerpt(match[1])}" if match[1] else "is empty"
            raise self.error(0, f"The file {found}, but should start with {' or '.join(keywords)}.")
        self._first_line += match[0].count("\n")
        self._text = self._text[match.end() :]

    @property
    def remaining(self) -> int:
        return self.numbers.size - self.position

    def error(self, index: int | np.integer, cause: object) -> FormatError:
        """Return an error on the line of the number at `index`, or of the last number."""
        found = self._first_line
        for line, text in enumerate(io.StringIO(self._text), self._first_line):
            if count := len(text.split()):
                found = line
                index -= count
                if index < 0:
                    break
        return error_at(self.path, found, cause)

    def skip(self, count: int, what: str) -> int:
        """Pass over `count` numbers and return the index of the first."""
        start = self.position
        if count > self.remaining:
            short = f", which needs {count:,} numbers where {self.remaining:,} remain" if count > 1 else ""
            raise self.error(self.numbers.size, f"The file ends too early, at {what}{short}.")
        self.position += count
        return start

    def count(self, what: str, highest: int = MAX_WHOLE) -> int:
        """Read one whole number from 0 to `highest`."""
        index = self.skip(1, what)
        value = self._scalars[index]
        if not (0 <= value <= highest and value == int(value)):
            raise self._not_whole(index, what, 0, highest)
        return int(value)

    def counted_lists(self, count: int, what: str, longest: int) -> Longs:
        """Pass over `count` lists that each start with their length, and return the index of each length."""
        places, scalars, position, end = [], self._scalars, self.position, self.numbers.size
        for _ in range(count):
            length = scalars[position] if position < end else -1.0
            if not (0 <= length <= longest and length == int(length) and position + length < end):
                self.position = position
                self.skip(self.count(f"the size of {what}", longest), what)  # One of these names the fault.
            places.append(position)
            position += 1 + int(length)
        self.position = position
        return np.array(places, np.int64)

    def integers(self, count: int, what: str, lowest: int = 0, highest: int = MAX_WHOLE) -> Longs:
        """Read `count` whole numbers."""
        start = self.skip(count, what)
        return self.integers_at(np.arange(start, start + count), what, lowest, highest)

    def integers_at(self, indices: Longs, what: str, lowest: int, highest: int) -> Longs:
        values = self.numbers[indices]
        valid = (values >= lowest) & (values <= highest) & (values == np.floor(values))
        if not valid.all():
            raise self._not_whole(indices[valid.argmin()], what, lowest, highest)
        return values.astype(np.int64)

    def expect_end(self, what: str) -> None:
        if self.remaining:
            raise self.error(self.position, f"There are {self.remaining:,} more numbers after {what}.")

    def _not_whole(self, index: int, what: str, lowest: int, highest: int) -> FormatError:
        return self.error(
            index,
            f"Found {self.numbers[index]:.15g} for {what}, "
            f"where a whole number from {lowest:,} to {highest:,} is needed.",
        )
