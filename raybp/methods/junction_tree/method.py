"""The exact methods: a junction tree, variable elimination, and one pass each way on a forest."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp import results, tuning
from raybp.arrays import Ints
from raybp.errors import TooLargeError
from raybp.limits import exceeded_limit
from raybp.methods.base import (
    APPROXIMABLE,
    Cases,
    CaseSolutions,
    Method,
    MethodPlan,
    Problem,
    Solution,
    answer_width,
)
from raybp.methods.junction_tree import buckets
from raybp.methods.junction_tree.bucket_shard import TASKS
from raybp.methods.junction_tree.plan import NO_TREE, TreePlan, TreePlanner, exact_seconds
from raybp.model import Name
from raybp.request.tasks import Task
from raybp.runtime.options import Options
from raybp.schedules import TREE_SCHEDULES


class JunctionTreeMethod(Method):
    """Takes a greedy tree if that is quick, and otherwise searches for a better one."""

    tasks = frozenset(Task)

    def objection(self, options: Options) -> str | None:
        if options.loopy_schedule is None:
            return None
        return f"method={options.method!r} takes the schedule {' or '.join(TREE_SCHEDULES)}. Others need method='bp'."

    def plan(self, problem: Problem) -> MethodPlan:
        # Buckets plan a query by answering it, and a plan describes a tree in any case.
        if problem.run.only_plans and not (plan := self._plan_tree(problem)).infeasible:
            return plan
        if _suits_buckets(problem) and (run := buckets.answered_query(problem)):
            return MethodPlan(run, lambda: self._plan_tree(problem).describe())
        return self._plan_tree(problem)

    def _plan_tree(self, problem: Problem) -> MethodPlan:
        run, task = problem.run, problem.task
        if reason := _too_large_to_plan(problem):
            return _plan(problem, None, reason, None)
        tree = TreePlanner(problem).plan()
        reason = tree.infeasible_reason(run.shards.memory_limit, exact_seconds(problem)) if tree else NO_TREE
        quick = tree and not reason and tree.seconds < tuning.QUICK_SECONDS
        good = quick or (tree and tree.layout.origins is not None)  # A forest cannot be improved on.
        if not good and problem.options.order is None and task is not Task.CLIQUES:
            from raybp.methods.junction_tree.search import Search, is_worth_searching

            if is_worth_searching(problem):
                search = problem.once(Search)
                stopped = run.stopped and problem.may_approximate
                reason = "Planning was stopped." if stopped else search.found.infeasible
                return _plan(problem, search.found.tree, reason, search.solve_exactly)

        def solve() -> Solution:
            from raybp.methods.junction_tree.passes import solve_on_tree

            assert tree is not None
            return problem.restore(run.attempt(partial(solve_on_tree, problem, tree)))

        return _plan(problem, tree, reason, solve)

    def answer_cases(self, problem: Problem, cases: Cases) -> CaseSolutions | None:
        shard, task, ids = buckets.local_shard(problem), problem.task, problem.request.ids
        width = answer_width(problem.model, task, ids) if task is Task.JOINT else 0
        # The kernel cannot pause within a case.
        if shard is None or width > tuning.MOST_JOINT_ENTRIES_PER_CASE:
            return None
        return problem.run.attempt(partial(buckets.solve_cases, problem, shard.part, cases))


class VariableElimination(JunctionTreeMethod):
    """Runs once towards each of a few variables. For more, it passes back down its tree."""

    def objection(self, options: Options) -> str | None:
        if options.schedule == "dataflow":
            return "Elimination sends towards the query only, so it has no dataflow schedule."
        return super().objection(options)

    def plan(self, problem: Problem) -> MethodPlan:
        ids = problem.request.ids
        if problem.task is not Task.MARGINALS or ids is None or not 1 < ids.size <= tuning.MOST_ELIMINATIONS:
            return super().plan(problem)
        plans = [JunctionTreeMethod.plan(self, problem.asking(ids=one)) for one in ids.reshape(-1, 1)]

        def solve() -> Solution:
            solutions = [plan.run() for plan in plans]
            found = [each.probabilities for each in solutions if each.probabilities is not None]
            return replace(solutions[-1], probabilities=np.maximum.reduce(found))

        def describe() -> dict[str, Any]:
            trees = [plan.describe() for plan in plans]
            if not all(trees):
                return {}
            totals = {name: sum(tree[name] for tree in trees) for name in ("work", "seconds")}
            return max(trees, key=lambda tree: tree["memory"]) | totals

        return replace(max(plans, key=lambda plan: plan.infeasible is not None), run=solve, describe=describe)


class Forest(JunctionTreeMethod):
    """Belief propagation on a factor graph without loops, where one pass each way is exact."""

    def objection(self, options: Options) -> str | None:
        return "It needs no order." if options.order is not None else super().objection(options)

    def suits(self, problem: Problem) -> bool:
        return TreePlanner(problem).forest is not None


def junction_tree(problem: Problem) -> "results.JunctionTree":
    """Return the junction tree of the whole model, by name."""
    layout = TreePlanner(problem).full_tree
    if layout is None:
        raise TooLargeError(NO_TREE)

    def names(ids: Ints) -> tuple[Name, ...]:
        return tuple(map(problem.model.names.variable, ids.tolist()))

    children = np.flatnonzero(layout.parents >= 0).tolist()
    return results.JunctionTree(
        [names(layout.scope(node)) for node in range(layout.node_count)],
        [(child, int(layout.parents[child])) for child in children],
        [names(layout.separator(child)) for child in children],
        layout.factor_nodes.tolist(),
        layout.node_sizes.tolist(),
    )


def _suits_buckets(problem: Problem) -> bool:
    """Whether to try a tree that a kernel plans for this query alone."""
    task, options = problem.task, problem.options
    # Actors and a named schedule say how a whole tree is to be run.
    if task not in TASKS or problem.run.shards.placement or options.schedule:
        return False
    if problem.request.ids is not None:
        return True
    # Where nothing is pruned, a tree that keeps its messages for the next query is quicker, unless it is small.
    model = problem.model
    prunes = task is Task.LOG_Z and model.table_of is not None
    return options.method != "bp" and (prunes or model.entry_count <= tuning.SMALL_MODEL_ENTRIES)


def _too_large_to_plan(problem: Problem) -> str | None:
    ends = problem.model.end_count + problem.model.variable_count
    size = tuning.PLANNING_BYTES_PER_END * ends
    seconds = tuning.PLANNING_SECONDS_PER_END * ends
    return exceeded_limit("An exact method", size * (size > tuning.UNNOTICED_BYTES), seconds)


def _plan(problem: Problem, tree: TreePlan | None, infeasible: str | None, solve: Any) -> MethodPlan:
    approximable = problem.task in APPROXIMABLE
    other = (
        "use method='auto' or 'bp' for an approximate answer" if approximable else "ask about fewer variables"
    )
    if problem.task is Task.MARGINAL_MAP:
        other = "use method='auto', with no schedule, for an approximate answer"
    remedy = f"Raise the limit, observe more variables, or {other}."
    count = problem.request.count
    if problem.task is Task.SAMPLES and not infeasible:
        infeasible = exceeded_limit(
            f"Drawing {count:,} samples", 12 * count * (problem.model.variable_count + 10)
        )
        remedy = "Draw fewer at a time."
    return MethodPlan(solve, tree.describe if tree else dict, infeasible, remedy)
