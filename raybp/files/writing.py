"""Writes a file or URI whole or not at all."""

import bz2
import errno
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from raybp.errors import FormatError
from raybp.files.paths import (
    AnyPath,
    cause_of,
    compression_of,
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
            with _scratch_file(path) as temporary:
                yield temporary
                with temporary.open("rb") as content, open(local, "ab") as stream:
                    shutil.copyfileobj(content, stream)
        else:
            target = Path(os.path.realpath(local))
            _clear_partial_files(target)
            with replacing(target) as temporary:
                yield temporary
    except BrokenPipeError:
        raise  # The reader has left, as `head` does; the file is not at fault.
    except OSError as error:
        raise FormatError(
            f"{without_secrets(path)}: Cannot write the file. {cause_of(error, path)}."
        ) from None


def _upload(uri: AnyPath) -> Iterator[Path]:
    from pyarrow import fs

    system, inner = filesystem_of(uri)
    if system.get_file_info(inner).type == fs.FileType.Directory:
        raise OSError("It is a directory")
    with _scratch_file(uri) as temporary:
        yield temporary
        fs.copy_files(str(temporary), inner, destination_filesystem=system)


@contextmanager
def _scratch_file(path: AnyPath) -> Iterator[Path]:
    """Yield a private file in the system's temporary folder, with the suffix of `path`."""
    target = Path(tempfile.gettempdir(), f"raybp-output{suffix_of(path)}")
    _clear_partial_files(target)
    with _partial_file(target, 0o600) as temporary:
        yield temporary


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a partial file beside a local file, and rename it over that file if the block succeeds."""
    if not target.parent.is_dir():
        raise OSError(f"The folder {without_secrets(target.parent)} does not exist")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(os.strerror(errno.EACCES))
    with _partial_file(target, 0o666) as temporary:
        with suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        yield temporary
        with temporary.open("ab") as written:
            os.fsync(written.fileno())
        temporary.replace(target)


@contextmanager
def _partial_file(target: Path, mode: int) -> Iterator[Path]:
    """Yield a new hidden file, locked for as long as this process is writing it."""
    while True:
        path = target.with_name(f".{os.urandom(6).hex()}.{target.name[-_KEPT_CHARACTERS:]}")
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                if not lock(file.fileno(), wait=True):
                    file.close()  # Windows renames no open file.
                if path.exists():  # Another writer may have cleared it just before it was locked.
                    yield path
                    return
        finally:
            path.unlink(missing_ok=True)


def _clear_partial_files(target: Path) -> None:
    """Remove the partial files of `target` that no process has locked: their writers were killed."""
    pattern = re.compile(r"\.[0-9a-f]{12}\." + re.escape(target.name[-_KEPT_CHARACTERS:]))
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(target.parent)):
            with suppress(OSError), open(target.parent / name, "r+b") as file:
                if lock(file.fileno()):
                    os.unlink(file.name)


def lock(descriptor: int, *, wait: bool = False) -> bool | None:
    """Lock an open file until it is closed or its process dies.

    Return True, or False if another has it locked, or None if the file system has no locks.
    """
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


@contextmanager
def binary_output(path: AnyPath) -> Iterator[Any]:
    """Yield a binary stream onto `atomic_output`, compressed if the name ends in .gz, .xz or .bz2."""
    with (
        atomic_output(path) as temporary,
        temporary.open("wb") as file,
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
            shown = without_secrets(path)
            raise FormatError(f"{shown}: {excerpt(error.object)} cannot be written as UTF-8.") from None
