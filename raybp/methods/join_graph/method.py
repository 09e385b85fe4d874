"""Propagation on join graphs whose clusters grow while time remains, with an upper bound on log Z."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints
from raybp.display import size_text
from raybp.errors import TooLargeError
from raybp.methods.join_graph.mini_buckets import JoinGraph, join_graph
from raybp.methods.join_graph.part import join_parts
from raybp.methods.join_graph.shard import ClusterBeliefs, ClusterMessages
from raybp.methods.rewrites.simplify import Contradiction
from raybp.methods.tasks import Answer, all_probabilities
from raybp.model import FrozenModel
from raybp.model.query import resolve
from raybp.runtime.budget import Effort
from raybp.runtime.run import Run
from raybp.schedules import name_of

METHOD = "join-graph"
_LEAST_ROUNDS, _USUAL_ROUNDS = 3, 20
_PATIENCE, _DAMPINGS = 8, (0.0, 0.5, 0.8)  # Rounds allowed without halving the residual, at each damping.


class _Sweeps:
    """Up the order and down again."""

    def select(self, messages: ClusterMessages) -> np.ndarray:
        return np.arange(messages.count)


class _Moving:
    """The messages that have not settled: in order, or the largest quarter by residual."""

    def __init__(self, largest_first: bool) -> None:
        self._largest_first = largest_first

    def select(self, messages: ClusterMessages) -> np.ndarray:
        residuals = messages.residuals()
        moving = np.flatnonzero(residuals >= messages.tolerance / 4)
        if not self._largest_first:
            return moving
        return moving[np.argsort(-residuals[moving], kind="stable")][: messages.count // 4 + 1]


# The compiled forms of these schedules know only factor graphs.
_ON_CLUSTERS = {"synchronous": None, "residual": _Moving(True), "active-set": _Moving(False)}


@dataclass(frozen=True, eq=False)
class _Level:
    """The outcome on one join graph."""

    graph: JoinGraph
    probabilities: Floats
    log_z: float
    converged: bool
    rounds: int
    residual: float
    damping: float
    stuck: bool  # The residual had stopped falling.


class _OutOfTime(Exception):
    pass


def first_graph(model: FrozenModel, order: Ints, memory_limit: int, shards: int) -> tuple[int, JoinGraph]:
    """Return the bound to start from and its graph: the smallest of all, if the usual one does not fit."""
    graph = join_graph(model, order, tuning.FIRST_BOUND)
    return (
        (tuning.FIRST_BOUND, graph)
        if graph.memory(model, shards) <= memory_limit
        else (1, join_graph(model, order, 1))
    )


class JoinGraphMethod:
    """One query on a simplified model. Raises Contradiction if it finds that the evidence is impossible."""

    def __init__(self, run: Run, model: FrozenModel, order: Ints) -> None:
        self._run, self._model, self._order = run, model, order
        self._options, self._shards = run.options, run.session.workers
        self._upper, self._rounds, self._residual = math.inf, 0, 2.0
        self._effort, self._counted = Effort(run, 0.0), 0.0
        self._bound, self._limited_by = 1, "time"
        self._best: _Level | None = None
        self._last: _Level | None = None
        self._change = 1.0  # The most that a probability moved between the last two graphs.
        self.error = 1.0  # A guide. It remembers earlier changes, since two poor graphs may agree by chance.

    @property
    def _essential(self) -> bool:
        """The first graph is seen through to an answer, however late."""
        return self._best is None

    def grow(self, effort: Effort) -> None:
        """Go on to larger graphs for as long as `effort` allows."""
        run, limit = self._run, self._run.session.memory_limit
        self._effort, self._counted = effort.part(1.0), 0.0
        if self._best is None or self._last is None:
            self._bound, graph = first_graph(self._model, self._order, limit, self._shards)
            if (needed := graph.memory(self._model, self._shards)) > limit:
                raise TooLargeError(
                    f"The smallest join graph needs {size_text(needed)} per worker, but the memory limit is "
                    f"{size_text(limit)}. Raise the limit, use more workers, or use method='bp'."
                )
            self._best = self._last = run.attempt(partial(self._settle, graph))
        while not self._last.graph.is_tree and effort.left > 0:
            if self._change < 10 * self._options.tolerance and self._best.converged and not effort.timed:
                return
            bound, graph, self._limited_by = self._next_graph(self._bound, self._last)
            if graph is self._last.graph:
                return
            try:
                last = run.attempt(partial(self._settle, graph))
            except _OutOfTime:
                return
            self._bound, self._last = bound, last
            self._change = float(np.abs(last.probabilities - self._best.probabilities).max(initial=0))
            self.error = max(self._change, self.error / tuning.FORGETTING)
            if last.converged or last.residual < max(tuning.NEARLY_SETTLED, self._best.residual):
                self._best = last
        if self._last.graph.is_tree:
            self.error = 0.0

    def answer(self) -> Answer:
        best, limited_by = self._best, self._limited_by
        assert best is not None
        run, exact = self._run, best.graph.is_tree
        diagnosis = "stopped" if run.stopped or not self._options.tolerance else "slow"
        stats = run.stats(
            METHOD,
            self._schedule_name,
            damping=best.damping,
            rounds=best.rounds,
            residual=best.residual,
            diagnosis=None if best.converged else "oscillating" if best.stuck else diagnosis,
        )
        outlook = f"The join graph's largest cluster has {best.graph.sizes.max(initial=1):,.0f} entries"
        if self._change < 1:
            outlook += f", and the last growth of clusters moved a probability by up to {self._change:.2g}"
        outlook += f". More {limited_by} would allow larger ones." if limited_by else "."
        log_z = best.log_z if exact else min(best.log_z, self._upper)
        return Answer(log_z, exact, best.converged, stats, best.probabilities, None, [], self._upper, outlook)

    @property
    def _schedule_name(self) -> str:
        return name_of(self._options.schedule) if self._options.schedule else "sequential"

    def _round_seconds(self, graph: JoinGraph) -> float:
        """The counted cost of a round, corrected by how the clock has run against the count so far."""
        pace = self._effort.used / self._counted if self._counted > 0.05 else 1.0
        return self._cost(graph) * pace

    def _cost(self, graph: JoinGraph) -> float:
        return graph.work * tuning.JOIN_SECONDS_PER_WORK / self._shards + 1e-4

    def _count(self, seconds: float) -> None:
        self._counted += seconds
        self._effort.count(seconds)

    def _next_graph(self, bound: int, last: _Level) -> tuple[int, JoinGraph, str]:
        """Return the largest next bound that there is room for, its graph, and what rules out a larger one."""
        rounds = (min(last.rounds, 2 * _USUAL_ROUNDS) if last.converged else _USUAL_ROUNDS) + 8
        limited_by, building = "", tuning.JOIN_SECONDS_PER_FACTOR * self._model.factor_count
        # A bound below the largest factor's size splits as a bound of 1 does.
        bound = max(bound, min(int(last.graph.sizes.max()), tuning.LARGEST_BOUND) // 2)
        for growth in tuning.BOUND_GROWTHS:
            if bound * growth > tuning.LARGEST_BOUND:
                continue
            if self._effort.left < 3 * building:
                return bound, last.graph, "time"
            graph = join_graph(self._model, self._order, bound * growth)
            self._count(building)
            if graph.memory(self._model, self._shards) > self._run.session.memory_limit:
                limited_by = "memory"
            elif (
                self._round_seconds(graph) * (2 * self._shards + 2 if graph.is_tree else rounds)
                > self._effort.left
                or graph.longest_step * tuning.JOIN_SECONDS_PER_WORK
                > tuning.STEP_SHARE * max(self._effort.seconds, 1.0)
            ):
                limited_by = "time"
            else:
                return bound * growth, graph, limited_by or "time"
        return bound, last.graph, limited_by

    def _command(self, name: str, *arguments: Any, cost: float) -> list[Any]:
        run, interrupted = self._run, False

        def observe(_: object) -> bool:
            nonlocal interrupted
            interrupted |= not self._essential and self._effort.left <= 0
            return interrupted

        if observe(None):
            raise _OutOfTime
        results = run.command(name, *arguments, observe=observe)
        self._count(cost)
        if interrupted:
            raise _OutOfTime
        return results

    def _settle(self, graph: JoinGraph) -> _Level:
        run, options, cost = self._run, self._options, self._cost(graph)
        run.session.load(object(), partial(join_parts, self._model, graph, self._shards))
        schedule = _ON_CLUSTERS.get(self._schedule_name, options.schedule or _Sweeps())
        if graph.is_tree:  # Each sweep gets past at least one border between shards.
            run.command("begin", _Sweeps(), 0.0, 0)
            for _ in range(2 * self._shards - 1):
                self._command("advance", 0.0, False, cost=cost)
            return _Level(graph, *self._beliefs(cost), True, 2 * self._shards - 1, 0.0, 0.0, False)
        self._tighten(graph)
        run.command("begin", schedule, options.tolerance, options.seed)
        chosen = options.damping is not None or options.schedule is not None
        dampings = [options.damping or 0.0] if chosen else list(_DAMPINGS)
        rounds, lowest, lowest_at, check_below = 0, math.inf, 0, options.tolerance
        # On a graph that never settles, a few times the usual rounds show as much as all of them would.
        while rounds < options.max_rounds and (rounds - lowest_at < 5 * _PATIENCE or not options.tolerance):
            self._residual, rounds = max(self._command("advance", dampings[0], False, cost=cost)), rounds + 1
            self._report(dampings[0])
            if self._residual < check_below:
                before = self._beliefs(cost)
                self._residual = max(self._command("advance", 0.0, True, cost=cost))
                moved = np.abs(self._beliefs(cost)[0] - before[0])
                moved = np.add.reduceat(moved, self._model.state_starts[:-1]).max()
                if max(self._residual, moved) < options.tolerance:
                    return _Level(graph, *before, True, rounds, self._residual, dampings[0], False)
                check_below /= 2
            if self._residual < lowest / 2:
                lowest, lowest_at = self._residual, rounds
            elif rounds - lowest_at >= _PATIENCE and len(dampings) > 1:
                dampings, lowest_at = dampings[1:], rounds
            enough = rounds >= _LEAST_ROUNDS or not self._essential or run.seconds_left < 0
            if enough and self._effort.left < 2.5 * self._round_seconds(graph):
                break
        stuck = rounds - lowest_at >= 2 * _PATIENCE and bool(options.tolerance)
        return _Level(graph, *self._beliefs(cost), False, rounds, self._residual, dampings[0], stuck)

    def _tighten(self, graph: JoinGraph) -> None:
        allowed = self._effort.used + tuning.SHARE_FOR_BOUNDS * self._effort.left
        for number in range(tuning.BOUND_PASSES):
            bound = sum(self._command("bound", 1.0, number, cost=self._cost(graph) * self._shards))
            if bound == -math.inf:
                raise Contradiction
            self._upper = min(self._upper, bound)
            if self._effort.used + self._round_seconds(graph) * self._shards > allowed:
                break

    def _beliefs(self, cost: float) -> tuple[Floats, float]:
        shards: list[ClusterBeliefs] = self._command("beliefs", cost=cost / 2)
        log_z = sum(each.log_z for each in shards)
        if log_z == -math.inf:
            raise Contradiction
        pieces = [(each.variables, each.probabilities) for each in shards]
        # An empty piece keeps a lone shard's marginals from being taken for the model's, already in order.
        pieces.append((shards[0].variables[:0], np.empty(0)))
        return all_probabilities(self._model, resolve(self._model), pieces), float(log_z)

    def _report(self, damping: float) -> None:
        run, self._rounds = self._run, self._rounds + 1
        if run.trace:
            fields: dict[str, Any] = {
                "residual": self._residual,
                "schedule": self._schedule_name,
                "damping": damping,
            }
            run.add_round(round=float(self._rounds), updates=run.updates, free_energy=None, **fields)
        run.tell(METHOD, self._rounds, run.updates, self._residual, None)
