"""How many updates each schedule needs on a grid, a code and a graph with hubs, all of about one size."""

from common import arguments, publish

from raybp import generate
from raybp.study import Study

given = arguments(__doc__, size=100, seeds=3)
variables = (given.size**2 + 1) // 2 * 2  # A code has an even number of bits.
families = {
    "ising": lambda seed: generate.ising(given.size, seed=seed),
    "ldpc": lambda seed: generate.ldpc(variables, seed=seed),
    "power-law": lambda seed: generate.power_law(variables, seed=seed),
}
for name, family in families.items():
    publish(Study(family, seeds=given.seeds, tolerance=1e-5, exact=False), given.output / name)
