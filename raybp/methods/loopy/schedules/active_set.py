"""Sweeps in memory order that skip what has settled: few updates, and kind to the cache."""

import numpy as np

from raybp import tuning
from raybp.methods.loopy.kernels import priorities
from raybp.methods.loopy.messages import Messages


class ActiveSet:
    def __init__(self) -> None:
        self._active: priorities.ActiveSet | None = None

    def advance(self, messages: Messages, budget: int) -> None:
        state = messages.state
        near = priorities.Neighbours(*state.messages_by_variable)
        if self._active is None:
            self._active = priorities.ActiveSet(
                due=np.zeros((messages.count + 7) // 8 * 8, np.bool_),
                last_change=np.full(near.starts.size - 1, -1, np.int32),
                firsts=state.sibling_starts,
                cursor=np.zeros(2, np.int64),
            )
        least = messages.tolerance * tuning.SETTLING_MARGIN
        arguments = (state.graph, near, self._active, messages.take_touched(), messages.damping, least)
        room = max(budget, *(group.arity for group in state.groups))
        messages.run_loop(lambda updated: priorities.sweep_active(*arguments, budget, updated), room)


class Asynchronous(ActiveSet):
    """Active-set sweeps with no barrier: each shard works at its own pace and pushes to its peers."""

    asynchronous = True
