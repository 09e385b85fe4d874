"""Fitting belief networks: expected counts, tied tables, starts and noisy kinds."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpy_em import (
    assert_climbs,
    assert_fitted,
    check_against_numpy,
    draw,
    frame,
    network,
    numpy_em,
    problem,
    random_tables,
)

import raybp
from raybp import tuning
from raybp.kinds import NoisyMax, NoisyMin, NoisyOr, Or

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("seed", range(40))
def test_em_equals_numpy(seed):
    check_against_numpy(seed)


@pytest.mark.parametrize("seed", range(3))
def test_simulated_workers_equal_numpy(seed):
    assert check_against_numpy(seed, cluster=raybp.SimulatedCluster(3)).stats.actors == 3


def test_threads_and_cases_on_disk_equal_numpy(monkeypatch):
    for name, value in {
        "TREE_WORK_FOR_THREADS": 100,
        "CASE_WORK_PER_STEP": 20_000,
        "CELLS_PER_CHUNK": 600,
        "CASE_BYTES_IN_MEMORY": 100,
    }.items():
        monkeypatch.setattr(tuning, name, value)
    for seed in range(4):
        check_against_numpy(seed, 300, threads=3)


@pytest.mark.parametrize(("limit", "value"), [("MOST_BUCKET_ENDS", 0), ("MOST_BUCKET_WORK", 700)])
def test_cases_too_large_for_the_kernel_go_to_the_junction_tree(monkeypatch, limit, value):
    monkeypatch.setattr(tuning, limit, value)
    for seed in range(4):
        check_against_numpy(seed, 12)


def test_tiny_probabilities_are_counted_in_logs():
    scopes = [[0], [0, 1], [0, 1, 2]]
    start = random_tables(np.random.default_rng(0), scopes, [2, 2, 2])
    start[1][0], start[2][1, 1] = [1, 1e-305], [1e-302, 1]
    rows = np.array([[-1, -1, 0], [-1, 1, -1], [0, 1, -1], [1, -1, 1], [-1, -1, -1]])
    fit = raybp.fit(network(scopes, start), frame(rows), max_iterations=2, tolerance=0)
    assert_fitted(fit, numpy_em(scopes, start, rows, 2))


def test_complete_cases_are_counted_without_a_kernel():
    scopes, start, _ = problem(1)
    rows = draw(np.random.default_rng(0), scopes, start, 500)
    fit = raybp.fit(network(scopes, start), frame(rows))
    assert_fitted(fit, numpy_em(scopes, start, rows, 2))
    assert fit.converged and fit.stats.method == "counting" and fit.stats.updates == 0
    assert (
        len(raybp.fit(network(scopes, start), frame(rows), tolerance=0, max_iterations=5).log_likelihoods)
        == 5
    )


def test_equal_cases_cost_one_and_equal_their_weight():
    scopes, start, rows = problem(4, 20)
    net, options = network(scopes, start), {"max_iterations": 3, "tolerance": 0}
    many = raybp.fit(net, frame(np.tile(rows, (3000, 1))), **options)
    once = raybp.fit(net, frame(rows).assign(n=3000), weights="n", **options)
    assert_allclose(many.log_likelihoods, once.log_likelihoods)
    assert many.stats.updates == once.stats.updates > 0


def test_memory_does_not_grow_with_the_cases(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "CELLS_PER_CHUNK", 2**15)
    monkeypatch.setattr(tuning, "CASE_BYTES_IN_MEMORY", 2**12)
    pairs, peaks = [(f"v{v}", f"v{v + 1}") for v in range(19)], []
    for count in (10, 4000, 16_000):
        frame(np.random.default_rng(0).integers(-1, 3, (count, 20))).to_csv(
            tmp_path / "cases.csv", index=False
        )
        if count > 10:  # The first fit only loads the kernels.
            tracemalloc.start()
        raybp.fit(pairs, tmp_path / "cases.csv", max_iterations=1, tolerance=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 150_000  # The further cases take 336,000 bytes at one byte a cell.


def hmm(length, prior, moves, emits):
    net = raybp.BayesianNetwork()
    hidden = net.add_variables([f"v{t}" for t in range(length)], len(prior))
    seen = net.add_variables([f"v{length + t}" for t in range(length)], emits.shape[1])
    net.add_table("v0", prior)
    net.add_tables(np.column_stack([hidden[:-1], hidden[1:]]), moves)
    net.add_tables(np.column_stack([hidden, seen]), emits)
    return net


HMM_SCOPES = [[0], [0, 1], [1, 2], [0, 3], [1, 4], [2, 5]]
HMM_TIES = [[1, 2], [3, 4, 5]]


def test_shared_tables_stay_tied_and_others_can_be_tied():
    generator = np.random.default_rng(0)
    prior, moves, emits = (generator.dirichlet(np.ones(k), n) for k, n in ((2, ()), (2, 2), (3, 2)))
    start, rows = [prior, moves, moves, emits, emits, emits], generator.integers(-1, 3, (30, 6))
    rows[:, :3] = -1
    expected, options = (
        numpy_em(HMM_SCOPES, start, rows, 4, ties=HMM_TIES),
        {"max_iterations": 2, "tolerance": 0},
    )
    half = raybp.fit(hmm(3, prior, moves, emits), frame(rows), **options)
    assert_fitted(raybp.fit(half.model, frame(rows), **options), (expected[0], expected[1][2:]))
    tied = [[f"v{v}" for v in tie] for tie in HMM_TIES]
    assert_fitted(
        raybp.fit(network(HMM_SCOPES, start), frame(rows), tied=tied, max_iterations=4, tolerance=0), expected
    )
    with pytest.raises(raybp.ModelError, match="v1, v3 cannot be tied"):
        raybp.fit(network(HMM_SCOPES, start), frame(rows), tied=[["v1", "v3"]])


@pytest.mark.parametrize(("name", "parts"), [("m.raybp", 1), ("m.raybp", 3), ("m.raybp", 9), ("m.uai", None)])
def test_a_store_keeps_ties_and_no_saved_model_gains_any(tmp_path, name, parts):
    net, table = raybp.BayesianNetwork(), [[0.9, 0.1], [0.2, 0.8]]
    net.add_variables(9)
    net.add_tables([[0], [1]], [[0.5, 0.5]] * 2)
    net.add_tables([[0, 2], [2, 3]], table)
    net.add_tables([[3, 4], [4, 5], [5, 6]], table)
    net.add_tables([[6, 7], [7, 8]], [table] * 2)
    raybp.save(net, tmp_path / name, parts=parts)
    loaded = raybp.load(tmp_path / name)
    rows = np.random.default_rng(1).integers(2, size=(200, 9))
    cases = [dict(enumerate(row)) for row in rows.tolist()]
    fitted = raybp.fit(loaded.read() if parts else loaded, cases).model
    tables = [fitted.table(v).tolist() for v in range(9)]
    assert list(map(tables.index, tables)) == ([0, 1, 2, 2, 4, 4, 4, 7, 8] if parts else list(range(9)))


@pytest.mark.parametrize("version", [1, 2])
def test_tables_that_are_merely_equal_are_held_once_and_fitted_apart(tmp_path, version):
    (tmp_path / "m.uai").write_text("BAYES 3 2 2 2 3 1 0 2 0 1 2 1 2 2 .5 .5" + " 4 .5 .5 .5 .5" * 2)
    raybp.save(raybp.load(tmp_path / "m.uai"), tmp_path / "m.raybp")
    manifest = tmp_path / "m.raybp" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": version}))
    raybp.save(raybp.load(tmp_path / "m.raybp"), tmp_path / "copy.raybp")
    for net in (raybp.load(tmp_path / name).read().copy() for name in ("m.raybp", "copy.raybp")):
        assert all(group.shared for group in net.freeze().groups)
        fitted = raybp.fit(net, [{0: 0, 1: 0, 2: 1}, {0: 1, 1: 1, 2: 0}], pseudocount=0).model
        assert (fitted.table(1).tolist(), fitted.table(2).tolist()) == ([[1, 0], [0, 1]], [[0, 1], [1, 0]])


def test_one_long_sequence_equals_baum_welch():
    generator, length = np.random.default_rng(1), 1500
    prior, moves, emits = (generator.dirichlet(np.ones(k), n) for k, n in ((2, ()), (2, 2), (3, 2)))
    seen = generator.integers(-1, 3, length)
    likes = np.where(seen[:, None] < 0, 1, emits.T[seen])
    forward, backward, scales = np.empty((length, 2)), np.ones((length, 2)), np.empty(length)
    for t in range(length):
        forward[t] = (forward[t - 1] @ moves if t else prior) * likes[t]
        scales[t] = forward[t].sum()
        forward[t] /= scales[t]
    for t in range(length - 1, 0, -1):
        backward[t - 1] = moves @ (likes[t] * backward[t]) / scales[t]
    counts = moves * (forward[:-1].T @ (likes * backward / scales[:, None])[1:])
    case = {f"v{length + t}": state if state >= 0 else None for t, state in enumerate(seen.tolist())}
    fit = raybp.fit(hmm(length, prior, moves, emits), [case], pseudocount=0, max_iterations=1, tolerance=0)
    assert_allclose(fit.log_likelihoods, [np.log(scales).sum()])
    assert_allclose(fit.model.table("v7"), counts / counts.sum(1, keepdims=True))


def test_tied_variables_of_pairs_pool_their_states():
    cases = [{"a": "x", "b": "y", "c": "z"}, {"a": "x", "b": "x", "c": "y"}]
    net = raybp.fit([("a", "b"), ("b", "c")], cases, tied=[["b", "c"]], pseudocount=0).model
    assert net.states("a") == ["x", "y", "z"]
    assert_allclose(net.table("c"), [[1 / 3, 2 / 3, 0], [0, 0, 1], [1 / 3] * 3])


CLASS_SCOPES = [[0], *([0, v] for v in range(1, 6))]


def latent_classes():
    truth = [np.array([0.4, 0.6]), *[np.array([[0.9, 0.1], [0.2, 0.8]])] * 5]
    rows = draw(np.random.default_rng(0), CLASS_SCOPES, truth, 1000)
    rows[:, 0] = -1
    return frame(rows), numpy_em(CLASS_SCOPES, truth, rows, 1)[1][0]


@pytest.mark.parametrize("seed", range(5))
def test_a_symmetric_start_is_broken(seed):
    cases, truth = latent_classes()
    uniform = network(CLASS_SCOPES, [np.array([0.3, 0.7]), *[np.full((2, 2), 0.5)] * 5])
    fit = raybp.fit(uniform, cases, seed=seed)
    assert fit.converged and fit.log_likelihoods[-1] > truth and "tell apart the states of v0" in fit.note
    fit = raybp.fit([("v0", name) for name in cases], cases, hidden={"v0": ["p", "q"]}, seed=seed)
    assert fit.log_likelihoods[-1] > truth and fit.note is None and fit.model.states("v0") == ["p", "q"]


def test_a_hidden_markov_model_is_found_from_a_uniform_start():
    half, uniform = np.full(2, 0.5), np.full((2, 2), 0.5)
    truth = raybp.Engine(
        hmm(20, half, np.array([[0.9, 0.1], [0.1, 0.9]]), np.array([[0.8, 0.2], [0.1, 0.9]]))
    )
    cases = truth.sample(60, seed=0).to_pandas().iloc[:, 20:]
    enough = truth.batch_marginals(cases, []).log_z.sum() - 5

    def ends(**options):
        start = hmm(20, half, uniform, uniform)
        return [
            raybp.fit(start, cases, seed=s, tolerance=1e-4, **options).log_likelihoods[-1] for s in range(3)
        ]

    assert min(ends(restarts=0)) < enough < min(ends())


def test_restarts_are_seeded_and_keep_the_best():
    cases, truth = latent_classes()
    stuck = network(CLASS_SCOPES, [np.array([1.0, 0.0]), *[np.array([[0.6, 0.4], [0.4, 0.6]])] * 5])
    assert raybp.fit(stuck, cases, pseudocount=0).log_likelihoods[-1] < truth
    seen = []
    fits = [
        raybp.fit(stuck, cases, pseudocount=0, restarts=3, seed=s, callback=seen.append) for s in (1, 1, 2)
    ]
    assert fits[0].log_likelihoods == fits[1].log_likelihoods != fits[2].log_likelihoods
    ends = {each.restart: each.log_likelihood for each in seen if each.fraction is None}
    assert len(ends) == 4 and fits[2].log_likelihoods[-1] == max(ends.values()) > truth


def test_a_fit_that_is_cut_short_says_so():
    cases, _ = latent_classes()
    pairs, hidden = [("h", name) for name in cases], {"h": 2}
    with pytest.warns(raybp.ApproximationWarning, match="did not converge by iteration 2"):
        assert not raybp.fit(pairs, cases, hidden=hidden, max_iterations=2).converged
    fit = raybp.fit(pairs, cases, hidden=hidden, restarts=5, callback=lambda progress: progress.rounds == 3)
    assert len(fit.log_likelihoods) == 3 and not fit.converged and "before restart 1" in fit.note
    fit = raybp.fit(pairs, cases, hidden=hidden, tolerance=0, max_iterations=10**9, time_limit=0.5)
    assert fit.log_likelihoods and fit.stats.seconds < 5


def gate():
    scopes = [[0], [1], [0, 1, 2], [2, 3]]
    start = random_tables(np.random.default_rng(0), scopes, [2] * 4)
    start[2] = np.eye(2)[[[0, 1], [1, 1]]]
    return scopes, start, draw(np.random.default_rng(0), scopes, start, 60, 0.3)


def test_deterministic_tables_are_smoothed_unless_they_are_kept():
    scopes, start, rows = gate()
    net, options = network(scopes, start), {"max_iterations": 3, "tolerance": 0}
    fit = raybp.fit(net, frame(rows), **options)
    assert_fitted(fit, numpy_em(scopes, start, rows, 3))
    assert "fills in the zeros in the tables of v2" in fit.note
    kept = numpy_em(scopes, start, rows, 3, fixed=[2])
    assert_fitted(raybp.fit(net, frame(rows), fixed="v2", **options), kept)
    assert_fitted(raybp.fit(net, frame(rows), keep_zeros=True, **options), kept)
    assert_fitted(raybp.fit(net.with_table("v2", Or(), ["v0", "v1"]), frame(rows), **options), kept)


@pytest.mark.parametrize("row", [[1, 0, 0, 1], [1, -1, 0, -1]])
def test_a_case_that_the_start_rules_out_still_counts(row):
    scopes, start, rows = gate()
    net, cases = network(scopes, start), frame(np.vstack([rows, row]))
    with pytest.warns(raybp.DataWarning, match="impossible under the start: v0=1"):
        fit = raybp.fit(net, cases, pseudocount=0)
    assert np.isfinite(fit.log_likelihoods).all() and fit.model.table("v2")[1, :, 0].max() > 0.01
    assert_climbs(fit)
    with pytest.raises(raybp.ImpossibleEvidenceError, match=r"v0=1.*v2=0.*Fitting cannot change that"):
        raybp.fit(net, cases, fixed=["v2"])


def test_without_a_prior_an_unseen_row_stays_as_it_started():
    net = network([[0], [0, 1]], [np.array([0.5, 0.5]), np.array([[0.5, 0.5], [0.2, 0.8]])])
    fit = raybp.fit(net, [{"v0": 0, "v1": 1}, {"v0": 0}], pseudocount=0)
    assert_allclose(fit.model.table("v1"), [[0, 1], [0.2, 0.8]], atol=0.01)
    assert "no case reaches stay as they started: 1 in the tables of v1" in fit.note


@pytest.mark.parametrize("kind", [NoisyMax, NoisyMin])
def test_noisy_kinds_equal_em_on_their_proposals(kind):
    """The oracle has a hidden variable for what each cause and the leak propose."""
    generator, sizes = np.random.default_rng(2), [2, 3, 3, 3, 3, 3]
    scopes = [[0], [1], [0, 2], [1, 3], [4], [2, 3, 4, 5]]
    start = random_tables(generator, scopes, sizes)
    start[5] = np.eye(3)[(np.max if kind is NoisyMax else np.min)(np.indices((3, 3, 3)), axis=0)]
    rows = draw(generator, scopes, start, 80, 0.15)
    rows[:, 2:5] = -1
    tables, totals = numpy_em(scopes, start, rows, 3, fixed=[5])
    net = network(scopes[:2], start[:2])
    net.add_variable("v5", 3)
    net.add_table("v5", kind(start[2:4], start[4]), ["v0", "v1"])
    fit = raybp.fit(net, frame(rows), max_iterations=3, tolerance=0)
    assert_allclose(fit.log_likelihoods, totals)
    assert_allclose(fit.model.table("v5"), np.einsum("ax,by,z,xyze->abe", *tables[2:]))
    assert [factor.kind for factor in fit.model.factors()][-1] == kind.__name__


def test_a_noisy_or_of_many_causes_is_recovered():
    generator, causes = np.random.default_rng(0), [f"c{i}" for i in range(40)]
    chances, on = generator.uniform(0.1, 0.9, 40), generator.random((3000, 40)) < 0.05
    cases = pd.DataFrame(on, columns=causes).assign(
        e=generator.random(3000) > 0.9 * np.prod(1 - on * chances, 1)
    )
    net = raybp.BayesianNetwork()
    net.add_variables([*causes, "e"])
    net.add_table("e", NoisyOr([0.5] * 40, leak=0.3), causes)
    fit = raybp.fit(net, cases, tolerance=1e-5)
    assert_climbs(fit)
    alone = raybp.Engine(fit.model).batch_marginals(
        pd.DataFrame(np.eye(41, 40, dtype=int), columns=causes), ["e"]
    )
    assert np.abs(alone.to_pandas()["e=1"] - (1 - 0.9 * (1 - np.append(chances, 0)))).mean() < 0.06
    with pytest.raises(raybp.ImpossibleEvidenceError, match="no leak"):
        raybp.fit(_without_leak(net, causes), cases)


def _without_leak(net, causes):
    other = net.with_same_variables(raybp.BayesianNetwork)
    other.add_table("e", NoisyOr([0.5] * len(causes)), causes)
    return other
