"""The three kinds of model, and the frozen arrays that inference reads."""

from raybp.model import kinds  # Defining a kind registers it, for stores that name it.
from raybp.model.base import Model
from raybp.model.bayesian import BayesianNetwork
from raybp.model.factors import Factor, FactorGroup, FrozenModel
from raybp.model.names import Name
from raybp.model.undirected import FactorGraph, MarkovNetwork

__all__ = [
    "BayesianNetwork",
    "Factor",
    "FactorGraph",
    "FactorGroup",
    "FrozenModel",
    "MarkovNetwork",
    "Model",
    "Name",
    "kinds",
]
