"""The commands of a shard that holds part of a graph with loops."""

import math
import zlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints
from raybp.errors import Contradiction
from raybp.methods.iterative import Beliefs, Check, Patience, Round
from raybp.methods.loopy.backends import Backend, SelectiveBackend
from raybp.methods.loopy.backends.cpu import CpuBackend
from raybp.methods.loopy.boundary import Boundary, Links, Pusher, Stage
from raybp.methods.loopy.messages import Messages
from raybp.methods.loopy.migration import migrate_format_1
from raybp.methods.loopy.schedules.residual import Residual
from raybp.methods.loopy.schedules.sweeps import Frontier, Synchronous
from raybp.methods.sharding.shard import GraphPart, GraphShard
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.quantities import give_back_memory
from raybp.runtime.shard import Activity, Command, Mailbox, Steps, at_once
from raybp.schedules import has_priority, is_plug_in, name_of


@dataclass(frozen=True)
class RunSettings:
    log_bound: float
    tolerance: float
    seed: int
    shards: int
    frontier_passes: int  # About how many times a frontier may cover the shard between exchanges.
    warm: bool = False
    traced: bool = False
    records_beliefs: bool = False
    records_messages: bool = False


class Course(NamedTuple):
    """How the whole run has gone, so that shards can tell without the driver when it will want to step in."""

    patience: Patience = Patience()
    messages: int = 1
    updates: int = 0
    history: Sequence[tuple[float, float]] = ()  # The end of `Counters.history`.

    def after(self, total: Round) -> "Course":
        patience, messages, updates = self.patience, self.messages, self.updates + total.updates
        patience = patience.at(patience.rounds + max(total.updates / messages, 1), total.residual)
        history = *self.history[-tuning.ENDING_ROUNDS :], (updates / messages, total.residual)
        return Course(patience, messages, updates, history)


class _Laid(NamedTuple):
    """The tables, laid out for sum-product or for max-sum."""

    maximise: bool
    backend: Backend
    boundary: Boundary


def _backend_on(device: str) -> Callable[[GraphPart, bool], Backend]:
    if device == "cpu":
        return CpuBackend
    from raybp.methods.loopy.backends.cuda.backend import CudaBackend

    return CudaBackend


class LoopyShard(GraphShard):
    """A query is `prepare`, `begin`, the commands of FixedPoint, and `finish`."""

    _messages: Messages
    _settings: RunSettings
    _schedule_name: str
    _keeps_warm = False
    _found: np.ndarray | None  # None: the beliefs, which have not been written out.

    def __init__(self, index: int, origin: Any) -> None:
        super().__init__(index, origin)
        self._laid: _Laid | None = None
        self._schedule: Any = None
        self._stages: list[tuple[int, Ints, Links]] = []
        self._last_cleaned, self._least = 0, 0.0
        # Whether beliefs have been corrected since they were multiplied out. All shards agree.
        self._drifts = False
        self._carried: Floats | None = None  # The messages from before the tables changed, for a warm start.
        self.decoding: Any = None
        self.keeping: Any = None  # While `kept` writes messages, and while it reads them.
        self.starting: Any = None

    @property
    def backend(self) -> Backend:
        assert self._laid is not None
        return self._laid.backend

    @property
    def _selective(self) -> SelectiveBackend:
        """A schedule that needs one is refused on any other."""
        return cast(SelectiveBackend, self.backend)

    @property
    def boundary(self) -> Boundary:
        assert self._laid is not None
        return self._laid.boundary

    @property
    def found(self) -> np.ndarray:
        if self._found is None:
            self._found = at_once(self.backend.probabilities())
        return self._found

    @found.setter
    def found(self, values: np.ndarray) -> None:
        self._found = values

    def activity(self, command: Command) -> Activity | None:
        name = command.function.__name__
        if name in ("advance_within", "run_freely"):
            return Activity(self._schedule_name, None, isinstance(self._schedule, Synchronous | Frontier))
        # Laying out the tables is part of loading, which simulated times leave out.
        return Activity(name, self.backend.message_count) if self._laid and name != "prepare" else None

    def set_tables(self, mail: Mailbox, groups: list[FactorGroup]) -> None:
        if self._laid and not self._laid.maximise and self._keeps_warm:
            self._carried = self.backend.read(0, self.backend.layout.graph.factor_values)
        super().set_tables(mail, groups)
        self._laid = None

    def prepare(self, mail: Mailbox, maximise: bool, device: str) -> tuple[int, float, int]:
        """Lay out the tables. Count the messages here, their share of the saturation bound, and shared variables."""
        if self._laid is None or maximise != self._laid.maximise:
            self._laid = self._messages = None  # type: ignore[assignment]  # Frees the old arrays first.
            backend = _backend_on(device)(self.part, maximise)
            self._laid = _Laid(maximise, backend, Boundary(self.part, backend))
            if backend.message_count >= tuning.MESSAGES_WORTH_A_TRIM:
                give_back_memory()
        return self.backend.message_count, self.backend.log_bound, self.boundary.variables.size

    def begin(self, mail: Mailbox, query: Query, settings: RunSettings) -> Steps[None]:
        self._settings, self._last_cleaned, self._path, self._drifts = settings, 0, None, False
        self._least = settings.tolerance * tuning.SETTLING_MARGIN
        carried, self._carried, self._keeps_warm = self._carried, None, settings.warm
        if carried is not None and settings.warm and not self.backend.layout.maximise:
            yield from self.backend.begin(query, settings.log_bound, False)
            self.backend.write(0, carried)
        yield from self.backend.begin(query, settings.log_bound, settings.warm)
        self._messages = Messages(self.backend, settings.tolerance, settings.seed, mail.shard)
        self.boundary.clocks = None
        if settings.traced:
            self._messages.visits = np.zeros(self._messages.count, np.int64)
        yield from self.boundary.exchange(mail, 0)

    def set_schedule(self, mail: Mailbox, schedule: Any, stages: list[Stage] | None = None) -> None:
        self._schedule_name = name_of(schedule)
        if has_priority(schedule):
            schedule = Residual(schedule)
        elif not isinstance(schedule, Synchronous | Frontier):
            schedule = deepcopy(schedule)
        self._schedule = schedule
        if is_plug_in(schedule):
            self.boundary.clocks = self._messages.clocks
            self._messages.visits = np.zeros(self._messages.count, np.int64)
        self._messages.drop_batch()
        self._messages.touch(None)
        self._stages = [
            (number, np.flatnonzero(np.isin(self._messages.factors, factors)).astype(np.int32), links)
            for number, factors, links in stages or ()
        ]

    def clock(self, mail: Mailbox) -> tuple[int, bool]:
        return self._messages.clock, self._messages.clocks.is_waiting

    def mark_all_stale(self, mail: Mailbox) -> None:
        self._messages.touch(None)

    def advance_within(
        self, mail: Mailbox, course: Course, damping: float, rounds: int, most: int
    ) -> Steps[list[Round]]:
        """`advance`, until a round leaves every shard settled or ends the patience. Shards find that out themselves."""
        messages, done = self._attach(mail, damping), list[Round]()
        shards, tolerance = self._settings.shards, self._settings.tolerance
        while len(done) < rounds and course.patience.left > 0:
            count = max(1, int(min(rounds - len(done), course.patience.left))) if shards == 1 else 1
            is_short = isinstance(self._schedule, Residual) and course.patience.allowed < math.inf
            length = min(most, self._schedule.round_length(messages.count)) if is_short else most
            more = yield from self._rounds(mail, count, length)
            mail.status.updates += sum(each.updates for each in more)
            mail.status.residual, total = more[-1].residual, more[-1]
            if shards > 1 and len(done) + 1 < rounds:
                changed, total = yield from self.boundary.exchange_and_total(mail, len(done), total, shards)
            else:
                changed = yield from self.boundary.exchange(mail, len(done))
            messages.touch(changed)
            done += more
            is_frontier = isinstance(self._schedule, Frontier)
            for each in (*more[:-1], total) if is_frontier or course.patience.allowed < math.inf else ():
                course = course.after(each)
            is_ending = is_frontier and Frontier.is_ending(course.history, tolerance)
            is_settled = total.residual < tolerance and not is_ending
            if is_settled or not total.updates or (shards == 1 and mail.interrupted):
                break
        return done

    def run_freely(self, mail: Mailbox, damping: float, most: int, per_step: int) -> Steps[Round]:
        """Update and push with no barrier, until interrupted. Call `flush` next."""
        messages, status = self._attach(mail, damping), mail.status
        pusher, before, largest = Pusher(self.boundary, mail, self._settings.tolerance), messages.updates, 0.0
        quiet, noted, clocks, self._drifts = 0, 0, messages.clocks, True
        while not mail.interrupted:
            messages.touch(news := pusher.pull())
            messages.largest_residual, count = 0.0, 0
            # Shards that answered each other's clocks with more batches would never rest.
            if not self.boundary.clocks or news.size or quiet < messages.count or clocks.is_awaited:
                yield from self._clean()
                count = self._step(min(per_step, before + most - messages.updates))
            clocks.is_waiting &= quiet < messages.count or clocks.is_awaited
            pusher.push()
            status.updates, status.residual = messages.updates - before, messages.largest_residual
            largest = max(largest, status.residual)
            # A schedule may never run out of messages to select, so quiet ones count as none.
            quiet = quiet + count if status.residual < self._settings.tolerance else 0
            if self._settings.traced and (not noted or status.updates >= noted + messages.count / 4):
                mail.snapshot = at_once(self.beliefs(mail, self._settings.records_beliefs))
                noted = max(status.updates, 1)
            busy = count > 0 and (quiet < messages.count or clocks.is_awaited)
            busy |= bool(mail.inbox)  # Mail that came during this step would not wake the shard again.
            status.idle = not busy and not pusher.waiting
            yield float(count) if busy else None
            status.idle = False
        return Round(status.updates, largest)

    def flush(self, mail: Mailbox) -> Steps[None]:
        """Replace whatever was in flight by one full exchange."""
        self.backend.layout.raise_any_error()
        self._messages.touch((yield from self.boundary.exchange(mail, 0)))

    def check(self, mail: Mailbox) -> Steps[Check]:
        if self._drifts:
            yield from self.backend.multiply_out(False)
            yield from self.flush(mail)
            self._drifts = False
        residual = yield from self.backend.begin_trial(self._settings.tolerance)
        yield from self.boundary.exchange(mail, 1)
        return (yield from self.backend.end_trial(residual))

    def update_unsettled(self, mail: Mailbox, damping: float, most: int) -> Steps[list[Round]]:
        messages, unsettled = self._attach(mail, damping), self.backend.unsettled
        if unsettled is None:
            return (yield from self.advance_within(mail, Course(), damping, 1, most))
        if isinstance(self._schedule, Frontier):
            # Many small moves can add up at a hub, and news can hide in one, so this step stores them all.
            self._least *= tuning.FRONTIER_TIGHTENING
            self._selective.extend_frontier(np.flatnonzero(unsettled).astype(np.int32))
            done = yield from self._frontier_steps(0.0, 1, most)
            yield from self.flush(mail)
            return [done]
        ids = np.flatnonzero(unsettled[self.backend.layout.targets])[:most].astype(np.int32)
        messages.largest_residual, self._drifts = 0.0, True
        # Or the neighbours would stop just short of the tolerance, and unsettle their own variables in turn.
        messages.threshold = max(
            messages.threshold * tuning.TIGHTENING, messages.tolerance * tuning.SETTLING_MARGIN
        )
        yield from self._update(ids)
        yield from self.flush(mail)
        return [Round(ids.size, messages.largest_residual)]

    def beliefs(self, mail: Mailbox, listed: bool) -> Steps[Beliefs]:
        beliefs, log_z = yield from self.backend.bethe(listed)
        return self.at_home(log_z, beliefs.copy()) if listed else Beliefs(log_z)

    def finish(self, mail: Mailbox) -> Steps[float]:
        """Leave the beliefs in `found`, and return this shard's terms of the Bethe log Z."""
        if self._drifts:
            yield from self.resume(mail)
        # A store's are written a part at a time, and max-sum is decoded from the messages.
        listed = self.origin is None and not self.backend.layout.maximise
        beliefs, log_z = yield from self.backend.bethe(listed)
        if log_z == -math.inf:
            raise Contradiction
        self._found = beliefs if listed else None
        self.backend.end()
        return log_z

    def found_between(self, first: int, end: int) -> np.ndarray:
        if self._found is None:
            return at_once(self.backend.probabilities(first, end))
        return super().found_between(first, end)

    def visits(self, mail: Mailbox) -> tuple[np.ndarray, np.ndarray]:
        """Return this shard's variables, and how many updates a traced run made into each."""
        ids = self.part.variable_ids
        return ids, np.bincount(self.backend.layout.targets, self._messages.visits, ids.size).astype(np.int64)

    def identify(self, mail: Mailbox) -> tuple[int, int]:
        checksum, state = 0, self.backend.layout
        for ids in (self.part.variable_ids, state.targets):
            checksum = zlib.crc32(np.ascontiguousarray(ids).data, checksum)
        return state.graph.factor_values, checksum

    def read_messages(self, mail: Mailbox, offset: int, length: int) -> Floats:
        return self.backend.read(offset, length)

    def write_messages(self, mail: Mailbox, offset: int, values: Floats) -> None:
        self.backend.write(offset, values)

    def migrate(self, mail: Mailbox, version: int) -> None:
        migrate_format_1(self.backend.host)

    def resume(self, mail: Mailbox) -> Steps[None]:
        yield from self.backend.multiply_out(True)
        yield from self.boundary.exchange(mail, 0)

    def _probabilities(self, mail: Mailbox) -> Steps[Floats]:
        return self.at_home(0.0, (yield from self.backend.probabilities())).probabilities

    def _attach(self, mail: Mailbox, damping: float) -> Messages:
        self._messages.damping = damping
        self._messages.journal = mail.messages if self._settings.records_messages else None
        self._messages.batches = mail.batches if self._settings.traced and self.boundary.clocks else None
        return self._messages

    def _rounds(self, mail: Mailbox, count: int, most: int) -> Steps[list[Round]]:
        """Run from one to `count` rounds of the schedule."""
        messages, backend, before = self._messages, self.backend, self._messages.updates
        if isinstance(self._schedule, Synchronous):
            with messages.recording(None):
                rounds = yield from backend.synchronous_rounds(
                    messages.damping, count, self._settings.tolerance
                )
            messages.updates += len(rounds) * messages.count
            return rounds
        if isinstance(self._schedule, Frontier):
            return [(yield from self._frontier_round(most))]
        messages.largest_residual, self._drifts = 0.0, True
        yield from self._staged_round(mail) if self._stages else self._scheduled_round(mail, most)
        return [Round(messages.updates - before, messages.largest_residual)]

    def _frontier_round(self, most: int) -> Steps[Round]:
        """A trace follows each step. The steps are the same without one."""
        done, left, backend = Round(0, 0.0), tuning.FRONTIER_STEPS, self._selective
        backend.extend_frontier(self._messages.take_some_touched())
        most = min(most, self._messages.count * (2 * self._settings.frontier_passes - 1) // 2)
        while left:
            is_dense = backend.is_dense
            steps = 1 if is_dense or self._settings.traced or backend.layout.calls_back else left
            last = yield from self._frontier_steps(self._least, steps, most)
            done, left = Round(done.updates + last.updates, max(done.residual, last.residual)), left - steps
            most -= self._messages.count if is_dense else last.updates  # It costs a round, however few move.
            if not last.updates or most <= 0:
                break
        return done

    def _frontier_steps(self, least: float, steps: int, most: int) -> Steps[Round]:
        yield from self.backend.catch_up(1.0)
        messages = self._messages
        updated = np.zeros(messages.count * self._settings.traced, np.bool_)
        with messages.recording(updated):
            done = yield from self._selective.frontier_steps(messages.damping, least, steps, most, updated)
        messages.updates += done.updates
        return done

    def _staged_round(self, mail: Mailbox) -> Steps[None]:
        yield from self._clean()
        for stage, ids, peers in self._stages:
            yield from self._update(ids)
            yield from self.boundary.exchange(mail, ~stage, peers)

    def _scheduled_round(self, mail: Mailbox, most: int) -> Steps[None]:
        yield from self._clean()
        left = min(most, self._messages.count)
        while not mail.interrupted and (count := self._step(min(left, tuning.UPDATES_PER_STEP))):
            left -= count
            yield float(count)

    def _update(self, ids: Ints) -> Steps[None]:
        while ids.size:
            count = self._messages.update(ids[: tuning.UPDATES_PER_STEP])
            self._messages.state.raise_any_error()
            ids = ids[count:]
            yield float(count)

    def _clean(self) -> Steps[None]:
        """Clear the beliefs' drift about once a round."""
        self._drifts = True
        if self._messages.updates - self._last_cleaned >= max(self._messages.count, 1024):
            self._last_cleaned = self._messages.updates
            yield from self.backend.multiply_out(False)

    def _step(self, budget: int) -> int:
        """Make up to so many of the schedule's updates, and return how many."""
        messages, before = self._messages, self._messages.updates
        if budget <= 0 and messages.count:
            return 0
        if hasattr(self._schedule, "select"):
            ids = messages.next_messages(self._schedule, budget)
            update = (
                messages.update_together if getattr(self._schedule, "parallel", False) else messages.update
            )
            messages.took(update(ids) if ids.size else 0)
        elif messages.count:  # Its kernel both chooses and updates.
            self._schedule.advance(messages, budget)
        messages.state.raise_any_error()
        return messages.updates - before
