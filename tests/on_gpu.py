"""What the tests of device="cuda" share. They run on a GPU where there is one, and on numba's simulator elsewhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import raybp
from raybp._numba.gpu import device

MARKS = [
    pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning"),
    pytest.mark.usefixtures("poisoned"),
]
ROUNDS = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 3}
IS_REAL = type(device.gpu()).__name__ == "CudaGpu"


def outcome(model, task, query, **options):
    """Return the beliefs after the last round, log Z or the score, and the result; or the kind of error."""
    try:
        result = getattr(raybp.Engine(model, trace="beliefs", **options), task)(**query)
    except (raybp.ImpossibleEvidenceError, raybp.RunError) as error:
        return type(error)
    beliefs = result.trace.rounds[-1].beliefs if result.trace.rounds else np.zeros(0)
    return beliefs, result.log_z if task == "marginals" else result.log_score, result


def assert_as_on_the_cpu(model, task, query=None, note="", within=1e-12, **options):
    cpu, gpu = (outcome(model, task, query or {}, device=name, **options) for name in ("cpu", "cuda"))
    if isinstance(cpu, type) or isinstance(gpu, type):
        assert cpu is gpu, note
        return None
    assert_allclose(gpu[0], cpu[0], 0, within, err_msg=str(note))
    assert gpu[1] == pytest.approx(cpu[1], rel=1e-12, abs=1e-11), note
    assert (gpu[2].converged, gpu[2].stats.rounds) == (cpu[2].converged, cpu[2].stats.rounds), note
    assert gpu[2].stats.residual == pytest.approx(cpu[2].stats.residual, abs=within), note
    assert task == "marginals" or gpu[2].to_dict()["assignment"] == cpu[2].to_dict()["assignment"], note
    assert (cpu[2].stats.device, gpu[2].stats.device) == ("cpu", "cuda")
    return gpu[2]


def ring(count, states, steps=(1, 3), spread=0.5, seed=0):
    random, graph = np.random.default_rng(seed), raybp.FactorGraph()
    x = graph.add_variables(count, states=states)
    graph.add_factors(x[:, None], log_tables=random.normal(size=(count, states)))
    for step in steps:
        logs = random.normal(0, spread, (count, states, states))
        graph.add_factors(np.stack([x, np.roll(x, step)], axis=1), log_tables=logs)
    return graph
