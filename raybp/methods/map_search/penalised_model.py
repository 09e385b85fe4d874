"""A simplified model as flat arrays of finite logs, for the search for its best assignment."""

from functools import cached_property

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, row_of_each, starts_of
from raybp.graph.incidence import positions_by_key
from raybp.methods.join_graph.part import log_range
from raybp.methods.map_search.moves import WIDEST, Workspace
from raybp.methods.map_search.trws import Dual, LogPotentials
from raybp.model import FrozenModel


class PenalisedModel:
    """A zero becomes a penalty so large that any assignment with one scores below `least_possible`."""

    def __init__(self, model: FrozenModel) -> None:
        self.penalty = log_range(model) + 2.0
        self.unary = np.zeros(model.state_starts[-1])
        self.least_possible = 1.0 - self.penalty
        tables, strides, ranges = [np.empty(0)], [np.empty(0, np.int64)], [np.empty(0)]
        groups = [group for group in model.groups if group.arity > 1]
        for group in model.groups:
            logs = group.log_rows()
            tops = logs.max(axis=1, keepdims=True)
            ranges.append(group.log_ranges)
            self.least_possible += float(tops.sum())
            logs = np.maximum(logs, tops - self.penalty)
            if group.arity == 1:
                np.add.at(self.unary, model.state_starts[group.scopes] + np.arange(logs.shape[1]), logs)
            else:
                tables.append(logs.ravel())
                strides.append(np.tile(logs.shape[1] // np.cumprod(group.shape), len(group)))
        spans = np.concatenate(ranges)
        self.ranges: Floats = spans[spans > 0] if spans.any() else np.ones(1)  # Of each factor's finite logs.
        lengths = [len(group) for group in groups]
        slot_starts = starts_of(np.repeat([group.arity for group in groups], lengths).astype(np.int64))
        variables = np.concatenate([np.empty(0, np.int32), *(group.scopes.ravel() for group in groups)])
        self.scores = LogPotentials(
            np.array(model.cardinalities),
            np.array(model.state_starts),
            slot_starts,
            variables,
            row_of_each(slot_starts),
            np.concatenate(strides),
            *positions_by_key(variables, model.variable_count),
            starts_of(np.repeat([group.values[0].size for group in groups], lengths).astype(np.int64)),
            np.concatenate(tables),
        )
        self.owners = row_of_each(model.state_starts)  # Each state's variable, and its number there.
        self.labels = np.arange(self.unary.size) - model.state_starts[self.owners]
        self.most_states = int(model.cardinalities.max(initial=1))

    @cached_property
    def losses(self) -> Floats:
        """How far each of the logs, and then each state, falls short of the best in its table."""
        logs = np.concatenate([self.scores.logs, self.unary])
        unary_starts = self.scores.logs.size + self.scores.state_starts
        starts = np.concatenate([self.scores.table_starts[:-1], unary_starts])
        return (
            np.repeat(np.maximum.reduceat(logs, starts[:-1]), np.diff(starts)) - logs if logs.size else logs
        )

    def softened(self, cost: float) -> LogPotentials:
        """Return a copy in which a zero costs only so much more than its table's worst, to let a search through."""
        logs = self.scores.logs
        zeros, worst = self._zeros
        return self.scores._replace(logs=np.where(zeros, np.maximum(logs, worst - cost), logs))

    @cached_property
    def _zeros(self) -> tuple[Flags, Floats]:
        """Flag the logs that stand for zeros, and give the least other log of each one's table."""
        logs, starts = self.scores.logs, self.scores.table_starts
        zeros = self.losses[: logs.size] > self.penalty - 1
        worst = np.minimum.reduceat(np.where(zeros, np.inf, logs), starts[:-1]) if logs.size else logs
        return zeros, np.repeat(worst, np.diff(starts))

    def new_dual(self) -> Dual:
        scores = self.scores
        starts = starts_of(scores.cardinalities[scores.slot_variables])
        table = np.empty(np.diff(scores.table_starts).max(initial=0))
        return Dual(starts, np.zeros(starts[-1]), self.unary.copy(), table, *np.empty((2, self.most_states)))

    def new_moves(self, seed: int, limit: int) -> Workspace:
        """`limit` is the largest that a bucket will be allowed."""
        count, factors = self.scores.cardinalities.size, self.scores.slot_starts.size - 1
        bucket, entries = max(limit, self.most_states), count * (limit // 2 + 1)
        names = ("counts", "status", "waiting", "order", "widths", "sizes")
        per_variable = {name: np.empty(count, np.int32) for name in names}
        return Workspace(
            random=np.array([seed], np.int64),
            positions=np.empty(factors, np.int64),
            fields=np.empty(self.unary.size),
            choices=np.empty(self.unary.size, np.int32),
            marks=np.empty(count, np.int64),
            buckets=np.empty(factors + count, np.int32),
            members=np.empty(count * WIDEST, np.int32),
            first_member=np.empty(count, np.int32),
            next_member=np.empty(count * WIDEST, np.int32),
            message_starts=np.empty(count, np.int64),
            messages=np.empty(entries),
            winners=np.empty(entries, np.int32),
            steps=np.empty(count, np.int64),
            belief=np.empty(bucket),
            offsets=np.empty(bucket, np.uint32),
            own=np.empty(self.most_states),
            **per_variable,
        )


def search_memory(model: FrozenModel, lanes: int, limit: int) -> float:
    """Return the bytes of a search on so many lanes, with buckets of at most `limit` entries."""
    tables = sum(group.values.nbytes for group in model.groups)
    slots = sum(len(group) * sum(size + 2 for size in group.shape) for group in model.groups)
    lane = model.variable_count * (8 * WIDEST + 74 + 6 * limit) + 12 * model.factor_count + 12 * limit
    return float(5 * tables + 32 * slots + lanes * (lane + 2 * tables + 40 * int(model.state_starts[-1])))


def bucket_limit(model: FrozenModel, lanes: int, memory_limit: int) -> int:
    limit = tuning.LARGEST_BUCKET
    while limit > 4 and (
        model.variable_count * limit > 2 * tuning.MOST_MESSAGE_ENTRIES
        or 2 * search_memory(model, lanes, limit) > memory_limit
    ):
        limit //= 2
    return limit
