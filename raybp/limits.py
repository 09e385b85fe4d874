"""The limits of the call in progress, for costly work that has no other way to hear of them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from raybp.display import duration_text, size_text
from raybp.errors import TooLargeError

LEEWAY = 0.4  # Seconds past a time limit that are better spent on an answer than on refusing one.


class Limits(NamedTuple):
    """The memory of each worker, and the time that is left."""

    memory: float  # Bytes.
    seconds_left: Callable[[], float]
    extend: Callable[[float], None] = lambda seconds: None  # Gives back time that went on compiling.


_NONE = Limits(math.inf, lambda: math.inf)
_CURRENT = ContextVar("limits", default=_NONE)
current_limits = _CURRENT.get


@contextmanager
def limited(limits: Limits) -> Iterator[None]:
    """Apply the limits to this thread for the length of the block."""
    token = _CURRENT.set(limits)
    try:
        yield
    finally:
        _CURRENT.reset(token)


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
