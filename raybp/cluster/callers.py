"""Which threads are calling Ray for an engine or a cluster, so that another thread can stop them first.

A call to a Ray that has just been shut down would start a new one, with Ray's own defaults.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from raybp.errors import ClusterError
from raybp.runtime.runner import CLOSED

_STOP_SECONDS = 5.0  # A thread in a user's callback may be waiting for the one that stops it.
_ENTERED: ContextVar[tuple[tuple["Callers", int], ...]] = ContextVar("callers", default=())


class Callers:
    """It has no lock, since Ctrl-C could leave a `Condition` held."""

    def __init__(self) -> None:
        self._threads: list[int] = []
        self._stops, self._last = 0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._threads else time.monotonic() - self._last

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Mark a block that calls Ray, and that calls `check_stopped` whenever it has waited."""
        token, thread = _ENTERED.set((*_ENTERED.get(), (self, self._stops))), threading.get_ident()
        try:
            self._threads.append(thread)
            yield
        finally:
            self._last = time.monotonic()
            self._threads.remove(thread)
            _ENTERED.reset(token)

    def stop(self) -> None:
        """Make the blocks that are under way fail, and wait for those of other threads to end."""
        self._stops, deadline = self._stops + 1, time.monotonic() + _STOP_SECONDS
        while set(self._threads) - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.002)


def check_stopped() -> None:
    if any(callers._stops != stops for callers, stops in _ENTERED.get()):
        raise ClusterError(CLOSED)
