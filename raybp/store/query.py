"""Queries on a stored model. Only the variables that a query names are read, as a small model of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from raybp.arrays import Ints
from raybp.errors import ImpossibleEvidenceError, InputError, UnknownNameError
from raybp.files.paths import suffix_of
from raybp.formats.evidence import read_evidence_table
from raybp.model import FrozenModel, Name
from raybp.model.names import Names
from raybp.model.query import Query, resolve
from raybp.store.labels import numbers
from raybp.store.model import StoredModel

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


@dataclass(frozen=True, eq=False)
class StoredQuery(Query):
    """It carries the words of its error, since no model with its names is at hand when a run fails."""

    complaint: str = field(default="", repr=False)

    def impossible(self, model: Any) -> ImpossibleEvidenceError:
        return ImpossibleEvidenceError(self.complaint)


class _StatesByRow(dict[int, tuple[str, ...]]):
    def __init__(self, rows: Any, common: list[str] | None) -> None:
        self._own = rows["states"] if "states" in rows.column_names else None
        self._common = common

    def get(self, variable: int, default: Any = None) -> Any:
        names = self._common if self._own is None else self._own[int(variable)].as_py()
        return tuple(names) if names else default


class _NamesByRow(Names):
    """The names in some rows of a store's variables, with no Python object per variable."""

    def __init__(self, model: StoredModel, rows: Any) -> None:
        super().__init__()
        self.count, self._labels = len(rows), rows["label"]
        self._states = _StatesByRow(rows, model.manifest.states)

    def variable(self, variable: int) -> Name:
        return self._labels[int(variable)].as_py()


def _excerpt(model: StoredModel, rows: Any) -> FrozenModel:
    table_of = numbers(rows["table"]) if "table" in rows.column_names else None
    return FrozenModel(_NamesByRow(model, rows), numbers(rows["cardinality"]), (), {}, table_of)


def id_column(model: StoredModel) -> str:
    """The column of the ids that inference uses: a small store is answered from memory, in the model's order."""
    return "position" if model.is_small else "number"


def sorted_ids(model: StoredModel, variables: Any) -> Ints | None:
    if variables is None:
        return None
    if not isinstance(variables, np.ndarray):
        lone = isinstance(variables, str) or not hasattr(variables, "__iter__")
        variables = [variables] if lone else list(variables)
    return np.unique(numbers(model.find(variables)[id_column(model)]))


def resolve_stored(model: StoredModel, evidence: Any = None, likelihood: Any = None, do: Any = None) -> Query:
    """As `resolve`. Evidence and do may also be the path of a table, or a list of any of their forms."""
    observed, done = _assignments(model, evidence, "evidence"), _assignments(model, do, "do")
    weighted = model.find(_variables_in(likelihood, "likelihood"))
    column = id_column(model)
    rows = pa.concat_tables([weighted, *(table for table, _ in observed + done)])
    ids, first = np.unique(numbers(rows[column]), return_index=True)
    excerpt = _excerpt(model, rows.take(first))

    def local(table: Any) -> np.ndarray:
        return np.searchsorted(ids, numbers(table[column]))

    def joined(pairs: list[tuple[Any, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        tables, states = zip((weighted[:0], np.empty(0, np.int32)), *pairs, strict=True)
        return np.concatenate(list(map(local, tables))), np.concatenate(states)

    weights: Any = None
    if _is_pair(likelihood):
        weights = (local(weighted).reshape(np.shape(likelihood[0])), likelihood[1])
    elif likelihood is not None:
        weights = dict(zip(local(weighted).tolist(), (row for _, row in likelihood.items()), strict=True))
        if len(weights) < len(weighted):
            raise InputError("likelihood names a variable twice. Multiply its weights into one row.")
    query = resolve(excerpt, joined(observed), weights, joined(done))
    query, complaint = (
        replace(
            query, fixed=ids[query.fixed], intervened=ids[query.intervened], weighted=ids[query.weighted]
        ),
        str(query.impossible(excerpt)),
    )
    if model.is_small:
        return query
    return StoredQuery(**vars(query), complaint=complaint)


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2


def _variables_in(given: Any, what: str) -> Any:
    if _is_pair(given):
        return np.asarray(given[0]).ravel()
    if given is not None and not hasattr(given, "items"):
        raise InputError(f"{what} must be a dict by variable name, or a pair of arrays, not {given!r:.80}.")
    return [] if given is None else [name for name, _ in given.items()]


def _assignments(model: StoredModel, given: Any, what: str) -> list[tuple[Any, np.ndarray]]:
    """Return rows of variables, each lot with the indexes of its states."""
    if isinstance(given, list) and all(isinstance(each, str | PathLike | dict) for each in given):
        return [pair for each in given for pair in _assignments(model, each, what)]
    if isinstance(given, str | PathLike):
        return _read_file(model, given)
    rows = model.find(_variables_in(given, what))
    excerpt = _excerpt(model, rows)
    if not _is_pair(given):
        states = [
            excerpt.state_of(row, state) for row, (_, state) in enumerate(given.items() if len(rows) else ())
        ]
        return [(rows, np.array(states, np.int32))]
    array = np.asarray(given[1])
    if (array.ndim and array.shape != np.shape(given[0])) or (array.size and array.dtype.kind not in "iub"):
        raise InputError(f"{what} as arrays needs an integer state for each variable, or one for all.")
    array = np.broadcast_to(array.ravel(), len(rows))
    for wrong in np.flatnonzero((array < 0) | (array >= excerpt.cardinalities))[:1]:
        raise InputError(
            f"{what} gives variable {excerpt.names.variable(wrong)} the state {array[wrong]}, "
            f"but it has {excerpt.cardinalities[wrong]} states."
        )
    return [(rows, array.astype(np.int32))]


def _read_file(model: StoredModel, path: Any) -> list[tuple[Any, np.ndarray]]:
    if suffix_of(path) not in _TABLE_SUFFIXES:
        if suffix_of(path) == ".xlsx":
            from raybp.formats.cases import read_evidence_file

            frozen = model.in_memory("Evidence in a workbook").freeze()
            by_id = read_evidence_file(frozen, path)
            named = {frozen.names.variable(v): frozen.states(v)[state] for v, state in by_id.items()}
            return _assignments(model, named, str(path))
        from raybp.formats.uai_queries import read_evidence

        observed = read_evidence(path)
        return _assignments(model, (np.array(list(observed), np.int64), list(observed.values())), str(path))
    source = read_evidence_table(path)
    try:
        rows = model.find(pa.array(source.variables, pa.string()))
        return [(rows, _state_indexes(_excerpt(model, rows), rows, pa.array(source.states, pa.string())))]
    except UnknownNameError as error:
        raise UnknownNameError(f"{source.shown}: {error}") from None


def _state_indexes(excerpt: FrozenModel, rows: Any, texts: Any) -> np.ndarray:
    """Read each distinct cell once, unless variables have state names of their own."""
    kinds = np.arange(len(rows))
    if "states" not in rows.column_names:
        kinds = numbers(texts.dictionary_encode().indices).astype(np.int64) << 32 | excerpt.cardinalities
    _, firsts, inverse = np.unique(kinds, return_index=True, return_inverse=True)
    cells: Sequence[str] = texts.take(firsts).to_pylist()
    states = [
        excerpt.state_of(row, cell, loosely=True) for row, cell in zip(firsts.tolist(), cells, strict=True)
    ]
    return np.array(states, np.int32)[inverse]
