"""What the threads of a pass share: its chunks, and which factors and variables the frontier has reached."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import by_reference, inlined
from raybp._numba.lanes import prefetch
from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.methods.loopy.kernels.beliefs import incoming_of
from raybp.methods.loopy.kernels.graph import Graph

# Passes with both phases:
SYNCHRONOUS = 0
FRONTIER = 1  # Only factors beside a changed belief.
TRIAL = 2  # Into another graph's messages and beliefs.
LOG_Z = 3  # The terms of the Bethe log Z, and the probabilities.
# Passes over the variables alone:
PROBABILITIES, MULTIPLY_OUT, BASE, COMPARE, CLEAR_STATES = range(4, 9)

WRITES_AHEAD = 128  # Entries, by which a line is fetched before it is written.
COUNTLESS = 2**62  # As a number of updates.
STAMP_SHIFT = 3  # A stamp stands for 8 entries of Graph.messages.


@by_reference
class Work(NamedTuple):
    """How a graph is shared out, and what threads leave for each other and for the caller."""

    threads: int
    factor_chunks: Longs  # (chunks, 3): the group, its first factor and the end.
    variable_chunks: Longs  # (chunks, 2): the first variable, a multiple of 8, and the end.
    stamps: NDArray[np.uint16]  # The step of the frontier in which some messages are next due.
    changed: Flags  # Per variable, padded to whole words: whether a message has, in this step.
    updated: Flags  # Per message, for a trace: whether it has been stored. Or empty.
    unsettled: Flags  # Per variable, after COMPARE.
    clear: Ints  # Per variable, after CLEAR_STATES. Or empty.
    lists: Ints  # (threads, 2, room): what is due in a chunk, and what has moved. Any chunk fits.
    counters: Longs
    results: Longs  # (steps, 2): the updates, and the bits of the largest residual.
    sums: Floats  # Per chunk, so that they can be added in a fixed order.
    split_from: int = COUNTLESS  # A last step with so many updates leaves its variables to the caller.


class Pass(NamedTuple):
    mode: int
    damping: float
    least: float  # No message that moves less is stored. COMPARE takes it for the tolerance.
    floor: float  # Smaller residuals need not be measured.
    stamp: int
    due: int  # Where this thread's two lists start.
    moved: int


@inlined
def is_due(work: Work, first: int, end: int, stamp: int) -> bool:
    """Whether any of these entries of Graph.messages is due."""
    due = False
    for i in range(first >> STAMP_SHIFT, ((end - 1) >> STAMP_SHIFT) + 1):
        due |= work.stamps[np.uint64(i)] == np.uint16(stamp)
    return due


@inlined
def wake(graph: Graph, work: Work, variable: int, stamp: int) -> None:
    first, end = incoming_of(graph, variable)
    for i in range(first, end):
        work.stamps[np.uint64(graph.incoming[np.uint64(i)] >> STAMP_SHIFT)] = stamp


@inlined
def note_stored(graph: Graph, work: Work, first: int, count: int, job: Pass) -> None:
    for message in range(first, first + count if job.mode == FRONTIER else first):
        work.changed[np.uint32(graph.targets[np.uint64(message)])] = True
    for message in range(first, first + count if work.updated.size else first):
        work.updated[np.uint64(message)] = True


@inlined
def prefetch_beliefs(graph: Graph, first: int, count: int, offset: int) -> None:
    """Fetch the beliefs of these messages' variables."""
    for message in range(first, first + count):
        prefetch(graph.beliefs, np.int64(graph.slots[np.uint64(message)]) + offset)
