"""How time and wasted updates vary with the staleness bound, when one shard is slow. Times are simulated."""

import math

from bounded_staleness import BoundedStaleness
from common import arguments, publish

from raybp import SimulatedCluster, generate
from raybp.study import Study

given = arguments(__doc__, size=100, seeds=5)
for name, network in {
    "straggler": SimulatedCluster(4, stragglers={0: 5}),
    "far-straggler": SimulatedCluster(4, stragglers={0: 5}, latency=0.005, jitter=1.0),
}.items():
    study = Study(
        lambda seed: generate.ising(given.size, seed=seed),
        {f"bound {bound}": BoundedStaleness(bound) for bound in (0, 1, 2, 4, 16, math.inf)},
        shards=[1, 4],
        seeds=given.seeds,
        cluster=network,
        tolerance=1e-5,
        exact=False,
        title=f"bounded staleness: {name}",
    )
    publish(study, given.output / f"staleness-{name}")
