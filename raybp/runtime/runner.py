"""Runners host shards: in this process, on Ray actors or on a simulated network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from raybp.runtime.shard import Batch, Command, SentMessage, Shard, Status

CLOSED = "The engine or its cluster was closed during the query."
_VALUES_IN_FLIGHT = 2**22
_LEAST_PIECE = 2**16


@dataclass
class Report:
    """What a host knows of one shard's command. Lists hold only what is new since the last report."""

    status: Status
    result: Any = None
    busy: float = 0.0
    compiling: float = 0.0  # Seconds, on an actor.
    waiting: bool = False  # It has finished, or can do nothing until mail comes.
    snapshot: Any = None
    messages: list[tuple[float, SentMessage]] = field(default_factory=list)
    batches: list[tuple[float, Batch]] = field(default_factory=list)
    spans: list[tuple[float, float]] = field(default_factory=list)
    # Each is (source, sent, taken, bytes).
    deliveries: list[tuple[int, float, float, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Watch:
    """How the driver follows a command. `observe` returns True to interrupt it."""

    observe: Callable[[list[Report]], bool]
    closely: bool = False  # Look whenever shards may have gone idle, not only now and then.
    traced: bool = False
    off_the_clock: bool = False  # The command only reads a shard, and a simulation should not count it.


class Runner(Protocol):
    """Hosts shards, and runs one command on each at a time."""

    @property
    def holds_shards(self) -> bool:
        """False before the first load, and after shards were lost or closed."""

    def begin_query(self, time_limit: float) -> None:
        """Forget anything that could make one query's run depend on the last."""

    def load(self, kind: type[Shard], parts: Sequence[Any]) -> None:
        """Replace the shards with one of this kind per part."""

    def run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        """Give each shard its command, and return when all have finished."""

    def now(self) -> float: ...

    def close(self) -> None: ...


@runtime_checkable
class SnapshotStore(Protocol):
    """A runner that can lose shards, and so keeps a snapshot of their messages where it outlives them."""

    def keep(self, sizes: list[int]) -> bool:
        """Copy each shard's `read_messages`. If that fails, the snapshot before stays."""

    def recall(self) -> bool:
        """Give the copies to the shards' `write_messages`. Return False if some shard has none left."""

    def forget(self) -> None: ...


def pieces_of(sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the offsets and lengths by which shards' messages move, so that no process holds them twice."""
    length = max(_VALUES_IN_FLIGHT // max(len(sizes), 1), _LEAST_PIECE)
    return ((offset, length) for offset in range(0, max(sizes, default=0), length))


class Placement(Protocol):
    """Where an engine's shards live: a Cluster or a SimulatedCluster."""

    @property
    def workers(self) -> int: ...

    @property
    def simulated(self) -> bool: ...

    def on_device(self, device: str) -> "Placement":
        """Return the placement whose workers each have such a device, or raise if there are too few."""

    def runner(self) -> Runner: ...

    def threads_per_shard(self, shards: int) -> int: ...

    def memory_per_shard(self, shards: int) -> int:
        """Return the bytes that each of so many shards could use."""

    def most_shards(self) -> int:
        """Return how many more shards there is memory for."""


class Meter:
    """Times a shard's steps for its host."""

    def __init__(self, shard: Shard, traced: bool) -> None:
        self._shard, self._traced = shard, traced
        self._report = Report(shard.mail.status)

    def stepped(self, start: float, end: float) -> None:
        report, mail = self._report, self._shard.mail
        report.busy += end - start
        if self._traced:
            report.spans.append((start, end))
            report.messages += [(end, message) for message in mail.messages]
            report.batches += [(start, batch) for batch in mail.batches]
            mail.messages.clear()
            mail.batches.clear()
            report.snapshot, mail.snapshot = mail.snapshot or report.snapshot, None

    def delivered(self, source: int, sent: float, taken: float, size: int) -> None:
        if self._traced:
            self._report.deliveries.append((source, sent, taken, size))

    def report(self) -> Report:
        report, self._report = self._report, Report(self._shard.mail.status, busy=self._report.busy)
        return report

    def final_report(self) -> Report:
        report = self.report()
        report.result, self._shard.result = self._shard.result, None
        return report
