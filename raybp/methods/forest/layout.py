"""The order in which a forest's factors send, and how threads share it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raybp import tuning
from raybp.allocation import aligned
from raybp.arrays import NO_IDS, Ints, Longs, starts_of
from raybp.graph.incidence import positions_by_key
from raybp.methods.forest.chain import chain_steps
from raybp.methods.forest.kernels import order
from raybp.methods.forest.kernels.order import FIELDS, PARENT, Forest
from raybp.model import FactorGroup, FrozenModel
from raybp.model.query import Query
from raybp.request.tasks import Task


@dataclass(frozen=True, eq=False)
class ForestLayout:
    """Factors are numbered as they stand in the `joining` groups.

    Thread t takes the steps from bounds[t] to bounds[t + 1], which are whole subtrees. Those after the last
    bound lie above them all.
    """

    forest: Forest
    bounds: list[int]
    threads: int  # No fewer than take steps. All share the unary factors.

    @property
    def step_count(self) -> int:
        return self.forest.steps.size // FIELDS


def joining(groups: tuple[FactorGroup, ...]) -> list[FactorGroup]:
    """Return the groups that pass messages, pairs first."""
    return sorted((group for group in groups if group.arity > 1), key=lambda group: group.arity)


def without_blocks(forest: Forest, groups: tuple[FactorGroup, ...], query: Query, task: Task) -> Ints:
    """Return the observed leaves, if they have so many states that even leaving room for them would cost."""
    if (
        task is Task.FACTORS
        or max((max(g.shape) for g in joining(groups)), default=0) <= tuning.MOST_UNUSED_STATES
    ):
        return NO_IDS
    return query.fixed[forest.is_leaf[query.fixed]]


def pieces(count: int, size: int | None = None) -> Iterator[tuple[int, int]]:
    """Cut a long loop into calls, between which Ctrl-C is served."""
    size = size or tuning.VARIABLES_AT_ONCE
    return ((first, min(first + size, count)) for first in range(0, count, size))


def order_steps(model: FrozenModel) -> Forest | None:
    """Return the model's factors from the leaves inwards, or None if it has a loop."""
    groups, count = joining(model.groups), model.variable_count
    pairs, factors = sum(len(group) for group in groups if group.arity == 2), sum(map(len, groups))
    larger = [np.full(len(group), group.arity) for group in groups if group.arity > 2]
    forest = Forest(
        pairs,
        2 * pairs + starts_of(np.concatenate([NO_IDS, *larger])),
        np.concatenate([NO_IDS, *(group.scopes.reshape(-1) for group in groups)]).view(np.uint32),
        aligned(np.uint32, FIELDS * count)[0],
        np.empty(factors, np.uint8),
        np.zeros(count + 1, np.bool_),
    )
    # A page of np.zeros that is read before it is written would fault twice.
    links, at, queued, steps = np.full(count, 0, np.int64), 0, 0, 0
    for first, last in pieces(factors):
        order.link_variables(forest, links, first, last)
    for first, last in pieces(count):
        queued = order.queue_leaves(forest, links, first, last, queued)
    state = forest, links, np.zeros(factors - pairs, np.int32)
    while at < queued:
        at, queued, steps = order.remove_leaves(*state, at, at + tuning.VARIABLES_AT_ONCE, queued, steps)
    return forest._replace(steps=forest.steps[: FIELDS * steps]) if queued == count else None


def lay_out(model: FrozenModel, threads: int) -> ForestLayout | None:
    """Order the steps, and share them among threads if that pays. Return None if the model has a loop."""
    groups = joining(model.groups)
    few = min(threads, 2)
    if chain := chain_steps(groups, model.variable_count, threads):
        return ForestLayout(*chain, few)
    if not (forest := order_steps(model)):
        return None
    entries = [group.values[0].size * (1 if group.shared else tuning.WORK_PER_OWN_ENTRY) for group in groups]
    total = sum(each * len(group) for each, group in zip(entries, groups, strict=True))
    threads, count = min(threads, total // tuning.TREE_WORK_FOR_THREADS), forest.steps.size // FIELDS
    if threads < 2 or total < tuning.FOREST_ENTRIES_FOR_THREADS * count:
        return ForestLayout(forest, [0, 0], few)
    work, below = np.repeat(entries, list(map(len, groups))), np.zeros(model.variable_count, np.int64)
    for first, last in pieces(count):
        order.weigh_subtrees(forest, work, below, first, last)

    def share(most: int) -> tuple[int, np.ndarray]:
        loads: Longs = np.zeros(threads, np.int64)
        owners = np.full(model.variable_count + 1, threads, np.int32)
        for first, last in reversed(list(pieces(count))):
            order.share_subtrees(forest, below, most, loads, owners, first, last)
        return int(total - loads.sum() + loads.max()), owners

    # Small subtrees balance well, but a chain has only its two halves to offer.
    _, owners = min(share(total // 2), share(total // (8 * threads)), key=lambda each: each[0])
    steps = forest.steps.reshape(-1, FIELDS)
    bounds, positions = positions_by_key(owners.take(steps[:, PARENT]), threads + 1)
    return ForestLayout(
        forest._replace(steps=steps.take(positions, axis=0).reshape(-1)), bounds[:-1].tolist(), threads
    )
