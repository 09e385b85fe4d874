"""The methods of `Engine` that answer a table of cases."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from raybp.model import Name
from raybp.request.resolve import Conditions
from raybp.request.source import Variables
from raybp.request.tasks import Task
from raybp.solver import Solver

if TYPE_CHECKING:
    from raybp.results import BatchAssignments, BatchJoint, BatchMarginals


class CaseOptions(Conditions, total=False):
    """The keywords that every query on cases takes. `batch_marginals` describes them."""

    likelihoods: Any
    keep: Name | Sequence[Name]
    missing: Any


class CaseQueries:
    """Each `batch_` call has a `stream_` twin, which yields the same in chunks, in bounded memory.

    A cell that names no state is an error in the former, and marks its row in the latter.
    """

    _solver: Solver

    def batch_marginals(
        self, cases: Any = None, variables: Variables | None = None, **options: Unpack[CaseOptions]
    ) -> "BatchMarginals":
        """Return marginals per case. `cases` is a list of dicts, a DataFrame, or a CSV, xlsx or Parquet file.

        A blank cell is unknown. An impossible case is marked in `errors`; a cell that names no state is an error.

        keep: columns to carry through. A kept variable that is also in `variables` is the held-out truth. It is
        not observed, and `scores` has its accuracy and log loss.
        missing: other spellings of unknown, such as "?".
        likelihoods: soft evidence for each case, with or without `cases`. It is a pair, of variables and of
        weights of shape (cases, variables, states); {variable: weights of shape (cases, states)}; or the path of
        a .npz file with the arrays ids and weights.
        """
        return self._whole(Task.MARGINALS, cases, variables, options)

    def stream_marginals(
        self, cases: Any = None, variables: Variables | None = None, **options: Unpack[CaseOptions]
    ) -> Iterator["BatchMarginals"]:
        """Yield `batch_marginals` in chunks, in bounded memory. A cell that names no state marks its row."""
        return self._stream(Task.MARGINALS, cases, variables, options)

    def batch_most_probable(
        self,
        cases: Any = None,
        variables: Variables | None = None,
        *,
        fill: bool = False,
        **options: Unpack[CaseOptions],
    ) -> "BatchAssignments":
        """Return each case's best assignment of all variables or, with the others summed out, of `variables`.

        fill: return the table itself, with its blanks filled in. `variables` then defaults to its columns.
        The other arguments are those of `batch_marginals`.
        """
        return self._whole(Task.MAP, cases, variables, options, fill)

    def stream_most_probable(
        self,
        cases: Any = None,
        variables: Variables | None = None,
        *,
        fill: bool = False,
        **options: Unpack[CaseOptions],
    ) -> Iterator["BatchAssignments"]:
        """Yield `batch_most_probable` in chunks, in bounded memory."""
        return self._stream(Task.MAP, cases, variables, options, fill)

    def batch_joint(self, cases: Any, variables: Variables, **options: Unpack[CaseOptions]) -> "BatchJoint":
        """Return each case's joint posterior of `variables`. The other arguments are those of `batch_marginals`."""
        return self._whole(Task.JOINT, cases, variables, options)

    def stream_joint(
        self, cases: Any, variables: Variables, **options: Unpack[CaseOptions]
    ) -> Iterator["BatchJoint"]:
        """Yield `batch_joint` in chunks, in bounded memory."""
        return self._stream(Task.JOINT, cases, variables, options)

    def _whole(self, *batch: Any) -> Any:
        from raybp.batches import Batch, whole

        return whole(self._solver, Batch.of(*batch))

    def _stream(self, *batch: Any) -> Iterator[Any]:
        from raybp.batches import Batch, stream

        return stream(self._solver, Batch.of(*batch))
