"""Carry out a hard plan on its simplified model, and put the answer back in the terms of the original."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, spans
from raybp.display import duration_text
from raybp.errors import ImpossibleEvidenceError
from raybp.methods.join_graph.method import METHOD, JoinGraphMethod, first_graph
from raybp.methods.join_graph.mini_buckets import sweep_order
from raybp.methods.junction_tree.conditioning import SlicedRun
from raybp.methods.junction_tree.passes import Unfinished, solve_exactly
from raybp.methods.junction_tree.search import HardPlan
from raybp.methods.map_search.method import find_best, lanes_and_memory
from raybp.methods.rewrites.simplify import Contradiction
from raybp.methods.tasks import Answer, Task
from raybp.model.query import Query, resolve
from raybp.runtime.budget import Effort, is_timed
from raybp.runtime.run import Run, Session


def least_needs(session: Session, task: Task, hard: HardPlan) -> tuple[float, float]:
    """Return the bytes per worker that an approximate answer starts with, and its work in a round."""
    assert hard.simplified is not None
    model = hard.simplified.model
    if task.kind == "map":
        threads, timed = session.threads(session.workers), is_timed(session.options.time_limit)
        work = sum(group.arity * group.values.size for group in model.groups)
        return lanes_and_memory(model, threads, timed, session.memory_limit)[1], float(work)
    graph = first_graph(model, _order(hard), session.memory_limit, session.workers)[1]
    return graph.memory(model, session.workers), graph.work


def _order(hard: HardPlan) -> Ints:
    assert hard.simplified is not None
    return sweep_order(hard.simplified.model) if hard.order is None else hard.order


class HardRun:
    """One query. Slices that an unfinished exact run has done still count towards the approximate answer."""

    def __init__(self, run: Run, query: Query, task: Task, hard: HardPlan) -> None:
        self._run, self._query, self._task, self._hard = run, query, task, hard
        self._inner = query, task
        if (simplified := hard.simplified) is not None:
            ids = None if task.ids is None else simplified.leaders[task.ids]
            self._inner = resolve(simplified.model), replace(task, ids=ids)
        self._slices: SlicedRun | None = None

    def solve_exactly(self, may_give_up: bool) -> Answer:
        """Raise Unfinished if the run is stopped or, with `may_give_up`, once it is plainly going to overrun."""
        run, tree, start = self._run, self._hard.tree, self._run.seconds
        assert tree is not None
        if run.stopped:
            raise Unfinished.of(run)
        try:
            if not tree.sliced:
                return self._restored(run.attempt(partial(solve_exactly, run, tree, *self._inner)))
            slices = self._slices = SlicedRun(run, tree, *self._inner)

            def goes_on(_: float) -> bool:
                needed = (run.seconds - start) * (tree.slices / slices.done - 1)
                return not may_give_up or needed < tuning.HOPELESS_PACE * run.seconds_left

            slices.work(goes_on)
            answer = slices.answer()
        except ImpossibleEvidenceError:
            raise self._query.impossible(run.model) from None
        if answer is None or not answer.exact:
            raise Unfinished.of(run)
        return self._restored(answer)

    def approximate(self, share: float) -> Answer:
        run, hard, limit, stopped = self._run, self._hard, self._run.options.time_limit, self._run.stopped
        seconds = tuning.UNTIMED_SECONDS
        if limit is not None and is_timed(limit):
            seconds = max(
                run.seconds_left - tuning.FINISHING_SHARE * limit,
                min(tuning.FINISHING_SHARE * limit, tuning.GRACE_SECONDS),
            )
        run.stopped = False
        effort = Effort(run, share * (min(seconds, tuning.GRACE_SECONDS) if stopped else seconds))
        try:
            answer = self._maximise(effort) if self._task.kind == "map" else self._sum(effort)
        except (Contradiction, ImpossibleEvidenceError):
            raise self._query.impossible(run.model) from None
        finally:
            run.stopped |= stopped
        if hard.obstacle and hard.exact_seconds < tuning.WORTH_MENTIONING:
            needed = duration_text(max(2 * hard.exact_seconds, 1))
            answer = replace(
                answer, outlook=f"{answer.outlook} A time limit of {needed} should make it exact."
            )
        elif not effort.timed and not run.stopped:
            answer = replace(answer, outlook=f"{answer.outlook} Give a time limit to spend more.")
        return self._restored(answer)

    def _maximise(self, effort: Effort) -> Answer:
        assert self._hard.simplified is not None
        found = self._slices.answer() if self._slices else None
        start = None if found is None or found.states is None else found.states[0]
        return find_best(self._run, self._hard.simplified.model, _order(self._hard), effort, start)

    def _sum(self, effort: Effort) -> Answer:
        """Grow a join graph. If its answers keep jumping, a sample of exact slices may be nearer the truth."""
        run, hard, plan = self._run, self._hard, self._hard.sampled
        assert hard.simplified is not None
        graphs = JoinGraphMethod(run, hard.simplified.model, _order(hard))
        if plan is not None and self._slices is None:
            graphs.grow(effort.part(tuning.SHARE_BEFORE_SAMPLING))
            if graphs.error > tuning.USUAL_SAMPLING_ERROR and effort.left > 0:
                slices, start = SlicedRun(run, plan, *self._inner), effort.used

                def goes_on(seconds: float) -> bool:
                    effort.count(seconds)
                    spent = (effort.used - start) / (effort.seconds - start)
                    finishes_half = slices.done > spent * plan.slices / 2
                    promising = slices.error * spent**0.5 < min(graphs.error, tuning.USELESS_SAMPLING_ERROR)
                    hopeful = spent < tuning.SHARE_TO_JUDGE_SAMPLING or finishes_half or promising
                    return hopeful and effort.left > 0

                self._slices = slices
                slices.work(goes_on, lambda: effort.left > 0)
        sampled = self._slices.answer() if self._slices else None
        if sampled is not None and sampled.exact:
            return sampled
        graphs.grow(effort)
        answer = graphs.answer()
        if (
            sampled is None
            or self._slices is None
            or self._slices.error >= min(graphs.error, tuning.USELESS_SAMPLING_ERROR)
        ):
            return answer
        stats = run.stats(METHOD, "sampled-slices", rounds=self._slices.done)
        done, error = self._slices.done, self._slices.error
        outlook = f"It rests on {done:,} slices, and a probability may be off by about {error:.2g}."
        log_z = min(sampled.log_total, answer.upper_bound if answer.upper_bound is not None else math.inf)
        return replace(sampled, log_total=log_z, stats=stats, upper_bound=answer.upper_bound, outlook=outlook)

    def _restored(self, answer: Answer) -> Answer:
        model, simplified, task = self._run.model, self._hard.simplified, self._task
        if simplified is None:
            return answer
        probabilities, bound = None, answer.upper_bound
        if task.kind == "marginals" and answer.probabilities is not None:
            probabilities = simplified.restore_probabilities(model, answer.probabilities)
            if task.ids is not None:
                others = np.setdiff1d(np.arange(model.variable_count), task.ids)
                probabilities[spans(model.state_starts[others], model.cardinalities[others])] = 0.0
        return replace(
            answer,
            log_total=answer.log_total + simplified.log_constant,
            probabilities=probabilities,
            states=None if answer.states is None else simplified.restore_states(answer.states),
            upper_bound=None if bound is None or bound == math.inf else bound + simplified.log_constant,
        )
