"""The back end for processors: one general kernel, and vector kernels for synchronous rounds where they fit."""

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLAGS, NO_FLOATS, Flags, Floats, Ints, Longs
from raybp.methods.loopy.backends import pairwise
from raybp.methods.loopy.backends.general import LoopyState
from raybp.methods.loopy.kernels import sweeps
from raybp.methods.loopy.kernels.updates import SYNCHRONOUS, TRIAL
from raybp.methods.sharding.shard import GraphPart
from raybp.model.query import Query
from raybp.runtime.shard import Steps


class CpuBackend:
    """Backend describes each method. While there is a `_vector`, it holds the products in a form of its own."""

    def __init__(self, part: GraphPart, maximise: bool) -> None:
        self._state = state = LoopyState(part, maximise)
        self.message_count, self.log_bound = state.message_count, state.log_bound
        self.log_base = state.log_base
        self._vector: pairwise.PairRounds | None = None
        self._may_vectorise, self._has_messages = True, False

    @property
    def vectorises(self) -> bool:
        return self._vector is not None or (self._may_vectorise and pairwise.fits(self._state))

    @property
    def host(self) -> LoopyState:
        if self._vector:
            self._vector.sync_products()
            self._vector = None
        return self._state

    def begin(self, query: Query, log_bound: float, warm: bool) -> None:
        # The last query's zeros may not hold for this one.
        start = None
        if warm and self._has_messages:
            start = np.nan_to_num(self.host.log_messages(), posinf=0.0, neginf=0.0)
        self._vector, self._may_vectorise, self._has_messages = None, True, True
        self._state.reset(query, log_bound)
        if start is not None:
            self._state.restore(start)

    def synchronous_rounds(
        self, damping: float, most: int, measure: bool, settled_at: float
    ) -> Steps[list[float]]:
        if self.vectorises:
            self._vector = self._vector or pairwise.PairRounds(self._state)
            if residuals := self._vector.rounds(damping, measure, most, settled_at):
                yield float(self.message_count * len(residuals))
                return residuals
            self._may_vectorise = False
        return [(yield from self._sweep(SYNCHRONOUS, damping, np.inf, NO_FLAGS))[0]]

    def log_product(self, states: Longs) -> Floats:
        return (self._vector or self._state).log_product(states)

    def rebase(self, variables: Ints) -> None:
        (self._vector or self._state).rebase(variables)

    def multiply_out(self) -> None:
        self.host.multiply_out()

    def begin_trial(self, tolerance: float, unsettled: Flags) -> Steps[tuple[float, float]]:
        beliefs = self.probabilities()
        self._state.graph = self._state.graph._replace(beliefs=beliefs)
        return self._sweep(TRIAL, 0.0, tolerance, unsettled)

    def end_trial(self, tolerance: float, unsettled: Flags) -> float:
        state = self._state
        move = sweeps.beliefs(state.graph, tolerance, state.graph.beliefs, NO_FLOATS, unsettled)
        state.graph = state.graph._replace(beliefs=NO_FLOATS)
        state.swap_products()
        return move

    def probabilities(self) -> Floats:
        beliefs = np.zeros(self.log_base.size)
        sweeps.beliefs(self.host.graph, np.inf, beliefs, NO_FLOATS, NO_FLAGS)
        return beliefs

    def bethe(self) -> tuple[Floats, float]:
        return self.host.bethe()

    def read(self, offset: int, length: int) -> Floats:
        values = self._state.graph.messages[offset : offset + length]
        return np.log(values) if self._vector and self._vector.rescales else values.copy()

    def write(self, offset: int, values: Floats) -> None:
        self._state.graph.messages[offset : offset + values.size] = values

    def _sweep(
        self, mode: int, damping: float, tolerance: float, unsettled: Flags
    ) -> Steps[tuple[float, float]]:
        """Visit every factor, and make the products that this gives the current ones."""
        state, residual, miscalibration, first = self.host, 0.0, 0.0, 0
        state.clear_next()
        with state.batched():
            while first < state.message_count:
                last = min(first + tuning.UPDATES_PER_STEP, state.message_count)
                moved, off, last = sweeps.sweep(state.graph, first, last, mode, damping, tolerance, unsettled)
                yield float(last - first)
                residual, miscalibration, first = max(residual, moved), max(miscalibration, off), last
        state.swap_products()
        return residual, miscalibration
