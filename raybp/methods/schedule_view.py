"""What a schedule sees of any shard, and the checks on what it selects."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Set
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import NO_IDS, Floats, Ints, distinct, is_increasing, log
from raybp.errors import InputError, RunError
from raybp.runtime.shard import Batch
from raybp.schedules import WAIT, is_plug_in

_MOST_ROUNDS_YIELDED = 32
_LEAST_LOG = -745.2  # Its weight rounds to zero.


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def as_flat(collection: Any) -> np.ndarray:
    """numpy would take a set for one object."""
    return np.ravel(list(collection) if isinstance(collection, Set) else collection)


def as_rows(logs: Floats, sizes: np.ndarray) -> Floats:
    """Normalise logs that lie end to end, into rows that are padded with zeros."""
    rows = np.full((sizes.size, sizes.max(initial=0)), -np.inf)
    rows[np.arange(rows.shape[1]) < sizes[:, None]] = logs
    rows = np.exp(rows - rows.max(axis=1, keepdims=True, initial=-1e308))
    return rows / np.maximum(rows.sum(axis=1, keepdims=True), 1.0)


def _weights(given: Any, sizes: np.ndarray) -> Floats:
    """Check a user's padded rows, and return them normalised and end to end."""
    try:
        rows = np.asarray(given, np.float64)
        rows = np.broadcast_to(rows, (sizes.size, rows.shape[-1]))
    except (ValueError, TypeError, IndexError):
        raise InputError(f"set_values needs {sizes.size:,} rows of numbers, all of one length.") from None
    used = np.arange(rows.shape[1]) < sizes[:, None]
    if rows.shape[1] < sizes.max(initial=0) or rows[~used].any():
        raise InputError(
            "A row for set_values has a weight for each state of its message, and then only zeros."
        )
    peaks = rows.max(axis=1, keepdims=True, initial=0.0)
    if not (np.isfinite(rows).all() and (rows >= 0).all() and peaks.all()):
        raise InputError(
            "The weights for set_values must be finite and not negative, and not all zero in any row."
        )
    return (rows / peaks)[used]


class Clocks:
    """How many batches this shard and its peers have done. They travel with the messages of a user's schedule."""

    def __init__(self, peers: Iterable[int]) -> None:
        self.own, self.is_waiting = 0, False
        self.peers = dict.fromkeys(peers, 0)
        self._waiting_peers: dict[int, int] = {}

    @property
    def is_awaited(self) -> bool:
        """Whether a peer that is ahead waits for news."""
        return max(self._waiting_peers.values(), default=0) > self.own

    def told(self) -> np.ndarray:
        return np.array([self.own, self.is_waiting], np.int64)

    def hear(self, peer: int, told: np.ndarray) -> None:
        clock, is_waiting = told.tolist()
        self.peers[peer], self._waiting_peers[peer] = clock, clock * is_waiting


class ScheduleView(ABC):
    """One shard's messages, numbered from 0 to count - 1.

    tolerance: the residual below which a message has settled. random: a generator seeded for this shard.
    """

    def __init__(self, count: int, tolerance: float, seed: int, shard: int, peers: Iterable[int]) -> None:
        self.count, self.tolerance, self.shard, self._seed = count, tolerance, shard, seed
        self.clocks = Clocks(peers)
        self.visits: np.ndarray | None = None  # Updates per message, for a trace or a user's schedule.
        self.batches: list[Batch] | None = None  # For a trace.
        self._left = NO_IDS

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng((self._seed, self.shard))

    @property
    def clock(self) -> int:
        """The batches that this shard has done."""
        return self.clocks.own

    @property
    def peer_clocks(self) -> dict[int, int]:
        """The last clock heard from each shard that shares a variable with this one."""
        return dict(self.clocks.peers)

    @property
    def sent(self) -> np.ndarray:
        """How often each message has been updated."""
        assert self.visits is not None
        return read_only(self.visits)

    def values(self, messages: ArrayLike) -> Floats:
        """Return a row of probabilities for each message. Short rows are padded with zeros."""
        ids = self._checked(messages)
        return as_rows(self._read(ids), self._sizes(ids))

    def set_values(self, messages: ArrayLike, rows: ArrayLike) -> None:
        """Replace messages by rows of weights, or by one row for all. This is not counted as an update.

        Only the model can rule a state out. So its zeros stay, and a zero here is the least weight that a float holds.
        """
        ids = self._checked(messages)
        sizes = self._sizes(ids)
        weights = _weights(rows, sizes)
        old = self._read(ids)
        logs = np.where(weights > 0, log(weights), np.minimum(old, _LEAST_LOG))
        self._write(ids, np.where(old > -np.inf, logs, old))

    # What follows is for the engine.

    def next_messages(self, schedule: Any, most: int) -> Ints:
        """Return up to so many of the current batch, or all of a parallel one. Say which were updated with `took`."""
        is_parallel, clocks = getattr(schedule, "parallel", False), self.clocks
        while not self._left.size:
            selected = self._selected_by(schedule) if self.count else NO_IDS
            clocks.is_waiting = selected is WAIT
            if selected is WAIT or not (selected.size or clocks.is_awaited):
                return NO_IDS
            self._left = distinct([selected]) if is_parallel and not is_increasing(selected) else selected
            if self.batches is not None:
                self.batches.append(
                    Batch(clocks.own, min(clocks.peers.values(), default=None), self._left.size)
                )
            # An empty batch counts only here, so that a shard which has settled holds up no other.
            clocks.own += not selected.size
        return self._left if is_parallel else self._left[:most]

    def took(self, count: int) -> None:
        self._left = self._left[count:]
        self.clocks.own += bool(count and not self._left.size)

    def drop_batch(self) -> None:
        self._left = NO_IDS

    @abstractmethod
    def _sizes(self, ids: Ints) -> np.ndarray: ...

    @abstractmethod
    def _read(self, ids: Ints) -> Floats:
        """Return the messages' logs, end to end."""

    @abstractmethod
    def _write(self, ids: Ints, logs: Floats) -> None: ...

    def _selected_by(self, schedule: Any) -> Any:
        """Return a schedule's next messages, or WAIT. Its errors name its own file and line."""
        if not is_plug_in(schedule):
            return schedule.select(self).astype(np.int32, copy=False)
        name = type(schedule).__name__
        try:
            selected = schedule.select(self)
            return WAIT if selected is WAIT else self._checked(() if selected is None else selected)
        except InputError as error:
            raise InputError(f"In the schedule {name}: {error}") from None
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = str(Path(__file__).parent)
            own = [frame for frame in frames if not frame.filename.startswith(ours)] or frames
            place = [frame for frame in own if frame.filename == own[0].filename][-1]
            raise RunError(
                f"The schedule {name} failed at {Path(place.filename).name}, line {place.lineno}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _checked(self, messages: Any) -> Ints:
        if isinstance(messages, Iterator):
            most = _MOST_ROUNDS_YIELDED * self.count
            messages = list(islice(messages, most + 1))
            if len(messages) > most:
                raise InputError(
                    f"An iterator gave over {most:,} messages and may never end. Return a batch."
                )
        try:
            ids = as_flat(messages)
        except ValueError:
            raise InputError("The messages are lists of different lengths. Join them into one.") from None
        if ids.size and ids.dtype.kind == "b":
            raise InputError("Messages are integers, not booleans. Pass a mask through numpy.flatnonzero.")
        if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.count):
            stranger = ids[(ids < 0) | (ids >= self.count)] if ids.dtype.kind in "iu" else ids
            raise InputError(
                f"Messages here are integers from 0 to {self.count - 1}, not {stranger[:1].tolist()[0]!r:.80}."
            )
        return ids.astype(np.int32)
