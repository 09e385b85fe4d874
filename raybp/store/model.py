"""A model that stays in its store until something asks for a part of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.display import size_text
from raybp.errors import (
    MOST_NAMES_COMPARED,
    InputError,
    TooLargeError,
    UnknownNameError,
    suggest,
)
from raybp.files.folder import Folder
from raybp.files.paths import AnyPath
from raybp.model import BayesianNetwork, FactorGroup, FrozenModel, Model, Name
from raybp.model.names import ZERO_FRACTION, Names, name_text
from raybp.quantities import free_memory
from raybp.store.labels import as_labels, as_name_array, candidates, labels_of, node_types, numbers, states_of
from raybp.store.manifest import KINDS, read_manifest
from raybp.store.parts import StoredGroup, check_shapes, decode_factors, decode_variables, join_series
from raybp.store.recent import RecentTables
from raybp.store.schema import Schema

# A store up to this size is answered from memory, so that every method and query is open to it.
SMALL_NODES, SMALL_BYTES = 500_000, 256 * 2**20
_BYTES_PER_NAME, _COPIES_WHILE_READING = 250, 3


def is_small(nodes: int, size: int) -> bool:
    return nodes <= SMALL_NODES and size <= SMALL_BYTES


class StoredModel:
    """What `raybp.load` returns for a NAME.raybp store. Give it to an Engine, or `read()` it into memory."""

    temporary: Folder | None = None  # If it lies in one, which lasts as long as this does.
    _known: tuple[str, Any, Any] | None = None  # What `knows` has just found, which is looked up next.

    def __init__(self, location: AnyPath) -> None:
        self.folder = Folder(location)
        self.manifest = read_manifest(self.folder)
        self._recent = RecentTables()

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "manifest": self.manifest, "_recent": self._recent}

    def __repr__(self) -> str:
        size = f"{self.variable_count:,} variables, {self.factor_count:,} factors, {self.part_count:,} parts"
        return f"<Stored {self.kind} at {self.folder.shown}: {size}>"

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def kind(self) -> str:
        return self.manifest.kind

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def variable_count(self) -> int:
        return self.manifest.totals.variables

    @property
    def factor_count(self) -> int:
        return self.manifest.totals.factors

    @property
    def part_count(self) -> int:
        return len(self.manifest.parts)

    @property
    def is_small(self) -> bool:
        """Whether an engine answers from a copy in memory."""
        return is_small(max(self.variable_count, self.factor_count), self._factor_bytes)

    @property
    def _factor_bytes(self) -> int:
        """Weighted edges take less in their files than as tables."""
        stored = sum(file.size for part in self.manifest.parts for file in part.files[1:])
        return max(stored, 8 * self.manifest.totals.table_values)

    @property
    def variables(self) -> Sequence[Name]:
        """The variables' names, in the model's order. This reads them all."""
        if self.manifest.labels == "position":
            return range(self.variable_count)
        names = self.all_variables()["name"].to_pylist()
        return [position if name is None else name for position, name in enumerate(names)]

    def states(self, variable: Name) -> list[Name]:
        """Return the names of a variable's states."""
        row = self.find([variable])
        return list(states_of(row, 0, self.manifest.state_lists) or range(row["cardinality"][0].as_py()))

    def schema_for(self, otherwise: str) -> Schema:
        """Return what an imported graph's nodes and edges mean. `otherwise` is what follows for any other store."""
        if self.manifest.schema is None:
            raise InputError(
                f"{self.folder.shown} does not say what its edges mean, so {otherwise}. That needs a store "
                "of version 2 from import_graph or import_edges. Import it again."
            )
        return self.manifest.schema

    def update(
        self,
        edges: Any = None,
        priors: Any = None,
        couplings: Any = None,
        *,
        encoding: str | None = None,
        cluster: Any = None,
    ) -> "StoredModel":
        """Change an imported graph in place, all or nothing, and return it with a `report`.

        edges: {edge type: table} to append. priors: {node type: table}, which replace those of the nodes listed.
        couplings: {edge type: coupling}, or {edge type: {value: coupling}} if the type has `by`.
        Where there is only one type, give the table itself.
        """
        from raybp.store.edges.importing import update

        return update(self.folder.given, edges, priors, couplings, encoding, cluster)

    def read(self) -> Model:
        """Return the whole model in memory, as the BayesianNetwork, MarkovNetwork or FactorGraph that it is."""
        manifest = self.manifest
        needed = _COPIES_WHILE_READING * (
            self._factor_bytes + sum(part.variables.size for part in manifest.parts)
        )
        needed += self.variable_count * (20 if manifest.labels == "position" else _BYTES_PER_NAME)
        if needed > free_memory():
            raise TooLargeError(
                f"Reading all of {self.folder.shown} needs about {size_text(needed)}, but "
                f"{size_text(free_memory())} is free. Give the stored model to an engine on a cluster."
            )
        variables, factor_names = self.all_variables(), dict[int, str]()
        sizes, positions = numbers(variables["cardinality"]), np.empty(self.variable_count, np.int32)
        positions[numbers(variables["number"])] = np.arange(self.variable_count)
        groups = [replace(group, scopes=positions[group.scopes]) for group in self._runs(factor_names)]
        groups.sort(key=lambda group: group.ids[0])
        check_shapes(self.folder, groups, sizes)
        model = KINDS[self.kind].from_groups(
            self.name, self._names_of(variables), sizes, groups, factor_names
        )
        if isinstance(model, BayesianNetwork) and not manifest.tied:
            model.untie()
        return model

    def in_memory(self, purpose: str) -> Model:
        """Return the shared copy of a small store. `purpose` is what a large one cannot be used for."""
        if not self.is_small:
            raise TooLargeError(
                f"{purpose} needs the whole model in one process, but {self.folder.shown} has "
                f"{self.factor_count:,} factors and is answered part by part: marginals, factor beliefs, log Z "
                "and the most probable assignment, approximately. If it fits in memory, use raybp.load(path).read()."
            )
        return self._copy

    def freeze(self) -> FrozenModel:
        return self.in_memory("This").freeze()

    def variables_of(self, part: int) -> Any:
        """Return a part's variables: their number, position, label and cardinality, and any states and table."""
        return self._recent.get(part, self._read_variables)

    def _read_variables(self, part: int) -> Any:
        content = self.folder.read_checked(self.manifest.parts[part].variables)
        return decode_variables(self.folder, self.manifest, part, content)

    def factors_of(self, part: int) -> tuple[list[StoredGroup], dict[int, str]]:
        contents = list(map(self.folder.read_checked, self.manifest.parts[part].files[1:]))
        return decode_factors(self.folder, self.manifest, part, contents)

    def is_in_reach(self) -> bool:
        """Whether this process can see the store's files."""
        return self.folder.reaches(self.manifest.files[0].name)

    def all_variables(self) -> Any:
        return pa.concat_tables(map(self.variables_of, range(self.part_count))).sort_by("position")

    def as_array(self, variables: Any) -> np.ndarray:
        def is_name(text: str) -> bool:
            return self.manifest.labels == "text" and not self.rows_with("label", pa.array([text]))[1].size

        return as_name_array(variables, is_name)

    def keys(self, variables: np.ndarray) -> tuple[str, Any]:
        """Return the column that these variables are known by, and their values in it.

        Integers are positions, unless the model's own ids are integers.
        """
        if variables.dtype.kind in "iu" and self.manifest.labels == "text":
            return "position", labels_of(variables, "position")
        return "label", labels_of(variables, self.manifest.labels)

    def knows(self, variables: np.ndarray, loosely: bool) -> np.ndarray:
        """Flag those that `find` would find, or `loosely`, those that `find_cells` would."""
        known = np.ones(variables.size, np.bool_)
        column, keys = self.keys(variables)
        rows, missing = self.rows_with(column, keys)
        self._known = column, keys.take(np.delete(np.arange(len(keys)), missing)), rows
        known[missing] = self._near(variables[missing].tolist())[1] if loosely and missing.size else False
        return known

    def find(self, variables: Any) -> Any:
        """Return a row of `variables_of` for each of some names or ids."""
        variables = self.as_array(variables).ravel()
        rows, missing = self.rows_with(*self.keys(variables))
        if missing.size:
            raise self._unknown(variables[missing[0]])
        return rows

    def find_cells(self, texts: list[str], where: Callable[[int], str]) -> Any:
        """As `find`, for a table's cells, which `where` places. One match that ignores case and spaces will do."""
        rows, missing = self.rows_with("label", as_labels(pa.array(texts, pa.string()), self.manifest.labels))
        if not missing.size:
            return rows
        variables = np.array(texts, object)
        variables[missing] = self._loose_matches(variables[missing].tolist(), lambda at: where(missing[at]))
        return self.find(variables)

    def rows_with(self, column: str, keys: Any) -> tuple[Any, np.ndarray]:
        """Return the row of each key and the positions of keys that have none, searching one part at a time."""
        known, self._known = self._known, None
        if known and known[0] == column and known[1].equals(keys):
            return known[2], np.empty(0, np.int64)
        coded, ranges = keys.dictionary_encode(), [(part.low, part.high) for part in self.manifest.parts]
        wanted, found, count = coded.dictionary, [], 0
        places = np.full(len(wanted) + 1, -1)  # The last is for a key that is null.
        parts = range(self.part_count) if column == "position" else candidates(ranges, wanted)
        for part in self._recent.at_hand_first(parts):
            if count < len(wanted):
                table = self.variables_of(part)
                matches = pc.index_in(table[column].cast(wanted.type), wanted)
                found.append(table.filter(matches.is_valid()))
                places[numbers(matches.drop_null())] = np.arange(count, count := count + len(found[-1]))
        places = places[numbers(coded.indices.fill_null(-1))]
        rows = pa.concat_tables(found or [self.variables_of(0).slice(0, 0)])
        return rows.take(places[places >= 0]), np.flatnonzero(places < 0)

    def _near(self, texts: list[str]) -> tuple[Names, np.ndarray]:
        """Return the labels that are like any of the texts but for case and spaces, and which texts have one."""

        def rough(labels: Any) -> Any:
            lower = pc.utf8_lower(pc.utf8_normalize(labels.cast(pa.string()), "NFC"))
            return pc.replace_substring_regex(
                pc.replace_substring_regex(lower, r"[\s']", ""), ZERO_FRACTION, r"\1"
            )

        wanted, near = rough(pa.array(texts)), Names()
        for labels in (self.variables_of(part)["label"] for part in range(self.part_count)):
            for label in labels.filter(pc.is_in(rough(labels), wanted)).to_pylist():
                near.append(str(label), None)
        return near, numbers(pc.is_in(wanted, rough(pa.array(near.variables, pa.string()))))

    def _loose_matches(self, texts: list[str], where: Callable[[int], str]) -> list[Name]:
        """Return the label that each text stands for. Arrow finds the near ones, and Names chooses among them."""
        near, found = self._near(texts)
        for missing in np.flatnonzero(~found)[:1]:
            raise UnknownNameError(f"{where(missing)}: {self._unknown(texts[missing])}")
        return list(map(near.variable, near.ids_of_cells(texts, where)))

    def _unknown(self, name: object) -> UnknownNameError:
        if self.manifest.labels == "position":
            hint = f"They are numbered 0 to {self.variable_count - 1}."
        else:
            hint = suggest(name, self.variables_of(0)["label"][:MOST_NAMES_COMPARED].to_pylist())
        return UnknownNameError(f"There is no variable {name_text(name)!r}. {hint}")

    @cached_property
    def _copy(self) -> Model:
        return self.read()

    def _names_of(self, variables: Any) -> Names:
        found, manifest = Names(), self.manifest
        if manifest.labels == "position" and not manifest.named_states:
            found.count = len(variables)
            return found
        names, states = (
            variables[column].to_pylist() if column in variables.column_names else [None] * len(variables)
            for column in ("name", "states")
        )
        if by_type := list(map(tuple, manifest.state_lists or ())):
            states = list(map(by_type.__getitem__, node_types(variables).tolist()))
        for name, own in zip(names, states, strict=True):
            found.append(None if name is None else str(name), tuple(own) if own else None)
        return found

    def _runs(self, factor_names: dict[int, str]) -> Iterator[FactorGroup]:
        """Yield groups of consecutive factors, and add their names to `factor_names`."""
        pieces: dict[int, list[FactorGroup]] = defaultdict(list)
        for part in range(self.part_count):
            groups, names = self.factors_of(part)
            factor_names.update(names)
            for each in groups:
                pieces[each.series].append(each.group)
        while pieces:
            group = join_series(pieces.popitem()[1])
            order = np.argsort(group.ids, kind="stable")
            breaks = np.flatnonzero(np.diff(group.ids[order]) != 1) + 1
            yield from (group.take(order[low:high]) for low, high in pairwise([0, *breaks, order.size]))
