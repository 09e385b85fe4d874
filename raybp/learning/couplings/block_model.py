"""EM for a stochastic block model, which learns from all the edges and not only from those with labelled ends.

A coupling is a lift: how many edges join two states, over how many would by chance. Counts alone would repeat the
rarity of a state on every edge, though its prior has said that once already.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from raybp.arrays import Floats, log
from raybp.learning.couplings.graph import Graph, Logs, Tally
from raybp.learning.couplings.labels import Labels

_NOISE = 0.3  # In the logs at the start, where nothing else tells two states apart.
_LEAST_CONTRAST, _STRONGEST_START = 0.25, 5.0
_FIRST_STOP, _STILL_MOVING = 3, 0.03
_PLAIN_ITERATIONS, _CRAWL, _STRAIGHT = 12, 0.15, 0.8  # Momentum waits until EM has chosen its way.


class Point(NamedTuple):
    logs: Logs
    log_shares: list[Floats]  # Of each node type's states.


class Path(NamedTuple):
    tallies: list[Tally]  # Of a few early iterations, and of the last.
    end: Point
    converged: bool


def em(
    graph: Graph,
    labels: Labels,
    pseudocount: float,
    most: int,
    tolerance: float,
    random: np.random.Generator,
    start: Point | None = None,
) -> Path:
    """The share of each state is estimated too, as a field on top of the priors.

    The likelihood's gain goes with the square of a step, so that is what `tolerance` bounds.
    """
    at = end = start or Point(_start(graph, labels, random), list(map(log, graph.shares(labels))))
    # Without labels, only its priors say which state is which.
    pinned = [
        has_prior and not labels.counts(index).any() for index, has_prior in enumerate(graph.has_priors)
    ]
    tallies, streak = list[Tally](), 0
    for iteration in range(1, most + 1):
        fields = [own - log(prior) for own, prior in zip(at.log_shares, graph.mean_priors, strict=True)]
        tally = graph.step(at.logs, fields, labels.evidence)
        shares = zip(at.log_shares, tally.shares, pinned, strict=True)
        logs = lifts(graph, tally, pseudocount, by_type=True)
        before, end = end, Point(logs, [own if pin else log(new) for own, new, pin in shares])
        move = max(float(np.ptp(logs[index] - at.logs[index])) for index in graph.fitted)
        if move**2 < tolerance or iteration == most or graph.is_over:
            break
        if iteration == _FIRST_STOP << len(tallies) and move > _STILL_MOVING:
            tallies.append(tally)
        # EM crawls where nodes have no labels and few edges. Nesterov's momentum, with restarts, hurries it.
        is_crawling = iteration >= _PLAIN_ITERATIONS and move < _CRAWL
        streak = streak + 1 if is_crawling and _cosine(graph, before, at, end) > _STRAIGHT else 0
        at = _beyond(before, end, streak / (streak + 2))
    return Path([*tallies, tally], end, move**2 < tolerance)


def _cosine(graph: Graph, before: Point, at: Point, end: Point) -> float:
    """Return that of the angle between EM's own step from `at`, and the whole of the last move."""
    step, whole = (
        np.concatenate([(end.logs[index] - each.logs[index]).ravel() for index in graph.fitted])
        for each in (at, before)
    )
    return float(step @ whole / (np.linalg.norm(step) * np.linalg.norm(whole) + 1e-300))


def _beyond(before: Point, end: Point, momentum: float) -> Point:
    def moved(olds: list[Floats], news: list[Floats]) -> list[Floats]:
        return [new + momentum * (new - old) for old, new in zip(olds, news, strict=True)]

    return Point(*map(moved, before, end))


def _start(graph: Graph, labels: Labels, random: np.random.Generator) -> Logs:
    """Start from all ones, or where labels leave states alike, from the store's coupling or from noise."""
    unseen = [labels.counts(index)[: node.count] == 0 for index, node in enumerate(graph.schema.nodes)]
    alike, found = [each & (each.sum() > 1) for each in unseen], []
    for kind, given in zip(graph.kinds, graph.given, strict=True):
        open_to_choice = np.logical_or.outer(alike[kind.source], alike[kind.target])
        noise = _NOISE * random.normal(size=given.shape) * open_to_choice
        # A draw that hardly ties one end's state to the other's would fade, and EM would settle on nothing.
        contrast = noise - noise.mean(axis=0) - noise.mean(axis=1, keepdims=True) + noise.mean()
        if (size := np.linalg.norm(contrast)) > 1e-9:
            least = _LEAST_CONTRAST * np.sqrt(open_to_choice.sum())
            noise += contrast * max(least / size - 1, 0.0)
        logs = given if given.any() and open_to_choice.any() else noise
        found.append(logs)
    return _balanced(graph, found, graph.shares(labels))


def _balanced(graph: Graph, logs: Logs, shares: list[Floats]) -> Logs:
    """Scale rows and columns until no state is favoured on average. Or all hubs would take it, and never leave."""
    logs = [(each - each.mean()).clip(-_STRONGEST_START, _STRONGEST_START) for each in logs]
    for index, kind in enumerate(graph.schema.edges):
        own = [at for at in graph.with_edges if graph.schema.couplings[at].edge_type == index]
        for end in (0, 1) * 10 if own and any(logs[at].any() for at in own) else ():
            mean = np.average([np.exp(logs[at]) for at in own], axis=0, weights=graph.edge_counts[own])
            scale = shares[kind.source] @ mean if end else (mean @ shares[kind.target])[:, None]
            for at in own:
                logs[at] = logs[at] - log(scale)
    return [
        (own + own.T) / 2 if each.symmetric else own
        for own, each in zip(logs, graph.schema.couplings, strict=True)
    ]


def lifts(
    graph: Graph, tally: Tally, pseudocount: float, *, by_type: bool = False, by_degree: float = 0.0
) -> Logs:
    """Chance is each state's share of the ends of all edges. So a hub is no evidence, but its mix of edges is.

    by_type: of the edges of the same type instead, so that only their values of `by` and other ends are evidence.
    by_degree: how far to go towards each state's share of the nodes, so that having many edges is evidence too.
    """
    ends: dict[object, Floats] = {}
    keys = [
        [(each.edge_type, end) if by_type else node for end, node in enumerate((kind.source, kind.target))]
        for each, kind in zip(graph.schema.couplings, graph.kinds, strict=True)
    ]
    for own, (_, pairs, _) in zip(keys, tally.counts, strict=True):
        for key, axes in zip(own, ((0, 2), (0, 1)), strict=True):
            ends[key] = ends.get(key, 1e-6) + pairs.sum(axis=axes)
    found = []
    for coupling, kind, own, counts in zip(
        graph.schema.couplings, graph.kinds, keys, tally.counts, strict=True
    ):
        rows, columns = (
            ends[key] ** (1 - by_degree) * (tally.totals[node] + 1e-6) ** by_degree
            for key, node in zip(own, (kind.source, kind.target), strict=True)
        )
        rows, columns, pseudocount = rows / rows.sum(), columns / columns.sum(), max(pseudocount, 1e-3)
        logs = _log_lift(counts.weights, counts.pairs, np.outer(rows, columns), pseudocount)
        # Where little is known of an end, its counts only echo the last guess, which could drift anywhere.
        known = np.full(2, counts.known_ends.sum()) if coupling.symmetric else counts.known_ends
        of_source, of_target = pseudocount / (pseudocount + 2 * known)
        logs += of_source * (rows @ logs - logs)
        logs += of_target * ((logs @ columns)[:, None] - logs)
        found.append((logs + logs.T) / 2 if coupling.symmetric else logs)
    return found


def with_shares(graph: Graph, tally: Tally, logs: Logs, caution: float) -> Logs:
    """Spread over each node's edges what its prior lacks of the shares that EM has found.

    caution: make rare states rarer by this power. Without EM's field to hold it back, one may flood the graph.
    """
    # One more each, which is what an edge's ends have on average.
    ends = np.array(graph.node_counts, np.float64)
    for kind, counts in zip(graph.kinds, tally.counts, strict=True):
        np.add.at(ends, [kind.source, kind.target], counts.pairs.sum())
    lacks = [
        log(found ** (1 + caution) / prior) * nodes / max(own, 1)
        for found, prior, nodes, own in zip(
            tally.shares, graph.prior_shares, graph.node_counts, ends, strict=True
        )
    ]
    signs = [
        np.average(each.weights, weights=each.pairs.sum((1, 2))) if each.pairs.any() else 0.0
        for each in tally.counts
    ]
    return [
        own + sign * np.add.outer(lacks[kind.source], lacks[kind.target])
        for own, sign, kind in zip(logs, signs, graph.kinds, strict=True)
    ]


def _log_lift(weights: Floats, pairs: Floats, chance: Floats, pseudocount: float) -> Floats:
    """Fit P(pair | weight) ~ chance * lift^weight. The pseudocount is added to what is seen and what is expected."""
    if not weights.size:
        return np.zeros_like(chance)
    start = log((pairs.sum(axis=0) + pseudocount) / (pairs.sum() * chance + pseudocount))
    if weights.size == 1 and weights[0] == 1:
        return start
    sizes, seen, log_chance = (
        pairs.sum(axis=(1, 2)),
        np.tensordot(weights, pairs, 1).ravel(),
        log(chance).ravel(),
    )
    scale = np.sqrt(np.tensordot(weights**2, pairs, 1).ravel() + pseudocount)  # Evens out the curvature.

    def loss(scaled: Floats) -> tuple[float, Floats]:
        logs = scaled / scale
        scores, lift = np.outer(weights, logs) + log_chance, np.exp(np.minimum(logs, 50.0))
        log_z = np.logaddexp.reduce(scores, axis=1)
        expected = (sizes * weights) @ np.exp(scores - log_z[:, None])
        value = sizes @ log_z - seen @ logs + pseudocount * (lift - logs).sum()
        return value, (expected - seen + pseudocount * (lift - 1)) / scale

    best = minimize(
        loss, np.zeros(seen.size), jac=True, method="L-BFGS-B", options={"ftol": 1e-14, "gtol": 1e-6}
    )
    return (best.x / scale).reshape(chance.shape)
