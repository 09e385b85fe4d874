"""The back end for processors. Threads share each pass, and vectors carry several factors at once."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp._numba import team
from raybp._numba.compiling import address_of
from raybp.arrays import NO_FLAGS, NO_FLOATS, Flags, Floats, Ints, Longs
from raybp.errors import Contradiction
from raybp.methods.iterative import Check, Round
from raybp.methods.loopy.backends import Answers, Link, Rule, chunks
from raybp.methods.loopy.backends.decoding import Decoder
from raybp.methods.loopy.backends.state import LoopyState, own_arrays
from raybp.methods.loopy.kernels import cases, links, passes
from raybp.methods.loopy.kernels.graph import IMPOSSIBLE, Graph, padded
from raybp.methods.loopy.kernels.work import (
    BASE,
    CLEAR_STATES,
    COMPARE,
    COUNTLESS,
    FRONTIER,
    LOG_Z,
    MULTIPLY_OUT,
    PROBABILITIES,
    SYNCHRONOUS,
    TRIAL,
    Work,
)
from raybp.methods.sharding.shard import GraphPart, Term
from raybp.model.query import Query
from raybp.runtime.shard import Steps
from raybp.threads import on_threads


class _Behind(NamedTuple):
    """Beliefs that the last step has yet to multiply out."""

    mode: int
    stamp: int
    work: Work
    updates: float  # What that counts as, in a simulation.


class CpuBackend:
    """Backend describes each method."""

    def __init__(self, part: GraphPart, maximise: bool) -> None:
        self.host = self.layout = state = LoopyState(part, maximise)
        self.message_count, self.log_bound = state.message_count, state.log_bound
        self._unit, self._log_scale, self._has_messages, self._stamp = 0.0 if maximise else 1.0, 0.0, False, 1
        self._work, self.round_work = chunks.share_out(state)
        self.unsettled = self._work.unsettled
        self._own = [own_arrays(state.graph.section_size) for _ in range(1, self._work.threads)]
        self._copies: dict[bool, list[Graph]] = {}
        self._trial: Graph | None = None
        self._in_trial = self.is_dense = False
        self._move = self._tolerance = 0.0  # Of the trial.
        self._split = chunks.split_at_boundary(state, self._work)
        self._behind: _Behind | None = None

    def begin(self, query: Query, log_bound: float, warm: bool) -> Steps[None]:
        messages, count = self.host.graph.messages, self.host.part.state_count
        warm, self._has_messages = warm and self._has_messages, False
        logs = np.empty(count) if warm or count > messages.size else messages[:count]
        log_scale = self.host.part.local_potentials(query, logs) + self.host.mask(query, log_bound)
        graph, self._in_trial, self._behind = self.host.graph, False, None
        graph.status[IMPOSSIBLE] = 0.0
        yield from self._run(BASE, states=logs)
        self._log_scale = log_scale + float(self._work.sums[self._work.factor_chunks.size // 3 :].sum())
        if warm:  # The last query's zeros may not hold for this one.
            messages[np.isinf(messages) | (messages == 0.0)] = self._unit
            self._forget(graph)
        else:
            messages.fill(self._unit)
        self._has_messages = True
        yield from self._run(MULTIPLY_OUT)

    def synchronous_rounds(self, damping: float, most: int, settled_at: float) -> Steps[list[Round]]:
        self._forget(self.host.graph)
        steps = min(most, chunks.MOST_STEPS, math.ceil(tuning.LOOPY_WORK_PER_STEP / self.round_work))
        return (yield from self._run(SYNCHRONOUS, damping, steps=steps, settled_at=settled_at, split_from=0))

    @property
    def graphs(self) -> list[Graph]:
        return self._per_thread(self.host.graph)

    def parallel_round(self, damping: float) -> Steps[Round]:
        return (yield from self._run(SYNCHRONOUS, damping))[0]

    def extend_frontier(self, variables: Ints | None) -> None:
        if variables is None:
            self.is_dense = True
        elif not self.is_dense:
            passes.wake_all(self.host.graph, self._work, variables, self._stamp)

    def frontier_steps(
        self, damping: float, least: float, steps: int, most: int, updated: Flags
    ) -> Steps[Round]:
        least /= math.sqrt(self._hub_factor)
        if self.is_dense:  # While many messages move, finding the others does not pay.
            (whole,) = yield from self._run(SYNCHRONOUS, damping, least, updated=updated, split_from=0)
            self.is_dense = whole.updates * self._hub_factor > tuning.DENSE_FRONTIER * self.message_count
            if whole.updates and not self.is_dense:
                self._work.stamps.fill(self._stamp)
            return whole
        if self._stamp + steps >= chunks.MOST_STAMPS:  # Number them afresh.
            self._work.stamps[:], self._stamp = self._work.stamps == self._stamp, 1
        large = tuning.LEAST_MESSAGES_TO_OVERLAP // 8  # A frontier's updates cost that much more.
        done = yield from self._run(FRONTIER, damping, least, steps, most, updated=updated, split_from=large)
        self._stamp += len(done)
        return Round(sum(each.updates for each in done), max(each.residual for each in done))

    def catch_up(self, share: float) -> Steps[None]:
        behind, self._behind = self._behind, None
        if behind:
            yield 0.0  # Envelopes leave only at a pause.
            mode, stamp, work, updates = behind
            now, later = np.split(
                work.variable_chunks, [2 * math.ceil(share * work.variable_chunks.size / 2)]
            )
            yield from self._run(mode, stamp=stamp, work=work._replace(variable_chunks=now))
            yield share * updates
            if later.size:
                self._behind = _Behind(
                    mode, stamp, work._replace(variable_chunks=later), (1 - share) * updates
                )

    def multiply_out(self, forget: bool) -> Steps[None]:
        if forget:
            self._forget(self.host.graph)
        yield from self._run(MULTIPLY_OUT)

    def send(self, link: Link) -> Floats:
        variables, values = self.host.links[link]
        out = np.empty(values.stop - values.start)
        links.send(self._linked, variables, values.start, out)
        return out

    def receive(self, link: Link, values: Floats) -> Ints:
        variables, place = self.host.links[link]
        changed = np.empty(variables.size, np.bool_)
        links.receive(self._linked, variables, place.start, values, changed)
        return variables[changed]

    def begin_trial(self, tolerance: float) -> Steps[float]:
        residual, self._move, self._tolerance, self._in_trial = 0.0, 0.0, tolerance, True
        for work in self._sections:
            residual = max(residual, (yield from self._run_trial(work)))
            if work is not self._sections[-1]:
                yield from self._compare(work)
        return residual

    def end_trial(self, residual: float) -> Steps[Check]:
        yield from self._compare(self._sections[-1])
        self._in_trial = False
        return Check(residual, self._move)

    def decoder(self, shared: Ints, is_hurried: bool) -> Steps[Decoder]:
        return Decoder(self, shared, None if is_hurried else (yield from self.clear_states()))

    def clear_states(self) -> Steps[Ints]:
        """Return each variable's best state if it is clear (see `checks.clear_state`), or else -1."""
        clear, self._in_trial = np.empty(self.host.part.cardinalities.size, np.int32), True
        for work in self._sections:
            yield from self._run_trial(work)
            yield from self._run(CLEAR_STATES, work=work._replace(clear=clear))
            self._free_large_trial()
        self._in_trial = False
        return clear

    def log_score(self, query: Query, states: Ints) -> Steps[float]:
        return self.layout.log_score(query, states)

    def probabilities(self, first: int = 0, end: int | None = None) -> Steps[Floats]:
        part = self.host.part
        end = part.cardinalities.size if end is None else end
        ranges = self._work.variable_chunks.reshape(-1, 2).clip(first, end)
        work = self._work._replace(variable_chunks=ranges[ranges[:, 0] < ranges[:, 1]].ravel())
        beliefs = np.empty(part.first_states(end) - part.first_states(first))
        yield from self._run(PROBABILITIES, states=beliefs, work=work)
        return beliefs

    def bethe(self, listed: bool) -> Steps[tuple[Floats, float]]:
        state = self.host
        if state.maximise:  # Max-sum has no log Z.
            return (yield from self.probabilities()) if listed else NO_FLOATS, self._log_scale
        # Fresh pages cost as much as the pass. Only a lone shard's beliefs reach the user without a copy.
        size, idle = (
            state.part.state_count * listed,
            self._trial.messages if self._trial and state.links else NO_FLOATS,
        )
        beliefs = idle[:size] if size <= idle.size else np.empty(size)
        yield from self._run(LOG_Z, states=beliefs)
        log_z = self._log_scale + float(self._work.sums.sum())
        for link, (variables, values) in state.links.items():
            if link.to_home:
                log_z += links.bethe_term(state.graph, variables, values.start, self.send(link))
        return beliefs, log_z

    def end(self) -> None:
        state = self.host  # Only max-sum, to decode, reads the base again.
        if self.message_count > tuning.MOST_KEPT_MESSAGE_ENTRIES and not state.maximise:
            state.graph = state.graph._replace(base=padded(state.graph.base.size))
            self._trial, self._copies = None, {}

    def run_cases(self, batch: cases.Batch, query: Query, log_bound: float) -> float:
        """Take part in a batch, on one thread. Return the log scale that each log Z lacks."""
        log_scale, self._trial = self.host.mask(query, log_bound), self._trial_graph()
        cases.run_cases(address_of(passes.run_steps), self.host.graph, self._trial, self._work, batch)
        return log_scale

    def read(self, offset: int, length: int) -> Floats:
        graph = self.host.graph
        return graph.messages[offset : min(offset + length, graph.factor_values)].copy()

    def write(self, offset: int, values: Floats) -> None:
        self.host.graph.messages[offset : offset + values.size] = values

    @cached_property
    def _hub_factor(self) -> float:
        """How many times more factors an update wakes than on a grid. As many more small moves add up in a belief."""
        starts, step = self.host.graph.incoming_starts, tuning.ENTRIES_AT_ONCE
        degrees = (np.diff(starts[first : first + step + 1]) for first in range(0, starts.size, step))
        squares = sum(float(np.square(each, dtype=np.float64).sum()) for each in degrees)
        return max(1.0, squares / max(4 * self.message_count, 1))

    @cached_property
    def _sections(self) -> list[Work]:
        return chunks.sections_of(self.host, self._work)

    def _run_trial(self, section: Work) -> Steps[float]:
        """Recompute a section into the trial's arrays, and return the largest residual."""
        self._trial = self._trial_graph()
        self._forget(self._trial)
        return (yield from self._run(TRIAL, work=section))[0].residual

    def _compare(self, work: Work) -> Steps[None]:
        (done,) = yield from self._run(COMPARE, least=self._tolerance, work=work)
        self._move = max(self._move, done.residual)
        self._free_large_trial()

    def _free_large_trial(self) -> None:
        if self.message_count > tuning.MOST_KEPT_MESSAGE_ENTRIES:
            self._trial, self._copies = None, {}

    @property
    def _linked(self) -> Graph:
        return self._trial if self._trial and self._in_trial else self.host.graph

    def _trial_graph(self) -> Graph:
        graph = self.host.graph
        if self._trial is not None and self._trial.masked is graph.masked:
            return self._trial
        messages, beliefs = np.empty_like(graph.messages), np.empty_like(graph.beliefs)
        return graph._replace(messages=messages, beliefs=beliefs, spared=np.zeros(beliefs.size))

    def _forget(self, graph: Graph) -> None:
        if self.host.links:
            graph.messages[graph.factor_values :] = self._unit

    def _per_thread(self, graph: Graph) -> list[Graph]:
        key = graph is self._trial
        if key not in self._copies or self._copies[key][0] is not graph:
            self._copies[key] = [graph, *(graph._replace(**own) for own in self._own)]
        return self._copies[key]

    def _run(
        self,
        mode: int,
        damping: float = 0.0,
        least: float = 0.0,
        steps: int = 1,
        most: int = COUNTLESS,
        settled_at: float = 0.0,
        states: Floats = NO_FLOATS,
        updated: Flags = NO_FLAGS,
        work: Work | None = None,
        stamp: int = 0,
        split_from: int = COUNTLESS,
    ) -> Steps[list[Round]]:
        """Run a pass on all threads, pausing whenever one has done a step's work. Return each step's outcome.

        A last step with `split_from` updates may leave the beliefs that no peer needs for `catch_up`.
        """
        state, work, stamp, done, reported = self.host, work or self._work, stamp or self._stamp, 0, 0
        work = work._replace(split_from=split_from) if self._split else work
        steps = 1 if state.calls_back else steps
        work = work._replace(updated=updated) if updated.size else work
        work.counters.fill(0)
        work.results[: 2 * steps] = 0
        arguments = mode, damping, least, stamp, steps, most, settled_at, states

        def take_part(thread: int) -> int:
            return passes.run_steps(graphs[thread], outs[thread], work, thread, *arguments)

        with state.batched(mode <= LOG_Z and work.factor_chunks.size > 0):
            graphs, outs = self._per_thread(state.graph), self._per_thread(self._linked)
            while not done:
                work.counters[team.PAUSED] = 0
                done = max(on_threads(take_part, work.threads))
                updates = work.results[: 2 * steps : 2].tolist()
                made, reported = sum(updates) - reported, sum(updates)
                is_split = done and updates[done - 1] >= work.split_from
                owed = min(made, tuning.VARIABLES_SHARE * updates[done - 1]) if is_split else 0.0
                yield made - owed
        rounds = list(map(Round, updates, work.results[1 : 2 * done : 2].view(np.float64).tolist()))
        if is_split and self._split:
            shared, interior = self._split
            yield from self._run(mode, stamp=stamp + done - 1, work=shared)
            self._behind = _Behind(mode, stamp + done - 1, interior, owed)
        if state.graph.status[IMPOSSIBLE]:
            raise Contradiction
        return rounds


class CpuCases:
    """A CaseBackend. Each thread runs whole cases, which need no driver between rounds."""

    def __init__(self, part: GraphPart) -> None:
        self._part = part
        self._backends = [CpuBackend(replace(part, threads=1), False) for _ in range(part.threads)]
        self.layout = self._backends[0].layout
        self._query: Query | None = None
        self._shared_logs, self._log_constant = np.empty(part.state_count), 0.0

    def cases_at_once(self, rule: Rule) -> int:
        size = max(self._part.state_count, 1)
        each = (self._backends[0].round_work + size) * (rule.most_rounds + tuning.FINISHING_PASSES)
        most = min(tuning.LOOPY_CASE_WORK_PER_STEP / each, tuning.ENTRIES_AT_ONCE / size)
        return self._part.threads * max(1, int(most))

    def answer(
        self,
        query: Query,
        terms: Iterable[Term],
        log_bound: float,
        columns: Longs | slice,
        rule: Rule,
        found: Answers,
    ) -> Steps[None]:
        shared = self._shared_logs
        if query is not self._query:  # A table comes in chunks.
            self._query, self._log_constant = query, self._part.local_potentials(query, shared)
        states = found.table if isinstance(columns, slice) else np.empty((found.log_z.size, shared.size))
        states[:] = shared
        for own, values in terms:
            states[:, own] += values
        outputs = found.log_z, found.converged, found.rounds, found.residuals
        batch = cases.Batch(
            rule.damping, rule.tolerance, rule.most_rounds, np.zeros(1, np.int64), states.ravel(), *outputs
        )
        scales = on_threads(
            lambda i: self._backends[i].run_cases(batch, query, log_bound), self._part.threads
        )
        found.log_z[:] += scales[0] + self._log_constant
        if not isinstance(columns, slice):
            np.take(states, columns, 1, found.table, "clip")
        yield from ()
