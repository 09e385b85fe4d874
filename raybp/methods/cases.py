"""Queries made of several others, which share one call's time: a table of cases, and a treatment's effect."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from raybp.arrays import Floats, Ints, find_sorted, spans
from raybp.errors import Contradiction
from raybp.methods.auto import methods_for, prepared, solve
from raybp.methods.base import CaseSolutions, NoAnswer, Problem, Solution
from raybp.model.query import Query


def solve_cases(problem: Problem, variables: Ints, states: Ints) -> CaseSolutions:
    """Return the marginals of the request's ids per row of `states`, where a negative state is unknown."""
    query = problem.query
    found, fixed = find_sorted(query.fixed, variables)
    clashes = ((states[:, found] >= 0) & (states[:, found] != query.states[fixed])).any(axis=1)
    varying = problem.model.cardinalities[variables] > 1
    varying[found] = False
    variables, states = variables[varying], states[:, varying]

    method = next(methods_for(problem.options))
    own = prepared(method, problem)
    solutions = method.answer_cases(own, variables, states) if isinstance(own, Problem) else None
    if solutions is None:
        queries = [query.with_fixed(variables[row >= 0], row[row >= 0]) for row in states]
        solutions = solve_each(problem, queries, marks_failures=True)
    solutions.log_z[clashes] = -np.inf
    solutions.table[solutions.log_z == -np.inf] = 0.0
    return solutions


def solve_each(problem: Problem, queries: list[Query], marks_failures: bool = False) -> CaseSolutions:
    """Return the marginals of the request's ids under each query in turn.

    marks_failures: a query with no answer counts as unconverged, and the others go on.
    """
    run, model, ids, count = problem.run, problem.model, problem.request.ids, len(queries)
    assert ids is not None
    columns = spans(model.state_starts[ids], model.cardinalities[ids])
    log_z: Floats = np.full(count, -np.inf)
    table, unconverged = np.zeros((count, columns.size)), np.zeros(count, np.bool_)
    weakest = Solution(-np.inf, run.stats(run.options.method, "collect-distribute"), exact=True)
    for case, query in enumerate(queries):
        try:
            with run.one_of(count - case, count), suppress(Contradiction):
                solution = solve(problem.asking(query=query))
                assert solution.probabilities is not None
                log_z[case], table[case] = solution.log_total, solution.probabilities[columns]
                unconverged[case] = not solution.converged
                weakest = min(solution, weakest, key=lambda each: (each.converged, each.exact))
        except NoAnswer:
            if not marks_failures:
                raise
            unconverged[case], weakest = True, replace(weakest, exact=False)
        if (
            run.report_progress(weakest.stats.method, run.updates, fraction=(case + 1) / count)
            and case + 1 < count
        ):
            raise run.unfinished("all cases were answered")
    totals = run.stats("", "")
    counts = {name: getattr(totals, name) for name in ("updates", "seconds", "bytes", "recoveries")}
    stats = replace(weakest.stats, **counts)
    return CaseSolutions(log_z, table, unconverged, replace(weakest, stats=stats))
