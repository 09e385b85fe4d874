"""A variable's belief: multiplying it out, correcting it when one message changes, and reading it out.

Each first tries plain products, and goes to logs if they leave the range in which those are exact.
"""

import math
from typing import Any

import numpy as np

from raybp._numba.compiling import compact_helper, inlined
from raybp._numba.elementary import exp, log, magnitude, rough_inverse
from raybp._numba.lanes import (
    gather,
    gather_pair,
    look_up,
    prefetch,
    prefetch_to_write,
    row_lengths,
    scatter_pair,
    spaced,
)
from raybp._numba.vectors import (
    all_less,
    filled,
    if_less,
    lane_max,
    lane_sum,
    larger,
    load_like,
    smaller,
    store,
    width,
    zeros,
)
from raybp.arrays import Floats
from raybp.methods.loopy.kernels.domains import (
    COMPRESSED,
    MAX_SUM,
    TRUSTED,
    WEIGHTS,
    from_odds,
    is_within,
    loaded,
    stored,
    times,
    unit,
)
from raybp.methods.loopy.kernels.graph import (
    AFTER,
    BEFORE,
    DONE,
    IMPOSSIBLE,
    Graph,
    exact_domain,
    slots_for,
)

LOOK_AHEAD, _MOST_DEGREE_IN_LANES = 128, 48
SPARE_INCOMING = LOOK_AHEAD + _MOST_DEGREE_IN_LANES  # At the end of Graph.incoming.
_MOST_PLAIN_FACTORS = 200  # A longer product would probably underflow.
LEAST_PRODUCT = COMPRESSED * 2.0**40  # Of a belief's state, which must still be exact once it is rescaled.
_PLAIN_ODDS = 2.0 * TRUSTED
_u = np.uint64  # An index that cannot be negative needs no check for that.


@inlined
def slots_of(graph: Graph, variable: int) -> tuple[int, int]:
    """Return a variable's first slot, and how many it has."""
    if graph.common_size:
        return variable * slots_for(graph.common_size), slots_for(graph.common_size)
    slot = np.int64(graph.slot_starts[_u(variable)])
    return slot, np.int64(graph.slot_starts[_u(variable + 1)]) - slot


@inlined
def states_of(graph: Graph, variable: int) -> tuple[int, int]:
    """Return a variable's first state among all, and how many it has."""
    if graph.common_size:
        return variable * graph.common_size, graph.common_size
    return graph.state_starts[_u(variable)], graph.state_starts[_u(variable + 1)] - graph.state_starts[
        _u(variable)
    ]


@inlined
def incoming_of(graph: Graph, variable: int) -> tuple[int, int]:
    return np.int64(graph.incoming_starts[_u(variable)]), np.int64(graph.incoming_starts[_u(variable + 1)])


@compact_helper
def log_product_in(graph: Graph, base: float, first: int, end: int, offset: int) -> tuple[float, float, int]:
    """Multiply a base and one slot of some messages. Return the log of the part that is finite; the sum of the
    infinite logs; and how many of those there are, where the base counts twice because it is never divided out.
    """
    entry, finite, infinite, count, product = base, 0.0, 0.0, 0, 1.0
    for i in range(first, end + 1):
        if not graph.maximise and TRUSTED < entry < 1.0 / TRUSTED:
            product *= entry
            if not TRUSTED < product < 1.0 / TRUSTED:
                finite, product = finite + log(product), 1.0
        else:
            entry = loaded(exact_domain(graph), entry)
            if abs(entry) < np.inf:
                finite += entry
            else:
                infinite, count = infinite + entry, count + (2 if i == first else 1)
        if i < end:
            prefetch(graph.messages, np.int64(graph.incoming[_u(i + LOOK_AHEAD // 4)]) + offset)
            entry = graph.messages[_u(graph.incoming[_u(i)] + offset)]
    return finite if product == 1.0 else finite + log(product), infinite, count


@inlined
def log_product(graph: Graph, variable: int, offset: int) -> tuple[float, float, int]:
    first, end = incoming_of(graph, variable)
    return log_product_in(graph, graph.base[slots_of(graph, variable)[0] + offset], first, end, offset)


@compact_helper
def _store_logs(graph: Graph, slot: int, count: int) -> None:
    """Store the belief whose logs are in BEFORE, with its `spared` logs in AFTER."""
    logs, spared = graph.scratch[BEFORE * graph.section_size :], graph.scratch[AFTER * graph.section_size :]
    high, domain = -np.inf if count > 1 else 0.0, exact_domain(graph)
    for i in range(count if count > 1 else 0):
        high = max(high, logs[i])
    if high == -np.inf or logs[0] != logs[0]:  # Odds that are both zero and infinite have become NaN.
        graph.status[IMPOSSIBLE], high = 1.0, 0.0
        for i in range(count):
            logs[i] = graph.spared[slot + i] = 0.0
    for i in range(count):
        graph.beliefs[slot + i] = stored(domain, logs[i] - high)
        if abs(logs[i]) == np.inf:
            graph.spared[slot + i] = stored(domain, spared[i] - high)


@compact_helper
def multiply_in_logs(graph: Graph, variable: int) -> None:
    (slot, count), (first, end) = slots_of(graph, variable), incoming_of(graph, variable)
    graph.work[DONE] += 8 * count * (end - first)
    for i in range(count):
        finite, infinite, zero_count = log_product(graph, variable, i)
        graph.scratch[BEFORE * graph.section_size + i] = finite + infinite
        graph.scratch[AFTER * graph.section_size + i] = finite if zero_count == 1 else infinite
    _store_logs(graph, slot, count)


@inlined
def _multiply_states(
    graph: Graph, domain: int, first: int, end: int, slot: int, count: int, like: Any
) -> bool:
    """Multiply two vectors of states at a time; the last ones overlap. No entry is above 1, so products only fall."""
    low, high = filled(like, np.inf), filled(like, -np.inf)
    for start in range(0, count, 2 * width(like)):
        one, other = min(start, count - width(like)), min(start + width(like), count - width(like))
        a, b = load_like(graph.base, slot + one, like), load_like(graph.base, slot + other, like)
        for i in range(first, end):
            soon = np.int64(graph.incoming[_u(i + LOOK_AHEAD // 4)])
            prefetch(graph.messages, soon + one)
            if count != 4:  # Its end may lie in the next line.
                prefetch(graph.messages, soon + other + width(like) - 1)
            at = np.int64(graph.incoming[_u(i)])
            a = times(domain, a, load_like(graph.messages, at + one, like))
            b = times(domain, b, load_like(graph.messages, at + other, like))
        low, high = smaller(low, smaller(a, b)), larger(high, larger(a, b))
        scale = rough_inverse(lane_max(high)) if domain == WEIGHTS and count <= 2 * width(like) else 1.0
        store(graph.beliefs, slot + one, a * scale)
        store(graph.beliefs, slot + other, b * scale)
    if domain == WEIGHTS and count > 2 * width(like):
        scale = rough_inverse(lane_max(high))
        for i in range(slot, slot + count):
            graph.beliefs[_u(i)] *= scale
    return all_less(LEAST_PRODUCT if domain == WEIGHTS else -np.inf, low)


@inlined
def binary_lanes(graph: Graph, variable: int, like: Any) -> tuple[int, Any, Any, int]:
    """For a vector's worth of variables, return the first slot, where their messages are listed, and their degrees.

    Also return the largest degree; or -1 unless all are binary, and none is a hub.
    """
    degrees, most = row_lengths(graph.incoming_starts, variable, like)
    slot, is_binary = variable, graph.common_size == 2
    if not graph.common_size:
        slot = np.int64(graph.slot_starts[_u(variable)])
        is_binary = graph.slot_starts[_u(variable + width(like))] == slot + width(like)
    firsts = look_up(graph.incoming_starts, spaced(like, variable, 1), 0)
    return slot, firsts, degrees, most if is_binary and most <= _MOST_DEGREE_IN_LANES else -1


@inlined
def multiply_binary(graph: Graph, domain: int, variable: int, like: Any) -> bool:
    """`multiply_out` for a vector's worth of variables, or return False if they are not all binary and plain."""
    slot, firsts, left, most = binary_lanes(graph, variable, like)
    if most < 0:
        return False
    prefetch_to_write(graph.beliefs, slot + LOOK_AHEAD)
    if graph.scattered:
        for i in range(firsts[0], np.int64(graph.incoming_starts[_u(variable + width(like))])):
            prefetch(graph.messages, np.int64(graph.incoming[_u(i + LOOK_AHEAD)]))
    odds = low = high = load_like(graph.base, slot, like)
    for i in range(most):
        message = gather(graph.messages, look_up(graph.incoming, firsts, i), 0)
        odds, left = times(domain, odds, if_less(0.0, left, message, unit(domain))), left - 1.0
        if domain == WEIGHTS:
            low, high = if_less(odds, low, odds, low), if_less(high, odds, odds, high)
    exact = (
        all_less(magnitude(odds), np.inf)
        if domain == MAX_SUM
        else all_less(TRUSTED, low) & all_less(high, 1.0 / TRUSTED)
    )
    if exact:
        store(graph.beliefs, slot, odds)
    return exact


@inlined
def plain_product(
    graph: Graph, domain: int, first: int, end: int, slot: int, offset: int
) -> tuple[float, bool]:
    """Multiply one slot of a base and its messages. Also return whether all weights were plain, or logs finite."""
    product = low = high = graph.base[_u(slot + offset)]
    for i in range(first, end):
        prefetch(graph.messages, np.int64(graph.incoming[_u(i + LOOK_AHEAD)]))
        entry = graph.messages[_u(graph.incoming[_u(i)] + offset)]
        product = times(domain, product, entry)
        if domain == WEIGHTS:
            low, high = smaller(smaller(product, entry), low), larger(larger(product, entry), high)
    if domain == MAX_SUM:
        return product, abs(product) < np.inf
    return product, (low > LEAST_PRODUCT) & (high < 1.0 / LEAST_PRODUCT)


@inlined
def multiply_out(graph: Graph, domain: int, variable: int) -> None:
    """belief = base * the product of all messages, in a fixed order."""
    (first, end), (slot, count) = incoming_of(graph, variable), slots_of(graph, variable)
    if count == 1:
        graph.beliefs[_u(slot)], exact = plain_product(graph, domain, first, end, slot, 0)
    elif domain == WEIGHTS and end - first > _MOST_PLAIN_FACTORS:
        exact = False
    elif count == 3:  # With a constant size, the loop over the states goes.
        exact = _multiply_states(graph, domain, first, end, slot, 3, zeros(2))
    elif count == 4:
        exact = _multiply_states(graph, domain, first, end, slot, 4, zeros(4))
    elif count <= 8:
        exact = _multiply_states(graph, domain, first, end, slot, min(count, 8), zeros(4))
    else:
        exact = _multiply_states(graph, domain, first, end, slot, count, zeros(4))
    if not exact:
        multiply_in_logs(graph, variable)


@compact_helper
def _replace_in_logs(graph: Graph, slot: int, count: int, value: int, source: Floats, at: int) -> None:
    domain = exact_domain(graph)
    for i in range(count):
        old, new = loaded(domain, graph.messages[value + i]), loaded(domain, source[at + i])
        belief = loaded(domain, graph.beliefs[slot + i])
        spared = loaded(domain, graph.spared[slot + i]) if abs(belief) == np.inf else belief
        if abs(old) < np.inf:  # A zero stays one.
            finite = abs(new) < np.inf
            spared = spared + (new - old) if finite else belief - old
            belief, graph.messages[value + i] = belief + (new - old), source[at + i]
        graph.scratch[BEFORE * graph.section_size + i] = belief
        graph.scratch[AFTER * graph.section_size + i] = spared
    _store_logs(graph, slot, count)


@inlined
def replace_message(graph: Graph, slot: int, count: int, value: int, source: Floats, at: int) -> None:
    """Store source[at:] as the message at `value`, and correct the belief at `slot`: belief *= new / old."""
    plain, high, products = True, 0.0, _u(BEFORE * graph.section_size)
    for i in range(count):
        old, new, belief = graph.messages[_u(value + i)], source[_u(at + i)], graph.beliefs[_u(slot + i)]
        if graph.maximise:
            product = belief + (new - old)
            plain &= abs(product) < np.inf
        else:
            product = belief * (new / old)
            plain &= is_within(old, TRUSTED) & is_within(new, TRUSTED)
            plain &= is_within(belief, COMPRESSED) & is_within(product, TRUSTED)
        graph.scratch[products + _u(i)], high = product, max(high, product)
    if not plain:
        _replace_in_logs(graph, slot, count, value, source, at)
        return
    scale = 1.0 if graph.maximise or count == 1 else 1.0 / high
    for i in range(count):
        graph.beliefs[_u(slot + i)] = graph.scratch[products + _u(i)] * scale
        graph.messages[_u(value + i)] = source[_u(at + i)]


@inlined
def state_log(domain: int, array: Floats, at: int, size: int, state: int) -> float:
    """Return the log of one state's entry in a message, base or belief."""
    if size != 2:
        return loaded(domain, array[at + state])
    off, on = from_odds(MAX_SUM, loaded(domain, array[at]))
    return on if state else off


@inlined
def _binary_probabilities(odds: Any) -> Any:
    return 1.0 / (1.0 + odds), odds / (1.0 + odds)


@inlined
def write_probabilities(graph: Graph, variable: int, size: int, out: Floats, at: int) -> int:
    """Write a normalised belief, and return its most probable state."""
    slot, best, total = slots_of(graph, variable)[0], 0, 0.0
    if size == 2 and not graph.maximise and is_within(graph.beliefs[_u(slot)], COMPRESSED):
        odds = graph.beliefs[_u(slot)]
        out[_u(at)], out[_u(at + 1)] = _binary_probabilities(odds)
        return int(odds > 1.0)
    plain, domain = size != 2 and not graph.maximise, exact_domain(graph)
    for state in range(size):
        entry = graph.beliefs[slot + state] if plain else state_log(domain, graph.beliefs, slot, size, state)
        out[at + state], best = entry, state if entry > out[at + best] else best
    high = 0.0 if plain else out[at + best]
    for state in range(size):
        entry = out[at + state]
        if not plain or entry < COMPRESSED:
            entry = loaded(domain, entry) if plain else entry - high
            entry = exp(entry) if entry > -700.0 else math.exp(entry)
        out[at + state], total = entry, total + entry
    for state in range(size):
        out[at + state] /= total
    return best


@inlined
def write_binary_probabilities(graph: Graph, variable: int, like: Any, out: Floats, at: int) -> float:
    """`write_probabilities` for a vector's worth of binary variables. Return the sum of their `log_mass`, or NaN."""
    odds = load_like(graph.beliefs, variable, like)
    if not is_within(odds, _PLAIN_ODDS):
        return np.nan
    off, on = _binary_probabilities(odds)
    scatter_pair(out, spaced(like, at, 2), 0, off, on)
    return -lane_sum(log(off))


@inlined
def log_mass(graph: Graph, variable: int, size: int, best: int, probabilities: Floats, at: int) -> float:
    """Return log sum(base * messages), given the belief and its most probable state."""
    if size == 2 and probabilities[at] > TRUSTED:
        return -log(probabilities[at])
    return log_product(graph, variable, 0 if size == 2 else best)[0] - log(probabilities[at + best])


@inlined
def best_state(graph: Graph, variable: int, size: int) -> int:
    slot, best = slots_of(graph, variable)[0], 0
    if size == 2:
        return int(graph.beliefs[_u(slot)] > 0.0)
    for state in range(size):
        best = state if graph.beliefs[_u(slot + state)] > graph.beliefs[_u(slot + best)] else best
    return best


@inlined
def write_binary_bases(graph: Graph, variable: int, like: Any, logs: Floats) -> float:
    """`write_base` for a vector's worth of binary variables. Return the sum of its results, or NaN."""
    off, on = gather_pair(logs, spaced(like, 2 * variable, 2), 0)
    if not all_less(magnitude(on - off), np.inf):
        return np.nan
    store(graph.base, variable, stored(exact_domain(graph), on - off))
    return lane_sum(off)


@inlined
def write_base(graph: Graph, variable: int, size: int, logs: Floats) -> float:
    """Store a variable's base from its states' logs, and return the log of the scale that this takes out."""
    slot, at, high = slots_of(graph, variable)[0], states_of(graph, variable)[0], -np.inf
    for state in range(size):
        high = max(high, logs[at + state])
    if high == -np.inf:
        graph.status[IMPOSSIBLE] = 1.0
    if size == 2:
        odds = logs[at + 1] - logs[at] if high > -np.inf else 0.0
        graph.base[slot] = stored(exact_domain(graph), odds)
        return logs[at] if odds < np.inf else high
    for state in range(size):
        graph.base[slot + state] = stored(
            exact_domain(graph), logs[at + state] - high if high > -np.inf else 0.0
        )
    return high
