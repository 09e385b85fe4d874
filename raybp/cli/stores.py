"""The commands for partitioned stores."""

from typing import Annotated

import typer

from raybp.cli.console import note
from raybp.cli.inputs import open_cluster
from raybp.cli.options import BuildOptions, expanded, option
from raybp.cli.paths import Role


def import_edges(
    edges: Annotated[
        list[str],
        typer.Argument(
            help="CSV or Parquet files, or folders of them; local or at a URI.", show_default=False
        ),
        Role.INPUT,
    ],
    *,
    output: Annotated[
        str,
        option("Model", "The store to write, as a folder or a URI.", "--output", "-o", metavar="NAME.raybp"),
        Role.OUTPUT,
    ],
    coupling: Annotated[
        str,
        option(
            "Model",
            "Weights by the source's state (rows) and the target's: a CSV file, or rows as in '3,1;1,3'.",
            metavar="TABLE",
        ),
        Role.INPUT_OR_VALUE,
    ],
    priors: Annotated[
        str | None,
        option("Model", "A table of ids, each with a weight per state.", metavar="FILE"),
        Role.INPUT,
    ] = None,
    states: Annotated[str | None, option("Model", "The states' names.", metavar="NAME,NAME,...")] = None,
    default_prior: Annotated[
        str | None,
        option("Model", "Weights of the nodes without a prior. Default: equal.", metavar="0.9,0.1"),
    ] = None,
    source: Annotated[
        str | None, option("Input", "The column of one end. Default: source.", metavar="COLUMN")
    ] = None,
    target: Annotated[
        str | None, option("Input", "The column of the other. Default: target.", metavar="COLUMN")
    ] = None,
    no_header: Annotated[
        bool,
        option("Input", "The edges have no header, and the first two columns are their ends.", "--no-header"),
    ] = False,
    encoding: Annotated[
        str | None, option("Input", "Of the CSV files, such as cp1252. Default: UTF-8.", metavar="NAME")
    ] = None,
    duplicates: Annotated[
        str, option("Input", "Repeated edges: merge, keep or error.", metavar="OUTCOME", show_default=True)
    ] = "merge",
    self_loops: Annotated[
        str,
        option(
            "Input", "An edge from a node to itself: drop or error.", metavar="OUTCOME", show_default=True
        ),
    ] = "drop",
    unknown: Annotated[
        str,
        option(
            "Input",
            "A prior whose id is in no edge: keep, drop or error.",
            metavar="OUTCOME",
            show_default=True,
        ),
    ] = "keep",
    build: BuildOptions,
) -> None:
    """Store a model with a variable per node and a factor per edge, however long the list of edges.

    Example: raybp import-edges pays.csv --coupling '3,1;1,3' --states ok,fraud --priors known.csv -o pays.raybp
    """
    from raybp.store.edges import importing

    with open_cluster(build) as cluster:
        model = importing.import_edges(
            edges,
            output,
            coupling=coupling,
            priors=priors,
            states=states,
            default_prior=default_prior,
            source=source,
            target=target,
            header=not no_header,
            encoding=encoding,
            duplicates=duplicates,
            self_loops=self_loops,
            unknown=unknown,
            parts=build.parts,
            cluster=cluster,
        )
    report = model.report
    note(
        f"Wrote {model.folder.shown}: {report.nodes:,} nodes, {report.edges:,} edges, {report.priors:,} priors."
    )
    for text in report.notes:
        note(text)


def register(app: typer.Typer) -> None:
    app.command("import-edges", rich_help_panel="Models")(expanded(import_edges))
