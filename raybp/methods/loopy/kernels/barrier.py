"""Threads that run many rounds inside one kernel. Waking a thread from Python costs as much as a small round."""

import os
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from raybp._numba.compat import by_reference
from raybp._numba.compiling import inlined
from raybp.arrays import Floats, Longs

ARRIVALS, ABANDONED, ROUNDS_DONE = 0, 8, 16  # A cache line apart.
CAN_YIELD = os.name == "posix"
_SPINS_BEFORE_YIELDING = 2000
_yield = types.ExternalFunction("sched_yield", types.int32())


@by_reference
class Team(NamedTuple):
    """One thread's view. With no `threads`, a kernel makes one sweep and its caller does the rest."""

    thread: int
    threads: int
    rounds: int
    measured: int  # A round whose residual is wanted in any case.
    settled_at: float  # Stop after a round with a smaller residual.
    base: Floats
    products: Floats  # A row per thread.
    residuals: Floats  # (rounds, threads)
    counters: Longs


@intrinsic
def _add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add atomically, and return the old value. Writes before it are seen by whoever sees the sum."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "seq_cst")

    return types.int64(counters, types.int64, types.int64), generate


@inlined
def _wait_at_barrier(team: Team, meeting: int) -> None:
    _add(team.counters, ARRIVALS, 1)
    spins = 0
    while _add(team.counters, ARRIVALS, 0) < meeting * team.threads and not _add(team.counters, ABANDONED, 0):
        spins += 1
        if CAN_YIELD:  # noqa: SIM102 (numba prunes this branch only if it stands alone)
            if spins > _SPINS_BEFORE_YIELDING:
                _yield()


@inlined
def begin_round(team: Team, number: int, beliefs: Floats, maximise: bool, cap: float) -> None:
    """Turn this thread's share of the products into beliefs, and clear them."""
    if not team.threads:
        return
    first, last = beliefs.size * team.thread // team.threads, beliefs.size * (team.thread + 1) // team.threads
    own, base = beliefs[first:last], team.base[first:last]
    for i in range(own.size):
        own[i] = base[i]
    for thread in range(team.threads):
        products, is_last = team.products[thread * beliefs.size + first :], thread == team.threads - 1
        for i in range(own.size):
            belief = own[i] + products[i] if maximise else own[i] * products[i]
            own[i], products[i] = min(belief, cap) if is_last else belief, 0.0 if maximise else 1.0
    _wait_at_barrier(team, 2 * number + 1)


@inlined
def is_last_round(team: Team, number: int, residual: float) -> bool:
    """Wait for the other threads' sweeps. All reach the same verdict."""
    if not team.threads:
        return True
    residuals = team.residuals[number * team.threads : (number + 1) * team.threads]
    residuals[team.thread] = residual
    _wait_at_barrier(team, 2 * number + 2)
    for other in residuals:
        residual = max(residual, other)
    team.counters[ROUNDS_DONE] = number + 1
    return residual < team.settled_at or team.counters[ABANDONED] != 0
