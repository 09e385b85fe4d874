"""The best assignment of a model too hard to maximise exactly, with a bound on how much better one could be."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.display import duration_text
from raybp.errors import Contradiction, RunError
from raybp.methods.base import NoAnswer, Problem, Solution
from raybp.methods.join_graph.base import AnytimeMethod
from raybp.methods.junction_tree.search import Search, setup_costs
from raybp.methods.map_search.penalised_model import bucket_limit, search_memory
from raybp.methods.map_search.shard import Incumbent, SearchPart, SearchShard
from raybp.methods.rewrites.eliminate import max_eliminate
from raybp.model import FrozenModel
from raybp.request.tasks import Task
from raybp.runtime.budget import Budget
from raybp.runtime.run import Run
from raybp.runtime.shard import command


class MapSearch(AnytimeMethod):
    """Looks for the best assignment by local search, and bounds its score by TRW-S and mini-buckets."""

    tasks = frozenset({Task.MAP})
    title = "The search for the best assignment"

    def least_seconds(self, problem: Problem) -> float:
        return setup_costs(problem)[1]

    def start(self, search: Search, order: Ints) -> tuple[float, float, Callable[[Budget], Solution]]:
        model, run = search.problem.model, search.problem.run
        lanes = _lanes(run, model)
        memory = search_memory(model, lanes, bucket_limit(model, lanes, run.shards.memory_limit))
        work = sum(group.arity * group.values.size for group in model.groups)
        return memory, float(work), partial(_maximise, search, order)


def _lanes(run: Run, model: FrozenModel) -> int:
    """Return how many searches each worker runs side by side."""
    lanes = run.shards.threads(run.shards.workers) if run.options.timed else tuning.UNTIMED_LANES
    while lanes > 1 and search_memory(model, lanes, 4) > run.shards.memory_limit:
        lanes -= 1
    return lanes


def _maximise(search: Search, order: Ints, budget: Budget) -> Solution:
    """Maximise out the cheap variables of hard constraints, and search on from the best slice if any were run."""
    problem, sliced = search.problem, search.slices and search.slices.solution()
    if problem.options.schedule is not None:
        problem.run.warn_once(
            "The search for the best assignment follows no schedule. Max-sum, with method='bp', does."
        )
    start = sliced.states[0] if sliced and sliced.states is not None else None
    per_variable = tuning.ELIMINATION_SECONDS_PER_VARIABLE
    smaller = max_eliminate(problem.model, int(tuning.SHARE_FOR_ELIMINATION * budget.seconds / per_variable))
    budget.count(len(smaller.steps) * per_variable)
    if not smaller.steps or 2 * search_memory(smaller.model, 1, 4) > problem.run.shards.memory_limit:
        return _search(problem, order, budget, start)
    left = smaller.model.cardinalities > 1
    start = None if start is None else start * left
    return _search(problem.rewritten(smaller), order[left[order]], budget, start)


def _search(problem: Problem, order: Ints, budget: Budget, start: Ints | None) -> Solution:
    """Let the workers search in turns, and share the best assignment between turns."""
    run, options, model, key = problem.run, problem.options, problem.model, object()
    shards, budget = run.shards, budget.part(1.0)
    # Even a cheap search gives its bound the share of a full one, since a gap that closes ends it.
    planned = budget.seconds if budget.timed else max(budget.seconds, run.share * tuning.UNTIMED_SECONDS)
    resources = _lanes(run, model), shards.threads(shards.workers), shards.memory_limit
    settings = *resources, options.tolerance, options.max_rounds
    seeds = np.random.default_rng(options.seed).integers(2**62, size=shards.workers).tolist()
    best: Incumbent | None = None
    before = problem.answer.stats.rounds if problem.answer else 0  # For the trace and the callback.

    def take_turn() -> list[Incumbent]:
        parts = [SearchPart(model, order, not i, seed, *settings) for i, seed in enumerate(seeds)]
        run.load(key, SearchShard, lambda: parts)
        known = start if best is None else best.states
        return run.call(command(SearchShard.search, known, turn, in_all), lambda _: budget.left <= 0)

    turn, counted, upper, gained_at, progress = tuning.FIRST_TURN, 0.0, math.inf, 0.0, (0, 2.0)
    while True:
        in_all = counted + max(planned - budget.used, 0.0) / budget.pace
        found = run.attempt(take_turn)
        budget.count(turn)
        counted += turn
        leader = max(found, key=lambda each: each.score)
        dual = found[0]
        upper, progress = min(upper, dual.upper_bound), max(progress, (dual.rounds, dual.residual))
        if dual.is_sweeping and not problem.has_converged:  # It settles far more often than max-sum would.
            budget.extend(tuning.SETTLING_SECONDS)
        if upper == -math.inf:
            raise Contradiction
        if best is None or leader.score > best.score + rounding(leader.score):
            best, gained_at = leader, budget.used
        optimal = upper < math.inf and best.score >= upper - rounding(upper)
        fields = {"residual": progress[1], "free_energy": None, "schedule": "trw-s", "damping": 0.0}
        run.trace_round((), round=float(before + progress[0]), updates=run.updates, **fields)
        run.report_progress("join-graph", run.updates, before + progress[0], progress[1])
        is_large = setup_costs(problem)[1] > tuning.GRACE_SECONDS
        if upper == math.inf and problem.answer and run.is_over and is_large:
            raise NoAnswer  # The answer in hand is not worth keeping back for a bound.
        is_narrow = upper - best.score < tuning.NARROW_GAP * np.count_nonzero(model.cardinalities > 1)
        is_close = is_narrow and progress[1] < options.tolerance
        patience = 2 * tuning.CHEAP_SECONDS if is_close else 2 * gained_at + tuning.MAP_PATIENCE
        stale = not budget.timed and best.score > -math.inf and budget.used > patience
        if optimal or (upper < math.inf and (stale or budget.left <= 0)):
            break
        turn = max(min(1.5 * turn, tuning.LONGEST_TURN, budget.left / 2), tuning.FIRST_TURN)
    if best.score == -math.inf:
        raise NoAnswer(
            "No assignment with a probability above zero was found, and none was proven impossible. "
            "Allow more time, or check the evidence."
        )
    if best.score > upper + 1e-6 * (1 + abs(upper)):
        raise RunError(f"The bound {upper!r} lies below the score {best.score!r}. This is a fault in raybp.")
    rounds, residual = progress
    converged = optimal or residual < options.tolerance
    diagnosis = None if converged else "stopped" if run.stopped or not options.tolerance else "slow"
    stats = run.stats("join-graph", "trw-s", rounds=rounds, residual=residual, diagnosis=diagnosis)
    advice = f"No assignment's log score is more than {upper - best.score:.3g} higher"
    advice += f", and this one was found after {duration_text(gained_at)} of search" * budget.timed
    advice += ". More time may find a better one, and narrow that gap."
    words: dict[str, Any] = {"origin": "dual message passing and local search", "advice": advice}
    solution = Solution(best.score, stats, optimal, converged, states=best.states[None], **words)
    return problem.restore(replace(solution, upper_bound=upper))


def rounding(score: float) -> float:
    """Return the difference that rounding can explain. Each table peaks at 0 here, so no constant inflates it."""
    return min(1e-11 * (10 + abs(score)), 1e-7) + 2 * math.ulp(score) if math.isfinite(score) else 0.0
