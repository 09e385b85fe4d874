"""A node that has had notice of preemption, on two of Ray's own test nodes."""

import subprocess
import sys

SCRIPT = """
import os, time
os.environ["RAY_AUTH_TOKEN"] = "0" * 32
import numpy, ray, raybp
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

hosts, small = Cluster(), {"num_cpus": 2, "object_store_memory": 80_000_000}
try:
    stays, spot = hosts.add_node(include_dashboard=False, **small), hosts.add_node(resources={"spot": 1}, **small)
    ray.init(address=hosts.address, logging_level="ERROR")
    tenant = ray.remote(num_cpus=1, resources={"spot": 1})(type("Tenant", (), {})).remote()  # It keeps the node up.
    ray.get(tenant.__ray_ready__.remote())

    def give_notice(progress):
        if progress.rounds == 5 and not cluster.draining():
            reason = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
            deadline = int(time.time() + 600) * 1000
            ray._private.worker.global_worker.gcs_client.drain_node(spot.node_id, reason, "", deadline)
            while not cluster.draining():
                time.sleep(0.1)
            time.sleep(1)

    grid, options = raybp.generate.ising(7), {"schedule": "synchronous", "tolerance": 0, "max_rounds": 20}
    with raybp.Cluster(2) as cluster, raybp.Engine(grid, cluster=cluster, callback=give_notice, **options) as engine:
        post = engine.marginals()
        assert post.stats.recoveries == 1 and numpy.allclose(post.flat, raybp.Engine(grid, **options).marginals().flat)
        assert {node["NodeID"] for node in engine._solver.shards.runner._pool.nodes.values()} == {stays.node_id}
finally:
    ray.shutdown()
    hosts.shutdown()
"""


def test_shards_leave_a_draining_node_and_do_not_return():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "A node is being drained. Recovering." in done.stderr, done.stderr
