"""Greedy elimination on the moral graph.

Each variable's fill (the weight of the edges its elimination would add) is kept up to date as edges
come and go, at the cost of the smaller degree per edge. A hub is therefore never scanned for its leaves.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.compiling import by_reference, inlined, kernel
from raybp.arrays import Flags, Floats, Ints, Longs, ReadInts, ReadLongs

DONE, PAUSED, OUT_OF_ROOM, OVER_BOUND = range(4)
# Graph.counters. PROBES are of the edge set. PROGRESS is the factors joined, and then the variables eliminated.
EDGES, _CHANGED, PROBES, PROGRESS = range(4)
_GONE = -1


class Rule(NamedTuple):
    """The variable with the least (stage, score) goes next. One that adds no edge scores least; others

    score = bias + noise * (fill / neighbours' weight ** mean_power + size_weight * log clique size).
    """

    weights: Floats
    stages: Ints
    bias: Floats
    noise: Floats
    mean_power: float
    size_weight: float


@by_reference
class Graph(NamedTuple):
    """Working memory. Edges are in a hash set and, as two halves each, in linked lists."""

    log_states: Floats
    edge_set: Longs
    first_half: Ints
    next_half: Ints
    half_target: Ints
    fill: Floats
    neighbour_weight: Floats
    log_size: Floats
    scores: Floats
    heap: Ints
    heap_position: Ints
    changed: Ints
    is_changed: Flags
    counters: Longs
    entries: Floats  # One number: those of the cliques so far.


def new_graph(log_states: Floats, most_edges: int) -> Graph:
    count = log_states.size
    return Graph(
        log_states=log_states,
        edge_set=np.empty(1 << (2 * most_edges).bit_length(), np.int64),
        first_half=np.empty(count, np.int32),
        next_half=np.empty(2 * most_edges, np.int32),
        half_target=np.empty(2 * most_edges, np.int32),
        fill=np.empty(count),
        neighbour_weight=np.empty(count),
        log_size=np.empty(count),
        scores=np.empty(count),
        heap=np.empty(count, np.int32),
        heap_position=np.empty(count, np.int32),
        changed=np.empty(count, np.int32),
        is_changed=np.empty(count, np.bool_),
        counters=np.zeros(4, np.int64),
        entries=np.zeros(1),
    )


@inlined
def _edge_slot(edge_set: Longs, a: int, b: int) -> tuple[int, int]:
    """Return an edge's key, and the slot that holds it or that is empty."""
    key = (np.int64(min(a, b)) << 32) + max(a, b)
    mask = edge_set.size - 1
    slot = np.int64((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & mask
    while edge_set[slot] != key and edge_set[slot] != 0:
        slot = (slot + 1) & mask
    return key, slot


@inlined
def _note_change(graph: Graph, variable: int) -> None:
    if not graph.is_changed[variable]:
        graph.is_changed[variable] = True
        graph.changed[graph.counters[_CHANGED]] = variable
        graph.counters[_CHANGED] += 1


@inlined
def _join_all(graph: Graph, weights: Floats, members: ReadInts) -> bool:
    """Add the missing edges among `members`. Return False when there is no room."""
    graph.counters[PROBES] += members.size**2 // 2 + 4
    for i in range(members.size):
        for j in range(i):
            a, b = members[i], members[j]
            key, slot = _edge_slot(graph.edge_set, a, b)
            if graph.edge_set[slot]:
                continue
            if 2 * graph.counters[EDGES] == graph.next_half.size:
                return False
            if graph.neighbour_weight[a] > graph.neighbour_weight[b]:
                a, b = b, a
            common, half, previous = 0.0, graph.first_half[a], -1
            while half >= 0:
                other, following = graph.half_target[half], graph.next_half[half]
                if graph.heap_position[other] != _GONE:
                    previous = half
                    graph.counters[PROBES] += 1
                    if graph.edge_set[_edge_slot(graph.edge_set, other, b)[1]]:
                        common += weights[other]
                        graph.fill[other] -= weights[a] * weights[b]
                        _note_change(graph, other)
                elif previous < 0:
                    graph.first_half[a] = following
                else:
                    graph.next_half[previous] = following
                half = following
            graph.edge_set[slot] = key
            for side in range(2):
                half = 2 * graph.counters[EDGES] + side
                graph.fill[a] += weights[b] * (graph.neighbour_weight[a] - common)
                graph.neighbour_weight[a] += weights[b]
                graph.log_size[a] += graph.log_states[b]
                graph.half_target[half], graph.next_half[half] = b, graph.first_half[a]
                graph.first_half[a] = half
                a, b = b, a
            graph.counters[EDGES] += 1
    return True


@inlined
def _goes_before(graph: Graph, stages: Ints, a: int, b: int) -> bool:
    if stages[a] != stages[b]:
        return stages[a] < stages[b]
    return graph.scores[a] < graph.scores[b] or (graph.scores[a] == graph.scores[b] and a < b)


@inlined
def _sift(graph: Graph, stages: Ints, variable: int, size: int) -> None:
    """Move a variable up or down the heap to where its score belongs."""
    at = graph.heap_position[variable]
    while True:
        to = (at - 1) >> 1
        if at == 0 or not _goes_before(graph, stages, variable, graph.heap[to]):
            to = 2 * at + 1
            if to + 1 < size and _goes_before(graph, stages, graph.heap[to + 1], graph.heap[to]):
                to += 1
            if to >= size or not _goes_before(graph, stages, graph.heap[to], variable):
                break
        graph.heap[at] = graph.heap[to]
        graph.heap_position[graph.heap[at]] = at
        graph.heap[to] = variable
        at = to
    graph.heap[at], graph.heap_position[variable] = variable, at


@inlined
def _score(graph: Graph, rule: Rule, variable: int) -> float:
    log_size = graph.log_size[variable]
    if graph.fill[variable] < 0.5:
        return -1.0 / (1.0 + log_size)
    fill = graph.fill[variable]
    if rule.mean_power:
        fill /= graph.neighbour_weight[variable] ** rule.mean_power
    return rule.bias[variable] + rule.noise[variable] * (fill + rule.size_weight * log_size)


@inlined
def eliminate_greedily(
    graph: Graph,
    rule: Rule,
    scope_starts: ReadLongs,
    scopes: ReadInts,
    bound: float,
    probes: int,
    order: Ints,
    neighbour_starts: Longs,
    neighbours: Ints,
) -> int:
    """Eliminate every variable, recording its neighbours at that moment. Start by setting the counters to 0.

    Return DONE, OUT_OF_ROOM, OVER_BOUND once the cliques' entries pass `bound`, or PAUSED once the probes pass
    `probes`. After a pause, call again to go on.
    """
    count, factors, weights, counters = order.size, scope_starts.size - 1, rule.weights, graph.counters
    if not counters[PROGRESS]:
        graph.entries[0], neighbour_starts[0] = 0.0, 0
        for slot in range(graph.edge_set.size):
            graph.edge_set[slot] = 0
        for v in range(count):
            graph.first_half[v], graph.heap_position[v], graph.is_changed[v] = -1, v, True
            graph.fill[v] = graph.neighbour_weight[v] = 0.0
            graph.log_size[v] = graph.log_states[v]
    for factor in range(counters[PROGRESS], factors):
        if counters[PROBES] > probes:
            return PAUSED
        if not _join_all(graph, weights, scopes[scope_starts[factor] : scope_starts[factor + 1]]):
            return OUT_OF_ROOM
        counters[PROGRESS] += 1
    for v in range(count if counters[PROGRESS] == factors else 0):
        graph.scores[v], graph.is_changed[v] = _score(graph, rule, v), False
        _sift(graph, rule.stages, v, v + 1)

    for step in range(counters[PROGRESS] - factors, count):
        if step and counters[PROBES] > probes:
            return PAUSED
        variable, size, end = graph.heap[0], count - step - 1, neighbour_starts[step]
        graph.heap_position[graph.heap[size]] = 0
        _sift(graph, rule.stages, graph.heap[size], size)
        graph.entries[0] += np.exp(graph.log_size[variable])
        if graph.entries[0] > bound:
            return OVER_BOUND
        half = graph.first_half[variable]
        while half >= 0:
            if graph.heap_position[graph.half_target[half]] != _GONE:
                neighbours[end] = graph.half_target[half]
                end += 1
            half = graph.next_half[half]
        order[step], neighbour_starts[step + 1] = variable, end
        members = neighbours[neighbour_starts[step] : end]
        if graph.fill[variable] > 0.5 and not _join_all(graph, weights, members):
            return OUT_OF_ROOM
        graph.heap_position[variable] = _GONE
        for other in members:
            graph.neighbour_weight[other] -= weights[variable]
            apart = graph.neighbour_weight[other] - graph.neighbour_weight[variable] + weights[other]
            graph.fill[other] -= weights[variable] * apart
            graph.log_size[other] -= graph.log_states[variable]
            _note_change(graph, other)
        for i in range(graph.counters[_CHANGED]):
            other = graph.changed[i]
            graph.is_changed[other] = False
            if other != variable:
                graph.scores[other] = _score(graph, rule, other)
                _sift(graph, rule.stages, other, size)
        counters[PROBES] += 8 * counters[_CHANGED] + 8
        counters[_CHANGED], counters[PROGRESS] = 0, factors + step + 1
    return DONE


@kernel
def eliminate(
    graph: Graph,
    rule: Rule,
    scope_starts: ReadLongs,
    scopes: ReadInts,
    bound: float,
    probes: int,
    order: Ints,
    neighbour_starts: Longs,
    neighbours: Ints,
) -> int:
    """Call `eliminate_greedily` from Python."""
    return eliminate_greedily(
        graph, rule, scope_starts, scopes, bound, probes, order, neighbour_starts, neighbours
    )
