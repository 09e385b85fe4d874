"""Passes over a whole graph, shared among threads.

A step has two phases. Factors recompute their messages from the beliefs, and then variables multiply theirs out.
Each writes only what is its own, so the numbers do not depend on the threads.
"""

from typing import Any, NamedTuple

import numpy as np

from raybp._numba import team
from raybp._numba.compiling import by_reference, compact_helper, helper, inlined, kernel
from raybp._numba.lanes import prefetch, prefetch_to_write, scatter_pair, spaced
from raybp._numba.vectors import lane_max, larger, width, zeros
from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.methods.loopy.kernels import beliefs
from raybp.methods.loopy.kernels.binary import binary_factor, binary_pair, pair_bethe_term
from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS
from raybp.methods.loopy.kernels.graph import (
    ALLOWED,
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
    site_in,
    value_count,
    with_states,
    write_rows,
)
from raybp.methods.loopy.kernels.updates import BETHE, recompute, recompute_in

# Passes with both phases:
SYNCHRONOUS = 0
FRONTIER = 1  # Only factors beside a changed belief.
TRIAL = 2  # Into another graph's messages and beliefs.
LOG_Z = 3  # The terms of the Bethe log Z, and the probabilities.
# Passes over the variables alone:
PROBABILITIES, MULTIPLY_OUT, BASE, COMPARE, CLEAR_STATES = range(4, 9)

_BLOCKS_AHEAD, _PAIRS_AHEAD, _INCOMING_AHEAD = 2, 128, (512, 528)  # How far ahead data is fetched.
_WRITES_AHEAD = 128  # Entries.
_ALL_CHANGED = 0x0101010101010101
STAMP_SHIFT, SPARE_STAMPS = 4, 17  # A stamp stands for 16 entries of Graph.messages.


@by_reference
class Work(NamedTuple):
    """How a graph is shared out, and what threads leave for each other and for the caller."""

    threads: int
    factor_chunks: Longs  # (chunks, 3): the group, its first factor and the end.
    variable_chunks: Longs  # (chunks, 2): the first variable, a multiple of 8, and the end.
    stamps: Ints  # The step of the frontier in which some messages are next due.
    changed: Flags  # Per variable, padded to whole words: whether a message has, in this step.
    updated: Flags  # Per message, for a trace: whether it has been stored. Or empty.
    unsettled: Flags  # Per variable, after COMPARE.
    clear: Ints  # Per variable, after CLEAR_STATES. Or empty.
    counters: Longs
    results: Longs  # (steps, 2): the updates, and the bits of the largest residual.
    sums: Floats  # Per chunk, so that they can be added in a fixed order.


class Pass(NamedTuple):
    mode: int
    damping: float
    least: float  # No message that moves less is stored. COMPARE takes it for the tolerance.
    floor: float  # Smaller residuals need not be measured.
    stamp: int


@inlined
def _is_due(work: Work, first: int, end: int, stamp: int) -> bool:
    """Whether any of these entries of Graph.messages is due."""
    due = False
    for i in range(first >> STAMP_SHIFT, ((end - 1) >> STAMP_SHIFT) + 1):
        due |= work.stamps[np.uint64(i)] == stamp
    return due


@inlined
def wake(graph: Graph, work: Work, variable: int, stamp: int) -> None:
    first, end = beliefs.incoming_of(graph, variable)
    for i in range(first, end):
        work.stamps[np.uint64(graph.incoming[np.uint64(i)] >> STAMP_SHIFT)] = stamp


@inlined
def _prefetch_binary(graph: Graph, work: Work, site: Site, job: Pass) -> None:
    """Fetch a later block of binary pairs, if it is due. The processor would lose the stream at each gap."""
    value, step = site.value + 2 * _PAIRS_AHEAD, field(graph, site.row, TABLE_STEP)
    if job.mode != FRONTIER or work.stamps[np.uint64(value >> STAMP_SHIFT)] == job.stamp:
        for line in range(4):
            prefetch(graph.tables, site.table + step * (_PAIRS_AHEAD + 2 * line))
        prefetch_to_write(graph.messages, value)
        prefetch_to_write(graph.messages, value + LANES)
        prefetch(graph.slots, site.first + 2 * _PAIRS_AHEAD)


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
    elif domain >= 0:
        a, b, moved_a, moved_b, sound = binary_pair(graph, site, like, domain, job.damping, floor)
        if sound:
            residual = lane_max(larger(moved_a, moved_b))
            if residual >= job.least:
                scatter_pair(out.messages, spaced(like, site.value, 2), 0, a, b)
            return residual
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
    group: int,
    first: int,
    end: int,
    like: Any,
    domain: int,
    states: int,
    job: Pass,
    largest: float,
) -> tuple[int, float]:
    """Return the updates and the largest residual. domain: a constant for the commonest shapes, or -1."""
    updates, frontier = 0, job.mode == FRONTIER
    general, scattered_end = domain < 0 or states > 0, graph.slots.size if graph.scattered else 0
    start = with_states(site_in(graph, group, first), states)
    entries, each = field(graph, start.row, TABLE_STEP), value_count(graph, start)
    arity, each = (start.arity, each) if general else (2, 2)  # Binary pairs get constants.
    values, count = each * width(like), arity * width(like)
    for i in range(0, end - first, width(like)):
        site = Site(
            start.row,
            first + i,
            start.first + i * arity,
            arity,
            start.shape,
            start.table + i * entries,
            start.value + i * each,
            states,
        )
        if not general:
            _prefetch_binary(graph, work, site, job)
        if frontier and not _is_due(work, site.value, site.value + values, job.stamp):
            continue
        ahead = site.first + _BLOCKS_AHEAD * count
        for message in range(ahead, ahead + count if ahead + count <= scattered_end else ahead):
            prefetch(graph.beliefs, np.int64(graph.slots[np.uint64(message)]) + general)
        ahead = site.value + _WRITES_AHEAD + values
        for value in range(ahead, ahead + values if general else ahead, 8):
            prefetch_to_write(graph.messages, value)
        residual = _visit_block(graph, out, site, like, domain, job, job.floor or largest)
        if residual >= job.least:
            updates, largest = updates + count, max(largest, residual)
            for message in range(site.first, site.first + count if frontier else site.first):
                work.changed[np.uint32(graph.targets[np.uint64(message)])] = True
            for message in range(site.first, site.first + count if work.updated.size else site.first):
                work.updated[message] = True
    return updates, largest


@inlined
def _visit_common(
    graph: Graph, out: Graph, work: Work, site: Site, end: int, domain: int, job: Pass, largest: float
) -> tuple[int, float]:
    """`_visit_blocks` is compiled for each of the commonest shapes, which makes it about 1.4 times as fast."""
    states, group, wide = field(graph, site.row, STATES), site.row // GROUP_FIELDS, zeros(LANES)
    if field(graph, site.row, KIND) == BINARY_PAIR:
        return _visit_blocks(graph, out, work, group, site.factor, end, wide, domain, 0, job, largest)
    if states == 2:
        return _visit_blocks(graph, out, work, group, site.factor, end, wide, domain, 2, job, largest)
    if states == 3:
        return _visit_blocks(graph, out, work, group, site.factor, end, wide, domain, 3, job, largest)
    return _visit_blocks(graph, out, work, group, site.factor, end, wide, domain, 4, job, largest)


@helper
def _visit_factors(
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
            own = (
                pair_bethe_term(graph, site, wide) if field(graph, site.row, KIND) == BINARY_PAIR else np.nan
            )
            term += own if own == own else recompute(graph, site, wide, none, none, BETHE, 0.0)
        for factor in range(middle, end):
            term += recompute(graph, site_in(graph, group, factor), one, none, none, BETHE, 0.0)
        work.sums[chunk] = term
        return 0, 0.0
    if job.mode == FRONTIER and not _is_due(work, site.value, site_in(graph, group, end).value, job.stamp):
        return 0, 0.0
    graph.work[DONE] += 2 * (end - first)
    if not field(graph, site.row, STATES):
        updates, largest = _visit_blocks(graph, out, work, group, first, middle, wide, -1, 0, job, largest)
    elif graph.maximise:
        updates, largest = _visit_common(graph, out, work, site, middle, MAX_SUM, job, largest)
    else:
        updates, largest = _visit_common(graph, out, work, site, middle, WEIGHTS, job, largest)
    more, largest = _visit_blocks(graph, out, work, group, middle, end, one, -1, 0, job, largest)
    return updates + more, largest


@inlined
def _multiply_out(graph: Graph, work: Work, first: int, end: int, domain: int, job: Pass) -> None:
    words, frontier = work.changed.view(np.int64), job.mode == FRONTIER
    for start in range(first, end, 8):
        word = words[np.uint64(start >> 3)] if frontier else _ALL_CHANGED
        if not word:
            continue
        for ahead in _INCOMING_AHEAD:
            prefetch(graph.incoming, np.int64(graph.incoming_starts[np.uint64(start)]) + ahead)
        slot, count = beliefs.slots_of(graph, start)
        for line in range(min(count, 8)):
            prefetch_to_write(graph.beliefs, slot + _WRITES_AHEAD + 8 * line)
        many = start + 8 <= end and (word * _ALL_CHANGED) >> 56 > 2  # The product adds up the flags.
        done = many and beliefs.multiply_binary(graph, domain, start, zeros(8))
        for variable in range(start, start if done and not frontier else min(start + 8, end)):
            if frontier:
                if not work.changed[np.uint64(variable)]:
                    continue
                work.changed[np.uint64(variable)] = False
                wake(graph, work, variable, job.stamp + 1)
            if not done:
                beliefs.multiply_out(graph, domain, variable)


@inlined
def _visit_binary(graph: Graph, out: Graph, variable: int, job: Pass, states: Floats, at: int) -> float:
    """Do a vector's worth of variables at once, and return their move or their terms of log Z; or else NaN."""
    if job.mode == COMPARE:
        return beliefs.compare_binary(graph, out, variable, zeros(LANES), job.least)
    if graph.common_size != 2 or job.mode == CLEAR_STATES:
        return np.nan
    if job.mode == BASE:
        return beliefs.write_binary_bases(graph, variable, zeros(LANES), states)
    return (
        np.nan
        if graph.maximise
        else beliefs.write_binary_probabilities(graph, variable, zeros(LANES), states, at)
    )


@compact_helper
def _visit_variables(graph: Graph, out: Graph, work: Work, chunk: int, job: Pass, states: Floats) -> float:
    """Return the most that COMPARE finds a belief to move.

    states: the logs that BASE reads. Or it gets the probabilities from the first chunk's on, unless it is empty.
    """
    first, end, total, largest = (
        work.variable_chunks[2 * chunk],
        work.variable_chunks[2 * chunk + 1],
        0.0,
        0.0,
    )
    origin = beliefs.states_of(graph, work.variable_chunks[0])[0] if first < end else 0
    found = states if states.size else graph.scratch
    graph.work[DONE] += np.int64(graph.incoming_starts[end] - graph.incoming_starts[first]) + end - first
    for start in range(first, end if job.mode >= LOG_Z and job.mode != MULTIPLY_OUT else first, LANES):
        at = beliefs.states_of(graph, start)[0] - origin if states.size else 0
        whole = _visit_binary(graph, out, start, job, found, at) if start + LANES <= end else np.nan
        if job.mode == COMPARE:
            largest = max(largest, whole if whole == whole else 0.0)
        elif whole == whole:
            total += whole
            continue
        for variable in range(start, min(start + LANES, end)):
            at, size = beliefs.states_of(graph, variable)
            if job.mode == BASE:
                total += beliefs.write_base(graph, variable, size, states)
            elif job.mode == CLEAR_STATES:
                work.clear[variable] = beliefs.clear_state(graph, out, variable, size)
            elif job.mode == COMPARE:
                (low, high), move = beliefs.incoming_of(graph, variable), 0.0
                if whole != whole:
                    move = beliefs.compare(graph, out, variable, size, low, high, job.least)
                if work.unsettled[variable] != (move >= job.least):  # Flags never written take no memory.
                    work.unsettled[variable] = move >= job.least
                largest = max(largest, move)
            else:
                at = at - origin if states.size else 0
                best = beliefs.write_probabilities(graph, variable, size, found, at)
                if job.mode == LOG_Z:
                    total += beliefs.log_mass(graph, variable, size, best, found, at)
    work.sums[work.factor_chunks.size // 3 + chunk] = total
    if job.mode <= TRIAL or job.mode == MULTIPLY_OUT:
        if graph.maximise:
            _multiply_out(out, work, first, end, MAX_SUM, job)
        else:
            _multiply_out(out, work, first, end, WEIGHTS, job)
    return largest


@kernel
def run_steps(
    graph: Graph,
    out: Graph,
    work: Work,
    thread: int,
    mode: int,
    damping: float,
    least: float,
    stamp: int,
    steps: int,
    most_updates: int,
    settled_at: float,
    states: Floats,
) -> int:
    """Take part in up to so many steps, until one leaves a residual below `settled_at`. Return how many there were.

    If a thread does more than is ALLOWED, all return 0, and calling again goes on from there.
    """
    graph.work[DONE], finished, updates = 0, 0, 0
    for phase in range(0 if mode <= LOG_Z else 1, 2 * steps):
        step = phase >> 1
        is_unread = not (least or settled_at) and step < steps - 1  # Nothing depends on its residual.
        job = Pass(mode, damping, least, np.inf if is_unread else least, stamp + step)
        chunks = work.variable_chunks.size // 2 if phase & 1 else work.factor_chunks.size // 3
        done, made, largest = 0, 0, 0.0
        for share in range(thread, thread + work.threads):
            while True:
                chunk = team.claim(work.counters, work.threads, share % work.threads, phase, chunks)
                if chunk < 0:
                    break
                if phase & 1:
                    more, residual = 0, _visit_variables(graph, out, work, chunk, job, states)
                else:
                    more, residual = _visit_factors(graph, out, work, chunk, job, largest)
                done, made, largest = done + 1, made + more, max(largest, residual)
                if graph.work[DONE] > graph.work[ALLOWED]:
                    team.atomic_max(work.counters, team.PAUSED, 1)
        if done:
            team.atomic_add(work.results, 2 * step, made)
            team.atomic_max(work.results, 2 * step + 1, np.float64(largest).view(np.int64))
            team.atomic_add(work.counters, team.DONE, done)
        finished += chunks
        if not team.wait_until_done(work.counters, finished):
            return 0
        if phase & 1:
            updates += work.results[2 * step]
            settled = np.int64(work.results[2 * step + 1]).view(np.float64) < settled_at
            if settled or updates >= most_updates or not work.results[2 * step]:
                return step + 1
    return steps


@kernel
def wake_all(graph: Graph, work: Work, variables: Ints, stamp: int) -> None:
    """Make the factors beside these variables due in a step of the frontier."""
    for variable in variables:
        wake(graph, work, variable, stamp)
