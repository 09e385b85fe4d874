"""Marginal MAP when no exact plan fits: project the best assignment of all variables, score it, and search on."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Flags, Ints
from raybp.graph.ordering import search_order
from raybp.graph.relevance import relevant_subgraph, whole_model
from raybp.limits import exceeded_limit
from raybp.methods.auto import best_answer
from raybp.methods.base import Method, MethodPlan, Problem, Solution
from raybp.methods.junction_tree.bucket_shard import BucketShard
from raybp.methods.junction_tree.buckets import new_part
from raybp.methods.junction_tree.cliques import graph_of
from raybp.methods.junction_tree.search import setup_costs
from raybp.methods.map_search.method import rounding
from raybp.methods.map_search.penalised_model import bucket_limit, search_memory
from raybp.methods.marginal_map.shard import Candidate, LanePart, WindowShard
from raybp.methods.marginal_map.windows import WindowPart, fixing
from raybp.methods.rewrites.eliminate import Eliminated, eliminate
from raybp.methods.rewrites.simplify import simplify
from raybp.model import FrozenModel
from raybp.model.query import EMPTY_QUERY
from raybp.request.source import MemorySource
from raybp.request.tasks import Request, Task
from raybp.runtime.budget import Budget, approximating
from raybp.runtime.run import Run
from raybp.runtime.shard import command

_METHOD, _SCHEDULE = "local-search", "windows"


class MarginalMapSearch(Method):
    tasks = frozenset({Task.MARGINAL_MAP})

    def plan(self, problem: Problem) -> MethodPlan | None:
        if not problem.may_approximate:
            return None
        memory, seconds = setup_costs(problem.asking(task=Task.MAP))

        def describe() -> dict[str, Any]:
            costs = {"memory": memory, "work": problem.model.entry_count, "seconds": None, "slices": 1}
            note = "Memory and work are those of the start: they grow within the limits."
            return costs | {
                "method": _METHOD,
                "exact": False,
                "shards": problem.run.shards.workers,
                "note": note,
            }

        reason = exceeded_limit("The search for marginal MAP", memory, seconds)
        return MethodPlan(partial(_solve, problem), describe, reason, "Raise the limit.")


def _solve(problem: Problem) -> Solution:
    run, model, query, ids = problem.run, problem.model, problem.query, problem.request.ids
    with approximating(run) as budget, _plain_options(run):
        simplified = problem.rewritten(simplify(model, query, relevant_subgraph(model, query, ids)))
        maximised = np.zeros(model.variable_count, np.bool_)
        maximised[simplified.request.ids] = True
        maximised &= simplified.model.cardinalities > 1
        return simplified.restore(_Search(simplified, maximised, budget).solution())


@contextmanager
def _plain_options(run: Run) -> Iterator[None]:
    """Hide from the inner queries the options that are about the user's own graph, or one run of propagation on it."""
    given = run.options
    run.options = replace(
        given, order=None, checkpoint=None, trace=None, warm_start=False, actor_per_node=False
    )
    try:
        yield
    finally:
        run.options = given


class _Search:
    """Works on a simplified model. Its inner queries go down `auto`'s list, each within a share of the budget."""

    def __init__(self, problem: Problem, maximised: Flags, budget: Budget) -> None:
        self._problem, self._maximised, self._budget = problem, maximised, budget
        self._run, self._model = problem.run, problem.model
        run, shards = self._run, self._run.shards
        self._lane_count = shards.threads(shards.workers) if run.options.timed else tuning.UNTIMED_LANES

    def solution(self) -> Solution:
        model, budget = self._model, self._budget
        summed = np.flatnonzero((model.cardinalities > 1) & ~self._maximised)
        # What is summed out exactly no longer misleads the best assignment of the rest.
        most = int(tuning.SHARE_FOR_ELIMINATION * budget.seconds / tuning.ELIMINATION_SECONDS_PER_VARIABLE)
        smaller = eliminate(model, set(summed.tolist()), most, tuning.LARGEST_SUMMED_BUCKET, maximise=False)
        if len(smaller.steps) == summed.size:
            return self._first_assignment(smaller, summed, 1.0)
        part = self._part()
        share = tuning.SHARE_FOR_FIRST_MAP if part and part.scorer else tuning.SHARE_FOR_ONLY_MAP
        first = self._first_assignment(smaller, summed, share)
        assert first.states is not None
        start, score = first.states[0], math.nan
        if part and part.scorer:
            query = fixing(self._maximised, start)
            score = BucketShard(0, part.scorer).answer_query(query, Task.LOG_Z, NO_IDS)[0]
        if part is None or math.isnan(score):
            return self._claimed(*self._score_a_few(part and replace(part, scorer=None), start), first)
        (best,) = self._improve(
            part, Candidate(start, score), budget.part(1.0), None if first.exact else smaller
        )
        return self._claimed(best.states, Solution(best.score, first.stats, exact=True), first)

    def _first_assignment(self, smaller: Eliminated, summed: np.ndarray, share: float) -> Solution:
        """Return the best assignment of all that is left in the smaller model, with a bound on marginal MAP."""
        found = self._ask(smaller.model, Request(Task.MAP, EMPTY_QUERY), share)
        assert found.states is not None
        score = EMPTY_QUERY.log_score(smaller.model, found.states[0]) + smaller.log_constant
        # A sum is at most its largest term times the number of terms.
        if (upper := found.bounds[1]) is not None:
            upper += smaller.log_constant + float(np.log(smaller.model.cardinalities[summed]).sum())
        states = smaller.restore_states(found.states)
        return replace(found, log_total=score, states=states, upper_bound=upper, scored=True, reason=None)

    def _claimed(self, states: Ints, scored: Solution, first: Solution) -> Solution:
        """Return an assignment with no more claimed for it than the sum that `scored` it, and the bound, allow."""
        score, upper, optimal = scored.log_total, first.upper_bound, False
        progress: dict[str, Any] = {}
        if scored.exact:
            optimal = not self._maximised.any() or (upper is not None and score >= upper - rounding(upper))
            advice = "Its log score is exact, but another assignment may score higher."
        else:
            score = score if upper is None else min(score, upper)
            progress = {name: getattr(scored.stats, name) for name in ("rounds", "residual", "diagnosis")}
            advice = "Its log score is only an estimate, since even the sum for one assignment is too hard."
        advice += " More time may improve it" + ("." if self._budget.timed else ": give a time limit.")
        found = Solution(score, self._run.stats(_METHOD, _SCHEDULE, **progress), optimal, scored.converged)
        words: dict[str, Any] = {"origin": "local search", "advice": advice}
        return replace(
            found, states=states[None], upper_bound=upper, scored=True, estimated=not scored.exact, **words
        )

    def _ask(self, model: FrozenModel, request: Request, share: float) -> Solution:
        """Answer an inner query in a share of what is left."""
        run, budget, inner = self._run, self._budget, Problem(self._run, MemorySource(model), request)
        seconds = max(share * budget.left, tuning.GRACE_SECONDS / 2 if budget.timed else 1e-3)
        inner.exact_seconds = tuning.EXACT_SCORE_SECONDS if request.task is Task.LOG_Z else seconds
        with run.within(seconds if budget.timed else math.inf, run.share * tuning.UNTIMED_SECONDS / seconds):
            solution = best_answer(inner)
        budget.count(0.0 if solution.exact else seconds)
        return solution

    def _part(self) -> WindowPart | None:
        """Return the plans of the search, or None if the model is too large for windows."""
        model, maximised = self._model, self._maximised
        windows = new_part(self._problem, copies=2 * self._lane_count)
        if windows is None or not maximised.any():
            return None
        summed = replace(whole_model(model), variables=(model.cardinalities > 1) & ~maximised)
        effort = min(tuning.GREEDY_SECONDS, tuning.STEP_SHARE * self._budget.left)
        found = search_order(
            *graph_of(model, summed), tuning.MOST_BUCKET_ENTRIES, self._run.options.seed, effort
        )
        if found is None:
            return WindowPart(windows, None, maximised)
        order = np.flatnonzero(summed.variables).astype(np.int32)[found.order]
        whole = np.concatenate([order, windows.order[maximised[windows.order]]])
        scorer = replace(windows, order=order, improves=False)
        return WindowPart(
            replace(windows, order=whole), scorer if found.entries <= scorer.most_entries else None, maximised
        )

    def _improve(
        self, part: WindowPart, start: Candidate, budget: Budget, smaller: Eliminated | None
    ) -> list[Candidate]:
        """Let the workers search in turns, and share the best assignment between turns. Return that, or each lane's."""
        run, shards, key = self._run, self._run.shards, object()
        seeds = np.random.default_rng(run.options.seed).integers(
            2**62, size=(shards.workers, self._lane_count)
        )
        lanes, spare = self._lane_count, shards.memory_limit // 2
        limit = bucket_limit(smaller.model, lanes, spare) if smaller else 0
        smaller = smaller if smaller and search_memory(smaller.model, lanes, limit) <= spare else None
        parts = [
            LanePart(part, own, shards.threads(shards.workers), smaller, limit) for own in seeds.tolist()
        ]

        def take_turn() -> list[list[Candidate]]:
            run.load(key, WindowShard, lambda: parts)
            return run.call(command(WindowShard.search, best, turn), lambda _: budget.left <= 0)

        turns = itertools.count(1 + (run.trace.rounds[-1].round if run.trace and run.trace.rounds else 0))
        found, best, turn, gained_at = [start], start, tuning.FIRST_TURN, 0.0
        while budget.left > 0 and (budget.timed or budget.used < 2 * gained_at + tuning.MAP_PATIENCE):
            found = [each for own in run.attempt(take_turn) for each in own]
            budget.count(turn)
            leader = max(found, key=lambda each: each.score)
            if leader.score > best.score + rounding(best.score):
                best, gained_at = leader, budget.used
            fields = {"residual": 0.0, "free_energy": None, "schedule": _SCHEDULE, "damping": 0.0}
            run.trace_round((), round=float(next(turns)), updates=run.updates, **fields)
            run.report_progress(_METHOD, run.updates)
            turn = max(min(1.5 * turn, tuning.LONGEST_TURN, budget.left / 2), tuning.FIRST_TURN)
        return [best] if part.scorer else found

    def _score_a_few(self, part: WindowPart | None, start: Ints) -> tuple[Ints, Solution]:
        """Each score is a hard query of its own, so only the start and the ends of a few lanes get one."""
        budget, maximised = self._budget, self._maximised

        def scored(states: Ints, share: float) -> tuple[Ints, Solution]:
            query = fixing(maximised, states)
            rest = simplify(self._model, query, relevant_subgraph(self._model, query, None))
            found = self._ask(rest.model, Request(Task.LOG_Z, EMPTY_QUERY), share)
            return states, replace(found, log_total=found.log_total + rest.log_constant)

        before = budget.used
        tried = [scored(start, tuning.SHARE_FOR_FIRST_SCORE if part else 1.0)]
        cost = tuning.SCORING_MARGIN * (budget.used - before)
        if part is None or budget.left <= cost:
            return tried[0]
        count = int(np.clip(budget.left / 2 // max(cost, 1e-3), 1, tuning.MOST_HARD_SCORES))
        kept_back = max(count * cost / budget.left, tuning.SHARE_FOR_ELIMINATION)
        for states, _ in self._improve(part, Candidate(start, 0.0), budget.part(1 - kept_back), None)[:count]:
            if budget.left > 0 and all((states != other)[maximised].any() for other, _ in tried):
                tried.append(scored(states, 1 / (count + 1 - len(tried))))
        return max(tried, key=lambda each: (each[1].exact, each[1].log_total))
