"""Reopens a result folder, without the model that it came from."""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Ints
from raybp.errors import MOST_NAMES_COMPARED, InputError, UnknownNameError, suggest
from raybp.files.paths import AnyPath
from raybp.model import FrozenModel
from raybp.model.names import Names, name_text
from raybp.request.source import MemorySource
from raybp.results.assignments import Assignment
from raybp.results.marginals import Marginals
from raybp.results.stats import Stats
from raybp.results.stored import StoredValues
from raybp.store.labels import as_name_array, labels_of, numbers
from raybp.store.result_files import RESULT, ResultFiles


class _ResultSource(MemorySource):
    """The variables that a result has, in its order. Of an assignment, only the chosen states are known."""

    def __init__(self, files: ResultFiles) -> None:
        self._files, self.store, self.structure = files, None, None
        self.variable_count, self.factor_count = sum(piece.variables for piece in files.pieces), 0
        self.is_typed = bool(files.summary.get("typed"))
        self.has_integer_ids = isinstance(files.pieces[0].low, int)

    @cached_property
    def model(self) -> FrozenModel:  # type: ignore[override]
        table = (
            pa.concat_tables(self._files.tables())
            .group_by("variable", use_threads=False)
            .aggregate([("state", "list")])
        )
        names = Names()
        for name, states in zip(*(column.to_pylist() for column in table.columns), strict=True):
            names.append(str(name), None if states == list(range(len(states))) else tuple(map(str, states)))
        return FrozenModel(names, numbers(pc.list_value_length(table["state_list"])).astype(np.int32), (), {})


class _ReopenedValues(StoredValues):
    def __init__(self, files: ResultFiles) -> None:
        super().__init__(_ResultSource(files), None, files.pieces)
        self.files = files

    @cached_property
    def array(self) -> np.ndarray:
        table = pa.concat_tables(self.files.tables())
        return numbers(table["probability"]) if "probability" in table.column_names else self._indexes(table)

    def _labels(self, variables: Any) -> tuple[np.ndarray, Any]:
        kind = "integer" if self.source.has_integer_ids else "text"
        names = as_name_array(
            variables, lambda text: kind == "text" and len(self.files.rows_of(pa.array([text]))) > 0
        )
        return names, labels_of(names, kind)

    def _refuse(self, variables: np.ndarray, missing: int) -> NoReturn:
        name = name_text(variables.ravel()[missing])
        hint = suggest(name, self.files.labels(0)[:MOST_NAMES_COMPARED].to_pylist())
        raise UnknownNameError(f"{self.files.folder.shown} has no variable {name!r}. {hint}")

    def _indexes(self, rows: Any) -> Ints:
        if not pa.types.is_integer(rows["state"].type):
            raise InputError(
                "A reopened assignment has the names of its states, but not their order. Use `assignment`."
            )
        return numbers(rows["state"]).astype(np.int32)


def _no_log_z() -> NoReturn:
    raise InputError("A reopened assignment has no model. Ask an engine for log Z.")


def reopen(location: AnyPath) -> Marginals | Assignment:
    files = ResultFiles.open(location)
    saved, content = files.summary, _ReopenedValues(files)
    try:
        fields = {name: saved[name] for name in ("exact", "converged", "note")} | {
            "dropped": saved.get("dropped", 0)
        }
        fields |= {
            "stats": Stats(**saved["stats"]),
            "trace": None,
            "source": content.source,
            "content": content,
        }
        if "log_score" in saved:
            own = {name: saved[name] for name in ("log_score", "optimal", "upper_bound")}
            own["log_score_exact"] = saved.get("log_score_exact", True)
            return Assignment(find_log_z=_no_log_z, **own, **fields)
        return Marginals(**{name: saved[name] for name in saved if name.startswith("log_z")}, **fields)
    except (KeyError, TypeError):
        raise RESULT.damaged(files.folder) from None
