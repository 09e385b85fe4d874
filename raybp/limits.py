"""The limits of the call in progress, for costly work that has no other way to hear of them."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

from raybp.display import duration_text, size_text
from raybp.errors import TooLargeError
from raybp.threads import on_another_thread

Compiled = TypeVar("Compiled")

LEEWAY = 0.4  # Seconds past a time limit that are better spent on an answer than on refusing one.
COMPILING_LOG = logging.getLogger("raybp.compiling")


class Compiling:
    """Runs and times the compiling of kernels, which no time limit counts. numba compiles one at a time."""

    _state: tuple[float, float | None] = 0.0, None  # Seconds so far, and when any more began.
    in_all = 0.0  # Seconds, over every call of this process and the actors that served it.

    @property
    def now(self) -> bool:
        return self._state[1] is not None

    @property
    def seconds(self) -> float:
        seconds, since = self._state
        return seconds if since is None else seconds + time.monotonic() - since

    def run(self, compile_it: Callable[[], Compiled]) -> Compiled:
        """An interrupt inside numba would break it for the rest of the process."""
        COMPILING_LOG.info("Compiling a kernel.")
        start = time.monotonic()
        try:
            self._state = self._state[0], start
            return on_another_thread(compile_it)
        finally:
            self._state = self._state[0], None
            self.add(time.monotonic() - start)

    def add(self, seconds: float) -> None:
        if seconds > 0:
            self._state = self._state[0] + seconds, self._state[1]
            Compiling.in_all += seconds
            COMPILING_LOG.info("Compiled for %.1f s.", seconds)


class Limits(NamedTuple):
    """The memory of each worker, and the time that is left."""

    memory: float  # Bytes.
    seconds_left: Callable[[], float]
    compiling: Compiling


class Limited(Protocol):
    """What has limits. They are put together only when asked for, which a small query never does."""

    @property
    def limits(self) -> Limits: ...


class _Given(NamedTuple):
    limits: Limits


_NONE = Limits(math.inf, lambda: math.inf, Compiling())
# A run is held by a weak reference. Should Ctrl-C keep it from taking its limits back, they still end with it.
_CURRENT = ContextVar[Callable[[], Limited | None]]("limits", default=lambda: None)
set_limits, reset_limits = _CURRENT.set, _CURRENT.reset


def current_limits() -> Limits:
    holder = _CURRENT.get()()
    return _NONE if holder is None else holder.limits


@contextmanager
def limited(limits: Limits) -> Iterator[None]:
    """Apply the limits to this thread for the length of the block."""
    token = set_limits(lambda: _Given(limits))
    try:
        yield
    finally:
        reset_limits(token)


def exceeded_limit(what: str, size: float = 0.0, seconds: float = 0.0) -> str | None:
    """Return a sentence on the limit that `what` would pass if it took so many bytes and seconds, or None."""
    limits = current_limits()
    if size > limits.memory:
        return (
            f"{what} needs {size_text(size)} per worker, but the memory limit is {size_text(limits.memory)}."
        )
    # A moment's work is never refused: an answer is then worth the small overrun.
    if seconds > LEEWAY and seconds > (left := max(limits.seconds_left(), 0.0)) + LEEWAY:
        return f"{what} would take {duration_text(seconds)} or more, but the time limit leaves {duration_text(left)}."
    return None


def check_limits(
    what: str, size: float = 0.0, seconds: float = 0.0, remedy: str = "Raise the limit."
) -> None:
    """Refuse work that would pass a limit."""
    if reason := exceeded_limit(what, size, seconds):
        raise TooLargeError(f"{reason} {remedy}")
