"""Files in a local folder or under an object-store URI: checksums, and replacing a whole set at once."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyarrow import ArrowException, fs

from raybp.errors import FormatError, RaybpError, RunError
from raybp.files.paths import AnyPath, cause_of, filesystem_of, is_uri, without_secrets
from raybp.files.writing import replacing

_OURS = re.compile(
    r"_raybp-[0-9a-f]{12}|part-\d+-[0-9a-f]{12}\.parquet|\.[0-9a-f]{12}\.(tmp|manifest\.json|_result\.json)"
)
_MARK = "writing"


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

    def entries(self, name: str = "") -> dict[str, Any]:
        with self.failures("list the folder", name):
            found = self.system.get_file_info(fs.FileSelector(self.path(name), allow_not_found=True))
        return {each.base_name: each for each in found}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self.failures("read the file", name), self.system.open_input_file(self.path(name)) as file:
            size = (file.size() if end is None else end) - start
            return file.read_at(size, start) if size else b""

    def read_checked(self, file: Written) -> bytes:
        content = self.read(file.name)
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
        with self.failures("write the file", name):
            if self.is_local:
                with replacing(Path(self.path(name))) as temporary:
                    temporary.write_bytes(view)
            else:
                with self.system.open_output_stream(self.path(name), compression=None) as stream:
                    stream.write(view)
        return Written(name, view.nbytes, hashlib.sha256(view).hexdigest())

    def upload(self, local: AnyPath, name: str) -> None:
        with self.failures("write the file", name):
            fs.copy_files(os.fspath(local), self.path(name), destination_filesystem=self.system)

    def make(self, name: str) -> None:
        if self.is_local:  # An object store needs no folders.
            with self.failures("write", name):
                os.makedirs(self.path(name), exist_ok=True)

    def remove(self, name: str) -> None:
        """Remove what is no longer needed. A failure leaves only litter, which the next writer clears."""
        with suppress(OSError, ArrowException, RaybpError):
            if self.has(name):
                self.system.delete_file(self.path(name))
            else:
                self.system.delete_dir(self.path(name))


class Draft:
    """New files beside the old ones. Writing the index last switches from one set to the other."""

    def __init__(self, folder: Folder, index: str) -> None:
        self.folder, self._index = folder, index
        self.token = os.urandom(6).hex()
        self.prefix = f"_raybp-{self.token}"  # Readers of a Parquet folder pass over names that start with _.
        self.committed = False
        self._published: list[str] = []

    def name(self, file: str) -> str:
        return f"{self.prefix}/{file}"

    def is_in_reach(self) -> bool:
        """Whether this process sees the same folder as the one that began the draft, and may write to it."""
        try:
            return self.folder.has(self.name(_MARK)) and bool(self.folder.write(self.name(_MARK), b"."))
        except RaybpError:
            return False

    def check(self, files: Sequence[Written]) -> None:
        sizes = {self.name(name): each.size for name, each in self.folder.entries(self.prefix).items()}
        for file in files:
            if sizes.get(file.name) != file.size:
                raise RunError(
                    f"{self.folder.label(file.name)} was written, but is not there now. Another run may be "
                    "writing to the same place."
                )

    def publish(self, file: Written, name: str) -> Written:
        """Move a file out of the draft's own folder."""
        self._published.append(name)
        with self.folder.failures("write the file", name):
            self.folder.system.move(self.folder.path(file.name), self.folder.path(name))
        return file._replace(name=name)

    def commit(self, index: dict[str, Any], keep: Sequence[str]) -> None:
        """Write the index, then remove all of raybp's entries but those to `keep`."""
        content = json.dumps(index, allow_nan=False).encode()
        self.folder.write(self._index, content)
        self.committed = True
        self.folder.remove(self.name(_MARK))
        for name in filter(_OURS.fullmatch, self.folder.entries().keys() - set(keep)):
            self.folder.remove(name)

    def discard(self) -> None:
        """Remove the new files, unless an interruption came just after the index had been written."""
        with suppress(RaybpError):
            if not (self.folder.has(self._index) and self.token.encode() in self.folder.read(self._index)):
                for name in (*self._published, self.prefix):
                    self.folder.remove(name)


def check_target(folder: Folder, index: str, what: str) -> bool:
    """Refuse a place that holds anything but `what`. Return whether it exists."""
    found = folder.info()
    if found.is_file:
        raise FormatError(
            f"{folder.shown}: This is a file, but {what} is a folder. Remove it, or choose another name."
        )
    if found.type == fs.FileType.NotFound:
        if folder.is_local and not os.path.isdir(os.path.dirname(folder.path())):
            raise FormatError(f"{folder.shown}: Cannot write here. The folder above it does not exist.")
        return False
    names = folder.entries()
    if index not in names and not all(map(_OURS.fullmatch, names)):
        raise FormatError(
            f"{folder.shown}: This folder is not empty, and is not {what}. Choose another name."
        )
    return True


@contextmanager
def drafting(folder: Folder, index: str, what: str) -> Iterator[Draft]:
    """Yield a draft. Unless it is committed, the folder ends as it was."""
    existed, draft = check_target(folder, index, what), Draft(folder, index)
    try:
        folder.make(draft.prefix)
        folder.write(draft.name(_MARK), b".")
        yield draft
    finally:
        if not draft.committed:
            draft.discard()
            if not existed and folder.is_local:
                with suppress(OSError):
                    os.rmdir(folder.path())
