"""How well beliefs predict labels that were held out."""

from dataclasses import dataclass

import numpy as np

from raybp.arrays import Flags, Floats, Ints
from raybp.learning.couplings.labels import UNLABELLED


@dataclass(frozen=True)
class Score:
    """AUC is each state against the rest, averaged. The others weigh each state by its share of all nodes.

    Labels that are all alike are ranked against unlabelled nodes, and have no accuracy or log loss.
    """

    auc: float
    auc_error: float  # Its standard error, which is large where a state has few labels.
    accuracy: float | None
    log_loss: float | None


@dataclass(frozen=True)
class HeldOut:
    """Scores on `count` labels of one node type, by couplings that were fitted without them and by priors alone."""

    count: int
    fitted: Score
    priors: Score

    def __str__(self) -> str:
        own, alone = self.fitted, self.priors
        text = f"AUC {own.auc:.3f} +- {own.auc_error:.3f} (priors alone {alone.auc:.3f})"
        if own.accuracy is not None:
            text += f", accuracy {own.accuracy:.3f} ({alone.accuracy:.3f})"
            text += f", log loss {own.log_loss:.3f} ({alone.log_loss:.3f})"
        return f"{text}, on {self.count:,} held-out labels"


def score(beliefs: Floats, states: Ints, shares: Floats) -> Score | None:
    """Return None if there are not two kinds of node to tell apart."""
    kinds, counts = np.unique(states, return_counts=True)
    if kinds.size < 2:
        return None
    each_state = [_auc(beliefs[:, state], states == state) for state in kinds if state != UNLABELLED]
    auc, error = np.mean(each_state, axis=0).tolist()
    if kinds[0] == UNLABELLED:
        return Score(auc, error, None, None)
    weights = (shares[kinds] / counts)[np.searchsorted(kinds, states)]
    own, best = beliefs[np.arange(states.size), states], beliefs.max(axis=1)
    hits = (own == best) / (beliefs == best[:, None]).sum(axis=1)
    losses = -np.log(np.maximum(own, 1e-15))
    return Score(auc, error, *(float(np.average(each, weights=weights)) for each in (hits, losses)))


def _auc(scores: Floats, flags: Flags) -> tuple[float, float]:
    """Return the chance that a flagged node scores above another, a tie counting as half, and DeLong's error."""

    def shares_below(own: Floats, others: Floats) -> Floats:
        others = np.sort(others)
        return (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (
            2 * others.size
        )

    flagged, rest = shares_below(scores[flags], scores[~flags]), shares_below(scores[~flags], scores[flags])
    # As if each side had one more node of unknown rank, so that a few lucky labels claim no certainty.
    variance = sum((each.var() + 0.25 / (each.size + 1)) / each.size for each in (flagged, rest))
    return float(flagged.mean()), float(np.sqrt(variance))
