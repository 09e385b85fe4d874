"""Expected counts: each factor's exact belief, summed over a table of weighted cases."""

import numpy as np

from raybp.arrays import Floats
from raybp.errors import Contradiction, TooLargeError
from raybp.methods.base import COUNTING, Cases, Problem, Solution
from raybp.methods.forest.method import LargeForest
from raybp.methods.junction_tree.buckets import count_cases
from raybp.methods.junction_tree.method import JunctionTreeMethod


def expected_counts(problem: Problem, cases: Cases) -> tuple[Floats, Floats]:
    """Return each case's log Z, and the counts, which lie as `FrozenModel.value_places` says.

    The problem asks for the factor beliefs of a model of tables, with no query. Factors that share a table share
    its counts. An impossible case adds nothing.
    """
    assert cases.weights is not None and problem.query.is_empty
    run = problem.run
    log_z, counts = run.attempt(lambda: count_cases(problem, cases))
    for case in np.flatnonzero(np.isnan(log_z)).tolist():
        if run.report_progress(COUNTING, run.updates, fraction=case / cases.size):
            raise run.unfinished("all cases were counted")
        known = cases.states[case] >= 0
        query = problem.query.with_fixed(cases.variables[known], cases.states[case, known])
        try:
            solution = _solve_exactly(problem.asking(query=query))
        except Contradiction:
            log_z[case] = -np.inf
            continue
        log_z[case] = solution.log_total
        for factors, _, beliefs in solution.tables:
            entries = problem.model.value_places[0][factors, None] + np.arange(beliefs[0].size)
            np.add.at(counts, entries.ravel(), cases.weights[case] * beliefs.ravel())
    run.losses_in_a_row = 0  # The caller keeps these counts, so a later loss does not undo them.
    return log_z, counts


def _solve_exactly(problem: Problem) -> Solution:
    forest = LargeForest()
    plan = (forest.suits(problem) and forest.plan(problem)) or JunctionTreeMethod().plan(problem)
    if plan.infeasible:
        raise TooLargeError(
            f"A case leaves too much unknown for exact expected counts. {plan.infeasible} "
            "Raise the limit, leave out the emptiest cases, or give the variables fewer parents."
        )
    return plan.run()
