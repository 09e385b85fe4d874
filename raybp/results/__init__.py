"""What queries return. Results are complete on return, and outlive their engine and cluster."""

from raybp.results.assignments import Assignment, Samples
from raybp.results.base import LogZ, Result
from raybp.results.batch import BatchAssignments, BatchJoint, BatchMarginals, CaseTable, FilledTable
from raybp.results.effect import Effect
from raybp.results.marginals import Marginals
from raybp.results.plan import JunctionTree, Plan
from raybp.results.scores import Score
from raybp.results.tables import CliqueMarginals, FactorBeliefs, Joint
from raybp.results.values import Distribution

__all__ = [
    "Assignment",
    "BatchAssignments",
    "BatchJoint",
    "BatchMarginals",
    "CaseTable",
    "CliqueMarginals",
    "Distribution",
    "Effect",
    "FactorBeliefs",
    "FilledTable",
    "Joint",
    "JunctionTree",
    "LogZ",
    "Marginals",
    "Plan",
    "Result",
    "Samples",
    "Score",
]
