"""Plans for queries whose greedy tree is slow or too large: simplify, search for an order, then slice."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.display import duration_text
from raybp.graph.order_annealing import Annealer
from raybp.graph.ordering import Elimination, Eliminator, search_order
from raybp.graph.relevance import RelevantSubgraph, whole_model
from raybp.methods.base import Problem, Solution
from raybp.methods.junction_tree.cliques import build_layout, graph_of
from raybp.methods.junction_tree.cutset_conditioning import CutsetConditioning, best_to_slice, without
from raybp.methods.junction_tree.passes import solve_on_tree
from raybp.methods.junction_tree.plan import NO_TREE, TreePlan, TreePlanner, exact_seconds
from raybp.methods.rewrites.simplify import Simplified, simplify
from raybp.model import FrozenModel
from raybp.request.tasks import Task
from raybp.runtime.run import Run
from raybp.threads import on_threads

_SIMPLIFIED = (Task.MARGINALS, Task.LOG_Z, Task.MAP, Task.SAMPLES, Task.K_BEST)
_SLICED = (Task.MARGINALS, Task.LOG_Z, Task.MAP, Task.JOINT, Task.FACTORS)


@dataclass(frozen=True, eq=False)
class Candidate:
    """An elimination order, and what it would cost to run."""

    elimination: Elimination
    whole: TreePlan
    fitting: TreePlan | None  # The quickest way to run it within the memory limit.
    price: float  # In seconds.

    @property
    def rank(self) -> tuple[bool, float]:
        return self.fitting is None, self.price


def finite(seconds: float) -> float:
    """Return the seconds that a sliced run may take, given those that an exact answer may."""
    return min(seconds, 1e9) if seconds < math.inf else tuning.SLICED_SECONDS


class OrderSearch:
    """Greedy rules and nested dissection, then rounds of annealing from the best order so far.

    Each round is longer than the last. The search ends when it has cost a share of the run that it would
    shorten, or when that run is still too long for the rounds that remain to bring it within the limit.
    """

    def __init__(self, run: Run, seconds: float, exact_only: bool) -> None:
        """exact_only: an order is of no use, unless its tree can be run."""
        options = run.options
        self._run, self._seed, self.limit, self.timed = run, options.seed, seconds, options.timed
        untimed = min(tuning.UNTIMED_SEARCH_SECONDS, seconds / 10)
        self._most = seconds * tuning.SEARCH_SHARE_OF_LIMIT if self.timed else untimed
        if options.method == "join-graph":  # It needs a fair order, not the best.
            self._most = min(self._most / 4, 1.0)
        self._exact_only, self.hopeless = exact_only, False
        self._approximates = options.method in ("auto", "join-graph") and not exact_only
        self._threads = min(run.shards.threads(1), tuning.MOST_CHAINS)
        self._chains = self._threads if self.timed else 2
        self._start, self._counted, self._stopped = time.perf_counter(), 0.0, False

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._start if self.timed else self._counted

    def run(
        self,
        model: FrozenModel,
        subgraph: RelevantSubgraph,
        price: Callable[[Eliminator, Elimination], Candidate],
    ) -> Candidate | None:
        incidence, stages = graph_of(model, subgraph)
        reachable = finite(self.limit)
        affordable = reachable / tuning.CLIQUE_SECONDS_PER_ENTRY
        effort = min(tuning.GREEDY_SECONDS, self._most / 20)
        leniency = tuning.LENIENCY if self._exact_only else math.inf
        greedy = search_order(incidence, stages, affordable, self._seed, effort, leniency)
        self.hopeless = greedy is None or greedy.entries > affordable * tuning.HOPELESS
        if greedy is None:
            return None
        eliminator = Eliminator(incidence, stages)
        best = price(eliminator, greedy)
        # Mini-buckets too are the better for a good order, however far out of reach its tree is.
        useful = self._approximates and incidence.variable_count <= tuning.MOST_VARIABLES_FOR_BUCKETS
        too_large = incidence.factor_count > tuning.MOST_ANNEALED_FACTORS
        if (self.hopeless and not useful) or not incidence.variable_count or too_large:
            return best
        random, ids = np.random.default_rng(self._seed), np.flatnonzero(subgraph.variables)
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
            seeds = random.integers(2**62, size=self._chains).tolist()
            orders = self._anneal(annealers, number, length, seeds)
            found += [eliminator.follow(order) for order in orders]
            candidates = [price(eliminator, each) for each in found if each]
            best = min([best, *candidates], key=lambda each: each.rank)
            self._counted += length + 2e-5 * incidence.factor_count
            length = min(length * tuning.ANNEALING_GROWTH, max(self._most - self.spent, length / 2))
        return best

    def _stop(self) -> bool:
        return self._run.report_progress("planning", 0, fraction=0.0)

    def _is_worth(self, best: Candidate, reachable: float, length: float) -> bool:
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

        def end_chains() -> None:
            self._stopped = True

        on_threads(run_chains, threads, end_chains)
        return [orders[chain] for chain in range(self._chains)]


@dataclass(frozen=True, eq=False)
class SearchedPlan:
    """`tree` is the best found, even when it is `infeasible`. It is on the simplified model, if there is one."""

    simplified: Simplified | None
    order: Ints | None
    tree: TreePlan | None
    infeasible: str | None
    exact_seconds: float = math.inf  # That an exact answer would take within the memory limit.
    sampled: TreePlan | None = None  # If it cannot run: a plan to run some of the slices of.
    rough: bool = False  # Whether the search gave up early, as no order could make the tree affordable.


def setup_costs(problem: Problem) -> tuple[float, float]:
    """Return the bytes and the seconds that it takes to simplify a model and lay out a first graph."""
    model = problem.model
    per_factor = tuning.SETUP_SECONDS_PER_FACTOR / (4 if problem.task is Task.MAP else 1)
    entries = model.entry_count + int(model.state_starts[-1])
    size = tuning.SETUP_BYTES_PER_ENTRY * entries
    seconds = per_factor * model.factor_count + tuning.SETUP_SECONDS_PER_ENTRY * entries
    return size * (size > tuning.UNNOTICED_BYTES), seconds


def is_worth_searching(problem: Problem) -> bool:
    """Return whether the model is small enough to simplify and search, and leave most of the time."""
    model, run, (size, seconds) = problem.model, problem.run, setup_costs(problem)
    most = tuning.MOST_VARIABLES_FOR_MAP if problem.task is Task.MAP else tuning.MOST_VARIABLES
    small = model.factor_count <= tuning.MOST_FACTORS and model.entry_count <= tuning.MOST_ENTRIES
    fits = size <= run.shards.memory_limit and seconds < min(run.allowed / 3, tuning.MOST_SETUP_SECONDS)
    return small and fits and model.variable_count <= most


class Search:
    """The search for one problem's tree. The approximate methods go on from its order and from any slices run."""

    def __init__(self, problem: Problem) -> None:
        run, options, query, ids = problem.run, problem.options, problem.query, problem.request.ids
        self._asked, self._run, self._planner = problem, run, TreePlanner(problem)
        # Whoever names a tree's schedule or placement is shown one tree, of the model as it was given.
        names_tree = options.method == "elimination" or isinstance(options.schedule, str)
        self._one_tree = names_tree or options.actor_per_node
        if problem.may_approximate or options.method == "join-graph":
            run.become_anytime()
        subgraph = self._planner.subgraph()
        arrays = (query.states, query.weighted, query.log_weights, query.fixed, np.array(query.log_constant))
        conditions = tuple(each.tobytes() for each in arrays)
        key = problem.model, problem.task, ids is None or ids.tobytes(), subgraph.key, conditions
        self._key, self._subgraph = key, subgraph
        self.found = self._kept(problem.may_approximate)
        self.problem = problem.rewritten(self.found.simplified) if self.found.simplified else problem
        self.slices: CutsetConditioning | None = None

    def order_for_buckets(self) -> Ints | None:
        """Return a good order, though its tree may be far out of reach."""
        return (self._kept(False) if self.found.rough else self.found).order

    def solve_exactly(self) -> Solution:
        """Raise Unfinished if the run is stopped or, when a method follows, once it is plainly going to overrun."""
        run, tree, start = self._run, self.found.tree, self._run.seconds
        assert tree is not None
        if run.stopped:
            raise run.unfinished()
        if not tree.sliced:
            return self.problem.restore(run.attempt(partial(solve_on_tree, self.problem, tree)))
        slices = self.slices = CutsetConditioning(self.problem, tree)

        def goes_on(_: float) -> bool:
            needed = (run.seconds - start) * (tree.slices / slices.done - 1)
            return not self._asked.may_approximate or needed < tuning.HOPELESS_PACE * run.seconds_left

        slices.work(goes_on)
        solution = slices.solution()
        if solution is None or not solution.exact:
            raise run.unfinished()
        return self.problem.restore(solution)

    def _kept(self, exact_only: bool) -> SearchedPlan:
        run, key = self._run, (self._key, exact_only)
        found = run.cache.get("search", key, partial(self._search, exact_only), tuning.SEARCHES_KEPT)
        if run.is_over:
            run.cache.forget("search", key)  # It may have been cut short.
        return found

    def _search(self, exact_only: bool) -> SearchedPlan:
        problem, seconds, subgraph = self._asked, exact_seconds(self._asked), self._subgraph
        model, simplified, search = problem.model, None, OrderSearch(self._run, seconds, exact_only)
        if problem.task in _SIMPLIFIED and not self._one_tree:
            simplified = simplify(model, problem.query, subgraph)
            model, subgraph = simplified.model, whole_model(simplified.model)
        best = search.run(model, subgraph, partial(self._price, model, subgraph, seconds))
        if best is None:
            return SearchedPlan(simplified, None, None, NO_TREE, rough=exact_only)
        order = np.flatnonzero(subgraph.variables).astype(np.int32)[best.elimination.order]
        tree, memory = best.fitting or best.whole, self._run.shards.memory_limit
        left = seconds = seconds - search.spent if search.timed else seconds
        if search.timed and problem.may_approximate and simplified:
            seconds *= tuning.OPTIMISM_IN_SLICES if tree.slices >= tuning.MANY_SLICES else tuning.OPTIMISM
        seconds = finite(seconds) if tree.sliced else seconds
        allowed = math.inf if tree.seconds <= seconds else min(seconds, search.limit)
        reason = tree.infeasible_reason(memory, allowed)
        if reason and tree.sliced and best.whole.memory > memory:
            whole = best.whole.infeasible_reason(memory, math.inf)
            limit = duration_text(min(seconds, search.limit))
            reason = (
                f"{whole} Cut into {tree.slices:,} slices that fit, it would take about "
                f"{duration_text(tree.seconds)}, but the limit is {limit}."
            )
        needed = search.spent + tree.seconds if best.fitting else math.inf
        if reason is None:
            return SearchedPlan(simplified, order, tree, None, needed)
        sampled = self._sampled(best.whole, left) if problem.may_approximate else None
        return SearchedPlan(
            simplified, order, best.whole, reason, needed, sampled, exact_only and search.hopeless
        )

    def _price(
        self,
        model: FrozenModel,
        subgraph: RelevantSubgraph,
        seconds: float,
        eliminator: Eliminator,
        found: Elimination,
    ) -> Candidate:
        """Return an order with the quickest way to run its tree, whole or in slices."""
        layout, shards = build_layout(model, subgraph, eliminator.incidence, found), self._run.shards
        whole, memory = self._planner.plan_on(model, layout), shards.memory_limit
        ways = [whole] if whole.memory <= memory else []
        within_reach = whole.seconds < 1000 * finite(seconds) * shards.workers
        if self._asked.task in _SLICED and not self._one_tree and within_reach:
            ways += self._sliced(whole) if not ways or whole.seconds > tuning.WORTH_SLICING_SECONDS else []
        fitting = min(ways, key=lambda way: way.seconds, default=None)
        price = fitting.seconds if fitting else whole.seconds * min(whole.memory / memory, 30.0)
        return Candidate(found, whole, fitting, price)

    def _sliced(self, whole: TreePlan) -> list[TreePlan]:
        """Return the sliced plans that fit, until more slices have stopped making them quicker."""
        ways: list[TreePlan] = []
        for way in self._slicings(whole, tuning.MOST_SLICES):
            quickest = min(ways, key=lambda each: each.seconds, default=way)
            if len(way.sliced) > len(quickest.sliced) + 2 and way.slices > 2 * way.copies * way.threads:
                break
            ways.append(way)
        return ways

    def _sampled(self, whole: TreePlan, seconds: float) -> TreePlan | None:
        """Return the first plan whose slices are so small that there is time for a fair sample of them."""
        sums = self._asked.task in (Task.MARGINALS, Task.LOG_Z)
        if not sums or self._one_tree or whole.seconds > tuning.SAMPLED_REACH * seconds:
            return None
        seconds = seconds if self._run.options.timed else tuning.UNTIMED_SECONDS
        ways = self._slicings(whole, tuning.MOST_SAMPLED_SLICES)
        return next((way for way in ways if way.seconds / way.slices * tuning.FAIR_SAMPLE <= seconds), None)

    def _slicings(self, whole: TreePlan, most: int) -> Iterator[TreePlan]:
        """Slice one variable after another, and yield each way to run the slices within the memory limit."""
        layout, workers = whole.layout, self._run.shards.workers
        sliced: tuple[int, ...] = ()
        while (variable := best_to_slice(layout)) is not None:
            layout, sliced = without(layout, variable), (*sliced, variable)
            plan = self._planner.plan_on(whole.model, layout)
            plan = replace(plan, owners=np.zeros_like(plan.owners), shards=1, sliced=sliced, copies=workers)
            if plan.slices > most:
                return
            in_lanes = replace(plan, lanes=plan.threads)
            yield from (way for way in (in_lanes, plan) if way.memory <= self._run.shards.memory_limit)
