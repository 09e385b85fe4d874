"""Whole cases of sum-product in one call, because threads that returned to Python after each pass would queue there."""

from typing import NamedTuple

import numpy as np

from raybp._numba import team
from raybp._numba.addresses import call_kernel
from raybp._numba.compiling import by_reference, helper, kernel
from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.methods.loopy.kernels.graph import IMPOSSIBLE, Graph
from raybp.methods.loopy.kernels.work import (
    BASE,
    COMPARE,
    COUNTLESS,
    LOG_Z,
    MULTIPLY_OUT,
    SYNCHRONOUS,
    TRIAL,
    Work,
)


@by_reference
class Batch(NamedTuple):
    """Threads share it. The arrays have a row for each case."""

    damping: float
    tolerance: float
    most_rounds: int
    taken: Longs  # How many cases some thread has begun.
    states: Floats  # The log weight of each state, which its probability then replaces.
    log_z: Floats
    converged: Flags
    rounds: Ints
    residuals: Floats


@helper
def _run(
    address: int, graph: Graph, out: Graph, work: Work, batch: Batch, mode: int, steps: int, states: Floats
) -> tuple[int, float]:
    """Run a pass on this thread alone. Return its steps, and the last one's residual."""
    work.counters[:], work.results[: 2 * steps], done, zero = 0, 0, 0, np.int64(0)
    damping = batch.damping if mode == SYNCHRONOUS else 0.0
    least = batch.tolerance if mode == COMPARE else 0.0
    while not done:
        work.counters[team.PAUSED] = 0
        job = mode, damping, least, zero, steps, np.int64(COUNTLESS), batch.tolerance, states
        done = call_kernel(address, (graph, out, work, zero) + job)  # noqa: RUF005
    return done, 0.0 if graph.status[IMPOSSIBLE] else np.int64(work.results[2 * done - 1]).view(np.float64)


@kernel
def run_cases(address: int, graph: Graph, trial: Graph, work: Work, batch: Batch) -> None:
    """Take cases until none is left, and run synchronous rounds on each. address: that of `passes.run_steps`."""
    size, case = batch.states.size // batch.log_z.size, team.atomic_add(batch.taken, 0, 1)
    while case < batch.log_z.size:
        states, rounds, residual, converged = batch.states[case * size : (case + 1) * size], 0, 0.0, False
        graph.messages[:], graph.status[IMPOSSIBLE] = 1.0, 0.0
        _run(address, graph, graph, work, batch, BASE, 1, states)
        log_z = work.sums[work.factor_chunks.size // 3 :].sum()
        _run(address, graph, graph, work, batch, MULTIPLY_OUT, 1, states)
        while rounds < batch.most_rounds and not converged:
            steps = min(batch.most_rounds - rounds, work.results.size // 2)
            steps, residual = _run(address, graph, graph, work, batch, SYNCHRONOUS, steps, states)
            rounds += steps
            if batch.tolerance and (residual < batch.tolerance or rounds == batch.most_rounds):
                residual = _run(address, graph, trial, work, batch, TRIAL, 1, states)[1]
                move = _run(address, graph, trial, work, batch, COMPARE, 1, states)[1]
                converged = max(residual, move) < batch.tolerance
        _run(address, graph, graph, work, batch, LOG_Z, 1, states)
        batch.log_z[case] = -np.inf if graph.status[IMPOSSIBLE] else log_z + work.sums.sum()
        batch.converged[case], batch.rounds[case], batch.residuals[case] = converged, rounds, residual
        case = team.atomic_add(batch.taken, 0, 1)
