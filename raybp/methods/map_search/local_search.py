"""One lane of the search for the best assignment: propose, polish, and cross with the best so far."""

import math
from collections.abc import Callable

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints
from raybp.methods.join_graph import kernels as join_kernels
from raybp.methods.map_search import moves
from raybp.methods.map_search.lanes import CountedSteps
from raybp.methods.map_search.penalised_model import PenalisedModel


class LocalSearch:
    """A proposal need not beat the best assignment. Crossing keeps whichever of its parts do."""

    def __init__(self, model: PenalisedModel, seed: int, limit: int) -> None:
        self._model, self._limit = model, limit
        self._moves, self._random = model.new_moves(seed, limit), np.random.default_rng(seed)
        self.states = np.zeros(model.scores.cardinalities.size, np.int32)
        self.score = -math.inf
        self.best_states, self.best_score = self.states, self.score  # Over all fresh starts, and all lanes.
        self.buckets: join_kernels.Clusters | None = None  # Mini-buckets, once some have been solved.
        self._everything = np.ones(model.unary.size, np.bool_)
        low, high = np.quantile(model.ranges, [0.05, 0.95])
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

    def steps(self) -> CountedSteps:
        """Share the time equally among the kinds of proposal, for ever. Start afresh whenever gains stop."""
        kinds = self._kinds()
        spent, began, tries = [0.0] * len(kinds), 0.0, 0
        while True:
            kind, tries = spent.index(min(spent)), tries + 1
            idle = self._seconds - self._gained_at
            patience = self._gained_at - began + tuning.RESTART_PATIENCE * self._seconds
            if idle > patience and tries > 3 * len(kinds):
                yield from self.polish_and_cross(self.best_states.copy())
                self.score, began, tries, kind = -math.inf, self._seconds, 0, int(self._random.integers(2))
            for seconds in kinds[kind]():
                spent[kind] += seconds
                self._seconds += seconds
                yield seconds

    def _kinds(self) -> list[Callable[[], CountedSteps]]:
        return [
            self._anneal_from_random,
            self._follow_buckets,
            self._guided_local_search,
            self._anneal_from_current,
            self._perturb,
            self._large_neighbourhood_step,
        ]

    def polish_and_cross(self, states: Ints, scale: float | None = None) -> CountedSteps:
        """Polish a proposal, and cross it with the best assignment."""
        score, model = self.score_of(states), self._model
        improved = self.offer(states)
        for _ in range(8):
            yield from self._optimise(states, self._candidates(), tuning.SMALL_BUCKET)
            before, score = score, self.score_of(states)
            self.remember(states.copy(), score)  # The search may end before this proposal does.
            if score <= before + 1e-12 * abs(score):
                break
        theirs = model.labels == self.states[model.owners]
        if score < self.score:
            theirs, states = model.labels == states[model.owners], self.states.copy()
        yield from self._optimise(states, theirs, self._limit)
        if (self.offer(states) or improved) and scale is not None:
            self._good_scales.append(scale)

    def score_of(self, states: Ints) -> float:
        return moves.score(self._model.scores, self._moves, self._model.unary, states)

    def _optimise(
        self, states: Ints, allowed: Flags, limit: int, unary: Floats | None = None
    ) -> CountedSteps:
        """A move cannot pause, so on a large model it takes a range of the variables at a time."""
        model, limit = self._model, min(limit, self._limit)
        unary = model.unary if unary is None else unary
        size = tuning.MOST_MOVED_VARIABLES
        shift = int(self._random.integers(size)) if states.size > size else 0
        for first in range(-shift, states.size, size):
            some = allowed & (model.owners >= first) & (model.owners < first + size)
            work = moves.optimise(model.scores, self._moves, unary, states, some, limit)
            yield work * tuning.MOVE_SECONDS_PER_ENTRY + tuning.MOVE_SECONDS_PER_CALL

    def _candidates(self) -> Flags:
        """With many states, fewer candidates each let more variables move together."""
        model, draw = self._model, self._random.random()
        if model.most_states <= 3 or draw < 0.4:
            return self._everything
        chosen = self._random.random(model.most_states) < 1 / model.most_states
        chosen[self._random.integers(model.most_states)] = True
        few = model.scores.cardinalities[model.owners] <= 2
        if draw < 0.7:  # The same labels everywhere, as in an expansion move.
            return chosen[model.labels] | few
        return (self._random.random(few.size) * model.scores.cardinalities[model.owners] < 2) | few

    def _scale(self) -> float:
        """Draw a temperature: near one that has paid lately, or from the whole range of the model's logs."""
        if self.best_score < self._model.least_possible and self._random.random() < 0.7:
            return self._model.penalty * self._random.uniform(0.1, 0.6)
        if self._good_scales and self._random.random() < 0.5:
            return self._random.choice(self._good_scales[-8:]) * math.exp(self._random.normal(0, 0.3))
        return math.exp(self._random.uniform(*self._scales))

    def _anneal(self, states: Ints, hottest: float, coldest: float, share: float) -> CountedSteps:
        """Proposals take longer as the search goes on."""
        model = self._model
        per_sweep = tuning.MOVE_SECONDS_PER_OFFER * (model.unary.size + model.scores.strides.size / 4)
        sweeps = tuning.FIRST_SWEEPS + int(share * tuning.SHARE_PER_PROPOSAL * self._seconds / per_sweep)
        scores = model.softened(hottest * self._random.choice([2, 4, 8, 1e9]))
        temperatures, done, length = np.geomspace(hottest, coldest, min(sweeps, 10**6)), 0, 2
        while done < temperatures.size:
            some = temperatures[done : done + length]
            work = moves.anneal(scores, self._moves, model.unary, states, some)
            seconds, done = work * tuning.MOVE_SECONDS_PER_OFFER + tuning.MOVE_SECONDS_PER_CALL, done + length
            length = max(2, min(4 * length, int(length * tuning.MOVE_SECONDS_PER_STEP / seconds)))
            yield seconds

    def _anneal_from_random(self) -> CountedSteps:
        scale = self._scale()
        states = self._random.integers(self._model.scores.cardinalities, dtype=np.int32)
        coldest = scale / self._random.choice([5, 20, 100])
        yield from self._anneal(states, scale, coldest, self._random.random())
        yield from self.polish_and_cross(states, scale)

    def _anneal_from_current(self) -> CountedSteps:
        scale, states = self._scale(), self.states.copy()
        yield from self._anneal(states, scale, scale / 8, self._random.random() ** 3)
        yield from self.polish_and_cross(states, scale)

    def _perturb(self) -> CountedSteps:
        """Optimise under noise. Unlike annealing, this moves many variables at once through hard constraints."""
        model, scale, states = self._model, self._scale(), self.states.copy()
        noise = self._random.gumbel(0, scale, model.unary.size)
        if self._random.random() < 0.5:  # Or drive a few variables off their states.
            pushed = self._random.random(states.size) < math.exp(self._random.uniform(-6, -2))
            pushed[self._random.integers(states.size)] = True
            noise = np.zeros_like(noise)
            noise[(model.scores.state_starts[:-1] + states)[pushed]] = -model.penalty / 2
        for _ in range(2):
            yield from self._optimise(states, self._candidates(), tuning.SMALL_BUCKET, model.unary + noise)
        yield from self.polish_and_cross(states)

    def _guided_local_search(self) -> CountedSteps:
        """Penalise the costliest table entries at each local optimum, then climb again."""
        model, states = self._model, self.states.copy()
        scale, losses, unary = self._scale(), model.losses, model.unary.copy()
        lowered = model.softened(scale * self._random.choice([1, 4, 16]))
        guidance = moves.Guidance(losses, losses.copy(), scale, states.copy(), np.full(1, np.inf))
        if self._random.random() < 0.5:
            states = self._random.integers(model.scores.cardinalities, dtype=np.int32)
        offers = tuning.MOVE_SECONDS_PER_STEP / tuning.MOVE_SECONDS_PER_OFFER
        rounds = 1 + int(offers / (unary.size + model.scores.strides.size))
        left = self._random.random() * tuning.SHARE_PER_PROPOSAL * self._seconds
        while left >= 0:
            work = moves.guided_local_search(lowered, self._moves, unary, states, guidance, 4 * rounds)
            seconds = work * tuning.MOVE_SECONDS_PER_OFFER + tuning.MOVE_SECONDS_PER_CALL
            left -= seconds
            yield seconds
        yield from self.polish_and_cross(guidance.best, scale)
        yield from self.polish_and_cross(states, scale)

    def decoded(self, buckets: join_kernels.Clusters, temperature: float) -> Ints:
        model, states = self._model, np.zeros_like(self.states)
        noise = self._random.gumbel(0, temperature, model.unary.size)
        join_kernels.decode(buckets, model.penalty, noise, model.scores.state_starts, states)
        return states

    def _follow_buckets(self) -> CountedSteps:
        """Read many assignments off the mini-buckets, each with a few second choices, and keep the best."""
        if self.buckets is None:
            yield from self._anneal_from_random()
            return
        buckets, scale, proposals = self.buckets, self._scale() / self._random.choice([1, 4]), []
        for _ in range(tuning.DECODINGS):
            proposals.append(self.decoded(buckets, scale))
            yield (
                buckets.table_variables.size * self._model.most_states * tuning.MOVE_SECONDS_PER_OFFER
                + tuning.MOVE_SECONDS_PER_CALL
            )
        yield from self.polish_and_cross(max(proposals, key=self.score_of))

    def _large_neighbourhood_step(self) -> CountedSteps:
        states = self.states.copy()
        yield from self._optimise(states, self._candidates(), self._limit >> int(self._random.integers(4)))
        self.offer(states)
