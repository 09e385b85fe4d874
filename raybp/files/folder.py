"""Files in a local folder or under an object-store URI, with checksums and errors that name them."""

import errno
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import unquote

from pyarrow import ArrowException, fs

from raybp.errors import FormatError, RaybpError, RunError
from raybp.files.locks import clear_abandoned, in_this_process, remove, temporary
from raybp.files.paths import AnyPath, cause_of, filesystem_of, is_uri, without_secrets
from raybp.files.remote import impatient
from raybp.files.writing import replacing


class Written(NamedTuple):
    name: str
    size: int
    sha256: str


class Folder:
    """It travels as its location alone, so each process reaches an object store with its own credentials."""

    def __init__(self, location: AnyPath) -> None:
        text = os.fspath(location)
        self.given, self.shown = text, without_secrets(text)
        self.location = text if is_uri(text) else os.path.abspath(text)

    @classmethod
    def around(cls, file: AnyPath) -> tuple["Folder", str]:
        """Return a file's folder, and its name there."""
        text = os.fspath(file)
        if not is_uri(text):
            return cls(os.path.dirname(text) or "."), os.path.basename(text)
        filesystem_of(text)  # Refuses a URI that would be cut in the middle of its secret.
        path, mark, options = text.partition("?")
        above, _, name = path.rpartition("/")
        return cls(above + mark + options), unquote(name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_place"}

    @cached_property
    def _place(self) -> tuple[Any, str]:
        return filesystem_of(self.location)

    @property
    def system(self) -> Any:
        return self._place[0]

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    def path(self, name: str = "") -> str:
        return f"{self._place[1]}/{name}" if name else self._place[1]

    def label(self, name: str) -> str:
        return f"{self.shown.rstrip('/')}/{name}" if name and self.shown != "." else name or self.shown

    @contextmanager
    def failures(self, action: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"{self.shown}: The disk is full. What was there before is unchanged. "
                    "Free some space, or write somewhere else."
                ) from None
            cause = cause_of(error, self.location)
            raise FormatError(f"{self.label(name)}: Cannot {action}. {cause}.") from None

    def info(self, name: str = "") -> Any:
        with self.failures("read", name):
            return self.system.get_file_info(self.path(name))

    def has(self, name: str) -> bool:
        return bool(self.info(name).is_file)

    def reaches(self, name: str, size: int | None = None) -> bool:
        """Whether this process sees a file, with this size if one is given. It waits for no object store."""
        with suppress(RaybpError), impatient():
            found = self.info(name)
            return bool(found.is_file and size in (None, found.size))
        return False

    def entries(self, name: str = "") -> dict[str, Any]:
        with self.failures("list the folder", name):
            found = self.system.get_file_info(fs.FileSelector(self.path(name), allow_not_found=True))
        return {each.base_name: each for each in found}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self.failures("read the file", name), self.system.open_input_file(self.path(name)) as file:
            size = (file.size() if end is None else end) - start
            return file.read_at(size, start) if size else b""

    def read_checked(self, file: Written) -> bytes:
        try:
            content = self.read(file.name)
        except FormatError as error:
            advice = (
                ""
                if self.has(file.name)
                else " If it was updated or replaced since it was opened, open it again."
            )
            raise FormatError(f"{error}{advice}") from None
        if len(content) != file.size or hashlib.sha256(content).hexdigest() != file.sha256:
            sizes = f"it has {len(content):,} bytes, not {file.size:,}"
            raise FormatError(
                f"{self.label(file.name)}: The part is damaged: "
                f"{sizes if len(content) != file.size else 'its checksum is wrong'}. "
                "Restore it from a copy, or write it all again."
            )
        return content

    def write(self, name: str, content: Any) -> Written:
        """Write a file whole or not at all, into a folder that exists."""
        view = memoryview(content).cast("B")
        self.write_pieces(name, [view], durable=not isinstance(self, TemporaryFolder))
        return Written(name, view.nbytes, hashlib.sha256(view).hexdigest())

    def write_pieces(self, name: str, pieces: Sequence[Any], durable: bool) -> None:
        with self.failures("write the file", name), ExitStack() as stack:
            if self.is_local:
                file = stack.enter_context(replacing(Path(self.path(name)), durable=durable))
                stream = stack.enter_context(file.open("wb"))
            else:
                stream = stack.enter_context(
                    self.system.open_output_stream(self.path(name), compression=None)
                )
            for piece in pieces:
                stream.write(piece)

    def make(self, name: str) -> None:
        if self.is_local:  # An object store needs no folders.
            with self.failures("write", name):
                os.makedirs(self.path(name), exist_ok=True)

    def move(self, name: str, to: str) -> None:
        with self.failures("move the file", name):
            self.system.move(self.path(name), self.path(to))

    def delete(self, name: str) -> None:
        with self.failures("delete the file", name):
            self.system.delete_file(self.path(name))

    def remove(self, name: str) -> None:
        """Remove what is no longer needed. A failure leaves only litter, which the next writer clears."""
        with suppress(OSError, ArrowException, RaybpError):
            if self.has(name):
                self.system.delete_file(self.path(name))
            else:
                self.system.delete_dir(self.path(name))


class _TemporaryRoot:
    """Holds a process's temporary folders, and goes with the last of them. One lock covers them all."""

    def __init__(self) -> None:
        place, stack = (Path(tempfile.gettempdir()), "raybp-results-", ""), ExitStack()
        clear_abandoned(*place)
        stack.callback(clear_abandoned, *place)  # Pool workers end without cleaning up.
        self.path = stack.enter_context(temporary(*place, partial(Path.mkdir, mode=0o700)))
        weakref.finalize(self, stack.close)


class TemporaryFolder(Folder):
    """A new folder that is removed when this object goes. Copies of the object do not keep it."""

    _roots: ClassVar[MutableMapping[object, _TemporaryRoot]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        key = os.getpid(), tempfile.gettempdir()
        with Folder(key[1]).failures("make a temporary folder"):
            root = self._roots.get(key)
            if root is None or not root.path.is_dir():
                root = self._roots[key] = _TemporaryRoot()
            super().__init__(tempfile.mkdtemp(dir=root.path))
        # The finalizer's arguments keep the root alive.
        weakref.finalize(self, in_this_process(lambda path, _: remove(path)), Path(self.location), root)
