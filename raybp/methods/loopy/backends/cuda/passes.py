"""The passes over a loopy shard on a GPU, for any number of cases at once."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import Kernel, gpu
from raybp.arrays import NO_IDS, Flags, Floats, Ints, Longs
from raybp.methods.loopy.backends.cuda import decoding, hubs, kernels, rows
from raybp.methods.loopy.backends.cuda.arrays import DeviceArrays, OwnKernel
from raybp.methods.loopy.backends.cuda.graph import STATUS_FIELDS, STEPS_AT_ONCE, Job
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels.graph import GROUP_FIELDS, IMPOSSIBLE, WORK
from raybp.methods.loopy.kernels.updates import BETHE
from raybp.methods.sharding.shard import Term
from raybp.model.query import Query
from raybp.runtime.shard import Steps

_SUMMED_BY_A_THREAD, _SUMMED_ON_THE_HOST = 32, 2048


def can_score(state: LoopyState) -> bool:
    """Whether the scaled tables keep the digits that a score should have."""
    return state.log_bound <= tuning.MOST_GPU_SCORED_RANGE * state.message_count


class Passes:
    """Each pass works on the cases that were last selected. Those that return numbers wait for the GPU."""

    def __init__(self, state: LoopyState, capacity: int, least_factors: int) -> None:
        self.gpu, self.layout, self.capacity = gpu(), state, capacity
        self.state_count = state.part.state_count
        self.arrays = arrays = DeviceArrays(state, capacity, least_factors)
        self.work, self._work, empty = arrays.work, self.gpu.pack(arrays.work), self.gpu.empty
        self._prior, self._logs = empty(self.state_count), empty(capacity * self.state_count)
        # A score needs the logs.
        self.probabilities = empty(self.state_count) if state.maximise else self._logs
        self._sums = [empty(capacity * -(-self.work.term_count // _SUMMED_BY_A_THREAD)) for _ in range(2)]
        decoded = arrays.graph.decided.size
        self._changes = decoding.Changes(empty(decoded, np.int32), empty(decoded, np.int32))
        self._order, self._none = empty(decoded // capacity, np.int32), empty(0, np.int32)
        self._masked: Ints | None = None  # The factors that `_prior` and Graph.masked leave out.
        self._recordings: dict[Any, Callable[[], None]] = {}
        self._selected = self._ordered = NO_IDS
        self._log_constant = self.log_scale = 0.0

    def select(self, cases: np.ndarray) -> None:
        if not np.array_equal(cases, self._selected):
            self._selected = cases.astype(np.int32)
            self.gpu.write(self.work.cases, self._selected)

    def begin(
        self, query: Query, log_bound: float, count: int, terms: Iterable[Term] = (), warm: bool = False
    ) -> None:
        """Select so many cases, lay the query and their own terms over them, and start their messages and beliefs."""
        size, log_scale = self.state_count, self.layout.mask(query, log_bound)
        if self._masked is None or not np.array_equal(query.masked, self._masked):
            self._mask(query.masked)
        self.log_scale = log_scale + self._log_constant
        self.select(np.arange(count))
        self._reset_status()
        self._run(Passes._copy_priors)
        for columns, values in (*self.layout.part.terms_of(query), *terms):
            listed = self.gpu.upload(np.empty(0, np.int64) if isinstance(columns, slice) else columns)
            width, arguments = values.shape[-1], (self._logs, size, listed, self.gpu.upload(values))
            rows.launch(rows.add_to_columns, width, count, *arguments, width * (values.ndim - 1))
        self._run(Passes._start, warm)

    def forget_other_shards(self, of_trial: bool = False) -> None:
        if self.layout.links:
            self._reset_messages(self.layout.graph.factor_values, of_trial)

    def multiply_out(self) -> None:
        self._multiply(False, self._job())

    def rounds(self, most: int, damping: float, settled_at: float) -> tuple[Floats, Longs]:
        """Run from one to `most` rounds. Return a row of residuals for each, and how many each case made.

        A case stops after a residual below `settled_at`. If that is 0, only the last round is measured.
        """
        steps = min(most, self._steps_worth_a_wait(), STEPS_AT_ONCE if settled_at else 2**10)
        unread = (steps - 1) // STEPS_AT_ONCE * STEPS_AT_ONCE
        run = partial(self._run, Passes._steps, Passes._round)
        for _ in range(0, unread, STEPS_AT_ONCE):
            run(STEPS_AT_ONCE, STEPS_AT_ONCE, damping, 0.0)
        steps -= unread
        run(steps, 0 if settled_at else steps - 1, damping, settled_at)
        residuals = np.concatenate([np.zeros((unread, self._selected.size)), self._residuals(steps)])
        return residuals, np.minimum((residuals >= settled_at).sum(axis=0) + 1, len(residuals))

    def run_trial(self) -> Floats:
        """Compute every message undamped, into the trial's arrays. Return each case's largest residual."""
        self._run(Passes._trial)
        return self._residuals(1)[0]

    def compare(self, tolerance: float) -> Floats:
        """Return the most that a belief of each case moves in the trial."""
        self._clear_steps()
        leaves = self.arrays.levels[0] if self.arrays.levels else self._none
        items, arguments = (
            self.work.variable_count + leaves.size // 3,
            (self._graphs[True], leaves, tolerance),
        )
        self.on_variables(kernels.compare_variables, items, False, self._job(), *arguments)
        return self._residuals(1)[0]

    def write_probabilities(self) -> None:
        self._visit_variables(kernels.PROBABILITIES, self.probabilities)

    def log_z(self) -> Floats:
        """`write_probabilities`, and return each case's log Z. The selected cases must be the first."""
        self._run(Passes._write_bethe_terms)
        return self._add_up_terms(self.work.term_count)

    def are_impossible(self) -> Flags:
        status = self.gpu.read(self.arrays.graph.status, np.empty(self.capacity * STATUS_FIELDS))
        return status[IMPOSSIBLE::STATUS_FIELDS][self._selected] > 0.0

    def begin_decoding(self, order: Ints, decided: Ints) -> None:
        """decided: the known states of each case, and -1 for the others. The selected cases must be the first."""
        if order is not self._ordered:  # A whole graph's order is one array for good.
            self.gpu.write(self._order, np.pad(order, (0, self._order.size - order.size), constant_values=-1))
            self._ordered = order
        self.gpu.write(self.arrays.graph.decided, decided)
        self._run(Passes._choose_alone)

    def decode(self) -> Steps[Flags]:
        """Return whether each case's Graph.decided has become final in the steps allowed."""
        for _ in range(0, tuning.MOST_GPU_DECODING_STEPS, STEPS_AT_ONCE):
            self._run(Passes._steps, Passes._decoding_step, STEPS_AT_ONCE, 0, 0.0, 0.5)
            self._reset_status()  # A choice that leaves a neighbour no state proves nothing of the query.
            if (are_final := self._residuals(STEPS_AT_ONCE)[-1] == 0.0).all():
                break
            yield 0.0
        return are_final

    def log_scores(self) -> Floats:
        """Return that of each case's Graph.decided. The selected cases must be the first."""
        self._run(Passes._write_score_terms)
        return self._add_up_terms(self.work.variable_count + self.work.factor_count)

    def on_variables(self, kernel: Kernel, items: int, of_trial: bool, *arguments: Any) -> None:
        threads, graph = self.arrays.variable_threads, self._graphs[of_trial]
        self.gpu.launch(kernel, items, self._selected.size, threads, graph, self._work, *arguments)

    def _on_any_factors(self, kernel: Kernel, *arguments: Any) -> None:
        threads = self.arrays.factor_threads
        self.gpu.launch(kernel, threads, 1, threads, self._for_factors, self._work, *arguments)

    def _steps_worth_a_wait(self) -> int:
        works, groups = self.layout.graph.groups[WORK::GROUP_FIELDS].tolist(), self.layout.groups
        shared = self._selected.size * sum(len(g) * each for g, each in zip(groups, works, strict=True))
        serial = max(works, default=0) * tuning.GPU_SERIAL_COST
        return math.ceil(tuning.GPU_WORK_PER_STEP / max(shared, serial, 1))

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

    def _run(self, *plan: Any) -> None:
        """Call a method that only launches. On one case, kernels can take less time than that, so it is recorded."""
        if self.capacity > 1:
            return plan[0](self, *plan[1:])
        if plan not in self._recordings:
            self._recordings[plan] = self.gpu.record(partial(plan[0], self, *plan[1:]))
        return self._recordings[plan]()

    def _copy_priors(self) -> None:
        rows.launch(rows.repeat, self.state_count, self._selected.size, self._prior, self._logs)

    def _start(self, warm: bool) -> None:
        self._visit_variables(kernels.BASE, self._logs)
        self._reset_messages(0, keeps_finite=warm)  # The last query's zeros may not hold for this one.
        if warm:
            self.forget_other_shards()
        self.multiply_out()

    def _reset_messages(self, first: int, of_trial: bool = False, keeps_finite: bool = False) -> None:
        """Make each case's messages uniform from `first` on: all, or only the zeros and infinities."""
        count, unit = self.work.value_count, 0.0 if self.layout.maximise else 1.0
        arguments = self._messages[of_trial], count, first, unit, keeps_finite
        rows.launch(rows.fill, count - first, int(self._selected.max()) + 1, *arguments)

    def _steps(
        self, launch: Callable[..., None], steps: int, unmeasured: int, damping: float, settled_at: float
    ) -> None:
        self._clear_steps()
        for step in range(steps):
            launch(self, self._job(step, float(damping), step >= unmeasured, float(settled_at)))

    def _round(self, job: Any) -> None:
        self._update_factors(False, job)
        self._multiply(False, job)

    def _trial(self) -> None:
        self._clear_steps()
        self.forget_other_shards(of_trial=True)
        self._update_factors(True, job := self._job())
        self._multiply(True, job)

    def _write_bethe_terms(self) -> None:
        self._clear_steps()
        self._update_factors(True, job := self._job(0, BETHE, False))
        self._multiply_hubs(False, job, self._none)
        self._visit_variables(kernels.LOG_Z, self.probabilities)

    def _choose_alone(self) -> None:
        count = self.work.variable_count
        for is_second in (False, True):
            self.on_variables(decoding.deal_turns, count, False, self._order, is_second)
        rows.launch(rows.repeat, self.capacity * self.work.value_count, 1, *self._messages)
        self.on_variables(decoding.choose_states, count, False, self._job(), self._changes, True)

    def _decoding_step(self, job: Any) -> None:
        self._on_any_factors(decoding.condition_messages, job, self._messages[True], self._changes)
        self._multiply(True, job, self._changes.due)
        self.on_variables(decoding.choose_states, self.work.variable_count, True, job, self._changes, False)

    def _write_score_terms(self) -> None:
        self._on_any_factors(decoding.score_states, self._job(), self._logs, self.state_count)

    def _update_factors(self, into_trial: bool, job: Any) -> None:
        arguments = job, self._messages[into_trial]
        if self.work.listed.size or self.work.sliced.size:
            self._on_any_factors(kernels.update_listed, *arguments, False)
        for own in self.arrays.own_kernels:
            self._update_group(own, *arguments)
        if any(own.shares_queue for own in self.arrays.own_kernels):
            self._on_any_factors(kernels.update_listed, *arguments, True)

    def _update_group(self, own: OwnKernel, job: Any, out: Any) -> None:
        arguments, cases = (self._for_factors, self._work, job, out, own.group), self._selected.size
        rows.launch(own.kernel, own.factors, cases, *arguments)
        if own.retry:
            self.gpu.launch(own.retry, own.factors * cases, 1, self.arrays.resident_threads, *arguments)

    def _multiply_hubs(self, of_trial: bool, job: Any, due: Any) -> None:
        for level, nodes in enumerate(self.arrays.levels):
            stride = hubs.FAN_IN**level // hubs.FAN_IN
            self.on_variables(kernels.multiply_hubs, nodes.size // 3, of_trial, job, due, nodes, stride)

    def _multiply(self, of_trial: bool, job: Any, due: Any = None) -> None:
        arrays, arguments = self.arrays, (of_trial, job, self._none if due is None else due)
        self.on_variables(arrays.multiply, arrays.multiplying_threads, *arguments)
        self._multiply_hubs(*arguments)
        self.on_variables(kernels.finish_hubs, arrays.hubs.size, *arguments, arrays.hubs)

    def _visit_variables(self, mode: int, states: Any) -> None:
        self.on_variables(
            kernels.visit_variables, self.work.variable_count, False, mode, states, self.state_count
        )

    def _residuals(self, steps: int) -> Floats:
        found = self.gpu.read(self.work.residuals, np.empty(steps * self.capacity))
        return found.reshape(steps, self.capacity)[:, self._selected]

    def _add_up_terms(self, used: int) -> Floats:
        """Return the sum of each case's first terms, with what scaling took out."""
        cases, widths = self._selected.size, [used]
        while len(widths) == 1 or (widths[-1] * cases > _SUMMED_ON_THE_HOST and widths[-1] > 1):
            widths.append(-(-widths[-1] // _SUMMED_BY_A_THREAD))
        self._run(Passes._narrow_terms, *widths)
        sums = self.gpu.read(self._sums[len(widths) % 2], np.empty(cases * widths[-1]))
        return sums.reshape(cases, widths[-1]).sum(axis=1) + self.log_scale

    def _narrow_terms(self, *widths: int) -> None:
        source, count = self.work.terms, self.work.term_count
        for turn, (used, width) in enumerate(pairwise(widths)):
            rows.launch(
                rows.add_up, width, self._selected.size, source, count, used, self._sums[turn % 2], width
            )
            source, count = self._sums[turn % 2], width
