"""What queries return. Results outlive their engine and cluster."""

from typing import TYPE_CHECKING, Any

from raybp.results.assignments import Assignment, Samples
from raybp.results.base import LogZ, Result
from raybp.results.effect import Effect
from raybp.results.marginals import Marginals
from raybp.results.plan import JunctionTree, Plan
from raybp.results.tables import CliqueMarginals, FactorBeliefs, Joint
from raybp.results.values import Distribution

if TYPE_CHECKING:
    from raybp.results.batch import BatchAssignments, BatchJoint, BatchMarginals, CaseTable, FilledTable
    from raybp.results.scores import Score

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


def __getattr__(name: str) -> Any:
    """The results of a table of cases load on first use, to keep a single query's start short."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raybp.results import batch

    return getattr(batch, name)
