"""The shard that holds a whole model, and answers each case on a bucket tree of its own."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLOATS, NO_IDS, Floats, Ints, row_of_each, starts_of, table_sizes
from raybp.graph.triangulation import new_graph
from raybp.methods.base import Cases, answer_width
from raybp.methods.junction_tree.kept import is_kept, kept_for_model
from raybp.methods.junction_tree.kernels.answers import BEST, JOINT, MARGINALS, answer_cases
from raybp.methods.junction_tree.kernels.buckets import MOST_AXES, Buckets
from raybp.methods.junction_tree.kernels.collect_distribute import Nodes, new_pass
from raybp.methods.junction_tree.kernels.contraction import new_scratch
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, write_tables
from raybp.model import FactorGroup, FrozenModel
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.runtime.shard import Mailbox, Shard, Steps
from raybp.threads import on_threads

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


class _Template(NamedTuple):
    """What the buckets of a model start from."""

    tables: Tables
    report_tables: Ints
    table_of: Ints
    kept_variables: Ints
    kept_factors: Ints
    most_states: int


def _template(model: FrozenModel, counts: bool, room: int) -> _Template:
    """The arena has `room` entries after the tables that every case has."""
    count, factors, (starts, scopes) = model.variable_count, model.factor_count, model.scopes
    every, first_message, beliefs = np.arange(count, dtype=np.int32), factors + 3 * count, factors * counts
    unplanned = np.zeros(3 * count + 1 + beliefs, np.int64)
    scope_starts = starts_of(np.concatenate([np.diff(starts), np.ones(2 * count, np.int64), unplanned]))
    spare = np.zeros(2 * MOST_AXES * count + scopes.size * counts, np.int32)
    variables, sizes = np.concatenate([scopes, every, every, spare]), model.cardinalities.copy()
    lengths = table_sizes(sizes, scope_starts, variables[: scope_starts[-1]]).astype(np.int64) + HEADER
    for group in model.groups:
        lengths[group.ids[len(group.values) :]] = 0
    table_starts = starts_of(lengths)
    tables = Tables(
        np.empty(table_starts[first_message] + room), table_starts, scope_starts, variables, sizes
    )
    for group in model.groups:
        table_starts[group.ids] = table_starts[group.ids[: len(group.values)]]
    _write_groups(tables, model.groups)
    if counts:
        scope_starts[first_message + 2 * count + 1] = variables.size - scopes.size
    # Only a table whose rows sum to 1 can be pruned with its variable. Counting needs every table.
    table_of, kept = np.full(count, -1, np.int32), every
    if model.table_of is not None and model.normalised is not None and not counts:
        table_of, kept = model.table_of.astype(np.int32), every[~model.normalised]
    reports = np.append(np.repeat(factors + 2 * count + every, 2), np.zeros(beliefs, np.int32))
    kept_factors = np.delete(np.arange(factors, dtype=np.int32), table_of[table_of >= 0])
    return _Template(tables, reports, table_of, kept, kept_factors, int(sizes.max()))


def _own_template(part: BucketPart) -> _Template:
    """Return a template that may be written to. Copying a kept one takes a tenth of the time."""
    model, counts = part.model, part.counts
    if not is_kept(model):
        return _template(model, counts, part.room)
    kept = kept_for_model(model, "buckets", counts, partial(_template, model, counts, 0))
    entries, starts, scope_starts, variables, sizes = kept.tables
    arena = np.empty(entries.size + part.room)
    arena[: entries.size] = entries
    tables = Tables(arena, starts.copy(), scope_starts.copy(), variables.copy(), sizes)
    return _Template(tables, kept.report_tables.copy(), *kept[2:])


def _new_buckets(part: BucketPart) -> Buckets:
    count, factors, ends = part.model.variable_count, part.model.factor_count, part.model.end_count
    tables, report_tables, table_of, kept_variables, kept_factors, most_states = _own_template(part)
    zeros, ints, longs, flags = np.zeros, np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.bool_)
    beliefs, ones = factors * part.counts, zeros(count) + 1.0
    nodes = Nodes(
        scope_starts=zeros(count + 1, longs),
        scopes=zeros(MOST_AXES * count, ints),
        local_starts=zeros(count + 3, longs),
        local_tables=zeros(factors + count, ints),
        report_starts=np.arange(0, 2 * count + 1, 2),
        report_tables=report_tables,
        port_starts=zeros(count + 1, longs),
        port_in=zeros(2 * count, ints),
        port_out=zeros(2 * count, ints),
        port_node=zeros(2 * count, ints),
        has_parent=zeros(count, flags),
        counts_updates=ones.astype(flags),
    )
    run = new_pass(tables.starts.size - 1, count, 2 * count)
    run.enabled[: factors + count] = True
    return Buckets(
        converted=zeros(1024, longs),
        tables=tables,
        nodes=nodes,
        run=run,
        scratch=new_scratch(zeros(count, ints), factors + beliefs + 2 * count + 3, MOST_AXES, most_states),
        graph=new_graph(zeros(count), part.edges),
        whole_order=part.order.copy(),
        table_of=table_of,
        kept_variables=kept_variables,
        kept_factors=kept_factors,
        first_likelihood=factors,
        first_belief=(factors + 5 * count + 1) * part.counts,
        first_entry=tables.arena.size - part.room,
        most_entries=float(part.most_entries),
        entries_per_end=float(tuning.GREEDY_ENTRIES_PER_END) if part.improves else math.inf,
        work_per_end=tuning.BUCKET_WORK_PER_END,
        needed=zeros(count, flags),
        masked=zeros(factors, flags),
        factors=zeros(factors + count, ints),
        implied=zeros(count, ints),
        parts=zeros(factors + count, ints),
        worths=zeros(factors + count, longs),
        is_zero=zeros(factors + count, flags),
        unproven=zeros(factors + count + 1, ints),
        leaders=zeros(count + 1, ints),
        is_kept=zeros(count + 1, flags),
        witness=zeros(count, ints),
        first_guess=zeros(count, ints) - 1,
        redraws=zeros(count, ints),
        random=zeros(1, longs),
        orders=zeros(3 * count, ints),
        step_of=zeros(count, ints),
        marks=zeros(count, ints),
        parents=zeros(count, ints),
        first_child=zeros(count, ints),
        next_child=zeros(count, ints),
        toward=zeros(count, ints),
        replied=zeros(count, flags),
        beliefs=zeros(beliefs, ints),
        free_starts=zeros(factors + count + 1, longs),
        free_scopes=zeros(ends + count, ints),
        neighbour_starts=zeros(count + 1, longs),
        neighbours=zeros(part.edges, ints),
        weights=zeros(count),
        zeros=zeros(count),
        ones=ones,
        stages=zeros(count, ints),
        goes_last=zeros(count, flags),
    )


def _freest_states(model: FrozenModel) -> Ints:
    """Return the state of each variable that rules out least in its children's tables, as a pedigree's hybrids do."""
    starts, scores = model.state_starts, np.zeros(model.state_count)
    for group in model.groups:
        zeros = group.values == (-np.inf if group.logarithmic else 0.0)
        for axis in range(group.arity - (model.table_of is not None)) if zeros.any() else ():
            shares = (
                np.einsum(zeros, range(zeros.ndim), [0, axis + 1], dtype=float)
                * group.shape[axis]
                / zeros[0].size
            )
            np.add.at(scores, starts[group.scopes[:, axis], None] + np.arange(group.shape[axis]), shares)
    return (np.lexsort((scores, row_of_each(starts)))[starts[:-1]] - starts[:-1]).astype(np.int32)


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

    def _guessing(self, thread: int) -> Buckets:
        """Return a thread's buckets, ready to seek witnesses. The first thread asks before any other starts."""
        buckets, model = self._copies(thread + 1)[thread], self.part.model
        if buckets.first_guess[0] < 0:
            make = partial(_freest_states, model)
            buckets.first_guess[:] = (
                self.buckets[0].first_guess if thread else kept_for_model(model, "guess", None, make)
            )
        return buckets

    def set_tables(self, mail: Mailbox, groups: tuple[FactorGroup, ...]) -> None:
        self.part = replace(self.part, model=replace(self.part.model, groups=groups))
        for buckets in self.buckets:
            _write_groups(buckets.tables, groups)

    def answer_query(
        self, query: Query, task: Task, wanted: Ints, needs_log_z: bool = True
    ) -> tuple[float, Floats, int, int]:
        """Return log Z, a log score or NaN; the answer; the messages sent; and the work.

        The answer is a joint; or has every state's probability, or every variable's state, with zeros where not asked.
        """
        model, asked = self.part.model, _ASKED[task]
        places, width = model.state_starts, model.state_count
        if asked == BEST:
            places, width = np.full(model.variable_count, -1), model.variable_count
            places[wanted], places[query.fixed] = wanted, query.fixed
        elif asked == JOINT and (width := answer_width(model, task, wanted)) > tuning.MOST_JOINT_ENTRIES:
            return math.nan, NO_FLOATS, 0, 0
        log_z, out = self._log_z, np.zeros(width)
        _, updates, work = answer_cases(
            (self.buckets or self._copies(1))[0] if needs_log_z else self._guessing(0),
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
            needs_log_z,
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
            buckets = self.buckets[thread] if needs_log_z else self._guessing(thread)
            return answer_cases(
                buckets, *given, masked, wanted, places, *found, *limits, NO_FLOATS, asked, needs_log_z
            )

        yield from self._share_among_threads(mail, cases.size, answer, tuning.CASE_SHARES_PER_THREAD)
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

        yield from self._share_among_threads(mail, cases.size, count, 1)  # So that sums repeat bit for bit.
        return log_z, sum((counts[thread] for thread in sorted(counts)), np.zeros(size))

    def _share_among_threads(
        self, mail: Mailbox, count: int, answer: Callable[[int, slice, int], tuple[int, int, int]], each: int
    ) -> Steps[None]:
        """Call answer(thread, rows, budget) until all rows are done. Threads join once the work is seen to be large.

        The rows are cut into up to `each` shares a thread. It takes its own first, and then the next that is left.
        """
        shares, budget = [range(count)] * (count > 0), tuning.TREE_WORK_FOR_THREADS // 8

        def take_shares(thread: int) -> None:
            for at in chain([thread], others):
                found[at] = answer(thread, slice(shares[at].start, shares[at].stop), budget)

        while shares and not mail.interrupted:
            self._copies(threads := min(self.part.threads, len(shares)))
            others, found = iter(range(threads, len(shares))), np.empty((len(shares), 3), np.int64)
            on_threads(take_shares, threads)
            done, updates, work = found.T
            shares = [left for share, rows in zip(shares, done, strict=True) if (left := share[rows:])]
            work_left = sum(map(len, shares)) * work.sum() / done.sum()
            most = self.part.threads * each if self.part.threads > 1 else 1
            wished = min(most, 1 + work_left // tuning.TREE_WORK_FOR_THREADS)
            while 0 < len(shares) < wished and len(longest := max(shares, key=len)) > 1:
                shares.remove(longest)
                shares += [longest[: len(longest) // 2], longest[len(longest) // 2 :]]
            budget = tuning.CASE_WORK_PER_STEP // max(len(shares) // self.part.threads, 1)
            mail.status.updates += int(updates.sum())
            mail.status.work += int(done.sum())
            yield float(work.sum()) / tuning.WORK_PER_UPDATE
