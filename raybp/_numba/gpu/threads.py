"""What a GPU kernel may ask of its thread. `compat` and `simulator` each give these their meaning.

A grid's x runs over the items of a case, and its y over the cases.
"""

from typing import Any


def position() -> tuple[int, int]:
    raise NotImplementedError


def grid_size() -> tuple[int, int]:
    raise NotImplementedError


def own_floats(size: int) -> Any:
    """Return an array for this thread alone. The size is a constant. If all indexes are too, it lies in registers."""


def own_longs(size: int) -> Any:
    """The same for integers."""


def constants(values: tuple[int, ...], like: Any) -> Any:
    """Return a constant tuple as an array with the type of `like`."""


def replaced(named_tuple: Any, name: str, value: Any) -> Any:
    """Return the tuple with another value in one field."""


def atomic_add(array: Any, index: int, value: int) -> Any:
    """Add to an integer, and return what it was."""


def atomic_max(array: Any, index: int, value: float) -> Any:
    """Raise a float that is not negative to at least this."""


def load_pair(array: Any, index: int) -> Any:
    """Return two floats at the cost of one. Their address must be a multiple of 16."""


def store_pair(array: Any, index: int, a: float, b: float) -> Any:
    """Undo `load_pair`."""


def warp_size() -> Any:
    """Return how many threads run in step."""


def sync_warp() -> Any:
    """Put what a warp's threads have written before all that they go on to do."""


def shuffle(value: float, lane: int) -> Any:
    """Return the value of another thread of this warp. All the warp's threads must call it."""


def team_max(value: float, size: int) -> float:
    """Return the largest value among each run of `size` threads of a warp. All the warp's threads must call it."""
    lane = position()[0] & (warp_size() - 1)
    member = lane % size
    for step in range(5):  # Each thread's window doubles, around the team as a ring.
        if 1 << step < size:
            ahead = member + (1 << step)
            other = shuffle(value, lane - member + (ahead - size if ahead >= size else ahead))
            value = other if other > value else value
    return value
