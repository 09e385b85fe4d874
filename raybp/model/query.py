"""A query: evidence, likelihoods and interventions, as an overlay that leaves the model alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import (
    NO_IDS,
    Floats,
    Ints,
    Longs,
    find_sorted,
    log,
    starts_of,
    take_rows,
)
from raybp.errors import ImpossibleEvidenceError, InputError
from raybp.model import FrozenModel

# By name, or for large graphs as arrays: (variable ids, states) or (variable ids, a row of weights each).
Evidence = Mapping[Any, Any] | tuple[ArrayLike, ArrayLike] | None

_MOST_NAMED = 6


@dataclass(frozen=True, eq=False)
class Query:
    """Variable ids are sorted. A likelihood on a variable that cannot vary is folded into `log_constant`."""

    fixed: Ints  # Observed or intervened.
    states: Ints
    intervened: Ints
    masked: Ints  # The factors that interventions remove.
    weighted: Ints
    weight_starts: Longs
    log_weights: Floats
    log_constant: float

    @property
    def is_empty(self) -> bool:
        return not (self.fixed.size or self.weighted.size or self.log_constant)

    def with_fixed(self, variables: np.ndarray, states: np.ndarray) -> "Query":
        """Return this query with more variables fixed. None of them may be fixed already."""
        fixed = np.concatenate([self.fixed, variables]).astype(np.int32)
        order = np.argsort(fixed)
        states = np.concatenate([self.states, states]).astype(np.int32)
        return replace(self, fixed=fixed[order], states=states[order])._folded()

    def _folded(self, constant: np.ndarray | None = None) -> "Query":
        """Move likelihoods on fixed variables, and those flagged `constant` at state 0, into `log_constant`."""
        known = np.full(self.weighted.size, -1) if constant is None else np.where(constant, 0, -1)
        found, fixed = find_sorted(self.fixed, self.weighted)
        known[found] = self.states[fixed]
        folded = float(self.log_weights[(self.weight_starts[:-1] + known)[known >= 0]].sum())
        free = np.flatnonzero(known < 0)
        free = free[np.argsort(self.weighted[free])]
        starts, log_weights = take_rows(self.weight_starts, self.log_weights, free)
        return replace(
            self,
            weighted=self.weighted[free],
            weight_starts=starts,
            log_weights=log_weights,
            log_constant=self.log_constant + folded,
        )

    def log_score(self, model: FrozenModel, states: np.ndarray) -> float:
        """Return the log of the product of all factors and likelihoods at a full assignment."""
        terms = model.log_values_at(states)
        terms[self.masked] = 0.0
        weights = self.log_weights[self.weight_starts[:-1] + states[self.weighted]]
        return float(terms.sum() + weights.sum() + self.log_constant)

    def by_name(self, model: FrozenModel) -> dict[str, Any]:
        """Return the `evidence`, `likelihood` and `do` that give this query."""
        name = model.names.variable
        fixed = {
            v: model.states(v)[s] for v, s in zip(self.fixed.tolist(), self.states.tolist(), strict=True)
        }
        do = {name(v): fixed.pop(v) for v in self.intervened.tolist()}
        rows = np.split(np.exp(self.log_weights), self.weight_starts[1:-1])
        likelihood = {name(v): row for v, row in zip(self.weighted.tolist(), rows, strict=False)}
        return {
            "evidence": {name(v): state for v, state in fixed.items()},
            "likelihood": likelihood,
            "do": do,
        }

    def impossible(self, model: FrozenModel) -> ImpossibleEvidenceError:
        if self.is_empty:
            return ImpossibleEvidenceError("The model gives every assignment probability zero.")
        terms = []
        for variable, state in zip(self.fixed[:_MOST_NAMED].tolist(), self.states.tolist(), strict=False):
            term = f"{model.names.variable(variable)}={model.states(variable)[state]}"
            terms.append(f"do({term})" if variable in self.intervened else term)
        terms += [f"a likelihood on {model.names.variable(v)}" for v in self.weighted[:_MOST_NAMED].tolist()]
        more = self.fixed.size + self.weighted.size - len(terms)
        listed = ", ".join(terms) + (f" and {more:,} more" if more else "")
        return ImpossibleEvidenceError(f"The evidence has probability zero: {listed}.{self._culprit(model)}")

    def _culprit(self, model: FrozenModel) -> str:
        """Name a factor that the fixed variables alone make zero, if there is one."""
        states = np.full(model.variable_count, -1)
        states[self.fixed] = self.states
        for group in model.groups:
            touched = (states[group.scopes] >= 0).any(axis=1) & ~np.isin(group.ids, self.masked)
            for row in np.flatnonzero(touched)[: 0 if group.rule else 2000]:
                scope = group.scopes[row].tolist()
                where = tuple(slice(None) if states[v] < 0 else states[v] for v in scope)
                if np.max(group.values[0 if group.shared else row][where]) == (
                    -np.inf if group.logarithmic else 0
                ):
                    name = model.names.variable
                    given = " with ".join(
                        f"{name(v)}={model.states(v)[states[v]]}" for v in scope if states[v] >= 0
                    )
                    directed = model.table_of is not None
                    table = (
                        f"The table of {name(scope[-1])}"
                        if directed
                        else f"Factor {model.factor_name(group.ids[row])}"
                    )
                    return f" {table} rules out {given}."
        return ""


def resolve(
    model: FrozenModel, evidence: Evidence = None, likelihood: Evidence = None, do: Evidence = None
) -> Query:
    """Check a query against a model and turn its names into ids."""
    given = [_assignment(model, do, "do"), _assignment(model, evidence, "evidence")]
    intervened, masked = np.unique(given[0][0]), NO_IDS
    if intervened.size:
        if model.table_of is None:
            raise InputError(
                "do needs a belief network: this model is undirected, so it does not say what causes what. "
                "To condition on a state, give it as evidence."
            )
        masked = np.sort(model.table_of[intervened])
    variables, states = (np.concatenate(column) for column in zip(*given, strict=True))
    fixed, first, inverse = np.unique(variables, return_index=True, return_inverse=True)
    for clash in np.flatnonzero(states != states[first][inverse])[:1]:
        variable, names = variables[clash], model.states(variables[clash])
        raise ImpossibleEvidenceError(
            f"The evidence has probability zero: {model.names.variable(variable)} cannot be both "
            f"{names[states[first[inverse[clash]]]]} and {names[states[clash]]}."
        )

    weighted, starts, log_weights = _likelihoods(model, likelihood)
    query = Query(fixed, states[first], intervened, masked, weighted, starts, log_weights, 0.0)
    folded = query._folded(model.cardinalities[weighted] == 1)
    if folded.log_constant == -np.inf:
        raise query.impossible(model)
    return folded


def variable_ids(model: FrozenModel, ids: ArrayLike, what: str) -> Ints:
    """Check an array of variable ids, and return it flat."""
    array = np.asarray(ids).ravel()
    if array.size and (
        array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= model.variable_count
    ):
        raise InputError(f"{what} needs integer variable ids from 0 to {model.variable_count - 1}.")
    return array.astype(np.int32)


def _as_mapping(given: Any, what: str) -> Any:
    if not hasattr(given, "items"):
        raise InputError(f"{what} must be a dict by variable name, or a pair of arrays, not {given!r:.80}.")
    return given


def _is_array_pair(given: Evidence) -> bool:
    return isinstance(given, tuple) and len(given) == 2


def _assignment(model: FrozenModel, given: Any, what: str) -> tuple[Ints, Ints]:
    if given is None:
        return NO_IDS, NO_IDS
    if not _is_array_pair(given):
        items = [(model.names.id_of(name), state) for name, state in _as_mapping(given, what).items()]
        states = [model.state_of(variable, state) for variable, state in items]
        return np.array([variable for variable, _ in items], np.int32), np.array(states, np.int32)
    variables, array = variable_ids(model, given[0], what), np.asarray(given[1])
    if array.ndim and array.shape != np.shape(given[0]):
        raise InputError(
            f"{what} has variables of shape {np.shape(given[0])} but states of shape {array.shape}."
        )
    if array.size and array.dtype.kind not in "iub":
        raise InputError(f"{what} as arrays needs integer states, not {array.dtype}.")
    array = np.broadcast_to(array.ravel(), variables.shape)
    for wrong in np.flatnonzero((array < 0) | (array >= model.cardinalities[variables]))[:1]:
        raise InputError(
            f"{what} gives variable {variables[wrong]} the state {array[wrong]}, "
            f"but it has {model.cardinalities[variables[wrong]]} states."
        )
    return variables, array.astype(np.int32)


def _weights(given: Any, what: str) -> Floats:
    try:
        weights = np.array(given, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be numbers, not {given!r:.80}.") from None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"{what} must be finite and not negative.")
    return weights


def _likelihoods(model: FrozenModel, given: Any) -> tuple[Ints, Longs, Floats]:
    if given is None:
        return NO_IDS, np.zeros(1, np.int64), np.empty(0)
    if _is_array_pair(given):
        variables, weights = variable_ids(model, given[0], "likelihood"), _weights(given[1], "Likelihoods")
        if (
            not weights.ndim
            or weights.shape[:-1] != np.shape(given[0])
            or (model.cardinalities[variables] != weights.shape[-1:]).any()
        ):
            raise InputError(
                f"likelihood needs a weight per state of each variable, not shape {weights.shape}."
            )
    else:
        items = [(model.names.id_of(name), row) for name, row in _as_mapping(given, "likelihood").items()]
        variables = np.array([variable for variable, _ in items], np.int32)
        weights = np.concatenate([np.empty(0), *(_likelihood_row(model, *item) for item in items)])
    if np.unique(variables).size < variables.size:
        raise InputError("likelihood names a variable twice. Multiply its weights into one row.")
    return variables, starts_of(model.cardinalities[variables]), log(weights.ravel())


def _likelihood_row(model: FrozenModel, variable: int, row: Any) -> Floats:
    what, states = f"The likelihood on {model.names.variable(variable)}", model.states(variable)
    if hasattr(row, "items"):
        by_state = {model.state_of(variable, state): weight for state, weight in row.items()}
        row = [by_state[state] for state in sorted(by_state)]
    weights = _weights(row, what)
    if weights.shape != (len(states),):
        listed = ", ".join(map(str, states[:12]))
        raise InputError(
            f"{what} needs one weight for each of its {len(states)} states ({listed}), not {weights.size}."
        )
    return weights
