"""Questions about a model's graph, and conversions among the three kinds of model."""

from raybp.structure.convert import to_bayesian_network, to_factor_graph, to_markov_network
from raybp.structure.graphs import FactorNode, moral_graph, to_networkx
from raybp.structure.maps import is_d_map, is_i_map, is_perfect_map
from raybp.structure.separation import is_d_separated, is_separated, markov_blanket, maximal_cliques

__all__ = [
    "FactorNode",
    "is_d_map",
    "is_d_separated",
    "is_i_map",
    "is_perfect_map",
    "is_separated",
    "markov_blanket",
    "maximal_cliques",
    "moral_graph",
    "to_bayesian_network",
    "to_factor_graph",
    "to_markov_network",
    "to_networkx",
]
