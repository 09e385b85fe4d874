"""Reads the cases to fit to, once, and keeps them for each iteration in bounded memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from numbers import Integral
from typing import IO, Any, cast

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLOATS, NO_IDS, Flags, Floats, Ints
from raybp.errors import InputError, RunError, UnknownNameError
from raybp.files.paths import local_path
from raybp.formats.cases import CaseReader, open_cases
from raybp.limits import LEEWAY, current_limits
from raybp.methods.base import Cases
from raybp.model import FrozenModel
from raybp.model.names import is_blank, name_text

MAX_WEIGHT = 1e100


@dataclass
class Notes:
    """What to tell the user. Those in `doubts` are also raised as warnings."""

    texts: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        self.texts.append(text)

    def warn(self, text: str) -> None:
        if text not in self.doubts:
            self.add(text)
            self.doubts.append(text)


class CaseTable:
    """The cases, and how to read them. `weights` is None, a column's name, or a number for each case."""

    def __init__(self, cases: Any, weights: Any, missing: Any, encoding: str | None) -> None:
        self._cases = list(cases) if isinstance(cases, Iterator) else cases
        self.missing, self.encoding, self.is_file = missing, encoding, isinstance(cases, str | os.PathLike)
        self._keep = [weights] if isinstance(weights, str | Integral) else []
        self._weights = None
        if weights is not None and not self._keep:
            if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
                raise InputError(
                    f"weights must be a column's name, or a number for each case, not {weights!r:.80}."
                )
            if (
                hasattr(weights, "iloc")
                and hasattr(cases, "iloc")
                and not cases.index.equals(cast(Any, weights).index)
            ):
                raise InputError(
                    "The weights and the cases have different indexes. Align them, or give an array."
                )
            self._weights = _checked_weights(weights if hasattr(weights, "shape") else list(weights), 0, "")

    def open(self, model: FrozenModel) -> AbstractContextManager[CaseReader]:
        for name in self._keep:
            if model.names.find_loosely(name) is not None:
                raise InputError(f"The column {name!r} cannot be both the weights and a variable.")
        return open_cases(
            model, self._cases, self._keep, None, self.encoding, self.missing, skips_others=True
        )

    def check_repeatable(self) -> None:
        path = local_path(self._cases) if isinstance(self._cases, str | os.PathLike) else None
        if path and os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise InputError(
                f"{path} can be read only once, but the states must be found in it first. "
                "Save the cases to a file, or give a structure that has the states."
            )

    def weighted_chunks(self, reader: CaseReader) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yield the variables, the states of some cases, and their weights."""
        done, given = 0, self._weights
        for chunk in reader.chunks(min(tuning.CASES_PER_CHUNK, _rows_per_chunk(reader.width))):
            check_time()
            if any(chunk.errors):
                raise UnknownNameError(reader.where + next(filter(None, chunk.errors)))
            count = len(chunk.errors)
            if self._keep:
                cells = chunk.kept[self._keep[0]]
                for row in np.flatnonzero(chunk.states.max(axis=1, initial=-1) < 0).tolist():
                    cells[row] = 0 if is_blank(cells[row]) else cells[row]  # Spreadsheets save empty rows.
                weights = _checked_weights(cells, done, reader.where)
            else:
                weights = np.ones(count) if given is None else given[done : done + count]
            if weights.size < count:
                raise InputError(f"There are {done + weights.size:,} weights, but more cases.")
            done += count
            yield chunk.variables, chunk.states, weights
        if given is not None and given.size > done:
            raise InputError(f"There are {given.size:,} weights, but {done:,} cases.")


def check_time() -> None:
    if current_limits().seconds_left() < -LEEWAY:
        raise RunError("The time limit passed before all cases were read.")


def _rows_per_chunk(width: int) -> int:
    return tuning.CELLS_PER_CHUNK // (width + 16) + 1


def _checked_weights(cells: Any, first: int, where: str) -> Floats:
    try:
        weights = np.array(cells, np.float64)
    except (TypeError, ValueError):
        import pandas as pd
        import pyarrow as pa

        from raybp.formats.tables.columns import decimal_points

        texts = decimal_points(pa.array([name_text(cell).strip() for cell in cells], pa.string()), None)
        weights = pd.to_numeric(texts.to_pandas(), errors="coerce").to_numpy(np.float64)
    if weights.ndim != 1:
        raise InputError(f"weights needs one number for each case, not the shape {weights.shape}.")
    for case in np.flatnonzero(~((weights >= 0) & (weights <= MAX_WEIGHT)))[:1].tolist():
        raise InputError(
            f"{where}Case {first + case + 1:,} has the weight {name_text(list(cells)[case])!r:.80}, "
            f"but needs a number from 0 to {MAX_WEIGHT:g}."
        )
    return weights


class KeptCases:
    """The cases, ready for EM on a model of tables.

    A case that gives every variable adds the same to the counts in each iteration, so only the total of those is
    kept. The others are kept as small integers, in memory at first and then in a temporary file. Equal cases that
    arrive close together become one, and cases with the same blanks are neighbours, which lets them share a tree.
    """

    def __init__(self, model: FrozenModel, table: CaseTable, scratch: IO[bytes]) -> None:
        self._model, self._file, self._sizes = model, scratch, list[int]()
        self._type = np.min_scalar_type(-int(model.cardinalities.max()))
        self.complete_counts, self.weight = np.zeros(model.value_places[1]), 0.0
        # Which variables have a column, and which of them have any value.
        self.has_column, self.has_value = (np.zeros(model.variable_count, np.bool_) for _ in range(2))
        with table.open(model) as reader:
            self.where, self.skipped = reader.where, reader.skipped
            chunks = table.weighted_chunks(reader)
            self._read(_without_empty_end(chunks) if table.is_file else chunks)
        if not self.weight:
            raise InputError(f"{self.where}There are no cases to fit to, or all have the weight 0.")

    @property
    def incomplete(self) -> int:
        return sum(self._sizes)

    def __iter__(self) -> Iterator[Cases]:
        """Yield the incomplete cases, a chunk at a time."""
        self._file.seek(0)
        for size in self._sizes:
            weights = np.frombuffer(self._file.read(8 * size))
            states = np.frombuffer(
                self._file.read(size * self._variables.size * self._type.itemsize), self._type
            )
            states = states.reshape(size, self._variables.size).astype(np.int32)
            yield Cases(self._variables, states, NO_IDS, np.empty((size, 0)), weights)

    def _read(self, chunks: Iterator[tuple[Ints, Ints, Floats]]) -> None:
        sizes, held, held_weights = self._model.cardinalities, list[np.ndarray](), [NO_FLOATS]
        for variables, states, weights in chunks:
            if not weights.all():
                states, weights = states[weights > 0], weights[weights > 0]
            self.weight += float(weights.sum())
            self.has_column[variables] = True
            self.has_value[variables] |= states.max(axis=0, initial=-1) >= 0
            if not (varies := sizes[variables] > 1).all():
                variables, states = variables[varies], states[:, varies]
            self._variables, most = variables, _rows_per_chunk(variables.size)
            complete: Flags = (states.min(axis=1, initial=0) >= 0) & (variables.size == (sizes > 1).sum())
            if complete.any():
                self._count(states[complete], weights[complete])
            held.append(states[~complete].astype(self._type))
            held_weights.append(weights[~complete])
            if sum(map(len, held)) >= most:
                rows, totals = _distinct(held, held_weights)
                held, held_weights = [rows], [totals]
                if 2 * len(rows) >= most:
                    self._write(held.pop(), held_weights.pop())
        if sum(map(len, held)):
            self._write(*_distinct(held, held_weights))

    def _count(self, states: Ints, weights: Floats) -> None:
        model = self._model
        columns = np.zeros((model.variable_count, len(states)), np.int32)
        columns[self._variables] = states.T
        for group in model.groups:
            entries = columns[group.scopes[:, 0]]
            for size, variables in zip(group.shape[1:], group.scopes.T[1:], strict=True):
                entries *= size
                entries += columns[variables]
            entries = entries + model.value_places[0][group.ids, None]
            np.add.at(self.complete_counts, entries.ravel(), np.tile(weights, len(group)))

    def _write(self, states: np.ndarray, weights: Floats) -> None:
        try:
            self._file.write(weights.tobytes())
            self._file.write(states.tobytes())
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"The cases could not be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        self._sizes.append(len(states))


def _without_empty_end(chunks: Iterator[tuple[Ints, Ints, Floats]]) -> Iterator[tuple[Ints, Ints, Floats]]:
    """Leave out the empty rows that spreadsheets save below a table. They say nothing, and would slow EM down."""
    waiting, has_begun = 0.0, False  # The weight of the empty rows since the last value.
    for variables, states, weights in chunks:
        end = int(np.flatnonzero(states.max(axis=1, initial=-1) >= 0).max(initial=-1)) + 1
        has_begun |= end > 0
        if end and waiting:
            yield variables, np.full_like(states[:1], -1), np.array([waiting])
            waiting = 0.0
        end = end if has_begun else len(states)
        waiting += float(weights[end:].sum())
        yield variables, states[:end], weights[:end]


def _distinct(chunks: list[np.ndarray], weights: list[Floats]) -> tuple[np.ndarray, Floats]:
    """Return the distinct rows, sorted by which cells are blank, and the total weight of each."""
    states = np.ascontiguousarray(np.concatenate(chunks))
    blanks = np.packbits(states < 0, axis=1)
    keys = np.hstack([blanks, states.view(np.uint8), np.zeros((len(states), 1), np.uint8)])
    _, firsts, rows = np.unique(
        keys.view(f"V{keys.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    return states[firsts], np.asarray(np.bincount(rows, np.concatenate(weights)), np.float64)
