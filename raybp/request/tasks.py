"""What a method is asked."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.arrays import Ints
from raybp.model import FrozenModel
from raybp.model.query import Query

if TYPE_CHECKING:
    from raybp.files.staging import StagedWrite


class Task(Enum):
    """The questions that a method may answer, each with its name in messages."""

    MARGINALS = "Marginals"
    LOG_Z = "log Z"
    MAP = "MAP"
    MARGINAL_MAP = "Marginal MAP"
    JOINT = "A joint"
    FACTORS = "Factor beliefs"
    CLIQUES = "Clique marginals"
    SAMPLES = "Sampling"
    K_BEST = "k best"

    __hash__ = object.__hash__  # An Enum's own is written in Python, and each query is looked up in sets.


@dataclass(eq=False, slots=True)
class Request:
    task: Task
    query: Query
    ids: Ints | None = None  # The variables asked about, or for FACTORS the factors. None: all.
    count: int = 1  # Of samples, or of best assignments.
    seed: int = 0
    output: "StagedWrite | None" = None  # Where shards write a result that no process holds whole.
    keeps_messages: bool = False  # They go to `output` too.
    readout: Any = None  # A command for loopy shards to run on their last messages, for `Solution.readings`.
    needs_log_z: bool = True  # If not, it may be infinity, for evidence that is known to be possible.


def maximising(model: FrozenModel, query: Query, ids: Ints) -> Request:
    """Return the request for the best states of some variables. With nothing left to sum over, it is plain MAP."""
    summed = model.cardinalities > 1
    if np.count_nonzero(summed) <= ids.size + query.fixed.size:
        summed[ids] = summed[query.fixed] = False
        if not summed.any():
            return Request(Task.MAP, query)
    return Request(Task.MARGINAL_MAP, query, ids)
