"""What every result has: how it was reached, and how far to trust it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.display import Bar, html_table
from raybp.errors import InputError, UnknownNameError
from raybp.model import FrozenModel
from raybp.model.query import variable_ids
from raybp.results.stats import Stats
from raybp.results.trace import Trace

if TYPE_CHECKING:
    import pandas

RESULT_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """`exact`: right up to rounding. `converged`: no message or belief would move by the tolerance."""

    exact: bool
    converged: bool
    stats: Stats
    trace: Trace | None
    note: str | None  # Why the answer is approximate or did not converge, in words.
    model: FrozenModel

    @property
    def quality(self) -> str:
        return "exact" if self.exact else "approximate" if self.converged else "approximate, not converged"

    @property
    def summary(self) -> str:
        """What is printed under the table."""
        return ""

    @property
    def columns(self) -> list[str]:
        raise NotImplementedError

    def rows(self) -> Iterator[Sequence[Any]]:
        """Yield the result as a table with `columns`."""
        raise NotImplementedError

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows(), columns=self.columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as it is written in JSON, where every name is text."""
        return self._fields() | self.claims()

    def claims(self) -> dict[str, Any]:
        """Return the JSON fields that every result has."""
        claims = {
            "exact": self.exact,
            "converged": self.converged,
            "note": self.note,
            "stats": asdict(self.stats),
        }
        return claims | {"format_version": RESULT_FORMAT_VERSION}

    def _fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def _row_count(self) -> int:
        raise NotImplementedError

    def _caption(self) -> str:
        return f"{type(self).__name__} ({self.quality})"

    def _repr_html_(self) -> str:
        bars = [column == "probability" for column in self.columns]
        rows = (
            [Bar(cell) if bar else cell for bar, cell in zip(bars, row, strict=True)] for row in self.rows()
        )
        return html_table(self._caption(), self.columns, rows, self._row_count())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogZ(Result):
    """The natural log of the sum of the product of all factors: log P(evidence) in a belief network."""

    value: float
    upper_bound: float | None = None  # Proven. The value itself if exact, and None after plain propagation.

    def __float__(self) -> float:
        return self.value

    @property
    def summary(self) -> str:
        return "" if self.exact or self.upper_bound is None else f"log Z is at most {self.upper_bound:.6f}"

    def __repr__(self) -> str:
        return f"<LogZ {self.value:.10g} ({self.quality})>"

    @property
    def columns(self) -> list[str]:
        return ["log_z"]

    def rows(self) -> Iterator[Sequence[Any]]:
        yield (self.value,)

    def _fields(self) -> dict[str, Any]:
        return {"log_z": self.value, "log_z_upper_bound": self.upper_bound}

    def _row_count(self) -> int:
        return 1


def id_of(model: FrozenModel, variable: Any, among: np.ndarray | None) -> int:
    ids = ids_of(model, variable, among)
    if ids.ndim:
        raise InputError(f"Name one variable at a time here, not {variable!r:.80}.")
    return int(ids)


def ids_of(model: FrozenModel, variables: Any, among: np.ndarray | None = None) -> np.ndarray:
    """Return ids in the shape of `variables`: a name, nested lists of names, or a numpy array of ids.

    among: the sorted ids that a result holds, if it does not hold all.
    """
    if isinstance(variables, np.ndarray) and variables.dtype.kind in "iu":
        ids = variable_ids(model, variables, "An array of variables").reshape(variables.shape)
    else:
        found = model.names.ids_of(variables)
        try:
            ids = np.array(found, np.int32)
        except ValueError:
            raise InputError("These lists of variables differ in length.") from None
    if among is not None:
        for missing in ids[~np.isin(ids, among)][:1].tolist():
            raise UnknownNameError(f"The query did not ask about {model.names.variable(missing)!r}.")
    return ids
