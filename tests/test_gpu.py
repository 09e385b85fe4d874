"""device="cuda": on a GPU where there is one, and on numba's simulator elsewhere."""

import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Spec, marginal, random_spec, textbook_bp
from test_kinds import Count
from test_loopy_kernels import grouped_spec

import raybp
from raybp import kinds
from raybp._numba.gpu import device
from raybp.methods.loopy.backends.cuda import backend, hubs
from raybp.methods.sharding.shard import whole_graph

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

ROUNDS = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 3}
IS_REAL = type(device.gpu()).__name__ == "CudaGpu"


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Whatever reads memory that nothing wrote then gives a wrong answer."""
    empty = type(device.gpu()).empty

    def filled(self, size, dtype=np.float64):
        array = empty(self, size, dtype)
        self.write(array, np.full(size, np.nan if dtype == np.float64 else 2**30, dtype))
        return array

    monkeypatch.setattr(type(device.gpu()), "empty", filled)


@pytest.fixture(params=["own kernels", "general kernel"])
def either_kernel(request, monkeypatch):
    least = 1 if request.param == "own kernels" else 10**9
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", least)
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_CASE_KERNEL", least)


@pytest.fixture
def warps(monkeypatch):
    """Sets the size of the simulator's warps. It spins while its threads meet, and so must yield to them often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield lambda size: monkeypatch.setattr(device.gpu(), "warp_size", size, raising=False)
    sys.setswitchinterval(interval)


@pytest.fixture
def launched(monkeypatch):
    """The name and the items of each launch."""
    seen, launch = [], type(device.gpu()).launch

    def noted(self, kernel, items, *rest):
        seen.append((kernel.function.__name__, items))
        launch(self, kernel, items, *rest)

    monkeypatch.setattr(type(device.gpu()), "launch", noted)
    return seen


def outcome(model, task, query, **options):
    """Return the beliefs after the last round, log Z or the score, and the result; or the kind of error."""
    try:
        result = getattr(raybp.Engine(model, trace="beliefs", **options), task)(**query)
    except (raybp.ImpossibleEvidenceError, raybp.RunError) as error:
        return type(error)
    beliefs = result.trace.rounds[-1].beliefs if result.trace.rounds else np.zeros(0)
    return beliefs, result.log_z if task == "marginals" else result.log_score, result


def assert_as_on_the_cpu(model, task, query=None, note="", within=1e-12, **options):
    cpu, gpu = (outcome(model, task, query or {}, device=name, **options) for name in ("cpu", "cuda"))
    if isinstance(cpu, type) or isinstance(gpu, type):
        assert cpu is gpu, note
        return None
    assert_allclose(gpu[0], cpu[0], 0, within, err_msg=str(note))
    assert gpu[1] == pytest.approx(cpu[1], rel=1e-12, abs=1e-11), note
    assert (gpu[2].converged, gpu[2].stats.rounds) == (cpu[2].converged, cpu[2].stats.rounds), note
    assert gpu[2].stats.residual == pytest.approx(cpu[2].stats.residual, abs=within), note
    assert task == "marginals" or gpu[2].to_dict()["assignment"] == cpu[2].to_dict()["assignment"], note
    assert (cpu[2].stats.device, gpu[2].stats.device) == ("cpu", "cuda")
    return gpu[2]


def ring(count, states, steps=(1, 3), spread=0.5, seed=0):
    random, graph = np.random.default_rng(seed), raybp.FactorGraph()
    x = graph.add_variables(count, states=states)
    graph.add_factors(x[:, None], log_tables=random.normal(size=(count, states)))
    for step in steps:
        logs = random.normal(0, spread, (count, states, states))
        graph.add_factors(np.stack([x, np.roll(x, step)], axis=1), log_tables=logs)
    return graph


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_odd_models_and_queries_match_the_cpu(task, either_kernel):
    answered = 0
    for seed in range(12 if IS_REAL else 24):
        spec, damping = random_spec(seed, strengths=(1.0, 1.0, 300.0)), [0.0, 0.4][seed % 2]
        answered += bool(
            assert_as_on_the_cpu(spec.build(), task, spec.query, seed, damping=damping, **ROUNDS)
        )
    assert answered > 8


@pytest.mark.parametrize("maximise", [False, True])
def test_many_states_zeros_and_strong_tables_match_the_textbook(maximise, either_kernel):
    compared = 0
    for seed in range(6):
        spec, damping = grouped_spec(seed), [0.0, 0.4][seed % 2]
        task = "most_probable" if maximise else "marginals"
        if result := assert_as_on_the_cpu(spec.build(), task, spec.query, seed, damping=damping, **ROUNDS):
            beliefs = np.concatenate(textbook_bp(spec, 3, damping, maximise)[0])
            assert_allclose(result.trace.rounds[-1].beliefs, beliefs, 1e-7, 1e-300, err_msg=str(seed))
            compared += 1
    assert compared > 3


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize(
    ("states", "arity", "kind"),
    [
        (5, 2, kinds.Potts(0.7)),
        (2, 2, kinds.Potts(np.linspace(-2, 2, 6))),
        (7, 2, kinds.TruncatedLinear(0.5, np.arange(1, 7))),
        (2, 4, kinds.Parity(np.arange(6) % 3 == 0)),
        (2, 3, kinds.Or()),
    ],
    ids=lambda each: type(each).__name__,
)
def test_kinds_match_the_cpu(states, arity, kind, task, either_kernel):
    graph = ring(15, states, steps=())
    graph.add_factors(2 * np.arange(6)[:, None] + np.array([0, 1, 3, 4])[:arity], kind)
    query = {"evidence": {2: 1}, "likelihood": {8: np.arange(states)}}
    assert assert_as_on_the_cpu(graph, task, query, damping=0.3, **ROUNDS | {"max_rounds": 6})


@pytest.mark.parametrize("states", [2, 3])
@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_threads_share_a_hub(states, task, launched, monkeypatch):
    if not IS_REAL:  # Three levels for far fewer messages. A real kernel's constants are compiled in.
        monkeypatch.setattr(hubs, "SEGMENT", 3)
        monkeypatch.setattr(hubs, "FAN_IN", 2)
        monkeypatch.setattr(hubs, "FEW", 2)
        monkeypatch.setattr(device.gpu(), "_loaded", {})
    count = hubs.SEGMENT * hubs.FAN_IN**2 + 5
    random, graph = np.random.default_rng(1), ring(count + 2, states, steps=())
    logs = random.normal(0, 3 / count**0.5, (2, count, states, states))
    logs[0, 0, 0] = -np.inf
    for hub in range(2):
        graph.add_factors(np.c_[np.full(count, hub), np.arange(2, count + 2)], log_tables=logs[hub])
    # On either device, the log of a product of so many messages is rounded at about this size.
    within = max(1e-12, count * 1e-15)
    result = assert_as_on_the_cpu(graph, task, within=within, schedule="synchronous", max_rounds=40)
    assert result.converged
    assert len({items for name, items in launched if name == "multiply_hubs"}) == 3


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize("sizes", [[3] * 7, [5] * 5, [11] * 3, [2, 2, 3, 5, 1, 9]], ids=str)
def test_a_team_of_threads_shares_a_variable(sizes, task, warps, monkeypatch):
    warps(8)
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 3)
    random, scopes = np.random.default_rng(0), [[v, (v + 1) % len(sizes)] for v in range(len(sizes))]
    factors = [(scope, random.normal(0, 3, [sizes[v] for v in scope])) for scope in [*scopes, [1]]]
    model = Spec(sizes, factors).build()
    assert assert_as_on_the_cpu(model, task, {"evidence": {2: 1}}, schedule="synchronous", max_rounds=2)


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize("shape", [(2,) * 7, (13, 11), (3, 1, 12, 2, 2), (3, 4, 24)], ids=str)
def test_a_warp_shares_a_large_table(shape, maximise, warps):
    warps(4)
    random, scope = np.random.default_rng(0), list(range(len(shape)))
    tables = [random.normal(0, spread, shape) for spread in (1, 400)]  # The second needs logs.
    tables[0][random.random(shape) < 0.2] = -np.inf
    others = [([v], random.normal(size=shape[v])) for v in scope] + [([0, 1], random.normal(size=shape[:2]))]
    spec = Spec(list(shape), [*((scope, table) for table in tables), *others])
    task, options = "most_probable" if maximise else "marginals", ROUNDS | {"max_rounds": 2, "damping": 0.4}
    result = assert_as_on_the_cpu(spec.build(), task, **options)
    beliefs = np.concatenate(textbook_bp(spec, 2, 0.4, maximise)[0])
    assert_allclose(result.trace.rounds[-1].beliefs, beliefs, 1e-7, 1e-300)
    arrays = backend.CudaBackend(whole_graph(spec.build().freeze(), 1), maximise)._device.arrays
    assert arrays.work.sliced.size >= 2


@pytest.mark.parametrize("task", ["batch_marginals", "batch_most_probable"])
def test_a_large_table_with_cases_and_an_intervention(task, warps, monkeypatch):
    warps(2)
    monkeypatch.setattr("raybp.tuning.MOST_ROWS_FOR_GPU_SLICE", 2)
    random, scopes = np.random.default_rng(0), [*([v] for v in range(7)), [*range(8)], [*range(1, 9)]]
    tables = [np.log(random.dirichlet([1, 1], [2] * (len(scope) - 1))) for scope in scopes]
    network = Spec([2] * 9, list(zip(scopes, tables, strict=True)), directed=True).build()
    engines = (raybp.Engine(network, device=name, **ROUNDS) for name in ("cpu", "cuda"))
    cpu, gpu = (getattr(engine, task)([{8: 1}, {8: 0, 2: 1}], do={7: 1}) for engine in engines)
    assert_allclose(*(each.to_pandas().select_dtypes("number") for each in (gpu, cpu)), 0, 1e-12)


def test_large_groups_get_their_own_kernel_and_it_is_sound_for_them(launched, monkeypatch):
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 10)
    graph = ring(12, 3)
    graph.add_factor([0, 1, 2], log_table=np.zeros((3, 3, 3)))
    engine = raybp.Engine(graph, device="cuda", **ROUNDS)
    engine.marginals(evidence={4: 1})
    work = engine._solver.shards.runner._shards[0].backend._device.work
    assert ("update_group", 24) in launched
    assert (work.listed.size, *device.gpu().read(work.retry_counts, np.ones(3, np.int64))) == (1, 0, 0, 0)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_a_large_graph_waits_for_the_general_kernel_neither_for_odd_factors_nor_for_logs(
    task, launched, monkeypatch
):
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 5)
    monkeypatch.setattr("raybp.tuning.LARGE_GPU_GRAPH", 2)
    graph, never_both = ring(8, 2, steps=(), seed=3), np.array([[0.0, 0.5], [0.3, -np.inf]])
    logs = np.random.default_rng(0).normal(0, 400, (8, 2, 2)) + never_both
    graph.add_factors(np.c_[np.arange(8), (np.arange(8) + 1) % 8], log_tables=logs)
    triples = np.random.default_rng(1).normal(0, 400, (2, 2, 2, 2)) + never_both
    graph.add_factors([[0, 2, 4], [1, 5, 7]], log_tables=triples)
    assert assert_as_on_the_cpu(graph, task, {"evidence": {2: 1}}, damping=0.5, **ROUNDS)
    assert {("update_group", 2), ("retry_group", 2), ("retry_group", 8)} <= set(launched)
    assert "update_listed" not in dict(launched)


def test_defaults_converge_repeat_and_leave_the_messages_on_the_device(monkeypatch):
    graph = ring(10, 3)
    expected = raybp.Engine(graph, schedule="synchronous", tolerance=1e-10).marginals(evidence={1: 2})
    monkeypatch.delattr(backend.CudaBackend, "host")
    engine = raybp.Engine(graph, device="cuda")
    first, _, again = (engine.marginals(evidence=seen) for seen in ({1: 2}, {3: 0}, {1: 2}))
    assert (first.converged, first.exact, first.stats.method) == (True, False, "bp")
    assert first.stats.schedule == "synchronous"
    assert_allclose(first.flat, expected.flat, atol=1e-5)
    assert_array_equal(first.flat, again.flat)


def test_strong_news_is_not_missed_under_damping():
    same = np.where(np.eye(2), 0.0, -np.inf)
    spec = Spec([2, 2], [([0], np.array([0.0, 100.0])), ([1], np.array([0.0, -60.0])), ([0, 1], same)])
    post = raybp.Engine(spec.build(), device="cuda", damping=0.5).marginals()
    assert post.converged
    assert_allclose(post.flat[2:], marginal(spec.log_joint(), [1]), atol=1e-6)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize("states", [2, 3])
def test_shards_exchange_only_their_boundary(states, task, monkeypatch):
    monkeypatch.delattr(backend.CudaBackend, "host")
    options = {"schedule": "synchronous", "tolerance": 1e-3, "cluster": raybp.SimulatedCluster(3)}
    assert assert_as_on_the_cpu(ring(12, states), task, {"evidence": {5: 0}}, **options).converged


@pytest.mark.parametrize("wanted", [None, [4, 1]])
def test_a_table_of_cases_runs_together(wanted, either_kernel, launched):
    graph, random = ring(6, 2, steps=(1,)), np.random.default_rng(0)
    graph.add_factor([0, 1, 2], kinds.Parity())
    graph.add_factors([[3, 5], [1, 4], [0, 4]], log_tables=[[[0, 0], [-600, -601]]] * 3)  # These need logs.
    cases = [{}, {0: 1}, {0: 1, 1: 0, 2: 0}, {3: 0, 2: 1}, {1: 1}]
    weights = ([4, 5], random.random((5, 2, 2)))
    engines = (raybp.Engine(graph, schedule="synchronous", device=name) for name in ("cpu", "cuda"))
    cpu, gpu = (engine.batch_marginals(cases, wanted, likelihoods=weights) for engine in engines)
    assert np.flatnonzero(gpu.log_z == -np.inf).tolist() == [2]
    assert_allclose(gpu.log_z, cpu.log_z, 1e-12)
    assert_allclose(
        gpu.to_pandas().select_dtypes("number"), cpu.to_pandas().select_dtypes("number"), 0, 1e-12
    )
    assert (gpu.converged, gpu.stats.device, gpu.stats.rounds) == (True, "cuda", cpu.stats.rounds)
    assert gpu.stats.residual == pytest.approx(cpu.stats.residual, abs=1e-12)
    assert sum(name == "visit_variables" for name, _ in launched) == 2


@pytest.mark.parametrize(
    "options", [ROUNDS | {"damping": 0.5}, {"schedule": "synchronous", "max_rounds": 20}]
)
def test_best_assignments_of_a_table_run_together(options, either_kernel, launched):
    graph, random = ring(7, 3, spread=1.5), np.random.default_rng(0)
    graph.add_factor([0, 1], log_table=np.where(np.eye(3), -np.inf, 0.0))
    graph.add_factor([2, 4, graph.add_variables(1, states=2)[0]], log_table=random.normal(size=(3, 3, 2)))
    cases = [{}, {0: 1}, {0: 1, 1: 1}, {3: 0, 2: 1, 7: 0}, {1: 1}]
    weights = ([4, 5], random.random((5, 2, 3)))
    engines = (raybp.Engine(graph, method="bp", device=name, **options) for name in ("cpu", "cuda"))
    cpu, gpu = (engine.batch_most_probable(cases, likelihoods=weights, evidence={6: 2}) for engine in engines)
    assert np.flatnonzero(gpu.log_score == -np.inf).tolist() == [2]
    assert_allclose(gpu.log_score, cpu.log_score, 1e-12)
    assert_array_equal(gpu.table, cpu.table)
    assert (gpu.converged, gpu.stats.device) == (cpu.converged, "cuda")
    assert sum(name == "score_states" for name, _ in launched) == 1


@pytest.mark.parametrize(
    "setting", [{}, {"MOST_GPU_DECODING_STEPS": 16}, {"MOST_GPU_SCORED_RANGE": 0}], ids=str
)
def test_ties_in_a_table_are_decoded_in_bulk_or_else_in_runs_of_their_own(setting, monkeypatch):
    for name, value in setting.items():
        monkeypatch.setattr(f"raybp.tuning.{name}", value)
    graph = raybp.FactorGraph()
    x = graph.add_variables(24, states=2)
    graph.add_factors(np.c_[x[:-1], x[1:]], log_tables=np.where(np.eye(2), -np.inf, 0.5)[None])
    engine = raybp.Engine(graph, device="cuda", schedule="synchronous")
    best = engine.batch_most_probable([{}, {23: 0}, {0: 0, 1: 0}])
    assert best.table.tolist() == [[0, 1] * 12, [1, 0] * 12, [-1] * 24]
    assert best.log_score == pytest.approx([11.5, 11.5, -np.inf])
    assert best.converged


@pytest.mark.parametrize("options", [ROUNDS, {"schedule": "synchronous"}])
def test_only_a_case_that_max_sum_cannot_answer_is_run_again(options, monkeypatch):
    """An odd ring of variables that must differ has no assignment, but its messages never show that."""
    graph = raybp.FactorGraph()
    x, switch = graph.add_variables(3, states=2), graph.add_variables(1, states=2)[0]
    differ_if_on = np.stack([np.zeros((2, 2)), np.where(np.eye(2), -np.inf, 0.0)])
    graph.add_factors(np.c_[np.full(3, switch), x, np.roll(x, 1)], log_tables=differ_if_on[None])
    begun, begin = [], backend.CudaBackend.begin
    monkeypatch.setattr(backend.CudaBackend, "begin", lambda *given: begun.append(1) or begin(*given))
    engines = (raybp.Engine(graph, device=name, **options) for name in ("cpu", "cuda"))
    cpu, gpu = (engine.batch_most_probable([{switch: 0}, {switch: 1}]) for engine in engines)
    assert (len(begun), gpu.converged) == (1, cpu.converged)
    assert gpu.errors == cpu.errors and "impossible" not in gpu.errors[1]
    assert gpu.table.tolist() == [[0] * 4, [-1] * 4]


def test_a_table_of_cases_keeps_the_limits(monkeypatch):
    with pytest.raises(raybp.TooLargeError, match="memory limit"):
        raybp.Engine(ring(400, 3), device="cuda", memory_limit=20_000).batch_marginals([{0: 1}, {}], [0])
    monkeypatch.setattr("raybp.tuning.GPU_WORK_PER_STEP", 1)
    engine = raybp.Engine(ring(4, 2), device="cuda", tolerance=0, max_rounds=10**7, time_limit=0.2)
    with pytest.raises(raybp.RunError, match="time limit"):
        engine.batch_marginals([{0: 1}, {}])


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_cases_of_an_empty_model(name):
    engine = raybp.Engine(raybp.FactorGraph(), schedule="synchronous", device=name)
    assert engine.batch_marginals([{}, {}]).log_z.tolist() == [0.0, 0.0]


def test_a_score_keeps_its_digits_beside_a_huge_entry():
    spec = Spec([2, 2], [([0, 1], np.array([[1e15, 0.1], [0.2, 0.2]]))])
    best = raybp.Engine(spec.build(), device="cuda").most_probable(evidence={0: 1})
    assert best.log_score == pytest.approx(0.2, abs=1e-15)


def test_a_checkpoint_moves_between_devices(tmp_path, every_round):
    graph, options = ring(8, 3), ROUNDS | {"max_rounds": 9, "damping": 0.5}
    for name, stop in (("cuda", 3), ("cpu", 6), ("cuda", 99)):
        seen = []
        watch = lambda progress, seen=seen, stop=stop: seen.append(progress.rounds) or progress.rounds >= stop  # noqa: E731
        post = raybp.Engine(graph, device=name, checkpoint=tmp_path, callback=watch, **options).marginals()
    assert seen[0] == 7
    assert_allclose(post.flat, raybp.Engine(graph, **options).marginals().flat, 0, 1e-12)


def test_factor_beliefs_kept_messages_and_warm_starts(tmp_path):
    graph = ring(8, 3)
    cpu, gpu = (raybp.Engine(graph, schedule="synchronous", device=name) for name in ("cpu", "cuda"))
    assert_allclose(gpu.factor_beliefs()[9].table, cpu.factor_beliefs()[9].table, 0, 1e-12)
    cold = gpu.marginals(output=tmp_path / "out", keep_messages=True)
    assert raybp.Engine(graph, device="cuda", warm_start=tmp_path / "out").marginals().stats.rounds == 1
    warm = raybp.Engine(graph, device="cuda", warm_start=True)
    assert [warm.marginals().stats.rounds for _ in range(2)] == [cold.stats.rounds, 1]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schedule": "residual"}, "the schedule residual"),
        ({"schedule": "dataflow"}, "the schedule dataflow"),
        ({"method": "junction-tree"}, "the method junction-tree"),
        ({"method": "mean-field"}, "the method mean-field"),
        ({"order": [0]}, "an elimination order"),
        ({"actor_per_node": True, "cluster": raybp.SimulatedCluster(2)}, "an actor per node"),
    ],
)
def test_options_that_a_gpu_does_not_run_are_refused(options, named):
    with pytest.raises(raybp.DeviceError, match=named):
        raybp.Engine(ring(4, 2), device="cuda", **options)


def test_another_name_for_the_device_points_to_the_right_one():
    with pytest.raises(raybp.UnknownNameError, match="Use 'cuda'"):
        raybp.Engine(ring(4, 2), device="gpu")


def test_queries_kinds_and_sizes_that_a_gpu_does_not_run_are_refused_before_any_work(launched, monkeypatch):
    graph = ring(6, 3)
    engine = raybp.Engine(graph, device="cuda")
    for query in (
        lambda: engine.sample(3),
        lambda: engine.joint([0, 3]),
        lambda: engine.most_probable([0, 3]),
    ):
        with pytest.raises(raybp.DeviceError, match="exact method"):
            query()
    monkeypatch.setattr(device.gpu(), "free_memory", lambda: 1024)
    for query in (engine.marginals, lambda: engine.batch_marginals([{}, {0: 1}])):
        with pytest.raises(raybp.TooLargeError, match=r"on each GPU.*1 KiB free"):
            query()
    assert not engine.plan().fits
    graph.add_factor([0, 1, 2], Count(0.5))
    with pytest.raises(raybp.DeviceError, match="the kind Count"):
        raybp.Engine(graph, device="cuda").marginals()
    assert not launched
    monkeypatch.undo()
    assert engine.marginals().converged


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize(
    ("count", "states", "degree"), [(20_000, 2, 4), (20_000, 5, 4), (4, 500, 4), (200, 16, 18), (3, 200, 2)]
)
def test_a_plan_bounds_the_memory_that_a_query_takes(count, states, degree, maximise, monkeypatch):
    monkeypatch.setattr("raybp.tuning.GPU_SCRATCH_BYTES", 2**14)
    monkeypatch.setattr("raybp.tuning.MOST_ROWS_IN_GPU_THREAD", 20)
    monkeypatch.setattr(type(device.gpu()), "launch", lambda *_: None)
    graph, x = ring(count, states, steps=()), np.arange(count)
    pairs = np.concatenate([np.c_[x, np.roll(x, 1 + step)] for step in range(degree // 2)])
    graph.add_factors(pairs, log_tables=np.eye(states)[None])
    engine, arrays, empty = raybp.Engine(graph, device="cuda"), [], type(device.gpu()).empty
    plan = engine.plan()
    monkeypatch.setattr(
        type(device.gpu()), "empty", lambda *given: arrays.append(empty(*given)) or arrays[-1]
    )
    backend.CudaBackend(whole_graph(engine._solver.source.model, 1), maximise)
    taken = sum(each.nbytes for each in arrays)
    assert taken <= plan.device_memory < 2 * taken
    assert "per GPU" in str(plan)


@pytest.mark.parametrize(
    ("shape", "count", "sliced"), [((60, 60), 3, 3), ((60, 60), 20_000, 0), ((2, 5000), 3, 0)], ids=str
)
def test_tables_are_sliced_only_if_few_and_not_lopsided(shape, count, sliced):
    graph = raybp.FactorGraph()
    scopes = np.stack([graph.add_variables(count, states=size) for size in shape], axis=1)
    graph.add_factors(scopes, log_tables=np.zeros((1, *shape)))
    assert backend.CudaBackend(whole_graph(graph.freeze(), 1), False)._device.work.sliced.size == sliced


@pytest.mark.parametrize("most_steps", [1024, 16])
def test_ties_along_a_long_path_are_decoded_consistently(most_steps, monkeypatch):
    """Each variable alone would take state 0, but neighbours must differ. Past so many steps the host takes over."""
    monkeypatch.setattr("raybp.tuning.MOST_GPU_DECODING_STEPS", most_steps)
    if most_steps > 40:
        monkeypatch.delattr(backend.CudaBackend, "host")
    graph = raybp.FactorGraph()
    x = graph.add_variables(40, states=2)
    graph.add_factors(np.c_[x[:-1], x[1:]], log_tables=np.where(np.eye(2), -np.inf, 0.5)[None])
    best = raybp.Engine(graph, device="cuda").most_probable()
    assert best.states(x).tolist() == [0, 1] * 20
    assert best.log_score == pytest.approx(19.5)


def test_many_rounds_go_in_sets(launched):
    assert_as_on_the_cpu(graph := ring(5, 2, spread=2), "marginals", damping=0.9, **ROUNDS)
    for options in ({"tolerance": 0, "max_rounds": 37}, {"tolerance": 1e-3}):
        cpu, gpu = (
            raybp.Engine(graph, schedule="synchronous", damping=0.8, device=name, **options).marginals()
            for name in ("cpu", "cuda")
        )
        assert gpu.stats.rounds == cpu.stats.rounds > 32
        assert_allclose(gpu.flat, cpu.flat, 0, 1e-12)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_a_store_in_parts_runs_on_gpus(task, tmp_path, monkeypatch):
    raybp.save(ring(12, 3), tmp_path / "model.raybp", parts=3)
    monkeypatch.setattr(raybp.StoredModel, "is_small", False)
    options = {"cluster": raybp.SimulatedCluster(2), **ROUNDS}
    engines = (
        raybp.Engine(raybp.load(tmp_path / "model.raybp"), device=name, **options) for name in ("cpu", "cuda")
    )
    cpu, gpu = (
        getattr(engine, task)(evidence={1: 0}).to_pandas().select_dtypes("number") for engine in engines
    )
    assert_allclose(gpu, cpu, 0, 1e-12)


def test_one_engine_changes_its_query_its_task_and_its_tables():
    def network(seed):
        random, sizes = np.random.default_rng(seed), [2, 3, 2, 3]
        scopes = [[0], [0, 1], [0, 2], [1, 2, 3]]
        tables = [np.log(random.dirichlet([1] * sizes[s[-1]], [sizes[v] for v in s[:-1]])) for s in scopes]
        return Spec(sizes, list(zip(scopes, tables, strict=True)), directed=True).build()

    engines = [raybp.Engine(network(0), schedule="synchronous", device=name) for name in ("cpu", "cuda")]
    for seed, query in enumerate([{}, {"do": {1: 2}}, {"do": {0: 1}, "evidence": {3: 0}}, {}]):
        for engine in engines if seed == 2 else ():
            engine.set_model(network(seed))
        cpu, gpu = (engine.marginals(**query) for engine in engines)
        assert_allclose([*gpu.flat, gpu.log_z], [*cpu.flat, cpu.log_z], 0, 1e-12)
    cpu, gpu = (engine.most_probable(do={1: 0}).log_score for engine in engines)
    assert gpu == pytest.approx(cpu, abs=1e-12)


def test_closing_an_engine_frees_the_device_at_once():
    gc.disable()
    try:
        with raybp.Engine(ring(4, 2), device="cuda", **ROUNDS) as engine:
            engine.marginals()
            tables = weakref.ref(engine._solver.shards.runner._shards[0].backend._device.arrays.graph.tables)
        assert tables() is None
    finally:
        gc.enable()
