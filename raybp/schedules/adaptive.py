"""What to run when the user names no schedule: start fast, and grow cautious whenever progress stops."""

from typing import NamedTuple

# Below this many messages, start with synchronous rounds, which give the same numbers in every placement.
_LARGE_GRAPH = 50_000


class Setting(NamedTuple):
    schedule: str
    damping: float
    patience: int  # Rounds allowed without halving the best residual.


# On frustrated grids damped `residual` converges twice as often as any other schedule, but the damping
# that works differs from grid to grid. These take turns.
_CAUTIOUS = (
    Setting("residual", 0.6, 60),
    Setting("residual", 0.3, 40),
    Setting("residual", 0.8, 80),
    Setting("residual", 0.0, 10),
)


class Adaptive:
    def __init__(self, message_count: int, damping: float | None) -> None:
        first = Setting("active-set" if message_count >= _LARGE_GRAPH else "synchronous", 0.0, 20)
        self._ladder = [
            each if damping is None else each._replace(damping=damping) for each in (first, *_CAUTIOUS)
        ]
        self._rung = 0
        self._best, self._best_at = float("inf"), 0.0

    @property
    def setting(self) -> Setting:
        return self._ladder[self._rung]

    def changes_after(self, rounds: float, residual: float) -> bool:
        """Take note of a round's largest residual, and return whether the setting has changed."""
        if residual <= self._best / 2:
            self._best, self._best_at = residual, rounds
        if rounds - self._best_at < self.setting.patience:
            return False
        self._rung = self._rung % len(_CAUTIOUS) + 1
        self._best, self._best_at = float("inf"), rounds
        return True
