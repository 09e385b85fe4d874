"""How a shard runs each kind of factor: which kernel, and for a kind written in numpy, the way back to it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from raybp.arrays import NO_IDS, Floats
from raybp.errors import RaybpError, RunError
from raybp.methods.loopy.kernels import kinds, sum_product, sweeps
from raybp.model import FactorGroup
from raybp.model.kind import checked_logs
from raybp.model.kinds.automaton import AutomatonKind
from raybp.model.kinds.distances import Distance
from raybp.model.kinds.logic import Parity

_LONGEST_PARITY_IN_WEIGHTS = 1000  # Its sums double at most with each variable.


def kernel_for(group: FactorGroup, maximise: bool) -> tuple[int, np.ndarray, int]:
    """Return a kind's tag, its automaton if it has one, and the scratch that it needs."""
    rule = group.rule
    assert rule is not None
    if not rule.compiled:
        return kinds.CALLBACK, NO_IDS, 0
    if issubclass(rule, AutomatonKind) and not (maximise and rule.sums_hidden_states):
        is_parity = rule is Parity and not maximise and group.arity <= _LONGEST_PARITY_IN_WEIGHTS
        return kinds.PARITY if is_parity else kinds.AUTOMATON, *rule.automaton(group.shape, group.values[0])
    return kinds.DISTANCE if issubclass(rule, Distance) else kinds.CALLBACK, NO_IDS, 0


class _State(Protocol):
    graph: sum_product.Graph
    groups: list[FactorGroup]
    maximise: bool


class Callbacks:
    """Sweeps call a kind once for its whole group. Other schedules call it, from compiled code, per factor."""

    def __init__(self, state: _State) -> None:
        self._state = state
        self._error: BaseException | None = None
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(self._one_factor)
        self.address = int(ctypes.cast(self._function, ctypes.c_void_p).value or 0)

    def raise_any_error(self) -> None:
        """An exception cannot pass through a kernel, so it waits here."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    @contextmanager
    def batched(self) -> Iterator[None]:
        """Compute the kinds' messages now, for a kernel that leaves every cavity as it finds it."""
        state, prepared = self._state, [np.empty(1)]
        rows = state.graph.groups.reshape(-1, sum_product.GROUP_FIELDS)
        for index in np.flatnonzero(rows[:, sum_product.KIND] == kinds.CALLBACK).tolist():
            group = state.groups[index]
            cavities = np.empty((len(group), sum(group.shape)))
            sweeps.read_cavities(state.graph, index, 0, cavities.reshape(-1))
            rows[index, sum_product.PROGRAM] = sum(map(len, prepared))
            parameters = np.broadcast_to(group.values, (len(group), group.values.shape[1]))
            prepared.append(self._messages(group, parameters, cavities).ravel())
        state.graph = state.graph._replace(prepared=np.concatenate(prepared))
        try:
            yield
        finally:
            state.graph = state.graph._replace(prepared=np.empty(0))

    def _messages(self, group: FactorGroup, parameters: Floats, cavities: Floats) -> Floats:
        rule = group.rule
        assert rule is not None
        apart = np.split(cavities, np.cumsum(group.shape[:-1]), axis=1)
        try:
            pairs = list(zip(rule.log_messages(parameters, apart, self._state.maximise), apart, strict=True))
        except RaybpError:
            raise
        except Exception as error:
            raise RunError(f"The kind {rule.__name__} failed: {type(error).__name__}: {error}") from error
        checked = [checked_logs(rule, message, cavity.shape) for message, cavity in pairs]
        return np.concatenate(checked, axis=1)

    def _one_factor(self, index: int, factor: int) -> None:
        group = self._state.groups[index]
        scratch = self._state.graph.scratch.reshape(sum_product.SCRATCH_ROWS, -1)
        size, row = sum(group.shape), 0 if group.shared else factor
        scratch[sum_product.FRESH, :size] = 0.0
        try:
            if self._error is None:
                cavities = scratch[None, sum_product.CAVITIES, :size].copy()
                messages = self._messages(group, group.values[row : row + 1], cavities)
                scratch[sum_product.FRESH, :size] = messages[0]
        except BaseException as error:
            self._error = error
