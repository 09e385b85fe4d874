"""Reading the messages of a format 1 checkpoint."""

import math

import numpy as np

from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import layout

_MOST_RANGE_IN_WEIGHTS = 300.0


def migrate_format_1(state: LoopyState) -> None:
    """Convert messages that have just been read. The file does not say whether they are logs: the tables do."""
    if not state.maximise and not _were_weights(state):
        layout.to_weights(state.graph.messages[: state.graph.factor_values])


def _were_weights(state: LoopyState) -> bool:
    """They were on shards of pairwise tables without zeros, whose log ranges add up to little at each variable."""
    totals = np.zeros(state.part.cardinalities.size)
    for group in state.groups:
        if group.arity != 2 or group.rule is not None or np.isinf(rows := group.log_rows()).any():
            return False
        ranges = np.ptp(rows, axis=1)
        for column, size in zip(group.scopes.T, group.shape, strict=True):
            np.add.at(totals, column, ranges + (math.log(size) if size > 2 else 0.0))
    return bool(totals.max(initial=0.0) <= _MOST_RANGE_IN_WEIGHTS)
