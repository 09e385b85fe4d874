"""Linear-time walks over graphs stored as ragged rows."""

from raybp._numba.compiling import kernel
from raybp.arrays import Flags, Floats, Ints, Longs, ReadFloats, ReadInts, ReadLongs

UNSEEN = -2
DONE, PAUSED, CYCLE = range(3)
_VISITS_PER_CALL = 2**19  # A long walk pauses, so that Ctrl-C is served. Call again to go on.


@kernel
def sort_by_key(keys: ReadInts, cursors: Longs, positions: Ints) -> None:
    """Counting sort: `cursors` holds where each key's row starts, and is used up."""
    for i in range(keys.size):
        positions[cursors[keys[i]]] = i
        cursors[keys[i]] += 1


@kernel
def place_rows(values: ReadFloats, rows: ReadInts, starts: ReadLongs, out: Floats) -> None:
    """Copy rows that lie end to end to where `starts` has them."""
    at = 0
    for row in rows:
        for place in range(starts[row], starts[row + 1]):
            out[place], at = values[at], at + 1


@kernel
def walk_forest(
    starts: ReadLongs,
    neighbours: ReadInts,
    roots: ReadInts,
    cursors: Longs,
    parents: Ints,
    order: Ints,
    at: Longs,
) -> int:
    """Fill `parents` (all UNSEEN at first) and `order` (children first). Return DONE, PAUSED or CYCLE.

    `cursors` starts as a copy of `starts`. at: the next root, the node or -1, and the nodes in `order`.
    """
    for _ in range(_VISITS_PER_CALL):
        node = at[1]
        if node < 0:
            if at[0] == roots.size:
                return DONE
            if parents[roots[at[0]]] == UNSEEN:
                parents[roots[at[0]]], at[1] = -1, roots[at[0]]
            at[0] += 1
        elif cursors[node] == starts[node + 1]:
            order[at[2]], at[1], at[2] = node, parents[node], at[2] + 1
        else:
            other = neighbours[cursors[node]]
            cursors[node] += 1
            if other != parents[node]:
                if parents[other] != UNSEEN:
                    return CYCLE
                parents[other], at[1] = node, other
    return PAUSED


@kernel
def spread_from(
    factor_starts: ReadLongs,
    factors: ReadInts,
    scope_starts: ReadLongs,
    scopes: ReadInts,
    sources: ReadInts,
    distances: Ints,
    order: Ints,
    at: Longs,
) -> int:
    """Visit variables breadth first from each unvisited source in turn, until `order` is full. Return DONE or PAUSED.

    Variable v leads to the scope of each factor in its row. `distances` starts at -1.
    at: the next source, the variables visited, and those in `order`.
    """
    for _ in range(_VISITS_PER_CALL):
        if at[2] == order.size or (at[1] == at[2] and at[0] == sources.size):
            return DONE
        if at[1] == at[2]:
            if distances[sources[at[0]]] < 0:
                distances[sources[at[0]]], order[at[2]], at[2] = 0, sources[at[0]], at[2] + 1
            at[0] += 1
            continue
        variable, at[1] = order[at[1]], at[1] + 1
        for factor in factors[factor_starts[variable] : factor_starts[variable + 1]]:
            for other in scopes[scope_starts[factor] : scope_starts[factor + 1]]:
                if distances[other] < 0 and at[2] < order.size:
                    distances[other], order[at[2]], at[2] = distances[variable] + 1, other, at[2] + 1
    return PAUSED


@kernel
def follow_chains(absorbed_by: ReadInts, first: Ints) -> None:
    """Give each item the first of its chain, where absorbed_by[i] is an earlier item or -1."""
    for i in range(first.size):
        first[i] = i if absorbed_by[i] < 0 else first[absorbed_by[i]]


@kernel
def stack_messages(
    parents: ReadInts, sizes: ReadLongs, depths: Ints, on_odd_stack: Flags, tops: Longs, offsets: Longs
) -> None:
    """Place each node's message to its parent so that memory is reused once the parent has fired.

    Nodes come children first. Two stacks alternate by depth, so a node reads one and writes the other.
    tops: (4,) zeros; ends with the two stacks' peaks last.
    """
    for node in range(parents.size - 1, -1, -1):
        depths[node] = 0 if parents[node] < 0 else depths[parents[node]] + 1
        offsets[node] = -1
    for node in range(parents.size):
        side = depths[node] % 2
        if offsets[node] >= 0:
            tops[1 - side] = offsets[node]  # Until now this held where the first child's message starts.
        offsets[node], on_odd_stack[node] = tops[side], side == 1
        if parents[node] >= 0:
            if offsets[parents[node]] < 0:
                offsets[parents[node]] = tops[side]
            tops[side] += sizes[node]
            tops[2 + side] = max(tops[2 + side], tops[side])
