"""Schedules decide what is sent next. Each one listed here faces the same tests."""

import enum
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from raybp.errors import InputError, RunError, UnknownNameError, suggest
from raybp.model.fingerprints import digest, settings_of

TREE_SCHEDULES = ("collect-distribute", "dataflow")

_BUILT_IN = "raybp.methods.loopy.schedules"
_LOOPY = {
    "synchronous": ("sweeps", "Synchronous"),
    "frontier": ("sweeps", "Frontier"),
    "sequential": ("sweeps", "Sequential"),
    "random": ("sweeps", "Random"),
    "active-set": ("active_set", "ActiveSet"),
    "residual": ("residual", "Residual"),
    "splash": ("residual", "Splash"),
    "spanning-tree": ("spanning_tree", "SpanningTree"),
    "asynchronous": ("active_set", "Asynchronous"),
}
_NAMES = {(f"{_BUILT_IN}.{module}", kind): name for name, (module, kind) in _LOOPY.items()}
LOOPY_SCHEDULES = tuple(_LOOPY)


class _Wait(enum.Enum):
    WAIT = "There is work, but none until a peer sends news."


WAIT = _Wait.WAIT


def is_plug_in(schedule: Any) -> bool:
    """Whether this is a user's schedule object."""
    return schedule is not None and not type(schedule).__module__.startswith("raybp.")


def can_choose(schedule: Any) -> bool:
    """Whether a class or an object follows the protocol for schedules."""
    return any(callable(getattr(schedule, name, None)) for name in ("select", "priority"))


def find_schedule(schedule: Any) -> Any:
    """Return a loopy schedule given by name, as `module:Class` or `file.py:Class`, as a class or as an object."""
    if isinstance(schedule, str):
        if schedule in _LOOPY:
            module, kind = _LOOPY[schedule]
            return getattr(importlib.import_module(f"{_BUILT_IN}.{module}"), kind)()
        schedule = import_class(schedule)
    if isinstance(schedule, type) and can_choose(schedule):
        try:
            schedule = schedule()
        except TypeError as error:
            raise InputError(
                f"The schedule {schedule.__name__} cannot be made without arguments: {error}"
            ) from None
    if not (is_plug_in(schedule) and can_choose(schedule)) and not type(schedule).__module__.startswith(
        _BUILT_IN
    ):
        raise InputError(
            f"A schedule needs select(messages) or priority(residual, sent), which {schedule!r:.80} does not have."
        )
    return schedule


def has_priority(schedule: Any) -> bool:
    """Whether the built-in queue runs this schedule. One that also has `select` may use `priority` as it likes."""
    return hasattr(schedule, "priority") and not hasattr(schedule, "select")


def priority_failure(schedule: Any) -> RunError:
    return RunError(f"The priority of {type(schedule).__name__} returned NaN or raised an error.")


def name_of(schedule: Any) -> str:
    """Return a built-in schedule's public name, or the class name of any other."""
    kind = type(schedule)
    return _NAMES.get((kind.__module__, kind.__name__), kind.__name__)


def fingerprint_of(schedule: Any) -> str | None:
    """Return what identifies a schedule in a checkpoint: its name, and a digest of any public attributes."""
    if schedule is None:
        return None
    settings = settings_of(schedule)
    return name_of(schedule) + (f" ({digest(settings)[:8]})" if settings else "")


def import_class(text: str) -> Any:
    source, _, name = text.rpartition(":")
    if text.endswith(".py"):
        source, name = text, ""
    if not source:
        known = (*TREE_SCHEDULES, *LOOPY_SCHEDULES)
        raise UnknownNameError(
            f"There is no schedule {text!r}. {suggest(text, known)} Name your own as module:Class or file.py:Class."
        )
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise InputError(
            f"The schedule in {source} could not be loaded: {type(error).__name__}: {error}"
        ) from error
    classes = {
        key: value for key, value in vars(module).items() if isinstance(value, type) and can_choose(value)
    }
    own = [key for key, value in classes.items() if value.__module__ == module.__name__]
    if not name and len(own) == 1:
        name = own[0]
    if name not in classes:
        wanted = f"schedule class {name!r}" if name else "single schedule class, so add :Class"
        raise UnknownNameError(f"{source} has no {wanted}. {suggest(name, own)}")
    return classes[name]


def _import_file(path: Path) -> Any:
    specification = importlib.util.spec_from_file_location(f"raybp_schedule_{path.stem}", path)
    assert specification and specification.loader
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
