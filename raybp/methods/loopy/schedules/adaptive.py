"""What to run when the user names no schedule: start fast, and grow cautious whenever progress stops."""

import itertools
import math
from typing import NamedTuple

# A small graph stays with synchronous rounds, which give the same numbers in every placement. On a large one
# they are ten times cheaper per update if they vectorise, but only until most messages have settled.
_LARGE_GRAPH = 50_000
_VECTORISED_ROUNDS = 50


class Setting(NamedTuple):
    schedule: str
    damping: float
    patience: int  # Rounds allowed without halving the best residual.
    most_rounds: float = math.inf


# On frustrated grids damped `residual` converges twice as often as any other schedule, but the damping
# that works differs from grid to grid. These take turns.
_CAUTIOUS = (
    Setting("residual", 0.6, 60),
    Setting("residual", 0.3, 40),
    Setting("residual", 0.8, 80),
    Setting("residual", 0.0, 10),
)


class Adaptive:
    def __init__(self, message_count: int, vectorises: bool, damping: float | None) -> None:
        quick = [Setting("synchronous", 0.0, 20)]
        if message_count >= _LARGE_GRAPH:
            quick = [Setting("synchronous", 0.0, 30, _VECTORISED_ROUNDS)] * vectorises + [
                Setting("active-set", 0.0, 20)
            ]
        ladder = itertools.chain(quick, itertools.cycle(_CAUTIOUS))
        self._ladder = (each if damping is None else each._replace(damping=damping) for each in ladder)
        self.setting = next(self._ladder)
        self._best, self._best_at, self._since = math.inf, 0.0, 0.0

    def changes_after(self, rounds: float, residual: float) -> bool:
        """Take note of a round's largest residual, and return whether the setting has changed."""
        if residual <= self._best / 2:
            self._best, self._best_at = residual, rounds
        if rounds - self._best_at < self.setting.patience and rounds - self._since < self.setting.most_rounds:
            return False
        self.setting = next(self._ladder)
        self._best, self._best_at, self._since = math.inf, rounds, rounds
        return True
