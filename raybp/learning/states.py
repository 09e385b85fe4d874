"""Finds variables' states in a table of cases, for a structure that does not give them."""

import re
import unicodedata
from collections import defaultdict
from decimal import Decimal
from typing import Any

from raybp.display import listed
from raybp.errors import InputError
from raybp.formats.cases import Gaps
from raybp.formats.tables.cells import coded
from raybp.formats.tables.read import MISSING
from raybp.learning.cases import CaseTable, Notes, check_time
from raybp.model import FrozenModel
from raybp.model.names import fold, is_blank, name_text

MAX_FOUND_STATES = 10_000
_MANY_NUMBERS = 50
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0+$")
_LIKE_GAPS = {"?", "*", ".", "-", "--", "n/a", "#n/a", "na", "nan", "null", "missing"}
_TOTALS = {"total", "totals", "grand total", "sum"}


def found_states(
    model: FrozenModel, table: CaseTable, pools: list[int], notes: Notes
) -> tuple[dict[int, list[Any]], set[int], list[Any]]:
    """Return the states of each pool of variables that has any, the variables with a column, and the other columns.

    A pandas Categorical gives its categories in their order. Other states are sorted.
    """
    gaps, is_ordered = Gaps(table.missing), set[int]()
    spellings: dict[int, dict[str, None]] = defaultdict(dict)
    table.check_repeatable()
    with table.open(model) as reader:
        read = set[int]()
        for variable, column in reader.columns():
            check_time()
            cells, own = coded(column)[0], spellings[pools[variable]]
            if hasattr(column, "categories"):
                cells = column.categories.tolist()
                is_ordered.add(pools[variable])
            own.update(dict.fromkeys(_texts([cell for cell in cells if cell not in own], gaps)))
            read.add(variable)
            if len(own) > MAX_FOUND_STATES:
                raise InputError(
                    f"{reader.where}The column {model.names.variable(variable)!r} has more than "
                    f"{MAX_FOUND_STATES:,} different values. Cut measurements into ranges first, and leave out ids."
                )
        if not read and (reader.variables.size or not reader.skipped):
            raise InputError(f"{reader.where}There are no cases to fit to.")
    found = {pool: _states(list(own), pool in is_ordered) for pool, own in spellings.items() if own}
    for pool, states in found.items():
        _note_doubts(model.names.variable(pool), list(map(str, states)), notes)
        if len(states) < len(spellings[pool]):
            _note_merged(model.names.variable(pool), list(spellings[pool]), notes)
    return found, read, reader.skipped


def _texts(cells: list[Any], gaps: Gaps) -> list[str]:
    texts = (
        unicodedata.normalize("NFC", name_text(cell).strip())
        for cell in cells
        if not is_blank(cell) and cell not in gaps
    )
    return [text for text in texts if text not in MISSING]


def _states(texts: list[str], is_ordered: bool) -> list[Any]:
    """Return the states that cells name. Spellings of one number are one state, and 0 to n - 1 need no names."""
    if not all(map(_NUMBER.fullmatch, texts)):
        return texts if is_ordered else sorted(texts, key=_natural_order)
    spellings = _by_number(texts)
    numbers = list(spellings) if is_ordered else sorted(spellings)
    if numbers == list(range(len(numbers))):
        return list(range(len(numbers)))
    return [min(sorted(spellings[number]), key=len) for number in numbers]


def _by_number(texts: list[str]) -> dict[Decimal, set[str]]:
    spellings = defaultdict(set)
    for text in texts:
        spellings[Decimal(text)].add(_ZERO_FRACTION.sub(r"\1", text))
    return spellings


def _note_merged(name: object, texts: list[str], notes: Notes) -> None:
    """Codes such as 1.1 and 1.10, or 7 and 007, may well mean different things."""
    for own in [sorted(own) for own in _by_number(texts).values() if len(own) > 1][:1]:
        notes.warn(
            f"{listed(list(map(repr, own)))} are one number, so they are one state of {name}. "
            "If they are different codes, give a network that has them as states."
        )


def _natural_order(text: str) -> tuple[list[Any], str]:
    """Put "age 9" before "age 10"."""
    parts = re.split(r"([0-9]{1,18})", fold(text))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], text


def _note_doubts(name: object, states: list[str], notes: Notes) -> None:
    alike = defaultdict(list)
    for state in states:
        alike[unicodedata.normalize("NFKC", fold(state)).removesuffix(".") or state].append(state)
    for key, own in alike.items():
        if key in _LIKE_GAPS and not (key == "-" and "+" in alike):
            notes.warn(
                f"{own[0]!r} is taken for a state of {name}. If it means unknown, name it with missing (--missing)."
            )
        elif key in _TOTALS:
            notes.warn(f"{own[0]!r} is taken for a state of {name}. If that is a row of totals, remove it.")
        elif len(own) > 1:
            notes.warn(
                f"{name} has the states {listed(list(map(repr, own)))}, which differ only in how they are typed."
            )
    if (
        len(states) > _MANY_NUMBERS
        and all(map(_NUMBER.fullmatch, states))
        and any("." in each for each in states)
    ):
        notes.warn(
            f"{name} has {len(states):,} states, which look like measurements. Cut them into ranges first."
        )
