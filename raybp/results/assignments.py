"""Results that give variables states: the best assignments, and samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from raybp.arrays import Ints
from raybp.model import Name
from raybp.results.base import LogZ, Result, joint_claims
from raybp.results.marginals import TYPE_COLUMNS, PerVariable

_MOST_SHOWN, _CELLS_AT_ONCE = 12, 2**16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assignment(PerVariable):
    """A state per variable. `log_score` is the log of the product of all factors there, any others summed out.

    `optimal`: it is proven that no assignment scores higher (in a list of the k best, none that is not
    earlier in the list).
    `log_score_exact`: False only in marginal MAP, where even the sum for one assignment may have to be estimated.
    """

    log_score: float
    optimal: bool
    log_score_exact: bool = True
    upper_bound: float | None = None  # No assignment has a higher log score. None after plain max-sum.
    find_log_z: Callable[[], LogZ]

    @property
    def gap(self) -> float | None:
        """How much higher a log score could be, at most: 0 if this one is optimal."""
        return None if self.upper_bound is None else self.upper_bound - self.log_score

    @property
    def log_z(self) -> LogZ:
        """A query of its own, run when it is first read. It may be approximate even if this result is exact."""
        return self.find_log_z()

    @property
    def log_probability(self) -> float:
        """log_score - log Z, which is only as exact as `log_z`."""
        return min(self.log_score - self.log_z.value, 0.0)

    @property
    def probability(self) -> float:
        return float(np.exp(self.log_probability))

    def with_probability(self) -> "Assignment":
        """Return this result with an `exact`, `converged` and `note` that hold for its probability too."""
        log_z = self.log_z
        if log_z.exact:
            return self
        note = f"The probability is approximate, because log Z is. {log_z.note or ''} {self.note or ''}"
        return replace(replace(self, **joint_claims([log_z, self])), note=" ".join(note.split()))

    @property
    def chosen(self) -> Ints:
        """A state index for every variable of the model."""
        return self.content.array

    @cached_property
    def assignment(self) -> Mapping[Name, Name]:
        """Each variable's state. Without a list of variables, observed ones are here too."""
        return self.content.assignment()

    def states(self, variables: Any) -> np.ndarray:
        """Return state indexes in the shape of `variables`: a name, names or an array of ids."""
        return self.content.states(variables)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={state}" for name, state in islice(self.content.chosen(), _MOST_SHOWN))
        return f"<{self._caption()}: {shown}{', ...' if self._row_count() > _MOST_SHOWN else ''}>"

    @property
    def summary(self) -> str:
        bound = f", at most {self.upper_bound:.6f} (gap {self.gap:.3g})" if self.gap else ""
        relation = "=" if self.log_score_exact else "is estimated at"
        return f"log score {relation} {self.log_score:.6f} ({self.quality}){bound}"

    @property
    def columns(self) -> list[str]:
        return ["variable", "state"] + TYPE_COLUMNS * self.source.is_typed

    def rows(self) -> Iterator[Sequence[Any]]:
        return self._with_types(self.content.chosen())

    def json_entries(self) -> tuple[str, Iterator[tuple[str, Any]], dict[str, Any]]:
        entries = ((str(name), str(state)) for name, state in self.content.chosen())
        names = ("log_score", "log_score_exact", "optimal", "upper_bound", "gap")
        return "assignment", entries, {name: getattr(self, name) for name in names}

    def _row_count(self) -> int:
        return len(self.content)

    def _caption(self) -> str:
        score = f"log score {'' if self.log_score_exact else 'about '}{self.log_score:.6g}"
        return f"Assignment ({'optimal' if self.optimal else self.quality}), {score}"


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
        return self.drawn[:, self.source.find(variables).ids]

    @property
    def columns(self) -> list[Any]:
        return list(self.model.names.variables)

    def rows(self) -> Iterator[Sequence[Any]]:
        model, step = self.model, _CELLS_AT_ONCE // (self.model.variable_count + 1) + 1
        names = np.fromiter(chain.from_iterable(map(model.states, range(model.variable_count))), object)
        for first in range(0, len(self), step):
            yield from names[self.drawn[first : first + step] + model.state_starts[:-1]].tolist()

    def _fields(self) -> dict[str, Any]:
        return {
            "variables": list(map(str, self.columns)),
            "samples": [list(map(str, row)) for row in self.rows()],
        }

    def _row_count(self) -> int:
        return len(self)
