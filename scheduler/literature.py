"""Three published schedules beside the two that they set out to improve, on frustrated grids without damping."""

from common import arguments, publish
from noise_injection import NoiseInjection
from randomised import Randomised
from weight_decay import WeightDecay

from raybp import generate
from raybp.study import Study

given = arguments(__doc__, size=11, seeds=30)
study = Study(
    lambda seed: generate.ising(given.size, spread=2.0, field_spread=1.0, seed=seed),
    {
        "synchronous": "synchronous",
        "randomised": Randomised,
        "residual": "residual",
        "weight decay": WeightDecay,
        "noise injection": NoiseInjection,
        "its batches alone": NoiseInjection(near=0),
    },
    seeds=given.seeds,
    tolerance=1e-5,
    max_rounds=150,
    traced=1,
    title="published schedules on frustrated grids",
)
publish(study, given.output / "literature")
