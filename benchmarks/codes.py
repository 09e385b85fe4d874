"""Decoding words of an LDPC code beside the `ldpc` package: one at a time, and as a batch.

python benchmarks/codes.py
"""

import warnings
from collections.abc import Iterator

import ldpc
import numpy as np
from common import Row, best_of

import raybp

FLIP, WORDS, ROUNDS = 0.05, 200, 50


def compare(size: int, seed: int) -> Iterator[Row]:
    warnings.simplefilter("ignore", raybp.ApproximationWarning)
    random = np.random.default_rng(seed)
    checks = next(g.scopes for g in raybp.generate.ldpc(size, seed=seed).freeze().groups if g.arity > 1)
    code, matrix = raybp.FactorGraph(), np.zeros((len(checks), size), np.uint8)
    bits = code.add_variables(size)
    code.add_factors(checks, raybp.kinds.Parity())
    np.put_along_axis(matrix, checks, 1, axis=1)
    received = (random.random((WORDS, size)) < FLIP).astype(np.uint8)
    weights = np.array([[1 - FLIP, FLIP], [FLIP, 1 - FLIP]])[received]
    decoder = ldpc.BpDecoder(
        matrix,
        error_rate=FLIP,
        max_iter=ROUNDS,
        bp_method="product_sum",
        input_vector_type="received_vector",
    )
    engine = raybp.Engine(code, schedule="synchronous", max_rounds=ROUNDS)
    ways = {
        "one at a time": (
            lambda: [engine.marginals(likelihood=(bits, w)).probabilities(bits) for w in weights],
            1,
        ),
        "as a batch": (
            lambda: engine.batch_marginals(likelihoods=(bits, weights)).probabilities(bits),
            5,
        ),
    }
    theirs, decoded = best_of(3, lambda: np.array([decoder.decode(word) for word in received]))
    for way, (work, aim) in ways.items():
        ours, beliefs = best_of(3, work)
        agrees = np.mean((np.argmax(beliefs, axis=2) == decoded).all(axis=1)) > 0.97
        yield Row(f"LDPC words of {size:,} bits, {way}", "ldpc", ours / WORDS, theirs / WORDS, aim, agrees)


def rows(seed: int) -> Iterator[Row]:
    for size in (1008, 6000):
        yield from compare(size, seed)


if __name__ == "__main__":
    for row in rows(0):
        print(row, flush=True)
