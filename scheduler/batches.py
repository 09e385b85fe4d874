"""A plug-in against ours: how much of the residual schedule's thrift survives choosing in batches."""

from common import arguments, publish
from top_tenth import TopTenth

from raybp import generate
from raybp.study import Study

given = arguments(__doc__, size=50, seeds=3)
batches = {f"top {share:.0%}": TopTenth(share) for share in (0.02, 0.1, 0.5, 1.0)}
study = Study(
    lambda seed: generate.ising(given.size, seed=seed),
    batches | {"residual": "residual", "synchronous": "synchronous"},
    seeds=given.seeds,
    tolerance=1e-5,
    exact=False,
    title="batches of the largest residuals",
)
publish(study, given.output / "batches")
