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
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[int] = []
        self._stops, self._last = 0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._threads else time.monotonic() - self._last

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Mark a block that calls Ray, and that calls `check_stopped` whenever it has waited."""
        with self._changed:
            self._threads.append(thread := threading.get_ident())
            token = _ENTERED.set((*_ENTERED.get(), (self, self._stops)))
        try:
            yield
        finally:
            with self._changed:
                _ENTERED.reset(token)
                self._threads.remove(thread)
                self._last = time.monotonic()
                self._changed.notify_all()

    def stop(self) -> None:
        """Make the blocks that are under way fail, and wait for those of other threads to end."""
        with self._changed:
            self._stops += 1
            self._changed.wait_for(lambda: set(self._threads) <= {threading.get_ident()}, _STOP_SECONDS)


def check_stopped() -> None:
    if any(callers._stops != stops for callers, stops in _ENTERED.get()):
        raise ClusterError(CLOSED)
