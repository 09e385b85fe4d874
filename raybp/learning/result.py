"""What `fit` returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """A fitted model, and how the fitting went."""

    model: Any
    log_likelihoods: list[float]  # The data's total at the start of each iteration.
    converged: bool
    note: str | None = None  # What the user should know of the data or the fit.

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return f"<Fit of {repr(self.model)[1:-1]}; {state} after {len(self.log_likelihoods):,} iterations>"
