"""Queries on a model with factor kinds: exact methods get it decomposed, and loopy propagation as it is."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from raybp.answering import Answerer
from raybp.arrays import Ints
from raybp.errors import ApproximationWarning, TooLargeError
from raybp.methods.junction_tree.layout import forest_layout
from raybp.methods.rewrites.kinds import expanded
from raybp.methods.tasks import Answer, Task
from raybp.model import FrozenModel
from raybp.model.query import Query
from raybp.results import BatchMarginals, JunctionTree, Plan
from raybp.runtime.options import Options
from raybp.runtime.runner import Placement
from raybp.schedules import find_schedule

_APPROXIMABLE = ("marginals", "log_z", "map", "factors")


class KindAnswerer(Answerer):
    def __init__(self, model: FrozenModel, options: Options, placement: Placement | None) -> None:
        self._on_forest = forest_layout(model) is not None
        # On a forest the solver would read kinds as tables, unless it is given a loopy schedule.
        schedule = options.loopy_schedule or (find_schedule("sequential") if self._on_forest else None)
        super().__init__(model, replace(options, method="bp", schedule=schedule, order=None), placement)
        self.options, self._placement = options, placement
        self._noisy = any(group.rule and group.rule.sums_hidden_states for group in model.groups)
        self._expansions: dict[tuple[bool, bool], Answerer] = {}

    @property
    def holds_shards(self) -> bool:
        return super().holds_shards or any(each.holds_shards for each in self._expansions.values())

    def close(self) -> None:
        super().close()
        for each in self._expansions.values():
            each.close()

    def answer(self, query: Query, task: Task) -> tuple[Answer, dict[str, Any]]:
        tables, obstacle = self._route(query, task)
        if tables is None:
            answer, claims = super().answer(query, task)
            return answer, claims | {"note": _with_obstacle(claims["note"], obstacle)}
        answer, claims = tables.answer(query, task)
        probabilities, states = answer.probabilities, answer.states
        return replace(
            answer,
            probabilities=None if probabilities is None else probabilities[: self.model.state_starts[-1]],
            states=None if states is None else states[:, : self.model.variable_count],
        ), claims | {"model": self.model}

    def batches(
        self, query: Query, cases: Any, ids: Ints | None, keep: Any, strict: bool
    ) -> Iterator[BatchMarginals]:
        wanted = np.arange(self.model.variable_count, dtype=np.int32) if ids is None else ids
        tables, obstacle = self._route(query, Task("marginals"))
        for chunk in Answerer.batches(tables or self, query, cases, wanted, keep, strict):
            yield replace(chunk, model=self.model, note=_with_obstacle(chunk.note, obstacle))

    def plan(self, query: Query, task: Task) -> Plan:
        tables, obstacle = self._route(query, task)
        plan = Answerer.plan(tables or self, query, task)
        return replace(
            plan,
            variables=self.model.variable_count,
            factors=self.model.factor_count,
            note=obstacle or plan.note,
        )

    def junction_tree(self) -> JunctionTree:
        return self._tables_for(Task("cliques")).junction_tree()

    def _tables_for(self, task: Task) -> Answerer:
        key = (self._noisy and task.kind in ("map", "k_best"), task.kind not in ("factors", "cliques"))
        if key not in self._expansions:
            model = expanded(self.model, maximise=key[0], hidden=key[1])
            self._expansions[key] = Answerer(model, self.options, self._placement)
        return self._expansions[key]

    def _route(self, query: Query, task: Task) -> tuple[Answerer | None, str | None]:
        """Return who answers from tables, or None for loopy propagation and why `auto` falls back on it."""
        given = self.options
        if given.method == "bp" and (given.loopy_schedule or not (self._on_forest or given.schedule)):
            return None, None
        may_loop = given.method in ("auto", "bp") and given.schedule is None and task.kind in _APPROXIMABLE
        try:
            tables = self._tables_for(task)
        except TooLargeError as error:
            if not may_loop:
                raise
            return None, str(error)
        choice, searches = tables._solver.first_choice(query, task)
        if may_loop and choice.method == "bp" and not searches:
            return None, choice.obstacle
        return tables, None


def _with_obstacle(note: str | None, obstacle: str | None) -> str | None:
    if obstacle is None:
        return note
    approximate = f"This answer is approximate, from loopy propagation. {obstacle}"
    warnings.warn(approximate, ApproximationWarning, stacklevel=4)
    return f"{approximate} {note}" if note else approximate
