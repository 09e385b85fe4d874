"""One shard's share of a join graph. Every shard has the whole index, but only its own tables."""

from dataclasses import dataclass

import numpy as np

from raybp.arrays import Floats, Ints, Longs, inverse, row_of_each, spans, starts_of, table_sizes
from raybp.graph.incidence import positions_by_key
from raybp.methods.join_graph import kernels
from raybp.methods.join_graph.mini_buckets import JoinGraph
from raybp.model import FactorGroup, FrozenModel


@dataclass(frozen=True, eq=False)
class JoinPart:
    """Messages up the order come first, by rising source; then those down it, by falling source."""

    graph: JoinGraph
    owners: Ints
    shard: int
    sources: Ints
    opposites: Ints
    between_buckets: np.ndarray  # Whether a message joins a cluster and its parent.
    table_scope_starts: Longs
    table_variables: Ints
    groups: list[FactorGroup]
    floor: float  # No true log-ratio is below it.

    def allocate(self) -> kernels.Clusters:
        graph, count = self.graph, self.graph.cluster_count
        sizes = table_sizes(graph.cardinalities, self.table_scope_starts, self.table_variables).astype(
            np.int64
        )
        readers = np.concatenate([self.sources[self.opposites], np.arange(count), graph.factor_clusters])
        held = self.owners[readers] == self.shard
        held[: self.sources.size] |= self.owners[self.sources] == self.shard
        starts = starts_of(sizes * held)
        values: Floats = np.zeros(starts[-1])
        for group in self.groups:
            tables = self.sources.size + count + group.ids
            values[spans(starts[tables], sizes[tables])] = group.log_rows().ravel()
        upward = np.full(count, -1, np.int32)
        rising = np.flatnonzero(self.between_buckets[: self.sources.size // 2])
        upward[self.sources[rising]] = rising
        largest, states = int(graph.sizes.max(initial=1)), int(graph.cardinalities.max(initial=1))
        index = (graph.cardinalities, graph.scope_starts, graph.scopes, graph.bucket_starts)
        return kernels.Clusters._make(
            [
                *map(np.array, index),  # Copies, since Ray delivers arrays read-only.
                *positions_by_key(readers.astype(np.int32), count),
                *map(np.array, (self.sources, self.opposites, upward, starts, sizes)),
                *map(np.array, (self.table_scope_starts, self.table_variables)),
                values,
                *(np.empty(largest) for _ in range(4)),
                np.empty(int(np.diff(graph.bucket_starts).max(initial=1)) * states),
                np.empty(graph.cardinalities.size, np.int64),
                np.empty(largest // kernels.BLOCK + 1, np.uint32),
                np.empty(min(largest, kernels.BLOCK * states), np.uint32),
            ]
        )


def log_range(model: FrozenModel) -> float:
    """Return the sum over factors of the largest log less the smallest that is finite."""
    return float(sum(group.log_ranges.sum() for group in model.groups))


def join_parts(model: FrozenModel, graph: JoinGraph, shards: int) -> list[JoinPart]:
    """`model` is a simplified one, in which every factor has a table of its own."""
    buckets, firsts = row_of_each(graph.bucket_starts), graph.scope_starts[:-1]
    children, chained = np.flatnonzero(graph.parents >= 0), np.flatnonzero(buckets[1:] == buckets[:-1])
    by_lower = np.argsort(np.concatenate([children, chained]), kind="stable")
    lower = np.concatenate([children, chained])[by_lower]
    upper = np.concatenate([graph.parents[children], chained + 1])[by_lower]
    to_parent = by_lower < children.size
    falling = np.argsort(-upper, kind="stable").astype(np.int32)
    edges = np.concatenate([np.arange(lower.size), falling])

    lengths = np.where(to_parent, np.diff(graph.scope_starts)[lower] - 1, 1)[edges]
    separators = graph.scopes[spans((firsts[lower] + to_parent)[edges], lengths)]
    factor_starts, factor_scopes = model.scopes
    arities = np.concatenate([lengths, np.ones(graph.cluster_count, np.int64), np.diff(factor_starts)])
    owners = graph.owners(shards)
    floor = -log_range(model) - float(np.log(model.cardinalities).sum()) - 1.0

    def own_groups(shard: int) -> list[FactorGroup]:
        rows = (np.flatnonzero(owners[graph.factor_clusters[group.ids]] == shard) for group in model.groups)
        return [group.take(own) for group, own in zip(model.groups, rows, strict=True) if own.size]

    return [
        JoinPart(
            graph,
            owners,
            shard,
            sources=np.concatenate([lower, upper[falling]]).astype(np.int32),
            opposites=np.concatenate([lower.size + inverse(falling), falling]).astype(np.int32),
            between_buckets=to_parent[edges],
            table_scope_starts=starts_of(arities),
            table_variables=np.concatenate([separators, graph.variables, factor_scopes]).astype(np.int32),
            groups=own_groups(shard),
            floor=floor,
        )
        for shard in range(shards)
    ]
