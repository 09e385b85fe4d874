"""The first phase of a pass: recomputing a chunk of factors, by the quickest loop for their shape."""

from typing import Any

import numpy as np

from raybp._numba.compiling import helper, inlined
from raybp._numba.lanes import prefetch_to_write, spaced
from raybp._numba.vectors import width, zeros
from raybp.methods.loopy.kernels import pairs
from raybp.methods.loopy.kernels.binary import binary_factor, is_masked, pair_bethe_term
from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS
from raybp.methods.loopy.kernels.graph import (
    BINARY_PAIR,
    DONE,
    GROUP_FIELDS,
    IN_LANES,
    KIND,
    LANES,
    STATES,
    TABLE_STEP,
    VALUES,
    Graph,
    Site,
    field,
    site_after,
    site_in,
    value_count,
    with_shape,
    write_rows,
)
from raybp.methods.loopy.kernels.updates import BETHE, recompute, recompute_in
from raybp.methods.loopy.kernels.work import (
    FRONTIER,
    LOG_Z,
    WRITES_AHEAD,
    Pass,
    Work,
    is_due,
    note_stored,
    prefetch_beliefs,
)

_BLOCKS_AHEAD = 2  # How far ahead beliefs are fetched.
_FIRST_BLOCKS = 8  # Of pairs. Their largest residual spares max-sum the measuring of most others.


@inlined
def _visit_block(
    graph: Graph, out: Graph, site: Site, like: Any, domain: int, job: Pass, floor: float
) -> float:
    """Recompute and store a vector's worth of factors. Return their largest residual."""
    count, residual = value_count(graph, site), np.nan
    if site.states == 2:
        residual = binary_factor(graph, site, like, domain, job.damping, floor)
    elif site.states:
        residual = recompute_in(graph, site, like, domain, 0, site.arity, job.damping, floor)
    if residual != residual:
        residual = recompute(graph, site, like, np.int64(0), site.arity, job.damping, floor)
    if residual >= job.least:
        write_rows(graph, out.messages, spaced(like, site.value, count), count, VALUES, like)
    return residual


@inlined
def _visit_blocks(
    graph: Graph,
    out: Graph,
    work: Work,
    start: Site,
    end: int,
    like: Any,
    domain: int,
    job: Pass,
    largest: float,
) -> tuple[int, float]:
    """Return the updates and the largest residual. `domain` counts only where the site has constant states."""
    updates, entries, each = 0, field(graph, start.row, TABLE_STEP), value_count(graph, start)
    values, count = each * width(like), start.arity * width(like)
    for i in range(0, end - start.factor, width(like)):
        site = site_after(start, i, entries, each)
        if job.mode == FRONTIER and not is_due(work, site.value, site.value + values, job.stamp):
            continue
        if graph.scattered and site.first + (_BLOCKS_AHEAD + 1) * count <= graph.slots.size:
            prefetch_beliefs(graph, site.first + _BLOCKS_AHEAD * count, count, 0)
            if each > start.arity:  # A belief of several slots may reach into the next line.
                prefetch_beliefs(graph, site.first + _BLOCKS_AHEAD * count, count, each // start.arity - 1)
        ahead = site.value + WRITES_AHEAD + values
        for value in range(ahead, ahead + values, 8):
            prefetch_to_write(graph.messages, value)
        residual = _visit_block(graph, out, site, like, domain, job, job.floor or largest)
        if residual >= job.least:
            updates, largest = updates + count, max(largest, residual)
            note_stored(graph, work, site.first, count, job)
    return updates, largest


@helper
def _visit_any(
    graph: Graph, out: Graph, work: Work, start: Site, end: int, job: Pass, largest: float
) -> tuple[int, float]:
    return _visit_blocks(
        graph, out, work, with_shape(start, 0, start.arity), end, zeros(LANES), -1, job, largest
    )


@inlined
def _visit_pairs(
    graph: Graph, out: Graph, work: Work, site: Site, end: int, domain: int, job: Pass, largest: float
) -> tuple[int, float, int]:
    """`_visit_blocks` for binary pairs. Also return the first of the few that it leaves at the end."""
    start = Site(site.row, site.factor, site.first, 2, site.shape, site.table, site.value, 0)
    updates, entry, due = 0, 0, pairs.list_due(graph, work, start, (end - start.factor) // pairs.PAIRS, job)
    while entry < due:
        floor = job.floor or largest
        last = due if floor else min(entry + _FIRST_BLOCKS, due)
        entry, made, moved = pairs.update_due(graph, out, work, start, entry, last, domain, job, floor)
        updates, largest = updates + made, max(largest, moved if made else 0.0)
        if entry < last:
            odd = start.factor + pairs.pair_at(graph, work, entry, job)
            if odd + LANES > end:
                return updates, largest, odd
            site = site_in(graph, start.row // GROUP_FIELDS, odd)
            made, largest = _visit_any(graph, out, work, site, odd + LANES, job, largest)
            while entry < due and start.factor + pairs.pair_at(graph, work, entry, job) < odd + LANES:
                entry += 1
            updates += made
    return updates, largest, end


def _visitor_for(states: int, arity: int) -> Any:
    """Return `_visit_any` compiled for one shape, which makes it 1.2 to 1.4 times as fast. An arity of 0 is any."""

    def visit_shape(
        graph: Graph, out: Graph, work: Work, start: Site, end: int, job: Pass, largest: float
    ) -> tuple[int, float]:
        site = with_shape(start, states, arity or start.arity)
        if graph.maximise:
            return _visit_blocks(graph, out, work, site, end, zeros(LANES), MAX_SUM, job, largest)
        return _visit_blocks(graph, out, work, site, end, zeros(LANES), WEIGHTS, job, largest)

    return helper(visit_shape)


_visit_on_binary, _visit_binary_triples = _visitor_for(2, 0), _visitor_for(2, 3)
_visit_3_states, _visit_4_states, _visit_5_states = (_visitor_for(states, 2) for states in (3, 4, 5))


@inlined
def _visit_group(
    graph: Graph, out: Graph, work: Work, site: Site, end: int, job: Pass, largest: float
) -> tuple[int, float]:
    states, arguments = field(graph, site.row, STATES), (graph, out, work, site, end, job, largest)
    if states == 2:
        return _visit_binary_triples(*arguments) if site.arity == 3 else _visit_on_binary(*arguments)
    if states == 3:
        return _visit_3_states(*arguments)
    if states == 4:
        return _visit_4_states(*arguments)
    return _visit_5_states(*arguments) if states == 5 else _visit_any(*arguments)


@helper
def visit_factors(
    graph: Graph, out: Graph, work: Work, chunk: int, job: Pass, largest: float
) -> tuple[int, float]:
    """Return the updates and the largest residual, which is at least `largest`: smaller ones need no measuring."""
    group, first, end = work.factor_chunks[3 * chunk : 3 * chunk + 3]
    site, wide, one = site_in(graph, group, first), zeros(LANES), zeros(1)
    middle = end - (end - first) % LANES if field(graph, site.row, IN_LANES) else first
    if job.mode == LOG_Z:
        term, none = 0.0, np.int64(0)
        for factor in range(first, middle, LANES):
            site = site_in(graph, group, factor)
            is_pair = field(graph, site.row, KIND) == BINARY_PAIR and not is_masked(graph, site, wide)
            own = pair_bethe_term(graph, site, wide) if is_pair else np.nan
            term += own if own == own else recompute(graph, site, wide, none, none, BETHE, 0.0)
        for factor in range(middle, end):
            term += recompute(graph, site_in(graph, group, factor), one, none, none, BETHE, 0.0)
        work.sums[chunk] = term
        return 0, 0.0
    if job.mode == FRONTIER and not is_due(work, site.value, site_in(graph, group, end).value, job.stamp):
        return 0, 0.0
    graph.work[DONE] += 2 * (end - first)
    if field(graph, site.row, KIND) != BINARY_PAIR:
        updates, largest = _visit_group(graph, out, work, site, middle, job, largest)
    elif graph.maximise:
        updates, largest, middle = _visit_pairs(graph, out, work, site, middle, MAX_SUM, job, largest)
    else:
        updates, largest, middle = _visit_pairs(graph, out, work, site, middle, WEIGHTS, job, largest)
    more, largest = _visit_blocks(graph, out, work, site_in(graph, group, middle), end, one, -1, job, largest)
    return updates + more, largest
