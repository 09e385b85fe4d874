"""What queries return. Results outlive their engine and cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

_HOMES = {
    "assignments": ("Assignment", "Samples"),
    "base": ("LogZ", "Result"),
    "batch": ("BatchAssignments", "BatchJoint", "BatchMarginals", "CaseTable", "FilledTable"),
    "effect": ("Effect",),
    "marginals": ("Marginals",),
    "plan": ("JunctionTree", "Plan"),
    "scores": ("Score",),
    "tables": ("CliqueMarginals", "FactorBeliefs", "Joint"),
    "values": ("Distribution",),
}


def __getattr__(name: str) -> Any:
    """Each result loads on first use. Building a dataclass takes longer than a small query."""
    for home in (home for home, names in _HOMES.items() if name in names):
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{home}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
