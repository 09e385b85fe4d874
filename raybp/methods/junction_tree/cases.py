"""Marginals for many cases on one tree, of which every worker has a copy."""

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, spans, starts_of
from raybp.methods.base import CaseSolutions, Problem, Solution, all_probabilities
from raybp.methods.junction_tree.passes import load_tree
from raybp.methods.junction_tree.plan import TreePlan
from raybp.methods.junction_tree.shard import TreeShard
from raybp.runtime.shard import command


def solve_on_one_tree(problem: Problem, plan: TreePlan, variables: Ints, states: Ints) -> CaseSolutions:
    """`states` has a row per case and a column per variable, negative for unknown."""
    run, model, query = problem.run, problem.model, problem.query
    wanted, count = problem.request.ids, len(states)
    assert wanted is not None
    load_tree(problem, plan)
    sizes, free = model.cardinalities[wanted], plan.layout.homes[wanted] >= 0
    table = np.tile(all_probabilities(model, query, [])[spans(model.state_starts[wanted], sizes)], (count, 1))
    log_z, columns = np.empty(count), spans(starts_of(sizes)[:-1][free], sizes[free])
    step = plan.copies * max(1, int(tuning.CASE_SECONDS_PER_COMMAND / plan.seconds))
    arguments = (query, variables, wanted[free], run.observer.records_messages)
    for first in range(0, count, step):
        rows, done = slice(first, first + step), min(first + step, count)
        shares = np.array_split(np.ascontiguousarray(states[rows]), plan.copies)
        commands = [command(TreeShard.answer_cases, *arguments, each) for each in shares]
        totals, marginals = zip(*run.call(commands), strict=True)
        log_z[rows] = np.concatenate(totals) + query.log_constant
        table[rows, columns] = np.concatenate(marginals)
        fields = {"residual": 0.0, "free_energy": None, "schedule": "collect-distribute", "damping": 0.0}
        run.trace_round((), round=float(done), updates=run.updates, **fields)
        if run.report_progress(plan.method, run.updates, fraction=done / count) and done < count:
            raise run.unfinished("all cases were answered")
    stats = run.stats(plan.method, "collect-distribute", rounds=1)
    return CaseSolutions(log_z, table, np.zeros(count, np.bool_), Solution(0.0, stats, exact=True))
