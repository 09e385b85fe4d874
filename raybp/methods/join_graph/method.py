"""Marginals and log Z from join graphs whose clusters grow while time remains, or from a sample of exact slices."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.methods.base import Problem, Solution
from raybp.methods.join_graph import mini_buckets
from raybp.methods.join_graph.base import AnytimeMethod
from raybp.methods.join_graph.iteration import JoinIteration, OutOfTime, round_cost
from raybp.methods.junction_tree.conditioning import CutsetConditioning
from raybp.methods.junction_tree.search import Search
from raybp.request.tasks import Task
from raybp.runtime.budget import Budget


class JoinGraphPropagation(AnytimeMethod):
    """Iterative join-graph propagation, with a weighted mini-bucket bound on log Z."""

    tasks = frozenset({Task.MARGINALS, Task.LOG_Z})
    title = "The smallest join graph"

    def start(self, search: Search, order: Ints) -> tuple[float, float, Callable[[Budget], Solution]]:
        graphs = GrowingGraphs(search.problem, order)
        memory = graphs.first.memory(search.problem.model, search.problem.run.shards.workers)
        restore = search.problem.restore
        return memory, graphs.first.work, lambda budget: restore(_approximate(search, graphs, budget))


class GrowingGraphs:
    """Propagation on one join graph after another, each with larger clusters. `best` is the run to trust."""

    def __init__(self, problem: Problem, order: Ints) -> None:
        self._problem, self._model, self._order = problem, problem.model, order
        self._shards = problem.run.shards
        self._bound = tuning.FIRST_BOUND
        self.first = mini_buckets.join_graph(self._model, order, tuning.FIRST_BOUND)
        if not self._fits(self.first):
            self._bound, self.first = 1, mini_buckets.join_graph(self._model, order, 1)
        self._upper, self._limited_by = math.inf, "time"
        self._best: JoinIteration | None = None
        self._last: JoinIteration | None = None
        self._done = (0.0, 0)  # The rounds and updates of all graphs so far.
        self._change = 1.0  # The most that a probability moved between the last two graphs.
        self.error = 1.0  # A guide. It remembers earlier changes, since two poor graphs may agree by chance.

    def grow(self, budget: Budget) -> None:
        """Go on to larger graphs for as long as the budget allows."""
        run, budget = self._problem.run, budget.part(1.0)
        if self._best is None or self._last is None:
            self._best = self._last = run.attempt(partial(self._propagate, self.first, budget))
        while not self._last.graph.is_tree and budget.left > 0:
            if self._change < 10 * run.options.tolerance and self._best.converged and not budget.timed:
                return
            bound, graph = self._next_graph(self._last, budget)
            if graph is None:
                return
            try:
                last = run.attempt(partial(self._propagate, graph, budget))
            except OutOfTime:
                return
            self._bound, self._last = bound, last
            self._change = float(np.abs(last.probabilities - self._best.probabilities).max(initial=0))
            self.error = max(self._change, self.error / tuning.FORGETTING)
            good_enough = max(tuning.NEARLY_SETTLED, self._best.counters.residual)
            if last.converged or last.counters.residual < good_enough:
                self._best = last
        if self._last.graph.is_tree:
            self.error = 0.0

    def solution(self) -> Solution:
        best = self._best
        assert best is not None
        advice = f"The join graph's largest cluster has {best.graph.sizes.max(initial=1):,.0f} entries"
        if self._change < 1:
            advice += f", and the last growth of clusters moved a probability by up to {self._change:.2g}"
        advice += f". More {self._limited_by} would allow larger ones." if self._limited_by else "."
        # The estimate of log Z is no bound, so it may lie above one.
        exact, stats = best.graph.is_tree, replace(best.stats(), updates=self._problem.run.updates)
        log_z = best.log_z if exact else min(best.log_z, self._upper)
        words: dict[str, Any] = {"origin": "propagation on a join graph", "advice": advice}
        return Solution(
            log_z, stats, exact, best.converged, best.probabilities, upper_bound=self._upper, **words
        )

    def _propagate(self, graph: mini_buckets.JoinGraph, budget: Budget) -> JoinIteration:
        iteration = JoinIteration(self._problem, graph, budget, essential=self._best is None)
        iteration.rounds_before, iteration.updates_before = self._done
        try:
            iteration.solve()
        finally:
            self._upper = min(self._upper, iteration.upper_bound)
            self._done = self._done[0] + iteration.rounds, self._done[1] + iteration.counters.updates
        return iteration

    def _fits(self, graph: mini_buckets.JoinGraph) -> bool:
        return graph.memory(self._model, self._shards.workers) <= self._shards.memory_limit

    def _next_graph(self, last: JoinIteration, budget: Budget) -> tuple[int, mini_buckets.JoinGraph | None]:
        """Return the largest next bound that there is room for, and its graph. Note what rules out a larger one."""
        usual, shards = tuning.USUAL_ROUNDS, self._shards.workers
        rounds = (min(last.rounds, 2 * usual) if last.converged else usual) + 8
        self._limited_by, building = "", tuning.JOIN_SECONDS_PER_FACTOR * self._model.factor_count
        # A bound below the largest factor's size splits as a bound of 1 does.
        base = max(self._bound, min(int(last.graph.sizes.max()), tuning.LARGEST_BOUND) // 2)
        bounds = (base * growth for growth in tuning.BOUND_GROWTHS)
        for bound in (each for each in bounds if each <= tuning.LARGEST_BOUND):
            if budget.left < 3 * building * budget.pace:
                self._limited_by = "time"
                break
            graph = mini_buckets.join_graph(self._model, self._order, bound)
            budget.count(building)
            seconds = round_cost(graph, shards) * budget.pace * (2 * shards + 2 if graph.is_tree else rounds)
            step = graph.longest_step * tuning.JOIN_SECONDS_PER_WORK
            if not self._fits(graph):
                self._limited_by = "memory"
            elif seconds > budget.left or step > tuning.STEP_SHARE * max(budget.seconds, 1.0):
                self._limited_by = "time"
            else:
                self._limited_by = self._limited_by or "time"
                return bound, graph
        return base, None


def _approximate(search: Search, graphs: GrowingGraphs, budget: Budget) -> Solution:
    """Grow a join graph. If its answers keep jumping, a sample of exact slices may be nearer the truth."""
    plan = search.found.sampled
    if plan is not None and search.slices is None:
        graphs.grow(budget.part(tuning.SHARE_BEFORE_SAMPLING))
        if graphs.error > tuning.USUAL_SAMPLING_ERROR and budget.left > 0:
            search.slices = sample = CutsetConditioning(search.problem, plan)
            start = budget.used

            def goes_on(seconds: float) -> bool:
                budget.count(seconds)
                spent = (budget.used - start) / (budget.seconds - start)
                finishes_half = sample.done > spent * plan.slices / 2
                promising = sample.error * spent**0.5 < min(graphs.error, tuning.USELESS_SAMPLING_ERROR)
                too_early = spent < tuning.SHARE_TO_JUDGE_SAMPLING
                return (too_early or finishes_half or promising) and budget.left > 0

            sample.work(goes_on, lambda: budget.left > 0)
    slices = search.slices
    sampled = slices.solution() if slices else None
    if sampled is not None and sampled.exact:
        return sampled
    graphs.grow(budget)
    solution = graphs.solution()
    if slices is None or sampled is None or slices.error >= min(graphs.error, tuning.USELESS_SAMPLING_ERROR):
        return solution
    return replace(
        sampled,
        log_total=min(sampled.log_total, math.inf if solution.upper_bound is None else solution.upper_bound),
        stats=search.problem.run.stats("join-graph", "sampled-slices", rounds=slices.done),
        upper_bound=solution.upper_bound,
        origin="a sample of exact slices",
        advice=f"It rests on {slices.done:,} slices, and a probability may be off by about {slices.error:.2g}.",
    )
