"""How long a method may go on: by the clock under a time limit, and by counted work without one."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from raybp.runtime.run import Run


class Effort:
    """Counted work is in seconds of a typical core. It makes a run without a time limit repeat exactly."""

    def __init__(self, run: Run, seconds: float, whole: "Effort | None" = None) -> None:
        self._run, self.seconds, self._whole = run, seconds, whole
        self._start, self._counted = run.seconds, 0.0
        self.timed = is_timed(run.options.time_limit)

    def count(self, seconds: float) -> None:
        self._counted += seconds
        if self._whole:
            self._whole.count(seconds)

    def part(self, share: float) -> "Effort":
        return Effort(self._run, share * self.left, self)

    @property
    def used(self) -> float:
        if not self.timed:
            return self._counted
        # A simulated clock stands still while the driver works.
        return max(self._run.seconds - self._start, self._counted if self._run.simulated else 0.0)

    @property
    def left(self) -> float:
        return 0.0 if self._run.stopped else self.seconds - self.used


def is_timed(time_limit: float | None) -> bool:
    return time_limit is not None and time_limit < math.inf


@contextmanager
def stopping_at_interrupt(run: Run) -> Iterator[list[int]]:
    """Let a first Ctrl-C stop the run as a callback would, and a second one raise. Yield the signals caught.

    A program that handles Ctrl-C itself is left alone.
    """
    caught: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield caught
        return

    def stop(number: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)
        run.stopped = True

    signal.signal(signal.SIGINT, stop)
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
