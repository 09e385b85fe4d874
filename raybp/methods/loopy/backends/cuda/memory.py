"""What a shard takes on its GPU."""

from typing import Any

from raybp import tuning
from raybp.model.factors import Sizes


def bytes_per_case(sizes: Sizes, mirrors: Any = 0) -> Any:
    """Messages and beliefs, twice for the check; the hubs' sums; the states; and the terms of log Z."""
    states = sizes.states * (1 + mirrors / (sizes.variables + 1e-9))
    return 20 * sizes.message_values + 16 * sizes.factors + 8 * sizes.variables + 48 * states


def bytes_in_all(sizes: Sizes, mirrors: Any, shared_values: int) -> Any:
    """Add the tables, the indexes, the priors and the threads' scratch to one case."""
    indexes = 18 * sizes.messages + 24 * (sizes.variables + mirrors) + 8 * sizes.states
    held = 8 * (sizes.table_values + shared_values) + indexes + bytes_per_case(sizes, mirrors)
    return held + tuning.GPU_SCRATCH_BYTES
