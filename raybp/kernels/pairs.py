"""Synchronous rounds on pairwise tables without zeros, where every variable has the same states.

The number of states is a constant of each kernel, so its loops unroll onto the vector units. Sum-product
works in weights and max-sum in logs. Binary variables and messages are one number each, and their
factors go through in blocks: gather, compute across factors, scatter.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from raybp.arrays import Floats, Ints, ReadInts
from raybp.kernels.compiling import inlined, kernel, reduction
from raybp.kernels.extensions import larger, stack_floats

_BLOCK = 256
# Odds are capped at this before they meet a table, and products rescaled when they pass it.
ODDS_CAP = 2.0**500

# (tables, targets, messages, beliefs, products, exponents, damping, measure) -> the largest residual.
PairSweep = Callable[[Floats, Ints, Floats, Floats, Floats, Ints, float, bool], float]


@inlined
def _exp(x: float) -> float:
    """exp for x <= 0, to about 1e-14, in plain arithmetic so that it vectorises. For residuals only."""
    x = larger(x, -700.0)
    shifted = x * 1.4426950408889634 + 6755399441055744.0
    rest = x - (shifted - 6755399441055744.0) * 0.6931471805599453
    series = 1 / 362880 + rest * (1 / 3628800 + rest * (1 / 39916800))
    series = 1 / 120 + rest * (1 / 720 + rest * (1 / 5040 + rest * (1 / 40320 + rest * series)))
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * series))))
    return series * np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)


@inlined
def _sum_step(off: float, on: float, old: float, damping: float) -> tuple[float, float]:
    fresh_share, old_share = (1.0 - damping) * (1.0 + old), damping * (on + off)
    new = (fresh_share * on + old_share * old) / (fresh_share * off + old_share)
    return new, 2.0 * abs(on - old * off) / ((on + off) * (1.0 + old))


@inlined
def _log_odds_distance(a: float, b: float) -> float:
    """Return the L1 distance between two binary distributions given as log-odds."""
    small_a, small_b = _exp(-abs(a)), _exp(-abs(b))
    gap = abs(small_a - small_b) if a * b >= 0.0 else 1.0 - small_a * small_b
    return 2.0 * gap / ((1.0 + small_a) * (1.0 + small_b))


@cache
def pair_sweep(states: int, maximise: bool, shared: bool, rescales: bool) -> PairSweep:
    """Return the kernel for one round over a group. Without `measure`, max-sum skips the residual."""
    return _binary(maximise, shared, rescales) if states == 2 else _general(states, maximise, shared)


def _binary(maximise: bool, shared: bool, rescales: bool) -> PairSweep:
    step = 0 if shared else 4

    @kernel
    def binary_sweep(
        tables: Floats,
        targets: ReadInts,
        messages: Floats,
        beliefs: Floats,
        products: Floats,
        exponents: Ints,
        damping: float,
        measure: bool,
    ) -> float:
        heard, fresh = stack_floats(_BLOCK), stack_floats(_BLOCK)
        largest = 0.0
        for first in range(0, messages.size, _BLOCK):
            ends, values = targets[first : first + _BLOCK], messages[first : first + _BLOCK]
            table = tables[first // 2 * step :]
            for i in range(ends.size):
                heard[i] = beliefs[np.uint32(ends[i])]
            for f in range(ends.size // 2):
                t00, t01, t10, t11 = (
                    table[f * step],
                    table[f * step + 1],
                    table[f * step + 2],
                    table[f * step + 3],
                )
                old_a, old_b, a, b = values[2 * f], values[2 * f + 1], heard[2 * f], heard[2 * f + 1]
                if maximise:
                    # Both logs of a cavity are at most 0, so that certainty does not swamp the table.
                    a0, a1 = -larger(a - old_a, 0.0), -larger(old_a - a, 0.0)
                    b0, b1 = -larger(b - old_b, 0.0), -larger(old_b - b, 0.0)
                    fresh[2 * f] = larger(t10 + b0, t11 + b1) - larger(t00 + b0, t01 + b1)
                    fresh[2 * f + 1] = larger(t01 + a0, t11 + a1) - larger(t00 + a0, t10 + a1)
                else:
                    fresh[2 * f], move_a = _sum_step(
                        t00 * old_b + t01 * b, t10 * old_b + t11 * b, old_a, damping
                    )
                    fresh[2 * f + 1], move_b = _sum_step(
                        t00 * old_a + t10 * a, t01 * old_a + t11 * a, old_b, damping
                    )
                    largest = larger(largest, larger(move_a, move_b))
            if maximise and measure:
                for i in range(ends.size):
                    largest = larger(largest, _log_odds_distance(fresh[i], values[i]))
            for i in range(ends.size):
                values[i] = fresh[i] + damping * (values[i] - fresh[i]) if maximise else fresh[i]
            for i in range(ends.size):
                end = np.uint32(ends[i])
                product = products[end] + values[i] if maximise else products[end] * values[i]
                if rescales and not 1.0 / ODDS_CAP < product < ODDS_CAP:
                    exponents[end] += 1 if product > 1.0 else -1
                    product = product / ODDS_CAP if product > 1.0 else product * ODDS_CAP
                products[end] = product
        return largest

    return binary_sweep


def _general(states: int, maximise: bool, shared: bool) -> PairSweep:
    step, both = 0 if shared else states * states, 2 * states

    @kernel
    def general_sweep(
        tables: Floats,
        targets: ReadInts,
        messages: Floats,
        beliefs: Floats,
        products: Floats,
        exponents: Ints,
        damping: float,
        measure: bool,
    ) -> float:
        cavities, fresh = stack_floats(both), stack_floats(both)
        old, shares = stack_floats(both), stack_floats(both)
        largest = 0.0
        for f in range(targets.size // 2):
            table, values = tables[np.uint64(f * step) :], messages[np.uint64(f * both) :]
            for i in range(both):
                old[i] = values[i]
            for side in range(2):
                belief = beliefs[np.uint64(targets[2 * f + side]) * np.uint64(states) :]
                for s in range(states):
                    i = side * states + s
                    cavities[i] = belief[s] - old[i] if maximise else belief[s] / old[i]
            _multiply_both_ways(table, cavities, fresh, states, maximise)
            for side in range(2):
                _normalise(fresh[side * states : (side + 1) * states], states, maximise)
            if maximise and measure:
                for i in range(both):
                    shares[i] = old[i]
                for side in range(2):
                    _normalise(shares[side * states : (side + 1) * states], states, True)
                for i in range(both):
                    cavities[i], shares[i] = _exp(fresh[i]), _exp(shares[i])
                for side in range(2):
                    _normalise(cavities[side * states : (side + 1) * states], states, False)
                    _normalise(shares[side * states : (side + 1) * states], states, False)
            if measure:
                for side in range(2):
                    a, b = (cavities, shares) if maximise else (fresh, old)
                    largest = larger(largest, _distance(a[side * states :], b[side * states :], states))
            for i in range(both):
                fresh[i] = (1.0 - damping) * fresh[i] + damping * old[i]
                values[i] = fresh[i]
            for side in range(2):
                product = products[np.uint64(targets[2 * f + side]) * np.uint64(states) :]
                for s in range(states):
                    term = fresh[side * states + s]
                    product[s] = product[s] + term if maximise else product[s] * term
        return largest

    return general_sweep


@reduction
def _multiply_both_ways(table: Floats, cavities: Floats, fresh: Floats, states: int, maximise: bool) -> None:
    """Each entry of a result has one product, so reordering here cannot underflow."""
    for b in range(states):
        fresh[states + b] = -np.inf if maximise else 0.0
    for a in range(states):
        row, weight, result = table[a * states :], cavities[a], -np.inf if maximise else 0.0
        for b in range(states):
            if maximise:
                result = larger(result, row[b] + cavities[states + b])
                fresh[states + b] = larger(fresh[states + b], row[b] + weight)
            else:
                result += row[b] * cavities[states + b]
                fresh[states + b] += row[b] * weight
        fresh[a] = result


@reduction
def _normalise(entries: Floats, states: int, logarithmic: bool) -> None:
    scale = -np.inf if logarithmic else 0.0
    for s in range(states):
        scale = larger(scale, entries[s]) if logarithmic else scale + entries[s]
    scale = scale if logarithmic else 1.0 / scale
    for s in range(states):
        entries[s] = entries[s] - scale if logarithmic else entries[s] * scale


@reduction
def _distance(a: Floats, b: Floats, states: int) -> float:
    result = 0.0
    for s in range(states):
        result += abs(a[s] - b[s])
    return result
