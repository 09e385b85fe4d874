"""What a shard takes on its GPU."""

import math
from typing import Any

from raybp import tuning
from raybp._numba.gpu.device import WARP
from raybp.methods.loopy.backends.cuda import slices
from raybp.methods.loopy.backends.kind_encoding import kernel_for
from raybp.methods.loopy.kernels.graph import AFTER, SECTIONS
from raybp.model import FactorGroup, FrozenModel
from raybp.model.factors import Sizes

VARIABLE_SECTIONS = AFTER + 1  # Of scratch, for a thread that works on variables.
_MOST_IN_REGISTERS, _MOST_THREADS = 32, 300_000  # Rows of scratch; threads at once on the largest cards.


def bytes_per_case(sizes: Sizes, mirrors: Any = 0) -> Any:
    """Messages and beliefs, twice for the check; the hubs' sums; the states; the terms of log Z; and decoding."""
    states = sizes.states * (1 + mirrors / (sizes.variables + 1e-9))
    return 21 * sizes.message_values + 16 * sizes.factors + 32 * sizes.variables + 48 * states


def bytes_in_all(sizes: Sizes, mirrors: Any, shared_values: int) -> Any:
    """Add the tables, the indexes, the priors and max-sum's beliefs to one case."""
    indexes = 18 * sizes.messages + 24 * sizes.variables + 56 * mirrors + 16 * sizes.states
    return 8 * (sizes.table_values + shared_values) + indexes + bytes_per_case(sizes, mirrors)


def bytes_for_threads(model: FrozenModel) -> int:
    """Return the shared scratch, which has room for a few threads at least; and the most that registers may spill."""
    groups = [group for group in model.groups if group.arity > 1]
    rooms = [room_for(group, False) for group in groups]
    rows = max(rooms, default=0)
    if any(map(may_be_sliced, groups)):
        rows = WARP * max(slices.cut(g.shape)[1] if may_be_sliced(g) else room_for(g, False) for g in groups)
    least = 8 * max(SECTIONS * rows, VARIABLE_SECTIONS * WARP * int(model.cardinalities.max(initial=0)))
    spilled = max(
        (room for room in rooms if _MOST_IN_REGISTERS < room <= tuning.MOST_ROWS_IN_GPU_THREAD), default=0
    )
    return max(least, tuning.GPU_SCRATCH_BYTES) + 8 * SECTIONS * spilled * _MOST_THREADS


def threads_in_scratch(floats: int) -> int:
    """Return how many threads the shared scratch holds, if each needs so many floats."""
    return tuning.GPU_SCRATCH_BYTES // 8 // floats


def may_be_sliced(group: FactorGroup) -> bool:
    """Whether it is a table that a warp does sooner than a thread."""
    is_table = not (group.rule and group.rule.passes_messages())
    if not is_table or math.prod(group.shape) < tuning.LEAST_ENTRIES_FOR_GPU_SLICES:
        return False
    alone, shared = slices.costs(group.shape)
    return shared < alone


def room_for(group: FactorGroup, maximise: bool) -> int:
    """Return the rows that a thread needs in each section of its scratch. It reads tables in place."""
    if group.rule and not group.rule.passes_messages():  # It will be written out as tables.
        return math.prod(group.shape) + sum(group.shape)
    return max(kernel_for(group, maximise).room, sum(group.shape))
