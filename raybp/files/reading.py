"""Opens a file for every reader: unpacking, decoding, and errors that name the file."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.paths import AnyPath, error_at, named_gzip

_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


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
            packed = named_gzip(path) or file.peek(2).startswith(_GZIP_MAGIC)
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
