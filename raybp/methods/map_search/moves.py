"""Workspace that improve an assignment: annealing, guided local search, and large-neighbourhood search."""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import Offsets, fill
from raybp._numba.compiling import by_reference, helper, inlined, kernel
from raybp._numba.random import random_bits, random_share
from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.methods.map_search.trws import LogPotentials

WIDEST = 16  # Variables of a message.
_WAITING, _FIXED, _ELIMINATED = range(3)
_NO_GAIN = 1e-9
_HOPELESS = -12.0  # A move that loses so many temperatures is not worth drawing lots for.


@by_reference
class Workspace(NamedTuple):
    """Working memory. Eliminating variable v makes a message, which is called table factors + v."""

    random: Longs
    positions: Longs  # Per factor: the entry at the current assignment.
    fields: Floats  # Per state: the score of its variable's factors there.
    choices: Ints  # Laid out as the states: each variable's candidates, the current one first.
    counts: Ints
    status: Ints
    waiting: Ints
    order: Ints
    marks: Longs
    buckets: Ints  # Per table: the variable that takes it, or -1.
    widths: Ints
    sizes: Ints  # At most the entries of each waiting variable's bucket. 0 once a neighbour has gone.
    members: Ints  # (variables, WIDEST): the variables of each message.
    first_member: Ints  # Per variable, a linked list of its places in `members`.
    next_member: Ints
    message_starts: Longs
    messages: Floats
    winners: Ints  # Per message entry: the candidate that gave the maximum.
    steps: Longs
    belief: Floats
    offsets: Offsets
    own: Floats


@by_reference
class Guidance(NamedTuple):
    """`losses` and `urgency` have an entry for each of the model's logs, and then one for each state."""

    losses: Floats  # How far an entry is below the best of its table.
    urgency: Floats  # That, over one more than the times it was lowered.
    step: float
    best: Ints
    least_loss: Floats


@kernel
def score(model: LogPotentials, moves: Workspace, unary: Floats, states: Ints) -> float:
    """Return the sum of all factors' logs at an assignment."""
    return _locate(model, moves, unary, states)


@helper
def _locate(model: LogPotentials, moves: Workspace, unary: Floats, states: Ints) -> float:
    """Point each factor at the assignment, and return its score."""
    total = 0.0
    for factor in range(moves.positions.size):
        position = model.table_starts[factor]
        for slot in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
            position += model.strides[slot] * states[model.slot_variables[slot]]
        moves.positions[factor] = position
        total += model.logs[position]
    for variable in range(states.size):
        total += unary[model.state_starts[variable] + states[variable]]
    return total


@inlined
def _add_row(model: LogPotentials, moves: Workspace, slot: int, states: Ints) -> None:
    """Add to a variable's fields the row of a factor through the current assignment."""
    variable, stride = model.slot_variables[slot], model.strides[slot]
    row = model.logs[moves.positions[model.slot_factors[slot]] - stride * states[variable] :]
    fields = moves.fields[model.state_starts[variable] :]
    for s in range(model.cardinalities[variable]):
        fields[s] += row[np.uint64(s * stride)]


@helper
def _set_fields(model: LogPotentials, moves: Workspace, unary: Floats, states: Ints) -> int:
    _locate(model, moves, unary, states)
    for i in range(unary.size):
        moves.fields[i] = unary[i]
    for slot in range(model.strides.size):
        _add_row(model, moves, slot, states)
    return 2 * model.strides.size


@helper
def _change(model: LogPotentials, moves: Workspace, states: Ints, variable: int, state: int) -> int:
    """Give a variable a state, keeping positions and fields true. Return a count of the work."""
    held, work = states[variable], 0
    for i in range(model.variable_starts[variable], model.variable_starts[variable + 1]):
        slot = np.int64(model.variable_slots[i])
        factor, shift = model.slot_factors[slot], model.strides[slot] * (state - held)
        for other in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
            if other != slot:
                neighbour, stride = model.slot_variables[other], model.strides[other]
                start = moves.positions[factor] - stride * states[neighbour]
                before, after = model.logs[start:], model.logs[start + shift :]
                theirs = moves.fields[model.state_starts[neighbour] :]
                for t in range(model.cardinalities[neighbour]):
                    theirs[t] += after[np.uint64(t * stride)] - before[np.uint64(t * stride)]
                work += 2 + model.cardinalities[neighbour] // 4
        moves.positions[factor] += shift
    states[variable] = state
    return work


@kernel
def anneal(model: LogPotentials, moves: Workspace, unary: Floats, states: Ints, temperatures: Floats) -> int:
    """Offer every variable each of its states, once per temperature. Return a count of the work."""
    work = _set_fields(model, moves, unary, states) + temperatures.size * unary.size
    for temperature in temperatures:
        for variable in range(states.size):
            fields, state = moves.fields[model.state_starts[variable] :], states[variable]
            # One offer that is taken ends the visit, so the offers start at a random state.
            count, held = model.cardinalities[variable], state
            first = (random_bits(moves.random) & 0xFFFFFFFF) * count >> 32 if count > 2 else 0
            for offer in range(first, first + count):
                s = offer - count if offer >= count else offer
                gain = (fields[s] - fields[held]) / temperature
                if s != held and gain > _HOPELESS and random_share(moves.random) * (1 + np.exp(-gain)) < 1:
                    state = s
                    break
            if state == held:
                continue
            work += _change(model, moves, states, variable, np.int64(state))
    return work


@kernel
def guided_local_search(
    model: LogPotentials, moves: Workspace, unary: Floats, states: Ints, guidance: Guidance, rounds: int
) -> int:
    """Guided local search (Hutter, Hoos and Stützle, 2005). Return a count of the work.

    Climb to a peak, then lower the table entry there that loses most and has been lowered least. `model`
    has the lowered logs. Factors on one variable come last in `guidance`, one per variable.
    """
    factors, work = moves.positions.size, _set_fields(model, moves, unary, states)
    for _ in range(rounds):
        climbed = False
        for variable in range(states.size):
            fields, state = moves.fields[model.state_starts[variable] :], np.int64(states[variable])
            for s in range(model.cardinalities[variable]):
                state = s if fields[s] > fields[state] + _NO_GAIN else state
            if state != states[variable]:
                work, climbed = work + _change(model, moves, states, variable, state), True
        work += unary.size // 2
        if climbed:
            continue
        loss, highest, worst = 0.0, 0.0, -1
        for i in range(factors + states.size):
            entry = (
                moves.positions[i]
                if i < factors
                else model.logs.size + model.state_starts[i - factors] + states[i - factors]
            )
            loss += guidance.losses[entry]
            if guidance.urgency[entry] > highest:
                highest, worst = guidance.urgency[entry], i
        work += (factors + states.size) // 2
        if loss < guidance.least_loss[0]:
            guidance.least_loss[0] = loss
            for variable in range(states.size):
                guidance.best[variable] = states[variable]
        if worst < 0:
            break
        step = guidance.step
        if worst < factors:
            entry = moves.positions[worst]
            model.logs[entry] -= step
            for slot in range(model.slot_starts[worst], model.slot_starts[worst + 1]):
                member = model.slot_variables[slot]
                moves.fields[model.state_starts[member] + states[member]] -= step
        else:
            entry = model.state_starts[worst - factors] + states[worst - factors]
            unary[entry] -= step
            moves.fields[entry] -= step
            entry += model.logs.size
        guidance.urgency[entry] = 1 / (1 / highest + 1 / guidance.losses[entry])
    return work


@inlined
def _admit(moves: Workspace, variable: int, other: int, stamp: int, size: int) -> int:
    """Add a variable to the message being planned, and return the bucket's new size."""
    if moves.status[other] != _WAITING or moves.marks[other] == stamp:
        return size
    if moves.widths[variable] == WIDEST:
        return 2**30
    moves.marks[other], moves.members[variable * WIDEST + moves.widths[variable]] = stamp, other
    moves.widths[variable] += 1
    return min(size * moves.counts[other], 2**30)


@inlined
def _bucket_size(model: LogPotentials, moves: Workspace, variable: int, limit: int, stamp: int) -> int:
    """List a variable's waiting neighbours, and return the entries of its bucket. Give up past `limit`."""
    factors, size = moves.positions.size, np.int64(moves.counts[variable])
    moves.marks[variable], moves.widths[variable] = stamp, 0
    for i in range(model.variable_starts[variable], model.variable_starts[variable + 1]):
        factor = model.slot_factors[model.variable_slots[i]]
        if moves.buckets[factor] < 0:
            for other in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
                size = _admit(moves, variable, model.slot_variables[other], stamp, size)
            if size > limit:
                return size
    place = moves.first_member[variable]
    while place >= 0:
        sender = place // WIDEST
        if moves.buckets[factors + sender] < 0:
            for i in range(sender * WIDEST, sender * WIDEST + moves.widths[sender]):
                size = _admit(moves, variable, moves.members[i], stamp, size)
            if size > limit:
                return size
        place = moves.next_member[place]
    return size


@helper
def _try_to_eliminate(
    model: LogPotentials, moves: Workspace, variable: int, limit: int, largest: int, stamp: int
) -> bool:
    """Eliminate a variable, on paper, if its bucket has at most `limit` entries. No limit passes `largest`."""
    factors, own = moves.positions.size, moves.counts[variable]
    slots = model.variable_slots[model.variable_starts[variable] : model.variable_starts[variable + 1]]
    size = _bucket_size(model, moves, variable, max(largest, own), stamp)
    if size > max(limit, own):
        moves.sizes[variable] = size
        return False
    for slot in slots:
        if moves.buckets[model.slot_factors[slot]] < 0:
            moves.buckets[model.slot_factors[slot]] = variable
    place = moves.first_member[variable]
    while place >= 0:
        if moves.buckets[factors + place // WIDEST] < 0:
            moves.buckets[factors + place // WIDEST] = variable
        place = moves.next_member[place]
    for i in range(variable * WIDEST, variable * WIDEST + moves.widths[variable]):
        moves.next_member[i], moves.first_member[moves.members[i]] = moves.first_member[moves.members[i]], i
        moves.sizes[moves.members[i]] = 0
    moves.status[variable] = _ELIMINATED
    return True


@helper
def _fix(model: LogPotentials, moves: Workspace, variable: int) -> None:
    """Keep a variable as it is, which makes its neighbours' buckets smaller."""
    moves.status[variable], place = _FIXED, moves.first_member[variable]
    for i in range(model.variable_starts[variable], model.variable_starts[variable + 1]):
        factor = model.slot_factors[model.variable_slots[i]]
        if moves.buckets[factor] < 0:
            for slot in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
                moves.sizes[model.slot_variables[slot]] = 0
    while place >= 0:
        sender = place // WIDEST
        if moves.buckets[moves.positions.size + sender] < 0:
            for i in range(sender * WIDEST, sender * WIDEST + moves.widths[sender]):
                moves.sizes[moves.members[i]] = 0
        place = moves.next_member[place]


@helper
def _tables_of(model: LogPotentials, moves: Workspace, variable: int) -> int:
    """Count a variable's tables that no bucket has taken."""
    count, place = 0, moves.first_member[variable]
    for i in range(model.variable_starts[variable], model.variable_starts[variable + 1]):
        count += moves.buckets[model.slot_factors[model.variable_slots[i]]] < 0
    while place >= 0:
        count += moves.buckets[moves.positions.size + place // WIDEST] < 0
        place = moves.next_member[place]
    return count


@helper
def _plan(model: LogPotentials, moves: Workspace, limit: int, waiting: int, draws: int) -> tuple[int, int]:
    """Eliminate the cheapest variables first, and fix a few whenever none is within the limit.

    Each one fixed is the busiest of so many `draws`. Return the number eliminated, and the number of tries.
    """
    done, stamp, threshold = 0, 0, np.int64(4)
    while waiting:
        kept, most = 0, min(threshold, limit)
        for i in range(waiting):
            variable, stamp = np.int64(moves.waiting[i]), stamp + 1
            if moves.sizes[variable] <= most and _try_to_eliminate(
                model, moves, variable, most, limit, stamp
            ):
                moves.order[done], done = variable, done + 1
            else:
                moves.waiting[kept], kept = variable, kept + 1
        if (waiting - kept) * 16 < waiting and threshold < limit:
            threshold *= 2
        elif (waiting - kept) * 64 < waiting:
            for _ in range(1 + kept // 16):
                i, busiest = 0, -1
                for _ in range(draws):
                    drawn = random_bits(moves.random) % kept
                    tables = _tables_of(model, moves, np.int64(moves.waiting[drawn]))
                    i, busiest = drawn if tables > busiest else i, max(busiest, tables)
                _fix(model, moves, np.int64(moves.waiting[i]))
                moves.waiting[i], kept = moves.waiting[kept - 1], kept - 1
        waiting = kept
    return done, stamp


@helper
def _add_table(
    model: LogPotentials, moves: Workspace, variable: int, values: Floats, position: int, is_factor: bool
) -> int:
    """Add a table to a bucket, whose last axis is its own variable. `steps` has the table's strides, and is cleared."""
    offsets, known, alone = moves.offsets, 1, True
    for i in range(variable * WIDEST, variable * WIDEST + moves.widths[variable]):
        alone &= moves.steps[moves.members[i]] == 0
    offsets[0] = position
    for i in range(moves.widths[variable], moves.widths[variable] - 1 if alone else -1, -1):
        other = variable if i == moves.widths[variable] else moves.members[variable * WIDEST + i]
        choices = moves.choices[model.state_starts[other] :]
        for c in range(1, moves.counts[other]):
            shift = np.uint32(moves.steps[other] * (choices[c] - choices[0] if is_factor else c))
            copy = offsets[c * known :]
            for j in range(known):
                copy[j] = offsets[j] + shift
        known, moves.steps[other] = known * moves.counts[other], 0
    sums = moves.own if alone else moves.belief
    for j in range(known):
        sums[j] += values[offsets[j]]
    return known + 20


@helper
def _eliminate(
    model: LogPotentials, moves: Workspace, unary: Floats, variable: int, end: int
) -> tuple[int, int]:
    """Write a variable's message from `end` on. Return the new end, and a count of the work."""
    first, count, width, size = variable * WIDEST, moves.counts[variable], 0, 1
    for i in range(first, first + moves.widths[variable]):
        if moves.status[moves.members[i]] == _ELIMINATED:
            moves.members[first + width], width = moves.members[i], width + 1
            size *= moves.counts[moves.members[first + width - 1]]
    moves.widths[variable], work = width, size * count
    fill(moves.belief[: size * count], 0.0)
    for c in range(count):
        moves.own[c] = unary[model.state_starts[variable] + moves.choices[model.state_starts[variable] + c]]
    for i in range(model.variable_starts[variable], model.variable_starts[variable + 1]):
        factor = model.slot_factors[model.variable_slots[i]]
        if moves.buckets[factor] == variable:
            for slot in range(model.slot_starts[factor], model.slot_starts[factor + 1]):
                if moves.status[model.slot_variables[slot]] == _ELIMINATED:
                    moves.steps[model.slot_variables[slot]] = model.strides[slot]
            start = model.table_starts[factor]
            offset = moves.positions[factor] - start
            work += _add_table(model, moves, variable, model.logs[start:], offset, np.bool_(True))
    place = moves.first_member[variable]
    while place >= 0:
        sender, stride = place // WIDEST, 1
        if moves.buckets[moves.positions.size + sender] == variable:
            for i in range(sender * WIDEST + moves.widths[sender] - 1, sender * WIDEST - 1, -1):
                moves.steps[moves.members[i]], stride = stride, stride * moves.counts[moves.members[i]]
            message = moves.messages[moves.message_starts[sender] :]
            work += _add_table(model, moves, variable, message, np.int64(0), np.bool_(False))
        place = moves.next_member[place]
    moves.message_starts[variable] = end
    for i in range(size):
        best, winner, row = -np.inf, 0, moves.belief[i * count :]
        for c in range(count):
            value = row[c] + moves.own[c]
            winner, best = c if value >= best else winner, max(best, value)  # A tie moves, to cross plateaus.
        moves.messages[end + i], moves.winners[end + i] = best, winner
    return end + size, work


@kernel
def optimise(
    model: LogPotentials, moves: Workspace, unary: Floats, states: Ints, allowed: Flags, limit: int
) -> int:
    """Move to the best assignment that keeps some variables as they are, and gives the others `allowed` states.

    Those kept are drawn so that no bucket of the others has more than `limit` entries. Return a count of the work.
    """
    _locate(model, moves, unary, states)
    waiting = 0
    for table in range(moves.buckets.size):
        moves.buckets[table] = -1
    for variable in range(states.size):
        first, count = model.state_starts[variable], 1
        moves.choices[first] = states[variable]
        for s in range(model.cardinalities[variable]):
            if allowed[first + s] and s != states[variable]:
                moves.choices[first + count], count = s, count + 1
        moves.counts[variable], moves.first_member[variable], moves.marks[variable] = count, -1, 0
        moves.status[variable], moves.steps[variable] = _WAITING if count > 1 else _FIXED, 0
        moves.sizes[variable] = 0
        if count > 1:
            i = random_bits(moves.random) % (waiting + 1)
            moves.waiting[waiting], waiting = moves.waiting[i], waiting + 1
            moves.waiting[i] = variable
    done, tries = _plan(model, moves, limit, np.int64(waiting), 1 << (random_bits(moves.random) % 4))
    end, work = np.int64(0), 30 * tries + 3 * model.strides.size + unary.size
    for step in range(done):
        end, more = _eliminate(model, moves, unary, np.int64(moves.order[step]), end)
        work += more
    for step in range(done - 1, -1, -1):
        variable, entry = moves.order[step], 0
        for i in range(variable * WIDEST, variable * WIDEST + moves.widths[variable]):
            entry = entry * moves.counts[moves.members[i]] + moves.marks[moves.members[i]]
        moves.marks[variable] = moves.winners[moves.message_starts[variable] + entry]
        states[variable] = moves.choices[model.state_starts[variable] + moves.marks[variable]]
    return work
