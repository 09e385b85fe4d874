"""Searches that run side by side, each for the same counted time, whatever the number of threads."""

import math
from collections.abc import Generator, Iterator

from raybp import tuning
from raybp.runtime.shard import Mailbox, Steps
from raybp.threads import on_threads

# Yields the counted seconds of each step.
CountedSteps = Generator[float, None, None]


class Lanes:
    """Each of `steps` never ends. A lane whose step overruns its time sits out until the others have caught up."""

    def __init__(self, steps: list[Iterator[float]], threads: int) -> None:
        self._steps, self._threads, self._owed = steps, min(threads, len(steps)), [0.0] * len(steps)

    def advance(self, mail: Mailbox, seconds: float) -> Steps[None]:
        """Run each lane for so many counted seconds, or until the command is interrupted."""

        def work(thread: int) -> None:
            for lane in range(thread, len(self._steps), self._threads):
                self._owed[lane] += length
                while self._owed[lane] > 0:
                    self._owed[lane] -= next(self._steps[lane])

        count = math.ceil(seconds / tuning.SEARCH_SECONDS_PER_STEP)
        length = seconds / count
        for _ in range(count):
            on_threads(work, self._threads)
            yield length / tuning.SEARCH_SECONDS_PER_UPDATE
            if mail.interrupted:
                break
