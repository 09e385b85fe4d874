"""A large store as a source. Only the variables that a query names are read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raybp.arrays import Flags, Floats, Ints
from raybp.model import FrozenModel, Name
from raybp.model.fingerprints import digest
from raybp.model.names import Names
from raybp.model.query import Query
from raybp.request.resolve import impossible
from raybp.request.source import Lookup, Source
from raybp.store.labels import as_labels, node_types, numbers, states_of
from raybp.store.model import StoredModel


class _NamesByRow(Names):
    """The names in some rows of a store's variables, with no Python object per variable."""

    def __init__(self, rows: Any, by_type: list[list[str]] | None) -> None:
        super().__init__()
        self.count, self._rows, self._by_type = len(rows), rows, by_type

    def variable(self, variable: int) -> Name:
        return self._rows["label"][int(variable)].as_py()

    def state_names(self, variable: int) -> tuple[str, ...] | None:
        return states_of(self._rows, int(variable), self._by_type)

    def state_kinds(self, variables: np.ndarray, cardinalities: np.ndarray) -> np.ndarray:
        if "states" in self._rows.column_names:
            return variables.astype(np.int64)
        return (node_types(self._rows) if self._by_type else cardinalities)[variables].astype(np.int64)


class Overlay(NamedTuple):
    """Numbers to try on an imported graph. Its store does not change, and its shards stay loaded."""

    couplings: list[Floats]  # In place of the schema's.
    log_fields: list[Floats]  # Per node type: added to the log prior of each of its nodes.


class StoredSource(Source):
    """Its ids for inference are the numbers under which variables are stored, which differ from their positions."""

    in_parts = True
    store: StoredModel

    def __init__(self, store: StoredModel, overlay: Overlay | None = None) -> None:
        self.store, self.overlay, self.structure = store, overlay, (store.fingerprint, overlay is None)
        self.variable_count, self.factor_count = store.variable_count, store.factor_count

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSource, (self.store, self.overlay)

    @cached_property
    def model(self) -> FrozenModel:  # type: ignore[override]
        model = self._lookup(self.store.all_variables()).model
        for part in range(self.store.part_count if model.table_of is None else 0):
            model.factor_names.update(self.store.factors_of(part)[1])
        return model

    def find(self, variables: Any) -> Lookup:
        names = self.store.as_array(variables)
        ids, model, rows = self._lookup(self.store.find(names))
        return Lookup(ids.reshape(names.shape), model, rows.reshape(names.shape))

    def find_cells(self, texts: list[str], where: Callable[[int], str]) -> Lookup:
        return self._lookup(self.store.find_cells(texts, where))

    def knows(self, variables: np.ndarray, loosely: bool = False) -> Flags:
        return self.store.knows(variables, loosely)

    def ids_of_labels(self, labels: Any) -> Ints:
        rows, missing = self.store.rows_with(
            "label", as_labels(labels.cast(pa.string()), self.store.manifest.labels)
        )
        ids = np.full(len(labels), -1, np.int32)
        ids[np.delete(np.arange(ids.size), missing)] = numbers(rows["number"])
        return ids

    def at(self, ids: Ints) -> Lookup:
        starts = self.store.manifest.starts
        parts = np.searchsorted(starts, ids, "right") - 1
        rows = [
            self.store.variables_of(part).take([at])
            for part, at in zip(parts.tolist(), ids - starts[parts], strict=True)
        ]
        return self._lookup(pa.concat_tables(rows or [self.store.variables_of(0)[:0]]))

    def positions(self, ids: Ints) -> Ints:
        parts = map(self.store.variables_of, range(self.store.part_count))
        return np.concatenate([numbers(table["position"]) for table in parts])[ids]

    def in_memory(self, purpose: str) -> FrozenModel:
        return self.store.in_memory(purpose).freeze()

    def fingerprints(self, query: Query) -> tuple[str, str]:
        # The checkpoint format fixes these words.
        described = query.identity | {"complaint": str(impossible(self, query))}
        return self.store.fingerprint, digest(["StoredQuery", described])

    def _lookup(self, rows: Any) -> Lookup:
        table_of = numbers(rows["table"]) if "table" in rows.column_names else None
        names = _NamesByRow(rows, self.store.manifest.state_lists)
        model = FrozenModel(names, numbers(rows["cardinality"]), (), {}, table_of)
        return Lookup(numbers(rows["number"]), model, np.arange(len(rows), dtype=np.int32))
