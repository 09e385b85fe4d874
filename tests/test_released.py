"""What earlier releases wrote still opens. The files in tests/released must never be written again."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raybp
from raybp.store.result_files import ResultFiles

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

RELEASED = Path(__file__).parent / "released" / "0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
STORES = ["clinic.raybp", "payments.raybp", "kinds.raybp"]


def expected_rows(store):
    marginals = EXPECTED[store]["marginals"]
    return {(name, state): value for name, each in marginals.items() for state, value in each.items()}


@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_store_gives_the_same_answers(name, in_memory):
    store = raybp.load(RELEASED / name)
    post = raybp.Engine(store.read() if in_memory else store).marginals()
    rows = {(str(name), str(state)): value for name, each in post.items() for state, value in each.items()}
    assert rows == pytest.approx(expected_rows(name), abs=1e-9)
    assert post.log_z == pytest.approx(EXPECTED[name]["log_z"], abs=1e-9)


def test_a_result_opens():
    files = ResultFiles.open(RELEASED / "payments.parquet")
    rows = [row for table in files.tables() for row in table.to_pylist()]
    found = {(row["variable"], row["state"]): row["probability"] for row in rows}
    assert found == pytest.approx(expected_rows("payments.raybp"), abs=1e-12)
    assert files.summary["log_z"] == pytest.approx(EXPECTED["payments.raybp"]["log_z"], abs=1e-12)


def test_a_store_and_a_result_can_be_replaced(tmp_path):
    store, result = (
        shutil.copytree(RELEASED / name, tmp_path / name) for name in ("payments.raybp", "payments.parquet")
    )
    raybp.save(raybp.generate.ising(2), store)
    raybp.Engine(raybp.load(store)).marginals(output=result)
    assert pq.read_table(result)["variable"].to_pylist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len(list(store.iterdir())) == len(list(result.iterdir())) == 2


def test_a_checkpoint_resumes(tmp_path):
    shutil.copytree(RELEASED / "checkpoint", tmp_path / "checkpoint")
    seen = []
    post = raybp.Engine(
        raybp.load(RELEASED / "grid.uai"),
        schedule="synchronous",
        damping=0.5,
        checkpoint=tmp_path / "checkpoint",
        callback=lambda progress: seen.append(progress.rounds),
    ).marginals()
    assert (seen[0], post.stats.rounds) == (11, EXPECTED["checkpoint"]["rounds"])
    assert post.log_z == pytest.approx(EXPECTED["checkpoint"]["log_z"], abs=1e-9)


def test_the_checkpoint_of_a_large_store_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("raybp.store.model.SMALL_NODES", -1)
    seen = []
    post = raybp.Engine(
        raybp.load(RELEASED / "clinic.raybp"),
        schedule="synchronous",
        damping=0.5,
        checkpoint=shutil.copytree(RELEASED / "store-checkpoint", tmp_path / "checkpoint"),
        callback=lambda progress: seen.append(progress.rounds),
    ).marginals(evidence={"Cough": "yes"}, do={"Antiviral": "yes"}, likelihood={"Fever": [1, 2, 3]})
    assert seen[0] == 6 and post.log_z == pytest.approx(-0.971238025, abs=1e-6)


def test_the_checkpoint_of_a_graph_that_metis_cut_resumes(tmp_path):
    seen = []
    post = raybp.Engine(
        raybp.load(RELEASED / "triples.uai"),
        schedule="synchronous",
        damping=0.5,
        cluster=raybp.SimulatedCluster(workers=3),
        checkpoint=shutil.copytree(RELEASED / "triples-checkpoint", tmp_path / "checkpoint"),
        callback=lambda progress: seen.append(progress.rounds),
    ).marginals()
    assert seen[0] == 6 and post.log_z == pytest.approx(15.158749309, abs=1e-6)
