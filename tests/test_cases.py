"""Small inputs modelled on faults in other tools, and the public reference answers."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import raybp
from raybp.formats.uai_queries import read_result

CASES = json.loads((Path(__file__).parent / "cases" / "cases.json").read_text())
CAUSES = {
    "impossible-evidence": "probability zero.*table of Lamp rules out Power=no",
    "bif-missing-row": "Late.*Size=l, Rush=no",
}


def answer(case, folder, **options):
    engine = raybp.Engine(raybp.load(folder / case["model"]), **options)
    query, variables = {key: case.get(key) for key in ("evidence", "likelihood", "do")}, case.get("query")
    if case["task"] == "logz":
        return engine.log_z(**query).value
    ask = {"map": engine.most_probable, "mmap": engine.most_probable, "joint": engine.joint}.get(
        case["task"], engine.marginals
    )
    return ask(variables, **query).to_dict()


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "elimination"}, {"method": "junction-tree", "cluster": raybp.SimulatedCluster(3)}],
    ids=str,
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, options, cases):
    expected = case["expect"]
    if case["task"] == "error":
        with pytest.raises(raybp.InputError, match=CAUSES[case["id"]]):
            answer(case, cases, **options)
        return
    found = answer(case, cases, **options)
    if case["task"] == "marginals":
        assert found["marginals"] == {name: pytest.approx(each, abs=1e-12) for name, each in expected.items()}
    elif case["task"] == "logz":
        assert found == pytest.approx(expected, abs=1e-9)
    elif case["task"] == "joint":
        assert_allclose(np.ravel(found["table"]), expected)
    else:
        assert found["assignment"] in expected["assignments"]
        assert found["log_score"] == pytest.approx(expected["log_score"])


def test_bnlearn_reference_answers(data):
    for entry in json.loads((data / "bnlearn" / "answers.json").read_text()):
        engine = raybp.Engine(raybp.load(data / "bnlearn" / entry["model"]))
        query = {"evidence": entry["evidence"], "do": entry["do"]}
        post = engine.marginals(**query)
        for name, expected in entry["marginals"].items():
            assert post[name] == pytest.approx(expected, abs=1e-7)
        assert post.exact and post.log_z == pytest.approx(entry["log_z"], abs=1e-5)
        assert engine.most_probable(**query).log_score == pytest.approx(entry["map_log_score"], abs=1e-5)


@pytest.mark.parametrize(
    "name", ["Alchemy_11", "Grids_13", "ObjectDetection_11", "Pedigree_11", "Promedus_17", "linkage_21"]
)
def test_competition_reference_answers(data, name):
    path = data / "uai2014" / "MAR" / f"{name}.uai"
    post = raybp.Engine(raybp.load(path)).marginals(evidence=raybp.read_evidence(f"{path}.evid"))
    assert post.exact
    assert_allclose(post.flat, np.concatenate(read_result(f"{path}.MAR").marginals), atol=1e-5)
    assert_allclose(post.log_z, read_result(f"{path}.PR").log_z, rtol=1e-5)


def test_a_linkage_model_gives_no_nan_after_2000_undamped_rounds(data):
    model = raybp.load(data / "uai2014" / "MAR" / "linkage_23.uai")
    post = raybp.Engine(model, schedule="synchronous", tolerance=0, max_rounds=2000).marginals()
    assert np.isfinite(post.log_z)
    assert post.flat.sum() == pytest.approx(model.variable_count)


def test_genie_noisy_or_has_its_published_value(data):
    net = raybp.load(data / "saved-by-tools" / "genie_noisyor.xdsl")
    assert raybp.Engine(net).marginals()["LungCancer"]["True"] == pytest.approx(0.66789, abs=1e-5)
