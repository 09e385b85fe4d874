import numpy as np
import pytest
from format_samples import joint
from numpy.testing import assert_allclose, assert_array_equal

from raybp import load, save
from raybp.formats.uai_queries import read_evidence, read_result


def test_every_bnlearn_network_loads(data):
    networks = {path.name.split(".")[0]: load(path) for path in (data / "bnlearn").glob("*.bif.gz")}
    assert len(networks) == 24
    assert all(network.freeze().normalised.all() for network in networks.values())
    assert networks["munin"].variable_count == 1041
    assert "Asy/Patch" in networks["child"].states("ChestXray")
    assert_array_equal(networks["asia"].table("dysp")[..., 0], [[0.9, 0.8], [0.7, 0.1]])


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "uai", "fg"])
def test_a_real_network_is_read_back_digit_for_digit(data, tmp_path, suffix):
    network = load(data / "bnlearn/hailfinder.bif.gz")
    save(network, tmp_path / f"m.{suffix}")
    again = load(tmp_path / f"m.{suffix}")
    assert_array_equal(again.freeze().scopes[1], network.freeze().scopes[1])
    for ours, theirs in zip(network.factors(), again.factors(), strict=True):
        assert_array_equal(ours.table, theirs.table)


def test_every_uai_model_fits_its_evidence_and_results(data):
    paths = list((data / "uai2014").glob("*/*.uai"))
    assert len(paths) == 91
    for path in paths:
        sizes = load(path).cardinalities
        assert all(state < sizes[variable] for variable, state in read_evidence(f"{path}.evid").items())
        if path.parent.name == "MAR":
            assert [row.size for row in read_result(f"{path}.MAR").marginals] == sizes.tolist()
            assert np.isfinite(read_result(f"{path}.PR").log_z)


def test_libdai_files(data):
    graphs = {path.stem: load(path) for path in (data / "libdai").glob("*.fg")}
    assert len(graphs) == 5
    assert_array_equal(next(graphs["alarm"].factors()).table, [[0.9, 0.01], [0.1, 0.99]])
    assert graphs["maxprodbug"].variables == ["1", "2", "3"]
    assert_array_equal(np.argwhere(joint(graphs["maxprodbug"])), [[0, 0, 1], [1, 1, 0]])


def test_javabayes_dialects_agree(data):
    bif, xml = (load(data / f"saved-by-tools/javabayes_car-starts.{suffix}") for suffix in ("bif", "xml"))
    assert_array_equal(bif.table("Lights"), [[0.9, 0.1], [0, 1]])
    assert bif.variables == xml.variables
    for name in bif.variables:
        assert_allclose(bif.table(name), xml.table(name))


def test_noisy_or_equals_the_table_that_genie_made_of_it(data):
    noisy, plain = (load(data / f"saved-by-tools/genie_noisyor{end}.xdsl") for end in ("", "_as_cpt"))
    assert_allclose(joint(noisy), joint(plain))
    assert joint(noisy)[..., 0].sum() == pytest.approx(0.66789, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "variable", "first_state"),
    [
        ("hugin_test1.net", "C2", [[2 / 10, 2 / 11], [7 / 12, 29 / 36]]),
        ("samiam_cancer.net", "D", [[0.8, 0.8], [0.8, 0.05]]),
        ("smile_sample_bn.xdsl", "Forecast", [0.4, 0.1]),
    ],
)
def test_files_saved_by_tools(data, name, variable, first_state):
    assert_allclose(load(data / "saved-by-tools" / name).table(variable)[..., 0], first_state)
