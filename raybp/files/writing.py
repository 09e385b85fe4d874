"""Writes a file or URI whole or not at all."""

import bz2
import errno
import gzip
import io
import lzma
import os
import platform
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from raybp.errors import InputError, StorageError
from raybp.files.locks import clear_abandoned, temporary
from raybp.files.paths import (
    AnyPath,
    cause_of,
    compression_of,
    error_in,
    excerpt,
    filesystem_of,
    local_path,
    suffix_of,
    without_secrets,
)

_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_KEPT_CHARACTERS = 50  # Of a file's name, in the name of its partial file.
_PACKERS: dict[str | None, Any] = {
    None: nullcontext,
    # No name or time in the header, so that equal content gives equal files.
    "gzip": lambda file: gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0),
    "xz": partial(lzma.open, mode="wb"),
    "bzip2": partial(bz2.open, mode="wb"),
}


@contextmanager
def atomic_output(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary local path with the same suffix, which becomes `path` if the block succeeds.

    A link is followed and kept. A URI, device or pipe, such as /dev/stdout, receives the finished content.
    """
    local = local_path(path)
    try:
        if local is None:
            yield from _upload(path)
        elif os.path.isdir(local or "."):
            raise OSError("It is a directory")
        elif os.path.abspath(local).startswith(_DESCRIPTOR_PATHS) or (
            os.path.exists(local) and not os.path.isfile(local)
        ):
            with _scratch_file(path) as written:
                yield written
                with written.open("rb") as content, open(local, "ab") as stream:
                    shutil.copyfileobj(content, stream)
        else:
            target = Path(os.path.realpath(local))
            clear_abandoned(*_partial_name(target))
            with replacing(target) as written:
                yield written
    except BrokenPipeError:
        raise  # The reader has left, as `head` does; the file is not at fault.
    except OSError as error:
        raise error_in(path, f"Cannot write the file. {cause_of(error, path)}.") from None


def _upload(uri: AnyPath) -> Iterator[Path]:
    from pyarrow import fs

    from raybp.files.remote import impatient

    with suppress(StorageError), impatient():  # The content must be made all the same, to be kept.
        system, inner = filesystem_of(uri)
        if system.get_file_info(inner).type == fs.FileType.Directory:
            raise OSError("It is a directory")
    with _scratch_file(uri) as written:
        yield written
        try:
            system, inner = filesystem_of(uri)
            system.upload(written, inner)
        except StorageError as error:
            kept = shutil.move(written, unsent_place(uri))
            raise StorageError(f"{error} The file is kept on {platform.node()} as {kept}.") from None


def unsent_place(uri: AnyPath) -> Path:
    """Return a new place on this machine for what could not be sent to a URI. It is never cleared."""
    return Path(tempfile.mkdtemp(prefix="raybp-unsent-"), Path(without_secrets(uri)).name)


def _scratch_file(path: AnyPath) -> AbstractContextManager[Path]:
    """Return a private file in the system's temporary folder, with the suffix of `path`."""
    place = Path(tempfile.gettempdir()), "raybp-output-", suffix_of(path)
    clear_abandoned(*place)
    return temporary(*place, partial(Path.touch, mode=0o600, exist_ok=False))


def _partial_name(target: Path) -> tuple[Path, str, str]:
    return target.parent, ".", f".{target.name[-_KEPT_CHARACTERS:]}"


@contextmanager
def replacing(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a partial file beside a local file, and rename it over that file if the block succeeds."""
    if not target.parent.is_dir():
        raise OSError(f"The folder {without_secrets(target.parent)} does not exist")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(os.strerror(errno.EACCES))
    with temporary(*_partial_name(target), partial(Path.touch, exist_ok=False)) as written:
        with suppress(FileNotFoundError):
            written.chmod(stat.S_IMODE(target.stat().st_mode))
        yield written
        if durable:  # It must survive a power cut too.
            with written.open("ab") as file:
                os.fsync(file.fileno())
        written.replace(target)


@contextmanager
def binary_output(path: AnyPath) -> Iterator[Any]:
    """Yield a binary stream onto `atomic_output`, compressed if the name ends in .gz, .xz or .bz2."""
    with (
        atomic_output(path) as written,
        written.open("wb") as file,
        _PACKERS[compression_of(path)](file) as stream,
    ):
        yield stream


@contextmanager
def text_output(path: AnyPath) -> Iterator[TextIO]:
    """Yield a UTF-8 stream onto `binary_output`."""
    with binary_output(path) as stream, io.TextIOWrapper(stream, encoding="utf-8", newline="") as text:
        try:
            yield text
        except UnicodeEncodeError as error:
            raise error_in(path, f"{excerpt(error.object)} cannot be written as UTF-8.") from None


def check_local_place(path: AnyPath) -> None:
    """Refuse the name of a local file to write that is a folder, or lies in no folder."""
    if (local := local_path(path)) is None:
        return
    if os.path.isdir(local):
        raise InputError(f"{local} cannot be written: it is a folder.")
    if not os.path.isdir(os.path.dirname(local) or "."):
        raise InputError(f"{local} cannot be written: its folder does not exist.")
