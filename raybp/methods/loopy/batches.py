"""Recomputing the messages that a schedule lists, on all of a shard's threads if they are many."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp._numba import team
from raybp._numba.compiling import address_of
from raybp.arrays import NO_FLOATS, Floats, Ints
from raybp.methods.iterative import Round
from raybp.methods.loopy.backends import SelectiveBackend
from raybp.methods.loopy.kernels import stages, visits
from raybp.methods.loopy.kernels.graph import GROUP_FIELDS, WORK, Graph, slot_counts
from raybp.threads import on_threads


class _Plan(NamedTuple):
    """For the start of a list."""

    listed: Ints
    dealt: Ints
    starts: Ints | None  # Of the bins in `dealt`. None if nearly every update depends on the one before.
    bins: int  # In a stage.


class Batches:
    def __init__(self, backend: SelectiveBackend) -> None:
        self._backend, self._state, self._origin = backend, backend.layout, 1
        self._plans: dict[tuple[int, int, int], _Plan] = {}  # A sweep brings the same lists every round.

    @cached_property
    def slot_counts(self) -> np.ndarray:
        return slot_counts(self._state.part.cardinalities[self._state.targets])

    def update(self, messages: Ints, damping: float) -> Round:
        """Store messages as if one after another, for up to a step's work."""
        graphs = self._graphs_for(messages)
        plan = self._plan(messages, len(graphs)) if graphs[1:] else None
        if plan is None or plan.starts is None:
            residuals = np.empty(messages.size)
            count = visits.visit_all(graphs[0], messages, True, damping, residuals, NO_FLOATS)
            return Round(count, float(residuals[:count].max(initial=0.0)))
        counters, room = np.zeros(team.CLAIMS + len(graphs) * team.LINE, np.int64), np.diff(plan.starts).max()
        address, shared = (
            address_of(visits.visit_all),
            (plan.dealt, plan.starts, plan.bins, counters, len(graphs)),
        )

        def take_part(thread: int) -> float:
            return stages.visit_stages(address, graphs[thread], *shared, thread, damping, np.empty(room))

        return Round(plan.dealt.size, max(on_threads(take_part, len(graphs))))

    def recompute(self, messages: Ints, damping: float, out: Floats) -> Floats:
        """Return the residuals, and write the fresh messages to `out` unless it is empty. Nothing is stored."""
        graphs, residuals = self._graphs_for(messages), np.empty(messages.size)

        def take_part(thread: int) -> None:
            first, end = (messages.size * each // len(graphs) for each in (thread, thread + 1))
            while first < end:
                own = out[self.slot_counts[messages[:first]].sum() :] if first and out.size else out
                first += visits.visit_all(
                    graphs[thread], messages[first:end], False, damping, residuals[first:], own
                )

        on_threads(take_part, len(graphs))
        return residuals

    @cached_property
    def _work_per_message(self) -> float:
        work = self._state.graph.groups[WORK::GROUP_FIELDS] @ [len(group) for group in self._state.groups]
        return float(work) / max(self._state.message_count, 1)

    @cached_property
    def _last_bins(self) -> Ints:
        return np.zeros(self._state.part.cardinalities.size, np.int32)

    def _graphs_for(self, messages: Ints) -> list[Graph]:
        """A kind in Python need not be safe on threads."""
        threads = int(messages.size * self._work_per_message // tuning.LEAST_BATCH_WORK_PER_THREAD)
        return (
            [self._state.graph] if threads < 2 or self._state.calls_back else self._backend.graphs[:threads]
        )

    def _plan(self, messages: Ints, threads: int) -> _Plan:
        key = messages.size, int(messages[0]), int(messages[-1])
        plan = self._plans.get(key)
        if plan is None or not np.array_equal(plan.listed, messages[: plan.listed.size]):
            if sum(each.listed.size for each in self._plans.values()) > self._state.message_count:
                self._plans.clear()
            plan = self._plans[key] = self._deal(messages, (threads - 1).bit_length())
        return plan

    def _deal(self, messages: Ints, shift: int) -> _Plan:
        most = messages.size // 8 + (4 << shift)
        if self._origin + most >= 2**31:
            self._last_bins[:], self._origin = 0, 1
        per_bin, per_message = np.zeros((3, most), np.int32), np.empty((2, messages.size), np.int32)
        arrays = stages.Stages(
            shift, tuning.WORK_PER_BIN, self._origin, self._last_bins, *per_bin, *per_message
        )
        count, used, speed = stages.deal(self._state.graph, messages, arrays)
        self._origin += used << shift
        starts = arrays.starts[: (used << shift) + 1].copy() if speed > tuning.LEAST_GAIN_OF_STAGES else None
        return _Plan(messages[:count].copy(), arrays.dealt[:count].copy(), starts, 1 << shift)
