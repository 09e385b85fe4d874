"""Between the engine's signatures and the methods: tasks go down, and results with their claims come back."""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp.arrays import Ints
from raybp.errors import ApproximationWarning, ImpossibleEvidenceError, InputError, UnknownNameError, suggest
from raybp.methods.junction_tree.plan import NO_TREE, refusal
from raybp.methods.solver import Solver
from raybp.methods.tasks import Answer, Task
from raybp.model import FrozenModel, Name
from raybp.model.base import MAX_ARITY, as_name_list
from raybp.model.query import Query, resolve
from raybp.results import Assignment, BatchMarginals, Effect, Joint, JunctionTree, Marginals, Plan
from raybp.results.base import ids_of
from raybp.results.effect import ByTreatment
from raybp.results.stats import Stats
from raybp.runtime.options import Options
from raybp.runtime.run import Run, Session
from raybp.runtime.runner import Placement

_ADVICE = {
    "oscillating": "the messages oscillate. Try more damping, or the residual schedule",
    "slow": "the messages are still drifting. Allow more rounds or time",
    "stalled": "the schedule leaves out messages that would still move",
    "stopped": "the run was stopped first",
}


def sorted_ids(model: FrozenModel, variables: Any) -> Ints | None:
    return None if variables is None else np.unique(ids_of(model, variables)).astype(np.int32)


def distinct_ids(model: FrozenModel, variables: Any) -> Ints:
    ids = ids_of(
        model, variables if isinstance(variables, np.ndarray) else as_name_list(variables, model.names)
    ).ravel()
    if not 0 < ids.size <= MAX_ARITY or np.unique(ids).size < ids.size:
        raise InputError(f"A joint needs from 1 to {MAX_ARITY} variables, each named once.")
    return ids


def factor_ids(model: FrozenModel, factors: Any) -> dict[Name, int]:
    """Return ids by name. A factor whose name is missing or shared goes by its id."""
    if model.table_of is not None:
        children = range(model.variable_count) if factors is None else ids_of(model, factors).ravel().tolist()
        return {model.names.variable(child): int(model.table_of[child]) for child in children}
    named: dict[Name, int] = {}
    for factor, name in model.factor_names.items():
        named[name] = -1 if name in named else factor
    names = {factor: name for name, factor in named.items() if factor >= 0}
    if factors is None:
        return {names.get(factor, factor): factor for factor in range(model.factor_count)}
    found = {}
    for wanted in as_name_list(factors):
        text = str(wanted)
        found[wanted] = named.get(text, int(text) if text.isdecimal() and len(text) < 19 else -1)
        if not 0 <= found[wanted] < model.factor_count:
            hint = (
                suggest(wanted, names.values())
                if names
                else f"They are numbered 0 to {model.factor_count - 1}."
            )
            raise UnknownNameError(f"There is no single factor {wanted!r}. {hint}")
    return found


def best_task(model: FrozenModel, query: Query, ids: Ints | None) -> Task:
    """Marginal MAP with nothing left to sum over is plain MAP."""
    if ids is None or np.isin(np.flatnonzero(model.cardinalities > 1), np.union1d(ids, query.fixed)).all():
        return Task("map")
    return Task("marginal_map", ids)


def named_task(model: FrozenModel, query: Query, name: str, variables: Any) -> Task:
    if name == "joint":
        return Task("joint", distinct_ids(model, () if variables is None else variables))
    ids = sorted_ids(model, variables)
    tasks = {"marginals": Task("marginals", ids), "map": best_task(model, query, ids), "logz": Task("log_z")}
    if name not in tasks:
        raise UnknownNameError(f"There is no task {name!r}. {suggest(name, [*tasks, 'joint'])}")
    return tasks[name]


def combined_stats(all_stats: list[Stats]) -> Stats:
    """Sum the counts of several runs. The rest is that of the first which did not converge, or of the last."""
    base = next((stats for stats in all_stats if stats.diagnosis), all_stats[-1])
    totals: dict[str, Any] = {
        name: sum(getattr(stats, name) for stats in all_stats)
        for name in ("updates", "seconds", "bytes", "recoveries")
    }
    return replace(base, **totals)


def combined_claims(results: list[Any]) -> dict[str, Any]:
    return {
        "exact": all(each.exact for each in results),
        "converged": all(each.converged for each in results),
        "stats": combined_stats([each.stats for each in results]),
        "note": next(
            (each.note for each in sorted(results, key=lambda each: each.converged) if each.note), None
        ),
        "trace": results[-1].trace,
        "model": results[-1].model,
    }


def join_batches(chunks: list[BatchMarginals], index: Any) -> BatchMarginals:
    return BatchMarginals(
        ids=chunks[0].ids,
        table=np.concatenate([chunk.table for chunk in chunks]),
        log_z=np.concatenate([chunk.log_z for chunk in chunks]),
        errors=[error for chunk in chunks for error in chunk.errors],
        kept={name: [cell for chunk in chunks for cell in chunk.kept[name]] for name in chunks[0].kept},
        index=index,
        **combined_claims(chunks),
    )


class _LogZLater:
    """Finds log Z on the engine's shards while it has them, and in this process after that."""

    def __init__(self, answerer: "Answerer", query: Query) -> None:
        self._answerer: Any = weakref.ref(answerer)
        self._kind, self._model, self._query = type(answerer), answerer.model, query
        self._options = replace(
            answerer.options,
            actor_per_node=False,
            trace=None,
            callback=None,
            warm_start=False,
            checkpoint=None,
        )
        self._value: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_answerer": None}

    def __call__(self) -> float:
        if self._value is None:
            answerer = self._answerer and self._answerer()
            if answerer is None or not answerer.holds_shards:
                answerer = self._kind(self._model, self._options, None)
            self._value = answerer.answer(self._query, Task("log_z"))[0].log_total
        return self._value


class Answerer:
    def __init__(self, model: FrozenModel, options: Options, placement: Placement | None) -> None:
        self.model, self.options = model, options
        self._session = Session(model, options, placement)
        self._solver = Solver(self._session)
        self._lock = threading.Lock()  # Shards serve one query at a time.
        self._holder: int | None = None

    @property
    def holds_shards(self) -> bool:
        return self._session.runner.holds_shards

    def close(self) -> None:
        self._session.close()

    def answer(self, query: Query, task: Task) -> tuple[Answer, dict[str, Any]]:
        """Return the answer, and the fields that every result has."""
        with self._running() as run:
            answer, obstacle = run.attempt(lambda: self._solver.solve(run, query, task))
        return answer, self._claims(
            run, answer.exact, answer.converged, answer.stats, obstacle, answer.outlook
        )

    def marginals(self, query: Query, ids: Ints | None) -> Marginals:
        answer, claims = self.answer(query, Task("marginals", ids))
        assert answer.probabilities is not None
        return Marginals(
            log_z=answer.log_total,
            log_z_upper_bound=answer.bound,
            ids=ids,
            flat=answer.probabilities,
            **claims,
        )

    def assignments(self, query: Query, task: Task, ids: Ints | None) -> list[Assignment]:
        """Score each assignment on the model itself, not by the messages that found it."""
        answer, claims = self.answer(query, task)
        assert answer.states is not None
        later = _LogZLater(self, query)
        scored = task.kind == "marginal_map" or (answer.stats.method == "bp" and not answer.exact)
        scores = [answer.log_total if scored else query.log_score(self.model, row) for row in answer.states]
        return [
            Assignment(
                log_score=score,
                optimal=answer.exact,
                upper_bound=score
                if answer.exact
                else None
                if answer.bound is None
                else max(answer.bound, score),
                ids=ids,
                chosen=row,
                find_log_z=later,
                **claims,
            )
            for score, row in sorted(zip(scores, answer.states, strict=True), key=lambda pair: -pair[0])
        ]

    def joints(self, query: Query, task: Task) -> tuple[list[Joint], dict[str, Any]]:
        answer, claims = self.answer(query, task)
        fields: dict[str, Any] = claims | {"log_z": answer.log_total}
        return [Joint(ids=ids, table=table, **fields) for ids, table in answer.tables], fields

    def effect(self, query: Query, treatment: int, outcome: int) -> Effect:
        model, name = self.model, self.model.names.variable
        if treatment == outcome:
            raise InputError("The treatment and the outcome must be different variables.")
        if treatment in query.fixed:
            raise InputError(f"The treatment {name(treatment)} cannot also be in the evidence or in do.")
        intervention = resolve(model, do={name(treatment): model.states(treatment)[0]})
        doing = replace(
            query,
            intervened=np.union1d(query.intervened, intervention.intervened),
            masked=np.union1d(query.masked, intervention.masked),
        )
        results: list[Marginals] = []

        def outcomes(base: Query) -> ByTreatment:
            table: ByTreatment = dict.fromkeys(model.states(treatment))
            for state, label in enumerate(table):
                try:
                    results.append(
                        self.marginals(
                            base.with_fixed(np.array([treatment]), np.array([state])),
                            np.array([outcome], np.int32),
                        )
                    )
                except ImpossibleEvidenceError:
                    continue
                table[label] = dict(results[-1][name(outcome)])
            return table

        seen = outcomes(query)
        if not results:
            raise query.impossible(model)
        done = outcomes(doing)
        return Effect(
            treatment=name(treatment),
            outcome=name(outcome),
            seeing=seen,
            doing=done,
            **combined_claims(results),
        )

    def batches(
        self, query: Query, cases: Any, ids: Ints | None, keep: Any, strict: bool
    ) -> Iterator[BatchMarginals]:
        from raybp.formats.cases import open_cases
        from raybp.methods.batch import solve_cases

        model = self.model
        wanted = np.arange(model.variable_count, dtype=np.int32) if ids is None else ids
        width = int(model.cardinalities[wanted].sum())
        with open_cases(model, cases, as_name_list(keep), width, asked=ids) as chunks:
            for chunk in chunks:
                errors = list(chunk.errors)
                if strict and any(errors):
                    raise UnknownNameError(next(error for error in errors if error))
                with self._running() as run:
                    answers = run.attempt(
                        partial(solve_cases, self._solver, run, query, chunk.variables, chunk.states, wanted)
                    )
                unread = np.array([error is not None for error in errors], np.bool_)
                answers.log_z[unread], answers.table[unread], answers.unconverged[unread] = (
                    -np.inf,
                    0.0,
                    False,
                )
                for case in np.flatnonzero(answers.log_z == -np.inf).tolist():
                    errors[case] = errors[case] or "Impossible: the evidence has probability zero."
                for case in np.flatnonzero(answers.unconverged).tolist():
                    errors[case] = "Propagation did not converge."
                claims = self._claims(
                    run, answers.exact, not answers.unconverged.any(), answers.stats, answers.obstacle
                )
                yield BatchMarginals(
                    ids=wanted,
                    table=answers.table,
                    log_z=answers.log_z,
                    errors=errors,
                    kept=chunk.kept,
                    **claims,
                )

    def plan(self, query: Query, task: Task) -> Plan:
        choices = [self._solver.choose(query, part) for part in self._solver.split(task)]
        choice = max(choices, key=lambda each: each.tree.memory if each.tree else np.inf)
        tree, limit = choice.tree, self._session.memory_limit
        fields: dict[str, Any] = {"width": None, "nodes": None, "entries": None}
        if tree is not None:
            width = max(int(np.diff(tree.layout.scope_starts).max()) - 1, 0)
            fields = {
                "width": width,
                "nodes": tree.layout.node_count,
                "entries": float(tree.layout.node_sizes.sum()),
            }
        note = choice.obstacle
        if choice.method == "join-graph" and choice.hard is not None:
            memory, work = self._solver.least_needs(task, choice.hard)
            fields |= {"method": "join-graph", "fits": memory <= limit, "memory": memory, "work": work}
            fields |= {"seconds": None, "shards": self._session.workers}
            note = (
                f"{note or ''} Memory and work are those of the start: they grow within the limits.".strip()
            )
        elif choice.method == "bp":
            loopy = self._solver.loopy
            fields |= {
                "method": "bp",
                "fits": loopy.memory <= limit,
                "memory": loopy.memory,
                "work": loopy.work,
            }
            fields |= {"seconds": None, "shards": loopy.shards}
        elif tree is None:
            raise refusal(NO_TREE, task)
        else:
            trees = [each.tree for each in choices if each.tree]
            fields |= {
                "method": tree.method,
                "fits": choice.obstacle is None,
                "memory": tree.memory,
                "shards": tree.shards * tree.copies,
                "slices": tree.slices,
            }
            fields |= {
                "work": sum(each.work for each in trees),
                "seconds": sum(each.seconds for each in trees),
            }
        counts: dict[str, Any] = {"variables": self.model.variable_count, "factors": self.model.factor_count}
        return Plan(exact=choice.method == "exact", memory_limit=limit, note=note, **counts, **fields)

    def junction_tree(self) -> JunctionTree:
        layout = self._solver.planner.full_tree
        if layout is None:
            raise refusal(NO_TREE, Task("marginals"))

        def names(ids: Ints) -> tuple[Name, ...]:
            return tuple(map(self.model.names.variable, ids.tolist()))

        children = np.flatnonzero(layout.parents >= 0).tolist()
        return JunctionTree(
            [names(layout.scope(node)) for node in range(layout.node_count)],
            [(child, int(layout.parents[child])) for child in children],
            [names(layout.separator(child)) for child in children],
            layout.factor_nodes.tolist(),
            layout.node_sizes.tolist(),
        )

    @contextmanager
    def _running(self) -> Iterator[Run]:
        if self._holder == threading.get_ident():
            raise InputError("A callback cannot query the engine that is calling it. Use a second engine.")
        with self._lock:
            self._holder = threading.get_ident()
            try:
                yield Run(self._session)
            finally:
                self._holder = None

    def _claims(
        self,
        run: Run,
        exact: bool,
        converged: bool,
        stats: Stats,
        obstacle: str | None,
        outlook: str | None = None,
    ) -> dict[str, Any]:
        notes = []
        if obstacle and not exact:
            notes.append(f"This answer is approximate, from {_source(stats)}. {obstacle}")
        if not converged and self.options.tolerance:
            progress = f"after {stats.rounds:,} rounds (residual {stats.residual:.2g})"
            notes.append(f"Propagation did not converge {progress}: {_ADVICE[stats.diagnosis or 'stopped']}.")
        warns = notes and not run.stopped
        note = " ".join([*notes, outlook] if outlook and not exact else notes) or None
        if note and warns:
            warnings.warn(note, ApproximationWarning, stacklevel=_frames_inside_raybp())
        return {
            "exact": exact,
            "converged": converged,
            "stats": stats,
            "trace": run.trace,
            "note": note,
            "model": self.model,
        }


def _source(stats: Stats) -> str:
    if stats.schedule == "trw-s":
        return "dual message passing and local search"
    if stats.schedule == "sampled-slices":
        return "a sample of exact slices"
    return "propagation on a join graph" if stats.method == "join-graph" else "loopy propagation"


def _frames_inside_raybp() -> int:
    """Return the stack level of the user's own call."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("raybp."):
        frame, level = frame.f_back, level + 1
    return level
