"""One lane of the search: climb in windows, and cross the result with good assignments of all variables."""

import math
from collections.abc import Callable

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.methods.junction_tree.bucket_shard import BucketPart, BucketShard
from raybp.methods.map_search.lanes import CountedSteps
from raybp.methods.map_search.local_search import LocalSearch
from raybp.methods.map_search.penalised_model import PenalisedModel
from raybp.methods.marginal_map.windows import WindowSearch
from raybp.methods.rewrites.contract import contract
from raybp.methods.rewrites.eliminate import Eliminated
from raybp.model import FrozenModel
from raybp.model.query import EMPTY_QUERY
from raybp.request.tasks import Task


class RecombiningSearch(LocalSearch):
    """The search for plain MAP, which spends half its time recombining a pool of independent proposals."""

    def __init__(self, model: FrozenModel, penalised: PenalisedModel, seed: int, limit: int) -> None:
        super().__init__(penalised, seed, limit)
        self._tables, self._parents = model, float(tuning.FEWEST_PARENTS)
        self._pool: list[tuple[float, Ints]] = []

    def is_possible(self, states: Ints) -> bool:
        return self.score_of(states) >= self._model.least_possible

    def _kinds(self) -> list[Callable[[], CountedSteps]]:
        kinds = super()._kinds()
        return kinds + [self._recombine] * len(kinds)

    def _recombine(self) -> CountedSteps:
        """Maximise exactly over the recombinations of the best assignment, a new one, and as many others as fit."""
        held = self.states, self.score, self._gained_at
        self.score = -math.inf  # So that the new one is not crossed with the current one.
        yield from self._anneal_from_random()
        new, others = (self.score, self.states), self._random.permutation(len(self._pool))
        self.states, self.score, self._gained_at = held
        parents = [self.best_states, new[1], *(self._pool[at][1] for at in others[: int(self._parents) - 2])]
        self._pool = sorted([*self._pool, new], key=lambda each: -each[0])[: tuning.POOL_SIZE]
        contracted = contract(self._tables, np.array(parents))
        model, most = contracted.model, tuning.MOST_RECOMBINED_ENTRIES
        ids = np.flatnonzero(model.cardinalities > 1).astype(np.int32)
        part = BucketPart(model, "", ids, True, 8 * model.end_count + 1, most + 2 * ids.size, 1, False, most)
        total, states, _, work = BucketShard(0, part).answer_query(EMPTY_QUERY, Task.MAP, ids)
        step = -1.0 if math.isnan(total) else tuning.PARENTS_GAINED
        self._parents = min(max(self._parents + step, tuning.FEWEST_PARENTS), tuning.MOST_PARENTS)
        if not math.isnan(total):
            child = contracted.restore_states(states.astype(np.int32))
            self.remember(child, self.score_of(child))
        yield (
            work * tuning.WINDOW_SECONDS_PER_WORK
            + tuning.CONTRACTING_SECONDS_PER_END * self._tables.end_count
            + tuning.CONTRACTING_SECONDS
        )


def with_proposals(windows: WindowSearch, plain: RecombiningSearch, smaller: Eliminated) -> CountedSteps:
    """Alternate the two searches for ever. `plain` maximises over all that is left in the `smaller` model.

    A window cannot change a large region at once, which the search for plain MAP is good at. While windows gain,
    they get all the time.
    """
    start = windows.states * (smaller.model.cardinalities > 1)
    plain.offer(start)
    climbing, proposing, offered = windows.steps(), plain.steps(), [start]
    while True:
        score = windows.best_score
        yield from _for_a_while(climbing, tuning.WINDOW_TURN)
        if windows.best_score > score:
            continue
        yield from _for_a_while(proposing, tuning.PROPOSAL_TURN)
        latest: list[Ints] = [plain.best_states, plain.states]
        for states in latest:
            if not any(np.array_equal(states, each) for each in offered) and plain.is_possible(states):
                offered.append(states)
                yield len(smaller.steps) * tuning.RESTORING_SECONDS_PER_VARIABLE
                yield from windows.cross(smaller.restore_states(states[None])[0])
        offered = latest


def _for_a_while(steps: CountedSteps, seconds: float) -> CountedSteps:
    while seconds > 0:
        seconds -= (step := next(steps))
        yield step
