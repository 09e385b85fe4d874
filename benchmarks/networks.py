"""The bnlearn networks in raybp and in pyAgrum, and cases drawn from them."""

import gzip
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from common import data_folder

import raybp


def names() -> list[str]:
    """Return every network's name, the smallest file first."""
    paths = sorted((data_folder() / "bnlearn").glob("*.bif.gz"), key=lambda path: path.stat().st_size)
    return [path.name.removesuffix(".bif.gz") for path in paths]


def path_of(name: str) -> Path:
    return data_folder() / "bnlearn" / f"{name}.bif.gz"


def unpacked(name: str, folder: str) -> str:
    """Write a network as plain BIF, which is all that the peers read, and return its path."""
    path = Path(folder) / f"{name}.bif"
    path.write_bytes(gzip.decompress(path_of(name).read_bytes()))
    return str(path)


@cache
def in_raybp(name: str) -> Any:
    return raybp.load(path_of(name))


@cache
def in_pyagrum(name: str) -> Any:
    """It is built from arrays, since pyAgrum's reader rounds to float32 and refuses some names of states."""
    import pyagrum

    net, network = in_raybp(name), pyagrum.BayesNet()
    for variable in net.variables:
        network.add(pyagrum.LabelizedVariable(variable, "", list(net.states(variable))))
    network.beginTopologyTransformation()
    for variable in net.variables:
        for parent in reversed(net.parents(variable)):  # Its first axis is the fastest.
            network.addArc(parent, variable)
    network.endTopologyTransformation()
    for variable in net.variables:
        network.cpt(variable).fillWith(net.table(variable).ravel().tolist())
    return network


def lazy_propagation(name: str, threads: int = 1) -> Any:
    """More threads only slow pyAgrum's small queries."""
    import pyagrum

    engine = pyagrum.LazyPropagation(in_pyagrum(name))
    engine.setNumberOfThreads(threads)
    return engine


def draw_cases(random: Any, name: str, count: int, observed: int, hidden: list[str]) -> list[dict[str, str]]:
    """Return possible cases. Each observes its own choice of so many variables, none of them `hidden`."""
    net, drawn = in_raybp(name), {}

    def draw(variable: str) -> np.ndarray:
        if variable not in drawn:
            rows = net.table(variable)[tuple(map(draw, net.parents(variable)))].cumsum(axis=-1)
            drawn[variable] = (rows <= random.random((count, 1)) * rows[..., -1:]).sum(axis=1)
        return drawn[variable]

    others = [variable for variable in net.variables if variable not in hidden]
    cells = [np.array(net.states(variable), object)[draw(variable)] for variable in others]
    chosen = random.random((count, len(others))).argsort(axis=1)[:, :observed].tolist()
    return [{others[at]: cells[at][case] for at in own} for case, own in enumerate(chosen)]
