"""The arithmetic of one factor's messages on a graph with loops.

The state is each factor-to-variable message and, per variable, their product. What a variable tells a
factor (its cavity) is base * product / message, where the base holds unary factors, evidence and all that
other shards contribute. A message to a binary variable is one number: p(1) / p(0), or its log.

A shard works in weights only when its tables are pairwise and positive and a bound proves that no product
can underflow. Otherwise it works in logs, and counts each state's zeros apart so that they divide out.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import LINEAR_RANGE, fill, log_add, total
from raybp._numba.compat import by_reference
from raybp._numba.compiling import helper, inlined, view
from raybp._numba.vectors import quick_exp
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

# What a visit does with a recomputed message.
PEEK = 0  # Nothing.
UPDATE = 1  # Store it and correct the variable's product at once.
SYNCHRONOUS = 2  # Store it and multiply it into the next products.
TRIAL = 3  # Multiply it, undamped, into the next products.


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
def binary_update(off: float, on: float, old: float, damping: float) -> tuple[float, float]:
    """Return a binary message's damped odds and its residual, given its fresh weights and its old odds."""
    fresh_share, old_share = (1.0 - damping) * (1.0 + old), damping * (on + off)
    new = (fresh_share * on + old_share * old) / (fresh_share * off + old_share)
    return new, 2.0 * abs(on - old * off) / ((on + off) * (1.0 + old))


@inlined
def _visit_binary(graph: Graph, site: Site, position: int, mode: int, damping: float, least: float) -> float:
    message, table = site.first + position, site.table
    source, target = 2 * graph.targets[message ^ 1], 2 * graph.targets[message] + 1
    low = graph.base[source] * graph.messages[message ^ 1]
    high = graph.base[source + 1] * graph.product[source + 1]
    off = low * graph.tables[table] + high * graph.tables[table + 1 + position]
    on = low * graph.tables[table + 2 - position] + high * graph.tables[table + 3]
    old = graph.messages[message]
    new, residual = binary_update(off, on, old, damping)
    if mode == UPDATE and residual >= least:
        graph.messages[message] = new
        graph.product[target] *= new / old
    elif mode == TRIAL:
        graph.next_product[target] *= on / off
        # A message that changes by a ratio within `least` of 1 miscalibrates by less than that.
        if abs(on - off * old) >= least * off * old and min(graph.base[target - 1], graph.base[target]) > 0.0:
            ratio, before_on = on / (off * old), graph.beliefs[target]
            mass = graph.beliefs[target - 1] + before_on * ratio
            moved, rise = 2.0 * before_on * abs(ratio / mass - 1.0), max(ratio, 1.0) / mass - 1.0
            scratch_row(graph, RESIDUALS)[2 + position] = max(moved, rise * rise)
        else:
            scratch_row(graph, RESIDUALS)[2 + position] = 0.0
    return residual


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


@inlined
def normalise(entries: Floats, linear: bool, log_bound: float, quick: bool, probabilities: Floats) -> float:
    """Make weights sum to 1, or logs peak at 0 and saturate. Write probabilities; return the logs' mass.

    `quick` probabilities are good enough for a residual, but have no exact zeros.
    """
    if not linear:
        high = -np.inf
        for state in range(entries.size):
            high = max(high, entries[state])
        if high == -np.inf:
            fill(probabilities, 0.0)
            return 0.0
        for state in range(entries.size):
            entry = entries[state]
            entries[state] = max(entry - high, -log_bound) if entry > -np.inf else entry
    for state in range(entries.size):
        entry = entries[state]
        probabilities[state] = entry if linear else quick_exp(entry) if quick else np.exp(entry)
    mass = total(probabilities)
    for state in range(entries.size):
        probabilities[state] /= mass
        if linear:
            entries[state] = probabilities[state]
    return mass


@inlined
def _damp(
    graph: Graph, fresh: Floats, old: Floats, fresh_mass: float, old_mass: float, damping: float
) -> None:
    """Mix probabilities in sum-product and logs in max-sum. A recomputed zero stays a zero."""
    if graph.linear:
        for state in range(fresh.size):
            fresh[state] = (1.0 - damping) * fresh[state] + damping * old[state]
        return
    shift = 0.0 if graph.maximise else np.log(damping * fresh_mass / ((1.0 - damping) * old_mass))
    for state in range(fresh.size):
        if fresh[state] > -np.inf and old[state] > -np.inf:
            if graph.maximise:
                fresh[state] = (1.0 - damping) * fresh[state] + damping * old[state]
            else:
                fresh[state] = log_add(fresh[state], old[state] + shift)


@inlined
def _miscalibration(graph: Graph, fresh: Floats, old: Floats, start: int) -> float:
    """Compare a variable's belief b with b', its factor's marginal: b' = b * fresh / old, normalised.

    Return the larger of their L1 distance and the square of max(b' / b) - 1. If no b' is much above its b,
    the beliefs on a part without loops are right. That holds however small the entries are, where strong
    news could otherwise hide; and entries that only fall, as they do for ever around some loops, pass.
    """
    ratios, top = scratch_row(graph, BEFORE), -np.inf
    for state in range(fresh.size):
        if graph.linear:
            ratios[state] = fresh[state] / old[state] if graph.base[start + state] > 0.0 else 0.0
        else:
            possible = graph.base[start + state] > -np.inf and graph.zeros[start + state] == 0
            ratios[state] = fresh[state] - old[state] if possible else -np.inf
        top = max(top, ratios[state])
    if top == -np.inf:
        return 0.0  # No state is possible, which the beliefs report.
    mass = moved = 0.0
    for state in range(fresh.size):
        ratios[state] = ratios[state] / top if graph.linear else quick_exp(ratios[state] - top)
        mass += graph.beliefs[start + state] * ratios[state]
    mass = max(mass, 1e-100)
    for state in range(fresh.size):
        moved += graph.beliefs[start + state] * abs(ratios[state] / mass - 1.0)
    return max(moved, (1.0 / mass - 1.0) ** 2)


@helper
def _visit_any(
    graph: Graph, site: Site, low: int, high: int, mode: int, damping: float, least: float
) -> None:
    factor_to_variable(graph, site, low, high)
    linear, at = graph.linear, 0
    residuals = scratch_row(graph, RESIDUALS)
    for position in range(high):
        size = np.int64(graph.shapes[site.shape + position])
        at += size
        if position < low:
            continue
        value = site.value + graph.offsets[site.shape + position]
        start = graph.state_starts[graph.targets[site.first + position]]
        fresh, old = scratch_row(graph, FRESH)[at - size : at], scratch_row(graph, OLD)[:size]
        fresh_shares, old_shares = scratch_row(graph, BEFORE)[:size], scratch_row(graph, AFTER)[:size]
        for state in range(size):
            old[state] = stored(graph, value, size, state)
        fresh_mass = normalise(fresh, linear, graph.log_bound, True, fresh_shares)
        old_mass = normalise(old, linear, np.inf, True, old_shares)
        residual = 0.0
        for state in range(size):
            residual += abs(fresh_shares[state] - old_shares[state])
        if fresh_mass == 0.0:
            # No state is possible. Marking the belief so reports it; the message is left as it was.
            for state in range(size):
                graph.base[start + state], fresh[state] = -np.inf, old[state]
            residual, fresh_mass = 0.0, old_mass
        residuals[position] = residual
        if mode == PEEK or (mode == UPDATE and residual < least):
            continue
        if mode == TRIAL:
            residuals[site.arity + position] = _miscalibration(graph, fresh, old, start)
        elif damping:
            _damp(graph, fresh, old, fresh_mass, old_mass, damping)
        if mode == UPDATE:
            for state in range(size):
                entry = stored(graph, value, size, state)
                multiply_into(linear, graph.product, graph.zeros, start + state, entry, -1)
        if mode != TRIAL:
            if size == 2:
                graph.messages[value] = fresh[1] / fresh[0] if linear else fresh[1] - fresh[0]
            for state in range(size):
                if size != 2:
                    graph.messages[value + state] = fresh[state]
                fresh[state] = stored(graph, value, size, state)
        product = graph.product if mode == UPDATE else graph.next_product
        zeros = graph.zeros if mode == UPDATE else graph.next_zeros
        for state in range(size):
            multiply_into(linear, product, zeros, start + state, fresh[state], 1)


@inlined
def visit_factor(graph: Graph, site: Site, mode: int, damping: float, least: float) -> None:
    """Recompute all of a factor's messages, leaving their residuals in RESIDUALS. UPDATE skips those below `least`.

    After a TRIAL, their miscalibrations follow the residuals.
    """
    if graph.binary and mode != SYNCHRONOUS:
        for position in range(2):
            residual = _visit_binary(graph, site, position, mode, damping, least)
            scratch_row(graph, RESIDUALS)[position] = residual
    else:
        _visit_any(graph, site, np.int64(0), site.arity, np.int64(mode), damping, least)


@inlined
def visit_positions(graph: Graph, site: Site, low: int, high: int, mode: int, damping: float) -> None:
    """PEEK at or UPDATE some of a factor's messages, which never depend on each other, into RESIDUALS."""
    if graph.binary:
        for position in range(low, high):
            scratch_row(graph, RESIDUALS)[position] = _visit_binary(graph, site, position, mode, damping, 0.0)
    else:
        _visit_any(graph, site, low, high, np.int64(mode), damping, 0.0)


@inlined
def visit_message(graph: Graph, site: Site, message: int, mode: int, damping: float) -> float:
    """PEEK at or UPDATE one message, and return its residual."""
    position = message - site.first
    if graph.binary:
        return _visit_binary(graph, site, position, mode, damping, 0.0)
    _visit_any(graph, site, position, position + 1, np.int64(mode), damping, 0.0)
    return scratch_row(graph, RESIDUALS)[position]
