"""Measures what the simulator should charge: a schedule's work on a model, and the network of real actors."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from raybp.engine import Engine
from raybp.errors import ApproximationWarning, InputError
from raybp.model import Model
from raybp.runtime.costs import Cost
from raybp.runtime.runner import Report, Runner, Watch
from raybp.runtime.shard import Activity, Command, Envelope, Mailbox, Shard, Steps, command
from raybp.runtime.simulated import SimulatedCluster, SimulatedRunner
from raybp.study.records import ADAPTIVE

_REPEATS, _EXCHANGES, _LARGE_EXCHANGES, _LARGE_VALUES = 15, 50, 4, 2**15
_REAL_RUNS, _TRIAL_DELAY = 5, 2e-4


class _Stopwatch(SimulatedRunner):
    """Charges each step the processor time that it really took, and keeps a record."""

    def begin_query(self, time_limit: float = np.inf) -> None:
        super().begin_query(time_limit)
        self.steps: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def step(self, shard: Shard, activity: Activity | None, is_first: bool) -> tuple[list[Envelope], float]:
        start = time.thread_time()
        outgoing, units = self._units_of_step(shard, activity, is_first)
        seconds = time.thread_time() - start
        if activity:
            self.steps[activity.name].append((units, seconds))
        return outgoing, seconds


def calibrate(
    model: Model,
    schedule: Any = None,
    network: SimulatedCluster | None = None,
    *,
    cluster: Any = None,
    ask: Callable[[Engine], Any] = Engine.marginals,
    **options: Any,
) -> SimulatedCluster:
    """Return `network` with the costs that a schedule has on this model and this machine.

    The query runs in the simulator, once to compile, and once with a stopwatch on each step.
    cluster: also run it on these actors, and adjust the costs to give their busy and their total time. The network
        is then by default theirs.
    ask: puts the query to an engine. options: for the engine, such as damping.
    """
    if network is not None and (not isinstance(network, SimulatedCluster) or network.update_time is not None):
        raise InputError("Calibrating needs a SimulatedCluster that has no update_time.")
    measured = (network or SimulatedCluster()) if cluster is None else measure_network(cluster)
    schedule = None if isinstance(schedule, str) and schedule == ADAPTIVE else schedule
    settings: dict[str, Any] = options | {"method": "bp", "schedule": schedule, "threads": 1}

    def timings(placement: Any, runner: Runner, runs: int = 1) -> list[tuple[float, float]]:
        """Return the seconds of each run, and those for which its shards were busy."""
        busy: list[float] = []

        def run(commands: Sequence[Command], watch: Watch) -> list[Report]:
            reports = runner.run(commands, watch)
            busy[-1] += sum(report.busy for report in reports)
            return reports

        watched, seconds = Borrowed(placement, runner=lambda: Borrowed(runner, run=run)), []
        quiet = warnings.catch_warnings(action="ignore", category=ApproximationWarning)
        with quiet, Engine(model, cluster=watched, **settings) as engine:
            for _ in range(runs):
                busy.append(0.0)
                seconds.append(ask(engine).stats.seconds)
        return list(zip(seconds, busy, strict=True))

    stopwatch = _Stopwatch(measured)
    _, (_, own_busy) = timings(measured, stopwatch, 2)
    costs = {name: Cost.fitted(steps) for name, steps in stopwatch.steps.items()}
    if cluster is not None:
        # Actors share caches and memory, which slows their work. They also wake late, which delays each step.
        real, busy = np.median(timings(cluster, cluster.runner(), 1 + _REAL_RUNS)[1:], axis=0).tolist()
        factor, own = busy / own_busy, costs

        def delayed(delay: float) -> dict[str, Cost]:
            return {name: Cost(max(c.step * factor + delay, 0.0), c.unit * factor) for name, c in own.items()}

        trials = (replace(measured, costs=delayed(delay)) for delay in (0.0, _TRIAL_DELAY))
        prompt, late = (timings(trial, trial.runner())[0][0] for trial in trials)
        costs = delayed(_TRIAL_DELAY * (real - prompt) / (late - prompt) if late > prompt else 0.0)
    network = network or measured
    return replace(network, costs={**network.costs, **costs})


class Borrowed:
    """Passes everything on to `owner`, except the attributes given."""

    def __init__(self, owner: Any, **own: Any) -> None:
        vars(self).update(own, _owner=owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)


class _Echo(Shard):
    def swap(self, mail: Mailbox, times: int, size: int) -> Steps[None]:
        peer, values = 1 - mail.shard, np.zeros(size)
        for number in range(times):
            yield from mail.exchange("swap", number, {peer: values}, [peer])


def check_measurable(cluster: Any) -> None:
    if getattr(cluster, "simulated", True) or cluster.workers < 2:
        raise InputError(
            f"Measuring actors needs a raybp.Cluster of two workers or more, not {cluster!r:.80}."
        )


def measure_network(cluster: Any) -> SimulatedCluster:
    """Return a simulated network with the delays that two actors of a real Cluster have now."""
    check_measurable(cluster)
    with closing(cluster.runner()) as runner:
        runner.begin_query(np.inf)
        runner.load(_Echo, [None, None])

        def swaps(times: int, size: int) -> tuple[float, float]:
            """Return the median seconds of the command, and those for which a shard was busy."""
            found = []
            for _ in range(_REPEATS):
                start = time.perf_counter()
                reports = runner.run([command(_Echo.swap, times, size)] * 2, Watch(lambda _: False))
                found.append((time.perf_counter() - start, max(report.busy for report in reports)))
            return median(each[0] for each in found), median(each[1] for each in found)

        swaps(1, 1)
        (empty, _), (small, busy) = swaps(0, 1), swaps(_EXCHANGES, 1)
        large, _ = swaps(_LARGE_EXCHANGES, _LARGE_VALUES)
    # In an exchange each shard sends one envelope and takes in another, and the two cross.
    exchange = max(small - empty, busy) / _EXCHANGES
    transfer = (large - empty) / _LARGE_EXCHANGES - exchange
    return SimulatedCluster(
        cluster.workers,
        latency=exchange - busy / _EXCHANGES,
        jitter=0.0,
        bandwidth=8 * _LARGE_VALUES / transfer if transfer > 0 else np.inf,
        envelope_time=busy / _EXCHANGES / 2,
        command_time=empty,
    )
