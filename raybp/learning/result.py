"""What `fit` returns, and what it tells a callback."""

from dataclasses import dataclass, field
from typing import Any

from raybp.results.stats import Progress, Stats


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """A fitted model, and how the fitting went."""

    model: Any
    log_likelihoods: list[float]  # The data's total at the start of each iteration.
    converged: bool
    objectives: list[float] = field(default_factory=list)  # Those plus the log prior. EM never lowers this.
    note: str | None = None  # What the user should know of the data or the fit.
    stats: Stats | None = None

    @property
    def summary(self) -> str:
        count = len(self.log_likelihoods)
        ending = f"{'converged' if self.converged else 'not converged'} after {count:,} iteration{'s' * (count != 1)}"
        return f"{ending}, log-likelihood {self.log_likelihoods[-1]:.8g}" if count else ending

    def __repr__(self) -> str:
        return f"<Fit of {repr(self.model)[1:-1]}; {self.summary}>" + (f"\n{self.note}" if self.note else "")


@dataclass(frozen=True)
class FitProgress(Progress):
    """`rounds` counts the finished iterations, and `residual` is the objective's last relative gain.

    `fraction` is None at the end of an iteration. Within a long one, it is the share of the cases that are done.
    """

    log_likelihood: float | None = None  # At the start of the last finished iteration.
    restart: int = 0  # 0 for the first start.
