"""Replaces a folder of files, such as a store or a result, as a whole.

A writer puts its files in a subfolder of its own, the staged write, and commits by moving an index into place.
Only one writer commits at a time. Whatever it makes visible is moved out of its staged write, so a writer that
was taken for dead, and had its staged write removed, can do no harm if it wakes.
"""

import ctypes
import json
import os
import random
import re
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raybp.errors import FormatError, RaybpError, RunError, StorageError
from raybp.files.folder import Folder, Written
from raybp.files.locks import locked, remove
from raybp.files.remote import impatient
from raybp.files.writing import unsent_place

# A writer on another machine is taken for dead when its commit has stood still for so long.
PATIENCE_SECONDS = 10.0
_MOST_SECONDS_ASLEEP = 0.2  # Writers that claim at once wait for random times, so that one gets ahead.

_STAGED = re.compile(r"_raybp-([0-9a-f]{12})")
_CLAIM = re.compile(r"_raybp-([0-9a-f]{12})\.lock")
PART_NAME = re.compile(r"part-\d+-[0-9a-f]{12}\.parquet|_part-\d+-[0-9a-f]{12}\.(npz|index)")
_STOP = re.compile(r"incomplete-[0-9a-f]{12}\.parquet")
_PARTIAL = re.compile(r"\.[0-9a-f]{12}\.(tmp|_raybp-.*|incomplete-.*)")
_OURS = re.compile("|".join(each.pattern for each in (_STAGED, _CLAIM, PART_NAME, _STOP, _PARTIAL)))
_MARK = "writing"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class FolderFormat:
    """A kind of folder, known by the `name` that its JSON `index` gives as its format."""

    what: str
    index: str
    name: str
    version: int

    def damaged(self, folder: Folder) -> FormatError:
        return FormatError(
            f"{folder.label(self.index)}: The file is damaged. Restore it from a copy, or write it all again."
        )

    def read(self, folder: Folder) -> dict[str, Any]:
        """Return the index, without its format and version. Later versions only add to it."""
        if folder.has(""):
            raise FormatError(f"{folder.shown}: This is not {self.what}. It is a file, not a folder.")
        names = set(folder.entries())
        if any(map(_STOP.fullmatch, names)):
            raise FormatError(f"{folder.shown}: A write here is under way, or was cut short. Write it again.")
        if (saved := self._own_index(folder, names)) is None:
            cause = f"It has no {self.index} that raybp wrote" if names else "It is empty or does not exist"
            raise FormatError(f"{folder.shown}: This is not {self.what}. {cause}.")
        if "version" not in saved:
            raise self.damaged(folder)
        format, version = saved.pop("format"), saved.pop("version")
        if type(version) is not int or not 1 <= version <= self.version:
            raise FormatError(
                f"{folder.label(self.index)}: This is {format!r} version {version!r}, but this raybp reads "
                f"{self.name!r} up to version {self.version}. A later version needs a later raybp."
            )
        return saved

    def check_target(self, folder: Folder) -> bool:
        """Refuse a place that holds anything else. Return whether it exists."""
        if folder.has(""):
            raise FormatError(
                f"{folder.shown}: This is a file, but {self.what} is a folder. Remove it, or choose another name."
            )
        if folder.is_local and not os.path.isdir(os.path.dirname(folder.path())):
            raise FormatError(f"{folder.shown}: Cannot write here. The folder above it does not exist.")
        names = set(folder.entries())
        if not all(map(_OURS.fullmatch, names)) and self._own_index(folder, names) is None:
            raise FormatError(
                f"{folder.shown}: This folder is not empty, and is not {self.what}. Choose another name."
            )
        return folder.is_local and os.path.isdir(folder.path())

    def _own_index(self, folder: Folder, names: set[str]) -> dict[str, Any] | None:
        """Return the index if raybp wrote it. One that is damaged, but lies among raybp's files, reads as {}."""
        if self.index not in names:
            return None
        content = folder.read(self.index)
        with suppress(ValueError, AttributeError, RecursionError):
            saved = json.loads(content)
            return saved if saved.get("format") == self.name else None
        return {} if any(map(_OURS.fullmatch, names)) else None


class StagedWrite:
    """One writer's new files, in a subfolder beside the old ones. Other processes may write them."""

    def __init__(self, folder: Folder, format: FolderFormat, token: str | None = None) -> None:
        self.folder, self._format = folder, format
        self.token = token or os.urandom(6).hex()
        self.prefix = f"_raybp-{self.token}"  # Readers of a Parquet folder pass over names that start with _.
        self.exclusive = False  # Whether a lock keeps out this machine's other writers.
        self.committed = False
        self._is_spared = False  # It may hold the only copy of some files, old or new.
        self._is_original = True  # Not a copy in another process.
        # On this machine, for files that an object store did not take.
        self._unsent: StagedWrite | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_original": False, "_unsent": None}

    def name(self, file: str) -> str:
        return f"{self.prefix}/{file}"

    def part_name(self, number: int, file: Written) -> str:
        """Return a file's name once it has left the staged write. Readers of Parquet pass over the others."""
        suffix = file.name.rpartition(".")[2]
        return f"{'_' * (suffix != 'parquet')}part-{number:05}-{self.token}.{suffix}"

    def is_in_reach(self) -> bool:
        """Whether this process sees the same folder as the one that began the staged write, and may write to it."""
        with suppress(RaybpError), impatient():
            return self.folder.has(self.name(_MARK)) and bool(self.folder.write(self.name(_MARK), b"."))
        return False

    def write_part(self, name: str, content: Any) -> Written:
        """Write a file of a result. If an object store does not take it, the writer that began holds on to it."""
        try:
            return self.folder.write(name, content)
        except StorageError:
            if not self._is_original:
                raise
            return self._local_copy().folder.write(name, content)

    def commit(self, index: dict[str, Any], files: Sequence[Written], *, as_parts: bool = False) -> None:
        """Switch to these files, and remove all others. Some may be those of earlier writes.

        as_parts: the files leave the staged write and get their `part_name`, so that they read as one Parquet table.
        They are then a run's result, which is kept on this machine if an object store fails.
        """
        try:
            if unsent := self._unsent:
                for file in (file for file in files if unsent.folder.has(file.name)):
                    self.folder.write(file.name, unsent.folder.read(file.name))
            self._commit(index, files, as_parts)
        except StorageError as error:
            if not as_parts:
                raise
            if not self.committed:
                self._is_spared = True
                raise StorageError(f"{error} {self._rescue(index, files)}") from None
        if self._unsent:
            remove(Path(self._unsent.folder.location).parent)

    def _local_copy(self) -> "StagedWrite":
        if self._unsent is None:
            self._unsent = StagedWrite(Folder(unsent_place(self.folder.location)), self._format, self.token)
            self._unsent.folder.make(self.prefix)
            self._unsent.folder.write(self.name(_MARK), b".")
        return self._unsent

    def _rescue(self, index: dict[str, Any], files: Sequence[Written]) -> str:
        """Put the result together on this machine, as far as its files can be had. Return where it is."""
        local = self._local_copy()
        place = f"on {socket.gethostname()} in {local.folder.location}"
        try:
            self._gather({file.name: self.part_name(number, file) for number, file in enumerate(files)})
        except RaybpError:
            local.folder.write(self.name(self._format.index), self._index_text(index))
            return (
                f"The result's files are kept, some in {self.folder.label(self.prefix)} and the rest {place}."
            )
        local.commit(index, files, as_parts=True)
        return f"The result is kept {place}."

    def _gather(self, moves: dict[str, str]) -> None:
        """Copy files to this machine, whether or not they have been moved to their final names."""
        local = self._local_copy().folder
        for name in (name for name in moves if not local.has(name)):
            local.write(name, self.folder.read(name if self.folder.has(name) else moves[name]))

    def _index_text(self, index: dict[str, Any]) -> bytes:
        format = self._format
        return json.dumps(
            {"format": format.name, "version": format.version, **index}, allow_nan=False
        ).encode()

    def _commit(self, index: dict[str, Any], files: Sequence[Written], as_parts: bool) -> None:
        folder, format = self.folder, self._format
        self._check([])
        folder.write(self.name(format.index), self._index_text(index))
        moves = {file.name: self.part_name(number, file) for number, file in enumerate(files) if as_parts}
        kept: dict[str, set[str]] = {}
        for prefix, _, name in (file.name.partition("/") for file in files if not self._owns(file)):
            kept.setdefault(prefix, set()).add(name)
        with self._turn() as names:
            self._check(list(filter(self._owns, files)))
            if as_parts and self._swap_folders(moves, names):
                self.committed = True
                return
            if as_parts:
                self._swap_parts(moves, names)
            else:
                self._move_index()
            folder.remove(self.prefix if as_parts else self.name(_MARK))
            for name in filter(_OURS.fullmatch, names):
                if not (found := _STAGED.fullmatch(name)):
                    folder.remove(name)
                elif name in kept:
                    for file in folder.entries(name).keys() - kept[name]:
                        folder.remove(f"{name}/{file}")
                elif name != self.prefix:
                    StagedWrite(folder, format, found[1]).discard()

    def discard(self) -> None:
        """Make sure that the staged write is never committed, and remove it unless it already has been."""
        with suppress(RaybpError):
            self.folder.remove(self.name(_MARK))
            self.folder.remove(self.name(self._format.index))
            if not self._is_current():
                self.folder.remove(self.prefix)

    def _owns(self, file: Written) -> bool:
        return file.name.startswith(self.prefix)

    def _is_current(self) -> bool:
        index = self._format.index
        return self.folder.has(index) and self.token.encode() in self.folder.read(index)

    def _check(self, files: Sequence[Written]) -> None:
        sizes = {self.name(name): each.size for name, each in self.folder.entries(self.prefix).items()}
        if self.name(_MARK) not in sizes or any(sizes.get(file.name) != file.size for file in files):
            raise _busy(self.folder)

    @contextmanager
    def _turn(self) -> Iterator[set[str]]:
        """Wait until no other writer is committing, and yield the folder's entries at that moment.

        Object stores have no locks. A writer therefore puts down a claim, and goes on only if it then sees
        no other: of two that claim at once, at least one sees both, withdraws and tries again later.
        """
        folder, claim, host = self.folder, f"{self.prefix}.lock", socket.gethostname().encode()
        progress, dead = set[str](), {claim}
        since: dict[str, float] = {}
        try:
            while True:
                folder.write(claim, host)
                names = set(folder.entries()) - dead
                if not (rivals := {each[0]: each[1] for each in map(_CLAIM.fullmatch, names) if each}):
                    break
                folder.remove(claim)
                if (parts := set(filter(PART_NAME.fullmatch, names))) != progress:
                    progress, since = parts, {}
                since = {rival: since.get(rival, time.monotonic()) for rival in rivals}
                for rival, token in rivals.items():
                    with suppress(FormatError):  # The claim may have been withdrawn by now.
                        silent = time.monotonic() - since[rival] > PATIENCE_SECONDS
                        if silent or (self.exclusive and folder.read(rival) == host):
                            StagedWrite(folder, self._format, token).discard()
                            folder.remove(rival)
                            dead.add(rival)
                time.sleep(random.SystemRandom().uniform(0, _MOST_SECONDS_ASLEEP))
            yield names
        finally:
            folder.remove(claim)

    def _move_index(self) -> None:
        try:
            self.folder.move(self.name(self._format.index), self._format.index)
        except RaybpError:
            if not self._is_current():  # An object store copies and then deletes, and only the copy matters.
                raise
        self.committed = True

    def _swap_folders(self, moves: dict[str, str], names: set[str]) -> bool:
        """Exchange the whole folder for a new one in one step, as Linux can. Return whether that was done."""
        index = self._format.index
        if not self.exclusive or index not in names or not all(map(_OURS.fullmatch, names - {index})):
            return False
        old = Path(os.path.realpath(self.folder.path()))
        new = old.with_name(f".{old.name}.raybp-swap")
        with ExitStack() as held, suppress(OSError, AttributeError):
            remove(new)
            new.mkdir()
            # The lock lasts until the old files, which end up under this name, are gone.
            held.enter_context(locked(new))
            held.callback(remove, new)
            if Path.cwd().is_relative_to(old):
                return False
            os.chown(new, old.stat().st_uid, old.stat().st_gid)
            shutil.copystat(old, new)
            for source, target in (*moves.items(), (self.name(index), index)):
                os.link(old / source, new / target)
            exchange = ctypes.CDLL(None).renameat2
            return exchange(_AT_FDCWD, bytes(old), _AT_FDCWD, bytes(new), _RENAME_EXCHANGE) == 0
        return False

    def _swap_parts(self, moves: dict[str, str], names: set[str]) -> None:
        """Move all the old parts out, and then the new ones in. After a failure, move them back.

        Meanwhile a file that is not Parquet stops readers, who would take some of the rows for all.
        """
        folder, stop = self.folder, f"incomplete-{self.token}.parquet"
        old, can_undo = sorted(filter(PART_NAME.fullmatch, names)), True
        folder.delete(self.name(_MARK))  # If deleting is forbidden, fail before anything has changed.
        try:
            folder.write(stop, b"raybp is replacing this result, or was killed. Write the result again.\n")
            for name in old:
                folder.move(name, self.name(name))
            for source, target in moves.items():
                folder.move(source, target)
            self._move_index()
        except StorageError:
            can_undo = False
            self._gather(moves)  # Undoing deletes the new parts.
            can_undo = True
            raise
        finally:
            if can_undo and not self.committed and not self._is_current():
                for name in filter(folder.has, moves.values()):
                    folder.delete(name)
                # A writer that was taken for dead finds no staged write, and so has nothing to move back.
                for name in folder.entries(self.prefix).keys() & old:
                    folder.move(self.name(name), name)
            is_torn = len(set(map(folder.has, old))) > 1
            if folder.has(stop) and not is_torn:
                folder.delete(stop)


def _busy(folder: Folder) -> RunError:
    return RunError(
        f"{folder.shown}: Another run is writing here, or has removed this run's files. Let it finish, or "
        "write somewhere else."
    )


@contextmanager
def staged_write(folder: Folder, format: FolderFormat) -> Iterator[StagedWrite]:
    """Yield a staged write. Unless it is committed, the folder ends as it was."""
    existed, staged = format.check_target(folder), StagedWrite(folder, format)
    folder.make("")
    with ExitStack() as stack:
        held = folder.is_local and stack.enter_context(locked(Path(os.path.realpath(folder.path()))))
        if folder.is_local and held is False:
            raise _busy(folder)
        staged.exclusive = bool(held)
        try:
            folder.make(staged.prefix)
            folder.write(staged.name(_MARK), b".")
            yield staged
        finally:
            if not staged.committed and not staged._is_spared:
                staged.discard()
                if not existed and folder.is_local:
                    with suppress(OSError):
                        os.rmdir(folder.path())
