"""What loopy propagation adds to the convergence loop: many rounds in a command, and rounds with no barrier."""

import math
from collections.abc import Callable
from typing import Any

from raybp import tuning
from raybp.graph.partition import Cut
from raybp.methods.fixed_point import FixedPoint
from raybp.methods.iterative import Beliefs, Round, Setting
from raybp.methods.loopy.schedules.sequential import Sequential, stages_across
from raybp.methods.loopy.schedules.synchronous import Synchronous
from raybp.methods.loopy.shard import LoopyShard
from raybp.runtime.runner import Report
from raybp.runtime.shard import Command, Result, command


class LoopyIteration(FixedPoint):
    """Iterates loopy shards to a fixed point."""

    cut: Cut | None
    is_forest: Callable[[], bool]  # A forest has one fixed point, which damping can only delay.

    def apply(self, setting: Setting) -> None:
        stages: list[Any] = [[] for _ in self.counts]
        if type(setting.schedule) is Sequential and self.cut is not None:
            stages = stages_across(self.problem.model, self.cut)
        self.call([command(LoopyShard.set_schedule, setting.schedule, own) for own in stages])

    def call(self, commands: Command[Result] | list[Command[Result]]) -> list[Result]:
        """A schedule's round is cut short when the run is over."""
        return self.run.call(commands, lambda _: self.run.is_over)

    def advance(self, rounds: int = 1) -> list[Round]:
        options, counters, schedule = self.options, self.counters, self.ladder.setting.schedule
        alone = len(self.counts) == 1
        if (
            counters.damping
            and self.tolerance
            and 2 * counters.updates >= self.most_updates
            and self.is_forest()
        ):
            counters.damping = 0.0
        if getattr(schedule, "asynchronous", False) and not alone and not self.ladder.adapts:
            return self._run_freely()
        # A simulation always goes round by round, so that a trace does not change its time.
        followed = self.run.trace or options.callback or options.time_limit or self.run.simulated
        if (
            isinstance(schedule, Synchronous)
            and not (followed or self.ladder.adapts)
            and (alone or not self.tolerance)
        ):
            left = self._unwatched_updates() / self.total
            rounds = max(1, int(min(left, tuning.UPDATES_PER_COMMAND / self.total)))
            rounds = rounds if alone else min(rounds, tuning.SHARED_ROUNDS_PER_COMMAND)
        return super().advance(rounds)

    def update_undamped(self) -> bool:
        if self.is_forest():
            self.counters.damping = 0.0
            return False
        return super().update_undamped()

    def _unwatched_updates(self) -> float:
        """Return the updates left before the last part of the run, which is watched round by round."""
        return self.most_updates * (1 - tuning.WATCHED_SHARE * bool(self.tolerance)) - self.counters.updates

    def _run_freely(self) -> list[Round]:
        """Let shards run until all seem idle. That may be a false alarm: only a check claims convergence."""
        run, counters, latest = self.run, self.counters, dict[int, Beliefs]()
        noted = counters.updates

        def observe(reports: list[Report]) -> bool:
            nonlocal noted
            statuses = [report.status for report in reports]
            latest.update((shard, report.snapshot) for shard, report in enumerate(reports) if report.snapshot)
            updates = counters.updates + sum(s.updates for s in statuses)
            residual = max(s.residual for s in statuses)
            if updates >= noted + self.total / 4 and residual:
                noted = updates
                counters.history.append((updates / self.total, residual))
                if run.trace and len(latest) == len(reports):
                    self.trace_round(updates, residual, [latest[shard] for shard in sorted(latest)], reports)
            quiet = all(s.idle for s in statuses) and sum(s.sent - s.received for s in statuses) == 0
            saving = updates > counters.updates and self.snapshots is not None and self.snapshots.due
            return self.report(updates, updates / self.total, residual) or quiet or saving or self.must_stop()

        left = max(self._unwatched_updates(), min(self.total, self.most_updates - counters.updates))
        steps = (min(tuning.UPDATES_PER_FREE_STEP, max(count // 8, 64)) for count in self.counts)
        commands = [
            command(LoopyShard.run_freely, counters.damping, math.ceil(left * count / self.total), step)
            for count, step in zip(self.counts, steps, strict=True)
        ]
        shards = run.call(commands, observe, closely=True)
        run.call(command(LoopyShard.flush))
        return [Round(sum(each.updates for each in shards), max(each.residual for each in shards))]
