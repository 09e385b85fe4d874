"""Tables of cases: read in chunks, answered within one call's limits, and joined."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Ints
from raybp.errors import InputError, RunError, UnknownNameError
from raybp.limits import check_limits, limited
from raybp.methods.base import Cases
from raybp.methods.cases import solve_cases
from raybp.model.base import as_name_list
from raybp.request.likelihoods import CaseLikelihoods
from raybp.request.resolve import Conditions, resolve
from raybp.request.tasks import Request, Task
from raybp.results import BatchMarginals
from raybp.results.base import joint_claims
from raybp.runtime.run import Run
from raybp.solver import Solver

if TYPE_CHECKING:
    from raybp.formats.cases import CaseChunk


class Batch(NamedTuple):
    """The arguments of `Engine.batch_marginals`."""

    cases: Any
    variables: Any
    likelihoods: Any
    keep: Any
    missing: Any
    conditions: Conditions


def whole(solver: Solver, batch: Batch) -> BatchMarginals:
    """Return the answers to all cases, which are read and checked first."""
    chunks = list(stream(solver, batch, at_once=True))
    return replace(
        chunks[-1],
        table=np.concatenate([chunk.table for chunk in chunks]) if chunks[1:] else chunks[0].table,
        log_z=np.concatenate([chunk.log_z for chunk in chunks]),
        errors=list(chain.from_iterable(chunk.errors for chunk in chunks)),
        kept={name: list(chain.from_iterable(each.kept[name] for each in chunks)) for name in chunks[0].kept},
        index=batch.cases.index if hasattr(batch.cases, "itertuples") else None,
        **joint_claims(chunks),
    )


def stream(solver: Solver, batch: Batch, at_once: bool = False) -> Iterator[BatchMarginals]:
    """Yield the answers chunk by chunk, all within one time limit."""
    source, model = solver.source, solver.source.in_memory("A table of cases")
    if batch.cases is None and batch.likelihoods is None:
        raise InputError("Give cases, likelihoods or both.")
    with solver.turn(), solver.running() as run:
        query, asked = resolve(source, **batch.conditions), source.sorted_ids(batch.variables)
        likelihoods = CaseLikelihoods(source, batch.likelihoods)
    ids = np.arange(model.variable_count, dtype=np.int32) if asked is None else asked
    width, done = int(model.cardinalities[ids].sum()), 0
    with closing(_chunks(solver, run, batch, asked, width, likelihoods)) as reader:
        ahead = deque(
            islice(reader, None if at_once else tuning.CHUNKS_READ_AHEAD if run.options.timed else 1)
        )
        if at_once:
            _check_whole_table(run, list(chain.from_iterable(each.errors for each in ahead)), width)
        while ahead:
            # The time left must do for all the cases that are known of.
            count = max(sum(len(each.errors) for each in ahead), (likelihoods.count or 0) - done)
            chunk = ahead.popleft()
            size = len(chunk.errors)
            if solver.source is not source:
                raise RunError("The engine's model was replaced while it was streaming cases.")
            run.check_time("all cases were answered")
            with (
                solver.turn(),
                solver.running(run),
                run.one_of(max(count, 1) / max(size, 1), 1),
                solver.posing(run, Request(Task.MARGINALS, query, ids)) as problem,
            ):
                log_weights = likelihoods.logs(done, done := done + size)
                found = solve_cases(
                    problem, Cases(chunk.variables, chunk.states, likelihoods.ids, log_weights)
                )
            errors = chunk.errors
            if any(errors):
                unread = np.array([error is not None for error in errors])
                found.log_z[unread], found.table[unread], found.unconverged[unread] = -np.inf, 0.0, False
            for case in np.flatnonzero(found.log_z == -np.inf).tolist():
                errors[case] = errors[case] or "Impossible: the evidence has probability zero."
            for case in np.flatnonzero(found.unconverged).tolist():
                errors[case] = "Propagation did not converge."
            claims = solver.claims(run, replace(found.weakest, converged=not found.unconverged.any()))
            yield BatchMarginals(
                ids=ids, table=found.table, log_z=found.log_z, errors=errors, kept=chunk.kept, **claims
            )
            ahead.extend(islice(reader, 1))


def _chunks(
    solver: Solver,
    run: Run,
    batch: Batch,
    asked: Ints | None,
    width: int,
    likelihoods: CaseLikelihoods,
) -> Generator["CaseChunk", None, None]:
    """Yield the cases, at least one chunk of them. `width` is the cells in the answer to each."""
    from raybp.formats.cases import CaseChunk, open_cases

    def size(columns: int) -> int:
        cells = min(tuning.CELLS_PER_CHUNK, run.shards.memory_limit // tuning.BYTES_PER_CASE_CELL)
        return min(tuning.CASES_PER_CHUNK, cells // (columns + width + likelihoods.width + 1) + 1)

    model, expected, count = solver.source.model, likelihoods.count, 0
    keep = as_name_list(batch.keep, model.names)
    if batch.cases is None:
        if keep:
            raise InputError("keep names columns of cases, but only likelihoods were given.")
        assert expected is not None
        for first in range(0, expected or 1, size(0)):
            rows = min(size(0), expected - first)
            yield CaseChunk(NO_IDS, np.empty((rows, 0), np.int32), [None] * rows, {})
        return
    with open_cases(
        model, batch.cases, keep, asked, batch.conditions.get("encoding"), batch.missing
    ) as table:
        for chunk in table.chunks(size(table.width)):
            run.check_time("all cases were read")
            count += len(chunk.errors)
            if expected is not None and count > expected:
                raise InputError(f"There are likelihoods for {expected:,} cases, but the table has more.")
            yield chunk
    if expected is not None and count < expected:
        raise InputError(f"There are likelihoods for {expected:,} cases, but the table has {count:,}.")


def _check_whole_table(run: Run, errors: list[str | None], width: int) -> None:
    """Refuse a table of cases with a cell that names no state, or whose answers would not fit."""
    if any(errors):
        raise UnknownNameError(next(filter(None, errors)))
    with limited(run.limits):  # The answers are held twice while their chunks are joined.
        remedy = "Use stream_marginals, or ask about fewer variables."
        check_limits(f"Answering {len(errors):,} cases at once", 16 * width * len(errors), remedy=remedy)
