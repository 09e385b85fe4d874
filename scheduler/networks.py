"""What a straggler and a slow network do to schedules with and without a barrier. Times are simulated."""

from common import arguments, publish

from raybp import SimulatedCluster, generate
from raybp.study import Study

given = arguments(__doc__, size=200, seeds=3)
networks = {
    "even": SimulatedCluster(4),
    "straggler": SimulatedCluster(4, stragglers={0: 5}),
    "far": SimulatedCluster(4, latency=0.01, jitter=1.0, reordering=0.1),
}
for name, network in networks.items():
    study = Study(
        lambda seed: generate.ising(given.size, seed=seed),
        ["synchronous", "active-set", "asynchronous", "residual"],
        seeds=given.seeds,
        cluster=network,
        tolerance=1e-5,
        exact=False,
        title=f"four shards: {name}",
    )
    publish(study, given.output / name)
