"""Marginals, log Z, best states, small joints and expected counts, on a tree that a kernel plans for each case.

Planning in numpy costs more than a small tree takes to run. A case that turns out to be large is left to
`TreePlanner`, whose trees are searched for, cut into pieces and shared among threads and actors.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Floats, Ints
from raybp.errors import Contradiction
from raybp.graph.ordering import search_order
from raybp.graph.relevance import whole_model
from raybp.methods.base import COUNTING, Cases, CaseSolutions, Problem, Solution, share_cases
from raybp.methods.junction_tree.bucket_shard import BucketPart, BucketShard
from raybp.methods.junction_tree.cliques import graph_of
from raybp.methods.junction_tree.kept import kept_plan
from raybp.methods.junction_tree.kernels.blocks import BLOCK
from raybp.methods.junction_tree.kernels.buckets import MOST_AXES
from raybp.methods.junction_tree.kernels.tables import HEADER
from raybp.methods.junction_tree.plan import TreePlanner, elimination_order
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.results.table_groups import TableGroup
from raybp.runtime.shard import command

_SCHEDULE = "collect-distribute"


def local_shard(problem: Problem) -> BucketShard | None:
    """Return the model's shard in this process, or None if the model is too large or the options need a kept tree."""
    shards, model = problem.run.shards, problem.source.model
    if shards.own_shard[0] is not model:
        part = new_part(problem)
        shards.own_shard = model, part and BucketShard(0, part)
    return shards.own_shard[1]


def new_part(problem: Problem, counts: bool = False, copies: int = 1) -> BucketPart | None:
    """Return a part of which so many `copies` fit the memory, or None if there is none."""
    model, options, shards = problem.model, problem.options, problem.run.shards
    count, ends = model.variable_count, model.end_count + model.variable_count + model.factor_count
    if not count or ends > tuning.MOST_BUCKET_ENDS or options.actor_per_node or options.trace == "messages":
        return None
    order, edges, entries, method, held, tables = kept_plan(
        problem, "order", problem.source.structure, partial(_outline, problem, ends)
    )
    beliefs = min(model.entry_count, tuning.MOST_BUCKET_ENTRIES) + HEADER * model.factor_count
    held += counts * tables
    # Half the limit is left for the tree of a case that is too large for this.
    spare, wished = (
        shards.memory_limit // 2 // copies,
        8 * (min(entries, tuning.MOST_BUCKET_ENTRIES) + 2 * HEADER * count + beliefs * counts),
    )
    if held > spare or tables > tuning.MOST_BUCKET_ENTRIES * 8:
        return None
    room = int(min(wished, spare - held))
    threads = min(shards.threads(shards.workers), spare // (held + room))
    return BucketPart(
        model, method, order, options.order is None, edges + 1, room // 8, threads, counts, entries=entries
    )


def _outline(problem: Problem, ends: int) -> tuple[Ints, int, float, str, int, int]:
    """Return an order, its room for edges and its entries; the method's name; the bytes of a copy, and of tables."""
    model, options, planner = problem.model, problem.options, TreePlanner(problem)
    whole = whole_model(model)
    order, edges, entries = np.flatnonzero(whole.variables).astype(np.int32), 4 * ends, math.inf
    limits = tuning.MOST_BUCKET_ENTRIES, options.seed, tuning.GREEDY_SECONDS_FOR_BUCKETS
    if found := search_order(*graph_of(model, whole, elimination_order(model, options.order)), *limits):
        order, edges, entries = order[found.order], min(2 * found.neighbours.size, edges), found.entries
    tables = sum(group.values.nbytes for group in model.groups)
    blocks = 8 * (2 * MOST_AXES + 5) * max(int(model.cardinalities.max()) - BLOCK, 0)
    held = tables + blocks + 16 * model.state_count + tuning.BUCKET_BYTES_PER_END * ends
    return order, edges, entries, planner.method_name(planner.uses_forest), held, tables


def _needs_log_z(problem: Problem, part: BucketPart) -> bool:
    """It may be left for later only if it is then sure to be had exactly: with no actors, and nothing to stop it."""
    options, shards = problem.options, problem.run.shards
    if problem.request.needs_log_z or options.timed or options.callback or shards.placement:
        return True
    return part.entries > min(tuning.MOST_DEFERRED_ENTRIES, shards.memory_limit / 8)


def answered_query(problem: Problem) -> Callable[[], Solution] | None:
    """Return the run of a plan for one of `TASKS`, or None if it would take more than a moment.

    To find that out is to find the answer, so the run only reports.
    """
    if (shard := local_shard(problem)) is None:
        return None
    task, ids = problem.task, problem.request.ids
    if ids is None:
        ids = NO_IDS if task is Task.LOG_Z else np.arange(problem.model.variable_count, dtype=np.int32)
    is_small = shard.part.entries < tuning.LEAST_DEFERRED_ENTRIES or problem.run.trace is not None
    answer = shard.answer_query(problem.query, task, ids, is_small or _needs_log_z(problem, shard.part))
    return None if math.isnan(answer[0]) else lambda: _report(problem, shard.part.method, answer)


def _report(problem: Problem, method: str, answer: tuple[float, Floats, int, int]) -> Solution:
    run, task, (log_total, found, updates, _) = problem.run, problem.task, answer
    log_total += problem.query.log_constant
    if log_total == -math.inf:
        raise Contradiction
    run.updates += updates
    if run.trace or run.options.callback:
        from raybp.methods.junction_tree.passes import trace_pass

        trace_pass(problem, log_total, _SCHEDULE)
        run.report_progress(method, run.updates, 1.0, fraction=1.0)
    solution = Solution(log_total, run.stats(method, _SCHEDULE, rounds=1), True)
    if task is Task.MARGINALS:
        solution.probabilities = found
    elif task is Task.JOINT and (ids := problem.request.ids) is not None:
        shape = 1, *problem.model.cardinalities[ids].tolist()
        solution.tables = [TableGroup(np.zeros(1, np.int32), ids[None], found.reshape(shape))]
    elif task is not Task.LOG_Z:
        solution.states, solution.scored = found.astype(np.int32)[None], task is Task.MARGINAL_MAP
    return problem.restore(solution)


def solve_cases(problem: Problem, part: BucketPart, cases: Cases) -> CaseSolutions:
    """Share the cases among the workers. Those that are too large are handed back."""
    run, query, wanted = problem.run, problem.query, problem.request.ids
    wanted = np.arange(part.model.variable_count, dtype=np.int32) if wanted is None else wanted
    run.load(part, BucketShard, lambda: [part] * run.shards.workers)
    needs_log_z = _needs_log_z(problem, part)
    answer = partial(command, BucketShard.answer_cases, query.masked, problem.task, wanted, needs_log_z)
    results = share_cases(run, part.method, _with_query(cases, query), answer)
    log_z, table = map(np.concatenate, zip(*results, strict=True))
    large = np.isnan(log_z)
    log_z[large] = 0.0
    fields = {"residual": 0.0, "free_energy": None, "schedule": _SCHEDULE, "damping": 0.0}
    run.trace_round((), round=float(cases.size), updates=run.updates, **fields)
    stats = run.stats(part.method, _SCHEDULE, rounds=1)
    return CaseSolutions(log_z + query.log_constant, table, large, Solution(0.0, stats, exact=True))


def count_cases(problem: Problem, cases: Cases) -> tuple[Floats, Floats]:
    """Share weighted cases among the workers. Return what `BucketShard.count_cases` does, for all of them.

    The plan and the shards serve every model of the same structure.
    """
    run, model = problem.run, problem.model
    part = run.cache.get("counting", problem.source.structure, lambda: new_part(problem, counts=True))
    if part is None:
        return np.full(cases.size, np.nan), np.zeros(model.value_places[1])
    run.load(part, BucketShard, lambda: [replace(part, model=model)] * run.shards.workers, model)
    log_z, counts = zip(
        *share_cases(run, COUNTING, cases, partial(command, BucketShard.count_cases)), strict=True
    )
    return np.concatenate(log_z), np.add.reduce(counts)


def _with_query(cases: Cases, query: Query) -> Cases:
    """Return the cases with the query's evidence and likelihoods as more columns."""

    def joined(own: np.ndarray, shared: np.ndarray) -> np.ndarray:
        if not shared.size:
            return np.ascontiguousarray(own, shared.dtype)
        both = np.empty((*own.shape[:-1], own.shape[-1] + shared.size), shared.dtype)
        both[..., : -shared.size], both[..., -shared.size :] = own, shared
        return both

    evidence = joined(cases.variables, query.fixed), joined(cases.states, query.states)
    return Cases(
        *evidence, joined(cases.weighted, query.weighted), joined(cases.log_weights, query.log_weights)
    )
