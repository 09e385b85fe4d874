"""Propagation on one join graph, within a budget."""

import math

import numpy as np

from raybp import tuning
from raybp.arrays import Floats
from raybp.errors import Contradiction
from raybp.methods.base import Problem, all_probabilities
from raybp.methods.fixed_point import FixedPoint
from raybp.methods.iterative import Ladder, Setting
from raybp.methods.join_graph.mini_buckets import JoinGraph
from raybp.methods.join_graph.part import join_parts
from raybp.methods.join_graph.shard import ClusterMessages, JoinShard
from raybp.runtime.budget import Budget
from raybp.runtime.shard import Command, Result, command
from raybp.schedules import name_of


class _Sweeps:
    """Up the order and down again."""

    def select(self, messages: ClusterMessages) -> np.ndarray:
        return np.arange(messages.count)


class _Moving:
    """The messages that have not settled: in order, or the largest quarter by residual."""

    def __init__(self, largest_first: bool) -> None:
        self._largest_first = largest_first

    def select(self, messages: ClusterMessages) -> np.ndarray:
        residuals = messages.residuals()
        moving = np.flatnonzero(residuals >= messages.tolerance / 4)
        if not self._largest_first:
            return moving
        return moving[np.argsort(-residuals[moving], kind="stable")][: messages.count // 4 + 1]


# The compiled forms of these schedules know only factor graphs.
_ON_CLUSTERS = {"synchronous": None, "residual": _Moving(True), "active-set": _Moving(False)}


class OutOfTime(Exception):
    """The budget ran out before a graph had anything to show."""


def round_cost(graph: JoinGraph, shards: int) -> float:
    """Return the counted seconds of a round."""
    return graph.work * tuning.JOIN_SECONDS_PER_WORK / shards + 1e-4


class JoinIteration(FixedPoint):
    """An `essential` graph is the first, and is seen through to an answer. Any other may raise OutOfTime."""

    probabilities: Floats
    log_z: float

    def __init__(self, problem: Problem, graph: JoinGraph, budget: Budget, essential: bool) -> None:
        run, options, shards = problem.run, problem.options, problem.run.shards.workers
        self.graph, self._budget, self._essential = graph, budget, essential
        self._cost = round_cost(graph, shards)
        run.load(object(), JoinShard, lambda: join_parts(problem.model, graph, shards))
        self.upper_bound = math.inf
        self._name = name_of(options.schedule) if options.schedule else "sequential"
        schedule = _ON_CLUSTERS.get(self._name, options.schedule or _Sweeps())
        # On a graph that never settles, a few times the usual rounds show as much as all of them would.
        steps = tuning.JOIN_LADDER if options.tolerance else ((0.0, math.inf),)
        if options.damping is not None or options.schedule is not None:
            steps = ((options.damping or 0.0, steps[-1][1]),)
        counts = run.call(command(JoinShard.begin, options.tolerance, options.seed))
        super().__init__(problem, "join-graph", counts, Ladder(Setting(schedule, *step) for step in steps))

    def solve(self) -> None:
        """Set `probabilities` and `log_z`."""
        if self.graph.is_tree:  # Each sweep gets past at least one border between shards.
            self.apply(Setting(_Sweeps(), 0.0))
            self.counters.updates = sum(self.advance()[0].updates for _ in range(2 * len(self.counts) - 1))
            self.converged, self.counters.residual = True, 0.0
        else:
            self._tighten_bound()
            self.run.call(command(JoinShard.begin, self.tolerance, self.options.seed))
            self.converge()
        shards = self.call(command(JoinShard.beliefs, True))
        self.log_z = float(sum(each.log_z for each in shards))
        if self.log_z == -math.inf:
            raise Contradiction
        pieces = [(each.variables, each.probabilities) for each in shards]
        self.probabilities = all_probabilities(self.problem.model, self.problem.query, pieces)

    @property
    def schedule_name(self) -> str:
        return self._name

    def call(self, commands: Command[Result] | list[Command[Result]]) -> list[Result]:
        interrupted = False

        def observe(_: object) -> bool:
            nonlocal interrupted
            interrupted |= not self._essential and self._budget.left <= 0
            return interrupted

        results = [] if observe(None) else self.run.call(commands, observe)
        name = (commands[0] if isinstance(commands, list) else commands).function.__name__
        rounds = {"set_schedule": 0, "beliefs": 0.5, "check": 1.5, "bound": len(results)}.get(name, 1)
        self._budget.count(self._cost * rounds)
        if interrupted:
            raise OutOfTime
        return results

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
            self.upper_bound = min(self.upper_bound, sum(self.call(command(JoinShard.bound, 1.0, number))))
            if self.upper_bound == -math.inf:
                raise Contradiction
            if budget.used + self._cost * budget.pace * shards > allowed:
                break
