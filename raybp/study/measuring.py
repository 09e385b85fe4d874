"""Running one setting on one question, with times that hold neither compiling nor tracing.

On a real clock a setting runs twice: traced for its course, and untraced for its figures. The first leaves every
kernel and module loaded for the second, which follows a one-round query that cuts the graph and loads the shards.
A run during which anything was compiled all the same is made again. In virtual time one run does.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp import generate
from raybp.display import printable
from raybp.engine import Engine
from raybp.errors import ImpossibleEvidenceError, RaybpError, RunError
from raybp.limits import Compiling
from raybp.quantities import core_count
from raybp.results.stats import Progress
from raybp.results.trace import Trace
from raybp.runtime.costs import Cost
from raybp.runtime.simulated import SimulatedCluster
from raybp.study.calibration import Borrowed, calibrate
from raybp.study.question import Answer, Question
from raybp.study.records import ROUND, Detail, StudyRun, StudySetting, Values
from raybp.study.sweeps import Entrant

_MOST_TRACED_BELIEFS = 3e7  # States times rounds.
_TIME_SLICES = 400
_LONGEST_FAILURE = 1000
_MOST_TRIES = 3

Clock = list[tuple[int, float]]  # (updates, seconds) along an untraced run.
Costs = dict[tuple[Values, StudySetting], Mapping[str, Cost]]


class Bench:
    """Places engines. On a real cluster they take turns on one set of actors, which thus stay warm."""

    def __init__(
        self,
        cluster: Any,
        entrants: dict[str, Entrant],
        options: dict[str, Any],
        calibrate: Any,
        costs: Costs,
    ) -> None:
        """calibrate: as in Study. costs: where to keep those that are measured."""
        self._calibrate, self._costs = calibrate, costs
        self._cluster, self._entrants, self._options = cluster, entrants, options
        self._simulated = isinstance(cluster, SimulatedCluster)
        self._actors: Any = None
        self._warmed: set[int] = set()
        self._compiled, self._shards_used = 0.0, 1  # Of the last query.

    def close(self) -> None:
        if self._actors is not None:
            self._actors.close()
        self._actors, self._warmed = None, set()

    def measure(
        self, question: Question, setting: StudySetting, seed: int, traced: bool, detailed: bool
    ) -> StudyRun:
        """Return the record of a run, also of one that fails."""
        record = StudyRun(
            setting=setting,
            seed=seed,
            task=question.task,
            placement="simulated" if self._simulated else "actors" if setting.shards > 1 else "process",
            outcome="failed",
            tolerance=self._options["tolerance"],
            variant=question.variant,
            parameters=self._entrants[setting.schedule].parameters,
        )
        try:
            answer, trace, clock = self._timed_and_traced(question, setting, seed, traced, detailed)
        except ImpossibleEvidenceError:
            raise
        except Exception as error:  # A user's schedule may raise anything, even while it is copied.
            if record.placement == "actors":
                self.close()
            cause = str(error) if isinstance(error, RaybpError) else f"{type(error).__name__}: {error}"
            return replace(record, failure=printable(cause, _LONGEST_FAILURE))
        stats = answer.stats
        record = replace(
            record,
            outcome="converged" if answer.converged else stats.diagnosis or "stopped",
            rounds=stats.updates / max(int(question.degrees.sum()), 1),
            updates=stats.updates,
            seconds=stats.seconds,
            residual=stats.residual,
            bytes=stats.bytes,
            recoveries=stats.recoveries,
            shards_used=self._shards_used,
            threads=self._options["threads"] or self._threads(setting.shards),
            **question.scores(answer),
        )
        if trace is None:
            return record
        course = _course(question, trace, clock)
        return replace(
            record,
            waiting_share=float(course["waiting_share"][-1]) if course.size else None,
            staleness=trace.staleness if trace.deliveries else None,
            course=course,
            detail=_detail(question, trace, self._shards_used) if detailed else None,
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
        self, question: Question, setting: StudySetting, seed: int, traced: bool, is_first: bool
    ) -> tuple[Answer, Trace | None, Clock]:
        beliefs = question.model.freeze().state_starts[-1] * float(self._options["max_rounds"])
        level = "beliefs" if question.truth is not None and beliefs <= _MOST_TRACED_BELIEFS else True
        ask = partial(self._ask, question, setting, seed)
        if self._simulated:
            answer = ask(None, trace=traced and level)
            return answer, answer.trace, []
        if self._entrants[setting.schedule].schedule is None:
            self._load_every_kernel(setting.shards)
        if not traced or not self._options["time_limit"]:
            trace = ask(None, trace=level).trace if traced else None
            answer, clock = self._timed(ask)
            return answer, trace, clock
        # Tracing takes time, so the traced run must end where the time limit ended the other.
        if is_first:
            ask(None)
        answer, clock = self._timed(ask)
        last = np.inf if answer.converged else answer.stats.updates
        return answer, ask(lambda at: at.updates >= last, trace=level, time_limit=None).trace, clock

    def _timed(self, ask: Callable[..., Answer]) -> tuple[Answer, Clock]:
        clock: Clock = []
        for _ in range(_MOST_TRIES):
            clock.clear()
            answer = ask(lambda at: clock.append((at.updates, at.seconds)), occasional=True)
            if not self._compiled:
                return answer, clock
        # A plug-in that compiles anew for every query.
        stats = replace(answer.stats, seconds=max(answer.stats.seconds - self._compiled, 0.0))
        return replace(answer, stats=stats), [(stats.updates, stats.seconds)]

    def _ask(
        self,
        question: Question,
        setting: StudySetting,
        seed: int,
        stop: Callable[[Progress], object] | None,
        occasional: bool = False,
        **more: Any,
    ) -> Answer:
        """occasional: `stop` need not hear of every round, which would slow the quickest schedules."""
        warming = not self._simulated

        def callback(progress: Progress) -> object:
            return warming or (stop and stop(progress))

        with Engine(
            question.model,
            method="bp",
            schedule=self._entrants[setting.schedule].schedule,
            damping=setting.damping,
            seed=seed,
            callback=callback if warming or stop else None,
            cluster=self._network(question, setting, seed),
            **self._options | more,
        ) as engine:
            if warming:
                with contextlib.suppress(RunError):  # One round of max-sum may find no possible assignment.
                    question.ask(engine)
                warming = False
            callback.occasional, before = occasional, Compiling.in_all  # type: ignore[attr-defined]
            answer = question.ask(engine)
            self._compiled = Compiling.in_all - before
            self._shards_used = (
                answer.stats.actors or engine.plan(task=question.task, **question.query).shards
            )
            return answer

    def _load_every_kernel(self, shards: int) -> None:
        """The adaptive default may turn to another schedule, long after its first round."""
        if shards not in self._warmed:
            grid = generate.ising(4 + shards)
            for name in ("synchronous", "frontier", "residual"):
                with Engine(grid, schedule=name, max_rounds=2, cluster=self._placement(shards, 0)) as engine:
                    engine.marginals()
            self._warmed.add(shards)

    def _network(self, question: Question, setting: StudySetting, seed: int) -> Any:
        """Return the placement of a run. Each setting's costs are measured once, on its first seed."""
        network, actors = (
            self._placement(setting.shards, seed),
            self._calibrate is not True and self._calibrate,
        )
        if not self._calibrate:
            return network
        key = question.variant, setting._replace(shards=actors.workers) if actors else setting
        if key not in self._costs:
            schedule = self._entrants[setting.schedule].schedule
            options: dict[str, Any] = self._options | {
                "damping": setting.damping,
                "seed": seed,
                "ask": question.ask,
            }
            self._costs[key] = calibrate(
                question.model, schedule, network, cluster=actors or None, **options
            ).costs
        return replace(network, costs=self._costs[key])

    def _threads(self, shards: int) -> int:
        return int(self._cluster.threads_per_shard(shards)) if self._simulated or shards > 1 else core_count()

    def _placement(self, shards: int, seed: int) -> Any:
        cluster = self._cluster
        if self._simulated:
            slow = {shard: factor for shard, factor in cluster.stragglers.items() if shard < shards}
            return replace(cluster, workers=shards, stragglers=slow, seed=cluster.seed + seed)
        if shards == 1:
            return None
        self._actors = self._actors or cluster.runner()
        kept = Borrowed(self._actors, close=lambda: None)
        return Borrowed(cluster, workers=shards, runner=lambda: kept)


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
