"""The choice of method for each query."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from raybp import tuning
from raybp.display import size_text
from raybp.errors import InputError, TooLargeError
from raybp.methods.junction_tree.passes import Unfinished, solve_exactly
from raybp.methods.junction_tree.plan import NO_TREE, TreePlan, TreePlanner, refusal
from raybp.methods.tasks import Answer, Task
from raybp.model.query import Query
from raybp.runtime.budget import is_timed, stopping_at_interrupt
from raybp.runtime.run import Run, Session

if TYPE_CHECKING:
    from raybp.methods.junction_tree.search import HardPlan, HardPlanner
    from raybp.methods.loopy.method import LoopyMethod

_LOOPY_TASKS = ("marginals", "log_z", "map", "factors")
_BOUNDED_TASKS = ("marginals", "log_z", "map")
_NAMES = {
    "marginal_map": "Marginal MAP",
    "joint": "A joint",
    "cliques": "Clique marginals",
    "samples": "Sampling",
    "k_best": "k best",
    "factors": "Factor beliefs",
}


@dataclass(frozen=True)
class Choice:
    """`tree` is the exact plan if one was found, even when `obstacle` says why it cannot run."""

    method: str  # "exact", "join-graph" or "bp".
    tree: TreePlan | None = None
    obstacle: str | None = None
    hard: "HardPlan | None" = None  # If there is one, `tree` is its tree.


class Solver:
    def __init__(self, session: Session) -> None:
        self.session, self.planner = session, TreePlanner(session)

    @cached_property
    def loopy(self) -> "LoopyMethod":
        from raybp.methods.loopy.method import LoopyMethod

        return LoopyMethod(self.session)

    @cached_property
    def hard_planner(self) -> "HardPlanner":
        from raybp.methods.junction_tree.search import HardPlanner

        return HardPlanner(self.session, self.planner)

    def least_needs(self, task: Task, hard: "HardPlan") -> tuple[float, float]:
        from raybp.methods.hard import least_needs

        return least_needs(self.session, task, hard)

    def split(self, task: Task) -> list[Task]:
        """Elimination runs once towards each of a few variables. For more, it passes back down its tree."""
        few = task.ids is not None and 1 < task.ids.size <= tuning.MOST_ELIMINATIONS
        if (
            self.session.options.method == "elimination"
            and task.kind == "marginals"
            and task.ids is not None
            and few
        ):
            return [Task("marginals", one) for one in task.ids.reshape(-1, 1)]
        return [task]

    def choose(self, query: Query, task: Task) -> Choice:
        choice, searches = self.first_choice(query, task)
        return self._searched_choice(None, query, task, 1.0) if searches else choice

    def first_choice(self, query: Query, task: Task) -> tuple[Choice, bool]:
        """Choose from a greedy tree alone. Also return whether a search should make the choice instead."""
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
            return Choice("bp"), False
        if options.method == "join-graph":
            self._check_join_graph(task)
            return Choice("join-graph"), True
        tree = self.planner.plan(query, task)
        obstacle = self.obstacle(tree)
        choice = Choice("bp" if obstacle and self._may_approximate(task) else "exact", tree, obstacle)
        good = tree and (
            (not obstacle and tree.seconds < tuning.QUICK_SECONDS) or tree.layout.origins is not None
        )
        return choice, not good and options.order is None and task.kind != "cliques" and self._may_search(
            task
        )

    def obstacle(self, tree: TreePlan | None) -> str | None:
        return tree.obstacle(self.session.memory_limit, self._seconds(None, 1.0)) if tree else NO_TREE

    def solve(self, run: Run, query: Query, task: Task, share: float = 1.0) -> tuple[Answer, str | None]:
        """Return the answer and, if `auto` had to approximate, why. It may use this `share` of the time left."""
        parts = self.split(task)
        if len(parts) > 1:
            answers = [self.solve(run, query, part, share / len(parts))[0] for part in parts]
            merged = np.maximum.reduce(
                [answer.probabilities for answer in answers if answer.probabilities is not None]
            )
            return replace(answers[-1], probabilities=merged), None
        choice, searches = self.first_choice(query, task)
        anytime = self._may_approximate(task) or run.options.method == "join-graph"
        if not anytime or (choice.method == "exact" and not searches):
            choice = self._searched_choice(run, query, task, share) if searches else choice
            return self._carry_out(run, query, task, choice, share)
        with stopping_at_interrupt(run) as interrupts:
            choice = self._searched_choice(run, query, task, share) if searches else choice
            answer, obstacle = self._carry_out(run, query, task, choice, share)
        if interrupts and (answer.exact or share < 1):
            raise KeyboardInterrupt  # It cut nothing short, so it was meant for the caller.
        return answer, obstacle

    def _carry_out(
        self, run: Run, query: Query, task: Task, choice: Choice, share: float
    ) -> tuple[Answer, str | None]:
        if choice.method == "bp":
            return self._propagate(run, query, task), choice.obstacle
        if choice.method == "exact" and (choice.obstacle is not None or choice.tree is None):
            raise refusal(choice.obstacle or NO_TREE, task)
        self._check_samples(task)
        hard_run, may_approximate = None, self._may_approximate(task)
        if choice.hard is not None:
            from raybp.methods.hard import HardRun

            hard_run = HardRun(run, query, task, choice.hard)
            if choice.method == "join-graph":
                return hard_run.approximate(share), choice.obstacle
        assert choice.tree is not None
        try:
            if hard_run:
                return hard_run.solve_exactly(may_approximate), None
            return solve_exactly(run, choice.tree, query, task), None
        except Unfinished:
            if not may_approximate or (run.stopped and not hard_run):
                raise
        why = f"The exact method {'was stopped' if run.stopped else 'would not have finished in time'}."
        if hard_run and choice.hard and self._may_bound(task, choice.hard):
            return hard_run.approximate(share), why
        return self._propagate(run, query, task), why

    def _propagate(self, run: Run, query: Query, task: Task) -> Answer:
        if self.loopy.memory > (limit := self.session.memory_limit):
            raise TooLargeError(
                f"Loopy propagation needs {size_text(self.loopy.memory)} per worker, but the memory limit is "
                f"{size_text(limit)}. Raise the limit, or use more workers."
            )
        return self.loopy.solve(run, query, task, self.planner.forest is not None)

    def _searched_choice(self, run: Run | None, query: Query, task: Task, share: float) -> Choice:
        def stop() -> bool:
            return run is not None and run.tell("planning", 0.0, 0, None, 0.0)

        hard = self.hard_planner.plan(query, task, self._seconds(run, share), stop)
        if self.session.options.method == "join-graph":
            return Choice("join-graph", hard.tree, None, hard)
        obstacle = (
            "Planning was stopped." if run and run.stopped and self._may_approximate(task) else hard.obstacle
        )
        if obstacle is None or not self._may_approximate(task):
            return Choice("exact", hard.tree, obstacle, hard)
        return Choice("join-graph" if self._may_bound(task, hard) else "bp", hard.tree, obstacle, hard)

    def _seconds(self, run: Run | None, share: float) -> float:
        """Return the time that an exact answer may take."""
        options = self.session.options
        if options.time_limit is not None and is_timed(options.time_limit):
            return max(run.seconds_left, 1e-3) * share if run else options.time_limit
        return options.time_limit or (tuning.AUTO_SECONDS if options.method == "auto" else math.inf)

    def _may_approximate(self, task: Task) -> bool:
        options = self.session.options
        return options.method == "auto" and options.schedule is None and task.kind in _LOOPY_TASKS

    def _may_bound(self, task: Task, hard: "HardPlan") -> bool:
        """These options are about plain propagation, so whoever gives one gets that."""
        options = self.session.options
        plain = options.warm_start or options.checkpoint or not options.tolerance
        if plain or task.kind not in _BOUNDED_TASKS or hard.simplified is None:
            return False
        return self.least_needs(task, hard)[0] <= self.session.memory_limit

    @cached_property
    def _entries(self) -> float:
        return float(sum(len(group) * math.prod(group.shape) for group in self.session.model.groups))

    def _may_search(self, task: Task) -> bool:
        model, limit = self.session.model, self.session.options.time_limit or math.inf
        most = tuning.MOST_VARIABLES_FOR_MAP if task.kind == "map" else tuning.MOST_VARIABLES
        per_factor = tuning.SETUP_SECONDS_PER_FACTOR / (4 if task.kind == "map" else 1)
        setup = per_factor * model.factor_count + tuning.SETUP_SECONDS_PER_ENTRY * self._entries
        small = model.factor_count <= tuning.MOST_FACTORS and self._entries <= tuning.MOST_ENTRIES
        return small and model.variable_count <= most and setup < min(limit / 3, 5.0)

    def _check_join_graph(self, task: Task) -> None:
        if task.kind not in _BOUNDED_TASKS:
            raise InputError(f"{_NAMES[task.kind]} cannot come from a join graph. Use method='auto'.")
        if (
            factors := self.session.model.factor_count
        ) > tuning.MOST_FACTORS or self._entries > tuning.MOST_ENTRIES:
            raise TooLargeError(
                f"A join graph takes up to {tuning.MOST_FACTORS:,} factors with {tuning.MOST_ENTRIES:.0e} entries "
                f"in all, but this model has {factors:,} with {self._entries:.2g}. Use method='bp'."
            )

    def _check_samples(self, task: Task) -> None:
        assignments = 3 * np.dtype(np.int32).itemsize * task.count * (self.session.model.variable_count + 10)
        if task.kind == "samples" and assignments > (limit := self.session.memory_limit):
            raise TooLargeError(
                f"{task.count:,} samples need {size_text(assignments)}, but the memory limit is {size_text(limit)}. "
                "Draw fewer at a time, each lot with its own seed."
            )
