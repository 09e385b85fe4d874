"""Checks an engine's options, once."""

import math
import os
from dataclasses import replace
from typing import Any

from raybp.errors import DeviceError, InputError, UnknownNameError, suggest
from raybp.methods.auto import METHODS
from raybp.quantities import check_count, check_number, parse_size
from raybp.runtime.options import DEVICES, Options
from raybp.schedules import TREE_SCHEDULES, find_schedule, name_of

TRACE_LEVELS = ("rounds", "beliefs", "messages")

_NUMBERS = {
    "damping": (float, "from 0 up to but not including 1", lambda x: 0 <= x < 1),
    "tolerance": (float, "0 or more", lambda x: 0 <= x < math.inf),
    "time_limit": (float, "more than 0 seconds", lambda x: x > 0),
    "memory_limit": (int, "a number of bytes from 1 up, or text such as '8GiB'", lambda x: 1 <= x < math.inf),
}
_MOST_THREADS = 256
_COUNTS = {"max_rounds": (1, math.inf), "seed": (0, 2**63 - 1), "threads": (1, _MOST_THREADS)}
_REQUIRED = ("tolerance", "max_rounds")


def checked_options(**given: Any) -> Options:
    """Return options in which numbers are Python's own, a loopy schedule is an object and `trace` is a level."""
    _check_choice("method", given["method"], METHODS)
    if isinstance(given["device"], str) and given["device"].lower().startswith(("gpu", "cuda:")):
        raise UnknownNameError(
            f"There is no device {given['device']!r:.80}. Use 'cuda', and CUDA_VISIBLE_DEVICES to pick a GPU."
        )
    _check_choice("device", given["device"], DEVICES)
    schedule = given["schedule"]
    if schedule is not None and not (isinstance(schedule, str) and schedule in TREE_SCHEDULES):
        given["schedule"] = find_schedule(schedule)
        given["method"] = "bp" if given["method"] == "auto" else given["method"]
    if given["callback"] is not None and not callable(given["callback"]):
        raise InputError(f"callback must be a function, not {given['callback']!r:.80}.")
    if isinstance(start := given["warm_start"], str | os.PathLike):
        from raybp.store.result_files import ResultFiles

        ResultFiles.open(start).kept("A warm start")
        given["warm_start"], given["method"] = (
            os.fspath(start),
            "bp" if given["method"] == "auto" else given["method"],
        )
    elif start not in (None, False, True):
        raise InputError(f"warm_start must be True or the path of a result, not {start!r:.80}.")
    else:
        given["warm_start"] = bool(start)
    folder = given["checkpoint"]
    is_local = (
        folder is not None
        and isinstance(folder, str | os.PathLike)
        and os.fspath(folder)
        and ":/" not in str(folder)
    )
    if folder is not None and not is_local:
        raise InputError("checkpoint must be the name of a folder on this machine.")
    if isinstance(given["memory_limit"], str):
        given["memory_limit"] = parse_size(given["memory_limit"])
    for name, (kind, rule, holds) in _NUMBERS.items():
        if given[name] is not None or name in _REQUIRED:
            check_number(name, given[name], rule, holds)
            given[name] = kind(given[name])
    for name, bounds in _COUNTS.items():
        if given[name] is not None or name in _REQUIRED:
            check_count(name, given[name], *bounds)
            given[name] = int(given[name])
    given["trace"] = "rounds" if given["trace"] is True else given["trace"] or None
    if given["trace"]:
        _check_choice("trace", given["trace"], TRACE_LEVELS)
    given["seed"] = given["seed"] or 0
    options = Options(**given)
    return options if options.device == "cpu" else _for_gpu(options)


def _for_gpu(options: Options) -> Options:
    from raybp.methods.loopy.schedules.sweeps import Synchronous

    schedule = options.schedule
    for what, is_asked in {
        f"the method {options.method}": options.method not in ("auto", "bp"),
        f"the schedule {schedule if isinstance(schedule, str | None) else name_of(schedule)}": (
            schedule is not None and not isinstance(schedule, Synchronous)
        ),
        "an actor per node": options.actor_per_node,
        "an elimination order": options.order is not None,
    }.items():
        if is_asked:
            raise DeviceError(
                f"device={options.device!r} runs only method='bp' with the schedule synchronous, not {what}. "
                "Leave one of the two out."
            )
    return replace(options, method="bp")


def _check_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UnknownNameError(f"There is no {name} {value!r:.80}. {suggest(value, choices)}")
