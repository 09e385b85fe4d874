"""The commands of a shard that holds part of a graph with loops.

All shards get the same sequence of commands. Between commands nothing is in flight, and every variable's
base is up to date on every shard that has it.
"""

import zlib
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLAGS, Floats, Ints
from raybp.methods.loopy import pairwise as pair_rounds
from raybp.methods.loopy.boundary import Boundary, Links, Products, Pusher
from raybp.methods.loopy.kernels import sum_product as loopy
from raybp.methods.loopy.kernels import sweeps
from raybp.methods.loopy.messages import CompiledSchedule, Messages
from raybp.methods.loopy.pairwise import PairRounds
from raybp.methods.loopy.state import LoopyState
from raybp.methods.sharding.part import LoopyPart
from raybp.model.query import Query
from raybp.runtime.shard import Job, Mailbox


@dataclass(frozen=True)
class RunSettings:
    log_bound: float
    tolerance: float
    seed: int
    traced: bool = False
    records_beliefs: bool = False
    records_messages: bool = False


class Stage(NamedTuple):
    """Part of a sequential sweep across shards: factors to update, then an exchange with some peers."""

    number: int
    factors: Ints
    links: Links


class Round(NamedTuple):
    updates: int
    residual: float  # The largest among the updates.


class Check(NamedTuple):
    residual: float
    belief_move: float
    unsettled: int


class Beliefs(NamedTuple):
    variables: np.ndarray  # Those at home here.
    probabilities: Floats
    log_z: float


class LoopyProgram:
    _state: LoopyState
    _boundary: Boundary
    _messages: Messages
    _settings: RunSettings

    def __init__(self, part: LoopyPart) -> None:
        self._part = part
        self._maximise: bool | None = None
        self._pairs: PairRounds | None = None
        self._schedule: Any = None
        self._stages: list[tuple[int, Ints, Links]] = []
        self._selected = np.empty(0, np.int32)
        self._unsettled = NO_FLAGS
        self._last_cleaned = 0
        self._may_vectorise = True
        self._path: list[Floats] = []

    def prepare(self, mail: Mailbox, maximise: bool) -> tuple[int, float]:
        """Lay out the tables. Return the number of messages, and this shard's share of the saturation bound."""
        if maximise != self._maximise:
            self._pairs = self._maximise = None
            for name in ("_state", "_boundary", "_messages"):
                vars(self).pop(name, None)  # Frees the old arrays before the new ones are made.
            self._state = LoopyState(self._part, maximise)
            self._boundary, self._maximise = Boundary(self._state), maximise
        return self._state.message_count, self._state.log_bound

    def begin(self, mail: Mailbox, query: Query, settings: RunSettings, start: Floats | bool) -> Job[None]:
        """Start a query from uniform messages, from saved ones, or (True) from the last query's."""
        state = self._state
        if start is True and hasattr(self, "_messages"):
            start = np.nan_to_num(
                self._current().log_messages(), posinf=0.0, neginf=0.0
            )  # Old zeros may not hold.
        self._pairs, self._settings, self._last_cleaned, self._path = None, settings, 0, []
        self._may_vectorise = True
        state.reset(query, settings.log_bound)
        if not isinstance(start, bool):
            state.restore(start)
        self._messages = Messages(
            state, settings.tolerance, np.random.default_rng([settings.seed, mail.shard])
        )
        if settings.traced:
            self._messages.visits = np.zeros(state.message_count, np.int64)
        self._boundary.reset()
        yield from self._boundary.exchange(mail, 0, state)

    def use(self, mail: Mailbox, schedule: Any, stages: list[Stage]) -> None:
        """Follow a schedule from now on. None stands for synchronous rounds."""
        self._schedule, self._selected = deepcopy(schedule), self._selected[:0]
        self._messages.touch(None)
        self._stages = [
            (number, np.flatnonzero(np.isin(self._messages.factors, factors)).astype(np.int32), links)
            for number, factors, links in stages
        ]

    def vectorises(self, mail: Mailbox) -> bool:
        return pair_rounds.fits(self._state)

    def wake(self, mail: Mailbox) -> None:
        """Make the schedule look at every message again."""
        self._messages.touch(None)

    def advance(
        self, mail: Mailbox, damping: float, rounds: int, settled_at: float | None, most: int
    ) -> Job[list[Round]]:
        """Run rounds of at most `most` updates here, each ending with an exchange.

        With `settled_at`, stop after a round with a smaller residual. Only a lone shard can know that.
        """
        messages, done = self._attach(mail, damping), []
        pairs = self._vectorised() if self._schedule is None else None
        if pairs and pairs.runs_as_team and settled_at is not None:
            residuals = pairs.rounds(
                damping, bool(self._settings.tolerance) or rounds == 1, rounds, settled_at
            )
            self._count_rounds(len(residuals), residuals[-1])
            mail.status.updates, mail.status.residual = len(residuals) * messages.count, residuals[-1]
            yield float(mail.status.updates)
            return [Round(messages.count, residual) for residual in residuals]
        for number in range(rounds):
            before, messages.largest_residual = messages.updates, 0.0
            if self._schedule is None:
                yield from self._synchronous_round(
                    measure=bool(self._settings.tolerance) or number == rounds - 1
                )
            elif self._stages:
                self._clean()
                for stage, ids, links in self._stages:
                    messages.update(ids)
                    self._state.raise_any_error()
                    yield float(ids.size)
                    yield from self._boundary.exchange(mail, ~stage, self._state, links)
            else:
                self._clean()
                while (left := before + min(most, messages.count) - messages.updates) and (
                    count := self._step(min(left, tuning.UPDATES_PER_STEP))
                ):
                    yield float(count)
            messages.touch((yield from self._boundary.exchange(mail, number, self._products)))
            done.append(Round(messages.updates - before, messages.largest_residual))
            mail.status.updates += done[-1].updates
            mail.status.residual = messages.largest_residual
            if settled_at is not None and (messages.largest_residual < settled_at or mail.interrupted):
                break
        return done

    def run_freely(self, mail: Mailbox, damping: float, most: int, per_step: int) -> Job[Round]:
        """Update and push with no barrier, until interrupted. Call `settle` next."""
        messages, status = self._attach(mail, damping), mail.status
        self._clean()
        pusher, before, largest = Pusher(self._boundary, self._state, mail), messages.updates, 0.0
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
                mail.snapshot, noted = self.snapshot(mail), max(status.updates, 1)
            busy = count > 0 and quiet < messages.count
            status.idle = not busy and not pusher.waiting
            yield float(count) if busy else None
            status.idle = False
        return Round(status.updates, largest)

    def settle(self, mail: Mailbox) -> Job[None]:
        """Replace whatever was in flight by one full exchange."""
        self._state.raise_any_error()
        self._messages.touch((yield from self._boundary.exchange(mail, 0, self._products)))

    def check(self, mail: Mailbox, in_logs: bool) -> Job[Check]:
        """Recompute every message without damping or storing, and see how far it and each belief would move."""
        state, tolerance = self._current(), self._settings.tolerance
        state.multiply_out()
        self._messages.touch((yield from self._boundary.exchange(mail, 0, state)))
        self._unsettled = np.zeros(self._part.cardinalities.size, np.bool_)
        beliefs, no_masses = np.zeros(state.log_base.size), np.empty(0)
        sweeps.beliefs(state.graph, np.inf, beliefs, no_masses, NO_FLAGS)
        residual = yield from self._sweep(loopy.TRIAL, 0.0, tolerance if in_logs else np.inf)
        yield from self._boundary.fork().exchange(mail, 1, state)
        move = sweeps.beliefs(state.graph, tolerance, beliefs, no_masses, self._unsettled)
        state.swap_products()
        self._boundary.apply(state)
        return Check(residual, move, int(self._unsettled.sum()))

    def nudge(self, mail: Mailbox, damping: float, most: int) -> Job[list[Round]]:
        """Update the messages into the variables that the last check found unsettled."""
        messages = self._attach(mail, damping)
        ids = np.flatnonzero(self._unsettled[self._state.targets])[:most].astype(np.int32)
        messages.largest_residual = 0.0
        messages.update(ids)
        yield float(ids.size)
        yield from self.settle(mail)
        return [Round(ids.size, messages.largest_residual)]

    def track(self, mail: Mailbox) -> tuple[float, float]:
        """Note the beliefs. Return how far they have travelled since first noted, and how far that took them."""
        state = self._current()
        beliefs = np.zeros(state.log_base.size)
        sweeps.beliefs(state.graph, np.inf, beliefs, np.empty(0), NO_FLAGS)
        beliefs *= np.repeat(self._part.is_home, self._part.cardinalities)
        first, last, travelled = self._path or (beliefs, beliefs, np.zeros(1))
        self._path = [first, beliefs, travelled + np.abs(beliefs - last).sum()]
        return float(self._path[2][0]), float(np.abs(beliefs - first).sum())

    def snapshot(self, mail: Mailbox) -> Beliefs:
        """Return the beliefs as they stand, for a trace."""
        beliefs = self._beliefs()
        return (
            beliefs
            if self._settings.records_beliefs
            else Beliefs(beliefs.variables[:0], np.empty(0), beliefs.log_z)
        )

    def finish(self, mail: Mailbox) -> Job[Beliefs]:
        state = self._current()
        if self._schedule is not None:
            state.multiply_out()
            yield from self._boundary.exchange(mail, 0, state)
        return self._beliefs()

    def visits(self, mail: Mailbox) -> tuple[np.ndarray, np.ndarray]:
        """Return this shard's variables, and how many updates a traced run made into each."""
        ids = self._part.variable_ids
        return ids, np.bincount(self._state.targets, self._messages.visits, ids.size).astype(np.int64)

    def cavities(self, mail: Mailbox, factors: Ints) -> dict[int, list[Floats]]:
        """Return, for those of the factors that are here and not unary, the log messages into each."""
        state = self._current()
        found: dict[int, list[Floats]] = {}
        ids = np.flatnonzero(np.isin(self._messages.factors, factors))
        ends = np.cumsum(self._part.cardinalities[state.targets[ids]])
        for factor, logs in zip(
            self._messages.factors[ids].tolist(), np.split(state.read(ids, True), ends), strict=False
        ):
            found.setdefault(factor, []).append(logs)
        return found

    def decode(self, mail: Mailbox, query: Query) -> Ints:
        """On a whole graph after max-sum, choose each variable's state given its neighbours' so far."""
        state, sizes = self._current(), self._part.cardinalities
        decided = np.full(sizes.size, -1, np.int32)
        decided[query.fixed] = query.states
        order = state.breadth_first
        graph = state.graph._replace(decided=decided)
        sweeps.decode(
            graph, order[decided[order] < 0], *state.messages_by_variable, np.empty(sizes.max(initial=1))
        )
        state.raise_any_error()
        return decided

    def save(self, mail: Mailbox) -> Floats:
        """Return the messages in the form that `begin` takes."""
        return self._current().log_messages()

    def identify(self, mail: Mailbox) -> tuple[int, int]:
        """Return how many numbers `read_messages` has, and a checksum of what they belong to."""
        checksum = 0
        for ids in (self._part.variable_ids, self._state.targets):
            checksum = zlib.crc32(np.ascontiguousarray(ids).data, checksum)
        return self._state.graph.values.size, checksum

    def read_messages(self, mail: Mailbox, offset: int, length: int) -> Floats:
        """Return some messages as they are stored. Unlike `save`, this leaves the run the same to the last bit."""
        graph = self._state.graph
        values = graph.values[offset : offset + length]
        exponentiated = self._pairs is not None and not (graph.linear or graph.maximise)
        return np.log(values) if exponentiated else values.copy()

    def write_messages(self, mail: Mailbox, offset: int, values: Floats) -> None:
        """Undo `read_messages`, after `begin`. Call `resume` when all are in."""
        self._state.graph.values[offset : offset + values.size] = values

    def resume(self, mail: Mailbox) -> Job[None]:
        self._state.multiply_out()
        yield from self._boundary.exchange(mail, 0, self._state)

    def _beliefs(self) -> Beliefs:
        part = self._part
        beliefs, log_z = self._current().bethe()
        if part.is_home.all():
            return Beliefs(part.variable_ids, beliefs, log_z)
        return Beliefs(
            part.variable_ids[part.is_home], beliefs[np.repeat(part.is_home, part.cardinalities)], log_z
        )

    @property
    def _products(self) -> Products:
        return self._pairs or self._state

    def _current(self) -> LoopyState:
        """Return the state, with its products up to date."""
        if self._pairs:
            self._pairs.hand_back()
            self._pairs = None
        return self._state

    def _attach(self, mail: Mailbox, damping: float) -> Messages:
        self._messages.damping = damping
        self._messages.journal = mail.messages if self._settings.records_messages else None
        return self._messages

    def _clean(self) -> None:
        """Clear the drift of corrected products about once a round."""
        state = self._current()
        if self._messages.updates - self._last_cleaned >= max(state.message_count, 1024):
            state.multiply_out()
            self._last_cleaned = self._messages.updates

    def _step(self, budget: int) -> int:
        messages, before = self._messages, self._messages.updates
        if budget <= 0 or not messages.count:
            return 0
        if isinstance(self._schedule, CompiledSchedule):
            self._schedule.advance(messages, budget)
        else:
            if not self._selected.size:
                self._selected = messages.selected_by(self._schedule)
            messages.update(self._selected[:budget])
            self._selected = self._selected[budget:]
        self._state.raise_any_error()
        return messages.updates - before

    def _sweep(self, mode: int, damping: float, log_tolerance: float) -> Job[float]:
        """Visit every factor, and make the products that this gives the current ones."""
        state, residual, first = self._state, 0.0, 0
        state.clear_next()
        with state.batched():
            while first < state.message_count:
                last = min(first + tuning.UPDATES_PER_STEP, state.message_count)
                moved, last = sweeps.sweep(
                    state.graph, first, last, mode, damping, log_tolerance, self._unsettled
                )
                yield float(last - first)
                residual, first = max(residual, moved), last
        state.swap_products()
        return residual

    def _vectorised(self) -> PairRounds | None:
        if (
            self._messages.journal is None
            and self._may_vectorise
            and not self._pairs
            and pair_rounds.fits(self._state)
        ):
            self._pairs = PairRounds(self._state)
        return self._pairs

    def _synchronous_round(self, measure: bool) -> Job[None]:
        messages, pairs = self._messages, self._vectorised()
        residual = pairs.round(messages.damping, measure) if pairs else None
        self._may_vectorise = residual is not None
        if residual is not None:
            yield float(messages.count)
        else:
            self._current()
            everything = np.arange(0 if messages.journal is None else messages.count, dtype=np.int32)
            if everything.size:
                messages.note_cavities(everything)
            residual = yield from self._sweep(loopy.SYNCHRONOUS, messages.damping, np.inf)
            if everything.size:
                messages.note_messages(everything)
        self._count_rounds(1, residual or 0.0)

    def _count_rounds(self, rounds: int, residual: float) -> None:
        messages = self._messages
        messages.updates += rounds * messages.count
        messages.largest_residual = residual
        if messages.visits is not None:
            messages.visits += rounds
