"""Exact inference beside pyAgrum's LazyPropagation, on the same cores. Loading is not timed; planning is.

python benchmarks/exact.py [networks | heavy | cases ...]
"""

import gzip
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import alone, best_of, data_folder, peak_gib, timed, verdict

import raybp
from raybp.quantities import core_count

NETWORKS = (
    "andes",
    "pigs",
    "pathfinder",
    "water",
    "mildew",
    "barley",
    "diabetes",
    "munin",
    "munin2",
    "munin3",
    "munin4",
)


def path_of(name: str) -> Path:
    return data_folder() / "bnlearn" / f"{name}.bif.gz"


def peer_network(name: str) -> Any:
    import pyagrum

    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / "network.bif"
        plain.write_bytes(gzip.decompress(path_of(name).read_bytes()))
        return pyagrum.loadBN(str(plain))


def peer_engine(network: Any, threads: int) -> Any:
    import pyagrum

    engine = pyagrum.LazyPropagation(network)
    engine.setNumberOfThreads(threads)
    return engine


def compare(name: str) -> float:
    net, network = raybp.load(path_of(name)), peer_network(name)

    def peer_marginals(threads: int) -> np.ndarray:
        engine = peer_engine(network, threads)
        engine.makeInference()
        return np.concatenate([engine.posterior(variable).toarray() for variable in net.variables])

    ours, post = best_of(4, lambda: raybp.Engine(net).marginals())
    runs = (timed(lambda threads=threads: peer_marginals(threads)) for threads in (1, core_count()))
    theirs, expected = min(runs, key=lambda run: run[0])
    gap = np.abs(post.flat - expected).max()
    assert post.exact and gap < 1e-5, f"{name}: the answers differ by {gap}"
    print(
        f"{name:11} raybp {ours:6.3f} s  pyAgrum {theirs:6.3f} s  {theirs / ours:5.1f} times  within {gap:.0e}"
    )
    return theirs / ours


def networks() -> None:
    ratios = [compare(name) for name in NETWORKS]
    mean = np.exp(np.mean(np.log(ratios)))
    print(
        f"geometric mean {mean:.1f} (aim 5), least {min(ratios):.1f} (aim 1)  {verdict(mean >= 5 and min(ratios) >= 1)}"
    )


def solve_heavy(name: str) -> tuple[float, float]:
    seconds, post = timed(raybp.Engine(raybp.load(path_of(name))).marginals)
    assert post.exact
    return seconds, peak_gib()


def heavy() -> None:
    alone(solve_heavy, "barley")  # Fills the kernel cache.
    for name in ("munin1", "link"):
        seconds, gib = alone(solve_heavy, name)
        print(
            f"{name:7} all marginals {seconds:.2f} s (aim 5), {gib:.2f} GiB (aim 2)  {verdict(seconds < 5 and gib < 2)}"
        )
    seconds, _ = timed(lambda: raybp.load(path_of("munin")))
    print(f"munin loads in {seconds:.2f} s (aim 1)  {verdict(seconds < 1)}")


def cases() -> None:
    net, network, random = raybp.load(path_of("hepar2")), peer_network("hepar2"), np.random.default_rng(0)
    targets = net.variables[::9]
    rows = [
        {name: state for name, state in row.items() if name not in targets and random.random() >= 0.3}
        for row in raybp.Engine(net).sample(5000)
    ]

    def peer_loop() -> np.ndarray:
        engine, found = peer_engine(network, 1), []  # More threads only slow it on a network this small.
        engine.setTargets(set(targets))
        for row in rows:
            engine.setEvidence(row)
            engine.makeInference()
            found.append(np.concatenate([engine.posterior(target).toarray() for target in targets]))
        return np.array(found)

    ours, batch = best_of(4, lambda: raybp.Engine(net).batch_marginals(rows, targets))
    theirs, expected = timed(peer_loop)
    gap = np.abs(batch.table - expected).max()
    print(
        f"5,000 cases on hepar2, {len(targets)} targets: raybp {ours:.3f} s  pyAgrum {theirs:.2f} s  "
        f"{theirs / ours:.0f} times (aim 50)  within {gap:.0e}  {verdict(theirs >= 50 * ours and gap < 1e-5)}"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("networks", "heavy", "cases"):
        globals()[part]()
