"""Randomised propagation (Van der Merwe, Joseph and Gopalakrishnan, 2019).

Each batch is a random share of the unsettled messages, computed at once. The share is high while their number falls.
"""

import numpy as np

import raybp


class Randomised:
    parallel = True

    def __init__(self, low: float = 0.7, high: float = 1.0) -> None:
        self.low, self.high, self._before = low, high, np.inf

    def select(self, messages: raybp.Messages) -> np.ndarray:
        moving = np.flatnonzero(messages.residuals() >= messages.tolerance)
        share, self._before = self.low if moving.size > 0.9 * self._before else self.high, moving.size
        chosen = moving[messages.random.random(moving.size) < share]
        return chosen if chosen.size else moving[:1]  # An empty batch would mean that all have settled.
