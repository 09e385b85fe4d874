"""The commands that ask a model questions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from click.exceptions import Exit

from raybp.cli.console import BAD_INPUT, note
from raybp.cli.inputs import open_engine, read_query, read_variables
from raybp.cli.options import EngineOptions, Missing, ModelPath, OutputOptions, QueryOptions
from raybp.cli.outputs import Output
from raybp.cli.parameters import argument, option
from raybp.cli.paths import Role
from raybp.errors import InputError
from raybp.loading import load_model

Variables = Annotated[list[str] | None, argument("Variables to ask about. Default: all.", "[VAR]...")]
QueryFile = Annotated[
    str | None,
    option("Query", "A UAI query file that lists the variables to ask about.", metavar="FILE"),
    Role.INPUT,
]


@dataclass
class CaseOptions:
    """A table of cases, each of which is answered in a row of its own."""

    cases: Annotated[
        str | None,
        option(
            "Cases", "A CSV, xlsx or Parquet table with a row per case; blank means unknown.", metavar="FILE"
        ),
        Role.INPUT,
    ] = None
    likelihoods: Annotated[
        str | None,
        option(
            "Cases",
            "Soft evidence per case: a .npz file with ids, and weights of shape (cases, ids, states).",
            metavar="FILE",
        ),
        Role.INPUT,
    ] = None
    keep: Annotated[
        list[str] | None,
        option(
            "Cases",
            "Carry this column through, as for an id. If it is also asked about, it is the truth to score against.",
            metavar="COLUMN",
        ),
    ] = None
    missing: Missing = None

    def __post_init__(self) -> None:
        if not self.cases and (self.keep or self.missing):
            flag = "--keep names a column" if self.keep else "--missing names cells"
            raise InputError(f"{flag} of --cases FILE, which is missing.")

    def __bool__(self) -> bool:
        return bool(self.cases or self.likelihoods)

    def answered_by(self, stream: Callable[..., Any], variables: list[Any] | None, **given: Any) -> Any:
        """Return the chunks that one of an engine's `stream_` calls yields."""
        own = {"likelihoods": self.likelihoods or None, "keep": self.keep or (), "missing": self.missing}
        return stream(self.cases or None, variables, **own, **given)


def _open(
    model: str, query: QueryOptions, where: OutputOptions, single: bool, folder: bool = False
) -> tuple[Output, Any]:
    """Return the output and the model.

    single: one query is asked, whose answer the UAI format or a stored model's Parquet folder can hold.
    folder: Parquet is a folder for any model.
    """
    from raybp.formats.registry import is_store

    out = Output(where, uai=single, in_parts=folder or (single and is_store(model)))
    net: Any = load_model(model, encoding=query.encoding)
    return out, net.in_memory("The UAI format") if is_store(model) and out.format == "uai" else net


def marginals(
    model: ModelPath,
    variables: Variables = None,
    *,
    query: QueryOptions,
    query_file: QueryFile = None,
    table: CaseOptions,
    keep_messages: Annotated[
        bool,
        option(
            "Output",
            "Keep the messages in the --output folder, for explain and --warm-start.",
            "--keep-messages",
        ),
    ] = False,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Print each variable's posterior distribution.

    Example: raybp marginals alarm.bif TPR HR -e BP=LOW --do CO=HIGH
    """
    from raybp.formats.uai_queries import marginals_text

    out, net = _open(model, query, where, single=not table, folder=keep_messages)
    if keep_messages and (table or not out.folder):
        raise InputError("--keep-messages needs --output NAME.parquet, and one query, not --cases.")
    wanted = read_variables(net, variables, query_file, query.encoding)
    given = read_query(net, query, wanted)
    with open_engine(net, settings, out.trace) as engine:
        if table:
            return out.write_cases(table.answered_by(engine.stream_marginals, wanted or None, **given))
        post = engine.marginals(wanted or None, output=out.folder, keep_messages=keep_messages, **given)
    uai = marginals_text([list(each.values()) for each in post.values()]) if out.format == "uai" else ""
    out.write(post, uai=uai)


def most_probable(
    model: ModelPath,
    variables: Annotated[
        list[str] | None, argument("Maximise over these only, summing the others out.", "[VAR]...")
    ] = None,
    *,
    query: QueryOptions,
    query_file: QueryFile = None,
    best: Annotated[
        int | None, option("Query", "List this many assignments, best first.", "--best", "-k", metavar="K")
    ] = None,
    probability: Annotated[
        bool, option("Query", "Also find log Z, to give the assignment's probability.", "--probability")
    ] = False,
    table: CaseOptions,
    fill: Annotated[
        bool, option("Cases", "Write the table itself, with its blanks filled in.", "--fill")
    ] = False,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Print the most probable assignment: of all variables, or of those named (marginal MAP).

    Example: raybp map alarm.bif -e BP=LOW --probability
    """
    from raybp.formats.uai_queries import assignment_text, marginal_map_text

    if table and (best is not None or probability):
        raise InputError("--best and --probability are for one query, not for --cases.")
    if fill and not table.cases:
        raise InputError("--fill fills the blanks of --cases FILE, which is missing.")
    out, net = _open(model, query, where, single=best is None and not table)
    wanted = read_variables(net, variables, query_file, query.encoding)
    if wanted and best is not None:
        raise InputError("--best lists assignments of all variables, so name none.")
    given = read_query(net, query, wanted)
    with open_engine(net, settings, out.trace) as engine:
        if table:
            chunks = table.answered_by(engine.stream_most_probable, wanted or None, fill=fill, **given)
            return out.write_cases(chunks)
        found = (
            [engine.most_probable(wanted or None, output=out.folder, **given)]
            if best is None
            else engine.k_best(best, **given)
        )
        found = [each.with_probability() for each in found] if probability else found
        extras = [{"log_probability": each.log_probability} if probability else {} for each in found]
    first = found[0]
    if best is None:
        footer = f", probability = {first.probability:.6g}" if probability else ""
        uai = ""
        if out.format == "uai":
            ids = [net.id_of(name) for name in wanted]
            uai = marginal_map_text(ids, first.chosen[ids]) if ids else assignment_text(first.chosen)
        return out.write(first, footer, uai, **extras[0])
    if out.format == "json":
        listed = [
            {key: each.to_dict()[key] for key in ("assignment", "log_score")} | extra
            for each, extra in zip(found, extras, strict=True)
        ]
        out.write_json(first.to_dict() | {"assignments": listed})
    else:
        rows = (
            [each.log_score, *extra.values(), *each.assignment.values()]
            for each, extra in zip(found, extras, strict=True)
        )
        out.write_rows(["log_score", *extras[0], *first.assignment], rows)
    out.finish(first)


def log_z(
    model: ModelPath,
    *,
    query: QueryOptions,
    table: CaseOptions,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Print the natural log of Z, which in a belief network is log P(evidence). The UAI format holds log10."""
    from raybp.formats.uai_queries import log_z_text

    out, net = Output(where, uai=not table), load_model(model, encoding=query.encoding)
    given = read_query(net, query)
    with open_engine(net, settings, out.trace) as engine:
        if table:
            return out.write_cases(table.answered_by(engine.stream_marginals, [], **given))
        result = engine.log_z(**given)
    out.write(result, uai=log_z_text(result.value))


def joint(
    model: ModelPath,
    variables: Annotated[list[str], argument("The table's axes, in order.", "VAR...")],
    *,
    query: QueryOptions,
    table: CaseOptions,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Print the joint posterior of any variables."""
    out, net = Output(where), load_model(model, encoding=query.encoding)
    given = read_query(net, query, variables)
    with open_engine(net, settings, out.trace) as engine:
        if table:
            return out.write_cases(table.answered_by(engine.stream_joint, variables, **given))
        result = engine.joint(variables, **given)
    out.write(result)


def effect(
    model: ModelPath,
    treatment: Annotated[str, argument("The variable that is seen or set.")],
    outcome: Annotated[str, argument("The variable that responds.")],
    *,
    query: QueryOptions,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Set P(outcome | treatment) beside P(outcome | do(treatment)), for each state of the treatment."""
    out, net = Output(where), load_model(model, encoding=query.encoding)
    given = read_query(net, query, [treatment, outcome])
    with open_engine(net, settings, out.trace) as engine:
        result = engine.effect(treatment, outcome, **given)
    out.write(result)


def counterfactual(
    model: ModelPath,
    variables: Variables = None,
    *,
    query: QueryOptions,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Print what would have been under --do, in the very case that the evidence describes.

    Example: raybp counterfactual trial.bif Recovery -e Drug=no -e Recovery=slow --do Drug=yes
    """
    out, net = Output(where), load_model(model, encoding=query.encoding)
    given = read_query(net, replace(query, do=None), variables or ())
    given["do"] = read_query(net, QueryOptions(do=query.do))["evidence"].by_name(net.freeze())["do"]
    with open_engine(net, settings, out.trace) as engine:
        result = engine.counterfactual(variables or None, **given)
    out.write(result)


def sample(
    model: ModelPath,
    *,
    count: Annotated[int, option("Query", "How many to draw.", "--count", "-n")] = 10,
    query: QueryOptions,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Draw exact samples from the posterior, a row each. They differ from run to run, unless --seed is given."""
    out, net = Output(where), load_model(model, encoding=query.encoding)
    given = read_query(net, query)
    with open_engine(net, settings, out.trace) as engine:
        samples = engine.sample(count, **given)
    out.write(samples)


def plan(
    model: ModelPath,
    variables: Variables = None,
    *,
    task: Annotated[str, option("Query", "marginals, map, logz or joint.", metavar="NAME")] = "marginals",
    query: QueryOptions,
    settings: EngineOptions,
    where: OutputOptions,
) -> None:
    """Print the method, width, memory and work of a query, without running it."""
    out, net = Output(where), load_model(model, encoding=query.encoding)
    given = read_query(net, query, variables or ())
    with open_engine(net, settings, dry=True) as engine:
        found = engine.plan(variables or None, task=task, **given)
    if out.format == "json":
        out.write_json(found.to_dict())
    elif out.format == "table":
        with out.stream() as stream:
            print(found, file=stream)
    else:
        out.write_rows(list(found.to_dict()), [list(found.to_dict().values())])
    if not found.fits:
        note("Error: This query would be refused.")
        raise Exit(BAD_INPUT)
