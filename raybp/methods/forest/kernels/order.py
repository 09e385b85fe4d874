"""The order of a forest's messages, found by removing leaves. It needs no lists of neighbours."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import by_reference, inlined, kernel
from raybp.arrays import Flags, Ints, Longs

Bytes = NDArray[np.uint8]

FACTOR, PARENT, CHILD, FIELDS = range(4)
SEVERAL = 2**32 - 1


@by_reference
class Forest(NamedTuple):
    """The factors of two variables or more. The first `pairs` have two.

    A step has FIELDS numbers. Its factor sends to its parent, one of its variables, after the others, its
    children, have heard from all their other factors. If there is more than one, its child is SEVERAL.
    A root is the child of an extra step, whose factor and parent are numbered one past the last.
    """

    pairs: int
    scope_starts: Longs  # Of the factors after the pairs.
    scopes: Offsets
    steps: Offsets
    axes: Bytes  # Where each factor's parent stands in its scope.
    is_leaf: Flags  # Whether a variable is the child of a pair, and the parent of nothing.


@inlined
def scope_of(forest: Forest, factor: int) -> tuple[int, int]:
    """Return where a factor's variables start and end in `scopes`."""
    if factor < forest.pairs:
        return 2 * np.int64(factor), 2 * np.int64(factor) + 2
    return forest.scope_starts[factor - forest.pairs], forest.scope_starts[factor - forest.pairs + 1]


@inlined
def read_step(forest: Forest, step: int) -> tuple[int, int, int]:
    steps, at = forest.steps, np.uint64(FIELDS * step)
    factor, parent, child = steps[at], steps[at + np.uint64(PARENT)], steps[at + np.uint64(CHILD)]
    return np.int64(factor), np.int64(parent), np.int64(child)


@inlined
def _link(factor: int, axis: int, other: int) -> int:
    """Pack a factor and, if it is a pair, the other variable and its axis."""
    return (np.int64(factor) << 33) | (axis << 32) | np.int64(other)


@kernel
def link_variables(forest: Forest, degrees: Ints, links: Longs, first: int, last: int) -> None:
    """Count these factors at their variables, and add their links by exclusive or, which a leaf can read back."""
    for factor in range(max(first, 0), min(last, forest.pairs)):
        a, b = forest.scopes[2 * factor], forest.scopes[2 * factor + 1]
        degrees[a], degrees[b], links[a], links[b] = (
            degrees[a] + 1,
            degrees[b] + 1,
            links[a] ^ _link(factor, 1, b),
            links[b] ^ _link(factor, 0, a),
        )
    for factor in range(max(first, forest.pairs), last):
        start, end = scope_of(forest, factor)
        for i in range(start, end):
            degrees[forest.scopes[i]] += 1
            links[forest.scopes[i]] ^= _link(factor, 0, 0)


@kernel
def remove_leaves(
    forest: Forest,
    degrees: Ints,
    links: Longs,
    removed: Ints,
    queue: Offsets,
    leaves: int,
    at: int,
    last: int,
    queued: int,
    count: int,
) -> tuple[int, int, int]:
    """Remove the variables in queue[at:last], each with one factor or none, and queue those that this leaves so.

    Taking leaves in turn ends at the centre of each tree. removed: how many variables each larger factor has
    lost. leaves: the queue's first length. Return the next place in it, its length, and the count of steps.
    """
    steps, axes, pairs = forest.steps, forest.axes, forest.pairs
    while at < min(last, queued):
        leaf, at = np.int64(queue[np.uint64(at)]), at + 1
        factor, parent, child, link = axes.size, queue.size, leaf, links[leaf]
        if degrees[leaf]:
            factor, axis, parent = (link >> 33) & (2**31 - 1), (link >> 32) & 1, link & (2**32 - 1)
            link, degrees[leaf] = _link(factor, 1 - axis, leaf), 0
            forest.is_leaf[leaf] = (at <= leaves) & (factor < pairs)
            if factor >= pairs:
                start, end = scope_of(forest, factor)
                removed[factor - pairs] += 1
                if removed[factor - pairs] < end - start - 1:
                    continue
                while not degrees[forest.scopes[start + axis]]:
                    axis += 1
                parent, child, link = np.int64(forest.scopes[start + axis]), SEVERAL, _link(factor, 0, 0)
            degree, link = degrees[parent] - 1, links[parent] ^ link
            degrees[parent], links[parent], axes[factor] = degree, link, axis
            if degree == 1:
                queue[np.uint64(queued)], queued = parent, queued + 1
        place, count = np.uint64(FIELDS * count), count + 1
        steps[place], steps[place + np.uint64(PARENT)], steps[place + np.uint64(CHILD)] = (
            factor,
            parent,
            child,
        )
    return at, queued, count


@kernel
def weigh_subtrees(forest: Forest, work: Longs, below: Longs, first: int, last: int) -> None:
    """For these steps, add the factor's `work`, and all that is `below` its children, to what is below its parent."""
    for step in range(first, last):
        factor, parent, _ = read_step(forest, step)
        if factor < work.size:
            total, (start, end) = work[factor], scope_of(forest, factor)
            for i in range(start, end):
                total += below[forest.scopes[i]]
            below[parent] = total


@kernel
def share_subtrees(
    forest: Forest, below: Longs, most: int, loads: Longs, owners: Ints, first: int, last: int
) -> None:
    """For these steps in reverse, give each subtree of at `most` this work to the thread with the least load.

    owners: the thread of each variable. It starts as the count of threads, which stands for none.
    """
    for step in range(last - 1, first - 1, -1):
        factor, parent, only = read_step(forest, step)
        start, end = scope_of(forest, factor) if only == SEVERAL else (0, 1)
        for i in range(start, end):
            child, owner = np.int64(forest.scopes[i]) if only == SEVERAL else only, owners[parent]
            if child != parent and owner == loads.size and below[child] <= most:
                owner = 0
                for thread in range(1, loads.size):
                    owner = thread if loads[thread] < loads[owner] else owner
                loads[owner] += below[child]
            owners[child] = owner
