"""Laying a loopy shard out on a GPU, with room for some cases, and choosing its kernels."""

from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import BLOCK, WARP, Kernel, gpu
from raybp.arrays import NO_IDS, Ints, Longs, starts_of
from raybp.methods.loopy.backends import kind_encoding
from raybp.methods.loopy.backends.cuda import hubs, kernels, rows
from raybp.methods.loopy.backends.cuda.graph import (
    PAIRED_BELIEFS,
    PAIRED_MESSAGES,
    STATUS_FIELDS,
    STEPS_AT_ONCE,
    DeviceGraph,
    Work,
)
from raybp.methods.loopy.backends.cuda.memory import VARIABLE_SECTIONS, room_for, threads_in_scratch
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS
from raybp.methods.loopy.kernels.kinds import REACH

_INDEXES = "slots", "state_starts", "slot_starts", "incoming_starts", "incoming"
_COPIED = "message_starts", "groups", "shapes", "programs", *_INDEXES


class OwnKernel(NamedTuple):
    kernel: Kernel
    factors: int
    group: Any  # Its argument, packed.


class DeviceArrays:
    """`graph` and `trial` are for the kernels of variables. Those of factors need `factor_section` of scratch."""

    def __init__(self, state: LoopyState, capacity: int, least_factors: int) -> None:
        """least_factors: of a group that gets a kernel of its own."""
        kind_encoding.check_compiled(state.groups, state.maximise)
        self._state, self._capacity, self._gpu = state, capacity, gpu()
        self._rows = state.graph.groups.reshape(-1, fields.GROUP_FIELDS).tolist()
        host, sizes, domain = state.graph, state.part.cardinalities, MAX_SUM if state.maximise else WEIGHTS
        rooms = [room_for(group, state.maximise) for group in state.groups]
        factor_starts = starts_of([len(group) for group in state.groups])
        self.own_kernels, listed = self._choose_kernels(rooms, factor_starts, domain, least_factors)
        team = int(min(max(-(-host.base.size // max(sizes.size, 1)), 1), WARP))
        self.multiply = kernels.multiply_variables(domain, host.common_size, team)
        self.multiplying_threads = -(-sizes.size // (WARP // team)) * WARP
        hub_starts, levels = hubs.lay_out(
            np.diff(host.incoming_starts).astype(np.int64), fields.slot_counts(sizes)
        )
        self.levels = list(map(self._gpu.upload, levels))
        self.work = self._work(factor_starts, listed, int(hub_starts[-1]))
        self.factor_section, section = max(rooms, default=1), int(sizes.max(initial=1))
        upload, empty, decoded = self._gpu.upload, self._gpu.empty, sizes.size * state.maximise
        arrays = {name: upload(getattr(host, name)) for name in _COPIED} | {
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

    def _choose_kernels(
        self, rooms: list[int], starts: Longs, domain: int, least: int
    ) -> tuple[list[OwnKernel], Ints]:
        """Return a kernel for each group that repays compiling one, and the first messages of all other factors."""
        own, listed = list[OwnKernel](), [NO_IDS]
        for index, (group, row, room) in enumerate(zip(self._state.groups, self._rows, rooms, strict=True)):
            first, count, kind = int(self._state.graph.message_starts[index]), len(group), row[fields.KIND]
            reach, paired = self._constants(index)
            # The others' loops depend on their parameters, and cannot be unrolled.
            is_fixed = kind != fields.AUTOMATON and (kind != fields.DISTANCE or reach >= 0)
            if count >= least and is_fixed and room <= tuning.MOST_ROWS_IN_GPU_THREAD:
                steps = (0, 1) if group.shared else (1, count)
                where = int(starts[index]), first, row[fields.VALUE_START], row[fields.TABLE_START], *steps
                kernel = kernels.update_group(tuple(map(int, group.shape)), kind, domain, room, reach, paired)
                own.append(OwnKernel(kernel, count, self._gpu.pack(kernels.Group(count, *where))))
            else:
                listed.append(np.arange(first, first + group.scopes.size, group.arity, dtype=np.int32))
        return own, np.concatenate(listed)

    def _constants(self, index: int) -> tuple[int, int]:
        """Return what a group's kernel may know: KNOWN_REACH and PAIRED."""
        group, row, host = self._state.groups[index], self._rows[index], self._state.graph
        reaches = np.unique(group.values[:, REACH]) if row[fields.KIND] == fields.DISTANCE else NO_IDS
        places = row[fields.VALUE_START], row[fields.VALUE_STEP], host.messages.size * (self._capacity > 1)
        paired = PAIRED_MESSAGES * all(each % 2 == 0 for each in places)
        paired += PAIRED_BELIEFS * (host.common_size > 2 and host.common_size % 2 == 0)
        return int(reaches[0]) if len(reaches) == 1 else -1, paired

    def _work(self, factor_starts: Longs, listed: Ints, nodes: int) -> Work:
        capacity, host, variables = self._capacity, self._state.graph, self._state.part.cardinalities.size
        upload, empty, terms = self._gpu.upload, self._gpu.empty, variables + int(factor_starts[-1])
        return Work(
            cases=empty(capacity, np.int32),
            capacity=capacity,
            value_count=host.messages.size,
            slot_count=host.base.size,
            partial_count=hubs.NUMBERS * nodes,
            term_count=terms,
            variable_count=variables,
            factor_starts=upload(factor_starts),
            listed=upload(listed),
            retried=empty(capacity * sum(each.factors for each in self.own_kernels), np.int64),
            retry_counts=empty(STEPS_AT_ONCE, np.int64),
            residuals=empty(STEPS_AT_ONCE * capacity),
            terms=empty(capacity * terms),
        )

    def _share_scratch(self, section: int) -> Any:
        """Decide how many threads may work on any factors, and on variables, and return their scratch."""
        rooms, work = (fields.SECTIONS * self.factor_section, VARIABLE_SECTIONS * section), self.work
        most, fitting = self._gpu.most_threads, list(map(threads_in_scratch, rooms))
        variables = (self.multiplying_threads + work.partial_count + BLOCK) * work.capacity
        # The former take so many registers that few run at once.
        self.factor_threads = max(min(most // 4, fitting[0], work.term_count * work.capacity + WARP), 1)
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
