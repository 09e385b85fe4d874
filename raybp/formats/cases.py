"""Tables of cases, from files, DataFrames or dicts, turned into arrays of states."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, compress, repeat
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Ints, Longs, starts_of
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.formats.tables.cells import Column, cell_list, coded, factorized, filled_cells
from raybp.formats.tables.datasets import is_dataset
from raybp.formats.tables.read import MISSING, Block, open_table
from raybp.formats.tables.sniff import IsKnown
from raybp.model import FrozenModel
from raybp.model.names import ZERO_FRACTION, fold, is_blank, name_text

UNKNOWN, _NO_STATE = -1, -2
_GAP_HINT = "If that means unknown, name it with missing (--missing)."
_CELLS_PER_BLOCK = 2**19
_MOST_ROWS_JOINED = 2**12  # Longer columns are quicker one by one.
_MOST_SPELLINGS_KEPT, _SMALL_INDEX = 1000, 2**16
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+")  # 1,500 could be thousands.


class CaseChunk(NamedTuple):
    """Some rows of a table. A row with a cell that names no state has the reason in `errors`."""

    variables: Ints
    states: Ints  # (rows, variables), or UNKNOWN.
    errors: list[str | None]
    kept: dict[Any, list[Any]]
    truth: Mapping[int, Ints] = {}  # The states of each variable that is held out, or UNKNOWN.

    def take(self, rows: slice) -> "CaseChunk":
        kept = {name: cells[rows] for name, cells in self.kept.items()}
        truth = {variable: states[rows] for variable, states in self.truth.items()}
        return CaseChunk(self.variables, self.states[rows], self.errors[rows], kept, truth)


class Gaps:
    """The spellings of unknown that the user names with `missing`: one text or number, or several.

    `cell in gaps` ignores letter case and surrounding spaces, and takes -1, "-1" and "-1.0" for the same.
    """

    def __init__(self, missing: Any = ()) -> None:
        is_list = isinstance(missing, Iterable) and not isinstance(missing, str | bytes | Mapping)
        given = [each for each in (missing if is_list else [missing]) if not is_blank(each)]
        if not all(isinstance(each, str | Real) for each in given):
            raise InputError(
                f"missing must be a text or number, such as '?', or a list, not {missing!r:.80}."
            )
        self._spellings = frozenset(map(self._spelling, given))

    def __contains__(self, cell: Any) -> bool:
        return bool(self._spellings) and self._spelling(cell) in self._spellings

    @staticmethod
    def _spelling(cell: Any) -> str:
        return re.sub(ZERO_FRACTION, r"\1", fold(name_text(cell)))


NO_GAPS = Gaps()


@contextmanager
def open_cases(
    model: FrozenModel,
    cases: Any,
    keep: Sequence[Any],
    asked: Ints | None,
    encoding: str | None,
    missing: Any = (),
    skips_others: bool = False,
) -> Iterator["CaseReader"]:
    """Open a table of cases. asked: the ids of the variables that were asked for by name.

    skips_others: a column that is neither a variable nor kept is listed in `skipped`, and is no error.
    """
    held_out, gaps = set() if asked is None else set(asked.tolist()), Gaps(missing)
    if isinstance(cases, str | PathLike) or hasattr(cases, "itertuples") or is_dataset(cases):
        known = {fold(str(name)) for name in keep} | {
            fold(name) for name in model.names.variables if isinstance(name, str)
        }

        def is_known(cell: str) -> bool:
            return fold(cell) in known or model.names.find(cell.strip()) is not None

        source = _with_index(cases, is_known) if hasattr(cases, "itertuples") else cases
        with open_table(source, is_known, encoding) as table:
            where, unit = (f"{table.shown}: ", table.unit) if table.shown else ("", "Case")
            yield CaseReader(
                model, table.header, table.blocks, keep, held_out, gaps, where, unit, skips_others
            )
    else:
        records = list(cases) if isinstance(cases, Iterable) else [cases]
        types = set(map(type, records))
        if not all(issubclass(each, Mapping) for each in types):
            raise InputError(
                "cases must be a list of dicts, a DataFrame, a Ray Dataset, or the path of a CSV, xlsx or Parquet file."
            )
        records = records if types <= {dict} else list(map(dict, records))
        starts = starts_of(np.fromiter(map(len, records), np.intp, len(records)))
        header, places = factorized(chain.from_iterable(records), starts[-1])
        header = header if records else list(dict.fromkeys(keep))
        blocks = _record_blocks(records, starts, places, len(header))
        yield CaseReader(model, header, blocks, keep, held_out, gaps, "", "Case", skips_others)


def _with_index(frame: Any, is_known: IsKnown) -> Any:
    """Make a column of each level of the index that has a known name, as it would be in a file."""
    named = {i: str(name) for i, name in enumerate(frame.index.names) if name is not None}
    taken = {fold(str(name)) for name in frame.columns} if named else set()
    levels = [i for i, name in named.items() if is_known(name) and fold(name) not in taken]
    if not levels:
        return frame
    whole = frame.reset_index(allow_duplicates=True)
    return whole.iloc[:, [*levels, *range(frame.index.nlevels, whole.shape[1])]]


class _Records(NamedTuple):
    """Some rows as dicts. They are read by the cells that they have, which may be few of the columns."""

    numbers: range
    records: list[dict[Any, Any]]
    starts: Longs  # Of each row's cells.
    places: np.ndarray  # Of each cell in the header.

    def column(self, name: Any) -> list[Any]:
        return list(map(dict.get, self.records, repeat(name)))


def _record_blocks(
    records: list[dict[Any, Any]], starts: Longs, places: np.ndarray, width: int
) -> Iterator[_Records]:
    step = _CELLS_PER_BLOCK // (width + 16) + 1
    for first in range(0, len(records), step):
        some, own = records[first : first + step], starts[first : first + step + 1]
        yield _Records(range(first, first + len(some)), some, own, places[own[0] : own[-1]])


class CaseReader:
    """A table whose header is matched to a model. A kept variable is observed too, unless it is `held_out`."""

    def __init__(
        self,
        model: FrozenModel,
        header: list[Any],
        blocks: Iterator[Block | _Records],
        keep: Sequence[Any],
        held_out: set[int],
        gaps: Gaps,
        where: str,
        unit: str,
        skips_others: bool,
    ) -> None:
        self.where, self.skipped = where, list[Any]()
        self._model, self._blocks, self._gaps, self._unit, self._kept = model, blocks, gaps, unit, {}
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
                if skips_others:
                    self.skipped.append(name)
                    continue
                hint = "To carry a column through to the output, name it with keep (--keep)."
                raise UnknownNameError(
                    f"{where}The column {name!r} is not a variable. {error} {hint}"
                ) from None
            if variable in self._columns:
                first = header[self._columns[variable]]
                raise InputError(f"{where}The columns {first!r} and {name!r} are the same variable.")
            self._columns[variable] = column
        kept = set(self._kept.values())
        self._is_truth = np.array([v in held_out and at in kept for v, at in self._columns.items()], np.bool_)
        self._header = header
        self.width, self._variables = len(header), np.array(list(self._columns), np.int32)
        self._kinds = model.names.state_kinds(self._variables, model.cardinalities)
        self._spellings: dict[int, dict[str, int]] = {variable: {} for variable in self._columns}

    @property
    def variables(self) -> Ints:
        return self._variables

    def columns(self) -> Iterator[tuple[int, Column]]:
        """In place of `chunks`, yield each variable with its cells as they are, block by block."""
        for block in self._blocks:
            for variable, at in self._columns.items():
                yield (
                    variable,
                    block.columns[at] if isinstance(block, Block) else block.column(self._header[at]),
                )

    def keep_all(self) -> dict[Any, int]:
        """Keep the variables' columns too, all in the table's order. Return the variable of each, by its name."""
        names = {at: self._header[at] for at in self._columns.values()} | {
            at: n for n, at in self._kept.items()
        }
        self._kept = {names[at]: at for at in sorted(names)}
        return {names[at]: variable for variable, at in self._columns.items()}

    def chunks(self, size: int) -> Iterator[CaseChunk]:
        """Yield chunks of `size` rows, and a last one of fewer. Without rows, yield an empty one."""
        return map(self._held_out, self._chunks(size)) if self._is_truth.any() else self._chunks(size)

    def _held_out(self, chunk: CaseChunk) -> CaseChunk:
        observed = ~self._is_truth
        truth = dict(zip(chunk.variables[~observed].tolist(), chunk.states.T[~observed], strict=True))
        states = chunk.states.compress(observed, axis=1)
        return chunk._replace(variables=chunk.variables[observed], states=states, truth=truth)

    def _chunks(self, size: int) -> Iterator[CaseChunk]:
        no_states = np.empty((0, self._variables.size), np.int32)
        held = [CaseChunk(self._variables, no_states, [], {name: [] for name in self._kept})]
        count, is_first = 0, True
        for block in self._blocks:
            held.append(self._encode(block) if isinstance(block, Block) else self._encode_records(block))
            count += len(block.numbers)
            if count >= size:
                joined, rest = _joined(held), count % size
                yield from (joined.take(slice(at, at + size)) for at in range(0, count - rest, size))
                held, count, is_first = [joined.take(slice(count - rest, None))], rest, False
        if count or is_first:
            yield _joined(held)

    def _encode_records(self, block: _Records) -> CaseChunk:
        (numbers, records, starts, places), header = block, self._header
        variables, columns = self._variables, np.full(len(header), -1)
        columns[list(self._columns.values())] = np.arange(variables.size)
        cells = list(chain.from_iterable(map(dict.values, records)))
        places, rows = columns.take(places), np.repeat(np.arange(len(records)), np.diff(starts))
        if variables.size < len(header):
            observed = places >= 0
            cells, places, rows = list(compress(cells, observed.tolist())), places[observed], rows[observed]
        states = np.full((len(records), variables.size), UNKNOWN, np.int32)
        try:
            self._fill(states, rows, places, *coded(cells))
        except UnknownNameError:  # By column, each row gets a reason of its own.
            return self._encode(Block(numbers, list(map(block.column, header))))
        kept = {name: block.column(header[at]) for name, at in self._kept.items()}
        return CaseChunk(variables, states, [None] * len(records), kept)

    def _fill(self, states: Ints, rows: Longs, places: Longs, cells: list[Any], codes: np.ndarray) -> None:
        """Write the state that each cell names, at its row and its place among the variables."""
        variables, kinds = self._variables.take(places), self._kinds.take(places)
        found = states_in_cells(self._model, variables, kinds, cells, codes, str, self._gaps)
        states.put(rows * self._variables.size + places, found)

    def _encode(self, block: Block) -> CaseChunk:
        errors: list[str | None] = [None] * len(block.numbers)
        if (states := self._columns_joined(block)) is None:
            states = self._column_by_column(block, errors)
        kept = {name: cell_list(block.columns[column]) for name, column in self._kept.items()}
        for name, cells in kept.items():  # A number that a sheet shows rounded is kept with all its digits.
            if any(issubclass(each, str) for each in set(map(type, cells)) - {str}):
                kept[name] = [getattr(cell, "exact", cell) for cell in cells]
        return CaseChunk(self._variables, states, errors, kept)

    def _columns_joined(self, block: Block) -> Ints | None:
        """Return the states of short arrays, unless a cell names none."""
        count, columns = len(block.numbers), [block.columns[at] for at in self._columns.values()]
        if not 0 < count <= _MOST_ROWS_JOINED or list in map(type, columns):
            return None
        states = np.full((count, len(columns)), UNKNOWN, np.int32)
        with suppress(UnknownNameError):
            for places, filled, cells, codes in filled_cells(columns):
                own = filled // count
                self._fill(states, filled - own * count, np.take(places, own), cells, codes)
            return states
        return None

    def _column_by_column(self, block: Block, errors: list[str | None]) -> Ints:
        states = np.empty((len(self._columns), len(errors)), np.int32)
        for out, (variable, column) in zip(states, self._columns.items(), strict=True):
            cells, codes = coded(block.columns[column])
            found, reasons = self._states_of(variable, cells)
            found.take(codes, out=out, mode="wrap")
            for row in np.flatnonzero(out == _NO_STATE).tolist() if reasons else ():
                errors[row] = (
                    errors[row] or f"{self._unit} {block.numbers[row]}: {reasons[codes[row]]} {_GAP_HINT}"
                )
                out[row] = UNKNOWN
        return states.T

    def _states_of(self, variable: int, cells: list[Any]) -> tuple[Ints, dict[int, UnknownNameError]]:
        """Return the state that each cell names, and by position why some name none."""
        spellings, states, reasons = self._spellings[variable], [], {}
        for position, cell in enumerate(cells):
            is_text = type(cell) is str
            if (state := spellings.get(cell) if is_text else None) is None:
                try:
                    state = state_in_cell(self._model, variable, cell, self._gaps)
                except UnknownNameError as error:
                    state, reasons[position] = _NO_STATE, error
                if is_text and state != _NO_STATE and len(spellings) < _MOST_SPELLINGS_KEPT:
                    spellings[cell] = state
            states.append(state)
        return np.array(states, np.int32), reasons


def _joined(chunks: list[CaseChunk]) -> CaseChunk:
    chunks = [each for each in chunks if each.errors] or chunks
    if len(chunks) == 1 and chunks[0].states.flags.c_contiguous:
        return chunks[0]
    first, errors = chunks[0], list(chain.from_iterable(each.errors for each in chunks))
    states = np.empty((len(errors), first.variables.size), np.int32)
    np.concatenate([each.states for each in chunks], out=states)
    kept = {name: list(chain.from_iterable(each.kept[name] for each in chunks)) for name in first.kept}
    return CaseChunk(first.variables, states, errors, kept)


def states_in_cells(
    model: FrozenModel,
    variables: Ints,
    kinds: np.ndarray,
    cells: list[Any],
    codes: np.ndarray,
    where: Callable[[int], str],
    gaps: Gaps = NO_GAPS,
) -> Ints:
    """Return the state that cells[codes[i]] names for variables[i]. `where` gives the place of i for an error.

    Each of the cells is read once for each of the `kinds` of variable, which are those of `Names.state_kinds`.
    """
    pairs = kinds * len(cells) + codes
    if pairs.max(initial=0) > 4 * pairs.size + _SMALL_INDEX:
        pairs = np.unique(pairs, return_inverse=True)[1]
    firsts = np.full(pairs.max(initial=0) + 1, pairs.size)
    np.minimum.at(firsts, pairs, np.arange(pairs.size))
    states, firsts = np.empty(firsts.size, np.int32), np.sort(firsts[firsts < pairs.size])
    found: list[int] = []
    try:
        for variable, code in zip(variables[firsts].tolist(), codes[firsts].tolist(), strict=True):
            found.append(state_in_cell(model, variable, cells[code], gaps))
    except UnknownNameError as error:
        raise UnknownNameError(f"{where(firsts[len(found)])}: {error}") from None
    states[pairs[firsts]] = found
    return states.take(pairs)


def state_in_cell(model: FrozenModel, variable: int, cell: Any, gaps: Gaps = NO_GAPS) -> int:
    """Return the index of the state that a table's cell names, or UNKNOWN if it is blank or marks a gap."""
    if cell in gaps:
        return UNKNOWN
    if type(cell) is str and cell.strip() and cell in (states := model.names.state_names(variable) or ()):
        return states.index(cell)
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
