"""Bucket elimination that is planned anew for each case: prune, order, lay out a tree, and pass messages on it.

Step i sums out one variable. Its bucket is node i of the tree, and edge i joins it to the bucket of the first of its
neighbours to go. The tables are numbered: factors; a likelihood, a marginal and a total for each variable; and
then, for each edge, the message that is collected along it and the reply. Buckets that count have, after a gap of
one, a belief for each factor.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.compiling import by_reference, compact_helper, helper, inlined, kernel
from raybp.arrays import Flags, Floats, Ints, Longs, ReadFloats, ReadInts, ReadLongs
from raybp.graph.triangulation import DONE, Graph, Rule, eliminate_greedily
from raybp.methods.junction_tree.kernels.collect_distribute import UPDATES, WORK, Nodes, Pass, pass_whole_tree
from raybp.methods.junction_tree.kernels.decisions import log_entry, write_best, write_joint
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch
from raybp.methods.junction_tree.kernels.tables import (
    HEADER,
    Tables,
    entries_of,
    holds_logs,
    write_probabilities,
    write_table,
)

MOST_AXES = 32  # Of a bucket. One with more would pass any bound on its entries.
_RULES = 4
_WORK_PER_LOG = 50
_IMPLYING_PASSES, _LEAST_IMPLIED_SHARE = 3, 1 / 8
MARGINALS, BEST, JOINT = range(3)  # What is asked of the wanted variables. For the last two, they go last.


@by_reference
class Buckets(NamedTuple):
    """One thread's copy of a model, and its working memory."""

    tables: Tables
    nodes: Nodes
    run: Pass
    scratch: Scratch
    graph: Graph
    whole_order: Ints  # An elimination order of the whole model.
    table_of: Ints  # The factor to bring in with each variable, or -1.
    kept_variables: Ints  # These and the next are never pruned.
    kept_factors: Ints
    first_likelihood: int
    first_belief: int  # 0 unless the buckets count.
    first_entry: int  # Of the arena's room for messages.
    most_entries: float  # Of all of a case's buckets.
    entries_per_end: float  # What trying a greedy rule costs.
    work_per_end: int  # What all else costs, beside the products.
    needed: Flags
    masked: Flags
    factors: Ints  # Those that the case needs.
    implied: Ints  # The variables that the case leaves only one state.
    orders: Ints  # (3, variables): the order in use, the first one, and a greedy one.
    step_of: Ints
    marks: Ints
    parents: Ints
    first_child: Ints
    next_child: Ints
    toward: Ints  # Each node's parent once the tree hangs from a wanted variable.
    replied: Flags
    beliefs: Ints  # The table that takes the belief of each of `nodes.local_tables`.
    free_starts: Longs  # The free variables of each factor, for the greedy rules.
    free_scopes: Ints
    neighbour_starts: Longs
    neighbours: Ints
    weights: Floats
    zeros: Floats
    ones: Floats
    stages: Ints
    goes_last: Flags


@inlined
def _need(buckets: Buckets, variable: int, count: int) -> int:
    if buckets.needed[variable]:
        return count
    buckets.needed[variable], buckets.marks[count] = True, variable
    return count + 1


@helper
def _prune(buckets: Buckets, columns: ReadInts, weighted: ReadInts, wanted: ReadInts) -> tuple[int, int]:
    """List the factors that are not barren. Return how many, and how many free variables they have."""
    tables, states, count, factors = buckets.tables, buckets.scratch.states, 0, 0
    for variable in range(buckets.needed.size):
        buckets.needed[variable] = False
    for variable in columns:
        if states[variable] != FREE:
            count = _need(buckets, variable, count)
    for variable in wanted:
        count = _need(buckets, variable, count)
    for variable in buckets.kept_variables:
        count = _need(buckets, variable, count)
    for variable in weighted:
        count = _need(buckets, variable, count)
        buckets.factors[factors], factors = buckets.first_likelihood + variable, factors + 1
    for factor in buckets.kept_factors:
        buckets.factors[factors], factors = factor, factors + 1
    visited = 0
    while visited < count:
        factor, visited = buckets.table_of[buckets.marks[visited]], visited + 1
        if factor >= 0 and not buckets.masked[factor]:
            buckets.factors[factors], factors = factor, factors + 1
            for i in range(tables.scope_starts[factor], tables.scope_starts[factor + 1]):
                count = _need(buckets, tables.variables[i], count)
    free = 0
    for variable in buckets.marks[:count]:
        free += states[variable] == FREE
    return factors, free


@inlined
def _only_choice(tables: Tables, states: Ints, factor: int) -> tuple[int, int]:
    """Return a factor's one free variable and its one possible state. The state is FREE if there is no such pair."""
    only, step, offset, stride = FREE, 0, tables.starts[factor] + HEADER, 1
    for i in range(tables.scope_starts[factor + 1] - 1, tables.scope_starts[factor] - 1, -1):
        variable = tables.variables[i]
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
def _free_implied(buckets: Buckets, count: int) -> None:
    for variable in buckets.implied[:count]:
        buckets.scratch.states[variable] = FREE


@compact_helper
def _fix_implied(buckets: Buckets, factors: int, free: int) -> int:
    """Fix, as if observed, the variables that zeros leave one state. Return how many.

    A few are not worth it, since the next case could then not keep this one's tree.
    """
    states, count = buckets.scratch.states, 0
    for _ in range(_IMPLYING_PASSES):
        before = count
        for i in range(factors):
            variable, state = _only_choice(buckets.tables, states, np.int64(buckets.factors[i]))
            if state != FREE:
                states[variable], buckets.implied[count], count = state, variable, count + 1
        if count - before <= _LEAST_IMPLIED_SHARE * (free - before):
            break
    if count > _LEAST_IMPLIED_SHARE * free:
        return count
    _free_implied(buckets, count)
    return 0


@inlined
def _list_steps(buckets: Buckets) -> int:
    """Put the free variables that are needed in the order of the whole model, and return how many there are."""
    states, steps, later = buckets.scratch.states, 0, 0
    for variable in buckets.whole_order:
        is_step, is_late = buckets.needed[variable] & (states[variable] == FREE), buckets.goes_last[variable]
        buckets.orders[steps] = buckets.marks[later] = variable
        steps, later = steps + (is_step & ~is_late), later + (is_step & is_late)
    for i in range(later):
        buckets.orders[steps], steps = buckets.marks[i], steps + 1
    return steps


@inlined
def _first_step(buckets: Buckets, factor: int, steps: int) -> int:
    """Return the bucket of a factor, or `steps` if none of its variables is free."""
    tables, first = buckets.tables, steps
    for i in range(tables.scope_starts[factor], tables.scope_starts[factor + 1]):
        if buckets.scratch.states[tables.variables[i]] == FREE:
            first = min(first, buckets.step_of[tables.variables[i]])
    return first


@inlined
def _add_to_scope(buckets: Buckets, step: int, variable: int, end: int) -> int:
    """Put a variable in the scope that ends at `end`, which stays in order of elimination."""
    if buckets.marks[variable] == step:
        return end
    scopes, at = buckets.nodes.scopes, end
    while buckets.step_of[scopes[at - 1]] > buckets.step_of[variable]:
        scopes[at], at = scopes[at - 1], at - 1
    scopes[at], buckets.marks[variable] = variable, step
    return end + 1


@helper
def _fill_buckets(buckets: Buckets, factors: int, steps: int) -> float:
    """Find each bucket's factors, scope and parent. Return the entries of all, or infinity if there are too many.

    The factors without a free variable follow those of the last bucket.
    """
    tables, nodes, starts = buckets.tables, buckets.nodes, buckets.nodes.local_starts
    for step in range(steps):
        variable = buckets.orders[step]
        buckets.step_of[variable], buckets.marks[variable], buckets.first_child[step] = step, -1, -1
    for step in range(steps + 3):
        starts[step] = 0
    first_steps = buckets.free_starts
    for i in range(factors):
        first_steps[i] = _first_step(buckets, buckets.factors[i], steps)
        starts[first_steps[i] + 2] += 1
    for step in range(steps):
        starts[step + 2] += starts[step + 1]
    for i in range(factors):
        nodes.local_tables[starts[first_steps[i] + 1]] = buckets.factors[i]
        starts[first_steps[i] + 1] += 1

    entries, end = 0.0, 0
    for step in range(steps):
        first, variable = end, buckets.orders[step]
        nodes.scopes[end], buckets.marks[variable], end = variable, step, end + 1
        for factor in nodes.local_tables[starts[step] : starts[step + 1]]:
            for i in range(tables.scope_starts[factor], tables.scope_starts[factor + 1]):
                if buckets.scratch.states[tables.variables[i]] == FREE and end - first < MOST_AXES:
                    end = _add_to_scope(buckets, step, tables.variables[i], end)
        child = buckets.first_child[step]
        while child >= 0:
            for i in range(nodes.scope_starts[child] + 1, nodes.scope_starts[child + 1]):
                if end - first < MOST_AXES:
                    end = _add_to_scope(buckets, step, nodes.scopes[i], end)
            child = buckets.next_child[child]
        size = 1.0
        for i in range(first, end):
            size *= tables.cardinalities[nodes.scopes[i]]
        entries += size
        if end - first == MOST_AXES or entries > buckets.most_entries:
            return np.inf
        nodes.scope_starts[step + 1], buckets.parents[step] = end, -1
        if end > first + 1:
            parent = buckets.parents[step] = buckets.step_of[nodes.scopes[first + 1]]
            buckets.next_child[step], buckets.first_child[parent] = buckets.first_child[parent], step
    return entries


@helper
def _improve_order(buckets: Buckets, factors: int, steps: int, entries: float) -> bool:
    """Try greedy rules for as long as that costs less than it may save. Return whether the order changed."""
    tables, graph, count, end = buckets.tables, buckets.graph, buckets.needed.size, 0
    first_order, greedy = buckets.orders[count:], buckets.orders[2 * count : 2 * count + steps]
    for step in range(steps):
        first_order[step] = buckets.orders[step]
        buckets.weights[step] = tables.cardinalities[first_order[step]]
        graph.log_states[step] = np.log(buckets.weights[step])
        buckets.stages[step] = buckets.goes_last[first_order[step]]
    buckets.free_starts[0] = 0
    for row in range(factors):
        factor = buckets.factors[row]
        for i in range(tables.scope_starts[factor], tables.scope_starts[factor + 1]):
            if buckets.scratch.states[tables.variables[i]] == FREE:
                buckets.free_scopes[end], end = buckets.step_of[tables.variables[i]], end + 1
        buckets.free_starts[row + 1] = end
    best, starts = entries, buckets.free_starts[: factors + 1]
    for trial in range(_RULES):  # Weighted min-fill, mean fill, min-size and min-fill.
        if best < buckets.entries_per_end * end * (trial + 1) ** 2:
            break
        weights = buckets.ones if trial >= 2 else buckets.weights
        power, size_weight = 1.0 if trial == 1 else 0.0, 1e3 if trial == 2 else 1e-3
        rule = Rule(weights, buckets.stages, buckets.zeros, buckets.ones, power, size_weight)
        for i in range(graph.counters.size):
            graph.counters[i] = 0
        bound, probes = min(best * (1 - 1e-9), buckets.most_entries), np.int64(buckets.most_entries)
        found = greedy, buckets.neighbour_starts, buckets.neighbours
        if eliminate_greedily(graph, rule, starts, buckets.free_scopes, bound, probes, *found) == DONE:
            best = graph.entries[0]
            for step in range(steps):
                buckets.orders[step] = first_order[greedy[step]]
    return best < entries


@inlined
def _hang_from_wanted(buckets: Buckets, steps: int, wanted: ReadInts) -> None:
    """Make a wanted variable's bucket the root of its tree. Only the paths to any others need replies."""
    toward, replied, enabled = buckets.toward, buckets.replied, buckets.run.enabled
    marginals = buckets.first_likelihood + buckets.needed.size
    for step in range(steps):
        toward[step], replied[step] = buckets.parents[step], buckets.first_belief > 0
        enabled[marginals + buckets.orders[step]] = False
    for variable in wanted:
        if buckets.scratch.states[variable] != FREE or buckets.goes_last[variable]:
            continue
        enabled[marginals + variable] = True
        node = top = buckets.step_of[variable]
        while toward[top] >= 0 and not replied[top]:
            top = toward[top]
        if not replied[top]:
            replied[node], below = True, np.int32(-1)
            while node >= 0:
                above, toward[node] = toward[node], below
                node, below = above, node
        while node >= 0 and not replied[node]:
            replied[node], node = True, toward[node]


@inlined
def _add_port(buckets: Buckets, port: int, node: int, neighbour: int, message: int) -> None:
    """Where no reply is needed, the port names a table that is always enabled, as if it had been sent."""
    nodes, collects = buckets.nodes, buckets.toward[node] == neighbour
    nodes.port_node[port], nodes.port_in[port] = neighbour, message + collects
    reply = message + 1 if buckets.replied[neighbour] else buckets.first_likelihood
    nodes.port_out[port] = message if collects else reply


@inlined
def _lay_out_beliefs(buckets: Buckets, steps: int, address: int) -> int:
    """Have each bucket report its factors' beliefs on their free variables, and return where their memory ends.

    Factors with only the bucket's own variable free all take its marginal.
    """
    tables, nodes, count = buckets.tables, buckets.nodes, buckets.needed.size
    marginals, table, report = buckets.first_likelihood + count, buckets.first_belief, 0
    for step in range(steps):
        marginal = marginals + buckets.orders[step]
        nodes.report_tables[report], nodes.report_tables[report + 1] = marginal, marginals + count + step
        report += 2
        for local in range(nodes.local_starts[step], nodes.local_starts[step + 1]):
            factor, end, size = nodes.local_tables[local], tables.scope_starts[table], 1
            for i in range(tables.scope_starts[factor], tables.scope_starts[factor + 1]):
                if buckets.scratch.states[tables.variables[i]] == FREE:
                    tables.variables[end], end = tables.variables[i], end + 1
                    size *= tables.cardinalities[tables.variables[i]]
            buckets.beliefs[local] = marginal
            if end > tables.scope_starts[table] + 1:
                buckets.beliefs[local] = nodes.report_tables[report] = table
                tables.starts[table], tables.scope_starts[table + 1] = address, end
                table, report, address = table + 1, report + 1, address + HEADER + size
            buckets.run.enabled[buckets.beliefs[local]] = True
        nodes.report_starts[step + 1] = report
    return address


@helper
def _lay_out(buckets: Buckets, steps: int, wanted: ReadInts) -> bool:
    """Join the buckets into a tree, and give its messages their memory. Return whether there is enough."""
    tables, nodes, count = buckets.tables, buckets.nodes, buckets.needed.size
    _hang_from_wanted(buckets, steps, wanted)
    marginals = buckets.first_likelihood + count
    totals, messages = marginals + count, marginals + 2 * count
    address, port = buckets.first_entry, 0
    for step in range(steps):
        parent, is_root = buckets.parents[step], buckets.toward[step] < 0
        nodes.report_tables[2 * step], nodes.has_parent[step] = marginals + buckets.orders[step], not is_root
        buckets.run.enabled[totals + step] = is_root
        child = buckets.first_child[step]
        while child >= 0:
            _add_port(buckets, port, step, child, messages + 2 * child)
            child, port = buckets.next_child[child], port + 1
        sent = 0
        if parent >= 0:
            _add_port(buckets, port, step, parent, messages + 2 * step)
            port, sent = port + 1, 1 + (buckets.replied[step] & buckets.replied[parent])
        nodes.port_starts[step + 1] = port
        for direction in range(2):
            table, size = messages + 2 * step + direction, 1
            end = tables.scope_starts[table]
            if direction < sent:
                for i in range(nodes.scope_starts[step] + 1, nodes.scope_starts[step + 1]):
                    tables.variables[end], end = nodes.scopes[i], end + 1
                    size *= tables.cardinalities[nodes.scopes[i]]
                tables.starts[table], address = address, address + HEADER + size
            tables.scope_starts[table + 1] = end
    if buckets.first_belief:
        address = _lay_out_beliefs(buckets, steps, address)
    return address <= tables.arena.size


@helper
def _plan(buckets: Buckets, factors: int, wanted: ReadInts) -> int:
    """Lay out a tree for the states in the scratch. Return its steps, or -1 if it is too large."""
    steps = _list_steps(buckets)
    entries = _fill_buckets(buckets, factors, steps)
    if entries > buckets.entries_per_end * 2 * steps and _improve_order(buckets, factors, steps, entries):
        entries = _fill_buckets(buckets, factors, steps)
    return steps if entries < np.inf and _lay_out(buckets, steps, wanted) else -1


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
) -> tuple[int, int, int]:
    """Answer cases until `budget` work is done. Return how many, the messages that they sent, and the work.

    cases: (log_z.size, columns.size) states, negative for unknown.
    log_weights: a row per case, with the states of `weighted` end to end.
    out: a row of zeros per case. A variable's marginal goes at places[variable], unless that is negative.
    asked: BEST puts its state there instead, and that assignment's log score in log_z. JOINT fills the row.
    log_z is NaN for a case that would take too much memory, or more than `most_work`.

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
    case = free = implied = 0
    while case < log_z.size and work < budget:
        alike = case > 0  # A case that observes the same variables as the last one keeps its tree.
        for i in range(columns.size):
            variable, state = columns[i], max(cases[case * columns.size + i], FREE)
            alike &= (state == FREE) == (states[variable] == FREE)
            states[variable] = state
        for variable in weighted:
            start, size = tables.starts[buckets.first_likelihood + variable], tables.cardinalities[variable]
            write_table(tables.arena, start, log_weights[at : at + size], True)
            at += size
        if not alike:
            factors, free = _prune(buckets, columns, weighted, wanted)
        implied_before, implied = implied, _fix_implied(buckets, factors, free)
        if not alike or implied or implied_before:
            first = steps = _plan(buckets, factors, wanted)
            for step in range(steps):
                first -= buckets.goes_last[buckets.orders[step]]
                run.maximises[step] = asked == BEST and buckets.goes_last[buckets.orders[step]]
        log_z[case] = np.nan
        work += buckets.work_per_end * (factors + max(steps, 0)) + 10 * states.size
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
            updates, work = updates + run.counters[UPDATES], work + run.counters[WORK]
        _free_implied(buckets, implied)
        case += 1
    for factor in masked:
        buckets.masked[factor] = False
    return case, updates, work
