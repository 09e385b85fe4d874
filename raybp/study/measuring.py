"""Running one setting on one question, with times that hold neither compiling nor tracing.

On a real clock a setting runs twice: untraced for its figures, then traced for its course. Each follows a
one-round query that cuts the graph, loads the shards and compiles. In virtual time one traced run does.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from raybp import generate
from raybp.display import printable
from raybp.engine import Engine
from raybp.errors import ImpossibleEvidenceError, RaybpError, RunError
from raybp.results.stats import Progress
from raybp.results.trace import Trace
from raybp.runtime.simulated import SimulatedCluster
from raybp.schedules import LOOPY_SCHEDULES
from raybp.study.question import Answer, Question
from raybp.study.records import ROUND, Detail, StudyRun, StudySetting

_MOST_TRACED_BELIEFS = 3e7  # States times rounds.
_TIME_SLICES = 400
_LONGEST_FAILURE = 1000

Clock = list[tuple[int, float]]  # (updates, seconds) along an untraced run.


class _Borrowed:
    """Passes everything on to `owner`, except the attributes given."""

    def __init__(self, owner: Any, **own: Any) -> None:
        vars(self).update(own, _owner=owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)


class Bench:
    """Places engines. On a real cluster they take turns on one set of actors, which thus stay warm."""

    def __init__(self, cluster: Any, schedules: dict[str, Any], options: dict[str, Any]) -> None:
        self._cluster, self._schedules, self._options = cluster, schedules, options
        self._simulated = isinstance(cluster, SimulatedCluster)
        self._actors: Any = None
        self._warmed: set[int] = set()

    def close(self) -> None:
        if self._actors is not None:
            self._actors.close()
        self._actors, self._warmed = None, set()

    def measure(self, question: Question, setting: StudySetting, seed: int, detailed: bool) -> StudyRun:
        """Return the record of a run, also of one that fails."""
        placement = "simulated" if self._simulated else "actors" if setting.shards > 1 else "process"
        record = StudyRun(
            setting=setting, seed=seed, task=question.task, placement=placement, outcome="failed"
        )
        try:
            answer, trace, clock = self._timed_and_traced(question, setting, seed)
        except ImpossibleEvidenceError:
            raise
        except Exception as error:  # A user's schedule may raise anything, even while it is copied.
            if placement == "actors":
                self.close()
            cause = str(error) if isinstance(error, RaybpError) else f"{type(error).__name__}: {error}"
            return replace(record, failure=printable(cause, _LONGEST_FAILURE))
        stats, course = answer.stats, _course(question, trace, clock)
        return replace(
            record,
            outcome="converged" if answer.converged else stats.diagnosis or "stopped",
            rounds=stats.updates / max(int(question.degrees.sum()), 1),
            updates=stats.updates,
            seconds=stats.seconds,
            residual=stats.residual,
            bytes=stats.bytes,
            waiting_share=float(course["waiting_share"][-1]) if course.size else None,
            staleness=trace.staleness if trace.deliveries else None,
            recoveries=stats.recoveries,
            course=course,
            detail=_detail(question, trace, setting.shards) if detailed else None,
            **question.scores(answer),
        )

    def first_messages(
        self, question: Question, setting: StudySetting, seed: int, updates: int
    ) -> Trace | None:
        """Return a trace of every message of a run, up to at least so many updates."""
        try:
            return self._ask(
                question, setting, seed, lambda at: at.updates >= updates, trace="messages", time_limit=None
            ).trace
        except RaybpError:
            return None

    def _timed_and_traced(
        self, question: Question, setting: StudySetting, seed: int
    ) -> tuple[Answer, Trace, Clock]:
        beliefs = question.model.freeze().state_starts[-1] * float(self._options["max_rounds"])
        level = "beliefs" if question.truth is not None and beliefs <= _MOST_TRACED_BELIEFS else True
        clock: Clock = []
        if self._simulated:
            timed = traced = self._ask(question, setting, seed, lambda _: False, trace=level)
        else:
            if self._schedules[setting.schedule] is None:
                self._load_every_kernel(setting.shards)
            timed = self._ask(question, setting, seed, lambda at: clock.append((at.updates, at.seconds)))
            # Tracing takes time, so the traced run ends where a time limit ended the other.
            last = timed.stats.updates if self._options["time_limit"] and not timed.converged else np.inf
            traced = self._ask(
                question, setting, seed, lambda at: at.updates >= last, trace=level, time_limit=None
            )
        assert traced.trace is not None
        return timed, traced.trace, clock

    def _ask(
        self,
        question: Question,
        setting: StudySetting,
        seed: int,
        stop: Callable[[Progress], object],
        **more: Any,
    ) -> Answer:
        warming = not self._simulated
        with Engine(
            question.model,
            method="bp",
            schedule=self._schedules[setting.schedule],
            damping=setting.damping,
            seed=seed,
            callback=lambda progress: warming or stop(progress),
            cluster=self._placement(setting.shards, seed),
            **self._options | more,
        ) as engine:
            if warming:
                with contextlib.suppress(RunError):  # One round of max-sum may find no possible assignment.
                    question.ask(engine)
                warming = False
            return question.ask(engine)

    def _load_every_kernel(self, shards: int) -> None:
        """The adaptive default may turn to any schedule, long after its first round."""
        if shards not in self._warmed:
            grid = generate.ising(4 + shards)
            for name in LOOPY_SCHEDULES:
                with Engine(grid, schedule=name, max_rounds=2, cluster=self._placement(shards, 0)) as engine:
                    engine.marginals()
            self._warmed.add(shards)

    def _placement(self, shards: int, seed: int) -> Any:
        cluster = self._cluster
        if self._simulated:
            slow = {shard: factor for shard, factor in cluster.stragglers.items() if shard < shards}
            return replace(cluster, workers=shards, stragglers=slow, seed=cluster.seed + seed)
        if shards == 1:
            return None
        self._actors = self._actors or cluster.runner()
        kept = _Borrowed(self._actors, close=lambda: None)
        return _Borrowed(cluster, workers=shards, runner=lambda: kept)


def _course(question: Question, trace: Trace, clock: Clock) -> np.ndarray:
    rows = [
        (
            each.round,
            each.updates,
            each.time,
            each.residual,
            question.error_of_beliefs(each.beliefs),
            each.free_energy,
            each.bytes,
            sum(each.waiting) / (sum(each.waiting) + sum(each.busy) or 1.0),
            each.schedule,
            each.damping,
        )
        for each in trace.rounds
    ]
    course = np.array(rows, ROUND)
    if clock and course.size:
        # The two runs make the same updates, unless they are asynchronous on real actors.
        updates, seconds = np.array([(0, 0.0), *clock]).T
        course["seconds"] = np.interp(
            course["updates"] * updates[-1] / max(course["updates"][-1], 1), updates, seconds
        )
    return course


def _detail(question: Question, trace: Trace, shards: int) -> Detail:
    spans = np.array(trace.spans).reshape(-1, 3)
    end = float(spans[:, 2].max(initial=0.0)) or 1.0
    edges, busy = np.linspace(0, end, _TIME_SLICES + 1), np.zeros((shards, _TIME_SLICES))
    for shard in np.unique(spans[:, 0]):
        times = np.sort(spans[spans[:, 0] == shard, 1:], axis=0)
        lengths = times[:, 1] - times[:, 0]
        worked = np.cumsum(lengths)[:, None] - lengths[:, None] * [1, 0]
        busy[int(shard)] = np.diff(np.interp(edges, times.ravel(), worked.ravel())) / edges[1]
    counts, degrees = trace.updates_by_variable, np.where(question.degrees > 0, question.degrees, np.nan)
    return Detail(None if counts is None else counts / degrees, busy, end)
