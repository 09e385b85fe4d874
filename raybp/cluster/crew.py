"""One engine's actors: where each runs, which of them still answer, and their replacements."""

import contextlib
import socket
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raybp
from raybp.cluster.actor import CONCURRENT_CALLS, ShardActor
from raybp.errors import ActorLostError, ClusterError

if TYPE_CHECKING:
    from raybp.cluster.cluster import Cluster, Node

LOOK_SECONDS = 0.25
_START_SECONDS = 120.0  # For the next actor to come up, on a node that may first have to fetch the package.
_LEAST_RESTART_SECONDS = 10.0
_SPARE_SECONDS = 0.02
_STARTED_AT_ONCE = 8  # Per node. More would starve each other until Ray gave up on them.
_ROLL_CALL_SHARE = 0.4  # Of the patience.

# Actors reserve no CPU, so that engines can share a cluster. Ray's own restarts would lose state silently.
_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_concurrency": CONCURRENT_CALLS,
}
_Actor: Any = ray.remote(**_OPTIONS)(ShardActor)


def still_pending(calls: list[Any], patience: float, raising: bool = True) -> list[Any]:
    """Wait until all calls have ended, or none has for `patience` seconds. Return those that have not.

    The wait is counted in short looks, so that time for which this process was suspended does not count.
    """
    waited = 0.0
    while calls and waited < patience:
        look = min(LOOK_SECONDS, patience)
        done, calls = ray.wait(calls, num_returns=len(calls), timeout=look, fetch_local=False)
        if raising:
            ray.get(done)
        waited = 0.0 if done else waited + look
    return calls


class Crew:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self.actors: dict[int, Any] = {}  # By shard.
        self.nodes: dict[int, Node] = {}
        self.patience = cluster.patience
        self._shunned: set[str] = set()  # Nodes that Ray may go on listing as alive for a long time.
        self._proven: set[str] = set()  # Nodes on which an actor has started.
        self._spare_starting: list[Any] = []

    def forgive(self) -> None:
        self.patience = self._cluster.patience
        self._shunned.clear()

    def close(self) -> None:
        for index in list(self.actors):
            self._dismiss(index)

    def fill(self, count: int, meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        """Return the first `count` actors, starting those that are missing."""
        missing = [index for index in range(count) if index not in self.actors]
        hosts = self._cluster.hosts(len(missing), self.nodes.values(), self._shunned) if missing else []
        wave = _STARTED_AT_ONCE * len({host["NodeID"] for host in hosts}) or 1
        for first in range(0, len(missing), wave):
            self._start(dict(zip(missing[first : first + wave], hosts[first:], strict=False)), meanwhile)
        if not missing:
            meanwhile()
        return [self.actors[index] for index in range(count)]

    def gather(self, calls: list[Any]) -> list[Any]:
        """Return the results of calls that should be quick."""
        if still_pending(calls, self.patience):
            raise ActorLostError(f"An actor did not answer for {self.patience:.0f} s.")
        return ray.get(calls)

    def roll_call(self) -> None:
        """After a fault, dismiss the actors that do not answer the driver or cannot reach each other."""
        seconds = self.patience * _ROLL_CALL_SHARE
        answers = _answers({index: actor.version.remote() for index, actor in self.actors.items()}, seconds)
        absent = self.actors.keys() - answers.keys()
        for node in {self.nodes[index]["NodeID"]: self.nodes[index] for index in absent}.values():
            if not _accepts_connections(node, seconds / 2):
                self._shunned.add(node["NodeID"])
        for index in absent:
            self._dismiss(index)
        if not self._part_the_unreachable(seconds) and not absent:
            self.patience *= 2  # Nothing is wrong now, so the actors may only have been slow.

    def has_spare(self) -> bool:
        """Return whether a lone shard has a second actor to keep its copy. If not, start one without waiting."""
        if 1 not in self.actors:
            self._place(1, self._cluster.hosts(1, self.nodes.values(), self._shunned)[0])
            self._spare_starting = [self.actors[1].version.remote()]
        self._spare_starting = still_pending(self._spare_starting, _SPARE_SECONDS)
        return not self._spare_starting

    def buddy_of(self, index: int) -> int:
        """Return the actor that keeps a copy of this one's snapshot: the next on another node, if there is one."""
        others = sorted(self.actors, key=lambda other: (other <= index, other))
        away = (other for other in others if self.nodes[other]["NodeID"] != self.nodes[index]["NodeID"])
        return next(away, others[0])

    def _place(self, index: int, host: "Node") -> None:
        place = NodeAffinitySchedulingStrategy(host["NodeID"], soft=False)
        self.actors[index], self.nodes[index] = _Actor.options(scheduling_strategy=place).remote(), host

    def _start(self, hosts: dict[int, "Node"], meanwhile: Callable[[], None]) -> None:
        for index, host in hosts.items():
            self._place(index, host)
        versions = {self.actors[index].version.remote(): host["NodeID"] for index, host in hosts.items()}
        meanwhile()
        replacing = self._proven.issuperset(versions.values()) and len(hosts) == len(set(versions.values()))
        seconds = max(self.patience, _LEAST_RESTART_SECONDS) if replacing else _START_SECONDS
        if late := still_pending(list(versions), seconds):
            self._shunned.update(versions[call] for call in late)
            raise ActorLostError(f"An actor did not start within {seconds:.0f} s.")
        self._proven.update(versions.values())
        for version in set(ray.get(list(versions))) - {raybp.__version__}:
            self.close()
            raise ClusterError(
                f"A worker has raybp {version}, but this is {raybp.__version__}. Install the same everywhere."
            )

    def _part_the_unreachable(self, seconds: float) -> bool:
        """Leave nodes until the rest can all reach each other. Return whether any had to be left."""
        envoys = {self.nodes[index]["NodeID"]: actor for index, actor in self.actors.items()}
        if len(envoys) < 2:
            return False
        calls = {node: envoy.unreachable.remote(envoys, seconds) for node, envoy in envoys.items()}
        cuts = {(node, far) for node, fars in _answers(calls, 2 * seconds).items() for far in fars}
        here, found = ray.get_runtime_context().get_node_id(), bool(cuts)
        while cuts:
            counts = Counter(node for cut in cuts for node in cut)
            worst = max(counts, key=lambda node: (counts[node], node != here, node))
            cuts = {cut for cut in cuts if worst not in cut}
            self._shunned.add(worst)
            for index in [index for index, node in self.nodes.items() if node["NodeID"] == worst]:
                self._dismiss(index)
        return found

    def _dismiss(self, index: int) -> None:
        actor = self.actors.pop(index)
        del self.nodes[index]
        if index == 1:
            self._spare_starting = []
        if ray.is_initialized():
            with contextlib.suppress(RayError, ValueError):  # It belonged to a Ray that is gone.
                ray.kill(actor)


def _answers(calls: dict[Any, Any], seconds: float) -> dict[Any, Any]:
    """Return the results of those calls that succeed in time."""
    late, found = set(still_pending(list(calls.values()), seconds, raising=False)), {}
    for key, call in calls.items():
        if call not in late:
            with contextlib.suppress(RayError):
                found[key] = ray.get(call)
    return found


def _accepts_connections(node: "Node", seconds: float) -> bool:
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), seconds).close()
    except OSError:
        return False
    return True
