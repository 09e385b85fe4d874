"""The message that would move furthest goes next (Elidan, McGraw and Koller, 2006).

Residuals within 9% of each other count as equal, which lets buckets replace a heap.
"""

from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, distinct
from raybp.methods.loopy.kernels import priorities
from raybp.methods.loopy.kernels.priorities import BUCKETS, NODE_FIELDS
from raybp.methods.loopy.messages import Messages
from raybp.schedules import priority_failure


class Residual:
    asynchronous = True
    factors_per_splash = 0

    def __init__(self, plug_in: Any = None) -> None:
        """plug_in: a schedule whose priority takes the place of the residual."""
        self._plug_in, self._priority = plug_in, None
        if plug_in is not None:
            from raybp.methods.priority import compiled_priority

            self._priority = compiled_priority(plug_in)
        self._memory: Any = None  # What the kernel keeps between calls.
        self._last_updated = NO_IDS

    def advance(self, messages: Messages, budget: int) -> None:
        if self._memory is None:
            near = priorities.Neighbours(*messages.state.messages_by_variable)
            variables = near.starts.size - 1
            # A splash would keep crossing from one region to another.
            shift = 31 if self.factors_per_splash else _region_shift(messages.count, variables)
            regions = (variables >> shift) + 1
            queue = priorities.Queue(
                region_shift=shift,
                slack=tuning.REGION_SLACK,
                priority=self._priority.address if self._priority else 0,
                sent=np.zeros(messages.count if self._priority else 0, np.int64),
                cursor=priorities.new_cursor(),
                nodes=np.arange(messages.count + regions * BUCKETS, dtype=np.uint32).repeat(NODE_FIELDS),
                waiting=np.empty(priorities.MOST_WAITING, np.int64),
                residuals=np.empty(priorities.MOST_WAITING),
                top=np.full(regions, -1, np.int64),
                seen=np.zeros(messages.count * any(g.arity > 2 for g in messages.state.groups), np.bool_),
                owed=np.zeros(variables, np.int32),
            )
            splash = priorities.Splash(
                np.empty(self.factors_per_splash, np.int32),
                np.zeros(variables, np.int64),
                np.zeros(1, np.int64),
            )
            self._memory = near, queue, splash, priorities.hubs_of(near)
        near, queue, *others = self._memory
        if queue.slack and messages.updates > tuning.ROUNDS_WITH_SLACK * messages.count:
            # Regions that each run ahead can swing each other to and fro, where the strict order would settle.
            self._memory = near, queue._replace(slack=0), *others
        settings: Any = messages.take_touched(), messages.damping, messages.threshold
        loop = partial(priorities.update_largest, messages.state.graph, *self._memory, *settings)
        self._last_updated = messages.run_loop(loop, budget)
        if queue.cursor[priorities.HAS_NAN]:
            raise priority_failure(self._plug_in)

    def round_length(self, count: int) -> int:
        """Return enough updates to visit many times over each of the messages that have lately been moving."""
        least = max(count // tuning.MOST_SHORTENING, tuning.SHORTEST_ROUND)
        if count <= least or not self._last_updated.size:
            return count
        moving = distinct([self._last_updated]).size
        repeats = self._last_updated.size / moving
        return count if repeats < 2 else min(count, max(least, tuning.VISITS_PER_SHORT_ROUND * moving))


def _region_shift(messages: int, variables: int) -> int:
    """Return the log, in base 2, of the variables in a region."""
    if messages <= tuning.MOST_MESSAGES_IN_ONE_QUEUE:
        return 31
    regions = min(messages // tuning.MESSAGES_PER_REGION, tuning.MOST_REGIONS)
    return (variables // regions).bit_length()


class Splash(Residual):
    """Grow a small tree around the largest residual, and pass to its root and back (Gonzalez et al., 2009)."""

    factors_per_splash = 16
