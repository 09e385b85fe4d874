"""Exact answers by passing messages on a tree: a junction tree, a bucket tree or the factor graph itself."""

import heapq
import itertools
from functools import partial

import numpy as np

from raybp.arrays import NO_IDS, Floats, Ints, row_of_each, spans, starts_of
from raybp.errors import RunError
from raybp.methods.junction_tree.kernels import collect_distribute as tree
from raybp.methods.junction_tree.part import TreePart, tree_part
from raybp.methods.junction_tree.plan import TreePlan
from raybp.methods.junction_tree.shard import Choices, PassResult, PassSettings
from raybp.methods.tasks import Answer, Task, all_probabilities
from raybp.model.query import Query
from raybp.runtime.run import Run
from raybp.runtime.runner import Report

_REDUCTIONS = {"map": "max", "k_best": "max", "marginal_map": "mixed"}


class Unfinished(RunError):
    """An exact method was stopped, and has nothing to show."""

    @classmethod
    def of(cls, run: Run) -> "Unfinished":
        cause = "The callback stopped the run" if run.stopped else "The time limit passed"
        return cls(f"{cause} before the exact method had an answer.")


def pass_settings(run: Run, plan: TreePlan, task: Task) -> PassSettings:
    dataflow = plan.distributes and run.options.schedule == "dataflow"
    schedule = tree.DATAFLOW if dataflow else tree.COLLECT_DISTRIBUTE if plan.distributes else tree.COLLECT
    wanted = task.ids if task.kind == "marginals" and plan.distributes else NO_IDS
    return PassSettings(schedule, _REDUCTIONS.get(task.kind, "sum"), wanted, run.records_messages)


def load_tree(run: Run, plan: TreePlan, copies: int = 1) -> None:
    session = run.session
    if run.options.actor_per_node:
        session.check_room_for_actors(
            plan.shards, "clique" if plan.layout.origins is None else "variable and factor"
        )

    def make_parts() -> list[TreePart]:
        threads = session.threads(plan.shards * copies)
        part = partial(tree_part, plan.model, plan.layout, plan.owners)
        return [
            part(shard, plan.extras, plan.frees_messages, threads) for shard in range(plan.shards)
        ] * copies

    session.load(plan.key, make_parts)
    run.label = partial(plan.layout.label, run.model)


def solve_exactly(run: Run, plan: TreePlan, query: Query, task: Task) -> Answer:
    load_tree(run, plan)
    settings = pass_settings(run, plan, task)
    results = _pass_messages(run, plan, query, settings)
    log_total = sum(result.log_total for result in results) + query.log_constant
    if log_total == -np.inf:
        raise query.impossible(plan.model)

    extras = {index: values for result in results for index, values in result.extras.items()}
    shape_of = plan.model.cardinalities
    tables = [(scope, extras[i].reshape(shape_of[scope])) for i, (_, scope) in enumerate(plan.extras)]
    probabilities = states = None
    if task.kind == "marginals":
        pieces = (
            [(result.variables, result.probabilities) for result in results] if plan.distributes else tables
        )
        probabilities = all_probabilities(plan.model, query, pieces)
    elif task.kind == "k_best":
        states = _k_best(run, plan.model.cardinalities, query, task.count)
    elif task.kind in ("map", "marginal_map", "samples"):
        seed = run.options.seed if task.seed is None else task.seed
        states = _choose(run, query, task.count, seed, (NO_IDS, NO_IDS), regrets=False)[0]
    name = "dataflow" if settings.schedule == tree.DATAFLOW else "collect-distribute"
    if run.trace:
        energy = None if task.kind in _REDUCTIONS else -log_total
        run.add_round(
            round=1.0, updates=run.updates, residual=0.0, free_energy=energy, schedule=name, damping=0.0
        )
    return Answer(
        log_total, True, True, run.stats(plan.method, name, rounds=1), probabilities, states, tables
    )


def _pass_messages(run: Run, plan: TreePlan, query: Query, settings: PassSettings) -> list[PassResult]:
    interrupted = False

    def observe(reports: list[Report]) -> bool:
        nonlocal interrupted
        updates, work = (
            sum(each.status.updates for each in reports),
            sum(each.status.work for each in reports),
        )
        interrupted |= run.tell(plan.method, 0.0, updates, None, min(work / plan.work, 0.99))
        return interrupted

    results = run.command("pass_messages", query, settings, observe=observe)
    if interrupted:
        raise Unfinished.of(run)
    run.tell(plan.method, 1.0, run.updates, None, 1.0)
    return results


def _choose(
    run: Run, query: Query, rows: int, seed: int, forced: tuple[Ints, Ints], regrets: bool
) -> tuple[Ints, list[Choices]]:
    """Return (rows, variables) states. A variable that was summed out or pruned has state 0."""
    shards: list[Choices] = run.command("choose", rows, int(seed), forced, regrets)
    states = np.zeros((run.model.variable_count, rows), np.int32)
    states[query.fixed], states[forced[0]] = query.states[:, None], forced[1][:, None]
    for choices in shards:
        states[choices.variables] = choices.states
    return states.T, shards


def _k_best(run: Run, cardinalities: Ints, query: Query, count: int) -> Ints:
    """Return up to `count` assignments, best first.

    Variables are chosen in one fixed order. Any other assignment first leaves a known one at some
    variable, and the best that does so falls short by exactly that state's regret.
    """
    found: list[Ints] = []
    tiebreak = itertools.count()
    # (shortfall, tiebreak, the known assignment, its variables in order, where this leaves it, the new state)
    frontier: list[tuple[float, int, Ints, Ints, int, int]] = [(0.0, 0, NO_IDS, NO_IDS, -1, 0)]
    while frontier and len(found) < count:
        shortfall, _, known, order, position, state = heapq.heappop(frontier)
        prefix = order[: position + 1]
        kept = known[prefix]
        kept[position:] = state
        (states,), shards = _choose(run, query, 1, 0, (prefix, kept), regrets=True)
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
        if len(frontier) > 4 * count:
            frontier = heapq.nsmallest(count, frontier)
    return np.array(found)


def _in_order(cardinalities: Ints, shards: list[Choices]) -> tuple[Ints, Floats]:
    variables = np.concatenate([each.variables for each in shards])
    order = np.argsort(np.concatenate([each.ranks for each in shards]), kind="stable")
    sizes = cardinalities[variables]
    regrets = -np.concatenate([each.log_regrets for each in shards])
    return variables[order], regrets[spans(starts_of(sizes)[order], sizes[order])]
