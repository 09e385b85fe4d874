"""What pushed one variable: its prior, its evidence and the message of each of its factors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Floats, starts_of
from raybp.display import text_table
from raybp.files.paths import AnyPath
from raybp.model import Name
from raybp.quantities import check_count
from raybp.results.base import Result
from raybp.store.kept_messages import EVIDENCE, PRIOR, chunks_of
from raybp.store.result_files import ResultFiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(Result):
    """Log messages to one variable, strongest first. Their sum, exponentiated and normalised, is its marginal.

    Each row is shifted so that its largest entry is 0. Its strength is how far its smallest lies below that.
    """

    variable: Name
    states: list[Name]
    sources: list[str]  # The factor's other variables, or "prior" or "evidence".
    types: list[str]  # In an imported graph, the edge's type.
    log_messages: Floats  # (sources, states)

    @property
    def marginal(self) -> dict[Name, float]:
        total = self.log_messages.sum(axis=0)
        weights = np.exp(total - total.max())
        return dict(zip(self.states, (weights / weights.sum()).tolist(), strict=True))

    def strongest(self, count: int) -> "Explanation":
        """Return so many rows, and one more for the sum of all the others."""
        check_count("The number of rows", count, 1)
        if (others := len(self.sources) - count) < 2:
            return self
        rest = self.log_messages[count:].sum(axis=0)
        logs = np.vstack([self.log_messages[:count], rest - rest.max()])
        sources, types = [*self.sources[:count], f"{others:,} others"], [*self.types[:count], "sum"]
        return replace(self, sources=sources, types=types, log_messages=logs)

    def draw(self, path: AnyPath | None = None, *, rows: int = MOST_SHOWN) -> "Figure":
        """Draw how far each row pushes towards the likeliest state or the next, as SVG or PNG. Return the figure."""
        from raybp.results.explanation_chart import draw

        return draw(self.strongest(rows), path)

    def __repr__(self) -> str:
        cells = (
            [source, kind, *(f"{x:.4f}" for x in logs)]
            for source, kind, *logs in self.strongest(MOST_SHOWN).rows()
        )
        return "\n".join([self._caption(), *text_table(list(map(str, self.columns)), cells), self.summary])

    @property
    def summary(self) -> str:
        shown = ", ".join(f"{state} = {probability:.6g}" for state, probability in self.marginal.items())
        return f"{self.variable}: {shown} ({self.quality})"

    @property
    def columns(self) -> list[Any]:
        return ["source", "type", *self.states]

    def rows(self) -> Iterator[Sequence[Any]]:
        return zip(self.sources, self.types, *self.log_messages.T.tolist(), strict=True)

    def _fields(self) -> dict[str, Any]:
        """JSON has no -inf, so the log of zero is null."""
        states = list(map(str, self.states))
        rows = [
            {
                "source": source,
                "type": kind,
                "log_message": {s: x if x > -math.inf else None for s, x in zip(states, logs, strict=True)},
            }
            for source, kind, *logs in self.rows()
        ]
        return {
            "variable": str(self.variable),
            "marginal": dict(zip(states, self.marginal.values(), strict=True)),
            "rows": rows,
        }

    def _row_count(self) -> int:
        return len(self.sources)

    def _caption(self) -> str:
        return f"Log messages to {self.variable}"


def explain(files: ResultFiles, label: Any, states: list[Name]) -> dict[str, Any]:
    """Return the fields of the explanation of the variable with this label."""
    kept, variable = files.kept("An explanation"), files.id_of(label)
    found = [
        each for chunk in chunks_of(files.folder, kept, variable) for each in chunk.messages_to(variable)
    ]
    own = {PRIOR: np.zeros(len(states))}
    for labels, _, logs in (each for each in found if not each[1].size):
        own[int(labels[0])] = own.get(int(labels[0]), 0.0) + logs.sum(axis=0)
    factors = [each for each in found if each[1].size]
    sources = [{PRIOR: "prior", EVIDENCE: "evidence"}[each] for each in own]
    types, series = list(sources), files.summary["series"]
    if factors:
        starts = starts_of(
            np.concatenate([np.full(len(others), others.shape[1]) for _, others, _ in factors])
        )
        names = files.labels_at(np.concatenate([others.ravel() for _, others, _ in factors])).cast(
            pa.string()
        )
        sources += pc.binary_join(pa.LargeListArray.from_arrays(starts, names), ", ").to_pylist()
        labels = np.concatenate([labels for labels, *_ in factors]).tolist()
        types += [series[label] if series else "factor" for label in labels]
    logs = np.vstack([*own.values(), *(logs for *_, logs in factors)])
    logs -= logs.max(axis=1, keepdims=True)
    order = np.argsort(logs.min(axis=1), kind="stable").tolist()
    listed = {"sources": [sources[row] for row in order], "types": [types[row] for row in order]}
    return {"variable": label, "states": states, "log_messages": logs[order] + 0.0} | listed
