"""Linear-time walks over graphs stored as ragged rows."""

from raybp._numba.compiling import kernel
from raybp.arrays import Flags, Ints, Longs, ReadInts, ReadLongs

UNSEEN = -2


@kernel
def sort_by_key(keys: ReadInts, cursors: Longs, positions: Ints) -> None:
    """Counting sort: `cursors` holds where each key's row starts, and is used up."""
    for i in range(keys.size):
        positions[cursors[keys[i]]] = i
        cursors[keys[i]] += 1


@kernel
def walk_forest(
    starts: ReadLongs, neighbours: ReadInts, roots: ReadInts, cursors: Longs, parents: Ints, order: Ints
) -> bool:
    """Fill `parents` (all UNSEEN at first) and `order` (children first). Return False on a cycle.

    `cursors` starts as a copy of `starts`.
    """
    count = 0
    for root in roots:
        if parents[root] != UNSEEN:
            continue
        parents[root] = -1
        node = root
        while node >= 0:
            if cursors[node] == starts[node + 1]:
                order[count] = node
                count += 1
                node = parents[node]
                continue
            other = neighbours[cursors[node]]
            cursors[node] += 1
            if other != parents[node]:
                if parents[other] != UNSEEN:
                    return False
                parents[other] = node
                node = other
    return True


@kernel
def spread_from(
    factor_starts: ReadLongs,
    factors: ReadInts,
    scope_starts: ReadLongs,
    scopes: ReadInts,
    sources: ReadInts,
    most: int,
    distances: Ints,
    order: Ints,
) -> int:
    """Visit variables breadth first from each unvisited source in turn, up to `most`. Return how many.

    Variable v leads to the scope of each factor in its row. `distances` starts at -1.
    """
    count = head = 0
    for source in sources:
        if distances[source] < 0 and count < most:
            distances[source], order[count] = 0, source
            count += 1
        while head < count:
            variable = order[head]
            head += 1
            for factor in factors[factor_starts[variable] : factor_starts[variable + 1]]:
                for other in scopes[scope_starts[factor] : scope_starts[factor + 1]]:
                    if distances[other] < 0 and count < most:
                        distances[other], order[count] = distances[variable] + 1, other
                        count += 1
    return count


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
