"""An engine's options, checked once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raybp.errors import InputError, UnknownNameError, suggest
from raybp.quantities import check_count, check_number, parse_size
from raybp.runtime.threads import MAX_THREADS
from raybp.schedules import TREE_SCHEDULES, find_schedule, name_of

METHODS = ("auto", "junction-tree", "elimination", "bp", "join-graph")
_JOIN_GRAPH_SCHEDULES = ("sequential", "synchronous", "random", "residual", "active-set")
TRACE_LEVELS = ("rounds", "beliefs", "messages")


@dataclass(frozen=True)
class Options:
    """Engine documents each of these."""

    method: str = "auto"
    schedule: Any = None
    damping: float | None = None
    tolerance: float = 1e-6
    max_rounds: int = 1000
    time_limit: float | None = None
    memory_limit: int | None = None
    threads: int | None = None
    seed: int = 0
    order: Any = None
    warm_start: bool = False
    checkpoint: Any = None
    trace: str | None = None
    callback: Callable[[Any], object] | None = None
    actor_per_node: bool = False

    @property
    def loopy_schedule(self) -> Any:
        return None if isinstance(self.schedule, str) else self.schedule


def checked_options(**given: Any) -> Options:
    """Return options in which a loopy schedule is an object, sizes are bytes and `trace` is a level."""
    method, schedule = _choice("method", given["method"], METHODS), given["schedule"]
    if method == "join-graph":
        schedule = _join_graph_schedule(given)
    elif schedule is not None and not (isinstance(schedule, str) and schedule in TREE_SCHEDULES):
        if method in ("junction-tree", "elimination"):
            find_schedule(schedule)
            raise InputError(
                f"method={method!r} takes the schedule {' or '.join(TREE_SCHEDULES)}. Others need method='bp'."
            )
        method, schedule = "bp", find_schedule(schedule)
    if method == "elimination" and schedule == "dataflow":
        raise InputError("Elimination sends towards the query only, so it has no dataflow schedule.")
    if given["order"] is not None and method == "bp":
        raise InputError("An elimination order needs an exact method, not method='bp' or a loopy schedule.")
    if given["callback"] is not None and not callable(given["callback"]):
        raise InputError(f"callback must be a function, not {given['callback']!r:.80}.")
    if isinstance(given["memory_limit"], str):
        given["memory_limit"] = parse_size(given["memory_limit"])
    check_number(
        "damping", given["damping"], "from 0 up to but not including 1", lambda x: 0 <= x < 1, optional=True
    )
    check_number("tolerance", given["tolerance"], "0 or more", lambda x: 0 <= x < math.inf)
    check_number("time_limit", given["time_limit"], "more than 0 seconds", lambda x: x > 0, optional=True)
    check_number(
        "memory_limit", given["memory_limit"], "more than 0 bytes", lambda x: 0 < x < math.inf, optional=True
    )
    check_count("max_rounds", given["max_rounds"], 1)
    check_count("seed", given["seed"], 0, 2**63 - 1)
    if given["threads"] is not None:
        check_count("threads", given["threads"], 1, MAX_THREADS)
    trace = (
        "rounds"
        if given["trace"] is True
        else given["trace"] and _choice("trace", given["trace"], TRACE_LEVELS)
    )
    given.update(method=method, schedule=schedule, trace=trace or None)
    return Options(**given)


def _join_graph_schedule(given: dict[str, Any]) -> Any:
    """Refuse the options that would do nothing on a join graph, and return its schedule."""
    for name in ("order", "warm_start", "checkpoint", "actor_per_node"):
        if given[name] is not None and given[name] is not False:
            raise InputError(
                f"method='join-graph' does not take {name}: its graph is rebuilt as clusters grow."
            )
    if given["trace"] in ("beliefs", "messages"):
        raise InputError("method='join-graph' traces rounds only. Use trace=True, or method='bp'.")
    schedule = given["schedule"]
    if schedule is None:
        return None
    if not (isinstance(schedule, str) and schedule in TREE_SCHEDULES):
        schedule = find_schedule(schedule)
        if name_of(schedule) not in ("splash", "spanning-tree", "asynchronous"):
            return schedule
    raise InputError(
        f"method='join-graph' takes the schedule {', '.join(_JOIN_GRAPH_SCHEDULES)} or one of your own."
    )


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UnknownNameError(f"There is no {name} {value!r:.80}. {suggest(value, choices)}")
    return value
