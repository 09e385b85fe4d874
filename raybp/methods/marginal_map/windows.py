"""One lane of the search: exact marginal MAP in a window of the graph, with all else held fixed.

Every variable has a state, though only those of the maximised ones count. The others stand in for the sum beyond a
window's edge. A window's answer is therefore only a proposal, which is scored on the whole model if that is cheap.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Flags, Floats, Ints, starts_of
from raybp.graph.incidence import Incidence
from raybp.methods.junction_tree.bucket_shard import BucketPart, BucketShard
from raybp.methods.map_search.lanes import CountedSteps
from raybp.methods.map_search.method import rounding
from raybp.model.query import EMPTY_QUERY, Query
from raybp.request.tasks import Task


@dataclass(frozen=True, eq=False)
class WindowPart:
    """A simplified model, with one plan for its windows and perhaps one that sums all but the maximised variables."""

    windows: BucketPart
    scorer: BucketPart | None
    maximised: Flags


def fixing(fixed: Flags, states: Ints) -> Query:
    """Return the query that observes the flagged variables in these states."""
    ids = np.flatnonzero(fixed).astype(np.int32)
    return replace(EMPTY_QUERY, fixed=ids, states=states[ids])


class WindowSearch:
    """Iterated local search. Without a scorer it takes every window at its word, and never kicks."""

    def __init__(self, part: WindowPart, seed: int) -> None:
        self._part, self._random, self._graph = (
            part,
            np.random.default_rng(seed),
            Incidence.of(part.windows.model),
        )
        self._scorer = part.scorer and BucketShard(0, part.scorer)
        self._maximised = np.flatnonzero(part.maximised)
        self._most = np.log([self._graph.variable_count, self._maximised.size])
        # Its variables, and those to maximise.
        self._log_sizes = np.minimum(np.log(tuning.FIRST_WINDOW), self._most)
        self._scores: dict[int, float] = {}  # By the hash of an assignment.
        self._entries = tuning.WINDOW_ENTRIES[0]
        self._windows: dict[int, BucketShard] = {}
        self.states, self.score, self.updates = NO_IDS, -math.inf, 0
        self.best_states, self.best_score = self.states, self.score

    def adopt(self, states: Ints, score: float) -> None:
        """Go on from an assignment, if it is better than any that this lane has."""
        if score > self.best_score + rounding(score) or not self.states.size:
            self.states = self.best_states = np.array(states)
            self.score = self.best_score = score

    def steps(self) -> CountedSteps:
        """Climb in windows that grow while nothing is gained, and kick the assignment between climbs, for ever."""
        while True:
            for self._entries in tuning.WINDOW_ENTRIES:
                yield from self._climb(self._maximised)
                if self._scorer:
                    yield from self._kicks(tuning.KICKS)

    def cross(self, other: Ints) -> CountedSteps:
        """Take over from another assignment each connected region of differences that raises the best score."""
        differs, found = other != self.best_states, np.empty(other.size, np.int32)
        distances = np.where(differs, -1, 0).astype(np.int32)
        for centre in self._random.permutation(np.flatnonzero(differs & self._part.maximised)):
            if distances[centre] < 0:
                region, states = (
                    self._graph.reach(np.array([centre]), distances, found),
                    self.best_states.copy(),
                )
                states[region] = other[region]
                self.adopt(states, (yield from self._score_of(states)))

    def _climb(self, centres: np.ndarray) -> CountedSteps:
        """Move in windows around these variables until each has been in a few without a gain."""
        visits, waiting = np.zeros(self._graph.variable_count), np.zeros(self._graph.variable_count, np.bool_)
        waiting[centres] = True
        while (open_ids := np.flatnonzero(waiting & (visits < tuning.WINDOW_VISITS))).size:
            before = self.score
            block = yield from self._move(int(self._random.choice(open_ids)), 0.0)
            visits[block] += 1
            if self.score > before + rounding(before):
                visits[block], waiting[block] = 0, True

    def _kicks(self, count: int) -> CountedSteps:
        """Move under noise, and climb from there. Go back unless that ends at least as high."""
        for _ in range(count):
            before = self.states
            temperature = math.exp(self._random.uniform(*np.log(tuning.KICK_TEMPERATURES)))
            yield from self._move(int(self._random.choice(self._maximised)), temperature)
            yield from self._climb(np.flatnonzero((self.states != before) & self._part.maximised))
            if self.score < self.best_score:
                self.states, self.score = self.best_states, self.best_score

    def _move(self, centre: int, temperature: float) -> Generator[float, None, Ints]:
        """Maximise in a window around a variable, and return those that could move. Under noise, any move is taken."""
        block, summed = self._window(centre)
        fixed, states = np.ones(self.states.size, np.bool_), self.states.copy()
        fixed[block] = fixed[summed] = False
        query = fixing(fixed, states)
        if temperature:
            starts = starts_of(self._graph.cardinalities[block])
            noise = self._random.gumbel(0, temperature, starts[-1])
            query = replace(query, weighted=block, weight_starts=starts, weights=noise, logarithmic=True)
        total, found = yield from self._solve(self._window_shard(), query, Task.MARGINAL_MAP, block)
        self._resize(grows=not math.isnan(total))
        if math.isnan(total):
            return np.array([centre], np.int32)
        states[block] = found[block]
        score = yield from self._score_of(states)
        if score > self.score or (score > -math.inf and (temperature or score == self.score)):
            fixed[block] = True  # The summed variables follow, as the edge of later windows.
            total, found = yield from self._solve(
                self._window_shard(), fixing(fixed, states), Task.MAP, summed
            )
            if total > -math.inf:
                states[summed] = found[summed]
                self.states, self.score = states, score
        if self.score >= self.best_score:
            self.best_states, self.best_score = self.states, self.score
        return block

    def _window(self, centre: int) -> tuple[Ints, Ints]:
        """Return the variables to maximise, sorted, and those to sum. Both are near the centre."""
        size, most = np.exp(self._log_sizes).round().astype(int).tolist()
        near = self._graph.breadth_first(np.array([centre]), size)[0]
        is_maximised = self._part.maximised[near]
        # Leaving some out breaks loops, so that the others can reach further.
        others = near[is_maximised][1 : most * int(self._random.choice(tuning.WINDOW_SPREADS))]
        block = np.append(self._random.permutation(others)[: most - 1], centre)
        return np.sort(block).astype(np.int32), near[~is_maximised]

    def _resize(self, grows: bool) -> None:
        """Walk along the shapes of window that just fit. It shrinks in longer steps, so that few are too large."""
        side = self._random.integers(2)
        step = tuning.WINDOW_GROWTH * (1 if grows else -tuning.WINDOW_SHRINKING)
        self._log_sizes[side] = np.clip(self._log_sizes[side] + step, 0, self._most[side])

    def _window_shard(self) -> BucketShard:
        if self._entries not in self._windows:
            part = self._part.windows
            own = replace(
                part, most_entries=self._entries, room=min(part.room, self._entries + 2 * self.states.size)
            )
            self._windows = {self._entries: BucketShard(0, own)}
        return self._windows[self._entries]

    def _score_of(self, states: Ints) -> Generator[float, None, float]:
        if not self._scorer or (states[self._maximised] == self.states[self._maximised]).all():
            return self.score
        if (key := hash(states[self._maximised].tobytes())) not in self._scores:
            total, _ = yield from self._solve(
                self._scorer, fixing(self._part.maximised, states), Task.LOG_Z, NO_IDS
            )
            self._scores[key] = -math.inf if math.isnan(total) else total
        return self._scores[key]

    def _solve(
        self, shard: BucketShard, query: Query, task: Task, ids: Ints
    ) -> Generator[float, None, tuple[float, Floats]]:
        total, found, updates, work = shard.answer_query(query, task, ids)
        self.updates += updates
        yield work * tuning.WINDOW_SECONDS_PER_WORK + tuning.WINDOW_SECONDS_PER_CALL
        return total, found
