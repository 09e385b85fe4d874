"""How the tasks of an import talk to each other: through scratch files in the staged write."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raybp.arrays import Longs, starts_of
from raybp.files.staging import StagedWrite
from raybp.store.labels import numbers
from raybp.store.workers import Workers

SCRATCH = "scratch"


class Spill(NamedTuple):
    """A scratch file of tables end to end, of which a reader fetches only those it needs."""

    name: str
    schema: bytes
    offsets: Longs

    @classmethod
    def write(cls, staged: StagedWrite, name: str, columns: Any, starts: Any = None) -> "Spill":
        """Write columns whole, or in pieces that begin at the rows `starts` and end at the last of them."""
        batch, name = pa.record_batch(columns), staged.name(f"{SCRATCH}/{name}")
        pieces = [
            batch[low:high].serialize()
            for low, high in pairwise([0, len(batch)] if starts is None else starts)
        ]
        staged.folder.write_pieces(name, pieces, durable=False)
        return cls(name, batch.schema.serialize().to_pybytes(), starts_of(list(map(len, pieces))))

    @classmethod
    def scatter(cls, staged: StagedWrite, name: str, columns: Any, pieces: np.ndarray, count: int) -> "Spill":
        """Write each row to the one of `count` pieces that `pieces` gives for it."""
        pieces = pieces.astype(np.int16)  # numpy sorts these by radix.
        rows = pa.record_batch(columns).take(np.argsort(pieces, kind="stable"))
        return cls.write(staged, name, rows, starts_of(np.bincount(pieces, minlength=count)))

    def piece(self, first: int, last: int | None = None) -> "Spill":
        return self._replace(offsets=self.offsets[[first, first + 1 if last is None else last]])

    def read(self, staged: StagedWrite) -> Any:
        content = staged.folder.read(self.name, int(self.offsets[0]), int(self.offsets[-1]))
        schema = pa.ipc.read_schema(pa.py_buffer(self.schema))
        messages = pa.ipc.MessageReader.open_stream(content)
        return pa.Table.from_batches([pa.ipc.read_record_batch(each, schema) for each in messages], schema)

    def arrays(self, staged: StagedWrite) -> list[np.ndarray]:
        return list(map(numbers, self.read(staged).columns))


class Tasks(NamedTuple):
    """Runs functions that take the staged write and their own number first."""

    staged: StagedWrite
    workers: Workers

    def map(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        return self.workers.map(
            function, [(self.staged, number, *each) for number, each in enumerate(arguments)]
        )

    def one(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.workers.map(function, [(self.staged, *arguments)])[0]


def pieces_for(number: int, spills: Iterable[Spill]) -> list[Spill]:
    return [spill.piece(number) for spill in spills]
