"""The checkpoint file: one atomic file that holds a run's counters and all its messages.

raybp checkpoint VERSION
the header's CRC-32, a space, and the header as JSON
messages as little-endian float64: each shard's first piece, then each shard's second, and so on
the messages' CRC-32
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from raybp.arrays import Floats
from raybp.errors import CheckpointError, FormatError, InputError, RunError
from raybp.files.writing import binary_output
from raybp.runtime.runner import pieces_of

FORMAT_VERSION = 2  # Format 1 held logs where sum-product now holds weights.
FILE_NAME = "progress.checkpoint"
_MAGIC = b"raybp checkpoint "
_FLOAT = np.dtype("<f8")


class CheckpointFile:
    """Keeps the latest snapshot in a file, with checksums."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME

    def make_folder(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "It is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"{self.path.parent} cannot be used as a checkpoint folder. {cause}.") from None

    def write(self, header: dict[str, Any], pieces: Iterable[list[Floats]]) -> None:
        """Replace the checkpoint. `header["sizes"]` says how many numbers each shard has in all."""
        self.make_folder()
        text, checksum = json.dumps(header).encode(), 0
        try:
            with binary_output(self.path) as file:
                file.write(b"%s%d\n%08x %s\n" % (_MAGIC, FORMAT_VERSION, zlib.crc32(text), text))
                for shards in pieces:
                    for values in shards:
                        data = np.ascontiguousarray(values, _FLOAT).data
                        checksum = zlib.crc32(data, checksum)
                        file.write(data)
                file.write(b"%08x" % checksum)
        except FormatError as error:
            kept = " The checkpoint before it is unharmed." if self.path.exists() else ""
            raise RunError(f"The checkpoint could not be saved. {error}{kept}") from None

    def open(self) -> BinaryIO | None:
        try:
            return self.path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read. {error.strerror}.") from None

    def read_header(self, file: BinaryIO) -> dict[str, Any]:
        first = file.readline(len(_MAGIC) + 12).rstrip()
        version = first.removeprefix(_MAGIC)
        if not first.startswith(_MAGIC) or not version.isdigit():
            raise self._damaged("it does not start as a checkpoint does")
        if not 1 <= int(version) <= FORMAT_VERSION:
            raise self.refusal(f"has format {int(version)}, but this raybp reads 1 to {FORMAT_VERSION}")
        checksum, _, text = file.readline().removesuffix(b"\n").partition(b" ")
        if checksum != b"%08x" % zlib.crc32(text):
            raise self._damaged("its header does not match its checksum")
        return json.loads(text) | {"version": int(version)}

    def read_pieces(self, file: BinaryIO, sizes: list[int]) -> Iterator[tuple[int, list[Floats]]]:
        """Yield offsets and the shards' pieces there. Nothing may rely on them until this has ended."""
        checksum = 0
        for offset, length in pieces_of(sizes):
            shards = []
            for size in sizes:
                wanted = min(max(size - offset, 0), length) * _FLOAT.itemsize
                data = file.read(wanted)
                if len(data) < wanted:
                    raise self._damaged("it is cut short")
                checksum = zlib.crc32(data, checksum)
                shards.append(np.frombuffer(data, _FLOAT))
            yield offset, shards
        if file.read(9) != b"%08x" % checksum:
            raise self._damaged("its messages do not match their checksum")

    def refusal(self, reason: str, remedy: str = "") -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {self.path} {reason}. It has been left as it is. "
            f"{remedy}To start afresh, name another folder or delete the file."
        )

    def _damaged(self, how: str) -> CheckpointError:
        return self.refusal(f"is damaged: {how}")
