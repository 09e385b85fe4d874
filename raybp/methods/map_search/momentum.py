"""Nesterov's momentum for TRW-S, which alone takes five to ten times as many rounds to settle.

Any messages give a valid bound, so a step too far costs only time. The momentum starts afresh when it works against
the last round (O'Donoghue and Candes, 2015), or when the bound has risen.
"""

import math

from raybp import tuning
from raybp._numba.compiling import kernel
from raybp.arrays import NO_IDS, Floats
from raybp.methods.map_search import trws

_ROUNDING = 1e-9  # As a share of the bound.


@kernel
def _agreement(now: Floats, started: Floats, last: Floats) -> float:
    """Return the inner product of a round's own move with the whole move since the last round's end."""
    total = 0.0
    for i in range(now.size):
        total += (now[i] - started[i]) * (now[i] - last[i])
    return total


@kernel
def _extrapolate(now: Floats, last: Floats, weight: float) -> None:
    for i in range(now.size):
        now[i], last[i] = now[i] + weight * (now[i] - last[i]), now[i]


class Momentum:
    """`started` has the messages from which the latest round began."""

    def __init__(self, dual: trws.Dual) -> None:
        self._dual, self._streak, self._bound = dual, 0, math.inf
        self.started = dual.messages.copy()
        self._messages, self._beliefs = dual.messages.copy(), dual.beliefs.copy()

    def upper_bound(self, scores: trws.LogPotentials, unary: Floats) -> float:
        """Return the bound. The rounding that this takes out of the beliefs is no move to carry on."""
        self._beliefs -= self._dual.beliefs
        bound = trws.upper_bound(scores, self._dual, unary, NO_IDS)
        self._beliefs += self._dual.beliefs
        return bound

    def has_overshot(self, bound: float) -> bool:
        """Take note of the bound after a round, and return whether it has risen."""
        has_risen, self._bound = bound > self._bound + _ROUNDING * (1 + abs(bound)), bound
        self._streak = -1 if has_risen else self._streak
        return has_risen

    def push(self) -> None:
        """Carry the messages on in the direction that they have been moving. Call it between rounds."""
        dual = self._dual
        self._streak = self._streak + 1 if _agreement(dual.messages, self.started, self._messages) >= 0 else 0
        weight = min(self._streak / (self._streak + 3), tuning.MOST_MOMENTUM)
        _extrapolate(dual.messages, self._messages, weight)
        _extrapolate(dual.beliefs, self._beliefs, weight)  # They are sums of the messages.
        self.started[:] = dual.messages
