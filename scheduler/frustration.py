"""Which schedules and dampings converge on grids with strong couplings of both signs, and to what error."""

from common import arguments, publish

from raybp import generate
from raybp.study import Study

given = arguments(__doc__, size=11, seeds=20)
study = Study(
    lambda seed: generate.ising(given.size, spread=2.0, field_spread=1.0, seed=seed),
    ["synchronous", "sequential", "residual", "adaptive"],
    damping=[0, 0.5],
    seeds=given.seeds,
    tolerance=1e-5,
    title="frustrated grids",
)
publish(study, given.output / "frustration")
