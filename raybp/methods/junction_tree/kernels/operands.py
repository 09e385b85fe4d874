"""The tables that one contraction reads and writes, and where their entries lie.

states[v] is a fixed variable's state, or FREE. Fixed variables cost nothing: they only shift offsets. During a
contraction the clique's free variables are its axes, and axis a is marked as state -2 - a. A set of axes is a mask
with bit a set for each.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import by_reference, helper, inlined, view
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, holds_logs

FREE = -1
GROUP = -1  # In place of a table's id.


@by_reference
class Scratch(NamedTuple):
    """One thread's working memory. `operands` lists the input tables, then the outputs, and then any groups."""

    kernel: int  # The address of `contract_clique`.
    states: Ints
    operands: Ints
    # Of each operand's entries: in the arena, or ~address in `private`. A group's are in `groups`.
    addresses: Longs
    private: Floats
    axes: Ints
    lengths: Longs  # Of the axes.
    strides: Longs
    offsets: Offsets
    used: Ints  # The operands that are left after grouping.
    # For grouping.
    groups: Floats
    masks: Longs
    sizes: Longs
    log_ranges: Floats
    absorbed: Ints  # Operands in the order in which they joined a group,
    group_of: Ints  # and for each operand, the one that it joined.
    # For blocks, by position in `used`.
    levels: Ints
    runs: Ints  # Each operand's entries repeat (negative) or follow on (positive) for this long.
    level_starts: Ints
    by_level: Ints
    blocks: Floats


@inlined
def add_operand(tables: Tables, scratch: Scratch, position: int, table: int) -> int:
    scratch.operands[position] = table
    scratch.addresses[position] = tables.starts[table] + HEADER
    return position + 1


@inlined
def mark_axes(scratch: Scratch, axes: int) -> None:
    for axis in range(axes):
        scratch.states[scratch.axes[axis]] = -2 - axis


@inlined
def size_of_axes(scratch: Scratch, mask: int) -> int:
    size, axis = 1, 0
    while mask >> axis:
        size, axis = size * (scratch.lengths[axis] if mask >> axis & 1 else 1), axis + 1
    return size


@inlined
def find_strides(tables: Tables, scratch: Scratch, operand: int, axes: int, strides: Longs) -> int:
    """Write how far each axis steps in an operand, which is 0 for one that it lacks. Return those that it has."""
    table, mask, stride = scratch.operands[operand], 0, 1
    for axis in range(axes):
        strides[axis] = 0
    if table == GROUP:
        mask = scratch.masks[operand]
        for axis in range(axes - 1, -1, -1):
            if mask >> axis & 1:
                strides[axis], stride = stride, stride * scratch.lengths[axis]
        return mask
    for i in range(tables.scope_starts[table + 1] - 1, tables.scope_starts[table] - 1, -1):
        variable = tables.variables[i]
        axis = -2 - np.int64(scratch.states[variable])
        if axis >= 0:
            strides[axis], mask = stride, mask | 1 << axis
        stride *= tables.cardinalities[variable]
    return mask


@helper
def list_offsets(scratch: Scratch, mask: int, axes: int, strides: Longs, offsets: Offsets) -> int:
    """Write the offset of each joint state of some axes, the last fastest. Return how many there are."""
    offsets[0], known = 0, 1
    for axis in range(axes - 1, -1, -1):
        if mask >> axis & 1:
            back, step = np.uint64(known), np.uint32(strides[axis])
            known *= scratch.lengths[axis]
            # One loop, since most are short and their ends are mispredicted.
            for i in range(back, np.uint64(known)):
                offsets[i] = offsets[i - back] + step
    return known


@inlined
def offset_here(tables: Tables, scratch: Scratch, table: int) -> int:
    offset = 0
    for i in range(tables.scope_starts[table], tables.scope_starts[table + 1]):
        variable = tables.variables[i]
        offset = offset * tables.cardinalities[variable] + max(scratch.states[variable], 0)
    return offset


@inlined
def _start_here(tables: Tables, scratch: Scratch, operand: int) -> int:
    table, address = scratch.operands[operand], scratch.addresses[operand]
    if table != GROUP:
        return max(address, ~address) + offset_here(tables, scratch, table)
    offset, axis, mask = 0, 0, scratch.masks[operand]
    while mask >> axis:
        if mask >> axis & 1:
            offset = offset * scratch.lengths[axis] + max(scratch.states[scratch.axes[axis]], 0)
        axis += 1
    return address + offset


@view
def entries_here(tables: Tables, scratch: Scratch, operand: int) -> Floats:
    """Return an operand's entries from where the fixed variables point."""
    entries = tables.arena if scratch.addresses[operand] >= 0 else scratch.private
    entries = scratch.groups if scratch.operands[operand] == GROUP else entries
    return entries[_start_here(tables, scratch, operand) :]


@inlined
def is_in_logs(tables: Tables, scratch: Scratch, operand: int) -> bool:
    """Whether an input of a contraction in logs holds logs itself."""
    return scratch.operands[operand] == GROUP or holds_logs(tables, scratch.operands[operand])
