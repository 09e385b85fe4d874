"""Tables of cases: read in chunks, answered within one call's limits, and joined."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Floats, Ints, log, starts_of
from raybp.errors import InputError, RunError, UnknownNameError, suggest
from raybp.limits import check_limits, limited
from raybp.methods.base import Cases, CaseSolutions, answer_width
from raybp.methods.cases import solve_cases
from raybp.model import FrozenModel, Name
from raybp.model.base import as_name_list
from raybp.model.query import Query
from raybp.request.likelihoods import CaseLikelihoods
from raybp.request.resolve import Conditions, resolve
from raybp.request.source import Source
from raybp.request.tasks import Request, Task
from raybp.results import BatchAssignments, BatchJoint, BatchMarginals, FilledTable, Score
from raybp.runtime.run import Run
from raybp.solver import Deferred, Solver

if TYPE_CHECKING:
    from raybp.formats.cases import CaseChunk, CaseReader

# The result of each task, and the call that streams it.
_RESULTS: dict[Task, tuple[Any, str]] = {
    Task.MARGINALS: (BatchMarginals, "stream_marginals"),
    Task.JOINT: (BatchJoint, "stream_joint"),
    Task.MAP: (BatchAssignments, "stream_most_probable"),
}


class Batch(NamedTuple):
    """The arguments of a query on cases."""

    task: Task
    cases: Any
    variables: Any
    fill: bool
    conditions: dict[str, Any]
    likelihoods: Any = None
    keep: Any = ()
    missing: Any = ()

    @classmethod
    def of(
        cls, task: Task, cases: Any, variables: Any, options: Mapping[str, Any], fill: bool = False
    ) -> "Batch":
        known = [*cls._field_defaults, *Conditions.__annotations__]
        for name in options.keys() - known:
            raise TypeError(f"A query has no argument {name!r}. {suggest(name, known)}")
        conditions = dict(options)
        own = {name: conditions.pop(name) for name in cls._field_defaults if name in options}
        return cls(task, cases, variables, fill, conditions, **own)


def whole(solver: Solver, batch: Batch) -> Any:
    """Return the answers to all cases, which are read and checked first."""
    chunks = list(stream(solver, batch, at_once=True))
    index = batch.cases.index if hasattr(batch.cases, "itertuples") else None
    return replace(chunks[0].joined(chunks), index=index)


def stream(solver: Solver, batch: Batch, at_once: bool = False) -> Iterator[Any]:
    """Yield the answers chunk by chunk, all within one time limit."""
    source, model = solver.source, solver.source.in_memory("A table of cases")
    if batch.cases is None and batch.likelihoods is None:
        raise InputError("Give cases, likelihoods or both.")
    with solver.turn(), solver.running() as run:
        query, asked = resolve(source, **batch.conditions), _asked(source, batch)
        likelihoods = CaseLikelihoods(source, batch.likelihoods)
    with _opened(model, batch, asked) as table:
        keep, filled = as_name_list(batch.keep, model.names), table.keep_all() if table and batch.fill else {}
        every = np.array(list(filled.values()) if batch.fill else np.arange(model.variable_count), np.int32)
        ids = every if asked is None else asked
        width, done = answer_width(model, batch.task, ids), 0
        _check_memory(run, "Answering one case", width, "Ask about fewer variables.")
        reader = _chunks(run, table, width, likelihoods)
        ahead = deque(
            islice(reader, None if at_once else tuning.CHUNKS_READ_AHEAD if run.options.timed else 1)
        )
        if at_once:
            _check_whole_table(run, batch, list(chain.from_iterable(each.errors for each in ahead)), width)
        needs_log_z = batch.task is Task.MAP or not at_once  # A stream is mostly written out, log Z and all.

        def ask(task: Task, wanted: Ints | None, parts: int) -> CaseSolutions:
            """Answer the current chunk in its share of the time, as one of so many queries that it still needs."""
            with (
                solver.turn(),
                solver.running(run),
                run.one_of(max(count, 1) / max(size, 1) * parts, 1),
                solver.posing(run, Request(task, query, wanted, needs_log_z=needs_log_z)) as problem,
            ):
                return solve_cases(problem, cases)

        while ahead:
            # The time left must do for all the cases that are known of.
            count = max(sum(len(each.errors) for each in ahead), (likelihoods.count or 0) - done)
            chunk = ahead.popleft()
            size = len(chunk.errors)
            if solver.source is not source:
                raise RunError("The engine's model was replaced while it was streaming cases.")
            run.check_time("all cases were answered")
            cases = Cases(
                chunk.variables, chunk.states, likelihoods.ids, likelihoods.logs(done, done := done + size)
            )
            found, marginals = _ANSWERS[batch.task](model, ask, ids, list(chunk.truth))
            _mark_failures(found, chunk.errors, -1 if batch.task is Task.MAP else 0)
            fields = solver.claims(run, replace(found.weakest, converged=not found.unconverged.any()))
            fields |= {"ids": ids, "table": found.table, "known_totals": found.log_z, "errors": chunk.errors}
            if (later := np.flatnonzero(found.log_z == np.inf)).size:
                fields["find_totals"] = (Deferred(solver, _log_z, query, cases.take(later)),)
            if batch.fill:
                kept = {name: chunk.kept[name] for name in keep}
                yield FilledTable(kept=kept, cells=chunk.kept, variable_of=filled, **fields)
            else:
                scores = _scores(model, ids, found, marginals, chunk.truth)
                yield _RESULTS[batch.task][0](kept=chunk.kept, scores=scores, **fields)
            ahead.extend(islice(reader, 1))


def _log_z(solver: Solver, run: Run, query: Query, cases: Cases) -> Floats:
    with solver.posing(run, Request(Task.MARGINALS, query, NO_IDS)) as problem:
        found = solve_cases(problem, cases)
    solver.claims(run, found.weakest)  # Warns, should too little memory be left for an exact answer.
    return found.log_z


def _asked(source: Source, batch: Batch) -> Ints | None:
    if batch.task is Task.JOINT:
        return source.joint_ids(() if batch.variables is None else batch.variables)
    if batch.task is Task.MARGINALS or batch.variables is None:
        return source.sorted_ids(batch.variables)
    return np.array(list(dict.fromkeys(source.find(batch.variables).ids.ravel().tolist())), np.int32)


def _opened(
    model: FrozenModel, batch: Batch, asked: Ints | None
) -> AbstractContextManager["CaseReader | None"]:
    from raybp.formats.cases import open_cases

    keep, encoding = as_name_list(batch.keep, model.names), batch.conditions.get("encoding")
    if batch.cases is not None:
        return open_cases(model, batch.cases, keep, None if batch.fill else asked, encoding, batch.missing)
    if keep or batch.fill:
        raise InputError(
            f"{'keep names' if keep else 'fill fills'} columns of cases, but only likelihoods were given."
        )
    return nullcontext()


def _chunks(
    run: Run, table: "CaseReader | None", width: int, likelihoods: CaseLikelihoods
) -> Iterator["CaseChunk"]:
    """Yield the cases, at least one chunk of them. `width` is the cells in the answer to each."""
    from raybp.formats.cases import CaseChunk

    cells = min(tuning.CELLS_PER_CHUNK, run.shards.memory_limit // tuning.BYTES_PER_CASE_CELL)
    columns, expected, count = (table.width if table else 0) + width + likelihoods.width, likelihoods.count, 0
    size = min(tuning.CASES_PER_CHUNK, cells // (columns + 1) + 1)
    if table is None:
        assert expected is not None
        for first in range(0, expected or 1, size):
            rows = min(size, expected - first)
            yield CaseChunk(NO_IDS, np.empty((rows, 0), np.int32), [None] * rows, {})
        return
    for chunk in table.chunks(size):
        run.check_time("all cases were read")
        count += len(chunk.errors)
        if expected is not None and count > expected:
            raise InputError(f"There are likelihoods for {expected:,} cases, but the table has more.")
        yield chunk
    if expected is not None and count < expected:
        raise InputError(f"There are likelihoods for {expected:,} cases, but the table has {count:,}.")


def _check_whole_table(run: Run, batch: Batch, errors: list[str | None], width: int) -> None:
    """Refuse a table of cases with a cell that names no state, or whose answers would not fit."""
    if any(errors):
        raise UnknownNameError(next(filter(None, errors)))
    remedy = f"Use {_RESULTS[batch.task][1]}, or ask about fewer variables."
    _check_memory(run, f"Answering {len(errors):,} cases at once", width * len(errors), remedy)


def _check_memory(run: Run, what: str, cells: int, remedy: str) -> None:
    with limited(run.limits):  # The answers are held twice while they are joined.
        check_limits(what, 16.0 * cells, remedy=remedy)


# Each of these returns a chunk's answers, and the marginals of the variables that are to be `scored`.
_Ask = Callable[[Task, Ints | None, int], CaseSolutions]
_Answer = tuple[CaseSolutions, dict[int, Floats]]


def _marginals(model: FrozenModel, ask: _Ask, ids: Ints, scored: list[int]) -> _Answer:
    found, starts = ask(Task.MARGINALS, ids, 1), starts_of(model.cardinalities[ids])
    places = np.searchsorted(ids, scored).tolist()
    return found, {
        v: found.table[:, starts[at] : starts[at + 1]] for v, at in zip(scored, places, strict=True)
    }


def _joint(model: FrozenModel, ask: _Ask, ids: Ints, scored: list[int]) -> _Answer:
    found = ask(Task.JOINT, ids, 1)
    joint = found.table.reshape(-1, *model.cardinalities[ids].tolist())
    return found, {v: joint.sum(axis=tuple(1 + np.flatnonzero(ids != v))) for v in scored}


def _best(model: FrozenModel, ask: _Ask, ids: Ints, scored: list[int]) -> _Answer:
    if ids.size == 1:  # The mode of its marginal, which every method can find.
        found, marginals = _marginals(model, ask, ids, scored)
        states = found.table.argmax(axis=1).astype(np.int32)[:, None]
        return found._replace(table=states, log_z=found.log_z + log(found.table.max(axis=1))), marginals
    ordered, is_all = np.sort(ids), ids.size == model.variable_count
    found = ask(Task.MAP if is_all else Task.MARGINAL_MAP, None if is_all else ordered, 1 + bool(scored))
    found = found._replace(table=found.table.astype(np.int32).take(np.searchsorted(ordered, ids), axis=1))
    if not scored:
        return found, {}
    more, marginals = _marginals(model, ask, np.array(sorted(scored), np.int32), scored)
    found.unconverged[:] |= more.unconverged
    return found._replace(weakest=min(found.weakest, more.weakest, key=lambda each: each.exact)), marginals


_ANSWERS = {Task.MARGINALS: _marginals, Task.JOINT: _joint, Task.MAP: _best}


def _mark_failures(found: CaseSolutions, errors: list[str | None], blank: int) -> None:
    """Give each case that has no answer a reason and a `blank` row, and note those that did not converge."""
    if any(errors):
        unread = np.array([error is not None for error in errors])
        found.log_z[unread], found.unconverged[unread] = -np.inf, False
    failed = np.flatnonzero(found.log_z == -np.inf)
    found.table[failed] = blank
    for case in failed.tolist():
        errors[case] = errors[case] or "Impossible: the evidence has probability zero."
    for case in np.flatnonzero(found.unconverged).tolist():
        errors[case] = "Propagation did not converge."


def _scores(
    model: FrozenModel,
    ids: Ints,
    found: CaseSolutions,
    marginals: dict[int, Floats],
    truth: Mapping[int, Ints],
) -> dict[Name, Score]:
    """The prediction is the best assignment's state, if there is one, and otherwise the marginal's mode."""
    scores, are_states = {}, found.table.dtype.kind == "i"
    for variable, states in truth.items():
        own = marginals[variable]
        predicted = found.table[:, ids.tolist().index(variable)] if are_states else own.argmax(axis=1)
        counted = np.where((found.log_z > -np.inf) & own.any(axis=1), states, -1)
        scores[model.names.variable(variable)] = Score.of(counted, predicted, own)
    return scores
