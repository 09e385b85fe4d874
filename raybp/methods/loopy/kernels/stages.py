"""Updating a list of messages on several threads, with the result of updating them one after another.

Updates whose factors share no variable commute. The list is therefore dealt into stages, each with a bin for every
thread, so that an update follows all that it depends on: in an earlier stage, or earlier in its own bin.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba import team
from raybp._numba.addresses import call_kernel
from raybp._numba.compiling import by_reference, inlined, kernel
from raybp._numba.lanes import prefetch
from raybp.arrays import Floats, Ints, Longs, ReadInts
from raybp.methods.loopy.kernels.graph import ALLOWED, WORK, Graph, field, site_of

_AHEAD = 32  # Messages.
_MEETINGS_PER_BIN = 6  # Threads can meet so often in the time of a full bin.
_u = np.uint32


@by_reference
class Stages(NamedTuple):
    """Bins are numbered by stage and then by thread."""

    shift: int  # A stage has 2**shift bins.
    room: int  # The work after which a bin is full.
    origin: int  # Of the bin numbers in `last`, so that earlier lists need no clearing.
    last: Ints  # Per variable: the bin of the last update beside it.
    loads: Ints  # Per bin: its work,
    skips: Ints  # how many bins on the next with room may be,
    starts: Ints  # and where its messages start in `dealt`.
    bins: Ints  # Per message of the list.
    dealt: Ints


@inlined
def _bin_with_room(stages: Stages, first: int) -> int:
    at = first
    while stages.skips[_u(at)]:
        at += stages.skips[_u(at)]
    stages.skips[_u(first)] = at - first
    return at


@kernel
def deal(graph: Graph, messages: ReadInts, stages: Stages) -> tuple[int, int, float]:
    """Deal a step's work for each bin of a stage. Return the messages, the stages, and the work per unit of time."""
    shift, origin, done, used, total, earliest = stages.shift, stages.origin, 0, 0, 0, 0
    while done < messages.size and total <= graph.work[ALLOWED] << shift:
        soon = np.int64(messages[_u(min(done + _AHEAD, messages.size - 1))])
        prefetch(graph.targets, np.int64(messages[_u(min(done + 2 * _AHEAD, messages.size - 1))]))
        for end in (soon, min(soon ^ 1, graph.targets.size - 1)):  # Most factors are pairs.
            prefetch(stages.last, np.int64(graph.targets[_u(end)]))
        site, count = site_of(graph, np.int64(messages[_u(done)])), 1
        while (
            done + count < messages.size
            and site.first <= messages[_u(done + count)] < site.first + site.arity
        ):
            count += 1
        latest, clashes = -1, False
        for end in range(site.first, site.first + site.arity):
            before = max(stages.last[_u(graph.targets[_u(end)])] - origin, -1)
            is_beside = before >> shift == latest >> shift
            clashes = (clashes | (before != latest)) if is_beside else clashes & (before < latest)
            latest = max(latest, before)
        if latest < 0 or clashes or stages.skips[_u(latest)]:
            earliest = _bin_with_room(stages, earliest)
            latest = _bin_with_room(stages, max(earliest, (latest >> shift) + 1 << shift))
        if latest + (2 << shift) >= stages.loads.size:
            break
        for end in range(site.first, site.first + site.arity):
            stages.last[_u(graph.targets[_u(end)])] = origin + latest
        for at in range(done, done + count):
            stages.bins[_u(at)] = latest
        work = min(field(graph, site.row, WORK) * ((count - 1) // site.arity + 1), 2**30)
        stages.loads[_u(latest)] += work
        stages.starts[_u(latest + 2)] += count
        stages.skips[_u(latest)] = stages.loads[_u(latest)] >= stages.room
        done, used, total = done + count, max(used, (latest >> shift) + 1), total + work
    longest = 0
    for stage in range(used):
        most = 0
        for at in range(stage << shift, stage + 1 << shift):
            most = max(most, stages.loads[at])
            stages.starts[at + 2] += stages.starts[at + 1]
        longest += most + stages.room // _MEETINGS_PER_BIN
    for at in range(done):
        own = _u(stages.bins[_u(at)] + 1)
        stages.dealt[_u(stages.starts[own])] = messages[_u(at)]
        stages.starts[own] += 1
    return done, used, total / max(longest, 1)


@inlined
def _visit_bin(visit_all: int, graph: Graph, messages: ReadInts, damping: float, residuals: Floats) -> float:
    done, largest = np.int64(0), 0.0
    while done < messages.size:
        done += call_kernel(
            visit_all, (graph, messages[done:], np.bool_(1), damping, residuals[done:], residuals[:0])
        )
    for at in range(done):
        largest = max(largest, residuals[_u(at)])
    return largest


@kernel
def visit_stages(
    visit_all: int,
    graph: Graph,
    dealt: ReadInts,
    starts: ReadInts,
    bins: int,
    counters: Longs,
    threads: int,
    thread: int,
    damping: float,
    residuals: Floats,
) -> float:
    """Take part in the stages, which have so many bins each. Return the largest residual.

    visit_all: the address of that kernel. residuals: this thread's own room for those of a bin.
    """
    largest = 0.0
    for stage in range((starts.size - 1) // bins):
        done = 0
        for share in range(thread, thread + threads):
            while True:
                own = team.claim(counters, threads, share % threads, stage, bins)
                if own < 0:
                    break
                first, end = starts[stage * bins + own], starts[stage * bins + own + 1]
                largest = max(largest, _visit_bin(visit_all, graph, dealt[first:end], damping, residuals))
                done += 1
        team.atomic_add(counters, team.DONE, done)
        team.wait_until_done(counters, (stage + 1) * bins)
    return largest
