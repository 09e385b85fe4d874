"""What a method is: it declares what it can do, plans a problem, and runs the plan to a solution."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints, is_increasing, spans
from raybp.errors import Contradiction, RunError, TooLargeError
from raybp.model import FrozenModel
from raybp.model.query import Query
from raybp.quantities import core_count
from raybp.request.resolve import impossible
from raybp.request.source import MemorySource, Source
from raybp.request.tasks import Request, Task
from raybp.results.stats import Stats
from raybp.results.table_groups import TableGroup
from raybp.runtime.options import Options
from raybp.runtime.run import Run
from raybp.runtime.runner import Report
from raybp.runtime.shard import Command
from raybp.threads import in_any_order

if TYPE_CHECKING:
    from raybp.store.kept_messages import KeptFile
    from raybp.store.result_files import ResultPart

Value = TypeVar("Value")

APPROXIMABLE = frozenset({Task.MARGINALS, Task.LOG_Z, Task.MAP, Task.FACTORS})
COUNTING = "expected counts"  # The method that progress names while cases are counted.


class NoAnswer(RunError):
    """An approximate method found nothing possible, though the evidence is not proven impossible."""


@dataclass(eq=False, slots=True)
class Solution:
    """What a method found. `log_total` is log Z or, after maximising, the log score of the first assignment."""

    log_total: float
    stats: Stats
    exact: bool = False
    converged: bool = True
    probabilities: Floats | None = None  # Every state of every variable, end to end; zeros where not asked.
    states: Ints | None = None  # (assignments, variables)
    tables: Sequence[TableGroup] = ()
    pieces: Sequence["ResultPart"] = ()  # In place of the arrays, if the source is in parts.
    kept: "list[KeptFile] | None" = None  # The files of messages, if they were asked for.
    readings: list[Any] | None = None  # What the request's `readout` returned on each shard.
    # What an approximate method has proven of the true log Z, or of the best log score:
    upper_bound: float | None = None
    lower_bound: float | None = None
    scored: bool = False  # Whether `log_total` is the assignment's own score, which need not be found again.
    estimated: bool = False  # Whether that score is itself approximate.
    origin: str = ""  # What an approximate answer comes from, in words.
    reason: str | None = None  # Why no earlier method in the list could answer.
    advice: str = ""  # What more time would buy.

    @property
    def bounds(self) -> tuple[float | None, float | None]:
        """The lower and the upper bound, each None if there is none."""
        return (self.log_total,) * 2 if self.exact else (self.lower_bound, self.upper_bound)


class Cases(NamedTuple):
    """What each case of a table adds to the query that they share.

    A method is given only variables that have several states and that the query leaves free. None of
    `weighted` is among `variables`, or has a likelihood in the query.
    """

    variables: Ints
    states: Ints  # (cases, variables); negative is unknown.
    weighted: Ints  # Sorted.
    log_weights: Floats  # (cases, the states of `weighted` end to end); may be -inf, even for every state.
    weights: Floats | None = None  # How many times each case counts, where they are summed.

    @property
    def size(self) -> int:
        return len(self.states)

    def best_observed(self) -> int:
        """Return the case with the most known states."""
        return int((self.states >= 0).sum(axis=1).argmax())

    def take(self, rows: slice | np.ndarray) -> "Cases":
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(states=self.states[rows], log_weights=self.log_weights[rows], weights=weights)


class CaseSolutions(NamedTuple):
    """The answers to a table of cases."""

    log_z: Floats  # After maximising, the log score. -inf if impossible. inf if possible, and not needed.
    table: np.ndarray  # (cases, answer_width)
    unconverged: Flags  # From a method, these are handed back, to be answered one by one.
    weakest: Solution  # Has the claims that hold for all the cases.
    final: Flags | bool = False  # Except these, or all, for which one by one would do no better.


def answer_width(model: FrozenModel, task: Task, ids: Ints | None) -> int:
    """Return the numbers in one case's answer: the marginals of `ids` end to end, their joint, or a state for each."""
    sizes = model.cardinalities if ids is None else model.cardinalities[ids]
    if task is Task.JOINT:
        return math.prod(sizes.tolist())
    return sizes.size if task in (Task.MAP, Task.MARGINAL_MAP) else int(sizes.sum())


class Rewrite(Protocol):
    """A model with the same answers as another, and the way back to that one. Variables keep their ids."""

    @property
    def model(self) -> FrozenModel: ...

    @property
    def log_constant(self) -> float:
        """What to add to its log Z, or to a log score."""

    def request(self, original: Request) -> Request: ...

    def restore_states(self, states: Ints) -> Ints: ...

    def restore_probabilities(self, probabilities: Floats) -> Floats: ...


class Problem:
    """A request on a source, within a run. It may be a `rewrite` of an `original` problem."""

    # Set only for the inner query of another method: what an exact answer may take if there is no time limit.
    exact_seconds: float | None = None

    def __init__(
        self, run: Run, source: Source, request: Request, origin: "tuple[Problem, Rewrite] | None" = None
    ) -> None:
        self.run, self.options, self.source, self.request = run, run.options, source, request
        self.task, self.query, self._origin = request.task, request.query, origin
        self._found: dict[Any, Any] = {}
        self._answer: Solution | None = None

    def __enter__(self) -> "Problem":
        self.run.dropped = self.query.dropped
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """If the evidence proved impossible, say so by name."""
        if isinstance(error, Contradiction):
            raise impossible(self.source, self.query) from None

    @property
    def model(self) -> FrozenModel:
        return self.source.model

    @property
    def may_approximate(self) -> bool:
        """Whether another method follows if the exact one cannot answer."""
        follows = self.task in APPROXIMABLE or self.task is Task.MARGINAL_MAP
        return follows and self.options.method == "auto" and self.options.schedule is None

    @property
    def answer(self) -> Solution | None:
        """The best that earlier methods in the list have found, on the user's own model."""
        return self._origin[0].answer if self._origin else self._answer

    @answer.setter
    def answer(self, solution: Solution) -> None:
        self._answer = solution

    @property
    def has_converged(self) -> bool:
        return self.answer is not None and self.answer.converged

    @property
    def log_constant(self) -> float:
        """What the rewrites have taken out of log Z."""
        return self._origin[0].log_constant + self._origin[1].log_constant if self._origin else 0.0

    def once(self, make: Callable[["Problem"], Value]) -> Value:
        """Return make(self), which later methods in the list then find ready."""
        if make not in self._found:
            self._found[make] = make(self)
        return self._found[make]

    def has(self, make: Callable[["Problem"], Any]) -> bool:
        return make in self._found

    def asking(self, **changes: Any) -> "Problem":
        """Return the problem of another request on the same source. Its log Z is never left for later."""
        return Problem(
            self.run, self.source, replace(self.request, needs_log_z=True, **changes), self._origin
        )

    def rewritten(self, rewrite: Rewrite) -> "Problem":
        return Problem(self.run, MemorySource(rewrite.model), rewrite.request(self.request), (self, rewrite))

    def restore(self, solution: Solution) -> Solution:
        """Undo every rewrite, and return the solution in the terms of the user's own model."""
        if self._origin is None:
            return solution
        (original, rewrite), states, probabilities = self._origin, solution.states, solution.probabilities
        logs = {name: getattr(solution, name) for name in ("log_total", "upper_bound", "lower_bound")}
        changes = {name: value + rewrite.log_constant for name, value in logs.items() if value is not None}
        if states is not None:
            changes["states"] = rewrite.restore_states(states)
        if probabilities is not None:
            changes["probabilities"] = restored = rewrite.restore_probabilities(probabilities)
            if original.request.ids is not None:
                changes["probabilities"] = only_of(original.model, restored, original.request.ids)
        return original.restore(replace(solution, **changes))

    def restore_probabilities(self, probabilities: Floats) -> Floats:
        if self._origin is None:
            return probabilities
        return self._origin[0].restore_probabilities(self._origin[1].restore_probabilities(probabilities))


@dataclass(eq=False, slots=True)
class MethodPlan:
    """How a method would answer. `run` returns a solution that has been through `Problem.restore`.

    describe: returns the method's fields of a Plan. It may be slow, and a query never calls it.
    infeasible: why the plan cannot run within the limits. remedy: what the user can do about that.
    """

    run: Callable[[], Solution]
    describe: Callable[[], dict[str, Any]]
    infeasible: str | None = None
    remedy: str = "Raise the limit, or use more workers."

    @classmethod
    def refusal(cls, reason: str, remedy: str) -> "MethodPlan":
        """Return the plan of a method that could not even plan."""

        def refuse() -> Solution:
            raise TooLargeError(f"{reason} {remedy}")

        return cls(refuse, dict, reason, remedy)


class Method:
    """A subclass is listed in `auto.METHODS`. It raises Contradiction if the evidence is impossible."""

    tasks: ClassVar[frozenset[Task]]
    devices: ClassVar[tuple[str, ...]] = ("cpu",)
    reads_parts: ClassVar[bool] = False  # Whether it can run on a store that no process holds whole.
    reads_kinds: ClassVar[bool] = False  # If not, it is given a model with its kinds written out as tables.
    saves_progress: ClassVar[bool] = False  # Whether it uses the checkpoint folder.
    keeps_messages: ClassVar[bool] = False  # Whether its result can hold each factor's messages.

    def objection(self, options: Options) -> str | None:
        """Return why these options rule the method out, if they do."""
        return None

    def suits(self, problem: Problem) -> bool:
        """Return whether the model has the structure that the method needs.

        This is asked before any rewrite. The answer is kept, so it must not depend on the query.
        """
        return True

    def plan(self, problem: Problem) -> MethodPlan | None:
        """Return a plan, or None to leave the problem to the next method without comment."""
        raise NotImplementedError

    def answer_cases(self, problem: Problem, cases: Cases) -> CaseSolutions | None:
        """Answer a table of cases, if the method has a quicker way than a plan for each.

        It is asked only if no earlier method in the list would answer. It checks the limits itself.
        """
        return None


def share_cases(run: Run, method: str, cases: Cases, make: Callable[[Cases], Command[Value]]) -> list[Value]:
    """Give each worker a command for its share of the cases. A shard counts those that it has done as its `work`."""
    count, workers, interrupted = cases.size, run.shards.workers, False

    def observe(reports: list[Report]) -> bool:
        nonlocal interrupted
        updates, done = (sum(getattr(each.status, name) for each in reports) for name in ("updates", "work"))
        over = run.report_progress(method, run.updates + updates, fraction=done / count)
        interrupted |= over and done < count
        return interrupted

    bounds = [count * worker // workers for worker in range(workers + 1)]
    results = run.call(
        [make(cases.take(rows)) for rows in map(slice, bounds, bounds[1:])], observe if count else None
    )
    if interrupted:
        raise run.unfinished("all cases were answered")
    return results


def only_of(model: FrozenModel, probabilities: Floats, ids: np.ndarray) -> Floats:
    """Return the probabilities with zeros for all variables but these, in place if they can be written."""
    others, probabilities = (
        np.ones(model.variable_count, np.bool_),
        np.require(probabilities, requirements="W"),
    )
    others[ids] = False
    if others.any():
        probabilities[np.repeat(others, model.cardinalities)] = 0.0
    return probabilities


def all_probabilities(
    model: FrozenModel, query: Query, pieces: Iterable[tuple[np.ndarray | range, Floats]]
) -> Floats:
    """Put shards' marginals in the model's order, with those of the variables that cannot vary.

    A piece is some variables, and their probabilities end to end.
    """
    starts, sizes, pieces = model.state_starts, model.cardinalities, list(pieces)
    is_whole = sum(len(variables) for variables, _ in pieces) == sizes.size
    if is_whole and len(pieces) == 1 and is_increasing(np.asarray(pieces[0][0])):
        return pieces[0][1]
    probabilities = np.zeros(starts[-1])
    if not is_whole:
        probabilities[starts[np.flatnonzero(sizes == 1)]] = 1.0
        probabilities[starts[query.fixed] + query.states] = 1.0

    def place(variables: np.ndarray | range, values: Floats) -> None:
        if isinstance(variables, range):
            probabilities[starts[variables.start] : starts[variables.stop]] = values
        elif variables.size < tuning.FACTORS_WORTH_A_KERNEL:
            probabilities[spans(starts[variables], sizes[variables])] = values
        else:
            from raybp.graph.traversal import place_rows

            place_rows(
                np.ascontiguousarray(values), variables.astype(np.int32, copy=False), starts, probabilities
            )

    # Several pieces come from as many workers, which are idle now.
    threads = core_count() if probabilities.size > tuning.ENTRIES_AT_ONCE else 1
    in_any_order([partial(place, *piece) for piece in pieces], threads)
    return probabilities
