"""An engine's options, once they have been checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Options:
    """Engine documents each of these. A loopy schedule is an object here, and a schedule of trees its name."""

    method: str
    schedule: Any
    damping: float | None
    tolerance: float
    max_rounds: int
    time_limit: float | None
    memory_limit: int | None
    threads: int | None
    seed: int
    order: Any
    warm_start: bool | str
    checkpoint: Any
    trace: str | None
    callback: Callable[[Any], object] | None
    actor_per_node: bool
    device: str

    @property
    def loopy_schedule(self) -> Any:
        return None if isinstance(self.schedule, str) else self.schedule

    @property
    def timed(self) -> bool:
        """Whether effort goes by the clock. If not it is counted, so that a run repeats exactly."""
        return self.time_limit is not None and self.time_limit < math.inf
