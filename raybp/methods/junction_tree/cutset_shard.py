"""A shard that holds a whole tree, and runs it once for each slice that it is given."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raybp.arrays import NO_IDS, Floats, Ints
from raybp.methods.junction_tree.part import TreePart
from raybp.methods.junction_tree.shard import PassSettings, TreeShard
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, Shard, Steps
from raybp.runtime.threads import on_threads


@dataclass
class SliceAccumulator:
    """Slices put together: the weighted mean of their `values` or, when maximising, those of the best."""

    maximises: bool
    log_total: float = -np.inf
    variables: Ints = field(default_factory=lambda: NO_IDS)
    values: Any = 0.0  # The variables' marginals and then the extra tables, or the variables' states.

    def add(self, other: "SliceAccumulator") -> None:
        if self.maximises:
            if other.log_total > self.log_total:
                self.log_total, self.variables, self.values = other.log_total, other.variables, other.values
        elif other.log_total > -np.inf:
            total = float(np.logaddexp(self.log_total, other.log_total))
            share = np.exp(other.log_total - total), np.exp(self.log_total - total)
            self.values = (share[0] * other.values + share[1] * self.values) / sum(share)
            self.log_total, self.variables = total, other.variables


@dataclass(frozen=True, eq=False)
class SlicePart:
    tree: TreePart
    lanes: int  # Slices run at a time, each on a tree of its own.


class SliceShard(Shard):
    """Runs slices of a cutset on copies of one tree."""

    @classmethod
    def preload(cls) -> None:
        TreeShard.preload()

    def __init__(self, index: int, part: SlicePart) -> None:
        super().__init__(index, part)
        self._trees = [TreeShard(0, part.tree) for _ in range(part.lanes)]

    def run_slices(
        self, mail: Mailbox, query: Query, settings: PassSettings, variables: Ints, slices: Ints
    ) -> Steps[tuple[Floats, SliceAccumulator]]:
        """Return the log total of each row of `slices`, which are states of `variables`, and their sum.

        A slice that an interruption left undone has a total of NaN.
        """
        totals, lanes = np.full(len(slices), np.nan), len(self._trees)
        sums = [SliceAccumulator(settings.reduction == "max") for _ in range(lanes)]

        def run_lane(lane: int) -> Steps[None]:
            tree, summed = self._trees[lane], sums[lane]
            # Neighbouring slices differ in few variables, so a lane's tree keeps many of its messages.
            for row in np.array_split(np.arange(len(slices)), lanes)[lane].tolist():
                own, sliced = Mailbox(0, mail.run), query.with_fixed(variables, slices[row])
                result = yield from tree.pass_messages(own, sliced, settings)
                total = result.log_total + sliced.log_constant
                updates[lane] += own.status.updates
                mail.messages += own.messages
                if not summed.maximises:
                    values = np.concatenate([result.probabilities, *result.requested.values()])
                    summed.add(SliceAccumulator(False, total, result.variables, values))
                elif total > summed.log_total:
                    best = yield from tree.choose(own, range(1), 0, (NO_IDS, NO_IDS), False)
                    chosen = np.concatenate([best.variables, variables])
                    states = np.concatenate([best.states[:, 0], slices[row]])
                    summed.add(SliceAccumulator(True, total, chosen, states))
                totals[row], finished[lane] = total, finished[lane] + 1

        updates, finished = [0] * lanes, [0] * lanes
        jobs = [run_lane(lane) for lane in range(lanes)]
        while jobs and not mail.interrupted:
            steps = _step_each(jobs)
            jobs = [job for job, work in zip(jobs, steps, strict=True) if work is not None]
            mail.status.updates, mail.status.work = sum(updates), sum(finished)
            yield max(work or 0.0 for work in steps)
        for other in sums[1:]:
            sums[0].add(other)
        return totals, sums[0]


def _step_each(jobs: list[Steps[None]]) -> list[float | None]:
    """Take a step of each job at the same time. A tree with no peers never sleeps, so None means finished."""
    return on_threads(lambda lane: next(jobs[lane], None), len(jobs))
