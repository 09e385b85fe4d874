"""Loopy propagation as `auto` runs it: an early answer, which join graphs or local search may then improve."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from raybp import tuning
from raybp.methods.base import Cases, CaseSolutions, Method, MethodPlan, Problem, Solution
from raybp.methods.loopy.method import Loopy
from raybp.request.tasks import Task
from raybp.runtime.budget import approximating
from raybp.runtime.options import Options


class FirstPropagation(Loopy):
    """The same as method="bp", except that it leaves time for a method that can follow."""

    def plan(self, problem: Problem) -> MethodPlan:
        if not _can_refine(problem):
            return super().plan(problem)
        plan = _plan(problem, _first_rounds(problem))
        return replace(plan, run=partial(_propagate, problem, plan.run))

    def answer_cases(self, problem: Problem, cases: Cases) -> CaseSolutions | None:
        """A time limit asks for each case to be refined, where that can be done."""
        from raybp.methods.junction_tree.search import is_worth_searching

        refines = problem.options.timed and problem.may_approximate and not problem.source.in_parts
        return None if refines and is_worth_searching(problem) else super().answer_cases(problem, cases)


class LastPropagation(Method):
    """Runs propagation again for longer, if it gave way early, nothing has converged since and no limit forbids."""

    tasks = frozenset({Task.MARGINALS, Task.LOG_Z, Task.MAP})
    reads_kinds = saves_progress = True

    def objection(self, options: Options) -> str | None:
        return Loopy().objection(options)

    def plan(self, problem: Problem) -> MethodPlan | None:
        run, refined, is_inner = problem.run, problem.answer, problem.exact_seconds is not None
        if (
            problem.has_converged
            or run.stopped
            or run.options.timed
            or is_inner
            or not problem.once(_FirstRun).gave_way
        ):
            return None
        if not _can_refine(problem) or (rounds := _last_rounds(problem)) <= _first_rounds(problem):
            return None
        from raybp.methods.join_graph.base import better

        plan = _plan(problem, rounds)
        return replace(plan, run=lambda: better(run, plan.run(), refined)) if refined else plan


class _FirstRun:
    """What the first propagation leaves for the last."""

    def __init__(self, problem: Problem) -> None:
        self.gave_way = True  # If it came to its own end, more rounds would change nothing.


def _can_refine(problem: Problem) -> bool:
    if problem.source.in_parts or not problem.may_approximate or problem.task is Task.FACTORS:
        return False
    from raybp.methods.join_graph.base import AnytimeMethod
    from raybp.methods.junction_tree.search import Search
    from raybp.methods.rewrites.kinds import expand_kinds

    tables = problem.once(expand_kinds) if problem.has(expand_kinds) else problem
    searched = not isinstance(tables, str) and tables.has(Search)
    return searched and not AnytimeMethod().objection(problem.options)


def _first_rounds(problem: Problem) -> int:
    """Return the rounds after which a run that has not converged gives way."""
    least, seconds = tuning.FIRST_MAX_SUM if problem.task is Task.MAP else tuning.FIRST_SUM_PRODUCT
    if problem.task is Task.MAP and problem.options.timed:
        seconds = 0.0
    elif sum(g.scopes.size for g in problem.model.groups if g.arity > 1) >= tuning.MANY_MESSAGES:
        # These rounds skip what has settled, and cost little.
        least = max(least, sum(patience for *_, patience in tuning.LARGE_LADDER))
    return _rounds(problem, least, seconds)


def _last_rounds(problem: Problem) -> int:
    """Sum-product gets all its rounds. Max-sum seldom converges late, and local search has already done better."""
    return _rounds(problem, *tuning.LAST_MAX_SUM) if problem.task is Task.MAP else problem.options.max_rounds


def _rounds(problem: Problem, least: int, seconds: float) -> int:
    model = problem.model
    cost = (
        tuning.UNSETTLED_SECONDS_PER_END * model.end_count
        + tuning.UNSETTLED_SECONDS_PER_ENTRY * model.entry_count
    )
    if problem.task is Task.MAP:
        # Each update of `residual` recomputes all its neighbours, and max-sum takes an exponential for each state.
        degrees = np.bincount(model.scopes[1])
        cost *= max(1.0, float(np.minimum(degrees, 64) @ degrees) / (5 * model.end_count + 1))
        cost *= model.state_count / max(model.variable_count, 1)
    return min(problem.options.max_rounds, max(least, int(seconds / (cost + 1e-9))))


def _plan(problem: Problem, rounds: int) -> MethodPlan:
    own = problem.asking()
    own.options = replace(problem.options, max_rounds=rounds)
    return Loopy().plan(own)


def _propagate(problem: Problem, propagate: Callable[[], Solution]) -> Solution:
    """Leave most of a time limit to the next method. A run that is stopped or late still gets a moment."""
    run = problem.run
    if not (run.stopped or problem.options.timed):
        solution = propagate()
        gave_up = solution.stats.diagnosis == "oscillating" and solution.stats.rounds < _first_rounds(problem)
        problem.once(_FirstRun).gave_way = not gave_up
        return replace(solution, advice="More time may improve it: give a time limit.")
    with approximating(run) as budget:
        left = budget.left
        shares = (
            tuning.FIRST_SHARE * left,
            min(tuning.FIRST_SECONDS, left / 2),
            min(tuning.GRACE_SECONDS, left),
        )
        with run.within(max(shares)):
            return propagate()
