"""Factors that never become tables in loopy propagation. Pass one wherever a table would go."""

from raybp.kinds.distances import Potts, TruncatedLinear
from raybp.kinds.logic import And, ExactlyOne, Or, Parity, Sparse
from raybp.kinds.noisy import NoisyMax, NoisyOr
from raybp.model.kind import Kind

__all__ = [
    "And",
    "ExactlyOne",
    "Kind",
    "NoisyMax",
    "NoisyOr",
    "Or",
    "Parity",
    "Potts",
    "Sparse",
    "TruncatedLinear",
]
