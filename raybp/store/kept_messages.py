"""The messages that a result keeps, for explanations and warm starts. They lie beside its Parquet files.

Factors are in chunks, a file each. After some chunks comes their index, which says for each variable which of
them have its factors.
"""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybp.arrays import Floats, Ints, starts_of
from raybp.errors import FormatError
from raybp.files.folder import Folder, Written
from raybp.store.labels import numbers

PRIOR, EVIDENCE = -1, -2
CHUNKS_PER_INDEX = 32
_ROWS_PER_GROUP = 2**16


class MessageChunk(NamedTuple):
    """Factors of one shape, with the log of what each sends to each of its variables.

    scopes: ids for inference. labels: each factor's series in an imported graph, or else its id; or PRIOR or
    EVIDENCE. logs: a row of messages per factor. One to a binary variable is a single number, its log odds.
    `labels` and `logs` may have one row for all.
    """

    shape: Ints
    scopes: Ints
    labels: Ints
    logs: Floats

    @property
    def widths(self) -> np.ndarray:
        return self.shape - (self.shape == 2)

    def encode(self) -> Any:
        packed = io.BytesIO()
        np.savez(packed, **self._asdict())
        return packed.getbuffer()

    @classmethod
    def decode(cls, content: Any, shown: str) -> "MessageChunk":
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            chunk = cls(*(arrays.get(name, np.empty(0)) for name in cls._fields))
        count = len(chunk.scopes)
        if (
            [each.dtype for each in chunk] != [np.int32, np.int32, np.int32, np.float64]
            or chunk.scopes.shape != (count, *chunk.shape.shape)
            or chunk.labels.shape not in ((count,), (1,))
            or chunk.logs.shape not in ((rows, chunk.widths.sum()) for rows in (count, 1))
        ):
            raise FormatError(f"{shown}: The messages are not valid: their arrays do not fit each other.")
        return chunk

    def messages_to(self, variable: int) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yield the labels of the factors on a variable, their other variables, and a log for each of its states."""
        starts = starts_of(self.widths)
        for position, size in enumerate(self.shape.tolist()):
            if (rows := np.flatnonzero(self.scopes[:, position] == variable)).size:
                logs = self.logs[rows % len(self.logs), starts[position] : starts[position + 1]]
                logs = np.minimum(np.hstack([-logs, logs]), 0.0) if size == 2 else logs
                yield (
                    self.labels[rows % self.labels.size],
                    np.delete(self.scopes[rows], position, axis=1),
                    logs,
                )


class KeptFile(NamedTuple):
    """A chunk or an index. A chunk's factors are anchored from `low` up to `high`; that is empty if they are unary."""

    file: Written
    low: int
    high: int

    @property
    def is_index(self) -> bool:
        return self.file.name.endswith(".index")


def encode_index(variables: Ints, chunks: np.ndarray) -> Any:
    """chunks: for each of the sorted variables, a bit for each chunk since the last index."""
    sink, used = pa.BufferOutputStream(), chunks > 0
    pq.write_table(
        pa.table({"variable": variables[used], "chunks": chunks[used]}),
        sink,
        row_group_size=_ROWS_PER_GROUP,
        use_dictionary=False,
        column_encoding={"variable": "DELTA_BINARY_PACKED"},
        write_page_checksum=True,  # It is read in pieces.
    )
    return sink.getvalue()


def chunks_of(folder: Folder, files: Sequence[KeptFile], variable: int) -> Iterator[MessageChunk]:
    """Yield the chunks that have a factor on this variable. No others are read."""
    listed: list[Written] = []
    for kept in files:
        if not kept.is_index:
            listed.append(kept.file)
            continue
        bits = _bits_of(folder, kept.file.name, variable) if kept.low <= variable < kept.high else 0
        for file in (file for number, file in enumerate(listed) if bits >> number & 1):
            yield MessageChunk.decode(folder.read_checked(file), folder.label(file.name))
        listed = []


def _bits_of(folder: Folder, name: str, variable: int) -> int:
    with folder.failures("read the file", name), folder.system.open_input_file(folder.path(name)) as file:
        index = pq.ParquetFile(file, page_checksum_verification=True)
        for group in range(index.num_row_groups):
            bounds = index.metadata.row_group(group).column(0).statistics
            if bounds.min <= variable <= bounds.max:
                variables, chunks = map(numbers, index.read_row_group(group, use_threads=False).columns)
                return int(chunks[variables == variable].sum())
    return 0
