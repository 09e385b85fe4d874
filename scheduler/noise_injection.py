"""Residual propagation with noise injection (Knoll, Rath, Tschiatschek and Pernkopf, 2015).

A message that comes back to one of its recent values is oscillating, and is pushed off that cycle by Gaussian noise.
"""

import numpy as np

import raybp


class NoiseInjection:
    asynchronous = True

    def __init__(self, noise: float = 0.25, near: float = 1e-3, share: float = 0.05, memory: int = 6) -> None:
        self.noise, self.near, self.memory = noise, near, memory
        self.share = share  # Of the messages, in a batch. 0 takes one at a time, as the paper does.

    def select(self, messages: raybp.Messages) -> np.ndarray:
        now = messages.values(np.arange(messages.count))
        if not hasattr(self, "_recent"):
            self._recent, self._last = np.full((self.memory, *now.shape), 9.0), np.empty(0, int)
        last, recent = self._last, self._recent
        gaps = np.abs(recent[:, last] - now[last]).sum(axis=2)
        # These are far nearer to an earlier value than to their last.
        back = last[gaps[1:].min(axis=0) < self.near * gaps[0]]
        noise = messages.random.normal(0, self.noise, now[back].shape)
        messages.set_values(back, np.abs(now[back] + noise * (now[back] > 0)))
        recent[1:, last], recent[0, last] = recent[:-1, last], now[last]
        residuals = messages.residuals()
        largest = np.argsort(-residuals, kind="stable")[: int(self.share * messages.count) + 1]
        self._last = largest[residuals[largest] >= messages.tolerance]
        return self._last
