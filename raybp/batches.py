"""Tables of cases: read in chunks, answered within one call's limits, and joined."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS
from raybp.errors import RunError, UnknownNameError
from raybp.limits import check_limits, limited
from raybp.methods.base import Cases
from raybp.methods.cases import solve_cases
from raybp.model.base import as_name_list
from raybp.request.resolve import Conditions, resolve
from raybp.request.tasks import Request, Task
from raybp.results import BatchMarginals
from raybp.results.base import joint_claims
from raybp.runtime.run import Run
from raybp.solver import Solver

if TYPE_CHECKING:
    from raybp.formats.cases import CaseChunk


def whole(solver: Solver, cases: Any, variables: Any, keep: Any, conditions: Conditions) -> BatchMarginals:
    """Return the answers to all cases, which are read and checked first."""
    chunks = list(stream(solver, cases, variables, keep, conditions, at_once=True))
    return replace(
        chunks[-1],
        table=np.concatenate([chunk.table for chunk in chunks]),
        log_z=np.concatenate([chunk.log_z for chunk in chunks]),
        errors=[error for chunk in chunks for error in chunk.errors],
        kept={name: [cell for chunk in chunks for cell in chunk.kept[name]] for name in chunks[0].kept},
        index=cases.index if hasattr(cases, "itertuples") else None,
        **joint_claims(chunks),
    )


def stream(
    solver: Solver, cases: Any, variables: Any, keep: Any, conditions: Conditions, at_once: bool = False
) -> Iterator[BatchMarginals]:
    """Yield the answers chunk by chunk, all within one time limit."""
    from raybp.formats.cases import open_cases

    source, model = solver.source, solver.source.in_memory("A table of cases")
    with solver.running() as run:
        query, asked = resolve(source, **conditions), source.sorted_ids(variables)
    ids = np.arange(model.variable_count, dtype=np.int32) if asked is None else asked
    width, encoding = int(model.cardinalities[ids].sum()), conditions.get("encoding")
    keep = as_name_list(keep, model.names)
    with open_cases(model, cases, keep, width, asked=asked, encoding=encoding) as reader:
        reader = _in_time(run, reader)
        at_first = tuning.CHUNKS_READ_AHEAD if run.options.timed else 1
        ahead = deque(islice(reader, None if at_once else at_first))
        if at_once:
            _check_whole_table(run, ahead, width)
        while ahead:
            # The time left must do for all the cases that have been read.
            count, chunk = sum(len(each.errors) for each in ahead), ahead.popleft()
            if solver.source is not source:
                raise RunError("The engine's model was replaced while it was streaming cases.")
            run.check_time("all cases were answered")
            share = max(count, 1) / max(len(chunk.errors), 1)
            with (
                solver.running(run),
                run.one_of(share, 1),
                solver.posing(run, Request(Task.MARGINALS, query, ids)) as problem,
            ):
                no_weights = np.empty((len(chunk.states), 0))
                found = solve_cases(problem, Cases(chunk.variables, chunk.states, NO_IDS, no_weights))
            unread = np.array([error is not None for error in chunk.errors], np.bool_)
            found.log_z[unread], found.table[unread], found.unconverged[unread] = -np.inf, 0.0, False
            errors = list(chunk.errors)
            for case in np.flatnonzero(found.log_z == -np.inf).tolist():
                errors[case] = errors[case] or "Impossible: the evidence has probability zero."
            for case in np.flatnonzero(found.unconverged).tolist():
                errors[case] = "Propagation did not converge."
            claims = solver.claims(run, replace(found.weakest, converged=not found.unconverged.any()))
            yield BatchMarginals(
                ids=ids, table=found.table, log_z=found.log_z, errors=errors, kept=chunk.kept, **claims
            )
            ahead.extend(islice(reader, 1))


def _in_time(run: Run, chunks: Iterator["CaseChunk"]) -> Iterator["CaseChunk"]:
    for chunk in chunks:
        run.check_time("all cases were read")
        yield chunk


def _check_whole_table(run: Run, chunks: Iterable["CaseChunk"], width: int) -> None:
    """Refuse a table of cases with a cell that names no state, or whose answers would not fit."""
    errors = [error for chunk in chunks for error in chunk.errors]
    if any(errors):
        raise UnknownNameError(next(filter(None, errors)))
    with limited(run.limits):  # The answers are held twice while their chunks are joined.
        remedy = "Use stream_marginals, or ask about fewer variables."
        check_limits(f"Answering {len(errors):,} cases at once", 16 * width * len(errors), remedy=remedy)
