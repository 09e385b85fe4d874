"""One engine's actors: where each runs, which of them still answer, and their replacements.

An engine borrows them from its cluster where it can, since starting one takes over a second.
"""

import contextlib
import math
import socket
import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybp.cluster.actor import CONCURRENT_CALLS, ShardActor
from raybp.cluster.failures import check_versions
from raybp.cluster.resources import Place, place_of
from raybp.cluster.waiting import answers, start_seconds, still_pending
from raybp.errors import ActorLostError, ClusterError
from raybp.limits import current_limits

if TYPE_CHECKING:
    from raybp.cluster.cluster import Cluster, Node

_DRAIN_SECONDS = 1.0  # Between looks for nodes that are being drained.
# The silence that counts as a loss once a time limit has passed: so long, or this share of the limit.
_GRACE_SECONDS, _GRACE_SHARE = 2.0, 0.02
_LEAST_RESTART_SECONDS = 10.0
_SPARE_SECONDS = 0.02
_WAKING_SECONDS = 2.0  # An idle actor that takes longer to answer is replaced.
_STARTED_AT_ONCE = 8  # Per node. More would starve each other until Ray gave up on them.
_HEALTH_CHECK_SHARE = 0.4  # Of the patience.

# The cluster holds CPUs and memory for all its actors. Ray's own restarts would lose state silently.
_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": 0,
    "max_task_retries": 0,
    "enable_task_events": False,
    "max_concurrency": CONCURRENT_CALLS,
}
_Actor: Any = ray.remote(**_OPTIONS)(ShardActor)


@dataclass(eq=False)
class Idle:
    """An actor that no engine has now. `cleared` is the call that empties it."""

    place: Place
    actor: Any
    cleared: Any


class ActorPool:
    """Starts one engine's actors, watches their health, and replaces those that are lost."""

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self.actors: dict[int, Any] = {}  # By shard.
        self.nodes: dict[int, Node] = {}
        self.patience = cluster.patience
        self._excluded_nodes: set[str] = set()  # Nodes that Ray may go on listing as alive for a long time.
        self._warm_nodes: set[str] = set()  # Nodes on which an actor has started.
        self._spare_starting: list[Any] = []
        self._deadline, self._grace, self._next_look = math.inf, math.inf, 0.0

    def begin_query(self, time_limit: float) -> None:
        """Use every node again, with the first timeout: a fault in one query need not last into the next."""
        self.patience, self._deadline = self._cluster.patience, time.monotonic() + time_limit
        self._grace = max(_GRACE_SECONDS, _GRACE_SHARE * time_limit)
        self._excluded_nodes.clear()

    @property
    def seconds_left(self) -> float:
        return self._deadline + current_limits().compiling.seconds - time.monotonic()

    def leave_draining_nodes(self) -> bool:
        """End the actors on any node that is being drained, and return whether there were some."""
        if not self.actors or time.monotonic() < self._next_look:
            return False
        self._next_look, draining = time.monotonic() + _DRAIN_SECONDS, self._cluster.draining()
        leaving = [index for index, node in self.nodes.items() if node["NodeID"] in draining]
        for index in leaving:
            self._kill(index)
        return bool(leaving)

    def close(self, epoch: int | None = None) -> None:
        """Kill all the actors. With the number of an `epoch` after all of theirs, first give some to the cluster."""
        idle = self._cluster.idle_actors
        for index in sorted(self.actors):
            is_sound = self.nodes[index]["NodeID"] not in self._excluded_nodes and not (
                index == 1 and self._spare_starting
            )
            if epoch is not None and is_sound and len(idle) < self._cluster.workers and ray.is_initialized():
                actor = self.actors.pop(index)
                with contextlib.suppress(RayError, ValueError):  # It belonged to a Ray that is gone.
                    idle.append(Idle(place_of(self.nodes.pop(index)), actor, actor.clear.remote(epoch)))
            else:
                self._kill(index)

    def fill(self, count: int) -> list[Any]:
        """Return the first `count` actors, borrowing or starting those that are missing."""
        missing = [index for index in range(count) if index not in self.actors]
        hosts = dict(zip(missing, self._hosts(len(missing)) if missing else [], strict=True))
        self._borrow(hosts)
        starting = [(index, host) for index, host in hosts.items() if index not in self.actors]
        wave = _STARTED_AT_ONCE * len({host["NodeID"] for _, host in starting}) or 1
        for first in range(0, len(starting), wave):
            self._start(dict(starting[first : first + wave]))
        return [self.actors[index] for index in range(count)]

    def gather(self, calls: list[Any]) -> list[Any]:
        """Return the results of calls that should be quick."""
        seconds = min(self.patience, max(self.seconds_left + self._grace / 2, self._grace))
        if still_pending(calls, seconds):
            raise ActorLostError(f"An actor did not answer for {seconds:.0f} s.")
        return ray.get(calls)

    def health_check(self) -> None:
        """After a fault, kill the actors that do not answer the driver or cannot reach each other."""
        seconds = self.patience * _HEALTH_CHECK_SHARE
        found = answers({index: actor.version.remote() for index, actor in self.actors.items()}, seconds)
        absent = self.actors.keys() - found.keys()
        for node in {self.nodes[index]["NodeID"]: self.nodes[index] for index in absent}.values():
            if not _accepts_connections(node, seconds / 2):
                self._excluded_nodes.add(node["NodeID"])
        for index in absent:
            self._kill(index)
        if not self._drop_partitioned_nodes(seconds) and not absent:
            self.patience *= 2  # Nothing is wrong now, so the actors may only have been slow.

    def has_spare(self) -> bool:
        """Return whether a lone shard has a second actor to keep its copy. If not, start one without waiting."""
        if 1 not in self.actors:
            self._place(1, self._hosts(1)[0])
            self._spare_starting = [self.actors[1].version.remote()]
        self._spare_starting = still_pending(self._spare_starting, _SPARE_SECONDS)
        return not self._spare_starting

    def replica_of(self, index: int) -> int:
        """Return the actor that keeps a copy of this one's snapshot: the next on another node, if there is one."""
        others = sorted(self.actors, key=lambda other: (other <= index, other))
        away = (other for other in others if self.nodes[other]["NodeID"] != self.nodes[index]["NodeID"])
        return next(away, others[0])

    def _hosts(self, count: int) -> list["Node"]:
        return self._cluster.hosts(count, self.nodes.values(), self._excluded_nodes)

    def _borrow(self, hosts: dict[int, "Node"]) -> None:
        """Take an idle actor on each shard's host, if there is one that still answers."""
        idle, calls = self._cluster.idle_actors, {}
        held = self._cluster.shares() if idle else {}
        # An idle actor would keep a drained node up.
        for each in (each for each in list(idle) if each.place.node not in held):
            with contextlib.suppress(ValueError):
                idle.remove(each)
                _kill(each.actor)
        for index, host in hosts.items():
            for each in (each for each in list(idle) if each.place == place_of(host) and index not in calls):
                with contextlib.suppress(ValueError):  # Another thread took it first.
                    idle.remove(each)
                    self.actors[index], self.nodes[index] = each.actor, host
                    calls[index] = each.actor.version.remote(each.cleared)
        for index in calls.keys() - answers(calls, _WAKING_SECONDS).keys():
            self._kill(index)
        self._warm_nodes.update(self.nodes[index]["NodeID"] for index in calls.keys() & self.nodes.keys())

    def _place(self, index: int, host: "Node") -> None:
        if gpus := self._cluster.gpus:
            options = gpus.actor_options(host["Bundle"])
        else:
            options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(host["NodeID"], soft=False)}
        self.actors[index], self.nodes[index] = _Actor.options(**options).remote(), host

    def _start(self, hosts: dict[int, "Node"]) -> None:
        for index, host in hosts.items():
            self._place(index, host)
        versions = {self.actors[index].version.remote(): host["NodeID"] for index, host in hosts.items()}
        nodes = set(versions.values())
        replacing = nodes <= self._warm_nodes and len(nodes) == len(hosts)
        seconds = max(self.patience, _LEAST_RESTART_SECONDS) if replacing else start_seconds()
        if late := still_pending(list(versions), seconds):
            self._excluded_nodes.update(versions[call] for call in late)
            raise ActorLostError(f"An actor did not start within {seconds:.0f} s.")
        self._warm_nodes |= nodes
        try:
            check_versions(ray.get(list(versions)))
        except ClusterError:
            self.close()
            raise

    def _drop_partitioned_nodes(self, seconds: float) -> bool:
        """Exclude nodes, one at a time, until every remaining pair can exchange messages. Return whether any was."""
        probes = {self.nodes[index]["NodeID"]: actor for index, actor in self.actors.items()}
        if len(probes) < 2:
            return False
        calls = {node: probe.unreachable.remote(probes, seconds) for node, probe in probes.items()}
        cuts = {(node, far) for node, fars in answers(calls, 2 * seconds).items() for far in fars}
        here, found = ray.get_runtime_context().get_node_id(), bool(cuts)
        while cuts:
            counts = Counter(node for cut in cuts for node in cut)
            worst = max(counts, key=lambda node: (counts[node], node != here, node))
            cuts = {cut for cut in cuts if worst not in cut}
            self._excluded_nodes.add(worst)
            for index in [index for index, node in self.nodes.items() if node["NodeID"] == worst]:
                self._kill(index)
        return found

    def _kill(self, index: int) -> None:
        actor = self.actors.pop(index)
        del self.nodes[index]
        if index == 1:
            self._spare_starting = []
        _kill(actor)


def end_idle(idle: list[Idle]) -> None:
    if ray.is_initialized():  # Ray can abort noisily in an actor that is ended with a call under way.
        with contextlib.suppress(RayError, ValueError):
            still_pending([each.cleared for each in idle], _WAKING_SECONDS, raising=False)
    while idle:
        _kill(idle.pop().actor)


def _kill(actor: Any) -> None:
    if ray.is_initialized():
        with contextlib.suppress(RayError, ValueError):  # It belonged to a Ray that is gone.
            ray.kill(actor)


def _accepts_connections(node: "Node", seconds: float) -> bool:
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), seconds).close()
    except OSError:
        return False
    return True
