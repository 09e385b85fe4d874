"""The loops of a pass over 2 x 2 tables, which are most of its time on most graphs.

They keep to registers, with four pairs in a block, and have no branch that is hard to foresee: a frontier first lists
the blocks that are due. Each loop stops at a block that is not sound, which is for the general code.
"""

from typing import Any

import numpy as np

from raybp._numba.compiling import inlined
from raybp._numba.lanes import gather_pair, prefetch, prefetch_to_write, scatter_pair, spaced
from raybp._numba.vectors import if_less, lane, lane_max, lane_sum, larger, zeros
from raybp.methods.loopy.kernels.binary import binary_pair, is_masked
from raybp.methods.loopy.kernels.domains import WEIGHTS
from raybp.methods.loopy.kernels.graph import TABLE_STEP, Graph, Site, field, site_after
from raybp.methods.loopy.kernels.work import FRONTIER, STAMP_SHIFT, Pass, Work, note_stored, prefetch_beliefs

PAIRS = 4  # In a block.
_TABLES_AHEAD, _BELIEFS_AHEAD, _LISTED_AHEAD = 128, 16, 8  # In pairs, in pairs and in blocks.
_u = np.uint64


@inlined
def _prefetch_block(graph: Graph, site: Site, step: int) -> None:
    prefetch(graph.tables, site.table)
    prefetch(graph.tables, site.table + 2 * step)
    prefetch_to_write(graph.messages, site.value)


@inlined
def _update_block(
    graph: Graph, out: Graph, site: Site, domain: int, damping: float, least: float, floor: float
) -> tuple[Any, bool]:
    """Store the pairs that move by `least`, if the block is sound. Return their residuals, and whether it is."""
    a, b, moved, sound = binary_pair(graph, site, zeros(PAIRS), domain, damping, floor)
    if sound:
        places = spaced(moved, site.value, 2)
        if least:
            old_a, old_b = gather_pair(graph.messages, places, 0)
            a, b = if_less(moved, least, old_a, a), if_less(moved, least, old_b, b)
        scatter_pair(out.messages, places, 0, a, b)
    return moved, sound


@inlined
def _update_all(
    graph: Graph,
    out: Graph,
    start: Site,
    first: int,
    end: int,
    domain: int,
    damping: float,
    least: float,
    floor: float,
) -> tuple[int, int, float]:
    step, stored, largest, block = field(graph, start.row, TABLE_STEP), zeros(PAIRS), zeros(PAIRS), first
    is_scattered = graph.scattered and start.first + 2 * (end * PAIRS + _BELIEFS_AHEAD) <= graph.slots.size
    while block < end:
        site = site_after(start, block * PAIRS, step, 2)
        _prefetch_block(graph, site_after(site, _TABLES_AHEAD, step, 2), step)
        if is_scattered:
            prefetch_beliefs(graph, site.first + 2 * _BELIEFS_AHEAD, 2 * PAIRS, 0)
        moved, sound = _update_block(graph, out, site, domain, damping, least, floor)
        if not sound:
            break
        block, largest, stored = block + 1, larger(largest, moved), stored + if_less(moved, least, 0.0, 1.0)
    return block, 2 * (int(lane_sum(stored)) if least else PAIRS * (block - first)), lane_max(largest)


@inlined
def _update_listed(
    graph: Graph,
    out: Graph,
    work: Work,
    start: Site,
    first: int,
    end: int,
    domain: int,
    job: Pass,
    floor: float,
) -> tuple[int, int, float]:
    step, stored, largest, entry = field(graph, start.row, TABLE_STEP), 0, zeros(PAIRS), first
    while entry < end:
        later = site_after(start, work.lists[_u(job.due + min(entry + _LISTED_AHEAD, end - 1))], step, 2)
        _prefetch_block(graph, later, step)
        prefetch(graph.slots, later.first)
        if graph.scattered:
            soon = work.lists[_u(job.due + min(entry + _LISTED_AHEAD // 2, end - 1))]
            prefetch_beliefs(graph, start.first + 2 * soon, 2 * PAIRS, 0)
        site = site_after(start, work.lists[_u(job.due + entry)], step, 2)
        if is_masked(graph, site, largest):
            break
        moved, sound = _update_block(graph, out, site, domain, job.damping, job.least, floor)
        if not sound:
            break
        for i in range(PAIRS):
            work.lists[_u(job.moved + stored)] = site.factor + i - start.factor
            stored += lane(moved, i) >= job.least
        entry, largest = entry + 1, larger(largest, moved)
    for i in range(stored):
        note_stored(graph, work, start.first + 2 * work.lists[_u(job.moved + i)], 2, job)
    return entry, 2 * stored, lane_max(largest)


@inlined
def is_listed(graph: Graph, work: Work, job: Pass) -> bool:
    return job.mode == FRONTIER or work.updated.size > 0 or graph.masked.size > 0


@inlined
def list_due(graph: Graph, work: Work, start: Site, blocks: int, job: Pass) -> int:
    """List each block that is due by its first pair, counting from `start`. Return how many there are."""
    if not is_listed(graph, work, job):
        return blocks
    count = 0
    for block in range(blocks):
        value = start.value + 2 * PAIRS * block
        low, high = (
            work.stamps[_u(value >> STAMP_SHIFT)],
            work.stamps[_u((value + 2 * PAIRS - 1) >> STAMP_SHIFT)],
        )
        work.lists[_u(job.due + count)] = PAIRS * block
        count += (job.mode != FRONTIER) | (low == job.stamp) | (high == job.stamp)
    return count


@inlined
def pair_at(graph: Graph, work: Work, entry: int, job: Pass) -> int:
    """Return the first pair of the block at this entry of `list_due`."""
    return np.int64(work.lists[_u(job.due + entry)]) if is_listed(graph, work, job) else PAIRS * entry


@inlined
def update_due(
    graph: Graph,
    out: Graph,
    work: Work,
    start: Site,
    first: int,
    end: int,
    domain: int,
    job: Pass,
    floor: float,
) -> tuple[int, int, float]:
    """Update these entries of `list_due`. Return the one at which it stopped, the updates and the largest residual."""
    if is_listed(graph, work, job):
        return _update_listed(graph, out, work, start, first, end, domain, job, floor)
    # The loop is compiled for each case, and so loses its tests of these. Sum-product needs no floor but infinity.
    least, finite = job.least, 0.0 if domain == WEIGHTS else floor
    if not job.damping and least:
        return _update_all(graph, out, start, first, end, domain, 0.0, least, finite)
    if not job.damping:
        return _update_all(graph, out, start, first, end, domain, 0.0, 0.0, floor)
    if least:
        return _update_all(graph, out, start, first, end, domain, job.damping, least, finite)
    return _update_all(graph, out, start, first, end, domain, job.damping, 0.0, floor)
