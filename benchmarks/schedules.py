"""What each schedule costs, in updates and by the clock.

python benchmarks/schedules.py [updates | shards | frustrated | clock | straggler ...]
"""

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from common import timed, verdict

import raybp
from raybp.generate import ising, ldpc
from raybp.schedules import LOOPY_SCHEDULES

TOLERANCE = 1e-5
FRUSTRATION = 2.0


def millions(graph: raybp.FactorGraph, schedule: str, **options: Any) -> float:
    result = raybp.Engine(graph, schedule=schedule, tolerance=TOLERANCE, **options).log_z()
    return result.stats.updates / 1e6 if result.converged else float("inf")


def updates() -> None:
    print("Millions of updates to convergence, seeds 0 to 2")
    for name, make, most, least in (
        ("Ising 300 x 300", lambda s: ising(300, seed=s), 2.5, 40),
        ("LDPC 30,000", lambda s: ldpc(30_000, seed=s), None, None),
    ):
        counts = {
            each: [millions(make(seed), each) for seed in range(3)]
            for each in ("synchronous", "sequential", "residual")
        }
        for schedule, found in counts.items():
            print(f"  {name:16} {schedule:12}", *(f"{each:6.2f}" for each in found))
        if most and least:
            print(
                f"  residual at most {most} and synchronous over {least}:",
                verdict(max(counts["residual"]) <= most < least < min(counts["synchronous"])),
            )


def shards() -> None:
    graph = ising(300)
    alone = millions(graph, "residual")
    with raybp.Cluster(2) as cluster:
        millions(ising(20), "residual", cluster=cluster)
        ratio = millions(graph, "residual", cluster=cluster) / alone
    print(
        f"residual on 2 actors: {ratio:.3f} times its updates in one process (aim 1.15)  {verdict(ratio <= 1.15)}"
    )
    for count in (16, 64):
        print(
            f"residual on {count} shards, simulated: "
            f"{millions(graph, 'residual', cluster=raybp.SimulatedCluster(count)) / alone:.3f} times"
        )


def frustrated() -> None:
    grids = [ising(11, spread=FRUSTRATION, field_spread=1.0, seed=seed) for seed in range(100)]
    print(f"Runs converged of 100 grids of 11 x 11, couplings within {FRUSTRATION}; damping 0, 0.5, 0.9")

    def converged(**options: Any) -> int:
        return sum(raybp.Engine(grid, method="bp", **options).log_z().converged for grid in grids)

    counts = {
        each: [converged(schedule=each, damping=d) for d in (0, 0.5, 0.9)] for each in LOOPY_SCHEDULES[:-1]
    }
    for schedule, found in counts.items():
        print(f"  {schedule:14}", *(f"{each:3}" for each in found))
    default = converged()
    print(
        f"  the default    {default:3}",
        verdict(counts["synchronous"][0] < 25 and default >= max(map(max, counts.values()))),
    )


def clock() -> None:
    print("Seconds to convergence on a 1000 x 1000 grid, with 30 s allowed")
    graph, times = ising(1000, seed=1), {}
    for schedule in (None, *LOOPY_SCHEDULES):
        options = {"method": "bp", "schedule": schedule, "tolerance": TOLERANCE, "time_limit": 30}
        raybp.Engine(ising(170), **options).marginals()
        seconds, post = timed(raybp.Engine(graph, **options).marginals)
        times[schedule] = seconds if post.converged else float("inf")
        print(
            f"  {schedule or 'the default':14} {seconds:6.2f} s "
            f"{post.stats.updates / 1e6:7.1f} M updates  {post.quality}"
        )
    ratio = times.pop(None) / min(times.values())
    print(f"  the default takes {ratio:.2f} times the fastest (aim 1.25)  {verdict(ratio <= 1.25)}")


@contextmanager
def slowed(process: int, times: int) -> Iterator[None]:
    """Let one of our own actors run for only one moment in so many."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(0.002):
            os.kill(process, signal.SIGSTOP)
            time.sleep(0.002 * (times - 1))
            os.kill(process, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def straggler() -> None:
    print(
        "Seconds to convergence on a 1000 x 1000 grid and 2 actors: at full speed, and with one slowed 5 times"
    )
    graph = ising(1000, seed=1)
    for schedule in ("synchronous", "asynchronous"):
        with (
            raybp.Cluster(2) as cluster,
            raybp.Engine(graph, schedule=schedule, tolerance=TOLERANCE, cluster=cluster) as engine,
        ):
            engine.log_z()
            usual, _ = timed(engine.log_z)
            children = psutil.Process().children(recursive=True)
            with slowed(
                next(child.pid for child in children if "ShardActor" in " ".join(child.cmdline())), 5
            ):
                seconds, result = timed(engine.log_z)
        print(f"  {schedule:13} {usual:6.2f} {seconds:6.2f}  {result.quality}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", raybp.ApproximationWarning)
    for name in sys.argv[1:] or ("updates", "shards", "frustrated", "clock", "straggler"):
        globals()[name]()
