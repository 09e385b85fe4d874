"""Writes a file whole or not at all."""

import errno
import gzip
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, excerpt, named_gzip

_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


@contextmanager
def atomic_output(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` if the block succeeds.

    A link is followed and kept. A device or pipe, such as /dev/stdout, receives the finished content.
    """
    target = Path(path)
    try:
        if target.is_dir():
            raise OSError("It is a directory")
        if os.path.abspath(target).startswith(_DESCRIPTOR_PATHS) or (
            target.exists() and not target.is_file()
        ):
            yield from _copy_to_stream(target)
        else:
            yield from _replace_file(Path(os.path.realpath(target)))
    except BrokenPipeError:
        raise  # The reader has left, as `head` does; the file is not at fault.
    except OSError as error:
        raise FormatError(f"{path}: Cannot write the file. {error.strerror or error}.") from None


def _copy_to_stream(target: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder, target.name)
        temporary.touch()
        yield temporary
        with temporary.open("rb") as content, target.open("ab") as stream:
            shutil.copyfileobj(content, stream)


def _replace_file(target: Path) -> Iterator[Path]:
    if not target.parent.is_dir():
        raise OSError(f"The folder {target.parent} does not exist")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(os.strerror(errno.EACCES))
    temporary = target.with_name(f".{os.urandom(6).hex()}.{target.name[-50:]}")
    temporary.touch(exist_ok=False)
    try:
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        yield temporary
        with temporary.open("ab") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def binary_output(path: AnyPath) -> Iterator[Any]:
    """Yield a binary stream that is written atomically, and gzipped if the name ends in .gz."""
    with atomic_output(path) as temporary, temporary.open("wb") as file:
        if named_gzip(path):
            # No name or time in the header, so that equal content gives equal files.
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
                yield packed
        else:
            yield file


@contextmanager
def text_output(path: AnyPath) -> Iterator[TextIO]:
    """Yield a UTF-8 stream onto `binary_output`."""
    with binary_output(path) as stream, io.TextIOWrapper(stream, encoding="utf-8", newline="") as text:
        try:
            yield text
        except UnicodeEncodeError as error:
            raise FormatError(f"{path}: {excerpt(error.object)} cannot be written as UTF-8.") from None
