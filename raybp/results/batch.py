"""Marginals for a table of cases."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.arrays import Floats, Ints, starts_of
from raybp.model.names import is_blank
from raybp.results.base import Result
from raybp.results.values import asked_ids, common_size

if TYPE_CHECKING:
    import pandas

_CELLS_AT_ONCE = 2**16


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

    def probabilities(self, variables: Any) -> Floats:
        """Return an array with an axis of cases, the shape of `variables` (a name, names or ids), and states."""
        sizes = self.model.cardinalities[self.ids]
        places = np.searchsorted(self.ids, asked_ids(self.source, variables, self.ids))
        size = common_size(sizes[places])
        columns = starts_of(sizes)[places][..., None] + np.arange(size)
        if columns.size and (np.diff(columns.ravel()) == 1).all():  # A slice is copied several times faster.
            return self.table[:, columns.flat[0] : columns.flat[-1] + 1].copy().reshape(-1, *columns.shape)
        return self.table.take(columns, axis=1)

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

    def by_column(self) -> list[Any]:
        """Return the cells of each of `columns`. Numbers are in arrays, with NaN for an unanswered case."""
        return [*self.kept.values(), *self._numbers().T, self.errors]

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        kept, errors = map(pandas.Series, self.kept.values()), pandas.Series(self.errors)
        frame = pandas.concat([*kept, pandas.DataFrame(self._numbers(), copy=False), errors], axis=1)
        frame.columns = pandas.Index(self.columns)
        return frame if self.index is None else frame.set_axis(self.index)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield each case as it is written in JSON."""
        return map(json.loads, self.json_records())

    def json_records(self) -> Iterator[str]:
        """Yield the JSON text of each case, by filling in a template."""
        from raybp.formats.tables.write import float_texts

        def members(names: Iterable[Any], values: Iterable[str] = repeat("%s")) -> str:
            keys = (json.dumps(str(name)).replace("%", "%%") for name in names)
            return "{" + ", ".join(f"{key}: {value}" for key, value in zip(keys, values, strict=False)) + "}"

        ids, model, kept = self.ids.tolist(), self.model, members(self.kept)
        marginals = members(map(model.names.variable, ids), (members(model.states(v)) for v in ids))
        keys, width = ("kept", "marginals", "log_z", "error"), self.table.shape[1] + 1
        answered = members(keys, [kept, marginals, "%s", "%s"])
        unanswered = members(keys, [kept, "null" + "%.0s" * width, "null", "%s"])
        errors = {error: json.dumps(error) for error in set(self.errors)}
        numbers, step = self._numbers(), _CELLS_AT_ONCE // width + 1
        for rows in (slice(first, first + step) for first in range(0, len(self), step)):
            texts = float_texts(numbers[rows].ravel())
            columns = [map(json.dumps, map(_for_json, cells[rows])) for cells in self.kept.values()]
            cells = zip(*columns, *[iter(texts)] * width, map(errors.get, self.errors[rows]), strict=True)
            for is_answered, row in zip(self.answered[rows].tolist(), cells, strict=True):
                yield (answered if is_answered else unanswered) % row

    def _numbers(self) -> Floats:
        numbers = np.column_stack([self.table, self.log_z])
        numbers[~self.answered] = np.nan
        return numbers

    def _fields(self) -> dict[str, Any]:
        return {"cases": list(self.records())}

    def _row_count(self) -> int:
        return len(self)


def _for_json(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if is_blank(cell) and not isinstance(cell, str):
        return None
    return (
        cell
        if isinstance(cell, str | int) or (isinstance(cell, float) and math.isfinite(cell))
        else str(cell)
    )
