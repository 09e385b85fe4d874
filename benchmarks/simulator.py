"""How far the simulator is from two real actors, and what it projects for a billion factors.

python benchmarks/simulator.py [accuracy [SCHEDULE ...] | costs | projection]
"""

import math
import secrets
import sys
import warnings
from statistics import median
from typing import Any

import numpy as np
from common import verdict

import raybp
from raybp.display import seconds_text
from raybp.generate import ising
from raybp.runtime.runner import Watch
from raybp.runtime.shard import Activity, Command, Mailbox, Shard, Steps, command
from raybp.runtime.simulated import SimulatedRunner
from raybp.schedules import LOOPY_SCHEDULES
from raybp.study import calibrate
from raybp.study.calibration import Borrowed

TOLERANCE = 1e-5
MOST_ERROR = 0.25
FACTORS = 1e9


def accuracy(*schedules: str) -> None:
    """Calibrate on one grid, and predict the time on a larger one from another seed."""
    seed = secrets.randbelow(10**6)
    small, large = ising(300, seed=seed), ising(400, seed=seed + 1)
    print(f"Calibrated on a 300 x 300 grid, seed {seed}; predicted for 400 x 400, seed {seed + 1}")
    with raybp.Cluster(2) as cluster:
        for name in schedules or ("synchronous", "asynchronous", "residual", "adaptive"):
            schedule, options = None if name == "adaptive" else name, {"tolerance": TOLERANCE, "threads": 1}
            # The machine's speed drifts, so the real runs lie on both sides of the calibration.
            before = _seconds(large, schedule, cluster, 4, **options)[1:]
            on_actors = calibrate(small, schedule, cluster=cluster, **options)
            real = median(before + _seconds(large, schedule, cluster, 4, **options)[1:])
            in_process = calibrate(small, schedule, on_actors, **options)
            errors = [
                _seconds(large, schedule, each, 1, **options)[0] / real - 1
                for each in (on_actors, in_process)
            ]
            print(
                f"  {name:13} {seconds_text(real):7} on 2 actors. Calibrated on them {errors[0]:+4.0%} (aim "
                f"{MOST_ERROR:.0%}: {verdict(abs(errors[0]) <= MOST_ERROR)}), and in one process {errors[1]:+4.0%}",
                flush=True,
            )


def _seconds(model: Any, schedule: str | None, cluster: Any, runs: int, **options: Any) -> list[float]:
    with raybp.Engine(model, method="bp", schedule=schedule, cluster=cluster, **options) as engine:
        return [engine.marginals().stats.seconds for _ in range(runs)]


def costs() -> None:
    """Print the table that the simulator uses when it is not calibrated."""
    grid, found = ising(200, seed=1), {}
    for schedule in LOOPY_SCHEDULES:
        found |= calibrate(grid, schedule, tolerance=TOLERANCE, max_rounds=40).costs
    for name, cost in found.items():
        print(f'    "{name}": Cost({cost.step:.1g}, {cost.unit:.2g}),')


class _Replay(Shard):
    """One tile of a grid. It counts the work and sends envelopes of the tile's size, but computes nothing."""

    def __init__(self, index: int, part: tuple[int, float]) -> None:
        super().__init__(index, part)
        across, self._messages = part
        row, column = divmod(index, across)
        self._homes = [index - 1] * (column > 0) + [index - across] * (row > 0)
        self._mirrors = [index + 1] * (column < across - 1) + [index + across] * (row < across - 1)
        self._border = np.zeros(math.isqrt(int(self._messages / 4)))

    def activity(self, command: Command) -> Activity | None:
        like = command.arguments[0]
        return like and like._replace(messages=like.messages and int(self._messages))

    def repeat(self, mail: Mailbox, like: Activity | None, share: float, exchanges: bool) -> Steps[None]:
        yield share * self._messages
        if exchanges:
            yield from mail.exchange("gather", 0, dict.fromkeys(self._homes, self._border), self._mirrors)
            yield from mail.exchange("scatter", 0, dict.fromkeys(self._mirrors, self._border), self._homes)


def _replay(record: list[Any], workers: int, network: raybp.SimulatedCluster) -> tuple[float, float]:
    """Return the seconds of the commands on so many tiles, and those for which the mean tile is busy."""
    runner, busy = network.runner(), 0.0
    runner.load(_Replay, [(math.isqrt(workers), 2 * FACTORS / workers)] * workers)
    for like, shares, exchanges in record:
        commands = [command(_Replay.repeat, like, shares[tile % 2], exchanges) for tile in range(workers)]
        busy += sum(report.busy for report in runner.run(commands, Watch(lambda _: False))) / workers
    return runner.now(), busy


def projection() -> None:
    """Record the commands of the default schedule on a large grid, and replay them on the tiles of a larger one."""
    side, record = 1400, []
    grid, messages = ising(side, seed=1), 4 * side * (side - 1)
    with raybp.Cluster(2) as cluster:
        network = calibrate(grid, cluster=cluster, ask=raybp.Engine.log_z, tolerance=TOLERANCE)

    class Recorder(SimulatedRunner):
        def run(self, commands: Any, watch: Watch) -> Any:
            like, reports = self._shards[0].activity(commands[0]), super().run(commands, watch)
            shares = [2 * report.status.updates / messages for report in reports]
            record.append((like, shares, any(report.status.sent for report in reports)))
            return reports

    placement = Borrowed(network, runner=lambda: Recorder(network))
    post = raybp.Engine(grid, method="bp", tolerance=TOLERANCE, cluster=placement).log_z()
    rounds = [like for like, *_ in record if like and like.in_series]
    print(
        f"A {side} x {side} grid on 2 workers: converged {post.converged}, {seconds_text(post.stats.seconds)}, "
        f"{len(rounds)} exchanges, {post.stats.updates / messages:.1f} updates a message"
    )
    for workers in (64, 1024):
        # Between nodes an envelope is a Ray call, and the driver makes about 2,000 calls a second.
        large = raybp.SimulatedCluster(workers, jitter=0, command_time=workers / 2000, costs=network.costs)
        seconds, busy = _replay(record, workers, large)
        empty = [(rounds[-1], [0.0, 0.0], True)]
        each = (_replay(empty * 11, workers, large)[0] - _replay(empty, workers, large)[0]) / 10
        print(
            f"  Simulated: {FACTORS:.0e} pair factors on {workers:,} workers take {seconds_text(seconds)}, of which "
            f"each works {seconds_text(busy)}. A further exchange adds {seconds_text(each)}",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", raybp.ApproximationWarning)
    for name, *words in [sys.argv[1:]] if sys.argv[1:] else (["accuracy"], ["projection"]):
        globals()[name](*words)
