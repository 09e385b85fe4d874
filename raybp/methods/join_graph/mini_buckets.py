"""Join graphs from mini-buckets (Mateescu, Kask, Gogate and Dechter, 2010).

Variables are eliminated in order, but a bucket whose product would be too large is split. Each part is
a cluster. It is joined to the cluster that takes its message, and to the next part of its bucket.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, Longs, row_of_each, starts_of, table_sizes
from raybp.graph.incidence import Incidence
from raybp.model import FrozenModel


@dataclass(frozen=True, eq=False)
class JoinGraph:
    """A cluster's first variable is its bucket's. Every edge goes from a lower cluster to a higher one."""

    cardinalities: Ints
    scope_starts: Longs
    scopes: Ints
    parents: Ints  # Joined on all variables but the first. -1 if there are no others.
    bucket_starts: Longs
    factor_clusters: Ints

    @property
    def cluster_count(self) -> int:
        return self.parents.size

    @property
    def is_tree(self) -> bool:
        return self.bucket_starts.size - 1 == self.cluster_count

    @cached_property
    def sizes(self) -> Floats:
        return table_sizes(self.cardinalities, self.scope_starts, self.scopes)

    @cached_property
    def variables(self) -> Ints:
        """Each cluster's first variable."""
        return self.scopes[self.scope_starts[:-1]]

    @cached_property
    def cluster_work(self) -> Floats:
        """Entries that each cluster handles when every message is sent once."""
        tables = np.bincount(self.factor_clusters, minlength=self.cluster_count)
        tables += 5 * np.bincount(self.parents[self.parents >= 0], minlength=self.cluster_count)
        return (self.sizes + 30) * (tables + 25)

    @cached_property
    def bucket_work(self) -> Floats:
        return np.bincount(row_of_each(self.bucket_starts), self.cluster_work).astype(np.float64)

    @property
    def work(self) -> float:
        return float(self.cluster_work.sum())

    @property
    def longest_step(self) -> float:
        return float(self.bucket_work.max(initial=0))

    def owners(self, shards: int) -> Ints:
        """Give each shard a range of whole buckets, of about equal work."""
        starts = self.bucket_starts
        before = (np.cumsum(self.sizes) - self.sizes)[starts[:-1]]
        return np.repeat(before * shards // max(self.sizes.sum(), 1.0), np.diff(starts)).astype(np.int32)

    def memory(self, model: FrozenModel, shards: int) -> float:
        """Bytes on the fullest shard: tables and messages twice over, and room for one cluster."""
        owners, sent = self.owners(shards), self.sizes / self.cardinalities[self.variables]
        above = owners[self.parents]
        cut = (above != owners) & (self.parents >= 0)
        held = np.bincount(owners, sent * (1 + cut), shards) + 2 * np.bincount(above[cut], sent[cut], shards)
        tables = sum(group.values.nbytes for group in model.groups) / shards
        return float(32 * held.max() + 3 * tables + 32 * self.sizes.max(initial=0) + 200 * self.cluster_count)


def sweep_order(model: FrozenModel) -> Ints:
    """An order for graphs too dense to triangulate: variables with few factors first, then by distance."""
    incidence = Incidence.of(model)
    reached = incidence.breadth_first(np.arange(model.variable_count))[0][::-1]
    order = reached[np.argsort(np.diff(incidence.factors_by_variable[0])[reached], kind="stable")]
    return order[model.cardinalities[order] > 1]


def join_graph(model: FrozenModel, order: Ints, bound: float) -> Generator[float, None, JoinGraph]:
    """Return clusters of at most `bound` entries, or of one table's variables where that table is larger.

    `order` has every variable that is in a factor, and no factor is constant. Yield counted seconds on the way.
    """
    step_of = np.zeros(model.variable_count, np.int32)
    step_of[order] = np.arange(order.size)
    states = model.cardinalities[order].tolist()

    def size_of(steps: frozenset[int] | set[int]) -> int:
        return math.prod(map(states.__getitem__, steps))

    # An item is a factor f, or the message of cluster c as ~c.
    buckets: list[list[tuple[int, frozenset[int], int]]] = [[] for _ in states]
    for group in model.groups:
        size = math.prod(group.shape)
        for factor, steps in zip(group.ids.tolist(), step_of[group.scopes].tolist(), strict=True):
            buckets[min(steps)].append((size, frozenset(steps), factor))
            yield 0.0
    clusters: list[set[int]] = []
    sizes: list[int] = []
    factor_clusters, parents, firsts = [0] * model.factor_count, {}, [0]
    for step, bucket in enumerate(buckets):
        first = len(clusters)
        for size, scope, item in sorted(bucket, key=lambda each: -each[0]):
            tried = range(max(first, len(clusters) - tuning.CLUSTERS_TRIED), len(clusters))
            growths = ((size_of(scope - clusters[c]), c) for c in tried)
            fitting = ((growth, c) for growth, c in growths if growth == 1 or growth * sizes[c] <= bound)
            growth, cluster = min(fitting, default=(size, len(clusters)))
            if cluster == len(clusters):
                clusters.append(set())
                sizes.append(1)
            clusters[cluster] |= scope
            sizes[cluster] *= growth
            if item >= 0:
                factor_clusters[item] = cluster
            else:
                parents[~item] = cluster
            yield tuning.JOIN_SECONDS_PER_FACTOR * (item >= 0)
        for cluster in range(first, len(clusters)):
            if rest := frozenset(clusters[cluster] - {step}):
                buckets[min(rest)].append((sizes[cluster] // states[step], rest, ~cluster))
        firsts.append(len(clusters))
    return JoinGraph(
        model.cardinalities,
        starts_of([len(cluster) for cluster in clusters]),
        order[np.fromiter(chain.from_iterable(map(sorted, clusters)), np.int64)],
        np.array([parents.get(cluster, -1) for cluster in range(len(clusters))], np.int32),
        np.array(firsts, np.int64),
        np.array(factor_clusters, np.int32),
    )
