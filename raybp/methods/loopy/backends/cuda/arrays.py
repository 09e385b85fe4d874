"""Laying a loopy shard out on a GPU, with room for some cases, and choosing its kernels."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import BLOCK, WARP, Kernel, gpu
from raybp.arrays import NO_IDS, Ints, Longs, starts_of
from raybp.methods.loopy.backends import kind_encoding
from raybp.methods.loopy.backends.cuda import hubs, kernels, rows, slices
from raybp.methods.loopy.backends.cuda.graph import (
    FACTOR_BLOCKS,
    PAIRED_BELIEFS,
    PAIRED_MESSAGES,
    STATUS_FIELDS,
    STEPS_AT_ONCE,
    DeviceGraph,
    Work,
)
from raybp.methods.loopy.backends.cuda.memory import (
    VARIABLE_SECTIONS,
    may_be_sliced,
    room_for,
    threads_in_scratch,
)
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels.domains import MAX_SUM, TRUSTED, WEIGHTS
from raybp.methods.loopy.kernels.kinds import REACH

_INDEXES = "slots", "state_starts", "slot_starts", "incoming_starts", "incoming"
_COPIED = "message_starts", "shapes", "programs", *_INDEXES


class OwnKernel(NamedTuple):
    kernel: Kernel
    retry: Kernel | None  # For its own queue, if it has one.
    shares_queue: bool  # Whether it may leave factors to the general kernel instead.
    factors: int
    group: Any  # Its argument, packed.


class DeviceArrays:
    """`graph` and `trial` are for the kernels of variables. Those of factors need `factor_section` of scratch."""

    def __init__(self, state: LoopyState, capacity: int, least_factors: int) -> None:
        """least_factors: of a group that gets a kernel of its own."""
        kind_encoding.check_compiled(state.groups, state.maximise)
        self._state, self._capacity, self._gpu = state, capacity, gpu()
        self.resident_threads = FACTOR_BLOCKS * BLOCK * self._gpu.processors  # Of a kernel for any factors.
        self._rows = state.graph.groups.reshape(-1, fields.GROUP_FIELDS).tolist()
        host, sizes, domain = state.graph, state.part.cardinalities, MAX_SUM if state.maximise else WEIGHTS
        rooms = [room_for(group, state.maximise) for group in state.groups]
        factor_starts = starts_of([len(group) for group in state.groups])
        forms = self._forms(rooms, domain, least_factors)
        self.own_kernels = list(self._own_kernels(forms, factor_starts))
        team = int(min(max(-(-host.base.size // max(sizes.size, 1)), 1), WARP))
        self.multiply = kernels.multiply_variables(domain, host.common_size, team)
        self.multiplying_threads = -(-sizes.size // (WARP // team)) * WARP
        hub_ids, hub_starts, levels = hubs.lay_out(
            np.diff(host.incoming_starts).astype(np.int64), fields.slot_counts(sizes)
        )
        self.hubs, self.levels = self._gpu.upload(hub_ids), list(map(self._gpu.upload, levels))
        general = [at for at in range(len(rooms)) if at not in forms]
        sliced, groups = [at for at in general if self._is_sliced(at, rooms[at])], host.groups.copy()
        leading = groups[slices.LEADING :: fields.GROUP_FIELDS]
        leading[:] = 0
        for index in sliced:
            leading[index], rooms[index] = slices.cut(state.groups[index].shape)
        listed = [at for at in general if not leading[at]]
        self.work = self._work(factor_starts, listed, sliced, int(hub_starts[-1]))
        self.factor_section, section = max(rooms, default=1), int(sizes.max(initial=1))
        upload, empty, decoded = self._gpu.upload, self._gpu.empty, capacity * sizes.size * state.maximise
        arrays = {name: upload(getattr(host, name)) for name in _COPIED} | {
            "groups": upload(groups),
            "tables": self._upload_tables(),
            "scratch": self._share_scratch(section),
            "section_size": section,
            "hub_starts": upload(hub_starts),
            "partials": empty(capacity * self.work.partial_count),
            "base": empty(capacity * host.base.size),
            "status": empty(capacity * STATUS_FIELDS),
            "decided": empty(decoded, np.int32),
            "turns": empty(decoded, np.int32),
            "masked": empty(0),
            "prepared": empty(0),
            "work": empty(0, np.int64),
        }
        arrays["targets"] = (
            upload(host.targets) if decoded and host.targets is not host.slots else arrays["slots"]
        )
        self.graph = DeviceGraph(**host._asdict() | arrays | self._changing_arrays())
        self.trial = self.graph._replace(**self._changing_arrays())

    def _forms(self, rooms: list[int], domain: int, least: int) -> dict[int, kernels.Form]:
        """Return the form of each group that repays compiling kernels for it."""
        counts = np.array([len(group) for group in self._state.groups])
        is_large = counts.sum() >= least * tuning.LARGE_GPU_GRAPH
        chosen, odd = np.flatnonzero(counts >= least).tolist(), np.flatnonzero(counts < least).tolist()
        # Or every round would wait for a few odd factors, in the general kernel.
        if is_large and len(odd) <= tuning.MOST_ODD_GPU_KERNELS:
            chosen += [at for at in odd if not self._is_sliced(at, rooms[at])]
        forms = {at: self._form(at, domain, rooms[at]) for at in sorted(chosen)}
        return {index: form for index, form in forms.items() if form}

    def _own_kernels(self, forms: dict[int, kernels.Form], starts: Longs) -> Iterator[OwnKernel]:
        """Work.retried has room for all their factors. Groups' own queues take it from the end."""
        groups, messages = self._state.groups, self._state.graph.message_starts
        end = self._capacity * sum(len(groups[index]) for index in forms)
        for number, (index, form) in enumerate(forms.items(), 1):
            row, count, retry, queue = self._rows[index], len(groups[index]), None, (0, 0)
            if not form.is_always_sound and self._needs_logs(index):
                end -= self._capacity * count
                retry, queue = kernels.retry_group(form), (number, end)
            where = int(starts[index]), int(messages[index]), row[fields.VALUE_START], row[fields.TABLE_START]
            steps = (0, 1) if groups[index].shared else (1, count)
            argument = self._gpu.pack(kernels.Group(count, *where, *steps, *queue))
            shares_queue = not (retry or form.is_always_sound)
            yield OwnKernel(kernels.update_group(form), retry, shares_queue, count, argument)

    def _is_sliced(self, index: int, room: int) -> bool:
        """Warps gain nothing if the factors are enough to keep all threads at work."""
        if not may_be_sliced(group := self._state.groups[index]):
            return False

        def waves(team: int, rows: int) -> int:
            threads = min(self.resident_threads, threads_in_scratch(fields.SECTIONS * rows))
            return math.ceil(len(group) * self._capacity / max(threads // team, 1))

        alone, shared = slices.costs(group.shape)
        return waves(WARP, slices.cut(group.shape)[1]) * shared < waves(1, room) * alone

    def _first_messages(self, indexes: list[int]) -> Ints:
        """Return that of each factor of these groups."""
        starts, groups = self._state.graph.message_starts, self._state.groups
        firsts = (np.arange(starts[at], starts[at + 1], groups[at].arity, dtype=np.int32) for at in indexes)
        return np.concatenate([NO_IDS, *firsts])

    def _needs_logs(self, index: int) -> bool:
        """Whether it is likely to, and small enough to compile for them. Only tables decide, so runs repeat."""
        row, group = self._rows[index], self._state.groups[index]
        if group.rule or math.prod(group.shape) > tuning.MOST_ENTRIES_IN_GPU_LOGS:
            return False
        least = self._state.graph.tables[row[fields.TABLE_START] :][: group.values.size].min()
        return bool(least == -np.inf if self._state.maximise else least < math.sqrt(TRUSTED))

    def _form(self, index: int, domain: int, room: int) -> kernels.Form | None:
        """Return None if a group's loops depend on its parameters, or are too long to unroll."""
        group, row, host = self._state.groups[index], self._rows[index], self._state.graph
        kind = row[fields.KIND]
        reaches = np.unique(group.values[:, REACH]) if kind == fields.DISTANCE else [-1]
        if kind == fields.AUTOMATON or len(reaches) > 1 or room > tuning.MOST_ROWS_IN_GPU_THREAD:
            return None
        places = row[fields.VALUE_START], row[fields.VALUE_STEP], host.messages.size * (self._capacity > 1)
        paired = PAIRED_MESSAGES * all(each % 2 == 0 for each in places)
        paired += PAIRED_BELIEFS * (host.common_size > 2 and host.common_size % 2 == 0)
        return kernels.Form(tuple(map(int, group.shape)), kind, domain, room, int(reaches[0]), paired)

    def _work(self, factor_starts: Longs, listed: list[int], sliced: list[int], nodes: int) -> Work:
        capacity, host, variables = self._capacity, self._state.graph, self._state.part.cardinalities.size
        upload, empty, terms = self._gpu.upload, self._gpu.empty, 2 * variables + int(factor_starts[-1])
        return Work(
            cases=empty(capacity, np.int32),
            capacity=capacity,
            value_count=host.messages.size,
            slot_count=host.base.size,
            partial_count=hubs.NUMBERS * nodes,
            term_count=terms,
            variable_count=variables,
            factor_count=int(factor_starts[-1]),
            factor_starts=upload(factor_starts),
            listed=upload(self._first_messages(listed)),
            sliced=upload(self._first_messages(sliced)),
            retried=empty(capacity * sum(each.factors for each in self.own_kernels), np.int64),
            retry_counts=empty(STEPS_AT_ONCE * (1 + len(self.own_kernels)), np.int64),
            residuals=empty(STEPS_AT_ONCE * capacity),
            terms=empty(capacity * terms),
        )

    def _share_scratch(self, section: int) -> Any:
        """Decide how many threads may work on any factors, and on variables, and return their scratch."""
        rooms, work = (fields.SECTIONS * self.factor_section, VARIABLE_SECTIONS * section), self.work
        most, fitting = self._gpu.most_threads, list(map(threads_in_scratch, rooms))
        variables = (self.multiplying_threads + work.partial_count + BLOCK) * work.capacity
        items = (work.term_count + WARP * work.sliced.size) * work.capacity + WARP
        self.factor_threads = max(
            min(self.resident_threads, fitting[0], items), WARP if work.sliced.size else 1
        )
        self.variable_threads = max(min(tuning.GPU_WAVES * most, fitting[1], variables), WARP * work.capacity)
        return self._gpu.empty(max(self.factor_threads * rooms[0], self.variable_threads * rooms[1]))

    def _upload_tables(self) -> Any:
        host = self._state.graph.tables
        tables = self._gpu.empty(host.size)
        for group, row in zip(self._state.groups, self._rows, strict=True):
            start, size, count = row[fields.TABLE_START], row[fields.TABLE_SIZE], len(group.values)
            if count == 1:
                self._gpu.write(tables, host[start : start + size], start)
                continue
            step = max(tuning.GPU_SCRATCH_BYTES // 16 // size, 1)
            for first in range(0, count, step):
                piece = self._gpu.upload(host[start + first * size : start + min(first + step, count) * size])
                rows.launch(rows.transpose, piece.size, 1, piece, size, tables, start + first, count)
        return tables

    def _changing_arrays(self) -> dict[str, Any]:
        values, slots = self._capacity * self.work.value_count, self._capacity * self.work.slot_count
        arrays = dict(
            zip(("messages", "beliefs", "spared"), map(self._gpu.empty, (values, slots, slots)), strict=True)
        )
        self._gpu.clear(arrays["spared"])
        return arrays
