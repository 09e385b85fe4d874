"""A shard's Backend on a GPU."""

from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import gpu
from raybp.arrays import NO_FLOATS, Floats, Ints, starts_of
from raybp.errors import Contradiction
from raybp.methods.iterative import Check, Round
from raybp.methods.loopy.backends import Link
from raybp.methods.loopy.backends.cuda import kernels
from raybp.methods.loopy.backends.cuda.passes import Passes, can_score
from raybp.methods.loopy.backends.decoding import Decoder
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels import links
from raybp.methods.sharding.shard import GraphPart
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, Steps


class CudaBackend:
    """Backend describes each method. Only `host` and the links copy messages to this process."""

    unsettled = None

    def __init__(self, part: GraphPart, maximise: bool) -> None:
        self.layout = state = LoopyState(part, maximise)
        self.message_count, self.log_bound = state.message_count, state.log_bound
        self._device, self._gpu = Passes(state, 1, tuning.LEAST_FACTORS_FOR_GPU_KERNEL), gpu()
        self._links: dict[Link, Any] = {}
        for link, (variables, place) in state.links.items():
            slots = fields.slot_counts(part.cardinalities[variables])
            arrays = self._gpu.upload(variables), self._gpu.upload(starts_of(slots))
            self._links[link] = *arrays, place.start, self._gpu.empty(place.stop - place.start)
        self._is_on_host = self._has_messages = self._in_trial = self._has_ended = False
        self._tolerance = 0.0

    @property
    def host(self) -> LoopyState:
        if not self._is_on_host:
            for name in ("messages", "base", "beliefs", "spared"):
                self._gpu.read(getattr(self._device.arrays.graph, name), getattr(self.layout.graph, name))
            self._is_on_host = True
        return self.layout

    @property
    def _passes(self) -> Passes:
        """Whoever had `host` may have written messages."""
        if self._is_on_host:
            self._gpu.write(self._device.arrays.graph.messages, self.layout.graph.messages)
        self._is_on_host = False
        return self._device

    def begin(self, query: Query, log_bound: float, warm: bool) -> Steps[None]:
        warm, self._has_messages, self._in_trial = warm and self._has_messages, False, False
        self._is_on_host, self._has_ended = self._is_on_host and warm, False
        self._passes.begin(query, log_bound, 1, warm=warm)
        self._has_messages = True
        yield 0.0  # It does not wait for the GPU: the next pass reports a contradiction.

    def synchronous_rounds(self, damping: float, most: int, settled_at: float) -> Steps[list[Round]]:
        self._passes.forget_other_shards()
        residuals, counts = self._passes.rounds(most, damping, settled_at)
        made = int(counts[0]) if self.message_count else 1
        yield from self._end_pass(made * self.message_count)
        unmeasured = 0 if settled_at else made - 1
        measured = [Round(self.message_count, each) for each in residuals[unmeasured:made, 0].tolist()]
        return [Round(self.message_count, 0.0)] * unmeasured + measured

    def catch_up(self, share: float) -> Steps[None]:
        yield from ()

    def multiply_out(self, forget: bool) -> Steps[None]:
        if forget:
            self._passes.forget_other_shards()
        self._passes.multiply_out()
        yield from self._end_pass(0)

    def send(self, link: Link) -> Floats:
        variables, *_, values = arguments = self._links[link]
        self._passes.on_variables(kernels.send, variables.size, self._in_trial, *arguments)
        return self._gpu.read(values, np.empty(values.size))

    def receive(self, link: Link, values: Floats) -> Ints:
        variables, *_, heard = arguments = self._links[link]
        self._gpu.write(heard, values)
        self._passes.on_variables(kernels.receive, variables.size, self._in_trial, *arguments)
        return self.layout.links[link].variables

    def begin_trial(self, tolerance: float) -> Steps[float]:
        residual, self._tolerance, self._in_trial = self._passes.run_trial()[0], tolerance, True
        yield from self._end_pass(self.message_count)
        return float(residual)

    def end_trial(self, residual: float) -> Steps[Check]:
        move, self._in_trial = self._passes.compare(self._tolerance)[0], False
        yield from self._end_pass(0)
        return Check(residual, float(move))

    def decoder(self, shared: Ints, is_hurried: bool) -> Steps[Decoder]:
        yield 0.0
        return _Decoder(self, shared)

    def decide_at_once(self, order: Ints, decided: Ints) -> Steps[bool]:
        """`Decoder.decide`, or return False if the states have not settled in the steps allowed."""
        self._passes.begin_decoding(order, decided)
        if is_final := bool((yield from self._passes.decode())[0]):
            self._gpu.read(self._device.arrays.graph.decided, decided)
        return is_final

    def log_score(self, query: Query, states: Ints) -> Steps[float]:
        if not can_score(self.layout):
            return (yield from self.layout.log_score(query, states))
        self._gpu.write(self._passes.arrays.graph.decided, states)
        return float(self._passes.log_scores()[0])

    def probabilities(self, first: int = 0, end: int | None = None) -> Steps[Floats]:
        part, end = self.layout.part, self.layout.part.cardinalities.size if end is None else end
        if self.layout.maximise or not self._has_ended:  # Otherwise `bethe` has left them.
            self._passes.write_probabilities()
            yield from self._end_pass(0)
        return self._read_probabilities(int(part.first_states(first)), int(part.first_states(end)))

    def bethe(self, listed: bool) -> Steps[tuple[Floats, float]]:
        log_z, state = 0.0, self.layout
        if state.maximise:  # Max-sum has no log Z.
            return (yield from self.probabilities()) if listed else NO_FLOATS, log_z
        for link, (variables, place) in state.links.items():
            if link.to_home:
                sent = self.send(link)
                self._gpu.read(self._device.arrays.graph.messages, state.graph.messages[place], place.start)
                log_z += links.bethe_term(state.graph, variables, place.start, sent)
        log_z += float(self._passes.log_z()[0])
        yield from self._end_pass(0)
        return self._read_probabilities(0, state.part.state_count) if listed else NO_FLOATS, log_z

    def end(self) -> None:
        self._has_ended = True

    def read(self, offset: int, length: int) -> Floats:
        count = max(min(length, self.layout.graph.factor_values - offset), 0)
        return self._gpu.read(self._passes.arrays.graph.messages, np.empty(count), offset)

    def write(self, offset: int, values: Floats) -> None:
        self._gpu.write(self._passes.arrays.graph.messages, values, offset)

    def _read_probabilities(self, first: int, end: int) -> Floats:
        return self._gpu.read(self._device.probabilities, np.empty(end - first), first)

    def _end_pass(self, updates: int) -> Steps[None]:
        is_impossible = self._device.are_impossible()[0]
        yield float(updates)
        if is_impossible:
            raise Contradiction


class _Decoder(Decoder):
    """It decides on the host only when time has run out, or choices depend on each other along very long paths."""

    _backend: CudaBackend

    def decide(self, mail: Mailbox, order: Ints, decided: Ints) -> Steps[None]:
        if mail.interrupted or not (yield from self._backend.decide_at_once(order, decided)):
            yield from super().decide(mail, order, decided)
