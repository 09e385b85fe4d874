"""Label propagation on a share of a graph: row r of (starts, neighbours) is that of node first + r * step.

A node moves only to a label that has `room` for its load. Each call moves half of the nodes: `half` counts the
calls, and two in a row cover all.
"""

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import inlined, kernel
from raybp._numba.random import mix
from raybp.arrays import Flags, Floats, Ints, ReadInts, ReadLongs

Singles = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_MOST_VOTERS, _SLOTS = 128, 512  # A hub asks only so many of its neighbours.
TALLY = 2 * _SLOTS + _MOST_VOTERS


@inlined
def _hash(value: int, salt: int) -> np.int64:
    return np.int64(mix(np.uint64(value) + (np.uint64(salt + 1) << np.uint64(32))) >> np.uint64(33))


@inlined
def _moves_now(node: int, half: int) -> bool:
    return bool((_hash(node, half // 2) + half) % 2 == 0)


@kernel
def cluster(
    starts: ReadLongs,
    neighbours: ReadInts,
    first: int,
    step: int,
    half: int,
    labels: Ints,
    loads: Singles,
    room: Singles,
    alone: Flags,
    bins: Ints,
    tally: Ints,
) -> None:
    """Give nodes the commonest label among their neighbours. A tie goes to their own, or else by a hash.

    A node that stays `alone` joins others that wanted the same full label, or that have no neighbours either.
    """
    for row in range(starts.size - 1):
        node = first + row * step
        if not _moves_now(node, half):
            continue
        voters = 0
        for entry in range(starts[row], starts[row + 1], 1 + (starts[row + 1] - starts[row]) // _MOST_VOTERS):
            tally[2 * _SLOTS + voters] = labels[neighbours[entry]]  # Apart, so that these reads overlap.
            voters += 1
        for voter in range(2 * _SLOTS, 2 * _SLOTS + voters):
            label = tally[voter]
            slot = label * 40503 >> 4 & _SLOTS - 1
            while tally[_SLOTS + slot] and tally[slot] != label:
                slot = slot + 1 & _SLOTS - 1
            tally[slot], tally[voter] = label, slot
            tally[_SLOTS + slot] += 1
        own = best = labels[node]
        most, wanted = np.int64(0), -1
        for voter in range(2 * _SLOTS, 2 * _SLOTS + voters):
            slot = tally[voter]
            label = tally[slot]
            score = np.int64(tally[_SLOTS + slot]) << 32 | (2**31 if label == own else _hash(label, -1))
            if tally[_SLOTS + slot] and score > most:
                wanted = label
                if label == own or room[label] >= loads[node]:
                    best, most = label, score
            tally[_SLOTS + slot] = 0
        if not most and alone.size and alone[node]:
            best = bins[wanted + 1] - 1
            if best < 0 or room[best] < loads[node]:
                best, bins[wanted + 1] = own, own + 1
        room[own] += loads[node]
        room[best] -= loads[node]
        labels[node] = best


@kernel
def refine(
    starts: ReadLongs,
    neighbours: ReadInts,
    first: int,
    step: int,
    half: int,
    leaves: Bytes,
    loads: Singles,
    room: Floats,
    tally: Ints,
) -> None:
    """Move nodes down a tree of bisections, at each to the side that has more of their neighbours.

    A leaf's bits are its path from the root. A tie goes to the node's own side. `room` has an entry for each
    subtree: 1 is the root, and the two sides of i are 2i and 2i + 1.
    """
    for row in range(starts.size - 1):
        node = first + row * step
        if not _moves_now(node, half):
            continue
        voters, own, differing = 0, np.int64(leaves[node]), 0
        for entry in range(starts[row], starts[row + 1], 1 + (starts[row + 1] - starts[row]) // _MOST_VOTERS):
            tally[voters] = leaves[neighbours[entry]]
            differing |= tally[voters] ^ own
            voters += 1
        leaf_count = room.size // 2
        if not differing:
            continue
        own, best, bit = own + leaf_count, np.int64(1), leaf_count // 2
        while bit:
            right = 0
            for voter in range(voters):
                right += tally[voter] & bit != 0
            best = 2 * best + (2 * right + (own & bit != 0) > voters)
            if best != own // bit and room[best] < loads[node]:
                best ^= 1
            room[own // bit] += loads[node]
            room[best] -= loads[node]
            left = 0
            for voter in range(voters):
                tally[left] = tally[voter]
                left += (tally[voter] & bit != 0) == best & 1
            voters, bit = left, bit // 2
        leaves[node] = best - leaf_count
