"""Results as a folder of Parquet files, which any Parquet reader takes as one table."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raybp.arrays import inverse, starts_of
from raybp.errors import InputError, UnknownNameError
from raybp.files.folder import Folder, TemporaryFolder, Written
from raybp.files.paths import AnyPath, error_in, lies_within, without_secrets
from raybp.files.staging import PART_NAME, FolderFormat, StagedWrite, staged_write
from raybp.store.kept_messages import KeptFile
from raybp.store.labels import Label, candidates, label_range, numbers, state_labels
from raybp.store.manifest import Manifest
from raybp.store.parts import parquet_bytes
from raybp.store.recent import RecentTables

RESULT = FolderFormat("a result folder", "_result.json", "raybp-result", version=2)


@dataclass(frozen=True)
class ResultPart:
    """One file. Its name follows from its first variable, so writing it again replaces it."""

    first: int
    variables: int
    rows: int
    low: Label | None
    high: Label | None
    file: Written | None = None

    def written_to(self, staged: StagedWrite, content: Any) -> "ResultPart":
        return replace(self, file=staged.write_part(staged.name(f"{self.first}.parquet"), content))


def encode_piece(
    variables: Any, values: np.ndarray, manifest: Manifest | None = None
) -> tuple[ResultPart, Any]:
    """Return a piece for a table of variables, and its bytes.

    values: the probabilities of all the variables' states, end to end, or each one's chosen state.
    manifest: that of the store that the variables come from.
    """
    labels, chosen = variables["label"].combine_chunks(), values.dtype.kind == "i"
    names = state_labels(variables, manifest.state_lists if manifest else None, values if chosen else None)
    table = pa.table({"variable": labels})
    if manifest and manifest.schema and manifest.schema.is_typed:
        parts = pc.split_pattern(labels, ":", max_splits=1)
        table = pa.table(
            {"variable": labels, "type": pc.list_element(parts, 0), "id": pc.list_element(parts, 1)}
        )
    if not chosen:
        table = table.take(np.repeat(np.arange(len(labels)), numbers(variables["cardinality"])))
    table = table.add_column(1, "state", names)
    table = table if chosen else table.add_column(2, "probability", pa.array(values))
    first = variables["number"][0].as_py() if len(labels) else 0
    return ResultPart(first, len(labels), len(table), *label_range(labels)), parquet_bytes(table)


def is_result(location: AnyPath) -> bool:
    return Folder(location).has(RESULT.index)


def check_result_target(location: AnyPath, source: AnyPath | None = None) -> None:
    """Refuse a place that holds anything but a result, or lies in `source`, the store that is being asked."""
    if source is not None and lies_within(location, source):
        raise error_in(
            location,
            "A result cannot be written onto or into the store that it comes "
            f"from, {without_secrets(source)}. Choose another name.",
        )
    RESULT.check_target(Folder(location))


def new_result(
    location: AnyPath | None, source: AnyPath | None = None
) -> AbstractContextManager[StagedWrite]:
    """Begin a result. With no location it lies in a temporary folder, for as long as its ResultFiles lives."""
    if location is None:
        return staged_write(TemporaryFolder(), RESULT)
    check_result_target(location, source)
    return staged_write(Folder(location), RESULT)


class ResultFiles:
    """A result's Parquet files, read one at a time, and the `summary` that lies beside them."""

    def __init__(
        self,
        staged: StagedWrite,
        pieces: list[ResultPart],
        summary: dict[str, Any],
        kept: Sequence[KeptFile] | None = None,
    ) -> None:
        """Commit a staged write. A number in the summary that is not finite is saved as null."""
        pieces = sorted(pieces, key=lambda piece: piece.first)
        files = [piece.file for piece in pieces if piece.file] + [each.file for each in kept or ()]
        moved = (file._replace(name=staged.part_name(number, file)) for number, file in enumerate(files))
        self.folder = staged.folder
        self.summary = json.loads(json.dumps(summary), parse_constant=lambda _: None)
        self.files = list(islice(moved, len(pieces)))
        self.pieces = [replace(piece, file=file) for piece, file in zip(pieces, self.files, strict=True)]
        self._kept = None if kept is None else [each._replace(file=next(moved)) for each in kept]
        self._recent = RecentTables()
        listed = {"parts": list(map(asdict, self.pieces))} | (
            {} if kept is None else {"messages": self._kept}
        )
        staged.commit(self.summary | listed, files, as_parts=True)

    @classmethod
    def open(cls, location: AnyPath) -> "ResultFiles":
        """Open a result that was written earlier."""
        self = cls.__new__(cls)
        self.folder, self._recent = Folder(location), RecentTables()
        self.summary = RESULT.read(self.folder)
        try:
            parts, kept = self.summary.pop("parts"), self.summary.pop("messages", None)
            self.files = [Written(*part["file"]) for part in parts]
            self.pieces = [ResultPart(**part | {"file": Written(*part["file"])}) for part in parts]
            self._kept = kept and [KeptFile(Written(*file), int(low), int(high)) for file, low, high in kept]
            files = self.files + [each.file for each in self._kept or ()]
            sound = parts and all(PART_NAME.fullmatch(file.name) for file in files)
            sound = sound and (kept is None or {"numbering", "series"} <= self.summary.keys())
        except (TypeError, KeyError, ValueError):
            sound = False
        if not sound:
            raise RESULT.damaged(self.folder)
        return self

    def kept(self, purpose: str) -> list[KeptFile]:
        """Return the files of messages, or refuse the `purpose` because there are none."""
        if self._kept is None:
            shown = "this result" if isinstance(self.folder, TemporaryFolder) else self.folder.shown
            raise InputError(
                f"{purpose} needs messages, but {shown} has kept none. Ask for the marginals with "
                "keep_messages=True, or --keep-messages."
            )
        return self._kept

    def __deepcopy__(self, memo: object) -> "ResultFiles":
        return self  # It never changes.

    def __getstate__(self) -> dict[str, Any]:
        """Temporary files travel in the pickle, since the receiver may be elsewhere or outlive the sender."""
        state = dict(vars(self))
        if isinstance(self.folder, TemporaryFolder):
            state["folder"] = {name: self.folder.read(name) for name in self.folder.entries()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(state["folder"], Folder):
            self.folder = TemporaryFolder()
            for name, content in state["folder"].items():
                self.folder.write(name, content)

    def table(self, number: int) -> Any:
        return self._recent.get(number, self._read)

    def tables(self) -> Iterator[Any]:
        return map(self._read, range(len(self.files)))

    def _read(self, number: int) -> Any:
        content = self.folder.read_checked(self.files[number])
        return pq.ParquetFile(pa.BufferReader(content)).read().combine_chunks()

    def rows_of(self, labels: Any) -> Any:
        """Return the rows of these variables. Files are read only until all are found."""
        wanted, found, count = labels.drop_null().unique(), [], 0
        for number in self._candidates(wanted):
            if count < len(wanted):
                found.append(self.table(number).filter(pc.is_in(self.table(number)["variable"], wanted)))
                count += pc.count_distinct(found[-1]["variable"]).as_py()
        return pa.concat_tables(found or [self.table(0).slice(0, 0)])

    def labels(self, number: int) -> Any:
        """Return a file's variables, once each."""
        column = self.table(number)["variable"].combine_chunks()
        if len(column) == self.pieces[number].variables:
            return column
        return column.filter(pa.concat_arrays([pa.array([True]), pc.not_equal(column[1:], column[:-1])]))

    # A result that has kept its messages has all variables, in the order of their ids for inference.

    def id_of(self, label: Label) -> int:
        for number in self._candidates(pa.array([label])):
            if (row := pc.index(self.labels(number), label).as_py()) >= 0:
                return sum(piece.variables for piece in self.pieces[:number]) + row
        raise UnknownNameError(f"There is no variable {label!r}.")

    def labels_at(self, ids: np.ndarray) -> Any:
        starts = starts_of([piece.variables for piece in self.pieces])
        order = np.argsort(ids).astype(np.int32)
        shares = enumerate(np.split(ids[order], np.searchsorted(ids[order], starts[1:-1])))
        found = [self.labels(number).take(own - starts[number]) for number, own in shares if own.size]
        return pa.concat_arrays(found).take(inverse(order))

    def _candidates(self, labels: Any) -> list[int]:
        return self._recent.at_hand_first(
            candidates([(piece.low, piece.high) for piece in self.pieces], labels)
        )
