"""An order of the nodes in which ranges cut few edges, found with no process holding more than a share of them.

Label propagation merges the nodes into clusters, level by level. METIS bisects the coarsest graph again and
again into leaves. On the way back, each node moves to the leaf of most of its neighbours. Nodes are then sorted
by leaf, and within one by cluster. Every task holds a few numbers for each node.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from raybp.arrays import Ints, Longs, inverse, row_of_each, starts_of
from raybp.files.staging import StagedWrite
from raybp.graph import label_propagation
from raybp.graph.partition import bisect_recursively
from raybp.store.edges.routing import RunOfEdges
from raybp.store.edges.scratch import Spill, Tasks, pieces_for
from raybp.store.parts import VARIABLES_PER_MESSAGE

_TRIAL_RANGES, _TOLERABLE_CUT = 16, 0.01  # Ids that cut so little stay in their order.
_COARSEST, _LEAF_BITS = 16_000, 7
# No cluster may have more than one part in so many of the load, so that leaves can be balanced.
_CLUSTERS = 2048
_METIS_LOAD = 1e8
_SLACK = 0.01  # For each bisection above it, a subtree may have so much more than its share of the load.
_CLUSTERING_ROUNDS, _REFINING_ROUNDS = 3, 3
# A coarse graph keeps a sample of the edges. Otherwise those of a random graph would hardly get fewer.
_ENDS_PER_CLUSTER, _LEAST_ENDS = 48, 1_000_000
_ENDS_PER_TASK = 6_000_000


@dataclass(frozen=True)
class Level:
    """A graph of `count` nodes. Share r of n has the nodes r, r + n, ..., with their loads and neighbours."""

    depth: int
    count: int
    degrees: list[Spill]  # Per share: its nodes' degrees and loads.
    neighbours: list[Spill]

    def share(self, staged: StagedWrite, index: int) -> tuple[Longs, Ints]:
        return starts_of(self.degrees[index].arrays(staged)[0]), self.neighbours[index].arrays(staged)[0]

    def loads(self, staged: StagedWrite) -> np.ndarray:
        return self.gathered(staged, self.degrees)

    def gathered(self, staged: StagedWrite, shares: list[Spill]) -> np.ndarray:
        """Return the last column of the shares, as one value per node."""
        pieces = [spill.arrays(staged)[-1] for spill in shares]
        whole = np.empty(self.count, pieces[0].dtype)
        for index, piece in enumerate(pieces):
            whole[index :: len(pieces)] = piece
        return whole


def locality_order(
    tasks: Tasks, runs: list[RunOfEdges], ranges: Longs, edges: int
) -> tuple[Spill, Longs] | None:
    """Return each node's number, in a piece per range of ids, and where as many parts of equal load begin.

    Return None if the order of the ids is good enough.
    """
    count = int(ranges[-1])
    if count <= _COARSEST:  # However they are cut, so few nodes make little to exchange.
        return None
    if sum(tasks.map(_count_cut, [(run, count) for run in runs])) <= _TOLERABLE_CUT * edges:
        return None
    shares = _share_count(count, 2 * edges)
    levels = [_level(tasks, 0, count, tasks.map(_spread_edges, [(run, shares) for run in runs]), None)]
    clusters: list[Spill] = []
    while (level := levels[-1]).count > _COARSEST:
        labels = _rounds(tasks, _cluster, level, None, _CLUSTERING_ROUNDS)
        own, loads, count = tasks.one(_number_clusters, level, labels)
        if count > 0.9 * level.count:
            break
        ends = max(_ENDS_PER_CLUSTER * count, _LEAST_ENDS)
        contracting = (level, own, ends / len(level.degrees), _share_count(count, min(ends, 2 * edges)))
        clusters.append(own)
        levels.append(
            _level(tasks, len(levels), count, tasks.map(_contract, [contracting] * len(level.degrees)), loads)
        )
    leaves, ranks = [tasks.one(_bisect, level)], None
    for depth, level in reversed(list(enumerate(levels))):
        if depth < len(clusters):
            projected, ranks = tasks.one(_project, levels[depth + 1], leaves, ranks, clusters[depth])
            leaves = _rounds(tasks, _refine, level, [projected], _REFINING_ROUNDS)
    return tasks.one(_number, level, leaves, ranks, ranges)


def _share_count(nodes: int, ends: float) -> int:
    """A task reads a value of every node, so it gets at least as many edges. An even count suits two cores."""
    count = math.ceil(ends / max(_ENDS_PER_TASK, nodes))
    return min(count + count % 2 * (count > 1), 4096) or 1


def _count_cut(staged: StagedWrite, number: int, run: RunOfEdges, count: int) -> int:
    first, second, *_ = run.read(staged)
    width = math.ceil(count / _TRIAL_RANGES)
    return int(np.count_nonzero(first // width != second // width))


def _spread(
    staged: StagedWrite, name: str, nodes: Ints, neighbours: Ints, anchored: Any, shares: int
) -> Spill:
    """Send each entry of an adjacency list to its node's share."""
    rows = nodes // shares
    entries = rows.astype(np.int64) << 32 | neighbours.astype(np.int64) << 1 | anchored
    return Spill.scatter(staged, name, {"entry": entries}, nodes - rows * shares, shares)


def _spread_edges(staged: StagedWrite, number: int, run: RunOfEdges, shares: int) -> Spill:
    first, second, at_second, _ = run.read(staged)
    both = np.append(first, second), np.append(second, first), np.append(~at_second, at_second)
    return _spread(staged, f"spread-0-{number}", *both, shares)


def _contract(
    staged: StagedWrite, index: int, level: Level, clusters: Spill, most: float, shares: int
) -> Spill:
    (starts, neighbours), (own,) = level.share(staged, index), clusters.arrays(staged)
    nodes, others = np.repeat(own[index :: len(level.degrees)], np.diff(starts)), own[neighbours]
    between = nodes != others
    kept = between & (np.random.default_rng(index).random(nodes.size, np.float32) * between.sum() < most)
    return _spread(staged, f"spread-{level.depth + 1}-{index}", nodes[kept], others[kept], 0, shares)


def _level(tasks: Tasks, depth: int, count: int, spread: list[Spill], loads: Spill | None) -> Level:
    shares = spread[0].offsets.size - 1
    gathering = [
        (depth, range(index, count, shares), pieces_for(index, spread), loads) for index in range(shares)
    ]
    return Level(depth, count, *map(list, zip(*tasks.map(_gather, gathering), strict=True)))


def _gather(
    staged: StagedWrite, index: int, depth: int, nodes: range, spread: list[Spill], loads: Spill | None
) -> tuple[Spill, Spill]:
    entries = np.concatenate([spill.arrays(staged)[0] for spill in spread])
    entries.sort()
    if loads is None:  # Repeated edges will be merged. On a coarse graph, repeats stand for weights.
        entries = entries[np.diff(entries, prepend=-1) > 0]
    lower, rows = entries.view(np.uint32).reshape(-1, 2).T
    if loads is None:  # Two messages for each edge that is anchored at the node.
        own = np.bincount(rows[lower & 1 > 0], minlength=len(nodes)) * 2 + 1 / VARIABLES_PER_MESSAGE
    else:
        own = loads.arrays(staged)[0][index :: nodes.step]
    degrees = {
        "degree": np.bincount(rows, minlength=len(nodes)).astype(np.uint32),
        "load": own.astype(np.float32),
    }
    return (
        Spill.write(staged, f"degrees-{depth}-{index}", degrees),
        Spill.write(staged, f"neighbours-{depth}-{index}", {"node": (lower >> 1).view(np.int32)}),
    )


def _rounds(tasks: Tasks, step: Any, level: Level, labels: Any, rounds: int) -> list[Spill]:
    """Each round moves a random half of the nodes, and then the other. If all moved at once, they would swap."""
    for half in range(2 * rounds):
        labels = tasks.map(step, [(level, labels, half)] * len(level.degrees))
    return labels


def _cluster(staged: StagedWrite, index: int, level: Level, shares: list[Spill] | None, half: int) -> Spill:
    labels = np.arange(level.count, dtype=np.int32) if shares is None else level.gathered(staged, shares)
    loads, step = level.loads(staged), len(level.degrees)
    sizes = np.bincount(labels, loads, level.count)
    # Only the last round packs together the nodes that have found no cluster.
    alone = (
        (sizes == loads) & (labels == np.arange(level.count))
        if half // 2 == _CLUSTERING_ROUNDS - 1
        else np.empty(0, np.bool_)
    )
    room = ((sizes.sum() / _CLUSTERS - sizes) / step).astype(np.float32)
    bins, tally = np.zeros(alone.size + 1, np.int32), np.zeros(label_propagation.TALLY, np.int32)
    label_propagation.cluster(
        *level.share(staged, index), index, step, half, labels, loads, room, alone, bins, tally
    )
    return Spill.write(staged, f"labels-{level.depth}-{half}-{index}", {"label": labels[index::step]})


def _number_clusters(staged: StagedWrite, level: Level, shares: list[Spill]) -> tuple[Spill, Spill, int]:
    labels = level.gathered(staged, shares)
    loads = np.bincount(labels, level.loads(staged))
    clusters = (np.cumsum(loads > 0, dtype=np.int32) - 1)[labels]
    return (
        Spill.write(staged, f"clusters-{level.depth}", {"cluster": clusters}),
        Spill.write(staged, f"loads-{level.depth}", {"load": loads[loads > 0]}),
        int(np.count_nonzero(loads)),
    )


def _bisect(staged: StagedWrite, level: Level) -> Spill:
    step, loads = len(level.degrees), level.loads(staged)
    shares = [level.share(staged, index) for index in range(step)]
    nodes = np.concatenate([index + step * row_of_each(starts) for index, (starts, _) in enumerate(shares)])
    # METIS needs whole numbers, and complains on standard output if one node outweighs a leaf.
    whole = 1 + (_METIS_LOAD * np.minimum(loads / loads.sum(), 2.0 ** -(_LEAF_BITS + 2))).astype(np.int64)
    neighbours = np.concatenate([own for _, own in shares])
    leaves = bisect_recursively(nodes, neighbours, whole, 2**_LEAF_BITS, 0, counts_repeats=True)
    return Spill.write(staged, "leaves", {"leaf": leaves.astype(np.uint8)})


def _ranks(staged: StagedWrite, leaves: np.ndarray, cluster_ranks: Spill | None) -> Ints:
    """Return each node's place in the order of leaves, then of clusters, then of ids."""
    order = np.arange(leaves.size)
    if cluster_ranks is not None:
        order |= cluster_ranks.arrays(staged)[0].astype(np.int64) << 32
        order.sort()
    nodes = order.astype(np.int32)
    return inverse(nodes[np.argsort(leaves[nodes], kind="stable")])


def _project(
    staged: StagedWrite, coarse: Level, shares: list[Spill], ranks: Spill | None, clusters: Spill
) -> tuple[Spill, Spill]:
    """Return the leaf and the rank of each node's cluster, for the level below `coarse`."""
    leaves, (own,) = coarse.gathered(staged, shares), clusters.arrays(staged)
    return (
        Spill.write(staged, f"leaves-{coarse.depth}", {"leaf": leaves[own]}),
        Spill.write(staged, f"ranks-{coarse.depth}", {"rank": _ranks(staged, leaves, ranks)[own]}),
    )


def _refine(staged: StagedWrite, index: int, level: Level, shares: list[Spill], half: int) -> Spill:
    leaves, loads, step = level.gathered(staged, shares), level.loads(staged), len(level.degrees)
    sizes = np.bincount(leaves, loads, 2**_LEAF_BITS)
    subtrees = [sizes.reshape(2**depth, -1).sum(axis=1) for depth in range(_LEAF_BITS + 1)]
    spare = [each.mean() * (1 + _SLACK * depth) - each for depth, each in enumerate(subtrees)]
    room, tally = np.concatenate([[0.0], *spare]) / step, np.empty(label_propagation.TALLY, np.int32)
    label_propagation.refine(*level.share(staged, index), index, step, half, leaves, loads, room, tally)
    return Spill.write(staged, f"leaves-{level.depth}-{half}-{index}", {"leaf": leaves[index::step]})


def _number(
    staged: StagedWrite, level: Level, shares: list[Spill], ranks: Spill | None, ranges: Longs
) -> tuple[Spill, Longs]:
    numbers = _ranks(staged, level.gathered(staged, shares), ranks)
    total = np.empty(level.count)
    total[numbers] = level.loads(staged)
    np.cumsum(total, out=total)
    parts = ranges.size - 1
    starts = np.unique([0, *np.searchsorted(total, np.arange(1, parts) * total[-1] / parts), level.count])
    return Spill.write(staged, "numbers", {"number": numbers}, ranges), starts
