"""What a case need not compute: barren variables, those that zeros leave one state, and parts apart from the query.

Evidence cuts a graph into parts. One without a wanted variable only scales Z, but Z must be known not to be zero. A
witness proves that: states for the part's variables at which none of its factors is zero.
"""

import numpy as np

from raybp._numba.compiling import compact_helper, helper, inlined
from raybp._numba.random import random_bits, random_share
from raybp.arrays import Ints, ReadInts
from raybp.methods.junction_tree.kernels.buckets import Buckets
from raybp.methods.junction_tree.kernels.operands import FREE
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, holds_logs

_IMPLYING_PASSES, _LEAST_IMPLIED_SHARE = 3, 1 / 8
# A factor is worth so many visits in search of a witness, and one more for every so many of its open entries.
# Computing it takes about as long.
_VISITS_PER_FACTOR, _ENTRIES_PER_VISIT = 10, 16
_FREE_WORTH, _FIXED_COST = 128, 80  # Of a variable, beside the entries of a table on two of its size.
_STAYING = 0.02  # A state that met a zero is often the likeliest by far, and would be drawn again and again.
# The search may take so many times the factors' worth, which leaves out the cliques that they form.
_PATIENCE = 3
_NOISE = 0.03  # The share of zeros that are not mended but drawn again, which breaks cycles of mending.
_MOVED = -1  # In place of a variable's `redraws`: it has mended a zero, and its own table may now have one.
_FARTHEST = 256  # Generations above a zero that are drawn again.


@inlined
def _index(number: int) -> int:
    """Tell the compiler that a number is not negative. numba would otherwise count it from the end."""
    return np.int64(np.uint32(number))


@inlined
def _scope(tables: Tables, factor: int) -> tuple[int, int]:
    return _index(tables.scope_starts[_index(factor)]), _index(tables.scope_starts[_index(factor) + 1])


@inlined
def _variable(tables: Tables, end: int) -> int:
    return _index(tables.variables[_index(end)])


@inlined
def _list_ancestors(buckets: Buckets, variable: int, factors: int) -> int:
    """List the tables of a variable and its ancestors that are not yet needed, parents first. Return the new count."""
    tables, needed, path, depth = buckets.tables, buckets.needed, buckets.marks, 1
    needed[variable], path[0] = True, variable
    while depth:
        factor, parent = buckets.table_of[path[depth - 1]], FREE
        if factor >= 0 and not buckets.masked[factor]:
            for i in range(*_scope(tables, factor)):
                parent = parent if needed[_variable(tables, i)] else _variable(tables, i)
            if parent != FREE:
                needed[parent], path[depth], depth = True, parent, depth + 1
                continue
            buckets.factors[factors], factors = factor, factors + 1
        depth -= 1
    return factors


@compact_helper
def _list_needed(buckets: Buckets, variables: ReadInts, if_fixed: bool, factors: int) -> int:
    for variable in variables:
        if not (buckets.needed[variable] | (if_fixed & (buckets.scratch.states[variable] == FREE))):
            factors = _list_ancestors(buckets, variable, factors)
    return factors


@helper
def prune(buckets: Buckets, columns: ReadInts, weighted: ReadInts, wanted: ReadInts) -> tuple[int, int]:
    """List the factors that are not barren. Return how many, and how many free variables they have."""
    needed, states, free = buckets.needed, buckets.scratch.states, 0
    for variable in range(needed.size):
        needed[variable] = False
    factors = _list_needed(buckets, columns, True, 0)
    factors = _list_needed(buckets, wanted, False, factors)
    factors = _list_needed(buckets, weighted, False, factors)
    factors = _list_needed(buckets, buckets.kept_variables, False, factors)
    for variable in weighted:
        buckets.factors[factors], factors = buckets.first_likelihood + variable, factors + 1
    for factor in buckets.kept_factors:
        buckets.factors[factors], factors = factor, factors + 1
    for variable in range(needed.size):
        free += needed[variable] & (states[variable] == FREE)
    return factors, free


@inlined
def _only_choice(tables: Tables, states: Ints, factor: int) -> tuple[int, int]:
    """Return a factor's one free variable and its one possible state. The state is FREE if there is no such pair."""
    only, step, offset, stride = FREE, 0, tables.starts[factor] + HEADER, 1
    for i in range(tables.scope_starts[factor + 1] - 1, tables.scope_starts[factor] - 1, -1):
        variable = _variable(tables, i)
        if states[variable] != FREE:
            offset += stride * states[variable]
        elif step:
            return FREE, FREE
        else:
            only, step = variable, stride
        stride *= tables.cardinalities[variable]
    possible, count, zero = FREE, 0, -np.inf if holds_logs(tables, factor) else 0.0
    for state in range(tables.cardinalities[only] if step else 0):
        if tables.arena[offset + state * step] > zero:
            if count:
                return FREE, FREE
            possible, count = state, 1
    return only, possible


@inlined
def free_implied(buckets: Buckets, count: int) -> None:
    for variable in buckets.implied[:count]:
        buckets.scratch.states[variable] = FREE


@compact_helper
def fix_implied(buckets: Buckets, factors: int, free: int) -> int:
    """Fix, as if observed, the variables that zeros leave one state. Return how many.

    A few are not worth it, since the next case could then not keep this one's tree.
    """
    states, count = buckets.scratch.states, 0
    for _ in range(_IMPLYING_PASSES):
        before = count
        for i in range(factors):
            variable, state = _only_choice(buckets.tables, states, _index(buckets.factors[i]))
            if state != FREE:
                states[variable], buckets.implied[count], count = state, variable, count + 1
        if count - before <= _LEAST_IMPLIED_SHARE * (free - before):
            break
    if count > _LEAST_IMPLIED_SHARE * free:
        return count
    free_implied(buckets, count)
    return 0


@inlined
def _leader(leaders: Ints, variable: int) -> int:
    at = _index(variable)
    while leaders[at] != at:
        leaders[at] = leaders[_index(leaders[at])]
        at = _index(leaders[at])
    return at


@inlined
def _find_parts(buckets: Buckets, factors: int, wanted: ReadInts) -> tuple[int, int, int]:
    """List as unproven the factors apart from the wanted variables. Return how many, their worth, and the others'."""
    tables, states, leaders = buckets.tables, buckets.scratch.states, buckets.leaders
    for variable in range(leaders.size):
        leaders[variable], buckets.is_kept[variable] = variable, False
    for at in range(factors):
        factor, part, size = buckets.factors[at], states.size, 1
        for i in range(*_scope(tables, factor)):
            if states[_variable(tables, i)] == FREE:
                other = _leader(leaders, _variable(tables, i))
                part = leaders[other] = other if part == states.size else part
                size *= tables.cardinalities[_variable(tables, i)]
        buckets.parts[at] = part
        buckets.worths[at] = _VISITS_PER_FACTOR + size // _ENTRIES_PER_VISIT if size > 1 else 1
    for variable in wanted:
        buckets.is_kept[_leader(leaders, variable)] = True
    count = apart = total = 0
    for at in range(factors):
        part = buckets.parts[at] = _leader(leaders, buckets.parts[at])
        buckets.unproven[count], is_apart = at, not buckets.is_kept[part]
        count, apart, total = (
            count + is_apart,
            apart + buckets.worths[at] * is_apart,
            total + buckets.worths[at],
        )
    return count, apart, total - apart


@inlined
def _chance(entry: float, logs: bool) -> float:
    return np.float64(entry > -np.inf) if logs else entry


@inlined
def _entry_at(buckets: Buckets, factor: int) -> int:
    """Return where a factor's entry at the witness lies."""
    tables, offset = buckets.tables, 0
    for i in range(*_scope(tables, factor)):
        variable = _variable(tables, i)
        offset = offset * tables.cardinalities[variable] + buckets.witness[variable]
    return tables.starts[factor] + HEADER + offset


@inlined
def _visit(buckets: Buckets, factor: int, staying: float) -> bool:
    """Return whether a factor is above zero at the witness. A free variable's own table draws it where need be.

    staying: scales the chance of the state that the variable has.
    """
    tables, witness, (first, last) = buckets.tables, buckets.witness, _scope(buckets.tables, factor)
    child = _index(tables.variables[max(last - 1, 0)])
    at, logs = _entry_at(buckets, factor), holds_logs(tables, factor)
    chance = _chance(tables.arena[at], logs)
    if first == last or buckets.table_of[child] != factor or buckets.scratch.states[child] != FREE:
        return chance > 0.0
    if chance > 0.0 and not buckets.redraws[child]:
        return True
    held, others, buckets.redraws[child] = witness[child], 0.0, 0
    for state in range(tables.cardinalities[child]):
        others += _chance(tables.arena[at - held + state], logs) * (state != held)
    left = (others + staying * chance) * random_share(buckets.random)
    if left < others:
        witness[child] = 0
        for state in range(tables.cardinalities[child] - 1):
            left -= _chance(tables.arena[at - held + state], logs) * (state != held)
            witness[child] += left >= 0.0
    return _chance(tables.arena[at - held + witness[child]], logs) > 0.0


@inlined
def _draw_again(buckets: Buckets, factor: int, generations: int) -> None:
    """Have the next sweep draw a factor's free variables again. One without a table of its own is drawn now."""
    tables = buckets.tables
    for i in range(*_scope(tables, factor)):
        variable = _variable(tables, i)
        if buckets.scratch.states[variable] == FREE:
            buckets.redraws[variable] = max(buckets.redraws[variable], generations)
            if buckets.table_of[variable] < 0:
                buckets.witness[variable] = random_bits(buckets.random) % tables.cardinalities[variable]


@inlined
def _mend(buckets: Buckets, factor: int) -> bool:
    """Make a factor above zero by moving one free variable, not its own, if need be. Return whether it then is."""
    tables, witness, (first, last) = buckets.tables, buckets.witness, _scope(buckets.tables, factor)
    at, logs, stride, total, moved, chosen = (
        _entry_at(buckets, factor),
        holds_logs(tables, factor),
        1,
        0.0,
        FREE,
        0,
    )
    if _chance(tables.arena[at], logs) > 0.0:
        return True
    for i in range(last - 1, first - 1, -1):
        variable = _index(tables.variables[i])
        is_open = buckets.scratch.states[variable] == FREE and buckets.table_of[variable] != factor
        for state in range(tables.cardinalities[variable] if is_open else 0):
            chance = _chance(tables.arena[at + (state - witness[variable]) * stride], logs)
            total += chance
            if chance > 0.0 and total * random_share(buckets.random) < chance:
                moved, chosen = variable, state
        stride *= tables.cardinalities[variable]
    if moved != FREE:
        witness[moved], buckets.redraws[moved] = chosen, _MOVED
    return moved != FREE


@inlined
def _seek_witnesses(buckets: Buckets, count: int, visits: int) -> None:
    """From a guess, mend each zero or else draw again near it. Keep the parts in which one is left.

    The draws are the same whatever case came before, so the answers do not depend on how cases are shared out.
    """
    tables, states, is_zero = buckets.tables, buckets.scratch.states, buckets.is_zero
    unproven, is_kept, sweep, buckets.random[0] = buckets.unproven, buckets.is_kept, 0, 0
    for variable in range(states.size):
        buckets.witness[variable] = (
            buckets.first_guess[variable] if states[variable] == FREE else states[variable]
        )
        buckets.redraws[variable] = 0
    while count and visits > 0:
        for each in unproven[:count]:
            at = _index(each)
            is_kept[_index(buckets.parts[at])] = False
        for each in unproven[:count]:
            at = _index(each)
            is_zero[at] = not _visit(buckets, _index(buckets.factors[at]), _STAYING if sweep else 1.0)
            is_kept[_index(buckets.parts[at])] |= is_zero[at]
        left, visits, sweep = 0, visits - count, sweep + 1
        for each in unproven[:count]:
            at = _index(each)
            unproven[left], left = at, left + is_kept[_index(buckets.parts[at])]
        count = left
        for i in range(count - 1, -1, -1):
            factor, generations = _index(buckets.factors[unproven[i]]), 0
            child, is_broken = (
                tables.variables[max(tables.scope_starts[factor + 1] - 1, 0)],
                is_zero[unproven[i]],
            )
            if buckets.table_of[child] == factor and buckets.redraws[child] == _MOVED:
                is_broken, buckets.redraws[child] = True, 0
            if is_broken and (random_share(buckets.random) < _NOISE or not _mend(buckets, factor)):
                # Mostly its own variables, and now and then far ancestors.
                generations = _FARTHEST // (1 + random_bits(buckets.random) % _FARTHEST) + sweep // 2
            if buckets.table_of[child] == factor:
                generations = max(generations, buckets.redraws[child] - 1)
            if generations > 0:
                _draw_again(buckets, factor, generations)


@inlined
def is_mostly_fixed(buckets: Buckets) -> bool:
    """Whether the free variables are so few and small that their parts take no longer to compute than to find."""
    sizes, states, balance = buckets.tables.cardinalities, buckets.scratch.states, 0
    for variable in range(states.size):
        worth = _FREE_WORTH + np.int64(sizes[variable]) ** 2 if states[variable] == FREE else -_FIXED_COST
        balance += worth * buckets.needed[variable]
    return balance < 0


@helper
def leave_out_apart(buckets: Buckets, factors: int, wanted: ReadInts) -> tuple[int, bool]:
    """Drop the parts that have a witness and no wanted variable. Return the factors left, and whether any was sought.

    If such parts are less than half of the work, all stay: log Z would cost more later than is saved now.
    """
    count, apart, kept = _find_parts(buckets, factors, wanted)
    if apart <= kept:
        return factors, False
    _seek_witnesses(buckets, count, _PATIENCE * apart)
    left, tables = 0, buckets.tables
    for at in range(factors):
        factor, is_kept = buckets.factors[at], buckets.is_kept[_index(buckets.parts[at])]
        buckets.factors[left], left = factor, left + is_kept
        for i in range(*_scope(tables, factor)):
            buckets.needed[_variable(tables, i)] = is_kept  # Which matters only if it is free.
    return left, True
