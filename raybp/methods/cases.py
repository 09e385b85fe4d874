"""Queries made of several others, which share one call's time: a table of cases, and a treatment's effect."""

from dataclasses import replace

import numpy as np

from raybp.arrays import Floats, find_sorted, spans, starts_of, take_rows
from raybp.errors import Contradiction
from raybp.methods.auto import methods_for, prepared
from raybp.methods.base import Cases, CaseSolutions, NoAnswer, Problem, Solution, answer_width
from raybp.methods.case_shard import Outcome, outcome_of, shared_outcomes
from raybp.model import FrozenModel
from raybp.model.query import Query


def solve_cases(problem: Problem, cases: Cases) -> CaseSolutions:
    """Answer the request for each case: marginals, a joint, MAP or marginal MAP."""
    query, cases, log_constants = _separated(problem.model, problem.query, cases)
    problem = problem if query is problem.query else problem.asking(query=query)
    found = _in_bulk(problem, cases)
    if found is None:
        found = _one_by_one(problem, cases)
    elif found.unconverged.any() and (rows := np.flatnonzero(found.unconverged > found.final)).size:
        converged = not (found.unconverged & found.final).any()
        again = _one_by_one(problem, cases.take(rows))
        found.log_z[rows], found.table[rows], found.unconverged[rows] = again[:3]
        settled = [replace(found.weakest, converged=converged)] * (rows.size < cases.size)
        found = found._replace(weakest=_weakest(problem, [again.weakest, *settled]))
    found.log_z[log_constants == -np.inf] = -np.inf  # Infinity less infinity would be NaN.
    found.log_z[:] += log_constants
    impossible = found.log_z == -np.inf
    found.table[impossible], found.unconverged[log_constants == -np.inf] = 0.0, False
    return found


def _separated(model: FrozenModel, query: Query, cases: Cases) -> tuple[Query, Cases, Floats]:
    """Return the query and the cases in the form that `Cases` promises, and what that takes from each log Z."""
    (variables, states, weighted, log_weights), sizes = cases[:4], model.cardinalities
    found, fixed = find_sorted(query.fixed, variables)
    clashes = ((states[:, found] >= 0) & (states[:, found] != query.states[fixed])).any(axis=1)
    log_constants = np.where(clashes, -np.inf, 0.0)
    kept = sizes[variables] > 1
    kept[found] = False
    if weighted.size:
        starts = starts_of(sizes[weighted])
        observed, places = find_sorted(weighted, variables)
        twice, own = find_sorted(weighted, query.weighted)
        if places.size or own.size:
            log_weights = log_weights.copy()
        for column, place in zip(np.arange(variables.size)[observed], places, strict=True):
            state, weights = states[:, column, None], log_weights[:, starts[place] : starts[place + 1]]
            weights[(state >= 0) & (state != np.arange(weights.shape[1]))] = -np.inf
        kept[observed] = False
        if own.size:
            rows = np.arange(query.weighted.size)
            both = take_rows(query.weight_starts, query.log_weights, rows[twice])[1]
            log_weights[:, spans(starts[own], sizes[weighted[own]])] += both
            rows = np.delete(rows, twice)
            rest = take_rows(query.weight_starts, query.weights, rows)
            query = replace(query, weighted=query.weighted[rows], weight_starts=rest[0], weights=rest[1])
        known = np.where(sizes[weighted] == 1, 0, -1)
        found, fixed = find_sorted(query.fixed, weighted)
        known[found] = query.states[fixed]
        if not (free := known < 0).all():
            log_constants += log_weights[:, (starts[:-1] + known)[~free]].sum(axis=1)
            log_weights = log_weights.compress(np.repeat(free, sizes[weighted]), axis=1)
            weighted = weighted[free]
    if not kept.all():
        variables, states = variables[kept], states.compress(kept, axis=1)
    return query, Cases(variables, states, weighted, log_weights), log_constants


def _query_of(problem: Problem, cases: Cases, case: int) -> Query:
    query, states = problem.query, cases.states[case]
    if cases.weighted.size:
        weighted = np.concatenate([query.weighted, cases.weighted])
        query = replace(
            query,
            weighted=weighted,
            weight_starts=starts_of(problem.model.cardinalities[weighted]),
            weights=np.concatenate([query.log_weights, cases.log_weights[case]]),
            logarithmic=True,
        )
    return query.with_fixed(cases.variables[states >= 0], states[states >= 0])


def _in_bulk(problem: Problem, cases: Cases) -> CaseSolutions | None:
    """Go down the list to the method that would answer, and return its answers if it gives them in bulk.

    The best observed case stands for all, since it is the one that an exact method is likeliest to manage.
    """
    run, easiest, reasons = problem.run, None, list[str]()
    for method in methods_for(problem):
        if not (own := prepared(method, problem, reasons)):
            continue
        if found := method.answer_cases(own, cases):
            width = answer_width(problem.model, problem.task, problem.request.ids)
            found = found._replace(table=found.table[:, :width])  # A rewrite's own variables come last.
            return found._replace(weakest=replace(found.weakest, reason=reasons[0])) if reasons else found
        if not cases.size:
            return None
        if easiest is None:
            easiest = problem.asking(query=_query_of(problem, cases, cases.best_observed()))
        try:
            with run.one_of(cases.size, cases.size):
                own = prepared(method, easiest, [])
                plan = method.plan(own) if own else None
        except Contradiction:
            return None
        finally:
            run.end_anytime()
        if run.interrupted:
            raise KeyboardInterrupt
        if plan and not plan.infeasible:
            return None
        reasons += [plan.infeasible] if plan and plan.infeasible else []
    return None


def _one_by_one(problem: Problem, cases: Cases) -> CaseSolutions:
    queries = [_query_of(problem, cases, case) for case in range(cases.size)]
    return solve_each(problem, queries, marks_failures=True)


def _weakest(problem: Problem, solutions: list[Solution]) -> Solution:
    """Return the solution that claims least, with the totals of the whole call."""
    weakest, totals = min(solutions, key=lambda each: (each.converged, each.exact)), problem.run.stats("", "")
    counts = {
        name: getattr(totals, name)
        for name in ("updates", "seconds", "bytes", "recoveries", "actors", "simulated")
    }
    return replace(
        weakest, exact=all(each.exact for each in solutions), stats=replace(weakest.stats, **counts)
    )


def solve_each(problem: Problem, queries: list[Query], marks_failures: bool = False) -> CaseSolutions:
    """Answer the request under each query in turn.

    marks_failures: a query with no answer counts as unconverged, and the others go on.
    """
    run, model, ids, count = problem.run, problem.model, problem.request.ids, len(queries)
    log_z: Floats = np.full(count, -np.inf)
    table, unconverged = np.zeros((count, answer_width(model, problem.task, ids))), np.zeros(count, np.bool_)
    weakest = Solution(-np.inf, run.stats(run.options.method, "collect-distribute"), exact=True)
    shared: dict[int, Outcome] = {}
    for case, query in enumerate(queries):
        # The first has compiled the kernels, and shown whether all the shards together are exact.
        if case == 1:
            outcomes = shared_outcomes(problem, queries, case).items()
            shared = {at: each for at, each in outcomes if not weakest.exact or getattr(each, "exact", True)}
        if is_new := (outcome := shared.pop(case, None)) is None:
            with run.one_of(count - case - len(shared), count):
                outcome = outcome_of(problem.asking(query=query))
        if isinstance(outcome, Solution):
            log_z[case], table[case] = outcome.log_total, outcome.probabilities
            unconverged[case] = not outcome.converged
            weakest = min(outcome, weakest, key=lambda each: (each.converged, each.exact))
        elif isinstance(outcome, NoAnswer):
            if not marks_failures:
                raise outcome
            unconverged[case], weakest = True, replace(weakest, exact=False)
        done = case + 1 + len(shared)
        if (
            is_new
            and run.report_progress(weakest.stats.method, run.updates, fraction=done / count)
            and done < count
        ):
            raise run.unfinished("all cases were answered")
    return CaseSolutions(log_z, table, unconverged, _weakest(problem, [weakest]))
