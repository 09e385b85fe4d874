"""Loopy belief propagation: the driver's side."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.errors import Contradiction
from raybp.graph.incidence import Incidence
from raybp.graph.partition import Cut
from raybp.limits import LEEWAY
from raybp.methods.base import (
    APPROXIMABLE,
    Cases,
    CaseSolutions,
    Method,
    MethodPlan,
    NoAnswer,
    Problem,
    Solution,
)
from raybp.methods.fixed_point import FixedPoint
from raybp.methods.iterative import Beliefs, Ladder, Round, Setting
from raybp.methods.loopy import readout
from raybp.methods.loopy.backends.kind_encoding import calls_back
from raybp.methods.loopy.cases import rounds_in_bulk, solve_cases
from raybp.methods.loopy.schedules.residual import Residual
from raybp.methods.loopy.schedules.sweeps import Frontier, Sequential, Synchronous, stages_across
from raybp.methods.loopy.shard import Course, LoopyShard, RunSettings
from raybp.methods.sharding import partition_of
from raybp.methods.sharding.partition import Partition, most
from raybp.request.tasks import Task
from raybp.runtime.options import Options
from raybp.runtime.runner import Report
from raybp.runtime.shard import Command, Result, command
from raybp.schedules import find_schedule, has_priority, name_of

_BYTES_PER_SHARED_STATE = 130
# Per message, for a schedule's indexes and queues.
_SCHEDULE_BYTES = {"synchronous": 0, "frontier": 0, "active-set": 24, "sequential": 32}
# These gain most from a shard for each thread, and keep their meaning on several shards.
_DIVISIBLE = "random", "active-set", "asynchronous", "residual", "splash", "spanning-tree"
_ANY_SCHEDULE_BYTES, _DECODING_BYTES = 64, 32


class LoopyIteration(FixedPoint):
    """Iterates loopy shards to a fixed point."""

    cut: Cut | None
    frontier_passes: int
    is_forest: Callable[[], bool]  # A forest has one fixed point, which damping can only delay.
    _latest_residual: float | None = None  # Of a run without barriers that has just ended.

    def apply(self, setting: Setting) -> None:
        stages: list[Any] = [[] for _ in self.counts]
        if type(setting.schedule) is Sequential and self.cut is not None:
            stages = stages_across(self.problem.model, self.cut)
        self.run.postpone([command(LoopyShard.set_schedule, setting.schedule, own) for own in stages])

    def call(self, commands: Command[Result] | list[Command[Result]]) -> list[Result]:
        """A schedule's round is cut short when the run is over."""
        return self.run.call(commands, lambda _: self.run.is_over)

    def advance(self, rounds: int = 1) -> list[Round]:
        counters, schedule = self.counters, self.ladder.setting.schedule
        undamps = bool(counters.damping and self.tolerance)
        if undamps and 2 * counters.updates >= self.most_updates and self.is_forest():
            counters.damping = 0.0
        # Threads keep to rounds, so that a run in one process repeats.
        is_apart = self.run.shards.placement and len(self.counts) > 1
        if getattr(schedule, "asynchronous", has_priority(schedule)) and is_apart and not self.ladder.adapts:
            return self._run_freely()
        if isinstance(schedule, Synchronous | Frontier):
            halfway = self.most_updates / 2 - counters.updates if undamps else 0
            updates = halfway if halfway > 0 else self._unwatched_updates()
            rounds = self.unwatched_rounds(
                updates, self.frontier_passes + 0.5 if isinstance(schedule, Frontier) else 1
            )
        recent = counters.history[-tuning.ENDING_ROUNDS :]
        course = Course(self.ladder.patience, self.total, counters.updates, recent)
        return self._update(LoopyShard.advance_within, course, counters.damping, rounds)

    def length_of(self, done: Round) -> float:
        """Messages that keep moving in one small place must not be given the patience of whole rounds."""
        return max(super().length_of(done), 1.0)

    def seems_settled(self, last: Round) -> bool:
        is_frontier = isinstance(self.ladder.setting.schedule, Frontier)
        is_ending = is_frontier and Frontier.is_ending(self.counters.history, self.tolerance)
        return not is_ending and super().seems_settled(last)

    def is_late(self) -> bool:
        return super().is_late() or self._share_of_short_rounds >= 1 - tuning.WATCHED_SHARE

    def gives_up(self) -> bool:
        """A spot that only drifts may take very many short rounds, and gets them."""
        return self._share_of_short_rounds >= 1 and self.oscillates(tuning.HOPELESS_SHRINKING)

    @property
    def _share_of_short_rounds(self) -> float:
        """This goes by the user's own limit, so that a run which `auto` cuts short is the start of a whole one."""
        most = tuning.SHORT_ROUNDS_PER_ROUND * self.run.options.max_rounds
        return self.ladder.patience.rounds / most * isinstance(self.ladder.setting.schedule, Residual)

    def update_undamped(self) -> bool:
        if self.is_forest():
            self.counters.damping = 0.0
            return False
        return super().update_undamped()

    def trace_round(
        self, updates: int, residual: float, shards: list[Beliefs], running: Sequence[Report] = ()
    ) -> None:
        """A run without barriers returns the largest residual of its whole length, which is old news to a trace."""
        if not running:
            residual, self._latest_residual = self._latest_residual or residual, None
        super().trace_round(updates, residual, shards, running)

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
            self._latest_residual = residual or self._latest_residual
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


class Loopy(Method):
    """Sum-product or max-sum on the factor graph itself, loops and all."""

    tasks, devices = APPROXIMABLE, ("cpu", "cuda")
    reads_parts = reads_kinds = saves_progress = keeps_messages = True

    def objection(self, options: Options) -> str | None:
        if options.order is not None and options.method != "auto":
            return "An elimination order needs an exact method, not method='bp' or a loopy schedule."
        if isinstance(options.schedule, str):
            return (
                f"The schedule {options.schedule} needs a tree, but this factor graph has loops. "
                "Use method='junction-tree', or a loopy schedule."
            )
        return None

    def plan(self, problem: Problem) -> MethodPlan:
        named, partition = problem.options.schedule, partition_of(problem)
        schedule = "synchronous" if named is None else name_of(named)
        if problem.options.device != "cpu":
            from raybp.methods.loopy import gpu

            return gpu.plan(partition, _memory(partition, schedule), partial(_propagate, problem, partition))
        # Other schedules go by the order of the messages, and a checkpoint holds them in it. On a GPU, putting the
        # results back in order would take the host a large part of the query.
        if schedule in ("synchronous", "frontier") and problem.options.checkpoint is None:
            partition.renumber(_memory(partition, "residual" if named is None else schedule))
        if _is_divisible(problem, schedule):
            divided = partition_of(problem, single_threaded=True)
            if divided.needs(_memory(divided, schedule)) <= problem.run.shards.memory_limit:
                partition = divided
        memory = _memory(partition, schedule)
        return partition.plan("bp", "Loopy propagation", memory, partial(_propagate, problem, partition))

    def answer_cases(self, problem: Problem, cases: Cases) -> CaseSolutions | None:
        options, shards = problem.options, problem.run.shards
        # These are about how one run goes, or tie each run to the last.
        in_turn = options.trace or options.warm_start or options.checkpoint or options.actor_per_node
        if in_turn or not cases.size or not isinstance(options.schedule or Synchronous(), Synchronous):
            return None
        # The CPU's threads each decode a case of their own anyway.
        in_bulk = (Task.MARGINALS,) if options.device == "cpu" else (Task.MARGINALS, Task.MAP)
        maximise = problem.task is Task.MAP
        if problem.task not in in_bulk or any(calls_back(group, maximise) for group in problem.model.groups):
            return None
        partition = partition_of(problem)
        each = partition.needs(_memory(partition, "synchronous")) * partition.count
        if options.device != "cpu":
            from raybp.methods.loopy import gpu

            return gpu.answer_cases(partition, each, cases)
        threads = int(min(shards.threads(shards.workers), shards.memory_limit / 2 // max(each, 1.0)))
        longest = partition.pass_seconds() * partition.count * rounds_in_bulk(options)
        if not threads or longest > tuning.LONGEST_SHARED_CASE:  # A step must not hold up Ctrl-C.
            return None
        return problem.run.attempt(partial(solve_cases, problem, cases, threads))


def _is_divisible(problem: Problem, schedule: str) -> bool:
    """Whether a graph in this process may get a shard for each thread."""
    options = problem.options
    if problem.run.shards.placement or problem.source.in_parts:
        return False
    # A checkpoint belongs to one partition, and must not depend on the machine's cores.
    if options.checkpoint is not None or not (schedule in _DIVISIBLE or has_priority(options.schedule)):
        return False
    # A kind in Python need not be safe on threads, and would gain nothing from them.
    return not any(map(calls_back, problem.model.groups))


def _memory(partition: Partition, schedule: str) -> Any:
    """Return the bytes of each shard's tables, messages, beliefs and queues."""
    sizes = partition.sizes
    states = most(sizes.states) / max(most(sizes.variables), 1e-9)  # Of the average variable.
    decoding = _DECODING_BYTES if partition.problem.task is Task.MAP else 0
    per_message = (4 if states == 2 else 8) + _SCHEDULE_BYTES.get(schedule, _ANY_SCHEDULE_BYTES) + decoding
    return (
        8
        * (
            sizes.table_values
            + sizes.message_values * (2 if partition.run.options.tolerance or decoding else 1)
        )
        + 16 * sizes.factors * (sizes.table_values > 0)
        + per_message * sizes.messages
        + (36 + 16 * states + 32 * (1 if states == 2 else states)) * (sizes.variables + partition.mirrors)
        + _BYTES_PER_SHARED_STATE * states * (partition.mirrors + partition.mirrored)
    )


def _settings(partition: Partition, messages: int) -> Iterator[Setting]:
    """Yield the schedule that was named, or else the adaptive default's, one after another."""
    options = partition.run.options
    if options.schedule is not None or not options.tolerance:
        yield Setting(options.schedule or find_schedule("synchronous"), options.damping or 0.0)
        return
    quick = [Setting("synchronous", 0.0, tuning.QUICK_ROUNDS)]
    on_cpu = options.device == "cpu"
    if on_cpu and messages >= tuning.MANY_MESSAGES:
        quick = [Setting(*each) for each in tuning.LARGE_LADDER]
        # A frontier measures each message's move, for which max-sum needs two exponentials.
        if partition.problem.task is Task.MAP and not options.warm_start:
            quick[0] = quick[0]._replace(schedule="synchronous")
    cautious = itertools.cycle(Setting("residual", *each) for each in tuning.RESIDUAL_LADDER)
    for name, damping, *patience in itertools.chain(quick, cautious):
        limit = partition.run.shards.memory_limit
        fits = on_cpu and (name != "residual" or partition.needs(_memory(partition, name)) <= limit)
        name = name if fits else "synchronous"
        # The default gives the same numbers on any number of threads.
        schedule = Residual(divided=True) if name == "residual" else find_schedule(name)
        yield Setting(schedule, damping if options.damping is None else options.damping, *patience)


def _propagate(problem: Problem, partition: Partition) -> Solution:
    run, options, query, maximise = problem.run, problem.options, problem.query, problem.task is Task.MAP
    if query.log_constant == -math.inf:
        raise Contradiction
    partition.load(LoopyShard)
    counts, bounds, shared = zip(
        *run.prepare(command(LoopyShard.prepare, maximise, options.device)), strict=True
    )
    log_bound = sum(bounds) + float(np.abs(query.log_weights[query.log_weights > -np.inf]).sum()) + 1.0
    observed = run.trace is not None, run.observer.records_beliefs, run.observer.records_messages
    passes = tuning.PASSES_PER_THIN_EXCHANGE if 0 < sum(shared) < tuning.THIN_CUT * sum(counts) else 1
    warm = options.warm_start is True
    settings = RunSettings(
        log_bound, options.tolerance, options.seed, partition.count, passes, warm, *observed
    )
    run.postpone(command(LoopyShard.begin, query, settings))

    start: bool | str = warm
    if isinstance(options.warm_start, str):
        from raybp.methods.loopy.kept import warm_start

        start = warm_start(problem, options.warm_start, log_bound)

    ladder = Ladder(_settings(partition, sum(counts)))
    finishing = tuning.FINISHING_PASSES * partition.pass_seconds() * (2 if maximise else 1)
    iteration = LoopyIteration(problem, "bp", counts, ladder, finishing)
    iteration.cut, iteration.is_forest = partition.cut, partial(_is_forest, problem)
    iteration.frontier_passes = passes
    if options.device != "cpu":
        iteration.seconds_per_message /= tuning.GPU_SPEED
    iteration.resume("map" if maximise else "marginals", start)
    iteration.converge()

    terms = run.postpone(command(LoopyShard.finish))
    if run.trace and not problem.source.in_parts:
        run.trace.updates_by_variable = np.zeros(problem.source.variable_count, np.int64)
        for variables, visits in run.call_untraced(command(LoopyShard.visits), for_trace=True):
            run.trace.updates_by_variable[variables] += visits
    if maximise:
        log_score, hurried = _decode(problem, partition.count)
        iteration.converged &= not hurried
    tables = []
    if problem.task is Task.FACTORS:
        held = partition.needs(_memory(partition, "synchronous"))
        shards = run.call(command(readout.factor_beliefs, query, problem.request.ids, held))
        tables = [group for groups in shards for group in groups]
    readings = problem.request.readout and run.call(problem.request.readout)
    found = partition.fetch()
    assert terms, "Fetching has sent the postponed command."
    log_total = log_score if maximise else sum(terms) + query.log_constant
    if problem.request.keeps_messages:
        from raybp.methods.loopy.kept import keep_messages

        found["kept"] = keep_messages(problem, partition.count)
    found |= {"tables": tables, "readings": readings, "scored": True, "origin": "loopy propagation"}
    return Solution(log_total, iteration.stats(), converged=iteration.converged, **found)


def _is_forest(problem: Problem) -> bool:
    """Whether the graph is known to have no loop. That of a store in parts never is."""
    if problem.source.in_parts:
        return False
    return problem.run.cache.get(
        "acyclic", problem.source.structure, lambda: Incidence.of(problem.model).as_forest() is not None
    )


def _decode(problem: Problem, count: int) -> tuple[float, bool]:
    """Have the shards decide in turn, outwards from what is decided, so that ties give one consistent assignment.

    Return its log score, and whether the time limit cut that care short.
    """
    run, query, turns = problem.run, problem.query, 0

    def is_late(_: list[Report]) -> bool:
        return not run.simulated and (run.interrupted or run.seconds_left < -LEEWAY / 4)

    run.call(command(readout.begin_decoding, query), is_late)
    going_on, undecided = (False,) * count, (1,) * count
    while any(undecided):
        hurried = turns >= tuning.CAREFUL_DECODING_TURNS * count
        if any(going_on) and not hurried:
            shard, roots = next(s % count for s in range(turns, turns + count) if going_on[s % count]), 0
        else:
            shard, roots = next(s for s in range(count) if undecided[s]), 2**31 if hurried else 1
        going_on, undecided = zip(*run.call(command(readout.decode_turn, shard, roots), is_late), strict=True)
        turns += 1
    terms, cut_short = zip(*run.call(command(readout.end_decoding, query)), strict=True)
    log_score = sum(terms) + query.log_constant
    if log_score == -math.inf:
        raise NoAnswer(
            "Max-sum on this graph with loops ended at an assignment of probability zero, so there is no answer. "
            "Try method='junction-tree', more damping or another schedule."
        )
    return log_score, any(cut_short)
