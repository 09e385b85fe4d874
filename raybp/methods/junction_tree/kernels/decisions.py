"""Read a best assignment or a joint off a bucket tree, once it has collected.

Node i eliminates the first variable of its scope. The variables that were asked about have the nodes from `first` on.
"""

import numpy as np

from raybp._numba.compiling import helper, inlined
from raybp.arrays import Floats, ReadInts, ReadLongs
from raybp.methods.junction_tree.kernels.collect_distribute import Nodes
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch, offset_here
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, holds_logs


@helper
def log_entry(tables: Tables, scratch: Scratch, table: int) -> float:
    """Return the log of a table's entry at the fixed states, without the table's scale."""
    entry = tables.arena[tables.starts[table] + HEADER + offset_here(tables, scratch, table)]
    return entry if holds_logs(tables, table) else np.log(entry)


@helper
def _log_inputs(tables: Tables, nodes: Nodes, scratch: Scratch, node: int, before: int) -> float:
    """Sum the logs of a node's own tables, and of the messages from the nodes before `before`."""
    result = 0.0
    for i in range(nodes.local_starts[node], nodes.local_starts[node + 1]):
        result += log_entry(tables, scratch, np.int64(nodes.local_tables[i]))
    for port in range(nodes.port_starts[node], nodes.port_starts[node + 1]):
        if nodes.port_node[port] < before:
            result += log_entry(tables, scratch, np.int64(nodes.port_in[port]))
    return result


@inlined
def _free_again(nodes: Nodes, scratch: Scratch, first: int, steps: int) -> None:
    for node in range(first, steps):
        scratch.states[nodes.scopes[nodes.scope_starts[node]]] = FREE


@inlined
def write_best(
    tables: Tables, nodes: Nodes, scratch: Scratch, first: int, steps: int, places: ReadLongs, out: Floats
) -> None:
    """Back-track from the roots, and write each variable's state at its place."""
    states = scratch.states
    for node in range(steps - 1, first - 1, -1):
        variable, best, highest = nodes.scopes[nodes.scope_starts[node]], 0, -np.inf
        for state in range(tables.cardinalities[variable]):
            states[variable] = state
            value = _log_inputs(tables, nodes, scratch, node, node)
            if value > highest:
                best, highest = state, value
        states[variable] = best
    for variable in range(states.size):
        if places[variable] >= 0:
            out[places[variable]] = states[variable]
    _free_again(nodes, scratch, first, steps)


@inlined
def write_joint(
    tables: Tables, nodes: Nodes, scratch: Scratch, first: int, steps: int, wanted: ReadInts, out: Floats
) -> None:
    """Write the joint of `wanted`, the last fastest. The case must be possible."""
    states, highest, total = scratch.states, -np.inf, 0.0
    for entry in range(out.size):
        out[entry] = -np.inf
    for node in range(first, steps):
        states[nodes.scopes[nodes.scope_starts[node]]] = 0
    # An odometer over the free variables. A node depends only on later ones, so the sums from there on are kept.
    turned, sums = steps - 1, scratch.log_ranges
    sums[steps - first] = 0.0
    while turned < steps:
        entry = 0
        for variable in wanted:
            entry = entry * tables.cardinalities[variable] + states[variable]
        for node in range(turned, first - 1, -1):
            sums[node - first] = sums[node - first + 1] + _log_inputs(tables, nodes, scratch, node, first)
        out[entry], highest, turned = sums[0], max(highest, sums[0]), first
        while turned < steps:
            variable = nodes.scopes[nodes.scope_starts[turned]]
            states[variable] = (states[variable] + 1) % tables.cardinalities[variable]
            if states[variable]:
                break
            turned += 1
    for entry in range(out.size):
        out[entry] = np.exp(out[entry] - highest)
        total += out[entry]
    for entry in range(out.size):
        out[entry] /= total
    _free_again(nodes, scratch, first, steps)
