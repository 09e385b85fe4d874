"""One shard's share of a factor graph with loops, in local ids."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from raybp._numba.compiling import preload
from raybp.arrays import Flags, Ints, row_of_each
from raybp.graph.partition import Cut
from raybp.methods.loopy.kernels import sweeps
from raybp.model import FactorGroup, FrozenModel

if TYPE_CHECKING:
    from raybp.methods.loopy.shard import LoopyProgram


@dataclass(frozen=True, eq=False)
class LoopyPart:
    """Variables keep the order of their ids in the model, so both ends of a link list them alike."""

    variable_ids: np.ndarray
    cardinalities: Ints
    is_home: Flags
    groups: list[FactorGroup]  # Scopes are local; ids are the model's.
    homes: dict[int, Ints]  # Per shard: the variables mirrored here whose home it is.
    mirrors: dict[int, Ints]  # Per shard: the variables at home here that it mirrors.
    threads: int

    def build(self) -> "LoopyProgram":
        from raybp.methods.loopy.shard import LoopyProgram

        return LoopyProgram(self)

    def preload(self) -> None:
        preload(sweeps.sweep, sweeps.visit, sweeps.multiply_out, sweeps.beliefs, sweeps.bethe_factor_terms)
        preload(sweeps.add_unary, sweeps.exponentiate, sweeps.measure_tables)


def whole_graph(model: FrozenModel, threads: int) -> LoopyPart:
    ids, is_home = np.arange(model.variable_count, dtype=np.int32), np.ones(model.variable_count, np.bool_)
    return LoopyPart(ids, model.cardinalities, is_home, list(model.groups), {}, {}, threads)


def loopy_parts(model: FrozenModel, cut: Cut, threads: int) -> list[LoopyPart]:
    starts, scopes = model.scopes
    users = cut.factor_shards[row_of_each(starts)]
    away = users != cut.homes[scopes]
    mirror_shards, mirrored = np.divmod(
        np.unique(users[away].astype(np.int64) * model.variable_count + scopes[away]),
        max(model.variable_count, 1),
    )
    home_shards = cut.homes[mirrored]
    parts = []
    for shard in range(cut.count):
        here, there = mirror_shards == shard, home_shards == shard
        used = cut.homes == shard
        used[mirrored[here]] = True
        ids, local = np.flatnonzero(used).astype(np.int32), np.cumsum(used, dtype=np.int32) - 1
        own = (group.take(np.flatnonzero(cut.factor_shards[group.ids] == shard)) for group in model.groups)
        parts.append(
            LoopyPart(
                ids,
                model.cardinalities[ids],
                cut.homes[ids] == shard,
                [replace(g, scopes=local[g.scopes]) for g in own if len(g)],
                by_shard(home_shards[here], local[mirrored[here]]),
                by_shard(mirror_shards[there], local[mirrored[there]]),
                threads,
            )
        )
    return parts


def by_shard(shards: np.ndarray, variables: Ints) -> dict[int, Ints]:
    return {shard: variables[shards == shard] for shard in np.unique(shards).tolist()}
