"""Tables of cases, from files, DataFrames or dicts, turned into arrays of states."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from raybp.arrays import Ints
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.formats.tables.read import MISSING, open_table
from raybp.model import FrozenModel
from raybp.model.names import fold, is_blank

UNKNOWN = -1
_CELLS_PER_CHUNK = 200_000
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+")  # 1,500 could be thousands.


@dataclass(frozen=True)
class CaseChunk:
    """Some rows of a table. A row with a cell that names no state has the reason in `errors`."""

    variables: Ints
    states: Ints  # (rows, variables), or UNKNOWN.
    errors: list[str | None]
    kept: dict[Any, list[Any]]


@contextmanager
def open_cases(
    model: FrozenModel,
    cases: Any,
    keep: Sequence[Any],
    width: int = 0,
    *,
    asked: Ints | None = None,
    encoding: str | None = None,
) -> Iterator[Iterator[CaseChunk]]:
    """Read cases in chunks of bounded size, at least one.

    width: the cells that each row's answer adds. asked: the ids of the variables that were asked for by name.
    """
    held_out = set() if asked is None else set(asked.tolist())
    if isinstance(cases, str | PathLike) or hasattr(cases, "itertuples"):
        known = {fold(str(name)) for name in keep} | {
            fold(name) for name in model.names.variables if isinstance(name, str)
        }
        with open_table(
            cases, lambda cell: fold(cell) in known or model.names.find(cell.strip()) is not None, encoding
        ) as table:
            columns = _Columns(model, table.header, keep, held_out, table.shown and f"{table.shown}: ")
            yield columns.chunks(table.rows, table.unit if table.shown else "Case", width)
    else:
        records = list(cases) if isinstance(cases, Iterable) else [cases]
        if not all(isinstance(record, Mapping) for record in records):
            raise InputError(
                "cases must be a list of dicts, a DataFrame, or the path of a CSV, xlsx or Parquet file."
            )
        header = list(dict.fromkeys(itertools.chain(*records, [] if records else keep)))
        cells = (list(map(record.get, header)) for record in records)
        yield _Columns(model, header, keep, held_out, "").chunks(enumerate(cells), "Case", width)


class _Columns:
    """A header matched to a model. A kept variable is observed too, unless it is among the `held_out`."""

    def __init__(
        self, model: FrozenModel, header: list[Any], keep: Sequence[Any], held_out: set[int], where: str
    ) -> None:
        self._model, self._kept = model, {}
        for name in keep:
            if name in ("log_z", "error"):
                raise InputError(
                    f"{where}The column {name!r} cannot be kept: the output has one of that name."
                )
            matches = [i for i, each in enumerate(header) if each == name]
            matches = matches or [i for i, each in enumerate(header) if fold(str(each)) == fold(str(name))]
            if len(matches) != 1:
                problem = "more than one column" if matches else "no column"
                raise UnknownNameError(f"{where}There is {problem} {name!r} to keep. {suggest(name, header)}")
            self._kept[name] = matches[0]
        self._columns: dict[int, int] = {}
        for column, name in enumerate(header):
            try:
                variable = model.names.id_of(name, loosely=True)
            except UnknownNameError as error:
                if column in self._kept.values() or _PANDAS_INDEX.fullmatch(str(name)):
                    continue
                hint = "To carry a column through to the output, name it with keep (--keep)."
                raise UnknownNameError(
                    f"{where}The column {name!r} is not a variable. {error} {hint}"
                ) from None
            if variable in self._columns:
                first = header[self._columns[variable]]
                raise InputError(f"{where}The columns {first!r} and {name!r} are the same variable.")
            self._columns[variable] = column
        for variable in held_out.intersection(self._columns):
            if self._columns[variable] in self._kept.values():
                del self._columns[variable]
        self._width = len(header)

    def chunks(self, rows: Iterable[tuple[int, Sequence[Any]]], unit: str, width: int) -> Iterator[CaseChunk]:
        rows, size = iter(rows), max(1, _CELLS_PER_CHUNK // (self._width + width + 1))
        yield self._encode(list(itertools.islice(rows, size)), unit)  # Even if there are no rows.
        while chunk := list(itertools.islice(rows, size)):
            yield self._encode(chunk, unit)

    def _encode(self, chunk: list[tuple[int, Sequence[Any]]], unit: str) -> CaseChunk:
        columns = list(zip(*(cells for _, cells in chunk), strict=True)) or [()] * self._width
        states = np.empty((len(chunk), len(self._columns)), np.int32)
        errors: list[str | None] = [None] * len(chunk)
        for position, (variable, column) in enumerate(self._columns.items()):
            cells = columns[column]
            if not set(map(type, cells)) <= {str, type(None)}:
                cells = tuple(map(_typed, cells))
            codes, reasons = dict.fromkeys(cells, UNKNOWN), {}
            for cell in codes:
                value = cell[1] if type(cell) is tuple else cell
                try:
                    codes[cell] = state_in_cell(self._model, variable, value)
                except UnknownNameError as error:
                    reasons[cell] = error
            states[:, position] = np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells))
            for row, cell in enumerate(cells if reasons else ()):
                if cell in reasons and errors[row] is None:
                    errors[row] = f"{unit} {chunk[row][0]}: {reasons[cell]}"
        kept = {  # A number that a sheet shows rounded is kept with all its digits.
            name: [getattr(cell, "exact", cell) for cell in columns[column]]
            for name, column in self._kept.items()
        }
        return CaseChunk(np.array(list(self._columns), np.int32), states, errors, kept)


def _typed(cell: Any) -> tuple[type, Any] | None:
    """Return a key that tells True from 1, though Python calls them equal."""
    if is_blank(cell):
        return None
    return type(cell), cell if isinstance(cell, str | Real | np.bool_) else str(cell)


def state_in_cell(model: FrozenModel, variable: int, cell: Any) -> int:
    """Return the index of the state that a table's cell names, or UNKNOWN if it is blank or marks a gap."""
    if is_blank(cell):
        return UNKNOWN
    try:
        return model.state_of(variable, cell, loosely=True)
    except UnknownNameError:
        text = cell.strip() if isinstance(cell, str) else ""
        if text in MISSING:
            return UNKNOWN
        if _DECIMAL_COMMA.fullmatch(text):
            with suppress(UnknownNameError):
                return model.state_of(variable, text.replace(",", "."), loosely=True)
        raise
