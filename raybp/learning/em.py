"""Expectation-maximisation from one start. The E-step is the engine's `expected_counts`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from raybp import tuning
from raybp.arrays import Floats
from raybp.errors import ImpossibleEvidenceError, TooLargeError
from raybp.learning.cases import KeptCases
from raybp.learning.parameters import Parameters, Values
from raybp.learning.result import FitProgress
from raybp.methods.base import COUNTING, Problem
from raybp.model import FrozenModel
from raybp.model.query import EMPTY_QUERY
from raybp.request.resolve import impossible
from raybp.request.source import MemorySource
from raybp.request.tasks import Request, Task
from raybp.results.stats import Progress
from raybp.runtime.run import Run, Unfinished


@dataclass(eq=False)
class Climb:
    """The values after the last iteration, and the path from the start to them."""

    values: Values
    counts: Values = field(default_factory=list)  # That the last M-step was given.
    log_likelihoods: list[float] = field(default_factory=list)
    objectives: list[float] = field(default_factory=list)
    converged: bool = False

    @property
    def gain(self) -> float:
        """The last rise of the objective, as a share of its size."""
        before, now = [-math.inf, -math.inf, *self.objectives][-2:]
        return math.inf if before == -math.inf else (now - before) / max(abs(before), 1e-300)


class Reporter:
    """Calls the user's callback after each iteration, and now and then within a long one."""

    def __init__(self, callback: Callable[[FitProgress], object] | None) -> None:
        self._callback, self._seconds, self._fraction = callback, 0.0, 0.0
        self.climb, self.restart = Climb([]), 0
        # The shares of all cases that come before the present chunk, and that are in it.
        self.chunk = (0.0, 0.0)

    def hear(self, progress: Progress) -> bool:
        """The engine's callback. It knows only of the present chunk, or of one large case."""
        if progress.method == COUNTING:
            self._fraction = self.chunk[0] + self.chunk[1] * (progress.fraction or 0.0)
        is_due = progress.seconds - self._seconds > tuning.SECONDS_BETWEEN_REPORTS
        return is_due and self.wants_stop(progress.seconds, progress.updates, self._fraction)

    def wants_stop(self, seconds: float, updates: int, fraction: float | None = None) -> bool:
        climb, self._seconds = self.climb, seconds
        state = seconds, len(climb.objectives), updates, climb.gain, fraction
        last = climb.log_likelihoods[-1] if climb.log_likelihoods else None
        return bool(self._callback and self._callback(FitProgress("em", *state, [], last, self.restart)))


class Em:
    """Climbs from any number of starts, on the same cases, plan and shards."""

    def __init__(
        self,
        run: Run,
        parameters: Parameters,
        cases: KeptCases,
        max_iterations: int,
        tolerance: float,
        reporter: Reporter,
    ) -> None:
        self._run, self._parameters, self._cases, self._reporter = run, parameters, cases, reporter
        self._max_iterations, self._tolerance = max_iterations, tolerance

    def climb(self, start: Values, restart: int) -> Climb:
        """Iterate until the objective settles or the run is over. Raise if the start makes a case impossible."""
        run, parameters, tolerance, is_counting = (
            self._run,
            self._parameters,
            self._tolerance,
            not self._cases.incomplete,
        )
        climb = self._reporter.climb = Climb(start)
        self._reporter.restart = restart
        for iteration in range(self._max_iterations):
            try:
                log_likelihood, counts = self._expect(parameters.as_tables(climb.values))
            except (Unfinished, TooLargeError) as error:
                if iteration or restart:  # These cases have fitted before, so it is the time that ran out.
                    break
                raise (
                    error
                    if isinstance(error, TooLargeError)
                    else run.unfinished("the first iteration was finished")
                ) from None
            climb.log_likelihoods.append(log_likelihood)
            climb.objectives.append(log_likelihood + parameters.log_prior(climb.values))
            climb.counts = parameters.counts_of(climb.values, counts)
            climb.values = parameters.maximised(climb.counts)
            # Counting is done after one step. A second only gives the log-likelihood of its result.
            has_settled = bool(iteration and is_counting) or (tolerance > 0 and climb.gain <= tolerance)
            climb.converged = has_settled or is_counting
            run.stopped |= self._reporter.wants_stop(run.seconds, run.updates)
            if run.is_over or (has_settled and tolerance):
                break
        return climb

    def _expect(self, model: FrozenModel) -> tuple[float, Floats]:
        """Return the log-likelihood of all the cases, and the expected count of each of the model's entries."""
        source, counts, done = MemorySource(model), self._cases.complete_counts.copy(), 0
        source.structure = self._parameters.layout
        log_likelihood = _log_likelihood_of_counts(source, counts)
        for cases in self._cases:
            from raybp.methods.counts import expected_counts  # Counting alone needs no kernel.

            self._reporter.chunk = done / self._cases.incomplete, cases.size / self._cases.incomplete
            done += cases.size
            log_z, more = expected_counts(
                Problem(self._run, source, Request(Task.FACTORS, EMPTY_QUERY)), cases
            )
            for states in cases.states[log_z == -np.inf][:1]:
                raise _impossible(source, cases.variables[states >= 0], states[states >= 0])
            log_likelihood += float((log_z * np.asarray(cases.weights)).sum())
            counts += more
            if self._run.is_over and done < self._cases.incomplete:
                raise self._run.unfinished()
        return log_likelihood, counts


def _log_likelihood_of_counts(source: MemorySource, counts: Floats) -> float:
    total, first = 0.0, 0
    for group in source.model.groups if counts.any() else ():
        own, logs = counts[first : (first := first + group.values.size)], group.log_rows().ravel()
        for entry in np.flatnonzero((own > 0) & (logs == -np.inf))[:1]:
            row, *states = np.unravel_index(entry, group.values.shape)
            raise _impossible(source, group.scopes[row], np.array(states))
        total += float((own[own > 0] * logs[own > 0]).sum())
    return total


def _impossible(source: MemorySource, variables: np.ndarray, states: np.ndarray) -> ImpossibleEvidenceError:
    return impossible(source, EMPTY_QUERY.with_fixed(variables, states))
