"""Factor kinds against tables written out from their definitions."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, textbook_bp
from test_loopy import any_placement

import raybp
from raybp import kinds
from raybp.schedules import LOOPY_SCHEDULES

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


class Count(kinds.Kind):
    """log f = weight * the sum of the states."""

    @classmethod
    def log_values(cls, parameters, states, shape):
        return parameters[:, 0] * states.sum(axis=1)

    @classmethod
    def log_messages(cls, parameters, log_cavities, maximise):
        reduce = np.maximum.reduce if maximise else np.logaddexp.reduce
        own = [parameters * np.arange(cavity.shape[1]) for cavity in log_cavities]
        totals = [
            reduce(mine + cavity, axis=1, keepdims=True)
            for mine, cavity in zip(own, log_cavities, strict=True)
        ]
        return [mine + sum(totals[:i] + totals[i + 1 :]) for i, mine in enumerate(own)]


class TableOnly(kinds.Kind):
    @classmethod
    def log_values(cls, parameters, states, shape):
        return -np.ptp(states, axis=1) * parameters[:, 0]


def log_of(weight):
    return math.log(weight) if weight else -np.inf


def noisy_max(tables, leak, states):
    *causes, effect = states
    rows = [*(table[cause] for table, cause in zip(tables, causes, strict=True)), leak]
    proposals = itertools.product(range(effect + 1), repeat=len(rows))
    return sum(
        math.prod(row[z] for row, z in zip(rows, zs, strict=True)) for zs in proposals if max(zs) == effect
    )


def example(name, random):
    """Return (numbers of states, the kind, its log weight by definition)."""
    arity, states = int(random.integers(2, 9)), int(random.integers(2, 9))
    a, b = random.random(2) * random.choice([1, 4, 900])
    chances, odd = random.random(arity - 1) * (random.random(arity - 1) > 0.2), int(random.integers(2))
    sizes = random.integers(2, 4, min(arity, 5)).tolist()
    tables, leak = (
        [random.dirichlet(np.ones(sizes[-1]), k) for k in sizes[:-1]],
        random.dirichlet(np.ones(sizes[-1])),
    )
    listed = {tuple(random.integers(sizes).tolist()): random.random() for _ in range(7)}
    binary = [2] * arity
    return {
        "potts": ([states] * 2, kinds.Potts(a - b), lambda x: (a - b) * (x[0] == x[1])),
        "linear": (
            [states] * 2,
            kinds.TruncatedLinear(a, 4 * b),
            lambda x: -min(a * abs(x[0] - x[1]), 4 * b),
        ),
        "parity": (binary, kinds.Parity(odd), lambda x: log_of(sum(x) % 2 == odd)),
        "and": (binary, kinds.And(), lambda x: log_of(all(x[:-1]) == x[-1])),
        "or": (binary, kinds.Or(), lambda x: log_of(any(x[:-1]) == x[-1])),
        "one": (binary, kinds.ExactlyOne(), lambda x: log_of(sum(x) == 1)),
        "noisy-or": (
            binary,
            kinds.NoisyOr(chances, 0.1 * odd),
            lambda x: log_of(abs(x[-1] - (1 - 0.1 * odd) * np.prod(1 - chances * x[:-1]))),
        ),
        "noisy-max": (sizes, kinds.NoisyMax(tables, leak), lambda x: log_of(noisy_max(tables, leak, x))),
        "sparse": (
            sizes,
            kinds.Sparse(list(listed), list(listed.values())),
            lambda x: log_of(listed.get(x, 0)),
        ),
        "user": (sizes, Count([a]), lambda x: a * sum(x)),
        "user-table": (sizes, TableOnly([a]), lambda x: -a * (max(x) - min(x))),
    }[name]


NAMES = [
    "potts",
    "linear",
    "parity",
    "and",
    "or",
    "one",
    "noisy-or",
    "noisy-max",
    "sparse",
    "user",
    "user-table",
]


def model_with(name, seed, copies):
    """Return a graph with the kind on shuffled variables, and the same as plain tables. Two copies make loops."""
    random = np.random.default_rng(seed)
    sizes, kind, definition = example(name, random)
    table = np.array([definition(x) for x in itertools.product(*map(range, sizes))], float).reshape(sizes)
    scope = random.permutation(len(sizes)).tolist()
    spec = Spec([sizes[scope.index(v)] for v in range(len(sizes))], [])
    spec.factors = [
        ([v], random.normal(size=k) * random.choice([1, 1, 1, 1000])) for v, k in enumerate(spec.sizes)
    ]
    spec.evidence = {0: 1} if seed % 3 == 0 else {}
    graph = spec.build()
    graph.add_factors([scope] * copies, kind)
    spec.factors += [(scope, table)] * copies
    return graph, spec


@pytest.mark.parametrize("name", NAMES)
def test_exact_queries(name):
    for seed in range(12):
        graph, spec = model_with(name, seed, 1 + seed % 2)
        joint, engine = spec.log_joint(), raybp.Engine(graph, **any_placement(seed))
        assert_allclose(list(graph.factors())[-1].log_table, spec.factors[-1][1], atol=1e-9)
        if joint.max() == -np.inf:
            continue
        post = engine.marginals(**spec.query)
        assert post.exact and len(post) == joint.ndim
        assert_allclose(post.flat, np.concatenate([marginal(joint, [v]) for v in post]), atol=1e-9)
        assert_allclose(post.log_z, log_marginal(joint, []), atol=1e-8)
        found = [each.log_score for each in engine.k_best(3, **spec.query)]
        assert_allclose(found, np.sort(joint[joint > -np.inf])[::-1][:3], atol=1e-8)
        assert_allclose(
            engine.most_probable([1], **spec.query).log_score, log_marginal(joint, [1]).max(), atol=1e-8
        )
        belief = engine.factor_beliefs(**spec.query)[joint.ndim]
        assert_allclose(belief.table, marginal(joint, belief.variables), atol=1e-9)
        assert_allclose(engine.batch_marginals([spec.evidence]).table[0], post.flat, atol=1e-9)


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_loopy_rounds_match_the_textbook_on_tables(name, maximise):
    for seed in range(12):
        graph, spec = model_with(name, seed, 2)
        if spec.log_joint().max() == -np.inf:
            continue
        options = {
            "schedule": "synchronous",
            "damping": 0.3,
            "tolerance": 0,
            "max_rounds": 2,
            "trace": "beliefs",
        }
        engine = raybp.Engine(graph, **options, **any_placement(seed))
        result = (engine.most_probable if maximise else engine.marginals)(**spec.query)
        assert_allclose(
            result.trace.rounds[-1].beliefs, np.concatenate(textbook_bp(spec, 2, 0.3, maximise)[0]), atol=1e-8
        )


@pytest.mark.parametrize("schedule", LOOPY_SCHEDULES)
def test_every_schedule_is_exact_on_one_factor_of_each_kind(schedule):
    for seed, name in enumerate(NAMES, LOOPY_SCHEDULES.index(schedule)):
        graph, spec = model_with(name, seed, 1)
        joint, engine = (
            spec.log_joint(),
            raybp.Engine(graph, schedule=schedule, tolerance=1e-10, **any_placement(seed)),
        )
        if joint.max() > -np.inf:
            post = engine.marginals(**spec.query)
            assert post.converged
            assert_allclose(post.flat, np.concatenate([marginal(joint, [v]) for v in post]), atol=1e-8)
            assert_allclose(post.log_z, log_marginal(joint, []), atol=1e-7)
            assert_allclose(engine.most_probable(**spec.query).log_score, joint.max(), atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"schedule": "sequential"}])
def test_a_noisy_or_of_2000_causes_in_a_belief_network(options):
    random, net = np.random.default_rng(0), raybp.BayesianNetwork()
    causes, effect = net.add_variables(2000), net.add_variable("effect")
    priors, chances = random.random(2000) / 1000, random.random(2000)
    net.add_tables(causes[:, None], np.stack([1 - priors, priors], axis=1))
    net.add_tables([[*causes, effect]], kinds.NoisyOr(chances, leak=0.01))
    off, engine = 0.99 * np.prod(1 - priors * chances), raybp.Engine(net, **options)
    post = engine.marginals(evidence={"effect": 1})
    assert_allclose(post.log_z, np.log(1 - off))
    assert_allclose(
        post.probabilities(causes)[:, 1],
        priors * (1 - off * (1 - chances) / (1 - priors * chances)) / (1 - off),
    )
    assert_allclose(engine.marginals(do={"effect": 1}).probabilities(causes)[:, 1], priors)


def test_the_best_explanation_of_a_noisy_or_too_large_for_a_table():
    net = raybp.BayesianNetwork()
    causes, effect = net.add_variables(80), net.add_variable("effect")
    net.add_tables(causes[:, None], [0.99, 0.01])
    net.add_tables([[*causes, effect]], kinds.NoisyOr(np.linspace(0.1, 0.9, 80)))
    best = raybp.Engine(net).most_probable(evidence={"effect": 1})
    assert np.flatnonzero(best.states(causes)).tolist() == [79]
    assert_allclose(best.log_score, np.log(0.99**79 * 0.01 * 0.9))
    with pytest.raises(raybp.TooLargeError, match="too large to write as tables"):
        raybp.Engine(net, method="junction-tree").most_probable()


@pytest.mark.parametrize("placement", [{}, {"cluster": raybp.SimulatedCluster(2)}])
def test_parity_rounds_match_tables_until_and_after_the_odds_outgrow_weights(placement):
    code = raybp.generate.ldpc(8000, flip=0.04)
    tables = raybp.FactorGraph()
    tables.add_variables(8000)
    for group in code.freeze().groups:
        tables.add_factors(group.scopes, log_tables=group.as_tables().log_rows().reshape(-1, *group.shape))
    for rounds, damping in ((3, 0.2), (16, 0.0)):
        options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": rounds, "damping": damping}
        fast, general = (
            raybp.Engine(code, **options, **placement).marginals(),
            raybp.Engine(tables, **options).marginals(),
        )
        assert_allclose(fast.flat, general.flat, rtol=1e-6, atol=1e-300)
    assert fast.flat.min() < 1e-70


@pytest.mark.parametrize("schedule", ["synchronous", "residual"])
def test_a_failing_kind_is_reported(schedule):
    class Broken(Count):
        @classmethod
        def log_messages(cls, parameters, log_cavities, maximise):
            return 1 / 0

    graph = raybp.FactorGraph()
    graph.add_factors([graph.add_variables(3)], Broken([1.0]))
    with pytest.raises(raybp.RunError, match="Broken failed: ZeroDivisionError"):
        raybp.Engine(graph, schedule=schedule).marginals()


@pytest.mark.parametrize(
    ("scope", "kind", "cause"),
    [
        ([0, 2], kinds.Potts(1), "as many states"),
        ([0, 1], kinds.Potts([1, 2]), "needs one row or 1"),
        ([0, 1], kinds.Potts(np.nan), "not a number"),
        ([0, 1], kinds.TruncatedLinear(-1), "0 or more"),
        ([0, 2], kinds.Parity(), "two states each"),
        ([0, 1], kinds.NoisyOr([1.5]), "from 0 to 1"),
        ([0, 1], kinds.NoisyMax([[[1, 1], [0, 1]]]), "sum to 1"),
        ([0, 2], kinds.Sparse([[0, 3]]), "state that its variable lacks"),
        ([0, 2], kinds.Sparse([[0, 1], [0, 1]]), "listed twice"),
    ],
)
def test_bad_parameters_are_refused(scope, kind, cause):
    graph = raybp.FactorGraph()
    graph.add_variables(3, states=[2, 2, 3])
    with pytest.raises(raybp.ModelError, match=cause):
        graph.add_factor(scope, kind)
    assert not graph.factor_count


def test_formats_without_kinds_get_tables(tmp_path):
    graph, spec = model_with("parity", 1, 1)
    raybp.save(raybp.generate.ldpc(12), tmp_path / "code.uai")
    assert list(raybp.load(tmp_path / "code.uai").factors())[-1].table.sum() == 32
    assert_allclose(
        list(raybp.structure.to_markov_network(graph).factors())[-1].log_table, spec.factors[-1][1]
    )


def test_a_probability_is_still_exact_after_the_engine_has_closed():
    graph = raybp.FactorGraph()
    graph.add_variables(3)
    graph.add_factors([[0, 1], [1, 2], [0, 2]], kinds.Potts(3.0))
    with raybp.Engine(graph) as engine:
        best = engine.most_probable()
    assert best.probability == pytest.approx(math.exp(9) / (2 * math.exp(9) + 6 * math.exp(3)))


def test_hidden_variables_cannot_be_named():
    graph = raybp.FactorGraph()
    graph.add_factors([graph.add_variables(30)], kinds.Parity())
    with pytest.raises(raybp.UnknownNameError, match="0 to 29"):
        raybp.Engine(graph).batch_marginals([{30: 1}])
