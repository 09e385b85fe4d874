"""Answers from a sliced tree: exact from all its slices, and an estimate from some.

Slices go to the workers in batches, so a lost actor costs one batch. They are taken in a scattered order,
so that those done at any moment are a fair sample.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, starts_of
from raybp.methods.junction_tree.cutset_shard import Mixture, SlicePart
from raybp.methods.junction_tree.part import tree_part
from raybp.methods.junction_tree.passes import pass_settings
from raybp.methods.junction_tree.plan import TreePlan
from raybp.methods.tasks import Answer, Task, all_probabilities
from raybp.model.query import Query
from raybp.runtime.run import Run
from raybp.runtime.runner import Report

_GOLDEN = (5**0.5 - 1) / 2


class SlicedRun:
    def __init__(self, run: Run, plan: TreePlan, query: Query, task: Task) -> None:
        self._run, self._plan, self._query, self._task = run, plan, query, task
        self._variables = np.array(plan.sliced, np.int32)
        self._sizes = plan.model.cardinalities[self._variables]
        self._mixture = Mixture(task.kind == "map")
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
        if self._mixture.log_total == -np.inf:
            return math.inf
        weights = np.exp(self._totals - self._mixture.log_total)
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
            for _, mixture in results:
                self._mixture.add(mixture)
            ran = ~np.isnan(totals)
            self._slices, self._totals = (
                np.vstack([self._slices, slices[ran]]),
                np.append(self._totals, totals[ran]),
            )
            stops = self._tell(self.done, self._run.updates) or not in_time()
            if stops or not ran.all() or not goes_on(plan.seconds * numbers.size / plan.slices):
                return

    def answer(self) -> Answer | None:
        """Return the answer from the slices so far, or None if they have all been impossible."""
        run, plan, query, mixture = self._run, self._plan, self._query, self._mixture
        model, exact = plan.model, self.done == plan.slices
        if mixture.log_total == -np.inf:
            if exact:
                raise query.impossible(model)
            return None
        stats = run.stats(plan.method, "collect-distribute", rounds=self.done)
        if self._task.kind == "map":
            states = np.zeros((1, model.variable_count), np.int32)
            states[0, query.fixed], states[0, mixture.variables] = query.states, mixture.values
            return Answer(mixture.log_total, exact, True, stats, states=states)
        shapes = [model.cardinalities[scope] for _, scope in plan.extras]
        lengths = [model.cardinalities[mixture.variables].sum(), *(shape.prod() for shape in shapes)]
        marginals, *extras = np.split(mixture.values, starts_of(lengths)[1:-1])
        tables = [
            (scope, values.reshape(shape))
            for (_, scope), values, shape in zip(plan.extras, extras, shapes, strict=True)
        ]
        probabilities = None
        if self._task.kind == "marginals":
            pieces = [(mixture.variables, marginals), (self._variables, self._sliced_marginals())]
            probabilities = all_probabilities(model, query, pieces)
        log_z = mixture.log_total + math.log(plan.slices / self.done)
        return Answer(log_z, exact, True, stats, probabilities, None, tables)

    def _sliced_marginals(self) -> Floats:
        weights = np.exp(self._totals - self._mixture.log_total)
        columns = zip(self._slices.T, self._sizes.tolist(), strict=True)
        return (
            np.concatenate([np.bincount(states, weights, size) for states, size in columns]) / weights.sum()
        )

    def _tell(self, done: float, updates: int) -> bool:
        return self._run.tell(self._plan.method, 0.0, updates, None, done / self._plan.slices)

    def _parts(self) -> list[SlicePart]:
        plan = self._plan
        threads = max(plan.threads // plan.lanes, 1)
        tree = tree_part(plan.model, plan.layout, plan.owners, 0, plan.extras, plan.frees_messages, threads)
        return [SlicePart(tree, plan.lanes)] * plan.copies

    def _run_batch(self, slices: Ints, in_time: Callable[[], bool]) -> list[tuple[Floats, Mixture]]:
        run, plan = self._run, self._plan

        def observe(reports: list[Report]) -> bool:
            done = min(self.done + sum(report.status.work for report in reports), plan.slices - 0.5)
            return (
                self._tell(done, run.updates + sum(report.status.updates for report in reports))
                or not in_time()
            )

        run.session.load(plan.key, self._parts)
        settings, shares = pass_settings(run, plan, self._task), np.array_split(slices, plan.copies)
        each = [(share,) for share in shares]
        return run.command("run_slices", self._query, settings, self._variables, each=each, observe=observe)
