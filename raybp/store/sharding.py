"""Which variables of a store each worker gets, and what that will cost. Only `measure_cut` reads any part."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.arrays import Longs, row_of_each, starts_of
from raybp.model import FrozenModel
from raybp.store.manifest import Manifest, Sizes
from raybp.store.model import StoredModel
from raybp.store.parts import loads

if TYPE_CHECKING:
    from raybp.graph.partition import Cut

MAX_MESSAGES = 2**31 - 1  # On one shard.
_BYTES_PER_PROCESS = 300 * 2**20  # Python, its libraries, and one part being read or written.
_BYTES_PER_SHARED_STATE = 130
# Per message, for a schedule's indexes and queues.
_SCHEDULE_BYTES = {"synchronous": 0, "active-set": 24, "sequential": 24}
_ANY_SCHEDULE_BYTES, _DECODING_BYTES = 64, 32


@dataclass(frozen=True, eq=False)
class Sharding:
    manifest: Manifest
    bounds: Longs  # Each shard's first variable, and the number of variables last.
    sizes: Sizes  # With an entry per shard.

    @classmethod
    def of(cls, manifest: Manifest, workers: int) -> "Sharding":
        """Give each worker a range of blocks of about equal load."""
        blocks = Sizes(*(column[manifest.blocks.variables > 0] for column in manifest.blocks))
        load = loads(blocks)
        owners = ((np.cumsum(load) - load / 2) * (workers / load.sum())).astype(np.int64)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        sizes = Sizes(*(np.add.reduceat(column, firsts) for column in blocks))
        return cls(manifest, starts_of(sizes.variables), sizes)

    @property
    def count(self) -> int:
        return self.bounds.size - 1

    @property
    def balance(self) -> float:
        """The messages of the fullest shard, over the mean."""
        messages = self.sizes.messages
        return float(messages.max() / messages.mean()) if messages.any() else 1.0

    def parts_of(self, shard: int) -> list[int]:
        low, high = self.bounds[shard : shard + 2]
        starts = self.manifest.starts
        return np.flatnonzero(np.maximum(starts[:-1], low) < np.minimum(starts[1:], high)).tolist()

    def memory(self, schedule: str, decodes: bool) -> float:
        """Return the bytes on the fullest worker, at most."""
        sizes, totals = self.sizes, self.manifest.totals
        mirrors = np.array([self._most_mirrors(shard) for shard in range(self.count)])
        mirrored = np.minimum(mirrors.sum() - mirrors, sizes.variables * (self.count - 1))
        per_variable = totals.states / totals.variables
        shared = max(part.shared_values for part in self.manifest.parts)
        per_message = _SCHEDULE_BYTES.get(schedule, _ANY_SCHEDULE_BYTES) + decodes * _DECODING_BYTES
        # Scopes are copied for the kernels, unless all messages belong to one group.
        per_message += 4 * (len({s for part in self.manifest.parts for s, _ in part.series}) > 3)
        parts = self.manifest.parts
        names = [
            sum(parts[part].variables.size for part in self.parts_of(shard)) for shard in range(self.count)
        ]
        needed = (
            np.array(names)
            + 4 * (sizes.factors + sizes.ends)
            + 16 * (sizes.table_values + shared)
            + 16 * sizes.factors * (sizes.table_values > 0)
            + 8 * sizes.message_values
            + per_message * sizes.messages
            + (28 + 48 * per_variable) * (sizes.variables + mirrors)
            + _BYTES_PER_SHARED_STATE * per_variable * (mirrors + mirrored)
        )
        return float(needed.max()) + _BYTES_PER_PROCESS

    def _most_mirrors(self, shard: int) -> int:
        low, high = self.bounds[shard : shard + 2].tolist()
        starts, found = self.manifest.starts.tolist(), 0
        for part in self.parts_of(shard):
            elsewhere = max(low - starts[part], 0) + max(starts[part + 1] - high, 0)
            found += self.manifest.parts[part].outsiders + elsewhere
        return min(found, starts[-1] - (high - low), int(self.sizes.messages[shard]))

    def ranges(self) -> list[tuple[int, int]]:
        return list(pairwise(self.bounds.tolist()))


def measure_cut(model: StoredModel, parts: list[int], low: int, high: int) -> tuple[int, int, int]:
    """Return a shard's factors that pass messages, those that reach into other shards, and its mirrors."""
    mirrored = np.zeros(model.variable_count // 8 + 1, np.uint8)
    factors = cut = 0
    for part in parts:
        for each in model.factors_of(part)[0]:
            if each.group.arity > 1:
                anchors = each.anchor_variables
                scopes = each.group.scopes[(anchors >= low) & (anchors < high)]
                outside = (scopes < low) | (scopes >= high)
                factors, cut = factors + len(scopes), cut + int(outside.any(axis=1).sum())
                strangers = scopes[outside]
                np.bitwise_or.at(mirrored, strangers >> 3, (1 << (strangers & 7)).astype(np.uint8))
    return factors, cut, int(np.bitwise_count(mirrored).sum())


def describe_cut(model: FrozenModel, cut: "Cut") -> dict[str, Any]:
    """Return a plan's balance, cut and mirrors for a store that is answered from memory."""
    starts, scopes = model.scopes
    factors = row_of_each(starts)
    passing = np.diff(starts) > 1
    shards = cut.factor_shards[factors]
    messages, away = np.bincount(shards[passing[factors]], minlength=cut.count), shards != cut.homes[scopes]
    return {
        "balance": float(messages.max() / messages.mean()) if messages.any() else 1.0,
        "cut": np.unique(factors[away]).size / max(int(passing.sum()), 1),
        "mirrors": np.unique(scopes[away].astype(np.int64) * cut.count + shards[away]).size,
    }
