"""Passes over a whole graph, shared among threads.

A step has two phases. Factors recompute their messages from the beliefs, and then variables multiply theirs out.
Each writes only what is its own, so the numbers do not depend on the threads.
"""

import numpy as np

from raybp._numba import team
from raybp._numba.compiling import compact_helper, inlined, kernel
from raybp._numba.lanes import prefetch, prefetch_to_write
from raybp._numba.vectors import zeros
from raybp.arrays import Floats, Ints
from raybp.methods.loopy.kernels import beliefs, checks
from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS
from raybp.methods.loopy.kernels.factors import visit_factors
from raybp.methods.loopy.kernels.graph import (
    ALLOWED,
    DONE,
    LANES,
    Graph,
)
from raybp.methods.loopy.kernels.work import (
    BASE,
    CLEAR_STATES,
    COMPARE,
    FRONTIER,
    LOG_Z,
    MULTIPLY_OUT,
    TRIAL,
    WRITES_AHEAD,
    Pass,
    Work,
    wake,
)

_VARIABLES_AHEAD, _INCOMING_AHEAD = 8, (512, 528)  # How far ahead data is fetched.
_u = np.uint64


@inlined
def _multiply_all(graph: Graph, first: int, end: int, domain: int) -> None:
    for start in range(first, end, LANES):
        for ahead in _INCOMING_AHEAD:
            prefetch(graph.incoming, np.int64(graph.incoming_starts[_u(start)]) + ahead)
        if start + LANES > end or not beliefs.multiply_binary(graph, domain, start, zeros(LANES)):
            slot, count = beliefs.slots_of(graph, start)
            for line in range(min(count, 8)):
                prefetch_to_write(graph.beliefs, slot + WRITES_AHEAD + 8 * line)
            for variable in range(start, min(start + LANES, end)):
                beliefs.multiply_out(graph, domain, variable)


@inlined
def _list_changed(work: Work, first: int, end: int, job: Pass) -> int:
    """List the variables that have changed, clear their flags, and return how many there are."""
    words, blocks, count, found = work.changed.view(np.int64), 0, 0, 0
    for word in range(first >> 3, (end + 7) >> 3):
        found |= words[_u(word)]
    for word in range(first >> 3, (end + 7) >> 3 if found else 0):
        work.lists[_u(job.due + blocks)] = word
        blocks += words[_u(word)] != 0
    for block in range(blocks):
        word = np.int64(work.lists[_u(job.due + block)])
        for variable in range(8 * word, 8 * word + 8):
            work.lists[_u(job.moved + count)] = variable
            count += work.changed[_u(variable)]
        words[_u(word)] = 0
    return count


@inlined
def _multiply_changed(graph: Graph, work: Work, first: int, end: int, domain: int, job: Pass) -> None:
    """Multiply out the variables that have changed, and make their factors due."""
    count = _list_changed(work, first, end, job)
    for i in range(-2 * _VARIABLES_AHEAD, count if count else -2 * _VARIABLES_AHEAD):
        prefetch(graph.incoming_starts, work.lists[_u(job.moved + min(i + 2 * _VARIABLES_AHEAD, count - 1))])
        if i >= -_VARIABLES_AHEAD:
            soon = np.int64(work.lists[_u(job.moved + min(i + _VARIABLES_AHEAD, count - 1))])
            prefetch(graph.incoming, beliefs.incoming_of(graph, soon)[0])
            prefetch(graph.base, beliefs.slots_of(graph, soon)[0])
        if i >= 0:
            variable = np.int64(work.lists[_u(job.moved + i)])
            wake(graph, work, variable, job.stamp + 1)
            beliefs.multiply_out(graph, domain, variable)


@inlined
def _multiply_out(graph: Graph, work: Work, first: int, end: int, domain: int, job: Pass) -> None:
    if job.mode == FRONTIER:
        _multiply_changed(graph, work, first, end, domain, job)
    else:
        _multiply_all(graph, first, end, domain)


@inlined
def _visit_binary(graph: Graph, out: Graph, variable: int, job: Pass, states: Floats, at: int) -> float:
    """Do a vector's worth of variables at once, and return their move or their terms of log Z; or else NaN."""
    if job.mode == COMPARE:
        return checks.compare_binary(graph, out, variable, zeros(LANES), job.least)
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
                work.clear[variable] = checks.clear_state(graph, out, variable, size)
            elif job.mode == COMPARE:
                (low, high), move = beliefs.incoming_of(graph, variable), 0.0
                if whole != whole:
                    move = checks.compare(graph, out, variable, size, low, high, job.least)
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
    room = work.lists.size // (2 * work.threads)
    due = 2 * room * thread
    for phase in range(0 if mode <= LOG_Z else 1, 2 * steps):
        step = phase >> 1
        is_unread = not (least or settled_at) and step < steps - 1  # Nothing depends on its residual.
        job = Pass(mode, damping, least, np.inf if is_unread else least, stamp + step, due, due + room)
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
                    more, residual = visit_factors(graph, out, work, chunk, job, largest)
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
        made, residual = work.results[2 * step], np.int64(work.results[2 * step + 1]).view(np.float64)
        is_last = residual < settled_at or updates + made >= most_updates or not made or step == steps - 1
        if is_last and (phase & 1 or made >= work.split_from):
            return step + 1
        updates += made * (phase & 1)
    return steps


@kernel
def wake_all(graph: Graph, work: Work, variables: Ints, stamp: int) -> None:
    """Make the factors beside these variables due in a step of the frontier."""
    for variable in variables:
        wake(graph, work, variable, stamp)
