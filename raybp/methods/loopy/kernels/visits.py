"""Recomputing messages one at a time, each seeing the updates before it."""

import numpy as np

from raybp._numba.compiling import compact_helper, inlined, kernel
from raybp._numba.lanes import prefetch
from raybp._numba.vectors import zeros
from raybp.arrays import Floats, Ints, ReadInts, ReadLongs
from raybp.methods.loopy.kernels.beliefs import replace_message
from raybp.methods.loopy.kernels.binary import binary_message
from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS, stored
from raybp.methods.loopy.kernels.graph import (
    BINARY_PAIR,
    DONE,
    KIND,
    RESIDUALS,
    VALUES,
    Graph,
    Site,
    exact_domain,
    field,
    offsets_at,
    site_of,
    size_at,
    slots_for,
    step_is_over,
)
from raybp.methods.loopy.kernels.updates import recompute

NEVER = np.inf  # As the least residual that is stored.
_AHEAD = 8  # Messages.
_u = np.uint64


@inlined
def residual_at(graph: Graph, position: int) -> float:
    return graph.scratch[_u(RESIDUALS * graph.section_size + position)]


@compact_helper
def _visit_any(
    graph: Graph, site: Site, low: int, high: int, damping: float, floor: float, least: float
) -> None:
    recompute(graph, site, zeros(1), low, high, damping, floor)
    at = offsets_at(graph, site, low)[1] if least < NEVER else 0
    for position in range(low, high):
        count, slot = slots_for(size_at(graph, site, position)), np.int64(graph.slots[site.first + position])
        if residual_at(graph, position) >= least:
            replace_message(
                graph, slot, count, site.value + at, graph.scratch, VALUES * graph.section_size + at
            )
        at += count


@inlined
def _visit_binary(
    graph: Graph, site: Site, position: int, damping: float, floor: float, least: float
) -> bool:
    """Return False, having done nothing, if the message needs `_visit_any`."""
    at, value, tables = _u(site.table), site.value + position, graph.tables
    table = tables[at], tables[at + _u(1 + position)], tables[at + _u(2 - position)], tables[at + _u(3)]
    belief = graph.beliefs[np.uint32(graph.slots[_u(site.first + 1 - position)])]
    back, old = graph.messages[_u(site.value + 1 - position)], graph.messages[_u(value)]
    domain = MAX_SUM if graph.maximise else WEIGHTS
    new, residual, sound = binary_message(graph, domain, table, belief, back, old, damping, floor)
    if not (sound and 0.0 < (1.0 + abs(old) if graph.maximise else old) < 2.0**360):
        return False
    graph.scratch[_u(RESIDUALS * graph.section_size + position)] = residual
    graph.scratch[_u(position)] = new  # VALUES is the first section.
    if residual >= least:
        replace_message(
            graph, np.int64(graph.slots[_u(site.first + position)]), 1, value, graph.scratch, position
        )
    return True


@inlined
def visit(graph: Graph, site: Site, low: int, high: int, damping: float, floor: float, least: float) -> None:
    """Recompute some of a factor's messages, which never depend on each other, and store those that move by `least`.

    VALUES then has the messages, and `residual_at` their residuals, of which those below `floor` may be 0.
    """
    graph.work[DONE] += 16
    if field(graph, site.row, KIND) == BINARY_PAIR and not (graph.masked.size and graph.masked[site.first]):
        while low < high and _visit_binary(graph, site, low, damping, floor, least):
            low += 1
    if low < high:
        _visit_any(graph, site, np.int64(low), np.int64(high), damping, floor, least)


@inlined
def visit_message(
    graph: Graph, site: Site, message: int, damping: float, floor: float, least: float
) -> float:
    position = message - site.first
    visit(graph, site, position, position + 1, damping, floor, least)
    return residual_at(graph, position)


@inlined
def _prefetch_for(graph: Graph, messages: ReadInts, done: int) -> None:
    """In a list that jumps about, each update would wait for memory several times."""
    if done + 2 * _AHEAD >= messages.size:
        return
    soon = np.int64(messages[_u(done + _AHEAD)])
    if graph.scattered or abs(soon - messages[_u(done)]) > 8 * _AHEAD:
        site = site_of(graph, soon)
        prefetch(graph.slots, np.int64(messages[_u(done + 2 * _AHEAD)]))
        prefetch(graph.tables, site.table)
        prefetch(graph.messages, site.value)
        for end in range(site.first, site.first + min(site.arity, 4)):
            prefetch(graph.beliefs, np.int64(graph.slots[_u(end)]))


@kernel
def visit_all(
    graph: Graph, messages: ReadInts, store: bool, damping: float, residuals: Floats, out: Floats
) -> int:
    """Recompute messages one after another, for up to a step's work. Store them if asked, or else write them to `out`
    unless that is empty. Return how many were done.
    """
    graph.work[DONE], done, written = 0, 0, 0
    while done < messages.size and not step_is_over(graph):
        _prefetch_for(graph, messages, done)
        first, count = np.int64(messages[done]), 1
        site = site_of(graph, first)
        low = first - site.first
        # If only its second message fell back, that would overwrite the first.
        is_pair = out.size and site.arity == 2
        while (
            low + count < site.arity
            and done + count < messages.size
            and messages[done + count] == first + count
            and not is_pair
        ):
            count += 1
        visit(graph, site, low, low + count, damping, 0.0, 0.0 if store else NEVER)
        for i in range(count):
            residuals[done + i] = residual_at(graph, low + i)
        if out.size:
            for at in range(offsets_at(graph, site, low)[1], offsets_at(graph, site, low + count)[1]):
                out[written], written = graph.scratch[at], written + 1
        done += count
    return done


@kernel
def store_all(graph: Graph, messages: ReadInts, values: Floats, are_logs: bool) -> None:
    """Replace messages by values that lie end to end: in the stored form, or as a log for each state."""
    at = 0
    for message in messages:
        site = site_of(graph, np.int64(message))
        size, high = size_at(graph, site, message - site.first), -np.inf
        if are_logs:
            for i in range(at, at + size):
                high = max(high, values[i])
            for i in range(at, at + slots_for(size)):
                values[i] = stored(
                    exact_domain(graph), values[i + 1] - values[i] if size == 2 else values[i] - high
                )
        value = site.value + offsets_at(graph, site, message - site.first)[1]
        replace_message(graph, np.int64(graph.slots[message]), slots_for(size), value, values, at)
        at += size if are_logs else slots_for(size)


@kernel
def stage_factors(
    scope_starts: ReadLongs, scopes: ReadInts, shards: ReadInts, last: Ints, stages: Ints
) -> None:
    """Give each factor the exchanges that must precede it for a sweep across shards to be sequential.

    last: per variable, -1 at first.
    """
    for factor in range(stages.size):
        stages[factor] = 0
        for variable in scopes[scope_starts[factor] : scope_starts[factor + 1]]:
            before, last[variable] = last[variable], factor
            if before >= 0:
                stages[factor] = max(stages[factor], stages[before] + (shards[before] != shards[factor]))
