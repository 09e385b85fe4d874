"""Fitting belief networks: an iteration of EM beside pyAgrum's, and memory and time for a million cases."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from common import Row, alone, best_of, peak_gib, print_rows, timed
from networks import in_pyagrum, in_raybp

import raybp

ITERATIONS = 2  # pyAgrum takes seconds for each.


def drawn(name: str, count: int, blank: float, random: Any) -> pd.DataFrame:
    table = raybp.Engine(in_raybp(name)).sample(count, seed=int(random.integers(2**31))).to_pandas()
    return table.mask(random.random(table.shape) < blank)


def with_tables(name: str, table_of: Any) -> Any:
    """Return the network with the table that `table_of` gives for each variable."""
    net = in_raybp(name)
    other = net.with_same_variables(raybp.BayesianNetwork)
    for variable in net.variables:
        other.add_table(
            variable, np.reshape(table_of(variable), net.table(variable).shape), net.parents(variable)
        )
    return other


def table_in(network: Any, name: str, variable: str) -> np.ndarray:
    """Return a table that pyAgrum has learnt, which orders the parents afresh, with raybp's axes."""
    return network.cpt(variable).reorganize([variable, *reversed(in_raybp(name).parents(variable))]).toarray()


def beside_pyagrum(name: str, seed: int, iterations: int = ITERATIONS) -> Row:
    """Both climb from one random start with a pseudocount of 1. Only raybp's time includes reading the file."""
    import pyagrum

    net, random = in_raybp(name), np.random.default_rng(seed)
    start = with_tables(name, lambda v: random.dirichlet([5] * len(net.states(v)), net.table(v).shape[:-1]))
    theirs, held_out = pyagrum.BayesNet(in_pyagrum(name)), drawn(name, 5000, 0.0, random)
    for variable in net.variables:
        theirs.cpt(variable).fillWith(start.table(variable).ravel().tolist())
    with tempfile.TemporaryDirectory() as folder:
        drawn(name, 2000, 0.25, random).to_csv(path := f"{folder}/cases.csv", index=False, na_rep="?")
        seconds, fit = best_of(
            5, lambda: raybp.fit(start, path, missing="?", max_iterations=iterations, tolerance=0)
        )
        learner = pyagrum.BNLearner(path, theirs, ["?"])
    learner.useSmoothingPrior(1.0)
    learner.useEM(1e-12, 0.0)
    learner.EMsetMaxIter(iterations)
    their_seconds, learnt = timed(lambda: learner.learnParameters(theirs, False))
    models = fit.model, with_tables(name, lambda variable: table_in(learnt, name, variable))
    scores = [raybp.Engine(model).batch_marginals(held_out, []).log_z.mean() for model in models]
    work = f"an iteration of EM on {name} (held out: {scores[0]:.4f}, {scores[1]:.4f})"
    return Row(
        work,
        "pyAgrum",
        seconds / iterations,
        their_seconds / learner.EMnbrIterations(),
        50,
        abs(scores[0] - scores[1]) < 1e-3,
    )


def fit_alone(path: str) -> tuple[float, float]:
    """Return the seconds for reading and for two iterations, and the peak memory."""
    seconds, _ = timed(
        lambda: raybp.fit(in_raybp("alarm"), path, max_iterations=2, tolerance=0, keep_zeros=True)
    )
    return seconds, peak_gib()


def growth(seed: int) -> Iterator[Row]:
    """Fit a CSV file of 200,000 cases and then one of a million, each in a process of its own."""
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        drawn("alarm", 200_000, 0.25, random).to_csv(path := f"{folder}/cases.csv", index=False)
        few_seconds, few_peak = alone(fit_alone, path)
        for _ in range(4):
            drawn("alarm", 200_000, 0.25, random).to_csv(path, index=False, header=False, mode="a")
        seconds, peak = alone(fit_alone, path)
    yield Row("peak memory for a million cases of alarm", "a fifth of them", peak, few_peak, 0.95, unit="GiB")
    yield Row("reading those, and 2 iterations", "5 times a fifth", seconds, 5 * few_seconds, 0.8)


def counting(seed: int) -> Row:
    """pyAgrum reads the same file, and counts."""
    import pyagrum

    with tempfile.TemporaryDirectory() as folder:
        drawn("alarm", 200_000, 0.0, np.random.default_rng(seed)).to_csv(
            path := f"{folder}/cases.csv", index=False
        )

        def count() -> Any:
            learner = pyagrum.BNLearner(path, in_pyagrum("alarm"))
            learner.useSmoothingPrior(1.0)
            return learner.learnParameters(in_pyagrum("alarm"), False)

        (seconds, fit), (their_seconds, learnt) = (
            best_of(2, lambda: raybp.fit(in_raybp("alarm"), path)),
            best_of(2, count),
        )
    agrees = all(np.allclose(fit.model.table(v), table_in(learnt, "alarm", v)) for v in fit.model.variables)
    return Row(
        "200,000 complete cases of alarm from a CSV file", "pyAgrum", seconds, their_seconds, 1, agrees
    )


def rows(seed: int) -> Iterator[Row]:
    yield beside_pyagrum("alarm", seed)
    yield beside_pyagrum("insurance", seed)
    yield counting(seed)
    yield from growth(seed)


if __name__ == "__main__":
    print_rows(rows, __doc__)
