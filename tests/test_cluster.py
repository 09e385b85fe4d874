"""Real actors on a private Ray: their lifetimes, and recovery from losing them."""

import gc
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from gpu_probe import gpus_of
from numpy.testing import assert_allclose, assert_array_equal
from numpy_em import check_against_numpy
from rigging import wait_until

import raybp
from raybp.cluster import actor
from raybp.cluster import cluster as cluster_module
from raybp.cluster.pool import end_idle
from raybp.cluster.sockets import Sockets
from raybp.errors import ActorLostError
from raybp.runtime.shard import Envelope

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

GRID = raybp.generate.ising(7, seed=1)
EVIDENCE = {"evidence": {3: 1}, "likelihood": {9: [0.2, 0.7]}}
ROUNDS = {"schedule": "synchronous", "damping": 0.9, "tolerance": 0, "max_rounds": 40}


@pytest.fixture(scope="module")
def cluster(gpu_cluster):
    return gpu_cluster


@pytest.fixture(autouse=True)
def no_actor_is_left(cluster):
    yield
    gc.collect()
    end_idle(cluster.idle_actors)
    wait_until(lambda: not actors(), 30, "the actors to end")


def actors():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] if "ray::ShardActor" in "".join(process.cmdline()[:1]) else []
        except psutil.Error:
            continue
    return found


def test_engines_share_a_cluster_which_keeps_some_actors_for_the_next(cluster):
    first, second = (raybp.Engine(GRID, cluster=cluster, **ROUNDS) for _ in range(2))
    results = [first.marginals(), second.marginals(evidence={0: 1})]
    started = set(actors())
    first.close()
    with raybp.Engine(GRID, cluster=cluster) as exact:
        assert_allclose(exact.marginals().flat, raybp.Engine(GRID).marginals().flat)
    assert_array_equal(first.marginals().flat, results[0].flat)
    assert_array_equal(second.marginals().flat, results[0].flat)
    assert set(actors()) == started and len(started) == 4
    del first, second
    wait_until(lambda: len(actors()) == 2, 30, "the actors that are not kept to end")
    actors()[0].kill()
    assert raybp.Engine(GRID, cluster=cluster, **ROUNDS).marginals().stats.recoveries == 0
    assert_array_equal(pickle.loads(pickle.dumps(results[1])).probabilities(0), [0, 1])


def test_each_shard_on_cuda_has_its_own_gpu_and_so_does_a_replacement(cluster):
    with raybp.Cluster() as mixed:
        with raybp.Engine(GRID, cluster=mixed) as plain:
            assert gpus_of(plain, 1) == [None] and ray.available_resources()["GPU"] == 2
        first, second = (raybp.Engine(GRID, cluster=mixed, device="cuda") for _ in range(2))
        found = gpus_of(first)
        assert sorted(found) == ["0", "1"] and gpus_of(second, 1) == found[:1]
        ray.kill(first._solver.shards.runner.actors[1])
        with pytest.raises(ActorLostError):
            gpus_of(first)
        assert gpus_of(first) == found
        first.close()
        kept = set(actors())
        assert gpus_of(second) == found and set(actors()) == kept
    wait_until(lambda: ray.available_resources().get("GPU") == 2, 30, "the GPUs to be free")


def test_a_run_on_gpus_recovers(cluster, every_round):
    saboteur, options = Saboteur(3), ROUNDS | {"max_rounds": 6}
    with (
        raybp.Cluster(2) as own,
        raybp.Engine(GRID, cluster=own, device="cuda", callback=saboteur, **options) as engine,
    ):
        result = engine.marginals(**EVIDENCE)
    assert (result.stats.recoveries, result.stats.actors, result.stats.device) == (1, 2, "cuda")
    assert saboteur.later[0] == 3
    assert_allclose(result.flat, raybp.Engine(GRID, **options).marginals(**EVIDENCE).flat, 0, 1e-12)
    wait_until(lambda: ray.available_resources().get("GPU") == 2, 30, "the GPUs to be free")


def test_too_few_gpus_are_refused_unless_workers_share_them(cluster):
    refusal = r"3 workers each need GPU=1, but this machine has 2 GPUs\. .* GPU=0\.5"
    with raybp.Cluster(3) as three, pytest.raises(raybp.ClusterError, match=refusal):
        raybp.Engine(GRID, cluster=three, device="cuda")
    with raybp.Cluster(resources={"GPU": 0.4}) as sharing:
        assert sharing.workers == 4
    wait_until(lambda: ray.available_resources().get("GPU") == 2, 30, "the GPUs to be free")
    with raybp.Cluster(2, resources="gpu=0.5") as sharing:
        assert gpus_of(raybp.Engine(GRID, cluster=sharing, device="cuda")) in (["0", "0"], ["1", "1"])


def test_actors_of_one_node_use_sockets_and_so_does_a_replacement(cluster):
    def carried_by_ray(engine):
        """Return whether some actor has no socket for an envelope to the other."""
        calls = [
            each.link.remote(2**62, Sockets.send, Envelope(-2, "none", 0, shard, 1 - shard, ()))
            for shard, each in enumerate(engine._solver.shards.runner.actors)
        ]
        return ray.get(calls) != [True, True]

    with raybp.Engine(GRID, cluster=cluster, **ROUNDS) as engine:
        engine.marginals()
        assert not carried_by_ray(engine)
        actors()[0].kill()
        assert engine.marginals().stats.recoveries == 1
        assert not carried_by_ray(engine)


def test_a_fit_on_actors_equals_numpy_though_one_is_lost(cluster):
    def kill_one(progress):
        if progress.rounds == 2 and progress.fraction is None:
            actors()[0].kill()

    stats = check_against_numpy(1, cluster=cluster, callback=kill_one).stats
    assert (stats.actors, stats.recoveries) == (2, 1)


def test_actors_that_cannot_fit_are_refused_before_any_starts(cluster, monkeypatch):
    monkeypatch.setattr(cluster_module, "free_memory", lambda: 2**30)
    for method in ("bp", "junction-tree"):
        with pytest.raises(raybp.TooLargeError, match=r"needs \d+ actors.*Drop actor_per_node"):
            raybp.Engine(GRID, method=method, cluster=cluster, actor_per_node=True).marginals()
        assert not actors()
    with pytest.raises(raybp.TooLargeError, match="Ask for fewer"):
        raybp.Cluster(workers=50)


@pytest.mark.parametrize(
    "given",
    [
        *({"workers": 0}, {"address": 6379}, {"patience": 0}, {"patience": "long"}, {"wait": -1}),
        *(
            {"resources": each}
            for each in ("CPU", "CPU=0", "CPU=1.5", "cpu=1,CPU=2", "memory=8", {"ssd": "a"}, 4)
        ),
        {"placement_group": "mine"},
    ],
)
def test_bad_settings_are_refused(given):
    with pytest.raises(raybp.InputError, match=next(iter(given))):
        raybp.Cluster(**given)


def test_a_private_ray_keeps_to_named_cpus_and_memory_and_has_nothing_else(cluster):
    with raybp.Cluster(1, resources={"CPU": 1, "memory": "200MiB"}) as small:
        assert (small.threads_per_shard(1), small.memory_per_shard(1)) == (1, 200 * 2**20)
    with pytest.raises(raybp.InputError, match="no resource 'ssd'"):
        raybp.Cluster(resources="ssd=1")


def test_ray_client_is_refused_with_the_remedy(monkeypatch):
    with pytest.raises(raybp.InputError, match=r"raybp submit .* -- python"):
        raybp.Cluster(address="ray://127.0.0.1:1")
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True, raising=False)
    with pytest.raises(raybp.InputError, match="Ray Client"):
        raybp.Cluster()


def test_closing_an_engine_from_another_thread_ends_its_query(cluster, caplog):
    running = threading.Event()
    options = ROUNDS | {"max_rounds": 10**9, "callback": lambda _: running.set()}
    engine = raybp.Engine(GRID, cluster=cluster, **options)
    with ThreadPoolExecutor() as threads:
        # While starting, and later.
        for is_due in (lambda: engine._solver.shards.runner.actors, running.is_set):
            query = threads.submit(engine.marginals)
            wait_until(is_due, 300, "the query")
            engine.close()
            with pytest.raises(raybp.ClusterError, match="closed during the query"):
                query.result(30)
            assert not engine._solver.shards.runner.actors and "Recovering" not in caplog.text


def test_a_second_ray_is_refused(cluster):
    with pytest.raises(raybp.ClusterError, match="already connected"):
        raybp.Cluster(address="127.0.0.1:1")


class Saboteur:
    """A callback that signals actors once, at some round, and notes the rounds that follow."""

    def __init__(self, at, number=signal.SIGKILL, victims=slice(1)):
        self.at, self.number, self.victims, self.struck, self.later = at, number, victims, [], []

    def __call__(self, progress):
        if self.struck:
            self.later.append(progress.rounds)
        elif progress.rounds >= self.at:
            self.struck = sorted(actors(), key=psutil.Process.create_time)[self.victims]
            for process in self.struck:
                os.kill(process.pid, self.number)


@pytest.mark.parametrize(
    ("number", "victims", "resumed_at"),
    [(signal.SIGKILL, slice(1), 20), (signal.SIGSTOP, slice(1, 2), 20), (signal.SIGKILL, slice(2), 1)],
    ids=["killed", "frozen", "both copies lost"],
)
def test_a_loopy_run_recovers(cluster, every_round, monkeypatch, number, victims, resumed_at):
    monkeypatch.setattr(cluster, "patience", 3.0 if number == signal.SIGSTOP else 20.0)
    saboteur = Saboteur(20, number, victims)
    with raybp.Engine(GRID, cluster=cluster, callback=saboteur, **ROUNDS) as engine:
        result = engine.marginals(**EVIDENCE)
    if number == signal.SIGSTOP and saboteur.struck[0].is_running():
        saboteur.struck[0].resume()
    assert result.stats.recoveries >= 1 and result.stats.rounds == 40
    assert saboteur.later[0] == resumed_at
    assert_allclose(result.flat, raybp.Engine(GRID, **ROUNDS).marginals(**EVIDENCE).flat, atol=1e-12)


def test_a_frozen_actor_does_not_outlast_the_time_limit(cluster):
    saboteur = Saboteur(5, signal.SIGSTOP)
    engine = raybp.Engine(GRID, cluster=cluster, callback=saboteur, time_limit=100, **ROUNDS)
    pool = engine._solver.shards.runner._pool
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(raybp.ClusterError, match=r"for 2 s.+time limit has passed"),
    ):
        patch.setattr(type(pool), "seconds_left", property(lambda _: -1 if saboteur.struck else 600))
        engine.marginals()
    if saboteur.struck[0].is_running():
        saboteur.struck[0].resume()


def test_a_forked_child_is_refused(cluster):
    engine = raybp.Engine(GRID, cluster=cluster, **ROUNDS)
    if not (child := os.fork()):
        signal.alarm(20)
        refusals = 0
        for work in (engine.log_z, raybp.Cluster):
            try:
                work()
            except raybp.ClusterError as error:
                refusals += "forked" in str(error)
        os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_a_lone_shard_keeps_its_snapshot_on_a_spare_actor(cluster, every_round):
    def strike_once_saved(progress):
        if progress.rounds == 2:
            (runner,) = lone._runners
            ray.get(runner.actors[1].version.remote(), timeout=120)
        saboteur(progress)

    saboteur = Saboteur(30)
    with (
        raybp.Cluster(workers=1) as lone,
        raybp.Engine(GRID, cluster=lone, callback=strike_once_saved, **ROUNDS) as engine,
    ):
        result = engine.marginals()
    assert (result.stats.recoveries, saboteur.later[0]) == (1, 30)
    assert_allclose(result.flat, raybp.Engine(GRID, **ROUNDS).marginals().flat, atol=1e-12)


def test_a_run_without_barriers_recovers(cluster):
    options = {"schedule": "asynchronous", "damping": 0.3, "tolerance": 1e-9}
    with raybp.Engine(GRID, cluster=cluster, callback=Saboteur(1), **options) as engine:
        result = engine.marginals()
    assert result.converged and result.stats.recoveries == 1
    assert_allclose(result.flat, raybp.Engine(GRID, **options).marginals().flat, atol=1e-7)


def test_an_exact_run_replaces_only_the_actor_that_it_lost(cluster):
    with raybp.Engine(GRID, method="junction-tree", cluster=cluster) as engine:
        before = engine.marginals()
        lost, survivor = actors()
        lost.kill()
        after = engine.marginals()
        assert survivor in actors()
    assert (after.stats.recoveries, after.stats.updates) == (1, before.stats.updates)
    assert_array_equal(after.flat, before.flat)


def test_copies_spill_to_disk_and_a_stale_one_is_dropped(monkeypatch):
    monkeypatch.setattr(actor, "_MOST_KEPT_IN_MEMORY", 64)
    host, values = actor.ShardActor(), np.arange(100.0)
    assert host.keep(4, 1, 0, values[:60]) and host.keep(4, 1, 60, values[60:])
    host.forget(5, spared=4)
    assert not host.keep(5, 1, 0, values)
    assert_array_equal(host.kept(4, 1, 50, 80), values[50:])
