"""Hidden Markov models beside hmmlearn, from arrays to the answer, and the memory that a long chain takes.

python benchmarks/chains.py [--seed N]
"""

import argparse
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from common import Row, alone, peak_gib, timed

import raybp

SYMBOLS, REPEATS = 8, 5
AIMS = {3: 1, 24: 2}  # By the number of states.
SIZES = (100_000, 3), (200_000, 3), (600_000, 3), (200_000, 24)  # Steps and states.


class Chain(NamedTuple):
    start: np.ndarray
    transitions: np.ndarray
    emissions: np.ndarray
    symbols: np.ndarray


# A model, its hidden variables, and the conditions of a query.
Built = tuple[Any, np.ndarray, dict[str, Any]]


def random_chain(seed: int, steps: int, states: int) -> Chain:
    random = np.random.default_rng(seed)
    rows = random.dirichlet(np.ones(states), states + 1)
    return Chain(
        rows[0], rows[1:], random.dirichlet(np.ones(SYMBOLS), states), random.integers(SYMBOLS, size=steps)
    )


def hidden(chain: Chain, model: Any, stacked: bool = False) -> tuple[np.ndarray, Callable[..., Any]]:
    """Add the hidden variables. Return them, and the model's way of adding tables."""
    x = model.add_variables(chain.symbols.size, states=chain.start.size)
    add = model.add_tables if isinstance(model, raybp.BayesianNetwork) else model.add_factors
    add(x[:1, None], chain.start)
    shape = (x.size - 1, *chain.transitions.shape)
    add(
        np.stack([x[:-1], x[1:]], axis=1),
        np.broadcast_to(chain.transitions, shape) if stacked else chain.transitions,
    )
    return x, add


def with_unary_factors(chain: Chain, stacked: bool = False) -> Built:
    x, add = hidden(chain, model := raybp.FactorGraph(), stacked)
    add(x[:, None], chain.emissions.T.take(chain.symbols, axis=0))
    return model, x, {}


def with_log_tables(chain: Chain) -> Built:
    x, add = hidden(chain, model := raybp.FactorGraph())
    add(x[:, None], log_tables=np.log(chain.emissions.T).take(chain.symbols, axis=0))
    return model, x, {}


def with_likelihoods(chain: Chain) -> Built:
    x, _ = hidden(chain, model := raybp.BayesianNetwork())
    return model, x, {"likelihood": (x, chain.emissions.T.take(chain.symbols, axis=0))}


def with_evidence(chain: Chain) -> Built:
    x, add = hidden(chain, model := raybp.BayesianNetwork())
    y = model.add_variables(x.size, states=SYMBOLS)
    add(np.stack([x, y], axis=1), chain.emissions)
    return model, x, {"evidence": (y, chain.symbols)}


WAYS = {
    "unary factors": with_unary_factors,
    "log tables": with_log_tables,
    "likelihoods": with_likelihoods,
    "evidence": with_evidence,
    "a table each": partial(with_unary_factors, stacked=True),
}


def in_raybp(build: Callable[[Chain], Built], chain: Chain, viterbi: bool) -> tuple[float, np.ndarray]:
    model, x, conditions = build(chain)
    if viterbi:
        best = raybp.Engine(model).most_probable(**conditions)
        return best.log_score, best.states(x)
    post = raybp.Engine(model).marginals(**conditions)
    return post.log_z, post.probabilities(x)


def in_hmmlearn(chain: Chain, viterbi: bool) -> tuple[float, np.ndarray]:
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(chain.start.size, n_features=SYMBOLS, implementation="scaling")
    model.startprob_, model.transmat_, model.emissionprob_ = chain[:3]
    return (model.decode if viterbi else model.score_samples)(chain.symbols[:, None])


def path_score(chain: Chain, path: np.ndarray) -> float:
    terms = (
        chain.start[path[:1]],
        chain.transitions[path[:-1], path[1:]],
        chain.emissions[path, chain.symbols],
    )
    return float(np.log(np.concatenate(terms)).sum())


def compare(way: str, chain: Chain, viterbi: bool) -> Row:
    sides = partial(in_raybp, WAYS[way], chain, viterbi), partial(in_hmmlearn, chain, viterbi)
    seconds = np.min([[timed(side)[0] for side in sides] for _ in range(REPEATS)], axis=0)
    (total, found), (expected_total, expected) = (side() for side in sides)
    if viterbi:  # Paths can tie.
        found, expected = path_score(chain, found), expected_total
    agrees = np.isclose(total, expected_total, rtol=1e-10) and np.allclose(
        found, expected, rtol=1e-9, atol=1e-9
    )
    states = chain.start.size
    work = f"chain of {chain.symbols.size:,}, {states} states, {way}, {'Viterbi' if viterbi else 'marginals'}"
    return Row(work, "hmmlearn", *seconds, AIMS.get(states, 1), bool(agrees))


def memory_of(seed: int, way: str) -> float:
    chain = random_chain(seed, 10**6 // (2 if way == "evidence" else 1), 3)
    for viterbi in (False, True):
        in_raybp(WAYS[way], chain, viterbi)
    return peak_gib()


def rows(seed: int) -> Iterator[Row]:
    for steps, states in SIZES:
        chain = random_chain(seed, steps, states)
        # hmmlearn has one transition table. A copy for each step is only the same work while tables are small.
        for way in [way for way in WAYS if way != "a table each" or states < 8]:
            yield from (compare(way, chain, viterbi) for viterbi in (False, True))
    for way in ("unary factors", "evidence", "a table each"):
        yield Row(
            f"chain of a million variables, {way}", "limit", alone(memory_of, seed, way), 0.4, unit="GiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    seed = parser.parse_args().seed
    print(f"seed {seed}")
    for row in rows(seed):
        print(row, flush=True)
