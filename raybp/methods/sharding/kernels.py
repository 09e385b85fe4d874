"""Laying unary factors over a shard's variables."""

from raybp._numba.compiling import kernel
from raybp.arrays import Floats, ReadFloats, ReadInts, ReadLongs


@kernel
def add_unary(
    log_base: Floats, state_starts: ReadLongs, variables: ReadInts, log_rows: ReadFloats, size: int
) -> None:
    """Add a row of logs to each variable: its own, or the only one. Without `state_starts`, all have this size."""
    step = size if log_rows.size > size else 0
    for i in range(variables.size):
        first = state_starts[variables[i]] if state_starts.size else variables[i] * size
        for state in range(size):
            log_base[first + state] += log_rows[i * step + state]
