"""What the tests of stores share."""

import sys

import numpy as np
import pytest

import raybp
from raybp.__main__ import main


def in_parts(patch):
    """Treat every store as too large for one process."""
    patch.setattr("raybp.store.model.SMALL_NODES", -1)


def stored(model, folder, parts=3):
    raybp.save(model, folder / "model.raybp", parts=parts)
    return raybp.load(folder / "model.raybp")


def content(model):
    """Everything about a model, as plain values."""
    variables = [(name, model.states(name)) for name in model.variables]
    factors = [(f.name, f.scope, f.kind, f.log_table.tolist()) for f in model.factors()]
    return type(model), model.name, variables, factors


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shuffled_grid(size, seed=0):
    """A grid whose ids say nothing about who is whose neighbour."""
    random, graph = np.random.default_rng(seed), raybp.FactorGraph()
    sites = random.permutation(graph.add_variables(size * size)).reshape(size, size)
    graph.add_factors(sites.reshape(-1, 1), log_tables=random.normal(size=(size * size, 2)))
    for first, second in ((sites[1:], sites[:-1]), (sites[:, 1:], sites[:, :-1])):
        pairs = np.stack([first.ravel(), second.ravel()], axis=1)
        graph.add_factors(pairs, log_tables=0.3 * random.normal(size=(len(pairs), 2, 2)))
    return graph


def command(capsys, *arguments):
    """Run the command line in this process. Return its status, output and notes."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["raybp", *map(str, arguments)])
        for name in ("gc.freeze", "gc.set_threshold", "signal.signal"):
            patch.setattr(name, lambda *_: None)
        main()
    return (stop.value.code, *capsys.readouterr())
