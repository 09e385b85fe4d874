"""Cutset conditioning: run a tree once for each slice, a joint state of a few variables, and combine the results.

All the slices give an exact answer, and some give an estimate. They go to the workers in batches, so a lost
actor costs one batch. They are taken in a scattered order, so that those done at any moment are a fair sample.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, starts_of
from raybp.errors import Contradiction
from raybp.methods.base import Problem, Solution, all_probabilities
from raybp.methods.junction_tree.cutset_shard import SliceAccumulator, SlicePart, SliceShard
from raybp.methods.junction_tree.part import tree_part
from raybp.methods.junction_tree.passes import pass_settings, requested_tables, trace_pass
from raybp.methods.junction_tree.plan import TreePlan
from raybp.request.tasks import Task
from raybp.runtime.runner import Report
from raybp.runtime.shard import command

_GOLDEN = (5**0.5 - 1) / 2


class CutsetConditioning:
    """Runs a plan's slices, and holds their running sum."""

    def __init__(self, problem: Problem, plan: TreePlan) -> None:
        self._problem, self._plan, self._run, self._query = problem, plan, problem.run, problem.query
        self._variables = np.array(plan.sliced, np.int32)
        self._sizes = plan.model.cardinalities[self._variables]
        self._sum = SliceAccumulator(problem.task is Task.MAP)
        self._slices, self._totals = np.empty((0, self._sizes.size), np.int32), np.empty(0)
        self._stride = round(_GOLDEN * plan.slices)
        while math.gcd(self._stride, plan.slices) > 1:
            self._stride += 1

    @property
    def done(self) -> int:
        return self._totals.size

    @property
    def error(self) -> float:
        """About two standard errors of the worst marginal, from how evenly the slices so far are weighted."""
        if self._sum.log_total == -np.inf:
            return math.inf
        weights = np.exp(self._totals - self._sum.log_total)
        return math.sqrt((1 - self.done / self._plan.slices) * float(weights @ weights) / weights.sum() ** 2)

    def work(self, goes_on: Callable[[float], bool], in_time: Callable[[], bool] = lambda: True) -> None:
        """Run slices until all are done, the run is stopped, or one of these says no.

        `goes_on` is asked after each batch, given its estimated seconds, and `in_time` during it.
        """
        plan, at_once = self._plan, self._plan.copies * self._plan.lanes
        step = at_once * math.ceil(tuning.SLICE_SECONDS_PER_BATCH / plan.seconds * plan.slices / at_once)
        while self.done < plan.slices:
            numbers = np.arange(self.done, min(self.done + step, plan.slices)) * self._stride % plan.slices
            # Within a batch, neighbours differ in few variables, so a tree keeps many of its messages.
            slices = np.stack(np.unravel_index(np.sort(numbers), self._sizes), axis=1).astype(np.int32)
            results = self._run.attempt(partial(self._run_batch, slices, in_time))
            self._run.losses_in_a_row = 0
            totals = np.concatenate([own_totals for own_totals, _ in results])
            for _, summed in results:
                self._sum.add(summed)
            ran = ~np.isnan(totals)
            self._slices = np.vstack([self._slices, slices[ran]])
            self._totals = np.append(self._totals, totals[ran])
            if self._sum.log_total > -np.inf:
                trace_pass(self._problem, self._log_total, "collect-distribute", self.done)
            stops = self._report(self.done, self._run.updates) or not in_time()
            if stops or not ran.all() or not goes_on(plan.seconds * numbers.size / plan.slices):
                return

    def solution(self) -> Solution | None:
        """Return the answer from the slices so far, or None if they have all been impossible."""
        run, plan, query, summed = self._run, self._plan, self._query, self._sum
        model, exact = plan.model, self.done == plan.slices
        if summed.log_total == -np.inf:
            if exact:
                raise Contradiction
            return None
        stats = run.stats(plan.method, "collect-distribute", rounds=self.done)
        if summed.maximises:
            states = np.zeros((1, model.variable_count), np.int32)
            states[0, query.fixed], states[0, summed.variables] = query.states, summed.values
            return Solution(summed.log_total, stats, exact, states=states)
        lengths = [
            model.cardinalities[summed.variables].sum(),
            *(model.cardinalities[scope].prod() for _, scope in plan.requested),
        ]
        marginals, *requested = np.split(summed.values, starts_of(lengths)[1:-1])
        probabilities = None
        if self._problem.task is Task.MARGINALS:
            pieces = [(summed.variables, marginals), (self._variables, self._sliced_marginals())]
            probabilities = all_probabilities(model, query, pieces)
        tables = requested_tables(self._problem, plan, requested)
        return Solution(self._log_total, stats, exact, probabilities=probabilities, tables=tables)

    @property
    def _log_total(self) -> float:
        """The best score so far, or the estimate of log Z."""
        return self._sum.log_total + (0.0 if self._sum.maximises else math.log(self._plan.slices / self.done))

    def _sliced_marginals(self) -> Floats:
        weights = np.exp(self._totals - self._sum.log_total)
        columns = zip(self._slices.T, self._sizes.tolist(), strict=True)
        sums = [np.bincount(states, weights, size) for states, size in columns]
        return np.concatenate(sums) / weights.sum()

    def _report(self, done: float, updates: int) -> bool:
        return self._run.report_progress(self._plan.method, updates, fraction=done / self._plan.slices)

    def _parts(self) -> list[SlicePart]:
        plan = self._plan
        threads = max(plan.threads // plan.lanes, 1)
        tree = tree_part(
            plan.model, plan.layout, plan.owners, 0, plan.requested, plan.frees_messages, threads
        )
        return [SlicePart(tree, plan.lanes)] * plan.copies

    def _run_batch(self, slices: Ints, in_time: Callable[[], bool]) -> list[tuple[Floats, SliceAccumulator]]:
        run, plan = self._run, self._plan

        def observe(reports: list[Report]) -> bool:
            done = min(self.done + sum(report.status.work for report in reports), plan.slices - 0.5)
            return (
                self._report(done, run.updates + sum(report.status.updates for report in reports))
                or not in_time()
            )

        run.load(plan.key, SliceShard, self._parts)
        run.observer.label = partial(plan.layout.label, plan.model)
        arguments = (self._query, pass_settings(self._problem, plan), self._variables)
        shares = np.array_split(slices, plan.copies)
        return run.call([command(SliceShard.run_slices, *arguments, share) for share in shares], observe)
