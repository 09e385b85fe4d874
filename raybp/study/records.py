"""What a study keeps of each run."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Floats

STUDY_FORMAT_VERSION = 1
ADAPTIVE = "adaptive"

# A number that was not measured is NaN here, and an empty cell in files.
ROUND = np.dtype(
    [
        ("round", float),
        ("updates", np.int64),
        ("seconds", float),
        ("residual", float),
        ("error", float),
        ("free_energy", float),
        ("bytes", np.int64),
        ("waiting_share", float),
        ("schedule_in_use", object),
        ("damping_in_use", float),
    ]
)


class StudySetting(NamedTuple):
    """One entrant. `damping` is None where the engine chooses it."""

    schedule: str
    damping: float | None
    shards: int

    def __str__(self) -> str:
        damping = f", damping {self.damping:g}" if self.damping else ""
        return f"{self.schedule}{damping}" + (f", {self.shards} shards" if self.shards > 1 else "")


@dataclass(frozen=True, eq=False)
class Detail:
    """What the report shows of a setting's first seed."""

    updates_per_message: Floats | None  # Into each variable; NaN for one with no messages.
    busy: Floats  # (shards, slices of time): the share of each slice spent working.
    seconds: float  # That `busy` spans.


@dataclass(frozen=True, eq=False, kw_only=True)
class StudyRun:
    """One row of runs.csv. A run that failed has only its `failure`."""

    setting: StudySetting
    seed: int
    task: str
    placement: str  # "process", "actors" or "simulated".
    outcome: str  # "converged", "failed", or the diagnosis.
    rounds: float | None = None
    updates: int | None = None
    seconds: float | None = None  # Virtual if simulated.
    residual: float | None = None
    log_value: float | None = None  # The Bethe log Z, or the assignment's log score.
    error: float | None = None
    log_error: float | None = None  # `log_value` less the exact one.
    bytes: int | None = None
    waiting_share: float | None = None
    staleness: float | None = None
    recoveries: int | None = None  # From lost actors, which take time.
    failure: str | None = None
    course: np.ndarray = field(default_factory=lambda: np.empty(0, ROUND), repr=False)
    detail: Detail | None = field(default=None, repr=False)

    @property
    def converged(self) -> bool:
        return self.outcome == "converged"

    def row(self) -> list[Any]:
        measures = [getattr(self, name) for name in _MEASURES]
        return [*self._identity(), self.converged, *measures, STUDY_FORMAT_VERSION]

    def round_rows(self) -> Iterator[list[Any]]:
        return ([*self._identity(), *each, STUDY_FORMAT_VERSION] for each in self.course.tolist())

    def _identity(self) -> list[Any]:
        return [*self.setting, self.seed, self.task, self.placement]


_IDENTITY = (*StudySetting._fields, "seed", "task", "placement")
_MEASURES = [
    each.name for each in fields(StudyRun) if each.name not in (*_IDENTITY, "setting", "course", "detail")
]
RUN_COLUMNS = [*_IDENTITY, "converged", *_MEASURES, "format_version"]
ROUND_COLUMNS = [*_IDENTITY, *(ROUND.names or ()), "format_version"]
