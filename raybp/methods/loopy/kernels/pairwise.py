"""Synchronous rounds on pairwise tables without zeros, or on parity checks, where every variable has the same states.

The number of states is a constant of each kernel, so its loops unroll onto the vector units. Sum-product
works in weights and max-sum in logs. Binary variables and messages are one number each, and their
factors go through in blocks: gather, compute across factors, scatter.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from raybp._numba.compat import stack_floats
from raybp._numba.compiling import inlined, kernel
from raybp._numba.vectors import lane, lane_max, lane_sum, larger, load, quick_exp, store, with_lane
from raybp.arrays import Floats, Ints, ReadInts
from raybp.methods.loopy.kernels.barrier import Team, begin_round, is_last_round
from raybp.methods.loopy.kernels.updates import binary_update

_BLOCK, _CHECKS = 256, 64
PARITY_ODDS = 2.0**200  # A step multiplies two cavities and a message: five such odds stay finite.
# Odds are capped at this before they meet a table, and products rescaled when they pass it.
ODDS_CAP = 2.0**500

# (tables, targets, messages, beliefs, products, exponents, damping, measure, team) -> the largest residual.
PairSweep = Callable[[Floats, Ints, Floats, Floats, Floats, Ints, float, bool, Team], float]


@inlined
def _log_odds_distance(a: float, b: float) -> float:
    """Return the L1 distance between two binary distributions given as log-odds."""
    small_a, small_b = quick_exp(-abs(a)), quick_exp(-abs(b))
    gap = abs(small_a - small_b) if a * b >= 0.0 else 1.0 - small_a * small_b
    return 2.0 * gap / ((1.0 + small_a) * (1.0 + small_b))


@inlined
def _multiply_odds(products: Floats, exponents: Ints, variable: int, odds: float) -> None:
    product = products[variable] * odds
    if not 1.0 / ODDS_CAP < product < ODDS_CAP:
        exponents[variable] += 1 if product > 1.0 else -1
        product = product / ODDS_CAP if product > 1.0 else product * ODDS_CAP
    products[variable] = product


@inlined
def _shares(logs: Any) -> Any:
    weights = quick_exp(logs - lane_max(logs))
    return weights * (1.0 / lane_sum(weights))


@inlined
def _distance(a: Any, b: Any) -> float:
    return lane_sum(larger(a - b, b - a))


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
        always_measure: bool,
        team: Team,
    ) -> float:
        """odds = (table[0, 1] + c * table[1, 1]) / (table[0, 0] + c * table[1, 0]), for a cavity with odds c.

        tables: (factors or 1, 2, 2). targets, messages: (factors, 2). beliefs, products: (variables,).
        """
        heard, fresh = stack_floats(_BLOCK), stack_floats(_BLOCK)
        largest = 0.0
        for number in range(team.rounds):
            begin_round(team, number, beliefs, maximise, np.inf if maximise else ODDS_CAP)
            largest, measure = 0.0, always_measure or 0 < number == team.measured
            for first in range(0, messages.size, _BLOCK):
                ends, values = targets[first : first + _BLOCK], messages[first : first + _BLOCK]
                table = tables[first // 2 * step :]
                for i in range(ends.size):
                    heard[i] = beliefs[np.uint32(ends[i])]
                for f in range(ends.size // 2):
                    t00, t01, t10 = table[f * step], table[f * step + 1], table[f * step + 2]
                    t11 = table[f * step + 3]
                    old_a, old_b, a, b = values[2 * f], values[2 * f + 1], heard[2 * f], heard[2 * f + 1]
                    if maximise:
                        # Both logs of a cavity are at most 0, so that certainty does not swamp the table.
                        a0, a1 = -larger(a - old_a, 0.0), -larger(old_a - a, 0.0)
                        b0, b1 = -larger(b - old_b, 0.0), -larger(old_b - b, 0.0)
                        fresh[2 * f] = larger(t10 + b0, t11 + b1) - larger(t00 + b0, t01 + b1)
                        fresh[2 * f + 1] = larger(t01 + a0, t11 + a1) - larger(t00 + a0, t10 + a1)
                    else:
                        fresh[2 * f], move_a = binary_update(
                            t00 * old_b + t01 * b, t10 * old_b + t11 * b, old_a, damping
                        )
                        fresh[2 * f + 1], move_b = binary_update(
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
                    if rescales:
                        _multiply_odds(products, exponents, end, values[i])
                    else:
                        products[end] = products[end] + values[i] if maximise else products[end] * values[i]
            if is_last_round(team, number, largest):
                break
        return largest

    return binary_sweep


def _general(states: int, maximise: bool, shared: bool) -> PairSweep:
    step = 0 if shared else states * states

    @kernel
    def general_sweep(
        tables: Floats,
        targets: ReadInts,
        messages: Floats,
        beliefs: Floats,
        products: Floats,
        exponents: Ints,
        damping: float,
        always_measure: bool,
        team: Team,
    ) -> float:
        """message[t] = the sum or maximum over s of table[s, t] * cavity[s], each way.

        tables: (factors or 1, k, k). targets: (factors, 2). messages: (factors, 2, k). beliefs: (variables, k).
        """
        largest = 0.0
        for number in range(team.rounds):
            begin_round(team, number, beliefs, maximise, np.inf)
            largest, measure = 0.0, always_measure or 0 < number == team.measured
            for f in range(targets.size // 2):
                a, b, own = targets[2 * f] * states, targets[2 * f + 1] * states, 2 * f * states
                old_a, old_b = load(messages, own, states), load(messages, own + states, states)
                from_a, from_b = load(beliefs, a, states), load(beliefs, b, states)
                from_a, from_b = (
                    (from_a - old_a, from_b - old_b) if maximise else (from_a / old_a, from_b / old_b)
                )
                to_a, to_b = old_a, old_b * 0.0 - (np.inf if maximise else 0.0)
                for s in range(states):
                    row = load(tables, f * step + s * states, states)
                    if maximise:
                        to_a = with_lane(to_a, lane_max(row + from_b), s)
                        to_b = larger(to_b, row + lane(from_a, s))
                    else:
                        to_a, to_b = with_lane(to_a, lane_sum(row * from_b), s), to_b + row * lane(from_a, s)
                if maximise:
                    to_a, to_b = to_a - lane_max(to_a), to_b - lane_max(to_b)
                    if measure:
                        moves = (
                            _distance(_shares(to_a), _shares(old_a)),
                            _distance(_shares(to_b), _shares(old_b)),
                        )
                        largest = larger(largest, larger(moves[0], moves[1]))
                else:
                    to_a, to_b = to_a * (1.0 / lane_sum(to_a)), to_b * (1.0 / lane_sum(to_b))
                    largest = larger(largest, larger(_distance(to_a, old_a), _distance(to_b, old_b)))
                to_a = (1.0 - damping) * to_a + damping * old_a
                to_b = (1.0 - damping) * to_b + damping * old_b
                store(messages, own, to_a)
                store(messages, own + states, to_b)
                so_far = load(products, a, states)
                store(products, a, so_far + to_a if maximise else so_far * to_a)
                so_far = load(products, b, states)
                store(products, b, so_far + to_b if maximise else so_far * to_b)
            if is_last_round(team, number, largest):
                break
        return largest

    return general_sweep


@cache
def parity_sweep(arity: int, shared: bool) -> PairSweep:
    """Return sum-product for parity checks, on odds. Beliefs and messages must lie within PARITY_ODDS of 1."""
    step, size = 0 if shared else 2, arity * _CHECKS

    @kernel
    def parity_checks(
        tables: Floats,
        targets: ReadInts,
        messages: Floats,
        beliefs: Floats,
        products: Floats,
        exponents: Ints,
        damping: float,
        always_measure: bool,
        team: Team,
    ) -> float:
        """A message is the odds that the other variables' sum has the parity that the check needs.

        targets, messages: (checks, arity). beliefs, products: (variables,).
        """
        # Each holds a row per position and a column per check. Sums are odd over even, as cavities are on over off.
        cavities, old, before = stack_floats(size), stack_floats(size), stack_floats(size)
        after, largest = stack_floats(_CHECKS), 0.0
        for first in range(0, messages.size // arity, _CHECKS):
            count = min(_CHECKS, messages.size // arity - first)
            ends, values = targets[first * arity :], messages[first * arity :]
            for f in range(count):
                for position in range(arity):
                    old[position * _CHECKS + f] = values[f * arity + position]
                    cavities[position * _CHECKS + f] = beliefs[np.uint32(ends[f * arity + position])]
                before[f] = after[f] = 0.0
            for at in range(0, size, _CHECKS):
                for f in range(count):
                    cavities[at + f] /= old[at + f]
                    if at:
                        before[at + f] = _either(before[at - _CHECKS + f], cavities[at - _CHECKS + f])
            for at in range(size - _CHECKS, -1, -_CHECKS):
                for f in range(count):
                    even, odd = 1.0 + before[at + f] * after[f], before[at + f] + after[f]
                    off, on = (odd, even) if tables[(first + f) * step + 1] == 0.0 else (even, odd)
                    old[at + f], move = binary_update(off, on, old[at + f], damping)
                    after[f], largest = _either(after[f], cavities[at + f]), larger(largest, move)
            for f in range(count):
                for position in range(arity):
                    values[f * arity + position] = old[position * _CHECKS + f]
                    target = np.uint32(ends[f * arity + position])
                    _multiply_odds(products, exponents, target, old[position * _CHECKS + f])
        return largest

    return parity_checks


@inlined
def _either(a: float, b: float) -> float:
    """Return the odds that exactly one of two is on."""
    return (a + b) / (1.0 + a * b)
