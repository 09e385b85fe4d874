"""The shard that holds a whole forest."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp._numba.arithmetic import Offsets
from raybp.allocation import aligned
from raybp.arrays import NO_IDS, Floats, Ints, Longs, as_index, is_increasing, log, starts_of
from raybp.methods.forest.kernels import inputs, passes
from raybp.methods.forest.kernels.blocks import LANES, Blocks
from raybp.methods.forest.kernels.inputs import FREE, JOINT, MESSAGE, TABLE, Tables, Variables
from raybp.methods.forest.kernels.order import FIELDS, Forest
from raybp.methods.forest.layout import ForestLayout, joining, pieces, without_blocks
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.results.table_groups import TableGroup
from raybp.runtime.shard import Mailbox, Shard, Steps
from raybp.threads import on_threads

_SPARES = 64  # Blocks for each thread. Most are empty, and keep the threads' flags on different cache lines.
_LINE, _NEVER_REUSED = 8, 2**22  # Floats.


@dataclass(frozen=True, eq=False)
class ForestPart:
    layout: ForestLayout
    cardinalities: Ints
    groups: tuple[FactorGroup, ...]
    directed: bool


class Answer(NamedTuple):
    log_total: float
    probabilities: Floats | None = None
    states: Ints | None = None
    tables: tuple[TableGroup, ...] = ()
    scored: bool = False


def _padded(size: int) -> int:
    return (size + LANES - 1) & -LANES


def _room(rows: int, columns: int) -> int:
    """The weights of a table's block. Kernels read whole sets of rows."""
    return _padded(rows) * _padded(columns)


def _writable(array: Any) -> Any:
    return array if array.flags.writeable else array.copy()


def _in_order(values: Floats) -> Floats:
    """Return values that a kernel can read at their address."""
    return (
        np.ascontiguousarray(values, np.float64)
        if values.flags.aligned
        else np.array(values, np.float64, order="C")
    )


@cache
def _let_malloc_keep_memory() -> None:
    """glibc maps an array afresh until one as large has been freed, and then keeps up to twice that for reuse."""
    np.empty(_NEVER_REUSED - 2**12)


def _weights_and_exponents(size: int) -> tuple[Floats, Floats]:
    """Return two empty arrays. The second is seldom touched, so it is too large to take up what malloc keeps."""
    _let_malloc_keep_memory()
    return aligned(np.float64, size)[0], np.empty(max(size, _NEVER_REUSED))[:size]


def _at_once(work: int) -> int:
    return max(tuning.TREE_WORK_PER_STEP // (work + passes.STEP_WORK), 1)


class ForestShard(Shard):
    """Its status counts as work the steps of each pass that are done.

    Its blocks are those of the variables, the roots' parent, the unit, each thread's spares, and the tables.
    """

    def __init__(self, index: int, part: ForestPart) -> None:
        super().__init__(index, part)
        pairs, *arrays = part.layout.forest
        # A kernel's one signature cannot take read-only arrays, as Ray delivers them, inside a tuple.
        forest = self._forest = Forest(pairs, *map(_writable, arrays))
        self._bounds, self._threads, self._count = (
            part.layout.bounds,
            part.layout.threads,
            part.cardinalities.size,
        )
        groups, count = joining(part.groups), self._count
        self._sizes, self._numbers = aligned(np.uint32, count + 1, forest.axes.size + 1)
        self._sizes[:-1], self._sizes[-1] = part.cardinalities.view(np.uint32), 1
        most_states, rooms, first = int(self._sizes.max()), list[int](), 0
        largest = joint = 0
        for group in groups:
            axes, entries = forest.axes[first : first + len(group)], group.values[0].size
            used = inputs.number_sources(axes, len(rooms), self._numbers[first : first + len(group)])
            for axis, size in enumerate(group.shape):
                room = _room(entries // size, size) * (used >> axis & 1)
                rooms.append(room * group.shared)
                largest, joint = max(largest, room), max(joint, entries // size * (group.arity > 2))
            first += len(group)
        self._numbers[-1] = len(rooms)  # A table of ones, for roots and masked factors.
        rooms.append(max(_room(most_states, 1), largest * part.directed))
        spares = np.zeros((self._threads, _SPARES), np.int64)
        spares[:, [MESSAGE, JOINT, TABLE, -1]] = most_states, joint, largest, 2 * _LINE
        self._other_sizes = np.concatenate([[1], spares.flat, rooms], dtype=np.uint32, casting="unsafe")
        self._starts = self._placed(self._sizes)
        self._at_once = _at_once(LANES * int(self._starts[self._count]) // self._count)  # Variables.
        self.set_tables(self.mail, part.groups)

    def _placed(self, sizes: Offsets) -> Offsets:
        """Return where each block starts, if those of the variables have these sizes."""
        (starts,) = aligned(np.uint32, sizes.size + self._other_sizes.size + 1)
        starts[0] = 0
        inputs.place_blocks(sizes, starts)
        inputs.place_blocks(self._other_sizes, starts[sizes.size :])
        return starts

    def set_tables(self, mail: Mailbox, groups: tuple[FactorGroup, ...]) -> None:
        self._groups = tuple(
            g if (values := _in_order(g.values)) is g.values else replace(g, values=values) for g in groups
        )

    def pass_messages(self, mail: Mailbox, query: Query, task: Task, factors: Ints | None) -> Steps[Answer]:
        """Return log Z or the best log score, and whatever else the task needs, such as the beliefs of `factors`."""
        steps = self._answer(mail, query, task, factors)
        while not mail.interrupted:
            before = mail.status.work
            try:
                next(steps)
            except StopIteration as stop:
                return stop.value
            yield mail.status.work - before
        return Answer(0.0)

    def _answer(
        self, mail: Mailbox, query: Query, task: Task, factors: Ints | None
    ) -> Generator[None, None, Answer]:
        count, starts, logs = self._count, self._starts, list[float]()
        if (leaves := without_blocks(self._forest, self._groups, query, task)).size:
            sizes = self._sizes.copy()
            sizes[leaves] = 0
            starts = self._placed(sizes)
        is_leaf = np.zeros(count + 1, np.bool_) if task is Task.FACTORS else self._forest.is_leaf
        variables = Variables(
            self._sizes, aligned(np.int32, count + 1)[0], is_leaf, np.zeros(count + 1, np.bool_)
        )
        variables.states[:], variables.states[as_index(query.fixed)] = FREE, query.states
        blocks = Blocks(
            *_weights_and_exponents(LANES * int(starts[-1])), starts, np.zeros(starts.size, np.bool_)
        )
        tables = yield from self._tables(blocks, query, logs)
        yield from self._multiply_unary(variables, blocks, query, logs)
        state, budget = (self._forest, variables, blocks, tables), tuning.TREE_WORK_PER_STEP

        def collect(thread: int, step: int, end: int) -> int:
            step, taken = passes.collect(*state, self._spare(thread), step, end, budget, task is Task.MAP)
            logs.append(taken)
            return step

        def go_back(thread: int, step: int, end: int) -> int:
            if task is Task.MAP:
                return passes.backtrack(*state, self._spare(thread), step, end, budget)
            return passes.distribute(*state, self._spare(thread), step, end, budget, addresses)

        subtrees, top = list(pairwise(self._bounds)), [(self._bounds[-1], self._forest.steps.size // FIELDS)]
        for ranges in (subtrees, top) if query.fixed.size else ():
            is_unfinished = True
            while is_unfinished:  # The steps that this takes need nothing on the way back.
                some = [(step, min(end, step + tuning.VARIABLES_AT_ONCE)) for step, end in ranges]
                reached = _on_each(partial(inputs.take_observed_leaves, *state), some)
                taken = [after - before for after, (before, _) in zip(reached, some, strict=True)]
                ranges[:] = [(step, end) for step, (_, end) in zip(reached, ranges, strict=True)]
                mail.status.work += sum(taken) * (1 if task is Task.LOG_Z else 2)
                is_unfinished = tuning.VARIABLES_AT_ONCE in taken
                yield
        for piece in pieces(count + 1, self._at_once):
            inputs.begin(variables, blocks, *piece)
            yield
        for ranges in (subtrees, top):
            yield from _advance(mail, collect, ranges)
        mail.status.updates, root = self._forest.axes.size, LANES * int(starts[count])
        log_total = math.fsum([*logs, float(log(blocks.weights[root]))])
        if task is Task.LOG_Z or log_total == -math.inf:
            return Answer(log_total)
        blocks.weights[root], variables.states[-1] = 1.0, 0
        beliefs, addresses = self._room_for_beliefs(factors if task is Task.FACTORS else NO_IDS)
        for ranges in (top, subtrees):
            yield from _advance(mail, go_back, [(last - 1, first - 1) for first, last in ranges])
        if task is Task.MAP:
            # Logs of a wide range can cancel, and leave the total with fewer digits than the best entries have.
            return Answer(log_total, states=variables.states[:-1], scored=not blocks.wide[-1])
        mail.status.updates, end = sum(group.scopes.size for group in joining(self._groups)), 0
        if task is Task.FACTORS:
            for _, scopes, belief in beliefs:
                if belief.ndim == 2:
                    belief[:] = blocks.weights[
                        LANES * starts[scopes].astype(int) + np.arange(belief.shape[1])
                    ]
            return Answer(log_total, tables=tuple(beliefs))
        has_gaps = query.fixed.size or np.bitwise_or.reduce(self._sizes[:-1]) % LANES
        out = np.zeros(int(self._sizes.sum(dtype=np.int64)) + LANES) if leaves.size else blocks.weights
        for first, last in pieces(count if has_gaps else 0, self._at_once):
            end = passes.remove_padding(variables, blocks, first, last, out, end)
            yield
        return Answer(log_total, out[: end or root])

    def _spare(self, thread: int) -> int:
        return self._count + 2 + _SPARES * thread

    def _tables(self, blocks: Blocks, query: Query, logs: list[float]) -> Generator[None, None, Tables]:
        """Say where each factor's table is, and write the blocks that come after those of the variables."""
        groups, sources, first = joining(self._groups), list[list[int]](), 0
        for group in groups:
            entries = group.values[0].size
            step = 0 if group.shared else 8 * entries
            until = first + len(group) - (LANES - 1) if step and max(group.shape) <= LANES else 0
            for axis, size in enumerate(group.shape):
                shape = entries // size, size, math.prod(group.shape[axis + 1 :])
                sources.append(
                    [group.values.ctypes.data - step * first, step, *shape, group.logarithmic, 0, until]
                )
            first += len(group)
        numbers = self._numbers
        if query.masked.size:
            numbers = np.where(np.append(_is_masked(groups, query), False), numbers[-1], numbers)
        flat = np.array([*sources, [0] * inputs.SOURCE], np.int64).reshape(-1)
        tables = Tables(numbers, flat, self._spare(self._threads), self._count + 1)
        unit, ones = (LANES * int(blocks.starts[block]) for block in (tables.unit, -2))
        blocks.weights[unit:ones], blocks.weights[ones:], blocks.weights[unit] = 0.0, 1.0, 1.0
        scales = np.zeros(len(sources) + 1)
        for number in np.flatnonzero(np.diff(blocks.starts[tables.first : -1])).tolist():
            scales[number] = inputs.write_shared(blocks, tables, number)
            if sources[number][inputs.COLUMNS] <= LANES and not blocks.wide[tables.first + number]:
                flat[inputs.SOURCE * number + inputs.NARROW] = LANES * int(
                    blocks.starts[tables.first + number]
                )
            yield
        if scales.any():
            logs.extend(np.bincount(numbers, minlength=scales.size) * scales)
        return tables

    def _multiply_unary(
        self, variables: Variables, blocks: Blocks, query: Query, logs: list[float]
    ) -> Iterator[None]:
        """Give each variable the product of its likelihood and its unary factors."""

        def multiply(
            ids: Ints, values: Floats, starts: Longs | range | None, logarithmic: bool
        ) -> Iterator[None]:
            """starts: those of the rows of `values`, unless one row is shared."""

            def own(thread: int, first: int, last: int) -> float:
                rows = ids[first:last], kept if starts is None else kept[starts[first] : starts[last]]
                return inputs.multiply_rows(
                    variables, blocks, self._spare(thread), *rows, starts is None, logarithmic
                )

            kept = _in_order(values).reshape(-1)
            # Rows are read as whole vectors.
            kept = np.append(kept, np.zeros(LANES)) if starts is None else kept
            is_large = (
                kept.size * (tuning.WORK_PER_EXP if logarithmic else 1) >= tuning.FOREST_ROW_WORK_FOR_THREADS
            )
            threads = self._threads if self._threads > 1 and is_large and is_increasing(ids) else 1
            for first, last in pieces(ids.size, threads * self._at_once):
                cuts = [first + (last - first) * thread // threads for thread in range(threads + 1)]
                logs.extend(
                    _on_each(own, [(thread, *cuts[thread : thread + 2]) for thread in range(threads)])
                )
                yield

        for group in self._groups:
            if not group.arity:
                logs.extend(query.factor_scores([group], variables.states))
            elif group.arity == 1:
                kept = group.take(np.flatnonzero(~_is_masked([group], query))) if query.masked.size else group
                starts = None if kept.shared else range(0, kept.values.size + 1, group.shape[0])
                yield from multiply(kept.scopes.reshape(-1), kept.values, starts, kept.logarithmic)
        if query.weighted.size:
            yield from multiply(query.weighted, query.weights, query.weight_starts, query.logarithmic)

    def _room_for_beliefs(self, factors: Ints | None) -> tuple[list[TableGroup], Longs]:
        """Return tables for the beliefs of these factors, or of all, and the address of each that passes messages."""
        beliefs, addresses = [], [np.empty(0, np.int64)]
        others = [group for group in self._groups if group.arity < 2]
        for group in [*joining(self._groups), *others] if factors is None or factors.size else []:
            wanted = np.ones(len(group), np.bool_) if factors is None else np.isin(group.ids, factors)
            belief = np.ones((np.count_nonzero(wanted), *group.shape))
            if belief.size:
                beliefs.append(TableGroup(group.ids[wanted], group.scopes.compress(wanted, axis=0), belief))
            if group.arity > 1:
                addresses.append(wanted * (belief.ctypes.data + belief[:1].nbytes * starts_of(wanted)[:-1]))
        return beliefs, np.concatenate(addresses)


def _is_masked(groups: list[FactorGroup], query: Query) -> np.ndarray:
    return np.isin(np.concatenate([np.empty(0, np.int32), *(group.ids for group in groups)]), query.masked)


def _on_each(task: Callable[..., Any], arguments: list[Any]) -> list[Any]:
    """Call the task with each of the arguments, on a thread of its own."""
    return on_threads(lambda thread: task(*arguments[thread]), len(arguments))


def _advance(
    mail: Mailbox, task: Callable[[int, int, int], int], ranges: list[tuple[int, int]]
) -> Iterator[None]:
    """Take each range of steps to its end on a thread of its own. task(thread, step, end) returns how far it came."""
    steps, ends = map(list, zip(*ranges, strict=True))
    while steps != ends:
        reached = on_threads(lambda thread: task(thread, steps[thread], ends[thread]), len(steps))
        mail.status.work += sum(abs(after - before) for before, after in zip(steps, reached, strict=True))
        steps[:] = reached
        yield
