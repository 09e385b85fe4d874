"""A shard that holds a whole tree, and runs it once for each slice that it is given."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raybp.arrays import NO_IDS, Floats, Ints
from raybp.methods.junction_tree.part import TreePart
from raybp.methods.junction_tree.shard import PassSettings, TreeProgram
from raybp.model.query import Query
from raybp.runtime.shard import Job, Mailbox
from raybp.runtime.threads import on_threads


@dataclass
class Mixture:
    """Slices put together: the weighted mean of their `values` or, when maximising, those of the best."""

    maximises: bool
    log_total: float = -np.inf
    variables: Ints = field(default_factory=lambda: NO_IDS)
    values: Any = 0.0  # The variables' marginals and then the extra tables, or the variables' states.

    def add(self, other: "Mixture") -> None:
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

    def build(self) -> "SliceProgram":
        return SliceProgram(self)

    def preload(self) -> None:
        self.tree.preload()


class SliceProgram:
    def __init__(self, part: SlicePart) -> None:
        self._trees = [TreeProgram(part.tree) for _ in range(part.lanes)]

    def run_slices(
        self, mail: Mailbox, query: Query, settings: PassSettings, variables: Ints, slices: Ints
    ) -> Job[tuple[Floats, Mixture]]:
        """Return the log total of each row of `slices`, which are states of `variables`, and their mixture.

        A slice that an interruption left undone has a total of NaN.
        """
        totals, lanes = np.full(len(slices), np.nan), len(self._trees)
        mixtures = [Mixture(settings.reduction == "max") for _ in range(lanes)]

        def run_lane(lane: int) -> Job[None]:
            tree, mixture = self._trees[lane], mixtures[lane]
            # Neighbouring slices differ in few variables, so a lane's tree keeps many of its messages.
            for row in np.array_split(np.arange(len(slices)), lanes)[lane].tolist():
                own, sliced = Mailbox(0, mail.run), query.with_fixed(variables, slices[row])
                result = yield from tree.pass_messages(own, sliced, settings)
                total = result.log_total + sliced.log_constant
                updates[lane] += own.status.updates
                if not mixture.maximises:
                    values = np.concatenate([result.probabilities, *result.extras.values()])
                    mixture.add(Mixture(False, total, result.variables, values))
                elif total > mixture.log_total:
                    best = yield from tree.choose(own, 1, 0, (NO_IDS, NO_IDS), False)
                    chosen = np.concatenate([best.variables, variables])
                    mixture.add(
                        Mixture(True, total, chosen, np.concatenate([best.states[:, 0], slices[row]]))
                    )
                totals[row], finished[lane] = total, finished[lane] + 1

        updates, finished = [0] * lanes, [0] * lanes
        jobs = [run_lane(lane) for lane in range(lanes)]
        while jobs and not mail.interrupted:
            steps = _step_each(jobs)
            jobs = [job for job, work in zip(jobs, steps, strict=True) if work is not None]
            mail.status.updates, mail.status.work = sum(updates), sum(finished)
            yield max(work or 0.0 for work in steps)
        for other in mixtures[1:]:
            mixtures[0].add(other)
        return totals, mixtures[0]


def _step_each(jobs: list[Job[None]]) -> list[float | None]:
    """Take a step of each job at the same time. A tree with no peers never sleeps, so None means finished."""
    return on_threads(lambda lane: next(jobs[lane], None), len(jobs))
