"""Queries made of several others, which share one call's time: a table of cases, and a treatment's effect."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from raybp.arrays import Floats, Ints, find_sorted, spans
from raybp.errors import Contradiction
from raybp.methods.auto import methods_for, prepared, solve
from raybp.methods.base import CaseSolutions, Problem, Solution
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
        solutions = solve_each(
            problem, [query.with_fixed(variables[row >= 0], row[row >= 0]) for row in states]
        )
    solutions.log_z[clashes] = -np.inf
    solutions.table[solutions.log_z == -np.inf] = 0.0
    return solutions


def solve_each(problem: Problem, queries: list[Query]) -> CaseSolutions:
    """Return the marginals of the request's ids under each query in turn."""
    run, model, ids, count = problem.run, problem.model, problem.request.ids, len(queries)
    assert ids is not None
    columns = spans(model.state_starts[ids], model.cardinalities[ids])
    log_z: Floats = np.full(count, -np.inf)
    table, unconverged = np.zeros((count, columns.size)), np.zeros(count, np.bool_)
    weakest = Solution(-np.inf, run.stats(run.options.method, "collect-distribute"), exact=True)
    for case, query in enumerate(queries):
        with run.one_of(count - case, count), suppress(Contradiction):
            solution = solve(problem.asking(query=query))
            assert solution.probabilities is not None
            log_z[case], table[case] = solution.log_total, solution.probabilities[columns]
            unconverged[case] = not solution.converged
            weakest = min(solution, weakest, key=lambda each: (each.converged, each.exact))
        if (
            run.report_progress(weakest.stats.method, run.updates, fraction=(case + 1) / count)
            and case + 1 < count
        ):
            raise run.unfinished("all cases were answered")
    totals = run.stats("", "")
    stats = replace(
        weakest.stats,
        updates=totals.updates,
        seconds=totals.seconds,
        bytes=totals.bytes,
        recoveries=totals.recoveries,
    )
    return CaseSolutions(log_z, table, unconverged, replace(weakest, stats=stats))
