"""Multiply tables over a clique and reduce the product onto others, without holding the clique's table.

Small operands are first joined into groups. What is left is done as matrix products if there are two or three inputs
and one output, and is otherwise multiplied in blocks. All this is compiled once, and other kernels call it by address.
"""

import numpy as np

from raybp._numba.addresses import call_kernel
from raybp._numba.arithmetic import fill
from raybp._numba.compiling import address_of, inlined, kernel
from raybp.arrays import Ints
from raybp.methods.junction_tree.kernels.blocks import BLOCK, contract_in_blocks, contract_small
from raybp.methods.junction_tree.kernels.grouping import (
    LARGEST_GROUP,
    MOST_GROUPS,
    multiply_groups,
    plan_groups,
    settle_errors,
    share_out_groups,
)
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch, mark_axes
from raybp.methods.junction_tree.kernels.pairs import LANES, LONGEST_INNER, contract_in_pairs
from raybp.methods.junction_tree.kernels.tables import Tables

ANY_WORK = 2**63 - 1
_SMALLEST_TO_GROUP = 256  # Entries of a clique. A smaller one takes less time than looking for a better way.
_LARGEST_PAIR = 2**31  # Past this, offsets might not fit in 32 bits.
_GROUP_SHARE = 3  # A group has at most the clique's entries over this.


def new_scratch(states: Ints, most_operands: int, most_axes: int, most_states: int) -> Scratch:
    """Most of this memory is never touched unless a clique is large."""
    block, levels, slots = max(BLOCK, most_states), most_axes + 2, most_operands + MOST_GROUPS + 1
    ints, longs = np.empty((7, slots), np.int32), np.empty((3, slots), np.int64)
    return Scratch(
        kernel=address_of(contract_clique),
        states=states,
        operands=ints[0],
        addresses=longs[0],
        private=np.empty(0),
        axes=np.empty(levels, np.int32),
        lengths=np.empty(levels, np.int64),
        strides=np.empty(3 * levels, np.int64),
        offsets=np.empty(
            max(min(most_operands * block, 2**22), 16 * most_operands, LARGEST_GROUP), np.uint32
        ),
        used=ints[1],
        groups=np.empty(2 * LARGEST_GROUP),
        masks=longs[1],
        sizes=longs[2],
        log_ranges=np.empty(slots),
        absorbed=ints[2],
        group_of=ints[3],
        levels=ints[4],
        runs=ints[5],
        level_starts=np.empty(2 * levels + 2, np.int32),
        by_level=ints[6],
        blocks=np.empty(max((2 * levels + 1) * block, (LONGEST_INNER + 2) * LANES)),
    )


@kernel
def contract_clique(
    tables: Tables,
    scratch: Scratch,
    scope: Ints,
    inputs: int,
    operands: int,
    scale: float,
    maximise: bool,
    logarithmic: bool,
    too_much: int,
) -> int:
    """Reduce scale times the product of the inputs into every output, which must hold raw weights or logs.

    Return the work. If that is `too_much` or more, nothing is done.
    Without `logarithmic` the caller has proved that no product underflows.
    """
    axes, size = 0, 1
    for variable in scope:
        if scratch.states[variable] == FREE:
            scratch.axes[axes], scratch.lengths[axes] = variable, tables.cardinalities[variable]
            axes, size = axes + 1, size * tables.cardinalities[variable]
    mark_axes(scratch, axes)
    # For the inputs, and then for the outputs too: the operands left, those absorbed, all, and the groups' entries.
    read, both = (inputs, 0, operands, 0), (operands, 0, operands, 0)
    if size >= _SMALLEST_TO_GROUP and operands > 3:
        largest = min(size // _GROUP_SHARE, LARGEST_GROUP)
        read = plan_groups(tables, scratch, axes, True, 0, inputs, largest, logarithmic, (0, 0, operands, 0))
        both = plan_groups(tables, scratch, axes, False, inputs, operands, largest, logarithmic, read)
    else:
        for operand in range(operands):
            scratch.used[operand] = operand
    work = size * both[0]
    for operand in scratch.absorbed[: both[1]]:
        work += 2 * scratch.sizes[scratch.group_of[operand]]

    if work < too_much:
        if both[1]:
            multiply_groups(tables, scratch, axes, read[1], read[3], logarithmic)
            for position in range(read[0] if logarithmic else 0):
                settle_errors(scratch, np.int64(scratch.used[position]))
            fill(scratch.groups[read[3] : both[3]], -np.inf if logarithmic else 0.0)
        has_pairs = 2 <= read[0] <= 3 and both[0] == read[0] + 1 and size < _LARGEST_PAIR and not logarithmic
        if size < _SMALLEST_TO_GROUP and not logarithmic:
            contract_small(tables, scratch, axes, inputs, operands, scale, maximise)
        elif not (
            has_pairs and contract_in_pairs(tables, scratch, axes, read[0], *both[2:], scale, maximise)
        ):
            contract_in_blocks(tables, scratch, axes, read[0], both[0], scale, maximise, logarithmic)
        if both[1] > read[1]:
            mark_axes(scratch, axes)
            share_out_groups(tables, scratch, axes, read[1], both[1], maximise, logarithmic)
    for axis in range(axes):
        scratch.states[scratch.axes[axis]] = FREE
    return work


@inlined
def contract(
    tables: Tables,
    scratch: Scratch,
    scope: Ints,
    inputs: int,
    operands: int,
    scale: float,
    maximise: bool,
    logarithmic: bool,
    too_much: int,
) -> int:
    """Call `contract_clique` from another kernel."""
    counts = np.int64(inputs), np.int64(operands)
    flags = np.bool_(maximise), np.bool_(logarithmic)
    return call_kernel(scratch.kernel, (tables, scratch, scope, *counts, scale, *flags, np.int64(too_much)))
