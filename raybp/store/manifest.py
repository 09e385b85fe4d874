"""The index of a store: what the model is, and which files hold it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from raybp.arrays import Longs, starts_of
from raybp.files.folder import Folder, Written
from raybp.files.staging import FolderFormat
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork, Model
from raybp.model.factors import Sizes
from raybp.store.schema import Schema

STORE = FolderFormat("a stored model", "manifest.json", "raybp-model", version=2)
MAX_FACTORS = 2**31 - 1
KINDS: dict[str, type[Model]] = {
    kind.__name__: kind for kind in (BayesianNetwork, MarkovNetwork, FactorGraph)
}
_FILE_NAME = re.compile(r"_raybp-[0-9a-f]{12}/[\w-]+\.\w+")


@dataclass(frozen=True)
class PartEntry:
    variables: Written
    factors: Written
    blocks: list[list[int]]  # The Sizes of each run of variables. Shards begin and end at these.
    series: list[list[int]]  # Per group: its series, and its number of factors.
    kinds: list[str]  # Of its factors that are not tables.
    outsiders: int  # Variables of other parts that its factors touch.
    shared_values: int
    low: int | str | None  # The first and last of its labels, in the order of `label_order`.
    high: int | str | None
    # Of an imported graph, whose `factors` are its priors.
    edges: list[Written] = field(default_factory=list)

    @property
    def files(self) -> list[Written]:
        return [self.variables, self.factors, *self.edges]


@dataclass(frozen=True)
class Manifest:
    """A store's table of contents."""

    kind: str
    name: str
    labels: str  # What names a variable: its "position", an "integer" or "text".
    states: list[str] | None = None  # The state names of every variable, if all have the same.
    named_states: bool = False
    parts: list[PartEntry] = field(default_factory=list)
    schema: Schema | None = None  # Of an imported graph.
    imported_as: str | None = None  # After an update, the fingerprint that the import gave.
    # Whether a belief network's variables that share a table are tied, and not merely equal.
    tied: bool = False

    @property
    def lineage(self) -> str:
        """Stays the same through updates, as the numbers of the variables do."""
        return self.imported_as or self.fingerprint

    @property
    def state_lists(self) -> list[list[str]] | None:
        """The state names of each node type, if no variable has names of its own."""
        if self.schema and self.schema.is_typed:
            return [node.states or list(map(str, range(node.count))) for node in self.schema.nodes]
        return None if self.states is None else [self.states]

    @cached_property
    def blocks(self) -> Sizes:
        return Sizes(*np.array([block for part in self.parts for block in part.blocks], np.int64).T)

    @cached_property
    def totals(self) -> Sizes:
        return Sizes(*(int(column.sum()) for column in self.blocks))

    @cached_property
    def starts(self) -> Longs:
        """The first variable of each part, and the number of variables last."""
        return starts_of([sum(block[0] for block in part.blocks) for part in self.parts])

    @cached_property
    def series_starts(self) -> Longs:
        """The first id in each series, if the factors are stored without ids."""
        series, counts = (
            np.array([each for part in self.parts for each in part.series], np.int64).reshape(-1, 2).T
        )
        return starts_of(np.bincount(series, counts).astype(np.int64))

    @cached_property
    def first_ids(self) -> list[list[int]]:
        """Per part and group. Factors stored without ids are numbered series by series, then part by part."""
        groups = sorted(
            (series, part, index, count)
            for part, entry in enumerate(self.parts)
            for index, (series, count) in enumerate(entry.series)
        )
        firsts = [[0] * len(entry.series) for entry in self.parts]
        for (_, part, index, _), first in zip(groups, starts_of([g[3] for g in groups]), strict=False):
            firsts[part][index] = int(first)
        return firsts

    @property
    def files(self) -> list[Written]:
        return [file for part in self.parts for file in part.files]

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the content, wherever and whenever it was written."""
        content = self._content()
        for part in content["parts"]:
            part["variables"], part["factors"] = part["variables"][1:], part["factors"][1:]
            if "edges" in part:
                part["edges"] = [file[1:] for file in part["edges"]]
        content.get("schema", {}).pop("columns", None)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, **self._content()}

    def _content(self) -> dict[str, Any]:
        """What version 2 added is left out where it is empty, so a store of version 1 keeps its fingerprint."""

        def present(fields: dict[str, Any], *added: str) -> dict[str, Any]:
            return {name: value for name, value in fields.items() if value or name not in added}

        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        content["schema"] = self.schema and asdict(self.schema)
        content["parts"] = [present(vars(part), "edges") for part in self.parts]
        return present(content, "schema", "imported_as", "tied")


def _part_from_json(saved: dict[str, Any]) -> PartEntry:
    files: dict[str, Any] = {key: Written(*saved[key]) for key in ("variables", "factors")}
    files["edges"] = [Written(*file) for file in saved.get("edges", ())]
    return PartEntry(**saved | files)


def read_manifest(folder: Folder) -> Manifest:
    saved, damaged = STORE.read(folder), STORE.damaged(folder)
    fingerprint = saved.pop("fingerprint", "")
    try:
        parts = list(map(_part_from_json, saved.pop("parts")))
        schema = Schema.from_json(saved.pop("schema")) if "schema" in saved else None
        manifest = Manifest(parts=parts, schema=schema, **saved)
        sound = manifest.fingerprint == fingerprint and manifest.kind in KINDS and manifest.totals
        sound = sound and all(_FILE_NAME.fullmatch(file.name) for file in manifest.files)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise damaged from None
    if not sound:
        raise damaged
    return manifest
