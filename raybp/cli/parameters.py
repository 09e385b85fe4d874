"""Turns a function with annotated parameters into a click command. typer does the same, at 0.1 s a start."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import click

from raybp.cli.paths import Role, check_paths, flag


class Described(NamedTuple):
    """What an annotation says of a parameter. An argument has no names."""

    heading: str
    text: str
    names: tuple[str, ...] | None
    settings: dict[str, Any]


def argument(text: str, metavar: str | None = None) -> Described:
    return Described("Arguments", text, None, {"metavar": metavar})


def option(heading: str | None, text: str, *names: str, **settings: Any) -> Described:
    """names: by default, that of the parameter, and for a flag also its opposite."""
    return Described(heading or "Options", text, names, settings)


class Command(click.Command):
    """The fields of each dataclass parameter are options too. Paths are checked before the function is called."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        self._function, self._groups, parameters = function, {}, list[inspect.Parameter]()
        for each in inspect.signature(function).parameters.values():
            if isinstance(each.annotation, type) and dataclasses.is_dataclass(each.annotation):
                self._groups[each.name] = each.annotation
                parameters += inspect.signature(each.annotation).parameters.values()
            else:
                parameters.append(each)
        self._described = {each.name: each.annotation.__metadata__[0] for each in parameters}
        # The role of each parameter that has one, and what messages call that parameter.
        self.roles = {
            each.name: (
                mark,
                each.name.upper() if self._described[each.name].names is None else flag(each.name),
            )
            for each in parameters
            for mark in each.annotation.__metadata__
            if isinstance(mark, Role)
        }
        params = [_click_parameter(each, self._described[each.name]) for each in parameters]
        super().__init__(name, callback=self._run, params=params, help=function.__doc__)

    def _run(self, **given: Any) -> None:
        given = {
            name: list(each) or None if isinstance(each, tuple) else each for name, each in given.items()
        }
        check_paths(self.roles, given)
        for name, group in self._groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        self._function(**given)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = []
        for each in self.get_params(ctx):
            described = self._described.get(each.name or "") or option(None, "")
            record = (
                (each.make_metavar(ctx), described.text)
                if described.names is None
                else each.get_help_record(ctx)
            )
            rows.append((described.heading, record))
        write_sections(formatter, rows)

    def format_arguments(self, *_: Any) -> None:
        """`format_options` lists them."""


def write_sections(formatter: click.HelpFormatter, rows: Iterable[tuple[str, Any]]) -> None:
    """Write rows of help under their headings."""
    sections: dict[str, list[Any]] = {}
    for heading, row in rows:
        sections.setdefault(heading, []).append(row)
    for heading, own in sections.items():
        with formatter.section(heading):
            formatter.write_dl(own)


def _click_parameter(parameter: inspect.Parameter, described: Described) -> click.Parameter:
    kind = parameter.annotation.__origin__
    kind = typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
    many, required = typing.get_origin(kind) is list, parameter.default is parameter.empty
    settings = {"type": str if many else kind, "required": required, **described.settings}
    settings |= {} if required or parameter.default is None else {"default": parameter.default}
    if described.names is None:
        return click.Argument([parameter.name], nargs=-1 if many else 1, **settings)
    name = flag(parameter.name)
    names = described.names or (f"{name}/--no-{name[2:]}" if kind is bool else name,)
    settings |= {"is_flag": True} if kind is bool else {"multiple": many}
    return click.Option(
        [*names, parameter.name], help=described.text, show_default=True, show_envvar=True, **settings
    )
