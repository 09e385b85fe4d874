"""Judges couplings by how well propagation predicts labels that it is not given, and adjusts them to do better."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from raybp import tuning
from raybp.arrays import Floats, log
from raybp.learning.couplings.graph import Graph, Logs
from raybp.learning.couplings.labels import Labels, sampling_rates
from raybp.learning.couplings.powers import Powers
from raybp.learning.couplings.readouts import Ends

_WRONG_LABELS = 1e-4  # The chance that a label is a mistake. It bounds what one node can cost.
_STANDARD_ERRORS = 1.5
_MOST_STEPS = 6


class Trial(NamedTuple):
    """Couplings, each hidden label's log loss under them, and the cavities around those nodes."""

    logs: Logs
    losses: Floats
    ends: dict[tuple[int, int], Ends]

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    def beats(self, other: "Trial | None", penalty: float = 0.0) -> bool:
        """Whether it does better by more than chance would: a paired test over the labels."""
        if other is None:
            return True
        gains = other.losses - self.losses
        return bool(gains.sum() - penalty > max(_STANDARD_ERRORS * np.sqrt(gains @ gains), 1.0))


class Validation:
    """Cross-validation. Each fold hides a fifth of each state's labels, or fewer if that is plenty."""

    def __init__(self, graph: Graph, labels: Labels, types: list[int], random: np.random.Generator) -> None:
        """types: the node types whose labels are scored."""
        scorable = np.isin(labels.types, types)
        self.graph, ranks, classes = graph, labels.ranks(random), labels.classes
        rarest = int(np.bincount(classes)[classes[scorable]].min())
        count = min(math.ceil(tuning.FOLDS * tuning.ENOUGH_LABELS / rarest), tuning.FOLDS)
        folds = (ranks + classes) % tuning.FOLDS
        chosen = scorable & (folds < count) & (ranks * count < 4 * tuning.FOLDS * tuning.ENOUGH_LABELS)
        chosen[chosen] = self._affordable(labels.take(chosen), ranks[chosen])
        self._scored, self._folds = labels.take(chosen), []
        for fold in np.unique(folds[chosen]):
            evidence = labels.take(~chosen | (folds != fold)).evidence
            self._folds.append((evidence, np.flatnonzero(folds[chosen] == fold)))
        # The priors are taken at their word. Couplings that made up for wrong ones would rank nodes by their degrees.
        self._log_priors, shares = log(self._scored.priors).T.copy(), graph.prior_shares
        for index in filter(labels.seem_known_to_priors, types):  # They would leave the edges nothing to add.
            self._log_priors[: shares[index].size, self._scored.types == index] = log(shares[index])[:, None]
        self._as_seen, self._at_all = (each.T.copy() for each in sampling_rates(self._scored, shares))

    def _affordable(self, labels: Labels, ranks: np.ndarray) -> np.ndarray:
        """Flag as many of each class as leave the driver a bounded number of their edges."""
        graph, classes, flags = self.graph, labels.classes, np.zeros(len(labels), np.bool_)
        sizes = (
            t.size if kind.weighted else sum(t.shape) for t, kind in zip(graph.ones, graph.kinds, strict=True)
        )
        most, degrees = (
            tuning.MOST_NEIGHBOUR_ENTRIES / max(sizes) / (classes.max() + 1),
            graph.degrees(labels.ids),
        )
        for each in range(classes.max() + 1):
            rows = np.flatnonzero((classes == each) & (degrees <= most))
            rows = rows[np.argsort(ranks[rows])]
            flags[rows] = np.cumsum(degrees[rows]) <= most
        return flags

    def attempt(self, logs: Logs, rival: Trial | None = None) -> Trial | None:
        """Return None if propagation does not converge, or as soon as the couplings are plainly behind a rival.

        With a rival to fall back on, the end of the search also ends a trial.
        """
        ends, done = dict[tuple[int, int], Ends](), np.zeros(len(self._scored), np.bool_)
        trial = Trial(logs, np.zeros(0), ends)
        for evidence, rows in self._folds:
            if rival and self.graph.is_over:
                return None
            if (shards := self.graph.neighbours(logs, evidence, self._scored.ids[rows])) is None:
                return None
            for key, (own, cavities, weights) in (item for shard in shards for item in shard.items()):
                more = Ends(
                    rows[own], cavities, None if weights is None else weights / self.graph.units[key[0]]
                )
                ends[key] = ends[key].joined(more) if key in ends else more
            trial, done[rows] = Trial(logs, self.losses(logs, ends)[0], ends), True
            if rival and Trial(logs, rival.losses[done], {}).beats(Trial(logs, trial.losses[done], {}), 5.0):
                return None
        return trial

    def losses(self, logs: Logs, ends: dict[tuple[int, int], Ends]) -> tuple[Floats, Logs]:
        """Return the hidden labels' log losses and their sum's gradient, with the cavities held as they are."""
        beliefs, kept = self._log_priors.copy(), {}
        for index, field in enumerate(self.graph.fields):
            if field.any():
                beliefs[: field.size] += field[:, None] * (self._scored.types == index)
        for (coupling, end), (rows, cavities, weights) in ends.items():
            powers = Powers(logs[coupling].T if end else logs[coupling], weights)
            messages = powers.messages(cavities)
            for state, row in enumerate(np.log(messages)):
                beliefs[state] += np.bincount(rows, row, beliefs.shape[1])
            kept[coupling, end] = powers, messages
        beliefs = np.exp(beliefs - beliefs.max(axis=0)) + 1e-200 * (self._at_all > 0)
        seen, sampled = beliefs * self._as_seen, beliefs * self._at_all
        total = sampled.sum(axis=0)
        chance = seen.sum(axis=0) / total
        slopes = (sampled * chance - seen) / (total * (chance + _WRONG_LABELS))
        gradient = [np.zeros_like(each) for each in logs]
        for (coupling, end), (rows, cavities, weights) in ends.items():
            powers, messages = kept[coupling, end]
            left = slopes[: len(messages), rows] / messages
            own = powers.total(left if weights is None else left * weights, cavities)
            gradient[coupling] += own.T if end else own
        return -np.log(chance + _WRONG_LABELS), gradient


class Freedom(NamedTuple):
    """The standard deviations of a Gaussian prior on changes to each coupling's logs."""

    strength: float  # All of them, in proportion.
    likeness: float  # The diagonal, within one type of node.
    states: float  # A whole row or column.
    entries: float


class _Changes:
    """Maps standard normal coordinates to couplings around a centre."""

    def __init__(self, graph: Graph, centre: Logs, freedom: Freedom) -> None:
        self._centre, self._freedom = centre, freedom
        self._symmetric = [each.symmetric for each in graph.schema.couplings]
        self._diagonals = [
            np.eye(*t.shape) * (kind.source == kind.target)
            for t, kind in zip(centre, graph.kinds, strict=True)
        ]
        self._starts = np.cumsum([0, *(size for t in centre for size in (1, 1, *t.shape, t.size))])
        self.origin = np.zeros(self._starts[-1])

    def logs(self, point: Floats) -> Logs:
        pieces, found = iter(np.split(point, self._starts[1:-1])), []
        strength, likeness, states, entries = self._freedom
        for centre, diagonal, symmetric in zip(self._centre, self._diagonals, self._symmetric, strict=True):
            logs = centre * (1 + strength * next(pieces)) + likeness * next(pieces) * diagonal
            logs += states * np.add.outer(next(pieces), next(pieces)) + entries * next(pieces).reshape(
                logs.shape
            )
            found.append((logs + logs.T) / 2 if symmetric else logs)
        return found

    def slope(self, gradient: Logs) -> Floats:
        (strength, likeness, states, entries), pieces = self._freedom, list[Any]()
        for own, centre, diagonal, symmetric in zip(
            gradient, self._centre, self._diagonals, self._symmetric, strict=True
        ):
            own = (own + own.T) / 2 if symmetric else own
            pieces += [[strength * (own * centre).sum(), likeness * (own * diagonal).sum()]]
            pieces += [states * own.sum(axis=1), states * own.sum(axis=0), entries * own.ravel()]
        return np.concatenate(pieces)


def adjusted(validation: Validation, start: Trial, freedom: Freedom, margin: float) -> Trial:
    """Descend on the log loss plus the prior's penalty. Return the start, unless that beats it by the margin.

    A step is found with the cavities held, and is taken only if propagating afresh bears it out.
    """
    changes = _Changes(validation.graph, start.logs, freedom)
    trial, point = start, changes.origin

    def objective(at: Floats) -> tuple[float, Floats]:
        losses, gradient = validation.losses(changes.logs(at), trial.ends)
        return losses.sum() + at @ at / 2, changes.slope(gradient) + at

    for _ in range(_MOST_STEPS):
        if validation.graph.is_over:
            break
        best = minimize(objective, point, jac=True, method="L-BFGS-B", options={"maxiter": 40, "ftol": 1e-6})
        logs, so_far = changes.logs(best.x), trial.loss + point @ point / 2
        promise = Trial(logs, validation.losses(logs, trial.ends)[0], {})
        if so_far - best.fun < 0.5 + 0.002 * trial.loss or not promise.beats(
            start, best.x @ best.x / 2 + margin
        ):
            break
        for length in (1.0, 0.5, 0.2):
            moved = point + length * (best.x - point)
            tried = validation.attempt(changes.logs(moved), trial)
            if tried and tried.loss + moved @ moved / 2 < so_far:
                trial, point = tried, moved
                break
        else:
            break
    return trial if trial.beats(start, point @ point / 2 + margin) else start
