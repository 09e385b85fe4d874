"""Each variable's distribution."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from raybp.arrays import Floats, Ints
from raybp.errors import InputError
from raybp.model import FrozenModel, Name
from raybp.results.base import Result, id_of, ids_of

_MOST_SHOWN = 40


class Distribution(dict[Name, float]):
    """A dict from state to probability, which names the nearest state when asked for one it lacks."""

    def __init__(self, model: FrozenModel, variable: int, probabilities: Floats) -> None:
        super().__init__(zip(model.states(variable), probabilities.tolist(), strict=True))
        self._model, self._variable = model, variable

    def __missing__(self, state: object) -> float:
        return list(self.values())[self._model.state_of(self._variable, state)]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Marginals(Result, Mapping[Name, Distribution]):
    """result[variable][state] is a probability. Variables are in the model's order."""

    log_z: float
    log_z_upper_bound: float | None = None  # Proven. log_z itself if exact, and None after plain propagation.
    ids: Ints | None  # Of the variables asked about, sorted. None: all.
    flat: Floats  # Every state of every variable of the model, end to end.

    def __getitem__(self, variable: Name) -> Distribution:
        return self._distribution(id_of(self.model, variable, self.ids))

    def __iter__(self) -> Iterator[Name]:
        return map(self.model.names.variable, self._ids())

    def __len__(self) -> int:
        return self.model.variable_count if self.ids is None else self.ids.size

    def __repr__(self) -> str:
        lines = [f"{self._caption()}"]
        for name, distribution in islice(self.items(), _MOST_SHOWN):
            states = [f"{state}={value:.4g}" for state, value in islice(distribution.items(), 12)]
            lines.append(f"  {name}: {'  '.join(states)}{' ...' if len(distribution) > 12 else ''}")
        if len(self) > _MOST_SHOWN:
            lines.append(f"  ... and {len(self) - _MOST_SHOWN:,} more")
        return "\n".join(lines)

    def probabilities(self, variables: Any) -> Floats:
        """Return an array in the shape of `variables` (a name, names or an array of ids), plus an axis of states."""
        ids = ids_of(self.model, variables, self.ids)
        sizes = self.model.cardinalities[ids]
        if sizes.size and sizes.min() != sizes.max():
            raise InputError("These variables differ in their numbers of states. Ask for each kind apart.")
        size = int(sizes.max(initial=0))
        if self.flat.size == size * self.model.variable_count and (self.model.cardinalities == size).all():
            return np.take(self.flat.reshape(-1, size), ids, axis=0)
        return self.flat[self.model.state_starts[ids][..., None] + np.arange(size)]

    @property
    def summary(self) -> str:
        bound = None if self.exact else self.log_z_upper_bound
        return f"log Z = {self.log_z:.6f} ({self.quality})" + (
            "" if bound is None else f", at most {bound:.6f}"
        )

    @property
    def columns(self) -> list[str]:
        return ["variable", "state", "probability"]

    def rows(self) -> Iterator[Sequence[Any]]:
        for name, distribution in self._distributions():
            for state, probability in distribution.items():
                yield name, state, probability

    def _ids(self) -> Sequence[int]:
        return range(self.model.variable_count) if self.ids is None else self.ids.tolist()

    def _distribution(self, variable: int) -> Distribution:
        starts = self.model.state_starts
        return Distribution(self.model, variable, self.flat[starts[variable] : starts[variable + 1]])

    def _distributions(self) -> Iterator[tuple[Name, Distribution]]:
        return (
            (self.model.names.variable(variable), self._distribution(variable)) for variable in self._ids()
        )

    def _fields(self) -> dict[str, Any]:
        marginals = {str(name): {str(s): p for s, p in each.items()} for name, each in self._distributions()}
        return {"marginals": marginals, "log_z": self.log_z, "log_z_upper_bound": self.log_z_upper_bound}

    def _row_count(self) -> int:
        return int(self.model.cardinalities[slice(None) if self.ids is None else self.ids].sum())

    def _caption(self) -> str:
        return f"Marginals ({self.quality}), log Z = {self.log_z:.6g}"
