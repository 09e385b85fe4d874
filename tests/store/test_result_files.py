"""A result in a temporary folder goes wherever its object goes, and leaves nothing behind."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import tempfile

import pyarrow.parquet as pq
import pytest
from store_helpers import stored

import raybp
from raybp.store.parts import variables_table
from raybp.store.result_files import ResultFiles, encode_piece, new_result

PROCESSES = """
import multiprocessing, os, sys
import pyarrow as pa
from raybp.store.parts import parquet_bytes
from raybp.store.result_files import ResultPart, ResultFiles, new_result

kept = []

def result(number):
    with new_result(None) as staged:
        content = parquet_bytes(pa.table({"variable": [number]}))
        kept.append(ResultFiles(staged, [ResultPart(0, 1, 1, 0, 0).written_to(staged, content)], {}))
    return kept[-1]

result(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    kept += pool.map(result, [1, 2])
if not os.fork():
    result(3)
    sys.exit()
os.wait()
print([files.table(0)["variable"][0].as_py() for files in kept])
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def in_memory_result(model, output=None):
    with new_result(output) as staged:
        piece, content = encode_piece(variables_table(model.freeze()), raybp.Engine(model).marginals().flat)
        return ResultFiles(staged, [piece.written_to(staged, content)], {"log_z": 1.5})


def test_copies_outlive_the_original_and_the_last_takes_the_folder_along(scratch):
    files = in_memory_result(raybp.generate.ising(2))
    expected, pickled, copies = files.table(0), pickle.dumps(files), [copy.copy(files), copy.deepcopy(files)]
    del files
    gc.collect()
    assert [pq.read_table(each.folder.location) for each in copies] == [expected] * 2
    del copies
    assert not os.listdir(scratch)
    received = pickle.loads(pickled)
    assert received.table(0) == ResultFiles.open(received.folder.location).table(0) == expected
    del received
    assert not os.listdir(scratch)


def test_a_named_folder_is_shared_and_kept(tmp_path, scratch):
    files = pickle.loads(pickle.dumps(in_memory_result(raybp.generate.ising(2), tmp_path / "out")))
    assert files.folder.location == str(tmp_path / "out") and not os.listdir(scratch)
    del files
    assert ResultFiles.open(tmp_path / "out").summary == {"log_z": 1.5}


def test_results_survive_a_pool_and_a_forked_childs_exit(scratch):
    done = subprocess.run([sys.executable, "-c", PROCESSES], capture_output=True, text=True, timeout=120)
    assert (done.stdout, os.listdir(scratch)) == ("[0, 1, 2]\n", []), done.stderr


def test_a_model_in_memory_has_the_labels_of_its_store(cases, tmp_path):
    mixed = raybp.MarkovNetwork()
    mixed.add_variables(2)
    mixed.add_variable("last", ["a", "b", "c"])
    for model in (mixed, raybp.generate.ising(2), raybp.load(cases / "farm.bif")):
        expected = raybp.Engine(stored(model, tmp_path)).marginals().to_pandas()
        found = in_memory_result(model).table(0).to_pandas()
        assert found[["variable", "state"]].equals(expected[["variable", "state"]])
