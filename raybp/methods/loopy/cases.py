"""A table of cases on a graph with loops, shared among the workers and run in bulk by each one's back end."""

from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.base import Cases, CaseSolutions, Problem, Solution, share_cases
from raybp.methods.loopy.backends import Answers, CaseBackend, Rule
from raybp.methods.loopy.backends.cpu import CpuCases
from raybp.methods.sharding.shard import GraphPart, Term, whole_graph
from raybp.model.query import Query
from raybp.request.tasks import Task
from raybp.runtime.options import Options
from raybp.runtime.shard import Mailbox, Shard, Steps, command


class _CasePart(NamedTuple):
    graph: GraphPart
    maximise: bool
    device: str
    case_bytes: float  # On a GPU.


class LoopyCaseShard(Shard):
    """Holds the whole graph."""

    def __init__(self, index: int, part: _CasePart) -> None:
        super().__init__(index, part)
        self._part = part
        self._backend: CaseBackend | None = None

    def answer(
        self, mail: Mailbox, query: Query, wanted: Ints | None, cases: Cases, rule: Rule
    ) -> Steps[Answers]:
        part, backend, count = self._part.graph, self._backend or self._make_backend(), cases.size
        step, (columns, table) = backend.cases_at_once(rule), self._blank_table(query, wanted, cases)
        flags, rounds = np.zeros(count, np.bool_), np.zeros(count, np.int32)
        found = Answers(table, np.zeros(count), flags, rounds, np.zeros(count))
        shared = _largest_finite(query.log_weights)
        for first in range(0, count, step):
            if mail.interrupted:
                break
            rows = slice(first, first + step)
            some, own = cases.take(rows), Answers._make(array[rows] for array in found)
            largest = shared + _largest_finite(some.log_weights)
            log_bound = backend.layout.log_bound + largest * part.state_count + 1.0
            for work in backend.answer(query, _terms_of(part, some), log_bound, columns, rule, own):
                yield work
                if mail.interrupted:
                    return found
            updates = int(own.rounds.sum()) * backend.layout.message_count
            mail.status.updates, mail.status.work = mail.status.updates + updates, first + some.size
            yield float(updates)
        found.log_z[:] += query.log_constant
        return found

    def _blank_table(
        self, query: Query, wanted: Ints | None, cases: Cases
    ) -> tuple[Longs | slice, np.ndarray]:
        """Return the `columns` and the table that a back end takes."""
        part = self._part.graph
        if self._part.maximise:
            known = np.full((cases.size, part.cardinalities.size), -1, np.int32)
            known[:, query.fixed], known[:, cases.variables] = query.states, cases.states
            return slice(None), known
        assert wanted is not None
        states, is_whole = part.states_of(wanted), np.array_equal(wanted, part.variable_ids)
        return slice(None) if is_whole else states, np.empty((cases.size, states.size))

    def _make_backend(self) -> CaseBackend:
        if self._part.device == "cuda":
            from raybp.methods.loopy.backends.cuda.cases import CudaCases

            self._backend = CudaCases(self._part.graph, self._part.maximise, self._part.case_bytes)
        else:
            self._backend = CpuCases(self._part.graph)
        return self._backend


def _largest_finite(logs: Floats) -> float:
    return max(logs.max(initial=0.0), -logs.min(where=logs > -np.inf, initial=0.0))


def _terms_of(part: GraphPart, cases: Cases) -> list[Term]:
    is_whole = cases.weighted.size == part.cardinalities.size
    weights = Term(slice(None) if is_whole else part.states_of(cases.weighted), cases.log_weights)
    return [term for term in (weights, part.observing(cases.variables, cases.states)) if term.values.size]


def _is_final(options: Options) -> bool:
    """Whether a run of its own would never change its schedule or its damping."""
    return not options.tolerance or (options.schedule is not None and not options.damping)


def rounds_in_bulk(options: Options) -> int:
    return options.max_rounds if _is_final(options) else min(options.max_rounds, tuning.MOST_ROUNDS_IN_BULK)


def solve_cases(problem: Problem, cases: Cases, threads: int, gpu_bytes: float = 0.0) -> CaseSolutions:
    """Share the cases among the workers. Those that do not converge soon are handed back."""
    run, options, wanted = problem.run, problem.options, problem.request.ids
    maximise = problem.task is Task.MAP
    rule = Rule(float(options.damping or 0), float(options.tolerance), rounds_in_bulk(options))

    def parts() -> list[_CasePart]:
        graph = whole_graph(problem.model, threads)
        return [_CasePart(graph, maximise, options.device, gpu_bytes)] * run.shards.workers

    run.load((problem.model, maximise), LoopyCaseShard, parts)
    results = share_cases(
        run, "bp", cases, lambda share: command(LoopyCaseShard.answer, problem.query, wanted, share, rule)
    )
    found = results[0] if len(results) == 1 else Answers(*map(np.concatenate, zip(*results, strict=True)))
    unanswered = np.isnan(found.log_z)
    final = _is_final(options) & ~unanswered
    unconverged = unanswered | (~found.converged & (found.log_z > -np.inf))
    table = found.table[:, wanted] if maximise and wanted is not None else found.table
    stats = run.stats(
        "bp",
        "synchronous",
        damping=rule.damping,
        rounds=int(found.rounds.max()),
        residual=float(found.residuals.max(initial=0.0, where=final | ~unconverged)),
        diagnosis=None if options.tolerance else "stopped",
    )
    weakest = Solution(0.0, stats, converged=not unconverged.any(), origin="loopy propagation")
    return CaseSolutions(found.log_z, table, unconverged, weakest, final)
