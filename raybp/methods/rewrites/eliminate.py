"""Maximise or sum out the variables with small buckets, before a local search."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints
from raybp.errors import Contradiction
from raybp.methods.rewrites.simplify import model_of
from raybp.model import FrozenModel
from raybp.model.tables import log_sum
from raybp.request.tasks import Request


@dataclass(frozen=True, eq=False)
class Eliminated:
    """A variable that has gone has one state. Its likeliest state is a function of some that went later or stayed."""

    model: FrozenModel
    log_constant: float
    steps: list[tuple[int, list[int], np.ndarray]]

    def request(self, original: Request) -> Request:
        return original

    def restore_states(self, states: Ints) -> Ints:
        states = states.copy()
        for variable, others, best in reversed(self.steps):
            states[:, variable] = best[tuple(states[:, others].T)]
        return states

    def restore_probabilities(self, probabilities: Floats) -> Floats:
        raise NotImplementedError("Variables are eliminated only in a search for the best assignment.")


def max_eliminate(model: FrozenModel, most: int) -> Eliminated:
    """Maximise out up to `most` cheap variables of hard constraints.

    Such a variable, like a link in a chain of OR gates, can change only together with its neighbours. With it
    gone, they can change one at a time.
    """
    constrained = [g.scopes[(g.log_rows() == -np.inf).any(axis=1)].ravel() for g in model.groups]
    candidates = np.concatenate([np.empty(0, np.int32), *constrained])
    return eliminate(model, set(candidates.tolist()), most, tuning.LARGEST_ELIMINATED_BUCKET, maximise=True)


def eliminate(
    model: FrozenModel, candidates: set[int], most: int, largest: int, maximise: bool
) -> Eliminated:
    """Take up to `most` candidates out of a simplified model, smallest bucket first, up to `largest` entries."""
    if not candidates or model.factor_count > 20 * most:
        return Eliminated(model, 0.0, [])
    sizes: list[int] = model.cardinalities.tolist()
    tables: dict[int, tuple[list[int], Floats]] = {}
    holders: dict[int, set[int]] = defaultdict(set)

    def add(number: int, scope: list[int], logs: Floats) -> None:
        tables[number] = (scope, logs)
        for variable in scope:
            holders[variable].add(number)

    def bucket(variable: int) -> tuple[int, int, list[int]]:
        scope = {other for number in holders[variable] for other in tables[number][0]}
        return math.prod(sizes[other] for other in scope), variable, sorted(scope - {variable})

    for group in model.groups:
        for table in zip(group.ids.tolist(), group.scopes.tolist(), group.values, strict=True):
            add(*table)
    queue, steps = sorted(map(bucket, candidates)), list[tuple[int, list[int], np.ndarray]]()
    while queue and queue[0][0] <= largest and len(steps) < most:
        size, variable, _ = heapq.heappop(queue)
        if (now := bucket(variable))[0] > size:
            heapq.heappush(queue, now)
            continue
        axes = [*now[2], variable]
        total = np.zeros([sizes[other] for other in axes])
        for number in sorted(holders.pop(variable)):
            scope, logs = tables.pop(number)
            moved = logs.transpose(np.argsort([axes.index(other) for other in scope]))
            total += moved.reshape([sizes[other] if other in scope else 1 for other in axes])
            for other in scope:
                holders[other].discard(number)
        if total.max() == -np.inf:
            raise Contradiction
        add(
            model.factor_count + len(steps),
            axes[:-1],
            total.max(axis=-1) if maximise else log_sum(total, -1)[..., 0],
        )
        steps.append((variable, axes[:-1], total.argmax(axis=-1)))
        sizes[variable] = 1

    alike = defaultdict(list)
    for scope, logs in tables.values():
        alike[np.shape(logs)].append((scope, logs))
    constant = float(sum(logs for _, logs in alike.pop((), [])))
    stacked = [
        (np.array([scope for scope, _ in each], np.int32), np.stack([logs for _, logs in each]))
        for each in alike.values()
    ]
    return Eliminated(model_of(model, np.array(sizes, np.int32), stacked), constant, steps)
