"""What each box of a picture holds, and how large that makes it, in points."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from numbers import Real
from typing import Any

from raybp.errors import InputError
from raybp.figures import Label, drawable
from raybp.model import BayesianNetwork, Model

MAX_STATES_SHOWN = 8
PADDING = 5.0
HEADING_HEIGHT = 16.0
ROW_HEIGHT = 11.0
BAR_WIDTH = 36.0
NUMBER_WIDTH = 34.0
_DOT = 10.0


class Look(Enum):
    """How a part of a picture is shown: its words in the legend, and its fill and outline colours."""

    VARIABLE = ("variable", "#e4ecf6", "#51647d")
    CLIQUE = ("clique, with a row per variable", "#e4ecf6", "#51647d")
    EVIDENCE = ("evidence", "#ffdf8e", "#9a6a00")
    LIKELIHOOD = ("soft evidence (likelihood)", "#cdebd3", "#2e7540")
    INTERVENTION = ("intervention", "#f8c4c0", "#b3261e")
    FACTOR = ("factor", "#39424e", "#39424e")
    REMOVED = ("factor removed by intervention", "#ffffff", "#b3261e")
    SEPARATOR = ("separator", "#ffffff", "#8b95a1")

    def __init__(self, legend: str, fill: str, outline: str) -> None:
        self.legend, self.fill, self.outline = legend, fill, outline


@dataclass(frozen=True)
class Entry:
    """A heading, and under it a bar for each (state, probability)."""

    heading: Label
    look: Look
    bars: tuple[tuple[Label, float], ...] = ()

    @property
    def height(self) -> float:
        heading = HEADING_HEIGHT if self.heading.bold else ROW_HEIGHT + 1
        return heading + (len(self.bars) * ROW_HEIGHT + PADDING if self.bars else 0)


@dataclass(frozen=True)
class Box:
    """Entries stacked in one outline. A box without any is a small square."""

    look: Look
    entries: tuple[Entry, ...] = ()

    @cached_property
    def state_width(self) -> float:
        return max((state.width for entry in self.entries for state, _ in entry.bars), default=0.0)

    @cached_property
    def size(self) -> tuple[float, float]:
        if not self.entries:
            return _DOT, _DOT
        widths = [entry.heading.width for entry in self.entries]
        if any(entry.bars for entry in self.entries):
            widths.append(self.state_width + PADDING + BAR_WIDTH + NUMBER_WIDTH)
        return max(widths) + 2 * PADDING, sum(entry.height for entry in self.entries)


class Annotations:
    """A query and its answer, checked against the model and kept by variable id."""

    def __init__(self, model: Model, marginals: Any, evidence: Any, do: Any, likelihood: Any) -> None:
        self._model, self._frozen = model, model.freeze()
        self._soft = self._by_id("likelihood", likelihood).keys()
        self._observed = {
            v: self._frozen.state_of(v, s) for v, s in self._by_id("evidence", evidence).items()
        }
        self.forced = {v: self._frozen.state_of(v, s) for v, s in self._by_id("do", do).items()}
        self._marginals = {v: self._checked(v, p) for v, p in self._by_id("marginals", marginals).items()}
        if self.forced and not isinstance(model, BayesianNetwork):
            raise InputError(f"`do` needs a belief network, but this is a {type(model).__name__}.")
        for variable, state in self.forced.items():
            if self._observed.get(variable, state) != state:
                name = self._frozen.names.variable(variable)
                raise InputError(f"Variable {name!r} is set to one state and observed in another.")

    def entry(self, variable: int, *, with_bars: bool = True) -> Entry:
        name, look = drawable(self._frozen.names.variable(variable)), Look.VARIABLE
        fixed = self.forced.get(variable, self._observed.get(variable))
        if fixed is not None:
            name, look = f"{name} = {drawable(self._frozen.states(variable)[fixed])}", Look.EVIDENCE
        if variable in self.forced:
            name, look = f"do({name})", Look.INTERVENTION
        if fixed is None and variable in self._soft:
            name, look = f"{name} (soft)", Look.LIKELIHOOD
        bars = self._bars(variable) if with_bars and fixed is None else ()
        return Entry(Label(name, 9.0, bold=True), look, bars)

    def _bars(self, variable: int) -> tuple[tuple[Label, float], ...]:
        """Return a bar per state or, for many states, the likeliest and one bar for all the others."""
        probabilities = self._marginals.get(variable, {})
        ranked = sorted(probabilities, key=lambda state: (-probabilities[state], state))
        count = len(ranked) if len(ranked) <= MAX_STATES_SHOWN else MAX_STATES_SHOWN - 1
        states = self._frozen.states(variable)
        bars = [(Label(drawable(states[state])), probabilities[state]) for state in sorted(ranked[:count])]
        if others := ranked[count:]:
            bars.append((Label(f"({len(others):,} others)"), sum(probabilities[state] for state in others)))
        return tuple(bars)

    def _by_id(self, what: str, given: Any) -> dict[int, Any]:
        return {} if given is None else {self._model.id_of(n): value for n, value in _items(what, given)}

    def _checked(self, variable: int, marginal: Any) -> dict[int, float]:
        what = f"The marginal of {self._frozen.names.variable(variable)!r}"
        probabilities = {}
        for state, probability in _items(what, marginal):
            if not isinstance(probability, Real) or not 0 <= float(probability) <= 1 + 1e-6:
                raise InputError(f"{what} gives {state!r} {probability!r}, which is not a probability.")
            probabilities[self._frozen.state_of(variable, state)] = float(probability)
        return probabilities


def _items(what: str, given: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    if not hasattr(given, "items"):
        raise InputError(f"{what} must be a mapping from names, not {type(given).__name__}.")
    return list(given.items())
