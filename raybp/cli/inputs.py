"""From command-line text to a model, a query and an engine. All input is checked before Ray starts."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import raybp
from raybp.cli.console import note, progress_line
from raybp.cli.options import BuildOptions, EngineOptions, QueryOptions
from raybp.errors import InputError, UnknownNameError
from raybp.limits import current_limits, limited

if TYPE_CHECKING:
    from raybp.engine import Engine
    from raybp.model import Model
    from raybp.request.source import Source


_STARTED = time.monotonic()


def _split(text: str, flag: str, example: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{flag} takes VAR={example}, not {text!r}.")
    return name, value


def _assigned(source: "Source", text: str, flag: str) -> dict[str, str]:
    """Return VAR=STATE as a dict. Spaces around either are dropped, unless they are part of its name."""
    name, label = _split(text, flag, "STATE")
    if name != name.strip() or label != label.strip():
        with suppress(UnknownNameError):
            _, model, row = source.find(name)
            return {name: label if label in model.states(int(row)) else label.strip()}
    return {name.strip(): label.strip()}


def read_query(model: "Model", options: QueryOptions, variables: Sequence[str] = ()) -> dict[str, Any]:
    """Check the conditions and the variables, and return the keywords of a query."""
    from raybp.request.resolve import AllOf, resolve
    from raybp.solver import source_of

    source, likelihood = source_of(model), {}
    for text in options.likelihood or ():
        name, weights = _split(text, "--likelihood", "0.9,0.2")
        if name in likelihood:
            raise InputError(f"--likelihood names {name} twice. Multiply its weights into one list.")
        try:
            likelihood[name] = [float(weight) for weight in weights.split(",")]
        except ValueError:
            raise InputError(
                f"--likelihood takes numbers between commas, as in {name}=0.9,0.2, not {weights!r}."
            ) from None
    evidence: list[Any] = [_assigned(source, text, "--evidence") for text in options.evidence or ()]
    do = [_assigned(source, text, "--do") for text in options.do or ()]
    source.find(variables)
    observed = AllOf([options.evidence_file, *evidence])
    query = resolve(source, observed, likelihood, AllOf(do), options.encoding, options.unknown)
    if query.dropped:
        note(
            f"Entries of the evidence that were dropped, since the model lacks their variables: {query.dropped:,}."
        )
    return {"evidence": query, "encoding": options.encoding}


def read_variables(
    model: "Model", named: list[str] | None, query_file: str | None, encoding: str | None
) -> list[Any]:
    """Return the variables that are asked about, by name or in a UAI query file."""
    from raybp.formats import uai_queries

    positions = uai_queries.read_query(query_file, encoding=encoding) if query_file else []
    if positions and max(positions) >= model.variable_count:
        raise InputError(
            f"{query_file} asks about variable {max(positions)}, but the model has {model.variable_count}."
        )
    return [*(named or ()), *(model.freeze().names.variable(position) for position in positions)]


def open_cluster(options: BuildOptions) -> AbstractContextManager[Any]:
    """Return the cluster that the options ask for, or a context that yields None."""
    if options.workers is None and options.address is None and options.resources is None:
        return nullcontext()
    return raybp.Cluster(options.workers, address=options.address, resources=options.resources)


def _seconds_left(limit: float) -> float:
    """On the command line the time limit also covers loading the model and starting Ray."""
    return max(limit - (time.monotonic() - _STARTED), limit / 20)


@contextmanager
def open_engine(
    model: "Model", options: EngineOptions, trace: bool | str = False, dry: bool = False
) -> Iterator["Engine"]:
    """Yield an engine, on a cluster if one is asked for. A `dry` one only plans, and starts no Ray of its own."""
    settings = asdict(options)
    workers, address, resources, per_node = map(
        settings.pop, ("workers", "address", "resources", "actor_per_node")
    )
    settings["order"] = options.order and [name.strip() for name in options.order.split(",")]
    if options.time_limit is not None and options.time_limit > 0:
        settings["time_limit"] = _seconds_left(options.time_limit)
    with ExitStack() as stack:
        settings |= {
            "trace": trace,
            "callback": stack.enter_context(progress_line(schedules=options.schedule)),
        }
        is_apart = workers is not None or address is not None or resources is not None or per_node
        engine = raybp.Engine(model, **settings)  # Bad settings are refused before Ray starts.
        if is_apart:
            cluster: Any
            if dry and not address:
                cluster = raybp.SimulatedCluster(1 if workers is None else workers)
            else:
                left = partial(_seconds_left, options.time_limit) if options.time_limit else lambda: math.inf
                with limited(current_limits()._replace(seconds_left=left)):  # It bounds the wait for workers.
                    cluster = stack.enter_context(
                        raybp.Cluster(workers, address=address, resources=resources, device=options.device)
                    )
            settings["time_limit"] = options.time_limit and _seconds_left(options.time_limit)
            engine = raybp.Engine(model, cluster=cluster, actor_per_node=per_node, **settings)
        yield stack.enter_context(engine)
