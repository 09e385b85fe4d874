"""Where a model lives: whole in this process, or in a store whose parts only the workers read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raybp.arrays import NO_IDS, Flags, Ints, distinct
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.model import FrozenModel, Name
from raybp.model.base import MAX_ARITY, as_name_list
from raybp.model.copies import copy_ids
from raybp.model.fingerprints import digest
from raybp.model.query import Query

if TYPE_CHECKING:
    from raybp.store.model import StoredModel

# One name, several, or a numpy array of ids.
Variables = Name | Iterable[Name] | np.ndarray

_FEW_IDS = 50  # Python sorts so many in less time than numpy takes to start.


class Lookup(NamedTuple):
    """Some variables: their ids for inference, and their `rows` in a `model` that has their names and states."""

    ids: Ints
    model: FrozenModel
    rows: Ints


class Source(ABC):
    in_parts: bool  # Whether it is too large for one process.
    store: "StoredModel | None"
    model: FrozenModel  # In the model's own order. In parts it has no factors, and is read on first use.
    variable_count: int
    factor_count: int
    structure: Hashable  # Equal for sources that differ only in the numbers of their tables.
    # The last variable that was asked about alone, and its id. Repeated queries mostly ask about the same one.
    last_named: tuple[str | None, Ints] = None, NO_IDS

    @abstractmethod
    def find(self, variables: Any) -> Lookup:
        """Look up a name, nested lists of names or a numpy array of ids, and keep their shape."""

    @abstractmethod
    def find_cells(self, texts: list[str], where: Callable[[int], str]) -> Lookup:
        """Look up a table's cells. One match that ignores case and spaces will do.

        where: gives the place of a position among the texts, for an error.
        """

    @abstractmethod
    def knows(self, variables: np.ndarray, loosely: bool = False) -> Flags:
        """Flag those of a row of names or ids that `find` would find, or `loosely`, `find_cells`."""

    @abstractmethod
    def ids_of_labels(self, labels: Any) -> Ints:
        """Return the id for inference of each name in an Arrow array, or -1."""

    @abstractmethod
    def at(self, ids: Ints) -> Lookup:
        """Look up variables by their ids for inference."""

    @abstractmethod
    def in_memory(self, purpose: str) -> FrozenModel:
        """Return the whole model, or refuse the `purpose` because it is too large."""

    @abstractmethod
    def fingerprints(self, query: Query) -> tuple[str, str]:
        """Return what identifies the model, and a query on it, in a checkpoint."""

    def id_of(self, variable: Any) -> int:
        """Return the id for inference of one variable."""
        ids = self.find(variable).ids
        if ids.ndim:
            raise InputError(f"Name one variable at a time here, not {variable!r:.80}.")
        return ids.item()

    def positions(self, ids: Ints) -> Ints:
        """Return where variables stand in the model's own order, given their ids for inference."""
        return ids

    def name(self, position: int) -> Name:
        """Return a variable's name, which is an integer if all of a store's ids are."""
        name = self.model.names.variable(position)
        return int(name) if self.has_integer_ids else name

    @cached_property
    def has_integer_ids(self) -> bool:
        return self.store is not None and self.store.manifest.labels == "integer"

    @cached_property
    def is_typed(self) -> bool:
        """Whether its variables are named TYPE:ID."""
        return bool(self.store and self.store.manifest.schema and self.store.manifest.schema.is_typed)

    @property
    def numbering(self) -> str | None:
        """The same for two sources in which a variable has the same id for inference, as after an update."""
        return (
            f"{self.store.manifest.lineage} {'numbers' if self.in_parts else 'positions'}"
            if self.store
            else None
        )

    def sorted_ids(self, variables: Any) -> Ints | None:
        if variables is None:
            return None
        if type(variables) is str:
            if (last := self.last_named)[0] != variables:
                last = self.last_named = variables, np.array([self.id_of(variables)], np.int32)
                last[1].flags.writeable = False
            return last[1]
        ids = self.find(variables).ids.ravel()
        return distinct([ids]) if ids.size > _FEW_IDS else np.array(sorted(set(ids.tolist())), np.int32)

    def joint_ids(self, variables: Any) -> Ints:
        ids = self.find(variables).ids.ravel()
        if not 0 < ids.size <= MAX_ARITY or len(set(ids.tolist())) < ids.size:
            raise InputError(f"A joint needs from 1 to {MAX_ARITY} variables, each named once.")
        return ids

    def factor_ids(self, factors: Any) -> dict[Name, int]:
        """Return ids by name: the child's in a belief network. One whose name is missing or shared goes by its id."""
        model = self.model
        if model.table_of is not None:
            _, model, rows = (
                Lookup(_every(model), model, _every(model)) if factors is None else self.find(factors)
            )
            assert model.table_of is not None
            return {model.names.variable(row): int(model.table_of[row]) for row in rows.ravel().tolist()}
        named: dict[Name, int] = {}
        for factor, name in model.factor_names.items():
            named[name] = -1 if name in named else factor
        names = {factor: name for name, factor in named.items() if factor >= 0}
        if factors is None:
            return {names.get(factor, factor): factor for factor in range(self.factor_count)}
        found = {}
        for wanted in as_name_list(factors):
            text = str(wanted)
            found[wanted] = named.get(text, int(text) if text.isdecimal() and len(text) < 19 else -1)
            if not 0 <= found[wanted] < self.factor_count:
                numbered = f"They are numbered 0 to {self.factor_count - 1}."
                hint = suggest(wanted, names.values()) if names else numbered
                raise UnknownNameError(f"There is no single factor {wanted!r}. {hint}")
        return found


def _every(model: FrozenModel) -> Ints:
    return np.arange(model.variable_count, dtype=np.int32)


class MemorySource(Source):
    """A model in this process, which may be the copy of a small `store`."""

    def __init__(self, model: FrozenModel, store: "StoredModel | None" = None) -> None:
        self.model, self.store, self.structure, self.in_parts = model, store, model, False
        self.variable_count, self.factor_count = model.variable_count, model.factor_count

    def find(self, variables: Any) -> Lookup:
        if isinstance(variables, np.ndarray) and variables.dtype.kind in "iu" and not self.has_integer_ids:
            if (copy := copy_ids(variables.reshape(-1), self.variable_count)[0]) is None:
                raise UnknownNameError(
                    f"An array of variables needs integer ids from 0 to {self.variable_count - 1}."
                )
            return self.at(copy.reshape(variables.shape))
        found = self.model.names.ids_of(variables)
        try:
            ids = np.array(found, np.int32)
        except ValueError:
            raise InputError("These lists of variables differ in length.") from None
        return Lookup(ids, self.model, ids)

    def id_of(self, variable: Any) -> int:
        return self.model.names.id_of(variable) if type(variable) is str else super().id_of(variable)

    def find_cells(self, texts: list[str], where: Callable[[int], str]) -> Lookup:
        return self.at(np.array(self.model.names.ids_of_cells(texts, where), np.int32))

    def knows(self, variables: np.ndarray, loosely: bool = False) -> Flags:
        if variables.dtype.kind in "iu" and not self.has_integer_ids:
            return (variables >= 0) & (variables < self.variable_count)
        find = self.model.names.find_loosely if loosely else self.model.names.find
        return np.array([find(name) is not None for name in variables.tolist()], np.bool_)

    def ids_of_labels(self, labels: Any) -> Ints:
        found = map(self.model.names.find, labels.to_pylist())
        return np.array([-1 if each is None else each for each in found], np.int32)

    def at(self, ids: Ints) -> Lookup:
        return Lookup(ids, self.model, ids)

    def in_memory(self, purpose: str) -> FrozenModel:
        return self.model

    def fingerprints(self, query: Query) -> tuple[str, str]:
        return self._fingerprint, digest(["Query", query.identity])

    @cached_property
    def _fingerprint(self) -> str:
        """Names play no part: they change no message."""
        return digest(self.model.cardinalities, self.model.groups)

    def differs_only_in_numbers(self, other: Source) -> bool:
        """Whether plans and shards made for the other source can serve this one."""

        def outline(model: FrozenModel) -> str:
            groups = [(g.ids, g.scopes, g.values.shape, g.kind) for g in model.groups]
            return digest(model.cardinalities, model.table_of, groups)

        return not other.in_parts and outline(self.model) == outline(other.model)
