"""The question that every setting is asked on one seed, and its exact answer where that is cheap."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raybp.arrays import Floats, row_of_each
from raybp.engine import Engine
from raybp.model import Model
from raybp.results import Assignment, Marginals
from raybp.study.records import Values

TASKS = {"marginals": "sum-product", "map": "max-sum"}
_EXACT_SECONDS = 5.0

Answer = Marginals | Assignment


@dataclass(eq=False)
class Question:
    model: Model
    task: str
    query: dict[str, Any]
    variant: Values = ()
    truth: Answer | None = None

    def ask(self, engine: Engine) -> Answer:
        return (engine.most_probable if self.task == "map" else engine.marginals)(**self.query)

    def solve_exactly(self) -> None:
        """Find `truth`, unless that would take long or not fit."""
        with Engine(self.model) as engine:
            plan = engine.plan(task=self.task, **self.query)
            if plan.exact and plan.fits and (plan.seconds or 0) <= _EXACT_SECONDS:
                self.truth = self.ask(engine)

    @cached_property
    def degrees(self) -> np.ndarray:
        """The number of messages into each variable."""
        scopes = [group.scopes.ravel() for group in self.model.freeze().groups if group.arity > 1]
        return np.bincount(np.concatenate([np.empty(0, int), *scopes]), minlength=self.model.variable_count)

    def error_of_beliefs(self, beliefs: Floats | None) -> float | None:
        """Sum-product: the mean total variation distance. Max-sum: the share of variables in another state."""
        if self.truth is None or beliefs is None:
            return None
        if isinstance(self.truth, Marginals):
            return float(np.abs(beliefs - self.truth.flat).sum() / 2 / self.model.variable_count)
        starts = self.model.freeze().state_starts
        is_best = beliefs == np.maximum.reduceat(beliefs, starts[:-1])[row_of_each(starts)]
        first_best = np.minimum.reduceat(
            np.where(is_best, np.arange(beliefs.size), beliefs.size), starts[:-1]
        )
        return float(np.mean(first_best - starts[:-1] != self.truth.chosen))

    def scores(self, answer: Answer) -> dict[str, Any]:
        """Return a run's `log_value`, `error` and `log_error`."""
        scores = {"log_value": _log_value(answer)}
        if self.truth is not None:
            scores["log_error"] = _log_value(answer) - _log_value(self.truth)
        if isinstance(answer, Marginals):
            return scores | {"error": self.error_of_beliefs(answer.flat)}
        if isinstance(self.truth, Assignment):
            scores["error"] = float(np.mean(answer.chosen != self.truth.chosen))
        return scores


def _log_value(answer: Answer) -> float:
    return answer.log_z if isinstance(answer, Marginals) else answer.log_score
