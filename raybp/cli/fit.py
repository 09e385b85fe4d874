"""The command that fits a model to data."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

import typer

import raybp
from raybp.cli.console import NOT_CONVERGED, note
from raybp.cli.inputs import open_cluster
from raybp.cli.options import Address, BuildOptions, Encoding, argument, option, output_option
from raybp.cli.paths import Role
from raybp.files.paths import without_secrets
from raybp.loading import load_model

_fitting = partial(option, "Fitting")


@dataclass
class FitOptions:
    """The keywords of `raybp.fit` that go to it as they are."""

    pseudocount: Annotated[float, _fitting("Is added to every count: a Dirichlet prior.")] = 1.0
    max_iterations: Annotated[int, _fitting("Most iterations.")] = 100
    tolerance: Annotated[float, _fitting("Relative gain that counts as converged; 0 runs them all.")] = 1e-6
    seed: Annotated[int, _fitting("Seed of every random choice.")] = 0
    encoding: Encoding = None


def fit(
    structure: Annotated[str, argument("A belief network's file."), Role.INPUT],
    cases: Annotated[str, argument("A CSV, xlsx or Parquet table with a row per case."), Role.INPUT],
    *,
    output: Annotated[str, output_option("The fitted model to write."), Role.OUTPUT],
    settings: FitOptions,
    workers: Annotated[
        int | None,
        option(
            "Where to run", "Run on this many Ray actors, on a private local Ray unless --address is given."
        ),
    ] = None,
    address: Address = None,
) -> None:
    """Fit a model's tables to data.

    Example: raybp fit clinic.bif visits.csv -o fitted.bif
    """
    model = load_model(structure, encoding=settings.encoding)
    with open_cluster(BuildOptions(None, workers, address)) as cluster:
        result = raybp.fit(model, cases, output=output, cluster=cluster, **asdict(settings))
    if result.note:
        note(result.note)
    note(f"Wrote {without_secrets(output)}.")
    if not result.converged and settings.tolerance:
        raise typer.Exit(NOT_CONVERGED)
