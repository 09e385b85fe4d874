"""Bucket elimination that is planned anew for each case: order the variables that are needed, and lay out a tree.

Step i sums out one variable. Its bucket is node i of the tree, and edge i joins it to the bucket of the first of its
neighbours to go. The tables are numbered: factors; a likelihood, a marginal and a total for each variable; and
then, for each edge, the message that is collected along it and the reply. Buckets that count have, after a gap of
one, a belief for each factor.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.compiling import by_reference, helper, inlined
from raybp.arrays import Flags, Floats, Ints, Longs, ReadInts
from raybp.graph.triangulation import DONE, Graph, Rule, eliminate_greedily
from raybp.methods.junction_tree.kernels.collect_distribute import Nodes, Pass
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch
from raybp.methods.junction_tree.kernels.tables import (
    HEADER,
    Tables,
)

MOST_AXES = 32  # Of a bucket. One with more would pass any bound on its entries.
_RULES = 4


@by_reference
class Buckets(NamedTuple):
    """One thread's copy of a model, and its working memory."""

    converted: Longs  # Checking a hundred arrays on each call would take a sixth of a small query.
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
    parts: Ints  # Of each of `factors`: the leader of the free variables that it joins,
    worths: Longs  # what computing it would cost,
    is_zero: Flags  # and whether it is zero at the witness.
    unproven: Ints  # Positions in `factors`.
    leaders: Ints  # These and the next three go by variable. A last part holds the factors with none free.
    is_kept: Flags
    witness: Ints
    first_guess: Ints  # Of the witness.
    redraws: Ints  # Generations to draw again, from this variable upwards.
    random: Longs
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
        elif trial and best < buckets.most_entries:
            break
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
def plan_tree(buckets: Buckets, factors: int, wanted: ReadInts) -> int:
    """Lay out a tree for the states in the scratch. Return its steps, or -1 if it is too large."""
    steps = _list_steps(buckets)
    entries = _fill_buckets(buckets, factors, steps)
    if entries > buckets.entries_per_end * 2 * steps and _improve_order(buckets, factors, steps, entries):
        entries = _fill_buckets(buckets, factors, steps)
    return steps if entries < np.inf and _lay_out(buckets, steps, wanted) else -1
