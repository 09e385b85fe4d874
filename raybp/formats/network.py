"""Builds a belief network for the formats that name things, and gives every fault its line."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from raybp.arrays import Floats, Longs
from raybp.errors import FormatError, ModelError, suggest
from raybp.files import limits
from raybp.files.paths import AnyPath, error_at, excerpt
from raybp.formats.numeric import NotANumberError, parse_numbers
from raybp.model import BayesianNetwork
from raybp.model.base import MAX_ARITY, MAX_KIND_ARITY, MAX_STATES, without_rounding_negatives
from raybp.model.bayesian import ROUNDING, find_cycle
from raybp.model.names import Names

TableForm = Literal["listed", "implied", "kind"]
_LARGEST_TABLE_OF_A_KIND = 4096
_ENTRIES_AT_ONCE = 2**17


class Family(NamedTuple):
    """A variable and its parents, as declared on `line`. `scope` and `shape` have the child last."""

    line: int
    child: str
    parents: Sequence[str]
    scope: list[int]
    shape: tuple[int, ...]
    size: int

    @property
    def is_small(self) -> bool:
        """Whether a node that could be a kind is better off as a table."""
        return len(self.shape) <= MAX_ARITY and self.size <= _LARGEST_TABLE_OF_A_KIND

    @property
    def row_count(self) -> int:
        return self.size // self.shape[-1]


class NetworkBuilder:
    """Takes every variable, then every family, then the tables, so that sizes are known before allocating.

    as_weights: the rows of a deferred table are normalised whatever they sum to.
    """

    def __init__(self, path: AnyPath, as_weights: bool = False) -> None:
        self.path, self.name, self._as_weights = path, "", as_weights
        self.states: dict[str, dict[str, int]] = {}
        self._names = Names()
        self._network: BayesianNetwork | None = None
        self._lines: dict[str, int] = {}
        self._families: dict[str, Family] = {}
        self._implied_entries = self._deferred_entries = 0
        self._deferred: list[tuple[Family, Sequence[str], Callable[[], object]]] = []

    @property
    def network(self) -> BayesianNetwork:
        """The network, with every table so far. No variable can be added after this."""
        if self._network is None:
            sizes = np.array(list(map(len, self.states.values())), np.int32)
            self._network = BayesianNetwork.from_groups(self.name, self._names, sizes, (), {})
        if self._deferred:
            self._add_deferred()
        return self._network

    def error(self, line: int, cause: object) -> FormatError:
        return error_at(self.path, line, cause)

    def unsupported(self, line: int, name: str, kind: str) -> FormatError:
        return self.error(
            line, f"Node {name!r} is of kind {excerpt(kind)}. Only discrete chance nodes are supported."
        )

    def add_variable(self, line: int, name: str, states: Sequence[str]) -> None:
        if name in self._lines:
            raise self.error(line, f"Variable {name!r} is declared twice, first on line {self._lines[name]}.")
        if "" in states:
            raise self.error(line, f"Variable {name!r} has a state without a name.")
        positions = {state: index for index, state in enumerate(states)}
        if not (name and 0 < len(states) == len(positions) <= MAX_STATES):
            try:
                BayesianNetwork().add_variable(name, states)
            except ModelError as error:
                raise self.error(line, error) from None
        self._names.append(name, tuple(states))
        self._lines[name], self.states[name] = line, positions

    def add_family(self, line: int, child: str, parents: Sequence[str], form: TableForm = "listed") -> Family:
        """Declare a table. It is "implied" if the file does not list every entry, or a "kind" if a rule gives them."""
        scope = [*parents, child]
        for name in scope:
            if name not in self.states:
                raise self.error(
                    line,
                    f"The table of {child} names {name!r}, which is not a declared variable. "
                    + suggest(name, self.states),
                )
        if child in self._families:
            first = self._families[child].line
            raise self.error(line, f"Variable {child!r} is given a table twice, first on line {first}.")
        if child in parents:
            raise self.error(line, f"The network has a cycle: {child} is its own parent.")
        if len(set(parents)) < len(parents):
            repeated = Counter(parents).most_common(1)[0][0]
            raise self.error(line, f"The table of {child} has the parent {repeated!r} twice.")
        limit = MAX_KIND_ARITY if form == "kind" else MAX_ARITY
        if len(scope) > limit:
            raise self.error(line, f"{child} has {len(parents):,} parents, past the limit of {limit - 1:,}.")
        shape = tuple(map(len, map(self.states.__getitem__, scope)))
        family = Family(line, child, parents, self._names.ids_of(scope), shape, math.prod(shape))
        if form == "implied" or (form == "kind" and family.is_small):
            self._implied_entries += family.size
            if self._implied_entries > limits.MAX_IMPLIED_ENTRIES:
                raise self.error(
                    line,
                    f"The table of {child} would expand to {family.size:,} entries. "
                    f"The limit is {limits.MAX_IMPLIED_ENTRIES:,} over the whole file.",
                )
        self._families[child] = family
        return family

    def numbers(self, family: Family, line: int, text: str, count: int, what: str = "table") -> Floats:
        """Parse exactly `count` numbers, which spaces or commas separate."""
        try:
            values = parse_numbers(text.replace(",", " "))
        except NotANumberError as error:
            raise self.error(line, f"In the {what} of {family.child}, {error}") from None
        if values.size != count:
            hint = " Write decimals with a point." if "," in text and values.size > count else ""
            raise self.error(
                line, f"The {what} of {family.child} has {values.size:,} numbers, but needs {count:,}.{hint}"
            )
        return values

    def rows(self, family: Family, lines: Sequence[int], texts: Sequence[str]) -> Floats:
        """Parse rows of a number for each of the child's states."""
        width = family.shape[-1]
        if (values := _parse_pieces(texts, np.full(len(texts), width))) is not None:
            return values.reshape(-1, width)
        pairs = zip(lines, texts, strict=True)  # One by one, an error has its line.
        return np.array([self.numbers(family, line, text, width, "row") for line, text in pairs])

    def flat_table(self, family: Family, line: int, text: str, *, child_fastest: bool) -> Floats:
        """Parse a whole table, in which the last parent is the fastest of the parents, into rows."""
        values = self.numbers(family, line, text, family.size)
        return (
            values.reshape(family.row_count, -1) if child_fastest else values.reshape(-1, family.row_count).T
        )

    def describe_row(self, family: Family, row: int) -> str:
        labels = []
        for parent in reversed(family.parents):
            row, state = divmod(row, len(self.states[parent]))
            labels.append(f"{parent}={list(self.states[parent])[state]}")
        return ", ".join(reversed(labels))

    def set_table(self, family: Family, rows: Floats, lines: int | Longs) -> None:
        """Set a table from rows over the child's states. `lines` gives the line of all rows, or of each."""
        try:
            self.network.add_table(family.child, rows.reshape(family.shape), family.parents)
        except ModelError as error:
            line = np.broadcast_to(lines, len(rows))[first_improper_row(rows) or 0]
            raise self.error(line, error) from None

    def set_flat_table(self, family: Family, line: int, text: str, *, child_fastest: bool) -> None:
        def set_alone() -> None:
            self.set_table(family, self.flat_table(family, line, text, child_fastest=child_fastest), line)

        if child_fastest or not family.parents:
            self.defer_table(family, [text], set_alone)
        else:
            set_alone()

    def defer_table(self, family: Family, texts: Sequence[str], set_alone: Callable[[], object]) -> None:
        """Set a table later, together with others. `texts` hold equal shares of its numbers, the child fastest.

        If anything about it is odd, `set_alone` is called in its place, to mend it or to name the fault and its line.
        """
        if family.size > sum(map(len, texts)):  # It is too short, and its size may be astronomical.
            set_alone()
            return
        self._deferred.append((family, texts, set_alone))
        self._deferred_entries += family.size
        if self._deferred_entries > _ENTRIES_AT_ONCE:
            self._add_deferred()

    def _add_deferred(self) -> None:
        families, texts, ways = zip(*self._deferred, strict=True)
        self._deferred, self._deferred_entries = [], 0
        counts = list(map(len, texts))
        shares = [family.size // count for family, count in zip(families, counts, strict=True)]
        entries = _parse_pieces(list(chain.from_iterable(texts)), np.array(shares).repeat(counts))
        odd: Iterable[int] = range(len(ways))
        if entries is not None:
            scopes, shapes = [family.scope for family in families], [family.shape for family in families]
            odd = self.network.add_rows(scopes, shapes, entries, self._as_weights)
        for at in odd:
            ways[at]()

    def finish(self) -> BayesianNetwork:
        network = self.network
        if not self._lines:
            raise self.error(1, "The file declares no variables.")
        for name, line in self._lines.items():
            if name not in self._families:
                raise self.error(line, f"Variable {name!r} has no table.")
        try:
            network.freeze()
        except ModelError as error:
            cycle = find_cycle({name: self._families[name].parents for name in self._lines})
            raise self.error(max((self._families[name].line for name in cycle), default=1), error) from None
        return network


def _parse_pieces(texts: Sequence[str], counts: Longs) -> Floats | None:
    """Return the numbers of all texts, if each has its count of them. A NaN after each shows that in one pass."""
    try:
        values = parse_numbers(" nan ".join([*texts, ""]).replace(",", " "))
    except NotANumberError:
        return None
    is_end, ends = np.isnan(values), (counts + 1).cumsum() - 1
    if values.size != ends[-1] + 1 or np.count_nonzero(is_end) != ends.size or not is_end[ends].all():
        return None
    return values[~is_end]


def first_improper_row(rows: Floats) -> int | None:
    """Return the first row with an entry that is no weight, or else the first that does not sum to 1."""
    rows = without_rounding_negatives(rows)
    improper = ~(np.isfinite(rows) & (rows >= 0)).all(axis=1)
    if not improper.any():
        with np.errstate(over="ignore"):
            improper = np.abs(rows.sum(axis=1) - 1) > ROUNDING
    return int(improper.argmax()) if improper.any() else None
