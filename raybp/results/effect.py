"""Seeing beside doing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raybp.model import Name
from raybp.results.base import Result

# By the treatment's state, then the outcome's. None where that state is impossible with the evidence.
ByTreatment = dict[Name, dict[Name, float] | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Effect(Result):
    """seeing[x][y] is P(y | x), and doing[x][y] is P(y | do(x))."""

    treatment: Name
    outcome: Name
    seeing: ByTreatment
    doing: ByTreatment

    @property
    def difference(self) -> ByTreatment:
        """Doing minus seeing: what confounding hides."""
        pairs = ((x, self.seeing[x], self.doing[x]) for x in self.seeing)
        return {x: {y: done[y] - seen[y] for y in seen} if seen and done else None for x, seen, done in pairs}

    def __repr__(self) -> str:
        lines = [f"{self._caption()}"]
        for x, y, *values in self.rows():
            numbers = "  ".join(
                f"{name} {'undefined' if v is None else format(v, '.4f')}"
                for name, v in zip(self.columns[2:], values, strict=True)
            )
            lines.append(f"  {self.treatment}={x}, {self.outcome}={y}: {numbers}")
        return "\n".join(lines)

    @property
    def summary(self) -> str:
        y, x = self.outcome, self.treatment
        return f"seeing = P({y} | {x}), doing = P({y} | do({x})) ({self.quality})"

    @property
    def columns(self) -> list[Any]:
        return [self.treatment, self.outcome, "seeing", "doing", "difference"]

    def rows(self) -> Iterator[Sequence[Any]]:
        tables = (self.seeing, self.doing, self.difference)
        for x in self.seeing:
            for y in self.model.states(self.model.names.id_of(self.outcome)):
                yield x, y, *((table[x] or {}).get(y) for table in tables)

    def _fields(self) -> dict[str, Any]:
        tables = {"seeing": self.seeing, "doing": self.doing, "difference": self.difference}
        return {"treatment": str(self.treatment), "outcome": str(self.outcome)} | {
            name: {str(x): row and {str(y): p for y, p in row.items()} for x, row in table.items()}
            for name, table in tables.items()
        }

    def _row_count(self) -> int:
        return sum(1 for _ in self.rows())

    def _caption(self) -> str:
        return f"Effect of {self.treatment} on {self.outcome} ({self.quality})"
