"""A shard's Backend on a GPU, and its way of answering a table of cases."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import WARP, gpu
from raybp.arrays import NO_FLOATS, Floats, Ints, Longs, starts_of
from raybp.errors import Contradiction
from raybp.methods.iterative import Check, Round
from raybp.methods.loopy.backends import Answers, Link, Rule
from raybp.methods.loopy.backends.cuda import kernels, rows
from raybp.methods.loopy.backends.cuda.graph import STEPS_AT_ONCE
from raybp.methods.loopy.backends.cuda.memory import VARIABLE_SECTIONS, threads_in_scratch
from raybp.methods.loopy.backends.cuda.passes import Passes
from raybp.methods.loopy.backends.decoding import Decoder
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels import links
from raybp.methods.sharding.shard import GraphPart, Term
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, Steps


def _most_steps(state: LoopyState, cases: int, settled_at: float) -> int:
    """Return how many rounds to launch before waiting."""
    works = state.graph.groups[fields.WORK :: fields.GROUP_FIELDS].tolist()
    work = 1 + cases * sum(len(group) * each for group, each in zip(state.groups, works, strict=True))
    work = max(work, max(works, default=0) * tuning.GPU_SERIAL_COST)
    return min(math.ceil(tuning.GPU_WORK_PER_STEP / work), STEPS_AT_ONCE if settled_at else 2**10)


def _steps_made(residuals: Floats, settled_at: float) -> Longs:
    return np.minimum((residuals >= settled_at).sum(axis=0) + 1, len(residuals))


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
        self.new_states = self._gpu.host_arrays(part.cardinalities.size, np.int32)
        self._new_probabilities = self._gpu.host_arrays(part.state_count)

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
        residuals = self._passes.rounds(
            min(most, _most_steps(self.layout, 1, settled_at)), damping, settled_at
        )
        made = int(_steps_made(residuals, settled_at)[0]) if self.message_count else 1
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
        for _ in range(0, tuning.MOST_GPU_DECODING_STEPS, STEPS_AT_ONCE):
            if self._passes.decode():
                self._gpu.read(self._device.arrays.graph.decided, decided)
                return True
            yield 0.0
        return False

    def log_score(self, query: Query, states: Ints) -> Steps[float]:
        if self.log_bound > tuning.MOST_GPU_SCORED_RANGE * self.message_count:
            return (yield from self.layout.log_score(query, states))
        return self._passes.log_score(states)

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
        out = self._new_probabilities() if end - first == self._device.state_count else np.empty(end - first)
        return self._gpu.read(self._device.probabilities, out, first)

    def _end_pass(self, updates: int) -> Steps[None]:
        is_impossible = self._device.are_impossible()[0]
        yield float(updates)
        if is_impossible:
            raise Contradiction


class _Decoder(Decoder):
    """It decides on the host only when time has run out, or choices depend on each other along very long paths."""

    _backend: CudaBackend

    def new_states(self) -> Ints:
        return self._backend.new_states()

    def decide(self, mail: Mailbox, order: Ints, decided: Ints) -> Steps[None]:
        if mail.interrupted or not (yield from self._backend.decide_at_once(order, decided)):
            yield from super().decide(mail, order, decided)


class CudaCases:
    """A CaseBackend. Each pass covers all the cases that have not settled."""

    def __init__(self, part: GraphPart, case_bytes: float) -> None:
        self.layout = LoopyState(part, False)
        self._passes: Passes | None = None
        room = min(tuning.GPU_CASE_BYTES, gpu().free_memory() // 2) // max(case_bytes, 1)
        scratch = threads_in_scratch(VARIABLE_SECTIONS * int(part.cardinalities.max(initial=1)))
        self._most = int(max(min(room, min(gpu().most_threads, scratch) // WARP), 1))

    def cases_at_once(self, rule: Rule) -> int:
        return self._most

    def answer(
        self,
        query: Query,
        terms: Iterable[Term],
        log_bound: float,
        columns: Longs | slice,
        rule: Rule,
        found: Answers,
    ) -> Steps[None]:
        count = found.log_z.size
        if self._passes is None or self._passes.capacity < count:
            self._passes = None  # Frees the old arrays first.
            self._passes = Passes(self.layout, count, tuning.LEAST_FACTORS_FOR_GPU_CASE_KERNEL)
        passes = self._passes
        passes.begin(query, log_bound, count, terms)
        going = np.arange(count)
        while going.size:
            going = self._advance(passes, going, rule, found)
            yield 0.0
        passes.select(np.arange(count))
        found.log_z[:] = np.where(passes.are_impossible(), -np.inf, passes.log_z())
        table, width = passes.probabilities, found.table.shape[1]
        if not isinstance(columns, slice):
            table, arguments = (
                passes.gpu.empty(count * width),
                (passes.state_count, passes.gpu.upload(columns)),
            )
            rows.launch(rows.take_columns, width, count, passes.probabilities, *arguments, table)
        passes.gpu.read(table, found.table.reshape(-1))

    def _advance(self, passes: Passes, going: Longs, rule: Rule, found: Answers) -> Longs:
        """Run some rounds, and check the cases that they settle or end. Return those that must go on."""
        passes.select(going)
        steps = min(
            rule.most_rounds - int(found.rounds[going].max()),
            _most_steps(self.layout, going.size, rule.tolerance),
        )
        residuals = passes.rounds(steps, rule.damping, rule.tolerance)
        made = _steps_made(residuals, rule.tolerance)
        found.rounds[going] += made
        found.residuals[going] = residuals[made - 1, np.arange(going.size)]
        impossible, ended = passes.are_impossible(), found.rounds[going] == rule.most_rounds
        due = going[(found.residuals[going] < rule.tolerance) | ended]
        if rule.tolerance and due.size:
            passes.select(due)
            found.residuals[due] = passes.run_trial()
            found.converged[due] = (
                np.maximum(found.residuals[due], passes.compare(rule.tolerance)) < rule.tolerance
            )
        found.residuals[going[impossible]] = 0.0
        return going[~(impossible | ended | found.converged[going])]
