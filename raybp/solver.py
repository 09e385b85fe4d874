"""What an engine does around every query: one run under one set of limits, and honest claims on its result."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from raybp.errors import ApproximationWarning, InputError
from raybp.methods.auto import check_methods, solve
from raybp.methods.base import Problem, Solution
from raybp.model import Model
from raybp.model.query import Query
from raybp.request.source import MemorySource, Source
from raybp.request.tasks import Request, Task
from raybp.results import LogZ
from raybp.results.stats import filled
from raybp.runtime.group import ShardGroup
from raybp.runtime.options import Options
from raybp.runtime.run import Run
from raybp.runtime.runner import Placement

Value = TypeVar("Value")

_DIAGNOSES = {
    "oscillating": "the messages oscillate. Try more damping, or the residual schedule",
    "slow": "the messages are still drifting. Allow more rounds or time",
    "stalled": "the schedule leaves out messages that would still move",
    "stopped": "the run was stopped first",
}


def source_of(model: Any) -> Source:
    """Return the source for a model as it stands now. A small store is read into memory."""
    if isinstance(model, Model):
        return MemorySource(model.freeze())
    if isinstance(model, Source):
        return model
    from raybp.request.stored import StoredModel, StoredSource

    if not isinstance(model, StoredModel):
        raise InputError(f"An engine needs a model, not {model!r:.80}. Read a file with raybp.load(path).")
    return MemorySource(model.freeze(), model) if model.is_small else StoredSource(model)


class Solver:
    """A source and the shards that serve it, one query at a time."""

    def __init__(self, source: Source, options: Options, placement: Placement | None) -> None:
        check_methods(source, options)
        self.source, self.options, self.shards = source, options, ShardGroup(options, placement)
        self._lock = threading.Lock()

    def turn(self) -> AbstractContextManager[object]:
        """Return the lock that keeps a query alone on the shards.

        `running` cannot hold it: Ctrl-C may land as Python code begins to leave a block, which then is never left.
        """
        if self._lock.locked() and self.shards.holder == threading.get_ident():
            raise InputError("A callback cannot query the engine that is calling it. Use a second engine.")
        return self._lock

    def running(self, run: Run | None = None) -> Run:
        """Within a `turn`, return a new run or one to go on with, for a `with` block."""
        assert self._lock.locked(), "Write: with solver.turn(), solver.running()"
        return run or Run(self.shards)

    def posing(self, run: Run, request: Request) -> Problem:
        """Return the problem of a request, for a `with` block."""
        return Problem(run, self.source, request)

    def solve(self, run: Run, request: Request) -> tuple[Solution, dict[str, Any]]:
        """Return the solution, and the fields that every result has."""
        with Problem(run, self.source, request) as problem:
            solution = solve(problem)
        return solution, self.claims(run, solution)

    def log_z(self, run: Run, query: Query) -> LogZ:
        solution, claims = self.solve(run, Request(Task.LOG_Z, query))
        claims["value"], (claims["lower_bound"], claims["upper_bound"]) = solution.log_total, solution.bounds
        return filled(LogZ, claims)

    def claims(self, run: Run, solution: Solution) -> dict[str, Any]:
        """Return the fields that every result has, and warn of an answer that is less than was asked for."""
        return {
            "exact": solution.exact,
            "converged": solution.converged,
            "stats": solution.stats,
            "note": None if solution.exact and solution.converged else self._note(run, solution),
            "dropped": run.dropped,
            "trace": run.trace,
            "source": self.source,
        }

    def _note(self, run: Run, solution: Solution) -> str | None:
        stats, notes = solution.stats, []
        if solution.reason and not solution.exact:
            notes.append(f"This answer is approximate, from {solution.origin}. {solution.reason}")
        if not solution.converged and self.options.tolerance:
            progress = f"after {stats.rounds:,} rounds (residual {stats.residual:.2g})"
            notes.append(
                f"Propagation did not converge {progress}: {_DIAGNOSES[stats.diagnosis or 'stopped']}."
            )
        note = " ".join([*notes, "" if solution.exact else solution.advice]).strip() or None
        if note and notes and not run.stopped:
            warnings.warn(note, ApproximationWarning, stacklevel=_frames_inside_raybp())
        return note


class Deferred(Generic[Value]):
    """A query that runs once, when it is called: on the engine's shards while it has them, and else in this process."""

    def __init__(self, solver: Solver, ask: Callable[..., Value], *arguments: Any) -> None:
        """ask(solver, run, *arguments) is the query."""
        self._solver: Any = weakref.ref(solver)
        self._source, self._options, self._closings = solver.source, solver.options, solver.shards.closings
        self._ask, self._arguments = ask, arguments
        self._result: Value | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solver": None, "_options": self._plain_options()}

    def __call__(self) -> Value:
        arguments = self._arguments  # Another thread may find the result, and let these go.
        if self._result is None:
            solver = self._solver and self._solver()
            if solver is None or solver.source is not self._source or not self._is_open(solver.shards):
                solver = Solver(self._source, self._plain_options(), None)
            with solver.turn(), solver.running() as run:
                self._result, self._arguments = self._ask(solver, run, *arguments), ()
        return self._result

    def _plain_options(self) -> Options:
        unset: dict[str, Any] = dict.fromkeys(("trace", "callback", "checkpoint"))
        return replace(self._options, actor_per_node=False, warm_start=False, **unset)

    def _is_open(self, shards: ShardGroup) -> bool:
        """An engine in this process may have answered without loading a shard."""
        return shards.runner.holds_shards or (not shards.placement and shards.closings == self._closings)


def _frames_inside_raybp() -> int:
    """Return the stack level of the user's own call."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("raybp."):
        frame, level = frame.f_back, level + 1
    return level
