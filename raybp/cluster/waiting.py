"""Waiting for Ray calls, never for ever."""

import contextlib
import math
from typing import Any

import ray
from ray.exceptions import RayError

from raybp.cluster.callers import check_stopped

POLL_SECONDS = 0.25
_START_SECONDS = 120.0  # For a worker process to come up, once its node has the runtime environment.
_SETUP_SECONDS = 600  # What Ray allows a runtime environment by default.


def still_pending(calls: list[Any], patience: float, raising: bool = True) -> list[Any]:
    """Wait until all calls have ended, or none has for `patience` seconds. Return those that have not.

    The wait is counted in short polls, so that time for which this process was suspended does not count.
    """
    waited = 0.0
    while calls and waited < patience:
        check_stopped()
        poll = min(POLL_SECONDS, patience)
        done, calls = ray.wait(calls, num_returns=len(calls), timeout=poll, fetch_local=False)
        if raising:
            ray.get(done)
        waited = 0.0 if done else waited + poll
    return calls


def answers(calls: dict[Any, Any], seconds: float) -> dict[Any, Any]:
    """Return the results of those calls that succeed in time."""
    late, found = set(still_pending(list(calls.values()), seconds, raising=False)), {}
    for key, call in calls.items():
        if call not in late:
            with contextlib.suppress(RayError):
                found[key] = ray.get(call)
    return found


def start_seconds() -> float:
    """Return how long a node's first worker may take to start: Ray may first install this job's packages there."""
    environment = ray.get_runtime_context().runtime_env
    if not environment.keys() - {"env_vars", "config"}:
        return _START_SECONDS
    allowed = environment.get("config", {}).get("setup_timeout_seconds", _SETUP_SECONDS)
    return math.inf if allowed < 0 else _START_SECONDS + allowed
