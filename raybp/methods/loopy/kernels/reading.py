"""Reading messages and cavities out as logs, and decoding an assignment from them."""

import numpy as np

from raybp._numba.compiling import helper, inlined, kernel
from raybp._numba.lanes import prefetch
from raybp._numba.vectors import filled, zeros
from raybp.arrays import Flags, Floats, ReadInts, ReadLongs
from raybp.methods.loopy.kernels.beliefs import incoming_of, slots_of, state_log, states_of
from raybp.methods.loopy.kernels.domains import MAX_SUM
from raybp.methods.loopy.kernels.graph import (
    CAVITIES,
    DONE,
    FRESH,
    KIND,
    OLD,
    TABLE,
    TABLE_STEP,
    Graph,
    Site,
    exact_domain,
    field,
    offsets_at,
    put,
    site_in,
    site_of,
    size_at,
    step_is_over,
)
from raybp.methods.loopy.kernels.sum_product import factor_to_variable, variable_to_factor

_AHEAD, _MOST_FETCHED = 4, 32


@helper
def _cavities(graph: Graph, site: Site) -> None:
    variable_to_factor(graph, site, zeros(1), exact_domain(graph))


@kernel
def read_messages(graph: Graph, messages: ReadInts, to_factor: bool, out: Floats) -> None:
    """Write the logs of the given messages end to end, or of those that go the other way along their edges."""
    written, section = 0, (CAVITIES if to_factor else OLD) * graph.section_size
    for message in messages:
        site = site_of(graph, np.int64(message))
        _cavities(graph, site)
        at = section + offsets_at(graph, site, message - site.first)[0]
        for state in range(size_at(graph, site, message - site.first)):
            out[written], written = graph.scratch[at + state], written + 1


@kernel
def read_beliefs(graph: Graph, variables: ReadLongs, out: Floats) -> None:
    """Write the logs of these variables' beliefs end to end."""
    written = 0
    for variable in variables:
        slot, size = slots_of(graph, variable)[0], states_of(graph, variable)[1]
        for state in range(size):
            out[written], written = (
                state_log(exact_domain(graph), graph.beliefs, slot, size, state),
                written + 1,
            )


@kernel
def read_cavities(graph: Graph, group: int, factor: int, out: Floats) -> None:
    """Write the log cavities of a group's factors, from this one on, end to end."""
    site = site_in(graph, group, factor)
    size = offsets_at(graph, site, site.arity)[0]
    for row in range(out.size // size):
        _cavities(graph, site_in(graph, group, factor + row))
        for i in range(size):
            out[row * size + i] = graph.scratch[CAVITIES * graph.section_size + i]


@inlined
def decided_at(graph: Graph, message: int) -> int:
    """Return the state of a message's variable, or -1 if it is still to be decided."""
    return graph.decided[graph.targets[message]]


@helper
def _message_given_decided(graph: Graph, site: Site, position: int) -> int:
    """Compute a factor's messages as if its decided variables were observed. Return where one lies in scratch."""
    one, at = zeros(1), 0
    variable_to_factor(graph, site, one, MAX_SUM)
    for other in range(site.arity):
        decided, size = decided_at(graph, site.first + other), size_at(graph, site, other)
        for state in range(size if decided >= 0 else 0):
            put(graph, CAVITIES, at + state, filled(one, 0.0 if state == decided else -np.inf))
        at += size
    factor_to_variable(graph, site, one, MAX_SUM)
    return FRESH * graph.section_size + offsets_at(graph, site, position)[0]


@inlined
def add_given_decided(graph: Graph, site: Site, position: int, scores: Floats) -> bool:
    """Add a message, as if its factor's decided variables were observed, to `scores`. Return False if it has none."""
    size, known = size_at(graph, site, position), 0
    for end in range(site.first, site.first + site.arity):
        known += decided_at(graph, end) >= 0
    graph.work[DONE] += 16 + site.arity
    masked = graph.masked.size > 0 and graph.masked[site.first] > 0.0
    if known == site.arity - 1 and field(graph, site.row, KIND) <= TABLE and not masked:
        at = step = 0
        for other in range(site.arity):
            at = at * size_at(graph, site, other) + max(decided_at(graph, site.first + other), 0)
            step = 1 if other == position else step * size_at(graph, site, other)
        for state in range(size):
            scores[state] += graph.tables[site.table + at + state * step]
    elif known:
        at = _message_given_decided(graph, site, position)
        for state in range(size):
            scores[state] += graph.scratch[at + state]
    return known > 0


@inlined
def _prefetch_for(graph: Graph, order: ReadInts, message_starts: ReadLongs, messages: ReadInts) -> None:
    """The order jumps about in memory. Fetch for the coming variables, in three stages that build on each other."""
    far, middle, near = order[3 * _AHEAD], order[2 * _AHEAD], order[_AHEAD]
    prefetch(message_starts, far)
    if not graph.common_size:
        prefetch(graph.state_starts, far)
        prefetch(graph.slot_starts, far)
    prefetch(graph.incoming_starts, far)
    prefetch(messages, message_starts[middle])
    prefetch(graph.incoming, incoming_of(graph, middle)[0])
    prefetch(graph.base, slots_of(graph, middle)[0])
    for i in range(message_starts[near], min(message_starts[near + 1], message_starts[near] + 16)):
        site = site_of(graph, np.int64(messages[i]))
        prefetch(graph.targets, site.first)
        for entry in range(1, min(field(graph, site.row, TABLE_STEP), _MOST_FETCHED) + 4, 8):
            prefetch(graph.tables, site.table + entry)
        prefetch(graph.messages, site.value + 1)


@helper
def _doubt_around(
    graph: Graph, variable: int, message_starts: ReadLongs, messages: ReadInts, doubted: Flags
) -> None:
    for i in range(message_starts[variable], message_starts[variable + 1]):
        site = site_of(graph, np.int64(messages[i]))
        for end in range(site.first, site.first + site.arity):
            doubted[graph.targets[end]] = True


@kernel
def doubt_around(
    graph: Graph, variables: ReadInts, message_starts: ReadLongs, messages: ReadInts, doubted: Flags
) -> None:
    for variable in variables:
        _doubt_around(graph, np.int64(variable), message_starts, messages, doubted)


@kernel
def decode(
    graph: Graph,
    order: ReadInts,
    message_starts: ReadLongs,
    messages: ReadInts,
    clear: ReadInts,
    doubted: Flags,
    alone: bool,
    scores: Floats,
) -> int:
    """Give each variable in turn its best state after max-sum, given those decided before it unless `alone`.

    A clear state is sure to be the best, unless it is doubted because a neighbour has no such state or took another.
    Return how many were decided in a step's work.
    """
    graph.work[DONE] = 0
    for done, variable in enumerate(order):
        if step_is_over(graph):
            return done
        if clear[variable] >= 0 and not doubted[variable]:
            graph.decided[variable] = clear[variable]
            continue
        if done + 3 * _AHEAD < order.size and not alone:
            _prefetch_for(graph, order[done:], message_starts, messages)
        size = states_of(graph, variable)[1]
        for state in range(size):
            scores[state] = state_log(
                MAX_SUM, graph.beliefs if alone else graph.base, slots_of(graph, variable)[0], size, state
            )
        low, high = (0, 0) if alone else (message_starts[variable], message_starts[variable + 1])
        for i in range(low, high):
            site = site_of(graph, np.int64(messages[i]))
            if not add_given_decided(graph, site, messages[i] - site.first, scores):
                at = graph.incoming[graph.incoming_starts[variable] + i - low]
                for state in range(size):
                    scores[state] += state_log(MAX_SUM, graph.messages, np.int64(at), size, state)
        first, end = incoming_of(graph, variable)
        for i in range(first + high - low, 0 if alone else end):
            for state in range(size):  # What other shards have sent.
                scores[state] += state_log(MAX_SUM, graph.messages, np.int64(graph.incoming[i]), size, state)
        best = 0
        for state in range(size):
            best = state if scores[state] > scores[best] else best
        graph.decided[variable] = best
        if best != clear[variable] and not alone:
            _doubt_around(graph, np.int64(variable), message_starts, messages, doubted)
    return order.size
