"""The commands for graphs from tables: importing, updating, and explaining a result."""

import functools
import itertools
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import raybp
from raybp.cli.console import note
from raybp.cli.inputs import open_cluster
from raybp.cli.options import Address, BuildOptions, Encoding, OutputOptions, Resources, output_option
from raybp.cli.outputs import FORMATS, Output, check_writable
from raybp.cli.parameters import argument, option
from raybp.cli.paths import Role, split_type
from raybp.errors import InputError
from raybp.files.paths import suffix_of, without_secrets

_model = functools.partial(option, "Model")
_input = functools.partial(option, "Input")
_ROWS_SHOWN = 20

NewStore = Annotated[
    str, output_option("The store to write, as a folder or a URI.", "NAME.raybp", "Model"), Role.OUTPUT
]


@dataclass
class EdgeOptions:
    """How a list of edges is read and made a model."""

    coupling: Annotated[
        list[str] | None,
        _model(
            "Weights by the source's state (rows) and the target's: a CSV file, or rows as in '3,1;1,3'. "
            "With --by, repeat it as VALUE=TABLE.",
            metavar="TABLE",
        ),
        Role.NAMED_INPUT_OR_VALUE,
    ] = None
    by: Annotated[str | None, _model("The column whose value picks the coupling.", metavar="COLUMN")] = None
    weight: Annotated[
        str | None,
        _model(
            "The column of a power to raise the coupling to. A negative one reverses it.", metavar="COLUMN"
        ),
    ] = None
    directed: Annotated[
        bool, _model("Keep a,b apart from b,a even under a symmetric coupling.", "--directed")
    ] = False
    priors: Annotated[
        str | None,
        _model("A table of ids, each with a weight per state or one score.", metavar="FILE"),
        Role.INPUT,
    ] = None
    states: Annotated[str | None, _model("The states' names.", metavar="NAME,NAME,...")] = None
    default_prior: Annotated[
        str | None, _model("Weights of the nodes without a prior. Default: equal.", metavar="0.9,0.1")
    ] = None
    source: Annotated[str | None, _input("The column of one end. Default: source.", metavar="COLUMN")] = None
    target: Annotated[str | None, _input("The column of the other. Default: target.", metavar="COLUMN")] = (
        None
    )
    no_header: Annotated[
        bool, _input("The edges have no header, and the first two columns are their ends.", "--no-header")
    ] = False
    columns: Annotated[
        str | None, _input("The edges have no header, and these are their columns.", metavar="NAME,NAME,...")
    ] = None
    encoding: Encoding = None
    duplicates: Annotated[str, _input("Repeated edges: merge, keep or error.", metavar="OUTCOME")] = "merge"
    self_loops: Annotated[str, _input("An edge from a node to itself: drop or error.", metavar="OUTCOME")] = (
        "drop"
    )
    unknown: Annotated[
        str, _input("A prior whose id is in no edge: keep, drop or error.", metavar="OUTCOME")
    ] = "keep"


def _report(done: str, model: Any, new: str = "") -> None:
    report = model.report
    counts = f"{report.nodes:,} {new}nodes, {report.edges:,} {new}edges, {report.priors:,} priors"
    note(f"{done} {model.folder.shown}: {counts}.")
    for text in report.notes:
        note(text)


def _named(texts: list[str] | None, flag: str) -> dict[str | None, str]:
    """Return the values of an option that is repeated as NAME=VALUE."""
    pairs = list(map(split_type, texts or ()))
    if len(named := dict(pairs)) < len(pairs) or (None in named and len(named) > 1):
        raise InputError(f"{flag} is given twice for the same thing. Name each, as in {flag} NAME=...")
    return named


def import_edges(
    edges: Annotated[
        list[str], argument("CSV or Parquet files, or folders of them; local or at a URI."), Role.INPUT
    ],
    *,
    output: NewStore,
    reading: EdgeOptions,
    build: BuildOptions,
) -> None:
    """Store a model with a variable per node and a factor per edge, however long the list of edges.

    Example: raybp import-edges pays.csv --coupling '3,1;1,3' --states ok,fraud --priors known.csv -o pays.raybp
    """
    keywords, couplings = asdict(reading), _named(reading.coupling, "--coupling")
    keywords |= {"header": not keywords.pop("no_header"), "coupling": couplings.get(None, couplings or None)}
    with open_cluster(build) as cluster:
        _report("Wrote", raybp.import_edges(edges, output, parts=build.parts, cluster=cluster, **keywords))


def import_graph(
    spec: Annotated[
        str, argument("A TOML file that lists the types of nodes and edges, and their tables."), Role.SPEC
    ],
    *,
    output: NewStore,
    build: BuildOptions,
) -> None:
    """Store a graph with several types of node and edge, such as users who rate shops.

    Example: raybp import-graph market.toml -o market.raybp
    """
    from raybp.store.edges.spec import read_spec

    changes = read_spec(spec)  # A mistake in it is reported before Ray starts.
    with open_cluster(build) as cluster:
        _report("Wrote", raybp.import_graph(changes, output, parts=build.parts, cluster=cluster))


def update(
    store: Annotated[str, argument("A store from import-graph or import-edges.", "NAME.raybp"), Role.UPDATED],
    *,
    edges: Annotated[
        list[str] | None, _model("Edges to append. Repeat for more.", metavar="[TYPE=]FILE"), Role.NAMED_INPUT
    ] = None,
    priors: Annotated[
        list[str] | None,
        _model("New priors for the nodes that it lists.", metavar="[TYPE=]FILE"),
        Role.NAMED_INPUT,
    ] = None,
    coupling: Annotated[
        list[str] | None,
        _model("A new coupling. For a type that has `by`, give TYPE:VALUE=TABLE.", metavar="[TYPE=]TABLE"),
        Role.NAMED_INPUT_OR_VALUE,
    ] = None,
    encoding: Encoding = None,
    workers: Annotated[int | None, option("Where to run", "Run this many Ray tasks at a time.")] = None,
    address: Address = None,
    resources: Resources = None,
) -> None:
    """Append edges to a store, or replace priors or couplings: all or nothing. With one type, leave out TYPE.

    Example: raybp update market.raybp --edges paid=tuesday.csv --priors user=scores.csv
    """
    model = raybp.StoredModel(store)

    def tables(texts: list[str] | None, flag: str) -> Any:
        files: dict[str | None, list[str]] = {}
        for name, path in map(split_type, texts or ()):
            files.setdefault(name, []).append(path)
        if None in files and len(files) > 1:
            raise InputError(f"Name the type in each {flag}, as in {flag} TYPE=FILE.")
        return files.get(None, files or None)

    given = (
        tables(edges, "--edges"),
        tables(priors, "--priors"),
        _couplings(model, _named(coupling, "--coupling")),
    )
    with open_cluster(BuildOptions(None, workers, address, resources)) as cluster:
        _report("Updated", model.update(*given, encoding=encoding, cluster=cluster), "new ")


def _couplings(model: Any, named: dict[str | None, str]) -> Any:
    """Return couplings by type, and within a type that has `by`, by value."""
    kinds = {kind.name: kind for kind in model.manifest.schema.edges} if model.manifest.schema else {}
    found: dict[str, Any] = {}
    for name, table in named.items():
        if name is None:
            return table
        kind = next((each for each in kinds if name.startswith(f"{each}:") and kinds[each].has_by), None)
        if kind is None and len(kinds) == 1 and all(each.has_by for each in kinds.values()):
            kind = next(iter(kinds))
        if kind is None:
            found[name] = table
        else:
            found.setdefault(kind, {})[name.removeprefix(f"{kind}:")] = table
    return found or None


def print_couplings(fit: Any, out: Output) -> None:
    """Write what `raybp fit` found for a graph: a row for each entry of each coupling, or JSON with the scores."""
    schema = fit.model.manifest.schema
    if out.format == "json":
        found = {
            name: getattr(fit, name)
            for name in ("couplings", "default_priors", "held_out", "log_likelihoods", "converged", "note")
        }
        return out.write_json(_as_json(found))
    rows = []
    for coupling in schema.couplings:
        kind = schema.edges[coupling.edge_type]
        ends = (
            schema.nodes[end].states or range(schema.nodes[end].count) for end in (kind.source, kind.target)
        )
        entries = zip(itertools.product(*ends), itertools.chain(*coupling.rows), strict=True)
        rows += [(kind.name, coupling.value or "", *map(str, pair), weight) for pair, weight in entries]
    out.write_rows(["type", "by", "source", "target", "coupling"], rows)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    return (
        asdict(value) if hasattr(value, "__dataclass_fields__") else getattr(value, "tolist", lambda: value)()
    )


def explain(
    result: Annotated[str, argument("A folder of marginals, made with --keep-messages."), Role.INPUT],
    variable: Annotated[str, argument("The variable to explain.", "VAR")],
    *,
    top: Annotated[
        int | None,
        option(
            "Output",
            f"Show so many rows and sum the rest. Default: {_ROWS_SHOWN}, or all in a file of data.",
            metavar="N",
        ),
    ] = None,
    format: Annotated[
        str | None, option("Output", "table, json, csv, parquet or xlsx.", metavar="NAME")
    ] = None,
    output: Annotated[
        str | None,
        output_option("A table to write, or a picture: .svg or .png.", panel="Output"),
        Role.OUTPUT,
    ] = None,
) -> None:
    """Show what pushed a variable: its prior and each neighbour's log message, strongest first.

    Example: raybp explain monday.parquet user:17
    """
    from raybp.results import Marginals
    from raybp.results.reopened import reopen

    is_picture = output is not None and not format and suffix_of(output) in (".svg", ".png")
    if output and not (format or is_picture or suffix_of(output)[1:] in FORMATS):
        raise InputError(
            f"{without_secrets(output)} must end in .svg or .png for a picture, or as a table does."
        )
    out = Output(OutputOptions(format, None if is_picture else output))
    post = reopen(result)
    if not isinstance(post, Marginals):
        raise InputError(f"{without_secrets(result)} holds an assignment. Only marginals can be explained.")
    found = post.explain(variable)
    rows = top if top is not None else _ROWS_SHOWN if out.format == "table" else len(found.sources)
    if output is not None and is_picture:
        check_writable(output)
        found.draw(output, rows=rows)
        return note(f"Wrote {without_secrets(output)}.")
    out.write(replace(found.strongest(rows), note=None if found.converged else found.note))
