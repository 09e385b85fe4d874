"""The best assignment of a model too hard to maximise exactly, with a bound on how much better one could be."""

import math
from dataclasses import replace

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.display import duration_text, size_text
from raybp.errors import RunError, TooLargeError
from raybp.methods.map_search.penalised_model import bucket_limit, search_memory
from raybp.methods.map_search.shard import BestPart, Standing
from raybp.methods.rewrites.max_eliminate import smooth
from raybp.methods.rewrites.simplify import Contradiction
from raybp.methods.tasks import Answer
from raybp.model import FrozenModel
from raybp.runtime.budget import Effort
from raybp.runtime.run import Run

_ROUNDING = 1e-11


def lanes_and_memory(model: FrozenModel, threads: int, timed: bool, memory_limit: int) -> tuple[int, float]:
    lanes = threads if timed else tuning.UNTIMED_LANES
    while lanes > 1 and search_memory(model, lanes, 4) > memory_limit:
        lanes -= 1
    return lanes, search_memory(model, lanes, bucket_limit(model, lanes, memory_limit))


def find_best(run: Run, model: FrozenModel, order: Ints, effort: Effort, start: Ints | None) -> Answer:
    """Raise Contradiction if the bound shows that no assignment is possible."""
    smoothed = smooth(
        model, int(tuning.SHARE_FOR_ELIMINATION * effort.seconds / tuning.ELIMINATION_SECONDS_PER_VARIABLE)
    )
    effort.count(len(smoothed.steps) * tuning.ELIMINATION_SECONDS_PER_VARIABLE)
    if not smoothed.steps or 2 * search_memory(smoothed.model, 1, 4) > run.session.memory_limit:
        return _search(run, model, order, effort, start)
    left = smoothed.model.cardinalities > 1
    answer = _search(run, smoothed.model, order[left[order]], effort, None if start is None else start * left)
    assert answer.states is not None and answer.upper_bound is not None
    return replace(
        answer,
        log_total=answer.log_total + smoothed.log_constant,
        upper_bound=answer.upper_bound + smoothed.log_constant,
        states=smoothed.restore(answer.states[0])[None],
    )


def _search(run: Run, model: FrozenModel, order: Ints, effort: Effort, start: Ints | None) -> Answer:
    session, options, key = run.session, run.options, object()
    threads, limit = session.threads(session.workers), session.memory_limit
    lanes, memory = lanes_and_memory(model, threads, effort.timed, limit)
    if memory > limit:
        raise TooLargeError(
            f"The search for the best assignment needs {size_text(memory)} per worker, but the memory limit is "
            f"{size_text(limit)}. Raise the limit, or use method='bp'."
        )
    settings = (lanes, threads, limit, float(options.tolerance), options.max_rounds)
    seeds = np.random.default_rng(options.seed).integers(2**62, size=session.workers).tolist()
    best: Standing | None = None

    def take_turn() -> list[Standing]:
        session.load(
            key, lambda: [BestPart(model, order, not i, seed, *settings) for i, seed in enumerate(seeds)]
        )
        known = start if best is None else best.states
        # Counted seconds are not the clock's on a slow or busy machine.
        pace = counted / (effort.used - began) if effort.timed and counted > 0.05 else 1.0
        in_all = counted + max(effort.left, 0.0) * pace
        return run.command("search", known, turn, in_all, observe=lambda _: effort.left <= 0)

    turn, upper, gained_at, optimal, progress = tuning.FIRST_TURN, math.inf, 0.0, False, (0, 2.0)
    counted, began = 0.0, effort.used
    while True:
        shards = run.attempt(take_turn)
        effort.count(turn)
        counted += turn
        leader = max(shards, key=lambda each: each.score)
        upper, progress = min(upper, shards[0].upper_bound), max(progress, shards[0][3:])
        if upper == -math.inf:
            raise Contradiction
        if best is None or leader.score > best.score + _slack(leader.score):
            best, gained_at = leader, effort.used
        optimal = best.score >= upper - _slack(upper) and upper < math.inf
        run.tell("join-graph", progress[0], run.updates, progress[1], None)
        stale = (
            not effort.timed and best.score > -math.inf and effort.used > 2 * gained_at + tuning.MAP_PATIENCE
        )
        if optimal or (upper < math.inf and (stale or effort.left <= 0)):
            break
        turn = max(min(1.5 * turn, tuning.LONGEST_TURN, effort.left / 2), tuning.FIRST_TURN)
    if best.score == -math.inf:
        raise RunError(
            "No assignment with a probability above zero was found, and none was proven impossible. "
            "Allow more time, or check the evidence."
        )
    rounds, residual = progress
    converged = optimal or residual < options.tolerance
    diagnosis = None if converged else "stopped" if run.stopped or not options.tolerance else "slow"
    stats = run.stats("join-graph", "trw-s", rounds=rounds, residual=residual, diagnosis=diagnosis)
    outlook = f"No assignment's log score is more than {max(upper - best.score, 0):.3g} higher"
    if effort.timed:
        outlook += f", and this one was found after {duration_text(gained_at)} of search"
    outlook += ". More time may find a better one, and narrow that gap."
    return Answer(
        best.score, optimal, converged, stats, None, best.states[None], [], max(upper, best.score), outlook
    )


def _slack(score: float) -> float:
    return _ROUNDING * (10 + abs(score)) if math.isfinite(score) else 0.0
