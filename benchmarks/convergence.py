"""Large graphs to convergence by default: two threads and two actors beside one thread, and that beside 0.1.0.

python benchmarks/convergence.py [NAME ...]

The release is taken from the repository's history, so this needs a clone.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import graphs
import numpy as np
from common import Row, race, released_folder

HERE = Path(__file__).resolve().parent
SECONDS_EACH = 6
# name: (title, how to draw it, options, the ratio to the release aimed at)
MODELS: dict[str, tuple[str, Any, dict[str, str], float]] = {
    "ising": ("1000 x 1000 Ising grid", lambda random: graphs.ising(random, 1000), {}, 1.5),
    "grid": ("1000 x 1000 grid of weak tables", lambda random: graphs.grid(random, 1000), {}, 1.5),
    "power-law": ("power-law graph of 600,000", lambda random: graphs.power_law(random, 600_000, 3), {}, 4),
    "residual": (
        "residual, 600 x 600 Ising",
        lambda random: graphs.ising(random, 600),
        {"schedule": "residual"},
        4,
    ),
    "shuffled": (
        "shuffled 700 x 700 Ising grid",
        lambda random: graphs.shuffled(random, graphs.ising(random, 700)),
        {},
        1.5,
    ),
    "sequential": (
        "sequential, 600 x 600 weak grid",
        lambda random: graphs.grid(random, 600),
        {"schedule": "sequential"},
        1,
    ),
}


def measure(name: str, seed: int, placements: list[tuple[int, int]]) -> list[tuple[float, float | None]]:
    """Return the seconds of a warm query, and its log Z if it converged, for each (threads, actors)."""
    import raybp

    _, draw, options, _ = MODELS[name]
    model, queries = draw(np.random.default_rng(seed)).in_raybp()[0], []
    with ExitStack() as stack:
        for threads, actors in placements:
            cluster = stack.enter_context(raybp.Cluster(actors)) if actors else None
            engine = raybp.Engine(model, method="bp", threads=threads, cluster=cluster, **options)
            queries.append(stack.enter_context(engine).marginals)
            queries[-1]()
        # In turn, since the machine's speed drifts by more than a second core gains.
        found = race(*queries, seconds=SECONDS_EACH * len(queries))
    return [(seconds, post.log_z if post.converged else None) for seconds, post in found]


def released(name: str, seed: int) -> tuple[float, float | None]:
    script = f"import convergence, json; print(json.dumps(convergence.measure({name!r}, {seed}, [(1, 0)])))"
    folder = released_folder()
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=folder, env=os.environ | {"PYTHONPATH": str(HERE)}
    )
    return json.loads(output)[0]


def row(work: str, peer: str, ours: Any, theirs: Any, aim: float) -> Row:
    agrees = ours[1] is not None and (theirs[1] is None or abs(ours[1] / theirs[1] - 1) < 1e-6)
    return Row(work, peer, ours[0], theirs[0], aim, agrees)


def rows(seed: int, names: Any = MODELS) -> Iterator[Row]:
    for name in names:
        title, _, options, aim = MODELS[name]
        alone, *shared = measure(name, seed, [(1, 0), (2, 0)] if options else [(1, 0), (2, 0), (1, 2)])
        for ours, where, gain in zip(shared, ("2 threads", "2 actors"), (1.6, 1.5), strict=False):
            yield row(f"{title}, {where}", "one thread", ours, alone, gain)
        yield row(f"{title}, one thread", "release 0.1.0", alone, released(name, seed), aim)


if __name__ == "__main__":
    for each in rows(0, sys.argv[1:] or MODELS):
        print(each, flush=True)
