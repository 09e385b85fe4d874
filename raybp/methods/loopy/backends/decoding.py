"""Deciding states after max-sum, one variable after another, from the messages in this process."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Flags, Ints
from raybp.methods.loopy.kernels import reading
from raybp.runtime.shard import Mailbox, Steps

if TYPE_CHECKING:
    from raybp.methods.loopy.backends import Backend


class Decoder:
    """shared: the variables that other shards also have. clear: from `checks.clear_state`, which spares work."""

    def __init__(self, backend: "Backend", shared: Ints, clear: Ints | None = None) -> None:
        self._backend, self._shared, self._clear = backend, shared, clear
        self.hurried = False  # Whether time ran out, so that some variables took their best states alone.

    def decide(self, mail: Mailbox, order: Ints, decided: Ints) -> Steps[None]:
        """Give the undecided in `order` their best states, each given those decided before it."""
        state, left = self._backend.host, order[decided[order] < 0]
        deciding = state.graph._replace(decided=decided)
        scores = np.empty(state.part.cardinalities.max(initial=1))
        while left.size:
            yield 0.0
            some, self.hurried = left[: tuning.VARIABLES_DECODED_PER_STEP], self.hurried or mail.interrupted
            listed = (np.empty(0, np.int64), NO_IDS) if self.hurried else state.messages_by_variable
            done = reading.decode(deciding, some, *listed, *self._clear_and_doubted, self.hurried, scores)
            left = left[done:]
            state.raise_any_error()

    @cached_property
    def _clear_and_doubted(self) -> tuple[Ints, Flags]:
        state = self._backend.layout
        clear = np.full(state.part.cardinalities.size, -1, np.int32) if self._clear is None else self._clear
        doubted = np.zeros(clear.size, np.bool_)
        if self._shared.size:  # Their other factors are out of sight.
            clear[self._shared] = -1
            reading.doubt_around(state.graph, self._shared, *state.messages_by_variable, doubted)
        return clear, doubted
