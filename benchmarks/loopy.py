"""Synchronous rounds beside PGMax on the same models and cores: the whole query, warm, with damping 0.5.

python benchmarks/loopy.py [NAME ...]
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import graphs
import numpy as np
from common import Row, alone, best_of, peak_gib, timed

# name: (how to draw it, rounds, the ratio aimed at)
MODELS: dict[str, tuple[Any, int, int]] = {
    "grid-2": (lambda random: graphs.grid(random, 200), 200, 10),
    "grid-4": (lambda random: graphs.grid(random, 200, 4), 100, 10),
    "grid-16": (lambda random: graphs.grid(random, 100, 16), 50, 10),
    "one-triple": (lambda random: graphs.grid_and_a_triple(random, 200), 100, 5),
    "zeros-2": (lambda random: graphs.grid_with_zeros(random, 200), 100, 5),
    "zeros-3": (lambda random: graphs.grid_with_zeros(random, 150, 3), 100, 5),
    "mixed": (lambda random: graphs.mixed_grid(random, 150), 100, 5),
    "triples": (lambda random: graphs.sparse(random, 30_000, 3), 100, 5),
    "hubs-5": (lambda random: graphs.power_law(random, 20_000, 5), 50, 5),
    "spread-2": (lambda random: graphs.grid(random, 200, 2, 40.0), 100, 5),
    "spread-4": (lambda random: graphs.grid(random, 150, 4, 40.0), 50, 5),
    "potts-5": (lambda random: graphs.potts_grid(random, 150, 5), 50, 5),
    "sparse": (lambda random: graphs.sparse(random, 100_000), 100, 5),
    "rbm": (lambda random: graphs.rbm(random, 500), 100, 5),
}


def our_queries(graph: graphs.Graph, rounds: int, damping: float = 0.5) -> list[Any]:
    import raybp

    model, variables = graph.in_raybp()
    engine = raybp.Engine(model, schedule="synchronous", damping=damping, tolerance=0, max_rounds=rounds)
    return [
        lambda: list(map(engine.marginals().probabilities, variables)),
        lambda: list(map(engine.most_probable().states, variables)),
    ]


def pgmax_model(graph: graphs.Graph) -> Callable[[int, float], list[Any]]:
    """Build the model, and return a function that compiles its two queries for some rounds and a damping."""
    import jax
    import jax.extend

    jax.lib.xla_bridge = jax.extend.backend  # PGMax 0.6.1 predates this JAX, on which it is far faster.
    from pgmax import fgraph, fgroup, infer, vgroup

    groups = [vgroup.NDVarArray(num_states=rows.shape[1], shape=(len(rows),)) for rows in graph.unary]
    model, listed = fgraph.FactorGraph(variable_groups=groups), [each for g in groups for each in g[:]]
    for scopes, tables in graph.factors:
        configs = np.indices(tables.shape[1:]).reshape(scopes.shape[1], -1).T
        logs = np.broadcast_to(np.maximum(tables, -1e6).reshape(len(tables), -1), (len(scopes), len(configs)))
        members = [[listed[variable] for variable in scope] for scope in scopes.tolist()]
        model.add_factors(fgroup.EnumFactorGroup(members, factor_configs=configs, log_potentials=logs))
    bp = infer.build_inferer(model.bp_state, backend="bp")
    start = jax.device_put(bp.init(evidence_updates=dict(zip(groups, graph.unary, strict=True))))

    def query(rounds: int, damping: float, temperature: float, read: Any) -> Any:
        def run(state: Any) -> Any:
            found = read(
                bp.get_beliefs(bp.run(state, num_iters=rounds, damping=damping, temperature=temperature))
            )
            return [found[group] for group in groups]

        compiled, arguments = jax.jit(run), [start]
        # As constants, the indexes of a large graph are too much to compile.
        if jax.default_backend() != "cpu":
            traced = jax.make_jaxpr(run)(start)
            compiled = jax.jit(lambda known, given: jax.core.eval_jaxpr(traced.jaxpr, known, *given))
            arguments = [jax.device_put(traced.consts), jax.tree.leaves(start)]
        return lambda: list(map(np.asarray, compiled(*arguments)))

    return lambda *rule: [query(*rule, 1.0, infer.get_marginals), query(*rule, 0.0, infer.decode_map_states)]


def pgmax_queries(graph: graphs.Graph, rounds: int, damping: float = 0.5) -> list[Any]:
    return pgmax_model(graph)(rounds, damping)


def measure(build: Any, name: str, seed: int) -> list[tuple[float, np.ndarray]]:
    """Return the seconds and an answer of sum-product, and of max-sum."""
    draw, rounds, _ = MODELS[name]
    graph = draw(np.random.default_rng(seed))
    timings = [best_of(3 if build is pgmax_queries else 8, query) for query in build(graph, rounds)]
    # PGMax damps logs where raybp damps probabilities, so only undamped rounds are the same on both sides.
    timings[0] = timings[0][0], build(graph, 5, 0.0)[0]()
    return [(seconds, np.concatenate([part.ravel() for part in answer])) for seconds, answer in timings]


def compare(name: str, seed: int) -> Iterator[Row]:
    ours, theirs = (alone(measure, build, name, seed) for build in (our_queries, pgmax_queries))
    return rows_of(name, ours, theirs, MODELS[name][-1])


def rows_of(name: str, ours: Any, theirs: Any, aim: int) -> Iterator[Row]:
    # Where max-sum has not settled, PGMax takes each variable's best state and raybp conditions in sequence.
    shares = {"sum-product": 1.0, "max-sum": 0.85}
    for task, (seconds, answer), (peer, other) in zip(shares, ours, theirs, strict=True):
        agrees = np.mean(np.abs(answer - other) < 1e-3) >= shares[task]
        yield Row(f"synchronous {task}, {name}", "PGMax", seconds, peer, aim, agrees)


def first_round(build: Any, seed: int) -> tuple[float, float]:
    """Return the seconds from a large grid's arrays through a first round, and the peak memory."""
    graph = graphs.grid(np.random.default_rng(seed), 1000)
    return timed(lambda: build(graph, 1)[0]())[0], peak_gib()


def rows(seed: int, names: Any = (*MODELS, "large")) -> Iterator[Row]:
    for name in names:
        if name != "large":
            yield from compare(name, seed)
            continue
        ours, theirs = (alone(first_round, build, seed) for build in (our_queries, pgmax_queries))
        yield Row("1000 x 1000 grid, from arrays through one round", "PGMax", ours[0], theirs[0], 5)
        yield Row("its peak memory", "PGMax", ours[1], theirs[1], 5, unit="GiB")


if __name__ == "__main__":
    for row in rows(0, sys.argv[1:] or (*MODELS, "large")):
        print(row, flush=True)
