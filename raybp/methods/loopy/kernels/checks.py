"""Comparing a variable's belief with that of a trial, in which every message has been recomputed undamped."""

from typing import Any

import numpy as np

from raybp._numba.compiling import compact_helper, inlined
from raybp._numba.elementary import exp, magnitude
from raybp._numba.lanes import (
    gather,
    look_up,
    prefetch,
)
from raybp._numba.vectors import (
    all_less,
    if_less,
    lane_max,
    load_like,
    smaller,
)
from raybp.methods.loopy.kernels.beliefs import (
    LOOK_AHEAD,
    best_state,
    binary_lanes,
    incoming_of,
    slots_of,
    state_log,
    write_probabilities,
)
from raybp.methods.loopy.kernels.domains import (
    TRUSTED,
    is_within,
)
from raybp.methods.loopy.kernels.graph import (
    AFTER,
    BEFORE,
    DONE,
    LOG_BOUND,
    Graph,
    exact_domain,
)

_CERTAIN = 250.0  # Log odds.
_u = np.uint64


@compact_helper
def _miscalibration(graph: Graph, trial: Graph, variable: int, size: int, value: int) -> float:
    """Compare a variable's belief b, in BEFORE, with b', a factor's marginal: b' = b * fresh / old, normalised.

    Return the larger of their L1 distance and the square of max(b' / b) - 1. If no b' is much above its b,
    the beliefs on a part without loops are right. That holds however small the entries are, where strong
    news could otherwise hide; and entries that only fall, as they do for ever around some loops, pass.
    """
    beliefs = graph.scratch[BEFORE * graph.section_size :]
    ratios = graph.scratch[AFTER * graph.section_size :]
    slot, top, mass, moved = slots_of(graph, variable)[0], -np.inf, 0.0, 0.0
    for state in range(size):
        ratios[state] = -np.inf
        if beliefs[state] > 0.0 or state_log(exact_domain(graph), graph.beliefs, slot, size, state) > -np.inf:
            fresh = state_log(exact_domain(graph), trial.messages, value, size, state)
            ratios[state] = fresh - state_log(exact_domain(graph), graph.messages, value, size, state)
        top = max(top, ratios[state])
    for state in range(size):
        ratios[state] = exp(ratios[state] - top)
        mass += beliefs[state] * ratios[state]
    mass = max(mass, 1e-100)
    for state in range(size):
        moved += beliefs[state] * abs(ratios[state] / mass - 1.0)
    return max(moved, (1.0 / mass - 1.0) ** 2)


@inlined
def _is_calibrated(graph: Graph, trial: Graph, size: int, best: int, value: int, tolerance: float) -> bool:
    """Whether a bound without logs puts `_miscalibration` below the tolerance.

    It uses each state's growth beside the best state's: the share by which that multiplies its probability.
    """
    moved, sound = 0.0, True
    for state in range(1 if size == 2 else size):
        fresh, old = trial.messages[_u(value + state)], graph.messages[_u(value + state)]
        if size == 2:
            state, fresh, old = (0, old, fresh) if best else (1, fresh, old)
            fresh_best = old_best = 0.0 if graph.maximise else 1.0
        else:
            fresh_best, old_best = trial.messages[_u(value + best)], graph.messages[_u(value + best)]
        if graph.maximise:
            growth = 1.1 * ((fresh - old if fresh != old else 0.0) - (fresh_best - old_best))
        else:
            growth = (fresh / old if fresh != old else 1.0) * (old_best / fresh_best) - 1.0
            if fresh != old and not (is_within(old, TRUSTED) & is_within(fresh, TRUSTED)):
                # Compressed weights show only the sign.
                growth = -1.0 if fresh < old and growth < 0.0 else np.inf
            sound &= (old_best > TRUSTED) & (fresh_best > TRUSTED)
        sound &= growth * abs(growth) < min(tolerance, 0.01) / 4
        moved += graph.scratch[_u(BEFORE * graph.section_size + state)] * abs(growth)
    if size == 2:  # The distance is 2 p (1 - p) |growth| / (1 + p growth).
        moved *= graph.scratch[_u(BEFORE * graph.section_size + best)]
    return sound & (2.05 * moved < min(tolerance, 0.01))


@inlined
def compare_binary(graph: Graph, trial: Graph, variable: int, like: Any, tolerance: float) -> float:
    """`compare` for a vector's worth of variables, if all are binary and plainly settled. Otherwise return NaN."""
    slot, firsts, degrees, most = binary_lanes(graph, variable, like)
    if most < 0:
        return np.nan
    odds, fresh_odds = load_like(graph.beliefs, slot, like), load_like(trial.beliefs, slot, like)
    if graph.maximise:
        odds, fresh_odds = exp(smaller(odds, _CERTAIN)), exp(smaller(fresh_odds, _CERTAIN))
    odds, fresh_odds = smaller(odds, 1.0 / TRUSTED), smaller(fresh_odds, 1.0 / TRUSTED)
    off = 1.0 / (1.0 + odds)
    moved, spread = 2.0 * magnitude(off - 1.0 / (1.0 + fresh_odds)), odds * off * off
    sound, bound = all_less(moved, tolerance), min(tolerance, 0.01)
    for i in range(most if sound else 0):
        places = look_up(graph.incoming, firsts, i)
        old, fresh = gather(graph.messages, places, 0), gather(trial.messages, places, 0)
        if graph.maximise:
            growth = 1.1 * if_less(1.0, odds, old - fresh, fresh - old)
        else:
            growth = if_less(1.0, odds, old, fresh) / if_less(1.0, odds, fresh, old) - 1.0
            sound &= is_within(if_less(i, degrees, old, 1.0), TRUSTED) & is_within(
                if_less(i, degrees, fresh, 1.0), TRUSTED
            )
        growth = if_less(i, degrees, growth, 0.0)
        sound &= all_less(growth * magnitude(growth), bound / 4) & all_less(
            2.05 * spread * magnitude(growth), bound
        )
    return lane_max(moved) if sound else np.nan


@inlined
def compare(
    graph: Graph, trial: Graph, variable: int, size: int, first: int, end: int, tolerance: float
) -> float:
    """Return how far a belief moves in a trial or, if it reaches the tolerance, these messages' miscalibration."""
    before, after, worst = BEFORE * graph.section_size, AFTER * graph.section_size, 0.0
    best = write_probabilities(graph, variable, size, graph.scratch, before)
    write_probabilities(trial, variable, size, graph.scratch, after)
    for state in range(size):
        worst += abs(graph.scratch[_u(before + state)] - graph.scratch[_u(after + state)])
    graph.work[DONE] += 4 * size * (end - first)
    for i in range(first, end):
        value, later = np.int64(graph.incoming[_u(i)]), np.int64(graph.incoming[_u(i + LOOK_AHEAD // 4)]) + 1
        prefetch(graph.messages, later)
        prefetch(trial.messages, later)
        if value < graph.factor_values and not _is_calibrated(graph, trial, size, best, value, tolerance):
            off = _miscalibration(graph, trial, variable, size, value)
            worst = max(worst, off if off >= tolerance else 0.0)
    return min(worst, 2.0)


@inlined
def clear_state(graph: Graph, trial: Graph, variable: int, size: int) -> int:
    """Return the best state after max-sum, if it stays ahead whichever messages take their values in a trial; or -1.

    Each of the variable's factors then has it in its own best entry, so deciding neighbours likewise cannot change it.
    """
    (first, end), slot = incoming_of(graph, variable), slots_of(graph, variable)[0]
    best, rounding = best_state(graph, variable, size), 1e-9 + 1e-13 * graph.status[LOG_BOUND]
    if size == 2:
        lead, sign = abs(graph.beliefs[_u(slot)]), np.copysign(1.0, graph.beliefs[_u(slot)])
        for i in range(first, end if lead < np.inf else first):
            gain = sign * (graph.messages[graph.incoming[_u(i)]] - trial.messages[graph.incoming[_u(i)]])
            lead -= if_less(gain, 0.0, 0.0, gain)
        return best if lead > rounding else -1
    is_clear = True
    for state in range(size):
        lead = graph.beliefs[_u(slot + best)] - graph.beliefs[_u(slot + state)]
        for i in range(first, end if lead < np.inf else first):
            other, own = _u(graph.incoming[_u(i)] + state), _u(graph.incoming[_u(i)] + best)
            gain = (trial.messages[other] - graph.messages[other]) - (
                trial.messages[own] - graph.messages[own]
            )
            lead -= if_less(gain, 0.0, 0.0, gain)
        is_clear &= (state == best) | (lead > rounding)
    return best if is_clear else -1
