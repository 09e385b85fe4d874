"""A second engine, which borrows the first one's actors, against the first: all of alarm's marginals on 2 actors."""

from collections.abc import Iterator

import numpy as np
from common import Row, data_folder, print_rows, timed

import raybp


def rows(seed: int) -> Iterator[Row]:
    net = raybp.load(next(data_folder().rglob("alarm.bif*")))
    evidence = {"BP": net.states("BP")[seed % 3]}

    def answer(cluster: raybp.Cluster | None) -> np.ndarray:
        with raybp.Engine(net, method="junction-tree", cluster=cluster) as engine:
            return engine.marginals(evidence=evidence).flat

    expected = answer(None)
    with raybp.Cluster(2) as cluster:  # So that the first engine below compiles nothing.
        answer(cluster)
    with raybp.Cluster(2) as cluster:
        (first, _), (second, found) = (timed(lambda: answer(cluster)) for _ in range(2))
    yield Row(
        "alarm, second engine on a cluster", "first engine", second, first, 5, np.allclose(found, expected)
    )


if __name__ == "__main__":
    print_rows(rows, __doc__)
