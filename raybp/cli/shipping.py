"""Reads a command as the command line itself would, to find the files that a job must carry and bring back."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from raybp.cluster.parcel import OUTPUTS, Request, check_destination
from raybp.errors import FormatError, InputError, UnknownNameError, suggest
from raybp.files.paths import is_uri, without_secrets
from raybp.formats.registry import is_store

_INPUTS = ("model", "cases", "evidence_file", "query_file", "edges", "priors")
_SCHEDULE_FILE = re.compile(r"[^,]+?\.py(?=:|,|$)")


def request_for(arguments: Sequence[Any]) -> Request:
    words = [] if isinstance(arguments, str) else [str(word) for word in arguments]
    command, given = _parsed(words)
    shown = shlex.join(re.sub(r"\w+://.*", lambda uri: without_secrets(uri[0]), word) for word in words)
    request = Request([words[0]], shown, checkpoint=given.pop("checkpoint", None))
    if is_uri(request.checkpoint or ""):
        raise InputError("A job's --checkpoint is a folder on the cluster's head, not a URI.")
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
            if parameter.name in ("output", "trace") or (parameter.name == "target" and not is_option):
                text = _output(request, "output" if parameter.name == "target" else parameter.name, str(each))
            else:
                text = _input(request, parameter.name, str(each), may_be_word="size" in given)
            if is_option:
                request.arguments.append(f"{max(parameter.opts, key=len)}={text}")
            else:
                positional.append(text)
    request.arguments += ["--", *positional]
    return request


def _parsed(words: list[str]) -> tuple[Any, dict[str, Any]]:
    """Return the command, and the values of those of its parameters that were given."""
    from raybp.cli.app import app

    group: Any = typer.main.get_command(app)
    commands = {name: each for name, each in group.commands.items() if name not in ("submit", "jobs")}
    if not words:
        raise InputError("A job is a command as a list of words, as in: -- marginals alarm.bif -e BP=LOW")
    if words[0] not in commands:
        raise UnknownNameError(f"There is no command {words[0]!r} to submit. {suggest(words[0], commands)}")
    try:
        context = commands[words[0]].make_context(words[0], words[1:], help_option_names=[])
    except Exception as error:
        if not hasattr(error, "format_message"):  # Where typer keeps its errors depends on its version.
            raise
        raise InputError(error.format_message()) from None
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name).name != "DEFAULT"
    }
    return commands[words[0]], given


def _input(request: Request, name: str, text: str, may_be_word: bool) -> str:
    if name in ("schedule", "schedules"):
        return _SCHEDULE_FILE.sub(lambda file: _shipped(request, file[0].strip()), text)
    if name == "coupling" or (name == "model" and may_be_word):
        return _shipped(request, text) if os.path.isfile(text) else text
    return _shipped(request, text) if name in _INPUTS and not is_uri(text) else text


def _shipped(request: Request, text: str) -> str:
    if os.path.exists(text):
        name = f"input{len(request.inputs) + 1}/{os.path.basename(os.path.abspath(text))}"
        request.inputs[name] = Path(text)
        return name
    if not os.path.isabs(text):
        raise FormatError(f"{text}: There is no such file here. For one on the head, give its absolute path.")
    request.notes.append(f"{text} is not on this machine, so the job will look for it on the head.")
    return text


def _output(request: Request, option: str, text: str) -> str:
    if is_uri(text):
        return text
    check_destination(Path(text))
    request.outputs[option] = Path(text)
    return f"{OUTPUTS}/{option}/{os.path.basename(os.path.abspath(text))}"
