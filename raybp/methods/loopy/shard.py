"""The commands of a shard that holds part of a graph with loops."""

import zlib
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp._numba.compiling import preload
from raybp.arrays import NO_FLAGS, NO_IDS, Floats, Ints
from raybp.methods.iterative import Beliefs, Check, Round
from raybp.methods.loopy.backends import Backend
from raybp.methods.loopy.backends.cpu import CpuBackend
from raybp.methods.loopy.boundary import Boundary, Links, Pusher, Stage
from raybp.methods.loopy.kernels import sweeps
from raybp.methods.loopy.messages import Messages
from raybp.methods.loopy.schedules.sweeps import Synchronous
from raybp.methods.sharding.kernels import add_unary
from raybp.methods.sharding.shard import GraphShard
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, Steps


@dataclass(frozen=True)
class RunSettings:
    log_bound: float
    tolerance: float
    seed: int
    alone: bool  # Whether this is the only shard.
    warm: bool = False
    traced: bool = False
    records_beliefs: bool = False
    records_messages: bool = False


class _Laid(NamedTuple):
    """The tables, laid out for sum-product or for max-sum."""

    maximise: bool
    backend: Backend
    boundary: Boundary


class LoopyShard(GraphShard):
    """A query is `prepare`, `begin`, the commands of FixedPoint, and `finish`."""

    _messages: Messages
    _settings: RunSettings

    @classmethod
    def preload(cls) -> None:
        preload(sweeps.sweep, sweeps.visit, sweeps.multiply_out, sweeps.beliefs, sweeps.bethe_factor_terms)
        preload(add_unary, sweeps.exponentiate, sweeps.measure_tables)

    def __init__(self, index: int, origin: Any) -> None:
        super().__init__(index, origin)
        self._laid: _Laid | None = None
        self._schedule: Any = None
        self._stages: list[tuple[int, Ints, Links]] = []
        self._selected, self._unsettled, self._last_cleaned = NO_IDS, NO_FLAGS, 0
        self.decoder: Any = None

    @property
    def backend(self) -> Backend:
        assert self._laid is not None
        return self._laid.backend

    @property
    def boundary(self) -> Boundary:
        assert self._laid is not None
        return self._laid.boundary

    def set_tables(self, mail: Mailbox, groups: list[FactorGroup]) -> None:
        super().set_tables(mail, groups)
        self._laid = None

    def prepare(self, mail: Mailbox, maximise: bool) -> tuple[int, float, float, float]:
        """Lay out the tables. Return the messages here, their share of the saturation bound, and `_extra_seconds`."""
        if self._laid is None or maximise != self._laid.maximise:
            self._laid = self._messages = None  # type: ignore[assignment]  # Frees the old arrays first.
            backend = CpuBackend(self.part, maximise)
            self._laid = _Laid(maximise, backend, Boundary(self.part, backend))
        extra = [_extra_seconds(group, maximise) for group in self.part.groups if group.arity > 1]
        slow, decoding = map(sum, zip((0.0, 0.0), *extra, strict=True))
        return self.backend.message_count, self.backend.log_bound, slow, decoding

    def begin(self, mail: Mailbox, query: Query, settings: RunSettings) -> Steps[bool]:
        """Start a query. Return whether synchronous rounds vectorise here."""
        self._settings, self._last_cleaned, self._path = settings, 0, None
        self.backend.begin(query, settings.log_bound, settings.warm)
        random = np.random.default_rng([settings.seed, mail.shard])
        self._messages = Messages(self.backend.host, settings.tolerance, random)
        if settings.traced:
            self._messages.visits = np.zeros(self._messages.count, np.int64)
        self.boundary.reset()
        yield from self.boundary.exchange(mail, 0)
        return self.backend.vectorises

    def set_schedule(self, mail: Mailbox, schedule: Any, stages: list[Stage] | None = None) -> None:
        self._schedule = None if isinstance(schedule, Synchronous) else deepcopy(schedule)
        self._selected = NO_IDS
        self._messages.touch(None)
        self._stages = [
            (number, np.flatnonzero(np.isin(self._messages.factors, factors)).astype(np.int32), links)
            for number, factors, links in stages or ()
        ]

    def mark_all_stale(self, mail: Mailbox) -> None:
        self._messages.touch(None)

    def advance(self, mail: Mailbox, damping: float, rounds: int, most: int) -> Steps[list[Round]]:
        """A lone shard stops once it has settled. Several cannot know that without the driver."""
        messages, done = self._attach(mail, damping), list[Round]()
        tolerance, alone = self._settings.tolerance, self._settings.alone
        while len(done) < rounds:
            if self._schedule is None:
                more = yield from self._synchronous_rounds(rounds - len(done), alone)
            else:
                before, messages.largest_residual = messages.updates, 0.0
                yield from self._staged_round(mail) if self._stages else self._scheduled_round(mail, most)
                more = [Round(messages.updates - before, messages.largest_residual)]
            messages.touch((yield from self.boundary.exchange(mail, len(done))))
            done += more
            mail.status.updates += sum(each.updates for each in more)
            mail.status.residual = more[-1].residual
            if alone and (more[-1].residual < tolerance or mail.interrupted):
                break
        return done

    def run_freely(self, mail: Mailbox, damping: float, most: int, per_step: int) -> Steps[Round]:
        """Update and push with no barrier, until interrupted. Call `flush` next."""
        messages, status = self._attach(mail, damping), mail.status
        self._clean()
        pusher, before, largest = Pusher(self.boundary, mail), messages.updates, 0.0
        quiet = noted = 0
        while not mail.interrupted:
            messages.touch(pusher.pull())
            messages.largest_residual = 0.0
            self._clean()
            count = self._step(min(per_step, before + most - messages.updates))
            pusher.push()
            status.updates, status.residual = messages.updates - before, messages.largest_residual
            largest = max(largest, status.residual)
            # A schedule may never run out of messages to select, so quiet ones count as none.
            quiet = quiet + count if status.residual < self._settings.tolerance else 0
            if self._settings.traced and (not noted or status.updates >= noted + messages.count / 4):
                mail.snapshot = yield from self.beliefs(mail, self._settings.records_beliefs)
                noted = max(status.updates, 1)
            busy = count > 0 and quiet < messages.count
            status.idle = not busy and not pusher.waiting
            yield float(count) if busy else None
            status.idle = False
        return Round(status.updates, largest)

    def flush(self, mail: Mailbox) -> Steps[None]:
        """Replace whatever was in flight by one full exchange."""
        self.backend.host.raise_any_error()
        self._messages.touch((yield from self.boundary.exchange(mail, 0)))

    def check(self, mail: Mailbox) -> Steps[Check]:
        backend, tolerance = self.backend, self._settings.tolerance
        backend.multiply_out()
        self._messages.touch((yield from self.boundary.exchange(mail, 0)))
        self._unsettled = np.zeros(self.part.cardinalities.size, np.bool_)
        residual, miscalibration = yield from backend.begin_trial(tolerance, self._unsettled)
        yield from self.boundary.fork().exchange(mail, 1)
        move = backend.end_trial(tolerance, self._unsettled)
        self.boundary.apply()
        return Check(residual, max(move, miscalibration))

    def update_unsettled(self, mail: Mailbox, damping: float, most: int) -> Steps[list[Round]]:
        messages = self._attach(mail, damping)
        ids = np.flatnonzero(self._unsettled[self.backend.host.targets])[:most].astype(np.int32)
        messages.largest_residual = 0.0
        # Or the neighbours would stop just short of the tolerance, and unsettle their own variables in turn.
        messages.threshold = max(
            messages.threshold * tuning.TIGHTENING, messages.tolerance * tuning.SETTLING_MARGIN
        )
        yield from self._update(ids)
        yield from self.flush(mail)
        return [Round(ids.size, messages.largest_residual)]

    def beliefs(self, mail: Mailbox, listed: bool) -> Steps[Beliefs]:
        beliefs, log_z = self.backend.bethe()
        yield from ()
        return self.at_home(log_z, beliefs) if listed else Beliefs(log_z)

    def finish(self, mail: Mailbox) -> Steps[float]:
        """Leave the beliefs in `found`, and return this shard's terms of the Bethe log Z."""
        if self._schedule is not None:
            yield from self.resume(mail)
        self.found, log_z = self.backend.bethe()
        return log_z

    def visits(self, mail: Mailbox) -> tuple[np.ndarray, np.ndarray]:
        """Return this shard's variables, and how many updates a traced run made into each."""
        ids = self.part.variable_ids
        return ids, np.bincount(self.backend.host.targets, self._messages.visits, ids.size).astype(np.int64)

    def identify(self, mail: Mailbox) -> tuple[int, int]:
        checksum, state = 0, self._messages.state
        for ids in (self.part.variable_ids, state.targets):
            checksum = zlib.crc32(np.ascontiguousarray(ids).data, checksum)
        return state.graph.messages.size, checksum

    def read_messages(self, mail: Mailbox, offset: int, length: int) -> Floats:
        return self.backend.read(offset, length)

    def write_messages(self, mail: Mailbox, offset: int, values: Floats) -> None:
        self.backend.write(offset, values)

    def resume(self, mail: Mailbox) -> Steps[None]:
        self.backend.multiply_out()
        yield from self.boundary.exchange(mail, 0)

    def _probabilities(self, mail: Mailbox) -> Steps[Floats]:
        yield from ()
        return self.at_home(0.0, self.backend.probabilities()).probabilities

    def _attach(self, mail: Mailbox, damping: float) -> Messages:
        self._messages.damping = damping
        self._messages.journal = mail.messages if self._settings.records_messages else None
        return self._messages

    def _synchronous_rounds(self, left: int, alone: bool) -> Steps[list[Round]]:
        messages, tolerance = self._messages, self._settings.tolerance
        journalled = NO_IDS if messages.journal is None else np.arange(messages.count, dtype=np.int32)
        if journalled.size:
            messages.note_cavities(journalled)
        measure = bool(tolerance) or left == 1
        most = left if alone else 1
        residuals = yield from self.backend.synchronous_rounds(messages.damping, most, measure, tolerance)
        if journalled.size:
            messages.state = self.backend.host
            messages.note_messages(journalled)
        messages.updates += len(residuals) * messages.count
        if messages.visits is not None:
            messages.visits += len(residuals)
        return [Round(messages.count, residual) for residual in residuals]

    def _staged_round(self, mail: Mailbox) -> Steps[None]:
        self._clean()
        for stage, ids, links in self._stages:
            yield from self._update(ids)
            yield from self.boundary.exchange(mail, ~stage, links)

    def _scheduled_round(self, mail: Mailbox, most: int) -> Steps[None]:
        self._clean()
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

    def _clean(self) -> None:
        """Bring the products up to date for a schedule, and clear their drift about once a round."""
        state = self.backend.host
        if self._messages.updates - self._last_cleaned >= max(state.message_count, 1024):
            state.multiply_out()
            self._last_cleaned = self._messages.updates

    def _step(self, budget: int) -> int:
        """Make up to so many of the schedule's updates, and return how many."""
        messages, before = self._messages, self._messages.updates
        if budget <= 0 or not messages.count:
            return 0
        if not hasattr(self._schedule, "select"):  # A built-in one, whose kernel both chooses and updates.
            self._schedule.advance(messages, budget)
        else:
            if not self._selected.size:
                self._selected = messages.selected_by(self._schedule)
            self._selected = self._selected[messages.update(self._selected[:budget]) :]
        messages.state.raise_any_error()
        return messages.updates - before


def _extra_seconds(group: FactorGroup, maximise: bool) -> tuple[float, float]:
    """Return what kinds and cache misses add to a pass on the general kernel, and to decoding."""
    sample = group.scopes[:: len(group) // 100 + 1]
    scattered = float(np.mean(np.ptp(sample, axis=1) > tuning.CACHED_VARIABLES)) if sample.size else 0.0
    slow = tuning.SECONDS_PER_SLOW_MESSAGE * group.scopes.size * (1.0 if group.rule else scattered)
    # Decoding each variable of a kind computes all of the factor's messages again.
    states = group.arity * sum(group.shape) if group.rule else 0
    each = tuning.DECODING_SECONDS_PER_STATE * states + tuning.SECONDS_PER_SCATTERED_FACTOR * scattered
    return slow, len(group) * each * maximise
