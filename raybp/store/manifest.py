"""The index of a store: what the model is, and which files hold it."""

import hashlib
import json
import re
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from raybp.arrays import Longs, starts_of
from raybp.files.folder import Folder, Written
from raybp.files.staging import FolderFormat
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork, Model
from raybp.model.factors import Sizes

STORE = FolderFormat("a stored model", "manifest.json", "raybp-model", version=1)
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


@dataclass(frozen=True)
class Manifest:
    """A store's table of contents."""

    kind: str
    name: str
    labels: str  # What names a variable: its "position", an "integer" or "text".
    states: list[str] | None = None  # The state names of every variable, if all have the same.
    named_states: bool = False
    parts: list[PartEntry] = field(default_factory=list)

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
        return [file for part in self.parts for file in (part.variables, part.factors)]

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the content, wherever and whenever it was written."""
        content = self._content()
        for part in content["parts"]:
            part["variables"], part["factors"] = part["variables"][1:], part["factors"][1:]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, **self._content()}

    def _content(self) -> dict[str, Any]:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
        return content | {"parts": [dict(vars(part)) for part in self.parts]}


def read_manifest(folder: Folder) -> Manifest:
    saved, damaged = STORE.read(folder), STORE.damaged(folder)
    fingerprint = saved.pop("fingerprint", "")
    try:
        parts = [
            PartEntry(**part | {key: Written(*part[key]) for key in ("variables", "factors")})
            for part in saved.pop("parts")
        ]
        manifest = Manifest(parts=parts, **saved)
        sound = manifest.fingerprint == fingerprint and manifest.kind in KINDS and manifest.totals
        sound = sound and all(_FILE_NAME.fullmatch(file.name) for file in manifest.files)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise damaged from None
    if not sound:
        raise damaged
    return manifest
