"""All that one shard sends another in a step."""

from dataclasses import dataclass

import msgpack
import numpy as np


@dataclass(frozen=True, eq=False)
class Envelope:
    """Arrays hold values, never increments.

    `run` is the epoch. It rises with every command, across recoveries too, so whatever a lost actor or an
    abandoned command sent is dropped on arrival.
    """

    run: int
    phase: str
    round: int
    source: int
    target: int
    arrays: tuple[np.ndarray, ...]

    @property
    def size(self) -> int:
        """Bytes on the wire."""
        return len(self.header()) + sum(array.nbytes for array in self.arrays)

    def header(self) -> bytes:
        """Arrays travel beside the header, not in it: Ray moves large ones ten times faster that way."""
        return msgpack.packb([self.run, self.phase, self.round, self.source, self.target])

    @classmethod
    def open(cls, header: bytes, arrays: tuple[np.ndarray, ...]) -> "Envelope":
        run, phase, number, source, target = msgpack.unpackb(header)
        return cls(run, phase, number, source, target, arrays)
