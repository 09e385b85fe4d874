"""Factors that never become tables in loopy propagation. Pass one wherever a table would go."""

from raybp.kinds.distances import Potts, TruncatedLinear
from raybp.kinds.logic import And, ExactlyOne, Or, Parity, Sparse
from raybp.kinds.noisy import NoisyMax, NoisyOr
from raybp.kinds.noisy_min import NoisyMin
from raybp.model.kind import Kind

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
