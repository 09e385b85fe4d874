"""Answers to a table of cases: marginals, joints, best assignments, or the table with its blanks filled in."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product, repeat
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from raybp.arrays import Floats, Ints, starts_of
from raybp.model import Name
from raybp.model.names import is_blank
from raybp.results.base import Result, joint_claims
from raybp.results.scores import Score
from raybp.results.values import asked_id, asked_ids, common_size

if TYPE_CHECKING:
    import pandas

_CELLS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CaseTable(Result):
    """A row per case. One that could not be answered has its reason in `errors`, and a log total of -inf."""

    _ANSWER: ClassVar[str]  # The names that the answer and the log total are written under.
    _TOTAL: ClassVar[str] = "log_z"

    ids: Ints  # Of the variables asked about.
    table: np.ndarray
    known_totals: Floats  # Infinity where a case was answered without its log total.
    find_totals: tuple[Callable[[], Floats], ...] = ()  # These return the missing ones, in order.
    errors: list[str | None]
    kept: dict[Any, list[Any]]  # Columns carried through.
    # Of each variable that was both asked for and kept.
    scores: dict[Name, Score] = field(default_factory=dict)
    index: Any = None  # Of the DataFrame that held the cases.

    @classmethod
    def joined(cls, chunks: Sequence[Self]) -> Self:
        """Return the chunks of a stream as one result."""
        return replace(
            chunks[-1].after(*chunks[:-1]),
            table=np.concatenate([chunk.table for chunk in chunks]) if chunks[1:] else chunks[0].table,
            known_totals=np.concatenate([chunk.known_totals for chunk in chunks]),
            find_totals=tuple(chain.from_iterable(chunk.find_totals for chunk in chunks)),
            errors=list(chain.from_iterable(chunk.errors for chunk in chunks)),
            kept=_joined_columns([chunk.kept for chunk in chunks]),
        )

    def after(self, *earlier: Self) -> Self:
        """Return this chunk, with the claims and the scores of the earlier ones and itself together."""
        scores = {
            name: sum((each.scores[name] for each in earlier), own) for name, own in self.scores.items()
        }
        return replace(self, scores=scores, **joint_claims([*earlier, self]))

    def __len__(self) -> int:
        return len(self.errors)

    def __repr__(self) -> str:
        failed = len(self) - int(self.answered.sum())
        scores = "".join(f"; {name}: {score}" for name, score in self.scores.items())
        return (
            f"<{self._caption()}: {len(self):,} cases{f', {failed:,} not answered' * bool(failed)}{scores}>"
        )

    @property
    def answered(self) -> np.ndarray:
        return self.known_totals > -np.inf

    @cached_property
    def log_totals(self) -> Floats:
        if not self.find_totals:
            return self.known_totals
        totals = self.known_totals.copy()
        totals[totals == np.inf] = np.concatenate([find() for find in self.find_totals])
        return totals

    @property
    def variables(self) -> list[Name]:
        return list(map(self.model.names.variable, self.ids.tolist()))

    @property
    def columns(self) -> list[Any]:
        return [*self.kept, *self._labels(), self._TOTAL, "error"]

    @property
    def column_types(self) -> list[type]:
        return [*[str] * len(self.kept), *[float] * (self.table.shape[1] + 1), str]

    def by_column(self) -> list[Any]:
        """Return the cells of each of `columns`. Numbers are in arrays, with NaN for an unanswered case."""
        return [*self.kept.values(), *self._numbers(slice(None)).T, self.errors]

    def rows(self) -> Iterator[Sequence[Any]]:
        """An unanswered case has None for its numbers."""
        columns = self.by_column()
        step = _CELLS_AT_ONCE // len(columns) + 1
        for first in range(0, len(self), step):
            some = (cells[first : first + step] for cells in columns)
            plain = (
                np.where(c == c, c, np.array(None)).tolist() if isinstance(c, np.ndarray) else c for c in some
            )
            yield from map(list, zip(*plain, strict=True))

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        frame = pandas.concat(self._frames(), axis=1)
        frame.columns = pandas.Index(self.columns)
        return frame if self.index is None else frame.set_axis(self.index)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield each case as it is written in JSON."""
        return map(json.loads, self.json_records())

    def json_records(self) -> Iterator[str]:
        """Yield the JSON text of each case, by filling in a template."""
        keys, kept, width = (
            ("kept", self._ANSWER, self._TOTAL, "error"),
            _members(self.kept),
            self.table.shape[1] + 1,
        )
        answered = _members(keys, [kept, self._json_template(), "%s", "%s"])
        unanswered = _members(keys, [kept, "null" + "%.0s" * width, "null", "%s"])
        errors, step = {error: json.dumps(error) for error in set(self.errors)}, _CELLS_AT_ONCE // width + 1
        for rows in (slice(first, first + step) for first in range(0, len(self), step)):
            columns = [map(json.dumps, map(_for_json, cells[rows])) for cells in self.kept.values()]
            cells = zip(*columns, *self._json_texts(rows), map(errors.get, self.errors[rows]), strict=True)
            for is_answered, row in zip((self.log_totals[rows] > -np.inf).tolist(), cells, strict=True):
                yield (answered if is_answered else unanswered) % row

    def json_summary(self) -> dict[str, Any]:
        """Return the JSON fields that hold for all the cases, beside the claims."""
        return (
            {"scores": {str(name): each.to_dict() for name, each in self.scores.items()}}
            if self.scores
            else {}
        )

    def _labels(self) -> list[Any]:
        """Return a name for each column of `table`."""
        raise NotImplementedError

    def _json_template(self) -> str:
        raise NotImplementedError

    def _json_texts(self, rows: slice) -> list[Iterable[str]]:
        """Return the texts of each column of `table`, and of the log totals. They are read a row at a time."""
        from raybp.formats.tables.write import float_texts

        return [iter(float_texts(self._numbers(rows).ravel()))] * (self.table.shape[1] + 1)

    def _frames(self) -> list[Any]:
        import pandas

        numbers = pandas.DataFrame(self._numbers(slice(None)), copy=False)
        return [*map(pandas.Series, self.kept.values()), numbers, pandas.Series(self.errors)]

    def _numbers(self, rows: slice) -> Floats:
        numbers = np.column_stack([self.table[rows], self.log_totals[rows]])
        numbers[numbers[:, -1] == -np.inf] = np.nan
        return numbers

    def _fields(self) -> dict[str, Any]:
        return {"cases": list(self.records())} | self.json_summary()

    def _row_count(self) -> int:
        return len(self)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CasePosteriors(CaseTable):
    """Probabilities given each case."""

    @property
    def log_z(self) -> Floats:
        """That of a case whose answer did not need it is found when this is first read."""
        return self.log_totals


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchMarginals(CasePosteriors):
    """`ids` is sorted, and `table` is (cases, their states end to end). An unanswered case has zeros."""

    _ANSWER = "marginals"

    def probabilities(self, variables: Any) -> Floats:
        """Return an array with an axis of cases, the shape of `variables` (a name, names or ids), and states."""
        sizes = self.model.cardinalities[self.ids]
        places = np.searchsorted(self.ids, asked_ids(self.source, variables, self.ids))
        size = common_size(sizes[places])
        columns = starts_of(sizes)[places][..., None] + np.arange(size)
        if columns.size and (np.diff(columns.ravel()) == 1).all():  # A slice is copied several times faster.
            return self.table[:, columns.flat[0] : columns.flat[-1] + 1].copy().reshape(-1, *columns.shape)
        return self.table.take(columns, axis=1)

    def _labels(self) -> list[Any]:
        return list(chain.from_iterable(_settings(self)))

    def _json_template(self) -> str:
        return _members(self.variables, (_members(self.model.states(v)) for v in self.ids.tolist()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchJoint(CasePosteriors):
    """`ids` is in the order asked, and `table` is (cases, their joint states). An unanswered case has zeros."""

    _ANSWER = "table"

    def probabilities(self) -> Floats:
        """Return an array with an axis of cases, and then one per variable."""
        return self.table.reshape(-1, *self.model.cardinalities[self.ids].tolist())

    def json_summary(self) -> dict[str, Any]:
        pairs = zip(self.variables, self.ids.tolist(), strict=True)
        states = {str(name): list(map(str, self.model.states(v))) for name, v in pairs}
        return {"variables": list(states), "states": states} | super().json_summary()

    def _labels(self) -> list[Any]:
        return list(map(" & ".join, product(*_settings(self))))

    def _json_template(self) -> str:
        template = "%s"
        for size in self.model.cardinalities[self.ids[::-1]].tolist():
            template = "[" + ", ".join([template] * size) + "]"
        return template


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchAssignments(CaseTable):
    """`ids` is in the order asked, and `table` has each case's state of each. An unanswered case has -1.

    result[variable] is its states by name, with None for an unanswered case.
    """

    _ANSWER, _TOTAL = "assignment", "log_score"

    @property
    def log_score(self) -> Floats:
        return self.log_totals

    @property
    def optimal(self) -> bool:
        """Whether each assignment is proven to be the best for its case."""
        return self.exact

    def __getitem__(self, variable: Name) -> np.ndarray:
        return self._named(int(self._places(variable, asked_id)))

    def states(self, variables: Any) -> np.ndarray:
        """Return state indexes, with an axis of cases and then the shape of `variables`."""
        return self.table[:, self._places(variables)]

    @property
    def columns(self) -> list[Any]:
        """A variable's own name goes to its prediction, and any other column of that name says what it is."""
        names, scored = set(map(str, self.variables)), set(map(str, self.scores))
        marks = dict.fromkeys(names, " (given)") | dict.fromkeys(scored, " (true)")
        kept = [f"{name}{marks[str(name)]}" if str(name) in marks else name for name in self.kept]
        taken = names | set(map(str, kept))
        return [
            *kept,
            *self.variables,
            *(name + " (raybp)" * (name in taken) for name in (self._TOTAL, "error")),
        ]

    @property
    def column_types(self) -> list[type]:
        states = (str if self.model.names.state_names(v) else int for v in self.ids.tolist())
        return [*[str] * len(self.kept), *states, float, str]

    def by_column(self) -> list[Any]:
        states = (self._named(place).tolist() for place in range(self.ids.size))
        return [*self.kept.values(), *states, np.where(self.answered, self.log_totals, np.nan), self.errors]

    def _places(self, variables: Any, find: Callable[..., Any] = asked_ids) -> np.ndarray:
        order = np.argsort(self.ids)
        return order[np.searchsorted(self.ids[order], find(self.source, variables, self.ids[order]))]

    def _named(self, place: int) -> np.ndarray:
        return np.array([*self.model.states(self.ids.item(place)), None], object)[self.table[:, place]]

    def _json_template(self) -> str:
        return _members(self.variables)

    def _json_texts(self, rows: slice) -> list[Iterable[str]]:
        from raybp.formats.tables.write import float_texts

        texts = (
            np.array([json.dumps(str(s)) for s in self.model.states(v)], object) for v in self.ids.tolist()
        )
        states = [own[column].tolist() for own, column in zip(texts, self.table[rows].T, strict=True)]
        return [*states, float_texts(self.log_totals[rows])]

    def _frames(self) -> list[Any]:
        import pandas

        return list(map(pandas.Series, self.by_column()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FilledTable(BatchAssignments):
    """Has the columns of the table of cases, in their order. A case that was not answered is left as it was.

    Variables that were asked for, but that the table lacks, follow.
    """

    cells: dict[Any, list[Any]]  # As they were read.
    variable_of: dict[Any, int]  # Of the columns that are variables.

    @classmethod
    def joined(cls, chunks: Sequence[Self]) -> Self:
        return replace(super().joined(chunks), cells=_joined_columns([chunk.cells for chunk in chunks]))

    @property
    def columns(self) -> list[Any]:
        return [name for name, _ in self._layout()]

    @property
    def column_types(self) -> list[type]:
        return [str] * len(self._layout())

    def by_column(self) -> list[Any]:
        columns, unanswered = [], np.flatnonzero(~self.answered).tolist()
        for name, place in self._layout():
            columns.append(cells := self.cells[name] if place is None else self._named(place).tolist())
            for case in unanswered if name in self.cells else ():
                cells[case] = self.cells[name][case]
        return columns

    def _layout(self) -> list[tuple[Any, int | None]]:
        """Return the name of each column, and the place among `ids` of one that is filled."""
        places: dict[int | None, int] = {variable: place for place, variable in enumerate(self.ids.tolist())}
        own = [(name, places.pop(self.variable_of.get(name), None)) for name in self.cells]
        names = self.variables
        return own + [(names[place], place) for place in places.values()]


def _settings(result: CaseTable) -> list[list[str]]:
    """Return VAR=STATE for each state of each variable."""
    pairs = zip(result.variables, result.ids.tolist(), strict=True)
    return [[f"{name}={state}" for state in result.model.states(v)] for name, v in pairs]


def _joined_columns(chunks: list[dict[Any, list[Any]]]) -> dict[Any, list[Any]]:
    return {name: list(chain.from_iterable(each[name] for each in chunks)) for name in chunks[0]}


def _members(names: Iterable[Any], values: Iterable[str] = repeat("%s")) -> str:
    keys = (json.dumps(str(name)).replace("%", "%%") for name in names)
    return "{" + ", ".join(f"{key}: {value}" for key, value in zip(keys, values, strict=False)) + "}"


def _for_json(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if is_blank(cell) and not isinstance(cell, str):
        return None
    return (
        cell
        if isinstance(cell, str | int) or (isinstance(cell, float) and math.isfinite(cell))
        else str(cell)
    )
