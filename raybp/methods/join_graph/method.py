"""Marginals and log Z from join graphs whose clusters grow while time remains, or from a sample of exact slices."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints
from raybp.errors import Contradiction
from raybp.methods.base import NoAnswer, Problem, Solution, all_probabilities
from raybp.methods.fixed_point import FixedPoint
from raybp.methods.iterative import Ladder, Setting
from raybp.methods.join_graph import mini_buckets
from raybp.methods.join_graph.base import AnytimeMethod
from raybp.methods.join_graph.messages import LargestQuarter, Moving, Sweeps
from raybp.methods.join_graph.mini_buckets import JoinGraph
from raybp.methods.join_graph.part import join_parts
from raybp.methods.join_graph.shard import JoinShard
from raybp.methods.junction_tree.cutset_conditioning import CutsetConditioning
from raybp.methods.junction_tree.search import Search
from raybp.model import FrozenModel
from raybp.request.tasks import Task
from raybp.runtime.budget import Budget
from raybp.runtime.shard import Command, Result, command
from raybp.schedules import name_of

# The compiled forms of these schedules know only factor graphs.
_ON_CLUSTERS = {"synchronous": Sweeps(parallel=True), "residual": LargestQuarter(), "active-set": Moving()}


class OutOfTime(NoAnswer):
    """The budget ran out before a graph had anything to show."""


def round_cost(graph: JoinGraph, shards: int) -> float:
    """Return the counted seconds of a round."""
    return graph.work * tuning.JOIN_SECONDS_PER_WORK / shards + 1e-4


def _build(model: FrozenModel, order: Ints, bound: int, goes_on: Callable[[], bool]) -> JoinGraph:
    steps = mini_buckets.join_graph(model, order, bound)
    try:
        while goes_on():
            for _ in range(1000):
                next(steps)
    except StopIteration as stop:
        return stop.value
    raise OutOfTime


def _least_seconds(problem: Problem, rounds: int) -> float:
    """Return roughly what it costs to build the first graph and run so many rounds."""
    factors, entries = problem.model.factor_count, problem.model.entry_count
    work = 12 * (entries + 90 * factors)  # As JoinGraph.cluster_work comes to on sparse graphs.
    return tuning.JOIN_SECONDS_PER_FACTOR * factors + rounds * work * tuning.JOIN_SECONDS_PER_WORK


class JoinIteration(FixedPoint):
    """An `essential` graph is seen through to an answer. Any other may raise OutOfTime."""

    probabilities: Floats
    log_z: float

    def __init__(self, problem: Problem, graph: JoinGraph, budget: Budget, essential: bool) -> None:
        run, options, shards = problem.run, problem.options, problem.run.shards.workers
        self.graph, self._budget, self._essential = graph, budget, essential
        self._cost = round_cost(graph, shards)
        run.load(object(), JoinShard, lambda: join_parts(problem.model, graph, shards))
        self.upper_bound = math.inf
        self._name = name_of(options.schedule) if options.schedule else "sequential"
        schedule = _ON_CLUSTERS.get(self._name, options.schedule or Sweeps())
        # On a graph that never settles, a few times the usual rounds show as much as all of them would.
        steps = tuning.JOIN_LADDER if options.tolerance else ((0.0, math.inf),)
        if options.damping is not None or options.schedule is not None:
            steps = ((options.damping or 0.0, steps[-1][1]),)
        counts = run.call(command(JoinShard.begin, options.tolerance, options.seed))
        super().__init__(problem, "join-graph", counts, Ladder(Setting(schedule, *step) for step in steps))

    def solve(self) -> None:
        """Set `probabilities` and `log_z`."""
        if self.graph.is_tree:  # Each sweep gets past at least one border between shards.
            self.apply(Setting(Sweeps(), 0.0))
            self.counters.updates = sum(self.advance()[0].updates for _ in range(2 * len(self.counts) - 1))
            self.converged, self.counters.residual = True, 0.0
        else:
            self._tighten_bound()
            self.run.call(command(JoinShard.begin, self.tolerance, self.options.seed))
            self.converge()
        shards = self.call(command(JoinShard.beliefs, True), 0.5)
        self.log_z = float(sum(each.log_z for each in shards))
        if self.log_z == -math.inf:
            raise Contradiction
        pieces = [(each.variables, each.probabilities) for each in shards]
        self.probabilities = all_probabilities(self.problem.model, self.problem.query, pieces)

    @property
    def schedule_name(self) -> str:
        return self._name

    def apply(self, setting: Setting) -> None:
        self.call(command(JoinShard.set_schedule, setting.schedule), 0)

    def call(self, commands: Command[Result] | list[Command[Result]], rounds: float = 1) -> list[Result]:
        """Run a command that costs as much as so many rounds."""
        interrupted = False

        def observe(_: object) -> bool:
            nonlocal interrupted
            interrupted |= not self._essential and self._budget.left <= 0
            return interrupted

        results = [] if observe(None) else self.run.call(commands, observe)
        self._budget.count(self._cost * rounds)
        if interrupted:
            raise OutOfTime
        return results

    def _check(self) -> tuple[float, float]:
        self._budget.count(self._cost / 2)  # It reads the beliefs besides its round.
        return super()._check()

    def report(self, updates: int, rounds: float, residual: float) -> bool:
        """Only the budget ends the run, which a stop empties."""
        super().report(updates, rounds, residual)
        return False

    def must_stop(self) -> bool:
        enough = self.rounds >= tuning.LEAST_ROUNDS or not self._essential or self.run.seconds_left < 0
        return enough and self._budget.left < 2.5 * self._cost * self._budget.pace

    def has_time_to_check(self) -> bool:
        return False

    def is_late(self) -> bool:
        return False

    def _tighten_bound(self) -> None:
        """Run passes of weighted mini-buckets, each of which bounds log Z from above."""
        budget, shards = self._budget, self.run.shards.count
        allowed = budget.used + tuning.SHARE_FOR_BOUNDS * budget.left
        for number in range(tuning.BOUND_PASSES):
            shares = self.call(command(JoinShard.bound, 1.0, number), shards)
            self.upper_bound = min(self.upper_bound, sum(shares))
            if self.upper_bound == -math.inf:
                raise Contradiction
            if budget.used + self._cost * budget.pace * shards > allowed:
                break


class JoinGraphPropagation(AnytimeMethod):
    """Iterative join-graph propagation, with a weighted mini-bucket bound on log Z."""

    tasks = frozenset({Task.MARGINALS, Task.LOG_Z})
    title = "The smallest join graph"

    def least_seconds(self, problem: Problem) -> float:
        must_converge = problem.has_converged and not problem.run.is_over
        return _least_seconds(problem, tuning.USUAL_ROUNDS if must_converge else 2 * tuning.LEAST_ROUNDS)

    def start(self, search: Search, order: Ints) -> tuple[float, float, Callable[[Budget], Solution]]:
        graphs = GrowingGraphs(search.problem, order, search.slices is not None)
        memory = graphs.first.memory(search.problem.model, search.problem.run.shards.workers)
        restore = search.problem.restore
        return memory, graphs.first.work, lambda budget: restore(_approximate(search, graphs, budget))


class GrowingGraphs:
    """Propagation on one join graph after another, each with larger clusters. `best` is the run to trust."""

    def __init__(self, problem: Problem, order: Ints, essential: bool) -> None:
        self._problem, self._model, self._order = problem, problem.model, order
        self._shards = problem.run.shards
        self._upper, self._limited_by = math.inf, "time"
        self._best: JoinIteration | None = None
        self._last: JoinIteration | None = None
        earlier = problem.answer
        # The rounds and updates of all runs so far.
        self._done: tuple[float, int] = (earlier.stats.rounds, earlier.stats.updates) if earlier else (0, 0)
        # With an answer in hand, the first graph is seen through only if that takes a moment.
        quick = _least_seconds(problem, 2 * tuning.LEAST_ROUNDS) < tuning.GRACE_SECONDS
        self._essential = essential or quick or not earlier
        for bound in (tuning.FIRST_BOUND, 1):
            self.first = _build(self._model, order, bound, lambda: self._essential or not problem.run.is_over)
            self._bound = bound
            if self._fits(self.first):
                break
        self._change = 1.0  # The most that a probability moved between the last two graphs.
        self.error = 1.0  # A guide. It remembers earlier changes, since two poor graphs may agree by chance.

    def grow(self, budget: Budget) -> None:
        """Go on to larger graphs for as long as the budget allows."""
        run, budget = self._problem.run, budget.part(1.0)
        if self._best is None or self._last is None:
            budget.count(tuning.JOIN_SECONDS_PER_FACTOR * self._model.factor_count)
            try:
                self._best = self._last = run.attempt(partial(self._propagate, self.first, budget))
            except OutOfTime:
                return
        while not self._last.graph.is_tree and budget.left > 0:
            if self._change < 10 * run.options.tolerance and self._best.converged and not budget.timed:
                return
            try:
                bound, graph = self._next_graph(self._last, budget)
                if graph is None:
                    return
                last = run.attempt(partial(self._propagate, graph, budget))
            except OutOfTime:
                return
            self._bound, self._last = bound, last
            self._change = float(np.abs(last.probabilities - self._best.probabilities).max(initial=0))
            self.error = max(self._change, self.error / tuning.FORGETTING)
            good_enough = max(tuning.NEARLY_SETTLED, self._best.counters.residual)
            keeps = self._best.converged and self._problem.has_converged
            if last.converged or (last.counters.residual < good_enough and not keeps):
                self._best = last
        if self._last.graph.is_tree:
            self.error = 0.0

    def solution(self) -> Solution:
        best = self._best
        if best is None:
            raise OutOfTime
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
        iteration = JoinIteration(self._problem, graph, budget, self._essential and self._best is None)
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
            graph = _build(self._model, self._order, bound, lambda: budget.left > 0)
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
    plan, least = search.found.sampled, tuning.FAIR_SAMPLE / 2
    if plan and search.slices is None and (budget.timed or budget.left > least * plan.seconds / plan.slices):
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
