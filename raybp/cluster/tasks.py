"""Independent Ray tasks that work on files, on those nodes that can reach the files."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybp.cluster.failures import check_versions, translate_error
from raybp.errors import ClusterError
from raybp.version import __version__

if TYPE_CHECKING:
    from raybp.cluster.cluster import Cluster

PROBE_SECONDS = 120.0
TASK_SECONDS = 3600.0  # After which, with no task finishing, the cluster counts as stuck.
_MOST_LOSSES = 3


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _probe(in_reach: Callable[[], bool]) -> tuple[str, bool]:
    return __version__, in_reach()


# Like actors, tasks reserve no CPU: on a busy cluster that would be a silent wait.
_task: Any = ray.remote(num_cpus=0, max_retries=0)(_call)


def _start(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return _task.options(scheduling_strategy=place).remote(function, *arguments)


class RayTasks:
    """Runs a task at a time on each of `hosts`. The task of a lost worker is run again."""

    def __init__(self, cluster: "Cluster", in_reach: Callable[[], bool]) -> None:
        self._cluster = cluster
        hosts = [node["NodeID"] for node in cluster.hosts(cluster.workers)]
        probes = {node: _start(node, _probe, in_reach) for node in dict.fromkeys(hosts)}
        done, _ = ray.wait(list(probes.values()), num_returns=len(probes), timeout=PROBE_SECONDS)
        try:
            answers = {node: ray.get(probe) for node, probe in probes.items() if probe in done}
        except RayError as error:
            raise translate_error(error, "task") from error
        check_versions(version for version, _ in answers.values())
        self.hosts = [node for node in hosts if node in answers and answers[node][1]]

    def map(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call `function` with each tuple of arguments, and return the results in order."""
        results: list[Any] = [None] * len(arguments)
        losses = [0] * len(arguments)
        waiting, idle = deque(range(len(arguments))), deque(self.hosts)
        running: dict[Any, tuple[int, str]] = {}
        try:
            while waiting or running:
                while waiting and idle:
                    index, node = waiting.popleft(), idle.popleft()
                    running[_start(node, function, *arguments[index])] = index, node
                finished = self._next(list(running))
                index, node = running.pop(finished)
                try:
                    results[index] = ray.get(finished)
                except RayError as error:
                    losses[index] += 1
                    if isinstance(error, RayTaskError) or losses[index] > _MOST_LOSSES:
                        raise translate_error(error, "task") from error
                    waiting.append(index)
                    # Ray lists a dead node as alive for a while, so a second loss also rules it out.
                    gone = losses[index] > 1 or all(each["NodeID"] != node for each in self._cluster.nodes())
                    if gone and len(self.hosts) > 1:
                        self.hosts.remove(node)
                        continue
                idle.append(node)
        finally:
            for task in running:  # They must not write into a staged write that is being removed.
                ray.cancel(task, force=True)
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=10)
        return results

    @staticmethod
    def _next(tasks: list[Any]) -> Any:
        deadline = time.monotonic() + TASK_SECONDS
        while time.monotonic() < deadline:
            for finished in ray.wait(tasks, timeout=1.0)[0]:
                return finished
        raise ClusterError(f"No task finished within {TASK_SECONDS:.0f} s. A node may be frozen or cut off.")
