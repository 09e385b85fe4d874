"""Which shard gets which nodes."""

from dataclasses import dataclass

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, row_of_each
from raybp.graph import metis
from raybp.graph.incidence import Incidence
from raybp.model import FrozenModel


@dataclass(frozen=True, eq=False)
class Cut:
    """Each factor lives on one shard. Each variable has a home, and mirrors wherever else its factors are."""

    count: int
    factor_shards: Ints
    homes: Ints


def node_per_shard(model: FrozenModel) -> Cut:
    variables, total = model.variable_count, model.variable_count + model.factor_count
    shards = np.arange(total, dtype=np.int32)
    return Cut(max(total, 1), shards[variables:], shards[:variables])


def cut_graph(model: FrozenModel, shards: int, seed: int, by_ranges: bool = False) -> Cut:
    """Balance messages across shards with few mirrors. A factor goes to the home of its least shared variable.

    by_ranges: cut the ids into ranges, however many mirrors that takes.
    """
    incidence = Incidence.of(model)
    starts, scopes = incidence.scope_starts, incidence.scopes
    if not scopes.size:
        return Cut(shards, np.zeros(model.factor_count, np.int32), np.zeros(model.variable_count, np.int32))
    degrees, arities = np.bincount(scopes, minlength=model.variable_count), np.diff(starts)
    ranked = np.append(degrees[scopes] << 32 | scopes, np.iinfo(np.int64).max)
    anchors = np.where(arities > 0, np.minimum.reduceat(ranked, starts[:-1]) & 0xFFFFFFFF, 0)
    loads = 1 + np.bincount(anchors, arities * (arities > 1), model.variable_count).astype(np.int64)
    sources = anchors[row_of_each(starts)]

    homes = ((np.cumsum(loads) - loads) * shards // loads.sum()).astype(np.int32)
    crossing = 0 if by_ranges else np.count_nonzero(homes[sources] != homes[scopes])
    if crossing > tuning.RANGES_ARE_FINE * scopes.size and model.variable_count > 2 * shards:
        # However many factors join two variables, they need one mirror. Stored checkpoints rely on this cut.
        homes = bisect_recursively(sources, scopes, loads, shards, seed, counts_repeats=False)
    return Cut(shards, homes[anchors], homes)


def bisect_recursively(
    sources: np.ndarray,
    targets: np.ndarray,
    loads: np.ndarray,
    shards: int,
    seed: int,
    *,
    counts_repeats: bool,
) -> Ints:
    """Return each node's shard, as `metis.partition` does. counts_repeats: an edge weighs as often as it is listed."""
    count = loads.size
    a, b = sources[sources != targets].astype(np.int64), targets[sources != targets].astype(np.int64)
    listed = np.sort(np.concatenate([a * count + b, b * count + a]))
    firsts = np.flatnonzero(np.diff(listed, prepend=-1))
    edges, weights = listed[firsts], np.diff(firsts, append=listed.size) if counts_repeats else None
    starts = np.searchsorted(edges, np.arange(count + 1) * count)
    return metis.partition(starts, edges % count, loads, weights, shards, seed)
