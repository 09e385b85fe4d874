"""Arrays in this process that a GPU copies to and from directly.

A copy to a new numpy array waits for the system to supply each page, and can take longer than a hundred rounds.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_BLOCKS = 3  # For the result being made, the last one, and one that the caller keeps.
_POOLS: "weakref.WeakSet[PinnedArrays]" = weakref.WeakSet()


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.lent: Callable[[], Any] = lambda: None


class PinnedArrays:
    """It lends a block again once no array uses it. An array outlives the pool, as ordinary memory.

    pin(memory): pins it and returns what undoes that, or returns None if it cannot.
    """

    def __init__(self, size: int, dtype: Any, pin: Callable[[mmap.mmap], Callable[[], None] | None]) -> None:
        self._size, self._dtype, self._pin, self.blocks = size, np.dtype(dtype), pin, list[_Block]()
        _POOLS.add(self)

    def __call__(self) -> np.ndarray:
        block = next((each for each in self.blocks if each.lent() is None), None)
        if block is None:
            if len(self.blocks) == _MOST_BLOCKS:
                return np.empty(self._size, self._dtype)
            self.blocks.append(block := _Block(self._size * self._dtype.itemsize))
            if unpin := self._pin(block.memory):
                weakref.finalize(block, unpin).atexit = False
        array = np.frombuffer(block.memory, self._dtype)  # Each view of it keeps it alive.
        block.lent = weakref.ref(array)
        return array


def _give_up_blocks() -> None:
    """After a fork, the system may give this process copies of pinned pages, which the GPU would not write to."""
    for pool in list(_POOLS):
        pool.blocks = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_give_up_blocks)
