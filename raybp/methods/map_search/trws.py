"""Convergent max-sum: TRW-S, as extended to factors of any arity (Kolmogorov, 2015).

A message moves log weight between a factor and a variable, and so changes no assignment's score. The sum
of each factor's and each variable's maximum is then an upper bound, which no update raises.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.compiling import by_reference, helper, inlined, kernel
from raybp.arrays import Floats, Ints, Longs


@by_reference
class LogPotentials(NamedTuple):
    """A model as finite logs, a zero being a large penalty. A slot is one variable of one factor."""

    cardinalities: Ints
    state_starts: Longs
    slot_starts: Longs  # Per factor.
    slot_variables: Ints
    slot_factors: Ints
    strides: Longs  # Per slot.
    variable_starts: Longs
    variable_slots: Ints
    table_starts: Longs
    logs: Floats


@by_reference
class Dual(NamedTuple):
    """The messages of TRW-S."""

    message_starts: Longs  # Per slot.
    messages: Floats  # Taken from the factor and given to the variable.
    beliefs: Floats  # Each variable's own logs and its messages.
    table: Floats  # Working memory.
    best: Floats
    scores: Floats


@helper
def _remainder(model: LogPotentials, dual: Dual, factor: int, skipped: int, states: Ints) -> int:
    """Write a factor's logs less its messages but one, ruling out what differs from any `states` given."""
    first, size = model.table_starts[factor], model.table_starts[factor + 1] - model.table_starts[factor]
    table, logs = dual.table, model.logs[first:]
    for i in range(size):
        table[i] = logs[i]
    for slot in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
        if slot != skipped:
            variable, stride = model.slot_variables[slot], model.strides[slot]
            count, known = model.cardinalities[variable], states[variable] if states.size else -1
            message = dual.messages[dual.message_starts[slot] :]
            for block in range(0, size, count * stride):
                for s in range(count):
                    taken = message[s] if known < 0 or known == s else np.inf
                    for i in range(block + s * stride, block + (s + 1) * stride):
                        table[np.uint64(i)] -= taken
    return size


@helper
def _maximise_any(model: LogPotentials, dual: Dual, slot: int, states: Ints) -> None:
    size = _remainder(model, dual, np.int64(model.slot_factors[slot]), slot, states)
    count, stride, top = model.cardinalities[model.slot_variables[slot]], model.strides[slot], -np.inf
    for s in range(count):
        best = -np.inf
        for block in range(s * stride, size, count * stride):
            for i in range(block, block + stride):
                best = max(best, dual.table[np.uint64(i)])
        dual.best[s], top = best, max(top, best)
    for s in range(count):
        dual.best[s] -= top


@inlined
def _maximise(model: LogPotentials, dual: Dual, slot: int, states: Ints) -> None:
    """Write to `best` the remainder's maximum for each state of the slot's variable, less the overall one."""
    factor = np.uint32(model.slot_factors[slot])
    first = model.table_starts[factor]
    is_pair = model.slot_starts[factor + 1] - model.slot_starts[factor] == 2
    is_binary = dual.message_starts[slot + 1] - dual.message_starts[slot] == 2
    # On a 2 x 2 table, setting up the loops would take most of the time.
    if not (is_pair & is_binary & (model.table_starts[factor + 1] - first == 4)):
        _maximise_any(model, dual, slot, states)
        return
    other = np.uint64(2 * model.slot_starts[factor] + 1 - slot)
    own, theirs, at = model.strides[slot], model.strides[other], np.uint64(dual.message_starts[other])
    known = states[model.slot_variables[other]] if states.size else -1
    a, b = (
        np.inf if known == 1 else dual.messages[at],
        np.inf if known == 0 else dual.messages[at + np.uint64(1)],
    )
    logs = model.logs[first:]
    zero = max(logs[0] - a, logs[np.uint64(theirs)] - b)
    one = max(logs[np.uint64(own)] - a, logs[3] - b)
    dual.best[0], dual.best[1] = zero - max(zero, one), one - max(zero, one)


@inlined
def _reaches(model: LogPotentials, slot: int, direction: int) -> bool:
    """Whether the slot's factor has a variable further on in this direction."""
    factor = model.slot_factors[slot]
    for other in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
        if (model.slot_variables[other] - model.slot_variables[slot]) * direction > 0:
            return True
    return False


@kernel
def sweep(model: LogPotentials, dual: Dual, first: int, last: int, direction: int, states: Ints) -> None:
    """Visit range(first, last, direction): collect from the factors behind, and share out to those ahead.

    Unless `states` is empty, also choose each variable's state given those before it. Later ones must be -1.
    """
    for variable in range(first, last, direction):
        count, belief = model.cardinalities[variable], dual.beliefs[model.state_starts[variable] :]
        slots = model.variable_slots[model.variable_starts[variable] : model.variable_starts[variable + 1]]
        behind, ahead = 0, 0
        for s in range(count):
            dual.scores[s] = belief[s]
        for each in slots:
            slot = np.int64(each)
            ahead += _reaches(model, slot, direction)
            if _reaches(model, slot, -direction):
                behind, message = behind + 1, dual.messages[dual.message_starts[slot] :]
                if states.size:
                    _maximise(model, dual, slot, states)
                    for s in range(count):
                        dual.scores[s] += dual.best[s] - message[s]
                _maximise(model, dual, slot, states[:0])
                for s in range(count):
                    belief[s] += dual.best[s] - message[s]
                    message[s] = dual.best[s]
        top, chosen = -np.inf, 0
        for s in range(count):
            top, chosen = max(top, belief[s]), s if dual.scores[s] > dual.scores[chosen] else chosen
        if states.size:
            states[variable] = chosen
        for s in range(count):
            dual.scores[s] = (belief[s] - top) / max(behind, ahead, 1)
        for each in slots:
            if _reaches(model, np.int64(each), direction):
                for s in range(count):
                    dual.messages[dual.message_starts[each] + s] -= dual.scores[s]
                    belief[s] -= dual.scores[s]


@kernel
def upper_bound(model: LogPotentials, dual: Dual, unary: Floats, no_states: Ints) -> float:
    """Return the bound. Beliefs are summed afresh, so that their rounding never builds up."""
    bound = 0.0
    for factor in range(model.slot_starts.size - 1):
        top = -np.inf
        for i in range(_remainder(model, dual, factor, np.int64(-1), no_states)):
            top = max(top, dual.table[i])
        bound += top
    for variable in range(model.cardinalities.size):
        first, top = model.state_starts[variable], -np.inf
        for s in range(model.cardinalities[variable]):
            belief = unary[first + s]
            for i in range(model.variable_starts[variable], model.variable_starts[variable + 1]):
                belief += dual.messages[dual.message_starts[model.variable_slots[i]] + s]
            dual.beliefs[first + s], top = belief, max(top, belief)
        bound += top
    return bound


@kernel
def largest_move(dual: Dual, before: Floats) -> float:
    """Return the largest L1 distance between a message and what it was, each normalised."""
    largest, after = 0.0, dual.messages
    for slot in range(dual.message_starts.size - 1):
        first, last = dual.message_starts[slot], dual.message_starts[slot + 1]
        low, high, old_top, new_top = np.inf, -np.inf, -np.inf, -np.inf
        for i in range(first, last):
            low, high = min(low, after[i] - before[i]), max(high, after[i] - before[i])
            old_top, new_top = max(old_top, before[i]), max(new_top, after[i])
        if high - low <= 2 * largest:  # The distance is at most half this range.
            continue
        old_total = new_total = distance = 0.0
        for i in range(first, last):
            old_total, new_total = (
                old_total + np.exp(before[i] - old_top),
                new_total + np.exp(after[i] - new_top),
            )
        for i in range(first, last):
            distance += abs(np.exp(after[i] - new_top) / new_total - np.exp(before[i] - old_top) / old_total)
        largest = max(largest, distance)
    return largest
