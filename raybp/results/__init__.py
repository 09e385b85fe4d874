"""What queries return. Results are complete on return, and outlive their engine and cluster."""

from raybp.results.assignments import Assignment, Samples
from raybp.results.base import LogZ, Result
from raybp.results.batch import BatchMarginals
from raybp.results.effect import Effect
from raybp.results.marginals import Marginals
from raybp.results.plan import JunctionTree, Plan
from raybp.results.tables import CliqueMarginals, FactorBeliefs, Joint
from raybp.results.values import Distribution

__all__ = [
    "Assignment",
    "BatchMarginals",
    "CliqueMarginals",
    "Distribution",
    "Effect",
    "FactorBeliefs",
    "Joint",
    "JunctionTree",
    "LogZ",
    "Marginals",
    "Plan",
    "Result",
    "Samples",
]
