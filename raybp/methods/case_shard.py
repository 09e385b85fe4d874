"""Shares cases among threads and actors for a method that answers one at a time.

Each thread answers whole queries on shards of its own. A query that takes more than a moment is handed back,
since it gains from being cut into shards itself, and since a step must not hold up Ctrl-C.
"""

import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raybp import tuning
from raybp.arrays import as_index, spans
from raybp.errors import Contradiction, TooLargeError
from raybp.limits import limited
from raybp.methods.auto import solve
from raybp.methods.base import NoAnswer, Problem, Solution
from raybp.model import FrozenModel
from raybp.model.query import Query
from raybp.request.source import MemorySource
from raybp.request.tasks import Request, Task, maximising
from raybp.runtime.group import ShardGroup
from raybp.runtime.options import Options
from raybp.runtime.run import Run, Unfinished
from raybp.runtime.runner import Report
from raybp.runtime.shard import Mailbox, Shard, Steps, command
from raybp.threads import on_threads, with_alarm

Outcome = Solution | Contradiction | NoAnswer


def outcome_of(problem: Problem) -> Outcome:
    """Return a solution whose `probabilities` are the case's row of the table, or why there is none."""
    model, ids, task = problem.model, problem.request.ids, problem.task
    if task is Task.MARGINAL_MAP and ids is not None:
        problem = Problem(problem.run, problem.source, maximising(model, problem.query, ids))
    try:
        solution = solve(problem)
    except (Contradiction, NoAnswer) as error:
        return error.with_traceback(None)
    if task is Task.JOINT:
        solution.probabilities, solution.tables = solution.tables[0].probabilities.ravel(), ()
    elif solution.states is not None:
        states, solution.states = solution.states[0], None
        solution.probabilities = (states if ids is None else states[ids]).astype(float)
        if not solution.scored:
            solution.log_total = problem.query.log_score(model, states)
    else:
        assert solution.probabilities is not None and ids is not None
        starts = model.state_starts
        if ids.size == 1 or isinstance(as_index(ids), slice):
            solution.probabilities = solution.probabilities[starts[ids[0]] : starts[ids[-1] + 1]].copy()
        else:
            solution.probabilities = solution.probabilities[spans(starts[ids], model.cardinalities[ids])]
    return solution


class CasePart(NamedTuple):
    model: FrozenModel
    options: Options
    threads: int


class CaseShard(Shard):
    """Holds the whole model, and for each thread the plans and shards that an engine would."""

    def __init__(self, index: int, part: CasePart) -> None:
        super().__init__(index, part)
        self._source = MemorySource(part.model)
        self._groups = [ShardGroup(part.options, None) for _ in range(part.threads)]

    def answer(
        self, mail: Mailbox, request: Request, queries: dict[int, Query], share: float, seconds: float
    ) -> Steps[dict[int, Outcome]]:
        """Return the outcome of each query that is quick. Each has this `share` of a call's effort."""
        waiting, found, overruns, runs = deque(queries.items()), dict[int, Outcome](), 0, list[Run]()
        deadline = time.monotonic() + seconds

        def stop() -> None:
            for run in runs:
                run.stopped = True

        def work(thread: int) -> None:
            run = runs[thread]
            while run.seconds < tuning.CASE_SECONDS_PER_STEP and not run.stopped:
                try:
                    case, query = waiting.popleft()
                except IndexError:
                    return
                allowed = max(deadline - time.monotonic(), 1e-3) / max((len(waiting) + 1) / len(runs), 1)
                parts = max(run.seconds_left, 1e-3) / allowed if run.options.timed else 1
                try:
                    with limited(run.limits), run.one_of(parts, 1):
                        outcome = outcome_of(Problem(run, self._source, request).asking(query=query))
                except (TooLargeError, Unfinished):
                    continue
                if not run.stopped:
                    found[case] = outcome

        # The first overrun may be no more than the loading of kernels.
        while waiting and overruns < 2 and not mail.interrupted:
            runs[:] = map(Run, self._groups)
            for run in runs:
                run.share = share
            with_alarm(partial(on_threads, work, len(runs), stop), tuning.LONGEST_SHARED_CASE, stop)
            overruns = overruns + 1 if runs[0].stopped else 0
            updates = sum(run.updates for run in runs)
            mail.status.updates, mail.status.work = mail.status.updates + updates, len(found)
            yield float(updates)
        return found


def shared_outcomes(problem: Problem, queries: list[Query], first: int) -> dict[int, Outcome]:
    """Return the outcomes, by position, of those queries from `first` on that gain from being shared out."""
    run, options, shards, count = problem.run, problem.options, problem.run.shards, len(queries)
    threads = min(shards.threads(shards.workers), shards.memory_limit // tuning.BYTES_PER_SHARED_CASE)
    threads = max(threads, 1) if problem.model.entry_count >= tuning.LEAST_ENTRIES_FOR_CASE_THREADS else 1
    # These are about how one run goes, or tie each run to the last.
    in_turn = options.trace or options.warm_start or options.checkpoint or options.actor_per_node
    if (
        in_turn
        or options.device != "cpu"
        or not 1 < threads * shards.workers <= count // tuning.LEAST_CASES_PER_THREAD
    ):
        return {}
    own = replace(options, callback=None, threads=1, memory_limit=shards.memory_limit)
    interrupted = False

    def observe(reports: list[Report]) -> bool:
        nonlocal interrupted
        updates, done = (sum(getattr(each.status, name) for each in reports) for name in ("updates", "work"))
        over = run.report_progress(options.method, run.updates + updates, fraction=(first + done) / count)
        interrupted |= over and first + done < count
        return interrupted

    def attempt() -> list[dict[int, Outcome]]:
        run.load(problem.model, CaseShard, lambda: [CasePart(problem.model, own, threads)] * shards.workers)
        seconds = run.seconds_left * (1 - tuning.FINISHING_SHARE)
        lots = [
            {at: queries[at] for at in range(first + i, count, shards.workers)} for i in range(shards.workers)
        ]
        return run.call(
            [command(CaseShard.answer, problem.request, lot, run.share / count, seconds) for lot in lots],
            observe,
        )

    results = run.attempt(attempt)
    if interrupted:
        raise run.unfinished("all cases were answered")
    return {case: outcome for result in results for case, outcome in result.items()}
