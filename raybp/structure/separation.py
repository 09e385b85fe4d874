"""What a graph says by itself: cliques, blankets and separation.

Each function takes a model or a networkx graph. Lists of variables follow the model's order.
"""

from collections.abc import Hashable
from itertools import combinations

import networkx as nx

from raybp.errors import InputError
from raybp.structure.graphs import Nodes, Structure, find_node, find_nodes, moral_graph, variable_graph


def maximal_cliques(structure: Structure) -> list[tuple[Hashable, ...]]:
    """Return the maximal cliques of the moral graph, which is not triangulated first."""
    graph = moral_graph(structure)
    nodes = list(graph)
    cliques = sorted(map(sorted, nx.find_cliques(nx.convert_node_labels_to_integers(graph))))
    return [tuple(nodes[index] for index in clique) for clique in cliques]


def markov_blanket(structure: Structure, variable: Hashable) -> list[Hashable]:
    """Return the variables that separate `variable` from all the rest.

    These are its neighbours or, in a directed graph, its parents, children and children's other parents.
    """
    graph = moral_graph(structure)
    blanket = graph[find_node(structure, variable)]
    return [node for node in graph if node in blanket]


def is_separated(structure: Structure, first: Nodes, second: Nodes, given: Nodes = ()) -> bool:
    """Return whether every path of the moral graph from `first` to `second` passes through `given`.

    Each of the three is a variable or a list of them. A belief network's moral graph shows fewer
    independences than `is_d_separated` does.
    """
    return separates(moral_graph(structure), *_disjoint_sets(structure, first, second, given))


def is_d_separated(structure: Structure, first: Nodes, second: Nodes, given: Nodes = ()) -> bool:
    """Return whether `given` blocks every path from `first` to `second` in a belief network or DiGraph.

    A path is blocked at a collider that is not given and has no given descendant, and at any other
    node that is given.
    """
    graph = variable_graph(structure)
    if not graph.is_directed():
        raise InputError("d-separation needs a belief network or a directed graph. Use is_separated.")
    return separates(graph, *_disjoint_sets(structure, first, second, given))


def separates(graph: nx.Graph, first: set[Hashable], second: set[Hashable], given: set[Hashable]) -> bool:
    """Return whether disjoint sets of nodes are d-separated or, in an undirected graph, separated."""
    if graph.is_directed():
        return nx.is_d_separator(graph, first, second, given)
    layers = nx.bfs_layers(nx.restricted_view(graph, given, ()), list(first))
    return all(second.isdisjoint(layer) for layer in layers)


def _disjoint_sets(structure: Structure, *groups: Nodes) -> list[set[Hashable]]:
    sets = [set(find_nodes(structure, names)) for names in groups]
    for one, other in combinations(sets, 2):
        if one & other:
            raise InputError(
                f"Variable {min(one & other, key=str)!r} is in two of the three sets, which must be disjoint."
            )
    return sets
