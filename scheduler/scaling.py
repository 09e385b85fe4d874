"""What more shards buy on a grid, and what they cost in updates. Times are simulated."""

from common import arguments, publish

from raybp import SimulatedCluster, generate
from raybp.study import Study

given = arguments(__doc__, size=300, seeds=1)
study = Study(
    lambda seed: generate.ising(given.size, seed=seed),
    ["synchronous", "active-set", "asynchronous", "residual"],
    shards=[count for count in (1, 4, 16, 64) if count <= given.size],
    seeds=given.seeds,
    cluster=SimulatedCluster(),
    tolerance=1e-5,
    exact=False,
    title="a grid on more and more shards",
)
publish(study, given.output / "scaling")
