"""Inference in discrete graphical models by message passing on Ray actors."""

from raybp.errors import RaybpError
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork

__all__ = ["BayesianNetwork", "FactorGraph", "MarkovNetwork", "RaybpError"]
