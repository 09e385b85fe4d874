"""Tables of cases, from files, DataFrames or dicts, turned into arrays of states."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Ints
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.formats.tables.cells import cell_list, coded
from raybp.formats.tables.read import MISSING, Block, open_table
from raybp.model import FrozenModel
from raybp.model.names import fold, is_blank

UNKNOWN, _NO_STATE = -1, -2
_RECORDS_PER_BLOCK = 512  # Each is looked into once per column, so they should stay in the cache.
_MOST_SPELLINGS_KEPT = 1000
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+")  # 1,500 could be thousands.


class CaseChunk(NamedTuple):
    """Some rows of a table. A row with a cell that names no state has the reason in `errors`."""

    variables: Ints
    states: Ints  # (rows, variables), or UNKNOWN.
    errors: list[str | None]
    kept: dict[Any, list[Any]]

    def take(self, rows: slice) -> "CaseChunk":
        kept = {name: cells[rows] for name, cells in self.kept.items()}
        return CaseChunk(self.variables, self.states[rows], self.errors[rows], kept)


@contextmanager
def open_cases(
    model: FrozenModel, cases: Any, keep: Sequence[Any], asked: Ints | None, encoding: str | None
) -> Iterator["CaseReader"]:
    """Open a table of cases. asked: the ids of the variables that were asked for by name."""
    held_out = set() if asked is None else set(asked.tolist())
    if isinstance(cases, str | PathLike) or hasattr(cases, "itertuples"):
        known = {fold(str(name)) for name in keep} | {
            fold(name) for name in model.names.variables if isinstance(name, str)
        }
        with open_table(
            cases, lambda cell: fold(cell) in known or model.names.find(cell.strip()) is not None, encoding
        ) as table:
            where, unit = (f"{table.shown}: ", table.unit) if table.shown else ("", "Case")
            yield CaseReader(model, table.header, table.blocks, keep, held_out, where, unit)
    else:
        records = list(cases) if isinstance(cases, Iterable) else [cases]
        types = set(map(type, records))
        if not all(issubclass(each, Mapping) for each in types):
            raise InputError(
                "cases must be a list of dicts, a DataFrame, or the path of a CSV, xlsx or Parquet file."
            )
        records = records if types <= {dict} else list(map(dict, records))
        header = list(dict.fromkeys(chain.from_iterable(records or [keep])))
        yield CaseReader(model, header, _record_blocks(records, header), keep, held_out, "", "Case")


def _record_blocks(records: list[dict[Any, Any]], header: list[Any]) -> Iterator[Block]:
    for first in range(0, len(records), _RECORDS_PER_BLOCK):
        some = records[first : first + _RECORDS_PER_BLOCK]
        columns = [list(map(dict.get, some, repeat(name))) for name in header]
        yield Block(range(first, first + len(some)), columns)


class CaseReader:
    """A table whose header is matched to a model. A kept variable is observed too, unless it is `held_out`."""

    def __init__(
        self,
        model: FrozenModel,
        header: list[Any],
        blocks: Iterator[Block],
        keep: Sequence[Any],
        held_out: set[int],
        where: str,
        unit: str,
    ) -> None:
        self._model, self._blocks, self._unit, self._kept = model, blocks, unit, {}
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
        self.width, self._variables = len(header), np.array(list(self._columns), np.int32)
        self._spellings: dict[int, dict[str, int]] = {variable: {} for variable in self._columns}

    def chunks(self, size: int) -> Iterator[CaseChunk]:
        """Yield chunks of `size` rows, and a last one of fewer. Without rows, yield an empty one."""
        held, count, is_first = [self._encode(Block([], [[]] * self.width))], 0, True
        for block in self._blocks:
            held.append(self._encode(block))
            count += len(block.numbers)
            if count >= size:
                joined, rest = _joined(held), count % size
                yield from (joined.take(slice(at, at + size)) for at in range(0, count - rest, size))
                held, count, is_first = [joined.take(slice(count - rest, None))], rest, False
        if count or is_first:
            yield _joined(held)

    def _encode(self, block: Block) -> CaseChunk:
        count = len(block.numbers)
        states = np.empty((len(self._columns), count), np.int32)
        errors: list[str | None] = [None] * count
        for out, (variable, column) in zip(states, self._columns.items() if count else (), strict=False):
            cells, codes = coded(block.columns[column])
            found, reasons = self._states_of(variable, cells)
            found.take(codes, out=out, mode="wrap")
            for row in np.flatnonzero(out == _NO_STATE).tolist() if reasons else ():
                errors[row] = errors[row] or f"{self._unit} {block.numbers[row]}: {reasons[codes[row]]}"
                out[row] = UNKNOWN
        kept = {name: cell_list(block.columns[column]) for name, column in self._kept.items()}
        for name, cells in kept.items():  # A number that a sheet shows rounded is kept with all its digits.
            if any(issubclass(each, str) for each in set(map(type, cells)) - {str}):
                kept[name] = [getattr(cell, "exact", cell) for cell in cells]
        return CaseChunk(self._variables, states.T, errors, kept)

    def _states_of(self, variable: int, cells: list[Any]) -> tuple[Ints, dict[int, UnknownNameError]]:
        """Return the state that each cell names, and by position why some name none."""
        spellings, states, reasons = self._spellings[variable], [], {}
        for position, cell in enumerate(cells):
            is_text = type(cell) is str
            if (state := spellings.get(cell) if is_text else None) is None:
                try:
                    state = state_in_cell(self._model, variable, cell)
                except UnknownNameError as error:
                    state, reasons[position] = _NO_STATE, error
                if is_text and state != _NO_STATE and len(spellings) < _MOST_SPELLINGS_KEPT:
                    spellings[cell] = state
            states.append(state)
        return np.array(states, np.int32), reasons


def _joined(chunks: list[CaseChunk]) -> CaseChunk:
    first, errors = chunks[0], list(chain.from_iterable(each.errors for each in chunks))
    states = np.empty((len(errors), first.variables.size), np.int32)
    np.concatenate([each.states for each in chunks], out=states)
    kept = {name: list(chain.from_iterable(each.kept[name] for each in chunks)) for name in first.kept}
    return CaseChunk(first.variables, states, errors, kept)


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
