"""A shard that holds a whole simplified model, and searches for its best assignment on several lanes.

One lane of one shard first works on the upper bound: by TRW-S, and then by mini-buckets of growing size.
Each bound also suggests an assignment. Every other lane, and later that one too, improves assignments.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Ints, along
from raybp.methods.join_graph import kernels as join_kernels
from raybp.methods.join_graph.mini_buckets import join_graph
from raybp.methods.join_graph.part import join_parts
from raybp.methods.join_graph.shard import JoinShard
from raybp.methods.map_search import trws
from raybp.methods.map_search.lanes import CountedSteps, Lanes
from raybp.methods.map_search.local_search import LocalSearch
from raybp.methods.map_search.momentum import Momentum
from raybp.methods.map_search.penalised_model import PenalisedModel, bucket_limit, search_memory
from raybp.methods.rewrites.simplify import model_of
from raybp.model import FrozenModel
from raybp.runtime.shard import Mailbox, Shard, Steps


class Incumbent(NamedTuple):
    """A shard's best assignment, whose score is -inf if it is impossible, and how far bounding has come."""

    states: Ints
    score: float
    upper_bound: float  # -inf: no assignment is possible.
    rounds: int
    residual: float
    is_sweeping: bool  # Whether TRW-S is still at work.


@dataclass(frozen=True, eq=False)
class SearchPart:
    model: FrozenModel
    order: Ints
    bounds: bool
    seed: int
    lanes: int
    threads: int
    memory_limit: int
    tolerance: float
    max_rounds: int


class SearchShard(Shard):
    """Runs local searches side by side. One shard also runs TRW-S, for the bound."""

    def __init__(self, index: int, part: SearchPart) -> None:
        super().__init__(index, part)
        self._part, self._penalised = part, PenalisedModel(part.model)
        self._limit = bucket_limit(part.model, part.lanes, part.memory_limit)
        seeds = np.random.default_rng(part.seed).integers(2**62, size=part.lanes).tolist()
        self._lanes = [LocalSearch(self._penalised, seed, self._limit) for seed in seeds]
        steps: list[Iterator[float]] = [lane.steps() for lane in self._lanes]
        if part.bounds:
            state = self._penalised.new_dual()
            steps[0] = chain(self._sweep(state), self._split_buckets(state), steps[0])
        self._seconds = 0.0
        self._buckets: join_kernels.Clusters | None = None
        self._side_by_side = Lanes(steps, part.threads)
        self._upper, self._rounds, self._residual, self._is_sweeping = math.inf, 0, 2.0, part.bounds

    def search(self, mail: Mailbox, known: Ints | None, seconds: float, in_all: float) -> Steps[Incumbent]:
        """Go on for so many counted seconds of about `in_all`, given the best assignment that any shard has."""
        lanes, rounds = self._lanes, self._rounds
        self._seconds = in_all
        for lane in lanes:
            lane.buckets = self._buckets
            if known is not None:
                lane.remember(np.array(known), lane.score_of(np.array(known)))
        yield from self._side_by_side.advance(mail, seconds)
        mail.status.updates = (self._rounds - rounds) * self._penalised.scores.strides.size
        best, least = max(lanes, key=lambda lane: lane.best_score), self._penalised.least_possible
        score, upper = (value if value >= least else -math.inf for value in (best.best_score, self._upper))
        return Incumbent(best.best_states, score, upper, self._rounds, self._residual, self._is_sweeping)

    def _sweep(self, state: trws.Dual) -> CountedSteps:
        """TRW-S, until its messages settle. A round is a sweep each way."""
        part, penalised, lane = self._part, self._penalised, self._lanes[0]
        scores = penalised.scores
        count, arities = scores.cardinalities.size, np.diff(scores.slot_starts)
        cost = float(np.diff(scores.table_starts) @ arities**2) * tuning.TRWS_SECONDS_PER_ENTRY
        cost += scores.strides.size * tuning.TRWS_SECONDS_PER_SLOT + 2e-5
        steps = math.ceil(cost / tuning.SEARCH_SECONDS_PER_STEP)
        edges = np.linspace(0, count, steps + 1).astype(int).tolist()
        forward = [(first, last, 1) for first, last in pairwise(edges)]
        backward = [(last - 1, first - 1, -1) for first, last, _ in forward[::-1]]
        spent, momentum = 0.0, Momentum(state)
        while True:
            looks = self._rounds % tuning.TRWS_ROUNDS_PER_BOUND == 0 or self._rounds + 1 == part.max_rounds
            states = np.full(count, -1, np.int32) if looks else NO_IDS
            for span in forward + backward:
                trws.sweep(scores, state, *span, states if span[2] > 0 else NO_IDS)
                if looks and span == forward[-1]:
                    lane.offer(states)
                yield cost / len(forward) / 2
            self._rounds, spent = self._rounds + 1, spent + cost
            if looks:
                bound = momentum.upper_bound(scores, penalised.unary)
                self._upper = min(self._upper, bound)
                # Messages far out are all zeros and ones, and only look still.
                if not momentum.has_overshot(bound):
                    self._residual = trws.largest_move(state, momentum.started)
                yield cost
                late = self._rounds >= part.max_rounds or 1.2 * spent > tuning.SHARE_FOR_TRWS * self._seconds
                ends = late or self._residual < part.tolerance
                self._is_sweeping = not ends
                if ends or self._rounds in tuning.TRWS_ROUNDS_TO_POLISH:
                    yield from lane.polish_and_cross(states)
                if ends:
                    return
            momentum.push()

    def _split_buckets(self, state: trws.Dual) -> CountedSteps:
        """Mini-buckets on the tables as TRW-S left them, as large as the time and the memory allow."""
        part, model, bound = self._part, _with_messages(self._part.model, state), tuning.FIRST_BOUND
        spent, building = 0.0, tuning.JOIN_SECONDS_PER_FACTOR * model.factor_count
        # The last graph is still in use while the next, several times its size, is solved.
        room = 0.8 * (part.memory_limit - search_memory(model, part.lanes, self._limit))
        while bound <= tuning.LARGEST_BOUND and building < tuning.STEP_SHARE * self._seconds:
            graph = yield from join_graph(model, part.order, bound)
            spent, cost = spent + building, graph.work * tuning.BUCKET_SECONDS_PER_WORK
            passes = min(
                tuning.MAP_BOUND_PASSES,
                int((tuning.SHARE_FOR_BUCKETS * self._seconds - spent) / (cost + 1e-9)),
            )
            too_long = graph.longest_step * tuning.BUCKET_SECONDS_PER_WORK > tuning.STEP_SHARE * self._seconds
            if graph.memory(model, 1) > room or passes < 1 or too_long:
                return
            buckets, before = JoinShard(0, join_parts(model, graph, 1)[0]), self._upper
            for number in range(1 if graph.is_tree else passes):
                job = buckets.bound(Mailbox(0, 0), 0.0, number)
                try:
                    while True:
                        yield (next(job) or 0.0) * tuning.WORK_PER_UPDATE * tuning.BUCKET_SECONDS_PER_WORK
                except StopIteration as stop:
                    self._upper = min(self._upper, stop.value)
                yield from self._lanes[0].polish_and_cross(self._lanes[0].decoded(buckets.graph, 0.0))
            self._buckets = buckets.graph
            gain, gap = before - self._upper, before - self._lanes[0].best_score
            costly = cost > tuning.STEP_SHARE * self._seconds / 2
            if graph.is_tree or (costly and gain < tuning.WORTHWHILE_GAIN * gap):
                return
            spent = spent + passes * cost
            bound = max(bound, int(graph.sizes.max()) // 2) * tuning.MAP_BOUND_GROWTH


def _with_messages(model: FrozenModel, state: trws.Dual) -> FrozenModel:
    """Return a model with the same scores, in which the messages have gone from the factors to the variables."""
    tables, at = [], 0
    for group in model.groups:
        if group.arity > 1:
            rows = state.messages[at : at + len(group) * sum(group.shape)].reshape(len(group), -1)
            columns = np.split(rows, np.cumsum(group.shape)[:-1], axis=1)
            taken = sum(along(each, axis, group.arity) for axis, each in enumerate(columns))
            tables.append((group.scopes, group.values - taken))
            at += rows.size
    for size in np.unique(model.cardinalities[model.cardinalities > 1]).tolist():
        variables = np.flatnonzero(model.cardinalities == size).astype(np.int32)[:, None]
        tables.append((variables, state.beliefs[model.state_starts[variables] + np.arange(size)]))
    return model_of(model, model.cardinalities, tables)
