"""What becomes of a recomputed message: its residual, its damping, and storing it in its variable's product."""

import numpy as np

from raybp._numba.arithmetic import fill, log_add, total
from raybp._numba.compiling import helper, inlined
from raybp._numba.vectors import quick_exp
from raybp.arrays import Floats
from raybp.methods.loopy.kernels.sum_product import (
    AFTER,
    BEFORE,
    FRESH,
    OLD,
    RESIDUALS,
    Graph,
    Site,
    factor_to_variable,
    multiply_into,
    scratch_row,
    stored,
)

# What a visit does with a recomputed message.
PEEK = 0  # Nothing.
UPDATE = 1  # Store it and correct the variable's product at once.
SYNCHRONOUS = 2  # Store it and multiply it into the next products.
TRIAL = 3  # Multiply it, undamped, into the next products.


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
