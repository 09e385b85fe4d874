"""Results as a folder of Parquet files, which any Parquet reader takes as one table."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raybp.files.folder import Draft, Folder, Written, check_target, drafting
from raybp.files.paths import AnyPath
from raybp.store.labels import Label, candidates, label_range, numbers, state_labels
from raybp.store.manifest import Manifest
from raybp.store.parts import parquet_bytes

INDEX = "_result.json"
FORMAT, VERSION = "raybp-result", 1
_WHAT = "the result of a stored model"


@dataclass(frozen=True)
class Piece:
    """One file. Its name follows from its first variable, so writing it again replaces it."""

    first: int
    variables: int
    rows: int
    low: Label | None
    high: Label | None
    file: Written | None = None

    def written_to(self, draft: Draft, content: Any) -> "Piece":
        return replace(self, file=draft.folder.write(draft.name(f"{self.first}.parquet"), content))


def encode_piece(manifest: Manifest, variables: Any, values: np.ndarray) -> tuple[Piece, Any]:
    """values: the probabilities of all the variables' states, end to end, or each one's chosen state."""
    labels, chosen = variables["label"].combine_chunks(), values.dtype.kind == "i"
    states = state_labels(variables, manifest.states, manifest.named_states, values if chosen else None)
    if chosen:
        table = pa.table({"variable": labels, "state": states})
    else:
        rows = np.repeat(np.arange(len(labels)), numbers(variables["cardinality"]))
        table = pa.table({"variable": labels.take(rows), "state": states, "probability": values})
    first = variables["number"][0].as_py() if len(labels) else 0
    return Piece(first, len(labels), len(table), *label_range(labels)), parquet_bytes(table)


def check_result_target(location: AnyPath) -> None:
    check_target(Folder(location), INDEX, _WHAT)


def new_result(location: AnyPath) -> AbstractContextManager[Draft]:
    return drafting(Folder(location), INDEX, _WHAT)


class ResultFiles:
    """`owner` is kept alive as long as the files are needed: a temporary folder, or None."""

    def __init__(self, draft: Draft, pieces: list[Piece], summary: dict[str, Any], owner: object) -> None:
        """Commit a draft."""
        self.folder, self._owner = draft.folder, owner
        self._last_read: tuple[int, Any] = (-1, None)
        pieces = sorted(pieces, key=lambda piece: piece.first)
        drafts = [piece.file for piece in pieces if piece.file]
        draft.check(drafts)
        self.files = [
            draft.publish(file, f"part-{number:05}-{draft.token}.parquet")
            for number, file in enumerate(drafts)
        ]
        self.pieces = [replace(piece, file=file) for piece, file in zip(pieces, self.files, strict=True)]
        index = {"format": FORMAT, "version": VERSION, **summary, "parts": list(map(asdict, self.pieces))}
        draft.commit(
            json.loads(json.dumps(index), parse_constant=lambda _: None), [f.name for f in self.files]
        )

    def table(self, number: int) -> Any:
        last, table = self._last_read
        if last != number:
            content = self.folder.read_checked(self.files[number])
            table = pq.ParquetFile(pa.BufferReader(content)).read().combine_chunks()
            self._last_read = (number, table)
        return table

    def tables(self) -> Iterator[Any]:
        return map(self.table, range(len(self.files)))

    def rows_of(self, labels: Any) -> Any:
        """Return the rows of these variables, in the order of the files."""
        wanted = labels.drop_null().unique()
        tables = map(self.table, candidates([(piece.low, piece.high) for piece in self.pieces], wanted))
        found = [table.filter(pc.is_in(table["variable"], wanted)) for table in tables]
        return pa.concat_tables(found or [self.table(0).slice(0, 0)])
