"""A Ray cluster that engines put their shards on."""

import contextlib
import itertools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from raybp.cluster.callers import Callers
from raybp.cluster.compat import draining_nodes, import_ray
from raybp.cluster.connection import connect, is_initialized, job_address
from raybp.cluster.resources import BYTES_PER_ACTOR, Share, checked_resources, place_of
from raybp.display import size_text
from raybp.errors import ActorLostError, ClusterError, InputError, TooLargeError
from raybp.files.locks import in_this_process
from raybp.quantities import check_count, checked_seconds, core_count, free_memory
from raybp.runtime.options import DEVICES

if TYPE_CHECKING:
    from raybp.cluster.gpus import Gpus
    from raybp.cluster.pool import Idle
    from raybp.cluster.reservation import GivenGroup, Reservation
    from raybp.cluster.runner import RayRunner
    from raybp.cluster.tasks import RayTasks

_USABLE_MEMORY = 0.7  # Ray's memory monitor kills actors well before the machine is full.
_PATIENCE = 20.0
_MOST_WORKERS = 10_000

Node = dict[str, Any]  # As ray.nodes() gives it. The host of a shard with a GPU also has a "Bundle".
Key = TypeVar("Key")


class Cluster:
    """Starts a private Ray on this machine, or joins an existing one: at `address`, or that of a surrounding Ray job.

    workers: the shards that each engine gets. By default one per core here, or one per node of a joined cluster.
    resources: what each worker reserves, as in {"CPU": 4, "memory": "8GiB", "ssd": 1}. By default, its share of
        the free CPUs on its node, and of half the free memory.
    placement_group: a Ray placement group to run in, instead of reserving anything.
    wait: the seconds to wait for workers. Default: RAYBP_WAIT, or 600; 60 if the cluster is too small and fixed.
    device: "cuda" to start with a GPU for each worker, as naming GPU in `resources` does. By default there is then a
        worker for each free GPU. Otherwise the first engine that needs GPUs has them reserved.
    patience: the seconds of silence after which an actor counts as lost. Default: RAYBP_PATIENCE, or 20.
    A private Ray listens on loopback only, needs a token and contacts nothing outside. If the program has
    already called ray.init(), that Ray is used as it is and never shut down.
    """

    simulated = False

    def __init__(
        self,
        workers: int | None = None,
        *,
        address: str | None = None,
        resources: Mapping[str, float | str] | str | None = None,
        placement_group: Any = None,
        wait: float | None = None,
        device: str = "cpu",
        patience: float | None = None,
    ) -> None:
        self.patience = checked_seconds("patience", patience, 1, finite=True) or _PATIENCE
        self._named, wait = checked_resources(resources), checked_seconds("wait", wait, 0)
        if workers is not None:
            check_count("workers", workers, 1, _MOST_WORKERS)
        if device not in DEVICES:
            raise InputError(f"device must be one of {', '.join(DEVICES)}, not {device!r:.80}.")
        if address is not None and not isinstance(address, str):
            raise InputError(f"address must be text, as in '10.0.0.5:6379', not {address!r}.")
        if placement_group is not None and not hasattr(placement_group, "bundle_specs"):
            raise InputError(
                f"placement_group must come from ray.util.placement_group, not {placement_group!r:.80}."
            )
        if placement_group is not None and self._named:
            raise InputError(
                "Give resources or a placement_group, not both: the group's bundles are its resources."
            )
        head = None if address == "local" else address or job_address()
        if head is None and not is_initialized():
            self._check_private(workers)
        self._connection = connect(head, min(workers or core_count(), core_count()))
        self._runners: weakref.WeakSet[RayRunner] = weakref.WeakSet()
        self.idle_actors: list[Idle] = []  # Closed engines leave up to `workers` of them for the next.
        self.epochs = itertools.count()  # Shared, since an actor ignores any call older than its last.
        self._callers, self._is_closed, undo = Callers(), False, contextlib.ExitStack()
        self._reservation: Reservation | GivenGroup | None = None
        self.gpus: Gpus | None = None
        self._asked, self._group, self._wait = workers and int(workers), placement_group, wait
        self._with_gpus: Cluster | None = None
        self._lock = threading.Lock()
        undo.callback(self._connection.release)
        self._release = weakref.finalize(self, in_this_process(undo.close))
        self._release.atexit = False  # The connection ends itself, in the right order.
        try:
            if address == "local" and not self.is_private:
                raise ClusterError(
                    f"This process is already connected to {self._connection.address}, so it can have no private Ray."
                )
            with self._callers.calling():
                self.workers = self._reserve(device != "cpu" or "GPU" in self._named, address is None, undo)
        except BaseException:
            self.close()
            raise

    def _reserve(self, on_gpus: bool, per_cpu: bool, undo: contextlib.ExitStack) -> int:
        """Take what the workers need, and return their number."""
        from raybp.cluster.gpus import GpuReservation, Gpus
        from raybp.cluster.reservation import GivenGroup, Reservation, capturing_group

        workers, named, wait = self._asked, self._named, self._wait
        if self._group is None and not named:
            self._group = capturing_group()
        if self._group is not None:
            self._reservation = GivenGroup(self._group, wait)
            self._reservation.acquire(workers, per_cpu)
        elif self.is_private:
            self._check_private(workers)
        if on_gpus:
            self.gpus = Gpus(self._group, named, wait, self.is_private)
            undo.callback(self.gpus.close)
            self.gpus.acquire(workers)
            workers = len(self.gpus.bundles)
        if self._reservation:
            return workers or self._reservation.workers
        if self.is_private:
            return workers or int(max(self.nodes()[0]["Resources"]["CPU"] // max(named.get("CPU", 1), 1), 1))
        given = named, wait, self._callers
        self._reservation = GpuReservation(self.gpus, *given) if self.gpus else Reservation(*given)
        undo.callback(self._reservation.close)
        self._reservation.acquire(workers, per_cpu)
        return self._reservation.workers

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
        """End all engines' actors and queries, free what was reserved, and end a private Ray with its last user."""
        self._is_closed = True
        try:
            self._callers.stop()
            if self._with_gpus:
                self._with_gpus.close()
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

    def on_device(self, device: str) -> "Cluster":
        """Return this cluster if its workers have the device, or else workers that do, which close with it."""
        if device == "cpu" or self.gpus:
            return self
        if others := self._named.keys() - {"CPU", "memory"}:
            raise InputError(
                f"This cluster's workers hold {min(others)!r} but no GPU. Name GPU in its resources too."
            )
        with self._lock:
            self._check_open()
            self._with_gpus = self._with_gpus or Cluster(
                self._asked,
                resources=self._named,
                placement_group=self._group,
                wait=self._wait,
                device=device,
                patience=self.patience,
            )
            if self._is_closed:  # By another thread, meanwhile.
                self._with_gpus.close()
            return self._with_gpus

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark a block that calls Ray. The workers' CPUs are not lent meanwhile, and `close` waits for it."""
        self._connection.check_process()
        with self._callers.calling():
            self._check_open()
            if self._reservation:
                self._reservation.take_back()
            yield

    def draining(self) -> set[str]:
        """Return the ids of the nodes to move away from: those that are being drained, unless all are."""
        found = set() if self.is_private else draining_nodes()
        if not found or self._reservation is None:
            return set()
        return (
            found if self._reservation.choices({node["NodeID"] for node in self.nodes()}) - found else set()
        )

    def nodes(self) -> list[Node]:
        """Return the live nodes that could have workers, in a fixed order."""
        self._check_open()
        needed = "GPU" if self.gpus else "CPU"
        nodes = [node for node in import_ray().nodes() if node["Alive"] and node["Resources"].get(needed)]
        return sorted(nodes, key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))

    def hosts(
        self, shards: int, taken: Iterable[Node] = (), excluded_nodes: Collection[str] = ()
    ) -> list[Node]:
        """Return a node for each new shard, in proportion to the CPUs or GPUs that this cluster has there.

        taken: the node of each shard that is already placed. excluded_nodes: ids of nodes to use only as a last resort.
        """
        live, draining = {node["NodeID"] for node in self.nodes()}, self.draining()
        avoided = draining | live.intersection(excluded_nodes)
        if self._reservation:
            self._reservation.move_off(live, avoided if live - avoided else draining)
        bundles, shares = self.gpus.nodes() if self.gpus else {}, self.shares()
        nodes = {node["NodeID"]: node for node in self.nodes()}
        if self.gpus:
            hosts = [nodes[node] | {"Bundle": bundle} for bundle, node in bundles.items() if node in nodes]
        else:
            hosts = [host for node, host in nodes.items() if node in shares]
        for left_out in (avoided, draining, set()):
            if usable := {place_of(host): host for host in hosts if host["NodeID"] not in left_out}:
                sizes = {place: 1.0 if self.gpus else shares[place.node].cpus for place in usable}
                return [usable[place] for place in _spread(shards, sizes, map(place_of, taken))]
        raise ActorLostError("The workers' nodes were lost.")

    def runner(self) -> "RayRunner":
        """Return a new runner, which puts one engine's shards on actors."""
        from raybp.cluster.runner import RayRunner

        self._check_open()
        runner = RayRunner(self)
        self._runners.add(runner)
        return runner

    def tasks(self, in_reach: Callable[[], bool]) -> "RayTasks":
        """Return a runner of independent tasks, on the nodes where `in_reach` holds."""
        from raybp.cluster.tasks import RayTasks

        return RayTasks(self, in_reach)

    def threads_per_shard(self, shards: int) -> int:
        """Return the threads that each of so many shards can use on the most crowded node."""
        return max(1, min(int(share.cpus) // count for share, count in self._loads(shards)))

    def memory_per_shard(self, shards: int) -> int:
        """Return the bytes that each of so many shards can use on the most crowded node."""
        return min(int(share.memory) // count for share, count in self._loads(shards))

    def most_shards(self) -> int:
        """Return how many actors fit in the workers' memory."""
        return int(sum(share.memory for share in self.shares().values()) * _USABLE_MEMORY // BYTES_PER_ACTOR)

    def _loads(self, shards: int) -> list[tuple[Share, int]]:
        if not self.shares():  # The last query gave up waiting for new nodes.
            with self.in_use():
                self.hosts(0)
        shares = self.shares()
        loads = Counter(_spread(shards, {node: share.cpus for node, share in shares.items()}))
        return [(shares[node], count) for node, count in loads.items()]

    def shares(self) -> dict[str, Share]:
        """Return what this cluster may use of each node, by its id."""
        self._check_open()
        if self._reservation:
            return self._reservation.shares
        most = [self.workers * self._named.get(name, math.inf) for name in ("CPU", "memory")]
        return {self.nodes()[0]["NodeID"]: Share(*map(min, (core_count(), free_memory()), most))}

    def _check_open(self) -> None:
        self._connection.check_process()
        if self._is_closed or not is_initialized():
            raise ClusterError("This cluster has been closed.")

    def _check_private(self, workers: int | None) -> None:
        if others := self._named.keys() - {"CPU", "GPU", "memory"}:
            raise InputError(
                f"A private Ray has no resource {min(others)!r}. Give the address of a cluster that has."
            )
        if (workers or 0) * BYTES_PER_ACTOR > free_memory() * _USABLE_MEMORY:
            raise TooLargeError(
                f"{workers} workers need {size_text((workers or 0) * BYTES_PER_ACTOR)} before any work, "
                f"but {size_text(free_memory())} is free. Ask for fewer."
            )


def _spread(shards: int, sizes: dict[Key, float], taken: Iterable[Key] = ()) -> list[Key]:
    loads, hosts = Counter(taken), []
    for _ in range(shards):
        hosts.append(min(sizes, key=lambda host: loads[host] / sizes[host]))
        loads[hosts[-1]] += 1
    return hosts
