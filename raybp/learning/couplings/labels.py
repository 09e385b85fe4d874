"""Labelled nodes, how they were sampled, and how they are split up to be held out."""

from dataclasses import dataclass, replace

import numpy as np

from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.model.query import EMPTY_QUERY, Query

UNLABELLED = -1  # The state of a node that was drawn at random, to compare with labels that are all alike.


@dataclass(frozen=True)
class Labels:
    """Sorted by id. Rows of states are padded with zeros to the most states of any type."""

    ids: Ints
    types: np.ndarray
    states: Ints
    priors: Floats

    def __len__(self) -> int:
        return self.ids.size

    def take(self, rows: Flags | Longs) -> "Labels":
        return Labels(*(column[rows] for column in vars(self).values()))

    @property
    def evidence(self) -> Query:
        known = self.states != UNLABELLED
        return replace(EMPTY_QUERY, fixed=self.ids[known], states=self.states[known])

    @property
    def classes(self) -> Longs:
        """A number for each pair of type and state that occurs."""
        keys = self.types.astype(np.int64) * (self.priors.shape[1] + 1) + self.states + 1
        return np.unique(keys, return_inverse=True)[1]

    def counts(self, node_type: int) -> Longs:
        """Return how many of a type's nodes have each state."""
        own = self.states[(self.types == node_type) & (self.states != UNLABELLED)]
        return np.bincount(own, minlength=self.priors.shape[1])

    def seem_known_to_priors(self, node_type: int) -> bool:
        """Whether the priors fit these labels far better than they claim to, as if they were trained on them."""
        own = self.take((self.types == node_type) & (self.states != UNLABELLED))
        logs = np.log(np.maximum(own.priors, 1e-300))
        losses, expected = -logs[np.arange(len(own)), own.states], -(own.priors * logs).sum(axis=1)
        if len(own) < 20 or not np.ptp(own.priors, axis=0).max() > 1e-9:
            return False
        return bool((expected / 2 - losses).mean() > 3 * (expected / 2 - losses).std() / len(own) ** 0.5)

    def ranks(self, random: np.random.Generator) -> Longs:
        """Number the nodes of each class from 0, in random order."""
        order = np.lexsort((random.random(len(self)), classes := self.classes))
        ranks = np.empty(len(self), np.int64)
        ranks[order] = np.arange(len(self)) - np.searchsorted(classes[order], classes[order])
        return ranks


def state_shares(counts: Longs, mean_prior: Floats) -> Floats:
    """Return the share of all a type's nodes that have each state.

    People oversample rare states, and leave priors too even. So of the labels' shares and the mean prior, the
    less even is taken. A state that no label has keeps the share that the priors give it.
    """
    seen, shares = counts[: mean_prior.size] > 0, mean_prior.copy()
    if seen.any():
        by_labels, by_priors = counts[counts > 0] / counts.sum(), shares[seen] / shares[seen].sum()
        if by_labels @ np.log(by_labels) > by_priors @ np.log(by_priors):
            shares[seen] = by_labels * shares[seen].sum()
    return shares


def sampling_rates(labels: Labels, shares: list[Floats]) -> tuple[Floats, Floats]:
    """Return, by each node's true state, how readily it would be among these: as what it is here, and at all."""
    as_seen, at_all = np.zeros((2, *labels.priors.shape))
    for node_type in np.unique(labels.types):
        rows, own = np.flatnonzero(labels.types == node_type), shares[node_type]
        rates, drawn = labels.counts(node_type)[: own.size] / own, labels.states[rows] == UNLABELLED
        at_all[rows, : own.size], as_seen[rows[drawn], : own.size] = rates + drawn.sum(), drawn.sum()
        known = rows[~drawn]
        as_seen[known, labels.states[known]] = rates[labels.states[known]]
    return as_seen, at_all
