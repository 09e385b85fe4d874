"""An object store whose throttling and network faults are waited out. pyarrow gives up on them within seconds."""

import errno
import io
import logging
import math
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from pyarrow import fs

from raybp.errors import StorageError
from raybp.quantities import checked_seconds

Value = TypeVar("Value")

_WAIT_SECONDS = 300.0
_UNHEARD_SECONDS = 10.0  # For a server that has never answered, whose address may be wrong.
# For so long after giving up, each call has one try. Clearing up must not wait again.
_GIVEN_UP_SECONDS = 30.0
_PIECE_BYTES = 2**23
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
# pyarrow gives these only as text. In turn: S3, Google Cloud Storage, Azure.
_BUSY = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|\(HTTP status (408|429|5)"
    r"|Status\((RESOURCE_EXHAUSTED|INTERNAL)"
    r"|ServerBusy|OperationTimedOut|InternalError"
)
_NETWORK = re.compile(
    r"NETWORK_CONNECTION|curlCode: |Status\((UNAVAILABLE|DEADLINE_EXCEEDED)|Fail to get a new connection"
)
_NETWORK_CODES = (
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.ETIMEDOUT,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
)
_IS_PATIENT = ContextVar("patient", default=True)


@dataclass
class _History:
    has_answered: bool = False
    given_up_at: float = -math.inf


_HISTORIES: dict[str, _History] = {}


@contextmanager
def impatient() -> Iterator[None]:
    """Try each call only once, to find out whether this process can reach a store at all."""
    token = _IS_PATIENT.set(False)
    try:
        yield
    finally:
        _IS_PATIENT.reset(token)


class RemoteSystem:
    """The methods of a pyarrow file system that raybp uses.

    server: the same for all URIs of one bucket. explain: returns an error's cause, without any secret.
    """

    def __init__(self, uri: str, shown: str, server: str, explain: Callable[[BaseException], str]) -> None:
        self._shown, self._explain = shown, explain
        self._history = _HISTORIES.setdefault(server, _History())
        self._system, self.root = self._retried(lambda: fs.FileSystem.from_uri(uri), contacts=False)

    def get_file_info(self, selector: Any) -> Any:
        return self._retried(lambda: self._system.get_file_info(selector))

    def open_input_file(self, path: str) -> "_RemoteFile":
        return _RemoteFile(self._retried(lambda: self._system.open_input_file(path)), self._retried)

    @contextmanager
    def open_output_stream(self, path: str, compression: None) -> Iterator[Any]:
        """What is written is held until the block ends, since a stream that has failed cannot go on."""
        pieces: list[Any] = []
        yield SimpleNamespace(write=pieces.append)
        self._retried(lambda: self._send(pieces, path))

    def upload(self, file: Path, path: str) -> None:
        """pyarrow's copy_files ignores a failure at the end of an upload, and then leaves no file."""

        def send() -> None:
            with file.open("rb") as content:
                self._send(iter(lambda: content.read(_PIECE_BYTES), b""), path)

        self._retried(send)

    def _send(self, pieces: Iterable[Any], path: str) -> None:
        with self._system.open_output_stream(path, compression=None) as stream:
            for piece in pieces:
                stream.write(piece)

    def move(self, path: str, to: str) -> None:
        self._removing(path, lambda: self._system.move(path, to))

    def delete_file(self, path: str) -> None:
        self._removing(path, lambda: self._system.delete_file(path))

    def delete_dir(self, path: str) -> None:
        self._removing(path, lambda: self._system.delete_dir(path))

    def _removing(self, path: str, call: Callable[[], None]) -> None:
        """A try that failed may have done its work, and only lost the answer."""
        has_tried = False

        def unless_done() -> None:
            nonlocal has_tried
            if not has_tried or self._system.get_file_info(path).type != fs.FileType.NotFound:
                has_tried = True
                call()

        self._retried(unless_done)

    def _retried(self, call: Callable[[], Value], contacts: bool = True) -> Value:
        history, start, pause = self._history, time.monotonic(), _FIRST_PAUSE
        is_patient = _IS_PATIENT.get() and start > history.given_up_at + _GIVEN_UP_SECONDS
        while True:
            try:
                value = call()
            except OSError as error:
                is_cut = error.errno in _NETWORK_CODES or bool(_NETWORK.search(str(error)))
                history.has_answered |= contacts and not is_cut
                if not is_cut and not _BUSY.search(str(error)):
                    raise
                cause, waited, allowed = self._explain(error), time.monotonic() - start, self._patience()
                fault = f"{self._shown}: The object store {'cannot be reached' if is_cut else 'is refusing requests'}"
            else:
                history.has_answered |= contacts
                return value
            if not is_patient or waited >= allowed:
                history.given_up_at = time.monotonic() if _IS_PATIENT.get() else history.given_up_at
                advice = f" It was tried for {waited:.0f} s; RAYBP_STORAGE_WAIT sets how long." * is_patient
                raise StorageError(f"{fault}. {cause}.{advice}")
            if pause == _FIRST_PAUSE:
                logging.getLogger("raybp").warning("%s. Trying again for up to %.0f s.", fault, allowed)
            try:
                time.sleep(min(random.SystemRandom().uniform(pause / 2, pause), allowed - waited))
            except BaseException:  # Ctrl-C gives up too.
                history.given_up_at = time.monotonic()
                raise
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _patience(self) -> float:
        given = checked_seconds("storage_wait", None, 0)
        usual = _WAIT_SECONDS if self._history.has_answered else _UNHEARD_SECONDS
        return usual if given is None else given


class _RemoteFile(io.RawIOBase):
    """Each read names its place, so it can be repeated."""

    def __init__(self, file: Any, retried: Callable[[Callable[[], bytes]], bytes]) -> None:
        self._file, self._retried, self._position = file, retried, 0

    def size(self) -> int:
        return int(self._file.size())

    def read_at(self, count: int, start: int) -> bytes:
        count = min(count, self.size() - start)
        return self._retried(lambda: self._file.read_at(count, start)) if count > 0 else b""

    def read(self, count: int = -1) -> bytes:
        content = self.read_at(self.size() if count < 0 else count, self._position)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size())[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
