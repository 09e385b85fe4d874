"""Cutset conditioning: run a tree once for each slice, a joint state of a few variables, and combine the results.

All the slices give an exact answer, and some give an estimate. They go to the workers in batches, so a lost
actor costs one batch. They are taken in a scattered order, so that those done at any moment are a fair sample.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Floats, Ints, Longs, row_of_each, starts_of
from raybp.errors import Contradiction
from raybp.methods.base import Problem, Solution, all_probabilities
from raybp.methods.junction_tree.layout import TreeLayout
from raybp.methods.junction_tree.part import TreePart, tree_part
from raybp.methods.junction_tree.passes import pass_settings, requested_tables, trace_pass
from raybp.methods.junction_tree.plan import TreePlan
from raybp.methods.junction_tree.shard import PassSettings, TreeShard
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.runtime.runner import Report
from raybp.runtime.shard import Mailbox, Shard, Steps, command
from raybp.threads import on_threads

_GOLDEN = (5**0.5 - 1) / 2


def best_to_slice(layout: TreeLayout) -> int | None:
    """Return the variable whose slicing adds the least work for the memory that it frees."""
    states = layout.cardinalities.astype(np.float64)

    def share_left(starts: Longs, variables: Ints, amounts: Floats) -> Floats:
        held = np.bincount(variables, amounts[row_of_each(starts)], states.size) / max(amounts.sum(), 1.0)
        return 1 - held * (1 - 1 / states)

    freed = -np.log(share_left(layout.separator_starts, layout.separators, layout.message_sizes))
    added = np.log(states * share_left(layout.scope_starts, layout.scopes, layout.node_work))
    useful = np.flatnonzero(freed > 0)
    return int(useful[np.argmin((added[useful] + 1e-3) / freed[useful])]) if useful.size else None


def without(layout: TreeLayout, variable: int) -> TreeLayout:
    """Return the same tree for queries that fix this variable."""
    in_scope, in_separator = layout.scopes != variable, layout.separators != variable
    homes = layout.homes.copy()
    homes[variable] = -1
    return replace(
        layout,
        scope_starts=starts_of(in_scope)[layout.scope_starts],
        scopes=layout.scopes[in_scope],
        separator_starts=starts_of(in_separator)[layout.separator_starts],
        separators=layout.separators[in_separator],
        homes=homes,
    )


@dataclass
class SliceAccumulator:
    """Slices put together: the weighted mean of their `values` or, when maximising, those of the best."""

    maximises: bool
    log_total: float = -np.inf
    variables: Ints = field(default_factory=lambda: NO_IDS)
    values: Any = 0.0  # The variables' marginals and then the extra tables, or the variables' states.

    def add(self, other: "SliceAccumulator") -> None:
        if self.maximises:
            if other.log_total > self.log_total:
                self.log_total, self.variables, self.values = other.log_total, other.variables, other.values
        elif other.log_total > -np.inf:
            total = float(np.logaddexp(self.log_total, other.log_total))
            share = np.exp(other.log_total - total), np.exp(self.log_total - total)
            self.values = (share[0] * other.values + share[1] * self.values) / sum(share)
            self.log_total, self.variables = total, other.variables


@dataclass(frozen=True, eq=False)
class SlicePart:
    tree: TreePart
    lanes: int  # Slices run at a time, each on a tree of its own.


class SliceShard(Shard):
    """Runs slices of a cutset on copies of one tree."""

    def __init__(self, index: int, part: SlicePart) -> None:
        super().__init__(index, part)
        self._trees = [TreeShard(0, part.tree) for _ in range(part.lanes)]

    def run_slices(
        self, mail: Mailbox, query: Query, settings: PassSettings, variables: Ints, slices: Ints
    ) -> Steps[tuple[Floats, SliceAccumulator]]:
        """Return the log total of each row of `slices`, which are states of `variables`, and their sum.

        A slice that an interruption left undone has a total of NaN.
        """
        totals, lanes = np.full(len(slices), np.nan), len(self._trees)
        sums = [SliceAccumulator(settings.reduction == "max") for _ in range(lanes)]

        def run_lane(lane: int) -> Steps[None]:
            tree, summed = self._trees[lane], sums[lane]
            # Neighbouring slices differ in few variables, so a lane's tree keeps many of its messages.
            for row in np.array_split(np.arange(len(slices)), lanes)[lane].tolist():
                own, sliced = Mailbox(0, mail.run), query.with_fixed(variables, slices[row])
                result = yield from tree.pass_messages(own, sliced, settings)
                total = result.log_total + sliced.log_constant
                updates[lane] += own.status.updates
                mail.messages += own.messages
                if not summed.maximises:
                    values = np.concatenate([result.probabilities, *result.requested.values()])
                    summed.add(SliceAccumulator(False, total, result.variables, values))
                elif total > summed.log_total:
                    best = yield from tree.choose(own, range(1), 0, (NO_IDS, NO_IDS), False)
                    chosen = np.concatenate([best.variables, variables])
                    states = np.concatenate([best.states[:, 0], slices[row]])
                    summed.add(SliceAccumulator(True, total, chosen, states))
                totals[row], finished[lane] = total, finished[lane] + 1

        updates, finished = [0] * lanes, [0] * lanes
        jobs = [run_lane(lane) for lane in range(lanes)]
        while jobs and not mail.interrupted:
            steps = _step_each(jobs)
            jobs = [job for job, work in zip(jobs, steps, strict=True) if work is not None]
            mail.status.updates, mail.status.work = sum(updates), sum(finished)
            yield max(work or 0.0 for work in steps)
        for other in sums[1:]:
            sums[0].add(other)
        return totals, sums[0]


def _step_each(jobs: list[Steps[None]]) -> list[float | None]:
    """Take a step of each job at the same time. A tree with no peers never sleeps, so None means finished."""
    return on_threads(lambda lane: next(jobs[lane], None), len(jobs))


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
