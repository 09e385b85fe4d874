"""Loopy propagation: the driver's side of rounds, convergence checks and adaptation."""

import math
from copy import copy
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Floats
from raybp.graph.partition import Cut
from raybp.methods.loopy.schedules.adaptive import Adaptive
from raybp.methods.loopy.schedules.sequential import Sequential, stages_across
from raybp.methods.loopy.schedules.synchronous import Synchronous
from raybp.methods.loopy.shard import Beliefs, Check, Round, RunSettings
from raybp.methods.tasks import all_probabilities
from raybp.model.query import Query
from raybp.results.stats import Stats
from raybp.runtime.run import LOG, Run
from raybp.runtime.runner import Report
from raybp.runtime.snapshots import Counters, Snapshots
from raybp.schedules import find_schedule, name_of

_SAVED = (
    "updates",
    "checks",
    "residual",
    "history",
    "path",
    "damping",
    "check_below",
    "check_after",
    "adapted_to",
)


class Propagation:
    """One run on loaded shards, from `start` (see LoopyProgram.begin) to convergence or a limit."""

    def __init__(self, run: Run, query: Query, cut: Cut | None, maximise: bool, on_forest: bool) -> None:
        self._run, self._options, self._query, self._cut = run, run.options, query, cut
        self._maximise, self._on_forest = maximise, on_forest
        run.resumable = True
        self._counts, bounds = zip(*run.command("prepare", maximise), strict=True)
        self._total = max(sum(self._counts), 1)
        self._budget = self._options.max_rounds * self._total
        finite = np.abs(query.log_weights[query.log_weights > -np.inf])
        level = self._options.trace
        self.settings = RunSettings(
            sum(bounds) + float(finite.sum()) + 1.0,
            float(self._options.tolerance),
            self._options.seed,
            traced=level is not None,
            records_beliefs=level in ("beliefs", "messages"),
            records_messages=run.records_messages,
        )
        self.converged = False
        self._updates = self._checks = 0
        self._residual = math.inf
        self._history: list[tuple[float, float]] = []  # (rounds, residual)
        self._path = (0.0, 0.0)
        self._stalled = False
        self._adaptive: Adaptive | None = None
        self._adapted_to: list[tuple[float, float]] = []  # All that `_adaptive` has been told.
        self._schedule: Any = None
        self._damping = 0.0
        self._check_below, self._check_after = self.settings.tolerance, 0

    @property
    def _rounds(self) -> float:
        return self._updates / self._total

    def converge(self, start: bool) -> None:
        run, options = self._run, self._options
        run.command("begin", self._query, self.settings, start)
        self._snapshots = Snapshots(run, self._query, self._maximise, start, self._total)
        saved = self._snapshots.resume()
        if options.loopy_schedule is None and self.settings.tolerance:
            self._adaptive = Adaptive(self._total, any(run.aside("vectorises")), options.damping)
            for told in saved["adapted_to"] if saved else ():
                self._adaptive.changes_after(*told)
            self._adapt()
        else:
            self._use(options.loopy_schedule or Synchronous(), options.damping or 0.0)
        if saved:
            LOG.warning("Resuming from round %s.", f"{saved['rounds']:,}")
            vars(self).update({f"_{name}": copy(saved[name]) for name in _SAVED})
            if saved["converged"]:
                self._check()
        if not self.converged:
            self._iterate()
            self._snapshots.save_last(self._counters(), run.stopped or run.seconds_left <= 0)
        if self.settings.tolerance and not self.converged:
            self._check()

    def _iterate(self) -> None:
        run, options, tolerance = self._run, self._options, self.settings.tolerance
        idle_checks, stop = 0, False
        while self._updates < self._budget and self._checks <= options.max_rounds and not stop:
            if self._snapshots.due:
                self._snapshots.save(self._counters())
            last, stop = self._note(self._advance())
            if self._on_forest and tolerance and 2 * self._updates >= self._budget:
                self._damping = 0.0  # A forest has one fixed point, which damping can only delay.
            idle_checks = 0 if last.updates else idle_checks
            if not tolerance:
                stop |= not last.updates
            elif (
                not last.updates
                or last.residual < self._check_below
                or (last.residual < tolerance and self._updates >= self._check_after)
            ):
                check = self._check()
                if self.converged:
                    return
                if not last.updates and check.residual < tolerance:
                    stop |= self._note(
                        self._rounds_of(run.command("nudge", self._damping, each=self._allowances()))
                    )[1]
                elif not last.updates:
                    idle_checks += 1
                    stop = self._stalled = idle_checks > 1
                    run.command("wake")
            if self._adaptive and not stop:
                self._adapted_to.append((self._rounds, last.residual))
                if self._adaptive.changes_after(self._rounds, last.residual):
                    self._adapt()

    def _counters(self) -> Counters:
        counters = {name: copy(getattr(self, f"_{name}")) for name in _SAVED}
        return counters | {"rounds": int(self._rounds), "converged": bool(self.converged)}

    def finish(self) -> tuple[Floats, float]:
        """Return all beliefs and the Bethe log Z."""
        run = self._run
        shards: list[Beliefs] = run.command("finish")
        log_z = sum(each.log_z for each in shards) + self._query.log_constant
        if log_z == -np.inf:
            raise self._query.impossible(run.model)
        if run.trace:
            run.trace.updates_by_variable = np.zeros(run.model.variable_count, np.int64)
            for variables, counts in run.aside("visits"):
                run.trace.updates_by_variable[variables] += counts
        return self._joined(shards), log_z

    def stats(self) -> Stats:
        return self._run.stats(
            "bp",
            name_of(self._schedule),
            damping=self._damping,
            rounds=min(math.ceil(self._rounds), self._options.max_rounds),
            updates=self._updates,
            residual=self._residual,
            diagnosis=None if self.converged else self._diagnosis(),
        )

    def _adapt(self) -> None:
        assert self._adaptive is not None
        self._use(find_schedule(self._adaptive.setting.schedule), self._adaptive.setting.damping)

    def _use(self, schedule: Any, damping: float) -> None:
        self._schedule, self._damping = schedule, float(damping)
        stages: list[list[Any]] = [[] for _ in self._counts]
        if type(schedule) is Sequential and self._cut is not None:
            stages = stages_across(self._run.model, self._cut)
        self._run.command(
            "use", None if isinstance(schedule, Synchronous) else schedule, each=[(own,) for own in stages]
        )

    def _allowances(self) -> list[tuple[int]]:
        """Share out the updates that are left."""
        return [(-(-(self._budget - self._updates) * count // self._total),) for count in self._counts]

    def _advance(self) -> list[Round]:
        run, alone = self._run, len(self._counts) == 1
        if getattr(self._schedule, "asynchronous", False) and not alone and not self._adaptive:
            return self._run_freely()
        rounds = 1
        followed = run.trace or self._options.callback or self._options.time_limit or self._adaptive
        if (
            isinstance(self._schedule, Synchronous)
            and not followed
            and (alone or not self.settings.tolerance)
        ):
            unwatched = 1 - tuning.WATCHED_SHARE if self.settings.tolerance else 1
            left = self._options.max_rounds * unwatched - self._rounds
            rounds = max(1, int(min(left, tuning.UPDATES_PER_COMMAND / self._total)))
            rounds = rounds if alone else min(rounds, tuning.SHARED_ROUNDS_PER_COMMAND)
        settled_at = self.settings.tolerance if alone else None
        return self._rounds_of(
            run.command("advance", self._damping, rounds, settled_at, each=self._allowances())
        )

    @staticmethod
    def _rounds_of(shards: list[list[Round]]) -> list[Round]:
        return [
            Round(sum(r.updates for r in each), max(r.residual for r in each))
            for each in zip(*shards, strict=True)
        ]

    def _run_freely(self) -> list[Round]:
        """Let shards run until all seem idle. That may be a false alarm: only `_check` claims convergence."""
        run = self._run
        snapshots: dict[int, Beliefs] = {}
        told = self._updates

        def observe(reports: list[Report]) -> bool:
            nonlocal told
            statuses = [report.status for report in reports]
            snapshots.update(
                (shard, report.snapshot) for shard, report in enumerate(reports) if report.snapshot
            )
            updates, residual = (
                self._updates + sum(s.updates for s in statuses),
                max(s.residual for s in statuses),
            )
            if updates >= told + self._total / 4 and residual:
                told = updates
                self._history.append((updates / self._total, residual))
                if run.trace and len(snapshots) == len(reports):
                    self._trace_round(
                        updates, residual, [snapshots[shard] for shard in sorted(snapshots)], reports
                    )
            quiet = all(s.idle for s in statuses) and sum(s.sent - s.received for s in statuses) == 0
            saving = updates > self._updates and self._snapshots.due
            return run.tell("bp", updates / self._total, updates, residual, None) or quiet or saving

        # Stop short of the limit, so that what remains can be watched round by round.
        share = 1 - tuning.WATCHED_SHARE if self.settings.tolerance else 1
        left = max(self._budget * share - self._updates, min(self._total, self._budget - self._updates))
        each = [
            (math.ceil(left * count / self._total), min(tuning.UPDATES_PER_FREE_STEP, max(count // 8, 64)))
            for count in self._counts
        ]
        shards: list[Round] = run.command(
            "run_freely", self._damping, each=each, observe=observe, closely=True
        )
        run.command("settle")
        return self._rounds_of([[each] for each in shards])

    def _note(self, rounds: list[Round]) -> tuple[Round, bool]:
        """Count finished rounds. Return the last, and whether a limit or the callback says to stop."""
        run, limit = self._run, self._options.time_limit
        for each in rounds:
            self._updates += each.updates
            if each.updates:
                self._history.append((self._rounds, each.residual))
        last = rounds[-1]
        self._residual = last.residual
        if not last.updates:
            return last, run.stopped or run.seconds_left <= 0
        if run.trace:
            self._trace_round(self._updates, last.residual, run.aside("snapshot"), [])
        late = self._updates >= self._budget * (1 - tuning.WATCHED_SHARE) or (
            limit and run.seconds_left < limit * tuning.WATCHED_SHARE
        )
        if late and self.settings.tolerance:
            travelled, displaced = map(sum, zip(*run.aside("track"), strict=True))
            self._path = (travelled, displaced)
        return last, run.tell("bp", self._rounds, self._updates, last.residual, None)

    def _trace_round(
        self, updates: int, residual: float, shards: list[Beliefs], running: list[Report]
    ) -> None:
        log_z = sum(each.log_z for each in shards) + self._query.log_constant
        self._run.add_round(
            running,
            round=updates / self._total,
            updates=updates,
            residual=residual,
            free_energy=None if self._maximise or log_z == -np.inf else -log_z,
            schedule=name_of(self._schedule),
            damping=self._damping,
            beliefs=self._joined(shards) if self.settings.records_beliefs else None,
        )

    def _joined(self, shards: list[Beliefs]) -> Floats:
        return all_probabilities(
            self._run.model, self._query, [(each.variables, each.probabilities) for each in shards]
        )

    def _check(self) -> Check:
        """On a forest, messages must also settle in logs, where a tiny weight can still decide the answer."""
        tolerance = self.settings.tolerance
        shards: list[Check] = self._run.command("check", self._on_forest)
        check = Check(*(max(column) for column in zip(*shards, strict=True)))
        self._checks, self._residual = self._checks + 1, check.residual
        self.converged = check.residual < tolerance and not check.unsettled
        if self._on_forest and check.residual < tolerance and not self.converged:
            self._damping = 0.0  # Damped, a weight of exp(-1e4) would take thousands of rounds to reach.
        # Look again when the beliefs should have settled too, or after a tenth as much work again.
        self._check_below = check.residual * min(tolerance / max(check.belief_move, tolerance), 0.9)
        self._check_after = self._updates * 11 // 10
        return check

    def _diagnosis(self) -> str:
        if self._run.stopped or not self.settings.tolerance:
            return "stopped"
        if self._stalled and self._rounds < self._options.max_rounds - 1:
            return "stalled"
        travelled, displaced = self._path
        ends = [
            max((r for at, r in self._history if low < at / self._rounds <= high), default=0.0)
            for low, high in ((0.4, 0.7), (0.7, 1.0))
        ]
        if ends[1] < self.settings.tolerance <= self._residual:
            return "stalled"  # The schedule keeps to messages that have settled.
        shrinking = ends[1] < 0.7 * ends[0]
        return "oscillating" if displaced < 0.6 * travelled and not shrinking else "slow"
