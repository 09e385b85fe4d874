"""Join a clique's small operands into groups, so that its cost does not grow with their number.

A group of inputs is their product, on just the axes that they have. A group of outputs is the clique's product summed
onto their axes, from which each then takes its own. In logs, a group is followed by its rounding errors.
"""

import numpy as np

from raybp._numba.arithmetic import LINEAR_RANGE, fill
from raybp._numba.compiling import compact_helper, helper, inlined
from raybp.methods.junction_tree.kernels.blocks import add_logs, marginalise, multiply
from raybp.methods.junction_tree.kernels.operands import (
    GROUP,
    Scratch,
    entries_here,
    find_strides,
    is_in_logs,
    list_offsets,
    size_of_axes,
)
from raybp.methods.junction_tree.kernels.tables import Tables

LARGEST_GROUP, MOST_GROUPS = 2**17, 256
_CANDIDATES = 16  # Operands that wait for a partner. With more, the search would cost more than the products.


@inlined
def _partner(scratch: Scratch, first: int, end: int, largest: int) -> tuple[int, int]:
    """Return which of used[first + 1:end] makes the smallest group with used[first], or -1, and that group's size."""
    small, best, least = scratch.used[first], -1, 2 * largest + 1
    for position in range(first + 1, end):
        other = scratch.used[position]
        if scratch.log_ranges[small] + scratch.log_ranges[other] <= LINEAR_RANGE:
            added = size_of_axes(scratch, scratch.masks[small] & ~scratch.masks[other])
            cost = 2 * added * scratch.sizes[other] - (added == 1 and scratch.operands[other] == GROUP)
            if cost < least:
                best, least = position, cost
    return best, (least + 1) // 2


@compact_helper
def plan_groups(
    tables: Tables,
    scratch: Scratch,
    axes: int,
    are_inputs: bool,
    start: int,
    stop: int,
    largest: int,
    logarithmic: bool,
    totals: tuple[int, int, int, int],
) -> tuple[int, int, int, int]:
    """Group a range of operands, in at most `largest` entries each, until two inputs or one output are left.

    totals: the ends of `used`, `absorbed`, `operands` and `groups`. They are returned as they then stand.
    """
    end, absorbed, slot, address = totals
    used, first, last_slot = scratch.used, end, slot + MOST_GROUPS // 2
    for operand in range(start, stop):
        mask = scratch.masks[operand] = find_strides(tables, scratch, operand, axes, scratch.strides)
        scratch.sizes[operand], used[end], end = size_of_axes(scratch, mask), operand, end + 1
        header = tables.starts[scratch.operands[operand]]
        scratch.log_ranges[operand] = tables.arena[header + 1] if are_inputs and not logarithmic else 0.0
        while end - first > (_CANDIDATES if operand + 1 < stop else 1 + (are_inputs and first == 0)):
            for position in range(first + 1, end):
                if scratch.sizes[used[position]] < scratch.sizes[used[first]]:
                    used[first], used[position] = used[position], used[first]
            position, size = _partner(scratch, first, end, largest)
            small, group = used[first], used[position]
            is_new = position >= 0 and (scratch.operands[group] != GROUP or size > scratch.sizes[group])
            room = size * (1 + logarithmic)
            if position < 0 or (is_new and (slot == last_slot or address + room > scratch.groups.size)):
                first += 1
                continue
            if is_new:
                scratch.absorbed[absorbed], scratch.group_of[group], absorbed = group, slot, absorbed + 1
                scratch.operands[slot], scratch.addresses[slot], scratch.sizes[slot] = GROUP, address, size
                scratch.masks[slot] = scratch.masks[small] | scratch.masks[group]
                scratch.log_ranges[slot], used[position] = scratch.log_ranges[group], slot
                group, slot, address = used[position], slot + 1, address + room
            scratch.absorbed[absorbed], scratch.group_of[small], absorbed = small, group, absorbed + 1
            scratch.log_ranges[group] += scratch.log_ranges[small]
            used[first], end = used[end - 1], end - 1
    return end, absorbed, slot, address


@inlined
def _list_offsets_in_group(tables: Tables, scratch: Scratch, operand: int, axes: int) -> int:
    """List where each entry of an operand's group lies in the operand, and return the group."""
    group = np.int64(scratch.group_of[operand])
    find_strides(tables, scratch, operand, axes, scratch.strides)
    list_offsets(scratch, scratch.masks[group], axes, scratch.strides, scratch.offsets)
    return group


@helper
def multiply_groups(
    tables: Tables, scratch: Scratch, axes: int, absorbed: int, room: int, logarithmic: bool
) -> None:
    """Work out the groups of inputs, which take the first `absorbed` operands and `room` entries."""
    fill(scratch.groups[:room], 0.0 if logarithmic else 1.0)
    for i in range(absorbed):
        operand = np.int64(scratch.absorbed[i])
        group = _list_offsets_in_group(tables, scratch, operand, axes)
        entries, start, size = (
            entries_here(tables, scratch, operand),
            scratch.addresses[group],
            scratch.sizes[group],
        )
        product, errors = scratch.groups[start : start + size], scratch.groups[start + size :]
        if logarithmic:
            settle_errors(scratch, operand)
            add_logs(product, errors, entries, scratch.offsets, is_in_logs(tables, scratch, operand))
        else:
            multiply(product, product, entries, scratch.offsets, np.int32(1))


@compact_helper
def settle_errors(scratch: Scratch, operand: int) -> None:
    """Add its rounding errors to a group in logs that is complete. Any other operand has none."""
    if scratch.operands[operand] == GROUP:
        logs, size = scratch.groups[scratch.addresses[operand] :], scratch.sizes[operand]
        for i in range(size):
            logs[i] += logs[size + i]


@compact_helper
def share_out_groups(
    tables: Tables, scratch: Scratch, axes: int, first: int, end: int, maximise: bool, logarithmic: bool
) -> None:
    """Reduce the groups of outputs into their members, absorbed[first:end]."""
    for i in range(end - 1, first - 1, -1):
        operand = np.int64(scratch.absorbed[i])
        group = _list_offsets_in_group(tables, scratch, operand, axes)
        sums = scratch.groups[scratch.addresses[group] : scratch.addresses[group] + scratch.sizes[group]]
        entries = entries_here(tables, scratch, operand)
        marginalise(entries, sums, scratch.offsets, np.int32(1), maximise, logarithmic)
