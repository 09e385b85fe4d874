"""Independent Ray tasks that work on files, on those nodes that can reach the files."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybp.cluster.callers import check_stopped
from raybp.cluster.failures import check_versions, translate_error
from raybp.cluster.waiting import POLL_SECONDS, start_seconds, still_pending
from raybp.errors import ClusterError
from raybp.version import __version__

if TYPE_CHECKING:
    from raybp.cluster.cluster import Cluster

TASK_SECONDS = 3600.0  # After which, with no task finishing, the cluster counts as stuck.
_CANCEL_SECONDS = 10.0
_MOST_LOSSES = 3


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _probe(in_reach: Callable[[], bool]) -> tuple[str, bool]:
    return __version__, in_reach()


# Like actors, tasks run within the cluster's reservation.
_task: Any = ray.remote(num_cpus=0, max_retries=0)(_call)


def start_on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return _task.options(scheduling_strategy=place).remote(function, *arguments)


class RayTasks:
    """Runs a task at a time on each of `hosts`. The task of a lost worker is run again."""

    def __init__(self, cluster: "Cluster", in_reach: Callable[[], bool]) -> None:
        self._cluster, self._in_reach = cluster, in_reach
        self._left: set[str] = set()  # Nodes that were lost or drained.
        with cluster.in_use():
            self.hosts = self._reaching()

    def map(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call `function` with each tuple of arguments, and return the results in order."""
        results: list[Any] = [None] * len(arguments)
        losses, waiting = [0] * len(arguments), deque(range(len(arguments)))
        running: dict[Any, tuple[int, str]] = {}
        with self._cluster.in_use(), _cancelling(running):
            while waiting or running:
                self._leave(self._cluster.draining())
                idle = Counter(self.hosts) - Counter(node for _, node in running.values())
                for node in islice(idle.elements(), len(waiting)):
                    index = waiting.popleft()
                    running[start_on(node, function, *arguments[index])] = index, node
                finished = _first_finished(list(running))
                index, node = running.pop(finished)
                try:
                    results[index] = ray.get(finished)
                except RayError as error:
                    losses[index] += 1
                    if isinstance(error, RayTaskError) or losses[index] > _MOST_LOSSES:
                        raise translate_error(error, "task") from error
                    waiting.append(index)
                    # Ray lists a dead node as alive for a while, so a second loss also rules it out.
                    if losses[index] > 1 or all(each["NodeID"] != node for each in self._cluster.nodes()):
                        self._leave({node})
        return results

    def _reaching(self) -> list[str]:
        cluster = self._cluster
        hosts = [node["NodeID"] for node in cluster.hosts(cluster.workers, excluded_nodes=self._left)]
        probes = {node: start_on(node, _probe, self._in_reach) for node in dict.fromkeys(hosts)}
        try:
            late = still_pending(list(probes.values()), start_seconds())
            answers = {node: ray.get(probe) for node, probe in probes.items() if probe not in late}
        except RayError as error:
            raise translate_error(error, "task") from error
        check_versions(version for version, _ in answers.values())
        return [node for node in hosts if node in answers and answers[node][1]]

    def _leave(self, nodes: set[str]) -> None:
        if not nodes.isdisjoint(self.hosts):
            self._left |= nodes
            self.hosts = [node for node in self.hosts if node not in nodes] or self._reaching() or self.hosts


@contextmanager
def _cancelling(tasks: Collection[Any]) -> Iterator[None]:
    """Tasks that are left must not write into a staged write that is being removed."""
    try:
        yield
    finally:
        if tasks and ray.is_initialized():
            for task in tasks:
                ray.cancel(task, force=True)
            ray.wait(list(tasks), num_returns=len(tasks), timeout=_CANCEL_SECONDS)


def _first_finished(tasks: list[Any]) -> Any:
    for _ in range(math.ceil(TASK_SECONDS / POLL_SECONDS)):
        check_stopped()
        for finished in ray.wait(tasks, timeout=POLL_SECONDS)[0]:
            return finished
    raise ClusterError(f"No task finished within {TASK_SECONDS:.0f} s. A node may be frozen or cut off.")
