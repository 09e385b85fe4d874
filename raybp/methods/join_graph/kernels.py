"""Messages on a join graph, in logs: propagation, and weighted mini-bucket bounds (Liu and Ihler, 2011).

Both work from a cluster's belief, the sum of all its tables and incoming messages, and take the message
that came along an edge out of the reply. Where that message is zero so is the reply, which loses nothing:
a message is zero only at states that are impossible.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import LINEAR_RANGE, Offsets, fill, log_add
from raybp._numba.compiling import by_reference, helper, inlined, kernel, view
from raybp.arrays import Floats, Ints, Longs, ReadInts

BLOCK = 256


@by_reference
class Clusters(NamedTuple):
    """Tables are the messages, then a shift on each cluster's first variable, then the factors."""

    cardinalities: Ints
    scope_starts: Longs
    scopes: Ints
    bucket_starts: Longs
    input_starts: Longs
    inputs: Ints  # The tables of each cluster's belief.
    sources: Ints  # Per message.
    opposites: Ints
    upward: Ints  # Each cluster's message to its parent, or -1.
    table_starts: Longs
    table_sizes: Longs
    table_scope_starts: Longs
    table_variables: Ints
    values: Floats
    # Working memory.
    belief: Floats
    weights: Floats
    fresh: Floats
    sums: Floats
    matched: Floats
    strides: Longs
    outer: Offsets
    inner: Offsets


@view
def _table(graph: Clusters, values: Floats, table: int) -> Floats:
    return values[graph.table_starts[table] : graph.table_starts[table] + graph.table_sizes[table]]


@helper
def _expand(graph: Clusters, first: int, last: int, offsets: Offsets) -> int:
    offsets[0], known = 0, 1
    for i in range(last - 1, first - 1, -1):
        variable = graph.scopes[i]
        for state in range(1, graph.cardinalities[variable]):
            shift, copy = np.uint32(state * graph.strides[variable]), offsets[state * known :]
            for j in range(known):
                copy[j] = offsets[j] + shift
        known *= graph.cardinalities[variable]
    return known


@helper
def _map(graph: Clusters, cluster: int, table: int) -> tuple[int, int]:
    """Make outer[i] + inner[j] the table's entry at the cluster's entry (i, j). Return that shape."""
    first, last, stride = graph.scope_starts[cluster], graph.scope_starts[cluster + 1], 1
    for i in range(first, last):
        graph.strides[graph.scopes[i]] = 0
    for i in range(graph.table_scope_starts[table + 1] - 1, graph.table_scope_starts[table] - 1, -1):
        graph.strides[graph.table_variables[i]] = stride
        stride *= graph.cardinalities[graph.table_variables[i]]
    middle, size = last, 1
    while middle > first and size < BLOCK:
        middle -= 1
        size *= graph.cardinalities[graph.scopes[middle]]
    return _expand(graph, first, middle, graph.outer), _expand(graph, middle, last, graph.inner)


@helper
def _compute_belief(graph: Clusters, cluster: int, power: float) -> tuple[int, float, bool]:
    """Write the belief and, if none would underflow, its weights exp((belief - top) / power).

    Return its size, its top, and whether the weights were written.
    """
    size, inner = 1, graph.inner
    for i in range(graph.scope_starts[cluster], graph.scope_starts[cluster + 1]):
        size *= graph.cardinalities[graph.scopes[i]]
    belief = graph.belief[:size]
    fill(belief, 0.0)
    for i in range(graph.input_starts[cluster], graph.input_starts[cluster + 1]):
        rows, columns = _map(graph, cluster, graph.inputs[i])
        for row in range(rows):
            to = belief[row * columns :]
            table = graph.values[graph.table_starts[graph.inputs[i]] + graph.outer[row] :]
            for j in range(columns):
                to[j] += table[inner[j]]
    top, bottom = -np.inf, np.inf
    for i in range(size):
        top, bottom = max(top, belief[i]), min(bottom, belief[i] if belief[i] > -np.inf else np.inf)
    if top == -np.inf or top - bottom >= LINEAR_RANGE * power:
        return size, top, False
    for i in range(size):
        graph.weights[i] = np.exp((belief[i] - top) / power) if belief[i] > -np.inf else 0.0
    return size, top, True


@helper
def _project(graph: Clusters, cluster: int, table: int, power: float, top: float, linear: bool) -> None:
    """Write power * log(sum(exp(belief / power))) on a table's variables to `fresh`. Power 0 maximises."""
    rows, columns = _map(graph, cluster, table)
    fresh, sums = graph.fresh[: graph.table_sizes[table]], graph.sums[: graph.table_sizes[table]]
    inner = graph.inner
    fill(fresh, top if linear else -np.inf)
    fill(sums, 0.0)
    if not linear:
        for row in range(rows):
            highest, belief = fresh[graph.outer[row] :], graph.belief[row * columns :]
            for j in range(columns):
                highest[inner[j]] = max(highest[inner[j]], belief[j])
    if power == 0.0:
        return
    for row in range(rows):
        to, highest = sums[graph.outer[row] :], fresh[graph.outer[row] :]
        weights, belief = graph.weights[row * columns :], graph.belief[row * columns :]
        for j in range(columns):
            if linear:
                to[inner[j]] += weights[j]
            elif belief[j] > -np.inf:
                to[inner[j]] += np.exp((belief[j] - highest[inner[j]]) / power)
    for i in range(fresh.size):
        fresh[i] = fresh[i] + power * np.log(sums[i]) if sums[i] > 0.0 else -np.inf


@helper
def _take_out(fresh: Floats, scale: float, heard: Floats) -> float:
    """Turn a projection into a reply, and return its largest entry."""
    top = -np.inf
    for i in range(heard.size):
        fresh[i] = scale * fresh[i] - heard[i] if min(fresh[i], heard[i]) > -np.inf else -np.inf
        top = max(top, fresh[i])
    return top


@helper
def _log_total(logs: Floats, power: float) -> float:
    top, mass = -np.inf, 0.0
    for i in range(logs.size):
        top = max(top, logs[i])
    if top == -np.inf or power == 0.0:
        return top
    for i in range(logs.size):
        mass += np.exp((logs[i] - top) / power)
    return top + power * np.log(mass)


@inlined
def _shift_of(graph: Clusters, cluster: int) -> int:
    return graph.sources.size + cluster


@kernel
def propagate(
    graph: Clusters, messages: ReadInts, out: Floats, damping: float, floor: float, residuals: Floats
) -> None:
    """Recompute the messages in turn, and note each one's residual.

    They are written to `out`, which is laid out as graph.values and may be that array, or be empty.
    """
    cluster, top, linear = np.int64(-1), 0.0, np.bool_(False)
    for position in range(messages.size):
        message = np.int64(messages[position])
        if graph.sources[message] != cluster:
            cluster = np.int64(graph.sources[message])
            _, top, linear = _compute_belief(graph, cluster, 1.0)
        _project(graph, cluster, message, 1.0, top, linear)
        old = _table(graph, graph.values, message)
        fresh, weights = graph.fresh[: old.size], graph.sums[: old.size]
        highest = _take_out(fresh, 1.0, _table(graph, graph.values, graph.opposites[message]))
        mass = 0.0
        for i in range(old.size):
            weights[i] = np.exp(fresh[i] - highest) if fresh[i] > -np.inf else 0.0
            mass += weights[i]
        mass, moved = max(mass, 1.0), 0.0
        log_mass = highest + np.log(mass)
        for i in range(old.size):
            before, after = np.exp(old[i]) if old[i] > -np.inf else 0.0, weights[i] / mass
            moved += abs(after - before)
            if fresh[i] > -np.inf:
                fresh[i] = max(fresh[i] - log_mass, floor)
                if damping and min(before, after) > 1e-290:
                    fresh[i] = np.log((1 - damping) * after + damping * before)
                elif damping:
                    fresh[i] = log_add(np.log1p(-damping) + fresh[i], np.log(damping) + old[i])
        residuals[position] = moved
        if out.size:
            stored = _table(graph, out, message)
            for i in range(old.size):
                stored[i] = fresh[i]


@kernel
def read_beliefs(graph: Clusters, clusters: ReadInts, pairs: ReadInts, out: Floats) -> float:
    """Write the marginal of each cluster's first variable, one after another.

    Return the clusters' terms of the estimate of log Z, less those of the edges of the messages `pairs`.
    """
    log_z, at = 0.0, 0
    for each in clusters:
        cluster = np.int64(each)
        _, top, linear = _compute_belief(graph, cluster, 1.0)
        if top == -np.inf:
            return top
        _project(graph, cluster, _shift_of(graph, cluster), 1.0, top, linear)
        fresh = graph.fresh[: graph.table_sizes[_shift_of(graph, cluster)]]
        total = _log_total(fresh, 1.0)
        for i in range(fresh.size):
            out[at + i] = np.exp(fresh[i] - total)
        log_z, at = log_z + total, at + fresh.size
    for message in pairs:
        there = _table(graph, graph.values, message)
        back = _table(graph, graph.values, graph.opposites[message])
        for i in range(there.size):
            graph.fresh[i] = there[i] + back[i]
        total = _log_total(graph.fresh[: there.size], 1.0)
        if total == -np.inf:
            return total
        log_z -= total
    return log_z


@helper
def _match(graph: Clusters, first: int, last: int, power: float, step: float) -> None:
    """Shift weight among a bucket's clusters, so that they agree better on its variable. Shifts sum to 0."""
    states, parts = graph.table_sizes[_shift_of(graph, first)], last - first
    for cluster in range(first, last):
        _, top, linear = _compute_belief(graph, cluster, power)
        _project(graph, cluster, _shift_of(graph, cluster), power, top, linear)
        for s in range(states):
            graph.matched[(cluster - first) * states + s] = graph.fresh[s] - top if top > -np.inf else top
    for s in range(states):
        mean = 0.0
        for part in range(parts):
            mean += graph.matched[part * states + s] / parts
        for part in range(parts):
            place = graph.table_starts[_shift_of(graph, first + part)] + s
            shift = step * (mean - graph.matched[part * states + s])
            graph.values[place] += shift if mean > -np.inf else mean


@kernel
def bound_upward(graph: Clusters, first_bucket: int, last_bucket: int, power: float, step: float) -> float:
    """Send the buckets' messages to their parents, and return the sum of those that have none.

    Over all buckets, that bounds log Z from above with `power` 1, and the best log score with 0.
    """
    bound = 0.0
    for bucket in range(first_bucket, last_bucket):
        first, last = graph.bucket_starts[bucket], graph.bucket_starts[bucket + 1]
        share = power / (last - first)
        if last - first > 1:
            _match(graph, first, last, share, step)
        for cluster in range(first, last):
            size, top, linear = _compute_belief(graph, cluster, share)
            message = np.int64(graph.upward[cluster])
            if message < 0:
                bound += _log_total(graph.belief[:size], share)
                continue
            _project(graph, cluster, message, share, top, linear)
            _take_out(graph.fresh, 1.0, _table(graph, graph.values, graph.opposites[message]))
            stored = _table(graph, graph.values, message)
            for i in range(stored.size):
                stored[i] = graph.fresh[i]
    return bound


@kernel
def bound_downward(graph: Clusters, messages: ReadInts, powers: Floats) -> None:
    """Send messages from parents, which steer the next matching. `powers` has each cluster's."""
    cluster, top, linear = np.int64(-1), 0.0, np.bool_(False)
    for each in messages:
        message = np.int64(each)
        if graph.sources[message] != cluster:
            cluster = np.int64(graph.sources[message])
            _, top, linear = _compute_belief(graph, cluster, powers[cluster])
        _project(graph, cluster, message, powers[cluster], top, linear)
        opposite = graph.opposites[message]
        scale = powers[graph.sources[opposite]] / powers[cluster] if powers[cluster] else 1.0
        highest = _take_out(graph.fresh, scale, _table(graph, graph.values, opposite))
        stored = _table(graph, graph.values, message)
        for i in range(stored.size):
            stored[i] = graph.fresh[i] - highest if highest > -np.inf else highest


@kernel
def decode(graph: Clusters, penalty: float, noise: Floats, state_starts: Longs, states: Ints) -> None:
    """After `bound_upward` on a whole graph, choose states from the last bucket back.

    A zero costs `penalty`, and each state gains its `noise`.
    """
    for bucket in range(graph.bucket_starts.size - 2, -1, -1):
        first, last = graph.bucket_starts[bucket], graph.bucket_starts[bucket + 1]
        variable, best, chosen = graph.scopes[graph.scope_starts[first]], -np.inf, 0
        for state in range(graph.cardinalities[variable]):
            states[variable], score = state, noise[state_starts[variable] + state]
            for i in range(graph.input_starts[first], graph.input_starts[last]):
                table, offset = graph.inputs[i], 0
                for j in range(graph.table_scope_starts[table], graph.table_scope_starts[table + 1]):
                    other = graph.table_variables[j]
                    offset = offset * graph.cardinalities[other] + states[other]
                value = graph.values[graph.table_starts[table] + offset]
                score += value if value > -np.inf else -penalty
            if score > best:
                best, chosen = score, state
        states[variable] = chosen
