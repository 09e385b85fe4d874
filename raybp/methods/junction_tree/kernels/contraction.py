"""Multiply tables over a clique and reduce the product onto others, without holding the clique's table.

The clique's last variables form a block that fits the cache, and an odometer runs over the others. A
table's level is the fastest digit it depends on. Partial products and partial sums are kept by level,
so a table is touched only when its entries change.

states[v] is a fixed variable's state, or FREE. Fixed variables cost nothing: they only shift offsets.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import Offsets, fill, largest_weight, log_add, total
from raybp._numba.compiling import by_reference, helper, inlined, view
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, holds_logs

FREE = -1
BLOCK = 1024
_SHORTEST_VECTOR_RUN = 16


@by_reference
class Scratch(NamedTuple):
    """One thread's working memory. `operands` lists the input tables, then the outputs."""

    states: Ints
    operands: Ints
    addresses: Longs  # Of each operand's entries: in the arena, or ~address in `private`.
    private: Floats
    levels: Ints
    runs: Ints  # Each operand's entries repeat (negative) or follow on (positive) for this long.
    offsets: Offsets  # Of each run of each operand within a block.
    axes: Ints
    strides: Longs
    level_starts: Ints
    by_level: Ints
    blocks: Floats


def new_scratch(states: Ints, most_operands: int, most_axes: int, most_states: int) -> Scratch:
    block = max(BLOCK, most_states)
    levels = most_axes + 2
    return Scratch(
        states=states,
        operands=np.empty(most_operands, np.int32),
        addresses=np.empty(most_operands, np.int64),
        private=np.empty(0),
        levels=np.empty(most_operands, np.int32),
        runs=np.empty(most_operands, np.int32),
        offsets=np.empty(max(min(most_operands * block, 2**22), 16 * most_operands), np.uint32),
        axes=np.empty(levels, np.int32),
        strides=np.empty(levels, np.int64),
        level_starts=np.empty(2 * levels + 2, np.int32),
        by_level=np.empty(most_operands, np.int32),
        blocks=np.empty((2 * levels + 1) * block),
    )


@helper
def _multiply(out: Floats, source: Floats, entries: Floats, offsets: Offsets, run: int) -> None:
    if run == 1:
        for i in range(out.size):
            out[i] = source[i] * entries[offsets[i]]
        return
    length = abs(run)
    for r in range(out.size // length):
        to, by = out[r * length : (r + 1) * length], entries[offsets[r] :]
        weight = by[0]
        # The vectoriser gives up on arrays that overlap, so working in place is a loop of its own.
        if out.ctypes.data == source.ctypes.data:
            for i in range(length):
                to[i] *= by[i] if run > 0 else weight
        else:
            before = source[r * length :]
            for i in range(length):
                to[i] = before[i] * (by[i] if run > 0 else weight)


@helper
def _add_logs(out: Floats, errors: Floats, entries: Floats, offsets: Offsets, are_logs: bool) -> None:
    """Rounding errors are carried, since thousands of large logs may nearly cancel."""
    for i in range(out.size):
        before, term = out[i], entries[offsets[i]] if are_logs else np.log(entries[offsets[i]])
        out[i] = before + term
        if out[i] > -np.inf:
            errors[i] += (min(before, term) - out[i]) + max(before, term)


@helper
def _marginalise(
    entries: Floats, block: Floats, offsets: Offsets, run: int, maximise: bool, logarithmic: bool
) -> None:
    """entries[offsets[i]] += block[i], or takes the maximum: sum out the variables that the entries lack."""
    if run == 1:
        if maximise:
            for i in range(block.size):
                entries[offsets[i]] = max(entries[offsets[i]], block[i])
        elif logarithmic:
            for i in range(block.size):
                entries[offsets[i]] = log_add(entries[offsets[i]], block[i])
        else:
            for i in range(block.size):
                entries[offsets[i]] += block[i]
        return
    length = abs(run)
    for r in range(block.size // length):
        source, to = block[r * length : (r + 1) * length], entries[offsets[r] :]
        if run > 0:
            _accumulate(to, source, maximise, False)
        elif maximise:
            to[0] = max(to[0], largest_weight(source))
        else:
            to[0] += total(source)


@inlined
def _accumulate(out: Floats, block: Floats, maximise: bool, logarithmic: bool) -> None:
    if maximise:
        for i in range(block.size):
            out[i] = max(out[i], block[i])
    elif logarithmic:
        for i in range(block.size):
            out[i] = log_add(out[i], block[i])
    else:
        for i in range(block.size):
            out[i] += block[i]


@inlined
def _split_axes(tables: Tables, scratch: Scratch, scope: Ints, operands: int) -> tuple[int, int, int]:
    """Number the free variables, marking axis a as state -2 - a. Return (axes, outer axes, block size)."""
    count = 0
    for variable in scope:
        if scratch.states[variable] == FREE:
            scratch.axes[count] = variable
            scratch.states[variable] = -2 - count
            count += 1
    outer, size = count, 1
    while outer > 0:
        grown = size * tables.cardinalities[scratch.axes[outer - 1]]
        if (size > 1 and grown > BLOCK) or grown * operands > scratch.offsets.size:
            break
        outer, size = outer - 1, grown
    return count, outer, size


@inlined
def _map_operand(
    tables: Tables, scratch: Scratch, operand: int, axes: int, outer: int, size: int, use_runs: bool
) -> None:
    """Find an operand's level, and where each run of a block lies in it."""
    strides, table = scratch.strides, scratch.operands[operand]
    for axis in range(outer, axes):
        strides[axis] = 0
    level, stride = 0, 1
    for i in range(tables.scope_starts[table + 1] - 1, tables.scope_starts[table] - 1, -1):
        variable = tables.variables[i]
        axis = -2 - scratch.states[variable]
        if axis >= outer:
            strides[axis] = stride
        elif axis >= 0:
            level = max(level, axis + 1)
        stride *= tables.cardinalities[variable]
    scratch.levels[operand] = level

    last, length = axes, 1
    step = strides[axes - 1] if axes > outer else 0
    while use_runs and last > outer and step <= 1 and strides[last - 1] == step * length:
        last -= 1
        length *= tables.cardinalities[scratch.axes[last]]
    if length < _SHORTEST_VECTOR_RUN:
        last, length, step = axes, 1, 1
    scratch.runs[operand] = length if step else -length

    offsets = scratch.offsets[operand * size :]
    offsets[0], known = 0, 1
    for axis in range(last - 1, outer - 1, -1):
        cardinality = tables.cardinalities[scratch.axes[axis]]
        for state in range(1, cardinality):
            shift, copy = np.uint32(state * strides[axis]), offsets[state * known :]
            for i in range(known):
                copy[i] = offsets[i] + shift
        known *= cardinality


@inlined
def _sort_by_level(scratch: Scratch, inputs: int, operands: int, levels: int) -> None:
    """Group the inputs into rows 0 to levels - 1 of `by_level`, and the outputs into the next as many."""
    starts = scratch.level_starts
    for row in range(2 * levels + 2):
        starts[row] = 0
    for operand in range(operands):
        starts[scratch.levels[operand] + (levels if operand >= inputs else 0) + 2] += 1
    for row in range(2 * levels):
        starts[row + 2] += starts[row + 1]
    for operand in range(operands):
        row = scratch.levels[operand] + (levels if operand >= inputs else 0) + 1
        scratch.by_level[starts[row]] = operand
        starts[row] += 1


@inlined
def offset_here(tables: Tables, scratch: Scratch, table: int) -> int:
    offset = 0
    for i in range(tables.scope_starts[table], tables.scope_starts[table + 1]):
        variable = tables.variables[i]
        offset = offset * tables.cardinalities[variable] + max(scratch.states[variable], 0)
    return offset


@view
def _entries_here(tables: Tables, scratch: Scratch, operand: int) -> Floats:
    """Return an operand's entries from where the fixed variables and the odometer point."""
    address, offset = scratch.addresses[operand], offset_here(tables, scratch, scratch.operands[operand])
    return tables.arena[address + offset :] if address >= 0 else scratch.private[~address + offset :]


@inlined
def _multiply_level(
    tables: Tables, scratch: Scratch, level: int, out: Floats, source: Floats, logarithmic: bool
) -> bool:
    """Write source times this level's inputs. Return False if a zero rules out the whole block."""
    size = out.size
    errors = scratch.blocks[scratch.blocks.size - size :]
    if logarithmic:
        for i in range(size):
            out[i], errors[i] = source[i], 0.0
    for row in range(scratch.level_starts[level], scratch.level_starts[level + 1]):
        operand = scratch.by_level[row]
        entries, offsets = _entries_here(tables, scratch, operand), scratch.offsets[operand * size :]
        if logarithmic:
            _add_logs(out, errors, entries, offsets, holds_logs(tables, scratch.operands[operand]))
        elif scratch.runs[operand] == -size and entries[0] == 0.0:
            return False
        else:
            _multiply(out, source, entries, offsets, scratch.runs[operand])
            source = out
    if logarithmic:
        for i in range(size):
            out[i] += errors[i]
    return True


@helper
def contract(
    tables: Tables,
    scratch: Scratch,
    scope: Ints,
    inputs: int,
    operands: int,
    scale: float,
    maximise: bool,
    logarithmic: bool,
) -> None:
    """Reduce scale times the product of the inputs into every output, which must hold raw weights or logs.

    Without `logarithmic` the caller has proved that no product underflows.
    """
    states, starts, blocks = scratch.states, scratch.level_starts, scratch.blocks
    axes, outer, size = _split_axes(tables, scratch, scope, operands)
    levels = outer + 1
    for operand in range(operands):
        _map_operand(tables, scratch, operand, axes, outer, size, not logarithmic)
    _sort_by_level(scratch, inputs, operands, levels)
    nothing = -np.inf if logarithmic else 0.0
    for axis in range(outer):
        states[scratch.axes[axis]] = 0
    # Blocks 0 to outer are partial products, the next `outer` partial sums, and the last is the scale.
    fill(blocks[levels * size : (levels + outer) * size], nothing)
    unit = blocks[(levels + outer) * size : (levels + outer + 1) * size]
    fill(unit, 0.0 if logarithmic else scale)

    moved = 0
    while True:
        carried, carrying, depth = unit, True, outer
        for level in range(levels):
            if starts[level] < starts[level + 1]:
                product = blocks[level * size : (level + 1) * size]
                if level >= moved and not _multiply_level(
                    tables, scratch, level, product, carried, logarithmic
                ):
                    carrying, depth = False, level
                    break
                carried = product

        moved = depth  # The level of the digit that turns next; 0 at the end.
        while moved and states[scratch.axes[moved - 1]] + 1 == tables.cardinalities[scratch.axes[moved - 1]]:
            moved -= 1

        partial = False
        for level in range(outer, -1, -1):
            if starts[levels + level] == starts[levels + level + 1]:
                continue
            if level < outer:
                sums = blocks[(levels + level) * size : (levels + level + 1) * size]
                if carrying:
                    _accumulate(sums, carried, maximise, logarithmic)
                if partial:
                    fill(carried, nothing)
                partial = False
                if level < moved:
                    break
                carried, carrying, partial = sums, True, True
            if carrying:
                for row in range(starts[levels + level], starts[levels + level + 1]):
                    operand = scratch.by_level[row]
                    entries = _entries_here(tables, scratch, operand)
                    offsets = scratch.offsets[operand * size :]
                    _marginalise(entries, carried, offsets, scratch.runs[operand], maximise, logarithmic)
        if partial:
            fill(carried, nothing)

        if not moved:
            break
        states[scratch.axes[moved - 1]] += 1
        for axis in range(moved, outer):
            states[scratch.axes[axis]] = 0

    for axis in range(axes):
        states[scratch.axes[axis]] = FREE


@inlined
def add_operand(tables: Tables, scratch: Scratch, position: int, table: int) -> int:
    scratch.operands[position] = table
    scratch.addresses[position] = tables.starts[table] + HEADER
    return position + 1
