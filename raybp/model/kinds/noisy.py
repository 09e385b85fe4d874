"""Causes that act independently on one effect, the last variable of the scope."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import Floats, log, starts_of
from raybp.errors import ModelError
from raybp.limits import check_limits, current_limits
from raybp.model.base import as_floats, check_entries
from raybp.model.bayesian import ROUNDING
from raybp.model.kind import Shape
from raybp.model.kinds.automaton import Arc, AutomatonKind, hidden_states

# Candidates for a maximum: log weights, and how far each makes the effect's state likely to be reached.
Frontier = tuple[Floats, Floats]
_FEW_CANDIDATES, _BYTES_PER_CANDIDATE, _SECONDS_PER_CANDIDATE = 1000, 400, 1e-7


class NoisyMax(AutomatonKind):
    """Each cause proposes a state of the effect, and so does a leak. The highest state wins.

    tables: per cause, (its states, the effect's states) probabilities of what it proposes.
    leak: what is proposed with no cause; by default always state 0. All the factors of one call share these.
    """

    conditional = True
    sums_hidden_states = True

    def __init__(self, tables: Sequence[ArrayLike], leak: ArrayLike | None = None) -> None:
        self.tables, self.leak = tables, leak

    def rows(self, shape: Shape) -> Floats:
        size = shape[-1] if shape else 0
        tables = [as_floats(table, "A cause's table") for table in self.tables]
        leak = np.arange(size) == 0 if self.leak is None else as_floats(self.leak, "The leak")
        needed = [(states, size) for states in shape[:-1]]
        if [table.shape for table in tables] != needed or leak.shape != (size,):
            raise ModelError(
                f"NoisyMax needs a (cause's states, {size}) table for each of {len(shape) - 1} causes, "
                f"and {size} leak weights."
            )
        rows = np.concatenate([*tables, leak[None]], dtype=np.float64)
        check_entries(rows, False, "A table of NoisyMax")
        totals = rows.sum(axis=1, keepdims=True)
        if np.abs(totals - 1).max() > ROUNDING:
            raise ModelError("Every row of a NoisyMax table, and its leak, must sum to 1.")
        return log(rows / totals).ravel()

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        size, at = shape[-1], 0
        for position, states in enumerate(shape[:-1]):
            before = hidden_states(position, size)
            yield [
                (h, x, max(h, z), at + x * size + z)
                for h in before
                for x in range(states)
                for z in range(size)
            ]
            at += states * size
        yield [(h, max(h, z), 0, at + z) for h in hidden_states(len(shape) - 1, size) for z in range(size)]

    @classmethod
    def log_messages(cls, parameters: Floats, log_cavities: list[Floats], maximise: bool) -> list[Floats]:
        """Max-sum only; sum-product runs the chain.

        The maximum is a knapsack problem, so it is found by keeping the candidates that no other beats.
        P(effect = y) = prod F(y) * (1 - exp(-sum lift)), where F is a cause's cumulative distribution
        and its lift is log(F(y) / F(y - 1)).
        """
        shape = [cavity.shape[1] for cavity in log_cavities]
        cuts = starts_of([*shape[:-1], 1])[1:-1]
        messages = [np.full(cavity.shape, -np.inf) for cavity in log_cavities]
        for factor, row in enumerate(parameters):
            logs = row.reshape(-1, shape[-1])
            cumulative = np.logaddexp.accumulate(logs, axis=1)
            below = np.concatenate([np.full((len(logs), 1), -np.inf), cumulative[:, :-1]], axis=1)
            with np.errstate(invalid="ignore"):
                lifts = np.where(logs > -np.inf, np.logaddexp(0, logs - below), 0.0)
            for y in range(shape[-1]):
                own = list(zip(np.split(cumulative[:, y], cuts), np.split(lifts[:, y], cuts), strict=True))
                heard = [
                    (weights + cavity[factor], lift)
                    for (weights, lift), cavity in zip(own, log_cavities[:-1], strict=False)
                ]
                messages[-1][factor, y] = _scores(*_with_all(own[-1], heard)).max(initial=-np.inf)
                for cause, (weights, lift) in _without_each(own[-1], heard, 0):
                    scores = _scores(own[cause][0][:, None] + weights, own[cause][1][:, None] + lift)
                    best = scores.max(axis=1, initial=-np.inf) + log_cavities[-1][factor, y]
                    messages[cause][factor] = np.maximum(messages[cause][factor], best)
        return messages


class NoisyOr(NoisyMax):
    """Each cause that is on (state 1) turns the effect on with its probability, and so does the `leak`.

    probabilities: (causes,) for all factors, or (factors, causes). leak: one number, or one each.
    """

    def __init__(self, probabilities: ArrayLike, leak: ArrayLike = 0.0) -> None:
        self.probabilities, self.leak = probabilities, leak

    def rows(self, shape: Shape) -> Floats:
        self._require_binary(shape)
        chances = as_floats(self.probabilities, "The probabilities")
        leak = as_floats(0.0 if self.leak is None else self.leak, "The leak")
        if chances.shape[-1:] != (len(shape) - 1,) or chances.ndim > 2 or leak.ndim > 1:
            raise ModelError(
                f"NoisyOr needs a probability for each of {len(shape) - 1} causes, not shape {chances.shape}."
            )
        on = np.zeros((*np.broadcast_shapes(chances.shape[:-1], leak.shape), 2 * len(shape) - 1))
        on[..., 1::2], on[..., -1] = chances, leak
        if not ((on >= 0) & (on <= 1)).all():
            raise ModelError("NoisyOr's probabilities and leak must be from 0 to 1.")
        with np.errstate(divide="ignore"):
            return np.stack([np.log1p(-on), np.log(on)], axis=-1).reshape(*on.shape[:-1], -1)


class NoisyMin(NoisyMax):
    """Each cause proposes a state of the effect, and so does a leak. The lowest state wins.

    tables, leak: as for NoisyMax, except that by default the leak proposes the last state.
    """

    def rows(self, shape: Shape) -> Floats:
        """Return the parameters of the NoisyMax whose effect has these states in reverse."""
        rows = super().rows(shape).reshape(-1, shape[-1])
        flipped = rows[:, ::-1].copy()
        if self.leak is None:
            flipped[-1] = rows[-1]
        return flipped.ravel()

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        *causes, effect = super().arcs(shape, row)
        yield from causes
        yield [(before, shape[-1] - 1 - state, after, weight) for before, state, after, weight in effect]

    @classmethod
    def log_messages(cls, parameters: Floats, log_cavities: list[Floats], maximise: bool) -> list[Floats]:
        flipped = [*log_cavities[:-1], log_cavities[-1][:, ::-1]]
        *causes, effect = super().log_messages(parameters, flipped, maximise)
        return [*causes, effect[:, ::-1]]


def _scores(weights: Floats, lifts: Floats) -> Floats:
    return weights + log(-np.expm1(-lifts))


def _with_all(frontier: Frontier, causes: list[Frontier]) -> Frontier:
    weights, lifts = frontier
    for more_weights, more_lifts in causes:
        weights, lifts = np.add.outer(weights, more_weights).ravel(), np.add.outer(lifts, more_lifts).ravel()
        order = np.lexsort((-lifts, -weights))
        weights, lifts = weights[order], lifts[order]
        kept = (weights > -np.inf) & (weights >= _scores(weights, lifts).max(initial=-np.inf))
        kept[1:] &= lifts[1:] > np.maximum.accumulate(lifts)[:-1]
        weights, lifts = weights[kept], lifts[kept]
        if weights.size > _FEW_CANDIDATES:  # Their number can double with each cause.
            check_limits(
                "Maximising over the causes of a noisy factor",
                _BYTES_PER_CANDIDATE * weights.size * more_weights.size,
                _SECONDS_PER_CANDIDATE * weights.size * len(causes) - min(current_limits().seconds_left(), 0),
                "Raise the limit, observe more causes, or ask for marginals.",
            )
    return weights, lifts


def _without_each(frontier: Frontier, causes: list[Frontier], first: int) -> Iterator[tuple[int, Frontier]]:
    """Yield each cause with the frontier of all the others, by halves."""
    half = len(causes) // 2
    if len(causes) == 1:
        yield first, frontier
    elif causes:
        yield from _without_each(_with_all(frontier, causes[half:]), causes[:half], first)
        yield from _without_each(_with_all(frontier, causes[:half]), causes[half:], first + half)
