"""A loopy shard's arrays on a GPU, and the passes over them, for any number of cases at once."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import BLOCK, WARP, Kernel, gpu
from raybp.arrays import NO_IDS, Flags, Floats, Ints, starts_of
from raybp.methods.loopy.backends import kind_encoding
from raybp.methods.loopy.backends.cuda import hubs, kernels, rows
from raybp.methods.loopy.backends.cuda.graph import MOST_STEPS, STATUS_FIELDS, DeviceGraph, Job, Work
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS
from raybp.methods.loopy.kernels.updates import BETHE
from raybp.methods.sharding.shard import Term
from raybp.model.query import Query

_INDEXES = "slots", "state_starts", "slot_starts", "incoming_starts", "incoming"
_COPIED = "message_starts", "groups", "shapes", "programs", *_INDEXES
_VARIABLE_SECTIONS, _SUMMED_BY_A_THREAD, _SUMMED_ON_THE_HOST = 2, 64, 512


class Passes:
    """Each pass works on the cases that were last selected. Those that return numbers wait for the GPU."""

    def __init__(self, state: LoopyState, capacity: int) -> None:
        kind_encoding.check_compiled(state.groups, state.maximise)
        self.gpu, self.layout, self.capacity, host = gpu(), state, capacity, state.graph
        self.unit, self._domain = (0.0, MAX_SUM) if state.maximise else (1.0, WEIGHTS)
        self.state_count, variables = state.part.state_count, state.part.cardinalities.size
        self._rows = host.groups.reshape(-1, fields.GROUP_FIELDS)
        factor_starts = starts_of([len(group) for group in state.groups])
        slot_counts = state.part.cardinalities - (state.part.cardinalities == 2)
        hub_starts, levels = hubs.plant_trees(np.diff(host.incoming_starts).astype(np.int64), slot_counts)
        upload, empty = self.gpu.upload, self.gpu.empty
        self._levels = [self.gpu.pack(upload(nodes)) for nodes in levels]
        rooms = [
            max(kind_encoding.kernel_for(group, state.maximise).room, sum(group.shape))
            for group in state.groups
        ]
        self._own_kernels, listed = self._choose_kernels(rooms, factor_starts)
        retries = capacity * sum(count for _, count, _ in self._own_kernels)
        self.work = Work(
            cases=empty(capacity, np.int32),
            capacity=capacity,
            value_count=host.messages.size,
            slot_count=host.base.size,
            partial_count=hubs.NUMBERS * int(hub_starts[-1]),
            term_count=variables + int(factor_starts[-1]),
            variable_count=variables,
            factor_starts=upload(factor_starts),
            listed=upload(listed),
            retried=empty(retries, np.int64),
            retry_counts=empty(MOST_STEPS, np.int64),
            residuals=empty(MOST_STEPS * capacity),
            terms=empty(capacity * (variables + int(factor_starts[-1]))),
        )
        self._sections = max(rooms, default=1), int(state.part.cardinalities.max(initial=1))
        scratch = self._share_scratch(capacity * int(factor_starts[-1]))
        arrays = {name: upload(getattr(host, name)) for name in _COPIED}
        arrays |= {
            name: empty(0, getattr(host, name).dtype)
            for name in ("prepared", "targets", "masked", "decided", "work")
        }
        arrays |= {"tables": self._upload_tables(), "scratch": scratch, "hub_starts": upload(hub_starts)}
        arrays |= {"base": empty(capacity * host.base.size), "status": empty(capacity * STATUS_FIELDS)}
        arrays |= {"partials": empty(capacity * self.work.partial_count), "section_size": self._sections[1]}
        self.graph = DeviceGraph(**host._asdict() | arrays | self._changing_arrays())
        self.trial = self.graph._replace(**self._changing_arrays())
        self.states, self._prior = empty(capacity * self.state_count), empty(self.state_count)
        self._sums = [empty(capacity * -(-self.work.term_count // _SUMMED_BY_A_THREAD)) for _ in range(2)]
        self._masked: Ints | None = None  # The factors that `_prior` and Graph.masked leave out.
        self._log_constant, self._selected, self._work = 0.0, NO_IDS, self.gpu.pack(self.work)

    def _choose_kernels(
        self, rooms: list[int], starts: np.ndarray
    ) -> tuple[list[tuple[Kernel, int, Any]], Ints]:
        """Return a kernel for each group that repays compiling one, and the first messages of all other factors."""
        own, listed, state = list[tuple[Kernel, int, Any]](), [NO_IDS], self.layout
        for index, (group, row, room) in enumerate(
            zip(state.groups, self._rows.tolist(), rooms, strict=True)
        ):
            first, count, kind = int(state.graph.message_starts[index]), len(group), row[fields.KIND]
            is_many = count * self.capacity >= tuning.LEAST_FACTORS_FOR_GPU_KERNEL
            if is_many and room <= tuning.MOST_ROWS_IN_GPU_THREAD and kind != fields.AUTOMATON:
                steps = (0, 1) if group.shared else (1, count)
                where = int(starts[index]), first, row[fields.VALUE_START], row[fields.TABLE_START], *steps
                kernel = kernels.update_group(tuple(map(int, group.shape)), kind, self._domain, room)
                own.append((kernel, count, self.gpu.pack(kernels.Group(count, *where))))
            else:
                listed.append(np.arange(first, first + group.scopes.size, group.arity, dtype=np.int32))
        return own, np.concatenate(listed)

    def _share_scratch(self, factors: int) -> Any:
        """Decide how many threads may work on listed factors, and on variables, and return their scratch."""
        rooms = fields.SECTIONS * self._sections[0], _VARIABLE_SECTIONS * self._sections[1]
        most, fitting = self.gpu.most_threads, [tuning.GPU_SCRATCH_BYTES // 8 // room for room in rooms]
        items = self.work.variable_count + self.work.partial_count
        # The first takes so many registers that few of its threads run at once.
        self._listed_threads = max(min(most // 4, fitting[0], factors + WARP), 1)
        self.threads = max(min(most, fitting[1], (items + BLOCK) * self.capacity), WARP * self.capacity)
        return self.gpu.empty(max(self._listed_threads * rooms[0], self.threads * rooms[1]))

    def _upload_tables(self) -> Any:
        host = self.layout.graph.tables
        tables = self.gpu.upload(host)
        for group, row in zip(self.layout.groups, self._rows.tolist(), strict=True):
            start, size, count = row[fields.TABLE_START], row[fields.TABLE_SIZE], len(group.values)
            step = max(tuning.GPU_SCRATCH_BYTES // 16 // size, 1)
            for first in range(0, count if count > 1 else 0, step):
                piece = self.gpu.upload(host[start + first * size : start + min(first + step, count) * size])
                self.on_rows(rows.transpose, piece.size, 1, piece, size, tables, start + first, count)
        return tables

    def _changing_arrays(self) -> dict[str, Any]:
        sizes = {
            "messages": self.work.value_count,
            "beliefs": self.work.slot_count,
            "spared": self.work.slot_count,
        }
        arrays = {name: self.gpu.empty(self.capacity * size) for name, size in sizes.items()}
        self.on_rows(
            rows.fill, arrays["spared"].size, 1, arrays["spared"], arrays["spared"].size, 0, 0.0, False
        )
        return arrays

    # Launching.

    def select(self, cases: np.ndarray) -> None:
        if not np.array_equal(cases, self._selected):
            self._selected = cases.astype(np.int32)
            self.gpu.write(self.work.cases, self._selected)

    def on_rows(self, kernel: Kernel, items: int, cases: int, *arguments: Any) -> None:
        """Launch a kernel that needs no scratch."""
        self.gpu.launch(kernel, items, cases, tuning.GPU_WAVES * self.gpu.most_threads, *arguments)

    def on_variables(self, kernel: Kernel, items: int, of_trial: bool, *arguments: Any) -> None:
        graph = self._packed[of_trial]
        self.gpu.launch(kernel, items, self._selected.size, self.threads, graph, self._work, *arguments)

    def _update_factors(self, into_trial: bool, job: Any) -> None:
        graph, out, cases = self._for_factors, self._messages[into_trial], self._selected.size
        for kernel, count, group in self._own_kernels:
            self.on_rows(kernel, count, cases, graph, self._work, job, out, group)
        threads = self._listed_threads
        self.gpu.launch(kernels.update_listed, threads, 1, threads, graph, self._work, job, out)

    def _sum_hubs(self, of_trial: bool, job: Any, risk: bool = False) -> None:
        for level, nodes in enumerate(self._levels):
            arguments = job, self._messages[True], nodes, hubs.FAN_IN**level // hubs.FAN_IN, risk
            self.on_variables(kernels.sum_hubs, nodes.source.size // 3, of_trial, *arguments)

    def _multiply(self, of_trial: bool, job: Any) -> None:
        self._sum_hubs(of_trial, job)
        size = self.graph.common_size * (self.graph.common_size <= tuning.MOST_ROWS_IN_GPU_THREAD // 2)
        self.on_variables(
            kernels.multiply_variables(self._domain, size), self.work.variable_count, of_trial, job
        )

    def _visit_variables(self, mode: int) -> None:
        self.on_variables(
            kernels.visit_variables, self.work.variable_count, False, mode, self.states, self.state_count
        )

    def _job(self, *fields: Any) -> Any:
        return self.gpu.pack(Job(self._selected.size, *fields))

    def _clear_steps(self, steps: int) -> None:
        self.gpu.clear(self.work.retry_counts, steps)
        self.gpu.clear(self.work.residuals, steps * self.capacity)

    def _residuals(self, steps: int) -> Floats:
        found = self.gpu.read(self.work.residuals, np.empty(steps * self.capacity))
        return found.reshape(steps, self.capacity)[:, self._selected]

    def _add_up_terms(self, used: int) -> Floats:
        source, count, cases, turn = self.work.terms, self.work.term_count, self._selected.size, 0
        while not turn or (used * cases > _SUMMED_ON_THE_HOST and used > 1):
            width, sums = -(-used // _SUMMED_BY_A_THREAD), self._sums[turn % 2]
            self.on_rows(rows.add_up, width, cases, source, count, used, sums, width)
            source, count, used, turn = sums, width, width, turn + 1
        return self.gpu.read(source, np.empty(cases * used)).reshape(cases, used).sum(axis=1)

    # Passes.

    def begin(self, query: Query, log_bound: float, count: int, terms: Iterable[Term] = ()) -> Floats:
        """Select so many cases, and lay the query and their own terms over them. Return what each log Z lacks."""
        layout, part, size = self.layout, self.layout.part, self.state_count
        log_scale = layout.mask(query, log_bound)
        if self._masked is None or not np.array_equal(query.masked, self._masked):
            self._masked, logs = None, np.empty(size)
            self._log_constant = part.unary_potentials(query.masked, logs)
            self.gpu.write(self._prior, logs)
            masked = self.gpu.upload(layout.graph.masked)
            self.graph, self.trial = self.graph._replace(masked=masked), self.trial._replace(masked=masked)
            self._packed = self.gpu.pack(self.graph), self.gpu.pack(self.trial)
            self._messages = self.gpu.pack(self.graph.messages), self.gpu.pack(self.trial.messages)
            self._for_factors = self.gpu.pack(self.graph._replace(section_size=self._sections[0]))
            self._masked = query.masked
        self.select(np.arange(count))
        self.gpu.write(self.graph.status, np.tile(layout.graph.status, count))
        self.on_rows(rows.repeat, size, count, self._prior, self.states)
        for columns, values in (*part.terms_of(query), *terms):
            listed = np.empty(0, np.int64) if isinstance(columns, slice) else columns
            width, arrays = values.shape[-1], map(self.gpu.upload, (listed, values))
            self.on_rows(
                rows.add_to_columns, width, count, self.states, size, *arrays, width * (values.ndim - 1)
            )
        self._visit_variables(kernels.BASE)
        return self._add_up_terms(self.work.variable_count) + (log_scale + self._log_constant)

    def reset_messages(self, first: int = 0, of_trial: bool = False, keeps_finite: bool = False) -> None:
        """Make each case's messages uniform from `first` on: all, or only the zeros and infinities."""
        count = self.work.value_count
        arguments = self._messages[of_trial], count, first, self.unit, keeps_finite
        self.on_rows(rows.fill, count - first, int(self._selected.max()) + 1, *arguments)

    def multiply_out(self) -> None:
        self._multiply(False, self._job())

    def rounds(self, steps: int, damping: float, settled_at: float) -> Floats:
        """Return a row of residuals for each step. Those after one below `settled_at` are left out, and are 0.

        If that is 0, only the last step is measured.
        """
        self._clear_steps(steps)
        for step in range(steps):
            job = self._job(step, damping, bool(settled_at) or step == steps - 1, settled_at)
            self._update_factors(False, job)
            self._multiply(False, job)
        return self._residuals(steps)

    def run_trial(self) -> Floats:
        """Compute every message undamped, into the trial's arrays. Return each case's largest residual."""
        self._clear_steps(1)
        self.reset_messages(self.graph.factor_values, of_trial=True)
        self._update_factors(True, job := self._job())
        self._multiply(True, job)
        return self._residuals(1)[0]

    def compare(self, tolerance: float) -> Floats:
        """Return the most that a belief of each case moves in the trial."""
        self._clear_steps(1)
        leaves = self._levels[0].source if self._levels else self.gpu.empty(0, np.int32)
        items, arguments = (
            self.work.variable_count + leaves.size // 3,
            (self._packed[True], leaves, tolerance),
        )
        self.on_variables(kernels.compare_variables, items, False, self._job(), *arguments)
        return self._residuals(1)[0]

    def clear_states(self) -> Ints:
        """After a trial of max-sum."""
        count = self.work.variable_count
        self._sum_hubs(False, self._job(), risk=True)
        clear = self.gpu.empty(count, np.int32)
        self.on_variables(kernels.find_clear_states, count, False, self._packed[True], clear)
        return self.gpu.read(clear, np.empty(count, np.int32))

    def write_probabilities(self) -> None:
        """Leave the beliefs in `states`."""
        self._visit_variables(kernels.PROBABILITIES)

    def log_z(self) -> Floats:
        """`write_probabilities`, and return the sum of each case's terms. The selected cases must be the first."""
        self._clear_steps(1)
        self._update_factors(True, job := self._job(0, BETHE, False))
        self._sum_hubs(False, job)
        self._visit_variables(kernels.LOG_Z)
        return self._add_up_terms(self.work.term_count)

    def are_impossible(self) -> Flags:
        status = self.gpu.read(self.graph.status, np.empty(self.capacity * STATUS_FIELDS))
        return status[fields.IMPOSSIBLE :: STATUS_FIELDS][self._selected] > 0.0
