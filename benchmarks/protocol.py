"""What a user's schedule costs for each update, beside the built-in one that it resembles. One thread."""

from collections.abc import Iterator

import numpy as np
from common import Row, best_of, print_rows

import raybp


class Flood:
    parallel = True

    def select(self, messages: raybp.Messages) -> np.ndarray:
        return np.arange(messages.count)


class WeightDecay:
    @staticmethod
    def priority(residual: float, sent: int) -> float:
        return residual / (1 + sent)


def rows(seed: int) -> Iterator[Row]:
    for side in (50, 300):
        grid = raybp.generate.ising(side, seed=seed)
        for plug_in, built_in, aim in ((WeightDecay, "residual", 0.5), (Flood, "synchronous", 0.25)):
            engines = (
                raybp.Engine(grid, schedule=each, tolerance=1e-5, threads=1) for each in (plug_in, built_in)
            )
            (ours, found), (theirs, expected) = (best_of(3, engine.marginals) for engine in engines)
            each = ours / found.stats.updates, theirs / expected.stats.updates
            agrees = abs(found.log_z / expected.log_z - 1) < 1e-4
            yield Row(f"an update by {plug_in.__name__}, {side} x {side} grid", built_in, *each, aim, agrees)


if __name__ == "__main__":
    print_rows(rows, __doc__)
