"""Independent tasks on a store: on a cluster's nodes where they can reach it, and otherwise in this process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from raybp.errors import InputError


class Workers(Protocol):
    def map(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a function with each tuple of arguments. It may be called twice with the same."""


class InProcess:
    def map(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [function(*each) for each in arguments]


def workers_on(cluster: Any, in_reach: Callable[[], bool]) -> Workers:
    """in_reach: says on each node whether the files that the tasks need are to be had there."""
    if cluster is not None and not hasattr(cluster, "runner"):
        raise InputError(f"cluster must be a raybp.Cluster, not {cluster!r:.80}.")
    tasks = None if cluster is None or cluster.simulated else cluster.tasks(in_reach)
    return tasks if tasks and tasks.hosts else InProcess()
