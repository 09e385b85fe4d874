"""The results of a stored model. They stay in Parquet files, and are read a part at a time."""

from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Floats, Longs
from raybp.errors import InputError, UnknownNameError
from raybp.model import FactorGraph, Name
from raybp.results import Distribution, Result
from raybp.results.assignments import Scored
from raybp.store.labels import numbers
from raybp.store.model import StoredModel
from raybp.store.result_files import ResultFiles

if TYPE_CHECKING:
    import pandas

_ROWS_AT_ONCE, _MOST_SHOWN = 10_000, 12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredResult(Result):
    stored: StoredModel
    files: ResultFiles

    @property
    def path(self) -> str:
        """The folder of Parquet files."""
        return self.files.folder.location

    def tables(self) -> Iterator[pa.Table]:
        """Yield the result as Arrow tables, a part at a time."""
        return self.files.tables()

    def rows(self) -> Iterator[Sequence[Any]]:
        for table in self.tables():
            for batch in table.to_batches(_ROWS_AT_ONCE):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def to_pandas(self) -> "pandas.DataFrame":
        return pa.concat_tables(self.tables()).to_pandas()

    def json_entries(self) -> tuple[str, Iterator[tuple[str, Any]], dict[str, Any]]:
        """Return the name of the long JSON field, its entries one by one, and the short fields."""
        raise NotImplementedError

    def _fields(self) -> dict[str, Any]:
        name, entries, others = self.json_entries()
        return {name: dict(entries), **others}

    def _row_count(self) -> int:
        return sum(piece.rows for piece in self.files.pieces)

    def _look_up(self, variables: Any) -> tuple[Any, Longs, tuple[int, ...]]:
        """Return the rows of some variables, where each one's first row is, and the shape they were asked in."""
        if not isinstance(variables, np.ndarray):
            lone = isinstance(variables, str) or not hasattr(variables, "__iter__")
            variables = np.array(variables if lone else list(variables), dtype=object)
        column, labels = self.stored.keys(variables)
        if column != "label":
            labels = self.stored.find(variables)["label"].combine_chunks()
        rows = self.files.rows_of(labels)
        firsts = pc.index_in(labels, rows["variable"])
        if firsts.null_count:
            missing = variables.ravel()[pc.index(firsts.is_null(), True).as_py() :][:1]
            raise UnknownNameError(
                f"The query did not ask about {self.stored.find(missing)['label'][0].as_py()!r}."
            )
        return rows, numbers(firsts).astype(np.int64), variables.shape


class _Items(ItemsView):
    _mapping: "StoredMarginals"

    def __iter__(self) -> Iterator[tuple[Name, dict[Name, float]]]:
        for name, rows in groupby(self._mapping.rows(), lambda row: row[0]):
            yield name, {state: probability for _, state, probability in rows}


class _Values(ValuesView):
    _mapping: "StoredMarginals"

    def __iter__(self) -> Iterator[dict[Name, float]]:
        return (distribution for _, distribution in self._mapping.items())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredMarginals(StoredResult, Mapping[Name, dict[Name, float]]):
    """result[variable][state] is a probability. For many variables, use `probabilities` or `tables`."""

    log_z: float
    log_z_upper_bound: float | None = None

    def __getitem__(self, variable: Name) -> Distribution:
        rows, alone = self._look_up(variable)[0], FactorGraph()
        alone.add_variable(str(variable), rows["state"].to_pylist())
        return Distribution(alone.freeze(), 0, numbers(rows["probability"]))

    def __iter__(self) -> Iterator[Name]:
        return (name for name, _ in self.items())

    def __len__(self) -> int:
        return sum(piece.variables for piece in self.files.pieces)

    def __repr__(self) -> str:
        return f"<{self._caption()}: {len(self):,} variables in {self.files.folder.shown}>"

    def items(self) -> _Items:
        return _Items(self)

    def values(self) -> _Values:
        return _Values(self)

    def probabilities(self, variables: Any) -> Floats:
        """Return an array in the shape of `variables` (a name, names or an array of ids), plus an axis of states."""
        rows, firsts, shape = self._look_up(variables)
        sizes = np.diff(np.unique(firsts), append=len(rows))
        if sizes.size and sizes.min() != sizes.max():
            raise InputError("These variables differ in their numbers of states. Ask for each kind apart.")
        return numbers(rows["probability"])[firsts.reshape(*shape, 1) + np.arange(sizes.max(initial=0))]

    @property
    def summary(self) -> str:
        return f"log Z = {self.log_z:.6f} ({self.quality})"

    @property
    def columns(self) -> list[str]:
        return ["variable", "state", "probability"]

    def json_entries(self) -> tuple[str, Iterator[tuple[str, Any]], dict[str, Any]]:
        entries = ((str(name), {str(s): p for s, p in each.items()}) for name, each in self.items())
        return "marginals", entries, {"log_z": self.log_z, "log_z_upper_bound": self.log_z_upper_bound}

    def _caption(self) -> str:
        return f"Marginals ({self.quality}), log Z = {self.log_z:.6g}"


class _Chosen(Mapping[Name, Name]):
    def __init__(self, result: "StoredAssignment") -> None:
        self._result = result

    def __getitem__(self, variable: Name) -> Name:
        return self._result._look_up(variable)[0]["state"][0].as_py()

    def __iter__(self) -> Iterator[Name]:
        return (name for name, _ in self._result.rows())

    def __len__(self) -> int:
        return self._result._row_count()

    def items(self) -> Any:
        return self._result.rows()

    def values(self) -> Any:
        return (state for _, state in self._result.rows())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredAssignment(StoredResult, Scored):
    """As an Assignment, with `assignment` read from the files as it is needed."""

    @property
    def assignment(self) -> Mapping[Name, Name]:
        return _Chosen(self)

    def states(self, variables: Any) -> np.ndarray:
        """Return state indexes in the shape of `variables`: a name, names or an array of ids."""
        rows, firsts, shape = self._look_up(variables)
        chosen, manifest = rows["state"], self.stored.manifest
        if manifest.states is not None:
            chosen = pc.index_in(chosen, pa.array(manifest.states))
        elif manifest.named_states:
            known = self.stored.find(rows["variable"].cast(pa.string()).combine_chunks())[
                "states"
            ].to_pylist()
            pairs = zip(known, chosen.to_pylist(), strict=True)
            chosen = pa.array(
                [names.index(state) if names else int(state) for names, state in pairs], pa.int32()
            )
        return numbers(chosen).astype(np.int32)[firsts.reshape(shape)]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={state}" for name, state in islice(self.rows(), _MOST_SHOWN))
        return f"<{self._caption()}: {shown}{', ...' if self._row_count() > _MOST_SHOWN else ''}>"

    @property
    def summary(self) -> str:
        return f"log score = {self.log_score:.6f} ({self.quality})"

    @property
    def columns(self) -> list[str]:
        return ["variable", "state"]

    def json_entries(self) -> tuple[str, Iterator[tuple[str, Any]], dict[str, Any]]:
        entries = ((str(name), str(state)) for name, state in self.rows())
        names = ("log_score", "optimal", "upper_bound", "gap")
        return "assignment", entries, {name: getattr(self, name) for name in names}

    def _caption(self) -> str:
        return f"Assignment ({'optimal' if self.optimal else self.quality}), log score {self.log_score:.6g}"
