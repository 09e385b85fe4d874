"""The driver's side of shards on Ray actors: start them, watch them, and never wait for ever."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raybp
from raybp.cluster.actor import CONCURRENT_CALLS, ShardActor
from raybp.errors import ClusterError, InputError, RaybpError
from raybp.passing.runner import Report, Watch
from raybp.passing.shard import Command, Part, Status

if TYPE_CHECKING:
    from raybp.cluster.cluster import Cluster

START_SECONDS = 120.0  # Allowed for the next actor to come up.
SILENT_SECONDS = 60.0  # After which an actor that answers nothing counts as frozen.
_LOOK_SECONDS, _CLOSE_LOOK_SECONDS = 0.25, 0.05
_STARTED_AT_ONCE = 8  # Per node. More would starve each other until Ray gave up on them.

# Actors reserve no CPU, so that engines can share a cluster. Ray's own restarts would lose state silently.
_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_concurrency": CONCURRENT_CALLS,
}
_Actor: Any = ray.remote(**_OPTIONS)(ShardActor)


class RayRunner:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self.actors: list[Any] = []
        self._count = 0  # The actors that hold a shard now.
        self._runs = itertools.count()

    @property
    def holds_shards(self) -> bool:
        return self._count > 0

    def begin_query(self) -> None:
        pass

    def now(self) -> float:
        return time.time()

    def close(self) -> None:
        actors, self.actors, self._count = self.actors, [], 0
        if actors and ray.is_initialized():
            for actor in actors:
                with contextlib.suppress(RayError, ValueError):  # It belonged to a Ray that is gone.
                    ray.kill(actor)

    def load(self, parts: Sequence[Part]) -> None:
        self._count = 0
        with self._failures():
            self._start_actors(len(parts), parts[0].preload if self._cluster.is_private else lambda: None)
            peers = self.actors[: len(parts)]
            loading = [
                actor.load.remote(i, part, peers)
                for i, (actor, part) in enumerate(zip(peers, parts, strict=True))
            ]
            while not _all_done(loading, _LOOK_SECONDS * 4):
                self._gather([actor.version.remote() for actor in peers], SILENT_SECONDS)
        self._count = len(parts)

    def run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        number, actors = next(self._runs), self.actors[: self._count]
        with self._failures():
            try:
                with _classes_by_value(commands[0]):
                    running = [
                        actor.run.remote(number, each, watch.traced)
                        for actor, each in zip(actors, commands, strict=True)
                    ]
                self._follow(number, actors, running, watch)
                return ray.get(running)
            except BaseException:
                for actor in actors:  # Or they would wait for ever on the one that failed.
                    actor.interrupt.remote(number, True)
                raise

    def _follow(self, number: int, actors: list[Any], running: list[Any], watch: Watch) -> None:
        interrupted = False
        while True:
            closely = watch.closely and not interrupted
            if _all_done(running, 0.001 if closely else _LOOK_SECONDS):
                return
            looks = [actor.report.remote(number, _CLOSE_LOOK_SECONDS if closely else 0.0) for actor in actors]
            reports = [report or Report(Status()) for report in self._gather(looks, SILENT_SECONDS)]
            if watch.observe(reports) and not interrupted:
                interrupted = True
                for actor in actors:
                    actor.interrupt.remote(number, False)

    def _start_actors(self, count: int, meanwhile: Callable[[], None]) -> None:
        """Start the actors that are missing."""
        hosts = self._cluster.hosts(count)[len(self.actors) :]
        wave = _STARTED_AT_ONCE * len({host["NodeID"] for host in hosts}) or 1
        for first in range(0, max(len(hosts), 1), wave):
            places = [
                NodeAffinitySchedulingStrategy(host["NodeID"], soft=False)
                for host in hosts[first : first + wave]
            ]
            started = [_Actor.options(scheduling_strategy=place).remote() for place in places]
            self.actors += started
            versions = [actor.version.remote() for actor in started]
            meanwhile()
            for version in set(self._gather(versions, START_SECONDS, "did not start")) - {raybp.__version__}:
                raise ClusterError(
                    f"A worker has raybp {version}, but this is {raybp.__version__}. Install the same everywhere."
                )

    def _gather(self, calls: list[Any], patience: float, failure: str = "stopped answering") -> list[Any]:
        pending = calls
        while pending:
            done, pending = ray.wait(pending, num_returns=len(pending), timeout=patience)
            ray.get(done)
            if not done:
                self.close()
                raise ClusterError(
                    f"An actor {failure} within {patience:.0f} s. "
                    "Its machine may be frozen, cut off or out of resources."
                )
        return ray.get(calls)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        """Turn Ray's errors into ours. After a loss all actors end, and the next query starts new ones."""
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, RaybpError | MemoryError):
                raise error.cause from error.cause.__cause__
            raise ClusterError(f"A shard failed: {_last_line(error.cause)}") from error
        except RayError as error:
            self.close()
            if "No module named" in str(error):
                raise ClusterError(
                    f"A worker lacks a package that raybp needs ({_last_line(error)}). Install raybp on every node."
                ) from error
            raise ClusterError(f"An actor was lost ({type(error).__name__}): {_last_line(error)}") from error


def _last_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[-1][:300] if lines else type(error).__name__


def _all_done(calls: list[Any], seconds: float) -> bool:
    """Wait a while, raising the error of any call that has failed."""
    done, pending = ray.wait(calls, num_returns=len(calls), timeout=seconds, fetch_local=False)
    ray.get(done)
    return not pending


@contextlib.contextmanager
def _classes_by_value(command: Command) -> Iterator[None]:
    """Send a user's schedule with its code, since the workers may not have its file."""
    schedules = [argument for argument in command.arguments if hasattr(argument, "select")]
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
