"""Marginals for a table of cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.arrays import Floats, Ints, starts_of
from raybp.model import Name
from raybp.model.names import is_blank
from raybp.results.base import Result
from raybp.results.values import asked_ids

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchMarginals(Result):
    """A row per case. One that could not be answered has its reason in `errors`, zeros and a log_z of -inf."""

    ids: Ints  # Of the variables asked about, sorted.
    table: Floats  # (cases, their states end to end)
    log_z: Floats
    errors: list[str | None]
    kept: dict[Any, list[Any]]  # Columns carried through.
    index: Any = None  # Of the DataFrame that held the cases.

    def __len__(self) -> int:
        return len(self.errors)

    def __repr__(self) -> str:
        failed = len(self) - int(self.answered.sum())
        return f"<{self._caption()}: {len(self):,} cases{f', {failed:,} not answered' if failed else ''}>"

    @property
    def answered(self) -> np.ndarray:
        return self.log_z > -np.inf

    def probabilities(self, variable: Name) -> Floats:
        """Return an array of shape (cases, states)."""
        position = int(np.searchsorted(self.ids, asked_ids(self.source, variable, self.ids, one=True)))
        starts = starts_of(self.model.cardinalities[self.ids])
        return self.table[:, starts[position] : starts[position + 1]].copy()

    @property
    def columns(self) -> list[Any]:
        name, states = self.model.names.variable, self.model.states
        names = [f"{name(v)}={state}" for v in self.ids.tolist() for state in states(v)]
        return [*self.kept, *names, "log_z", "error"]

    def rows(self) -> Iterator[Sequence[Any]]:
        """An unanswered case has None for its numbers."""
        blank = [None] * (self.table.shape[1] + 1)
        for case, error in enumerate(self.errors):
            possible = self.log_z[case] > -np.inf
            numbers = [*self.table[case].tolist(), float(self.log_z[case])] if possible else blank
            yield [*(column[case] for column in self.kept.values()), *numbers, error]

    def to_pandas(self) -> "pandas.DataFrame":
        frame = super().to_pandas()
        return frame if self.index is None else frame.set_axis(self.index)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield each case as it is written in JSON."""
        variables = [
            (str(self.model.names.variable(v)), list(map(str, self.model.states(v))))
            for v in self.ids.tolist()
        ]
        for row in self.rows():
            cells = iter(row)
            kept = {str(name): _for_json(next(cells)) for name in self.kept}
            marginals = {name: {state: next(cells) for state in states} for name, states in variables}
            log_z, error = cells
            yield {
                "kept": kept,
                "marginals": None if log_z is None else marginals,
                "log_z": log_z,
                "error": error,
            }

    def _fields(self) -> dict[str, Any]:
        return {"cases": list(self.records())}

    def _row_count(self) -> int:
        return len(self)


def _for_json(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if is_blank(cell) and not isinstance(cell, str):
        return None
    return cell if isinstance(cell, str | int | float) else str(cell)
