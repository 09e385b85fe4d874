"""Stored models on 2 actors: tori of 1, 10 and 100 million factors.

    python benchmarks/large_graphs.py [--millions 1 10 100]

Each step is the command that a user would run. The largest torus needs 6 GiB of memory and 4 GB of disk.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.dataset
from common import verdict

BETHE_PER_SITE = 0.81776786
WORKERS = ("--workers", "2")
GIB = 2**30


class Usage(NamedTuple):
    seconds: float
    driver: float  # Peak GiB.
    total: float  # The same for all processes together, counting shared pages once.
    output: str


def raybp(*arguments: object, cwd: Path | None = None) -> Usage:
    """cwd: a folder with another version of raybp."""
    start, driver, total = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            [sys.executable, "-m", "raybp", *map(str, arguments)],
            stdout=output,
            cwd=cwd,
            env=os.environ | ({"PYTHONPATH": str(cwd)} if cwd else {}),
        )
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                driver = max(driver, int(status.split("VmHWM:")[1].split()[0]) * 1024)
                # Walking each process's pages for its exact share would slow the run down.
                sizes = [each.memory_info() for each in (process, *process.children(recursive=True))]
                total = max(total, sum(s.rss - s.shared for s in sizes) + max(s.shared for s in sizes))
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Usage(time.perf_counter() - start, driver / GIB, total / GIB, output.read())


def show(step: str, usage: Usage) -> None:
    print(
        f"  {step:10} {usage.seconds:7.1f} s   driver {usage.driver:.2f} GiB   all {usage.total:.2f} GiB",
        flush=True,
    )


def solve(store: Path, *options: object) -> tuple[Usage, dict, dict]:
    """Return the run's usage, its plan and the summary of its result."""
    plan = json.loads(raybp("plan", store, *WORKERS, "--format", "json").output)
    result = store.with_suffix(".parquet")
    usage = raybp("marginals", store, *WORKERS, *options, "--output", result)
    show("marginals", usage)
    summary, rows = (
        json.loads((result / "_result.json").read_text()),
        pyarrow.dataset.dataset(result).count_rows(),
    )
    print(
        f"  {summary['stats']['rounds']} rounds; planned {plan['memory'] / GIB:.2f} GiB a worker; "
        f"cut {plan['cut']:.2%}"
    )
    print(f"  {rows:,} rows for {plan['variables']:,} variables: {verdict(rows == 2 * plan['variables'])}")
    return usage, plan, summary


def torus(millions: float) -> Usage:
    side = math.ceil(math.sqrt(millions * 1e6 / 2))
    print(f"Torus {side} x {side}, {2 * side**2:,} pairwise factors", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "torus.raybp")
        made = raybp(
            "generate",
            "ising",
            "--size",
            side,
            "--torus",
            "--coupling",
            0.3,
            "--field",
            0.1,
            "--output",
            store,
        )
        show("generate", made)
        usage, _, summary = solve(store)
    per_site, driver = summary["log_z"] / side**2, max(usage.driver, made.driver)
    print(
        f"  ln Z per site {per_site:.8f}, target {BETHE_PER_SITE}: {verdict(abs(per_site - BETHE_PER_SITE) < 1e-8)}"
    )
    print(f"  driver under 1 GiB: {verdict(driver < 1)}; all under 5 GiB: {verdict(usage.total < 5)}")
    return usage._replace(seconds=usage.seconds + made.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--millions", type=float, nargs="*", default=[1, 10, 100], help="of factors in each torus"
    )
    given = parser.parse_args()
    sizes = sorted(given.millions)
    runs = [torus(millions) for millions in sizes]
    for i in range(1, len(runs)):
        factor = sizes[i] / sizes[i - 1]
        slower, larger = runs[i].seconds / runs[i - 1].seconds, runs[i].total / runs[i - 1].total
        print(
            f"From {sizes[i - 1]:g} to {sizes[i]:g} million: {slower:.1f} times the time and {larger:.1f} times the "
            f"memory, target at most {factor:g}: {verdict(max(slower, larger) <= factor)}"
        )


if __name__ == "__main__":
    main()
