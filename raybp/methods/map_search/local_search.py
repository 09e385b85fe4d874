"""One lane of the search for the best assignment: propose, polish, and cross with the best so far."""

import math
from collections.abc import Generator

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints
from raybp.methods.join_graph import kernels as clusters
from raybp.methods.map_search import moves as improvement
from raybp.methods.map_search.penalised_model import Landscape

# Yields the counted seconds of each step.
Steps = Generator[float, None, None]


class LocalSearch:
    """A proposal need not beat the best assignment. Crossing keeps whichever of its parts do."""

    def __init__(self, landscape: Landscape, seed: int, limit: int) -> None:
        self._landscape, self._limit = landscape, limit
        self._moves, self._random = landscape.new_moves(seed, limit), np.random.default_rng(seed)
        self.states = np.zeros(landscape.scores.cardinalities.size, np.int32)
        self.score = -math.inf
        self.best_states, self.best_score = self.states, self.score  # Over all fresh starts, and all lanes.
        self.buckets: clusters.Clusters | None = None  # Mini-buckets, once some have been solved.
        self._everything = np.ones(landscape.unary.size, np.bool_)
        low, high = np.quantile(landscape.ranges, [0.05, 0.95])
        self._scales = (math.log(low / 8), math.log(high))
        self._good_scales: list[float] = []
        self._seconds = self._gained_at = 0.0

    def offer(self, states: Ints) -> bool:
        """Keep an assignment unless it is worse. Return whether it is better."""
        score = self.score_of(states)
        better = score > self.score + 1e-12 * abs(score)
        if score >= self.score:
            self.states, self.score = states.copy(), score
            self.remember(self.states, score)
        self._gained_at = self._seconds if better else self._gained_at
        return better

    def remember(self, states: Ints, score: float) -> None:
        if score > self.best_score:
            self.best_states, self.best_score = states, score

    def steps(self) -> Steps:
        """Share the time equally among the kinds of proposal, for ever. Start afresh whenever gains stop."""
        kinds = (
            self._cool_from_chaos,
            self._follow_buckets,
            self._guide,
            self._reheat,
            self._perturb,
            self._deepen,
        )
        spent, began, tries = [0.0] * len(kinds), 0.0, 0
        while True:
            kind, tries = spent.index(min(spent)), tries + 1
            idle, patience = (
                self._seconds - self._gained_at,
                self._gained_at - began + tuning.RESTART_PATIENCE * self._seconds,
            )
            if idle > patience and tries > 3 * len(kinds):
                yield from self.absorb(self.best_states.copy())
                self.score, began, tries, kind = -math.inf, self._seconds, 0, int(self._random.integers(2))
            for seconds in kinds[kind]():
                spent[kind] += seconds
                self._seconds += seconds
                yield seconds

    def absorb(self, states: Ints, scale: float | None = None) -> Steps:
        """Polish a proposal, and cross it with the best assignment."""
        score, landscape = self.score_of(states), self._landscape
        improved = self.offer(states)
        for _ in range(8):
            yield self._optimise(states, self._candidates(), tuning.SMALL_BUCKET)
            before, score = score, self.score_of(states)
            if score <= before + 1e-12 * abs(score):
                break
        theirs = landscape.labels == self.states[landscape.owners]
        if score < self.score:
            theirs, states = landscape.labels == states[landscape.owners], self.states.copy()
        yield self._optimise(states, theirs, self._limit)
        if (self.offer(states) or improved) and scale is not None:
            self._good_scales.append(scale)

    def score_of(self, states: Ints) -> float:
        return improvement.score(self._landscape.scores, self._moves, self._landscape.unary, states)

    def _optimise(self, states: Ints, allowed: Flags, limit: int, unary: Floats | None = None) -> float:
        landscape = self._landscape
        unary = landscape.unary if unary is None else unary
        work = improvement.optimise(
            landscape.scores, self._moves, unary, states, allowed, min(limit, self._limit)
        )
        return work * tuning.MOVE_SECONDS_PER_ENTRY + tuning.MOVE_SECONDS_PER_CALL

    def _candidates(self) -> Flags:
        """With many states, fewer candidates each let more variables move together."""
        landscape, draw = self._landscape, self._random.random()
        if landscape.most_states <= 3 or draw < 0.4:
            return self._everything
        chosen = self._random.random(landscape.most_states) < 1 / landscape.most_states
        chosen[self._random.integers(landscape.most_states)] = True
        few = landscape.scores.cardinalities[landscape.owners] <= 2
        if draw < 0.7:  # The same labels everywhere, as in an expansion move.
            return chosen[landscape.labels] | few
        return (self._random.random(few.size) * landscape.scores.cardinalities[landscape.owners] < 2) | few

    def _scale(self) -> float:
        """Draw a temperature: near one that has paid lately, or from the whole range of the model's logs."""
        if self.best_score < self._landscape.least_possible and self._random.random() < 0.7:
            return self._landscape.penalty * self._random.uniform(0.1, 0.6)
        if self._good_scales and self._random.random() < 0.5:
            return self._random.choice(self._good_scales[-8:]) * math.exp(self._random.normal(0, 0.3))
        return math.exp(self._random.uniform(*self._scales))

    def _anneal(self, states: Ints, hottest: float, coldest: float, share: float) -> Steps:
        """Proposals take longer as the search goes on."""
        landscape = self._landscape
        per_sweep = tuning.MOVE_SECONDS_PER_OFFER * (landscape.unary.size + landscape.scores.strides.size / 4)
        sweeps = tuning.FIRST_SWEEPS + int(share * tuning.SHARE_PER_PROPOSAL * self._seconds / per_sweep)
        scores = landscape.softened(hottest * self._random.choice([2, 4, 8, 1e9]))
        temperatures, done, length = np.geomspace(hottest, coldest, min(sweeps, 10**6)), 0, 2
        while done < temperatures.size:
            some = temperatures[done : done + length]
            work = improvement.anneal(scores, self._moves, landscape.unary, states, some)
            seconds, done = work * tuning.MOVE_SECONDS_PER_OFFER + tuning.MOVE_SECONDS_PER_CALL, done + length
            length = max(2, min(4 * length, int(length * tuning.MOVE_SECONDS_PER_STEP / seconds)))
            yield seconds

    def _cool_from_chaos(self) -> Steps:
        scale, states = (
            self._scale(),
            self._random.integers(self._landscape.scores.cardinalities, dtype=np.int32),
        )
        yield from self._anneal(
            states, scale, scale / self._random.choice([5, 20, 100]), self._random.random()
        )
        yield from self.absorb(states, scale)

    def _reheat(self) -> Steps:
        scale, states = self._scale(), self.states.copy()
        yield from self._anneal(states, scale, scale / 8, self._random.random() ** 3)
        yield from self.absorb(states, scale)

    def _perturb(self) -> Steps:
        """Optimise under noise. Unlike annealing, this moves many variables at once through hard constraints."""
        landscape, scale, states = self._landscape, self._scale(), self.states.copy()
        noise = self._random.gumbel(0, scale, landscape.unary.size)
        if self._random.random() < 0.5:  # Or drive a few variables off their states.
            pushed = self._random.random(states.size) < math.exp(self._random.uniform(-6, -2))
            pushed[self._random.integers(states.size)] = True
            noise = np.zeros_like(noise)
            noise[(landscape.scores.state_starts[:-1] + states)[pushed]] = -landscape.penalty / 2
        for _ in range(2):
            yield self._optimise(states, self._candidates(), tuning.SMALL_BUCKET, landscape.unary + noise)
        yield from self.absorb(states)

    def _guide(self) -> Steps:
        """Wear down the peaks that trap a climb, which finds a way through tight constraints."""
        landscape, states = self._landscape, self.states.copy()
        scale, losses, unary = self._scale(), landscape.losses, landscape.unary.copy()
        lowered = landscape.softened(scale * self._random.choice([1, 4, 16]))
        guidance = improvement.Guidance(losses, losses.copy(), scale, states.copy(), np.full(1, np.inf))
        if self._random.random() < 0.5:
            states = self._random.integers(landscape.scores.cardinalities, dtype=np.int32)
        rounds = 1 + int(
            tuning.MOVE_SECONDS_PER_STEP
            / tuning.MOVE_SECONDS_PER_OFFER
            / (unary.size + landscape.scores.strides.size)
        )
        left = self._random.random() * tuning.SHARE_PER_PROPOSAL * self._seconds
        while left >= 0:
            work = improvement.guide(lowered, self._moves, unary, states, guidance, 4 * rounds)
            seconds = work * tuning.MOVE_SECONDS_PER_OFFER + tuning.MOVE_SECONDS_PER_CALL
            left -= seconds
            yield seconds
        yield from self.absorb(guidance.best, scale)
        yield from self.absorb(states, scale)

    def decoded(self, buckets: clusters.Clusters, temperature: float) -> Ints:
        landscape, states = self._landscape, np.zeros_like(self.states)
        noise = self._random.gumbel(0, temperature, landscape.unary.size)
        clusters.decode(buckets, landscape.penalty, noise, landscape.scores.state_starts, states)
        return states

    def _follow_buckets(self) -> Steps:
        """Read many assignments off the mini-buckets, each with a few second choices, and keep the best."""
        if self.buckets is None:
            yield from self._cool_from_chaos()
            return
        buckets, scale, proposals = self.buckets, self._scale() / self._random.choice([1, 4]), []
        for _ in range(tuning.DECODINGS):
            proposals.append(self.decoded(buckets, scale))
            yield (
                buckets.table_variables.size * self._landscape.most_states * tuning.MOVE_SECONDS_PER_OFFER
                + tuning.MOVE_SECONDS_PER_CALL
            )
        yield from self.absorb(max(proposals, key=self.score_of))

    def _deepen(self) -> Steps:
        states = self.states.copy()
        yield self._optimise(states, self._candidates(), self._limit >> int(self._random.integers(4)))
        self.offer(states)
