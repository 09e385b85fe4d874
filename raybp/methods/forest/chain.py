"""The steps of a chain whose ids follow it, with any leaves beside it, as in a hidden Markov model.

They are what removing leaves would find, but follow from the first scope of each group.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp.allocation import aligned
from raybp.methods.forest.kernels.order import FIELDS, Forest, write_run
from raybp.model import FactorGroup


class _Run(NamedTuple):
    """Steps whose factor, parent and child each change by `direction` from one to the next."""

    factor: int
    parent: int
    child: int
    direction: int
    size: int
    axis: int  # The parent's.

    def part(self, first: int, last: int) -> "_Run":
        first, last = max(first, 0), min(last, self.size)
        moved = (each + first * self.direction for each in self[:3])
        return _Run._make([*moved, self.direction, max(last - first, 0), self.axis])


def _runs(groups: list[FactorGroup], count: int) -> list[_Run] | None:
    """Return the chain's two halves, each towards its centre, and then the leaves. None if it is no such chain."""
    if not all(group.arity == 2 and group.consecutive for group in groups):
        return None
    ends = [(*group.scopes[0].tolist(), len(group)) for group in groups]
    firsts = [0, *accumulate(size for *_, size in ends)]
    links = [at for at, (a, b, size) in enumerate(ends) if abs(a - b) == 1 < size]
    if len(links) != 1:
        return None
    (a, b, size), factor, leaves = ends.pop(links[0]), firsts.pop(links[0]), []
    low, high = min(a, b), min(a, b) + size
    rising = _Run(factor, low + 1, low, 1, size // 2, int(b > a))
    falling = _Run(factor + size - 1, high - 1, high, -1, size - size // 2, int(b < a))
    for (*scope, size), factor in zip(ends, firsts, strict=False):
        axis = int(low <= scope[1] <= high)
        if not low <= scope[axis] <= high + 1 - size:
            return None
        leaves.append(_Run(factor, scope[axis], scope[1 - axis], 1, size, axis))
    spans = sorted(
        [(0, 0), (low, high + 1), *((run.child, run.child + run.size) for run in leaves), (count, count)]
    )
    return [rising, falling, *leaves] if all(a[1] == b[0] for a, b in pairwise(spans)) else None


def chain_steps(groups: list[FactorGroup], count: int, threads: int) -> tuple[Forest, list[int]] | None:
    """Return the forest of these groups on `count` variables, and the bounds of its threads' steps."""
    if not (runs := _runs(groups, count)):
        return None
    (rising, falling, *leaves), at, bounds = runs, 0, [0]
    forest = Forest(
        count - 1,
        np.zeros(1, np.int64),
        np.empty(0, np.uint32),
        aligned(np.uint32, FIELDS * count)[0],
        np.empty(count - 1, np.uint8),
        np.zeros(count + 1, np.bool_),
    )
    for run in runs:
        forest.axes[min(run.factor, run.factor + run.direction * (run.size - 1)) :][: run.size] = run.axis
    for run in leaves:
        forest.is_leaf[run.child : run.child + run.size] = True

    def write(low: int, high: int, *along: _Run) -> None:
        """Write the leaves of the variables from `low` to `high`, and then runs in turn, whose steps can overlap."""
        nonlocal at
        for runs in [*([run.part(low - run.parent, high + 1 - run.parent)] for run in leaves), along]:
            for offset, run in enumerate(runs):
                write_run(forest, at + offset, len(runs), *run[:-1])
            at += sum(run.size for run in runs)

    links = groups[[0, *accumulate(map(len, groups))].index(rising.factor)]
    # One thread takes small steps from both halves in little more time than those of one half.
    work = links.values[0].size * (1 if links.shared else tuning.WORK_PER_OWN_ENTRY)
    halves = (
        threads > 1
        and work >= tuning.CHAIN_ENTRIES_FOR_THREADS
        and work * len(links) >= tuning.TREE_WORK_FOR_THREADS
    )
    low, high, own = rising.child, falling.child, (rising.size - 1) * halves
    if own:
        write(low, low + own, rising.part(0, own))
        bounds.append(at)
        write(high - own, high, falling.part(0, own))
        low, high = low + own + 1, high - own - 1
    bounds.append(at)
    write(low, high, falling.part(own, count), rising.part(own, count))
    forest.steps[-FIELDS:] = count - 1, count, rising.child + rising.size
    return forest, bounds
