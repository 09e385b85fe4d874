"""`auto` with no limit, on graphs too wide for an exact answer: it aims at 2 s, and at converging wherever `bp` does.

The answers agree if they are near those of plain propagation, or for MAP score at least as high.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import graphs
import numpy as np
from common import Row, data_folder, timed

import raybp

AIM_SECONDS = 2.0


def cora(strength: float) -> graphs.Graph:
    folder = data_folder() / "graphs" / "cora"
    edges = np.loadtxt(folder / "edges.csv", int, delimiter=",", skiprows=1)
    priors = np.loadtxt(folder / "priors.csv", delimiter=",", skiprows=1)[:, 1:]
    return graphs.Graph([np.log(priors)], [(edges, strength * np.eye(priors.shape[1])[None])])


def agrees(task: str, ours: Any, plain: Any) -> bool:
    if not plain.converged:
        return True
    if task == "most_probable":
        return ours.converged and ours.log_score >= plain.log_score - 1e-6
    if task == "log_z":
        return ours.converged and abs(ours.value - plain.value) < 0.01 * abs(plain.value)
    return ours.converged and np.abs(ours.flat - plain.flat).mean() < 0.02


def rows(seed: int) -> Iterator[Row]:
    random = np.random.default_rng(seed)
    side, count = int(random.integers(70, 100)), int(random.integers(3000, 9000))
    models = {
        "90 x 90 Ising grid": graphs.ising(random, 90),
        f"{side} x {side} grid": graphs.grid(random, side),
        "Cora": cora(random.uniform(0.8, 2.0)),
        f"power-law graph of {count:,}, 3 states": graphs.power_law(random, count, 3),
        "45 x 45 Potts grid, 5 states": graphs.potts_grid(random, 45, 5),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", raybp.ApproximationWarning)
        for name, graph in models.items():
            model = graph.in_raybp()[0]
            for task in ("marginals", "log_z", "most_probable"):
                rounds = 100 if task == "most_probable" else 1000  # Max-sum mostly converges early or never.
                plain = getattr(raybp.Engine(model, method="bp", max_rounds=rounds), task)()
                seconds, ours = timed(getattr(raybp.Engine(model), task))
                if seconds > AIM_SECONDS:  # It may have been compiling.
                    seconds, ours = timed(getattr(raybp.Engine(model), task))
                yield Row(
                    f"auto, {task}: {name}", "the aim", seconds, AIM_SECONDS, agrees=agrees(task, ours, plain)
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    for row in rows(parser.parse_args().seed):
        print(row, flush=True)


if __name__ == "__main__":
    main()
