"""The numbers in a large store's marginals or assignment. They stay in Parquet files, read a part at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import NO_FLOATS, Floats, Ints, Longs, spans
from raybp.errors import InputError
from raybp.files.staging import StagedWrite
from raybp.model import FactorGraph, Name
from raybp.request.source import Source
from raybp.results.values import Distribution, Values, asked_ids, common_size, distribution_of
from raybp.store.labels import numbers
from raybp.store.result_files import RESULT, ResultFiles, ResultPart

if TYPE_CHECKING:
    from raybp.store.model import StoredModel

_ROWS_AT_ONCE = 10_000


class StoredValues(Values):
    """`pieces` are the files that the shards wrote. They can be read once they have been committed."""

    files: ResultFiles
    is_in_memory = False

    def __init__(self, source: Source, ids: Ints | None, pieces: list[ResultPart]) -> None:
        super().__init__(source, ids, NO_FLOATS)
        self._written = pieces

    @property
    def _store(self) -> "StoredModel":
        assert self.source.store is not None
        return self.source.store

    @cached_property
    def array(self) -> np.ndarray:
        """This reads all the files, and all the store's variables."""
        model, table = self.source.model, pa.concat_tables(self.files.tables())
        labels = table["variable"].unique()
        positions = numbers(pc.index_in(labels, self._store.all_variables()["label"]))
        if "probability" not in table.column_names:
            states = np.zeros(model.variable_count, np.int32)
            states[positions] = self._indexes(table)
            return states
        flat = np.zeros(model.state_starts[-1])
        flat[spans(model.state_starts[positions], model.cardinalities[positions])] = table["probability"]
        return flat

    def state_count(self) -> int:
        return sum(piece.rows for piece in self._written)

    def distributions(self) -> Iterator[tuple[Name, Mapping[Name, float]]]:
        for name, rows in groupby(self._rows(), lambda row: row[0]):
            yield name, {state: probability for _, state, probability in rows}

    def distribution(self, variable: Name) -> Distribution:
        (rows, firsts), alone = self._look_up(variable), FactorGraph()
        if firsts.ndim:
            raise InputError(f"Name one variable at a time here, not {variable!r:.80}.")
        alone.add_variable(str(variable), rows["state"].to_pylist())
        return distribution_of(alone.freeze(), 0, numbers(rows["probability"]))

    def label_of(self, variable: Any) -> Any:
        return self._look_up(variable)[0]["variable"][0].as_py()

    def probabilities(self, variables: Any) -> Floats:
        rows, firsts = self._look_up(variables)
        size = common_size(np.diff(np.unique(firsts), append=len(rows)))
        return numbers(rows["probability"])[firsts[..., None] + np.arange(size)]

    def chosen(self) -> Iterator[Any]:
        return self._rows()

    def assignment(self) -> Mapping[Name, Name]:
        return _Chosen(self)

    def states(self, variables: Any) -> np.ndarray:
        rows, firsts = self._look_up(variables)
        return self._indexes(rows)[firsts]

    def _pieces(self, staged: StagedWrite) -> list[ResultPart]:
        return self._written

    def _rows(self) -> Iterator[Sequence[Any]]:
        for table in self.files.tables():
            for batch in table.select([c for c in table.column_names if c not in ("type", "id")]).to_batches(
                _ROWS_AT_ONCE
            ):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def _look_up(self, variables: Any) -> tuple[Any, Longs]:
        """Return the rows of some variables, and where each one's first row is, in the shape they were asked in."""
        variables, labels = self._labels(variables)
        rows = self.files.rows_of(labels)
        firsts = pc.index_in(labels, rows["variable"])
        if firsts.null_count:
            self._refuse(variables, pc.index(firsts.is_null(), True).as_py())
        return rows, numbers(firsts).astype(np.int64).reshape(variables.shape)

    def _labels(self, variables: Any) -> tuple[np.ndarray, Any]:
        variables = self._store.as_array(variables)
        column, labels = self._store.keys(variables)
        return variables, labels if column == "label" else self._store.find(variables)[
            "label"
        ].combine_chunks()

    def _refuse(self, variables: np.ndarray, missing: int) -> NoReturn:
        asked_ids(self.source, variables, self.ids)  # Raises the reason.
        raise RESULT.damaged(self.files.folder)

    def _indexes(self, rows: Any) -> Ints:
        """Return the index of each row's state."""
        chosen, manifest = rows["state"], self._store.manifest
        if manifest.states is not None:
            chosen = pc.index_in(chosen, pa.array(manifest.states))
        elif manifest.schema and manifest.schema.is_typed:
            lists = list(zip(manifest.schema.nodes, manifest.state_lists or (), strict=True))
            known = pa.array([f"{node.name}:{state}" for node, states in lists for state in states])
            places = pc.index_in(pc.binary_join_element_wise(rows["type"], chosen, ":"), known)
            chosen = pa.array([index for _, states in lists for index in range(len(states))]).take(places)
        elif manifest.named_states:
            known = self._store.find(rows["variable"].to_pylist())["states"].to_pylist()
            pairs = zip(known, chosen.to_pylist(), strict=True)
            indexes = [names.index(state) if names else int(state) for names, state in pairs]
            chosen = pa.array(indexes, pa.int32())
        return numbers(chosen).astype(np.int32)


class _Chosen(Mapping[Name, Name]):
    def __init__(self, values: StoredValues) -> None:
        self._values = values

    def __getitem__(self, variable: Name) -> Name:
        return self._values._look_up(variable)[0]["state"][0].as_py()

    def __iter__(self) -> Iterator[Name]:
        return (name for name, _ in self.items())

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> Any:
        return self._values.chosen()

    def values(self) -> Any:
        return (state for _, state in self.items())
