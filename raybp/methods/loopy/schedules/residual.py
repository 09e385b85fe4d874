"""The message that would move furthest goes next (Elidan, McGraw and Koller, 2006).

Residuals within 9% of each other count as equal, which lets buckets replace a heap.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Ints, Longs, distinct
from raybp.methods.loopy.backends.state import LoopyState, own_arrays
from raybp.methods.loopy.kernels import priorities
from raybp.methods.loopy.kernels.graph import ALLOWED, Graph
from raybp.methods.loopy.kernels.priorities import BUCKETS, NODE_FIELDS
from raybp.methods.loopy.messages import Messages
from raybp.schedules import priority_failure
from raybp.threads import in_any_order


class _Part(NamedTuple):
    """The kernel's arguments for some of the regions."""

    graph: Graph
    near: priorities.Neighbours
    queue: priorities.Queue
    splash: priorities.Splash
    hubs: Ints

    @property
    def has_work(self) -> bool:
        return bool(self.queue.top[self.queue.regions].max() >= 0 or self.queue.owed[self.hubs].any())


class Residual:
    asynchronous = True
    factors_per_splash = 0

    def __init__(self, plug_in: Any = None, divided: bool = False) -> None:
        """plug_in: a schedule whose priority takes the place of the residual.

        divided: whether a large queue is cut into parts even on one thread.
        """
        self._plug_in, self._priority, self._divided = plug_in, None, divided
        if plug_in is not None:
            from raybp.methods.priority import compiled_priority

            self._priority = compiled_priority(plug_in)
        self._parts: list[_Part] = []  # The first has the regions that lie beside several.
        self._sample = NO_IDS  # The updates of the longest step since `round_length`.

    def advance(self, messages: Messages, budget: int) -> None:
        self._parts = self._parts or self._lay_out(messages)
        if self._parts[0].queue.slack and messages.updates > tuning.ROUNDS_WITH_SLACK * messages.count:
            # Regions that each run ahead can swing each other to and fro, where the strict order would settle.
            self._parts = [part._replace(queue=part.queue._replace(slack=0)) for part in self._parts]
        updated = messages.run_loop(partial(self._update, messages, messages.take_touched()), budget)
        self._sample = max(self._sample, updated, key=len)
        if self._parts[0].queue.cursor[priorities.HAS_NAN]:
            raise priority_failure(self._plug_in)

    def _update(self, messages: Messages, touched: Ints, updated: Ints) -> tuple[int, float]:
        """Serve the regions between the parts, and then the parts, which share nothing, on threads."""
        (first, *others), settings = self._parts, (messages.damping, messages.threshold)
        share = max(updated.size // len(self._parts), 1)
        count, largest = priorities.update_largest(*first, touched, *settings, updated[:share])
        busy = [part for part in others if part.has_work][: updated.size - count]
        lists = np.array_split(updated[count:], len(busy)) if busy else []
        jobs = [
            partial(priorities.update_largest, *part, NO_IDS, *settings, own)
            for part, own in zip(busy, lists, strict=True)
        ]
        for own, (made, residual) in zip(lists, in_any_order(jobs, messages.state.part.threads), strict=True):
            updated[count : count + made], count, largest = own[:made], count + made, max(largest, residual)
        return count, largest

    def _lay_out(self, messages: Messages) -> list[_Part]:
        state = messages.state
        near = priorities.Neighbours(*state.messages_by_variable)
        variables, hubs = near.starts.size - 1, priorities.hubs_of(near)
        # A splash would keep crossing from one region to another.
        shift = 31 if self.factors_per_splash else _region_shift(messages.count, variables)
        count = (variables >> shift) + 1
        shared: dict[str, Any] = {
            "region_shift": shift,
            "slack": tuning.REGION_SLACK,
            "priority": self._priority.address if self._priority else 0,
            "sent": np.zeros(messages.count if self._priority else 0, np.int64),
            "nodes": np.arange(messages.count + count * BUCKETS, dtype=np.uint32).repeat(NODE_FIELDS),
            "top": np.full(count, -1, np.int64),
            "seen": np.zeros(messages.count * any(g.arity > 2 for g in state.groups), np.bool_),
            "owed": np.zeros(variables, np.int32),
        }
        splash = priorities.Splash(
            np.empty(self.factors_per_splash, np.int32), np.zeros(variables, np.int64), np.zeros(1, np.int64)
        )
        divides = (self._divided or state.part.threads > 1) and not (state.calls_back or self._priority)
        owners = _owners(state, shift, count) if divides else np.zeros(count, np.int64)
        parts, distinct_owners = [], np.unique(owners)
        for owner in distinct_owners:
            regions, graph = np.flatnonzero(owners == owner).astype(np.int32), state.graph
            if distinct_owners.size > 1:
                graph = graph._replace(**own_arrays(graph.section_size))
                graph.work[ALLOWED] //= distinct_owners.size
            room, cursor = 2 * priorities.MOST_WAITING, priorities.new_cursor(regions[0])
            waiting, residuals = np.empty(room, np.int64), np.empty(room)
            queue = priorities.Queue(
                regions=regions, cursor=cursor, waiting=waiting, residuals=residuals, **shared
            )
            parts.append(_Part(graph, near, queue, splash, hubs[owners[hubs >> shift] == owner]))
        return parts

    def round_length(self, count: int) -> int:
        """Return enough updates to visit many times over each of the messages that have lately been moving."""
        least, sample = max(count // tuning.MOST_SHORTENING, tuning.SHORTEST_ROUND), self._sample
        if count <= least:
            return count
        moving, self._sample = distinct([sample]).size, NO_IDS
        if sample.size <= 2 * moving:  # They may be only some of those that move.
            return count
        return min(count, max(least, tuning.VISITS_PER_SHORT_ROUND * moving))


def _owners(state: LoopyState, shift: int, regions: int) -> Longs:
    """Return each region's part, from 1; or 0 if one of its factors reaches into another part."""
    parts = min(tuning.MOST_QUEUE_PARTS, regions // tuning.LEAST_REGIONS_PER_PART)
    while parts > 1:
        owners = 1 + np.arange(regions) * parts // regions
        is_between = np.arange(regions) == 0  # The first part must have a region.
        for group in state.groups:
            own = owners.astype(np.int8).take(group.scopes >> shift)
            crosses = np.logical_or.reduce([own[:, 0] != column for column in own.T[1:]])
            is_between[group.scopes[crosses] >> shift] = True
        if is_between.mean() <= tuning.MOST_BETWEEN_PARTS:
            return np.where(is_between, 0, owners)
        parts //= 2
    return np.zeros(regions, np.int64)


def _region_shift(messages: int, variables: int) -> int:
    """Return the log, in base 2, of the variables in a region."""
    if messages <= tuning.MOST_MESSAGES_IN_ONE_QUEUE:
        return 31
    regions = min(messages // tuning.MESSAGES_PER_REGION, tuning.MOST_REGIONS)
    return (variables // regions).bit_length()


class Splash(Residual):
    """Grow a small tree around the largest residual, and pass to its root and back (Gonzalez et al., 2009)."""

    factors_per_splash = 16
