"""The CPUs and memory that a Cluster holds on a Ray that others use too.

Placement groups hold them, not the actors, so that any number of engines and actors can share one reservation.
The workers are first asked for all at once: two jobs can then never each hold a part and wait for the other's.
"""

import contextlib
import logging
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from raybp.cluster import compat
from raybp.cluster.callers import Callers
from raybp.cluster.resources import LEAST, Resources, Share, resources_text
from raybp.cluster.tasks import start_on
from raybp.cluster.waiting import POLL_SECONDS, answers, start_seconds, still_pending
from raybp.errors import ClusterError
from raybp.limits import current_limits
from raybp.quantities import free_memory

LOG = logging.getLogger("raybp")

_WAIT_SECONDS = 600.0  # For an autoscaler's nodes, or for other work to end.
# For the next node to join a cluster that is too small, and shows no sign of an autoscaler.
_JOIN_SECONDS = 60.0
_PROMPT_SECONDS = 2.0  # Ray usually grants what is free within this time.
GRANT_SECONDS = 6.0  # Even a busy head does within this.
_STALE_SECONDS = 1.5  # Its account of what is free can be this old.
# Idle for so long, a reservation lends its CPUs to waiting tasks of this program, and to anything that waits.
_OWN_IDLE_SECONDS, _IDLE_SECONDS = 1.0, 30.0
_NODE_ID, _NODE_GROUP = "ray.io/node-id", "ray.io/node-group"


def capturing_group() -> Any:
    """Return this task's placement group if it captures the task's children, as a Ray Tune trial's does."""
    captures = ray.get_runtime_context().should_capture_child_tasks_in_placement_group
    return ray.util.get_current_placement_group() if captures else None


class Reservation:
    """An equal part of a node for each worker.

    named: what the user wants for each. Where that leaves out CPU or memory, they share what their nodes have free.
    """

    _all: ClassVar["weakref.WeakSet[Reservation]"] = weakref.WeakSet()

    def __init__(self, named: Resources, wait: float | None, callers: Callers) -> None:
        self._named, self._wait, self._callers = named, wait, callers
        self._each, self._memory = LEAST | named, 0.0  # What a worker reserves, and the memory that it has.
        self.workers = 0
        self._hosts: list[str] = []  # The node of each worker that has one.
        self._groups: list[Any] = []
        self._wanted: list[Any] = []  # A request for each worker that has lost its node.
        self._avoided: set[str] = set()
        self._is_lent = False
        self._lock, self._closed, self._job = threading.RLock(), threading.Event(), current_job()

    @property
    def shares(self) -> dict[str, Share]:
        counts = Counter(self._hosts)
        return {node: Share(n * self._each["CPU"], n * self._memory) for node, n in counts.items()}

    def acquire(self, workers: int | None, per_cpu: bool) -> None:
        """Wait for the workers. By default there is one on each node that has room, or `per_cpu` of an only node."""
        with self._lock:
            self._take(workers or 1)
            if workers is None:
                self._spread(per_cpu)
            self.workers = len(self._hosts)
            self._enlarge()
        self._all.add(self)
        threading.Thread(target=self._lend_when_idle, name="raybp-reservation", daemon=True).start()

    def choices(self, live: set[str]) -> set[str]:
        """Return the nodes to which workers could move."""
        return live

    def move_off(self, live: Collection[str], avoided: set[str]) -> None:
        """Give up nodes that are dead or to be avoided, and ask for others. Wait for those only if none is left."""
        with self._lock:
            staying = [node for node in self._hosts if node in live and node not in avoided]
            if staying != self._hosts:
                self._hosts = staying
                self._pin(self._each)
            if avoided != self._avoided:
                self._avoided = avoided
                self._remove(self._wanted)
            missing = self.workers - len(self._hosts) - len(self._wanted)
            self._wanted += (asked := [self._request([self._each]) for _ in range(missing)])
            still_pending([group.ready() for group in asked], _PROMPT_SECONDS)
            for group in list(self._wanted):
                if nodes := _nodes_of(group):
                    self._wanted.remove(group)
                    self._groups, self._hosts = [*self._groups, group], self._hosts + nodes
            if not self._hosts:  # The nodes to come may be smaller, so start again from the least.
                self._remove(self._wanted)
                self._each = LEAST | self._named
                self._take(self.workers)
                self._enlarge()

    def take_back(self) -> None:
        """Ask for CPUs that were lent. Waiting for them could deadlock with a Dataset that feeds the query."""
        with self._lock:
            if self._is_lent:
                self._is_lent = False
                self._groups += (asked := self._on_hosts({"CPU": self._each["CPU"]}))
                if still_pending([group.ready() for group in asked], 2 * POLL_SECONDS):
                    LOG.info("Other work still has the CPUs that were lent to it. This query shares them.")

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._hosts, self._is_lent = [], False
            self._remove(self._wanted)
            self._remove(self._groups)

    def _take(self, count: int) -> None:
        self._groups.append(group := self._request([self._each] * count))
        try:
            wait_for(group, lambda: self._shortage(count), self._wait, self._hurry_siblings)
        except BaseException:
            self._remove(self._groups)
            raise
        self._hosts = _nodes_of(group)

    def _shortage(self, count: int) -> tuple[str, bool]:
        """Return what keeps the workers waiting, and whether the cluster is large enough for them."""
        nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in self._avoided]
        room, cpus = (
            sum(fitting(self._each, each) for each in nodes),
            sum(each.get("CPU", 0) for each in nodes),
        )
        asked = "1 worker was" if count == 1 else f"{count:,} workers were"
        asked += " asked for" + (f", with {resources_text(self._named)} each" if self._named else "")
        if room >= count:
            return f"{asked}, but other work holds too much of the cluster", True
        has = f"room for {room:,}" if self._named or room < int(cpus) else f"{cpus:g} CPUs"
        return f"{asked}, but the cluster has {has}", False

    def _spread(self, per_cpu: bool) -> None:
        free = self._free()
        if per_cpu and len(free) == 1:
            nodes = self._hosts * fitting(self._each, next(iter(free.values())))
        else:
            nodes = [node for node in free if node not in self._hosts and fitting(self._each, free[node])]
        for node, group in self._granted([(node, self._request([self._each], [node])) for node in nodes]):
            self._groups, self._hosts = [*self._groups, group], [*self._hosts, node]

    def _enlarge(self) -> None:
        """Reserve the CPUs that the workers' threads will use, and the memory that they may fill by default."""
        counts = Counter(self._hosts)
        probes = {node: start_on(node, free_memory) for node in counts}
        free = self._free()
        cpus, memory = (
            min(free.get(node, {}).get(name, 0) // n for node, n in counts.items())
            for name in ("CPU", "memory")
        )
        if cpus and "CPU" not in self._named:
            more = self._request([{"CPU": cpus}] * len(self._hosts), self._hosts)
            if self._granted([(None, more)]):
                self._groups.append(more)
                self._each["CPU"] += cpus
        # Ray counts only what is reserved, and most tasks reserve no memory.
        unused = [size / counts[node] for node, size in answers(probes, start_seconds()).items()]
        self._memory = min([self._named.get("memory", self._each["memory"] + memory), *unused])
        if "memory" not in self._named and (extra := self._memory // 2 - self._each["memory"]) > 0:
            self._groups += self._on_hosts({"memory": extra})
            self._each["memory"] += extra

    def _free(self) -> dict[str, Resources]:
        """Return what each node with CPUs has free. Unless that is all but our own part, it may be out of date."""
        totals = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
        totals = {
            node: cpus
            for node, cpus in totals.items()
            if (cpus or node in self._hosts) and node not in self._avoided
        }
        own, deadline = Counter(self._hosts), time.monotonic() + _STALE_SECONDS
        while True:
            reported = compat.free_resources()
            free = {node: reported.get(node, {}) for node in totals}
            rest = (totals[n] - own[n] * self._each["CPU"] - free[n].get("CPU", 0) for n in totals)
            if not any(round(each, 3) for each in rest) or time.monotonic() > deadline:
                return free
            time.sleep(0.05)

    def _request(self, bundles: list[Resources], nodes: list[str] | None = None) -> Any:
        """Ask for the bundles: each on its node, or else spread over those that are not avoided."""
        anywhere = {_NODE_ID: f"!in({','.join(self._avoided)})"} if self._avoided else {}
        selectors = [{_NODE_ID: node} for node in nodes] if nodes else [anywhere] * len(bundles)
        return placement_group(bundles, "SPREAD", bundle_label_selector=selectors if any(selectors) else None)

    def _granted(self, asked: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Return those pairs whose group is granted promptly, and withdraw the others."""
        ready: Collection[int] = ()
        try:
            ready = answers({at: group.ready() for at, (_, group) in enumerate(asked)}, GRANT_SECONDS)
        finally:
            self._remove([group for at, (_, group) in enumerate(asked) if at not in ready])
        return [asked[at] for at in ready]

    def _on_hosts(self, each: Resources) -> list[Any]:
        return [
            self._request([{name: count * amount for name, amount in each.items()}], [node])
            for node, count in Counter(self._hosts).items()
        ]

    def _pin(self, each: Resources) -> None:
        """Hold `each` for every worker on its node, and nothing else. Ray cannot shrink a group."""
        old, self._groups, self._is_lent = self._groups, self._on_hosts(each), "CPU" not in each
        self._remove(old)

    def _remove(self, groups: list[Any]) -> None:
        while groups:
            group = groups.pop()
            if current_job() == self._job:
                with contextlib.suppress(ray.exceptions.RayError):  # Ray removes it when this job ends.
                    remove_placement_group(group)

    def _lend_when_idle(self) -> None:
        """Idle workers that held every CPU would stop a Dataset in the same program for ever."""
        before = False  # Ray's account of what is waiting can be out of date, so it must say so twice.
        while not self._closed.wait(_OWN_IDLE_SECONDS / 2) and threading.main_thread().is_alive():
            idle, now = self._callers.idle_seconds, False
            if idle >= _OWN_IDLE_SECONDS and not self._is_lent:
                with self._lock, contextlib.suppress(Exception):  # The user may shut Ray down at any moment.
                    if current_job() != self._job:
                        return
                    largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
                    tasks, groups = (_wants_cpus(each, largest) for each in compat.waiting_requests())
                    is_long = idle >= _IDLE_SECONDS
                    now = (tasks and (is_long or compat.job_has_tasks())) or (groups and is_long)
                    if now and before:
                        self._lend()
            before = now

    def _hurry_siblings(self) -> None:
        """Another Cluster of this program need not be idle for long before it lends to this one."""
        for other in set(self._all) - {self}:
            if other._lock.acquire(blocking=False):
                try:
                    other._lend()
                finally:
                    other._lock.release()

    def _lend(self) -> None:
        if self._callers.idle_seconds and not self._is_lent and current_job() == self._job:
            self._remove(self._wanted)
            self._pin({name: amount for name, amount in self._each.items() if name != "CPU"})


class GivenGroup:
    """A user's placement group in place of a reservation. Its bundles with CPUs say where the workers run."""

    def __init__(self, group: Any, wait: float | None) -> None:
        self._group, self._wait, self.workers = group, wait, 0
        self.shares: dict[str, Share] = {}

    def acquire(self, workers: int | None, per_cpu: bool) -> None:
        self._look()
        cpus = [bundle["CPU"] for bundle in self._group.bundle_specs if bundle.get("CPU")]
        self.workers = workers or len(cpus)
        if not 0 < self.workers <= max(sum(cpus), len(cpus)):
            raise ClusterError(
                f"The placement group has {sum(cpus):g} CPUs, too few for {self.workers or 'any'} workers."
            )

    def choices(self, live: set[str]) -> set[str]:
        return live.intersection(self.shares)

    def move_off(self, live: Collection[str], avoided: set[str]) -> None:
        """Ray itself moves the bundles of a dead node."""
        self.take_back()
        if not self.shares.keys() <= set(live):
            self._look(waiting=self.shares.keys().isdisjoint(live))

    def take_back(self) -> None:
        if placement_group_table(self._group).get("state", "REMOVED") == "REMOVED":
            raise ClusterError("The placement group has been removed.")

    def close(self) -> None:
        pass

    def _look(self, waiting: bool = True) -> None:
        self.take_back()
        if waiting:
            wait_for(self._group, lambda: ("The placement group is not ready", True), self._wait)
        if nodes := _nodes_of(self._group):
            unused = answers({node: start_on(node, free_memory) for node in set(nodes)}, start_seconds())
            free, shares = compat.free_resources(), dict[str, Share]()
            for node in dict.fromkeys(nodes):
                own = [
                    bundle for at, bundle in zip(nodes, self._group.bundle_specs, strict=True) if at == node
                ]
                cpus, memory = (sum(bundle.get(name, 0) for bundle in own) for name in ("CPU", "memory"))
                memory = memory or free.get(node, {}).get("memory", 0)
                shares |= {node: Share(cpus, min(memory, unused.get(node, math.inf)))} if cpus else {}
            self.shares = shares


def wait_for(
    group: Any,
    shortage: Callable[[], tuple[str, bool]],
    wait: float | None,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Wait for a group, with a note. `shortage` says why it is not ready, and whether the cluster could hold it."""
    start, told, pause = time.monotonic(), "", _PROMPT_SECONDS
    changed = start
    while not _nodes_of(group) and (still_pending([group.ready()], pause) or not _nodes_of(group)):
        (reason, fits), pause, now = shortage(), _PROMPT_SECONDS / 2, time.monotonic()
        changed = now if told and reason != told else changed
        if wait is not None:
            allowed = wait
        elif fits or may_grow():
            allowed = _WAIT_SECONDS
        else:
            allowed = 0.0 if compat.started_here() else changed - start + _JOIN_SECONDS
        allowed = min(allowed, now - start + current_limits().seconds_left())
        if now - start >= allowed:
            raise ClusterError(
                f"{reason}, after a wait of {now - start:.0f} s. Add nodes, ask for fewer, or wait longer with "
                "wait=SECONDS or RAYBP_WAIT."
            )
        if reason != told:
            LOG.warning("%s. Waiting%s.", told := reason, f" up to {allowed:.0f} s" * (allowed < math.inf))
        meanwhile()


def may_grow() -> bool:
    """Return whether the cluster shows signs of an autoscaler."""
    return any(_NODE_GROUP in node.get("Labels", ()) for node in ray.nodes())


def _nodes_of(group: Any) -> list[str]:
    """Return the node of each bundle, or nothing until all have one."""
    table = placement_group_table(group)
    nodes = table["bundles_to_node_id"] if table.get("state") == "CREATED" else {}
    return [nodes[index] for index in sorted(nodes)]


def fitting(each: Resources, free: Resources) -> int:
    return min(int(free.get(name, 0) / amount + 1e-9) for name, amount in each.items())


def _wants_cpus(requests: Iterable[Resources], most: float) -> bool:
    return any(0 < each.get("CPU", 0) <= most for each in requests)


def current_job() -> tuple[str, str] | None:
    """Return what tells this connection to Ray from a later one."""
    context = ray.is_initialized() and ray.get_runtime_context()
    return (context.get_node_id(), context.get_job_id()) if context else None
