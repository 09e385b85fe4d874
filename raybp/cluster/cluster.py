"""A Ray cluster that engines put their shards on."""

import contextlib
import itertools
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, Self

from raybp.cluster.compat import draining_nodes, import_ray
from raybp.cluster.connection import connect
from raybp.display import size_text
from raybp.errors import ClusterError, InputError, TooLargeError
from raybp.quantities import check_count, check_number, core_count, free_memory

if TYPE_CHECKING:
    from raybp.cluster.pool import Idle
    from raybp.cluster.runner import RayRunner
    from raybp.cluster.tasks import RayTasks

BYTES_PER_ACTOR = 130 * 2**20  # Python, numpy, numba and Ray, before any shard.
_USABLE_MEMORY = 0.7  # Ray's memory monitor kills actors well before the machine is full.
_PATIENCE = 20.0

Node = dict[str, Any]  # As ray.nodes() gives it.


class Cluster:
    """Starts a private Ray on this machine, or with `address` joins an existing one.

    workers: the shards that each engine gets. By default one per core here, or one per node of a joined cluster.
    patience: the seconds of silence after which an actor counts as lost. Default: RAYBP_PATIENCE, or 20.
    A private Ray listens on loopback only, needs a token and contacts nothing outside. If the program has
    already called ray.init(), that Ray is used as it is and never shut down.
    """

    simulated = False

    def __init__(
        self, workers: int | None = None, *, address: str | None = None, patience: float | None = None
    ) -> None:
        self.patience = _checked_patience(patience)
        if workers is not None:
            check_count("workers", workers, 1)
        if address is not None and not isinstance(address, str):
            raise InputError(f"address must be text, as in '10.0.0.5:6379', not {address!r}.")
        if address is None and (workers or 0) * BYTES_PER_ACTOR > free_memory() * _USABLE_MEMORY:
            raise TooLargeError(
                f"{workers} workers need {size_text((workers or 0) * BYTES_PER_ACTOR)} before any work, "
                f"but {size_text(free_memory())} is free. Ask for fewer."
            )
        self._connection = connect(address, min(workers or core_count(), core_count()))
        self._runners: weakref.WeakSet[RayRunner] = weakref.WeakSet()
        self.idle_actors: list[Idle] = []  # Closed engines leave up to `workers` of them for the next.
        self.epochs = itertools.count()  # Shared, since an actor ignores any call older than its last.
        self._release = weakref.finalize(self, self._connection.release)
        self._release.atexit = False  # The connection ends itself, in the right order.
        try:
            nodes = self.nodes()
            cpus = int(sum(node["Resources"]["CPU"] for node in nodes))
            self.workers = int(workers or (cpus if len(nodes) == 1 and address is None else len(nodes)))
            if self.workers > cpus and not self._connection.private:
                raise ClusterError(
                    f"{self.workers} workers were asked for, but the cluster has {cpus} CPUs. "
                    "Add nodes, or ask for fewer."
                )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of an engine shares its cluster.

    def __reduce__(self) -> Any:
        raise InputError(
            "A Cluster, or an engine on one, cannot be sent to another process. Send the model, and make the "
            "engine there."
        )

    def __repr__(self) -> str:
        return f"<Cluster of {self.workers} workers at {self._connection.address or 'a private local Ray'}>"

    def close(self) -> None:
        """End all engines' actors, and the private Ray if this is its last user."""
        try:
            for runner in list(self._runners):
                runner.close(lend=False)
            if self.idle_actors:
                from raybp.cluster.pool import end_idle

                end_idle(self.idle_actors)
        finally:
            self._release()

    @property
    def is_private(self) -> bool:
        """Whether raybp started this Ray itself, on this machine."""
        return self._connection.private

    def check_process(self) -> None:
        """Refuse a forked child, in which any call to Ray would hang."""
        self._connection.check_process()

    def draining(self) -> set[str]:
        """Return the ids of the nodes to move away from: those that are being drained, unless all are."""
        found = set() if self.is_private else draining_nodes()
        return found if found and any(node["NodeID"] not in found for node in self.nodes()) else set()

    def nodes(self) -> list[Node]:
        """Return the live nodes that have CPUs, in a fixed order."""
        self.check_process()
        if not self._release.alive or not import_ray().is_initialized():
            raise ClusterError("This cluster has been closed.")
        nodes = [
            node for node in import_ray().nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        ]
        if not nodes:
            raise ClusterError("The cluster has no live node with a CPU. Add a worker node.")
        return sorted(nodes, key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))

    def hosts(
        self, shards: int, taken: Iterable[Node] = (), excluded_nodes: Collection[str] = ()
    ) -> list[Node]:
        """Return a node for each new shard, in proportion to their CPUs. Ray's own spreading is only a hint.

        taken: the node of each shard that is already placed. excluded_nodes: ids of nodes to use only as a last resort.
        """
        draining = self.draining()
        live = [node for node in self.nodes() if node["NodeID"] not in draining]
        nodes = [node for node in live if node["NodeID"] not in excluded_nodes] or live
        loads, hosts = Counter(node["NodeID"] for node in taken), []
        for _ in range(shards):
            hosts.append(min(nodes, key=lambda node: loads[node["NodeID"]] / node["Resources"]["CPU"]))
            loads[hosts[-1]["NodeID"]] += 1
        return hosts

    def runner(self) -> "RayRunner":
        """Return a new runner, which puts one engine's shards on actors."""
        from raybp.cluster.runner import RayRunner

        self.nodes()
        runner = RayRunner(self)
        self._runners.add(runner)
        return runner

    def tasks(self, in_reach: Callable[[], bool]) -> "RayTasks":
        """Return a runner of independent tasks, on the nodes where `in_reach` holds."""
        from raybp.cluster.tasks import RayTasks

        return RayTasks(self, in_reach)

    def threads_per_shard(self, shards: int) -> int:
        """Return the threads that each of so many shards can use on the most crowded node."""
        return max(1, min(int(self._cpus(node)) // count for node, count in self._loads(shards)))

    def memory_per_shard(self, shards: int) -> int:
        """Return the bytes that each of so many shards can use on the most crowded node."""
        return min(self._memory(node) // count for node, count in self._loads(shards))

    def most_shards(self) -> int:
        """Return how many actors fit in the nodes' memory."""
        return int(sum(map(self._memory, self.nodes())) * _USABLE_MEMORY // BYTES_PER_ACTOR)

    def _loads(self, shards: int) -> list[tuple[Node, int]]:
        hosts = self.hosts(shards)
        ids = [node["NodeID"] for node in hosts]
        return [(hosts[ids.index(each)], ids.count(each)) for each in dict.fromkeys(ids)]

    def _cpus(self, node: Node) -> float:
        return core_count() if self.is_private else node["Resources"]["CPU"]

    def _memory(self, node: Node) -> int:
        return free_memory() if self.is_private else int(node["Resources"].get("memory", 0))


def _checked_patience(given: float | None) -> float:
    seconds: Any = os.environ.get("RAYBP_PATIENCE", _PATIENCE) if given is None else given
    if given is None:
        with contextlib.suppress(ValueError):
            seconds = float(seconds)
    name = "RAYBP_PATIENCE" if given is None else "patience"
    check_number(name, seconds, "1 second or more", lambda x: 1 <= x < math.inf)
    return float(seconds)
