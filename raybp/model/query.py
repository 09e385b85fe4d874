"""A query: evidence, likelihoods and interventions, as an overlay that leaves the model alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import (
    NO_FLOATS,
    NO_IDS,
    Floats,
    Ints,
    Longs,
    distinct,
    find_sorted,
    is_increasing,
    log,
    take_rows,
)
from raybp.errors import InputError
from raybp.model import FactorGroup, FrozenModel
from raybp.model.bayesian import check_unguarded


@dataclass(eq=False)  # It is never changed, but a frozen one is slow to make.
class Query:
    """Variable ids are sorted. A likelihood on a variable that cannot vary is folded into `log_constant`."""

    fixed: Ints  # Observed or intervened.
    states: Ints
    intervened: Ints
    masked: Ints  # The factors that interventions remove.
    weighted: Ints
    weight_starts: Longs
    weights: Floats  # A row for each of `weighted`.
    log_constant: float
    logarithmic: bool = False  # Whether `weights` holds logs.
    dropped: int = 0  # Entries that were left out, since the model lacks their variables.

    @cached_property
    def log_weights(self) -> Floats:
        return self.weights if self.logarithmic else log(self.weights)

    @property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint knows this query by."""
        names = "fixed states intervened masked weighted weight_starts log_weights log_constant"
        return {name: getattr(self, name) for name in names.split()}

    @property
    def is_empty(self) -> bool:
        return not (self.fixed.size or self.weighted.size or self.log_constant)

    def with_fixed(self, variables: np.ndarray, states: np.ndarray) -> "Query":
        """Return this query with more variables fixed. None of them may be fixed already."""
        fixed = np.concatenate([self.fixed, variables]).astype(np.int32)
        order = np.argsort(fixed)
        states = np.concatenate([self.states, states]).astype(np.int32)
        return replace(self, fixed=fixed[order], states=states[order]).folded()

    def folded(self, constant: np.ndarray | None = None) -> "Query":
        """Move likelihoods on fixed variables, and those flagged `constant` at state 0, into `log_constant`."""
        if not self.weighted.size:
            return self
        if not (self.fixed.size or (constant is not None and constant.any())) and is_increasing(
            self.weighted
        ):
            return self
        known = np.full(self.weighted.size, -1) if constant is None else np.where(constant, 0, -1)
        found, fixed = find_sorted(self.fixed, self.weighted)
        known[found] = self.states[fixed]
        folded = self.weights[(self.weight_starts[:-1] + known)[known >= 0]]
        free = np.flatnonzero(known < 0)
        free = free[np.argsort(self.weighted[free])]
        starts, weights = take_rows(self.weight_starts, self.weights, free)
        return replace(
            self,
            weighted=self.weighted[free],
            weight_starts=starts,
            weights=weights,
            log_constant=self.log_constant + float((folded if self.logarithmic else log(folded)).sum()),
        )

    def cut_off(self, model: FrozenModel, variables: Ints) -> "Query":
        """Return this query with the variables' own tables removed. Fixing them then completes the do-operator."""
        masked = distinct([self.masked, tables_of(model, variables)])
        return replace(self, intervened=distinct([self.intervened, variables]), masked=masked)

    def log_score(self, model: FrozenModel, states: np.ndarray) -> float:
        """Return the log of the product of all factors and likelihoods at a full assignment."""
        total = sum(self.factor_scores(model.groups, states)) + self.log_constant
        sizes = model.cardinalities
        if self.weighted.size and sizes.min() == sizes.max():
            rows = self.weights.reshape(self.weighted.size, -1)
            return total + FactorGroup(
                self.weighted, self.weighted[:, None], rows, self.logarithmic
            ).log_total_at(states)
        weights = self.weights.take(self.weight_starts[:-1] + states.take(self.weighted))
        return total + float((weights if self.logarithmic else log(weights)).sum())

    def factor_scores(self, groups: Iterable[FactorGroup], states: np.ndarray) -> Iterator[float]:
        """Yield the summed logs of the factors that are not masked, a bounded number of them at a time."""
        for group in groups:
            for start in range(0, len(group), tuning.FACTORS_AT_ONCE):
                whole = len(group) <= tuning.FACTORS_AT_ONCE
                some = group if whole else group.take(slice(start, start + tuning.FACTORS_AT_ONCE))
                if self.masked.size and (masked := np.isin(some.ids, self.masked)).any():
                    some = some.take(np.flatnonzero(~masked))
                yield some.log_total_at(states) if len(some) else 0.0

    def by_name(self, model: FrozenModel) -> dict[str, Any]:
        """Return the `evidence`, `likelihood` and `do` that give this query."""
        name = model.names.variable
        fixed = {
            v: model.states(v)[s] for v, s in zip(self.fixed.tolist(), self.states.tolist(), strict=True)
        }
        do = {name(v): fixed.pop(v) for v in self.intervened.tolist()}
        rows = np.split(np.exp(self.log_weights), self.weight_starts[1:-1])
        likelihood = {name(v): row for v, row in zip(self.weighted.tolist(), rows, strict=False)}
        evidence = {name(v): state for v, state in fixed.items()}
        return {"evidence": evidence, "likelihood": likelihood, "do": do}


EMPTY_QUERY = Query(NO_IDS, NO_IDS, NO_IDS, NO_IDS, NO_IDS, np.zeros(1, np.int64), NO_FLOATS, 0.0)


def tables_of(model: FrozenModel, variables: np.ndarray) -> Ints:
    """Return the factors that the do-operator removes when it is applied to these variables."""
    if model.table_of is None:
        raise InputError(
            "do needs a belief network: this model is undirected, so it does not say what causes what. "
            "To condition on a state, give it as evidence."
        )
    check_unguarded(model.guards, variables.ravel().tolist() if model.guards else [], model.names)
    return model.table_of[variables]
