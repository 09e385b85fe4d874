"""A large table's messages, shared among a warp, for which a round would otherwise wait on one thread.

A slice is the table at one setting of its leading variables. Each thread sums over some of the slices, and the warp
adds up what they found. All its threads then hold the same messages, and go on alike.
"""

import math
from itertools import accumulate
from operator import mul
from typing import Any

from raybp import tuning
from raybp._numba.compiling import inlined
from raybp._numba.gpu.device import WARP
from raybp._numba.gpu.threads import position, replaced, shuffle
from raybp.methods.loopy.kernels import sum_product as whole_tables
from raybp.methods.loopy.kernels.domains import plus, times, unit, zero
from raybp.methods.loopy.kernels.graph import (
    AFTER,
    BEFORE,
    CAVITIES,
    COPIED,
    FRESH,
    IN_LANES,
    PARAMETERS,
    Site,
    field,
    get,
    offsets_at,
    put,
    size_at,
)

# A GPU has no lanes. This field of a group counts its leading variables, or is 0 for no slices.
LEADING = IN_LANES
TEAM = COPIED + 1  # Of Graph.work: how many threads share the factor in hand.

# A copy, which `sum_product` below does not stand for.
_whole_table = inlined(whole_tables.sum_product.function)  # type: ignore[attr-defined]


def cut(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return how many variables lead, and the rows that a thread then needs in each section of its scratch."""
    for leading in range(1, len(shape)):
        rows = sum(accumulate(shape[leading:-1], mul))
        if math.prod(shape[:leading]) >= WARP and rows <= tuning.MOST_ROWS_FOR_GPU_SLICE:
            break
    return leading, sum(shape) + rows


def costs(shape: tuple[int, ...]) -> tuple[float, float]:
    """Return a thread's work for a table, in entries: alone, and in a warp, where it also adds up its slices."""
    entries, count = math.prod(shape), math.prod(shape[: cut(shape)[0]])
    alone, shared = (each * sum(shape) for each in tuning.GPU_STATE_COSTS)
    return alone + entries, shared + 2 * math.ceil(count / WARP) * entries / count


@inlined
def _weigh_slice(graph: Any, site: Site, leading: int, index: int, domain: int) -> float:
    """Return the leading cavities' product. Note the row of each in AFTER, and the later ones' product in BEFORE."""
    weight, at = unit(domain), offsets_at(graph, site, leading)[0]
    for place in range(leading - 1, -1, -1):
        size = size_at(graph, site, place)
        at, row, index = at - size, at - size + index % size, index // size
        put(graph, AFTER, place, float(row))
        put(graph, BEFORE, place, weight)
        weight = times(domain, weight, get(graph, CAVITIES, row, 0.0))
    return weight


@inlined
def _add_slice(
    graph: Any, site: Site, leading: int, index: int, entries: int, domain: int, sums: Any
) -> None:
    at, end = offsets_at(graph, site, leading)[0], offsets_at(graph, site, site.arity)[0]
    weight, total = _weigh_slice(graph, site, leading, index, domain), zero(domain)
    part = replaced(replaced(graph, "scratch", graph.scratch[at:]), "tables", graph.tables[index * entries :])
    rest = Site(
        site.row, site.factor, site.first, site.arity - leading, site.shape + leading, 0, site.value, 0
    )
    if rest.arity > 1:
        _whole_table(part, rest, 0.0, domain)
    for i in range(end - at):
        message = get(part, FRESH, i, 0.0) if rest.arity > 1 else get(part, PARAMETERS, i, 0.0)
        sums[at + i] = plus(domain, sums[at + i], times(domain, weight, message))
        if i < size_at(graph, rest, 0):
            total = plus(domain, total, times(domain, message, get(part, CAVITIES, i, 0.0)))
    for place in range(leading):
        row = int(get(graph, AFTER, place, 0.0))
        sums[row] = plus(domain, sums[row], times(domain, total, get(graph, BEFORE, place, 0.0)))
        total = times(domain, total, get(graph, CAVITIES, row, 0.0))


@inlined
def sum_product(graph: Any, site: Site, like: float, domain: int) -> None:
    """It stands for the CPU's helper of this name."""
    leading = field(graph, site.row, LEADING)
    if not leading:
        _whole_table(graph, site, like, domain)
        return
    states, team, count, entries = offsets_at(graph, site, site.arity)[0], graph.work[TEAM], 1, 1
    for place in range(site.arity):
        size = size_at(graph, site, place)
        count, entries = (count * size, entries) if place < leading else (count, entries * size)
    sums, member = graph.scratch[PARAMETERS * graph.section_size :], position()[0] & (team - 1)
    for row in range(states):  # Tables are read in place, so this section is free.
        sums[row] = zero(domain)
    for index in range(member, count, team):
        _add_slice(graph, site, leading, index, entries, domain, sums)
    for row in range(states):
        total, step = sums[row], team >> 1
        while step:
            total, step = plus(domain, total, shuffle(total, member ^ step)), step >> 1
        put(graph, FRESH, row, shuffle(total, 0) if team > 1 else total)
