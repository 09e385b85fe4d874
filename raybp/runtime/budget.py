"""How long an approximate method may go on: by the clock under a time limit, and by counted work without one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from raybp import tuning
from raybp.runtime.run import Run


class Budget:
    """Counted work is in seconds of a typical core. It makes a run without a time limit repeat exactly."""

    def __init__(self, run: Run, seconds: float, whole: "Budget | None" = None, spare: float = 0.0) -> None:
        """spare: what `extend` may add."""
        self._run, self.seconds, self._whole, self.timed = run, seconds, whole, run.options.timed
        self._start, self._counted, self._spare = run.spent, 0.0, spare

    def count(self, seconds: float) -> None:
        self._counted += seconds
        if self._whole:
            self._whole.count(seconds)

    def part(self, share: float) -> "Budget":
        """Return a budget for a share of what is left. What it uses counts against this one too."""
        return Budget(self._run, share * self.left, self, share * self._spare)

    def extend(self, seconds: float) -> None:
        """Leave at least so many seconds, as far as the spare ones reach."""
        added = min(max(self.used + seconds - self.seconds, 0.0), self._spare)
        self.seconds, self._spare = self.seconds + added, self._spare - added

    @property
    def used(self) -> float:
        if not self.timed:
            return self._counted
        # A simulated clock stands still while the driver works.
        return max(self._run.spent - self._start, self._counted if self._run.simulated else 0.0)

    @property
    def left(self) -> float:
        return 0.0 if self._run.stopped else self.seconds - self.used

    @property
    def pace(self) -> float:
        """Seconds on the clock for each that is counted. They differ on a slow or busy machine."""
        return self.used / self._counted if self._counted > 0.05 and self.used > 0 else 1.0


@contextmanager
def approximating(run: Run, most: float = math.inf) -> Iterator[Budget]:
    """Yield the budget of an approximate answer. A run that was already stopped gets a moment to find one.

    most: the counted seconds that it may take, unless a time limit asks for more.
    """
    seconds, stopped = run.share * min(most, tuning.UNTIMED_SECONDS), run.stopped
    spare = 0.0 if stopped or run.options.timed else run.share * tuning.UNTIMED_SECONDS - seconds
    if run.options.timed:
        reserve = tuning.FINISHING_SHARE * run.allowed
        seconds = max(run.seconds_left - reserve, min(reserve, tuning.GRACE_SECONDS))
    run.stopped = False
    try:
        yield Budget(run, min(seconds, tuning.GRACE_SECONDS) if stopped else seconds, spare=spare)
    finally:
        if stopped:
            run.stopped = True
