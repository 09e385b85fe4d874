"""The convergence loop of every iterative method: rounds, checks, changes of setting, snapshots and diagnosis."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from raybp import tuning
from raybp.limits import LEEWAY, check_limits
from raybp.methods.base import Problem, all_probabilities
from raybp.methods.iterative import Beliefs, IterativeShard, Ladder, Round, Setting
from raybp.model.fingerprints import digest
from raybp.request.tasks import Task
from raybp.results.stats import Stats
from raybp.runtime.run import LOG
from raybp.runtime.runner import Report
from raybp.runtime.shard import Command, Result, command
from raybp.runtime.snapshots import Snapshots
from raybp.schedules import fingerprint_of, name_of


@dataclass
class Counters:
    """The driver's whole state. Checkpoints hold it as JSON, under these names."""

    check_below: float  # The next check comes when a round's residual is below this,
    check_after: int = 0  # or is below the tolerance after so many updates.
    updates: int = 0
    checks: int = 0
    residual: float = math.inf
    damping: float = 0.0
    history: list[tuple[float, float]] = field(default_factory=list)  # (rounds, residual)
    adapted_to: list[tuple[float, float]] = field(default_factory=list)  # All that the ladder has been told.
    # How far beliefs travelled late in the run, and how far that took them.
    path: tuple[float, float] = (0.0, 0.0)


class FixedPoint:
    """Drives loaded shards, which hold `counts` messages each, to convergence or to a limit.

    finishing_seconds: what is kept back from a time limit, for the work that follows the last round.
    """

    seconds_per_message = tuning.LOOPY_SECONDS_PER_MESSAGE  # Until a round has been timed.

    def __init__(
        self,
        problem: Problem,
        method: str,
        counts: Sequence[int],
        ladder: Ladder,
        finishing_seconds: float = 0.0,
    ) -> None:
        self.problem, self.run, self.options, self.method = problem, problem.run, problem.options, method
        self.counts, self.ladder, self.tolerance = counts, ladder, problem.options.tolerance
        self.total = max(sum(counts), 1)
        self.most_updates = self.options.max_rounds * self.total
        self.counters, self.converged = Counters(self.tolerance), False
        self.snapshots: Snapshots | None = None
        self.rounds_before, self.updates_before = 0.0, 0  # Of earlier graphs, for the trace and the callback.
        self._finishing_seconds, self._round_seconds = finishing_seconds, (0.0, 0.0)
        self._stalled = False

    @property
    def rounds(self) -> float:
        return self.counters.updates / self.total

    def resume(self, question: str, warm: bool | str = False) -> None:
        """Take snapshots from now on, and go on from the last one if there is one for this `question`."""
        self.snapshots = Snapshots(self.run, lambda: self._identity(question, warm), self.total)
        if saved := self.snapshots.resume():
            LOG.warning("Resuming from round %s.", f"{saved['rounds']:,}")
            self.counters = Counters(**{each.name: copy(saved[each.name]) for each in fields(Counters)})
            self.converged = saved["converged"]
            for told in self.counters.adapted_to:
                self.ladder.changes_after(*told)

    def converge(self) -> None:
        self.apply(self.ladder.setting)
        if not self.counters.updates:
            self.counters.damping = self.ladder.setting.damping
        if self.converged:
            self._check()
        if not self.converged:
            self._iterate()
            if self.snapshots and self.options.checkpoint is not None:
                self.snapshots.save_last(self._saved(), self.run.is_over or self.must_stop())
        if self.tolerance and not self.converged and self.has_time_to_check():
            self._check()

    def stats(self) -> Stats:
        counters = self.counters
        return self.run.stats(
            self.method,
            self.schedule_name,
            damping=counters.damping,
            rounds=min(math.ceil(self.rounds), self.options.max_rounds),
            updates=self.updates_before + counters.updates,
            residual=min(counters.residual, 2.0),
            diagnosis=None if self.converged else self._diagnosis(),
        )

    # What a method may override.

    @property
    def schedule_name(self) -> str:
        schedule = self.ladder.setting.schedule
        return schedule if isinstance(schedule, str) else name_of(schedule)

    def apply(self, setting: Setting) -> None:
        """Tell the shards of a new setting."""
        self.call(command(IterativeShard.set_schedule, setting.schedule))

    def call(self, commands: Command[Result] | list[Command[Result]]) -> list[Result]:
        return self.run.call(commands)

    def advance(self, rounds: int = 1) -> list[Round]:
        """Run at least part of a round, and return each round's totals over the shards."""
        return self._update(IterativeShard.advance, self.counters.damping, rounds)

    def seems_settled(self, last: Round) -> bool:
        """Return whether a check is worth making after this round."""
        counters = self.counters
        return last.residual < (
            self.tolerance if counters.updates >= counters.check_after else counters.check_below
        )

    def length_of(self, done: Round) -> float:
        """Return how many rounds of its patience the ladder has spent on this one."""
        return done.updates / self.total

    def gives_up(self) -> bool:
        """Return whether to stop as oscillating, now that a setting has run out of patience."""
        return False

    def unwatched_rounds(self, updates: float, length: float) -> int:
        """Return how many rounds of at most this length one command may run. That number changes no result."""
        run, callback = self.run, self.options.callback
        # A simulation always goes round by round, so that a trace does not change its time.
        if (
            run.trace
            or run.simulated
            or (callback and not getattr(callback, "occasional", False))
            or self.is_late()
        ):
            return 1
        allowed = min(tuning.SECONDS_PER_COMMAND, (run.seconds_left - self._finishing_seconds) / 4)
        shards = len(self.counts)
        seconds = self._round_seconds[1] or self.total / shards * self.seconds_per_message + 1e-3 * (
            shards - 1
        )
        return int(max(1, min(updates / self.total / length, allowed / seconds)))

    def must_stop(self) -> bool:
        """Return whether another round and the finishing would overrun the time limit."""
        # One slow round may only have been compiling.
        needed = min(self._round_seconds) + self._finishing_seconds
        return not self.run.simulated and self.run.seconds_left < needed - LEEWAY / 2

    def has_time_to_check(self) -> bool:
        is_cheap = self.run.simulated or self._finishing_seconds < LEEWAY / 2
        return is_cheap or not (self.run.is_over or self.must_stop())

    def is_late(self) -> bool:
        """Return whether the run is in its last part, in which the beliefs' path is recorded."""
        late = self.run.seconds_left < self.run.allowed * tuning.WATCHED_SHARE and self.options.timed
        return late or self.counters.updates >= self.most_updates * (1 - tuning.WATCHED_SHARE)

    def update_undamped(self) -> bool:
        """Update the messages to beliefs that are far off, though no message seems to move. Return whether to stop.

        Damped, a weight of exp(-1e4) takes thousands of rounds to reach, so these messages go undamped.
        """
        self.counters.check_after = 0
        return self._count(self._update(IterativeShard.update_unsettled, 0.0))[1]

    def trace_round(
        self, updates: int, residual: float, shards: list[Beliefs], running: Sequence[Report] = ()
    ) -> None:
        problem, beliefs = self.problem, None
        log_z = sum(each.log_z for each in shards) + problem.query.log_constant + problem.log_constant
        if self.run.observer.records_beliefs:
            pieces = [(each.variables, each.probabilities) for each in shards]
            beliefs = problem.restore_probabilities(all_probabilities(problem.model, problem.query, pieces))
            size = beliefs.nbytes * (len(self.run.trace.rounds) + 1) if self.run.trace else 0
            check_limits("The trace of beliefs", size, remedy="Raise the limit, or use trace=True.")
        self.run.trace_round(
            running,
            round=self.rounds_before + updates / self.total,
            updates=self.updates_before + updates,
            residual=residual,
            free_energy=None if problem.task is Task.MAP or log_z == -np.inf else -log_z,
            schedule=self.schedule_name,
            damping=self.counters.damping,
            beliefs=beliefs,
        )

    def _iterate(self) -> None:
        counters, tolerance, idle_checks, stop = self.counters, self.tolerance, 0, False
        most_checks, clocks = self.options.max_rounds, list[tuple[int, bool]]()
        while counters.updates < self.most_updates and counters.checks <= most_checks and not stop:
            if self.snapshots and self.snapshots.due:
                self.snapshots.save(self._saved())
            start, rounds = self.run.seconds, self.advance()
            self._round_seconds = self._round_seconds[1], (self.run.seconds - start) / len(rounds)
            last, stop = self._count(rounds)
            idle_checks = 0 if last.updates else idle_checks
            if not tolerance:
                stop |= not last.updates
            elif (self.seems_settled(last) or not last.updates) and not (
                stop and not self.has_time_to_check()
            ):
                residual, belief_move = self._check()
                if self.converged:
                    return
                if residual < tolerance and belief_move**2 >= tolerance and counters.damping and not stop:
                    stop = self.update_undamped()
                elif residual < tolerance and not last.updates:
                    stop |= self._count(self._update(IterativeShard.update_unsettled, counters.damping))[1]
                elif not last.updates:
                    before, clocks = clocks, self.run.call_untraced(command(IterativeShard.clock))
                    idle_checks = idle_checks + 1 if clocks == before else 1
                    self._stalled = idle_checks > 1
                    if self._stalled and (waiting := [s for s, (_, waits) in enumerate(clocks) if waits]):
                        self.run.warn_once(
                            f"The schedule {self.schedule_name} returned WAIT on {len(waiting)} of {len(clocks)} "
                            f"shards, such as shard {waiting[0]}, but no shard has news to send."
                        )
                    stop |= self._stalled
                    self.call(command(IterativeShard.mark_all_stale))
            if self.ladder.adapts and not stop:
                self._adapt(rounds)
                stop = self.ladder.exhausted

    def _adapt(self, rounds: list[Round]) -> None:
        """Tell the ladder of each round. Only the last can change the setting."""
        ladder, told = self.ladder, self.counters.adapted_to
        for each in rounds:
            told.append((ladder.patience.rounds + self.length_of(each), each.residual))
            if ladder.changes_after(*told[-1]):
                self.counters.damping = ladder.setting.damping
                self.apply(ladder.setting)
                ladder.exhausted = self.gives_up()

    def _update(self, function: Any, *arguments: Any) -> list[Round]:
        """Run a command that updates messages, giving each shard its share of the updates that are left."""
        left = self.most_updates - self.counters.updates
        shares = (-(-left * count // self.total) for count in self.counts)
        shards: list[list[Round]] = self.call([command(function, *arguments, share) for share in shares])
        if len(shards) == 1:
            return shards[0]
        return [
            Round(sum(r.updates for r in each), max(r.residual for r in each))
            for each in zip(*shards, strict=True)
        ]

    def _count(self, rounds: list[Round]) -> tuple[Round, bool]:
        """Count finished rounds. Return the last, and whether a limit or the callback says to stop."""
        run, counters, last, before = self.run, self.counters, rounds[-1], self.rounds
        for each in rounds:
            counters.updates += each.updates
            if each.updates:
                counters.history.append((counters.updates / self.total, each.residual))
        counters.residual = last.residual
        if not last.updates:
            return last, run.is_over
        if run.trace:
            beliefs = command(IterativeShard.beliefs, run.observer.records_beliefs)
            self.trace_round(counters.updates, last.residual, run.call_untraced(beliefs, for_trace=True))
        # This reads every belief, which would be most of a short round.
        if self.tolerance and self.is_late() and int(4 * self.rounds) > int(4 * before):
            paths = run.call_untraced(command(IterativeShard.record_drift), for_trace=True)
            travelled, displaced = map(sum, zip(*paths, strict=True))
            counters.path = travelled, displaced
        totals = self.updates_before + counters.updates, self.rounds_before + self.rounds
        return last, self.report(*totals, last.residual) or self.must_stop()

    def report(self, updates: int, rounds: float, residual: float) -> bool:
        """Tell the callback, and return whether it or the time limit says to stop."""
        return self.run.report_progress(self.method, updates, rounds, residual)

    def _check(self) -> tuple[float, float]:
        """Decide `converged`, which nothing else does. Return how far a message and a belief would move."""
        counters, tolerance = self.counters, self.tolerance
        residual, belief_move = map(max, zip(*self.call(command(IterativeShard.check)), strict=True))
        counters.checks, counters.residual = counters.checks + 1, residual
        self.converged = bool(max(residual, belief_move) < tolerance)
        # Look again when the beliefs should have settled too, or after a tenth as much work again.
        counters.check_below = residual * min(tolerance / max(belief_move, tolerance), 0.9)
        counters.check_after = counters.updates * 11 // 10
        return residual, belief_move

    def _saved(self) -> dict[str, Any]:
        counters = {name: copy(value) for name, value in vars(self.counters).items()}
        return counters | {"rounds": int(self.rounds), "converged": self.converged}

    def _identity(self, question: str, warm: bool | str) -> dict[str, Any]:
        """Return all that decides the messages, as the checkpoint format names it."""
        options, query = self.options, self.problem.query
        on_disk = options.checkpoint is not None
        model, conditions = self.problem.source.fingerprints(query) if on_disk else (None, digest(query))
        return {
            "model": model,
            "evidence, likelihood or intervention": conditions,
            "question": question,
            "schedule": fingerprint_of(options.loopy_schedule),
            "damping": options.damping,
            "tolerance": options.tolerance,
            "seed": options.seed,
            "start": digest(warm),
        }

    def _diagnosis(self) -> str:
        if self.run.stopped or not self.tolerance:
            return "stopped"
        if self._stalled and self.rounds < self.options.max_rounds - 1:
            return "stalled"
        if self.ladder.exhausted:
            return "oscillating"
        if self._largest_residual(0.7, 1.0) < self.tolerance <= self.counters.residual:
            return "stalled"  # The schedule keeps to messages that have settled.
        return "oscillating" if self.oscillates(0.7) else "slow"

    def oscillates(self, share: float) -> bool:
        """Return whether the beliefs come back to where they were, and the residual keeps this share of its size."""
        travelled, displaced = self.counters.path
        middle, end = self._largest_residual(0.4, 0.7), self._largest_residual(0.7, 1.0)
        return displaced < 0.6 * travelled and end >= share * middle

    def _largest_residual(self, low: float, high: float) -> float:
        """Return the largest between these shares of the run."""
        rounds = self.rounds
        return max(
            (residual for at, residual in self.counters.history if low < at / rounds <= high), default=0.0
        )
