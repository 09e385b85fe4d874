"""Bounded staleness, as in stale synchronous parallel (Ho and others, 2013).

A shard starts a batch only if it is at most `bound` batches ahead of every peer. With 0, neighbours keep in step.
"""

import numpy as np

import raybp


class BoundedStaleness:
    asynchronous = True

    def __init__(self, bound: float = 2) -> None:
        self.bound = bound

    def select(self, messages: raybp.Messages) -> object:
        if messages.clock - min(messages.peer_clocks.values(), default=messages.clock) > self.bound:
            return raybp.WAIT
        return np.flatnonzero(messages.residuals() >= messages.tolerance / 4)
