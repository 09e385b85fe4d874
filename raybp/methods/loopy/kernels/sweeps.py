"""Passes over a loopy graph's messages and variables."""

import numpy as np

from raybp._numba.arithmetic import fill, log_add
from raybp._numba.compiling import inlined, kernel
from raybp.arrays import Flags, Floats, Ints, ReadFloats, ReadInts, ReadLongs
from raybp.methods.loopy.kernels.kinds import TABLE
from raybp.methods.loopy.kernels.sum_product import (
    CAVITIES,
    FRESH,
    GROUP_FIELDS,
    KIND,
    OLD,
    RESIDUALS,
    Graph,
    Site,
    factor_to_variable,
    multiply_into,
    scratch_row,
    site_in,
    site_of,
    step_is_over,
    stored,
    variable_to_factor,
)
from raybp.methods.loopy.kernels.updates import PEEK, TRIAL, UPDATE, normalise, visit_factor, visit_positions


@kernel
def sweep(
    graph: Graph, first: int, last: int, mode: int, damping: float, tolerance: float, unsettled: Flags
) -> tuple[float, float, int]:
    """Visit the factors of messages `first` up to `last`, or for a step's work.

    Return the largest residual, the largest miscalibration and the next message. Only a TRIAL finds
    miscalibrations, and marks the variables where they reach the tolerance.
    """
    largest, worst, message, residuals = 0.0, 0.0, first, scratch_row(graph, RESIDUALS)
    graph.work[0] = 0
    while message < last and not step_is_over(graph):
        site = site_of(graph, message)
        visit_factor(graph, site, mode, damping, min(tolerance, 0.1) if mode == TRIAL else 0.0)
        for position in range(site.arity):
            largest = max(largest, residuals[position])
            if mode == TRIAL and residuals[site.arity + position] >= tolerance:
                worst = max(worst, residuals[site.arity + position])
                unsettled[graph.targets[message + position]] = True
        message += site.arity
    return largest, min(worst, 2.0), message


@kernel
def visit(graph: Graph, messages: ReadInts, store: bool, damping: float, residuals: Floats) -> int:
    """Recompute messages one after another, for up to a step's work, and store them if asked. Return how many."""
    graph.work[0] = 0
    mode, done = UPDATE if store else PEEK, 0
    while done < messages.size and not step_is_over(graph):
        first, count = np.int64(messages[done]), 1
        site = site_of(graph, first)
        low = first - site.first
        while (
            low + count < site.arity
            and done + count < messages.size
            and messages[done + count] == first + count
        ):
            count += 1
        visit_positions(graph, site, low, low + count, mode, damping)
        for i in range(count):
            residuals[done + i] = scratch_row(graph, RESIDUALS)[low + i]
        done += count
    return done


@kernel
def multiply_out(graph: Graph) -> None:
    """Recompute every product from the messages, which clears the drift of corrections."""
    fill(graph.product, 1.0 if graph.linear else 0.0)
    if graph.binary:
        for message in range(graph.targets.size):
            graph.product[2 * graph.targets[message] + 1] *= graph.messages[message]
        return
    for i in range(graph.zeros.size):
        graph.zeros[i] = 0
    at = 0
    for variable in graph.targets:
        start = graph.state_starts[variable]
        size = graph.state_starts[variable + 1] - start
        for state in range(size):
            entry = stored(graph, at, size, state)
            multiply_into(graph.linear, graph.product, graph.zeros, start + state, entry, 1)
        at += 1 if size == 2 else size


@kernel
def exponentiate(log_base: Floats, state_starts: ReadLongs, variables: ReadInts, base: Floats) -> float:
    """Write the variables' bases as weights that peak at 1. Return the sum of the log scales taken out.

    A weight that underflows here is too small for any bounded product to bring back.
    """
    log_scale = 0.0
    for variable in variables:
        start, end, high = state_starts[variable], state_starts[variable + 1], -np.inf
        for i in range(start, end):
            high = max(high, log_base[i])
        for i in range(start, end):
            base[i] = 1.0 if log_base[i] == high else np.exp(log_base[i] - high)
        log_scale += high
    return log_scale


@kernel
def beliefs(graph: Graph, tolerance: float, out: Floats, log_masses: Floats, unsettled: Flags) -> float:
    """Replace `out` with the normalised beliefs, and mark those that this moves by `tolerance` or more.

    Return the largest move. If `log_masses` is not empty, it gets the log of each belief's sum.
    """
    largest, entries, shares = 0.0, scratch_row(graph, FRESH), scratch_row(graph, OLD)
    for variable in range(graph.state_starts.size - 1):
        start = graph.state_starts[variable]
        size, high = graph.state_starts[variable + 1] - start, -np.inf
        for state in range(size):
            if graph.linear:
                entries[state] = graph.base[start + state] * graph.product[start + state]
            else:
                possible = graph.zeros[start + state] == 0
                belief = graph.base[start + state] + graph.product[start + state]
                entries[state] = belief if possible else -np.inf
                high = max(high, entries[state])
        if graph.binary:
            mass, move = entries[0] + entries[1], 0.0
            shares[0], shares[1] = entries[0] / mass, entries[1] / mass
        else:
            mass, move = normalise(entries[:size], graph.linear, np.inf, False, shares[:size]), 0.0
        if log_masses.size:
            log_masses[variable] = np.log(mass) + (0.0 if graph.linear else high)
        for state in range(size):
            move += abs(out[start + state] - shares[state])
            out[start + state] = shares[state]
        if move >= tolerance:
            unsettled[variable] = True
        largest = max(largest, move)
    return largest


@inlined
def _log_factor_mass(graph: Graph, site: Site) -> float:
    """Return the log of the sum of a factor's table times its cavities."""
    first = site.first
    if graph.binary:
        a, b, table = 2 * graph.targets[first], 2 * graph.targets[first + 1], graph.tables[site.table :]
        a_on = graph.base[a + 1] * graph.product[a + 1] / graph.messages[first]
        b_on = graph.base[b + 1] * graph.product[b + 1] / graph.messages[first + 1]
        off, on = table[0] * graph.base[b] + table[1] * b_on, table[2] * graph.base[b] + table[3] * b_on
        return np.log(graph.base[a] * off + a_on * on)
    log_scale = factor_to_variable(graph, site, np.int64(0), np.int64(1))
    cavity, fresh = scratch_row(graph, CAVITIES), scratch_row(graph, FRESH)
    mass = 0.0 if graph.linear else -np.inf
    for state in range(graph.shapes[site.shape]):
        if graph.linear:
            mass += cavity[state] * fresh[state]
        else:
            mass = log_add(mass, cavity[state] + fresh[state])
    return np.log(mass) if graph.linear else mass + log_scale


@kernel
def bethe_factor_terms(graph: Graph, log_masses: Floats) -> float:
    """Return the sum over factors of log sum(table * product of belief / message)."""
    result, message = 0.0, 0
    while message < graph.targets.size:
        site, masked = site_of(graph, message), graph.masked.size > 0 and graph.masked[message]
        term = 0.0 if masked else _log_factor_mass(graph, site)
        for position in range(site.arity):
            if masked:  # Its messages are flat, but have scaled its variables' masses.
                at = site.value + graph.offsets[site.shape + position]
                size = graph.shapes[site.shape + position]
                term -= np.log(stored(graph, at, size, 0)) if graph.linear else stored(graph, at, size, 0)
            else:
                term -= log_masses[graph.targets[message + position]]
        result, message = result + term, message + site.arity
    return result


@kernel
def read_messages(graph: Graph, messages: ReadInts, to_factor: bool, out: Floats) -> None:
    """Write the logs of the given messages end to end, or of those that go the other way along their edges."""
    written, cavities = 0, scratch_row(graph, CAVITIES)
    for message in messages:
        site, at = site_of(graph, np.int64(message)), 0
        position = site.shape + message - site.first
        size = graph.shapes[position]
        if to_factor:
            variable_to_factor(graph, site)
            for earlier in range(site.shape, position):
                at += graph.shapes[earlier]
        for state in range(size):
            value = site.value + graph.offsets[position]
            entry = cavities[at + state] if to_factor else stored(graph, value, size, state)
            out[written + state] = np.log(entry) if graph.linear else entry
        written += size


@kernel
def read_cavities(graph: Graph, group: int, factor: int, out: Floats) -> None:
    """Write the log cavities of a group's factors, from this one on, end to end."""
    written = 0
    while written < out.size:
        size = variable_to_factor(graph, site_in(graph, group, factor))[3]
        for i in range(size):
            entry = scratch_row(graph, CAVITIES)[i]
            out[written + i] = np.log(entry) if graph.linear else entry
        written, factor = written + size, factor + 1


@kernel
def decode(
    graph: Graph, order: ReadInts, message_starts: ReadLongs, messages: ReadInts, scores: Floats
) -> int:
    """Give each variable in turn its best state, given those decided before it. The graph must be in logs.

    Return how many were decided in a step's work.
    """
    graph.work[0] = 0
    for done, variable in enumerate(order):
        if step_is_over(graph):
            return done
        start = graph.state_starts[variable]
        size = graph.state_starts[variable + 1] - start
        for state in range(size):
            scores[state] = graph.base[start + state]
        for message in messages[message_starts[variable] : message_starts[variable + 1]]:
            site, at = site_of(graph, np.int64(message)), 0
            position, row = message - site.first, site.group * GROUP_FIELDS
            if site.arity == 2 and graph.groups[row + KIND] == TABLE and not graph.masked.size:
                other = graph.decided[graph.targets[site.first + 1 - position]]
                width = graph.shapes[site.shape + 1]
                at = site.value + graph.offsets[site.shape + position]
                first, step = (other * width, 1) if position else (other, width)
                for state in range(size):
                    if other >= 0:
                        scores[state] += graph.tables[site.table + first + state * step]
                    else:
                        scores[state] += stored(graph, at, size, state)
                continue
            factor_to_variable(graph, site, position, position + 1)
            for earlier in range(position):
                at += graph.shapes[site.shape + earlier]
            for state in range(size):
                scores[state] += scratch_row(graph, FRESH)[at + state]
        best = 0
        for state in range(size):
            best = state if scores[state] > scores[best] else best
        graph.decided[variable] = best
    return order.size


@kernel
def measure_tables(rows: ReadFloats, logarithmic: bool, log_highs: Floats, log_ranges: Floats) -> bool:
    """Find each table's largest log weight and its range. Return whether any entry is zero."""
    size, has_zero, zero = rows.size // log_ranges.size, False, -np.inf if logarithmic else 0.0
    for t in range(log_ranges.size):
        high, low = zero, np.inf
        for entry in rows[t * size : (t + 1) * size]:
            if entry > zero:
                high, low = max(high, entry), min(low, entry)
            else:
                has_zero = True
        log_highs[t] = high if logarithmic else np.log(high)
        log_ranges[t] = max(log_highs[t] - (low if logarithmic else np.log(low)), 0.0)
    return has_zero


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
