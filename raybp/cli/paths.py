"""Which of a command's parameters name files, and the check that no output overwrites one of them.

A parameter declares its Role in its annotation. Job submission reads the same roles to know what to send and fetch.
"""

import enum
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from raybp.errors import InputError
from raybp.files.paths import is_uri, lies_within, local_path, same_file, suffix_of, without_secrets

SCHEDULE_FILE = re.compile(r"[^,\s][^,]*?\.py(?=:|\s*,|\s*$)")


class Role(enum.Enum):
    """What a command does with the text of a parameter."""

    INPUT = enum.auto()  # Reads this file, folder or URI.
    REPLACEABLE_INPUT = enum.auto()  # The same. If it is a store or a result, the output may take its place.
    INPUT_OR_VALUE = enum.auto()  # The same, unless the text is a value, such as a table's numbers.
    NAMED_INPUT = enum.auto()  # These two are the same again, after any NAME=.
    NAMED_INPUT_OR_VALUE = enum.auto()
    SPEC = enum.auto()  # Reads this file, and those that it names.
    UPDATED = enum.auto()  # Changes this store in place.
    SCHEDULES = enum.auto()  # Imports each local file.py among these names.
    OUTPUT = enum.auto()  # Writes this file, folder or URI.
    REPORT = enum.auto()  # Adds a study's files to this local folder.
    STUDY = enum.auto()  # Reads those files.
    CHECKPOINT = enum.auto()  # Keeps a checkpoint in this local folder.


class Place(NamedTuple):
    """A file or folder, and the option or argument that names it."""

    label: str
    path: str


_FILES_WITHIN = {
    Role.REPORT: ("runs.csv", "rounds.csv", "report.html"),
    Role.CHECKPOINT: ("progress.checkpoint",),
}
_LOCAL_ONLY = (Role.SCHEDULES, Role.REPORT, Role.STUDY, Role.CHECKPOINT)


def flag(name: str) -> str:
    """Return the option that sets a parameter, such as --field-spread for field_spread."""
    return "--" + name.replace("_", "-")


def split_type(text: str) -> tuple[str | None, str]:
    """Return NAME=VALUE as a pair. A path may have an equals sign too, as a partition's folder has."""
    name, equals, value = text.partition("=")
    return (name, value) if equals and "/" not in name and not os.path.exists(text) else (None, text)


def files_read(role: Role, text: str) -> list[str]:
    """Return the files or folders that a command reads because a parameter has this text."""
    if role is Role.SCHEDULES:
        return SCHEDULE_FILE.findall(text)
    if role is Role.STUDY:
        return [os.path.join(text, file) for file in _FILES_WITHIN[Role.REPORT]]
    text = split_type(text)[1] if role in (Role.NAMED_INPUT, Role.NAMED_INPUT_OR_VALUE) else text
    if role in (Role.INPUT_OR_VALUE, Role.NAMED_INPUT_OR_VALUE):
        return [text] if is_uri(text) or os.path.isfile(text) or suffix_of(text)[1:].isalpha() else []
    return [text] if role in (Role.INPUT, Role.REPLACEABLE_INPUT, Role.NAMED_INPUT, Role.SPEC) else []


def check_paths(roles: Mapping[str, tuple[Role, str]], given: Mapping[str, Any]) -> None:
    """Refuse a URI where only a local path works, and an output that would overwrite an input or another output."""
    inputs, outputs = [], []
    for name, (role, label) in roles.items():
        value = given.get(name) or []
        for text in [value] if isinstance(value, str) else value:
            if role in _LOCAL_ONLY and any(is_uri(part.strip()) for part in text.split(",")):
                raise InputError(f"{label} takes a local path, not a URI such as {without_secrets(text)}.")
            if role is Role.REPLACEABLE_INPUT and _is_replaced_whole(text, given.get("output")):
                continue
            inputs += [Place(label, path) for path in files_read(role, text)]
            outputs += [Place(label, os.path.join(text, file)) for file in _FILES_WITHIN.get(role, ())]
            outputs += [Place(label, text)] if role in (Role.OUTPUT, Role.UPDATED) else []
    check_apart(inputs, outputs)


def check_apart(inputs: Iterable[Place], outputs: Iterable[Place]) -> None:
    """Refuse an output that is, holds or lies within an input or another output, by any name or link."""
    written = [place for place in outputs if not _is_stream(place.path)]
    for output, other in (*itertools.product(written, inputs), *itertools.combinations(written, 2)):
        if (within := lies_within(output.path, other.path)) or lies_within(other.path, output.path):
            same = same_file(output.path, other.path)
            relation = "is the same as" if same else "lies within" if within else "holds"
            raise InputError(
                f"{output.label} {without_secrets(output.path)} {relation} {other.label} "
                f"{without_secrets(other.path)}, so writing it could destroy data. Choose another {output.label}."
            )


def _is_replaced_whole(path: str, output: str | None) -> bool:
    """Whether the output is this very folder. Its writer replaces only its own kind, and only once it is done."""
    is_folder = suffix_of(path) in (".raybp", ".parquet", "") and not os.path.isfile(local_path(path) or "")
    return output is not None and is_folder and same_file(path, output)


def _is_stream(path: str) -> bool:
    """Whether this is a terminal, pipe or other device, which writing does not replace."""
    local = local_path(path)
    return local is not None and os.path.exists(local) and not (os.path.isfile(local) or os.path.isdir(local))
