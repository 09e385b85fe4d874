"""Scenarios on a cluster of Ray's own test nodes: all in order, or those named. A process can have only one Ray."""

import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import ray
from gpu_probe import gpus_of
from numpy.testing import assert_allclose
from ray.cluster_utils import Cluster as Nodes
from ray.core.generated.autoscaler_pb2 import DrainNodeReason
from ray.util import placement_group, remove_placement_group
from rigging import wait_until

import raybp
from raybp.cluster import compat, reservation, waiting
from raybp.quantities import core_count, free_memory

GIB = 2**30
GRID, ROUNDS = raybp.generate.ising(7), {"schedule": "synchronous", "tolerance": 0, "max_rounds": 20}
NODES, NOTES = Nodes(), []


def add_node(memory=1000 * GIB, **options):
    return NODES.add_node(memory=memory, object_store_memory=80_000_000, **options)


@cache
def plain():
    return add_node(num_cpus=2).node_id


@cache
def spot():
    plain()
    return add_node(num_cpus=2, resources={"ssd": 2}).node_id


def free(name="CPU"):
    return ray.available_resources().get(name, 0)


def becomes(amount, name="CPU"):
    wait_until(lambda: free(name) == amount, 30, f"{amount} of {name} to be free")


def nodes_of(engine):
    return sorted(node["NodeID"] for node in engine._solver.shards.runner._pool.nodes.values())


def check_answer(engine):
    found = engine.marginals()
    assert_allclose(found.flat, raybp.Engine(GRID, **ROUNDS).marginals().flat)
    return found


def a_head_without_cpus_waits_with_a_note_and_a_bound_and_asks_for_nodes():
    with pytest.raises(
        raybp.ClusterError, match=r"2 workers .* has 0 CPUs, after a wait of 1?\d s.*RAYBP_WAIT"
    ):
        raybp.Cluster(2, wait=1)
    wait_until(lambda: not compat.waiting_requests()[1], 30, "the request to be withdrawn")
    with ThreadPoolExecutor() as threads:
        coming = threads.submit(raybp.Cluster, 2)
        wait_until(lambda: any("Waiting up to 60 s" in note for note in NOTES), 30, "a note")
        # This is what an autoscaler reads.
        wait_until(
            lambda: [each["CPU"] for each in compat.waiting_requests()[1]] == [1, 1], 30, "the request"
        )
        plain()
        with coming.result() as cluster:
            first, second = (raybp.Engine(GRID, cluster=cluster, **ROUNDS) for _ in range(2))
            assert [check_answer(each).stats.actors for each in (first, second)] == [2, 2]
            becomes(0)
            # The node claims far more memory than this machine has.
            limit, reserved = first.plan().memory_limit, ray.cluster_resources()["memory"] - free("memory")
            assert limit < free_memory() / 2 and reserved == pytest.approx(2 * limit, rel=1e-3)
            first.close()
            second.close()
            pair = raybp.FactorGraph()
            pair.add_variables(2, states=2)
            pair.add_factor([0, 1], [[1, 2], [3, 4]])
            each = raybp.Engine(pair, method="bp", cluster=cluster, actor_per_node=True).marginals()
            assert each.stats.actors == 3 and each[0][0] == pytest.approx(0.3)
    becomes(2)
    becomes(ray.cluster_resources()["memory"], "memory")


def workers_take_what_neighbours_leave_or_what_is_named():
    spot()
    with raybp.Cluster(1, resources="cpu=1, memory=1GiB, ssd=1") as cluster:
        assert [node["NodeID"] for node in cluster.hosts(1)] == [spot()]
        assert (cluster.threads_per_shard(1), cluster.memory_per_shard(1)) == (1, GIB)
        becomes(3)
        assert free("ssd") == 1 and ray.cluster_resources()["memory"] - free("memory") == GIB
    with raybp.Cluster() as cluster:
        assert (cluster.workers, cluster.threads_per_shard(2)) == (2, 2)
        becomes(0)
    neighbour = placement_group([{"CPU": 2, "ssd": 1}])
    ray.get(neighbour.ready())
    with raybp.Cluster() as cluster:
        assert (cluster.workers, cluster.hosts(1)[0]["NodeID"]) == (1, plain())
    with pytest.raises(raybp.ClusterError, match="other work holds"):
        raybp.Cluster(3, wait=0)
    with raybp.Cluster(2, placement_group=neighbour) as cluster:
        assert [node["NodeID"] for node in cluster.hosts(2)] == [spot()] * 2
        becomes(2)
        remove_placement_group(neighbour)
        with pytest.raises(raybp.ClusterError, match="has been removed"):
            raybp.Engine(GRID, cluster=cluster).marginals()


def cases_come_from_a_dataset_and_go_back_though_the_workers_hold_every_cpu():
    import ray.data

    spot()
    net = raybp.load(Path(__file__).parent / "cases" / "farm.bif")
    seen, asked = net.variables[:2]
    frame = pd.DataFrame({"id": range(6), seen: [*net.states(seen)[:2], None] * 2})

    def late_start(rows):
        time.sleep(1.0 * (rows["id"][0] == 0))
        return rows

    dataset = ray.data.from_pandas([frame[:3], frame[3:]]).map_batches(late_start, batch_size=None)
    with raybp.Cluster() as cluster:
        becomes(0)
        found = raybp.Engine(net).batch_marginals(dataset, [asked], keep="id").to_ray()
        expected = raybp.Engine(net).batch_marginals(frame, [asked], keep="id").to_pandas()
        pd.testing.assert_frame_equal(
            found.to_pandas().iloc[:, :-1], expected.iloc[:, :-1], check_dtype=False
        )
        assert free("memory") < ray.cluster_resources()["memory"]
        with cluster.in_use():
            becomes(0)


def a_task_keeps_to_its_own_cpus_and_memory():
    plain()
    limits = ray.remote(num_cpus=1, memory=GIB)(lambda: (core_count(), free_memory()))
    assert ray.get(limits.remote()) == (1, GIB)


def shards_and_tasks_leave_a_draining_node():
    spot()
    # The tenant keeps the node up.
    tenant = ray.remote(num_cpus=0, resources={"ssd": 1})(type("Tenant", (), {})).remote()
    ray.get(tenant.__ray_ready__.remote())

    def give_notice(progress):
        if progress.rounds == 5 and not cluster.draining():
            reason = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
            deadline = int(time.time() + 600) * 1000
            ray._private.worker.global_worker.gcs_client.drain_node(spot(), reason, "", deadline)
            wait_until(cluster.draining, 30, "the notice")
            time.sleep(1)

    with (
        raybp.Cluster(2, resources={"CPU": 1}) as cluster,
        raybp.Engine(GRID, cluster=cluster, callback=give_notice, **ROUNDS) as engine,
    ):
        tasks = cluster.tasks(lambda: True)
        assert check_answer(engine).stats.recoveries == 1 and "A node is being drained. Recovering." in NOTES
        assert nodes_of(engine) == [plain()] * 2
        assert set(tasks.map(lambda: ray.get_runtime_context().get_node_id(), [()] * 4)) == {plain()}
        wait_until(lambda: "CPU" not in compat.free_resources()[plain()], 30, "the reservation to move too")


def shards_on_cuda_go_to_the_nodes_with_gpus():
    plain()
    with raybp.Cluster(resources={"CPU": 1}) as cluster:
        with pytest.raises(raybp.ClusterError, match="1 worker needs GPU=1, but the cluster has 0 GPUs"):
            raybp.Engine(GRID, cluster=cluster, device="cuda")
        node = add_node(num_cpus=2, num_gpus=2).node_id
        becomes(2, "GPU")
        engine = raybp.Engine(GRID, cluster=cluster, device="cuda")
        found, placement = gpus_of(engine), engine._solver.shards.placement
        assert sorted(found) == ["0", "1"] and nodes_of(engine) == [node] * 2
        actors = engine._solver.shards.runner.actors
        placement._reservation._lend()
        assert gpus_of(engine) == found and engine._solver.shards.runner.actors == actors
    becomes(2, "GPU")
    group = placement_group([{"CPU": 1}, {"CPU": 1, "GPU": 1}])
    with raybp.Cluster(placement_group=group) as cluster:
        assert gpus_of(raybp.Engine(GRID, cluster=cluster, device="cuda")) in (["0"], ["1"])
    with pytest.raises(
        raybp.ClusterError, match=r"Each of 2 workers needs a bundle with a free GPU, .* has 1"
    ):
        raybp.Cluster(2, placement_group=group, device="cuda")
    remove_placement_group(group)


def actors_start_as_slowly_as_the_runtime_environment_may():
    plain()
    ray.shutdown()
    slow = Path("slow.sh").absolute()
    slow.write_text(f'sleep 2; exec {sys.executable} "$@"')
    ray.init(NODES.address, logging_level="ERROR", runtime_env={"py_executable": f"sh {slow}"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(waiting, "_START_SECONDS", 0.25)
        # Or its probe would start the actor's process.
        patch.setattr(reservation, "start_seconds", lambda: 0)
        with raybp.Cluster(1) as cluster:
            assert check_answer(raybp.Engine(GRID, cluster=cluster, **ROUNDS)).stats.recoveries == 0


SCENARIOS = [  # In this order, since the cluster changes.
    a_head_without_cpus_waits_with_a_note_and_a_bound_and_asks_for_nodes,
    workers_take_what_neighbours_leave_or_what_is_named,
    cases_come_from_a_dataset_and_go_back_though_the_workers_hold_every_cpu,
    a_task_keeps_to_its_own_cpus_and_memory,
    shards_and_tasks_leave_a_draining_node,
    shards_on_cuda_go_to_the_nodes_with_gpus,
    actors_start_as_slowly_as_the_runtime_environment_may,
]

if __name__ == "__main__":
    logging.getLogger("raybp").addFilter(lambda record: NOTES.append(record.getMessage()))
    try:
        add_node(num_cpus=0, include_dashboard=False)
        ray.init(NODES.address, logging_level="ERROR")
        for scenario in map(globals().get, sys.argv[1:]) if sys.argv[1:] else SCENARIOS:
            start = time.monotonic()
            scenario()
            print(f"{scenario.__name__}: {time.monotonic() - start:.0f} s", flush=True)
    finally:
        ray.shutdown()
        NODES.shutdown()
