"""Stores hold every model exactly, notice damage, and are replaced whole or not at all."""

import errno
import json
import os

import numpy as np
import pytest
from oracle import random_spec
from store_helpers import command, content, files_under, in_parts, shuffled_grid, stored

import raybp
from raybp.store import saving


@pytest.mark.parametrize("name", ["farm.bif", "symbols.bif", "islands.bif", "pump.xdsl", "alternate.uai"])
@pytest.mark.parametrize("parts", [1, 3])
def test_named_models_come_back_unchanged(cases, tmp_path, name, parts):
    model = raybp.load(cases / name)
    store = stored(model, tmp_path, parts)
    assert content(store.read()) == content(model)
    assert list(store.variables) == list(model.variables)
    assert all(store.states(variable) == model.states(variable) for variable in model.variables)


def test_random_models_come_back_unchanged(tmp_path):
    for seed in range(40):
        model = random_spec(seed).build()
        assert content(stored(model, tmp_path, 1 + seed % 5).read()) == content(model)


def test_partly_named_empty_and_kind_models_come_back_unchanged(tmp_path):
    mixed = raybp.MarkovNetwork("mixed")
    mixed.add_variables(2)
    mixed.add_variable("7", ["ü", "a,b"])
    mixed.add_factor([0, "7"], energy=[[0, 1], [np.inf, 2]], name="odd one")
    mixed.add_factor([], 3.0)
    for model in (mixed, raybp.FactorGraph(), raybp.generate.ldpc(12)):
        assert content(stored(model, tmp_path).read()) == content(model)


def test_a_large_model_in_a_poor_order_is_stored_in_a_better_one(tmp_path, monkeypatch):
    in_parts(monkeypatch)
    model = shuffled_grid(30)
    store = stored(model, tmp_path)
    assert content(store.read()) == content(model)
    plan = raybp.Engine(store, cluster=raybp.SimulatedCluster(2)).plan()
    assert plan.cut < 0.06 and plan.balance < 1.05


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ising", {"size": 7}),
        ("ising", {"size": 7, "torus": True, "coupling": 0.3, "field": 0.1}),
        ("ising", {"size": 2, "field": 0.1, "seed": 4}),
        ("potts", {"size": 5, "torus": True, "states": 4, "seed": 2}),
        ("potts", {"size": 5, "field": 1.0, "coupling": 0.5}),
        ("tree", {"size": 30}),
        ("power-law", {"size": 30}),
        ("ldpc", {"size": 12}),
    ],
)
def test_generating_part_by_part_gives_the_same_model(tmp_path, family, settings):
    store = raybp.generate.to_store(family, tmp_path / "g.raybp", parts=3, **settings)
    assert store.part_count > 1
    assert content(store.read()) == content(getattr(raybp.generate, family.replace("-", "_"))(**settings))


def test_trees_and_power_law_graphs_of_many_parts_have_their_shape(tmp_path, monkeypatch):
    monkeypatch.setattr("raybp.generate.in_parts.FACTORS_PER_PART", 10)

    def edges(model):
        return np.array([factor.scope for factor in model.factors() if len(factor.scope) == 2])

    tree = edges(raybp.generate.to_store("tree", tmp_path / "t.raybp", size=200, parts=4).read())
    assert tree[:, 1].tolist() == list(range(1, 200)) and (tree[:, 0] < tree[:, 1]).all()
    drawn = edges(raybp.generate.to_store("power-law", tmp_path / "p.raybp", size=5000, parts=4).read())
    whole = edges(raybp.generate.power_law(5000))
    assert len(np.unique(drawn, axis=0)) == len(drawn) and (drawn[:, 0] < drawn[:, 1]).all()
    for below in (10, 100, 1000, 5000):
        assert (drawn < below).sum() == pytest.approx((whole < below).sum(), rel=0.12)


def test_the_fingerprint_follows_the_content(tmp_path):
    prints = [
        raybp.generate.to_store("ising", tmp_path / f"{name}.raybp", size=4, seed=seed).fingerprint
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    ]
    raybp.save(raybp.load(tmp_path / "a.raybp"), tmp_path / "a.raybp")
    assert raybp.load(tmp_path / "a.raybp").fingerprint == prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("pattern", ["factors-00001*", "variables-00002*"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_part_is_named_and_old_results_stay(tmp_path, monkeypatch, large, pattern, harm):
    if large:
        in_parts(monkeypatch)
    raybp.Engine(stored(raybp.generate.ising(4), tmp_path), schedule="synchronous").marginals(
        output=tmp_path / "out"
    )
    before, path = files_under(tmp_path / "out"), next((tmp_path / "model.raybp").rglob(pattern))
    data = path.read_bytes()
    path.write_bytes(data[:-9] if harm == "cut" else data[:99] + bytes([data[99] ^ 1]) + data[100:])
    if harm == "remove":
        path.unlink()
    with pytest.raises(raybp.FormatError, match=f"{path.name}: (The part is damaged|Cannot read)"):
        raybp.Engine(raybp.load(tmp_path / "model.raybp")).marginals(output=tmp_path / "out")
    assert files_under(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"ising"', '"icing"'), "damaged"),
        (lambda text: text.replace("_raybp-", "../_raybp-"), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3.*later raybp"),
    ],
)
def test_a_changed_manifest_is_refused(tmp_path, change, message):
    stored(raybp.generate.ising(3), tmp_path)
    manifest = tmp_path / "model.raybp" / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(raybp.FormatError, match=message):
        raybp.load(tmp_path / "model.raybp")


def test_a_part_from_a_faulty_writer_never_reaches_a_kernel(tmp_path, monkeypatch):
    honest = saving.write_part

    def faulty(staged, index, count, part):
        part.groups[-1].group.scopes[0, 1 - part.groups[-1].anchors[0]] = 10**6
        return honest(staged, index, count, part)

    monkeypatch.setattr(saving, "write_part", faulty)
    with pytest.raises(raybp.FormatError, match="variable that does not exist"):
        stored(raybp.generate.ising(3), tmp_path, 1).read()


@pytest.mark.parametrize("what", ["model", "result"])
def test_a_disk_that_fills_at_any_moment_destroys_nothing(tmp_path, monkeypatch, what):
    in_parts(monkeypatch)
    engine = raybp.Engine(stored(raybp.generate.ising(4), tmp_path), method="bp")
    engine.marginals(output=tmp_path / "out")
    before, writes = (
        files_under(tmp_path),
        {
            "model": lambda: stored(raybp.generate.ising(5), tmp_path),
            "result": lambda: engine.marginals(evidence={0: 1}, output=tmp_path / "out"),
        },
    )
    for room in range(30):
        left = iter(range(room))

        def fsync(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            writes[what]()
            break
        except raybp.RunError as error:
            assert "disk is full" in str(error)
            assert files_under(tmp_path) == before
    after = files_under(tmp_path)
    assert 3 < room < 29 and after != before and len(after) == len(before)


def test_only_a_store_is_ever_replaced(tmp_path):
    model = raybp.generate.ising(2)
    (tmp_path / "folder.raybp").mkdir()
    (tmp_path / "folder.raybp" / "thesis.tex").write_text("mine")
    (tmp_path / "file.raybp").write_text("mine")
    before = files_under(tmp_path)
    for name, message in (("folder", "not empty"), ("file", "is a file"), ("no/such", "does not exist")):
        with pytest.raises(raybp.FormatError, match=message):
            raybp.save(model, tmp_path / f"{name}.raybp")
        with pytest.raises(raybp.FormatError, match="not a stored model"):
            raybp.load(tmp_path / f"{name}.raybp")
    assert files_under(tmp_path) == before
    stored(model, tmp_path)
    (tmp_path / "model.raybp" / "notes.txt").write_text("mine")
    stored(model, tmp_path)
    assert (tmp_path / "model.raybp" / "notes.txt").exists()


def test_convert_goes_both_ways(cases, tmp_path, capsys):
    assert command(capsys, "convert", cases / "farm.bif", tmp_path / "farm.raybp", "--parts", 2)[0] == 0
    assert command(capsys, "convert", f"file://{tmp_path}/farm.raybp/", tmp_path / "farm.bif")[0] == 0
    assert content(raybp.load(tmp_path / "farm.bif")) == content(raybp.load(cases / "farm.bif"))
