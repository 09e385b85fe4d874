"""Checks evidence, likelihoods and interventions against a model, and turns their names into ids.

The rules are the same for every source, and for names, arrays, DataFrames and files.
"""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from raybp.arrays import (
    NO_FLOATS,
    NO_IDS,
    Flags,
    Floats,
    Ints,
    Longs,
    are_below,
    as_index,
    distinct,
    is_increasing,
    starts_of,
)
from raybp.errors import SURELY_MISSPELLED, ImpossibleEvidenceError, InputError, UnknownNameError, suggest
from raybp.model import FrozenModel
from raybp.model.copies import copy_values
from raybp.model.names import is_blank, name_text
from raybp.model.query import EMPTY_QUERY, Query, tables_of
from raybp.request.source import Lookup, Source

if TYPE_CHECKING:
    from raybp.formats.evidence import EvidenceTable

_MOST_NAMED, _MOST_FACTORS_BLAMED = 6, 2000
_TEXT = frozenset({str})
_FEW = 50  # Ids. Python compares so many in less time than numpy takes to start.
_DO_NEEDS_STATES = "do needs a state for each variable. Leave out those that are not to be set."


class Conditions(TypedDict, total=False):
    """The keywords that every query takes. Engine describes them."""

    evidence: Any
    likelihood: Any
    do: Any
    encoding: str | None
    unknown: str


class AllOf(list[Any]):
    """Several forms of `evidence`, or of `do`, that hold together."""


def resolve(
    source: Source,
    /,
    evidence: Any = None,
    likelihood: Any = None,
    do: Any = None,
    encoding: str | None = None,
    unknown: str = "error",
    **others: object,
) -> Query:
    """Return the query that these Conditions stand for. A Query that is given as the evidence is already that."""
    for name in others:
        raise TypeError(f"A query has no argument {name!r}. {suggest(name, Conditions.__annotations__)}")
    if isinstance(evidence, Query):
        return evidence
    if unknown != "error":
        if unknown != "drop":
            raise UnknownNameError(f"unknown cannot be {unknown!r}. {suggest(unknown, ('error', 'drop'))}")
        counts: list[int] = []
        evidence, likelihood = (
            _known_only(source, each, encoding, counts) for each in (evidence, likelihood)
        )
        return replace(resolve(source, evidence, likelihood, do, encoding), dropped=sum(counts))
    intervened = masked = NO_IDS
    if evidence is None and do is None:
        if likelihood is None:
            return EMPTY_QUERY
        fixed = states = NO_IDS
    elif (
        do is None
        and type(evidence) is dict
        and not source.in_parts
        and (exact := source.model.names.exact_assignment(evidence))
    ):
        fixed, states = exact  # Distinct names are distinct variables, so there is nothing to merge.
    else:
        done = _assignments(source, do, "do", encoding)
        fixed, states = _merged(source, done + _assignments(source, evidence, "evidence", encoding))
        if any(found.ids.size for found, _ in done):
            intervened = distinct([found.ids for found, _ in done])
            masked = distinct([tables_of(found.model, found.rows) for found, _ in done])
    if likelihood is None:
        return Query(fixed, states, intervened, masked, NO_IDS, EMPTY_QUERY.weight_starts, NO_FLOATS, 0.0)
    weighted, starts, weights, constant = _likelihoods(source, likelihood)
    query = Query(fixed, states, intervened, masked, weighted, starts, weights, 0.0)
    folded = query.folded(constant)
    if folded.log_constant == -np.inf:
        raise impossible(source, query)
    return folded


def _known_only(source: Source, given: Any, encoding: str | None, counts: list[int]) -> Any:
    """Return evidence or likelihoods without the variables that the model lacks, and add their number to `counts`."""

    def known(variables: Any, loosely: bool = False) -> np.ndarray:
        flags = source.knows(np.asarray(variables).ravel(), loosely).reshape(np.shape(variables))
        if flags.size >= SURELY_MISSPELLED and not flags.any():
            first = name_text(np.ravel(variables)[0])
            raise UnknownNameError(
                f"The model has none of the {flags.size:,} variables that were observed, such as {first!r}."
                + " Its variables are named TYPE:ID." * source.is_typed
            )
        counts.append(int((~flags).sum()))
        return flags

    if isinstance(given, AllOf):
        return AllOf(_known_only(source, each, encoding, counts) for each in given)
    if table := _table_in(source, given, encoding):
        return table.only(known(np.array(table.variables, object), loosely=True))
    if _is_pair(given):
        ids = _array(given[0], "The variables")
        values = given[1] if hasattr(given[1], "columns") else _array(given[1], "The states or weights")
        if values.shape[: ids.ndim] != ids.shape:  # One state for all, or a mistake that is reported later.
            return (ids[known(ids)], values) if not values.ndim else given
        return ids[kept := known(ids)], values[kept]
    if hasattr(given, "items"):
        names, values = _items(given, "evidence")
        kept = known(np.array(list(map(name_text, names)), object))
        return dict(compress(zip(names, values, strict=True), kept))
    return given


def _table_in(source: Source, given: Any, encoding: str | None) -> "EvidenceTable | None":
    """Return the table that evidence is, unless it is no file or DataFrame, or is a UAI file."""
    if not (isinstance(given, str | os.PathLike) or hasattr(given, "itertuples")):
        return given if hasattr(given, "has_blanks") else None
    from raybp.formats.evidence import is_evidence_table, read_evidence_table

    is_table = hasattr(given, "itertuples") or is_evidence_table(given)
    return read_evidence_table(given, encoding, source.is_typed) if is_table else None


def _merged(source: Source, given: list[tuple[Lookup, Ints]]) -> tuple[Ints, Ints]:
    """Return the variables that are given states, sorted and once each, and those states."""
    if len(given) == 1:
        variables, states = given[0][0].ids, given[0][1]
    else:
        variables = np.concatenate([NO_IDS, *(found.ids for found, _ in given)])
        states = np.concatenate([NO_IDS, *(states for _, states in given)])
    if variables.size > 1000 and is_increasing(variables):
        return variables, states
    order = variables.argsort()
    fixed, chosen = variables[order], states[order]
    if len(set(fixed.tolist())) == fixed.size if fixed.size < _FEW else is_increasing(fixed):
        return fixed, chosen
    fixed, first, inverse = np.unique(variables, return_index=True, return_inverse=True)
    for clash in np.flatnonzero(states != states[first][inverse])[:1]:
        _, model, (row,) = source.at(variables[clash : clash + 1])
        one, other = (model.states(row)[states[each]] for each in (first[inverse[clash]], clash))
        raise ImpossibleEvidenceError(
            f"The evidence has probability zero: {model.names.variable(row)} cannot be both {one} and {other}."
        )
    return fixed, states[first]


def impossible(source: Source, query: Query) -> ImpossibleEvidenceError:
    """Return the error for a query of probability zero, in the user's own names."""
    if query.is_empty:
        return ImpossibleEvidenceError("The model gives every assignment probability zero.")
    terms, (ids, model, rows) = [], source.at(query.fixed[:_MOST_NAMED])
    for variable, row, state in zip(ids, rows.tolist(), query.states.tolist(), strict=False):
        term = f"{model.names.variable(row)}={model.states(row)[state]}"
        terms.append(f"do({term})" if variable in query.intervened else term)
    _, model, rows = source.at(query.weighted[:_MOST_NAMED])
    terms += [f"a likelihood on {model.names.variable(row)}" for row in rows.tolist()]
    more = query.fixed.size + query.weighted.size - len(terms)
    listed = ", ".join(terms) + (f" and {more:,} more" if more else "")
    cause = "" if source.in_parts else _zero_factor(source.model, query)
    return ImpossibleEvidenceError(f"The evidence has probability zero: {listed}.{cause}")


def _zero_factor(model: FrozenModel, query: Query) -> str:
    """Name a factor that the fixed variables alone make zero, if there is one."""
    states, name = np.full(model.variable_count, -1), model.names.variable
    states[query.fixed] = query.states
    for group in model.groups:
        touched = (states[group.scopes] >= 0).any(axis=1) & ~np.isin(group.ids, query.masked)
        for row in np.flatnonzero(touched)[: 0 if group.rule else _MOST_FACTORS_BLAMED]:
            scope = group.scopes[row].tolist()
            where = tuple(slice(None) if states[v] < 0 else states[v] for v in scope)
            zero = -np.inf if group.logarithmic else 0
            if np.max(group.values[0 if group.shared else row][where]) == zero:
                given = " with ".join(
                    f"{name(v)}={model.states(v)[states[v]]}" for v in scope if states[v] >= 0
                )
                if model.table_of is not None:
                    return f" The table of {name(scope[-1])} rules out {given}."
                return f" Factor {model.factor_name(group.ids[row])} rules out {given}."
    return ""


def _assignments(source: Source, given: Any, what: str, encoding: str | None) -> list[tuple[Lookup, Ints]]:
    """Return variables with their states, from any form of `evidence` or `do`."""
    if given is None:
        return []
    if type(given) is dict:
        return [_from_names(source, given, what)]
    if isinstance(given, AllOf):
        return [found for each in given for found in _assignments(source, each, what, encoding)]
    if table := _table_in(source, given, encoding):
        found, states = _from_table(source, table)
        if what == "do" and (table.has_blanks or states.size < table.codes.size):
            raise InputError(f"{table.shown}: {_DO_NEEDS_STATES}")
        return [(found, states)]
    if isinstance(given, str | os.PathLike):
        return [_from_uai(source, given, encoding)]
    return [(_from_arrays if _is_pair(given) else _from_names)(source, given, what)]


def _from_names(source: Source, given: Any, what: str) -> tuple[Lookup, Ints]:
    names, states = _items(given, what)
    ids, model, rows = found = _find_each(source, names)
    if (chosen := model.names.exact_states(variables := rows.tolist(), states)) is None:
        # Unknown is a kind of evidence, but no kind of intervention.
        known = [i for i, state in enumerate(states) if isinstance(state, str) or not is_blank(state)]
        if what == "do" and len(known) < len(states):
            raise InputError(_DO_NEEDS_STATES)
        chosen = [model.state_of(variables[i], states[i]) for i in known]
        found = found if len(known) == len(states) else Lookup(ids[known], model, rows[known])
    return found, np.array(chosen, np.int32)


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2


def _items(given: Any, what: str) -> tuple[list[Any], list[Any]]:
    if isinstance(given, dict):
        return [*given], [*given.values()]
    if not hasattr(given, "items"):
        raise InputError(f"{what} must be a dict by variable name, or a pair of arrays, not {given!r:.80}.")
    items = list(given.items())
    return [name for name, _ in items], [value for _, value in items]


def _find_each(source: Source, names: list[Any]) -> Lookup:
    return source.find(names if _TEXT.issuperset(map(type, names)) else list(map(name_text, names)))


def _array(values: Any, what: str, dtype: Any = None) -> np.ndarray:
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be numbers in rows of equal length, not {values!r:.80}.") from None


def _find_ids(source: Source, given: Any, what: str) -> Lookup:
    ids = _array(given, f"The variables of {what}")
    if ids.size and ids.dtype.kind not in "iuUO":
        raise InputError(f"{what} as arrays needs integer variable ids, not {ids.dtype}.")
    return source.find(ids)


def _from_arrays(source: Source, given: Any, what: str) -> tuple[Lookup, Ints]:
    (ids, model, rows), states = _find_ids(source, given[0], what), _array(given[1], f"The states of {what}")
    if states.ndim and states.shape != ids.shape:
        raise InputError(f"{what} has variables of shape {ids.shape} but states of shape {states.shape}.")
    ids, rows, states = ids.ravel(), rows.ravel(), np.broadcast_to(states.ravel(), ids.size)
    has_text = states.dtype.kind == "O" and any(isinstance(state, str | bytes) for state in states)
    if states.dtype.kind in "fO" and what == "evidence" and not has_text:
        states = _array(states, "The states of evidence", np.float64)
        known = ~np.isnan(states)
        ids, rows, states = ids[known], rows[known], states[known]
    fractional = states.dtype.kind == "f" and (states != np.floor(states)).any()
    if states.size and (states.dtype.kind not in "iubf" or fractional):
        raise InputError(f"{what} as arrays needs integer states, not {states.dtype}.")
    sizes = model.cardinalities[as_index(rows)]
    fit = states.size > 1000 and states.dtype.kind in "iu" and are_below(states, sizes.min())
    for wrong in () if fit else np.flatnonzero((states < 0) | (states >= sizes))[:1]:
        raise InputError(
            f"{what} gives variable {model.names.variable(rows[wrong])} the state {states[wrong]}, "
            f"but it has {model.cardinalities[rows[wrong]]} states."
        )
    return Lookup(ids, model, rows), states.astype(np.int32)


def _from_uai(source: Source, given: Any, encoding: str | None) -> tuple[Lookup, Ints]:
    from raybp.files.paths import without_secrets
    from raybp.formats.uai_queries import read_evidence

    observed = read_evidence(given, encoding=encoding)
    if observed and max(observed) >= source.variable_count and not source.has_integer_ids:
        raise InputError(
            f"{without_secrets(given)} observes variable {max(observed)}, but the model has {source.variable_count}."
        )
    arrays = np.array(list(observed), np.int64), list(observed.values())
    return _from_arrays(source, arrays, without_secrets(given))


def _from_table(source: Source, table: "EvidenceTable") -> tuple[Lookup, Ints]:
    from raybp.formats.cases import UNKNOWN, states_in_cells

    ids, model, rows = source.find_cells(table.variables, table.where)
    kinds = model.names.state_kinds(rows, model.cardinalities)
    states = states_in_cells(model, rows, kinds, table.cells, table.codes, table.where)
    known = np.flatnonzero(states != UNKNOWN)
    if distinct([ids]).size < ids.size:
        _, earliest, inverse = np.unique(ids[known], return_index=True, return_inverse=True)
        for clash in known[states[known] != states[known[earliest]][inverse]][:1]:
            raise ImpossibleEvidenceError(
                f"{table.where(clash)}: {table.variables[clash]} was already given another state."
            )
    return Lookup(ids[known], model, rows[known]), states[known]


def _likelihoods(source: Source, given: Any) -> tuple[Ints, Longs, Floats, Flags | None]:
    """Return variables, their ragged rows of weights, and which have one state, if any has."""
    if _is_pair(given) and hasattr(given[1], "columns") and type(given[1].columns).__name__ != "RangeIndex":
        (ids, model, rows), records = _find_ids(source, given[0], "likelihood"), given[1].to_dict("records")
        if ids.size != len(records):
            raise InputError(f"likelihood has {ids.size:,} variables but {len(records):,} rows of weights.")
        weights = _likelihood_rows(model, rows, records)  # Labelled columns go by their labels.
    elif _is_pair(given):
        ids, model, rows = _find_ids(source, given[0], "likelihood")
        weights = _weights(given[1], "Likelihoods")
        if (
            not weights.ndim
            or weights.shape[:-1] != ids.shape
            or (model.cardinalities[as_index(rows)] != weights.shape[-1]).any()
        ):
            raise InputError(
                f"likelihood needs a weight per state of each variable, not shape {weights.shape}."
            )
    else:
        names, lists = _items(given, "likelihood")
        ids, model, rows = _find_each(source, names)
        order = ids.argsort()  # Whole rows are sorted far more quickly than a query sorts its weights.
        ids, rows = ids[order], rows[order]
        weights = _likelihood_rows(model, rows, [lists[at] for at in order.tolist()])
    if not is_increasing(ids.ravel()) and distinct([ids.ravel()]).size < ids.size:
        raise InputError("likelihood names a variable twice. Multiply its weights into one row.")
    if weights.ndim > 1 and weights.shape[-1] > 1:
        return ids.ravel(), np.arange(0, weights.size + 1, weights.shape[-1]), weights.ravel(), None
    sizes = model.cardinalities[rows.ravel()]
    return (
        ids.ravel(),
        starts_of(sizes),
        weights.ravel(),
        sizes == 1 if np.count_nonzero(sizes == 1) else None,
    )


def _likelihood_rows(model: FrozenModel, variables: Ints, rows: list[Any]) -> Floats:
    sizes = model.cardinalities.take(variables.ravel()).tolist()
    if {list, tuple}.issuperset(map(type, rows)) and list(map(len, rows)) == sizes:
        with suppress(InputError):  # Row by row, the error names its variable.
            if (weights := _weights(list(chain.from_iterable(rows)), "")).ndim == 1:
                return weights
    pairs = zip(variables.ravel().tolist(), rows, strict=True)
    return np.concatenate([np.empty(0), *(_likelihood_row(model, *each) for each in pairs)])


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


def _weights(given: Any, what: str) -> Floats:
    # A result may read them after the caller has changed its own.
    weights, are_plain = copy_values(given, lambda given: _array(given, what, np.float64).copy())
    if not are_plain and not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"{what} must be finite and not negative.")
    return weights
