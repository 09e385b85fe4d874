"""Reads a command as the command line itself would, to find the files that a job must carry and bring back."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import click

from raybp.cli import make_app
from raybp.cli.paths import SCHEDULE_FILE, Role, check_paths, files_read
from raybp.errors import FormatError, InputError, UnknownNameError, suggest
from raybp.files.paths import AnyPath, hide_secrets, is_uri, without_secrets
from raybp.jobs.archive import HEAD_FILES, OUTPUTS, JobRequest, check_destination
from raybp.jobs.scripts import script_request

ON_HEAD = "head:"  # Before the name of a file that stays on the cluster's head, from one job to the next.


def request_for(arguments: Sequence[Any], include: Sequence[AnyPath] = ()) -> JobRequest:
    """Return the request that runs a command as a job. A bad command is refused here, before anything is sent."""
    from raybp.formats.registry import is_store

    words = [] if isinstance(arguments, str) else [str(word) for word in arguments]
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        return script_request(words, include)
    if include:
        raise InputError("--include is for a script. A command's files are sent without it.")
    command, given = _parsed(words)
    check_paths(command.roles, given)
    roles = {name: role for name, (role, _) in command.roles.items()}
    shown = shlex.join(map(without_secrets, words))
    request = JobRequest([words[0]], shown, checkpoint=given.pop("checkpoint", None))
    names = {parameter.name for parameter in command.params}
    needs_no_cluster = ("simulate" in given and given.get("calibrate") != "actors") or (
        words[0] == "generate" and not is_store(given["output"])
    )
    request.joins_cluster = "address" in names and "address" not in given and not needs_no_cluster
    positional = []
    for parameter in (each for each in command.params if each.name in given):
        value, is_option = given[parameter.name], parameter.param_type_name == "option"
        if isinstance(value, bool):
            request.arguments.append((parameter.opts if value else parameter.secondary_opts)[0])
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            role, text = roles.get(parameter.name), str(each)
            if role in (Role.OUTPUT, Role.REPORT):
                text = _output(request, parameter.name if is_option else "output", text)
            elif role is Role.SCHEDULES:
                text = SCHEDULE_FILE.sub(lambda file: _input(request, file[0]), text)
            elif role is Role.STUDY:
                text = _input(request, text)
            elif role is Role.UPDATED:
                text = _updated(request, text)
            elif role is Role.SPEC and os.path.isfile(text):
                text = _spec(request, text)
            elif role and (files := files_read(role, text)):
                text = text.removesuffix(files[0]) + _input(request, files[0])
            if is_option:
                request.arguments.append(f"{max(parameter.opts, key=len)}={text}")
            else:
                positional.append(text)
    request.arguments += ["--", *positional]
    return request


def _parsed(words: list[str]) -> tuple[Any, dict[str, Any]]:
    """Return the command, and the values of those of its parameters that were given."""
    app = make_app()
    commands = app.list_commands(root := click.Context(app))
    if not words:
        raise InputError("A job is a command as a list of words, as in: -- marginals alarm.bif -e BP=LOW")
    if words[0] not in commands:
        advice = (
            "For a script, write: -- python SCRIPT"
            if ".py" in words[0]
            else suggest(words[0], [*commands, "python"])
        )
        raise UnknownNameError(f"There is no command {without_secrets(words[0])!r} to submit. {advice}")
    command = app.get_command(root, words[0])
    try:
        context = command.make_context(words[0], words[1:], help_option_names=[])
    except click.UsageError as error:
        raise InputError(reduce(hide_secrets, words, error.format_message())) from None
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name).name != "DEFAULT"
    }
    return command, given


def _on_cluster(request: JobRequest, text: str) -> str | None:
    """Return the job's name for a file that neither comes from this machine nor goes to it."""
    if not text.startswith(ON_HEAD):
        return text if is_uri(text) else None
    name = text.removeprefix(ON_HEAD)
    if not name.strip("/."):
        raise InputError(f"{text} needs the name of a file, as in {ON_HEAD}market.raybp.")
    request.uses_head_files |= not os.path.isabs(name)
    return os.path.join(HEAD_FILES, name)


def _updated(request: JobRequest, text: str) -> str:
    if stays := _on_cluster(request, text):
        return stays
    raise InputError(
        f"A job would update only its copy of {text}. Keep the store on the cluster, as {ON_HEAD}NAME.raybp "
        "or at a URI."
    )


def _spec(request: JobRequest, path: str) -> str:
    """Send a graph's spec with its tables, under the names that they will have there."""
    from raybp.store.edges.spec import load_spec, with_paths

    spec = load_spec(path, as_is=ON_HEAD)
    request.written[name := f"spec{len(request.written) + 1}.json"] = json.dumps(
        with_paths(spec, lambda table: _input(request, table)), default=str
    )
    return name


def _input(request: JobRequest, text: str) -> str:
    """Add a file to the request if it is on this machine. Return its name on the cluster."""
    if stays := _on_cluster(request, text):
        return stays
    if os.path.exists(text):
        name = f"input{len(request.inputs) + 1}/{os.path.basename(os.path.abspath(text))}"
        request.inputs[name] = Path(text)
        return name
    if not os.path.isabs(text):
        raise FormatError(
            f"{text}: There is no such file here. For one on the head, write {ON_HEAD}{text}, or its absolute path."
        )
    request.notes.append(f"{text} is not on this machine, so the job will look for it on the head.")
    return text


def _output(request: JobRequest, option: str, text: str) -> str:
    """Have the job write into its own folder, to be fetched. Return the name there."""
    if stays := _on_cluster(request, text):
        return stays
    check_destination(Path(text))
    request.outputs[option] = Path(text)
    return f"{OUTPUTS}/{option}/{os.path.basename(os.path.abspath(text))}"
