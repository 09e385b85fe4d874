"""From a store and labels to a fitted store.

1. A fifth of the labels is held out. The rest of this is done without them, and scored on them.
2. EM fits a block model (`block_model`).
3. Cross-validation keeps its couplings, or finds better ones (`selection`).
4. Unless labels are plentiful, the fit goes on with all of them: EM alone if its couplings plainly won, the last of
   step 3 alone if they plainly failed, and otherwise steps 2 and 3 afresh.
"""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, log
from raybp.display import listed
from raybp.engine import Engine
from raybp.errors import ApproximationWarning, InputError
from raybp.files.paths import AnyPath
from raybp.learning.couplings.block_model import Point, em
from raybp.learning.couplings.graph import Graph, Logs
from raybp.learning.couplings.labels import UNLABELLED, Labels
from raybp.learning.couplings.scores import HeldOut, score
from raybp.learning.couplings.selection import Recipe, Selection, refined, renewed
from raybp.learning.couplings.validation import Validation
from raybp.learning.result import Fit, FitProgress
from raybp.model.query import Query
from raybp.quantities import check_number
from raybp.request.resolve import resolve
from raybp.request.stored import StoredSource
from raybp.results.stats import Stats
from raybp.store.edges.spec import ONLY_NODES, coupling_title
from raybp.store.model import StoredModel
from raybp.store.revising import revising
from raybp.store.schema import Schema

_UNEVEN = 4.0  # Nats. Labels whose shares gain so much over their priors' hardly came from those by chance.
_DRAWN_PER_LABEL, _LEAST_DRAWN = 5, 2000
_COLLAPSE, _WEAKER = 0.25, 0.85


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CouplingFit(Fit):
    """Here `log_likelihoods` are those of the labels under cross-validation, after each improvement."""

    couplings: dict[str, Any]  # By edge type and then by any value of `by`, as `update` takes them.
    default_priors: dict[str, Floats]  # By node type: those that were left out, and have been fitted.
    held_out: dict[str, HeldOut]  # By node type.

    @property
    def summary(self) -> str:
        scores = [f"{name}: " * (name != ONLY_NODES) + str(each) for name, each in self.held_out.items()]
        return "; ".join(["converged" if self.converged else "not converged", *scores])


class Settings(NamedTuple):
    pseudocount: float
    max_iterations: int
    tolerance: float
    seed: int
    time_limit: float | None
    callback: Callable[[FitProgress], object] | None


class _Clock:
    """Adds up the queries of a fit, and says when the callback or the time limit ends its search."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._start, self.stats = settings, time.perf_counter(), Stats("couplings", "")
        if settings.time_limit is not None:
            check_number("time_limit", settings.time_limit, "more than 0 seconds", lambda x: x > 0)

    def report(self, last: Stats) -> bool:
        sums = {
            name: getattr(self.stats, name) + getattr(last, name)
            for name in ("rounds", "updates", "recoveries", "bytes")
        }
        seconds, callback = time.perf_counter() - self._start, self._settings.callback
        self.stats = stats = replace(last, method="couplings", seconds=seconds, diagnosis=None, **sums)
        stops = callback and callback(
            FitProgress(stats.method, seconds, stats.rounds, stats.updates, None, None, [])
        )
        return bool(stops) or seconds > (self._settings.time_limit or math.inf)


class _Found(NamedTuple):
    logs: Logs
    log_likelihoods: list[float]
    converged: bool
    rules_out_block_model: bool
    end: Point  # Of EM.
    recipe: Recipe | None  # If the block model has plainly won.


def fit_couplings(
    store: StoredModel,
    labels: Any,
    settings: Settings,
    output: AnyPath | None,
    reading: dict[str, Any],
    options: dict[str, Any],
) -> CouplingFit:
    """reading: how the labels are read, as evidence is. options: the engine's."""
    schema, source = store.schema_for("its couplings cannot be fitted"), StoredSource(store)
    evidence, notes = resolve(source, labels, **reading), list[str]()
    if not evidence.fixed.size:
        raise InputError("There are no labels. Give the states of some nodes, as evidence is given.")
    if evidence.dropped:
        notes.append(f"Labels of nodes that the graph lacks, dropped: {evidence.dropped:,}.")
    in_parts: Any = source
    clock = _Clock(settings)
    with revising(store, output) as revision:
        if callable(options["cluster"]):
            options = options | {"cluster": options["cluster"]()}
            clock = _Clock(settings)  # Waiting for workers is not part of the search.
        with Engine(in_parts, method="bp", seed=settings.seed, **options) as engine:
            graph = Graph(engine, store, settings.seed, clock.report)
            found, held_out = _fit_and_score(graph, evidence, settings, notes)
        fitted = _fitted_schema(graph, found.logs, notes)
        model = revision.commit(fitted, options.get("cluster"))
    if graph.is_over:
        notes.append("The search was stopped, so these are the best couplings so far.")
    elif not found.converged and settings.tolerance:
        notes.append(f"EM did not converge in {settings.max_iterations:,} iterations. Allow more.")
        warnings.warn(notes[-1], ApproximationWarning, stacklevel=3)
    couplings = {}
    for index, kind in enumerate(schema.edges):
        tables = {value: each.table for value, each in fitted.couplings_of(index).items()}
        couplings[kind.name] = tables if kind.has_by else tables[None]
    return CouplingFit(
        model=model,
        log_likelihoods=found.log_likelihoods,
        converged=found.converged and not graph.is_over,
        stats=clock.stats,
        note=" ".join(notes) or None,
        couplings=couplings,
        default_priors={
            new.name: np.array(new.default_prior)
            for old, new in zip(schema.nodes, fitted.nodes, strict=True)
            if old != new
        },
        held_out=held_out,
    )


def _fit_and_score(
    graph: Graph, evidence: Query, settings: Settings, notes: list[str]
) -> tuple[_Found, dict[str, HeldOut]]:
    labels, types = _labels(graph, evidence, notes)
    graph.fitted = _within_reach(graph, labels, types, notes)
    random, shares = np.random.default_rng(settings.seed), graph.shares(labels)
    is_held = np.isin(labels.types, types) & (labels.ranks(random) % tuning.FOLDS == tuning.FOLDS // 2)
    held, rest = labels.take(is_held), labels.take(~is_held)
    found, scores = _fit(graph, rest, types, settings, random), {}
    beliefs = [graph.beliefs(logs, rest.evidence, held.ids) for logs in (found.logs, graph.ones)]
    beliefs[1] = beliefs[1].astype(np.float32).astype(np.float64)  # Rounding errors must not break ties.
    for index in types:
        rows, name = held.types == index, graph.schema.nodes[index].name
        fitted, alone = (score(each[rows], held.states[rows], shares[index]) for each in beliefs)
        if fitted and alone:
            scores[name] = HeldOut(int((held.states[rows] != UNLABELLED).sum()), fitted, alone)
        else:
            notes.append(
                f"The labels{_of(graph, index)} are too few to hold any out, so the fit is not checked."
            )
    if len(held) and np.bincount(held.classes).min() < tuning.ENOUGH_LABELS and not graph.is_over:
        if found.recipe:
            path = em(graph, labels, *settings[:3], random, found.end)
            validation, newer = Validation(graph, labels, types, random), found.recipe(path.tallies[-1])
            if not graph.is_over and (trial := renewed(validation, found.logs, newer)):
                converged = path.converged if trial.logs is newer else found.converged
                found = found._replace(logs=trial.logs, converged=converged)
        elif not found.rules_out_block_model:
            fields, again = graph.fields, _fit(graph, labels, types, settings, random)
            found, graph.fields = (found, fields) if graph.is_over else (again, graph.fields)
        elif trial := refined(Validation(graph, labels, types, random), found.logs):
            found = found._replace(logs=trial.logs)
    return found._replace(logs=_stable(graph, found.logs, labels, rest)), scores


def _fit(
    graph: Graph, labels: Labels, types: list[int], settings: Settings, random: np.random.Generator
) -> _Found:
    path = em(graph, labels, *settings[:3], random)
    graph.fields, optional, surprises = list(graph.no_fields), list(graph.no_fields), {}
    for index, shares in enumerate(graph.shares(labels)):
        if not graph.has_priors[index] and not labels.counts(index).any():
            optional[index] = log(path.tallies[-1].shares[index])
        elif not graph.has_priors[index] and (surprise := _surprise(graph, labels, index)) > _UNEVEN:
            # Couplings that had to make up for a missing prior would rank nodes by their degrees.
            graph.fields[index] = optional[index] = log(shares)
            surprises[index] = surprise
    selection = Selection(
        Validation(graph, labels, types, random), path.tallies, optional, settings.pseudocount
    )
    for index, surprise in surprises.items():
        selection.drop_field_if_spare(index, surprise)
    converged = path.converged or not selection.is_the_block_models
    return _Found(
        selection.chosen[-1].logs,
        [-each.loss for each in selection.chosen],
        converged,
        selection.is_far_from_it,
        path.end,
        selection.recipe,
    )


def _surprise(graph: Graph, labels: Labels, node_type: int) -> float:
    """Return how much likelier a type's labels are under the shares that are believed than under its mean prior."""
    shares = graph.shares(labels)[node_type]
    return float(labels.counts(node_type)[: shares.size] @ log(shares / graph.mean_priors[node_type]))


def _stable(graph: Graph, logs: Logs, labels: Labels, fewer: Labels) -> Logs:
    """Weaken couplings until, with all the labels, propagation converges and no state takes over the graph."""
    while True:
        totals = [graph.totals(logs, each.evidence) for each in (labels, fewer)]
        if totals[0] is not None and totals[1] is not None:
            moved = sum(abs(one - other).sum() for one, other in zip(totals[0], totals[1], strict=True)) / 2
            if moved <= _COLLAPSE * sum(graph.node_counts) + len(labels) - len(fewer):
                return logs
        logs = [_WEAKER * each for each in logs]


def _of(graph: Graph, node_type: int) -> str:
    return f" of {graph.schema.nodes[node_type].name!r}" * graph.schema.is_typed


def _labels(graph: Graph, evidence: Query, notes: list[str]) -> tuple[Labels, list[int]]:
    """Return the labels, with nodes drawn at random beside any that are all alike, and the types to score."""
    ids, node_types, priors = graph.priors(evidence.fixed)
    labels, types, drawn, remedy = Labels(ids, node_types, evidence.states, priors), [], [], ""
    for index, node in enumerate(graph.schema.nodes):
        counts, whose = labels.counts(index)[: node.count], _of(graph, index)
        names = node.states or list(map(str, range(node.count)))
        seen, unseen = (list(compress(names, flags)) for flags in (counts > 0, counts == 0))
        if len(seen) == 1 and not graph.has_priors[index]:
            remedy = (
                f"Every label{whose} is {seen[0]!r}, and nothing says how common that is. Label some nodes in other "
                "states, or import the graph with a default_prior."
            )
            notes.append(remedy)
        elif seen:
            types.append(index)
        if len(seen) == 1 and index in types:
            wanted = max(_DRAWN_PER_LABEL * counts.sum(), _LEAST_DRAWN)
            drawn.append(np.setdiff1d(graph.sample(index, wanted / graph.node_counts[index]), ids))
            notes.append(f"Every label{whose} is {seen[0]!r}, so these were compared with unlabelled nodes.")
        if len(unseen) > 1 and graph.node_counts[index]:
            notes.append(
                f"No label{whose} is {listed(unseen)}, so the fit may have swapped the meanings of these states."
            )
        share, prior = graph.shares(labels)[index], graph.mean_priors[index]
        if (
            graph.has_priors[index]
            and (prior > 2 * share).any()
            and _surprise(graph, labels, index) > _UNEVEN
        ):
            state = int(np.argmax(prior / share))
            notes.append(
                f"The priors{whose} expect {prior[state]:.1%} of nodes to be {names[state]!r}, and the labels "
                f"{share[state]:.1%}. The probabilities will lean towards the priors."
            )
        if labels.seem_known_to_priors(index):
            notes.append(
                f"The priors{whose} seem to have been trained on these labels. If so, the held-out scores are too good."
            )
    if not types:
        raise InputError(remedy)
    if drawn:
        ids, node_types, priors = graph.priors(np.sort(np.concatenate([ids, *drawn])))
        states = np.full(ids.size, UNLABELLED, np.int32)
        states[np.searchsorted(ids, evidence.fixed)] = evidence.states
        labels = Labels(ids, node_types, states, priors)
    return labels, types


def _within_reach(graph: Graph, labels: Labels, types: list[int], notes: list[str]) -> set[int]:
    """Return the couplings that have edges, and are joined to a scored type of node by others that have."""
    ends = {index: {graph.kinds[index].source, graph.kinds[index].target} for index in graph.with_edges}
    reached = set(types)
    for _ in graph.schema.nodes:
        reached.update(*[own for own in ends.values() if own & reached])
    found = {index for index, own in ends.items() if own & reached}
    if not found or not graph.degrees(labels.evidence.fixed).any():
        raise InputError("No labelled node has an edge, so there is nothing to fit the couplings to.")
    for index, (coupling, kind) in enumerate(zip(graph.schema.couplings, graph.kinds, strict=True)):
        title = coupling_title(kind.name, coupling.value)
        if index not in found:
            notes.append(
                f"{title} is unchanged: {'no label bears on it' if index in ends else 'it has no edges'}."
            )
        elif not coupling.table.all():
            notes.append(f"{title} had zeros, which a fitted one never has.")
    return found


def _fitted_schema(graph: Graph, logs: Logs, notes: list[str]) -> Schema:
    schema, nodes = graph.schema, list(graph.schema.nodes)
    for index, field in enumerate(graph.fields):
        if field.any():
            nodes[index] = replace(nodes[index], default_prior=np.exp(field).tolist())
            weights = ", ".join(f"{each:.3g}" for each in np.exp(field))
            notes.append(
                f"The default prior{_of(graph, index)} was left out, and has been fitted as {weights}."
            )
    couplings = [
        replace(each, rows=table.tolist()) if index in graph.fitted else each
        for index, (each, table) in enumerate(zip(schema.couplings, graph.tables(logs), strict=True))
    ]
    return replace(schema, nodes=nodes, couplings=couplings)
