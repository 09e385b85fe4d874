"""What travels between a job's submitter and its driver, as two zip files: the request, and the results."""

import hashlib
import io
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import raybp
from raybp.display import size_text
from raybp.errors import ClusterError, FormatError, InputError, TooLargeError
from raybp.files.writing import atomic_output

FORMAT_VERSION = 1
_RESULTS_MARK = b"raybp results %d" % FORMAT_VERSION
REQUEST, STDOUT, OUTPUTS, HEAD_FILES, WORK = "request.json", "stdout", "outputs", "head", "work"
MOST_INPUT_BYTES = 2**31  # They wait in the head's memory until the job starts.
PIECE_BYTES = 2**26  # Ray takes at most 100 MiB at a time.


@dataclass
class JobRequest:
    """A command whose file names are those that it will find in its own folder on the cluster."""

    arguments: list[str]
    shown: str  # The command as the user gave it, without secrets.
    inputs: dict[str, Path] = field(default_factory=dict)  # By their names on the cluster.
    outputs: dict[str, Path] = field(default_factory=dict)  # By option: where the user wants them.
    written: dict[str, str] = field(default_factory=dict)  # Files made for the job, with their text.
    modules: dict[str, Path] = field(default_factory=dict)  # A script's, which every node needs.
    is_script: bool = False
    joins_cluster: bool = False
    uses_head_files: bool = False
    checkpoint: str | None = None
    notes: list[str] = field(default_factory=list)


def piece_name(job: str, number: int) -> str:
    """Return the name of the Ray package that holds one piece of a job's request."""
    return f"_ray_pkg_{job}-{number}.zip"


def results_name(job: str) -> str:
    """Return where a job's results lie in a node's folder of logs. Ray serves that, and has no API for results."""
    return f"raybp-results/{job}.zip"


def own_files() -> dict[str, Path]:
    """Return raybp itself."""
    files = _files("raybp", Path(raybp.__file__).parent)
    return {name: path for name, path in files if "__pycache__" not in path.parts}


def package(files: dict[str, Path]) -> tuple[str, bytes]:
    """Return a name and a zip of code. The same code has the same name, so nodes keep it and its compiled kernels."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in files.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return f"_ray_pkg_{hashlib.sha256(buffer.getvalue()).hexdigest()[:24]}.zip", buffer.getvalue()


def pack_request(request: JobRequest, file: IO[bytes]) -> None:
    """Write a request and its input files as a zip. Ray's own packer would drop whatever a .gitignore names."""
    fields = {
        name: getattr(request, name)
        for name in ("arguments", "is_script", "joins_cluster", "uses_head_files", "checkpoint")
    }
    header = {"format": FORMAT_VERSION, "version": raybp.__version__, "outputs": list(request.outputs)}
    try:
        files = dict(each for name, path in request.inputs.items() for each in _files(name, path)).items()
        size = sum(path.stat().st_size for _, path in files)
        if size > MOST_INPUT_BYTES:
            raise TooLargeError(
                f"The input files have {size_text(size)}, past the {size_text(MOST_INPUT_BYTES)} that a job can "
                "carry. Put them in an object store and give their URIs, or copy them to the head and give "
                "their absolute paths there."
            )
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(REQUEST, json.dumps(header | fields))
            for name, text in request.written.items():
                archive.writestr(name, text)
            for name, path in files:
                with path.open("rb") as source, archive.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
    except OSError as error:
        raise FormatError(f"{error.filename or 'The inputs'}: Cannot be packed. {error.strerror}.") from None


def pack_results(folder: Path, target: Path) -> None:
    """Pack what a job printed and wrote, in a file that only its owner can read."""
    target.parent.mkdir(mode=0o700, exist_ok=True)
    target.touch(mode=0o600, exist_ok=False)
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        archive.comment = _RESULTS_MARK
        for name, path in (*_files(STDOUT, folder / STDOUT), *_files(OUTPUTS, folder / OUTPUTS)):
            archive.write(path, name)


def check_destination(path: Path) -> None:
    """Refuse a place to which a result cannot be fetched."""
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written: its folder does not exist.")
    if path.is_dir() and any(path.iterdir()):
        raise InputError(f"{path} is a folder that is not empty. Remove it, or choose another --output.")


def unpack_results(file: IO[bytes], destinations: dict[str, Path], stdout: IO[bytes]) -> list[Path]:
    """Write each output whole or not at all. Return the paths written."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.comment != _RESULTS_MARK:
                raise ClusterError(
                    "These results were packed by another version of raybp. Fetch them with that."
                )
            written = []
            for option, path in destinations.items():
                names = [name for name in archive.namelist() if name.startswith(f"{OUTPUTS}/{option}/")]
                if len(names) == 1 and names[0].count("/") == 2:
                    with (
                        archive.open(names[0]) as source,
                        atomic_output(path) as temporary,
                        temporary.open("wb") as target,
                    ):
                        shutil.copyfileobj(source, target)
                elif names:
                    _unpack_folder(archive, names, path)
                written += [path] if names else []
            with archive.open(STDOUT) as source:
                shutil.copyfileobj(source, stdout)
            return written
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ClusterError(f"The results were damaged on the way ({error}). Fetch them again.") from None


def _unpack_folder(archive: zipfile.ZipFile, names: list[str], path: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as temporary:
            archive.extractall(temporary, names)
            (folder,) = Path(temporary).glob("*/*/*")
            folder.rename(path)
    except OSError as error:
        raise FormatError(f"{path}: Cannot write the folder. {error.strerror}.") from None


def _files(name: str, path: Path) -> Iterator[tuple[str, Path]]:
    if not path.is_dir():
        yield name, path
        return
    for child in sorted(os.listdir(path)):
        yield from _files(f"{name}/{child}", path / child)
