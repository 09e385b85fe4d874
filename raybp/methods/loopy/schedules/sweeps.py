"""Schedules that update every message once a round."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from raybp import tuning
from raybp.arrays import row_of_each
from raybp.graph.incidence import Incidence
from raybp.graph.partition import Cut
from raybp.methods.loopy.boundary import Links, Stage
from raybp.methods.loopy.kernels import visits
from raybp.methods.loopy.messages import Messages
from raybp.model import FrozenModel


class Synchronous:
    """Every message from the same old state. The back end runs these rounds itself, on vectors and threads."""


class Frontier:
    """Synchronous steps over the factors beside a belief that has just changed, skipping all that has settled."""

    @staticmethod
    def is_ending(history: Sequence[tuple[float, float]], tolerance: float) -> bool:
        """The last of a frontier costs less than a check that may fail, so it runs until it is empty.

        But not if it was large a moment ago, or lingers: moves just above its threshold can cross a whole graph.
        history: the rounds so far, and the residual, after each round.
        """
        recent = history[-tuning.ENDING_ROUNDS :]
        is_small = len(recent) > 2 and recent[-1][0] - recent[-3][0] < tuning.ENDING_FRONTIER
        return is_small and any(residual >= tolerance for _, residual in recent)


class Random:
    """Every message once a round, in a new random order."""

    def select(self, messages: Messages) -> np.ndarray:
        return messages.random.permutation(messages.count)


class Sequential:
    """Factors in memory order, each seeing the updates of those before it."""

    def select(self, messages: Messages) -> np.ndarray:
        return np.arange(messages.count, dtype=np.int32)


def stages_across(model: FrozenModel, cut: Cut) -> list[list[Stage]]:
    """Split a sweep so that it gives the same messages on these shards as in one process.

    A factor waits for an exchange whenever the factor before it on one of its variables is on another shard.
    """
    order = np.concatenate([np.empty(0, np.int32), *(group.ids for group in model.groups if group.arity > 1)])
    swept, shards = Incidence.of(model).with_factors(order), cut.factor_shards[order]
    stages = np.empty(order.size, np.int32)
    last = np.full(model.variable_count, -1, np.int32)
    visits.stage_factors(swept.scope_starts, swept.scopes, shards, last, stages)
    if stages.max(initial=0) >= tuning.MOST_STAGES:
        return [[] for _ in range(cut.count)]

    links: list[dict[int, tuple[list[int], ...]]] = [
        defaultdict(lambda: ([], [], [], [])) for _ in range(cut.count)
    ]
    factors = row_of_each(swept.scope_starts)
    uses = np.stack([stages[factors], shards[factors], cut.homes[swept.scopes]], axis=1)
    for stage, mirror, home in np.unique(uses[uses[:, 1] != uses[:, 2]], axis=0).tolist():
        links[mirror][stage][0].append(home)
        links[home][stage][1].append(mirror)
        if stage:
            links[home][stage - 1][2].append(mirror)
            links[mirror][stage - 1][3].append(home)
    plans = []
    for shard, own_links in enumerate(links):
        ids, own_stages = order[shards == shard], stages[shards == shard]
        numbers = sorted({*own_links, *np.unique(own_stages).tolist()})
        plans.append([Stage(n, ids[own_stages == n], Links(*own_links[n])) for n in numbers])
    return plans
