"""Opens a file or URI for every reader: unpacking, decoding, and errors that name the file."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.paths import (
    AnyPath,
    cause_of,
    compression_of,
    error_at,
    error_in,
    filesystem_of,
    local_path,
)

_CHUNK_BYTES = 2**20
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\x00)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<zstd>\x28\xb5\x2f\xfd)"
)


def _open_zstd(source: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(source, "zstd")


_UNPACKERS: dict[str, Any] = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open, "zstd": _open_zstd}


class _Counted(io.RawIOBase):
    """Counts the bytes that pass, since a pipe has no position to ask for."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._source.readinto(buffer)
        self.count += size
        return size


class _Unpacked(_Counted):
    """Unpacks a compressed stream, and stops when it expands past the limit."""

    def __init__(self, source: io.BufferedIOBase, compression: str) -> None:
        self._packed, self._compression = _Counted(source), compression
        super().__init__(_UNPACKERS[compression](io.BufferedReader(self._packed)))

    def readinto(self, buffer: Any) -> int:
        try:
            size = super().readinto(buffer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise OSError(f"It is not valid {self._compression}: {error}") from None
        if fault := limits.unpacking_fault(self._packed.count, self.count):
            raise OSError(f"{fault} If it is genuine, unpack it first")
        return size


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turn a failure to read `path` into a FormatError."""
    try:
        yield
    except OSError as error:
        raise error_in(path, f"Cannot read the file. {cause_of(error, path)}.") from None


@contextmanager
def _open_sized(path: AnyPath) -> Iterator[tuple[io.BufferedReader, int]]:
    """Yield the unpacked content, and the size of the file as it is stored."""
    source: Any
    with reading(path):  # The yield stays outside, or the caller's own errors would be blamed on this file.
        if (local := local_path(path)) is not None:
            source = file = open(local, "rb")  # noqa: SIM115
            size = os.fstat(file.fileno()).st_size
        else:
            system, inner = filesystem_of(path)
            source = system.open_input_file(inner)
            file, size = io.BufferedReader(_Counted(source), 8 * _CHUNK_BYTES), source.size()
    with source:
        with reading(path):
            magic = _MAGIC.match(file.peek(10))
        compression = magic.lastgroup if magic else compression_of(path)
        yield io.BufferedReader(_Unpacked(file, compression)) if compression else file, size


@contextmanager
def open_bytes(path: AnyPath) -> Iterator[io.BufferedReader]:
    """Open a file or URI, unpacking gzip, xz, bzip2 and zstd. Read from it under `reading`."""
    with _open_sized(path) as (stream, _):
        yield stream


def read_bytes(path: AnyPath) -> bytearray:
    content = bytearray()
    with _open_sized(path) as (stream, stored), reading(path):
        while chunk := stream.read(_CHUNK_BYTES):
            content += chunk
            if max(stored, len(content)) > limits.MAX_FILE_BYTES:
                raise OSError(f"It is past the limit of {limits.MAX_FILE_BYTES:,} bytes")
    return content


def checked_encoding(encoding: str | None) -> str:
    """Return the encoding to decode with: the one given, or UTF-8 with an optional byte-order mark."""
    if encoding is None:
        return "utf-8-sig"
    try:
        "".encode(encoding)
    except (LookupError, ValueError, TypeError):
        raise FormatError(
            f"There is no text encoding {encoding!r}. Common ones are utf-8, utf-16, cp1252 and shift-jis."
        ) from None
    return encoding


def not_utf8(path: AnyPath, line: int, encoding: str | None = None) -> FormatError:
    """Return the error for text that is not in UTF-8, or not in the encoding that the user named."""
    return error_at(
        path,
        line,
        f"The text is not {encoding or 'UTF-8'}, or holds a NUL character. Save the file as UTF-8, or name "
        "its encoding, such as cp1252 or utf-16, with encoding= in Python or --encoding on the command line.",
    )


def read_text(path: AnyPath, encoding: str | None = None) -> str:
    """Return a whole file as text, unpacked, without a byte-order mark and with lines ending in \\n."""
    codec = checked_encoding(encoding)
    try:
        text = read_bytes(path).decode(codec)
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        raise not_utf8(path, before.count(b"\n") + 1, encoding) from None
    if "\0" in text:
        raise not_utf8(path, text.count("\n", 0, text.index("\0")) + 1, encoding)
    text = text.removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
