"""Counterfactuals, against running a structural model twice on every state of its background."""

import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_cli import run  # noqa: F401

import raybp


def random_mechanisms(random):
    """Return each variable's (parents, weights of its private noise, state by parents and noise), and the sizes."""
    sizes, mechanisms = random.integers(2, 4, random.integers(3, 7)).tolist(), []
    for variable, size in enumerate(sizes):
        parents = sorted(random.permutation(variable)[: random.integers(1, 4) * (variable > 1)].tolist())
        noise = random.dirichlet(np.ones(size if not parents else 1 if random.random() < 0.6 else 3))
        outcome = random.integers(size, size=[*(sizes[p] for p in parents), noise.size])
        mechanisms.append((parents, noise, outcome if parents else np.arange(size)))
    return mechanisms, sizes


def world(mechanisms, noises, do):
    states = []
    for variable, (parents, _, outcome) in enumerate(mechanisms):
        states.append(do.get(variable, int(outcome[(*(states[p] for p in parents), noises[variable])])))
    return states


def test_every_answer_matches_enumeration_whatever_the_noise_that_the_tables_hide():
    answered = refused = 0
    for seed in range(150):
        random = np.random.default_rng(seed)
        (mechanisms, sizes), net = random_mechanisms(random), raybp.BayesianNetwork()
        net.add_variables(len(sizes), np.array(sizes))
        for variable, (parents, noise, outcome) in enumerate(mechanisms):
            net.add_table(variable, noise @ np.eye(sizes[variable])[outcome], parents)

        def some(most):
            return random.permutation(len(sizes))[: random.integers(1, most + 1)].tolist()  # noqa: B023

        actual = world(mechanisms, [0] * len(sizes), {})
        evidence, do = {v: actual[v] for v in some(4)}, {v: int(random.integers(sizes[v])) for v in some(2)}
        likelihood, asked = {v: random.random(sizes[v]) for v in some(2) * (seed % 2)}, some(6)
        expected = [np.zeros(size) for size in sizes]
        for noises in itertools.product(*(range(noise.size) for _, noise, _ in mechanisms)):
            seen = world(mechanisms, noises, {})
            weight = np.prod([noise[at] for (_, noise, _), at in zip(mechanisms, noises, strict=True)])
            weight *= all(seen[v] == state for v, state in evidence.items())
            weight *= np.prod([row[seen[v]] for v, row in likelihood.items()])
            for own, state in zip(expected, world(mechanisms, noises, do), strict=True):
                own[state] += weight
        engine = raybp.Engine(net, cluster=None if seed % 5 else raybp.SimulatedCluster(2))
        try:
            found = engine.counterfactual(asked, evidence=evidence, likelihood=likelihood, do=do)
        except raybp.ModelError:
            assert any(parents and noise.size > 1 for parents, noise, _ in mechanisms)
            refused += 1
            continue
        answered += 1
        assert found.exact and sorted(found) == sorted(asked)
        assert found.log_z == pytest.approx(np.log(expected[0].sum()), abs=1e-9)
        for variable in asked:
            assert_allclose(found.probabilities(variable), expected[variable] / expected[0].sum(), atol=1e-9)
    assert answered > 100 and refused > 10


def test_a_random_descendant_is_refused_only_where_it_matters(cases):
    engine, seen = raybp.Engine(raybp.load(cases / "farm.bif")), {"Feed": "no", "Crop": "big"}
    with pytest.raises(raybp.ModelError, match=r"can change Crop, .* Add a root .* CropNoise"):
        engine.counterfactual("Crop", evidence=seen, do={"Feed": "yes"})
    assert engine.counterfactual("Crop", evidence=seen, do={"Feed": "no"})["Crop"]["big"] == 1
    assert engine.counterfactual("Crop", evidence={"Feed": "no"}, do={"Feed": "yes"}).exact
    with pytest.raises(raybp.InputError, match="needs do"):
        engine.counterfactual("Crop", evidence=seen)
    with pytest.raises(raybp.InputError, match="needs a belief network"):
        raybp.Engine(raybp.generate.ising(2)).counterfactual(do={0: 1})


@pytest.mark.parametrize("width", [2, 40])
def test_gates_are_functions_and_noisy_ones_are_not(width):
    net = raybp.BayesianNetwork()
    causes = net.add_variables(width, 2)
    net.add_variable("Alarm", 2)
    net.add_tables(causes[:, None], [0.9, 0.1])
    noisy = net.copy()
    net.add_table("Alarm", raybp.kinds.Or(), causes)
    noisy.add_table("Alarm", raybp.kinds.NoisyOr([0.9] * width), causes)
    query = {"evidence": {0: 1, "Alarm": 1}, "do": {0: 0}}
    assert raybp.Engine(net).counterfactual(**query)["Alarm"][0] == pytest.approx(0.9 ** (width - 1))
    with pytest.raises(raybp.ModelError, match="not a function"):
        raybp.Engine(noisy).counterfactual(**query)
    with pytest.raises(raybp.ImpossibleEvidenceError, match="0=1, Alarm=0"):
        raybp.Engine(net).counterfactual(evidence={0: 1, "Alarm": 0}, do={0: 0})


def test_on_the_command_line(run, tmp_path):  # noqa: F811
    net = raybp.BayesianNetwork()
    net.add_variables(["Luck", "Drug", "Well"], ["no", "yes"])
    net.add_table("Luck", [0.25, 0.75])
    net.add_table("Drug", [0.5, 0.5])
    net.add_table("Well", np.eye(2)[[[0, 1], [1, 0]]], ["Luck", "Drug"])
    raybp.save(net, tmp_path / "m.bif")
    query = "-e", "Drug=no", "-e", "Well=no", "--do", "Drug=yes", "--format", "json"
    found = json.loads(run("counterfactual", tmp_path / "m.bif", "Well", *query).out)
    assert found["marginals"] == {"Well": {"no": 0, "yes": 1}}
    refusal = run("counterfactual", "farm.bif", "-e", "Crop=big", "--do", "Feed=yes")
    assert refusal.status == 2 and "Add a root" in refusal.err
