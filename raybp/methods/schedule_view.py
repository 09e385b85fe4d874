"""What a schedule sees of any shard, and the checks on what it selects."""

import traceback
from collections.abc import Iterator, Set
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from raybp.arrays import Ints
from raybp.errors import InputError, RunError

_MOST_ROUNDS_YIELDED = 32


class ScheduleView:
    """One shard's messages, numbered from 0 to count - 1."""

    def __init__(self, count: int, tolerance: float, seed: Any) -> None:
        self.count, self.tolerance, self._seed = count, tolerance, seed

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def selected_by(self, schedule: Any) -> Ints:
        """Return a schedule's next messages. Its errors name its own file and line."""
        name = type(schedule).__name__
        try:
            selected = schedule.select(self)
            return self._checked(() if selected is None else selected)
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
            ids = np.asarray(list(messages) if isinstance(messages, Set) else messages).ravel()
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
