"""The commands that compare schedules, and draw the comparison."""

import functools
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from click.exceptions import Exit

import raybp
from raybp.cli.console import FAILED, SOME_CASES_FAILED, note
from raybp.cli.files import FAMILIES, SIZE_HELP, FamilyOptions, generator_of
from raybp.cli.inputs import read_query
from raybp.cli.options import QueryOptions, output_option
from raybp.cli.parameters import argument, option
from raybp.cli.paths import Role, flag
from raybp.errors import InputError
from raybp.files.paths import without_secrets
from raybp.loading import load_model

if TYPE_CHECKING:
    from raybp.study import Study, StudyRun

_SECONDS_BETWEEN_NOTES = 5.0

_compare = functools.partial(option, "What to compare")
_each = functools.partial(option, "Each run")
_network = functools.partial(option, "Simulated network")


@dataclass
class RunOptions:
    """The options that each run is given. They are keywords of Study."""

    task: Annotated[str, _each("marginals (sum-product) or map (max-sum).", metavar="NAME")] = "marginals"
    tolerance: Annotated[float, _each("Largest move that counts as converged.")] = 1e-6
    max_rounds: Annotated[int, _each("Most rounds.")] = 1000
    time_limit: Annotated[
        float | None, _each("Seconds allowed; virtual if simulated.", metavar="SECONDS")
    ] = None
    exact: Annotated[bool, _each("Measure the true error, if an exact answer is cheap.")] = True
    traced: Annotated[
        int | None, _each("Trace only so many seeds, which is quicker. Default: all.", metavar="SEEDS")
    ] = None
    threads: Annotated[int | None, _each("Threads per process. Default: its share of the cores.")] = None


@dataclass
class NetworkOptions:
    """The delays and speeds of a simulated network."""

    latency: Annotated[float | None, _network("Of an envelope. Default: 0.0005.", metavar="SECONDS")] = None
    jitter: Annotated[
        float | None, _network("Mean extra delay, as a share of the latency. Default: 0.2.")
    ] = None
    reordering: Annotated[float | None, _network("Share of envelopes held up to ten times longer.")] = None
    straggler: Annotated[
        list[str] | None, _network("Slow a shard so many times. Repeat for more.", metavar="SHARD=TIMES")
    ] = None
    bandwidth: Annotated[float | None, _network("Bytes a second on each link. Default: 1e9.")] = None
    update_time: Annotated[
        float | None, _network("Charge every update this. Default: by its schedule.", metavar="SECONDS")
    ] = None
    envelope_time: Annotated[
        float | None, _network("To send or take in an envelope. Default: 0.0001.", metavar="SECONDS")
    ] = None
    command_time: Annotated[
        float | None,
        _network("From the driver to the shards and back. Default: twice the latency.", metavar="SECONDS"),
    ] = None


def _swept_option(annotation: Any) -> Any:
    """Return the option of a generated model as one that takes several values."""
    kind, declared = get_args(annotation)
    return (
        annotation
        if kind is bool
        else Annotated[list[str] | None, declared._replace(settings={"metavar": "X,..."})]
    )


_FAMILY_OPTIONS = {
    "size": Annotated[int | None, option("Generated model", SIZE_HELP)]
} | FamilyOptions.__annotations__
SweptFamilyOptions: Any = make_dataclass(
    "SweptFamilyOptions",
    [
        (name, _swept_option(each), getattr(FamilyOptions, name, None))
        for name, each in _FAMILY_OPTIONS.items()
    ],
)


def study(
    model: Annotated[
        str, argument(f"A model file; or, with --size, {', '.join(FAMILIES)}.", "MODEL"), Role.INPUT_OR_VALUE
    ],
    *,
    output: Annotated[
        str, output_option("Where to write runs.csv, rounds.csv and report.html.", "FOLDER"), Role.REPORT
    ],
    schedules: Annotated[
        list[str] | None,
        _compare(
            "Ours by name, adaptive, all (of ours, the default), or yours as module:Class or file.py:Class.",
            "--schedules",
            "--schedule",
            metavar="NAME,...",
        ),
        Role.SCHEDULES,
    ] = None,
    parameter: Annotated[
        list[str] | None,
        _compare(
            "Values for each plug-in whose constructor takes NAME. Repeat for more.", metavar="NAME=1,2,..."
        ),
    ] = None,
    damping: Annotated[
        list[str] | None, _compare("Weights of the old message. Default: 0.", metavar="0,0.5,...")
    ] = None,
    shards: Annotated[
        list[str] | None,
        _compare(
            "One runs in this process, and more on Ray actors. Default: 1.",
            "--shards",
            "--workers",
            metavar="1,2,...",
        ),
    ] = None,
    seeds: Annotated[int, _compare("Runs of each setting. A seed also draws a generated model.")] = 3,
    seed: Annotated[int, _compare("The first seed.")] = 0,
    each_run: RunOptions,
    address: Annotated[
        str | None, _each("Put actors on the Ray cluster with this head.", metavar="HOST:PORT")
    ] = None,
    figures: Annotated[
        str | None,
        option("Output", "Also save every chart in FOLDER/figures, as pdf, svg or png.", metavar="FORMAT"),
    ] = None,
    shape: SweptFamilyOptions,
    simulate: Annotated[bool, _network("Run every shard here, in virtual time.", "--simulate")] = False,
    calibrate: Annotated[
        str | None,
        _network(
            "Measure what each schedule costs: in this process, or on two actors, whose delays are then used too.",
            metavar="process|actors",
        ),
    ] = None,
    network: NetworkOptions,
    query: QueryOptions,
) -> None:
    """Race schedules against each other, and write CSV tables and an HTML report.

    Example: raybp study ising --size 30 --schedules synchronous,residual --damping 0,0.5 -o results
    """
    from raybp.quantities import check_count
    from raybp.study import comparison

    if figures not in (None, "pdf", "svg", "png"):
        raise InputError(f"--figures takes pdf, svg or png, not {figures!r}.")
    check_count("--seeds", seeds, 1, comparison.MAX_RUNS)
    counts = _numbers("--shards", shards, int) or [1]
    if calibrate not in (None, "process", "actors"):
        raise InputError(f"--calibrate takes process or actors, not {calibrate!r}.")
    if calibrate and not simulate:
        raise InputError("--calibrate is for a simulated network, so it needs --simulate.")
    if address is not None and calibrate != "actors" and (simulate or max(counts) == 1):
        raise InputError("--address is for real actors: it needs --shards above 1, and no --simulate.")
    cluster = _simulated_cluster(network, simulate, max(counts))
    source, sweep, title = _model(model, shape, query.encoding)
    conditions = {}
    if query != QueryOptions(encoding=query.encoding):
        first = (
            source(seed, **{name: each[0] for name, each in sweep.items()}) if callable(source) else source
        )
        conditions = read_query(first, query)["evidence"].by_name(first.freeze())
    plan = comparison.Study(
        source,
        _split(schedules) or "all",
        sweep=sweep,
        parameters=_named_values("--parameter", parameter),
        damping=_numbers("--damping", damping, float) or 0.0,
        shards=counts,
        seeds=range(seed, seed + seeds),
        cluster=cluster,
        calibrate=bool(calibrate),
        title=title,
        **vars(each_run),
        **conditions,
    )
    if not os.access(comparison.make_folder(output), os.W_OK):
        raise InputError(f"The folder {output} cannot be written to.")
    try:
        with ExitStack() as stack:
            if calibrate == "actors":
                plan.calibrate = stack.enter_context(raybp.Cluster(2, address=address))
                plan.cluster = _measured(cluster, network, plan.calibrate)
            elif address is not None:
                plan.cluster = stack.enter_context(raybp.Cluster(max(counts), address=address))
            plan.run(_progress(plan))
    finally:
        if plan.runs:  # Also after Ctrl-C or an error, so that no finished run is lost.
            note(f"Wrote {len(plan.runs):,} of {len(plan):,} runs to {output}. Open {plan.save(output)}")
    if figures:
        folder = Path(output, "figures")
        note(f"Wrote {len(plan.save_figures(folder, figures))} charts to {folder}.")
    _conclude(plan)


def chart(
    folder: Annotated[str, argument("The folder that raybp study wrote.", "FOLDER"), Role.STUDY],
    name: Annotated[str | None, argument("The chart. Without one, list those there are.", "CHART")] = None,
    *,
    output: Annotated[
        str | None, output_option("The picture to write: .pdf, .svg or .png.", "FILE"), Role.OUTPUT
    ] = None,
    only: Annotated[
        list[str] | None,
        option(
            None,
            "Keep these schedules, shards, dampings or swept values. Repeat for more.",
            metavar="NAME=A,B,...",
        ),
    ] = None,
    colour: Annotated[
        list[str] | None,
        option(None, "Give a schedule another colour. Repeat for more.", metavar="SCHEDULE=COLOUR"),
    ] = None,
    bands: Annotated[
        bool | None,
        option(
            None,
            "Shade the spread over seeds. Default: for up to five schedules.",
            "--bands/--no-bands",
            default=None,
        ),
    ] = None,
) -> None:
    """Draw one chart of a saved study, for a paper.

    Example: raybp chart results converged-by-updates --only size=20 -o figure.pdf
    """
    from raybp.study import load

    if (name is None) != (output is None):
        raise InputError("Name a chart and give --output, or do neither to list the charts.")
    results = load(folder)
    if name is None:
        print(*results.charts(), sep="\n")
        return
    colours = {schedule: shade for schedule, _, shade in (text.rpartition("=") for text in colour or ())}
    results.figure(name, output, bands=bands, colours=colours, **_named_values("--only", only))
    note(f"Wrote {without_secrets(output or '')}.")


def _named_values(option_name: str, texts: list[str] | None) -> dict[str, list[Any]]:
    from raybp.study.records import value_of

    found: dict[str, list[Any]] = {}
    for text in texts or ():
        name, _, values = text.partition("=")
        parts = [part.strip() for part in re.split(r",(?![^(]*\))", values)]  # A label may hold commas.
        if not name.strip() or not all(parts):
            raise InputError(f"{option_name} takes NAME=VALUES, as in bound=0,2,8, not {text!r}.")
        name = {"schedule": "schedules"}.get(name.strip(), name.strip().replace("-", "_"))
        found.setdefault(name, []).extend(parts if name == "schedules" else map(value_of, parts))
    return found


def _split(texts: list[str] | None) -> list[str]:
    return [part.strip() for text in texts or () for part in text.split(",")]


def _numbers(name: str, texts: list[str] | None, kind: type) -> list[Any]:
    try:
        return [kind(part) for part in _split(texts)]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{name} takes {wanted} between commas, not {','.join(texts or ())!r}.") from None


def _model(model: str, shape: Any, encoding: str | None) -> tuple[Any, dict[str, list[Any]], str]:
    """Return a model or a function from a seed to one, the values that are swept, and a title."""
    given = {
        name: [True]
        if texts is True
        else _numbers(flag(name), texts, get_args(get_args(_FAMILY_OPTIONS[name])[0])[0])
        for name, texts in vars(shape).items()
        if texts
    }
    if "size" in given and (model in FAMILIES or not Path(model).exists()):
        details = "".join(
            f", {name.replace('_', ' ')}"
            + f" {'/'.join(f'{value:g}' for value in values)}" * (values[0] is not True)
            for name, values in given.items()
        )
        generator = generator_of(model, given)
        fixed = {name: values[0] for name, values in given.items() if len(values) == 1}
        sweep = {name: values for name, values in given.items() if name not in fixed}
        return lambda seed, **swept: generator(seed=seed, **fixed, **swept), sweep, model + details
    if model in FAMILIES and not Path(model).is_file():
        raise InputError(f"To generate {model} models, add --size.")
    for name in given:
        raise InputError(f"{flag(name)} is for a generated model ({', '.join(FAMILIES)}), not for a file.")
    return load_model(model, encoding=encoding), {}, Path(without_secrets(model)).name


def _simulated_cluster(network: NetworkOptions, simulate: bool, shards: int) -> Any:
    given = {name: value for name, value in vars(network).items() if value is not None and value != []}
    if not simulate:
        for name in given:
            raise InputError(f"{flag(name)} describes a simulated network, so it needs --simulate.")
        return None
    stragglers = {}
    for text in _split(given.pop("straggler", None)):
        shard, _, slowdown = text.partition("=")
        try:
            stragglers[int(shard)] = float(slowdown)
        except ValueError:
            raise InputError(f"--straggler takes SHARD=TIMES, as in 0=5, not {text!r}.") from None
    return raybp.SimulatedCluster(max(shards, 1), stragglers=stragglers, **given)


def _measured(simulated: Any, network: NetworkOptions, cluster: Any) -> Any:
    """Return the simulated network with the delays of real actors, except those that options give."""
    real = raybp.study.measure_network(cluster)
    names = "latency", "jitter", "bandwidth", "envelope_time", "command_time"
    return replace(
        simulated, **{name: getattr(real, name) for name in names if getattr(network, name) is None}
    )


def _progress(plan: "Study") -> Callable[["StudyRun"], None]:
    due = time.monotonic() + _SECONDS_BETWEEN_NOTES

    def show(run: "StudyRun") -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_NOTES
            note(f"{len(plan.runs):,} of {len(plan):,} runs. {run.setting}, seed {run.seed}: {run.outcome}.")

    return show


def _conclude(plan: "Study") -> None:
    print(plan.summary())
    failures = [run.failure for run in plan.runs if run.failure]
    for cause in list(dict.fromkeys(failures))[:10]:
        note(f"Failed: {cause}")
    if failures:
        raise Exit(FAILED if len(failures) == len(plan) else SOME_CASES_FAILED)
