"""The public `fit`: it checks the options, and picks the learner that suits the structure."""

import math
from typing import Any

from raybp.files.paths import AnyPath
from raybp.learning.result import Fit
from raybp.quantities import check_count, check_number


def fit(
    structure: Any,
    cases: Any,
    *,
    pseudocount: float = 1.0,
    max_iterations: int = 100,
    tolerance: float = 1e-6,
    seed: int = 0,
    output: AnyPath | None = None,
    encoding: str | None = None,
    cluster: Any = None,
) -> Fit:
    """Fit the tables of a belief network to a table of cases.

    pseudocount: is added to every count. output: a file to save the fitted model to.
    """
    check_number("pseudocount", pseudocount, "0 or more", lambda x: 0 <= x < math.inf)
    check_number("tolerance", tolerance, "0 or more", lambda x: 0 <= x < math.inf)
    check_count("max_iterations", max_iterations, 1)
    check_count("seed", seed, 0, 2**63 - 1)
    from raybp.learning.networks import fit_network

    return fit_network(structure, cases, pseudocount, output, encoding)
