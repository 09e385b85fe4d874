"""The base of shards that hold a share of the factor graph itself."""

from dataclasses import replace
from typing import Any

import numpy as np

from raybp.arrays import NO_FLAGS, NO_IDS
from raybp.methods.iterative import Beliefs, IterativeShard
from raybp.methods.sharding.part import GraphPart
from raybp.model import FactorGroup
from raybp.runtime.shard import Mailbox


class GraphShard(IterativeShard):
    """Its `origin` is its part, or a StoredPart from which commands then read that.

    A method leaves its answer in `found`: the probabilities, or the state, of every local variable.
    """

    def __init__(self, index: int, origin: Any) -> None:
        super().__init__(index, origin)
        self.origin: Any = None if isinstance(origin, GraphPart) else origin
        self.part: GraphPart = GraphPart(NO_IDS, NO_IDS, NO_FLAGS, [], {}, {}, 1) if self.origin else origin
        self.found: np.ndarray = NO_IDS

    def set_tables(self, mail: Mailbox, groups: list[FactorGroup]) -> None:
        self.part = replace(self.part, groups=groups)

    def deliver(self, mail: Mailbox) -> tuple[np.ndarray, np.ndarray]:
        """Give up the variables at home here, with what was found of them."""
        found, self.found = self.found, NO_IDS
        return self.at_home(0.0, found)[1:]

    def at_home(self, log_z: float, values: np.ndarray) -> Beliefs:
        """Leave the mirrors out of an array with an entry per local state, or an integer per local variable."""
        part = self.part
        if part.is_home.all():
            return Beliefs(log_z, part.variable_ids, values)
        kept = part.is_home if values.dtype.kind == "i" else np.repeat(part.is_home, part.cardinalities)
        return Beliefs(log_z, part.variable_ids[part.is_home], values[kept])
