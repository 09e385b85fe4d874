"""What FixedPoint asks of a shard, and the ladder of settings that it climbs when progress stops."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import NO_FLOATS, NO_IDS, Floats
from raybp.runtime.shard import Mailbox, ResumableShard, Steps


class Round(NamedTuple):
    updates: int
    residual: float  # The largest among the updates.


class Check(NamedTuple):
    """How far any message, and any belief, would move if every message were recomputed without damping."""

    residual: float
    belief_move: float


class Beliefs(NamedTuple):
    log_z: float  # This shard's terms of the estimate.
    variables: np.ndarray = NO_IDS  # Those at home here.
    probabilities: Floats = NO_FLOATS


class IterativeShard(ResumableShard):
    """All shards get the same commands. Between them nothing is in flight, and each has its peers' latest news."""

    _path: tuple[Floats, Floats, float] | None = None

    def set_schedule(self, mail: Mailbox, schedule: Any) -> None:
        """Follow this schedule from now on."""

    def advance(self, mail: Mailbox, damping: float, rounds: int, most: int) -> Steps[list[Round]]:
        """Run up to so many rounds, each of at most `most` updates here and ending with an exchange."""
        raise NotImplementedError

    def check(self, mail: Mailbox) -> Steps[Check]:
        raise NotImplementedError

    def beliefs(self, mail: Mailbox, listed: bool) -> Steps[Beliefs]:
        """Return the estimate of log Z as it stands and, if `listed`, the beliefs. This sends nothing."""
        raise NotImplementedError

    def update_unsettled(self, mail: Mailbox, damping: float, most: int) -> Steps[list[Round]]:
        """Update the messages into the variables that the last check found unsettled, or else a whole round."""
        return self.advance(mail, damping, 1, most)

    def clock(self, mail: Mailbox) -> tuple[int, bool]:
        """Return how many batches the schedule has done here, and whether it is waiting for a peer."""
        return 0, False

    def mark_all_stale(self, mail: Mailbox) -> None:
        """Make the schedule look at every message again."""

    def record_drift(self, mail: Mailbox) -> Steps[tuple[float, float]]:
        """Note the beliefs. Return how far they have travelled since first noted, and how far that took them."""
        beliefs = yield from self._probabilities(mail)
        first, last, travelled = self._path or (beliefs, beliefs, 0.0)
        self._path = first, beliefs, travelled + float(np.abs(beliefs - last).sum())
        return self._path[2], float(np.abs(beliefs - first).sum())

    def _probabilities(self, mail: Mailbox) -> Steps[Floats]:
        return (yield from self.beliefs(mail, True)).probabilities


class Setting(NamedTuple):
    schedule: Any
    damping: float
    patience: float = math.inf  # Rounds allowed without halving the best residual.


class Patience(NamedTuple):
    """How long a setting may go on. Shards can follow this without the driver."""

    allowed: float = math.inf
    rounds: float = 0.0
    best_at: float = 0.0
    best: float = math.inf

    @property
    def left(self) -> float:
        """The rounds that are sure to pass before it runs out."""
        return self.best_at + self.allowed - self.rounds

    def at(self, rounds: float, residual: float) -> "Patience":
        """Take note of the largest residual of the round that ends here."""
        best = (rounds, residual) if residual <= self.best / 2 else (self.best_at, self.best)
        return Patience(self.allowed, rounds, *best)


class Ladder:
    """Settings to try in turn: start fast, and grow cautious whenever progress stops."""

    def __init__(self, settings: Iterable[Setting]) -> None:
        self._settings = iter(settings)
        self.setting, self.exhausted = next(self._settings), False
        self.patience = Patience(self.setting.patience)

    @property
    def adapts(self) -> bool:
        return self.setting.patience < math.inf

    def changes_after(self, rounds: float, residual: float) -> bool:
        """Take note of a round's largest residual, and return whether the setting has changed."""
        self.patience = self.patience.at(rounds, residual)
        if self.patience.left > 0:
            return False
        following = next(self._settings, None)
        self.setting, self.exhausted = following or self.setting, following is None
        self.patience = Patience(self.setting.patience, rounds, rounds)
        return not self.exhausted
