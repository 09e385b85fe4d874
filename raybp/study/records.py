"""What a study keeps of each run."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Floats
from raybp.display import printable

STUDY_FORMAT_VERSION = 2
ADAPTIVE = "adaptive"
MODEL_PREFIX, PARAMETER_PREFIX = "model_", "parameter_"  # Of the columns of what is swept.

Values = tuple[tuple[str, Any], ...]  # Parameters, by name.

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


def value_of(text: str) -> Any:
    """Return the number, True, False or None that a text spells, or else the text."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def value_text(value: Any) -> str:
    return printable(str(value).removesuffix(".0") if isinstance(value, float) else value, 24)


def values_text(values: Values) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value_text(value)}" for name, value in values)


def with_values(label: str, values: Values) -> str:
    """Return a label such as BoundedStaleness(bound=4)."""
    listed = ", ".join(f"{name}={value_text(value)}" for name, value in values)
    return f"{label}({listed})" if values else label


def family_of(label: str) -> str:
    """Return a label without its parameters."""
    return re.sub(r"(?<=\S)\(\w+=.*\)", "", label)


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
    shards_used: int | None = None  # In one process, a serial schedule may get a shard for each thread.
    threads: int | None = None  # That each process could use.
    tolerance: float | None = None
    variant: Values = ()  # The model's swept parameters,
    parameters: Values = ()  # and the schedule's.
    course: np.ndarray = field(default_factory=lambda: np.empty(0, ROUND), repr=False)
    detail: Detail | None = field(default=None, repr=False)

    @property
    def converged(self) -> bool:
        return self.outcome == "converged"

    @property
    def swept(self) -> dict[str, Any]:
        """The swept values, by column."""
        groups = (MODEL_PREFIX, self.variant), (PARAMETER_PREFIX, self.parameters)
        return {prefix + name: value for prefix, values in groups for name, value in values}


IDENTITY = (*StudySetting._fields, "seed", "task", "placement")
_NOT_MEASURES = *IDENTITY, "setting", "variant", "parameters", "course", "detail"
MEASURES = [each.name for each in fields(StudyRun) if each.name not in _NOT_MEASURES]


def table_of(runs: Sequence[StudyRun], by_round: bool) -> tuple[list[str], Iterator[list[Any]]]:
    """Return the columns and rows of runs.csv or rounds.csv."""
    swept = list(dict.fromkeys(name for run in runs for name in run.swept))

    def rows() -> Iterator[list[Any]]:
        for run in runs:
            first = [*run.setting, run.seed, run.task, run.placement]
            last = [*map(run.swept.get, swept), STUDY_FORMAT_VERSION]
            whole = [run.converged, *(getattr(run, name) for name in MEASURES)]
            yield from ([*first, *each, *last] for each in (run.course.tolist() if by_round else [whole]))

    own = ROUND.names or () if by_round else ("converged", *MEASURES)
    return [*IDENTITY, *own, *swept, "format_version"], rows()
