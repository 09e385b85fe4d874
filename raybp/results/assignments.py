"""Results that give variables states: the best assignments, and samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from raybp.arrays import Ints
from raybp.model import Name
from raybp.results.base import Result, ids_of


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scored(Result):
    """`log_score` is the log of the product of all factors there, with any other variables summed out.

    `optimal`: it is proven that no assignment scores higher (in a list of the k best, none that is not
    earlier in the list).
    """

    log_score: float
    optimal: bool
    upper_bound: float | None = None  # No assignment has a higher log score. None after plain max-sum.
    find_log_z: Callable[[], float]

    @cached_property
    def log_probability(self) -> float:
        """log_score - log Z. Finding log Z is a query of its own, run when this is first read."""
        return min(self.log_score - self.find_log_z(), 0.0)

    @property
    def gap(self) -> float | None:
        """How much higher a log score could be, at most: 0 if this one is optimal."""
        return None if self.upper_bound is None else self.upper_bound - self.log_score

    @property
    def probability(self) -> float:
        return float(np.exp(self.log_probability))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assignment(Scored):
    """A state per variable, held in memory, with its score."""

    ids: Ints | None  # Of the variables asked about, sorted. None: all.
    chosen: Ints  # A state for every variable of the model.

    @cached_property
    def assignment(self) -> dict[Name, Name]:
        """Each variable's state. Without a list of variables, observed ones are here too."""
        return dict(self._pairs())

    def states(self, variables: Any) -> np.ndarray:
        """Return state indexes in the shape of `variables`: a name, names or an array of ids."""
        return self.chosen[ids_of(self.model, variables, self.ids)]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={state}" for name, state in islice(self._pairs(), 12))
        return f"<{self._caption()}: {shown}{', ...' if self._row_count() > 12 else ''}>"

    @property
    def summary(self) -> str:
        bound = f", at most {self.upper_bound:.6f} (gap {self.gap:.3g})" if self.gap else ""
        return f"log score = {self.log_score:.6f} ({self.quality}){bound}"

    @property
    def columns(self) -> list[str]:
        return ["variable", "state"]

    def rows(self) -> Iterator[Sequence[Any]]:
        return self._pairs()

    def _pairs(self) -> Iterator[tuple[Name, Name]]:
        model = self.model
        for variable in range(model.variable_count) if self.ids is None else self.ids.tolist():
            yield model.names.variable(variable), model.states(variable)[self.chosen[variable]]

    def _fields(self) -> dict[str, Any]:
        assignment = {str(name): str(state) for name, state in self._pairs()}
        fields = {"assignment": assignment, "log_score": self.log_score, "optimal": self.optimal}
        return fields | {"upper_bound": self.upper_bound, "gap": self.gap}

    def _row_count(self) -> int:
        return self.model.variable_count if self.ids is None else self.ids.size

    def _caption(self) -> str:
        return f"Assignment ({'optimal' if self.optimal else self.quality}), log score {self.log_score:.6g}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Samples(Result):
    """Independent draws from the posterior. samples[variable] is its states; iterating gives a dict per draw."""

    drawn: Ints  # (draws, variables) state indexes.

    def __len__(self) -> int:
        return len(self.drawn)

    def __getitem__(self, variable: Name) -> np.ndarray:
        index = self.model.names.id_of(variable)
        return np.array(self.model.states(index))[self.drawn[:, index]]

    def __iter__(self) -> Iterator[dict[Name, Name]]:
        names = self.model.names.variables
        return (dict(zip(names, row, strict=True)) for row in self.rows())

    def __repr__(self) -> str:
        return f"<Samples: {len(self):,} draws of {self.model.variable_count:,} variables>"

    def states(self, variables: Any) -> np.ndarray:
        """Return state indexes, with an axis of draws and then the shape of `variables`."""
        return self.drawn[:, ids_of(self.model, variables)]

    @property
    def columns(self) -> list[Any]:
        return list(self.model.names.variables)

    def rows(self) -> Iterator[Sequence[Any]]:
        names = [self.model.states(variable) for variable in range(self.model.variable_count)]
        return (
            [states[state] for states, state in zip(names, row.tolist(), strict=True)] for row in self.drawn
        )

    def _fields(self) -> dict[str, Any]:
        return {
            "variables": list(map(str, self.columns)),
            "samples": [list(map(str, row)) for row in self.rows()],
        }

    def _row_count(self) -> int:
        return len(self)
