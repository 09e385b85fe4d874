"""What the benchmarks share: the public models, timing, and a process of its own for each measurement."""

import argparse
import os
import resource
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

RELEASE = "cd84169"


def data_folder() -> Path:
    if "RAYBP_DATA" not in os.environ:
        sys.exit("Set RAYBP_DATA to the folder of public models. docs/performance.md says what it holds.")
    return Path(os.environ["RAYBP_DATA"])


def released_folder() -> Path:
    """Return a folder with release 0.1.0, from the repository's history. It is kept, for its compiled kernels."""
    root = Path(__file__).resolve().parents[1]
    (folder := root / "build" / RELEASE).mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE, "raybp"], cwd=root)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def best_of(repeats: int, work: Callable[[], Any]) -> tuple[float, Any]:
    return min((timed(work) for _ in range(repeats)), key=lambda pair: pair[0])


def peak_gib() -> float:
    """This process's peak memory. ru_maxrss would start from its parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process, so that its memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


class Row(NamedTuple):
    """One comparison, made in one run. `ours` and `theirs` are seconds or GiB, so less is better."""

    work: str
    peer: str
    ours: float
    theirs: float
    aim: float = 1.0  # The ratio aimed at.
    agrees: bool = True  # Whether the two gave the same answer.
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        outcome = verdict(self.ratio >= self.aim) if self.agrees else "ANSWERS DIFFER"
        figures = f"{self.ours:9.3g} {self.unit}, {self.peer} {self.theirs:.3g} {self.unit}"
        return f"{self.ratio:7.2f} times (aim {self.aim:g}: {outcome})  {self.work:58} {figures}"


def race(*sides: Callable[[], Any], seconds: float = 0.3) -> list[tuple[float, Any]]:
    """Run the sides in turn, at least once and for about so long. Return each one's best time and its result."""
    best, start = list(map(timed, sides)), time.perf_counter()
    while time.perf_counter() - start + sum(each for each, _ in best) < seconds:
        best = [
            min(old, timed(side), key=lambda pair: pair[0]) for old, side in zip(best, sides, strict=True)
        ]
    return best


def print_rows(rows: Callable[[int], Iterable[Row]], description: str | None) -> None:
    """Run one benchmark from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a fresh one")
    seed = parser.parse_args().seed
    print(f"seed {seed}")
    for row in rows(seed):
        print(row, flush=True)
