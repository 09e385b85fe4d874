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
    PEEK,
    RESIDUALS,
    TRIAL,
    UPDATE,
    Graph,
    Site,
    absorb,
    load_cavities,
    normalise,
    recompute,
    scratch_row,
    site_in,
    site_of,
    stored,
    visit_factor,
    visit_positions,
)


@kernel
def sweep(
    graph: Graph, first: int, last: int, mode: int, damping: float, log_tolerance: float, unsettled: Flags
) -> tuple[float, int]:
    """Visit the factors of messages `first` up to `last`. Return the largest residual and the next message.

    A TRIAL marks the targets of messages whose logs move by `log_tolerance` or more.
    """
    largest, message, residuals = 0.0, first, scratch_row(graph, RESIDUALS)
    while message < last:
        site = site_of(graph, message)
        visit_factor(graph, site, mode, damping, 0.0)
        for position in range(site.arity):
            largest = max(largest, residuals[position])
            if mode == TRIAL and residuals[site.arity + position] >= log_tolerance:
                unsettled[graph.targets[message + position]] = True
        message += site.arity
    return largest, message


@kernel
def visit(graph: Graph, messages: ReadInts, store: bool, damping: float, residuals: Floats) -> None:
    """Recompute the given messages one after another, and store them if asked."""
    mode, done = UPDATE if store else PEEK, 0
    while done < messages.size:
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


@kernel
def multiply_out(graph: Graph) -> None:
    """Recompute every product from the messages, which clears the drift of corrections."""
    fill(graph.product, 1.0 if graph.linear else 0.0)
    if graph.binary:
        for message in range(graph.targets.size):
            graph.product[2 * graph.targets[message] + 1] *= graph.values[message]
        return
    for i in range(graph.zeros.size):
        graph.zeros[i] = 0
    at = 0
    for variable in graph.targets:
        start = graph.state_starts[variable]
        size = graph.state_starts[variable + 1] - start
        for state in range(size):
            absorb(graph.linear, graph.product, graph.zeros, start + state, stored(graph, at, size, state), 1)
        at += 1 if size == 2 else size


@kernel
def add_unary(
    log_base: Floats, state_starts: ReadLongs, variables: ReadInts, log_rows: ReadFloats, size: int
) -> None:
    """Add a row of logs to each variable: its own, or the only one."""
    step = size if log_rows.size > size else 0
    for i in range(variables.size):
        for state in range(size):
            log_base[state_starts[variables[i]] + state] += log_rows[i * step + state]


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
                entries[state] = (
                    graph.base[start + state] + graph.product[start + state] if possible else -np.inf
                )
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
        a_on = graph.base[a + 1] * graph.product[a + 1] / graph.values[first]
        b_on = graph.base[b + 1] * graph.product[b + 1] / graph.values[first + 1]
        off, on = table[0] * graph.base[b] + table[1] * b_on, table[2] * graph.base[b] + table[3] * b_on
        return np.log(graph.base[a] * off + a_on * on)
    log_scale = recompute(graph, site, np.int64(0), np.int64(1))
    cavity, fresh = scratch_row(graph, CAVITIES), scratch_row(graph, FRESH)
    mass = 0.0 if graph.linear else -np.inf
    for state in range(graph.shapes[site.shape]):
        mass = (
            mass + cavity[state] * fresh[state]
            if graph.linear
            else log_add(mass, cavity[state] + fresh[state])
        )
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
                at, size = (
                    site.value + graph.offsets[site.shape + position],
                    graph.shapes[site.shape + position],
                )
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
            load_cavities(graph, site)
            for earlier in range(site.shape, position):
                at += graph.shapes[earlier]
        for state in range(size):
            entry = (
                cavities[at + state]
                if to_factor
                else stored(graph, site.value + graph.offsets[position], size, state)
            )
            out[written + state] = np.log(entry) if graph.linear else entry
        written += size


@kernel
def read_cavities(graph: Graph, group: int, out: Floats) -> None:
    """Write each of a group's factors' cavities, end to end. The graph must be in logs."""
    written = factor = 0
    while written < out.size:
        size = load_cavities(graph, site_in(graph, group, factor))[3]
        for i in range(size):
            out[written + i] = scratch_row(graph, CAVITIES)[i]
        written, factor = written + size, factor + 1


@kernel
def decode(
    graph: Graph, order: ReadInts, message_starts: ReadLongs, messages: ReadInts, scores: Floats
) -> None:
    """Give each variable in turn its best state, given those decided before it. The graph must be in logs."""
    for variable in order:
        start = graph.state_starts[variable]
        size = graph.state_starts[variable + 1] - start
        for state in range(size):
            scores[state] = graph.base[start + state]
        for message in messages[message_starts[variable] : message_starts[variable + 1]]:
            site, at = site_of(graph, np.int64(message)), 0
            position, row = message - site.first, site.group * GROUP_FIELDS
            if site.arity == 2 and graph.groups[row + KIND] == TABLE and not graph.masked.size:
                other, width = (
                    graph.decided[graph.targets[site.first + 1 - position]],
                    graph.shapes[site.shape + 1],
                )
                at = site.value + graph.offsets[site.shape + position]
                first, step = (other * width, 1) if position else (other, width)
                for state in range(size):
                    scores[state] += (
                        graph.tables[site.table + first + state * step]
                        if other >= 0
                        else stored(graph, at, size, state)
                    )
                continue
            recompute(graph, site, position, position + 1)
            for earlier in range(position):
                at += graph.shapes[site.shape + earlier]
            for state in range(size):
                scores[state] += scratch_row(graph, FRESH)[at + state]
        best = 0
        for state in range(size):
            best = state if scores[state] > scores[best] else best
        graph.decided[variable] = best


@kernel
def measure_tables(rows: ReadFloats, logarithmic: bool, log_highs: Floats, spreads: Floats) -> bool:
    """Find each table's largest log weight and its spread. Return whether any entry is zero."""
    size, has_zero, zero = rows.size // spreads.size, False, -np.inf if logarithmic else 0.0
    for t in range(spreads.size):
        high, low = zero, np.inf
        for entry in rows[t * size : (t + 1) * size]:
            if entry > zero:
                high, low = max(high, entry), min(low, entry)
            else:
                has_zero = True
        log_highs[t] = high if logarithmic else np.log(high)
        spreads[t] = max(log_highs[t] - (low if logarithmic else np.log(low)), 0.0)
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
