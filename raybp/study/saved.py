"""Reads the tables of a saved study. Version 1 lacks the swept columns, `shards_used`, `threads` and `tolerance`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from raybp.errors import FormatError
from raybp.files.paths import error_at, error_in, excerpt
from raybp.formats.tables import open_table
from raybp.formats.tables.read import MISSING
from raybp.study import records
from raybp.study.records import IDENTITY, MEASURES, ROUND, StudyRun, StudySetting, Values, value_of
from raybp.study.results import StudyResults

_ADDED = "shards_used", "threads", "tolerance"
_PREFIXES = records.MODEL_PREFIX, records.PARAMETER_PREFIX
_OUTCOMES = "converged", "slow", "oscillating", "stalled", "stopped", "failed"


def _whole(text: str) -> int:
    number = value_of(text)
    if not isinstance(number, int | float) or number % 1 or not 0 <= number < 2**63:
        raise ValueError
    return int(number)


def _one_of(*choices: str) -> Callable[[str], str]:
    return lambda text: choices[choices.index(text.lower())]


_KINDS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys((*MEASURES, *(ROUND.names or ()), "damping"), float),
    **dict.fromkeys(("shards", "seed", "updates", "bytes", "recoveries", "shards_used", "threads"), _whole),
    **dict.fromkeys(("schedule", "failure", "schedule_in_use"), str),
    "format_version": _whole,
    "task": _one_of("marginals", "map"),
    "placement": _one_of("process", "actors", "simulated"),
    "outcome": _one_of(*_OUTCOMES),
}
_NEVER_EMPTY = "schedule", "shards", "seed", "task", "placement", "outcome", "format_version"


def load(folder: str | PathLike[str]) -> StudyResults:
    """Open the folder that `raybp study` or `Study.save` wrote. Without rounds.csv, runs have no course."""
    runs_file, rounds_file = Path(folder, "runs.csv"), Path(folder, "rounds.csv")
    if not runs_file.is_file():
        raise FormatError(f"{folder}: This is not a study's folder: it has no runs.csv.")
    runs: dict[tuple[Any, ...], StudyRun] = {}
    for line, row in _rows(runs_file, [*IDENTITY, *(name for name in MEASURES if name not in _ADDED)]):
        setting, seed, variant = key = _key(row)
        if key in runs:
            raise error_at(runs_file, line, f"This is a second row for {setting}, seed {seed}.")
        if row["outcome"] != "failed" and None in (row["updates"], row["seconds"]):
            raise error_at(runs_file, line, "A run that did not fail needs its updates and seconds.")
        fields = {name: row.get(name) for name in (*MEASURES, "seed", "task", "placement")}
        swept = _swept(row, records.PARAMETER_PREFIX)
        own = tuple(
            (name, value) for name, value in swept if value is not None or f"{name}=None" in setting.schedule
        )
        runs[key] = StudyRun(setting=setting, variant=variant, parameters=own, **fields)  # type: ignore[arg-type]
    if not runs:
        raise error_in(runs_file, "It has no runs.")
    courses, names = defaultdict(list), ROUND.names or ()
    for line, row in _rows(rounds_file, [*IDENTITY, *names]) if rounds_file.exists() else ():
        if None in (row["updates"], row["bytes"]):
            raise error_at(rounds_file, line, "A round needs its updates and bytes.")
        courses[_key(row)].append(tuple(row[name] for name in names))
    return StudyResults(
        [
            replace(run, course=np.sort(np.array(courses[key], ROUND), order=["updates", "seconds"]))
            for key, run in runs.items()
        ]
    )


def _key(row: dict[str, Any]) -> tuple[StudySetting, int, Values]:
    setting = StudySetting(row["schedule"], row["damping"], row["shards"])
    return setting, row["seed"], _swept(row, records.MODEL_PREFIX)


def _swept(row: dict[str, Any], prefix: str) -> Values:
    return tuple((name.removeprefix(prefix), value) for name, value in row.items() if name.startswith(prefix))


def _rows(path: Path, needed: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_table(path, lambda cell: cell.strip().lower() in _KINDS) as table:
        # Only the name of a swept parameter keeps its case, and only if its prefix did.
        names = (name.strip() for name in table.header)
        header = [name if name.startswith(_PREFIXES) else name.lower() for name in names]
        if missing := [name for name in (*needed, "format_version") if name not in header]:
            raise error_in(path, f"This is not a study's table: it has no column {missing[0]!r}.")
        for block in table.blocks:
            for line, *cells in zip(block.numbers, *block.columns, strict=True):
                given = dict(zip(header, (str(cell or "").strip() for cell in cells), strict=True))
                if not any(given.values()):
                    continue
                if (_cell(path, line, "format_version", given) or 0) > records.STUDY_FORMAT_VERSION:
                    raise error_in(path, "A newer raybp wrote this study. Upgrade to open it.")
                yield line, {name: _cell(path, line, name, given) for name in given}


def _cell(path: Path, line: int, name: str, row: dict[str, str]) -> Any:
    text = row[name]
    if not text or (text in MISSING and name != "schedule"):
        if name in _NEVER_EMPTY:
            raise error_at(path, line, f"The column {name} is empty.")
        return None
    try:
        return _KINDS.get(name, value_of)(text)
    except ValueError:
        raise error_at(path, line, f"The column {name} cannot hold {excerpt(text)}.") from None
