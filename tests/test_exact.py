"""Every exact query against enumeration, in every method and schedule, on any partition."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, random_spec, specs

import raybp

WAYS = [
    {},
    {"method": "junction-tree"},
    {"method": "junction-tree", "schedule": "dataflow"},
    {"schedule": "dataflow"},
    {"method": "elimination"},
]
LOG = {"rtol": 1e-12, "atol": 1e-9}


@contextmanager
def any_engine(spec, seed, **options):
    """An engine in one of the placements, with a random partition, shuffled delivery and any planning path."""
    random = np.random.default_rng(seed)
    options = WAYS[random.integers(len(WAYS))] | options
    if random.random() < 0.6:
        cluster = raybp.SimulatedCluster(int(random.integers(1, 5)), jitter=3, reordering=0.5, seed=seed)
        options |= {"cluster": cluster, "actor_per_node": bool(random.random() < 0.3)}
    if options.get("method") != "bp" and random.random() < 0.2:
        options["order"] = random.permutation(len(spec.sizes))[: random.integers(9)].tolist()

    def any_split(layout, shards):
        return np.random.default_rng(seed).integers(shards, size=layout.node_count).astype(np.int32)

    cheap = random.choice([0, 1000])
    limits = {"CHEAP_ENTRIES": cheap, "CHEAP_ENTRIES_PER_VARIABLE": cheap}
    with (
        mock.patch.multiple("raybp.tuning", **limits),
        mock.patch("raybp.methods.junction_tree.plan.split_tree", any_split),
    ):
        yield raybp.Engine(spec.build(), **options)


def some_variables(spec, seed):
    random = np.random.default_rng(seed)
    return random.permutation(len(spec.sizes))[: random.integers(1, 4)].tolist()


def possible(joint, ask):
    """Whether the evidence is possible. If not, asking must say so."""
    if joint.max() == -np.inf:
        with pytest.raises(raybp.ImpossibleEvidenceError, match="probability zero"):
            ask()
    return joint.max() > -np.inf


seeds = st.integers(0, 10**6)


@settings(max_examples=400)
@given(spec=specs() | specs(shape="forest"), seed=seeds)
def test_marginals_and_log_z(spec, seed):
    joint, wanted = spec.log_joint(), some_variables(spec, seed)
    with any_engine(spec, seed) as engine:
        for variables in (None, wanted):
            if possible(joint, lambda variables=variables: engine.marginals(variables, **spec.query)):
                post = engine.marginals(variables, **spec.query)
                assert post.exact and post.converged
                assert list(post) == sorted(variables or range(len(spec.sizes)))
                assert_allclose(post.log_z, log_marginal(joint, []), **LOG)
                for variable in post:
                    expected = marginal(joint, [variable])
                    assert_allclose(post.probabilities(variable), expected, atol=1e-9)
                    assert not post.probabilities(variable)[log_marginal(joint, [variable]) == -np.inf].any()
        if possible(joint, lambda: engine.log_z(**spec.query)):
            assert_allclose(engine.log_z(**spec.query).value, log_marginal(joint, []), **LOG)


@settings(max_examples=100)
@given(
    spec=specs(shape="forest"), seed=seeds, schedule=st.sampled_from([None, "collect-distribute", "dataflow"])
)
def test_bp_is_exact_on_a_forest(spec, seed, schedule):
    joint = spec.log_joint()
    with any_engine(spec, seed, method="bp", schedule=schedule) as engine:
        if possible(joint, lambda: engine.marginals(**spec.query)):
            post = engine.marginals(**spec.query)
            assert post.exact
            assert post.stats.updates == sum(len(scope) for scope, _ in spec.factors if len(scope) > 1)
            for variable in post:
                assert_allclose(post.probabilities(variable), marginal(joint, [variable]), atol=1e-9)


@settings(max_examples=300)
@given(spec=specs() | specs(shape="forest"), seed=seeds)
def test_most_probable_and_marginal_map(spec, seed):
    joint = spec.log_joint()
    with any_engine(spec, seed) as engine:
        for variables in (None, some_variables(spec, seed)):
            if possible(joint, lambda variables=variables: engine.most_probable(variables, **spec.query)):
                best, axes = engine.most_probable(variables, **spec.query), variables or range(joint.ndim)
                scores = log_marginal(joint, list(axes))
                assert best.optimal
                assert_allclose(
                    [best.log_score, scores[tuple(best.assignment[v] for v in axes)]], scores.max(), **LOG
                )
                assert_allclose(best.log_probability, scores.max() - log_marginal(joint, []), atol=1e-9)


@settings(max_examples=200)
@given(spec=specs() | specs(shape="forest"), seed=seeds, k=st.integers(1, 12))
def test_k_best(spec, seed, k):
    joint = spec.log_joint()
    with any_engine(spec, seed) as engine:
        if possible(joint, lambda: engine.k_best(k, **spec.query)):
            found = engine.k_best(k, **spec.query)
            rows = [tuple(each.assignment.values()) for each in found]
            assert len(set(rows)) == len(rows)
            assert_allclose(
                [each.log_score for each in found], np.sort(joint[joint > -np.inf])[::-1][:k], **LOG
            )
            assert_allclose([each.log_score for each in found], [joint[row] for row in rows], **LOG)


@settings(max_examples=200)
@given(spec=specs() | specs(shape="forest"), seed=seeds)
def test_joints_factor_beliefs_and_cliques(spec, seed):
    joint, wanted = spec.log_joint(), some_variables(spec, seed)
    with any_engine(spec, seed) as engine:
        if not possible(joint, lambda: engine.joint(wanted, **spec.query)):
            return
        assert_allclose(engine.joint(wanted, **spec.query).table, marginal(joint, wanted), atol=1e-9)
        beliefs = engine.factor_beliefs(**spec.query)
        for number, (scope, _) in enumerate(spec.factors):
            assert_allclose(beliefs[number].table, marginal(joint, scope), atol=1e-9)
        calibrated = engine.clique_marginals(**spec.query)
        for table in calibrated.cliques + calibrated.separators:
            assert_allclose(table.table, marginal(joint, table.variables), atol=1e-9)
        best = np.unravel_index(joint.argmax(), joint.shape)
        cliques, separators = (
            np.prod([table[tuple(best[v] for v in table.variables)] for table in tables])
            for tables in (calibrated.cliques, calibrated.separators)
        )
        assert_allclose(cliques / separators, np.exp(joint.max() - log_marginal(joint, [])), atol=1e-9)


@settings(max_examples=100)
@given(spec=specs(most=9))
def test_the_junction_tree_has_maximal_cliques_and_running_intersection(spec):
    tree = raybp.Engine(spec.build()).junction_tree()
    cliques = [set(clique) for clique in tree.cliques]
    assert not any(a <= b for i, a in enumerate(cliques) for j, b in enumerate(cliques) if i != j)
    assert all(
        set(scope) <= cliques[home]
        for (scope, _), home in zip(spec.factors, tree.factor_cliques, strict=True)
    )
    assert [set(shared) for shared in tree.separators] == [cliques[a] & cliques[b] for a, b in tree.edges]
    for variable in range(len(spec.sizes)):
        assert sum(variable in clique for clique in cliques) == 1 + sum(
            variable in shared for shared in tree.separators
        )


@settings(max_examples=60)
@given(spec=specs(most=5) | specs(shape="forest", most=5), seed=seeds)
def test_samples_follow_the_posterior(spec, seed):
    joint, count = spec.log_joint(), 20_000
    with any_engine(spec, seed) as engine:
        if possible(joint, lambda: engine.sample(1, **spec.query)):
            drawn = engine.sample(count, seed=0, **spec.query).states(np.arange(joint.ndim))
            seen = np.bincount(np.ravel_multi_index(drawn.T, joint.shape), minlength=joint.size)
            expected = count * marginal(joint, list(range(joint.ndim))).ravel()
            assert not seen[joint.ravel() == -np.inf].any()
            assert (np.abs(seen - expected) <= 5 * np.sqrt(expected) + 3).all()


def test_samples_depend_on_the_seed_but_not_the_placement(cases):
    net = raybp.load(cases / "farm.bif")
    drawn = raybp.Engine(net, seed=5).sample(200).drawn
    spread = raybp.Engine(net, cluster=raybp.SimulatedCluster(3), actor_per_node=True)
    assert (spread.sample(200, seed=5).drawn == drawn).all()
    assert (spread.sample(200, seed=6).drawn != drawn).any()


@settings(max_examples=100)
@given(spec=specs(), seed=seeds)
def test_an_answer_does_not_depend_on_earlier_queries(spec, seed):
    random = np.random.default_rng(seed)
    with any_engine(spec, seed) as engine:
        for _ in range(6):
            variable = int(random.integers(len(spec.sizes)))
            part = [spec.evidence, spec.likelihood, spec.do][random.integers(2 + spec.directed)]
            if part.pop(variable, None) is None:
                size = spec.sizes[variable]
                part[variable] = (
                    random.random(size) if part is spec.likelihood else int(random.integers(size))
                )
            joint = spec.log_joint()
            if not possible(joint, lambda: engine.marginals(**spec.query)):
                continue
            if random.random() < 0.3:
                assert_allclose(engine.most_probable(**spec.query).log_score, joint.max(), **LOG)
            post = engine.marginals(**spec.query)
            assert_allclose(post.log_z, log_marginal(joint, []), **LOG)
            assert_allclose(post.probabilities(0), marginal(joint, [0]), atol=1e-9)


@settings(max_examples=100)
@given(spec=specs(), seed=seeds)
def test_batches_match_enumeration_case_by_case(spec, seed):
    random, wanted = np.random.default_rng(seed), some_variables(spec, seed)
    cases = [
        {v: int(random.integers(k)) for v, k in enumerate(spec.sizes) if random.random() < 0.3}
        for _ in range(6)
    ]
    joint = spec.log_joint()
    with any_engine(spec, seed) as engine:
        if not possible(joint, lambda: engine.marginals(**spec.query)):
            return
        batch = engine.batch_marginals(cases, wanted, **spec.query)
    for row, case in enumerate(cases):
        given_case = joint + Spec(spec.sizes, [], evidence=case).log_joint()
        assert_allclose(batch.log_z[row], log_marginal(given_case, []), **LOG)
        assert (batch.errors[row] is None) == (given_case.max() > -np.inf)
        for variable in wanted:
            expected = 0 if batch.errors[row] else marginal(given_case, [variable])
            assert_allclose(batch.probabilities(variable)[row], expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(24))
def test_large_cliques_in_blocks_pieces_and_threads(seed, monkeypatch):
    """Cliques of up to 100,000 entries reach the odometer, runs, zero skipping, the lift and the log domain."""
    monkeypatch.setattr("raybp.tuning.TREE_WORK_FOR_THREADS", 5000)
    monkeypatch.setattr("raybp.tuning.TREE_WORK_PER_PIECE", 50_000)
    random = np.random.default_rng(seed)
    sizes = [[2] * 17, random.choice([2, 3, 4], 11).tolist(), [40, 3, 35, 2, 17], [2, 1500, 3, 5]][seed % 4]
    strength, joint, graph = [1, 1, 8, 300][seed // 4 % 4], np.zeros(sizes), raybp.FactorGraph()
    graph.add_variables(len(sizes), states=np.array(sizes))
    for _ in range(3 * len(sizes)):
        scope = random.permutation(len(sizes))[: random.integers(1, 5)]
        logs = random.normal(size=[sizes[v] for v in scope]) * strength
        logs[random.random(logs.shape) < 0.05 * (seed % 3)] = -np.inf
        logs.flat[0] = 0.0
        graph.add_factor(scope.tolist(), log_table=logs)
        joint += logs.transpose(scope.argsort()).reshape(
            [k if v in scope else 1 for v, k in enumerate(sizes)]
        )
    engine = raybp.Engine(graph, threads=1 + seed % 5 % 3)
    post = engine.marginals()
    assert_allclose(post.log_z, log_marginal(joint, []), **LOG)
    for variable in post:
        assert_allclose(post.probabilities(variable), marginal(joint, [variable]), atol=1e-9)
    assert_allclose(engine.most_probable().log_score, joint.max(), **LOG)
    assert_allclose(engine.joint([3, 0]).table, marginal(joint, [3, 0]), atol=1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_effect_matches_enumeration(seed):
    spec = next(
        s for s in map(random_spec, range(seed * 100, seed * 100 + 100)) if s.directed and len(s.sizes) > 2
    )
    spec.evidence.pop(0, None), spec.do.pop(0, None)
    engine = raybp.Engine(spec.build())
    if not possible(spec.log_joint(), lambda: engine.effect(0, 1, **spec.query)):
        return
    effect = engine.effect(0, 1, **spec.query)
    for table, part in ((effect.seeing, spec.evidence), (effect.doing, spec.do)):
        for part[0] in range(spec.sizes[0]):
            joint = spec.log_joint()
            if joint.max() == -np.inf:
                assert table[part[0]] is None
            else:
                assert_allclose(list(table[part[0]].values()), marginal(joint, [1]), atol=1e-9)
        del part[0]
