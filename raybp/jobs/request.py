"""Reads a command as the command line itself would, to find the files that a job must carry and bring back."""

import os
import shlex
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import typer

from raybp.cli import make_app
from raybp.cli.paths import SCHEDULE_FILE, Role, check_paths, files_read, roles_of
from raybp.errors import FormatError, InputError, UnknownNameError, suggest
from raybp.files.paths import hide_secrets, is_uri, without_secrets
from raybp.jobs.archive import OUTPUTS, JobRequest, check_destination


def request_for(arguments: Sequence[Any]) -> JobRequest:
    """Return the request that runs a command as a job. A bad command is refused here, before anything is sent."""
    from raybp.formats.registry import is_store

    words = [] if isinstance(arguments, str) else [str(word) for word in arguments]
    command, given = _parsed(words)
    check_paths(command.callback, given)
    roles = {name: role for name, (role, _) in roles_of(command.callback).items()}
    shown = shlex.join(map(without_secrets, words))
    request = JobRequest([words[0]], shown, checkpoint=given.pop("checkpoint", None))
    names = {parameter.name for parameter in command.params}
    needs_no_cluster = "simulate" in given or (words[0] == "generate" and not is_store(given["output"]))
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
            elif role and files_read(role, text):
                text = _input(request, text)
            if is_option:
                request.arguments.append(f"{max(parameter.opts, key=len)}={text}")
            else:
                positional.append(text)
    request.arguments += ["--", *positional]
    return request


def _parsed(words: list[str]) -> tuple[Any, dict[str, Any]]:
    """Return the command, and the values of those of its parameters that were given."""
    group: Any = typer.main.get_command(make_app())
    commands = group.commands
    if not words:
        raise InputError("A job is a command as a list of words, as in: -- marginals alarm.bif -e BP=LOW")
    if words[0] not in commands:
        raise UnknownNameError(
            f"There is no command {without_secrets(words[0])!r} to submit. {suggest(words[0], commands)}"
        )
    try:
        context = commands[words[0]].make_context(words[0], words[1:], help_option_names=[])
    except typer.TyperException as error:
        raise InputError(reduce(hide_secrets, words, error.format_message())) from None
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name).name != "DEFAULT"
    }
    return commands[words[0]], given


def _input(request: JobRequest, text: str) -> str:
    """Add a file to the request if it is on this machine. Return its name on the cluster."""
    if is_uri(text):
        return text
    if os.path.exists(text):
        name = f"input{len(request.inputs) + 1}/{os.path.basename(os.path.abspath(text))}"
        request.inputs[name] = Path(text)
        return name
    if not os.path.isabs(text):
        raise FormatError(f"{text}: There is no such file here. For one on the head, give its absolute path.")
    request.notes.append(f"{text} is not on this machine, so the job will look for it on the head.")
    return text


def _output(request: JobRequest, option: str, text: str) -> str:
    """Have the job write into its own folder, to be fetched. Return the name there."""
    if is_uri(text):
        return text
    check_destination(Path(text))
    request.outputs[option] = Path(text)
    return f"{OUTPUTS}/{option}/{os.path.basename(os.path.abspath(text))}"
