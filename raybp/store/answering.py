"""An engine's side of a stored model: from memory if it is small, and otherwise part by part."""

import weakref
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from raybp import answering
from raybp.answering import Answerer
from raybp.arrays import Ints, take_rows
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.files.drafts import Draft
from raybp.files.paths import AnyPath
from raybp.kind_answering import KindAnswerer
from raybp.methods.tasks import Task
from raybp.model.query import Query
from raybp.results import Plan
from raybp.runtime.options import Options
from raybp.runtime.runner import Placement
from raybp.store.model import StoredModel
from raybp.store.query import resolve_stored, sorted_ids
from raybp.store.result_files import Piece, ResultFiles, encode_piece, new_result
from raybp.store.results import StoredAssignment, StoredMarginals
from raybp.store.sharding import Sharding, describe_cut, measure_cut
from raybp.store.workers import workers_on

Outcome = tuple[
    list[Piece], dict[str, Any], dict[str, Any]
]  # Files, the result's own fields, and its claims.


class StoredAnswerer:
    def __init__(self, model: StoredModel, options: Options, placement: Placement | None) -> None:
        self.model, self._placement, self._small = model, placement, model.is_small
        self.answerer: Answerer
        if self._small:
            frozen = model.freeze()
            self.answerer = (KindAnswerer if frozen.has_kinds else Answerer)(frozen, options, placement)
            return
        from raybp.store.solver import StoredSolver

        for wanted, purpose in (
            (options.method not in ("auto", "bp"), f"The method {options.method}"),
            (isinstance(options.schedule, str), f"The schedule {options.schedule}"),
            (options.order is not None, "An elimination order"),
            (options.actor_per_node, "An actor per node"),
            (options.trace not in (None, "rounds"), f"A trace of {options.trace}"),
        ):
            if wanted:
                model.in_memory(purpose)
        # On this path, sessions and results use only what a StoredModel has in common with a FrozenModel.
        self.answerer = Answerer(cast(Any, model), options, placement)
        self._solver = StoredSolver(self.answerer._session, model)
        self.answerer._solver = cast(Any, self._solver)

    def resolve(self, evidence: Any, likelihood: Any, do: Any) -> Query:
        return resolve_stored(self.model, evidence, likelihood, do)

    def by_name(self, variables: Any) -> Any:
        """In memory, an array of integers would mean positions, even where the ids are integers."""
        is_array = isinstance(variables, np.ndarray) and self.model.manifest.labels == "integer"
        return variables.astype(str) if is_array else variables

    def marginals(self, query: Query, variables: Any, output: AnyPath | None) -> StoredMarginals:
        ids = self._wanted(variables)

        def work(draft: Draft) -> Outcome:
            if not self._small:
                pieces, log_z, claims = self._in_parts(query, "marginals", ids, draft)
                return pieces, {"log_z": log_z}, claims
            found = self.answerer.marginals(query, ids)
            values = found.flat if ids is None else take_rows(found.model.state_starts, found.flat, ids)[1]
            return (
                self._from_memory(draft, ids, values),
                {"log_z": found.log_z, "log_z_upper_bound": found.log_z_upper_bound},
                answering.combined_claims([found]),
            )

        return StoredMarginals(**self._written(output, work))

    def most_probable(self, query: Query, variables: Any, output: AnyPath | None) -> StoredAssignment:
        ids = self._wanted(variables)
        if ids is not None:
            self.model.in_memory("Marginal MAP")
        find_log_z = _LogZLater(self, query)

        def work(draft: Draft) -> Outcome:
            if not self._small:
                pieces, log_score, claims = self._in_parts(query, "map", None, draft)
                return pieces, {"log_score": log_score, "optimal": False}, claims
            found = self.answerer.assignments(
                query, answering.best_task(self.answerer.model, query, ids), ids
            )[0]
            pieces = self._from_memory(draft, ids, found.chosen if ids is None else found.chosen[ids])
            return (
                pieces,
                {"log_score": found.log_score, "optimal": found.optimal, "upper_bound": found.upper_bound},
                answering.combined_claims([found]),
            )

        return StoredAssignment(find_log_z=find_log_z, **self._written(output, work))

    def plan(self, query: Query, name: str, variables: Any) -> Plan:
        """For a large store, the cut is counted from the parts."""
        if self._small:
            return self._plan_in_memory(query, name, variables)
        tasks = {"marginals": Task("marginals"), "map": Task("map"), "logz": Task("log_z")}
        if name == "joint" or (name == "map" and variables is not None):
            self.model.in_memory("A joint" if name == "joint" else "Marginal MAP")
        if name not in tasks:
            raise UnknownNameError(f"There is no task {name!r}. {suggest(name, [*tasks, 'joint'])}")
        sorted_ids(self.model, variables)
        sharding, obstacle = self._solver.sharding, self._solver.obstacle(tasks[name])
        return Plan(
            method="bp",
            exact=False,
            fits=obstacle is None,
            variables=self.model.variable_count,
            factors=self.model.factor_count,
            width=None,
            nodes=None,
            entries=None,
            memory=self._solver.memory(tasks[name]),
            memory_limit=self.answerer._session.memory_limit,
            work=float(self.model.manifest.totals.work),
            seconds=None,
            shards=sharding.count,
            note=obstacle,
            balance=sharding.balance,
            **self._cut(sharding),
        )

    def _plan_in_memory(self, query: Query, name: str, variables: Any) -> Plan:
        frozen = self.answerer.model
        plan = self.answerer.plan(query, answering.named_task(frozen, query, name, self.by_name(variables)))
        if plan.exact or plan.method != "bp" or self.answerer.options.actor_per_node:
            return plan
        from raybp.graph.partition import cut_graph

        cut = cut_graph(frozen, plan.shards, self.answerer.options.seed)
        return replace(plan, **describe_cut(frozen, cut))

    def _cut(self, sharding: Sharding) -> dict[str, Any]:
        if sharding.count == 1:
            return {"cut": 0.0, "mirrors": 0}
        model = self.model
        workers = workers_on(self._placement, model.is_in_reach)
        shards = [(model, sharding.parts_of(shard), *ends) for shard, ends in enumerate(sharding.ranges())]
        factors, cut, mirrors = np.sum(workers.map(measure_cut, shards), axis=0).tolist()
        return {"cut": cut / max(factors, 1), "mirrors": mirrors}

    def _wanted(self, variables: Any) -> Ints | None:
        ids = sorted_ids(self.model, variables)
        if ids is not None and not ids.size:
            raise InputError("The list of variables is empty. Leave it out to ask about all.")
        return ids

    def _in_parts(
        self, query: Query, kind: Any, ids: Ints | None, draft: Draft
    ) -> tuple[list[Piece], float, dict[str, Any]]:
        from raybp.store.solver import StoredAnswer, StoredTask

        answer, claims = self.answerer.answer(query, StoredTask(kind, ids, draft=draft))
        assert isinstance(answer, StoredAnswer)
        return answer.pieces, answer.log_total, claims

    def _from_memory(self, draft: Draft, ids: Ints | None, values: np.ndarray) -> list[Piece]:
        variables = self.model.all_variables()
        piece, content = encode_piece(
            variables if ids is None else variables.take(ids), values, self.model.manifest.states
        )
        return [piece.written_to(draft, content)]

    def _written(self, output: AnyPath | None, work: Callable[[Draft], Outcome]) -> dict[str, Any]:
        """Do the work into a new result, and return that result's fields."""
        with new_result(output, self.model.folder.location) as draft:
            pieces, fields, claims = work(draft)
            summary = fields | {name: claims[name] for name in ("exact", "converged", "note")}
            summary |= {"stats": asdict(claims["stats"]), "model": self.model.fingerprint}
            return fields | claims | {"stored": self.model, "files": ResultFiles(draft, pieces, summary)}


class _LogZLater:
    """Finds log Z on the engine's shards while it has them, and in this process after that."""

    def __init__(self, source: StoredAnswerer, query: Query) -> None:
        self._answerer, self._model, self._query = weakref.ref(source.answerer), source.model, query
        self._options = replace(
            source.answerer.options, actor_per_node=False, trace=None, callback=None, checkpoint=None
        )

    def __call__(self) -> float:
        answerer = self._answerer()
        if answerer is None or not answerer.holds_shards:
            answerer = StoredAnswerer(self._model, self._options, None).answerer
        return answerer.answer(self._query, Task("log_z"))[0].log_total
