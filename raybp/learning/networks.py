"""Fits a belief network of known structure: reads the cases, chooses the starts, and keeps the best climb."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import Flags
from raybp.display import listed
from raybp.engine import Engine
from raybp.errors import ApproximationWarning, DataWarning, ImpossibleEvidenceError, InputError
from raybp.files.paths import AnyPath
from raybp.learning.cases import CaseTable, KeptCases, Notes
from raybp.learning.em import Climb, Em, Reporter
from raybp.learning.parameters import Parameters, Values
from raybp.learning.result import Fit, FitProgress
from raybp.learning.structure import starting_network
from raybp.loading import check_savable, save
from raybp.model import BayesianNetwork
from raybp.model.base import as_name_list
from raybp.runtime.run import Run


@dataclass(frozen=True)
class NetworkSettings:
    """`fit` documents these."""

    pseudocount: float
    max_iterations: int
    tolerance: float
    restarts: int | None
    seed: int
    hidden: Any
    tied: Any
    fixed: Any
    keep_zeros: bool
    callback: Callable[[FitProgress], object] | None


def fit_network(
    structure: Any, table: CaseTable, settings: NetworkSettings, output: AnyPath | None, **engine_options: Any
) -> Fit:
    notes, progress = Notes(), Reporter(settings.callback)
    options = {"method": "junction-tree", "seed": settings.seed, "callback": progress.hear, **engine_options}
    start_cluster = options.pop("cluster") if callable(options["cluster"]) else None
    with ExitStack() as stack:
        run = stack.enter_context(_running(options))
        scratch = stack.enter_context(tempfile.SpooledTemporaryFile(tuning.CASE_BYTES_IN_MEMORY))
        net, hidden = starting_network(structure, table, settings.hidden, settings.tied, notes)
        fixed = list(map(net.id_of, as_name_list(settings.fixed, net.freeze().names)))
        parameters = Parameters(net, settings.pseudocount, fixed, settings.keep_zeros)
        if output is not None:
            check_savable(net, output)  # A mistake in its name or format must not cost the fit.
        cases = KeptCases(parameters.layout, table, scratch)
        _check_columns(net, parameters, cases, hidden, notes)
        if start_cluster:
            options["time_limit"] = options["time_limit"] and max(run.seconds_left, 1e-3)
            run = stack.enter_context(_running(options | {"cluster": start_cluster()}))

        is_seen = cases.has_value[: net.variable_count] | (net.cardinalities == 1)
        is_given = isinstance(structure, BayesianNetwork)
        em = Em(run, parameters, cases, settings.max_iterations, settings.tolerance, progress)
        best = Climb([])
        for restart, start in enumerate(_starts(net, parameters, is_seen, settings, is_given, notes)):
            if restart and not cases.incomplete:
                break
            if restart and run.is_over:
                notes.add(f"The run ended before restart {restart:,}.")
                break
            climb = _climb(em, parameters, start, restart, notes)
            best = climb if climb.objectives[-1:] > best.objectives[-1:] else best
        method = "em" if cases.incomplete else "counting"
        stats = run.stats(method, "collect-distribute", rounds=len(best.objectives))

    _note_tables(net, parameters, is_seen, best, settings, notes)
    for text in notes.doubts:
        warnings.warn(text, DataWarning, stacklevel=3)
    if not best.converged and settings.tolerance:
        remedy = "The run was stopped" if run.stopped else "Allow more iterations or time"
        notes.add(f"EM did not converge by iteration {stats.rounds:,}. {remedy}.")
        if not run.stopped:
            warnings.warn(notes.texts[-1], ApproximationWarning, stacklevel=3)
    model = parameters.network(best.values)
    if output is not None:
        save(model, output)
    return Fit(
        model=model,
        log_likelihoods=best.log_likelihoods,
        objectives=best.objectives,
        converged=best.converged,
        note=" ".join(notes.texts) or None,
        stats=stats,
    )


@contextmanager
def _running(options: dict[str, Any]) -> Iterator[Run]:
    """The engine gives only its limits and its shards. Each iteration brings a model of its own."""
    with Engine(BayesianNetwork(), **options) as engine, engine.solver.turn(), engine.solver.running() as run:
        yield run


def _named(net: BayesianNetwork, variables: Any) -> str:
    return listed(list(map(net.freeze().names.variable, map(int, variables))))


def _check_columns(
    net: BayesianNetwork, parameters: Parameters, cases: KeptCases, hidden: list[int], notes: Notes
) -> None:
    """Refuse what would make a variable hidden by mistake."""
    count, where = net.variable_count, cases.where
    has_column, has_value = cases.has_column[:count], cases.has_value[:count]
    is_declared, skipped = np.isin(np.arange(count), hidden), listed(list(map(repr, cases.skipped)))
    if not has_column.any():
        raise InputError(
            f"{where}No column is a variable of the structure. "
            f"The columns are {skipped or 'none'}, and the variables {_named(net, range(count))}."
        )
    for variable in np.flatnonzero(has_column & ~parameters.sharing_with(has_value) & ~is_declared)[:1]:
        raise InputError(
            f"{where}The column {_named(net, [variable])!r} has no values. "
            "If the variable is hidden, remove the column or name it with hidden (--hidden)."
        )
    for variable in np.flatnonzero(has_value & is_declared)[:1]:
        raise InputError(f"{where}{_named(net, [variable])} is named as hidden, but its column has values.")
    absent = np.flatnonzero(~has_column & ~is_declared)
    if absent.size and skipped:
        raise InputError(
            f"{where}There is no column for {_named(net, absent)}, and no variable for {skipped}. Correct the "
            "spelling, or if the variables are hidden, name them with hidden (--hidden)."
        )
    if absent.size:
        notes.add(f"Variables with no column are fitted as hidden: {_named(net, absent)}.")
    if skipped:
        notes.add(f"Columns that are not in the structure are left out: {skipped}.")


def _starts(
    net: BayesianNetwork,
    parameters: Parameters,
    is_seen: Flags,
    settings: NetworkSettings,
    is_given: bool,
    notes: Notes,
) -> Iterator[Values]:
    """Yield the network's own tables, and then random ones. If its own are symmetric, yield those with noise."""

    def generator(restart: int) -> np.random.Generator:
        return np.random.default_rng([settings.seed, restart])

    start, symmetric = parameters.without_symmetry(is_seen, generator(0))
    if symmetric.size and is_given:
        notes.add(
            f"The start does not tell apart the states of {_named(net, symmetric)}, which EM then never would, "
            "so seeded noise was added to it."
        )
    yield start
    usual = tuning.RESTARTS_FROM_SYMMETRY if symmetric.size else 0
    for noise in map(generator, range(1, 1 + (usual if settings.restarts is None else settings.restarts))):
        yield parameters.without_symmetry(is_seen, noise)[0] if symmetric.size else parameters.random(noise)


def _climb(em: Em, parameters: Parameters, start: Values, restart: int, notes: Notes) -> Climb:
    """Climb from the start or, if its zeros rule out a case, from just beside it."""
    try:
        return em.climb(start, restart)
    except ImpossibleEvidenceError as error:
        reason = _as_a_case(error)
    try:
        climb = em.climb(parameters.smoothed(start), restart)
    except ImpossibleEvidenceError as error:
        raise ImpossibleEvidenceError(
            f"{_as_a_case(error)} Fitting cannot change that: zeros stay in fixed tables, in kinds such as a NoisyOr "
            "with no leak, and under keep_zeros. Correct the case or the table."
        ) from None
    notes.warn(f"{reason} The start's zeros were raised a little, so that every case counts.")
    return climb


def _as_a_case(error: ImpossibleEvidenceError) -> str:
    return str(error).replace("The evidence has probability zero", "A case is impossible under the start", 1)


def _note_tables(
    net: BayesianNetwork,
    parameters: Parameters,
    is_seen: Flags,
    climb: Climb,
    settings: NetworkSettings,
    notes: Notes,
) -> None:
    rows, variables = parameters.unseen(climb.counts)
    if rows:
        fate = "are uniform" if settings.pseudocount else "stay as they started"
        notes.add(f"Rows that no case reaches {fate}: {rows:,} in the tables of {_named(net, variables)}.")
    if settings.pseudocount and (variables := parameters.with_loose_zeros()).size:
        notes.add(
            f"The pseudocount fills in the zeros in the tables of {_named(net, variables)}. "
            "To keep them, use keep_zeros (--keep-zeros)."
        )
    if (variables := parameters.uninformed(is_seen)).size:
        notes.add(
            f"The cases say nothing of {_named(net, variables)}: these are hidden and have no children."
        )
    if parameters.unfitted:
        notes.add(
            f"Kinds of your own are not fitted, so these stay as given: {_named(net, parameters.unfitted)}."
        )
