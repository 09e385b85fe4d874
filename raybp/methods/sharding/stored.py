"""A store that no process holds whole, as shards: each worker gets a range of its variables."""

from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import starts_of
from raybp.files.staging import StagedWrite
from raybp.methods.base import Problem
from raybp.methods.sharding import stored_shard
from raybp.methods.sharding.partition import Partition
from raybp.methods.sharding.relay import call_alone, read_in_turns
from raybp.methods.sharding.shard import GraphShard
from raybp.model.factors import Sizes
from raybp.model.kind import KindName, find_kind
from raybp.request.stored import StoredSource
from raybp.runtime.shard import command
from raybp.store.model import StoredModel
from raybp.store.parts import loads
from raybp.store.result_files import ResultPart
from raybp.store.workers import workers_on


class StoredPartition(Partition):
    """Shards are ranges of the manifest's blocks, of about equal load. Only `measure_cut` reads any part."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert isinstance(problem.source, StoredSource)
        self._overlay = problem.source.overlay
        self._store, manifest = problem.source.store, problem.source.store.manifest
        blocks = Sizes(*(column[manifest.blocks.variables > 0] for column in manifest.blocks))
        load = loads(blocks)
        owners = ((np.cumsum(load) - load / 2) * (self.run.shards.workers / load.sum())).astype(np.int64)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        self.sizes = sizes = Sizes(*(np.add.reduceat(column, firsts) for column in blocks))
        self.count, self._bounds = firsts.size, starts_of(sizes.variables).tolist()
        starts = manifest.starts
        self._parts = [
            np.flatnonzero(np.maximum(starts[:-1], low) < np.minimum(starts[1:], high)).tolist()
            for low, high in pairwise(self._bounds)
        ]
        self.mirrors = np.array([self._most_mirrors(shard) for shard in range(self.count)])
        self.mirrored = np.minimum(self.mirrors.sum() - self.mirrors, sizes.variables * (self.count - 1))
        names = np.array([sum(manifest.parts[part].variables.size for part in own) for own in self._parts])
        shared_values = max(part.shared_values for part in manifest.parts)
        # Scopes are copied for the kernels, unless all messages belong to one group.
        copies = len({series for part in manifest.parts for series, _ in part.series}) > 3
        indexes = sizes.factors + sizes.ends + copies * sizes.messages
        values = sizes.table_values + 2 * shared_values
        self.held = tuning.BYTES_PER_PROCESS + names + 4 * indexes + 8 * values
        if self._overlay:  # Edges keep their weights, and new tables are made beside the old ones.
            self.held = self.held + 10 * sizes.table_values + 8 * sizes.message_values + 9 * sizes.variables

    def load(self, kind: type[GraphShard]) -> None:
        def empty_parts() -> list[stored_shard.StoredPart]:
            used = {name for part in self._store.manifest.parts for name in part.kinds}
            kinds: dict[str, str] = {name: KindName.of(find_kind(name)) for name in used}
            threads = self.run.shards.threads(self.count)
            return [
                stored_shard.StoredPart(self._store, self._bounds, s, threads, kinds, bool(self._overlay))
                for s in range(self.count)
            ]

        self.run.load(self.problem.source.structure, kind, empty_parts, fill=self._read_parts)
        if self._overlay:
            self.run.change_tables(command(stored_shard.lay_over, self._overlay))

    def fetch(self) -> dict[str, Any]:
        """Have the shards write their results. One that cannot reach the folder hands the driver its files."""
        run, staged, wanted, pieces = self.run, self.problem.request.output, self.problem.request.ids, []
        in_reach = run.call(command(stored_shard.reaches, staged)) if staged else []
        for parts in zip_longest(*self._parts) if staged else ():
            assert staged is not None
            own = [part if reaches else None for part, reaches in zip(parts, in_reach, strict=True)]
            written = run.call([command(stored_shard.write, staged, wanted, part, False) for part in own])
            pieces += _all_written(staged, written)
            for shard, part in enumerate(parts):
                if part is not None and not in_reach[shard]:
                    relayed = call_alone(run, shard, command(stored_shard.write, staged, wanted, part, True))
                    pieces += _all_written(staged, [relayed])
        run.call(command(stored_shard.release))
        return {"pieces": pieces}

    def measure_cut(self) -> tuple[np.ndarray, int, int, int]:
        if self.count == 1:
            return self.sizes.messages, 0, 0, 0
        workers = workers_on(self.run.shards.placement, self._store.is_in_reach)
        shards = [
            (self._store, parts, *ends)
            for parts, ends in zip(self._parts, pairwise(self._bounds), strict=True)
        ]
        return self.sizes.messages, *np.sum(workers.map(_measure_cut, shards), axis=0).tolist()

    def _read_parts(self) -> None:
        store = self._store
        read_in_turns(
            self.run,
            stored_shard.read,
            self._parts,
            store.folder,
            lambda part: store.manifest.parts[part].files,
        )
        self.run.call(command(stored_shard.assemble))

    def _most_mirrors(self, shard: int) -> int:
        low, high = self._bounds[shard : shard + 2]
        manifest = self._store.manifest
        starts, found = manifest.starts.tolist(), 0
        for part in self._parts[shard]:
            outside = max(low - starts[part], 0) + max(starts[part + 1] - high, 0)
            found += manifest.parts[part].outsiders + outside
        return min(found, starts[-1] - (high - low), int(self.sizes.messages[shard]))


def _all_written(staged: StagedWrite, found: list[tuple[ResultPart, Any] | None]) -> list[ResultPart]:
    """Return the shards' pieces, after writing those that came as bytes."""
    pairs = filter(None, found)
    return [piece if content is None else piece.written_to(staged, content) for piece, content in pairs]


def _measure_cut(model: StoredModel, parts: list[int], low: int, high: int) -> tuple[int, int, int]:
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
                foreign = scopes[outside]
                np.bitwise_or.at(mirrored, foreign >> 3, (1 << (foreign & 7)).astype(np.uint8))
    return factors, cut, int(np.bitwise_count(mirrored).sum())
