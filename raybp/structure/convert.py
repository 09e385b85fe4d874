"""Conversions among the three kinds of model. Each keeps the distribution and all names."""

import heapq
import math
from collections.abc import Iterable, Iterator
from numbers import Integral

import networkx as nx
import numpy as np

from raybp.arrays import Floats
from raybp.errors import ImpossibleEvidenceError, InputError, TooLargeError
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork, Model, Name
from raybp.model.base import MAX_ARITY, as_name_list
from raybp.model.tables import LogTable, checked_model, log_product, log_sum, log_tables_of, rescaled
from raybp.structure.graphs import neighbour_pairs


def to_factor_graph(model: Model) -> FactorGraph:
    """Return a factor graph with the model's factors, and so with its Z."""
    return FactorGraph.from_model(checked_model(model))


def to_markov_network(model: Model) -> MarkovNetwork:
    """Return a Markov network with the model's factors as potentials. Its graph is the moral graph."""
    return MarkovNetwork.from_model(checked_model(model))


def to_bayesian_network(
    model: Model, *, order: Iterable[Name] | None = None, max_entries: int = 2**24
) -> BayesianNetwork:
    """Return a belief network with the model's normalised distribution.

    Variables are eliminated in `order` (by default, smallest table first), and each takes its remaining
    neighbours as parents. Rows for impossible parent states are uniform. With no order given, a belief
    network whose rows sum to 1 is copied as it is.

    Raises TooLargeError, before allocating, if the new tables would hold over `max_entries` in all.
    """
    normalised = checked_model(model).freeze().normalised
    if not isinstance(max_entries, Integral) or max_entries < 1:
        raise InputError(f"max_entries must be a whole number of at least 1, not {max_entries!r}.")
    if isinstance(model, BayesianNetwork) and order is None and normalised is not None and normalised.all():
        return model.copy()
    families = _families(model, order, max_entries)
    position = {family[-1]: index for index, family in enumerate(families)}
    # A table waits for the first of its variables to be eliminated. Constants wait in the last bucket.
    buckets: list[list[LogTable]] = [[] for _ in range(len(families) + 1)]

    def place(table: LogTable) -> None:
        buckets[min((position[v] for v in table[0]), default=-1)].append(rescaled(table))

    for table in log_tables_of(model):
        place(table)
    network = model.with_same_variables(BayesianNetwork)
    for family, bucket in zip(families, buckets, strict=False):
        log_table = log_product(bucket, family, model.cardinalities)
        bucket.clear()
        network.add_tables([family], _conditional(log_table))
        place((family[:-1], log_sum(log_table, -1)[..., 0]))
    if any(log_constant == -np.inf for _, log_constant in buckets[-1]):
        raise ImpossibleEvidenceError("The model gives every assignment zero weight, so has no distribution.")
    return network


def _conditional(log_table: Floats) -> Floats:
    log_rows = np.where((log_table == -np.inf).all(axis=-1, keepdims=True), 0, log_table)
    rows = np.exp(log_rows - log_rows.max(axis=-1, keepdims=True))
    return rows / rows.sum(axis=-1, keepdims=True)


def _families(model: Model, order: Iterable[Name] | None, max_entries: int) -> list[tuple[int, ...]]:
    """Return the variables in order of elimination, each after its parents: (*parents, variable)."""
    cardinalities = model.cardinalities.tolist()
    graph = nx.empty_graph(model.variable_count)
    graph.add_edges_from(neighbour_pairs(model))
    families, entries = [], 0
    for variable in _smallest_first(graph, cardinalities) if order is None else _checked_order(model, order):
        parents = sorted(graph[variable])
        entries += cardinalities[variable] * math.prod(cardinalities[parent] for parent in parents)
        if entries > max_entries or len(parents) >= MAX_ARITY:
            limit = f"{max_entries:,} table entries" if entries > max_entries else f"{MAX_ARITY - 1} parents"
            raise TooLargeError(
                f"As a belief network this model passes the limit of {limit} at variable "
                f"{model.variables[variable]!r}, which would have {len(parents):,} parents. "
                "Raise max_entries, give a better order, or keep the model undirected."
            )
        families.append((*parents, variable))
        graph.remove_node(variable)
        graph.add_edges_from((a, b) for a in parents for b in parents if a < b)
    return families


def _smallest_first(graph: nx.Graph, cardinalities: list[int]) -> Iterator[int]:
    """Yield the variable with the smallest table, which the caller then eliminates from `graph`."""

    def size(variable: int) -> float:
        if len(graph[variable]) >= MAX_ARITY:  # Unusable anyway, and a hub is slow to measure.
            return math.inf
        return cardinalities[variable] * math.prod(cardinalities[other] for other in graph[variable])

    queue = sorted((size(variable), variable) for variable in graph)
    while queue:
        queued_size, variable = heapq.heappop(queue)
        if variable in graph and queued_size == size(variable):
            neighbours = list(graph[variable])
            yield variable
            for neighbour in neighbours:
                heapq.heappush(queue, (size(neighbour), neighbour))


def _checked_order(model: Model, order: Iterable[Name]) -> list[int]:
    ids = [model.id_of(name) for name in as_name_list(order, model.freeze().names)]
    counts = np.bincount(np.array(ids, np.intp), minlength=model.variable_count)
    if (counts != 1).any():
        wrong = int(np.argmax(counts != 1))
        raise InputError(
            "The order must name each variable once, "
            f"but has {model.variables[wrong]!r} {counts[wrong]} times."
        )
    return ids
