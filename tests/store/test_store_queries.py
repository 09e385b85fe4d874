"""Queries on stores, from memory and part by part, against the textbook and enumeration."""

import gc
import json
import os
import tracemalloc
from copy import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import log_marginal, marginal, random_spec, textbook_bp
from store_helpers import command, files_under, in_parts, shuffled_grid, stored

import raybp
from raybp.files.folder import Folder
from raybp.files.staging import StagedWrite
from raybp.methods.sharding import stored_shard
from raybp.methods.sharding.compact import CompactGroup
from raybp.model import FactorGroup
from raybp.runtime.simulated import SimulatedRunner
from raybp.schedules import LOOPY_SCHEDULES
from raybp.store.result_files import RESULT

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


@pytest.fixture
def large(monkeypatch):
    in_parts(monkeypatch)


def placement(seed):
    return raybp.SimulatedCluster(1 + seed % 4, jitter=2, reordering=0.3, seed=seed) if seed % 5 else None


def possible_specs(count, **kinds):
    specs = ((seed, random_spec(seed, **kinds)) for seed in range(count))
    return [(seed, spec, joint) for seed, spec in specs if (joint := spec.log_joint()).max() > -np.inf]


def test_a_small_store_is_answered_exactly(tmp_path):
    for seed, spec, joint in possible_specs(25):
        engine = raybp.Engine(stored(spec.build(), tmp_path), cluster=placement(seed))
        post, best = engine.marginals(**spec.query), engine.most_probable(**spec.query)
        assert post.exact and best.optimal
        for variable in range(joint.ndim):
            assert_allclose(post.probabilities(variable), marginal(joint, [variable]), atol=1e-9)
        assert joint[tuple(best.states(np.arange(joint.ndim)))] == pytest.approx(joint.max())
        assert best.log_probability == pytest.approx(joint.max() - log_marginal(joint, []), abs=1e-7)
        assert_allclose(engine.joint([0], **spec.query).table, marginal(joint, [0]), atol=1e-9)


def test_rounds_in_parts_match_the_textbook_on_any_number_of_workers(tmp_path, large):
    for seed, spec, _ in possible_specs(50):
        store = stored(spec.build(), tmp_path, 1 + seed % 3)
        options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 3}
        engine = raybp.Engine(store, cluster=placement(seed), **options)
        post, beliefs = engine.marginals(**spec.query), textbook_bp(spec, 3)[0]
        log_z = raybp.Engine(spec.build(), **options).log_z(**spec.query).value
        assert not post.exact and len(post) == len(beliefs)
        for variable, expected in enumerate(beliefs):
            assert_allclose(post.probabilities(variable), expected, atol=1e-9)
        assert post.log_z == pytest.approx(log_z, abs=1e-7) == engine.log_z(**spec.query).value


def test_map_in_parts_is_best_on_forests_whatever_the_ties(tmp_path, large):
    for seed, spec, joint in possible_specs(50, shape="forest", strengths=(1.0,)):
        engine = raybp.Engine(stored(spec.build(), tmp_path), tolerance=1e-12, cluster=placement(seed))
        best = engine.most_probable(**spec.query)
        assert joint[tuple(best.states(np.arange(joint.ndim)))] == pytest.approx(joint.max())
        assert best.log_score == pytest.approx(joint.max()) and not best.optimal


def test_ties_are_broken_alike_along_a_chain_that_crosses_shards(tmp_path, large):
    graph = raybp.FactorGraph()
    chain = np.random.default_rng(0).permutation(graph.add_variables(60))
    graph.add_factors(np.stack([chain[1:], chain[:-1]], axis=1), [[0, 1], [1, 0]])
    best = raybp.Engine(stored(graph, tmp_path), cluster=raybp.SimulatedCluster(3)).most_probable()
    assert np.abs(np.diff(best.states(chain))).all() and best.log_score == 0


@pytest.mark.parametrize("schedule", [None, *LOOPY_SCHEDULES])
def test_every_schedule_finds_the_fixed_point_of_a_reordered_store(tmp_path, large, schedule):
    model, ids = shuffled_grid(14), np.arange(196)
    query = {
        "evidence": (ids[:9], ids[:9] % 2),
        "likelihood": (ids[5:20], np.linspace(0.1, 2, 30).reshape(15, 2)),
    }
    expected = raybp.Engine(model, schedule="synchronous", tolerance=1e-11).marginals(**query)
    engine = raybp.Engine(
        stored(model, tmp_path), schedule=schedule, tolerance=1e-9, cluster=raybp.SimulatedCluster(4)
    )
    post = engine.marginals(**query)
    assert post.converged and post.stats.actors == 4
    assert_allclose(
        post.probabilities(ids.reshape(14, 14)), expected.probabilities(ids.reshape(14, 14)), atol=1e-7
    )
    assert post.log_z == pytest.approx(expected.log_z, abs=1e-6)


def test_factor_kinds_pass_messages_in_parts(tmp_path, large):
    code, options = (
        raybp.generate.ldpc(60, flip=0.03),
        {"schedule": "synchronous", "tolerance": 0, "max_rounds": 4},
    )
    engine = raybp.Engine(stored(code, tmp_path), cluster=raybp.SimulatedCluster(2), **options)
    expected = raybp.Engine(code, **options).marginals().probabilities(np.arange(60))
    assert_allclose(engine.marginals().probabilities(np.arange(60)), expected, atol=1e-12)


def test_the_torus_has_its_known_bethe_free_energy(tmp_path, large):
    store = raybp.generate.to_store(
        "ising", tmp_path / "t.raybp", size=80, torus=True, coupling=0.3, field=0.1, parts=3
    )
    engine = raybp.Engine(store, cluster=raybp.SimulatedCluster(2), trace=True)
    result = engine.log_z()
    assert result.value / 80**2 == pytest.approx(0.81776786, abs=1e-8)
    assert len(result.trace.rounds) == result.stats.rounds
    plan = engine.plan()
    assert (plan.shards, plan.fits, plan.method) == (2, True, "bp")
    assert plan.balance < 1.01 and 160 <= plan.mirrors <= 162 and 160 <= round(plan.cut * 2 * 80**2) <= 162


@pytest.mark.parametrize("is_large", [False, True])
def test_named_results_read_like_those_in_memory(cases, tmp_path, monkeypatch, is_large):
    net = raybp.load(cases / "farm.bif")
    first, second, *_, last = net.variables
    query = {"evidence": {last: net.states(last)[0]}, "do": {second: net.states(second)[1]}}
    options = {"schedule": "synchronous", "tolerance": 1e-12}
    expected, likeliest = (
        ask(raybp.Engine(net, **options), **query)
        for ask in (raybp.Engine.marginals, raybp.Engine.most_probable)
    )
    if is_large:
        in_parts(monkeypatch)
    with raybp.Engine(stored(net, tmp_path), cluster=raybp.SimulatedCluster(2), **options) as engine:
        post, best = engine.marginals(output=tmp_path / "out", **query), engine.most_probable(**query)
        some = engine.marginals([first], **query)
    pd.testing.assert_frame_equal(post.to_pandas(), expected.to_pandas())
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), expected.to_pandas())
    assert list(post) == list(expected) and post[first] == pytest.approx(expected[first]) == some[first]
    assert post.to_dict()["marginals"].keys() == expected.to_dict()["marginals"].keys()
    assert json.loads((tmp_path / "out" / "_result.json").read_text())["log_z"] == pytest.approx(
        expected.log_z
    )
    assert dict(best.assignment) == likeliest.assignment
    assert best.states(net.variables).tolist() == likeliest.states(net.variables).tolist()
    assert best.log_probability == pytest.approx(likeliest.log_probability)
    assert last not in some and "nobody" not in post
    with pytest.raises(raybp.UnknownNameError, match="did not ask"):
        some[last]
    folder = best.path
    del best
    gc.collect()
    assert not os.path.exists(folder)


def test_bad_queries_are_named_in_the_users_words(cases, tmp_path, large):
    net = raybp.load(cases / "farm.bif")
    name, states = net.variables[0], net.states(net.variables[0])
    engine = raybp.Engine(stored(net, tmp_path))
    for query, message in [
        ({"evidence": {name + "x": 0}}, f"no variable.*Did you mean '{name}'"),
        ({"evidence": {name: "never"}}, f"'{name}' has no state 'never'"),
        ({"evidence": {name: states[0]}, "do": {name: states[1]}}, f"{name} cannot be both"),
        ({"evidence": (np.array([0]), [9])}, f"variable {name} the state 9"),
        ({"evidence": (np.array([99]), [0])}, "no variable '99'"),
        ({"likelihood": {name: [0] * len(states)}}, f"probability zero: a likelihood on {name}"),
        ({"likelihood": {name: [1] * 9}}, f"likelihood on {name} needs one weight"),
        ({"evidence": 3}, "must be a dict"),
    ]:
        with pytest.raises(raybp.InputError, match=message):
            engine.marginals(output=tmp_path / "out", **query)
    assert not (tmp_path / "out").exists()
    store = raybp.load(tmp_path / "model.raybp")
    for ask in (
        lambda: engine.joint([name]),
        lambda: engine.sample(1),
        lambda: engine.most_probable([name]),
        lambda: engine.junction_tree(),
        lambda: raybp.Engine(store, method="junction-tree"),
        lambda: raybp.Engine(store, trace="beliefs"),
    ):
        with pytest.raises(raybp.TooLargeError, match=r"whole model in one process.*read\(\)"):
            ask()


def test_a_job_that_cannot_fit_is_refused_before_any_part_is_read(tmp_path, large, capsys):
    stored(raybp.generate.ising(4), tmp_path)
    for path in (tmp_path / "model.raybp").rglob("*.npz"):
        path.unlink()
    for name in ("marginals", "plan"):
        status, out, notes = command(capsys, name, tmp_path / "model.raybp", "--memory-limit", "1MB")
        assert status == 2 and "per worker, but the memory limit is 977 KiB" in out + notes


@pytest.mark.parametrize(
    ("schedule", "task", "shape"),
    [
        ("synchronous", "logz", {"family": "ising", "coupling": 0.3, "field": 0.1}),
        ("synchronous", "map", {"family": "ising"}),
        ("active-set", "logz", {"family": "ising", "coupling": 0.3, "field": 0.1}),
        ("residual", "marginals", {"family": "potts"}),
        ("splash", "logz", {"family": "ising"}),
    ],
)
def test_the_planned_memory_covers_the_arrays(tmp_path, large, monkeypatch, schedule, task, shape):
    monkeypatch.setattr("raybp.tuning.BYTES_PER_PROCESS", 2**18)  # For Python objects.
    monkeypatch.setattr("raybp.tuning.ENTRIES_AT_ONCE", 1000)  # A buffer of fixed size.
    for size in (60, 250):  # The first run loads the kernels.
        store = raybp.generate.to_store(output=tmp_path / "m.raybp", size=size, parts=20, **shape)
        engine = raybp.Engine(store, schedule=schedule, max_rounds=2, threads=1)
        planned = engine.plan(task=task).memory
        if size > 60:
            tracemalloc.start()
        {"logz": engine.log_z, "map": engine.most_probable, "marginals": engine.marginals}[task]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    untouched = 8 * store.manifest.totals.messages  # Zeros that only a user's schedule makes resident.
    assert 0.4 * planned < peak - untouched < planned


def test_a_torus_keeps_little_besides_its_messages(tmp_path, large):
    shape = {"family": "ising", "coupling": 0.3, "field": 0.1, "torus": True, "parts": 20}
    for size in (20, 300):  # The first run loads the kernels.
        store = raybp.generate.to_store(output=tmp_path / "m.raybp", size=size, **shape)
        engine = raybp.Engine(store, schedule="synchronous", tolerance=0, max_rounds=2, threads=1)
        if size > 20:
            tracemalloc.start()
        engine.marginals()
    # Only arrays count: whether Python's own tables happen to grow here depends on the tests before.
    arrays = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    held = sum(each.size for each in arrays.traces) / size**2
    tracemalloc.stop()
    messages, scopes, lists, beliefs, untouched = 32, 16, 20, 16, 11
    assert 0 < held - (messages + scopes + lists + beliefs + untouched) < 3


@pytest.mark.parametrize("warm", [False, True])
def test_what_a_large_shard_frees_is_not_missed_by_later_queries(tmp_path, large, monkeypatch, warm):
    store = stored(raybp.generate.ising(9, seed=2, spread=0.5), tmp_path)

    def answers():
        engine = raybp.Engine(store, cluster=raybp.SimulatedCluster(2), warm_start=warm)
        posts = [engine.marginals(evidence=evidence) for evidence in ({}, {3: 1}, {})]
        scores = [post.log_z for post in posts] + [engine.most_probable().log_score]
        return scores, [post.probabilities(np.arange(81)).tolist() for post in posts]

    expected = answers()
    monkeypatch.setattr("raybp.tuning.MOST_KEPT_MESSAGE_ENTRIES", 0)
    assert answers() == expected


def test_ids_kept_as_runs_read_like_arrays():
    ids = np.concatenate([np.arange(500, 540), [7], np.arange(100, 160), [161]], dtype=np.int32)
    plain = FactorGroup(ids, ids[:, None] + 3, np.ones((102, 2)), False)
    group = CompactGroup(**vars(plain))
    assert not any(isinstance(vars(group)[name], np.ndarray) for name in ("ids", "scopes"))
    assert (len(group), group.arity) == (102, 1)
    for rows in (slice(None), slice(38, 900), slice(0, 0), np.array([101, 40, 0, 39, 41]), ids % 3 == 0):
        for found, expected in ((group, plain), (group.take(rows), plain.take(rows))):
            np.testing.assert_array_equal(found.ids, expected.ids, strict=True)
            np.testing.assert_array_equal(found.scopes, expected.scopes, strict=True)


def test_without_room_for_queues_rounds_stay_synchronous(tmp_path, large):
    store = stored(raybp.generate.ising(15, spread=4, field_spread=0.5), tmp_path)
    for spare, schedule in ((0, "synchronous"), (2**20, "residual")):
        limit = raybp.Engine(store).plan().memory + 1 + spare
        stats = raybp.Engine(store, memory_limit=limit, max_rounds=60).log_z().stats
        assert stats.schedule == schedule and stats.damping > 0


def test_workers_that_cannot_reach_the_folders_are_served_by_the_driver(tmp_path, large, monkeypatch):
    engine = raybp.Engine(
        stored(shuffled_grid(12), tmp_path, 5), method="bp", cluster=raybp.SimulatedCluster(3)
    )
    expected = engine.marginals().to_pandas()
    engine.close()

    def load_elsewhere(runner, kind, parts):
        for part in parts[1:]:
            part.store = copy(part.store)
            part.store.folder = Folder(tmp_path / "elsewhere")
        load(runner, kind, parts)

    def reaches(shard, mail, staged):
        return mail.shard == 1

    load, reaches.__qualname__ = SimulatedRunner.load, "reaches"
    monkeypatch.setattr(SimulatedRunner, "load", load_elsewhere)
    monkeypatch.setattr(stored_shard, "reaches", reaches)
    pd.testing.assert_frame_equal(engine.marginals().to_pandas(), expected, check_exact=True)
    assert not StagedWrite(Folder(tmp_path / "elsewhere"), RESULT).is_in_reach()
    assert not (tmp_path / "elsewhere").exists()


def test_a_checkpoint_resumes_and_belongs_to_one_store(tmp_path, large):
    options = {"schedule": "synchronous", "checkpoint": tmp_path / "saved"}
    store = stored(raybp.generate.ising(5, spread=0.5), tmp_path)
    assert not raybp.Engine(store, max_rounds=4, **options).log_z().converged
    rounds = []
    resumed = raybp.Engine(store, callback=lambda progress: rounds.append(progress.rounds), **options).log_z()
    assert rounds[0] > 4
    assert resumed.value == pytest.approx(
        raybp.Engine(store, schedule="synchronous").log_z().value, abs=1e-12
    )
    with pytest.raises(raybp.InputError, match="another model"):
        raybp.Engine(stored(raybp.generate.ising(5, seed=1), tmp_path), **options).log_z()


def test_a_load_that_was_cut_short_starts_again(tmp_path, large):
    model = raybp.generate.ising(5, spread=0.3)
    engine = raybp.Engine(stored(model, tmp_path), method="bp")
    path = next((tmp_path / "model.raybp").rglob("factors-00002*"))
    path.rename(tmp_path / "aside")
    with pytest.raises(raybp.FormatError):
        engine.log_z()
    (tmp_path / "aside").rename(path)
    assert engine.log_z().value == pytest.approx(raybp.Engine(model, method="bp").log_z().value)


@pytest.mark.parametrize("is_large", [False, True])
def test_the_command_line_answers_as_from_the_file(cases, tmp_path, monkeypatch, capsys, is_large):
    net = raybp.load(cases / "farm.bif")
    first, second, *_, last = net.variables
    stored(net, tmp_path)
    (tmp_path / "seen.csv").write_text(f"State;Variable\n{net.states(last)[0].upper()};{last}\n;{first}\n")
    query = [
        "--evidence-file",
        tmp_path / "seen.csv",
        "--do",
        f"{second}={net.states(second)[0]}",
        "--method",
        "bp",
    ]
    if is_large:
        in_parts(monkeypatch)
    for name, field in (("marginals", "marginals"), ("logz", "log_z"), ("map", "assignment")):
        outputs = [
            command(capsys, name, model, *query, "--format", "json")
            for model in (cases / "farm.bif", tmp_path / "model.raybp")
        ]
        assert outputs[0][0] == outputs[1][0] == 0
        rounded = [json.loads(out, parse_float=lambda text: round(float(text), 5)) for _, out, _ in outputs]
        assert rounded[0][field] == rounded[1][field] and rounded[0].keys() == rounded[1].keys()
    for _ in range(2):
        assert (
            command(capsys, "marginals", tmp_path / "model.raybp", *query, "-o", tmp_path / "out.parquet")[0]
            == 0
        )
    assert (
        command(capsys, "marginals", tmp_path / "model.raybp", *query, "-o", f"file://{tmp_path}/out.csv")[0]
        == 0
    )
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), pd.read_csv(tmp_path / "out.csv")
    )
    before = files_under(tmp_path)
    status, _, notes = command(
        capsys, "marginals", tmp_path / "model.raybp", "-o", tmp_path, "--format", "parquet"
    )
    assert status == 2 and "holds MODEL" in notes and files_under(tmp_path) == before
