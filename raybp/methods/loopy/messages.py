"""What a schedule is, and what it sees of a shard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from raybp import tuning
from raybp.arrays import (
    NO_FLOATS,
    NO_IDS,
    Flags,
    Floats,
    Ints,
    distinct,
    row_of_each,
    spans,
    take_rows,
)
from raybp.errors import InputError
from raybp.methods.loopy.backends import Backend, SelectiveBackend
from raybp.methods.loopy.batches import Batches
from raybp.methods.loopy.kernels import reading, visits
from raybp.methods.schedule_view import ScheduleView, as_flat, as_rows, read_only
from raybp.runtime.shard import SentMessage, at_once


@runtime_checkable
class Schedule(Protocol):
    """Chooses which messages go next. Each shard runs its own copy, made afresh for every query.

    Set the class attribute `asynchronous = True` to let shards run without waiting for each other, and
    `parallel = True` to compute each batch from one old state. In place of `select`, a schedule may have
    priority(residual, sent), by which the built-in queue then orders the messages.
    """

    def select(self, messages: "Messages") -> Any:
        """Return the messages to update, in order; none if nothing here needs updating; or raybp.WAIT."""


class _Touched:
    """Variables whose beliefs have changed since the last look. At first, all have."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._pieces: list[np.ndarray] | None = None

    def add(self, variables: np.ndarray | None) -> None:
        if variables is None or self._pieces is None or sum(map(len, self._pieces)) > self._most:
            self._pieces = None
        else:
            self._pieces.append(variables)
            if len(self._pieces) > 64:
                self._pieces = [distinct(self._pieces)]

    def take(self) -> Ints | None:
        """Return them, some more than once; or None for all."""
        pieces, self._pieces = self._pieces, []
        return None if pieces is None else np.concatenate([NO_IDS, *pieces], dtype=np.int32)


class Messages(ScheduleView):
    """One shard's factor-to-variable messages, numbered from 0 to count - 1 in memory order."""

    def __init__(self, backend: Backend, tolerance: float, seed: int, shard: int) -> None:
        self._backend, self.state = backend, backend.layout
        peers = sorted({*self.state.part.homes, *self.state.part.mirrors})
        super().__init__(backend.message_count, tolerance, seed, shard, peers)
        self.damping = 0.0
        self.threshold = tolerance  # The least residual that a queue keeps.
        self.updates = 0
        self.largest_residual = 0.0  # Among updates since the program last cleared it.
        self.journal: list[SentMessage] | None = None
        # For residuals, and for `changed`.
        self._touched, self._unseen = _Touched(self.count), _Touched(self.count)

    @cached_property
    def _residuals(self) -> Floats:
        return np.zeros(self.count)

    @cached_property
    def variables(self) -> np.ndarray:
        """The id of the variable that each message goes to."""
        return read_only(self.state.part.variable_ids[self.state.targets])

    @cached_property
    def factors(self) -> np.ndarray:
        """The id of the factor that each message comes from."""
        return read_only(self.state.per_message([group.ids for group in self.state.groups], np.int64))

    @cached_property
    def on_cut(self) -> np.ndarray:
        """Whether each message's variable is shared with a peer."""
        is_shared = np.zeros(self.state.part.cardinalities.size, np.bool_)
        for link in self.state.links.values():
            is_shared[link.variables] = True
        return read_only(is_shared[self.state.targets])

    def residuals(self, messages: ArrayLike | None = None) -> Floats:
        """Return how far these messages, or all, would move if they were recomputed now, in L1 distance."""
        if messages is not None:
            return self._batches.recompute(self._checked(messages), 0.0, NO_FLOATS)
        stale = self._around(self._touched.take())
        self._residuals[stale] = self._batches.recompute(stale, 0.0, NO_FLOATS)
        return self._residuals.copy()

    def changed(self) -> np.ndarray:
        """Return the messages whose residual may have changed since the last call. At first these are all."""
        return self._around(self._unseen.take())

    def beliefs(self, variables: ArrayLike) -> Floats:
        """Return a row of probabilities for each of these variables. Short rows are padded with zeros."""
        part, ids = self.state.part, as_flat(variables)
        found, local = part.find(ids if ids.dtype.kind in "iu" else NO_IDS)
        if found.size < ids.size:
            stranger = np.delete(ids, found)[:1].tolist()[0]
            raise InputError(f"{stranger!r:.80} is not the id of a variable on shard {self.shard}.")
        logs = np.empty(part.cardinalities[local].sum())
        reading.read_beliefs(self.state.graph, local, logs)
        return as_rows(logs, part.cardinalities[local])

    def dependents(self, messages: ArrayLike) -> np.ndarray:
        """Return the messages that are computed from any of these."""
        ids = distinct([self._checked(messages)])
        variables, counts = np.unique(self.state.targets[ids], return_counts=True)
        starts, incoming = take_rows(*self.state.messages_by_variable, variables)
        incoming = incoming[np.repeat(counts, np.diff(starts)) > np.isin(incoming, ids)]
        first, sizes = self._factor_spans(incoming)
        siblings = spans(first, sizes)
        return distinct([siblings[siblings != np.repeat(incoming, sizes)]])

    # What follows is for the engine and its built-in schedules.

    def touch(self, variables: np.ndarray | None) -> None:
        """Note that these variables' beliefs have changed behind the schedule's back. None: all of them."""
        self._touched.add(variables)
        self._unseen.add(variables)

    def take_touched(self) -> Ints:
        touched = self._touched.take()
        return (
            np.arange(self.state.part.cardinalities.size, dtype=np.int32)
            if touched is None
            else distinct([touched])
        )

    def take_some_touched(self) -> Ints | None:
        """Return the variables touched since the last call, some more than once; or None for all."""
        return self._touched.take()

    def update(self, messages: Ints) -> int:
        """Recompute and store messages one after another, for up to a step's work. Return how many were done."""
        if self.journal is None:
            count, residual = self._batches.update(messages, self.damping)
        else:
            count, residual = messages.size, 0.0
            for one in messages[:, None]:
                self.note_cavities(one)
                residual = max(residual, self._batches.update(one, self.damping).residual)
                self.note_messages(one)
        messages = messages[:count]
        self.count_updates(messages, residual)
        self._touch_targets(messages)
        return messages.size

    def update_together(self, messages: Ints) -> int:
        """Recompute distinct messages from one old state, and store them all."""
        if self.journal is not None:
            self.note_cavities(messages)
        if messages.size > tuning.DENSE_BATCH * self.count:
            residual = self._round_of(messages)
        else:
            fresh = np.empty(self._batches.slot_counts[messages].sum())
            residual = float(self._batches.recompute(messages, self.damping, fresh).max())
            visits.store_all(self.state.graph, messages, fresh, False)
        if self.journal is not None:
            self.note_messages(messages)
        self.count_updates(messages, residual)
        self._touch_targets(messages)
        return messages.size

    def run_loop(self, loop: Callable[[Ints], tuple[int, float]], budget: int) -> Ints:
        """Run a kernel that updates messages and lists them in the array that it is given. Return that list."""
        graph, updated = self.state.graph, np.empty(budget, np.int32)
        changing: Any = () if self.journal is None else (graph.messages, graph.beliefs, graph.spared)
        before = [array.copy() for array in changing]
        count, residual = loop(updated)
        if self.journal is None:
            self.count_updates(updated[:count], residual)
            return updated[:count]
        # Replaying gives the same numbers, and keeps tracing out of the compiled loops.
        for array, saved in zip(changing, before, strict=True):
            array[:] = saved
        self.update(updated[:count])
        self._touched.take()
        return updated[:count]

    def count_updates(self, messages: Ints, residual: float) -> None:
        self.updates += messages.size
        self.largest_residual = max(self.largest_residual, residual)
        if self.visits is not None:
            np.add.at(self.visits, messages, 1)

    @contextmanager
    def recording(self, updated: Flags | None) -> Iterator[None]:
        """Wrap one step that the back end runs, so that a trace sees the messages that it flags, or else all."""
        if self.journal is not None:
            self.note_cavities(np.arange(self.count, dtype=np.int32))
        yield
        if self.visits is not None:
            ids = np.arange(self.count) if updated is None else np.flatnonzero(updated)
            self.visits[ids] += 1
            if self.journal is not None:
                self.note_messages(ids)

    def note_cavities(self, messages: Ints) -> None:
        """Journal the variable-to-factor messages that these are computed from."""
        first, sizes = self._factor_spans(messages)
        siblings = spans(first, sizes)
        self._note(np.unique(siblings[siblings != np.repeat(messages, sizes)]), to_factor=True)

    def note_messages(self, messages: np.ndarray) -> None:
        self._note(messages, to_factor=False)

    def _note(self, messages: np.ndarray, to_factor: bool) -> None:
        assert self.journal is not None
        sizes = self._sizes(messages)
        rows = as_rows(self._read(messages.astype(np.int32), to_factor), sizes)
        for message, size, row in zip(messages, sizes, rows, strict=True):
            ends = int(self.variables[message]), ~int(self.factors[message])
            source, target = ends if to_factor else ends[::-1]
            self.journal.append(SentMessage(source, target, row[:size].copy()))

    @cached_property
    def _factor_of(self) -> Ints:
        return row_of_each(self.state.factor_starts)

    def _factor_spans(self, messages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, factors = self.state.factor_starts, self._factor_of[messages]
        return starts[factors], starts[factors + 1] - starts[factors]

    def _around(self, variables: Ints | None) -> Ints:
        """Return the messages of the factors beside these variables, or all if those are many."""
        if variables is None or variables.size * 4 > self.count:
            return np.arange(self.count, dtype=np.int32)
        incoming = take_rows(*self.state.messages_by_variable, distinct([variables]))[1]
        return distinct([spans(*self._factor_spans(incoming))]).astype(np.int32)

    def _touch_targets(self, messages: Ints) -> None:
        self.touch(self.state.targets[messages] if messages.size * 4 < self.count else None)

    def _round_of(self, messages: Ints) -> float:
        """Update all on vectors and threads, and put back those that were not selected. Return the largest residual."""
        stored = self.state.graph.messages[: self.state.graph.factor_values]
        old = stored.copy() if messages.size < self.count else None
        residual = at_once(cast(SelectiveBackend, self._backend).parallel_round(self.damping)).residual
        if old is not None:
            kept = np.ones(self.count, np.bool_)
            kept[messages] = False
            np.copyto(
                stored,
                old,
                where=kept if stored.size == self.count else kept.repeat(self._batches.slot_counts),
            )
            at_once(self._backend.multiply_out(False))
        return residual

    @cached_property
    def _batches(self) -> Batches:
        return Batches(cast(SelectiveBackend, self._backend))

    def _sizes(self, ids: np.ndarray) -> np.ndarray:
        return self.state.part.cardinalities[self.state.targets[ids]]

    def _read(self, ids: Ints, to_factor: bool = False) -> Floats:
        logs = np.empty(self._sizes(ids).sum())
        reading.read_messages(self._backend.host.graph, ids, to_factor, logs)
        return logs

    def _write(self, ids: Ints, logs: Floats) -> None:
        visits.store_all(self.state.graph, ids, logs, True)
        self._touch_targets(ids)
        if self.journal is not None:
            self.note_messages(ids)
