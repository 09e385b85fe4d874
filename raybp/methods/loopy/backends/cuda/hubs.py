"""The product of a hub's messages, as a tree of fixed shape whose nodes threads share.

A hub's messages are cut into segments. Each slot of a segment keeps the three numbers of `log_product_in` in
Graph.partials, from Graph.hub_starts[variable] on. Each level adds FAN_IN nodes into the first of them, until FEW
are left, for one thread to finish.
"""

from typing import Any

import numpy as np

from raybp._numba.compiling import inlined
from raybp.arrays import Ints, Longs, spans, starts_of
from raybp.methods.loopy.kernels.beliefs import (
    incoming_of,
    log_product_in,
    slots_of,
)

SEGMENT, FAN_IN, FEW, NUMBERS = 16, 32, 4, 3


def lay_out(degrees: Longs, slot_counts: Longs) -> tuple[Ints, np.ndarray, list[Ints]]:
    """Return the hubs; Graph.hub_starts; and for each level from the leaves, each node's variable, segment and slot."""
    hubs = every = np.flatnonzero(degrees > SEGMENT).astype(np.int32)
    if not hubs.size:
        return every, np.zeros(1, np.uint32), []
    all_segments = np.where(degrees > SEGMENT, -(-degrees // SEGMENT), 0)
    levels, stride = list[Ints](), 1
    while hubs.size:
        sizes = -(-all_segments[hubs] // stride) * slot_counts[hubs]
        variables = np.repeat(hubs, sizes)
        nodes, offsets = np.divmod(spans(np.zeros_like(sizes), sizes), slot_counts[variables])
        levels.append(np.stack([variables, nodes * stride, offsets], axis=1).astype(np.int32).ravel())
        hubs, stride = hubs[all_segments[hubs] > stride * FEW], stride * FAN_IN
    return every, starts_of(all_segments * slot_counts).astype(np.uint32), levels


@inlined
def is_hub(graph: Any, variable: int) -> bool:
    first, end = incoming_of(graph, variable)
    return end - first > SEGMENT


@inlined
def segment_of(graph: Any, variable: int, segment: int) -> tuple[int, int]:
    first, end = incoming_of(graph, variable)
    return first + segment * SEGMENT, min(first + (segment + 1) * SEGMENT, end)


@inlined
def _segment_count(graph: Any, variable: int) -> int:
    first, end = incoming_of(graph, variable)
    return (end - first + SEGMENT - 1) // SEGMENT


@inlined
def _place(graph: Any, variable: int, segment: int, offset: int) -> int:
    return NUMBERS * (np.int64(graph.hub_starts[variable]) + segment * slots_of(graph, variable)[1] + offset)


@inlined
def _add_nodes(graph: Any, variable: int, offset: int, first: int, stride: int) -> tuple[float, float, float]:
    at, step = _place(graph, variable, first, offset), NUMBERS * stride * slots_of(graph, variable)[1]
    a = b = c = 0.0
    for _ in range(first, min(first + stride * FAN_IN, _segment_count(graph, variable)), stride):
        a, b, c, at = (
            a + graph.partials[at],
            b + graph.partials[at + 1],
            c + graph.partials[at + 2],
            at + step,
        )
    return a, b, c


@inlined
def _total(graph: Any, variable: int, offset: int) -> tuple[float, float, float]:
    stride = 1
    while _segment_count(graph, variable) > stride * FEW:
        stride *= FAN_IN
    return _add_nodes(graph, variable, offset, 0, stride)


@inlined
def write_node(graph: Any, variable: int, segment: int, offset: int, stride: int) -> None:
    """Multiply out a segment if `stride` is 0, and else add up nodes that lie so far apart."""
    if stride:
        finite, infinite, zeros = _add_nodes(graph, variable, offset, segment, stride)
    else:
        (first, end), unit = segment_of(graph, variable, segment), 0.0 if graph.maximise else 1.0
        base = unit if segment else graph.base[slots_of(graph, variable)[0] + offset]
        finite, infinite, count = log_product_in(graph, base, first, end, offset)
        zeros = float(count)
    at = _place(graph, variable, segment, offset)
    graph.partials[at], graph.partials[at + 1], graph.partials[at + 2] = finite, infinite, zeros


@inlined
def log_product(graph: Any, variable: int, offset: int) -> tuple[float, float, int]:
    if is_hub(graph, variable):
        finite, infinite, zeros = _total(graph, variable, offset)
        return finite, infinite, int(zeros)
    first, end = incoming_of(graph, variable)
    return log_product_in(graph, graph.base[slots_of(graph, variable)[0] + offset], first, end, offset)
