"""The protocol for users' schedules: what they see, how they are named, and what happens when they go wrong."""

import inspect
import itertools
import sys

import numpy as np
import plug_ins
import pytest
from numpy.testing import assert_allclose
from oracle import random_spec
from plug_ins import Backwards, Divides, Lazy, Returns

import raybp

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

GRID = raybp.generate.ising(4, spread=0.6)
PLACEMENTS = pytest.mark.parametrize("cluster", [None, raybp.SimulatedCluster(3)], ids=["process", "shards"])


class PlainMessages:
    """Messages in a dict, each recomputed by definition."""

    def __init__(self, spec, damping):
        self.spec, self.damping = spec, damping
        self.stored = {
            (factor, v): np.full(spec.sizes[v], 1 / spec.sizes[v])
            for factor, (scope, _) in enumerate(spec.factors)
            for v in scope
            if len(scope) > 1
        }

    def fresh(self, factor, target):
        scope, logs = self.spec.factors[factor]
        table = np.exp(logs)
        for axis, v in enumerate(scope):
            if v != target:
                inputs = [np.exp(unary) for on, unary in self.spec.terms() if on == [v]]
                inputs += [values for (f, to), values in self.stored.items() if to == v and f != factor]
                cavity = np.prod([np.ones(self.spec.sizes[v]), *inputs], axis=0)
                table = table * cavity.reshape([-1 if a == axis else 1 for a in range(len(scope))])
        summed = table.sum(axis=tuple(a for a, v in enumerate(scope) if v != target))
        return summed / summed.sum()

    def update(self, key):
        self.stored[key] = self.damping * self.stored[key] + (1 - self.damping) * self.fresh(*key)


def undirected_specs(count):
    drawn = (random_spec(seed, zeros=False, strengths=(1.0,), most=12) for seed in itertools.count())
    usable = (s for s in drawn if not s.directed and not s.evidence and any(len(f[0]) > 1 for f in s.factors))
    return itertools.islice(usable, count)


def ends(messages):
    return list(zip(messages.factors.tolist(), messages.variables.tolist(), strict=True))


@pytest.mark.parametrize("damping", [0, 0.4])
def test_residuals_follow_every_update(damping):
    compared = []
    for spec in undirected_specs(25):
        plain = PlainMessages(spec, damping)

        def select(messages, plain=plain):
            keys = ends(messages)
            assert sorted(keys) == sorted(plain.stored)
            if messages.random.random() < 0.7:  # A schedule need not look every time.
                expected = [np.abs(plain.fresh(*key) - plain.stored[key]).sum() for key in keys]
                assert_allclose(messages.residuals(), expected, atol=1e-12)
                messages.residuals()[:] = -1
                compared.append(max(expected))
            chosen = messages.random.integers(messages.count, size=messages.random.choice([1, 1, 2, 9]))
            for message in chosen:
                plain.update(keys[message])
            return chosen

        options = {"damping": damping, "tolerance": 0, "max_rounds": 3}
        raybp.Engine(spec.build(), schedule=Returns(select), **options).marginals(**spec.query)
    assert sum(largest > 1e-3 for largest in compared) > 100


@pytest.mark.parametrize("asynchronous", [False, True])
def test_residuals_on_shards_follow_what_peers_send(asynchronous):
    """Selecting by residual alone reaches the fixed point only if news from peers shows in them."""
    schedule = Returns(lambda messages: np.flatnonzero(messages.residuals() >= messages.tolerance)[:3])
    schedule.asynchronous = asynchronous
    grid = raybp.generate.ising(7, spread=0.6)
    post = raybp.Engine(grid, schedule=schedule, cluster=raybp.SimulatedCluster(4)).marginals()
    assert post.converged
    assert_allclose(post.flat, raybp.Engine(grid, schedule="synchronous").marginals().flat, atol=1e-5)


@PLACEMENTS
def test_dependents_are_the_messages_computed_from_those_given(cluster):
    found = []

    def select(messages):
        keys = ends(messages)
        for size in (0, 1, 2, 5):
            given = messages.random.integers(messages.count, size=size).tolist()
            expected = [
                number
                for number, (factor, target) in enumerate(keys)
                if any(
                    f != factor and v != target and (factor, v) in keys for f, v in (keys[i] for i in given)
                )
            ]
            assert messages.dependents(given).tolist() == expected
            found.extend(expected)
        assert messages.dependents(0).tolist() == messages.dependents([0]).tolist()

    for spec in undirected_specs(40):
        raybp.Engine(spec.build(), schedule=Returns(select), cluster=cluster).marginals()
    assert len(found) > 500


@PLACEMENTS
def test_a_schedule_is_the_same_by_object_class_module_and_file(cluster, tmp_path):
    alone = tmp_path / "my schedule.py"
    alone.write_text(inspect.getsource(Backwards))
    ways = [Backwards(), Backwards, "plug_ins:Backwards", f"{plug_ins.__file__}:Backwards", str(alone)]
    first, *others = (raybp.Engine(GRID, schedule=way, cluster=cluster).marginals() for way in ways)
    assert first.converged
    for post in others:
        assert (post.stats.schedule, post.stats.updates) == ("Backwards", first.stats.updates)
        assert (post.flat == first.flat).all()


def test_messages_are_updated_in_the_order_selected():
    order = []

    def select(messages):
        order.extend(ends(messages)[::-1])
        return Backwards().select(messages)

    trace = raybp.Engine(GRID, schedule=Returns(select), max_rounds=2, trace="messages").marginals().trace
    assert [(~a, b) for a, b in (sent.ends for sent in trace.messages) if a < 0] == order


@PLACEMENTS
def test_each_shard_and_query_gets_a_copy_of_its_own(cluster):
    firsts = []

    class Counts:
        def __init__(self):
            self.calls = []

        def select(self, messages):
            if not self.calls:
                firsts.append(messages.random.random())
            self.calls.append(1)
            return range(messages.count)

    schedule, shards = Counts(), cluster.workers if cluster else 1
    engine = raybp.Engine(GRID, schedule=schedule, cluster=cluster)
    engine.marginals(), engine.marginals()
    assert not schedule.calls
    assert len(set(firsts)) == shards and firsts[:shards] == firsts[shards:]


@pytest.mark.parametrize(
    "as_given",
    [list, tuple, set, iter, lambda ids: np.array(ids, np.uint8), lambda ids: np.reshape(ids, (2, -1))],
)
def test_a_selection_may_be_any_collection_of_integers(as_given):
    post = raybp.Engine(GRID, schedule=Returns(lambda m: as_given(range(m.count)))).marginals()
    assert (post.flat == raybp.Engine(GRID, schedule="sequential").marginals().flat).all()


@PLACEMENTS
@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        (lambda m: [m.count], r"from 0 to \d+, not \d+"),
        (lambda m: [0, -1], "not -1"),
        (lambda m: [2**70], "not 1180591620717411303424"),
        (lambda m: m.residuals(), "integers"),
        (lambda m: 0.5, "not 0.5"),
        (lambda m: m.residuals() > 0, "flatnonzero"),
        (lambda m: "all", "not 'all'"),
        (lambda m: [None], "not None"),
        (lambda m: [[0], [1, 2]], "different lengths"),
        (lambda m: itertools.cycle([0]), "may never end"),
        (lambda m: m.dependents([10**6]), "not 1000000"),
    ],
)
def test_nonsense_is_refused_by_name(selection, cause, cluster):
    with pytest.raises(raybp.InputError, match=f"schedule Returns: .*{cause}"):
        raybp.Engine(GRID, schedule=Returns(selection), cluster=cluster).marginals()


@PLACEMENTS
def test_a_failure_gives_the_line_in_the_users_file(cluster):
    line = inspect.getsourcelines(Divides.share)[1] + 1
    with pytest.raises(
        raybp.RunError, match=f"Divides failed at plug_ins.py, line {line}: ZeroDivisionError"
    ):
        raybp.Engine(GRID, schedule=Divides, cluster=cluster).marginals()


@PLACEMENTS
def test_an_engine_answers_rightly_after_its_schedule_has_failed(cluster):
    calls = itertools.count()
    flaky = Returns(lambda m: range(m.count) if next(calls) != 4 else 1 / 0)
    engine = raybp.Engine(GRID, schedule=flaky, cluster=cluster)
    with pytest.raises(raybp.RunError):
        engine.marginals()
    assert (
        engine.marginals().flat == raybp.Engine(GRID, schedule=flaky, cluster=cluster).marginals().flat
    ).all()


def test_a_schedule_cannot_write_to_the_graph():
    with pytest.raises(raybp.RunError, match="read-only"):
        raybp.Engine(GRID, schedule=Returns(lambda m: m.variables.fill(0))).marginals()


@PLACEMENTS
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("selection", [lambda m: None, lambda m: [], Lazy().select, lambda m: [0] * 20])
def test_starved_messages_are_never_called_converged(selection, asynchronous, cluster):
    schedule = Returns(selection)
    schedule.asynchronous = asynchronous
    post = raybp.Engine(GRID, schedule=schedule, max_rounds=40, cluster=cluster).marginals()
    assert not post.converged and post.stats.residual > 1e-3
    assert post.stats.diagnosis == "stalled"


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("class A:\n def select(self, m): pass", ":B", "no schedule class 'B'"),
        ("class A:\n def select(self, m): pass\nclass B(A): pass", "", "add :Class"),
        ("class A:\n def __init__(self, k): pass\n def select(self, m): pass", "", "without arguments"),
        ("class A(", ":A", "SyntaxError"),
        ("import not_installed", ":A", "not_installed"),
        (None, ":A", "No such file"),
    ],
)
def test_a_file_that_gives_no_schedule_is_refused_at_once(source, name, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(raybp.InputError, match=cause):
        raybp.Engine(GRID, schedule=f"{tmp_path / 'mine.py'}{name}")
