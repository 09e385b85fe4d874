"""A table of cases on a small graph with loops. Each thread runs whole cases, which need no driver between rounds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints
from raybp.methods.base import Cases, CaseSolutions, Problem, Solution, share_cases
from raybp.methods.loopy.backends.cpu import CpuBackend
from raybp.methods.loopy.kernels.cases import Batch
from raybp.methods.sharding.shard import GraphPart, whole_graph
from raybp.model.query import Query
from raybp.runtime.options import Options
from raybp.runtime.shard import Mailbox, Shard, Steps, command
from raybp.runtime.threads import on_threads


class _Answers(NamedTuple):
    """A row for each case."""

    table: Floats
    log_z: Floats
    converged: Flags
    rounds: Ints
    residuals: Floats


class LoopyCaseShard(Shard):
    """Holds the whole graph, with a back end for each thread."""

    def __init__(self, index: int, part: GraphPart) -> None:
        super().__init__(index, part)
        self._part = part
        self._backends = [CpuBackend(replace(part, threads=1), False) for _ in range(part.threads)]

    def answer(
        self, mail: Mailbox, query: Query, wanted: Ints, cases: Cases, rule: tuple[float, float, int]
    ) -> Steps[_Answers]:
        """rule: the damping, the tolerance and the most rounds."""
        part, first_backend, count = self._part, self._backends[0], cases.size
        columns, shared = part.states_of(wanted), np.empty(part.state_count)
        log_constant = part.local_potentials(query, shared) + query.log_constant
        flags, rounds = np.zeros(count, np.bool_), np.zeros(count, np.int32)
        found = _Answers(np.empty((count, columns.size)), np.zeros(count), flags, rounds, np.zeros(count))
        each = (first_backend.round_work + shared.size) * (rule[2] + tuning.FINISHING_PASSES)
        step = part.threads * max(
            1, int(min(tuning.LOOPY_CASE_WORK_PER_STEP / each, tuning.ENTRIES_AT_ONCE / shared.size))
        )
        is_whole = np.array_equal(wanted, part.variable_ids)
        for first in range(0, count, step):
            if mail.interrupted:
                break
            rows = slice(first, first + step)
            states = found.table[rows] if is_whole else np.empty((len(flags[rows]), shared.size))
            _write_local_potentials(part, shared, cases.take(rows), states)
            outputs = found.log_z[rows], flags[rows], rounds[rows], found.residuals[rows]
            batch = Batch(rule[0], rule[1], rule[2], np.zeros(1, np.int64), states.ravel(), *outputs)
            largest = max(states.max(), -states.min(where=states > -np.inf, initial=0.0))
            log_scale = self._run(batch, query, first_backend.log_bound + largest * shared.size + 1.0)
            found.log_z[rows] += log_scale + log_constant
            if not is_whole:
                np.take(states, columns, 1, found.table[rows], "clip")
            updates = int(rounds[rows].sum()) * first_backend.message_count
            mail.status.updates, mail.status.work = mail.status.updates + updates, first + len(states)
            yield float(updates)
        return found

    def _run(self, batch: Batch, query: Query, log_bound: float) -> float:
        return on_threads(lambda i: self._backends[i].run_cases(batch, query, log_bound), self._part.threads)[
            0
        ]


def _write_local_potentials(part: GraphPart, shared: Floats, cases: Cases, logs: Floats) -> None:
    """Write each case's log weight of each state."""
    if cases.weighted.size == part.cardinalities.size:
        np.add(cases.log_weights, shared, out=logs)
    else:
        logs[:] = shared
        logs[:, part.states_of(cases.weighted)] += cases.log_weights
    columns, sizes = part.states_of(cases.variables), part.cardinalities[cases.variables]
    observed = np.repeat(cases.states, sizes, axis=1)
    states = columns - np.repeat(part.first_states(cases.variables), sizes)
    logs[:, columns] += np.where((observed >= 0) & (observed != states), -np.inf, 0.0)


def _is_final(options: Options) -> bool:
    """Whether a run of its own would never change its schedule or its damping."""
    return not options.tolerance or (options.schedule is not None and not options.damping)


def rounds_in_bulk(options: Options) -> int:
    return options.max_rounds if _is_final(options) else min(options.max_rounds, tuning.MOST_ROUNDS_IN_BULK)


def solve_cases(problem: Problem, cases: Cases, threads: int) -> CaseSolutions:
    """Share the cases among the workers. Those that do not converge soon are handed back."""
    run, options, wanted = problem.run, problem.options, problem.request.ids
    assert wanted is not None
    rule = (float(options.damping or 0), float(options.tolerance), rounds_in_bulk(options))
    final = _is_final(options)
    run.load(
        problem.model, LoopyCaseShard, lambda: [whole_graph(problem.model, threads)] * run.shards.workers
    )
    results = share_cases(
        run, "bp", cases, lambda share: command(LoopyCaseShard.answer, problem.query, wanted, share, rule)
    )
    found = results[0] if len(results) == 1 else _Answers(*map(np.concatenate, zip(*results, strict=True)))
    unconverged = ~found.converged & (found.log_z > -np.inf)
    stats = run.stats(
        "bp",
        "synchronous",
        damping=rule[0],
        rounds=int(found.rounds.max()),
        residual=float(found.residuals.max(initial=0.0, where=final | ~unconverged)),
        diagnosis=None if options.tolerance else "stopped",
    )
    weakest = Solution(0.0, stats, converged=not unconverged.any(), origin="loopy propagation")
    return CaseSolutions(found.log_z, found.table, unconverged, weakest, final)
