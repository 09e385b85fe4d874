"""One public call: its commands to the shards, its clock and limits, and its recovery from lost actors."""

import logging
import math
import signal
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

from raybp import tuning
from raybp.errors import ActorLostError, ClusterError, RunError
from raybp.limits import LEEWAY, Compiling, Limits, reset_limits, set_limits
from raybp.results.stats import Progress, Stats, filled
from raybp.runtime.group import ShardGroup
from raybp.runtime.observer import Observer
from raybp.runtime.runner import CLOSED, Report, SnapshotStore, Watch
from raybp.runtime.shard import Command, Shard, command

Result = TypeVar("Result")

LOG = logging.getLogger("raybp")


class Unfinished(RunError):
    """A method was stopped, or ran out of time, with nothing to show."""


class Run:
    """The context in which methods command shards. One is made for each public call.

    Its limits apply to this thread within `with run`.
    """

    stopped = interrupted = False  # By the callback or by Ctrl-C; by Ctrl-C.
    anytime = False  # Whether a stop now still leaves an answer.
    updates = bytes = recoveries = losses_in_a_row = 0
    only_plans = False  # Whether plans are made to be described, and will not be run.
    dropped = 0  # Entries of the evidence that named no variable.
    snapshot: tuple[Any, Any] | None = None  # What the last one belongs to, and its counters.
    _postponed: tuple[tuple[list[Command[Any]], list[Any]], ...] = ()  # Each with the list for its results.
    share = 1.0  # Of the call's time, for the query in progress, which may be one of several.

    def __init__(self, shards: ShardGroup) -> None:
        self.shards, self.options, self.cache = shards, shards.options, shards.cache
        self.allowed = self._deadline = shards.seconds_allowed  # Both are for the query in progress.
        self.observer = shards.idle_observer or Observer(self.options, shards.simulated)
        self.simulated, self.trace, self._compiling = shards.simulated, self.observer.trace, Compiling()
        shards.runner.begin_query(self.allowed)
        self._start, self._closings = shards.runner.now(), shards.closings
        self._memory_limit = shards.memory_limit

    def __enter__(self) -> Self:
        self.shards.holder, self._token = threading.get_ident(), set_limits(weakref.ref(self))
        return self

    def __exit__(self, *error: object) -> None:
        self.shards.holder = None
        reset_limits(self._token)

    @property
    def seconds(self) -> float:
        return self.shards.runner.now() - self._start

    @property
    def spent(self) -> float:
        """The seconds that count against a time limit."""
        return self.seconds - (0.0 if self.simulated else self._compiling.seconds)

    @property
    def seconds_left(self) -> float:
        return self._deadline - self.spent if self._deadline < math.inf else math.inf

    @property
    def totals(self) -> dict[str, Any]:
        """The fields of Stats that count all the call's methods and queries."""
        stats = self.stats("", "")
        return {name: getattr(stats, name) for name in ("updates", "recoveries", "seconds", "bytes")}

    @property
    def is_over(self) -> bool:
        return self.stopped or self.seconds_left <= 0

    @property
    def limits(self) -> Limits:
        """For work that goes by the real clock, which says nothing of a simulated run."""
        return Limits(self._memory_limit, self._real_seconds_left, self._compiling)

    def _real_seconds_left(self) -> float:
        return 0.0 if self.stopped else math.inf if self.simulated else self.seconds_left

    def one_of(self, left: float, count: int) -> AbstractContextManager[None]:
        """Give the block its share of the time, as one of `count` queries of which `left` are still to run."""
        return self.within(max(self.seconds_left, 1e-3) / left, count)

    @contextmanager
    def within(self, seconds: float, count: float = 1) -> Iterator[None]:
        """Give the block a time limit of its own."""
        before = self.share, self.allowed, self._deadline
        self.share, self.allowed = self.share / count, seconds
        self._deadline = self.spent + seconds
        try:
            yield
        finally:
            self.share, self.allowed, self._deadline = before

    def become_anytime(self) -> None:
        """From now on, let a first Ctrl-C stop the run as a callback would, and a second one raise.

        A program that handles Ctrl-C itself is left alone.
        """
        self.anytime, main = True, threading.current_thread() is threading.main_thread()
        if main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)

    def end_anytime(self) -> None:
        if self.anytime and signal.getsignal(signal.SIGINT) == self._interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.anytime = False

    def unfinished(self, what: str = "the exact method had an answer") -> Unfinished:
        cause = "The callback stopped the run" if self.stopped else "The time limit passed"
        return Unfinished(f"{cause} before {what}.")

    def check_time(self, what: str) -> None:
        """Give up work that has no partial answer, once the time limit has plainly passed before `what`."""
        if self.seconds_left < -LEEWAY / 2:
            raise self.unfinished(what)

    def load(
        self,
        key: Hashable,
        kind: type[Shard],
        make_parts: Callable[[], Sequence[Any]],
        tables: object = None,
        fill: Callable[[], None] = lambda: None,
    ) -> None:
        """Make the shards hold the parts that `key` stands for, with the numbers of the model `tables`.

        fill: runs any commands that new shards need before they are whole.
        """
        self._check_open()
        shards, self._postponed = self.shards, ()
        if shards.loaded != (kind, key) or not shards.runner.holds_shards:
            shards.loaded, shards.prepared, parts = None, None, make_parts()
            shards.runner.load(kind, parts)
            shards.count = len(parts)
            fill()
        elif tables is not shards.tables:
            shards.prepared = None
            self.call([command(Shard.set_tables, part.groups) for part in make_parts()])
        shards.loaded, shards.tables = (kind, key), tables

    def call(
        self,
        commands: Command[Result] | list[Command[Result]],
        observe: Callable[[list[Report]], bool] | None = None,
        closely: bool = False,
    ) -> list[Result]:
        """Run one command on every shard, or a command each, and return their results.

        observe: is given reports now and then, and returns True to interrupt. closely: as soon as shards idle.
        """
        observer = self.observer

        def watch(reports: list[Report]) -> bool:
            self._check_open()
            observer.record(reports, self._start, False)
            return bool(observe and observe(reports))

        # Closer looks would move a simulated run's interrupts, so a trace alone does not ask for them.
        closely = closely or (
            observer.records_messages and (not self.simulated or bool(self.options.callback))
        )
        reports = self._run(commands, Watch(watch, closely, self.trace is not None))
        observer.record(reports, self._start, True)
        for report in reports:
            self.updates += report.status.updates
            self.bytes += report.status.bytes_sent
        return [report.result for report in reports]

    def change_tables(self, changing: Command[None]) -> None:
        """`call` a command after which the shards must be prepared again."""
        self.shards.prepared = None
        self.call(changing)

    def prepare(self, preparing: Command[Result]) -> list[Result]:
        """`call`, unless it was the last such command since the shards got their tables. Each costs actors a few ms."""
        shards = self.shards
        if self.simulated or shards.prepared is None or shards.prepared[0] != preparing:
            shards.prepared = None
            shards.prepared = preparing, self.call(preparing)
        return shards.prepared[1]

    def postpone(self, commands: Command[Result] | list[Command[Result]]) -> list[Result]:
        """Send these along with the next command, which spares actors a few ms. The list is filled then."""
        if self.simulated or self.trace:  # These time each command apart.
            return self.call(commands)
        results: list[Result] = []
        self._postponed += ((self._for_each(commands), results),)
        return results

    def call_untraced(
        self, commands: Command[Result] | list[Command[Result]], for_trace: bool = False
    ) -> list[Result]:
        """Run commands that send nothing, outside the trace and a simulation's time."""
        if self._postponed:
            *others, (last, results) = self._postponed
            self._postponed = tuple(others)
            results += self.call(last)
        start = self.seconds
        reports = self._run(commands, Watch(lambda _: False, off_the_clock=True))
        self.observer.paused += (self.seconds - start) * for_trace
        return [report.result for report in reports]

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do work that loads its shards and runs commands on them, and do it again if it loses an actor.

        The runner has by then dismissed the actors at fault, and the next load replaces them.
        """
        try:
            while True:
                try:
                    return work()
                except ActorLostError as loss:
                    self._count_loss(loss)
        finally:
            if self.snapshot and isinstance(self.shards.runner, SnapshotStore):
                self.shards.runner.forget()

    def report_progress(
        self,
        method: str,
        updates: int,
        rounds: float = 0.0,
        residual: float | None = None,
        fraction: float | None = None,
    ) -> bool:
        """Call the callback. Return whether the run should stop, at its wish or at the time limit."""
        if self.options.callback:
            progress = Progress(method, self.seconds, rounds, updates, residual, fraction, [])
            if self.observer.wants_stop(progress):
                self.stopped = True  # Never assigned False here: Ctrl-C may have set it meanwhile.
        return self.is_over

    def trace_round(self, running: Sequence[Report] = (), **fields: Any) -> None:
        """Add a row to the trace, if there is one. `running` are the reports of an unfinished command."""
        if self.trace:
            self.observer.add_round(self.seconds, self.shards.count, self.bytes, running, **fields)

    def warn_once(self, text: str) -> None:
        if text not in self.shards.warned:
            self.shards.warned.add(text)
            LOG.warning("%s", text)

    def stats(self, method: str, schedule: str, **fields: Any) -> Stats:
        """Return the call's totals so far, with the method's own `fields`."""
        if self.trace:
            self.trace.messages.sort(key=lambda message: message.time)
        shards = self.shards
        found = {
            "method": method,
            "schedule": schedule,
            "simulated": self.simulated,
            "actors": shards.count if shards.placement else 0,
            "updates": self.updates,
            "recoveries": self.recoveries,
            "seconds": shards.runner.now() - self._start - self.observer.paused,
            "bytes": self.bytes,
            "device": self.options.device,
        }
        found.update(fields)
        return filled(Stats, found)

    def _for_each(self, commands: Command[Any] | list[Command[Any]]) -> list[Command[Any]]:
        return commands if isinstance(commands, list) else [commands] * self.shards.count

    def _run(self, commands: Command[Any] | list[Command[Any]], watch: Watch) -> list[Report]:
        self._check_open()
        shards, each, postponed, self._postponed = self.shards, self._for_each(commands), self._postponed, ()
        if postponed:
            each = [
                Command(own.function, own.arguments, tuple(earlier[shard] for earlier, _ in postponed))
                for shard, own in enumerate(each)
            ]
        try:
            reports = shards.runner.run(each, watch)
        except BaseException:
            shards.loaded = None  # A command that was cut off may have left its arrays half written.
            raise
        self._check_open()
        for report in reports if postponed else ():
            for (_, results), result in zip(postponed, report.result, strict=False):
                results.append(result)
            report.result = report.result[-1]
        return reports

    def _check_open(self) -> None:
        if self.shards.closings != self._closings:
            raise (ClusterError if self.shards.placement else RunError)(CLOSED)

    def _interrupt(self, *_: object) -> None:
        again, self.interrupted, self.stopped = self.interrupted, True, True
        if again or self._compiling.now:  # No answer can be had until the compiler has finished.
            raise KeyboardInterrupt

    def _count_loss(self, loss: ActorLostError) -> None:
        if self.losses_in_a_row == tuning.MOST_LOSSES_IN_A_ROW:
            raise ClusterError(
                f"{loss} The run has recovered {self.losses_in_a_row} times without getting further, and gives up. "
                "If workers are running out of memory, use more of them or lower memory_limit."
            ) from loss
        LOG.warning("%s Recovering.", loss)
        self.recoveries += 1
        self.losses_in_a_row += 1
        self.updates = 0
