"""A user's own Python script as a job: what goes with it, and what comes back."""

import ast
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from raybp.errors import FormatError, InputError
from raybp.files.paths import AnyPath, without_secrets
from raybp.files.reading import read_bytes
from raybp.jobs.archive import WORK, JobRequest

Stamps = dict[Path, tuple[int, int]]


def script_request(words: list[str], include: Sequence[AnyPath]) -> JobRequest:
    """Return the request for `python SCRIPT ARGUMENTS...`. Files keep their names relative to the current folder."""
    if not words[1:] or words[1].startswith("-"):
        raise InputError(
            "A job runs a script with no options for Python, as in: -- python pipeline.py ARGUMENTS"
        )
    script, arguments = Path(words[1]), words[2:]
    name = _name_here(script) or script.name
    request = JobRequest([name, *arguments], shlex.join(map(without_secrets, words)), is_script=True)
    request.inputs[f"{WORK}/{name}"], request.modules = script, _modules_beside(script)
    values = (word.partition("=")[2] if word.startswith("-") else word for word in arguments)
    named = [text for text in values if not os.path.isabs(text) and text.strip("./") and os.path.exists(text)]
    for path in map(Path, [*named, *include]):
        if not path.exists():
            raise FormatError(f"{without_secrets(path)}: There is no such file here to include.")
        if not (own := _name_here(path)):
            raise InputError(
                f"{path} is outside the current folder, so it cannot go with a script. Copy it here."
            )
        request.inputs[os.path.normpath(f"{WORK}/{own}")] = path
    return request


def _name_here(path: Path) -> str | None:
    whole = Path(os.path.abspath(path))
    return whole.relative_to(Path.cwd()).as_posix() if whole.is_relative_to(Path.cwd()) else None


def _modules_beside(script: Path) -> dict[str, Path]:
    """Return the Python files in the script's folder that it imports, directly or not. A package goes whole."""
    folder, files = script.resolve().parent, [script]
    for file in files:
        for name in set(_imported(file)) - {"raybp"}:
            found = [folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))]
            files += [path for path in found if path.is_file() and path not in files]
    return {path.relative_to(folder).as_posix(): path for path in files[1:]}


def _imported(file: Path) -> Iterator[str]:
    source = bytes(read_bytes(file))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise FormatError(
            f"{file}: This is not valid Python: {str(error).replace('<unknown>, ', '')}."
        ) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def stamps_of(folder: Path) -> Stamps:
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def collect_written(folder: Path, before: Stamps, target: Path) -> None:
    """Link the files that are new or have changed into another folder."""
    for path, stamp in stamps_of(folder).items():
        if before.get(path) != stamp:
            (link := target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
