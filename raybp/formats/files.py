"""Opens files for every reader and writer: gzip, UTF-8, atomic output, and errors that name the file."""

import errno
import gzip
import io
import os
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from raybp.errors import FormatError
from raybp.formats import limits

AnyPath = str | os.PathLike[str]

_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def error_at(path: AnyPath, line: int, cause: object) -> FormatError:
    return FormatError(f"{path}, line {line}: {cause}")


def excerpt(text: str) -> str:
    """Return a piece of a file, quoted and short enough for a message."""
    text = " ".join(text.strip()[:200].split())
    return repr(text if len(text) <= 60 else text[:57] + "...")


def is_uri(path: AnyPath) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)) is not None


def without_secrets(path: AnyPath) -> str:
    """Return a path as messages show it: a URI without its keys and options."""
    text = os.fspath(path)
    return re.sub(r"://[^?]*@", "://", text).partition("?")[0] if is_uri(text) else text


def suffix_of(path: AnyPath) -> str:
    """Return the suffix in lower case, looking under a final .gz."""
    path = without_secrets(path)
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def _named_gzip(path: AnyPath) -> bool:
    return Path(path).suffix.lower() == ".gz"


class _Counted(io.RawIOBase):
    """Counts the bytes that pass, since a pipe has no position to ask for."""

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._source.readinto(buffer)
        self.count += size
        return size


class _Unpacked(_Counted):
    """Unpacks gzip, and stops when it expands past the limit."""

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._packed = _Counted(source)
        super().__init__(gzip.GzipFile(fileobj=io.BufferedReader(self._packed)))

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        if fault := limits.unpacking_fault(self._packed.count, self.count):
            raise OSError(f"{fault} If it is genuine, unpack it first")
        return size


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turn a failure to read `path` into a FormatError."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{path}: The file is not valid gzip: {error}.") from None
    except OSError as error:
        raise FormatError(f"{path}: Cannot read the file. {error.strerror or error}.") from None


@contextmanager
def open_bytes(path: AnyPath) -> Iterator[io.BufferedReader]:
    """Open a file, unpacking it if it is gzipped. Read from it under `reading`."""
    with reading(path):
        file = open(path, "rb")  # noqa: SIM115 - the caller's own errors must not be blamed on this file.
    with file:
        with reading(path):
            packed = _named_gzip(path) or file.peek(2).startswith(_GZIP_MAGIC)
        yield io.BufferedReader(_Unpacked(file)) if packed else file


def read_bytes(path: AnyPath) -> bytearray:
    content = bytearray()
    with open_bytes(path) as stream, reading(path):
        stored = os.path.getsize(path)
        while chunk := stream.read(_CHUNK_BYTES):
            content += chunk
            if max(stored, len(content)) > limits.MAX_FILE_BYTES:
                raise FormatError(f"{path}: The file is past the limit of {limits.MAX_FILE_BYTES:,} bytes.")
    return content


def not_utf8(path: AnyPath, line: int) -> FormatError:
    return error_at(path, line, "The text is not UTF-8, or holds a NUL character. Save the file as UTF-8.")


def read_text(path: AnyPath) -> str:
    """Return a whole UTF-8 file, gzipped or not, without a byte-order mark and with lines ending in \\n."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:
        raise not_utf8(path, text.count("\n", 0, text.index("\0")) + 1)
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
        if _named_gzip(path):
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
