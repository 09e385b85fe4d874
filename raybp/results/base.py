"""What every result has: how it was reached, and how far to trust it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from raybp.display import Bar, html_table
from raybp.model import FrozenModel
from raybp.request.source import Source
from raybp.results.stats import Stats
from raybp.results.trace import Trace

if TYPE_CHECKING:
    import pandas
    import pyarrow
    import ray.data

RESULT_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """`exact`: right up to rounding. `converged`: no message or belief would move by the tolerance."""

    exact: bool
    converged: bool
    stats: Stats
    trace: Trace | None
    note: str | None  # Why the answer is approximate or did not converge, in words.
    source: Source
    dropped: int = 0  # With unknown="drop", the entries of evidence and likelihoods that named no variable.

    @property
    def model(self) -> FrozenModel:
        return self.source.model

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

    def to_ray(self) -> "ray.data.Dataset":
        """Return the table of `to_pandas` as a Ray Dataset, which lasts as long as the running Ray."""
        from raybp.formats.tables.datasets import dataset_of

        return dataset_of(self._arrow_tables())

    def to_dict(self) -> dict[str, Any]:
        """Return the result as it is written in JSON, where every name is text."""
        return self._fields() | self.claims()

    def claims(self) -> dict[str, Any]:
        """Return the JSON fields that every result has."""
        claims: dict[str, Any] = {"exact": self.exact, "converged": self.converged, "note": self.note}
        claims |= {"dropped": self.dropped} if self.dropped else {}
        return claims | {"stats": asdict(self.stats), "format_version": RESULT_FORMAT_VERSION}

    def _arrow_tables(self) -> Iterator["pyarrow.Table"]:
        import pyarrow as pa

        from raybp.formats.tables.cells import arrow_array

        frame = self.to_pandas()
        arrays = [arrow_array(cells) for _, cells in frame.items()]
        # Results must agree on their types to be joined, though one has no error and another has some.
        arrays = [each.cast("string") if each.type in ("null", "large_string") else each for each in arrays]
        yield pa.table(arrays, names=list(map(str, frame.columns)))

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
    # Proven. Each is the value itself if that is exact, and None if the method gives no such bound.
    upper_bound: float | None = None
    lower_bound: float | None = None

    def __float__(self) -> float:
        return self.value

    @property
    def summary(self) -> str:
        bounds = "" if self.exact else bounds_text(self.lower_bound, self.upper_bound)
        return bounds and f"log Z is {bounds}"

    def __repr__(self) -> str:
        return f"<LogZ {self.value:.10g} ({self.quality})>"

    @property
    def columns(self) -> list[str]:
        return ["log_z"]

    def rows(self) -> Iterator[Sequence[Any]]:
        yield (self.value,)

    def _fields(self) -> dict[str, Any]:
        bounds = {"log_z_upper_bound": self.upper_bound, "log_z_lower_bound": self.lower_bound}
        return {"log_z": self.value} | bounds

    def _row_count(self) -> int:
        return 1


def bounds_text(lower: float | None, upper: float | None) -> str:
    bounds = {"at least": lower, "at most": upper}
    return ", ".join(f"{words} {bound:.6f}" for words, bound in bounds.items() if bound is not None)


def joint_claims(results: Sequence[Result]) -> dict[str, Any]:
    """Return what can be claimed of something made from all these results: only as much as of the weakest."""
    weakest = min(reversed(results), key=lambda each: (each.converged, each.exact))
    # The counts of one call are totals so far, so the last result has them.
    counts = {name: getattr(results[-1].stats, name) for name in ("seconds", "bytes", "recoveries")}
    return {
        "exact": all(each.exact for each in results),
        "converged": weakest.converged,
        "note": weakest.note,
        "stats": replace(weakest.stats, updates=results[-1].stats.updates, **counts),
    }
