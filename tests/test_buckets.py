"""Trees that a kernel plans for each query or case: against enumeration, and that they are the ones used."""

import pickle
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal

import raybp
from raybp import tuning
from raybp.methods.junction_tree import bucket_shard, buckets, method


def network(seed, count=10):
    """A belief network with loops and zeros."""
    random = np.random.default_rng(seed)
    sizes, factors = random.choice([2, 2, 3], count).tolist(), []
    for variable in range(count):
        scope = [*random.permutation(variable)[: random.integers(1, 4)].tolist(), variable]
        weights = random.random([sizes[v] for v in scope])
        weights[..., 1:] *= weights[..., 1:] > 0.1
        with np.errstate(divide="ignore"):
            factors.append((scope, np.log(weights / weights.sum(axis=-1, keepdims=True))))
    return Spec(sizes, factors, directed=True)


def cases_of(spec, seed, count):
    random = np.random.default_rng(seed)
    return [
        {v: int(random.integers(size)) for v, size in enumerate(spec.sizes) if random.random() < share}
        for share in random.random(count) / 2
    ]


def expected_rows(spec, cases, wanted):
    joint, rows = spec.log_joint(), []
    for case in cases:
        given = np.full_like(joint, -np.inf)
        where = tuple(case.get(v, slice(None)) for v in range(joint.ndim))
        given[where] = joint[where]
        with np.errstate(invalid="ignore"):
            marginals = np.nan_to_num(np.concatenate([marginal(given, [v]) for v in wanted]))
        rows.append([log_marginal(given, []), *marginals])
    return np.array(rows)


@pytest.fixture
def kernel_calls(monkeypatch):
    """A list that gains, for each call of the kernel, the working memory that it was given."""
    calls, kernel = [], bucket_shard.answer_cases
    monkeypatch.setattr(
        bucket_shard, "answer_cases", lambda *given: calls.append(id(given[0])) or kernel(*given)
    )
    return calls


@pytest.mark.parametrize("seed", range(4))
def test_a_small_query_is_one_call_of_a_kernel(seed, kernel_calls, monkeypatch):
    monkeypatch.setattr(tuning, "GREEDY_ENTRIES_PER_END", 1e-3 if seed % 2 else 1e9)
    monkeypatch.setattr(method.JunctionTreeMethod, "_plan_tree", None)
    spec = network(seed)
    engine, cases = raybp.Engine(spec.build()), cases_of(spec, seed, 30)
    for case, (log_z, *expected) in zip(cases, expected_rows(spec, cases, [4]), strict=True):
        if log_z == -np.inf:
            with pytest.raises(raybp.ImpossibleEvidenceError):
                engine.marginals(4, evidence=case)
        else:
            post = engine.marginals(4, evidence=case)
            assert_allclose([post.log_z, *post[4].values()], [log_z, *expected], atol=1e-12)
    assert len(kernel_calls) == len(cases)


@pytest.mark.parametrize("seed", range(3))
def test_so_are_log_z_small_joints_and_the_marginals_and_map_of_a_small_model(
    seed, kernel_calls, monkeypatch
):
    monkeypatch.setattr(method.JunctionTreeMethod, "_plan_tree", None)
    spec = replace(
        network(seed, 8), evidence={7: 0, 1: 0}, likelihood={3: np.array([0.3, 0.9, 0.5])}, do={2: 1}
    )
    spec.likelihood[3] = spec.likelihood[3][: spec.sizes[3]]
    engine, joint, asked = raybp.Engine(spec.build()), spec.log_joint(), [6, 0, 3]
    assert engine.log_z(**spec.query).value == pytest.approx(log_marginal(joint, []))
    assert_allclose(engine.joint(asked, **spec.query).table, marginal(joint, asked), atol=1e-12)
    every = np.concatenate([marginal(joint, [v]) for v in range(8)])
    assert_allclose(engine.marginals(**spec.query).flat, every, atol=1e-12)
    best = engine.most_probable(asked, **spec.query)
    assert best.probability == pytest.approx(marginal(joint, asked).max())
    assert best.log_score == pytest.approx(log_marginal(joint, asked)[tuple(best.states(asked))])
    assert engine.most_probable(**spec.query).log_score == pytest.approx(joint.max())
    assert len(kernel_calls) == 6 and len(set(kernel_calls)) == 1


def test_describing_a_plan_does_not_answer_the_query(kernel_calls):
    assert raybp.Engine(network(0).build()).plan().exact and not kernel_calls


@pytest.mark.parametrize("limit", [None, "work", "entries"])
@pytest.mark.parametrize("workers", [None, 3])
def test_cases_are_shared_out_and_large_ones_handed_back(limit, workers, kernel_calls, monkeypatch):
    spec, handed_back, plan_tree = network(7), [], method.JunctionTreeMethod._plan_tree
    monkeypatch.setattr(tuning, "TREE_WORK_FOR_THREADS", 10_000)
    monkeypatch.setattr(tuning, "CASE_WORK_PER_STEP", 30_000)
    if limit == "work":
        monkeypatch.setattr(tuning, "MOST_BUCKET_WORK", 1000)
    elif limit:
        new = bucket_shard._new_buckets
        monkeypatch.setattr(bucket_shard, "_new_buckets", lambda part: new(part)._replace(most_entries=100.0))
    monkeypatch.setattr(
        method.JunctionTreeMethod, "_plan_tree", lambda *given: handed_back.append(1) or plan_tree(*given)
    )
    cases, cluster = cases_of(spec, 0, 90), workers and raybp.SimulatedCluster(workers)
    batch = raybp.Engine(spec.build(), threads=2, cluster=cluster).batch_marginals(cases, [2, 9])
    assert_allclose(
        np.column_stack([batch.log_z, batch.table]), expected_rows(spec, cases, [2, 9]), atol=1e-12
    )
    assert batch.exact and len(set(kernel_calls)) >= 2 * (workers or 1)
    assert 0 < len(handed_back) < len(cases) if limit else not handed_back


def test_working_memory_is_made_once_and_freed_on_closing(monkeypatch):
    held, kernel = [], bucket_shard.answer_cases
    monkeypatch.setattr(bucket_shard, "answer_cases", lambda *given: held.append(given[0]) or kernel(*given))
    engine = raybp.Engine(network(0).build())
    first = engine.marginals(4)
    engine.marginals(5)
    assert held[1] is held[0]
    arena = weakref.ref(held[0].tables.arena)
    held.clear()
    engine.close()
    assert arena() is None and engine.marginals(4)[4] == first[4]


def test_a_repeated_small_query_runs_few_python_functions(cases):
    engine, calls = raybp.Engine(raybp.load(cases / "lamp.bif")), []
    engine.marginals("Power", evidence={"Power": "yes"})
    sys.setprofile(lambda _, event, __: calls.append(event))
    try:
        engine.marginals("Power", evidence={"Power": "no"})["Power"]
    finally:
        sys.setprofile(None)
    assert calls.count("call") <= 50


def test_the_methods_that_apply_are_found_once_unless_time_may_decide(monkeypatch):
    asked, model = [], network(0).build()
    monkeypatch.setattr(method.JunctionTreeMethod, "suits", lambda *_: asked.append(1) or True)
    for options, times in (({}, 1), ({"time_limit": 60}, 3)):
        engine = raybp.Engine(model, **options)
        asked.clear()
        for variable in range(3):
            engine.marginals(variable)
        assert len(asked) == times
    engine = raybp.Engine(model)
    engine.marginals(0), engine.set_model(network(1).build()), asked.clear(), engine.marginals(0)
    assert asked


def test_exact_names_are_not_looked_up_one_by_one(cases, monkeypatch):
    engine = raybp.Engine(raybp.load(cases / "lamp.bif"))
    monkeypatch.setattr("raybp.model.names.Names.id_of", None)
    monkeypatch.setattr("raybp.model.names.Names.state_of", None)
    monkeypatch.setattr("raybp.request.resolve._merged", None)
    assert engine.marginals(["Power"], evidence={"Power": "no"}).probabilities(["Power"]).tolist() == [[0, 1]]


def test_dicts_are_read_by_the_cells_that_they_have(cases, monkeypatch):
    monkeypatch.setattr("raybp.formats.cases.CaseReader._encode", None)
    rows = [{"id": 1}, {"Power": "no", "id": 2}, {}, {"Power": "YES"}, {"Power": None}]
    batch = raybp.Engine(raybp.load(cases / "lamp.bif")).batch_marginals(rows, "Power", keep="id")
    assert batch.kept == {"id": [1, 2, None, None, None]}
    assert batch.table[[1, 3]].tolist() == [[0, 1], [1, 0]] and (batch.table[::2] == batch.table[0]).all()


@pytest.mark.parametrize("spread", [1.0, 2000.0])
def test_variables_that_zeros_leave_one_state_are_fixed_like_evidence(spread, monkeypatch):
    held, kernel, spec = [], bucket_shard.answer_cases, network(5, 8)
    monkeypatch.setattr(bucket_shard, "answer_cases", lambda *given: held.append(given[0]) or kernel(*given))
    for variable in range(1, 5):  # State 0 passes down the chain for certain.
        logs = -spread * np.random.default_rng(variable).random(spec.sizes[variable - 1 : variable + 1])
        logs[0, 1:] = -np.inf
        spec.factors[variable] = [variable - 1, variable], logs
    spec = replace(spec, directed=False)
    engine, cases = raybp.Engine(spec.build()), [{0: 0, 7: 0}, {0: 1, 7: 0}, {0: 0, 3: 1}, {0: 1}, {0: 0}]
    batch = engine.batch_marginals(cases, [3, 6])
    assert_allclose(
        np.column_stack([batch.log_z, batch.table]), expected_rows(spec, cases, [3, 6]), atol=1e-9
    )
    assert held[-1].implied[:4].tolist() == [1, 2, 3, 4]
    joint = replace(spec, evidence={0: 0}).log_joint()
    assert_allclose(engine.joint([6, 2], evidence={0: 0}).table, marginal(joint, [6, 2]), atol=1e-12)
    best = engine.most_probable([2, 6], evidence={0: 0})
    assert marginal(joint, [2, 6])[tuple(best.states([2, 6]))] == marginal(joint, [2, 6]).max()


def apart(seed, spread=1.0, directed=True):
    """A network with many zeros, and beside it a pair of variables, 12 and 13, that it cannot affect."""
    random, spec = np.random.default_rng(seed), network(seed, 12)
    for _, logs in spec.factors:
        logs[random.random(logs.shape) < 0.25] = -np.inf
        logs[..., 0][(logs == -np.inf).all(axis=-1)] = 0.0
        logs *= spread
        logs -= 0 if spread > 1 else np.logaddexp.reduce(logs, axis=-1, keepdims=True)
    pair = [([12], np.log([0.3, 0.7])), ([12, 13], np.log([[0.9, 0.1], [0.2, 0.8]]))]
    return Spec([*spec.sizes, 2, 2], spec.factors + pair, directed=directed)


@pytest.mark.parametrize(
    ("seed", "spread", "directed"), [(0, 1, True), (1, 1, True), (2, 1, False), (3, 900, False)]
)
def test_parts_apart_from_the_query_are_only_shown_to_be_possible(seed, spread, directed, kernel_calls):
    spec = apart(seed, spread, directed)
    if directed:
        spec = replace(spec, likelihood={5: np.array([0.0, 0.4, 0.9])[: spec.sizes[5]]}, do={3: 1})
    engine = raybp.Engine(spec.build())
    cases = [{v: s for v, s in case.items() if v != 3} for case in cases_of(spec, seed, 60)]
    cases += [dict.fromkeys(cases[0], state) for state in (0, 1, 1, 0)]  # These may share a tree.
    for wanted in (13, 9):
        expected = expected_rows(spec, cases, [wanted])
        batch, possible = engine.batch_marginals(cases, wanted, **spec.query), expected[:, 0] > -np.inf
        assert_allclose(batch.table, expected[:, 1:], atol=1e-9)
        assert batch.answered.tolist() == possible.tolist() == [not error for error in batch.errors]
        assert_allclose(batch.log_z, expected[:, 0], atol=1e-9)
        if wanted == 13:
            assert not possible.all() and np.mean(batch.known_totals[possible] == np.inf) > 0.5
    joint = engine.batch_joint(cases, [13, 12], **spec.query)
    assert_allclose(joint.probabilities().sum(axis=1), expected_rows(spec, cases, [12])[:, 1:], atol=1e-9)
    assert joint.find_totals and np.allclose(joint.log_z, expected[:, 0], rtol=0, atol=1e-9)


def test_a_case_is_answered_alike_whatever_came_before_it():
    engine = raybp.Engine(apart(0).build(), threads=1)
    cases = [dict(zip((2, 5, 8, 10, 11), states, strict=True)) for states in np.ndindex(2, 2, 2, 2, 2)]
    totals = engine.batch_marginals(cases, 13).known_totals.tolist()
    assert totals == [engine.batch_marginals([case], 13).known_totals[0] for case in cases]
    assert np.inf in totals[totals.index(-np.inf) :]


def test_a_witness_is_sought_again_near_a_zero():
    """Each sighting needs one of two causes. A single draw of the causes would miss a third of these cases."""
    model = raybp.BayesianNetwork()
    for name in ["apart", *map("x{}".format, range(6)), *map("seen{}".format, range(6))]:
        model.add_variable(name, 2)
    model.add_table("apart", [0.5, 0.5])
    for step in range(6):
        model.add_table(f"x{step}", [0.4, 0.6])
        gate = [[[1, 0], [0.5, 0.5]], [[0.5, 0.5], [0.5, 0.5]]]
        model.add_table(f"seen{step}", gate, parents=[f"x{step}", f"x{(step + 1) % 6}"])
    cases = [{f"seen{step}": 1 for step in range(6) if mask >> step & 1} for mask in range(1, 64)]
    assert np.mean(raybp.Engine(model).batch_marginals(cases, "apart").known_totals == np.inf) > 0.9


def test_a_witness_is_followed_up_from_the_evidence():
    """No draw from above would find these rare states."""
    model = raybp.BayesianNetwork()
    model.add_variables(1, 2), model.add_table(0, [0.5, 0.5])
    ids = model.add_variables(21, 20)
    model.add_table(1, [1 - 19e-9, *[1e-9] * 19])
    model.add_tables(np.c_[ids[:-1], ids[1:]], np.roll(np.eye(20), 1, axis=1))
    batch = raybp.Engine(model).batch_marginals([{21: state} for state in range(1, 20)], 0)
    assert (batch.known_totals == np.inf).all() and not batch.stats.updates
    assert_allclose(batch.log_z, np.log(1e-9))


def test_a_pedigree_has_a_witness_in_its_hybrids():
    """Each sibling shows one of the two genes, which few random draws of their twenty pairs of parents would allow."""
    model, passes = raybp.BayesianNetwork(), np.array([[1, 0], [0.5, 0.5], [0, 1]])
    model.add_variables(1, 2), model.add_tables([[0]], [0.5, 0.5])
    parents, children = model.add_variables(21, 3), model.add_variables((2, 20), 3)
    model.add_tables(parents[:, None], [0.495, 0.01, 0.495])
    mendel = [[np.convolve(a, b) for b in passes] for a in passes]
    for row in children:
        model.add_tables(np.c_[parents[:-1], parents[1:], row], mendel)
    hidden = model.add_variables(40, 3)
    model.add_tables(np.c_[children.ravel(), hidden], np.eye(3))
    case = dict(zip(hidden.tolist(), [0] * 20 + [2] * 20, strict=True))
    assert bucket_shard._freest_states(model.freeze())[parents].tolist() == [1] * 21
    batch = raybp.Engine(model).batch_marginals([case], 0)
    assert batch.find_totals
    assert_allclose(batch.log_z, 21 * np.log(0.01) + 40 * np.log(0.25))


@pytest.mark.parametrize("seed", range(3))
def test_one_query_on_a_large_tree_also_leaves_log_z_for_later(seed, monkeypatch):
    spec, left = apart(seed), 0
    model, cases = spec.build(), [{11: 0}, *cases_of(spec, seed, 30)]
    assert "log_z" in vars(raybp.Engine(model).marginals(13, evidence=cases[0]))
    monkeypatch.setattr(tuning, "LEAST_DEFERRED_ENTRIES", 1)
    for options in ({"time_limit": 60}, {"trace": True}):
        assert "log_z" in vars(raybp.Engine(model, **options).marginals(13, evidence=cases[0]))
    engine = raybp.Engine(model)
    for case, (log_z, *expected) in zip(cases, expected_rows(spec, cases, [13]), strict=True):
        if log_z == -np.inf:
            with pytest.raises(raybp.ImpossibleEvidenceError):
                engine.marginals(13, evidence=case)
            continue
        post = engine.marginals(13, evidence=case)
        left += "log_z" not in vars(post)
        for each in (pickle.loads(pickle.dumps(post)), post):
            assert_allclose(each.probabilities(13), expected, atol=1e-12)
            assert_allclose(
                [each.log_z, *map(each.to_dict().get, ("log_z_lower_bound", "log_z_upper_bound"))],
                log_z,
                atol=1e-12,
            )
    assert left > 5


def test_log_z_is_found_at_once_where_most_variables_are_observed():
    model = raybp.BayesianNetwork()
    ids = model.add_variables(40)
    model.add_table(0, [0.5, 0.5]), model.add_tables(np.c_[ids[:-1], ids[1:]], [[0.9, 0.1], [0.2, 0.8]])
    for step, is_left in ((4, True), (1, False)):
        case = {v: 0 for v in range(1, 40, step) if v % 6}
        assert bool(raybp.Engine(model).batch_marginals([case], 0).find_totals) == is_left


def test_a_thread_takes_the_shares_that_a_slow_one_has_not_reached(monkeypatch):
    monkeypatch.setattr(tuning, "TREE_WORK_FOR_THREADS", 8)
    spec, takers, answer = apart(0), [], bucket_shard.answer_cases
    monkeypatch.setattr(bucket_shard, "on_threads", lambda task, count: list(map(task, range(count))))
    monkeypatch.setattr(
        bucket_shard, "answer_cases", lambda *given: takers.append(id(given[0])) or answer(*given)
    )
    cases = cases_of(spec, 0, 100)
    batch = raybp.Engine(spec.build(), threads=2).batch_marginals(cases, 13)
    assert len(takers) > 20 and takers.count(takers[-1]) == 1
    assert_allclose(batch.table, expected_rows(spec, cases, [13])[:, 1:], atol=1e-12)


@pytest.mark.parametrize("then", ["nothing", "close", "set_model", "pickle", "too large"])
def test_log_z_is_found_once_and_on_the_model_that_answered(then, kernel_calls, monkeypatch):
    monkeypatch.setattr(tuning, "CASES_PER_CHUNK", 8)
    spec = apart(0)
    engine, cases = raybp.Engine(spec.build()), cases_of(spec, 0, 20)
    batch, expected = engine.batch_marginals(cases, 13), expected_rows(spec, cases, [13])[:, 0]
    assert len(batch.find_totals) == 3
    if then == "close":
        engine.close()
    elif then == "set_model":
        engine.set_model(apart(1).build())
    elif then == "pickle":
        batch = pickle.loads(pickle.dumps(batch))
    elif then == "too large":
        monkeypatch.setattr(tuning, "MOST_BUCKET_WORK", 100)
    kernel_calls.clear()
    assert repr(batch) and not kernel_calls
    written = [-np.inf if case["log_z"] is None else case["log_z"] for case in batch.records()]
    assert_allclose(written, expected, atol=1e-12)
    kernel_calls.clear()
    assert_allclose(batch.log_z, expected, atol=1e-12)
    assert not kernel_calls


def test_log_z_is_not_left_for_later_unless_it_is_sure_to_be_had(monkeypatch):
    model, cases = apart(0).build(), [{11: 0}]
    assert raybp.Engine(model).batch_marginals(cases, 13).find_totals
    assert not next(raybp.Engine(model).stream_marginals(cases, 13)).find_totals
    assert not raybp.Engine(model).batch_most_probable(cases, 13).find_totals
    for options in ({"time_limit": 60}, {"callback": lambda _: None}, {"cluster": raybp.SimulatedCluster(2)}):
        assert not raybp.Engine(model, **options).batch_marginals(cases, 13).find_totals
    with monkeypatch.context() as patch:
        new_part = buckets.new_part
        patch.setattr(buckets, "new_part", lambda *a, **k: replace(new_part(*a, **k), entries=2**22))
        for limit, is_left in ((2**26, True), (2**24, False)):
            batch = raybp.Engine(model.copy(), memory_limit=limit).batch_marginals(cases, 13)
            assert bool(batch.find_totals) == is_left
    monkeypatch.setattr(tuning, "MOST_DEFERRED_ENTRIES", 10)
    assert not raybp.Engine(model).batch_marginals(cases, 13).find_totals


def test_only_engines_with_the_same_options_share_a_plan(monkeypatch):
    model, made, search = network(2).build(), [], buckets.search_order
    monkeypatch.setattr(buckets, "search_order", lambda *given: made.append(given) or search(*given))
    for count, options in enumerate(({}, {"seed": 3}, {"method": "elimination"}), 1):
        for _ in range(2):
            raybp.Engine(model, **options).marginals(3)
        assert len(made) == count
    for schedule in ("collect-distribute", "dataflow"):
        assert raybp.Engine(model, schedule=schedule).factor_beliefs().stats.schedule == schedule


def test_a_new_engine_on_a_small_model_plans_nothing_again(monkeypatch):
    spec = network(2)
    model, seen = spec.build(), replace(spec, evidence={9: 0})

    def ask(engine, **query):
        return engine.marginals(3, **query), engine.factor_beliefs(**query), engine.plan()

    other = raybp.Engine(model)
    before = ask(other, evidence={8: 0})
    for name in (
        "buckets.search_order",
        "cliques.search_order",
        "passes.tree_part",
        "bucket_shard._template",
    ):
        monkeypatch.setattr(
            f"raybp.methods.junction_tree.{name}", lambda *_: pytest.fail("It planned again.")
        )
    post, beliefs, plan = ask(raybp.Engine(model), **seen.query)
    assert_allclose(post.probabilities(3), marginal(seen.log_joint(), [3]), atol=1e-12)
    assert_allclose(beliefs[5].table, marginal(seen.log_joint(), spec.factors[5][0]), atol=1e-12)
    assert plan.entries == before[2].entries and ask(other, evidence={8: 0})[0][3] == before[0][3]


def test_what_engines_share_does_not_outlive_an_edit_or_cross_options():
    model = Spec([2] * 4, [([v, (v + 1) % 4], np.log([[2.0, 1], [1, 3]])) for v in range(4)]).build()
    first, before = raybp.Engine(model), raybp.Engine(model).log_z().value
    assert first.log_z().value == before == pytest.approx(np.log(175))
    assert raybp.Engine(model, method="elimination").marginals(0).stats.method == "elimination"
    assert raybp.Engine(model, order=[1]).junction_tree().cliques != first.junction_tree().cliques
    model.add_factor([0], [2, 2])
    assert raybp.Engine(model).log_z().value == pytest.approx(before + np.log(2))
    first.set_model(Spec([2] * 4, [([v, (v + 1) % 4], np.zeros((2, 2))) for v in range(4)]).build())
    assert first.log_z().value == pytest.approx(np.log(16))


def test_working_memory_is_checked_once_for_each_tuple(monkeypatch):
    held, kernel = [], bucket_shard.answer_cases
    monkeypatch.setattr(bucket_shard, "answer_cases", lambda *given: held.append(given) or kernel(*given))
    raybp.Engine(network(0).build()).marginals(4)
    memory, *rest = held[0]
    memory.marks.flags.writeable = False
    assert kernel(memory, *rest)[0] == 1
    for changes in ({}, {"marks": memory.parents, "converted": np.zeros(8, np.int64)}):
        with pytest.raises(TypeError):
            kernel(memory._replace(**changes), *rest)
