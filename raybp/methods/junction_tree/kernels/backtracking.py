"""Choose states from the root of a tree outwards, after messages have been collected.

Each variable is chosen given those before it: the best state after max-sum, so that ties give one
consistent assignment, or a random one after sum-product, which gives exact samples.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import fill
from raybp._numba.compiling import by_reference, inlined, kernel
from raybp._numba.random import mix
from raybp.arrays import Floats, Ints, Longs, ReadInts
from raybp.methods.junction_tree.kernels.collect_distribute import Nodes, Pass, gather_inputs, scope_of
from raybp.methods.junction_tree.kernels.contraction import ANY_WORK, contract
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch, add_operand
from raybp.methods.junction_tree.kernels.tables import (
    HEADER,
    Tables,
    entries_of,
    holds_logs,
    normalise_table,
    write_probabilities,
)


@by_reference
class Draws(NamedTuple):
    """Assignments under way. Rows that agree so far are chained, to share one contraction."""

    states: Ints  # (variables, rows); FREE until chosen.
    variable_ids: Ints  # In the whole model, so that samples do not depend on the partition.
    conditional_tables: Ints
    keys: Longs  # A hash table, of a power of two more than the rows.
    heads: Ints
    following: Ints
    probabilities: Floats


@inlined
def _uniform(seed: int, row: int, variable: int) -> float:
    step = np.uint64(0x9E3779B97F4A7C15)
    value = mix(mix(mix(np.uint64(seed) + step) + np.uint64(row) * step) + np.uint64(variable) * step)
    return (value >> np.uint64(11)) / 2.0**53


@inlined
def _chain_alike(tables: Tables, draws: Draws, scope: Ints) -> None:
    rows, mask = draws.following.size, draws.keys.size - 1
    for slot in range(draws.heads.size):
        draws.heads[slot] = -1
    for row in range(rows):
        key = 0
        for variable in scope:
            key = key * tables.cardinalities[variable] + max(draws.states[variable * rows + row], 0)
        slot = np.int64(mix(np.uint64(key)) >> np.uint64(1)) & mask
        while draws.heads[slot] >= 0 and draws.keys[slot] != key:
            slot = (slot + 1) & mask
        draws.keys[slot], draws.following[row], draws.heads[slot] = key, draws.heads[slot], row


@inlined
def _pick(probabilities: Floats, threshold: float, maximise: bool) -> int:
    chosen = 0
    for state in range(probabilities.size):
        if maximise:
            chosen = state if probabilities[state] > probabilities[chosen] else chosen
        elif probabilities[state] > 0.0 and threshold >= 0.0:
            chosen, threshold = state, threshold - probabilities[state]
    return chosen


@kernel
def choose(
    tables: Tables,
    nodes: Nodes,
    run: Pass,
    scratch: Scratch,
    draws: Draws,
    order: ReadInts,
    seed: int,
    first_row: int,
) -> None:
    """Choose the free variables of each node in `order`, whose parents have been done.

    A variable's conditional table is left holding the weights that its last row chose from.
    """
    rows = draws.following.size
    for node in order:
        scope, maximise = scope_of(nodes, node), run.maximises[node]
        parent_port = nodes.port_starts[node + 1] - 1 if nodes.has_parent[node] else -1
        inputs, _, scale, logarithmic = gather_inputs(tables, nodes, run.enabled, scratch, node, parent_port)
        for variable in scope:
            if draws.states[variable * rows] != FREE:
                continue
            table = draws.conditional_tables[variable]
            operands = add_operand(tables, scratch, inputs, table)
            entries, start = entries_of(tables, table), tables.starts[table]
            probabilities = draws.probabilities[: entries.size]
            _chain_alike(tables, draws, scope)
            for slot in range(draws.heads.size):
                row = draws.heads[slot]
                if row < 0:
                    continue
                for other in scope:
                    scratch.states[other] = draws.states[other * rows + row]
                fill(entries, -np.inf if logarithmic else 0.0)
                contract(tables, scratch, scope, inputs, operands, scale, maximise, logarithmic, ANY_WORK)
                normalise_table(tables.arena[start : start + HEADER], entries, 0.0, logarithmic)
                write_probabilities(entries, holds_logs(tables, table), probabilities)
                while row >= 0:
                    threshold = _uniform(seed, first_row + row, draws.variable_ids[variable])
                    draws.states[variable * rows + row] = _pick(probabilities, threshold, maximise)
                    row = draws.following[row]
