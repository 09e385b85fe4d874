"""The search for an elimination order whose tree is quick to run."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.graph.order_annealing import Annealer
from raybp.graph.ordering import Elimination, Eliminator, search_order
from raybp.graph.relevance import RelevantSubgraph
from raybp.methods.junction_tree.cliques import graph_of
from raybp.methods.junction_tree.plan import TreePlan
from raybp.model import FrozenModel
from raybp.runtime.run import Run
from raybp.runtime.threads import on_threads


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

    def __init__(self, run: Run, seconds: float) -> None:
        options = run.options
        self._run, self._seed, self.limit, self.timed = run, options.seed, seconds, options.timed
        untimed = min(tuning.UNTIMED_SEARCH_SECONDS, seconds / 10)
        self._most = seconds * tuning.SEARCH_SHARE_OF_LIMIT if self.timed else untimed
        if options.method == "join-graph":  # It needs a fair order, not the best.
            self._most = min(self._most / 4, 1.0)
        self._approximates = options.method in ("auto", "join-graph")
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
        greedy = search_order(incidence, stages, affordable, self._seed, effort)
        if greedy is None:
            return None
        eliminator = Eliminator(incidence, stages)
        best = price(eliminator, greedy)
        # Mini-buckets too are the better for a good order, however far out of reach its tree is.
        useful = self._approximates and incidence.variable_count <= tuning.MOST_VARIABLES_FOR_BUCKETS
        hopeless = greedy.entries > affordable * tuning.HOPELESS and not useful
        if hopeless or not incidence.variable_count or incidence.factor_count > tuning.MOST_ANNEALED_FACTORS:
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

        on_threads(run_chains, threads)
        return [orders[chain] for chain in range(self._chains)]
