"""Improve an elimination order by annealing the tree of products that it stands for."""

from collections.abc import Callable
from functools import reduce
from operator import or_

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, inverse, row_of_each, starts_of
from raybp.graph import rotations
from raybp.graph.incidence import Incidence
from raybp.graph.ordering import Elimination
from raybp.graph.rotations import WORD


class Annealer:
    """The heavy part of one order, as a tree. Sets of variables are Python integers until they go to the kernel."""

    def __init__(self, incidence: Incidence, start: Elimination, last: Ints) -> None:
        """`last` are variables to leave out and to eliminate last, as if they were sliced."""
        order, step_of = start.order, inverse(start.order)
        later = np.split(step_of[start.neighbours], start.neighbour_starts[1:-1])
        parents = [int(row.min()) if row.size else -1 for row in later]
        widest = np.diff(start.neighbour_starts).tolist()
        for step, parent in enumerate(parents):
            if parent >= 0:
                widest[parent] = max(widest[parent], widest[step])
        first_left_out = sorted(widest, reverse=True)[tuning.MOST_ANNEALED_VARIABLES :][:1]
        cutoff = max(tuning.SETTLED_DEGREE, *first_left_out, 0)
        moves = np.array(widest) > cutoff
        is_last = np.isin(order, last)
        self._first, self._last = order[~moves & ~is_last], last
        bits = self._number_bits(incidence.cardinalities, order, moves & ~is_last)

        scopes = np.split(step_of[incidence.scopes], incidence.scope_starts[1:-1])
        scopes += [row for step, row in enumerate(later) if not moves[step]]
        buckets: list[dict[int, None]] = [{} for _ in parents]
        for scope in scopes:
            steps = scope.tolist()
            if len(steps) > 1 and moves[min(steps)]:
                buckets[min(steps)][reduce(or_, (bits[step] for step in steps))] = None
        self._grow(buckets, parents)

    @property
    def seconds_per_sweep(self) -> float:
        return self._leaves * (2.2e-8 + 1.6e-9 * self._words)

    def anneal(self, hottest: float, seconds: float, seed: int, stop: Callable[[], bool]) -> Ints:
        """Cool for about `seconds` of counted work, or until told to stop, and return an order."""
        if self._leaves < 3:
            return self._order(self._children, self._sets)
        tree = rotations.new_tree(self._children.copy(), self._sets.copy(), self._powers, seed)
        sweeps = max(1, int(seconds / self.seconds_per_sweep / tuning.TEMPERATURES))
        calls = -(-sweeps * self._leaves // tuning.ROTATIONS_PER_CALL)
        best, least, cost = (self._children, self._sets), np.inf, 0.0
        for temperature in np.geomspace(hottest, tuning.COLDEST, tuning.TEMPERATURES * calls).tolist():
            floor = tuning.FLOOR_SHARE * cost / self._leaves if temperature < tuning.COOL else 0.0
            cost = rotations.anneal(
                tree, self._leaves, temperature, sweeps // calls, tuning.MESSAGE_COST, floor
            )
            if cost < least:
                best, least = (tree.children.copy(), tree.sets.copy()), cost
            if stop():
                break
        return self._order(*best)

    def _number_bits(self, cardinalities: Ints, order: Ints, used: np.ndarray) -> list[int]:
        """Give each used step a bit, in a word that holds variables of one size. Other steps get 0."""
        steps = np.flatnonzero(used)
        steps = steps[np.argsort(cardinalities[order[steps]], kind="stable")]
        sizes, counts = np.unique(cardinalities[order[steps]], return_counts=True)
        words, starts = -(-counts // WORD), starts_of(counts)
        positions = np.arange(steps.size) + (WORD * starts_of(words) - starts)[row_of_each(starts)]
        self._words = max(int(words.sum()), 1)
        self._variables = np.full(self._words * WORD, -1, np.int32)
        self._variables[positions] = order[steps]
        with np.errstate(over="ignore"):
            self._powers = (np.repeat(sizes, words)[:, None] ** np.arange(WORD + 1.0)).ravel()
        self._powers = np.resize(self._powers, self._words * (WORD + 1))
        bits = [0] * order.size
        for step, position in zip(steps.tolist(), positions.tolist(), strict=True):
            bits[step] = 1 << position
        return bits

    def _grow(self, buckets: list[dict[int, None]], parents: list[int]) -> None:
        """Multiply each bucket's tables one after another, and hand the product to its parent."""
        inside: list[int] = []
        items: list[list[int]] = [[] for _ in range(len(buckets) + 1)]
        for step, bucket in enumerate(buckets):
            for scope in bucket:
                if scope.bit_count() > 1 and not any(
                    scope & ~other == 0 and other != scope for other in bucket
                ):
                    items[step].append(len(inside))
                    inside.append(scope)
        self._leaves = len(inside)
        children = [(0, 0)] * self._leaves

        def multiply(left: int, right: int) -> int:
            children.append((left, right))
            inside.append(inside[left] | inside[right])
            return len(inside) - 1

        for step, parent in enumerate([*parents, None]):
            if items[step]:
                product = reduce(multiply, items[step])
                if parent is not None:
                    items[parent].append(product)
        outside = [0] * len(inside)
        for node in range(len(inside) - 1, self._leaves - 1, -1):
            left, right = children[node]
            outside[left], outside[right] = outside[node] | inside[right], outside[node] | inside[left]
        rows = ((a & b).to_bytes(8 * self._words, "little") for a, b in zip(inside, outside, strict=True))
        self._sets = np.frombuffer(b"".join(rows), "<i8").astype(np.int64)
        self._children = np.array(children, np.int32).ravel()

    def _order(self, children: Ints, sets: np.ndarray) -> Ints:
        """Each variable goes at the node where it stops being shared, and one in a single leaf goes first."""
        pairs, rows = children.reshape(-1, 2), sets.reshape(-1, self._words)
        listed, downward = pairs.tolist(), [len(pairs) - 1] if self._leaves > 1 else []
        for node in downward:
            downward.extend(child for child in listed[node] if child >= self._leaves)
        upward = np.array(downward[::-1], np.int32)
        summed = (rows[pairs[upward, 0]] | rows[pairs[upward, 1]]) & ~rows[upward]
        bits = np.unpackbits(summed.astype("<i8").view(np.uint8), axis=1, bitorder="little")
        positions = np.nonzero(bits)[1]
        shared = self._variables[positions]
        lone = np.setdiff1d(self._variables[self._variables >= 0], shared)
        return np.concatenate([self._first, lone, shared, self._last]).astype(np.int32)
