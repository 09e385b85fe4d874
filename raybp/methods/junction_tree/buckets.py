"""Marginals, log Z, best states, small joints and expected counts, on a tree that a kernel plans for each case.

Planning in numpy costs more than a small tree takes to run. A case that turns out to be large is left to
`TreePlanner`, whose trees are searched for, cut into pieces and shared among threads and actors.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLOATS, NO_IDS, Floats, Ints, Longs, starts_of, table_sizes
from raybp.errors import Contradiction
from raybp.graph.ordering import search_order
from raybp.graph.relevance import whole_model
from raybp.graph.triangulation import new_graph
from raybp.methods.base import COUNTING, Cases, CaseSolutions, Problem, Solution, answer_width, share_cases
from raybp.methods.junction_tree.cliques import graph_of
from raybp.methods.junction_tree.kernels.answers import BEST, JOINT, MARGINALS, answer_cases
from raybp.methods.junction_tree.kernels.blocks import BLOCK
from raybp.methods.junction_tree.kernels.buckets import MOST_AXES, Buckets
from raybp.methods.junction_tree.kernels.collect_distribute import Nodes, new_pass
from raybp.methods.junction_tree.kernels.contraction import new_scratch
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, write_tables
from raybp.methods.junction_tree.passes import trace_pass
from raybp.methods.junction_tree.plan import TreePlanner, elimination_order
from raybp.model import FactorGroup, FrozenModel
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.results.tables import TableGroup
from raybp.runtime.shard import Mailbox, Shard, Steps, command
from raybp.runtime.threads import on_threads

_SCHEDULE = "collect-distribute"
_ASKED = {
    Task.MARGINALS: MARGINALS,
    Task.LOG_Z: MARGINALS,
    Task.MAP: BEST,
    Task.MARGINAL_MAP: BEST,
    Task.JOINT: JOINT,
}
TASKS = frozenset(_ASKED)


@dataclass(frozen=True, eq=False)
class BucketPart:
    """A whole model. Each case follows `order`, unless it `improves` on that with a greedy one."""

    model: FrozenModel
    method: str
    order: Ints
    improves: bool
    edges: int  # Room for a greedy rule's graph.
    room: int  # For messages, in entries.
    threads: int
    counts: bool  # Whether it gives expected counts, and nothing else.
    most_entries: int = tuning.MOST_BUCKET_ENTRIES  # Of all the buckets of a case.
    entries: float = math.inf  # Of the whole model's, in this order.

    @property
    def groups(self) -> tuple[FactorGroup, ...]:
        return self.model.groups


def _new_buckets(part: BucketPart) -> Buckets:
    model, sizes = part.model, part.model.cardinalities
    count, factors, (starts, scopes) = model.variable_count, model.factor_count, model.scopes
    every, first_message = np.arange(count, dtype=np.int32), factors + 3 * count

    def ints(size: int) -> Ints:
        return np.zeros(size, np.int32)

    def longs(size: int) -> Longs:
        return np.zeros(size, np.int64)

    beliefs, first_belief = factors * part.counts, (first_message + 2 * count + 1) * part.counts
    unplanned = longs(3 * count + 1 + beliefs)
    arities = np.concatenate([np.diff(starts), np.ones(2 * count, np.int64), unplanned])
    scope_starts = starts_of(arities)
    variables = np.concatenate(
        [scopes, every, every, ints(2 * MOST_AXES * count + scopes.size * part.counts)]
    )
    room = table_sizes(sizes, scope_starts, variables[: scope_starts[-1]]).astype(np.int64) + HEADER
    for group in model.groups:
        room[group.ids[len(group.values) :]] = 0
    table_starts = starts_of(room)
    first_entry = int(table_starts[first_message])
    tables = Tables(np.empty(first_entry + part.room), table_starts, scope_starts, variables, sizes.copy())
    for group in model.groups:
        table_starts[group.ids] = table_starts[group.ids[: len(group.values)]]
    _write_groups(tables, model.groups)
    if part.counts:
        scope_starts[first_belief] = variables.size - scopes.size

    nodes = Nodes(
        scope_starts=longs(count + 1),
        scopes=ints(MOST_AXES * count),
        local_starts=longs(count + 3),
        local_tables=ints(factors + count),
        report_starts=2 * np.arange(count + 1),
        report_tables=np.append(np.repeat(factors + 2 * count + every, 2), ints(beliefs)),
        port_starts=longs(count + 1),
        port_in=ints(2 * count),
        port_out=ints(2 * count),
        port_node=ints(2 * count),
        has_parent=np.zeros(count, np.bool_),
        counts_updates=np.ones(count, np.bool_),
    )
    run = new_pass(arities.size, count, 2 * count)
    run.enabled[: factors + count] = True
    # Only a table whose rows sum to 1 can be pruned with its variable. Counting needs every table.
    table_of, kept = np.full(count, -1, np.int32), every
    if model.table_of is not None and model.normalised is not None and not part.counts:
        table_of, kept = model.table_of.astype(np.int32), every[~model.normalised]
    return Buckets(
        tables=tables,
        nodes=nodes,
        run=run,
        scratch=new_scratch(ints(count), factors + beliefs + 2 * count + 3, MOST_AXES, int(sizes.max())),
        graph=new_graph(np.zeros(count), part.edges),
        whole_order=part.order.copy(),
        table_of=table_of,
        kept_variables=kept,
        kept_factors=np.delete(np.arange(factors, dtype=np.int32), table_of[table_of >= 0]),
        first_likelihood=factors,
        first_belief=first_belief,
        first_entry=first_entry,
        most_entries=float(part.most_entries),
        entries_per_end=float(tuning.GREEDY_ENTRIES_PER_END) if part.improves else math.inf,
        work_per_end=tuning.BUCKET_WORK_PER_END,
        needed=np.zeros(count, np.bool_),
        masked=np.zeros(factors, np.bool_),
        factors=ints(factors + count),
        parts=ints(factors + count),
        unproven=ints(factors + count + 1),
        leaders=ints(count + 1),
        is_kept=np.zeros(count + 1, np.bool_),
        witness=ints(count),
        redraws=ints(count),
        random=longs(1),
        orders=ints(3 * count),
        **{name: ints(count) for name in ("step_of", "marks", "parents", "first_child", "next_child")},
        toward=ints(count),
        implied=ints(count),
        replied=np.zeros(count, np.bool_),
        beliefs=ints(beliefs),
        free_starts=longs(factors + count + 1),
        free_scopes=ints(scopes.size + count),
        neighbour_starts=longs(count + 1),
        neighbours=ints(part.edges),
        weights=np.zeros(count),
        zeros=np.zeros(count),
        ones=np.ones(count),
        stages=ints(count),
        goes_last=np.zeros(count, np.bool_),
    )


def _write_groups(tables: Tables, groups: tuple[FactorGroup, ...]) -> None:
    for group in groups:
        starts = tables.starts[group.ids[: len(group.values)]]
        write_tables(tables.arena, starts, group.values.reshape(-1), group.logarithmic)


class BucketShard(Shard):
    """Holds the whole model once for each thread that has had work."""

    def __init__(self, index: int, part: BucketPart) -> None:
        super().__init__(index, part)
        self.part, self.buckets, self._log_z = part, list[Buckets](), np.empty(1)

    def _copies(self, count: int) -> list[Buckets]:
        while len(self.buckets) < count:
            self.buckets.append(_new_buckets(self.part))
        return self.buckets

    def set_tables(self, mail: Mailbox, groups: tuple[FactorGroup, ...]) -> None:
        self.part = replace(self.part, model=replace(self.part.model, groups=groups))
        for buckets in self.buckets:
            _write_groups(buckets.tables, groups)

    def answer_query(self, query: Query, task: Task, wanted: Ints) -> tuple[float, Floats, int, int]:
        """Return log Z, a log score or NaN; the answer; the messages sent; and the work.

        The answer is a joint; or has every state's probability, or every variable's state, with zeros where not asked.
        """
        model, asked = self.part.model, _ASKED[task]
        places, width = model.state_starts, model.state_starts.item(-1)
        if asked == BEST:
            places, width = np.full(model.variable_count, -1), model.variable_count
            places[wanted], places[query.fixed] = wanted, query.fixed
        elif asked == JOINT and (width := answer_width(model, task, wanted)) > tuning.MOST_JOINT_ENTRIES:
            return math.nan, NO_FLOATS, 0, 0
        log_z, out = self._log_z, np.zeros(width)
        _, updates, work = answer_cases(
            (self.buckets or self._copies(1))[0],
            query.fixed,
            query.states,
            query.weighted,
            query.log_weights if query.weighted.size else NO_FLOATS,
            query.masked,
            wanted,
            places,
            log_z,
            out,
            1,
            tuning.MOST_BUCKET_WORK,
            NO_FLOATS,
            asked,
            True,
        )
        return log_z.item(), out, updates, work

    def answer_cases(
        self, mail: Mailbox, masked: Ints, task: Task, wanted: Ints, needs_log_z: bool, cases: Cases
    ) -> Steps[tuple[Floats, Floats]]:
        """Return each case's log Z, or NaN if it is too large, and its row of the table."""
        model, asked = self.part.model, _ASKED[task]
        places = np.full(model.variable_count, -1)
        places[wanted] = (
            np.arange(wanted.size) if asked == BEST else starts_of(model.cardinalities[wanted])[:-1]
        )
        log_z, out = np.empty(cases.size), np.zeros((cases.size, answer_width(model, task, wanted)))

        def answer(thread: int, rows: slice, budget: int) -> tuple[int, int, int]:
            given = (
                cases.variables,
                cases.states[rows].ravel(),
                cases.weighted,
                cases.log_weights[rows].ravel(),
            )
            found, limits = (log_z[rows], out[rows].reshape(-1)), (budget, tuning.MOST_BUCKET_WORK)
            buckets = self.buckets[thread]
            return answer_cases(
                buckets, *given, masked, wanted, places, *found, *limits, NO_FLOATS, asked, needs_log_z
            )

        yield from self._share_among_threads(mail, cases.size, answer)
        return log_z, out

    def count_cases(self, mail: Mailbox, cases: Cases) -> Steps[tuple[Floats, Floats]]:
        """Return each case's log Z, or NaN if it is too large, and the expected counts of the others."""
        assert cases.weights is not None
        places, size = self.part.model.value_places
        log_z, weights = np.empty(cases.size), cases.weights
        counts: dict[int, Floats] = defaultdict(lambda: np.zeros(size))

        def count(thread: int, rows: slice, budget: int) -> tuple[int, int, int]:
            given = cases.variables, cases.states[rows].ravel(), NO_IDS, NO_FLOATS, NO_IDS, NO_IDS
            found, limits = (log_z[rows], counts[thread]), (budget, tuning.MOST_BUCKET_WORK)
            return answer_cases(
                self.buckets[thread], *given, places, *found, *limits, weights[rows], MARGINALS, True
            )

        yield from self._share_among_threads(mail, cases.size, count)
        return log_z, sum((counts[thread] for thread in sorted(counts)), np.zeros(size))

    def _share_among_threads(
        self, mail: Mailbox, count: int, answer: Callable[[int, slice, int], tuple[int, int, int]]
    ) -> Steps[None]:
        """Call answer(thread, rows, budget) until all rows are done. Threads join once the work is seen to be large."""
        shares, budget = [range(count)] * (count > 0), tuning.TREE_WORK_FOR_THREADS // 8

        def take_share(thread: int) -> tuple[int, int, int]:
            return answer(thread, slice(shares[thread].start, shares[thread].stop), budget)

        while shares and not mail.interrupted:
            self._copies(len(shares))
            done, updates, work = np.array(on_threads(take_share, len(shares))).T
            shares = [left for share, rows in zip(shares, done, strict=True) if (left := share[rows:])]
            work_left = sum(map(len, shares)) * work.sum() / done.sum()
            threads = min(self.part.threads, 1 + work_left // tuning.TREE_WORK_FOR_THREADS)
            while 0 < len(shares) < threads and len(longest := max(shares, key=len)) > 1:
                shares.remove(longest)
                shares += [longest[: len(longest) // 2], longest[len(longest) // 2 :]]
            budget = tuning.CASE_WORK_PER_STEP
            mail.status.updates += int(updates.sum())
            mail.status.work += int(done.sum())
            yield float(work.sum()) / tuning.WORK_PER_UPDATE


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
    given = elimination_order(model, options.order)

    def find_order() -> tuple[Ints, int, float]:
        whole = whole_model(model)
        varying = np.flatnonzero(whole.variables).astype(np.int32)
        limits = tuning.MOST_BUCKET_ENTRIES, options.seed, tuning.GREEDY_SECONDS_FOR_BUCKETS
        found = search_order(*graph_of(model, whole, given), *limits)
        if found is None:
            return varying, 4 * ends, math.inf
        return varying[found.order], min(2 * found.neighbours.size, 4 * ends), found.entries

    order, edges, entries = problem.run.cache.get("order", problem.source.structure, find_order)
    tables = sum(group.values.nbytes for group in model.groups)
    blocks = 8 * (2 * MOST_AXES + 5) * max(int(model.cardinalities.max()) - BLOCK, 0)
    beliefs = min(model.entry_count, tuning.MOST_BUCKET_ENTRIES) + HEADER * model.factor_count
    held = (
        (1 + counts) * tables + blocks + 16 * int(model.state_starts[-1]) + tuning.BUCKET_BYTES_PER_END * ends
    )
    # Half the limit is left for the tree of a case that is too large for this.
    spare, wished = (
        shards.memory_limit // 2 // copies,
        8 * (min(entries, tuning.MOST_BUCKET_ENTRIES) + 2 * HEADER * count + beliefs * counts),
    )
    if held > spare or tables > tuning.MOST_BUCKET_ENTRIES * 8:
        return None
    room = int(min(wished, spare - held))
    threads = min(shards.threads(shards.workers), spare // (held + room))
    planner = TreePlanner(problem)
    method = planner.method_name(planner.uses_forest)
    return BucketPart(
        model, method, order, given is None, edges + 1, room // 8, threads, counts, entries=entries
    )


def answered_query(problem: Problem, shard: BucketShard) -> Callable[[], Solution] | None:
    """Return the run of a plan for one of `TASKS`, or None if it would take more than a moment.

    To find that out is to find the answer, so the run only reports.
    """
    ids = problem.request.ids
    if ids is None:
        ids = (
            NO_IDS if problem.task is Task.LOG_Z else np.arange(problem.model.variable_count, dtype=np.int32)
        )
    log_total, found, updates, _ = shard.answer_query(problem.query, problem.task, ids)
    return (
        None
        if math.isnan(log_total)
        else partial(_report, problem, shard.part.method, log_total, found, updates)
    )


def _report(problem: Problem, method: str, log_total: float, found: Floats, updates: int) -> Solution:
    run, task, log_total = problem.run, problem.task, log_total + problem.query.log_constant
    if log_total == -math.inf:
        raise Contradiction
    run.updates += updates
    if run.trace or run.options.callback:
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
    # log Z may be left for later only if it is then sure to be had exactly, without the actors or a time limit.
    is_sure = part.entries <= min(tuning.MOST_DEFERRED_ENTRIES, run.shards.memory_limit / 8)
    needs_log_z = (
        problem.request.needs_log_z or not is_sure or run.options.timed or bool(run.shards.placement)
    )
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
