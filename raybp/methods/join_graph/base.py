"""What the two methods behind method="join-graph" share. Both go on from the search for an exact tree."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raybp import tuning
from raybp.arrays import Ints
from raybp.display import duration_text
from raybp.limits import exceeded_limit
from raybp.methods.base import Method, MethodPlan, Problem, Solution
from raybp.methods.join_graph.mini_buckets import sweep_order
from raybp.methods.junction_tree.search import Search, setup_costs
from raybp.runtime.budget import Budget, approximating
from raybp.runtime.options import Options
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
        search = problem.once(Search)
        order = sweep_order(search.problem.model) if search.found.order is None else search.found.order
        memory, work, improve = self.start(search, order)

        def describe() -> dict[str, Any]:
            costs = {"memory": memory, "work": work, "seconds": None, "shards": problem.run.shards.workers}
            note = "Memory and work are those of the start: they grow within the limits."
            tree = search.found.tree.describe() if search.found.tree else {}
            return tree | costs | {"method": "join-graph", "exact": False, "slices": 1, "note": note}

        def solve() -> Solution:
            run = problem.run
            if run.observer.records_messages:
                run.warn_once(
                    "This answer comes from a join graph, whose messages are not traced. Those of method='bp' are."
                )
            with approximating(run) as budget:
                solution = improve(budget)
            more = " Give a time limit to spend more." * (not budget.timed and not run.stopped)
            if search.found.infeasible and search.found.exact_seconds < tuning.WORTH_MENTIONING:
                more = f" A time limit of {duration_text(max(2 * search.found.exact_seconds, 1))} should make it exact."
            return replace(solution, advice=solution.advice + more)

        reason = exceeded_limit(self.title, memory)
        return MethodPlan(solve, describe, reason, "Raise the limit, or use method='bp'.")

    def start(self, search: Search, order: Ints) -> tuple[float, float, Callable[[Budget], Solution]]:
        """Return the bytes per worker that the method starts with, its work in a round, and the method itself."""
        raise NotImplementedError


def _too_large(problem: Problem) -> str | None:
    model = problem.model
    if model.factor_count > tuning.MOST_FACTORS or model.entry_count > tuning.MOST_ENTRIES:
        return (
            f"A join graph takes up to {tuning.MOST_FACTORS:,} factors with {tuning.MOST_ENTRIES:.0e} entries in all, "
            f"but this model has {model.factor_count:,} with {model.entry_count:.2g}."
        )
    return exceeded_limit("Preparing a join graph", *setup_costs(problem))
