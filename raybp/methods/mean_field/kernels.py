"""Coordinate ascent on the bound  log Z >= sum over factors of E_q[log f] + sum over variables of H(q).

A zero in a table makes an expectation -inf, so the weight that q puts on zeros is kept apart, as a violation.
An update first makes that as small as it can.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.compiling import by_reference, helper, kernel
from raybp.arrays import Floats, Ints, Longs, ReadInts

RULED_OUT = 1e100  # The violation of a state that a unary factor or the evidence forbids.
_TINY, _JUMPING, _WAITING = 1e-300, 0.15, 0.5


@by_reference
class Field(NamedTuple):
    """A shard's factors on two or more variables. A slot is one variable of one factor."""

    state_starts: Longs
    slot_starts: Longs  # Per factor.
    slot_variables: Ints
    slot_factors: Ints
    variable_starts: Longs
    variable_slots: Ints
    table_starts: Longs  # Per factor, or -1 if it is masked.
    logs: Floats
    # Per state:
    q: Floats
    energies: Floats  # Expected logs.
    violations: Floats


@helper
def _add_expectations(field: Field, slot: int, energies: Floats, violations: Floats) -> None:
    """energies[s] += E_q[log f | the slot's variable is in state s], and violations[s] += that of f being zero."""
    factor, size = field.slot_factors[slot], 1
    first, last, table = field.slot_starts[factor], field.slot_starts[factor + 1], field.table_starts[factor]
    for variable in field.slot_variables[first:last]:
        size *= field.state_starts[variable + 1] - field.state_starts[variable]
    for entry in range(size if table >= 0 else 0):
        rest, weight, state = entry, 1.0, 0
        for other in range(last - 1, first - 1, -1):
            start = field.state_starts[field.slot_variables[other]]
            end = field.state_starts[field.slot_variables[other] + 1]
            rest, own = divmod(rest, end - start)
            if other == slot:
                state = own
            elif weight > 0.0:  # It never underflows to a zero, which would hide a violation.
                weight = max(weight * field.q[start + own], _TINY) if field.q[start + own] > 0.0 else 0.0
        if field.logs[table + entry] > -np.inf:
            energies[state] += weight * field.logs[table + entry]
        else:
            violations[state] += weight


@helper
def _gather(field: Field, variable: int, energies: Floats, violations: Floats) -> None:
    for slot in field.variable_slots[field.variable_starts[variable] : field.variable_starts[variable + 1]]:
        _add_expectations(field, np.int64(slot), energies, violations)


@kernel
def expectations(field: Field, variables: ReadInts, energies: Floats, violations: Floats) -> None:
    """Add this shard's factors' expectations to the given variables' rows, which lie end to end."""
    at = 0
    for variable in variables:
        _gather(field, np.int64(variable), energies[at:], violations[at:])
        at += field.state_starts[variable + 1] - field.state_starts[variable]


@kernel
def sweep(
    field: Field, variables: ReadInts, draws: Floats, damping: float, store: bool, scratch: Floats
) -> float:
    """Set q(x) proportional to exp(E_q[log p | x]) for each variable in turn. Return the largest L1 move.

    `energies` and `violations` hold what comes from unary factors, the query and other shards. If every state
    violates, one is chosen as in a min-conflicts search, by the variable's uniform draw. It is mostly the best, but
    sometimes any, to leave a local minimum. Half the time a variable waits before it takes on a new state, or
    neighbours on two shards could move at once and clash for ever.
    """
    largest = 0.0
    for variable in variables:
        start = field.state_starts[variable]
        size, best = field.state_starts[variable + 1] - start, 0
        energies, violations, q = scratch[:size], scratch[size : 2 * size], field.q[start : start + size]
        for s in range(size):
            energies[s], violations[s] = field.energies[start + s], field.violations[start + s]
        _gather(field, np.int64(variable), energies, violations)
        for s in range(size):
            tied = violations[s] == violations[best]
            if violations[s] < violations[best] or (tied and energies[s] > energies[best]):
                best = s
        waits, grows = draws[variable] > 1.0 - _WAITING, False
        if violations[best] > 0.0:
            drawn = int(draws[variable] / _JUMPING * size)
            best = drawn if drawn < size and violations[drawn] < RULED_OUT else best
            for s in range(size if store and not waits else 0):
                q[s] = s == best
            largest = 2.0
            continue
        top, mass, moved, kept = energies[best], 0.0, 0.0, 0.0
        for s in range(size):
            energies[s] = np.exp(energies[s] - top) if violations[s] == 0.0 else 0.0
            mass, grows = mass + energies[s], grows or (q[s] == 0.0 and energies[s] > 0.0)
        for s in range(size):
            moved += abs(energies[s] / mass - q[s])
            old_share = damping * q[s] if energies[s] > 0.0 else 0.0
            energies[s] = (1.0 - damping) * energies[s] / mass + old_share
            kept += energies[s]
        for s in range(size if store and not (grows and waits) else 0):
            q[s] = energies[s] / kept
        largest = max(largest, moved)
    return largest


@kernel
def expected_log(field: Field, first: int, last: int, scratch: Floats) -> float:
    """Return the sum of E_q[log f] over factors `first` up to `last`."""
    total = 0.0
    for factor in range(first, last):
        slot = field.slot_starts[factor]
        start = field.state_starts[field.slot_variables[slot]]
        size = field.state_starts[field.slot_variables[slot] + 1] - start
        for i in range(2 * size):
            scratch[i] = 0.0
        _add_expectations(field, slot, scratch[:size], scratch[size:])
        for s in range(size):
            if field.q[start + s] > 0.0:
                total += field.q[start + s] * scratch[s] if scratch[size + s] == 0.0 else -np.inf
    return total
