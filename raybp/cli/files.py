"""The commands that write models and pictures."""

import functools
import inspect
import warnings
from dataclasses import dataclass
from typing import Annotated, Any

import raybp
from raybp.cli.console import note
from raybp.cli.inputs import open_cluster, open_engine, read_query
from raybp.cli.options import BuildOptions, Encoding, EngineOptions, ModelPath, QueryOptions, output_option
from raybp.cli.outputs import check_writable
from raybp.cli.parameters import argument, option
from raybp.cli.paths import Role, flag
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.files.paths import without_secrets
from raybp.loading import load_model

FAMILIES = ("ising", "potts", "tree", "ldpc", "power-law")
SIZE_HELP = "A grid's side; otherwise the number of variables."

_family = functools.partial(option, "Generated model")


@dataclass
class FamilyOptions:
    """The parameters of a generated model."""

    states: Annotated[int | None, _family("States per variable (potts, tree, power-law).")] = None
    coupling: Annotated[float | None, _family("One coupling J on every edge (grids). Default: random.")] = (
        None
    )
    field: Annotated[float | None, _family("One field H on every site (grids). Default: random.")] = None
    spread: Annotated[
        float | None, _family("Random couplings are uniform within plus or minus this. Default: 1.")
    ] = None
    field_spread: Annotated[float | None, _family("The same for fields. Default: --spread.")] = None
    torus: Annotated[bool, _family("Join a grid's opposite edges.", "--torus")] = False
    flip: Annotated[
        float | None, _family("The channel's chance of flipping a bit (ldpc). Default: 0.07.")
    ] = None
    degree: Annotated[float | None, _family("The mean degree (power-law). Default: 4.")] = None
    exponent: Annotated[float | None, _family("Of the degree distribution (power-law). Default: 2.5.")] = None

    def given(self) -> dict[str, Any]:
        """Return the options that the user gave."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


def convert(
    model: ModelPath,
    target: Annotated[
        str,
        argument(
            "The file to write: .bif, .xmlbif, .uai or .fg, and .gz to compress; or a NAME.raybp store."
        ),
        Role.OUTPUT,
    ],
    *,
    source_format: Annotated[
        str | None,
        option(None, "The model's format, if its suffix does not say.", "--from", metavar="NAME"),
    ] = None,
    target_format: Annotated[
        str | None,
        option(None, "The format to write, if its suffix does not say.", "--to", metavar="NAME"),
    ] = None,
    parts: Annotated[
        int | None, option(None, "Cut a store into this many parts. Default: by its size.")
    ] = None,
    encoding: Encoding = None,
) -> None:
    """Write a model in another format."""
    net = load_model(model, source_format, encoding=encoding)
    raybp.save(net, target, target_format, parts=parts)
    _note_written(target, net)


def _note_written(path: str, net: Any) -> None:
    note(f"Wrote {without_secrets(path)}: {net.variable_count:,} variables, {net.factor_count:,} factors.")


def draw(
    model: ModelPath,
    *,
    output: Annotated[str, output_option("The picture to write: .svg, .pdf or .png.", "FILE"), Role.OUTPUT],
    view: Annotated[str, option(None, "network, factor-graph or junction-tree.", metavar="NAME")] = "network",
    posteriors: Annotated[bool, option(None, "Draw each variable's posterior as bars.")] = True,
    query: QueryOptions,
    settings: EngineOptions,
) -> None:
    """Draw the network, its factor graph or its junction tree, with posteriors, evidence and interventions."""
    check_writable(output)
    net = load_model(model, encoding=query.encoding)
    given = read_query(net, query)
    with open_engine(net, settings) as engine, warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", raybp.ApproximationWarning)
        engine.draw(output, view=view, posteriors=posteriors, **given)
    for text in dict.fromkeys(str(each.message) for each in notes):
        note(text)
    note(f"Wrote {without_secrets(output)}.")


def generate(
    family: Annotated[str, argument(", ".join(FAMILIES) + ".")],
    *,
    size: Annotated[int, option(None, SIZE_HELP)],
    output: Annotated[
        str,
        output_option("The model to write: .uai, .fg, or NAME.raybp for a store of any size."),
        Role.OUTPUT,
    ],
    shape: FamilyOptions,
    seed: Annotated[int, option(None, "Seed of every random choice.")] = 0,
    build: BuildOptions,
) -> None:
    """Write a benchmark model: an Ising or Potts grid, a random tree, an LDPC code or a power-law graph."""
    from raybp.formats.registry import is_store

    given = shape.given() | {"size": size, "seed": seed}
    generator = generator_of(family, given)
    if is_store(output):
        with open_cluster(build) as cluster:
            net = raybp.generate.to_store(family, output, parts=build.parts, cluster=cluster, **given)
    elif build != BuildOptions():
        raise InputError("--parts, --workers and --address apply only to a NAME.raybp store.")
    else:
        net = generator(**given)
        raybp.save(net, output)
    _note_written(output, net)


def generator_of(family: str, given: dict[str, Any]) -> Any:
    """Return the function that makes a family's models, after checking that it takes these parameters."""
    if family not in FAMILIES:
        raise UnknownNameError(f"There is no family of models {family!r}. {suggest(family, FAMILIES)}")
    generator = getattr(raybp.generate, family.replace("-", "_"))
    for name in sorted(given.keys() - inspect.signature(generator).parameters.keys()):
        raise InputError(f"{flag(name)} does not apply to {family}.")
    return generator
