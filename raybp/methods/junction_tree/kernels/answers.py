"""Answer cases, each on a bucket tree of its own: prune, plan, pass messages, and read out what was asked."""

import numpy as np

from raybp._numba.compiling import compact_helper, inlined, kernel
from raybp.arrays import Floats, ReadFloats, ReadInts, ReadLongs
from raybp.methods.junction_tree.kernels.buckets import Buckets, plan_tree
from raybp.methods.junction_tree.kernels.collect_distribute import UPDATES, WORK, pass_whole_tree
from raybp.methods.junction_tree.kernels.decisions import log_entry, write_best, write_joint
from raybp.methods.junction_tree.kernels.operands import FREE
from raybp.methods.junction_tree.kernels.pruning import (
    fix_implied,
    free_implied,
    is_mostly_fixed,
    leave_out_apart,
    prune,
)
from raybp.methods.junction_tree.kernels.tables import (
    entries_of,
    holds_logs,
    write_probabilities,
    write_table,
)

_WORK_PER_LOG = 50
MARGINALS, BEST, JOINT = range(3)  # What is asked of the wanted variables. For the last two, they go last.


@inlined
def _log_total(buckets: Buckets, factors: int, steps: int) -> float:
    """Return log Z: the roots' totals times the factors that have no free variable."""
    tables, totals, result = buckets.tables, buckets.first_likelihood + 2 * buckets.needed.size, 0.0
    for step in range(steps):
        if buckets.toward[step] < 0:
            result += tables.arena[tables.starts[totals + step]]
    for factor in buckets.nodes.local_tables[buckets.nodes.local_starts[steps] : factors]:
        result += tables.arena[tables.starts[factor]] + log_entry(tables, buckets.scratch, np.int64(factor))
    return result


@inlined
def _write_marginals(
    buckets: Buckets, columns: ReadInts, wanted: ReadInts, places: ReadLongs, out: Floats
) -> None:
    tables, states = buckets.tables, buckets.scratch.states
    for variable in range(states.size):
        if places[variable] >= 0 and tables.cardinalities[variable] == 1:
            out[places[variable]] = 1.0
    for variable in columns:
        if places[variable] >= 0 and states[variable] != FREE:
            out[places[variable] + states[variable]] = 1.0
    for variable in wanted:
        if states[variable] == FREE:
            table = buckets.first_likelihood + states.size + variable
            write_probabilities(entries_of(tables, table), holds_logs(tables, table), out[places[variable] :])
        else:
            out[places[variable] + states[variable]] = 1.0


@compact_helper
def _add_counts(buckets: Buckets, factors: int, weight: float, places: ReadLongs, counts: Floats) -> None:
    """Add `weight` times each factor's belief to the entries of its counts that the case leaves open."""
    tables, scratch = buckets.tables, buckets.scratch
    variables, strides = scratch.axes, scratch.strides
    for local in range(factors):
        factor = buckets.nodes.local_tables[local]
        at, axes, stride = places[factor], 0, 1
        for i in range(tables.scope_starts[factor + 1] - 1, tables.scope_starts[factor] - 1, -1):
            variable = tables.variables[i]
            if scratch.states[variable] == FREE:
                variables[axes], strides[axes], buckets.marks[axes], axes = variable, stride, 0, axes + 1
            else:
                at += stride * scratch.states[variable]
            stride *= tables.cardinalities[variable]
        if not axes:
            counts[at] += weight
            continue
        belief, logs = entries_of(tables, buckets.beliefs[local]), holds_logs(tables, buckets.beliefs[local])
        mass = 0.0
        for entry in belief:
            mass += np.exp(entry) if logs else entry
        share, digits = weight / mass, buckets.marks
        for entry in belief:
            counts[at] += share * (np.exp(entry) if logs else entry)
            for axis in range(axes):
                at, digits[axis] = at + strides[axis], digits[axis] + 1
                if digits[axis] < tables.cardinalities[variables[axis]]:
                    break
                at, digits[axis] = at - strides[axis] * digits[axis], 0


@kernel
def answer_cases(
    buckets: Buckets,
    columns: ReadInts,
    cases: ReadInts,
    weighted: ReadInts,
    log_weights: ReadFloats,
    masked: ReadInts,
    wanted: ReadInts,
    places: ReadLongs,
    log_z: Floats,
    out: Floats,
    budget: int,
    most_work: int,
    weights: ReadFloats,
    asked: int,
    needs_log_z: bool,
) -> tuple[int, int, int]:
    """Answer cases until `budget` work is done. Return how many, the messages that they sent, and the work.

    cases: (log_z.size, columns.size) states, negative for unknown.
    log_weights: a row per case, with the states of `weighted` end to end.
    out: a row of zeros per case. A variable's marginal goes at places[variable], unless that is negative.
    asked: BEST puts its state there instead, and that assignment's log score in log_z. JOINT fills the row.
    log_z is NaN for a case that would take too much memory, or more than `most_work`.
    Unless it `needs_log_z`, that may be infinity for a case that is known to be possible.

    Buckets that count instead add each possible case, times its entry in `weights`, to `out`. A factor's counts
    start at places[factor].
    """
    tables, states, run = buckets.tables, buckets.scratch.states, buckets.run
    width, at, factors, steps, first, updates, work = out.size // log_z.size, 0, 0, 0, 0, 0, 0
    for variable in range(states.size):
        states[variable] = FREE if tables.cardinalities[variable] > 1 else 0
        buckets.goes_last[variable] = False
    for variable in wanted:
        buckets.goes_last[variable] = asked != MARGINALS
    for factor in masked:
        buckets.masked[factor] = True
    case = free = implied = listed = 0
    sought = whole = False
    while case < log_z.size and work < budget:
        # A case that observes the same variables as the last one keeps its tree, unless witnesses shaped it.
        alike, is_complete = case > 0 and not sought, True
        for i in range(columns.size):
            variable, state = columns[i], max(cases[case * columns.size + i], FREE)
            alike &= (state == FREE) == (states[variable] == FREE)
            states[variable], is_complete = state, is_complete & (state != FREE)
        for variable in weighted:
            start, size = tables.starts[buckets.first_likelihood + variable], tables.cardinalities[variable]
            write_table(tables.arena, start, log_weights[at : at + size], True)
            at += size
        if not alike:
            listed, free = prune(buckets, columns, weighted, wanted)
            # Complete cases share one tree.
            whole = needs_log_z or (is_complete and is_mostly_fixed(buckets))
        implied_before, implied = implied, fix_implied(buckets, listed, free)
        if not alike or implied or implied_before:
            factors, sought = (listed, False) if whole else leave_out_apart(buckets, listed, wanted)
            first = steps = plan_tree(buckets, factors, wanted)
            for step in range(steps):
                first -= buckets.goes_last[buckets.orders[step]]
                run.maximises[step] = asked == BEST and buckets.goes_last[buckets.orders[step]]
        log_z[case] = np.nan
        work += buckets.work_per_end * (listed + max(steps, 0)) + 10 * states.size
        if steps < 0:
            work += np.int64(buckets.most_entries)
        else:
            spared = buckets.first_likelihood
            if pass_whole_tree(tables, buckets.nodes, run, buckets.scratch, steps, spared, most_work):
                log_z[case] = _log_total(buckets, factors, steps)
                row, nodes = out[case * width : (case + 1) * width], buckets.nodes
                if buckets.first_belief:
                    if log_z[case] > -np.inf:
                        _add_counts(buckets, factors, weights[case], places, out)
                elif asked == MARGINALS:
                    _write_marginals(buckets, columns, wanted, places, row)
                elif asked == BEST:
                    write_best(tables, nodes, buckets.scratch, first, steps, places, row)
                elif log_z[case] > -np.inf:
                    write_joint(tables, nodes, buckets.scratch, first, steps, wanted, row)
                    work += _WORK_PER_LOG * width * (1 + steps - first)
                if factors < listed and log_z[case] > -np.inf:
                    log_z[case] = np.inf
            updates, work = updates + run.counters[UPDATES], work + run.counters[WORK]
        free_implied(buckets, implied)
        case += 1
    for factor in masked:
        buckets.masked[factor] = False
    return case, updates, work
