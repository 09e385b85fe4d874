"""Start-up, growth with size, and how near the kernels come to memory speed.

python benchmarks/scaling.py [start | extremes | linkage | bandwidth ...]
"""

import os
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
from common import best_of, data_folder, timed, verdict

import raybp
from raybp.generate import ising, potts


def start() -> None:
    command = [sys.executable, "-m", "raybp", "marginals", data_folder() / "bnlearn" / "alarm.bif.gz"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        first, cached = (
            best_of(
                repeats, lambda: subprocess.run(command, env=environment, capture_output=True, check=True)
            )[0]
            for repeats in (1, 3)
        )
    print(
        f"raybp marginals on alarm: first {first:.1f} s (aim 20), then {cached:.2f} s (aim 1.5)",
        verdict(first < 20 and cached < 1.5),
    )


def extremes() -> None:
    print("Seconds for all marginals, with log-potentials of 1e4, at a tenth of the size and at full size")
    random = np.random.default_rng(0)
    for shape, size in (("hub", 100_000), ("chain", 1_000_000)):
        for method in ("auto", "bp"):
            times = []
            for count in (100, size // 10, size):
                graph = raybp.FactorGraph()
                x = graph.add_variables(count + 1)
                pairs = np.stack([x[:-1] * (shape == "chain"), x[1:]], axis=1)
                graph.add_factors(pairs, log_tables=random.uniform(-1e4, 1e4, (count, 2, 2)))
                times.append(timed(raybp.Engine(graph, method=method).marginals)[0])
            print(f"  {shape} of {size:,}, {method}: {times[1]:.2f} {times[2]:.2f}")


def linkage() -> None:
    for path in sorted((data_folder() / "uai2014" / "MAR").glob("linkage_*.uai")):
        post = raybp.Engine(
            raybp.load(path), schedule="synchronous", tolerance=0, max_rounds=2000
        ).marginals()
        print(
            f"{path.stem}: no NaN after 2,000 undamped rounds",
            verdict(np.isfinite([post.log_z, *post.flat]).all()),
        )


def seconds_a_round(graph: raybp.FactorGraph, rounds: int = 80, **options: Any) -> float:
    """Take a query of one round from one of many, which leaves out starting and collecting."""
    times = []
    for count in (1, rounds + 1):
        with raybp.Engine(
            graph, schedule="synchronous", tolerance=0, max_rounds=count, threads=1, **options
        ) as engine:
            times.append(best_of(3, engine.log_z)[0])
    return (times[1] - times[0]) / rounds


def bandwidth() -> None:
    values = np.ones(2**26)
    limit = 2 * values.nbytes / best_of(5, lambda: np.multiply(values, 1.5, out=values))[0] / 1e9
    print(f"One thread scales an array in place at {limit:.0f} GB/s, reads and writes together")
    for states, graph in ((2, ising(2000)), (4, potts(1000, 4)), (16, potts(300, 16))):
        width, factors = 1 if states == 2 else states, graph.factor_count - graph.variable_count
        # A factor's table and scope are read, and its messages read and written. A variable has nine passes.
        traffic = factors * (8 * states**2 + 8 + 32 * width) + graph.variable_count * 9 * 8 * width
        rate = traffic / seconds_a_round(graph, 30) / 1e9
        print(f"  synchronous sum-product, {states:2} states: {rate:.0f} GB/s, {rate / limit:.0%} of that")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("start", "extremes", "linkage", "bandwidth"):
        globals()[part]()
