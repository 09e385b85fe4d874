"""The arithmetic of one factor's messages on a graph with loops.

The state is each factor-to-variable message and, per variable, their product. What a variable tells a
factor (its cavity) is base * product / message, where the base holds unary factors, evidence and all that
other shards contribute. A message to a binary variable is one number: p(1) / p(0), or its log.

A shard works in weights only when its tables are pairwise and positive and a bound proves that no product
can underflow. Otherwise it works in logs, and counts each state's zeros apart so that they divide out.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import LINEAR_RANGE, fill, log_add
from raybp._numba.compat import by_reference
from raybp._numba.compiling import helper, inlined, view
from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.methods.loopy.kernels.kinds import (
    CALLBACK,
    DISTANCE,
    PARITY,
    TABLE,
    automaton_messages,
    call_back,
    distance_message,
    parity_messages,
)

# A row of Graph.groups. SHAPE is where the group's positions start in `shapes` and `offsets`. PROGRAM is where
# an automaton starts in `programs`, or a callback's results in `prepared`. WORK is the cost of one message.
ARITY, SHAPE, TABLE_START, TABLE_SIZE, TABLE_STEP, VALUE_START, VALUE_STEP = range(7)
HOLDS_LOGS, KIND, PROGRAM, WORK, GROUP_FIELDS = range(7, 12)


@by_reference
class Graph(NamedTuple):
    """Messages are numbered by group, then factor, then position in the factor's scope."""

    linear: bool
    binary: bool  # Linear, with two states everywhere and nothing masked.
    maximise: bool
    log_bound: float  # No true log-ratio passes this. Finite messages saturate at it.
    message_starts: Longs
    groups: Longs
    log_ranges: Floats  # Per group.
    shapes: Ints
    offsets: Ints  # Of each position's message among a factor's values.
    tables: Floats  # Or a kind's parameters.
    programs: Ints
    callback: int
    prepared: Floats
    targets: Ints
    masked: Flags  # Per message, or empty.
    decided: Ints  # Per variable while decoding, or empty.
    state_starts: Longs
    messages: Floats  # From factors to variables.
    base: Floats
    product: Floats
    zeros: Ints
    next_product: Floats
    next_zeros: Ints
    beliefs: Floats  # During a TRIAL: normalised, as they were before it.
    work: Longs  # Done in this step, and allowed in one.
    scratch: Floats  # SCRATCH_ROWS equal rows.


CAVITIES, WEIGHTS, FRESH, OLD, BEFORE, AFTER, RESIDUALS, SCRATCH_ROWS = range(8)


@view
def scratch_row(graph: Graph, row: int) -> Floats:
    width = graph.scratch.size // SCRATCH_ROWS
    return graph.scratch[row * width : (row + 1) * width]


@inlined
def step_is_over(graph: Graph) -> bool:
    """Whether the kernel has done a step's work, and should return. It sets work[0] to 0 when it starts."""
    return graph.work[0] > graph.work[1]


@inlined
def group_of(graph: Graph, message: int) -> int:
    low, high = 0, graph.message_starts.size - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if graph.message_starts[middle] <= message:
            low = middle
        else:
            high = middle
    return low


class Site(NamedTuple):
    """Where one factor's data lie."""

    group: int
    first: int  # Its first message.
    arity: int
    shape: int
    table: int
    value: int


@inlined
def site_in(graph: Graph, group: int, factor: int) -> Site:
    at = group * GROUP_FIELDS
    arity = graph.groups[at + ARITY]
    return Site(
        group,
        graph.message_starts[group] + factor * arity,
        arity,
        graph.groups[at + SHAPE],
        graph.groups[at + TABLE_START] + factor * graph.groups[at + TABLE_STEP],
        graph.groups[at + VALUE_START] + factor * graph.groups[at + VALUE_STEP],
    )


@inlined
def site_of(graph: Graph, message: int) -> Site:
    group = group_of(graph, message)
    arity, within = graph.groups[group * GROUP_FIELDS + ARITY], message - graph.message_starts[group]
    return site_in(graph, group, within >> 1 if arity == 2 else within // arity)


@inlined
def stored(graph: Graph, at: int, size: int, state: int) -> float:
    """Return one entry of the message at messages[at]."""
    if size != 2:
        return graph.messages[at + state]
    odds = graph.messages[at]
    if graph.linear:
        return odds if state else 1.0
    if odds == np.inf:
        return 0.0 if state else -np.inf
    return odds if state else 0.0


@inlined
def multiply_into(linear: bool, product: Floats, zeros: Ints, at: int, entry: float, sign: int) -> None:
    """Multiply a message's entry into a product, or with sign -1 divide it out."""
    if linear:
        product[at] = product[at] * entry if sign > 0 else product[at] / entry
    elif entry == -np.inf:
        zeros[at] += sign
    else:
        product[at] += sign * entry


@inlined
def variable_to_factor(graph: Graph, site: Site) -> tuple[float, float, float, int]:
    """Write the messages from a factor's variables to it, end to end, into CAVITIES.

    message(x) = base(x) * product(x) / the factor's own message(x). In logs, each peaks at 0.
    Return their total and widest ranges, the log scale taken out, and their length.
    """
    cavities, at, log_range, widest, log_scale = scratch_row(graph, CAVITIES), 0, 0.0, 0.0, 0.0
    for position in range(site.arity):
        variable, size = graph.targets[site.first + position], graph.shapes[site.shape + position]
        start, value = graph.state_starts[variable], site.value + graph.offsets[site.shape + position]
        high, low = -np.inf, np.inf
        for state in range(size):
            own = stored(graph, value, size, state)
            if graph.linear:
                cavities[at + state] = graph.base[start + state] * (graph.product[start + state] / own)
                continue
            entry = -np.inf
            if graph.decided.size and graph.decided[variable] >= 0:
                entry = 0.0 if graph.decided[variable] == state else entry
            elif graph.zeros[start + state] == (own == -np.inf):
                others = graph.product[start + state] - (own if own > -np.inf else 0.0)
                entry = graph.base[start + state] + others
            cavities[at + state] = entry
            if entry > -np.inf:
                high, low = max(high, entry), min(low, entry)
        if high > -np.inf:
            for state in range(size):
                cavities[at + state] -= high
            log_range, widest, log_scale = log_range + high - low, max(widest, high - low), log_scale + high
        at += size
    return log_range, widest, log_scale, at


@inlined
def _outer(sizes: Ints, vectors: Floats, logarithmic: bool, out: Floats) -> int:
    """Write the outer product of vectors laid end to end, and return its size."""
    out[0], count, at = 0.0 if logarithmic else 1.0, 1, 0
    for size in sizes:
        for i in range(count - 1, -1, -1):
            entry = out[i]
            for state in range(size):
                term = vectors[at + state]
                out[i * size + state] = entry + term if logarithmic else entry * term
        count, at = count * size, at + size
    return count


@inlined
def sum_product(table: Floats, before: Floats, after: Floats, out: Floats) -> None:
    """out[s] = sum over a and b of before[a] * table[a, s, b] * after[b]."""
    fill(out, 0.0)
    for a in range(before.size):
        weight, block = before[a], table[a * out.size * after.size :]
        if weight == 0.0:
            continue
        if after.size == 1:
            weight *= after[0]
            for s in range(out.size):
                out[s] += weight * block[s]
            continue
        for s in range(out.size):
            row, result = block[s * after.size :], 0.0
            for b in range(after.size):
                result += row[b] * after[b]
            out[s] += weight * result


@inlined
def log_sum_product(table: Floats, before: Floats, after: Floats, holds_logs: bool, out: Floats) -> None:
    """`sum_product` on logs. The table may hold logs or weights."""
    fill(out, -np.inf)
    for a in range(before.size):
        for s in range(out.size if before[a] > -np.inf else 0):
            row, result = table[(a * out.size + s) * after.size :], -np.inf
            for b in range(after.size):
                if holds_logs or row[b] > 0.0:
                    result = log_add(result, after[b] + (row[b] if holds_logs else np.log(row[b])))
            out[s] = log_add(out[s], before[a] + result)


@inlined
def max_sum(table: Floats, before: Floats, after: Floats, out: Floats) -> None:
    """out[s] = max over a and b of before[a] + table[a, s, b] + after[b], all logs."""
    fill(out, -np.inf)
    for a in range(before.size):
        for s in range(out.size if before[a] > -np.inf else 0):
            row, result = table[(a * out.size + s) * after.size :], -np.inf
            for b in range(after.size):
                result = max(result, row[b] + after[b])
            out[s] = max(out[s], before[a] + result)


@helper
def _kind_messages(
    graph: Graph, site: Site, kind: int, vectors: Floats, logarithmic: bool, size: int
) -> None:
    """Write all of a kind's messages into FRESH. `size` is the states of all its variables together."""
    parameters, fresh = graph.tables[site.table :], scratch_row(graph, FRESH)
    before, after = scratch_row(graph, BEFORE), scratch_row(graph, AFTER)
    program = graph.groups[site.group * GROUP_FIELDS + PROGRAM]
    factor = (site.first - graph.message_starts[site.group]) // site.arity
    if kind == DISTANCE:
        half = size // 2
        for at in range(0, size, half):
            source, out = vectors[half - at : size - at], fresh[at : at + half]
            distance_message(parameters, source, graph.maximise, logarithmic, before, out)
    elif kind == PARITY and not logarithmic:
        parity_messages(parameters[1] == 0.0, vectors[:size], fresh)
    elif kind != CALLBACK:
        shape = graph.shapes[site.shape : site.shape + site.arity]
        automaton_messages(
            graph.programs[program:], parameters, shape, vectors, graph.maximise, before, after, fresh
        )
    elif graph.prepared.size:
        for i in range(size):
            fresh[i] = graph.prepared[program + factor * size + i]
    else:
        call_back(graph.callback, site.group, factor)


@helper
def factor_to_variable(graph: Graph, site: Site, low: int, high: int) -> float:
    """Write a factor's raw messages to its positions low to high - 1 into FRESH, laid out like the cavities.

    message(x) = the sum or maximum, over the other variables, of the factor times their messages to it.
    Return the log scale taken out of the cavities.
    """
    total_range, widest, log_scale, states = variable_to_factor(graph, site)
    vectors, fresh = scratch_row(graph, CAVITIES), scratch_row(graph, FRESH)
    if graph.masked.size and graph.masked[site.first]:
        fill(fresh[:states], 1.0 if graph.linear else 0.0)
        return log_scale
    kind = graph.groups[site.group * GROUP_FIELDS + KIND]
    graph.work[0] += graph.groups[site.group * GROUP_FIELDS + WORK] * (high - low if kind == TABLE else 1)
    holds_logs = graph.groups[site.group * GROUP_FIELDS + HOLDS_LOGS] != 0
    log_range = (total_range if kind == TABLE else widest) + graph.log_ranges[site.group]
    logarithmic = holds_logs or log_range > LINEAR_RANGE
    if not (graph.linear or logarithmic):
        cavities, vectors = vectors, scratch_row(graph, WEIGHTS)
        for i in range(states):
            vectors[i] = np.exp(cavities[i]) if cavities[i] else 1.0
    if kind != TABLE:
        _kind_messages(graph, site, kind, vectors, logarithmic, states)
        return log_scale
    before, after = scratch_row(graph, BEFORE), scratch_row(graph, AFTER)
    shape, table, at = graph.shapes[site.shape : site.shape + site.arity], graph.tables[site.table :], 0
    for position in range(high):
        size = shape[position]
        if position >= low:
            out = fresh[at : at + size]
            left = _outer(shape[:position], vectors, logarithmic, before)
            right = _outer(shape[position + 1 :], vectors[at + size :], logarithmic, after)
            if graph.maximise:
                max_sum(table, before[:left], after[:right], out)
            elif logarithmic:
                log_sum_product(table, before[:left], after[:right], holds_logs, out)
            else:
                sum_product(table, before[:left], after[:right], out)
            if not (graph.linear or logarithmic):
                for state in range(size):
                    out[state] = np.log(out[state])
        at += size
    return log_scale
