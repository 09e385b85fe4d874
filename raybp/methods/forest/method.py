"""Belief propagation on a large factor graph without loops, where one pass each way is exact."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp import tuning
from raybp.errors import Contradiction
from raybp.limits import LEEWAY, exceeded_limit
from raybp.methods.base import Cases, CaseSolutions, Method, MethodPlan, Problem, Solution, only_of
from raybp.request.tasks import Task
from raybp.runtime.options import Options
from raybp.runtime.runner import Report
from raybp.runtime.shard import command

if TYPE_CHECKING:
    from raybp.methods.forest.layout import ForestLayout


_MOST_BYTES = 16 * 2**32  # Past this, a place among the weights might not fit in 32 bits.


class LargeForest(Method):
    """Runs on one shard, since sending a forest's tables elsewhere takes longer than using them.

    The junction tree takes small forests, other tasks, and options that are about its messages.
    """

    tasks = frozenset({Task.MARGINALS, Task.LOG_Z, Task.MAP, Task.FACTORS})

    def objection(self, options: Options) -> str | None:
        if options.schedule not in (None, "collect-distribute") or options.order is not None:
            return "It has its own order."
        return "It keeps no messages." if options.actor_per_node or options.trace == "messages" else None

    def suits(self, problem: Problem) -> bool:
        model, count = problem.model, problem.model.variable_count
        if count < tuning.LARGE_FOREST or model.end_count >= count + model.factor_count:
            return False
        # Several workers cut a tree among them, while that is quick or a schedule says how they are to send.
        if problem.run.shards.workers > 1 and (problem.options.schedule or count < tuning.FOREST_KEPT_WHOLE):
            return False
        size = model.end_count * tuning.FOREST_BYTES_PER_END
        seconds = model.end_count * tuning.FOREST_SECONDS_PER_END
        return not exceeded_limit("Planning", size, seconds) and _layout(problem) is not None

    def plan(self, problem: Problem) -> MethodPlan | None:
        layout = _layout(problem)  # Writing kinds as tables may have changed it.
        if not layout or (fields := _describe(problem, layout))["memory"] > _MOST_BYTES:
            return None

        def solve() -> Solution:
            return problem.restore(problem.run.attempt(partial(_solve, problem, layout, fields["seconds"])))

        return MethodPlan(
            solve, fields.copy, exceeded_limit("The exact plan", fields["memory"], fields["seconds"])
        )

    def answer_cases(self, problem: Problem, cases: Cases) -> CaseSolutions | None:
        from raybp.methods.junction_tree.method import JunctionTreeMethod

        return (
            JunctionTreeMethod().answer_cases(problem, cases) if _is_worth_pruning(problem, cases) else None
        )


def _is_worth_pruning(problem: Problem, cases: Cases) -> bool:
    """Whether the cases are many, and need few variables: of the rest, some are barren and some cut off by evidence."""
    from raybp.graph.incidence import Incidence
    from raybp.graph.relevance import relevant_subgraph

    model, ids, count = problem.model, problem.request.ids, problem.model.variable_count
    if cases.size * tuning.VARIABLES_PER_CASE < count:
        return False
    few = tuning.BUCKETS_PER_FOREST_QUERY + tuning.NEEDED_SHARE_FOR_BUCKETS * count
    if count < few or ids is None:
        return count < few
    observed = cases.variables[cases.states[cases.best_observed()] >= 0]
    seeds = np.concatenate([ids, cases.weighted, observed])
    # The search passes no variable that already has a distance.
    distances = np.where(relevant_subgraph(model, problem.query, seeds).variables, -1, 0).astype(np.int32)
    distances[cases.variables[(cases.states >= 0).all(axis=0)]] = 0
    return Incidence.of(model).reach(ids, distances, np.empty(count, np.int32)).size < few


def _layout(problem: Problem) -> "ForestLayout | None":
    def make() -> "ForestLayout | None":
        from raybp.methods.forest.layout import lay_out

        return lay_out(problem.model, problem.run.shards.threads(1))

    return problem.run.cache.get("large forest", problem.source.structure, make)


def _describe(problem: Problem, layout: "ForestLayout") -> dict[str, Any]:
    """Return the fields of a Plan."""
    from raybp.methods.forest.layout import without_blocks

    model, task, ids = problem.model, problem.task, problem.request.ids
    passes, states = 3 if task in (Task.MARGINALS, Task.FACTORS) else 1, float(model.state_count)
    leaves = without_blocks(layout.forest, model.groups, problem.query, task)
    unused = float(model.cardinalities[leaves].sum(dtype=np.int64))
    shared = largest = beliefs = 0.0
    for group in model.groups:
        entries = group.values[0].size
        if group.arity > 1:  # A shared table is kept once for each axis that leads to a parent.
            room = max((entries // size + 3) * (size + 3) for size in group.shape)
            shared, largest = shared + room * min(group.arity, len(group)) * group.shared, max(largest, room)
        if task is Task.FACTORS:
            beliefs += (entries + group.arity) * (
                len(group) if ids is None else np.isin(group.ids, ids).sum()
            )
    tables = shared + largest * (1.25 * layout.threads + 1) + 1.5 * beliefs
    work = model.entry_count * passes
    return {
        "method": "bp",
        "exact": True,
        "width": max([1, *(group.arity for group in model.groups)]) - 1,
        "nodes": model.variable_count + model.factor_count,
        "entries": states + model.entry_count,
        "shards": 1,
        # Each number may need an exponent beside it, and the model has its own copy of each table.
        "memory": 16 * (states - unused + 3 * model.variable_count + tables)
        + 8 * states * (task is Task.MARGINALS and leaves.size > 0)
        + sum(group.values.nbytes for group in model.groups)
        + tuning.FOREST_BYTES_PER_END * (model.variable_count + model.end_count),
        "work": work,
        "seconds": work * tuning.TREE_SECONDS_PER_WORK + model.end_count * tuning.FOREST_SECONDS_PER_END,
        "slices": 1,
    }


def _solve(problem: Problem, layout: "ForestLayout", seconds: float) -> Solution:
    from raybp.methods.forest.shard import ForestPart, ForestShard

    run, model, query = problem.run, problem.model, problem.query
    task, ids = problem.task, problem.request.ids
    steps, interrupted = layout.step_count * (1 if task is Task.LOG_Z else 2), False

    def observe(reports: list[Report]) -> bool:
        nonlocal interrupted
        done = reports[0].status.work / steps
        if run.report_progress("bp", reports[0].status.updates, fraction=min(done, 0.99)):
            # A moment's overrun is shorter than any approximate method would take.
            interrupted |= run.stopped or (done < 1 and (1 - done) * seconds - run.seconds_left > LEEWAY / 2)
        return interrupted

    part = ForestPart(layout, model.cardinalities, model.groups, model.table_of is not None)
    run.load(layout, ForestShard, lambda: [part], model)
    factors = ids if task is Task.FACTORS else None
    ((log_total, probabilities, states, tables, scored),) = run.call(
        command(ForestShard.pass_messages, query, task, factors), observe
    )
    if interrupted:
        raise run.unfinished()
    run.report_progress("bp", run.updates, 1.0, fraction=1.0)
    log_total += query.log_constant
    if log_total == -np.inf:
        raise Contradiction
    if probabilities is not None and ids is not None and ids.size < model.variable_count:
        constant = np.flatnonzero(model.cardinalities == 1)
        probabilities = only_of(model, probabilities, np.concatenate([ids, query.fixed, constant]))
    energy = None if task is Task.MAP else -log_total - problem.log_constant
    fields = {"residual": 0.0, "free_energy": energy, "schedule": "collect-distribute", "damping": 0.0}
    run.trace_round((), round=1.0, updates=run.updates, **fields)
    stats = run.stats("bp", "collect-distribute", rounds=1)
    found = probabilities, None if states is None else states[None], list(tables)
    return Solution(log_total, stats, True, True, *found, scored=scored)
