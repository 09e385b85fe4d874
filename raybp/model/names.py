"""Names of variables and states, kept apart from the arrays that inference uses.

A name is text. A variable or state without one is called by its index. A name is never taken for a
position: the integer 1 finds a state called "1", but not the second of ("low", "high"). A tuple,
such as pgmpy's ("Rain", 0), stands for its text.
"""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from raybp.arrays import Ints
from raybp.errors import UnknownNameError, suggest

Name = str | int
ZERO_FRACTION = r"((?:^|:)-?[0-9]+)[.,]0+$"  # As a column of ids with gaps is saved.

_INT = np.dtype(np.int32)
_WORDS_FOR_BOOLEAN = {True: ("true", "yes", "1", "t", "y"), False: ("false", "no", "0", "f", "n")}


def fold(text: str) -> str:
    """Return `text` without regard to case, surrounding spaces or how accents are composed."""
    return unicodedata.normalize("NFC", " ".join(text.split())).casefold()


def name_text(name: object) -> str:
    """Return a name as text. A whole float is its integer, as in a DataFrame column with gaps."""
    if type(name) is str or type(name) is int:  # Asking an abstract class is slow.
        return str(name)
    if isinstance(name, Real) and not isinstance(name, Integral) and float(name).is_integer():
        return str(int(float(name)))
    if isinstance(name, tuple):
        return str(tuple(part.item() if isinstance(part, np.generic) else part for part in name))
    return str(name)


def is_blank(cell: object) -> bool:
    """Whether a value means unknown: None, NaN, pandas' missing values, or text of nothing but spaces."""
    if isinstance(cell, str):
        return not cell.strip()
    return (
        cell is None
        or type(cell).__name__ in ("NAType", "NaTType")
        or (isinstance(cell, float | np.floating) and cell != cell)
    )


def _index(text: str, count: int) -> int | None:
    if text.isascii() and text.isdigit() and len(text) < 19 and int(text) < count:
        return int(text)
    return None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


class Names:
    """Finds variables and states by name. Holds nothing for variables that have no names."""

    def __init__(self) -> None:
        self.count = 0
        self._ids: dict[str, int] = {}
        self._variables: dict[int, str] = {}
        self._states: dict[int, tuple[str, ...]] = {}
        self._folded: dict[str, list[str]] | None = None  # Built by the first loose lookup.

    def copy(self) -> "Names":
        other = Names()
        other.count = self.count
        other._ids = dict(self._ids)
        other._variables = dict(self._variables)
        other._states = dict(self._states)
        return other

    def append(self, name: str | None, states: tuple[str, ...] | None) -> None:
        if name is not None:
            self._ids[name] = self.count
            self._variables[self.count] = name
            self._folded = None
        if states is not None:
            self._states[self.count] = states
        self.count += 1

    def extend(self, names: list[str], states: tuple[str, ...] | None) -> None:
        ids = range(self.count, self.count + len(names))
        self._ids.update(zip(names, ids, strict=True))
        self._variables.update(zip(ids, names, strict=True))
        self._states.update(dict.fromkeys(ids if states else (), states or ()))
        self.count, self._folded = ids.stop, None

    def taken_index(self, indices: range) -> int | None:
        """Return one of `indices` that is already some variable's name. The shorter list is searched."""
        if len(indices) <= len(self._ids):
            return next((index for index in indices if str(index) in self._ids), None)
        numbers = (
            _index(name, indices.stop) for name in self._ids if name == name.lstrip("0") or name == "0"
        )
        return next((number for number in numbers if number is not None and number in indices), None)

    @property
    def variables(self) -> Sequence[Name]:
        return [self.variable(v) for v in range(self.count)] if self._variables else range(self.count)

    @property
    def any_given(self) -> bool:
        """Whether any variable or state has a name of its own."""
        return bool(self._variables or self._states)

    def variable(self, variable: int) -> Name:
        return self._variables.get(variable, int(variable))

    def states(self, variable: int, cardinality: int) -> Sequence[Name]:
        return self.state_names(variable) or range(cardinality)

    def state_names(self, variable: int) -> tuple[str, ...] | None:
        return self._states.get(variable)

    def find(self, name: object) -> int | None:
        """Return the id of the variable with exactly this name, if there is one."""
        text = name_text(name)
        if text in self._ids:
            return self._ids[text]
        index = _index(text, self.count)
        return None if index in self._variables else index

    def find_loosely(self, name: object) -> int | None:
        """As `find`, but one match that ignores case and spaces will do."""
        found = self.find(name)
        if found is None:
            folded = fold(name_text(name))
            matches = self._by_folded_name().get(folded, [])
            if len(matches) > 1:
                raise UnknownNameError(f"{name!r} could be any of the variables {matches}. Match the case.")
            found = self.find(matches[0] if matches else folded)
        if found is None and (whole := re.sub(ZERO_FRACTION, r"\1", name_text(name))) != name_text(name):
            found = self.find_loosely(whole)
        if found is None and name_text(name).startswith("'"):
            found = self.find(name_text(name)[1:])
        return found

    def id_of(self, name: object, *, loosely: bool = False) -> int:
        """Return a variable's id. `loosely` also accepts one match that ignores case and spaces."""
        if type(name) is str and name in self._ids:
            return self._ids[name]
        found = self.find_loosely(name) if loosely else self.find(name)
        if found is None:
            if self.count and not self._variables:
                hint = f"They are numbered 0 to {self.count - 1}."
            else:
                hint = suggest(name, map(self.variable, range(self.count)))
            raise UnknownNameError(f"There is no variable {name_text(name)!r}. {hint}")
        return found

    def is_one(self, names: object) -> bool:
        """Whether `names` is one name rather than several. A tuple is one if a variable has that name."""
        if isinstance(names, tuple):
            return name_text(names) in self._ids
        return isinstance(names, str) or not isinstance(names, Iterable)

    def ids_of(self, names: Any) -> Any:
        """Return the id of a name, or nested lists of ids for nested lists of names."""
        if type(names) is str:
            return self.id_of(names)
        if isinstance(names, np.ndarray):
            names = names.tolist()
        if type(names) is list and self._ids:
            try:
                return list(map(self._ids.__getitem__, names))
            except (KeyError, TypeError):
                pass
        return self.id_of(names) if self.is_one(names) else [self.ids_of(each) for each in names]

    def exact_states(self, variables: list[int], states: Iterable[Any]) -> list[int] | None:
        """Return the index of each variable's state, if all are given by their exact names."""
        try:
            return list(map(tuple.index, map(self._states.__getitem__, variables), states))
        except (KeyError, TypeError, ValueError):
            return None

    def exact_assignment(self, given: dict[Any, Any]) -> tuple[Ints, Ints] | None:
        """Return the sorted ids of a dict's variables and the index of each one's state, if all names are exact."""
        ids, states = np.zeros(len(given), _INT), np.zeros(len(given), _INT)
        to_ids, to_states = ids.data, states.data  # Quicker than making an array of a short list.
        try:
            for at, variable in enumerate(sorted(map(self._ids.__getitem__, given))):
                to_ids[at] = variable
                to_states[at] = self._states[variable].index(given[self._variables[variable]])
        except (KeyError, TypeError, ValueError):
            return None
        return ids, states

    def ids_of_cells(self, texts: list[str], where: Callable[[int], str]) -> list[int]:
        """Return the id of each text, as `id_of` does loosely. `where` gives a position's place for an error."""
        digits = "" if self._ids or not all(texts) else "".join(texts)
        if digits.isascii() and digits.isdigit() and max(map(len, texts)) < 19:
            numbers = list(map(int, texts))
            if max(numbers) < self.count:
                return numbers
        found: list[Any] = list(map(self._ids.get, texts))
        for position in [at for at, each in enumerate(found) if each is None] if None in found else ():
            try:
                found[position] = self.id_of(texts[position], loosely=True)
            except UnknownNameError as error:
                raise UnknownNameError(f"{where(position)}: {error}") from None
        return found

    def state_kinds(self, variables: np.ndarray, cardinalities: np.ndarray) -> np.ndarray:
        """Return a number for each variable, which is the same only for those whose states are."""
        if not self._states:
            return cardinalities[variables].astype(np.int64)
        named = list(self._states.values()) if 64 * variables.size > self.count else []
        if len(named) == self.count and named.count(named[0]) == self.count:  # As in an imported graph.
            return np.zeros(variables.size, np.int64)
        kinds: dict[Any, int] = defaultdict(itertools.count().__next__)
        states = map(self._states.get, variables.tolist(), cardinalities[variables].tolist())
        return np.fromiter(map(kinds.__getitem__, states), np.int64, variables.size)

    def _by_folded_name(self) -> dict[str, list[str]]:
        if self._folded is None:
            folded: dict[str, list[str]] = {}
            for name in self._ids:
                folded.setdefault(fold(name), []).append(name)
            self._folded = folded
        return self._folded

    def state_of(self, variable: int, cardinality: int, state: object, *, loosely: bool = False) -> int:
        """Return a state's index. `loosely` also accepts one match that ignores case and spaces."""
        states = self.state_names(variable)
        text = name_text(state)
        is_boolean = isinstance(state, bool | np.bool_)
        matches: list[int] = []
        if states is None:
            number = _number(text) if loosely and not is_boolean else None
            digits = (
                str(int(bool(state))) if is_boolean else text.strip() if number is None else name_text(number)
            )
            index = _index(digits, cardinality)
            if index is not None and (cardinality <= 2 or not is_boolean):
                return index
        elif text in states:
            return states.index(text)
        elif is_boolean:
            for word in _WORDS_FOR_BOOLEAN[bool(state)]:
                matches = matches or [s for s, known in enumerate(states) if fold(known) == word]
        elif isinstance(state, Real):
            matches = [s for s, known in enumerate(states) if _number(known) == state or known == text]
        elif loosely:
            # An apostrophe in front keeps a spreadsheet from taking a state such as +ve for a formula.
            for typed in (fold(text), fold(text).removeprefix("'")):
                matches = matches or [s for s, known in enumerate(states) if fold(known) == typed]
            if not matches and (number := _number(text)) is not None:  # A spreadsheet saves 1 as 1.0.
                matches = [s for s, known in enumerate(states) if _number(known) == number]
        if len(matches) == 1:
            return matches[0]
        hint = suggest(text, states) if states else f"Its states are numbered 0 to {cardinality - 1}."
        problem = "more than one state like" if matches else "no state"
        raise UnknownNameError(f"Variable {self.variable(variable)!r} has {problem} {text!r}. {hint}")
