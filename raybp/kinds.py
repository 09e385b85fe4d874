"""Factors that never become tables in loopy propagation. Pass one wherever a table would go."""

from raybp.model.kind import Kind
from raybp.model.kinds.distances import Potts, TruncatedLinear
from raybp.model.kinds.logic import And, ExactlyOne, Or, Parity, Sparse
from raybp.model.kinds.noisy import NoisyMax, NoisyMin, NoisyOr

__all__ = [
    "And",
    "ExactlyOne",
    "Kind",
    "NoisyMax",
    "NoisyMin",
    "NoisyOr",
    "Or",
    "Parity",
    "Potts",
    "Sparse",
    "TruncatedLinear",
]
