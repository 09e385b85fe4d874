"""What the simulator charges a shard for its work."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class Cost(NamedTuple):
    """Seconds for each step of a shard, and for each unit of work in it.

    Under a schedule, a unit is an update. In any other command of loopy propagation, such as a check, each of
    the shard's messages is one.
    """

    step: float
    unit: float

    @classmethod
    def fitted(cls, steps: Sequence[tuple[float, float]]) -> "Cost":
        """Return the cost that gives these (units, seconds) their total. Steps with no work give the fixed part."""
        units, seconds = map(sum, zip(*steps, strict=True))
        mean = seconds / len(steps)
        if not units:
            return cls(mean, 0.0)
        step = min(median([taken for done, taken in steps if not done] or [0.0]), mean)
        return cls(step, (mean - step) * len(steps) / units)


# From `benchmarks/simulator.py costs`: an Ising grid on two shards. Other factors cost more.
TYPICAL = {
    "synchronous": Cost(2e-5, 5e-9),
    "frontier": Cost(2e-5, 7e-9),
    "sequential": Cost(4e-5, 2.6e-8),
    "random": Cost(4e-5, 6e-8),
    "active-set": Cost(4e-5, 4.5e-8),
    "asynchronous": Cost(1e-4, 4e-8),
    "residual": Cost(1e-4, 1.7e-7),
    "splash": Cost(1e-4, 1.5e-7),
    "spanning-tree": Cost(4e-5, 4e-8),
    "begin": Cost(5e-5, 6e-9),
    "check": Cost(5e-5, 7e-9),
    "update_unsettled": Cost(3e-5, 3e-9),
    "finish": Cost(4e-5, 6e-9),
}
TYPICAL_PLUG_IN = TYPICAL["residual"]  # Near enough for a priority. Of `select`, only calibrating can tell.
TYPICAL_COMMAND = Cost(2e-5, 4e-10)
OTHER_METHODS = Cost(0.0, 5e-8)
