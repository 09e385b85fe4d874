"""How a shard runs each kind of factor: which kernel, and for a kind written in numpy, the way back to it."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Floats, Ints
from raybp.errors import DeviceError, RaybpError, RunError
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels import kinds, layout, reading
from raybp.methods.loopy.kernels.domains import LOGS, WEIGHTS
from raybp.model import FactorGroup
from raybp.model.kind import checked_logs
from raybp.model.kinds.automaton import AutomatonKind
from raybp.model.kinds.distances import Distance
from raybp.model.kinds.logic import Parity

_MOST_LOG_GAIN = 20.0  # An automaton's weights above 1 magnify the errors of arithmetic on weights.


class Kernel(NamedTuple):
    """How a group's messages are computed."""

    kind: int
    work: int  # For one factor, in table entries.
    program: Ints = NO_IDS
    room: int = 0  # Rows of scratch, if more than its parameters and its states.
    domain: int = WEIGHTS  # The first that sum-product tries.
    in_lanes: bool = True
    states: int = 0  # Of every variable, if the kernel is compiled for that shape.


def kernel_for(group: FactorGroup, maximise: bool) -> Kernel:
    rule, states = group.rule, sum(group.shape)
    if rule is None:
        kind = fields.BINARY_PAIR if group.shape == (2, 2) else fields.TABLE
        is_common = group.shape in ((3, 3), (4, 4), (5, 5)) or set(group.shape) == {2}
        room = int(np.cumprod(group.shape)[1:-1].sum())  # More than the table, if variables have one state.
        return Kernel(
            kind,
            2 * group.values[0].size + max(room, group.values[0].size),
            room=room,
            states=group.shape[0] * is_common,
        )
    if rule is Parity:
        return Kernel(fields.PARITY, 6 * states, states=2)
    if rule.compiled and issubclass(rule, Distance):
        return Kernel(fields.DISTANCE, 8 * states, in_lanes=not np.ptp(group.values[:, kinds.REACH]))
    if rule.compiled and issubclass(rule, AutomatonKind) and not (maximise and rule.sums_hidden_states):
        program, hidden = rule.automaton(group.shape, group.values[0])
        used = program[2 * group.arity + 6 :: 4]
        gain = np.maximum(group.values[:, np.unique(used[used >= 0])], 0.0).max(initial=0.0)
        return Kernel(
            fields.AUTOMATON, program.size, program, hidden, LOGS if gain > _MOST_LOG_GAIN else WEIGHTS
        )
    return Kernel(fields.CALLBACK, tuning.CALLBACK_WORK, domain=LOGS)


def calls_back(group: FactorGroup, maximise: bool = False) -> bool:
    """Whether this group's messages leave compiled code."""
    passes_messages = group.arity > 1 and group.rule is not None and group.rule.passes_messages()
    return passes_messages and kernel_for(group, maximise).kind == fields.CALLBACK


def check_compiled(groups: Iterable[FactorGroup], maximise: bool) -> None:
    """Refuse the kinds that a GPU cannot run."""
    for rule in (group.rule for group in groups if group.rule and calls_back(group, maximise)):
        raise DeviceError(
            f"device='cuda' cannot run {'max-sum' if maximise else 'sum-product'} on the kind {rule.__name__}, "
            "whose messages are computed in Python. Give those factors as tables, or use device='cpu'."
        )


def log_peaks(group: FactorGroup) -> Floats:
    """Return the log of the scale that is taken out of each of a group's tables, or rows of parameters."""
    if group.rule is None:
        return np.nan_to_num(group.log_rows().max(axis=1), neginf=0.0)
    if group.rule.compiled and issubclass(group.rule, Distance):
        return np.maximum(group.values[:, kinds.NEAR], group.values[:, kinds.FAR])
    return np.zeros(len(group.values))


def write_parameters(group: FactorGroup, out: Floats, maximise: bool) -> float:
    """Write a kind's parameters as its kernel reads them, and return the sum of `log_peaks`."""
    assert group.rule is not None
    peaks = log_peaks(group)
    rows = out.reshape(group.values.shape)
    is_distance = issubclass(group.rule, Distance)
    rows[:] = group.values
    if is_distance:
        rows[:, [kinds.NEAR, kinds.FAR]] -= peaks[:, None]
        rows[:, kinds.DECAY] *= -1
    if not maximise:
        layout.to_weights(out)
    if is_distance:
        rows[:, kinds.REACH] = group.values[:, kinds.REACH]
    return float(peaks.sum())


class _State(Protocol):
    graph: fields.Graph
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
        rows = state.graph.groups.reshape(-1, fields.GROUP_FIELDS)
        for index in np.flatnonzero(rows[:, fields.KIND] == fields.CALLBACK).tolist():
            group = state.groups[index]
            cavities = np.empty((len(group), sum(group.shape)))
            reading.read_cavities(state.graph, index, 0, cavities.reshape(-1))
            rows[index, fields.PROGRAM] = sum(map(len, prepared))
            parameters = np.broadcast_to(group.values, (len(group), group.values.shape[1]))
            prepared.append(self._messages(group, parameters, cavities).ravel())
        state.graph = state.graph._replace(prepared=np.concatenate([*prepared, np.empty(fields.SPARE)]))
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
        graph = self._state.graph
        scratch = graph.scratch[: fields.SECTIONS * graph.section_size].reshape(fields.SECTIONS, -1)
        size, row = sum(group.shape), 0 if group.shared else factor
        scratch[fields.FRESH, :size] = 0.0
        try:
            if self._error is None:
                cavities = scratch[None, fields.CAVITIES, :size].copy()
                messages = self._messages(group, group.values[row : row + 1], cavities)
                scratch[fields.FRESH, :size] = messages[0]
        except BaseException as error:
            self._error = error
