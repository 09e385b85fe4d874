"""The order of a forest's messages, found by removing leaves. It needs no lists of neighbours."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import by_reference, helper, inlined, kernel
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
    scopes: Offsets  # Those of pairs are read only to find the steps.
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
def _write_step(steps: Offsets, step: int, factor: int, parent: int, child: int) -> None:
    at = np.uint64(FIELDS * step)
    steps[at], steps[at + np.uint64(PARENT)], steps[at + np.uint64(CHILD)] = factor, parent, child


@kernel
def write_run(
    forest: Forest, step: int, stride: int, factor: int, parent: int, child: int, direction: int, count: int
) -> None:
    """Write `count` steps that lie `stride` apart. Their numbers change by `direction` from one to the next."""
    for i in range(count):
        shift = i * direction
        _write_step(forest.steps, step + i * stride, factor + shift, parent + shift, child + shift)


@inlined
def _link(end: int) -> int:
    """A variable's links hold its degree, and above that the sum of its ends, which tells a leaf its one factor.

    An end is twice a factor's number. A pair's adds the variable's axis, which makes it a place in `scopes`.
    """
    return (np.int64(end) << 32) + 1


@inlined
def _queue(steps: Offsets, scopes: Offsets, place: int, leaf: int, link: int) -> None:
    """A leaf waits in the steps to come, with the other end and variable of its factor if that is a pair."""
    other = np.uint32((link >> 32) ^ 1)
    _write_step(steps, place, other, scopes[other] if link else np.uint32(0), leaf)


@kernel
def link_variables(forest: Forest, links: Longs, first: int, last: int) -> None:
    """Add these factors to their variables' links."""
    scopes = forest.scopes
    for factor in range(first, min(last, forest.pairs)):
        a, b = scopes[np.uint64(2 * factor)], scopes[np.uint64(2 * factor + 1)]
        links[a], links[b] = links[a] + _link(2 * factor), links[b] + _link(2 * factor + 1)
    for factor in range(max(first, forest.pairs), last):
        start, end = scope_of(forest, factor)
        for i in range(start, end):
            links[forest.scopes[i]] += _link(2 * factor)


@kernel
def queue_leaves(forest: Forest, links: Longs, first: int, last: int, queued: int) -> int:
    """Queue those of these variables that have one factor or none, and return the queue's length."""
    steps, scopes, is_leaf = forest.steps, forest.scopes, forest.is_leaf
    for each in range(first, last):
        v = np.uint32(each)
        link = links[v]
        if np.uint32(link) <= 1:
            _queue(steps, scopes, queued, v, link)
            is_leaf[v], queued = np.uint32(link >> 32) < 2 * forest.pairs, queued + 1
    return queued


@helper
def _remove_from_pairs(
    forest: Forest, links: Longs, at: int, last: int, queued: int, count: int
) -> tuple[int, int]:
    """Remove a run of leaves whose factors are pairs. Return the next place in the queue, and its length."""
    steps, scopes, axes, ends = forest.steps, forest.scopes, forest.axes, 2 * forest.pairs
    while at < queued and at < last:
        end, parent, leaf = read_step(forest, at)
        if end >= ends or not links[leaf]:
            break
        rest = links[parent] - _link(end)
        links[leaf], links[parent], axes[end >> 1] = 0, rest, end & 1
        if np.uint32(rest) == 1:
            _queue(steps, scopes, queued, parent, rest)
            queued += 1
        _write_step(steps, count, end >> 1, parent, leaf)
        at, count = at + 1, count + 1
    return at, queued


@kernel
def remove_leaves(
    forest: Forest, links: Longs, removed: Ints, at: int, last: int, queued: int, count: int
) -> tuple[int, int, int]:
    """Remove the queue's variables from `at` to `last`, and queue those that this leaves with one factor.

    Taking leaves in turn ends at the centre of each tree. removed: how many variables each larger factor has
    lost. Return the next place in the queue, its length, and the count of steps.
    """
    while True:
        reached, queued = _remove_from_pairs(forest, links, at, last, queued, count)
        at, count = reached, count + reached - at
        if at >= min(last, queued):
            return at, queued, count
        end, _, child = read_step(forest, at)
        factor, parent, at = forest.axes.size, links.size, at + 1
        forest.is_leaf[child] = False
        if links[child]:
            factor, axis, links[child] = end >> 1, 0, 0
            start, end = scope_of(forest, factor)
            removed[factor - forest.pairs] += 1
            if removed[factor - forest.pairs] < end - start - 1:
                continue
            while not links[forest.scopes[start + axis]]:
                axis += 1
            parent, child, forest.axes[factor] = np.int64(forest.scopes[start + axis]), SEVERAL, axis
            links[parent] -= _link(2 * factor)
            if np.uint32(links[parent]) == 1:
                _queue(forest.steps, forest.scopes, queued, parent, links[parent])
                queued += 1
        _write_step(forest.steps, count, factor, parent, child)
        count += 1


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
