"""The passes over a loopy shard on a GPU, for any number of cases at once."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from raybp._numba.gpu.device import Kernel, gpu
from raybp.arrays import NO_IDS, Flags, Floats, Ints
from raybp.methods.loopy.backends.cuda import decoding, hubs, kernels, rows
from raybp.methods.loopy.backends.cuda.arrays import DeviceArrays
from raybp.methods.loopy.backends.cuda.graph import STATUS_FIELDS, STEPS_AT_ONCE, Job
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels.graph import IMPOSSIBLE
from raybp.methods.loopy.kernels.updates import BETHE
from raybp.methods.sharding.shard import Term
from raybp.model.query import Query

_SUMMED_BY_A_THREAD, _SUMMED_ON_THE_HOST = 32, 2048


class Passes:
    """Each pass works on the cases that were last selected. Those that return numbers wait for the GPU."""

    def __init__(self, state: LoopyState, capacity: int, least_factors: int) -> None:
        self.gpu, self.layout, self.capacity, self.state_count = (
            gpu(),
            state,
            capacity,
            state.part.state_count,
        )
        self.arrays = arrays = DeviceArrays(state, capacity, least_factors)
        self.work, self._work, empty = arrays.work, self.gpu.pack(arrays.work), self.gpu.empty
        self._prior, self._logs = empty(self.state_count), empty(capacity * self.state_count)
        # A score needs the logs.
        self.probabilities = empty(self.state_count) if state.maximise else self._logs
        self._sums = [empty(capacity * -(-self.work.term_count // _SUMMED_BY_A_THREAD)) for _ in range(2)]
        self._changed = empty(arrays.graph.decided.size, np.int32)
        self._masked: Ints | None = None  # The factors that `_prior` and Graph.masked leave out.
        self._recordings: dict[Any, Callable[[], None]] = {}
        self._selected, self._order, self._log_constant, self.log_scale = NO_IDS, (NO_IDS, empty(0)), 0.0, 0.0

    def select(self, cases: np.ndarray) -> None:
        if not np.array_equal(cases, self._selected):
            self._selected = cases.astype(np.int32)
            self.gpu.write(self.work.cases, self._selected)

    def begin(self, query: Query, log_bound: float, count: int, terms: Iterable[Term] = ()) -> Floats:
        """Select so many cases, and lay the query and their own terms over them. Return what each log Z lacks."""
        size, log_scale = self.state_count, self.layout.mask(query, log_bound)
        if self._masked is None or not np.array_equal(query.masked, self._masked):
            self._mask(query.masked)
        self.log_scale = log_scale + self._log_constant
        self.select(np.arange(count))
        self._reset_status()
        rows.launch(rows.repeat, size, count, self._prior, self._logs)
        for columns, values in (*self.layout.part.terms_of(query), *terms):
            listed = self.gpu.upload(np.empty(0, np.int64) if isinstance(columns, slice) else columns)
            width, arguments = values.shape[-1], (self._logs, size, listed, self.gpu.upload(values))
            rows.launch(rows.add_to_columns, width, count, *arguments, width * (values.ndim - 1))
        self._visit_variables(kernels.BASE, self._logs)
        return self._add_up_terms(self.work.variable_count) + self.log_scale

    def reset_messages(self, first: int = 0, of_trial: bool = False, keeps_finite: bool = False) -> None:
        """Make each case's messages uniform from `first` on: all, or only the zeros and infinities."""
        count, unit = self.work.value_count, 0.0 if self.layout.maximise else 1.0
        arguments = self._messages[of_trial], count, first, unit, keeps_finite
        rows.launch(rows.fill, count - first, int(self._selected.max()) + 1, *arguments)

    def multiply_out(self) -> None:
        self._multiply(False, self._job())

    def rounds(self, steps: int, damping: float, settled_at: float) -> Floats:
        """Return a row of residuals for each step. Those after one below `settled_at` are left out, and are 0.

        There are at most STEPS_AT_ONCE unless that is 0, in which case only the last step is measured.
        """
        unread = (steps - 1) // STEPS_AT_ONCE * STEPS_AT_ONCE
        for _ in range(0, unread, STEPS_AT_ONCE):
            self._run_steps(Passes._round, STEPS_AT_ONCE, STEPS_AT_ONCE, damping, 0.0)
        steps -= unread
        self._run_steps(Passes._round, steps, 0 if settled_at else steps - 1, damping, settled_at)
        return np.concatenate([np.zeros((unread, self._selected.size)), self._residuals(steps)])

    def run_trial(self) -> Floats:
        """Compute every message undamped, into the trial's arrays. Return each case's largest residual."""
        self._clear_steps()
        self.reset_messages(self.layout.graph.factor_values, of_trial=True)
        self._update_factors(True, job := self._job())
        self._multiply(True, job)
        return self._residuals(1)[0]

    def compare(self, tolerance: float) -> Floats:
        """Return the most that a belief of each case moves in the trial."""
        self._clear_steps()
        leaves = self.arrays.levels[0] if self.arrays.levels else self.gpu.empty(0, np.int32)
        items, arguments = (
            self.work.variable_count + leaves.size // 3,
            (self._graphs[True], leaves, tolerance),
        )
        self.on_variables(kernels.compare_variables, items, False, self._job(), *arguments)
        return self._residuals(1)[0]

    def write_probabilities(self) -> None:
        self._visit_variables(kernels.PROBABILITIES, self.probabilities)

    def log_z(self) -> Floats:
        """`write_probabilities`, and return the sum of each case's terms. The selected cases must be the first."""
        self._clear_steps()
        self._update_factors(True, job := self._job(0, BETHE, False))
        self._multiply_hubs(False, job)
        self._visit_variables(kernels.LOG_Z, self.probabilities)
        return self._add_up_terms(self.work.term_count)

    def are_impossible(self) -> Flags:
        status = self.gpu.read(self.arrays.graph.status, np.empty(self.capacity * STATUS_FIELDS))
        return status[IMPOSSIBLE::STATUS_FIELDS][self._selected] > 0.0

    def begin_decoding(self, order: Ints, decided: Ints) -> None:
        graph, count = self.arrays.graph, self.work.variable_count
        if order is not self._order[0]:  # A whole graph's order is one array for good.
            self._order = order, self.gpu.upload(order)
        self.gpu.write(graph.decided, decided)
        for items, is_second in ((count, False), (order.size, True)):
            self.on_variables(decoding.deal_turns, items, False, self._order[1], is_second)
        rows.launch(rows.repeat, graph.messages.size, 1, *self._messages)
        self.on_variables(decoding.choose_states, count, False, self._job(), self._changed, True)

    def decode(self) -> bool:
        """Make some steps of decoding, and return whether Graph.decided is final."""
        self._run_steps(Passes._decoding_step, STEPS_AT_ONCE, 0, 0.0, 0.5)
        self._reset_status()  # A choice that leaves a neighbour no state proves nothing of the query.
        return not self._residuals(STEPS_AT_ONCE)[-1, 0]

    def log_score(self, states: Ints) -> float:
        self.gpu.write(self.arrays.graph.decided, states)
        self._on_any_factors(decoding.score_states, self._logs)
        return float(self._add_up_terms(self.work.term_count)[0]) + self.log_scale

    def on_variables(self, kernel: Kernel, items: int, of_trial: bool, *arguments: Any) -> None:
        threads, graph = self.arrays.variable_threads, self._graphs[of_trial]
        self.gpu.launch(kernel, items, self._selected.size, threads, graph, self._work, *arguments)

    def _on_any_factors(self, kernel: Kernel, *arguments: Any) -> None:
        threads = self.arrays.factor_threads
        self.gpu.launch(kernel, threads, 1, threads, self._for_factors, self._work, *arguments)

    def _mask(self, masked: Ints) -> None:
        """Lay out the priors and the graph without these factors."""
        arrays, pack, logs, self._masked = self.arrays, self.gpu.pack, np.empty(self.state_count), None
        self._log_constant = self.layout.part.unary_potentials(masked, logs)
        self.gpu.write(self._prior, logs)
        flags = self.gpu.upload(self.layout.graph.masked)
        graphs = arrays.graph._replace(masked=flags), arrays.trial._replace(masked=flags)
        self._graphs, self._messages = [pack(g) for g in graphs], [pack(g.messages) for g in graphs]
        self._for_factors = pack(graphs[0]._replace(section_size=arrays.factor_section))
        self._masked, self._recordings = masked, {}

    def _reset_status(self) -> None:
        self.gpu.write(self.arrays.graph.status, np.tile(self.layout.graph.status, self._selected.size))

    def _job(self, *fields: Any) -> Any:
        return self.gpu.pack(Job(self._selected.size, *fields))

    def _clear_steps(self) -> None:
        self.gpu.clear(self.work.retry_counts)
        self.gpu.clear(self.work.residuals)

    def _run_steps(self, *plan: Any) -> None:
        """`_launch_steps`. On one case they can take less time than their launches, so they are recorded."""
        if self.capacity > 1:
            return self._launch_steps(*plan)
        if plan not in self._recordings:
            self._recordings[plan] = self.gpu.record(partial(self._launch_steps, *plan))
        return self._recordings[plan]()

    def _launch_steps(
        self, launch: Callable[..., None], steps: int, unmeasured: int, damping: float, settled_at: float
    ) -> None:
        self._clear_steps()
        for step in range(steps):
            launch(self, self._job(step, float(damping), step >= unmeasured, float(settled_at)))

    def _round(self, job: Any) -> None:
        self._update_factors(False, job)
        self._multiply(False, job)

    def _decoding_step(self, job: Any) -> None:
        self._on_any_factors(decoding.condition_messages, job, self._messages[True], self._changed)
        self._multiply(True, job)
        self.on_variables(decoding.choose_states, self.work.variable_count, True, job, self._changed, False)

    def _update_factors(self, into_trial: bool, job: Any) -> None:
        out = self._messages[into_trial]
        for kernel, count, group in self.arrays.own_kernels:
            rows.launch(kernel, count, self._selected.size, self._for_factors, self._work, job, out, group)
        self._on_any_factors(kernels.update_listed, job, out)

    def _multiply_hubs(self, of_trial: bool, job: Any) -> None:
        for level, nodes in enumerate(self.arrays.levels):
            stride = hubs.FAN_IN**level // hubs.FAN_IN
            self.on_variables(kernels.multiply_hubs, nodes.size // 3, of_trial, job, nodes, stride)

    def _multiply(self, of_trial: bool, job: Any) -> None:
        self._multiply_hubs(of_trial, job)
        self.on_variables(self.arrays.multiply, self.arrays.multiplying_threads, of_trial, job)

    def _visit_variables(self, mode: int, states: Any) -> None:
        self.on_variables(
            kernels.visit_variables, self.work.variable_count, False, mode, states, self.state_count
        )

    def _residuals(self, steps: int) -> Floats:
        found = self.gpu.read(self.work.residuals, np.empty(steps * self.capacity))
        return found.reshape(steps, self.capacity)[:, self._selected]

    def _add_up_terms(self, used: int) -> Floats:
        source, count, cases, turn = self.work.terms, self.work.term_count, self._selected.size, 0
        while not turn or (used * cases > _SUMMED_ON_THE_HOST and used > 1):
            width, sums = -(-used // _SUMMED_BY_A_THREAD), self._sums[turn % 2]
            rows.launch(rows.add_up, width, cases, source, count, used, sums, width)
            source, count, used, turn = sums, width, width, turn + 1
        return self.gpu.read(source, np.empty(cases * used)).reshape(cases, used).sum(axis=1)
