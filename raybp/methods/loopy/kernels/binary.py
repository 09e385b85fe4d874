"""`updates.recompute` for factors on binary variables, with one division a message where it takes five.

It works on odds, and is sound only while they are far from zero and infinity. The caller then falls back.
"""

from typing import Any

import numpy as np

from raybp._numba.compiling import inlined
from raybp._numba.elementary import exp, log, magnitude, rough_inverse
from raybp._numba.lanes import gather, gather_pair, look_up, spaced
from raybp._numba.vectors import all_less, filled, if_less, lane_max, lane_sum, larger, smaller
from raybp.methods.loopy.kernels.domains import MAX_SUM, TRUSTED, WEIGHTS, is_within, times
from raybp.methods.loopy.kernels.graph import (
    CAVITIES,
    DONE,
    FRESH,
    LEAST_WEIGHT,
    LOG_BOUND,
    TABLE_STEP,
    VALUES,
    Graph,
    Site,
    field,
    get,
    put,
    read_rows,
)
from raybp.methods.loopy.kernels.sum_product import factor_to_variable

_LARGEST_ODDS = 2.0**1000


@inlined
def _cavity(domain: int, belief: Any, own: Any) -> tuple[Any, Any, bool]:
    """Return both entries of belief / own, whose weights total from 1 to 2, and whether they are sound."""
    if domain == MAX_SUM:  # Both logs are at most 0, so that certainty does not swamp the table.
        return smaller(own - belief, 0.0), smaller(belief - own, 0.0), all_less(magnitude(own), np.inf)
    belief = smaller(belief, _LARGEST_ODDS)
    scale = rough_inverse(own + belief)
    return own * scale, belief * scale, is_within(own, TRUSTED)


@inlined
def _damped(domain: int, off: Any, on: Any, old: Any, damping: float) -> Any:
    """Return the damped message, given its fresh entries, which are at most 2."""
    if domain == MAX_SUM:
        return (on - off) + damping * (old - (on - off))
    if not damping:
        return on / off
    fresh_share, old_share = (1.0 - damping) * (1.0 + old), damping * (on + off)
    return (fresh_share * on + old_share * old) / (fresh_share * off + old_share)


@inlined
def _residual(domain: int, off: Any, on: Any, old: Any, floor: float) -> Any:
    """Sum-product measures it whatever the floor, since a branch would cost more than the division."""
    if domain == WEIGHTS:
        return 2.0 * magnitude(on - old * off) / ((on + off) * (1.0 + old))
    fresh = on - off
    if all_less(magnitude(fresh - old), 2.0 * floor):
        return filled(old, 0.0)
    small_fresh, small_old = exp(0.0 - magnitude(fresh)), exp(0.0 - magnitude(old))
    gap = if_less(fresh * old, 0.0, 1.0 - small_fresh * small_old, magnitude(small_fresh - small_old))
    return 2.0 * gap / ((1.0 + small_fresh) * (1.0 + small_old))


@inlined
def _is_sound(graph: Graph, domain: int, off: Any, on: Any) -> bool:
    if domain == MAX_SUM:
        return all_less(magnitude(on - off), graph.status[LOG_BOUND])
    return all_less(graph.status[LEAST_WEIGHT], smaller(on, off))


@inlined
def _update(
    graph: Graph, domain: int, off: Any, on: Any, old: Any, damping: float, floor: float
) -> tuple[Any, Any, bool]:
    """Return the damped message, its residual, and whether they are sound."""
    residual = _residual(domain, off, on, old, floor) if floor < np.inf else filled(old, 0.0)
    return _damped(domain, off, on, old, damping), residual, _is_sound(graph, domain, off, on)


@inlined
def _through(domain: int, table: Any, zero: Any, one: Any) -> tuple[Any, Any]:
    """Return both entries of a message. table: the four of a 2 x 2 table, with the target's state first."""
    if domain == MAX_SUM:
        return larger(table[0] + zero, table[1] + one), larger(table[2] + zero, table[3] + one)
    return table[0] * zero + table[1] * one, table[2] * zero + table[3] * one


@inlined
def binary_factor(graph: Graph, site: Site, like: Any, domain: int, damping: float, floor: float) -> float:
    """Write all the damped messages to VALUES. Return the largest residual, or NaN if they are not sound."""
    ends, sound, largest = spaced(like, site.first, site.arity), True, filled(like, 0.0)
    read_rows(graph, graph.messages, spaced(like, site.value, site.arity), site.arity, VALUES, 0, False)
    for position in range(site.arity):
        belief = gather(graph.beliefs, look_up(graph.slots, ends, position), 0)
        off, on, fine = _cavity(domain, belief, get(graph, VALUES, position, like))
        half = 0.0 if domain == MAX_SUM else 0.5  # Or the messages would grow with the arity.
        put(graph, CAVITIES, 2 * position, times(domain, off, half))
        put(graph, CAVITIES, 2 * position + 1, times(domain, on, half))
        sound &= fine
    if not sound:
        return np.nan
    factor_to_variable(graph, site, like, domain)
    for position in range(site.arity):
        off, on = get(graph, FRESH, 2 * position, like), get(graph, FRESH, 2 * position + 1, like)
        new, residual, fine = _update(
            graph, domain, off, on, get(graph, VALUES, position, like), damping, floor
        )
        put(graph, VALUES, position, new)
        largest, sound = larger(largest, if_less(0.0, residual, residual, 0.0)), sound & fine
    return lane_max(largest) if sound else np.nan


@inlined
def binary_message(
    graph: Graph, domain: int, table: Any, belief: Any, back: Any, old: Any, damping: float, floor: float
) -> tuple[Any, Any, bool]:
    """`_update` for one message of a 2 x 2 table. belief, back: the source's, and the message to it."""
    zero, one, fine = _cavity(domain, belief, back)
    off, on = _through(domain, table, zero, one)
    new, residual, sound = _update(graph, domain, off, on, old, damping, floor)
    return new, residual, sound & fine


@inlined
def is_masked(graph: Graph, site: Site, like: Any) -> bool:
    """Whether a query has removed any of these pairs. The functions below must not be given one."""
    return graph.masked.size > 0 and not all_less(gather(graph.masked, spaced(like, site.first, 2), 0), 1.0)


@inlined
def _read_pair(graph: Graph, site: Site, like: Any) -> Any:
    """Return a 2 x 2 table's entries, its variables' beliefs, and its messages."""
    ends, tables = spaced(like, site.first, 2), spaced(like, site.table, field(graph, site.row, TABLE_STEP))
    (t00, t01), (t10, t11) = gather_pair(graph.tables, tables, 0), gather_pair(graph.tables, tables, 2)
    old_a, old_b = gather_pair(graph.messages, spaced(like, site.value, 2), 0)
    a = gather(graph.beliefs, look_up(graph.slots, ends, 0), 0)
    b = gather(graph.beliefs, look_up(graph.slots, ends, 1), 0)
    return t00, t01, t10, t11, a, b, old_a, old_b


@inlined
def pair_bethe_term(graph: Graph, site: Site, like: Any) -> float:
    """`updates._bethe_term` for a 2 x 2 table, with one logarithm."""
    t00, t01, t10, t11, a, b, old_a, old_b = _read_pair(graph, site, like)
    (a0, a1, sound_a), (b0, b1, sound_b) = _cavity(WEIGHTS, a, old_a), _cavity(WEIGHTS, b, old_b)
    mass = a0 * (t00 * b0 + t01 * b1) + a1 * (t10 * b0 + t11 * b1)
    masses = (a0 + a1 * old_a) * (b0 + b1 * old_b)
    graph.work[DONE] += 16
    sound = sound_a & sound_b & all_less(TRUSTED, mass) & is_within(masses, TRUSTED)
    return lane_sum(log(mass / masses)) if sound else np.nan


@inlined
def binary_pair(
    graph: Graph, site: Site, like: Any, domain: int, damping: float, floor: float
) -> tuple[Any, Any, Any, bool]:
    """Work on a 2 x 2 table in registers. Return both messages, their larger residual, and whether they are sound.

    No branch comes between the two messages, so the processor works on both at once.
    """
    t00, t01, t10, t11, a, b, old_a, old_b = _read_pair(graph, site, like)
    (a0, a1, fine_a), (b0, b1, fine_b) = _cavity(domain, a, old_a), _cavity(domain, b, old_b)
    off_a, on_a = _through(domain, (t00, t01, t10, t11), b0, b1)
    off_b, on_b = _through(domain, (t00, t10, t01, t11), a0, a1)
    sound = fine_a & fine_b & _is_sound(graph, domain, off_a, on_a) & _is_sound(graph, domain, off_b, on_b)
    new_a, new_b = _damped(domain, off_a, on_a, old_a, damping), _damped(domain, off_b, on_b, old_b, damping)
    moved = filled(like, 0.0)
    if floor < np.inf:
        moved = larger(
            _residual(domain, off_a, on_a, old_a, floor), _residual(domain, off_b, on_b, old_b, floor)
        )
    return new_a, new_b, moved, sound
