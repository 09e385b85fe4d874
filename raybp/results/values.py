"""The numbers in marginals or an assignment, held in this process. `stored` has those that stay in files."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.allocation import aligned
from raybp.arrays import Floats, Ints, as_index, find_sorted, take_rows
from raybp.errors import InputError, UnknownNameError
from raybp.model import FrozenModel, Name
from raybp.request.source import Source

if TYPE_CHECKING:
    from raybp.files.staging import StagedWrite
    from raybp.store.result_files import ResultFiles, ResultPart


class Distribution(dict[Name, float]):
    """A dict from state to probability, which names the nearest state when asked for one it lacks."""

    __slots__ = ("_model", "_variable")

    _model: FrozenModel
    _variable: int

    def __missing__(self, state: object) -> float:
        return list(self.values())[self._model.state_of(self._variable, state)]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def distribution_of(model: FrozenModel, variable: int, probabilities: Floats, at: int = 0) -> Distribution:
    """The variable's probabilities start `at` this entry."""
    made = Distribution()
    made._model, made._variable = model, variable
    for state in model.names.state_names(variable) or range(model.cardinalities.item(variable)):
        made[state], at = probabilities.item(at), at + 1
    return made


def asked_ids(source: Source, variables: Any, among: Ints | None) -> np.ndarray:
    """Return ids in the shape of `variables`. They must be `among` the sorted ids that a result holds."""
    ids = source.find(variables).ids
    if among is None or ids.tobytes() == among.tobytes():
        return ids
    for missing in np.delete(ids, find_sorted(among, ids.ravel())[0])[:1]:
        _, model, (row,) = source.at(np.array([missing]))
        raise UnknownNameError(f"The query did not ask about {model.names.variable(row)!r}.")
    return ids


def asked_id(source: Source, variable: Any, among: Ints | None) -> int:
    """As `asked_ids`, for one variable."""
    name, ids = source.last_named
    if name is variable and ids is among:
        return ids.item()
    found = source.id_of(variable)
    if among is None or (among.size == 1 and among.item() == found):
        return found
    return asked_ids(source, variable, among).item()


def common_size(sizes: np.ndarray) -> int:
    """Return the one number of states that some variables have."""
    if sizes.size and sizes.min() != sizes.max():
        raise InputError("These variables differ in their numbers of states. Ask for each kind apart.")
    return int(sizes.max(initial=0))


def _taken(array: np.ndarray, ids: np.ndarray) -> np.ndarray:
    index = as_index(ids)
    return array.take(ids, axis=0) if index is ids else array[index].copy()


class Values:
    """`array` has a probability for every state of the model, end to end, or a state for every variable.

    ids: those of the variables asked about, sorted. None: all.
    """

    is_in_memory = True

    def __init__(self, source: Source, ids: Ints | None, array: np.ndarray) -> None:
        self.source, self.ids, self._array = source, ids, array
        self.files: ResultFiles | None = None

    def __len__(self) -> int:
        return self.source.variable_count if self.ids is None else self.ids.size

    @property
    def array(self) -> np.ndarray:
        return self._array

    def state_count(self) -> int:
        return int(self.source.model.cardinalities[slice(None) if self.ids is None else self.ids].sum())

    def distributions(self) -> Iterator[tuple[Name, Mapping[Name, float]]]:
        return ((self.source.name(variable), self._distribution(variable)) for variable in self._ids())

    def distribution(self, variable: Name) -> Distribution:
        return self._distribution(asked_id(self.source, variable, self.ids))

    def label_of(self, variable: Name) -> Any:
        """Return a variable's name as the result's files have it."""
        name = self.source.name(asked_id(self.source, variable, self.ids))
        return name if isinstance(self.files and self.files.pieces[0].low, int) else str(name)

    def probabilities(self, variables: Any) -> Floats:
        if type(variables) is str:
            return self._row(asked_id(self.source, variables, self.ids)).copy()
        model, ids = self.source.model, asked_ids(self.source, variables, self.ids)
        if ids.size == 1:
            return self._row(ids.item()).reshape(*ids.shape, -1).copy()
        size = common_size(model.cardinalities[index := as_index(ids)])
        if index is not ids:
            first = model.cardinalities[: index.start].sum(dtype=np.int64)
            (copy,) = aligned(np.float64, size * ids.size)
            copy[:] = self._array[first : first + copy.size]
            return copy.reshape(-1, size)
        if self._array.size == size * model.variable_count and (model.cardinalities == size).all():
            return self._array.reshape(-1, size).take(ids, axis=0)
        return self._array[model.state_starts[ids][..., None] + np.arange(size)]

    def chosen(self) -> Iterator[tuple[Name, Name]]:
        model, name = self.source.model, self.source.name
        return ((name(variable), model.states(variable)[self._array[variable]]) for variable in self._ids())

    def assignment(self) -> Mapping[Name, Name]:
        return dict(self.chosen())

    def states(self, variables: Any) -> np.ndarray:
        return _taken(self._array, asked_ids(self.source, variables, self.ids))

    def commit(self, staged: "StagedWrite", summary: dict[str, Any], kept: Any) -> None:
        """Make the staged write a result folder that holds these values."""
        from raybp.store.result_files import ResultFiles

        self.files = ResultFiles(staged, self._pieces(staged), summary, kept)

    def _pieces(self, staged: "StagedWrite") -> list["ResultPart"]:
        from raybp.store.parts import variables_table
        from raybp.store.result_files import encode_piece

        store, model, ids, values = self.source.store, self.source.model, self.ids, self._array
        variables = store.all_variables() if store else variables_table(model)
        if ids is not None:
            variables = variables.take(ids)
            are_states = values.dtype.kind == "i"
            values = values[ids] if are_states else take_rows(model.state_starts, values, ids)[1]
        piece, content = encode_piece(variables, values, store.manifest if store else None)
        return [piece.written_to(staged, content)]

    def _ids(self) -> Sequence[int]:
        return range(self.source.variable_count) if self.ids is None else self.ids.tolist()

    def _distribution(self, variable: int) -> Distribution:
        model = self.source.model
        return distribution_of(model, variable, self._array, model.state_starts.item(variable))

    def _row(self, variable: int) -> Floats:
        starts = self.source.model.state_starts
        return self._array[starts.item(variable) : starts.item(variable + 1)]
