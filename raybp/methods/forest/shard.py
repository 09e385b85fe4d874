"""The shard that holds a whole forest."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import preload
from raybp.arrays import Floats, Ints, log
from raybp.methods.forest.kernels import passes
from raybp.methods.forest.kernels.blocks import LANES, Blocks
from raybp.methods.forest.kernels.order import FIELDS, Forest
from raybp.methods.forest.kernels.passes import FREE, JOINT, MESSAGE, STEP_WORK, Variables
from raybp.methods.forest.layout import ForestLayout, joining, pieces
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.runtime.shard import Mailbox, Shard, Steps
from raybp.runtime.threads import on_threads

Answer = tuple[float, np.ndarray | None]

_SPARES = 64  # Blocks for each thread. Most are empty, and keep the threads' flags on different cache lines.


@dataclass(frozen=True, eq=False)
class ForestPart:
    layout: ForestLayout
    cardinalities: Ints
    groups: tuple[FactorGroup, ...]
    directed: bool


def _padded(sizes: Any) -> Any:
    return (sizes + (LANES - 1)) & -LANES


def _block_starts(sizes: list[Any]) -> Offsets:
    starts = np.concatenate([[0], *sizes], dtype=np.uint32, casting="unsafe")
    starts += LANES - 1
    starts //= LANES
    return np.cumsum(starts, out=starts, dtype=np.uint32)


def _new_blocks(starts: Offsets) -> Blocks:
    size = LANES * int(starts[-1])
    return Blocks(np.empty(size), np.empty(size), starts, np.zeros(starts.size, np.bool_))


def _at_once(work: int) -> int:
    return max(tuning.TREE_WORK_PER_STEP // (work + STEP_WORK), 1)


class ForestShard(Shard):
    """Keeps the tables between queries. Its status counts as work the steps of each pass that are done."""

    @classmethod
    def preload(cls) -> None:
        preload(passes.write_tables, passes.begin, passes.multiply_rows, passes.collect)
        preload(passes.distribute, passes.backtrack, passes.remove_padding)

    def __init__(self, index: int, part: ForestPart) -> None:
        super().__init__(index, part)
        pairs, *arrays = part.layout.forest
        # A kernel's one signature cannot take read-only arrays, as Ray delivers them, inside a tuple.
        self._forest = Forest(pairs, *(np.require(array, requirements="W") for array in arrays))
        self._bounds, self._threads, self._directed = part.layout.bounds, part.layout.threads, part.directed
        self._count, self._sizes = (
            part.cardinalities.size,
            np.append(part.cardinalities.view(np.uint32), np.uint32(1)),
        )
        self._most_states = int(self._sizes.max())
        joints = [math.prod(group.shape) // min(group.shape) for group in part.groups if group.arity > 2]
        spares = np.zeros((self._threads, _SPARES), np.uint32)
        spares[:, MESSAGE], spares[:, JOINT], spares[:, -1] = self._most_states, max(joints, default=0), 16
        self._starts = _block_starts([self._sizes, spares.reshape(-1)])
        self.set_tables(self.mail, part.groups)

    def set_tables(self, mail: Mailbox, groups: tuple[FactorGroup, ...]) -> None:
        self._groups, self._has_tables = groups, False

    def pass_messages(self, mail: Mailbox, query: Query, task: Task) -> Steps[Answer]:
        """Return log Z or the best log score, and all marginals or the best states if the task needs them."""
        steps = self._answer(mail, query, task)
        while not mail.interrupted:
            before = mail.status.work
            try:
                next(steps)
            except StopIteration as stop:
                return stop.value
            yield mail.status.work - before
        return 0.0, None

    def _answer(self, mail: Mailbox, query: Query, task: Task) -> Generator[None, None, Answer]:
        if not self._has_tables:
            yield from self._write_tables()
        variables = Variables(self._sizes, np.full(self._count + 1, FREE, np.int32))
        variables.states[query.fixed] = query.states
        blocks, table_of, logs = _new_blocks(self._starts), self._table_of, [self._log_scale]
        if query.masked.size:
            masked = np.flatnonzero(_is_masked(joining(self._groups), query))
            logs.append(-float(self._scales[table_of[masked]].sum()))
            table_of = table_of.copy()
            table_of[masked] = table_of[-1]
        yield from self._begin(variables, blocks, query, logs)
        state = self._forest, variables, blocks, self._tables, table_of
        budget, steps = tuning.TREE_WORK_PER_STEP, self._forest.steps.size // FIELDS
        root = LANES * int(self._starts[self._count])

        def collect(thread: int, step: int, end: int) -> int:
            step, taken = passes.collect(*state, self._spare(thread), step, end, budget, task is Task.MAP)
            logs.append(taken)
            return step

        def go_back(thread: int, step: int, end: int) -> int:
            kernel = passes.backtrack if task is Task.MAP else passes.distribute
            return kernel(*state, self._spare(thread), step, end, budget)

        subtrees, top = list(pairwise(self._bounds)), [(self._bounds[-1], steps)]
        for ranges in (subtrees, top):
            yield from _advance(mail, collect, ranges)
        mail.status.updates = self._forest.axes.size
        log_total = math.fsum([*logs, float(log(blocks.weights[root]))])
        if task is Task.LOG_Z or log_total == -math.inf:
            return log_total, None
        blocks.weights[root], variables.states[-1] = 1.0, 0
        for ranges in (top, subtrees):
            yield from _advance(mail, go_back, [(last - 1, first - 1) for first, last in ranges])
        if task is Task.MAP:
            return log_total, variables.states[:-1]
        mail.status.updates, end = self._forest.scopes.size, 0
        has_padding = (self._sizes[:-1] & (LANES - 1)).any()
        for first, last in pieces(self._count if has_padding else 0, _at_once(self._most_states)):
            end = passes.remove_padding(variables, blocks, first, last, end)
            yield
        return log_total, blocks.weights[: end or root]

    def _spare(self, thread: int) -> int:
        return self._count + 1 + _SPARES * thread

    def _share(self, task: Callable[[int, int, int], Any], first: int, last: int) -> list[Any]:
        """Call task(thread, first, last) with an equal part of the range for each thread."""
        bounds = [first + (last - first) * thread // self._threads for thread in range(self._threads + 1)]
        return on_threads(lambda thread: task(thread, *bounds[thread : thread + 2]), self._threads)

    def _write_tables(self) -> Iterator[None]:
        """Store each table with its parent's axis last. The last is all ones, for roots and masked factors."""
        groups, forest = joining(self._groups), self._forest
        table_of, axes, sizes = np.empty(forest.axes.size + 1, np.uint32), [], []
        first = count = 0
        for group in groups:
            own, shape = forest.axes[first : first + len(group)], np.array(group.shape)
            rooms, numbers = shape.prod() // shape * _padded(shape), table_of[first : first + len(group)]
            if group.shared:
                np.add(own, np.uint32(count), out=numbers)
                rooms *= [axis in own for axis in range(group.arity)]
                own = np.arange(group.arity, dtype=np.uint8)
            else:
                numbers[:] = np.arange(count, count + len(group), dtype=np.uint32)
            axes.append(own)
            sizes.append(rooms.take(own))
            first, count = first + len(group), count + own.size
        # Kernels read whole sets of rows, and so up to this far past a table's end.
        ones = LANES * _padded(self._most_states) + max(
            [0, *(each.max() for each in sizes if self._directed)]
        )
        tables, scales = _new_blocks(_block_starts([*sizes, [ones]])), np.zeros(count + 1)
        tables.weights[-ones:], table_of[-1], count = 1.0, count, 0

        def write(group: FactorGroup, own: np.ndarray, start: int, _: int, first: int, last: int) -> None:
            values = (group.values if group.shared else group.values[first:last]).reshape(-1)
            shape = np.array(group.shape, np.int32)
            passes.write_tables(
                tables, start + first, values, shape, own[first:last], group.logarithmic, scales
            )

        for group, own in zip(groups, axes, strict=True):
            for first, last in pieces(own.size, _at_once(group.values[0].size)):
                self._share(partial(write, group, own, count), first, last)
                yield
            count += own.size
        self._log_scale = float(scales.take(table_of).sum()) if scales.any() else 0.0
        self._tables, self._table_of, self._scales, self._has_tables = tables, table_of, scales, True

    def _begin(self, variables: Variables, blocks: Blocks, query: Query, logs: list[float]) -> Iterator[None]:
        """Give each variable the product of its evidence, its likelihood and its unary factors."""

        def multiply(ids: Ints, values: Floats, shared: bool, logarithmic: bool) -> None:
            def task(thread: int, first: int, last: int) -> float:
                rows = ids, values.reshape(-1), shared, logarithmic
                return passes.multiply_rows(variables, blocks, self._spare(thread), first, last, *rows)

            logs.extend(self._share(task, int(ids.min()), int(ids.max()) + 1))

        at_once = _at_once(self._most_states)
        for piece in pieces(self._count + 1, at_once):
            self._share(lambda _, first, last: passes.begin(variables, blocks, first, last), *piece)
            yield
        for group in self._groups:
            if not group.arity:
                logs.extend(query.factor_scores([group], variables.states))
            elif group.arity == 1:
                kept = group.take(np.flatnonzero(~_is_masked([group], query))) if query.masked.size else group
                for first, last in pieces(len(kept), _at_once(group.shape[0])):
                    some = kept.take(slice(first, last))
                    multiply(some.scopes.reshape(-1), some.values, some.shared, some.logarithmic)
                    yield
        for first, last in pieces(query.weighted.size, at_once):
            rows = slice(query.weight_starts[first], query.weight_starts[last])
            multiply(query.weighted[first:last], query.weights[rows], False, query.logarithmic)
            yield


def _is_masked(groups: list[FactorGroup], query: Query) -> np.ndarray:
    return np.isin(np.concatenate([np.empty(0, np.int32), *(group.ids for group in groups)]), query.masked)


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
