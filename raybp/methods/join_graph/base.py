"""What the two methods behind method="join-graph" share. Both go on from the search for an exact tree."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raybp import tuning
from raybp.arrays import Ints
from raybp.display import duration_text
from raybp.limits import exceeded_limit
from raybp.methods.base import Method, MethodPlan, NoAnswer, Problem, Solution
from raybp.methods.join_graph.mini_buckets import sweep_order
from raybp.methods.junction_tree.search import Search, setup_costs
from raybp.request.tasks import Task
from raybp.runtime.budget import Budget, approximating
from raybp.runtime.options import Options
from raybp.runtime.run import Run
from raybp.schedules import name_of

_SCHEDULES = ("sequential", "synchronous", "random", "residual", "active-set")


class AnytimeMethod(Method):
    """Works on the simplified model, and improves its answer and its bound for as long as the budget lasts."""

    title: str

    def objection(self, options: Options) -> str | None:
        named = options.method != "auto"
        for name in ("order", "warm_start", "actor_per_node", *["checkpoint"] * named):
            if getattr(options, name) is not None and getattr(options, name) is not False:
                return f"method='join-graph' does not take {name}: its graph is rebuilt as clusters grow."
        if named and options.trace == "messages":
            return "method='join-graph' does not trace messages. Use trace=True, or method='bp'."
        schedule = options.schedule
        needs_factor_graph = schedule and name_of(schedule) in ("splash", "spanning-tree", "asynchronous")
        if isinstance(schedule, str) or needs_factor_graph:
            return f"method='join-graph' takes the schedule {', '.join(_SCHEDULES)} or one of your own."
        return None if options.tolerance or named else "tolerance=0 asks for rounds of plain propagation."

    def plan(self, problem: Problem) -> MethodPlan | None:
        if problem.options.method == "auto" and not problem.has(Search):
            return None
        if not problem.has(Search) and (reason := _too_large(problem)):
            return MethodPlan.refusal(reason, "Raise any limit, or use method='bp'.")
        search, run, answer = problem.once(Search), problem.run, problem.answer
        most = _most_seconds(problem)
        with approximating(run, most) as budget:
            allowed = budget.left
        if answer and not search.slices and self.least_seconds(search.problem) > allowed:
            return None
        is_long = most == math.inf and problem.task is not Task.MAP  # A search for MAP may well end early.
        thorough = allowed > tuning.CHEAP_SECONDS and (budget.timed or is_long)
        order = search.order_for_buckets() if thorough else search.found.order
        order = sweep_order(search.problem.model) if order is None else order
        try:
            memory, work, improve = self.start(search, order)
        except NoAnswer:  # The run ended meanwhile, with an answer in hand.
            return None

        def describe() -> dict[str, Any]:
            costs = {"memory": memory, "work": work, "seconds": None, "shards": problem.run.shards.workers}
            note = "Memory and work are those of the start: they grow within the limits."
            tree = search.found.tree.describe() if search.found.tree else {}
            return tree | costs | {"method": "join-graph", "exact": False, "slices": 1, "note": note}

        def solve() -> Solution:
            if run.observer.records_messages:
                run.warn_once("The messages of a join graph are not traced. Those of method='bp' are.")
            with approximating(run, most) as budget:
                solution = improve(budget)
            solution = better(run, answer, solution) if answer else solution
            more = " Give a time limit to spend more." * (not budget.timed and not run.stopped)
            if search.found.infeasible and search.found.exact_seconds < tuning.WORTH_MENTIONING:
                more = f" A time limit of {duration_text(max(2 * search.found.exact_seconds, 1))} should make it exact."
            return replace(solution, advice=(solution.advice + more).strip())

        reason = exceeded_limit(self.title, memory)
        if reason and problem.options.method == "auto":
            return None  # Propagation has answered, or has said what it lacks.
        return MethodPlan(solve, describe, reason, "Raise the limit, or use method='bp'.")

    def least_seconds(self, problem: Problem) -> float:
        """Return roughly what it costs to add anything to an answer that is in hand."""
        raise NotImplementedError

    def start(self, search: Search, order: Ints) -> tuple[float, float, Callable[[Budget], Solution]]:
        """Return the bytes per worker that the method starts with, its work in a round, and the method itself."""
        raise NotImplementedError


def _most_seconds(problem: Problem) -> float:
    """Return the most counted work that `auto` spends here without a time limit, if that is less than usual."""
    count, maximises = problem.model.variable_count, problem.task is Task.MAP
    is_large = count > tuning.MOST_VARIABLES_FOR_LONG_SEARCH
    if problem.has_converged:
        # Settled max-sum can be far from the best assignment, which the search of a small model often proves.
        return tuning.CHEAP_SECONDS * (2 if maximises and not is_large else 1)
    if maximises and is_large and problem.may_approximate:
        return max(tuning.BRIEF_SECONDS_PER_VARIABLE * count, tuning.CHEAP_SECONDS)
    return math.inf


def better(run: Run, plain: Solution, refined: Solution) -> Solution:
    """Return the better of the answers of plain propagation and of this method, with the bound of the latter."""
    best, sums, bound = refined, refined.states is None, refined.upper_bound
    unsettled = plain.converged and not refined.converged
    if not refined.exact and (unsettled if sums else plain.log_total > refined.log_total):
        log_total = min(plain.log_total, bound) if sums and bound is not None else plain.log_total
        best = replace(plain, log_total=log_total, upper_bound=bound, advice="More time may improve it.")
    stats = replace(best.stats, **run.totals)
    if not (sums or best.converged) and (plain.converged or refined.converged):
        # This assignment scores at least as high as that of messages that have settled.
        residual = min(plain.stats.residual, refined.stats.residual)
        return replace(best, converged=True, stats=replace(stats, residual=residual, diagnosis=None))
    return replace(best, stats=stats)


def _too_large(problem: Problem) -> str | None:
    model = problem.model
    if model.factor_count > tuning.MOST_FACTORS or model.entry_count > tuning.MOST_ENTRIES:
        return (
            f"A join graph takes up to {tuning.MOST_FACTORS:,} factors with {tuning.MOST_ENTRIES:.0e} entries in all, "
            f"but this model has {model.factor_count:,} with {model.entry_count:.2g}."
        )
    return exceeded_limit("Preparing a join graph", *setup_costs(problem))
