"""The driver's side of shards on Ray actors: run them, watch them, and never wait for ever."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError

from raybp.cluster.callers import Callers, check_stopped
from raybp.cluster.failures import translate_error
from raybp.cluster.pool import ActorPool
from raybp.cluster.sockets import Sockets
from raybp.cluster.waiting import POLL_SECONDS, still_pending
from raybp.errors import ActorLostError, ClusterError, InputError
from raybp.limits import current_limits
from raybp.runtime.runner import CLOSED, Report, Watch, pieces_of
from raybp.runtime.shard import Command, ResumableShard, Shard, Status
from raybp.schedules import can_choose

if TYPE_CHECKING:
    from raybp.cluster.cluster import Cluster

_CLOSE_POLL_SECONDS = 0.05
_MOST_LINKED = 64  # Actors on one node. Each pair takes two sockets.


@dataclass(frozen=True)
class _Snapshot:
    number: int
    sizes: list[int]
    holders: list[list[Any]]  # Per shard: the actors that were given a copy.


class RayRunner:
    """Runs each shard on a Ray actor."""

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._pool = cluster, ActorPool(cluster)
        self._count = 0  # The actors that hold a shard now.
        self._epochs = cluster.epochs
        self._is_at_rest = True  # Whether the last calls ended well. If not, an actor may still be at work.
        self._snapshot: _Snapshot | None = None
        self._linked: list[Any] = []
        self._callers = Callers()

    @property
    def actors(self) -> list[Any]:
        return [self._pool.actors[index] for index in sorted(self._pool.actors)]

    @property
    def holds_shards(self) -> bool:
        return self._count > 0

    def begin_query(self, time_limit: float) -> None:
        self._pool.begin_query(time_limit)
        with self._cluster.in_use(), self._callers.calling():
            if self._pool.leave_draining_nodes():
                self._count = 0

    def now(self) -> float:
        return time.time()

    def close(self, lend: bool = True) -> None:
        """The main thread has ended if the program is exiting, and then no engine will follow."""
        self._callers.stop()
        self._count, self._snapshot, self._linked = 0, None, []
        self._pool.close(
            next(self._epochs) if lend and self._is_at_rest and threading.main_thread().is_alive() else None
        )

    def load(self, kind: type[Shard], parts: Sequence[Any]) -> None:
        self._count = 0
        with self._epoch() as number:
            peers = self._pool.fill(len(parts))
            loading = [actor.load.remote(number, i, kind, parts[i], peers) for i, actor in enumerate(peers)]
            while loading := still_pending(loading, POLL_SECONDS):
                compiling = self._pool.gather([actor.compiling.remote() for actor in peers])
                current_limits().compiling.add(max(compiling))
            self._link(number, peers)
        self._count = len(parts)

    def run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        with self._epoch() as number:
            self._check_draining()
            actors, limits = self._hosts(), current_limits()
            with _classes_by_value(commands[0]):
                running = [
                    actor.run.remote((number, each, watch.traced, limits.memory, limits.seconds_left()))
                    for actor, each in zip(actors, commands, strict=True)
                ]
            return self._follow(number, actors, running, watch)

    def keep(self, sizes: list[int]) -> bool:
        """Each shard's messages go to its own actor and to a replica, not through the driver."""
        with self._epoch() as number:
            actors, pool = self._hosts(), self._pool
            if len(actors) == 1 and not pool.has_spare():
                return False
            holders = [[actor, pool.actors[pool.replica_of(shard)]] for shard, actor in enumerate(actors)]
            whole = True
            for offset, length in pieces_of(sizes):
                copies = []
                for shard in (shard for shard, size in enumerate(sizes) if offset < size):
                    piece = actors[shard].call.remote(number, ResumableShard.read_messages, offset, length)
                    copies += [holder.keep.remote(number, shard, offset, piece) for holder in holders[shard]]
                if not (whole := all(pool.gather(copies))):
                    break
            if whole:
                self._snapshot = _Snapshot(number, sizes, holders)
            for actor in self.actors:
                actor.forget.remote(number, self._snapshot and self._snapshot.number)
            return whole

    def recall(self) -> bool:
        snapshot, alive = self._snapshot, self.actors
        if snapshot is None:
            return False
        sources = {
            shard: next((holder for holder in snapshot.holders[shard] if holder in alive), None)
            for shard, size in enumerate(snapshot.sizes)
            if size
        }
        if any(source is None for source in sources.values()):
            return False
        with self._epoch() as number:
            actors = self._hosts()
            for offset, length in pieces_of(snapshot.sizes):
                self._pool.gather(
                    [
                        actors[shard].call.remote(
                            number,
                            ResumableShard.write_messages,
                            offset,
                            source.kept.remote(snapshot.number, shard, offset, length),
                        )
                        for shard, source in sources.items()
                        if source is not None and offset < snapshot.sizes[shard]
                    ]
                )
        return True

    def forget(self) -> None:
        self._snapshot, number = None, next(self._epochs)
        # Ray can abort noisily in an actor that is ended with a call under way.
        with contextlib.suppress(ClusterError), self._cluster.in_use(), self._callers.calling():
            calls = [actor.forget.remote(number, None) for actor in self.actors]
            still_pending(calls, 4 * POLL_SECONDS, raising=False)

    def _link(self, number: int, actors: list[Any]) -> None:
        """Join the actors of each node by sockets, unless these are joined already."""
        pool = self._pool
        nodes = [pool.nodes[shard]["NodeID"] for shard in range(len(actors))]
        if actors == self._linked[: len(actors)] or not 1 < max(Counter(nodes).values()) <= _MOST_LINKED:
            return
        self._linked = []
        addresses = pool.gather([actor.link.remote(number, Sockets.listen) for actor in actors])
        near = [
            {peer: at for peer, at in enumerate(addresses) if at and peer != shard and nodes[peer] == node}
            for shard, node in enumerate(nodes)
        ]
        pool.gather(
            [a.link.remote(number, Sockets.connect, own) for a, own in zip(actors, near, strict=True)]
        )
        pool.gather([actor.link.remote(number, Sockets.accept) for actor in actors])
        self._linked = actors

    def _check_draining(self) -> None:
        if self._pool.leave_draining_nodes():
            raise ActorLostError("A node is being drained.")

    def _hosts(self) -> list[Any]:
        if not self._count:
            raise ClusterError(CLOSED)
        return [self._pool.actors[index] for index in range(self._count)]

    def _follow(self, number: int, actors: list[Any], running: list[Any], watch: Watch) -> list[Report]:
        interrupted, stalled_for, before = False, 0.0, None
        results: dict[Any, Report] = {}
        while True:
            check_stopped()
            closely, start = watch.closely and not interrupted, time.monotonic()
            pending = [call for call in running if call not in results]
            done, _ = ray.wait(pending, num_returns=len(pending), timeout=0.001 if closely else POLL_SECONDS)
            results.update(zip(done, ray.get(done), strict=True))
            if len(results) == len(running):
                return _given_back([results[call] for call in running])
            self._check_draining()
            looks = [actor.report.remote(number, _CLOSE_POLL_SECONDS if closely else 0.0) for actor in actors]
            answers = self._pool.gather(looks)
            reports = _given_back([report or Report(Status()) for report in answers])
            if watch.observe(reports) and not interrupted:
                interrupted = True
                for actor in actors:
                    actor.interrupt.remote(number, False)
            # A link between two workers can fail while both still answer the driver.
            now = [report.busy for report in reports]
            stalled = now == before and all(report.waiting for report in reports)
            stalled_for = stalled_for + min(time.monotonic() - start, 2 * POLL_SECONDS) if stalled else 0.0
            before = now
            if stalled_for > self._pool.patience:
                raise ActorLostError(f"The actors have waited for each other for {stalled_for:.0f} s.")

    @contextlib.contextmanager
    def _epoch(self) -> Iterator[int]:
        """Number some calls, which another thread's `close` can stop."""
        with (
            self._cluster.in_use(),
            self._callers.calling(),
            self._handling_faults(next(self._epochs)) as number,
        ):
            yield number

    @contextlib.contextmanager
    def _handling_faults(self, number: int) -> Iterator[int]:
        """Turn Ray's errors into ours. After a loss only sound actors remain."""
        self._is_at_rest = False
        try:
            yield number
        except BaseException as error:
            check_stopped()
            if not ray.is_initialized():
                self.close()
                raise ClusterError("Ray was shut down during the query.") from error
            for actor in self.actors:  # Or they would wait for ever on the one that failed.
                actor.interrupt.remote(number, True)
            ours = translate_error(error)
            if isinstance(ours, ActorLostError) and self._pool.seconds_left < 0:
                self.close()
                raise ClusterError(
                    f"{ours} The time limit has passed, so the run does not recover."
                ) from error
            if isinstance(ours, ActorLostError):
                self._count = 0
                self._pool.health_check()
            elif isinstance(error, RayError) and not isinstance(error, RayTaskError):
                self.close()
            if ours is error:
                raise
            raise ours from (ours.__cause__ or error)
        self._is_at_rest = True


def _given_back(reports: list[Report]) -> list[Report]:
    """Give the time that the actors have spent on compiling back to the time limit."""
    current_limits().compiling.add(max(report.compiling for report in reports))
    return reports


@contextlib.contextmanager
def _classes_by_value(command: Command) -> Iterator[None]:
    """Send a user's schedule with its code, since the workers may not have its file."""
    arguments = (argument for each in (*command.before, command) for argument in each.arguments)
    schedules = [argument for argument in arguments if can_choose(argument)]
    names = {base.__module__ for schedule in schedules for base in type(schedule).__mro__}
    modules = [
        sys.modules[name]
        for name in names
        if name.partition(".")[0] not in {"raybp", *sys.stdlib_module_names} and name in sys.modules
    ]
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in ray.cloudpickle.list_registry_pickle_by_value():
                ray.cloudpickle.register_pickle_by_value(module)
                stack.callback(ray.cloudpickle.unregister_pickle_by_value, module)
        for schedule in schedules:
            try:
                ray.cloudpickle.dumps(schedule)
            except Exception as error:
                raise InputError(
                    f"The schedule {type(schedule).__name__} cannot be sent to actors: {error}"
                ) from error
        yield
