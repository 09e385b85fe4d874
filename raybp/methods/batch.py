"""Marginals for many cases: on one tree in compiled code where that fits, and otherwise case by case."""

from dataclasses import dataclass

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, find_sorted, spans, starts_of
from raybp.errors import ImpossibleEvidenceError, RunError
from raybp.methods.junction_tree.passes import load_tree
from raybp.methods.junction_tree.plan import TreePlan
from raybp.methods.solver import Solver
from raybp.methods.tasks import Task, all_probabilities
from raybp.model.query import Query
from raybp.results.stats import Stats
from raybp.runtime.budget import is_timed
from raybp.runtime.run import Run


@dataclass(frozen=True)
class CaseAnswers:
    log_z: Floats  # -inf for a case that is impossible.
    table: Floats
    unconverged: np.ndarray
    exact: bool
    stats: Stats
    obstacle: str | None = None


def solve_cases(
    solver: Solver, run: Run, query: Query, variables: Ints, states: Ints, wanted: Ints
) -> CaseAnswers:
    """`states` has a row per case and a column per variable, negative for unknown. `wanted` is sorted."""
    found, fixed = find_sorted(query.fixed, variables)
    clashes = ((states[:, found] >= 0) & (states[:, found] != query.states[fixed])).any(axis=1)
    varying = run.model.cardinalities[variables] > 1
    varying[found] = False
    variables, states = variables[varying], states[:, varying]

    options, plan = run.options, None
    is_loopy = options.method == "join-graph" or (
        options.method == "bp" and (options.loopy_schedule is not None or solver.planner.forest is None)
    )
    if not (is_loopy or options.actor_per_node or options.trace):
        plan = solver.planner.plan_cases(query, np.union1d(variables, wanted).astype(np.int32))
    if plan is None or solver.obstacle(plan) or plan.seconds > tuning.CASE_SECONDS_WORTH_PLANNING:
        answers = _one_by_one(solver, run, query, variables, states, wanted)
    else:
        answers = _on_one_tree(run, plan, query, variables, states, wanted)
    answers.log_z[clashes] = -np.inf
    answers.table[answers.log_z == -np.inf] = 0.0
    return answers


def _stop_if_told(run: Run, method: str, done: int, count: int) -> None:
    if run.tell(method, 0.0, run.updates, None, done / count) and done < count:
        cause = "The callback stopped the run" if run.stopped else "The time limit passed"
        raise RunError(f"{cause} before all cases were answered.")


def _on_one_tree(
    run: Run, plan: TreePlan, query: Query, variables: Ints, states: Ints, wanted: Ints
) -> CaseAnswers:
    model, workers, count = run.model, run.session.workers, len(states)
    load_tree(run, plan, copies=workers)
    sizes, free = model.cardinalities[wanted], plan.layout.homes[wanted] >= 0
    table = np.tile(all_probabilities(model, query, [])[spans(model.state_starts[wanted], sizes)], (count, 1))
    log_z, columns = np.empty(count), spans(starts_of(sizes)[:-1][free], sizes[free])
    step = workers * max(1, int(tuning.CASE_SECONDS_PER_COMMAND / plan.seconds))
    for first in range(0, count, step):
        rows = slice(first, first + step)
        shares = [(share,) for share in np.array_split(np.ascontiguousarray(states[rows]), workers)]
        totals, marginals = zip(
            *run.command("answer_cases", query, variables, wanted[free], each=shares), strict=True
        )
        log_z[rows], table[rows, columns] = (
            np.concatenate(totals) + query.log_constant,
            np.concatenate(marginals),
        )
        _stop_if_told(run, plan.method, min(first + step, count), count)
    return CaseAnswers(
        log_z, table, np.zeros(count, np.bool_), True, run.stats(plan.method, "collect-distribute", rounds=1)
    )


def _one_by_one(
    solver: Solver, run: Run, query: Query, variables: Ints, states: Ints, wanted: Ints
) -> CaseAnswers:
    model, count = run.model, len(states)
    columns = spans(model.state_starts[wanted], model.cardinalities[wanted])
    log_z, table = np.full(count, -np.inf), np.zeros((count, columns.size))
    unconverged, exact, obstacle = np.zeros(count, np.bool_), True, None
    stats = run.stats(run.options.method, "collect-distribute")
    for case, row in enumerate(states):
        try:
            given = query.with_fixed(variables[row >= 0], row[row >= 0])
            share = 1 / (count - case if is_timed(run.options.time_limit) else count)
            answer, why = solver.solve(run, given, Task("marginals", wanted), share)
        except ImpossibleEvidenceError:
            continue
        assert answer.probabilities is not None
        log_z[case], table[case], unconverged[case] = (
            answer.log_total,
            answer.probabilities[columns],
            not answer.converged,
        )
        stats = answer.stats if not unconverged[:case].any() else stats
        exact, obstacle = exact and answer.exact, obstacle or why
        _stop_if_told(run, stats.method, case + 1, count)
    return CaseAnswers(log_z, table, unconverged, exact, stats, obstacle)
