"""The search for marginal MAP, against enumeration: what it finds, and what it claims."""

import itertools
import os
import signal

import numpy as np
import pytest
from hard_models import dense_spec, patched, placement, refuses_if_impossible
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, random_spec

import raybp
from raybp.methods.base import MethodPlan
from raybp.methods.junction_tree.method import JunctionTreeMethod
from raybp.methods.rewrites.contract import contract
from raybp.model.query import EMPTY_QUERY
from raybp.request.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


@pytest.fixture
def refused(monkeypatch):
    """The tasks for which no exact plan fits."""
    tasks, plan = {Task.MARGINAL_MAP}, JunctionTreeMethod.plan

    def refusing(self, problem):
        return MethodPlan.refusal("Too wide.", "") if problem.task in tasks else plan(self, problem)

    monkeypatch.setattr(JunctionTreeMethod, "plan", refusing)
    return tasks


@pytest.mark.parametrize("seed", range(36))
def test_scores_bounds_and_claims_hold_and_small_models_are_solved(seed, refused):
    spec = dense_spec(seed) if seed % 2 else random_spec(seed)
    joint, count = spec.log_joint(), len(spec.sizes)
    asked = np.random.default_rng(seed).permutation(count)[: 1 + seed % 4].tolist()
    with patched(UNTIMED_SECONDS=0.05, LARGEST_SUMMED_BUCKET=[0, 8, 64][seed % 3]):
        engine = raybp.Engine(spec.build(), **placement(seed))
        if refuses_if_impossible(joint, lambda: engine.most_probable(asked, **spec.query)):
            return
        best, scores = engine.most_probable(asked, **spec.query), log_marginal(joint, asked)
    assert best.log_score_exact and best.optimal == best.exact and (best.optimal or "Too wide" in best.note)
    assert_allclose([best.log_score, scores[tuple(best.states(asked))]], scores.max(), rtol=1e-11, atol=1e-8)
    assert best.upper_bound >= scores.max() - 1e-8 and (best.gap < 1e-6) == best.optimal


def misleading(count):
    """Each maximised variable has its likeliest single completion in state 0, but more weight in all in state 1."""
    lure, ring = np.log([[4, 1e-3, 1e-3], [2, 2, 2]]), np.log([[1.1, 1], [1, 1.1]])
    factors = [([v, count + v], lure) for v in range(count)]
    return Spec([2] * count + [3] * count, factors + [([v, (v + 1) % count], ring) for v in range(count)])


@pytest.mark.parametrize(
    ("scorer", "workers"), [("kernel", None), ("kernel", 2), ("tree", 2), ("estimate", None)]
)
def test_windows_improve_on_the_projected_assignment(scorer, workers, refused):
    refused.update([Task.LOG_Z] * (scorer == "estimate"))
    model, asked = misleading(6).build(), np.arange(6)
    model.add_factors(np.transpose([6 + asked, 6 + np.roll(asked, 1)]), 1 + np.eye(3) / 100)
    assert not raybp.Engine(model).most_probable().states(asked).any()
    with pytest.MonkeyPatch.context() as patch, patched(UNTIMED_SECONDS=0.15, LARGEST_SUMMED_BUCKET=0):
        if scorer != "kernel":
            patch.setattr("raybp.methods.marginal_map.method.search_order", lambda *_: None)
        if scorer == "estimate":
            patch.setattr("raybp.methods.join_graph.method.JoinGraphPropagation.plan", lambda *_: None)
        engine = raybp.Engine(model, cluster=workers and raybp.SimulatedCluster(workers))
        best, again = engine.most_probable(asked), engine.most_probable(asked)
    expected = 6 * np.log(1.1 * 2) + np.log(np.trace(np.linalg.matrix_power(1 + np.eye(3) / 100, 6)))
    assert best.states(asked).all() and not best.optimal and again.log_score == best.log_score
    assert best.log_score == pytest.approx(expected, abs=1e-3 if scorer == "estimate" else 1e-9)
    assert best.log_score_exact == best.to_dict()["log_score_exact"] == (scorer != "estimate")
    assert ("estimate" in best.note) == ("estimated" in best.summary) == (scorer == "estimate")


@pytest.mark.parametrize("seed", range(10))
def test_a_contracted_model_holds_each_parent_and_scores_as_the_original(seed):
    random, model = np.random.default_rng(seed), raybp.FactorGraph()
    model.add_variables(12, 3)
    for arity in (1, 2, 3):
        scopes = [random.permutation(12)[:arity] for _ in range(6)]
        model.add_factors(scopes, log_tables=random.normal(size=(6, *[3] * arity)))
    patterns = random.integers(3, size=(3, 4))
    parents = ((patterns[:, random.integers(4, size=12)] + random.integers(3, size=12)) % 3).astype(np.int32)
    contracted, seen = contract(model.freeze(), parents), set()
    assert (contracted.model.cardinalities > 1).sum() < 12
    for states in itertools.islice(np.ndindex(*contracted.model.cardinalities), 3000):
        original = contracted.restore_states(np.array(states))
        score = EMPTY_QUERY.log_score(contracted.model, np.array(states)) + contracted.log_constant
        assert score == pytest.approx(EMPTY_QUERY.log_score(model.freeze(), original))
        seen.add(tuple(original))
    assert seen >= set(map(tuple, parents))


@pytest.fixture(scope="module")
def cut_grid():
    """A grid whose query cuts it into nine parts, each narrow enough to sum."""
    ids = np.arange(25 * 25).reshape(25, 25)
    return raybp.generate.ising(25, spread=3, seed=1), np.union1d(ids[[7, 17]], ids[:, [7, 17]])


def test_a_hard_query_is_answered_whatever_the_options(cut_grid, tmp_path):
    (grid, asked), options = (
        cut_grid,
        {"trace": "messages", "warm_start": True, "order": [3], "max_rounds": 3},
    )
    with patched(UNTIMED_SECONDS=0.6):
        engine = raybp.Engine(grid, checkpoint=tmp_path, memory_limit="64MiB", **options)
        best = engine.most_probable(asked)
    score = raybp.Engine(grid).log_z(evidence=(asked, best.states(asked)))
    assert score.exact and best.log_score == pytest.approx(score.value) and best.log_score < best.upper_bound
    assert best.stats.method == engine.plan(asked, task="map").method == "local-search" and not best.optimal
    assert not list(tmp_path.iterdir()) and best.trace.rounds[-1].schedule == "windows"


def test_an_exact_method_refuses_and_names_the_way_out(cut_grid):
    with pytest.raises(raybp.TooLargeError, match="use method='auto'"):
        raybp.Engine(cut_grid[0], method="junction-tree", time_limit=0.5, memory_limit="64MiB").most_probable(
            cut_grid[1]
        )


@pytest.mark.parametrize("during", ["bp", "local-search"])
def test_ctrl_c_returns_the_best_answer_so_far(cut_grid, during):
    sent = []

    def interrupt(progress):
        if progress.method == during and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with patched(SHARE_FOR_FIRST_MAP=0.005):
        best = raybp.Engine(
            cut_grid[0], time_limit=60, memory_limit="64MiB", callback=interrupt
        ).most_probable(cut_grid[1])
    assert sent and best.log_score_exact and signal.getsignal(signal.SIGINT) is signal.default_int_handler
