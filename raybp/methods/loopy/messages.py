"""What a schedule is, and what it sees of a shard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import NO_IDS, Flags, Floats, Ints, distinct, row_of_each, spans, starts_of, take_rows
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import reading, visits
from raybp.methods.schedule_view import ScheduleView
from raybp.runtime.shard import SentMessage


@runtime_checkable
class Schedule(Protocol):
    """Chooses which messages go next. Each shard runs its own copy, made afresh for every query.

    Set a class attribute `asynchronous = True` to let shards run without waiting for each other.
    """

    def select(self, messages: "Messages") -> ArrayLike:
        """Return the messages to update, in order. Return none when nothing here needs updating."""


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class Messages(ScheduleView):
    """One shard's factor-to-variable messages, numbered from 0 to count - 1 in memory order.

    tolerance: the residual below which a message has settled. random: a generator seeded for this shard.
    """

    def __init__(self, state: LoopyState, tolerance: float, seed: Any) -> None:
        super().__init__(state.message_count, tolerance, seed)
        self.state = state
        self.damping = 0.0
        self.threshold = tolerance  # The least residual that a queue keeps.
        self.updates = 0
        self.largest_residual = 0.0  # Among updates since the program last cleared it.
        self.visits: np.ndarray | None = None  # Updates per message, while tracing.
        self.journal: list[SentMessage] | None = None
        self._touched: list[np.ndarray] | None = None  # None: every variable.

    @cached_property
    def _residuals(self) -> Floats:
        return np.zeros(self.count)

    @cached_property
    def variables(self) -> np.ndarray:
        """The id of the variable that each message goes to."""
        return _read_only(self.state.part.variable_ids[self.state.targets])

    @cached_property
    def factors(self) -> np.ndarray:
        """The id of the factor that each message comes from."""
        return _read_only(self.state.per_message([group.ids for group in self.state.groups], np.int64))

    def residuals(self) -> Floats:
        """Return how far each message would move, in L1 distance, if it were recomputed now."""
        touched = self.take_touched()
        stale = np.arange(self.count) if touched.size * 4 > self.count else self._around(touched)
        ids, fresh, done = stale.astype(np.int32), np.empty(stale.size), 0
        while done < ids.size:
            done += visits.visit_all(self.state.graph, ids[done:], False, 0.0, fresh[done:])
        self._residuals[stale] = fresh
        return self._residuals.copy()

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
        if variables is None or self._touched is None or sum(map(len, self._touched[-64:])) > self.count:
            self._touched = None
        else:
            self._touched.append(variables)
            if len(self._touched) > 64:
                self._touched = [distinct(self._touched)]

    def take_touched(self) -> Ints:
        touched = self.take_some_touched()
        return (
            np.arange(self.state.part.cardinalities.size, dtype=np.int32)
            if touched is None
            else distinct([touched])
        )

    def take_some_touched(self) -> Ints | None:
        """Return the variables touched since the last call, some more than once; or None for all."""
        touched, self._touched = self._touched, []
        return None if touched is None else np.concatenate([NO_IDS, *touched], dtype=np.int32)

    def update(self, messages: Ints) -> int:
        """Recompute and store messages one after another, for up to a step's work. Return how many were done."""
        residuals = np.empty(messages.size)
        if self.journal is None:
            messages = messages[: visits.visit_all(self.state.graph, messages, True, self.damping, residuals)]
        else:
            for i in range(messages.size):
                self.note_cavities(messages[i : i + 1])
                visits.visit_all(self.state.graph, messages[i : i + 1], True, self.damping, residuals[i:])
                self.note_messages(messages[i : i + 1])
        self.count_updates(messages, float(residuals[: messages.size].max(initial=0.0)))
        self.touch(self.state.targets[messages] if messages.size * 4 < self.count else None)
        return messages.size

    def run_loop(self, loop: Callable[[Ints], tuple[int, float]], budget: int) -> None:
        """Run a kernel that updates messages and lists them in the array that it is given."""
        graph, updated = self.state.graph, np.empty(budget, np.int32)
        changing: Any = () if self.journal is None else (graph.messages, graph.beliefs, graph.spared)
        before = [array.copy() for array in changing]
        count, residual = loop(updated)
        if self.journal is None:
            self.count_updates(updated[:count], residual)
            return
        # Replaying gives the same numbers, and keeps tracing out of the compiled loops.
        for array, saved in zip(changing, before, strict=True):
            array[:] = saved
        self.update(updated[:count])
        self._touched = []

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
        starts = starts_of(self.state.part.cardinalities[self.state.targets[messages]])
        values = np.empty(starts[-1])
        reading.read_messages(self.state.graph, messages.astype(np.int32), to_factor, values)
        rows = np.split(values, starts[1:-1])
        for message, logs in zip(messages, rows, strict=False):
            weights = np.exp(logs - logs.max()) if logs.max() > -np.inf else np.zeros(logs.size)
            ends = int(self.variables[message]), ~int(self.factors[message])
            source, target = ends if to_factor else ends[::-1]
            self.journal.append(SentMessage(source, target, weights / max(weights.sum(), 1.0)))

    @cached_property
    def _factor_of(self) -> Ints:
        return row_of_each(self.state.factor_starts)

    def _factor_spans(self, messages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, factors = self.state.factor_starts, self._factor_of[messages]
        return starts[factors], starts[factors + 1] - starts[factors]

    def _around(self, variables: Ints) -> np.ndarray:
        incoming = take_rows(*self.state.messages_by_variable, variables)[1]
        return distinct([spans(*self._factor_spans(incoming))])
