"""Exact answers by passing messages on a tree: a junction tree, a bucket tree or the factor graph itself."""

import heapq
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Floats, Ints, row_of_each, spans, starts_of
from raybp.errors import Contradiction
from raybp.limits import check_limits
from raybp.methods.base import Problem, Solution, all_probabilities
from raybp.methods.junction_tree.kept import kept_for_model
from raybp.methods.junction_tree.kernels.collect_distribute import COLLECT, COLLECT_DISTRIBUTE, DATAFLOW
from raybp.methods.junction_tree.part import TreePart, tree_part
from raybp.methods.junction_tree.plan import TreePlan
from raybp.methods.junction_tree.shard import Choices, PassResult, PassSettings, TreeShard
from raybp.request.tasks import Task
from raybp.results.table_groups import TableGroup
from raybp.runtime.runner import Report
from raybp.runtime.shard import command

_BYTES_PER_CANDIDATE, _BYTES_PER_RESULT = 250, 1000
_REDUCTIONS = {Task.MAP: "max", Task.K_BEST: "max", Task.MARGINAL_MAP: "mixed"}


def pass_settings(problem: Problem, plan: TreePlan) -> PassSettings:
    dataflow = plan.distributes and problem.options.schedule == "dataflow"
    schedule = DATAFLOW if dataflow else COLLECT_DISTRIBUTE if plan.distributes else COLLECT
    wanted = problem.request.ids if problem.task is Task.MARGINALS and plan.distributes else NO_IDS
    reduction = _REDUCTIONS.get(problem.task, "sum")
    return PassSettings(schedule, reduction, wanted, problem.run.observer.records_messages)


def load_tree(problem: Problem, plan: TreePlan) -> None:
    run = problem.run
    if run.options.actor_per_node:
        node = "clique" if plan.layout.origins is None else "variable and factor"
        run.shards.check_room_for_actors(plan.shards, node)

    def make_parts() -> list[TreePart]:
        threads = run.shards.threads(plan.shards * plan.copies)
        part = partial(tree_part, plan.model, plan.layout, plan.owners)
        parts = [part(shard, plan.requested, plan.frees_messages, threads) for shard in range(plan.shards)]
        return parts * plan.copies

    def parts() -> list[TreePart]:
        if run.shards.placement:
            return make_parts()
        return kept_for_model(plan.model, "parts", (plan.key, plan.threads), make_parts)

    run.load(plan.key, TreeShard, parts, plan.model)
    run.observer.label = partial(plan.layout.label, plan.model)


def requested_tables(problem: Problem, plan: TreePlan, values: Sequence[Floats]) -> list[TableGroup]:
    """Return a group for each table that the plan was asked for, given their entries."""
    asked, sizes = problem.request.ids, plan.model.cardinalities
    is_named = problem.task is Task.FACTORS and asked is not None
    ids: Any = asked if is_named else np.arange(len(values), dtype=np.int32)
    return [
        TableGroup(ids[i : i + 1], scope[None], values[i].reshape(1, *sizes[scope].tolist()))
        for i, (_, scope) in enumerate(plan.requested)
    ]


def trace_pass(problem: Problem, log_total: float, schedule: str, number: int = 1) -> None:
    """Add the row of an exact pass to the trace."""
    if not problem.run.trace:
        return
    energy = None if problem.task in _REDUCTIONS else -log_total - problem.log_constant
    fields = {"residual": 0.0, "free_energy": energy, "schedule": schedule, "damping": 0.0}
    problem.run.trace_round((), round=float(number), updates=problem.run.updates, **fields)


def solve_on_tree(problem: Problem, plan: TreePlan) -> Solution:
    """Collect, then distribute or choose states, as the task needs."""
    load_tree(problem, plan)
    task, settings = problem.task, pass_settings(problem, plan)
    results = _pass_messages(problem, plan, settings)
    log_total = sum(result.log_total for result in results) + problem.query.log_constant
    if log_total == -np.inf:
        raise Contradiction
    requested = {index: values for result in results for index, values in result.requested.items()}
    probabilities = states = None
    if task is Task.MARGINALS:
        pieces = [(result.variables, result.probabilities) for result in results]
        own = pieces if plan.distributes else [(plan.requested[0][1], requested[0])]
        probabilities = all_probabilities(plan.model, problem.query, own)
    elif task is Task.K_BEST:
        states = _k_best(problem)
    elif task in (Task.MAP, Task.MARGINAL_MAP, Task.SAMPLES):
        states = _draw(problem)
    name = "dataflow" if settings.schedule == DATAFLOW else "collect-distribute"
    trace_pass(problem, log_total, name)
    tables = requested_tables(problem, plan, [requested[index] for index in sorted(requested)])
    stats = problem.run.stats(plan.method, name, rounds=1)
    scored = task is Task.MARGINAL_MAP
    return Solution(log_total, stats, True, True, probabilities, states, tables, scored=scored)


def _pass_messages(problem: Problem, plan: TreePlan, settings: PassSettings) -> list[PassResult]:
    run, interrupted = problem.run, False

    def observe(reports: list[Report]) -> bool:
        nonlocal interrupted
        updates = sum(each.status.updates for each in reports)
        work = sum(each.status.work for each in reports)
        over = run.report_progress(plan.method, updates, fraction=min(work / plan.work, 0.99))
        interrupted |= over and (run.stopped or work < plan.work)
        return interrupted

    results = run.call(command(TreeShard.pass_messages, problem.query, settings), observe)
    if interrupted:
        raise run.unfinished()
    run.report_progress(plan.method, run.updates, 1.0, fraction=1.0)
    return results


def _draw(problem: Problem) -> Ints:
    """Return (count, variables) states: the best ones after max-sum, and random ones after sum-product."""
    count = problem.request.count
    states = np.empty((problem.model.variable_count, count), np.int32)
    for first in range(0, count, tuning.SAMPLES_PER_STEP):
        rows = range(first, min(first + tuning.SAMPLES_PER_STEP, count))
        _choose(problem, rows, (NO_IDS, NO_IDS), states[:, first : rows.stop])
    return states.T


def _choose(problem: Problem, rows: range, forced: tuple[Ints, Ints], states: Ints) -> list[Choices]:
    """Fill (variables, rows) states, from the roots down. A variable that was summed out or pruned has state 0."""
    run, query, lists = problem.run, problem.query, problem.task is Task.K_BEST

    def observe(_: object) -> bool:
        if problem.request.count > 1:
            run.check_time(f"{problem.request.count:,} assignments were found")
        return False

    shards = run.call(command(TreeShard.choose, rows, problem.request.seed, forced, lists), observe)
    observe(None)
    states[:] = 0
    states[query.fixed], states[forced[0]] = query.states[:, None], forced[1][:, None]
    for choices in shards:
        states[choices.variables] = choices.states
    return shards


def _k_best(problem: Problem) -> Ints:
    """Return up to the request's count of assignments, best first.

    Variables are chosen in one fixed order. Any other assignment first leaves a known one at some
    variable, and the best that does so falls short by exactly that state's regret.
    """
    cardinalities, count, found = problem.model.cardinalities, problem.request.count, list[Ints]()
    tiebreak = itertools.count()
    # (shortfall, tiebreak, the known assignment, its variables in order, where this leaves it, the new state)
    frontier: list[tuple[float, int, Ints, Ints, int, int]] = [(0.0, 0, NO_IDS, NO_IDS, -1, 0)]
    while frontier and len(found) < count:
        shortfall, _, known, order, position, state = heapq.heappop(frontier)
        prefix = order[: position + 1]
        kept = known[prefix]
        kept[position:] = state
        states = np.empty(cardinalities.size, np.int32)
        shards = _choose(problem, range(1), (prefix, kept), states[:, None])
        found.append(states)
        later, regrets = _in_order(cardinalities, shards)
        order, starts = np.concatenate([prefix, later]), starts_of(cardinalities[later])
        regrets[starts[:-1] + states[later]] = np.inf
        places = row_of_each(starts)
        for entry in np.argsort(regrets, kind="stable")[: count - len(found)].tolist():
            if regrets[entry] < np.inf:
                place = int(places[entry])
                step = (prefix.size + place, int(entry - starts[place]))
                heapq.heappush(frontier, (shortfall + regrets[entry], next(tiebreak), states, order, *step))
        per_result = 16 * cardinalities.size + _BYTES_PER_RESULT
        size = _BYTES_PER_CANDIDATE * len(frontier) + per_result * len(found)
        check_limits(f"Listing the {count:,} best assignments", size, remedy="Ask for fewer.")
        if len(frontier) > 4 * count:
            frontier = heapq.nsmallest(count, frontier)
    return np.array(found)


def _in_order(cardinalities: Ints, shards: list[Choices]) -> tuple[Ints, Floats]:
    variables = np.concatenate([each.variables for each in shards])
    order = np.argsort(np.concatenate([each.ranks for each in shards]), kind="stable")
    sizes = cardinalities[variables]
    regrets = -np.concatenate([each.log_regrets for each in shards])
    return variables[order], regrets[spans(starts_of(sizes)[order], sizes[order])]
