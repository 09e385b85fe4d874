"""Which threads are calling Ray for an engine or a cluster, so that another thread can stop them first.

A call to a Ray that has just been shut down would start a new one, with Ray's own defaults.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from raybp.errors import ClusterError
from raybp.runtime.runner import CLOSED

_STOP_SECONDS = 5.0  # A thread in a user's callback may be waiting for the one that stops it.


@dataclass(eq=False)
class _Block:
    thread: int
    is_open: bool = True
    is_stopped: bool = False


_ENTERED: ContextVar[tuple[_Block, ...]] = ContextVar("blocks", default=())


class Callers:
    """Ctrl-C can land after any call, so there is no lock to leave held, and one assignment ends a block."""

    def __init__(self) -> None:
        self._blocks, self._last = set[_Block](), time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._blocks else time.monotonic() - self._last

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Mark a block that calls Ray, and that calls `check_stopped` whenever it has waited."""
        block = _Block(threading.get_ident())
        try:
            self._blocks.add(block)
            _ENTERED.set((*(each for each in _ENTERED.get() if each.is_open), block))
            yield
        finally:
            block.is_open = False
            self._blocks.discard(block)
            self._last = time.monotonic()

    def stop(self) -> None:
        """Make the blocks that are under way fail, and wait for those of other threads to end."""
        blocks, deadline = list(self._blocks), time.monotonic() + _STOP_SECONDS
        for block in blocks:
            block.is_stopped = True
        others = [block for block in blocks if block.thread != threading.get_ident()]
        while any(block.is_open for block in others) and time.monotonic() < deadline:
            time.sleep(0.002)


def check_stopped() -> None:
    if any(block.is_open and block.is_stopped for block in _ENTERED.get()):
        raise ClusterError(CLOSED)
