"""Recomputing a factor's messages: their residuals, damping, and the fall back from weights to logs.

Sum-product first tries weights. Its errors there are absolute and tiny, so a result is right to the last bit or
two unless it is tiny itself. If one is, the factor is done again in logs. A zero is only ever found in logs, and
then stays: the states that messages rule out can only grow in number.

A residual below `floor` may be given as 0.
"""

from typing import Any

import numpy as np

from raybp._numba.compiling import compact_helper, inlined
from raybp._numba.elementary import exp, log, magnitude
from raybp._numba.vectors import all_less, filled, if_less, lane_max, lane_sum, larger, smaller
from raybp.methods.loopy.kernels.domains import (
    LOGS,
    MAX_SUM,
    TRUSTED,
    WEIGHTS,
    inverse,
    over,
    plus,
    stored,
    times,
    zero,
)
from raybp.methods.loopy.kernels.graph import (
    CAVITIES,
    DOMAIN,
    FRESH,
    IMPOSSIBLE,
    LEAST_WEIGHT,
    LOG_BOUND,
    OLD,
    RESIDUALS,
    VALUES,
    Graph,
    Site,
    field,
    get,
    offsets_at,
    put,
    size_at,
    slots_for,
    with_shape,
)
from raybp.methods.loopy.kernels.sum_product import factor_to_variable, variable_to_factor

BETHE = -1.0  # In place of a damping: find the factor's term of the Bethe log Z, and no messages.


@compact_helper
def _distance_in_logs(graph: Graph, at: int, size: int, like: Any) -> Any:
    """Return the L1 distance between the distributions whose logs, none above 0, are in FRESH and OLD."""
    fresh_mass = old_mass = distance = filled(like, 0.0)
    for i in range(at, at + size):
        fresh, old = exp(get(graph, FRESH, i, like)), exp(get(graph, OLD, i, like))
        put(graph, FRESH, i, fresh)
        put(graph, OLD, i, old)
        fresh_mass, old_mass = fresh_mass + fresh, old_mass + old
    for i in range(at, at + size):
        gap = get(graph, FRESH, i, like) * old_mass - get(graph, OLD, i, like) * fresh_mass
        distance = distance + magnitude(gap)
    return distance / (fresh_mass * old_mass)


@inlined
def _damp(domain: int, fresh: Any, old: Any, damping: float) -> Any:
    """Mix probabilities in sum-product and logs in max-sum. A recomputed zero stays a zero."""
    if domain == WEIGHTS:
        return (1.0 - damping) * fresh + damping * old
    if damping == 0.0:
        return fresh
    if domain == MAX_SUM:
        return (1.0 - damping) * fresh + damping * if_less(-np.inf, old, old, fresh)
    return if_less(-np.inf, fresh, plus(LOGS, fresh + log(1.0 - damping), old + log(damping)), fresh)


@inlined
def _update_finite(
    graph: Graph, at: int, value: int, size: int, like: Any, damping: float, floor: float
) -> tuple[Any, bool]:
    """`_update` for max-sum in a third of the operations. It is not sound if an entry is zero or saturates."""
    high = low = get(graph, FRESH, at, like)
    old_high = old_low = get(graph, OLD, at, like)
    for i in range(at + 1, at + size):
        fresh, old = get(graph, FRESH, i, like), get(graph, OLD, i, like)
        high, low = larger(high, fresh), smaller(low, fresh)
        old_high, old_low = larger(old_high, old), smaller(old_low, old)
    moved = new = filled(like, 0.0)
    if not all_less(high - graph.status[LOG_BOUND], if_less(-np.inf, old_low, low, -np.inf)):
        return moved, False
    for i in range(size):
        fresh, old = get(graph, FRESH, at + i, like) - high, get(graph, OLD, at + i, like) - old_high
        earlier, new = new, (1.0 - damping) * fresh + damping * old
        if size != 2:
            put(graph, VALUES, value + i, new)
        elif i:
            put(graph, VALUES, value, new - earlier)
    if floor == np.inf:
        return moved, True
    for i in range(at, at + size):
        fresh, old = get(graph, FRESH, i, like) - high, get(graph, OLD, i, like) - old_high
        put(graph, FRESH, i, fresh)
        put(graph, OLD, i, old)
        moved = larger(moved, magnitude(fresh - old))
    return _distance_in_logs(graph, at, size, like) if lane_max(moved) > floor else filled(like, 0.0), True


@inlined
def _update(
    graph: Graph, at: int, value: int, size: int, like: Any, domain: int, damping: float, floor: float
) -> tuple[Any, bool]:
    """Turn one position's rows of FRESH into its damped message in VALUES. Return its residual, and if it is sound."""
    if domain == MAX_SUM:
        residual, sound = _update_finite(graph, at, value, size, like, damping, floor)
        if sound:
            return residual, True
    fresh_total = old_total = filled(like, zero(domain))
    least = filled(like, 1.0)
    for i in range(at, at + size):
        fresh, old = get(graph, FRESH, i, like), get(graph, OLD, i, like)
        if domain == WEIGHTS:
            least, fresh = smaller(least, if_less(0.0, old, fresh, 1.0)), if_less(0.0, old, fresh, 0.0)
            put(graph, FRESH, i, fresh)
        fresh_total, old_total = plus(domain, fresh_total, fresh), plus(domain, old_total, old)
    if domain != WEIGHTS and not all_less(-np.inf, fresh_total):
        graph.status[IMPOSSIBLE] = 1.0  # The message is left as it was.
        for i in range(at, at + size):
            fresh, old = get(graph, FRESH, i, like), get(graph, OLD, i, like)
            put(graph, FRESH, i, if_less(-np.inf, fresh_total, fresh, old))
        fresh_total = if_less(-np.inf, fresh_total, fresh_total, old_total)
    fresh_scale, old_scale = inverse(domain, fresh_total), inverse(domain, old_total)
    residual = new = filled(like, 0.0)
    for i in range(size):
        fresh = times(domain, get(graph, FRESH, at + i, like), fresh_scale)
        old = times(domain, get(graph, OLD, at + i, like), old_scale)
        if domain == WEIGHTS:
            residual = residual + magnitude(fresh - old)
        else:  # Logs that move by no more than this move the distribution by no more than it.
            fresh = if_less(-np.inf, fresh, larger(fresh, -graph.status[LOG_BOUND]), fresh)
            residual = if_less(residual, magnitude(fresh - old), magnitude(fresh - old), residual)
            put(graph, FRESH, at + i, fresh)
            put(graph, OLD, at + i, old)
        earlier, new = new, _damp(domain, fresh, old, damping)
        if size != 2:
            put(graph, VALUES, value + i, stored(domain, new))
        elif i:
            put(graph, VALUES, value, stored(domain, over(domain, new, earlier)))
    if domain == WEIGHTS:
        return residual, all_less(graph.status[LEAST_WEIGHT], least)
    if lane_max(residual) <= floor:
        return filled(like, 0.0), True
    return _distance_in_logs(graph, at, size, like), True


@inlined
def _bethe_term(graph: Graph, site: Site, like: Any, domain: int) -> float:
    """Return log sum(factor * cavities) less each log sum(cavity * message), summed over the lanes; or NaN."""
    term, at = filled(like, 0.0), 0
    for step in range(site.arity + 1):
        size, mass = size_at(graph, site, max(step - 1, 0)), filled(like, zero(domain))
        for i in range(at, at + size):
            message = get(graph, OLD if step else FRESH, i, like)
            mass = plus(domain, mass, times(domain, get(graph, CAVITIES, i, like), message))
        if domain == WEIGHTS and not all_less(TRUSTED, mass):
            return np.nan
        if not all_less(-np.inf, mass):
            return -np.inf
        mass = log(mass) if domain == WEIGHTS else mass
        term, at = (term - mass, at + size) if step else (mass, at)
    return lane_sum(term)


@inlined
def recompute_in(
    graph: Graph, site: Site, like: Any, domain: int, low: int, high: int, damping: float, floor: float
) -> float:
    if not variable_to_factor(graph, site, like, domain):
        return np.nan
    factor_to_variable(graph, site, like, domain)
    if domain != MAX_SUM and damping == BETHE:
        return _bethe_term(graph, site, like, domain)
    (at, value), largest = offsets_at(graph, site, low), filled(like, 0.0)
    for position in range(low, high):
        size = size_at(graph, site, position)
        residual, trusted = _update(graph, at, value, size, like, domain, damping, floor)
        if not trusted:
            return np.nan
        put(graph, RESIDUALS, position, residual)
        at, value, largest = at + size, value + slots_for(size), larger(largest, residual)
    return lane_max(largest)


@compact_helper
def recompute(
    graph: Graph, site: Site, like: Any, low: int, high: int, damping: float, floor: float
) -> float:
    """Write the damped messages to positions `low` up to `high` to VALUES, and their residuals to RESIDUALS.

    Return the largest residual. Nothing is stored.
    """
    domain, site = field(graph, site.row, DOMAIN), with_shape(site, 0, site.arity)
    if domain == MAX_SUM:
        return recompute_in(graph, site, like, MAX_SUM, low, high, damping, floor)
    result = (
        recompute_in(graph, site, like, WEIGHTS, low, high, damping, floor) if domain == WEIGHTS else np.nan
    )
    return result if result == result else recompute_in(graph, site, like, LOGS, low, high, damping, floor)
