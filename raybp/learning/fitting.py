"""The public `fit`: it checks the options, and picks the learner that suits the structure."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raybp.errors import InputError
from raybp.files.paths import AnyPath
from raybp.learning.result import Fit, FitProgress
from raybp.learning.structure import read_structure
from raybp.model import Name
from raybp.quantities import check_count, check_number


def fit(
    structure: Any,
    cases: Any,
    *,
    pseudocount: float = 1.0,
    max_iterations: int = 100,
    tolerance: float = 1e-6,
    restarts: int | None = None,
    seed: int = 0,
    weights: Any = None,
    missing: Any = (),
    hidden: Name | Iterable[Name] | Mapping[Name, Any] = (),
    tied: Iterable[Iterable[Name]] = (),
    fixed: Name | Iterable[Name] = (),
    keep_zeros: bool = False,
    unknown: str = "error",
    output: AnyPath | None = None,
    encoding: str | None = None,
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
    threads: int | None = None,
    callback: Callable[[FitProgress], object] | None = None,
    cluster: Any = None,
) -> Fit:
    """Fit the tables of a belief network to cases: by counting, or by EM where some values are unknown.

    structure: a BayesianNetwork, whose tables are the start; or (parent, child) pairs or a DiGraph, whose states
    come from the cases; or the path of a model, or of a table with the columns parent and child.
    Or a store from `import_graph` or `import_edges`, whose couplings are fitted. `cases` are then labels on some of
    its nodes, in any form that evidence takes, and unknown="drop" leaves out those on nodes that it lacks.
    cases: a list of dicts, a DataFrame, or a CSV, xlsx or Parquet file. A blank cell is unknown.
    pseudocount: is added to every count, as a Dirichlet prior.
    max_iterations, tolerance: EM stops once the objective gains less than this share. With 0, all iterations run.
    restarts: how many random starts to try after the first. The best is kept. By default there are none, or 5 if
    the start does not tell a hidden variable's states apart. seed: of every random choice.
    weights: a column's name, or a number for each case. missing: other spellings of unknown, such as "?".
    hidden: variables that have no values. With pairs, give {variable: its states, or how many}.
    tied: lists of variables that share a table. So do those that the network was given one table for.
    fixed: variables whose tables stay as they are. keep_zeros: the zeros in the other tables stay too.
    output: where to save the fitted model. encoding: that of any text file.
    time_limit, memory_limit, threads, cluster: as for an Engine. At the time limit, the fit so far is returned.
    cluster may also be a function that returns one. It is called once the cases have been checked.
    callback: is given a FitProgress after each iteration, and returns True to stop.
    """
    check_number("pseudocount", pseudocount, "from 0 to 1e100", lambda x: 0 <= x <= 1e100)
    check_number("tolerance", tolerance, "0 or more", lambda x: 0 <= x < math.inf)
    check_count("max_iterations", max_iterations, 1)
    check_count("restarts", 0 if restarts is None else restarts, 0)
    check_count("seed", seed, 0, 2**63 - 1)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r:.80}.")
    if not isinstance(output, str | os.PathLike | None):
        raise InputError(f"output must be a path, not {output!r:.80}.")
    if isinstance(structure, str | os.PathLike):
        structure = read_structure(structure, encoding)
    if getattr(structure, "kind", None) == "BayesianNetwork":  # In a store.
        structure = structure.read()
    if hasattr(structure, "manifest"):
        from raybp.learning.couplings.fitting import Settings, fit_couplings

        _refuse(
            "a belief network",
            restarts=restarts,
            weights=weights is not None,
            missing=missing,
            hidden=hidden,
            tied=tied,
            fixed=fixed,
            keep_zeros=keep_zeros,
        )
        own = Settings(
            float(pseudocount), int(max_iterations), float(tolerance), int(seed), time_limit, callback
        )
        options = {"memory_limit": memory_limit, "threads": threads, "cluster": cluster}
        return fit_couplings(
            structure, cases, own, output, {"encoding": encoding, "unknown": unknown}, options
        )
    _refuse("a store's couplings", unknown=unknown != "error")
    running = {"time_limit": time_limit, "memory_limit": memory_limit, "threads": threads, "cluster": cluster}
    from raybp.learning.cases import CaseTable
    from raybp.learning.networks import NetworkSettings, fit_network

    search = float(pseudocount), int(max_iterations), float(tolerance), restarts, int(seed)
    settings = NetworkSettings(*search, hidden, tied, fixed, bool(keep_zeros), callback)
    return fit_network(structure, CaseTable(cases, weights, missing, encoding), settings, output, **running)


def _refuse(purpose: str, **given: Any) -> None:
    for name in (name for name, value in given.items() if value):
        raise InputError(f"{name} (--{name.replace('_', '-')}) is only for fitting {purpose}.")
