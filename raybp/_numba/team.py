"""Threads that share phases of work inside one kernel. Waking a thread from Python costs as much as a small phase.

A phase is a range of chunks. Each thread takes those of its own share, and then what is left of the others'. It
waits only for chunks that are under way, so a thread that starts late, or never, holds nobody up.

`counters` starts as zeros. Its entries lie a cache line apart.
"""

import os
from typing import Any

from llvmlite import ir

from raybp._numba.compiling import inlined
from raybp._numba.deferred import Deferred, intrinsic, types
from raybp.arrays import Longs

LINE = 16
DONE, PAUSED, CLAIMS = 0, LINE, 2 * LINE  # Chunks finished; whether all should return; a word for each share.
_CAN_YIELD = os.name == "posix"
_SPINS_BEFORE_YIELDING = 2000
_yield = Deferred(lambda: types.ExternalFunction("sched_yield", types.int32()))


def _atomic(emit: Any) -> Any:
    @intrinsic
    def operation(_: Any, counters: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(counters)(context, builder, arguments[0]).data
            return emit(builder, builder.gep(data, [arguments[1]]), arguments[2])

        return types.int64(counters, types.int64, types.int64), generate

    return operation


# Each returns the old value. Writes before one are seen by whoever reads its result.
atomic_add = _atomic(lambda builder, at, value: builder.atomic_rmw("add", at, value, "seq_cst"))
atomic_max = _atomic(lambda builder, at, value: builder.atomic_rmw("max", at, value, "seq_cst"))
_read = _atomic(lambda builder, at, _: builder.load_atomic(at, "acquire", 8, typ=ir.IntType(64)))


@inlined
def claim(counters: Longs, threads: int, share: int, phase: int, chunks: int) -> int:
    """Return a chunk of a share that no other thread has taken in this phase, or -1."""
    at, first, end = CLAIMS + share * LINE, chunks * share // threads, chunks * (share + 1) // threads
    while not _read(counters, PAUSED, 0):
        seen = _read(counters, at, 0)
        ticket = max(seen, (phase << 32) + first)
        if ticket >= (phase << 32) + end:
            break
        if atomic_max(counters, at, ticket + 1) == seen:
            return ticket - (phase << 32)
    return -1


@inlined
def wait_until_done(counters: Longs, chunks: int) -> bool:
    """Wait until so many chunks are finished in all. Return False if the team pauses first."""
    spins = 0
    while _read(counters, DONE, 0) < chunks:
        if _read(counters, PAUSED, 0):
            return False
        spins += 1
        if _CAN_YIELD:  # noqa: SIM102 (numba prunes this branch only if it stands alone)
            if spins > _SPINS_BEFORE_YIELDING:
                _yield()
    return True
