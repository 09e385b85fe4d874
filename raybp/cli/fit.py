"""The command that fits a model to data."""

import warnings
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from click.exceptions import Exit

import raybp
from raybp.cli.console import NOT_CONVERGED, note, progress_line
from raybp.cli.graphs import print_couplings
from raybp.cli.inputs import open_cluster
from raybp.cli.options import (
    Address,
    BuildOptions,
    Encoding,
    Missing,
    OutputOptions,
    Resources,
    output_option,
)
from raybp.cli.outputs import Output, check_writable
from raybp.cli.parameters import argument, option
from raybp.cli.paths import Role
from raybp.errors import DataWarning, InputError
from raybp.files.paths import without_secrets

if TYPE_CHECKING:
    from raybp.learning.result import Fit, FitProgress

_fitting = partial(option, "Fitting")
_network = partial(option, "Belief network")
_place = partial(option, "Where to run")


@dataclass
class FitOptions:
    """The keywords of `raybp.fit` that go to it as they are."""

    pseudocount: Annotated[float, _fitting("Is added to every count: a Dirichlet prior.")] = 1.0
    max_iterations: Annotated[int, _fitting("Most iterations from each start.")] = 100
    tolerance: Annotated[float, _fitting("Relative gain that counts as converged; 0 runs them all.")] = 1e-6
    restarts: Annotated[
        int | None,
        _fitting("Further, random starts; the best is kept. Default: 5 if the start is symmetric, else 0."),
    ] = None
    seed: Annotated[int, _fitting("Seed of every random choice.")] = 0
    time_limit: Annotated[
        float | None, _fitting("Seconds, after which the fit so far is written.", metavar="SECONDS")
    ] = None
    keep_zeros: Annotated[bool, _network("Zeros in the start stay zero.", "--keep-zeros")] = False
    weights: Annotated[
        str | None, option("Input", "The column that says how many times each case counts.", metavar="COLUMN")
    ] = None
    unknown: Annotated[
        str, option("Input", "A label on a node that the store lacks: error or drop.", metavar="OUTCOME")
    ] = "error"
    encoding: Encoding = None
    memory_limit: Annotated[
        str | None, _place("Per worker, as in 8GiB. Default: half of what is free.", metavar="SIZE")
    ] = None
    threads: Annotated[int | None, _place("Threads per process. Default: its share of the cores.")] = None


@dataclass
class VariableOptions:
    """What is special about some of a belief network's variables."""

    hidden: Annotated[
        list[str] | None,
        _network(
            "A variable with no values. Unless STRUCTURE has its states, add them: H=3 or H=low,high.",
            metavar="VAR",
        ),
    ] = None
    tied: Annotated[
        list[str] | None, _network("These variables share one table. Repeat for more.", metavar="VAR,VAR,...")
    ] = None
    fixed: Annotated[
        list[str] | None, _network("This variable's table stays as it is. Repeat for more.", metavar="VAR")
    ] = None

    def keywords(self) -> dict[str, Any]:
        hidden: dict[str, Any] = {}
        for name, equals, states in (text.partition("=") for text in self.hidden or ()):
            if equals and not (states.strip().isdecimal() or ("," in states and all(_split(states)))):
                raise InputError(
                    f"--hidden takes a number of states or their names, as in H=3 or H=low,high, not {states!r}."
                )
            hidden[name.strip()] = None if not equals else _split(states) if "," in states else int(states)
        return {"hidden": hidden, "tied": list(map(_split, self.tied or ())), "fixed": self.fixed or ()}


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def fit(
    structure: Annotated[
        str,
        argument(
            "A belief network, whose tables are the start; or a table with the columns parent and child. "
            "Or an imported graph, NAME.raybp, whose couplings are fitted.",
            "STRUCTURE",
        ),
        Role.REPLACEABLE_INPUT,
    ],
    cases: Annotated[
        str,
        argument(
            "A CSV, xlsx or Parquet table with a row per case; blank means unknown. "
            "For a graph, labels as in an evidence file.",
            "CASES",
        ),
        Role.INPUT,
    ],
    *,
    output: Annotated[str, output_option("The fitted model to write, such as NAME.bif."), Role.OUTPUT],
    format: Annotated[str, option(None, "Of what is printed: table, csv or json.", metavar="NAME")] = "table",
    missing: Missing = None,
    settings: FitOptions,
    variables: VariableOptions,
    workers: Annotated[
        int | None, _place("Run on this many Ray actors, on a private local Ray unless --address is given.")
    ] = None,
    address: Address = None,
    resources: Resources = None,
) -> None:
    """Fit a model's tables to data, and print the log-likelihood of each iteration. For a graph, print its couplings.

    Example: raybp fit edges.csv visits.csv --missing '?' -o fitted.bif
    """
    from raybp.formats.registry import is_store, writable_format
    from raybp.learning.structure import read_structure

    if format not in ("table", "csv", "json"):
        raise InputError(f"--format is that of what is printed: table, csv or json, not {format!r}.")
    if not is_store(output):
        writable_format(output, None)
        check_writable(output)
    given: dict[str, Any] = asdict(settings) | variables.keywords() | {"missing": missing, "output": output}
    model = read_structure(structure, settings.encoding)
    warnings.simplefilter("ignore", DataWarning)  # The result's note is printed instead.
    with ExitStack() as stack, progress_line(_describe) as show:

        def cluster() -> Any:
            return stack.enter_context(open_cluster(BuildOptions(None, workers, address, resources)))

        result = raybp.fit(model, cases, cluster=cluster, callback=show, **given)
    (print_couplings if hasattr(result, "couplings") else _print_iterations)(
        result, Output(OutputOptions(format))
    )
    if result.note:
        note(result.note)
    note(f"Wrote {without_secrets(output)}: {result.summary}.")
    if not result.converged and settings.tolerance:
        raise Exit(NOT_CONVERGED)


def _describe(progress: "FitProgress") -> str:
    restart = f"restart {progress.restart:,}, " if progress.restart else ""
    if progress.method == "couplings":
        state = f"{progress.rounds:,} rounds of propagation"
    elif progress.fraction is None:
        state = f"iteration {progress.rounds:,}, log-likelihood {progress.log_likelihood:.8g}"
    else:
        state = f"{progress.fraction:.0%} of iteration {progress.rounds + 1:,}"
    return f"{progress.method}: {restart}{state} after {progress.seconds:.0f} s"


def _print_iterations(result: "Fit", out: Output) -> None:
    # A start with zeros has an objective of minus infinity, which JSON cannot hold.
    objectives = [each if each > float("-inf") else None for each in result.objectives]
    if out.format == "json":
        lists = {"log_likelihoods": result.log_likelihoods, "objectives": objectives}
        return out.write_json(lists | {"converged": result.converged, "note": result.note})
    rows = zip(range(1, len(objectives) + 1), result.log_likelihoods, objectives, strict=True)
    out.write_rows(["iteration", "log_likelihood", "objective"], rows)
