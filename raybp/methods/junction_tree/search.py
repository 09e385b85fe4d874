"""Plans for queries whose greedy tree is slow or too large: simplify, search for an order, then slice."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.display import duration_text
from raybp.graph.order_annealing import Annealer
from raybp.graph.ordering import Elimination, Eliminator, search_order
from raybp.graph.relevance import Focus, whole_model
from raybp.methods.junction_tree.cliques import build_layout, graph_of
from raybp.methods.junction_tree.cutset import best_to_slice, without
from raybp.methods.junction_tree.plan import NO_TREE, TreePlan, TreePlanner
from raybp.methods.rewrites.simplify import Contradiction, Simplified, simplify
from raybp.methods.tasks import Task
from raybp.model import FrozenModel
from raybp.model.query import Query
from raybp.runtime.budget import is_timed
from raybp.runtime.run import Session
from raybp.runtime.threads import on_threads

_SIMPLIFIED = ("marginals", "log_z", "map", "samples", "k_best")
_SLICED = ("marginals", "log_z", "map", "joint", "factors")


@dataclass(frozen=True, eq=False)
class HardPlan:
    """`tree` is the best found, even when `obstacle` says why it cannot run. It is on the simplified model."""

    simplified: Simplified | None
    order: Ints | None
    tree: TreePlan | None
    obstacle: str | None
    exact_seconds: float = math.inf  # That an exact answer would take within the memory limit.
    sampled: TreePlan | None = None  # If it cannot run: a plan to run some of the slices of.


@dataclass(frozen=True, eq=False)
class _Candidate:
    elimination: Elimination
    whole: TreePlan
    fitting: TreePlan | None  # The quickest way to run it within the memory limit.
    price: float  # In seconds.

    @property
    def rank(self) -> tuple[bool, float]:
        return self.fitting is None, self.price


def _finite(seconds: float) -> float:
    return min(seconds, 1e9) if seconds < math.inf else tuning.SLICED_SECONDS


class HardPlanner:
    def __init__(self, session: Session, planner: TreePlanner) -> None:
        self._session, self._planner, self._options = session, planner, session.options
        self._plans: dict[Hashable, HardPlan] = {}
        self._numbers = itertools.count()
        options = self._options
        # Whoever watches a tree or names its schedule is shown one tree, of the model as it was given.
        self._one_tree = options.method != "join-graph" and bool(
            options.method == "elimination" or options.actor_per_node or options.schedule or options.trace
        )

    def plan(self, query: Query, task: Task, seconds: float, stop: Callable[[], bool]) -> HardPlan:
        """`seconds` are for planning and running together. A search that `stop` cuts short is not kept."""
        focus = self._planner.focus(query, task)
        overlay = (query.states, query.weighted, query.log_weights, query.fixed, np.array(query.log_constant))
        ids = None if task.ids is None else task.ids.tobytes()
        key = (task.kind, ids, focus.key, *(array.tobytes() for array in overlay))
        plan = self._plans.pop(key, None) or self._make(query, task, focus, seconds, stop)
        if not stop():
            self._plans = dict(list(self._plans.items())[1 - tuning.SEARCHES_KEPT :]) | {key: plan}
        return plan

    def _make(
        self, query: Query, task: Task, focus: Focus, seconds: float, stop: Callable[[], bool]
    ) -> HardPlan:
        options, model, simplified = self._options, self._session.model, None
        search = _Search(self._session, seconds, stop)
        if task.kind in _SIMPLIFIED and not self._one_tree:
            try:
                simplified = simplify(model, query, focus)
            except Contradiction:
                raise query.impossible(model) from None
            model, focus = simplified.model, whole_model(simplified.model)
        best = search.run(model, focus, lambda *parts: self._price(model, focus, task, seconds, *parts))
        if best is None:
            return HardPlan(simplified, None, None, NO_TREE)
        order = np.flatnonzero(focus.variables).astype(np.int32)[best.elimination.order]
        tree, memory = best.fitting or best.whole, self._session.memory_limit
        left = seconds = seconds - search.spent if search.timed else seconds
        if search.timed and options.method == "auto" and task.kind in ("marginals", "log_z", "map"):
            seconds *= tuning.OPTIMISM_IN_SLICES if tree.slices >= tuning.MANY_SLICES else tuning.OPTIMISM
        seconds = _finite(seconds) if tree.sliced else seconds
        obstacle = tree.obstacle(memory, math.inf if tree.seconds <= seconds else min(seconds, search.limit))
        if obstacle and tree.sliced and best.whole.memory > memory:
            obstacle = (
                f"{best.whole.obstacle(memory, math.inf)} Cut into {tree.slices:,} slices that fit, it would take "
                f"about {duration_text(tree.seconds)}, but the limit is {duration_text(min(seconds, search.limit))}."
            )
        exact_seconds = search.spent + tree.seconds if best.fitting else math.inf
        if obstacle is None:
            return HardPlan(simplified, order, tree, None, exact_seconds)
        sampled = self._sampled(best.whole, task, left) if options.method == "auto" else None
        return HardPlan(simplified, order, best.whole, obstacle, exact_seconds, sampled)

    def _price(
        self,
        model: FrozenModel,
        focus: Focus,
        task: Task,
        seconds: float,
        eliminator: Eliminator,
        found: Elimination,
    ) -> _Candidate:
        layout, memory = build_layout(model, focus, eliminator.incidence, found), self._session.memory_limit
        whole = self._planner.plan_on(model, ("searched", next(self._numbers)), layout, task)
        ways = [whole] if whole.memory <= memory else []
        within_reach = whole.seconds < 1000 * _finite(seconds) * self._session.workers
        if task.kind in _SLICED and not self._one_tree and within_reach:
            ways += (
                self._sliced(whole, task) if not ways or whole.seconds > tuning.WORTH_SLICING_SECONDS else []
            )
        fitting = min(ways, key=lambda way: way.seconds, default=None)
        price = fitting.seconds if fitting else whole.seconds * min(whole.memory / memory, 30.0)
        return _Candidate(found, whole, fitting, price)

    def _sliced(self, whole: TreePlan, task: Task) -> list[TreePlan]:
        """Return the sliced plans that fit, until more slices have stopped making them quicker."""
        ways: list[TreePlan] = []
        for way in self._slicings(whole, task, tuning.MOST_SLICES):
            quickest = min(ways, key=lambda each: each.seconds, default=way)
            if len(way.sliced) > len(quickest.sliced) + 2 and way.slices > 2 * way.copies * way.threads:
                break
            ways.append(way)
        return ways

    def _sampled(self, whole: TreePlan, task: Task, seconds: float) -> TreePlan | None:
        """Return the first plan whose slices are so small that there is time for a fair sample of them."""
        if (
            task.kind not in ("marginals", "log_z")
            or self._one_tree
            or whole.seconds > tuning.SAMPLED_REACH * seconds
        ):
            return None
        seconds = seconds if is_timed(self._options.time_limit) else tuning.UNTIMED_SECONDS
        ways = self._slicings(whole, task, tuning.MOST_SAMPLED_SLICES)
        return next((way for way in ways if way.seconds / way.slices * tuning.FAIR_SAMPLE <= seconds), None)

    def _slicings(self, whole: TreePlan, task: Task, most: int) -> Iterator[TreePlan]:
        """Slice one variable after another, and yield each way to run the slices within the memory limit."""
        layout, workers = whole.layout, self._session.workers
        sliced: tuple[int, ...] = ()
        while (variable := best_to_slice(layout)) is not None:
            layout, sliced = without(layout, variable), (*sliced, variable)
            plan = self._planner.plan_on(whole.model, (whole.key, sliced), layout, task)
            plan = replace(plan, owners=np.zeros_like(plan.owners), shards=1, sliced=sliced, copies=workers)
            if plan.slices > most:
                return
            in_lanes = replace(plan, key=(plan.key, "lanes"), lanes=plan.threads)
            yield from (way for way in (in_lanes, plan) if way.memory <= self._session.memory_limit)


class _Search:
    """Greedy rules and nested dissection, then rounds of annealing from the best order so far.

    Each round is longer than the last. The search ends when it has cost a share of the run that it would
    shorten, or when that run is still too long for the rounds that remain to bring it within the limit.
    """

    def __init__(self, session: Session, seconds: float, stop: Callable[[], bool]) -> None:
        options = session.options
        self._seed, self._stop, self.limit = options.seed, stop, seconds
        self.timed = is_timed(options.time_limit)
        self._most = (
            seconds * tuning.SEARCH_SHARE_OF_LIMIT
            if self.timed
            else min(tuning.UNTIMED_SEARCH_SECONDS, seconds / 10)
        )
        if options.method == "join-graph":  # It needs a fair order, not the best.
            self._most = min(self._most / 4, 1.0)
        self._approximates = options.method in ("auto", "join-graph")
        self._threads = min(session.threads(1), tuning.MOST_CHAINS)
        self._chains = self._threads if self.timed else 2
        self._start, self._counted, self._stopped = time.perf_counter(), 0.0, False

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._start if self.timed else self._counted

    def run(
        self, model: FrozenModel, focus: Focus, price: Callable[[Eliminator, Elimination], _Candidate]
    ) -> _Candidate | None:
        incidence, stages = graph_of(model, focus)
        reachable = _finite(self.limit)
        affordable = reachable / tuning.CLIQUE_SECONDS_PER_ENTRY
        greedy = search_order(
            incidence, stages, affordable, self._seed, min(tuning.GREEDY_SECONDS, self._most / 20)
        )
        if greedy is None:
            return None
        eliminator = Eliminator(incidence, stages)
        best = price(eliminator, greedy)
        # Mini-buckets too are the better for a good order, however far out of reach its tree is.
        useful = self._approximates and incidence.variable_count <= tuning.MOST_VARIABLES_FOR_BUCKETS
        hopeless = greedy.entries > affordable * tuning.HOPELESS and not useful
        if hopeless or not incidence.variable_count or incidence.factor_count > tuning.MOST_ANNEALED_FACTORS:
            return best
        random, ids = np.random.default_rng(self._seed), np.flatnonzero(focus.variables)
        last = np.flatnonzero(stages).astype(np.int32)
        length = tuning.FIRST_ANNEALING_SECONDS
        for number in itertools.count():
            if not self._is_worth(best, reachable, length):
                break
            found: list[Elimination | None] = []
            if number == 2 and not last.size:
                found.append(eliminator.dissect(self._seed))
            # Every other chain takes the sliced variables as gone, and fits its order to the slices.
            sliced = np.searchsorted(ids, best.fitting.sliced if best.fitting else ())
            left_out = [last, np.union1d(last, sliced).astype(np.int32)] if sliced.size else [last]
            annealers = [Annealer(incidence, best.elimination, each) for each in left_out]
            orders = self._anneal(
                annealers, number, length, random.integers(2**62, size=self._chains).tolist()
            )
            found += [eliminator.follow(order) for order in orders]
            best = min(
                [best, *(price(eliminator, each) for each in found if each)], key=lambda each: each.rank
            )
            self._counted += length + 2e-5 * incidence.factor_count
            length = min(length * tuning.ANNEALING_GROWTH, max(self._most - self.spent, length / 2))
        return best

    def _is_worth(self, best: _Candidate, reachable: float, length: float) -> bool:
        price, after = best.price, self.spent + length / 2
        worth = max(price * tuning.SEARCH_SHARE_OF_RUN, 0.0 if best.fitting else tuning.SECONDS_TO_FIT)
        if self._stopped or self._stop() or after > min(self._most, worth):
            return False
        if self._counted <= min(tuning.TRIAL_SHARE * self._most, 0.5):
            return True
        return price < reachable * max(self._most / self._counted, 1.5) ** 1.5

    def _anneal(self, annealers: list[Annealer], number: int, length: float, seeds: list[int]) -> list[Ints]:
        orders: dict[int, Ints] = {}
        threads = min(self._threads, self._chains)

        def run_chains(thread: int) -> None:
            def stop() -> bool:
                if thread == 0:  # The callback is only ever called from the caller's thread.
                    self._stopped |= self._stop()
                return self._stopped or (self.timed and self.spent > 1.2 * self._most)

            for chain in range(thread, self._chains, threads):
                hottest = tuning.HOTTEST[(chain + number) % len(tuning.HOTTEST)]
                annealer = annealers[(chain + number // 2) % len(annealers)]
                orders[chain] = annealer.anneal(hottest, length, seeds[chain], stop)

        on_threads(run_chains, threads)
        return [orders[chain] for chain in range(self._chains)]
