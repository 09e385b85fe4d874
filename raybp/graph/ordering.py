"""Greedy elimination orders, which are enough for most models and a start for the others.

Greedy rules are tried in turn, then again with noise, and the cheapest order wins. The search spends a
share of what the best order so far would cost to run. Effort is counted, not timed, so a model and a
seed always give the same order.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, Longs, inverse, row_of_each, starts_of, take_rows
from raybp.graph import triangulation
from raybp.graph.incidence import Incidence
from raybp.graph.triangulation import Rule
from raybp.limits import current_limits

_ASTRONOMICAL = 1e60
_WEIGHTED, _SWEEP, _PLAIN_RULES = 2, 4, 5  # Places in Eliminator.rules, from 1.


@dataclass(frozen=True, eq=False)
class Elimination:
    """An order, with each step's neighbours and the entries of all its cliques."""

    order: Ints
    neighbour_starts: Longs
    neighbours: Ints
    entries: float


class Eliminator:
    """Runs greedy rules on one graph, reusing its working memory.

    Large cliques are slow to eliminate. Orders that have passed `hopeless` entries get `patience` seconds in all.
    With such a bound, long eliminations are also given up once they have taken a share of a time limit.
    """

    def __init__(
        self, incidence: Incidence, stages: Ints, hopeless: float = math.inf, patience: float = 0.0
    ) -> None:
        self.incidence, self.stages, self._hopeless, self.patience = incidence, stages, hopeless, patience
        self.seconds_spent, self._seconds_left = 0.0, current_limits().seconds_left
        spared = (1 - tuning.GREEDY_SHARE_OF_LIMIT) * self._seconds_left()
        self._spared = min(spared, 1e9) if hopeless < math.inf else -math.inf
        self._log_states = np.log(incidence.cardinalities.astype(np.float64))
        arities = np.diff(incidence.scope_starts)
        pairs = int((arities * (arities - 1) // 2).sum())
        self._make_room(min(pairs, incidence.variable_count**2 // 2) * 3 // 2 + 64)

    def _make_room(self, edges: int) -> None:
        self._graph = triangulation.new_graph(self._log_states, edges)
        self._neighbours = np.empty(edges, np.int32)

    def run(self, rule: Rule, bound: float) -> Elimination | None:
        """Return the rule's order, unless its cliques have more than `bound` entries."""
        incidence, count = self.incidence, self.incidence.variable_count
        order, starts = np.empty(count, np.int32), np.empty(count + 1, np.int64)
        status, graph = triangulation.OUT_OF_ROOM, self._graph
        while status in (triangulation.OUT_OF_ROOM, triangulation.PAUSED):
            if status == triangulation.OUT_OF_ROOM:
                graph = self._graph
                graph.counters[:] = 0
            elif self._gives_up(float(graph.entries[0])):
                break
            probes = graph.counters[triangulation.PROBES] + tuning.PROBES_PER_STEP
            inputs = graph, rule, incidence.scope_starts, incidence.scopes
            status = triangulation.eliminate(*inputs, bound, probes, order, starts, self._neighbours)
            if status == triangulation.OUT_OF_ROOM:
                self._make_room(2 * self._neighbours.size)
        self.seconds_spent += 5e-5 + 3e-7 * count + 2.5e-7 * int(graph.counters[triangulation.EDGES])
        if status != triangulation.DONE:
            return None
        return Elimination(order, starts, self._neighbours[: starts[-1]].copy(), float(graph.entries[0]))

    def _gives_up(self, entries: float) -> bool:
        if entries > self._hopeless:
            self.patience -= tuning.PROBES_PER_STEP * tuning.SECONDS_PER_PROBE
        if self._seconds_left() <= self._spared:
            self.patience = -math.inf
            return True
        return entries > self._hopeless and self.patience < 0

    def follow(self, order: Ints, bound: float = _ASTRONOMICAL) -> Elimination | None:
        """Eliminate in the order given."""
        ones = np.ones(order.size)
        return self.run(Rule(ones, inverse(order), ones, ones, 0.0, 0.0), bound)

    def dissect(self, seed: int) -> Elimination | None:
        """Eliminate by nested dissection."""
        from raybp.graph.metis import nested_dissection

        count, (sources, targets) = self.incidence.variable_count, _moral_edges(self.incidence)
        if not sources.size:
            return None
        return self.follow(nested_dissection(starts_of(np.bincount(sources, minlength=count)), targets, seed))

    def rules(self, seed: int) -> Iterator[Rule]:
        """Yield min-fill, weighted min-fill, mean fill, a sweep and min-size, then noisy variants for ever."""
        count = self.incidence.variable_count
        ones, zeros = np.ones(count), np.zeros(count)
        states = self.incidence.cardinalities.astype(np.float64)
        min_fill = Rule(ones, self.stages, zeros, ones, 0.0, 1e-3)
        plain = [
            min_fill,
            min_fill._replace(weights=states),
            min_fill._replace(weights=states, mean_power=1.0),
        ]
        yield from plain
        random = np.random.default_rng(seed)
        yield min_fill._replace(bias=self._sweep(random))
        yield min_fill._replace(size_weight=1e3)
        for trial in itertools.count():
            noise = np.exp(random.normal(0, random.choice([0.02, 0.1, 0.3]), count))
            rule = plain[trial % 2]._replace(
                noise=noise,
                mean_power=random.choice([0.0, 0.5, 1.0, 1.0]),
                size_weight=random.choice([1e-3, 0.1]),
            )
            yield rule._replace(bias=self._sweep(random)) if trial % 7 == 6 else rule

    def _sweep(self, random: "np.random.Generator") -> Floats:
        """Rank variables by distance from a far end of the graph. On grids this beats any local rule."""
        order, _ = self.incidence.breadth_first(random.permutation(self.incidence.variable_count))
        return self.incidence.breadth_first(order[::-1])[1].astype(np.float64) * 1e4


def search_order(
    incidence: Incidence, stages: Ints, affordable: float, seed: int, seconds: float, leniency: float = 1.0
) -> Elimination | None:
    """Return the cheapest order found, with lower stages first.

    A small graph gets an order even past `affordable` entries, so that its cost can be reported, unless
    that takes long. A large one gets None instead, as does a search with no `seconds` to spend whose first rule fails.
    leniency: hopeless orders get this multiple of `seconds`. Infinity: one is wanted however costly its tree.
    """
    large, quick = incidence.variable_count > tuning.LARGE_GRAPH, not seconds
    if large and _has_dense_region(incidence, affordable):
        return None
    share = affordable * tuning.CLIQUE_SECONDS_PER_ENTRY * tuning.TRIAL_SHARE
    patient = leniency == math.inf or seconds >= tuning.GREEDY_SECONDS_ALONE
    if not (patient or quick or large) and _has_dense_minor(incidence, affordable * tuning.HOPELESS):
        return None
    patience = max(10 * seconds, min(share, tuning.GREEDY_SECONDS_ALONE)) if patient else leniency * seconds
    eliminator = Eliminator(incidence, stages, affordable * tuning.HOPELESS, patience)
    best = None
    for trial, rule in enumerate(eliminator.rules(seed), start=1):
        differs = trial == _SWEEP or (trial == _WEIGHTED and np.ptp(incidence.cardinalities) > 0)
        far_off = not patient and best is not None and best.entries > affordable * tuning.HOPELESS**2
        if (eliminator.patience < 0 or far_off) and not differs:
            continue  # Where min-fill is hopeless, so are the rules that resemble it.
        bound = best.entries * (1 - 1e-9) if best else affordable if large or quick else _ASTRONOMICAL
        best = eliminator.run(rule, bound) or best
        if best is None or best.entries > affordable * tuning.HOPELESS:
            last = _SWEEP if eliminator.patience < 0 or far_off else _PLAIN_RULES
            if trial >= last or eliminator.seconds_spent > 10 * seconds:
                return best
        elif eliminator.patience < 0 or eliminator.seconds_spent > min(
            best.entries * tuning.CLIQUE_SECONDS_PER_ENTRY * tuning.SEARCH_SHARE_OF_RUN,
            seconds if trial >= _PLAIN_RULES else 10 * seconds or math.inf,
        ):
            break
    return best


def _distinct_edges(sources: np.ndarray, targets: np.ndarray, count: int) -> tuple[Longs, Longs]:
    keys = np.sort((sources.astype(np.int64) * count + targets)[sources != targets])
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], count)


def _moral_edges(incidence: Incidence) -> tuple[Longs, Longs]:
    """Return each edge in both directions, by source."""
    starts, scopes = incidence.scope_starts, incidence.scopes
    lengths, targets = take_rows(starts, scopes, row_of_each(starts))
    return _distinct_edges(scopes[row_of_each(lengths)], targets, incidence.variable_count)


def _has_dense_minor(incidence: Incidence, entries: float) -> bool:
    """Whether contracting edges proves that every order has a clique of more than so many entries.

    No minor of a graph of treewidth w has more than w edges a node. Greedy rules are slowest on just such graphs.
    """
    count, arities = incidence.variable_count, incidence.scope_starts[1:] - incidence.scope_starts[:-1]
    if not tuning.FEW_MORAL_EDGES < arities @ (arities - 1) / 2 < tuning.MANY_MORAL_EDGES:
        return False
    width = math.log(entries) / max(math.log(incidence.cardinalities.min()), 1e-9)
    (sources, targets), random = _moral_edges(incidence), np.random.default_rng(0)
    while sources.size > 2 * width**2:
        degrees = np.bincount(sources, minlength=count)
        if degrees[degrees > 0].mean() > 2 * width:
            return True
        # Light nodes join their lightest neighbour that stays, which loses the fewest edges.
        moves = (degrees <= np.quantile(degrees[degrees > 0], 0.8)) & (random.random(count) < 0.5)
        joins, merged = np.flatnonzero(moves[sources] & ~moves[targets]), np.arange(count)
        joins = joins[np.argsort(-degrees[targets[joins]], kind="stable")]
        merged[sources[joins]] = targets[joins]
        sources, targets = _distinct_edges(merged[sources], merged[targets], count)
    return False


def _has_dense_region(incidence: Incidence, affordable: float) -> bool:
    """Whether one neighbourhood alone is too costly, which spares planning the whole of a large graph."""
    middle = incidence.scopes[incidence.scopes.size * 3 // 4 :][:1]
    _, distances = incidence.breadth_first(middle, tuning.SAMPLED_VARIABLES)
    inside = distances >= 0
    starts, factors = incidence.factors_by_variable
    touching = np.unique(factors[np.repeat(inside, np.diff(starts))])
    region = incidence.with_factors(touching).on_variables(inside)
    eliminator = Eliminator(region, np.zeros(region.variable_count, np.int32))
    rules = itertools.islice(eliminator.rules(0), _PLAIN_RULES)
    return not any(eliminator.run(rule, affordable) for rule in rules)
