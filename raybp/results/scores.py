"""How well predictions match a column of true states."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from raybp.arrays import Floats, log


@dataclass(frozen=True, repr=False)
class Score:
    """Covers the cases that were answered and whose truth is known. The scores of chunks add up."""

    cases: int = 0
    correct: int = 0
    total_loss: float = 0.0

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray, marginals: Floats) -> "Score":
        """truth, predicted: a state per case, where a negative truth is left out. marginals: (cases, states)."""
        rows = np.flatnonzero(truth >= 0)
        correct = int((predicted[rows] == truth[rows]).sum())
        return cls(rows.size, correct, 0.0 - float(log(marginals[rows, truth[rows]]).sum()))

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.cases + other.cases, self.correct + other.correct, self.total_loss + other.total_loss
        )

    @property
    def accuracy(self) -> float | None:
        """The share of cases whose predicted state is the true one. None if there are no cases."""
        return self.correct / self.cases if self.cases else None

    @property
    def log_loss(self) -> float | None:
        """The mean of -ln P(true state), which is infinite if the model rules a true state out."""
        return self.total_loss / self.cases if self.cases else None

    def __repr__(self) -> str:
        return f"<Score: {self}>"

    def __str__(self) -> str:
        if not self.cases:
            return "no answered case has a true state"
        return (
            f"accuracy {self.accuracy:.4f} ({self.correct:,} of {self.cases:,}), log loss {self.log_loss:.4f}"
        )

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so such a loss is None."""
        loss = self.log_loss if self.total_loss < math.inf else None
        return {"cases": self.cases, "accuracy": self.accuracy, "log_loss": loss}
