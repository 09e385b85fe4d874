"""Decode a (3, 6) LDPC code over a channel that flips bits, beside the `ldpc` package on the same words.

python examples/decoding.py [PICTURE.png] [BITS] [WORDS]
"""

import sys
import time
import warnings

import numpy as np
from ldpc import BpDecoder
from matplotlib.figure import Figure
from scipy.sparse import csr_matrix

import raybp
from raybp.kinds import Parity

BITS, WORDS = (int(sys.argv[i]) if len(sys.argv) > i else default for i, default in ((2, 30_000), (3, 20)))
FLIPS, ROUNDS = (0.07, 0.078, 0.081, 0.084, 0.087, 0.09), 50

checks = np.array([factor.scope for factor in raybp.generate.ldpc(BITS).factors() if len(factor.scope) > 1])
graph = raybp.FactorGraph()
bits = graph.add_variables(BITS)
graph.add_factors(checks, Parity())
engine = raybp.Engine(graph, schedule="synchronous", tolerance=0.1, max_rounds=ROUNDS)
# Past the code's threshold, words do not converge.
warnings.simplefilter("ignore", raybp.ApproximationWarning)


def with_raybp(word: np.ndarray, flip: float) -> np.ndarray:
    weights = np.where(word[:, None] == [0, 1], 1 - flip, flip)
    return engine.marginals(likelihood=(bits, weights)).probabilities(bits).argmax(axis=1)


matrix = csr_matrix((np.ones(checks.size, np.uint8), (np.repeat(np.arange(len(checks)), 6), checks.ravel())))
options = {"max_iter": ROUNDS, "bp_method": "product_sum", "input_vector_type": "received_vector"}
peers = {flip: BpDecoder(matrix, error_rate=flip, **options) for flip in FLIPS}
decoders = {"raybp": with_raybp, "ldpc": lambda word, flip: peers[flip].decode(word)}

# The all-zero word is sent, so every 1 that is left is an error.
random = np.random.default_rng(0)
received = {flip: (random.random((WORDS, BITS)) < flip).astype(np.uint8) for flip in FLIPS}
figure = Figure(figsize=(6.5, 4), layout="constrained")
axes = figure.subplots()
for (name, decode), style in zip(decoders.items(), ("o-", "x--"), strict=True):
    decode(received[FLIPS[0]][0], FLIPS[0])  # Loads the kernels.
    start = time.perf_counter()
    rates = [np.mean([decode(word, flip) for word in received[flip]]) for flip in FLIPS]
    milliseconds = 1000 * (time.perf_counter() - start) / (WORDS * len(FLIPS))
    print(f"{name:6} {milliseconds:6.1f} ms a word; bit error rates", *(f"{rate:.4f}" for rate in rates))
    axes.plot(FLIPS, rates, style, label=f"{name}: {milliseconds:.0f} ms a word")
axes.set(xlabel="Chance that the channel flips a bit", ylabel="Bits wrong after decoding")
axes.set_title(f"(3, 6) code of {BITS:,} bits, {WORDS} words a point")
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "decoding.png", dpi=90)
