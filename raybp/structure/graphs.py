"""A model's graph in networkx, and the ways to name its nodes."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

import networkx as nx

from raybp.errors import InputError, UnknownNameError, suggest
from raybp.model import BayesianNetwork, FactorGraph, Model
from raybp.model.base import as_name_list
from raybp.model.tables import checked_model

Structure: TypeAlias = Model | nx.Graph
Nodes = Hashable | Iterable[Hashable]


@dataclass(frozen=True, order=True)
class FactorNode:
    """The node of a model's factor number `id`. It is never equal to a variable's name."""

    id: int


def to_networkx(model: Model) -> nx.Graph:
    """Return a belief network's DiGraph, a Markov network's Graph, or a factor graph's bipartite Graph.

    Variables are nodes under their names, with the attribute `states`. Factors are FactorNodes with the
    attributes `name` and `scope`. In a factor graph, `bipartite` is 0 for variables and 1 for factors.
    """
    if isinstance(checked_model(model), BayesianNetwork):
        graph = _with_variables(nx.DiGraph(), model)
        graph.add_edges_from((parent, f.scope[-1]) for f in model.factors() for parent in f.scope[:-1])
    elif isinstance(model, FactorGraph):
        graph = _with_variables(nx.Graph(), model, bipartite=0)
        for index, factor in enumerate(model.factors()):
            graph.add_node(FactorNode(index), bipartite=1, name=factor.name, scope=factor.scope)
            graph.add_edges_from((variable, FactorNode(index)) for variable in factor.scope)
    else:
        graph = moral_graph(model)
    return graph


def moral_graph(structure: Structure) -> nx.Graph:
    """Return the undirected graph of the variables that share a factor.

    For a belief network or a DiGraph, that joins each variable's parents and drops the directions.
    """
    if isinstance(structure, Model):
        names = structure.variables
        graph = _with_variables(nx.Graph(), structure)
        graph.add_edges_from((names[a], names[b]) for a, b in neighbour_pairs(structure))
        return graph
    given = _checked_graph(structure)
    if given.is_directed():
        return nx.moral_graph(nx.DiGraph(given))
    graph = nx.Graph(given)
    for factor in [node for node in given if isinstance(node, FactorNode)]:
        graph.add_edges_from(combinations(given[factor], 2))
        graph.remove_node(factor)
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    return graph


def neighbour_pairs(model: Model) -> Iterator[tuple[int, int]]:
    """Yield the ids of each two variables that share a factor, possibly more than once."""
    for group in model.freeze().groups:
        for first, second in combinations(group.scopes.T.tolist(), 2):
            yield from zip(first, second, strict=True)


def variable_graph(structure: Structure) -> nx.Graph:
    """Return the graph on the variables alone whose separations the structure claims."""
    if isinstance(structure, BayesianNetwork):
        return to_networkx(structure)
    if isinstance(structure, nx.DiGraph):
        return nx.DiGraph(_checked_graph(structure))
    return moral_graph(structure)


def find_nodes(structure: Structure, names: Nodes) -> list[Hashable]:
    """Return the nodes of one variable or of several."""
    if isinstance(structure, Model):
        return [find_node(structure, name) for name in as_name_list(names, structure.freeze().names)]
    # A tuple may be one node of a networkx graph, as in its grids.
    return [find_node(structure, name) for name in ([names] if names in structure else as_name_list(names))]


def find_node(structure: Structure, name: object) -> Hashable:
    if isinstance(structure, Model):
        known = structure.freeze().names
        return known.variable(known.id_of(name))
    if name not in structure or isinstance(name, FactorNode):
        variables = (node for node in structure if not isinstance(node, FactorNode))
        raise UnknownNameError(f"There is no variable {name!r}. {suggest(name, variables)}")
    return name


def _with_variables(graph: nx.Graph, model: Model, **attributes: int) -> nx.Graph:
    if model.name:
        graph.name = model.name
    graph.add_nodes_from(((name, {"states": model.states(name)}) for name in model.variables), **attributes)
    return graph


def _checked_graph(graph: object) -> nx.Graph:
    if not isinstance(graph, nx.Graph):
        raise InputError(f"Expected a model or a networkx graph, not {type(graph).__name__}.")
    if graph.is_directed() and not nx.is_directed_acyclic_graph(graph):
        cycle = [str(edge[0]) for edge in nx.find_cycle(graph)]
        raise InputError(f"The graph has a directed cycle: {' -> '.join([*cycle, cycle[0]])}.")
    return graph
