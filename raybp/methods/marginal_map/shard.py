"""A shard that holds a whole simplified model, and runs several searches in windows of it."""

from collections.abc import Iterator
from typing import NamedTuple

from raybp.arrays import Ints
from raybp.methods.map_search.lanes import Lanes
from raybp.methods.map_search.penalised_model import PenalisedModel
from raybp.methods.marginal_map.lane import RecombiningSearch, with_proposals
from raybp.methods.marginal_map.windows import WindowPart, WindowSearch
from raybp.methods.rewrites.eliminate import Eliminated
from raybp.runtime.shard import Mailbox, Shard, Steps


class LanePart(NamedTuple):
    model: WindowPart
    seeds: list[int]  # One for each lane.
    threads: int
    smaller: Eliminated | None  # The model on which to look for proposals, if any.
    bucket_limit: int  # Of that search.


class Candidate(NamedTuple):
    states: Ints
    score: float


class WindowShard(Shard):
    def __init__(self, index: int, part: LanePart) -> None:
        super().__init__(index, part)
        self._searches = [WindowSearch(part.model, seed) for seed in part.seeds]
        steps: list[Iterator[float]] = [search.steps() for search in self._searches]
        if part.smaller:
            penalised = PenalisedModel(part.smaller.model)
            plain = [
                RecombiningSearch(part.smaller.model, penalised, seed, part.bucket_limit)
                for seed in part.seeds
            ]
            steps = [with_proposals(*pair, part.smaller) for pair in zip(self._searches, plain, strict=True)]
        self._lanes = Lanes(steps, part.threads)

    def search(self, mail: Mailbox, known: Candidate, seconds: float) -> Steps[list[Candidate]]:
        """Go on for so many counted seconds, given the best that any shard has. Return each lane's best."""
        for search in self._searches:
            search.adopt(*known)
        before = sum(search.updates for search in self._searches)
        yield from self._lanes.advance(mail, seconds)
        mail.status.updates = sum(search.updates for search in self._searches) - before
        return [Candidate(search.best_states, search.best_score) for search in self._searches]
