"""What an engine keeps between queries (its shards), and what one query keeps while it runs."""

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from raybp import tuning
from raybp.errors import ActorLostError, ClusterError, InputError, TooLargeError
from raybp.model import FrozenModel
from raybp.model.fingerprints import model_fingerprint
from raybp.quantities import core_count, free_memory
from raybp.results.stats import Progress, Stats
from raybp.results.trace import Delivery, Message, Trace, TracedRound
from raybp.runtime.options import Options
from raybp.runtime.runner import Keeper, LocalRunner, Placement, Report, Runner, Watch
from raybp.runtime.shard import Command, Part

Result = TypeVar("Result")

LOG = logging.getLogger("raybp")


class Session:
    def __init__(self, model: FrozenModel, options: Options, placement: Placement | None) -> None:
        _check_folder(options.checkpoint)
        self.model, self.options, self.placement = model, options, placement
        self.runner: Runner = placement.runner() if placement else LocalRunner()
        self.shard_count = 0
        self.first_checkpointed: str | None = None  # The query that owns the checkpoint folder.
        self.said_unsaved = False
        self._loaded: Hashable = None

    @property
    def workers(self) -> int:
        return self.placement.workers if self.placement else 1

    def threads(self, shards: int) -> int:
        return self.options.threads or (
            self.placement.threads_per_shard(shards) if self.placement else core_count()
        )

    @cached_property
    def memory_limit(self) -> int:
        """Bytes per worker. Measured once, so that this engine's own shards do not count against it."""
        if self.options.memory_limit:
            return int(self.options.memory_limit)
        return (self.placement.memory_per_shard(self.workers) if self.placement else free_memory()) // 2

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.model)

    def check_room_for_actors(self, nodes: int, kind: str) -> None:
        assert self.placement is not None
        most = self.placement.most_shards() + self.shard_count
        if nodes > most:
            raise TooLargeError(
                f"An actor per {kind} needs {nodes:,} actors, but the cluster's memory holds about {most:,}. "
                "Drop actor_per_node (--actor-per-node) to run one actor per worker instead."
            )

    def load(self, key: Hashable, make_parts: Callable[[], Sequence[Part]]) -> None:
        """Make the shards hold the parts that `key` stands for."""
        if key != self._loaded or not self.runner.holds_shards:
            self._loaded = None
            parts = make_parts()
            self.runner.load(parts)
            self._loaded, self.shard_count = key, len(parts)

    def close(self) -> None:
        self._loaded, self.shard_count = None, 0
        self.runner.close()


def _check_folder(checkpoint: Any) -> None:
    is_path = isinstance(checkpoint, str | os.PathLike) and os.fspath(checkpoint) != ""
    if checkpoint is not None and (not is_path or "://" in str(checkpoint)):
        raise InputError(f"checkpoint must be a folder on this machine, not {checkpoint!r:.80}.")


class Run:
    """One query: its commands to the shards, its clock, its trace and its callback."""

    def __init__(self, session: Session) -> None:
        self.session, self.options, self.model = session, session.options, session.model
        self.simulated = bool(session.placement and session.placement.simulated)
        self.trace = Trace(self.simulated) if self.options.trace else None
        self.label: Callable[[int], str] = str
        self.stopped = False
        self.updates = self.bytes = 0
        self.paused = 0.0  # Seconds spent only on tracing.
        self.recoveries = self.losses_in_a_row = 0
        self.resumable = False  # Set by a method that saves its progress.
        self.snapshot: tuple[Any, Any] | None = None  # What the last one belongs to, and its counters.
        session.runner.begin_query()
        self._start = session.runner.now()
        self._busy: dict[int, float] = {}
        self._unseen: list[Message] = []

    @property
    def seconds(self) -> float:
        return self.session.runner.now() - self._start

    @property
    def seconds_left(self) -> float:
        return (self.options.time_limit or float("inf")) - self.seconds

    @property
    def records_messages(self) -> bool:
        return self.options.trace == "messages"

    def command(
        self,
        name: str,
        *arguments: Any,
        each: Sequence[tuple[Any, ...]] | None = None,
        observe: Callable[[list[Report]], bool] | None = None,
        closely: bool = False,
    ) -> list[Any]:
        """Run a command on every shard, with `arguments` and then its own from `each`. Return the results."""
        commands = self._commands(name, arguments, each)

        def watch(reports: list[Report]) -> bool:
            self._record(reports)
            return bool(observe and observe(reports))

        reports = self.session.runner.run(
            commands, Watch(watch, closely or self.records_messages, self.trace is not None)
        )
        self._record(reports)
        for shard, report in enumerate(reports):
            self.updates += report.status.updates
            self.bytes += report.status.bytes_sent
            self._busy[shard] = self._busy.get(shard, 0.0) + report.busy
        return [report.result for report in reports]

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do work that loads its shards and runs commands on them, and do it again if it loses an actor.

        The runner has by then dismissed the actors at fault, and the next load replaces them.
        """
        runner = self.session.runner
        try:
            while True:
                try:
                    result = work()
                except ActorLostError as loss:
                    self._count(loss)
                else:
                    self._say_if_unsaved()
                    return result
        finally:
            if self.snapshot and isinstance(runner, Keeper):
                runner.forget()

    def aside(
        self,
        name: str,
        *arguments: Any,
        each: Sequence[tuple[Any, ...]] | None = None,
        for_trace: bool = True,
    ) -> list[Any]:
        """Run a command that neither pauses nor sends, leaving it out of the trace."""
        start = self.seconds
        reports = self.session.runner.run(
            self._commands(name, arguments, each), Watch(lambda _: False, off_the_clock=True)
        )
        self.paused += self.seconds - start if for_trace else 0.0
        return [report.result for report in reports]

    def tell(
        self, method: str, rounds: float, updates: int, residual: float | None, fraction: float | None
    ) -> bool:
        """Call the callback. Return whether the run should stop, at its wish or at the time limit."""
        self._say_if_unsaved()
        if self.options.callback:
            messages, self._unseen = sorted(self._unseen, key=lambda message: message.time), []
            answer = self.options.callback(
                Progress(method, self.seconds, rounds, updates, residual, fraction, messages)
            )
            self.stopped |= answer is not None and bool(answer)
        return self.stopped or self.seconds_left <= 0

    def add_round(self, running: Sequence[Report] = (), **fields: Any) -> None:
        """Trace a round. `running` are the reports of a command that has not finished."""
        assert self.trace is not None
        time = self.seconds - self.paused
        busy = [self._busy.get(shard, 0.0) for shard in range(self.session.shard_count)]
        for shard, report in enumerate(running):
            busy[shard] += report.busy
        sent = self.bytes + sum(report.status.bytes_sent for report in running)
        waiting = tuple(max(time - each, 0.0) for each in busy)
        self.trace.rounds.append(
            TracedRound(time=time, bytes=sent, busy=tuple(busy), waiting=waiting, **fields)
        )

    def stats(self, method: str, schedule: str, **fields: Any) -> Stats:
        if self.trace:
            self.trace.messages.sort(key=lambda message: message.time)
        actors = self.session.shard_count if self.session.placement else 0
        common: dict[str, Any] = {
            "updates": self.updates,
            "actors": actors,
            "recoveries": self.recoveries,
            "seconds": self.seconds - self.paused,
            "bytes": self.bytes,
        }
        return Stats(method, schedule, simulated=self.simulated, **common | fields)

    def _commands(
        self, name: str, arguments: tuple[Any, ...], each: Sequence[tuple[Any, ...]] | None
    ) -> list[Command]:
        return [Command(name, (*arguments, *own)) for own in each or [()] * self.session.shard_count]

    def _count(self, loss: ActorLostError) -> None:
        if self.losses_in_a_row == tuning.MOST_LOSSES_IN_A_ROW:
            raise ClusterError(
                f"{loss} The run has recovered {tuning.MOST_LOSSES_IN_A_ROW} times without getting further, "
                "and gives up. If workers are running out of memory, use more of them or lower memory_limit."
            ) from loss
        LOG.warning("%s Recovering.", loss)
        self.recoveries += 1
        self.losses_in_a_row += 1
        self.updates = 0

    def _say_if_unsaved(self) -> None:
        if self.options.checkpoint is not None and not (self.resumable or self.session.said_unsaved):
            self.session.said_unsaved = True
            LOG.warning(
                "Nothing is saved to %s for this query: only loopy propagation has rounds to resume from. "
                "If this run is killed, it starts again.",
                self.options.checkpoint,
            )

    def _record(self, reports: list[Report]) -> None:
        if self.trace is None:
            return
        zero = self._start + self.paused
        for shard, report in enumerate(reports):
            self.trace.spans += [(shard, start - zero, end - zero) for start, end in report.spans]
            self.trace.deliveries += [
                Delivery(source, shard, sent - zero, taken - zero, size)
                for source, sent, taken, size in report.deliveries
            ]
            messages = [Message.of(sent, time - zero, shard, self.label) for time, sent in report.messages]
            self.trace.messages += messages
            self._unseen += messages if self.options.callback else []
