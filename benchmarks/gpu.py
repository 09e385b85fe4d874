"""Synchronous rounds beside PGMax on the same GPU, and beside the card's copy bandwidth. It needs no Ray.

python benchmarks/gpu.py [--seed N] [NAME ...]

Each query is timed whole and warm, from the call to arrays on the host, with damping 0.5. Each side of each graph has
a process. These build their models at the same time, since PGMax takes minutes over that, and are then timed in turn.
"""

import argparse
import os
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import graphs
import loopy
import numpy as np
from common import Row, best_of

# Those of loopy.py, with the same rounds, and each with a million messages or more.
MODELS: dict[str, Callable[[Any], graphs.Graph]] = {
    "grid-2": partial(graphs.grid, side=510),
    "grid-4": partial(graphs.grid, side=510, states=4),
    "grid-16": partial(graphs.grid, side=510, states=16),
    "one-triple": partial(graphs.grid_and_a_triple, side=510),
    "zeros-2": partial(graphs.grid_with_zeros, side=510),
    "zeros-3": partial(graphs.grid_with_zeros, side=510, states=3),
    "mixed": partial(graphs.mixed_grid, side=510),
    "triples": partial(graphs.sparse, count=260_000, arity=3),
    "hubs-5": partial(graphs.power_law, count=175_000, states=5),
    "spread-2": partial(graphs.grid, side=510, spread=40.0),
    "spread-4": partial(graphs.grid, side=510, states=4, spread=40.0),
    "potts-5": partial(graphs.potts_grid, side=510, states=5),
    "sparse": partial(graphs.sparse, count=260_000),
    "rbm": partial(graphs.rbm, side=720),
}
# The side and the states of grids that are many times the size of a card's cache.
LARGE_GRIDS = {"large-2": (2000, 2), "large-4": (1000, 4), "large-16": (510, 16)}
AIM, BANDWIDTH_AIM = 3, 0.5

_held: list[Any] = []  # In each process: what it has built, for it to time.


def our_queries(graph: graphs.Graph, rounds: int, damping: float = 0.5) -> list[Any]:
    import raybp

    options = {"damping": damping, "tolerance": 0, "max_rounds": rounds}
    engine = raybp.Engine(graph.in_raybp()[0], device="cuda", **options)
    return [lambda: [engine.marginals().flat], lambda: [engine.most_probable().chosen]]


def build(name: str, seed: int, side: str) -> None:
    random = np.random.default_rng(seed)
    if name in LARGE_GRIDS:
        graph = graphs.grid(random, *LARGE_GRIDS[name])
        _held[:] = [graph, *(our_queries(graph, rounds) for rounds in (50, 250))]
        warming = [*_held[1], *_held[2]]
    else:
        graph = MODELS[name](random)
        assert graph.messages >= 10**6
        make = loopy.pgmax_model(graph) if side == "PGMax" else partial(our_queries, graph)
        # PGMax damps logs where raybp damps probabilities, so only undamped rounds are the same on both sides.
        _held[:] = make(5, 0.0)[0](), (warming := make(loopy.MODELS[name][1], 0.5))
    for query in warming:
        query()


def measure() -> list[tuple[float, np.ndarray]]:
    """Return the seconds and an answer of sum-product, and of max-sum."""
    timings = [best_of(5, query) for query in _held[1]]
    timings[0] = timings[0][0], _held[0]
    return [(seconds, np.concatenate([part.ravel() for part in answer])) for seconds, answer in timings]


def bytes_per_round(graph: graphs.Graph) -> int:
    """Count what a round must move. Factors read tables, indexes and beliefs, and read and write messages. Variables
    read indexes, messages and priors, and write beliefs. A binary message or belief is one number.
    """
    (variables, states), tables = graph.unary[0].shape, graph.factors[0][1]
    size = 8 * (1 if states == 2 else states)
    return tables.nbytes + graph.messages * (3 * size + 8) + variables * (3 * size + 4)


def measure_bandwidth(name: str) -> list[Row]:
    """A round's time is that of 200 more rounds in a query, over 200."""
    from numba import cuda

    source, target = (cuda.to_device(np.random.default_rng().random(2**26)) for _ in range(2))

    def copy() -> None:
        for _ in range(20):
            target.copy_to_device(source, stream=cuda.default_stream())
        cuda.synchronize()

    rate, found = 40 * source.nbytes / best_of(5, copy)[0], []
    for task, short, long in zip(("sum-product", "max-sum"), *_held[1:], strict=True):
        seconds = (best_of(3, long)[0] - best_of(3, short)[0]) / 200
        peer = f"a copy at {rate / 1e12:.2f} TB/s"
        found.append(
            Row(f"a round of {task}, {name}", peer, seconds, bytes_per_round(_held[0]) / rate, BANDWIDTH_AIM)
        )
    return found


def compare(seed: int, names: list[str], at_once: int) -> Iterator[Row]:
    for first in range(0, len(names), at_once):
        sides = {name: ["raybp"] + ["PGMax"] * (name in MODELS) for name in names[first : first + at_once]}
        pools = {
            (name, side): ProcessPoolExecutor(1, get_context("spawn"))
            for name in sides
            for side in sides[name]
        }
        for built in [pool.submit(build, name, seed, side) for (name, side), pool in pools.items()]:
            built.result()
        for name in sides:
            if name in LARGE_GRIDS:
                yield from pools[name, "raybp"].submit(measure_bandwidth, name).result()
            else:
                ours, theirs = (pools[name, side].submit(measure).result() for side in sides[name])
                yield from loopy.rows_of(name, ours, theirs, AIM)
        for pool in pools.values():
            pool.shutdown()


def main() -> None:
    known = [*MODELS, *LARGE_GRIDS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(known)} (default: all)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a fresh one")
    parser.add_argument("--at-once", type=int, default=1, help="graphs to build at the same time")
    options = parser.parse_args()
    for name in set(options.names).difference(known):
        parser.error(f"There is no graph {name!r}.")
    import jax

    from raybp._numba.gpu.device import gpu

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or each process would take most of the card.
    if jax.default_backend() == "cpu":
        parser.error("JAX sees no GPU. Install jax[cuda13].")
    print(f"{gpu().name}, JAX {jax.__version__}, seed {options.seed}", flush=True)
    agree = True
    for row in compare(options.seed, options.names or known, options.at_once):
        print(row, flush=True)
        agree &= row.agrees
    raise SystemExit(None if agree else "The answers differ.")


if __name__ == "__main__":
    main()
