"""What is asked of a method, and what it hands back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from raybp.arrays import Floats, Ints, spans
from raybp.model import FrozenModel
from raybp.model.query import Query
from raybp.results.stats import Stats

Kind = Literal[
    "marginals", "log_z", "map", "marginal_map", "joint", "factors", "cliques", "samples", "k_best"
]


@dataclass(frozen=True, eq=False)
class Task:
    """`ids` are the variables asked about (None: all), or for "factors" the factors."""

    kind: Kind
    ids: Ints | None = None
    count: int = 1
    seed: int | None = None


@dataclass(frozen=True, eq=False)
class Answer:
    """`log_total` is log Z; after maximising, the log score of the first assignment."""

    log_total: float
    exact: bool
    converged: bool
    stats: Stats
    probabilities: Floats | None = None  # Every state of every variable, end to end; zeros where not asked.
    states: Ints | None = None  # (assignments, variables)
    tables: list[tuple[Ints, Floats]] = field(default_factory=list)  # Each with its variables.
    upper_bound: float | None = None  # On `log_total`, where an approximate method has proven one.
    outlook: str | None = None  # What more time would buy.

    @property
    def bound(self) -> float | None:
        return self.log_total if self.exact else self.upper_bound


def all_probabilities(
    model: FrozenModel, query: Query, pieces: Iterable[tuple[np.ndarray, Floats]]
) -> Floats:
    """Put shards' marginals in the model's order, with those of the variables that cannot vary."""
    starts, sizes = model.state_starts, model.cardinalities
    pieces = list(pieces)
    if len(pieces) == 1 and pieces[0][1].size == starts[-1]:
        return pieces[0][1]
    probabilities = np.zeros(starts[-1])
    probabilities[starts[:-1][sizes == 1]] = probabilities[starts[query.fixed] + query.states] = 1.0
    for variables, values in pieces:
        probabilities[spans(starts[variables], sizes[variables])] = values
    return probabilities
