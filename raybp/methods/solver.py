"""The choice of method for each query."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from raybp.errors import InputError, TooLargeError
from raybp.methods.exact import solve_exactly
from raybp.methods.session import Run, Session
from raybp.methods.tasks import Answer, Task
from raybp.methods.tree_plans import AUTO_SECONDS, NO_TREE, TreePlan, TreePlanner, refusal
from raybp.plan.query import Query
from raybp.quantities import size_text

if TYPE_CHECKING:
    from raybp.methods.loopy import LoopyMethod

_MOST_ELIMINATIONS = 8
_LOOPY_TASKS = ("marginals", "log_z", "map", "factors")
_NAMES = {
    "marginal_map": "Marginal MAP",
    "joint": "A joint",
    "cliques": "Clique marginals",
    "samples": "Sampling",
    "k_best": "k best",
}


@dataclass(frozen=True)
class Choice:
    """`tree` is the exact plan if one was found, even when `obstacle` says why it cannot run."""

    loopy: bool
    tree: TreePlan | None = None
    obstacle: str | None = None


class Solver:
    def __init__(self, session: Session) -> None:
        self.session, self.planner = session, TreePlanner(session)
        self._loopy: LoopyMethod | None = None

    @property
    def loopy(self) -> "LoopyMethod":
        if self._loopy is None:
            from raybp.methods.loopy import LoopyMethod

            self._loopy = LoopyMethod(self.session)
        return self._loopy

    def split(self, task: Task) -> list[Task]:
        """Elimination runs once towards each of a few variables. For more, it passes back down its tree."""
        few = task.ids is not None and 1 < task.ids.size <= _MOST_ELIMINATIONS
        if (
            self.session.options.method == "elimination"
            and task.kind == "marginals"
            and task.ids is not None
            and few
        ):
            return [Task("marginals", one) for one in task.ids.reshape(-1, 1)]
        return [task]

    def choose(self, query: Query, task: Task) -> Choice:
        options = self.session.options
        if options.method == "bp" and (options.loopy_schedule is not None or self.planner.forest is None):
            if options.schedule is not None and options.loopy_schedule is None:
                raise InputError(
                    f"The schedule {options.schedule} needs a tree, but this factor graph has loops. "
                    "Use method='junction-tree', or a loopy schedule."
                )
            if task.kind not in _LOOPY_TASKS:
                raise InputError(
                    f"{_NAMES[task.kind]} needs an exact method, not loopy propagation. Use method='auto'."
                )
            return Choice(loopy=True)
        tree = self.planner.plan(query, task)
        obstacle = self.obstacle(tree)
        may_approximate = options.method == "auto" and options.schedule is None and task.kind in _LOOPY_TASKS
        return Choice(obstacle is not None and may_approximate, tree, obstacle)

    def obstacle(self, tree: TreePlan | None) -> str | None:
        options = self.session.options
        seconds = options.time_limit or (AUTO_SECONDS if options.method == "auto" else math.inf)
        return tree.obstacle(self.session.memory_limit, seconds) if tree else NO_TREE

    def solve(self, run: Run, query: Query, task: Task) -> tuple[Answer, str | None]:
        """Return the answer and, if `auto` had to approximate, why."""
        parts = self.split(task)
        if len(parts) > 1:
            answers = [self.solve(run, query, part)[0] for part in parts]
            merged = np.maximum.reduce(
                [answer.probabilities for answer in answers if answer.probabilities is not None]
            )
            return replace(answers[-1], probabilities=merged), None
        choice, limit = self.choose(query, task), self.session.memory_limit
        if choice.loopy:
            if self.loopy.memory > limit:
                raise TooLargeError(
                    f"Loopy propagation needs {size_text(self.loopy.memory)} per worker, but the memory limit is "
                    f"{size_text(limit)}. Raise the limit, or use more workers."
                )
            return self.loopy.solve(run, query, task, self.planner.forest is not None), choice.obstacle
        if choice.obstacle is not None or choice.tree is None:
            raise refusal(choice.obstacle or NO_TREE, task)
        assignments = 3 * np.dtype(np.int32).itemsize * task.count * (self.session.model.variable_count + 10)
        if task.kind == "samples" and assignments > limit:
            raise TooLargeError(
                f"{task.count:,} samples need {size_text(assignments)}, but the memory limit is {size_text(limit)}. "
                "Draw fewer at a time, each lot with its own seed."
            )
        return solve_exactly(run, choice.tree, query, task), None
