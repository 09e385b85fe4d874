"""Locks that end with their process, and temporary files that the next process clears after a kill."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[bool | None]:
    """Lock a file or folder. Yield True, False if it is taken or gone, or None where there are no locks."""
    held: bool | None = None
    with ExitStack() as cleanup:
        try:
            import fcntl  # Windows has none.

            descriptor = os.open(path, (os.O_RDONLY if path.is_dir() else os.O_RDWR) | os.O_NOFOLLOW)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing is not enough, since a forked child may have the file open too.
            cleanup.callback(in_this_process(fcntl.flock), descriptor, fcntl.LOCK_UN)
            held = os.path.samestat(os.fstat(descriptor), path.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        except (ImportError, OSError):
            pass
        yield held


def in_this_process(cleanup: Callable[..., object]) -> Callable[..., object]:
    """Return a function that does nothing in a forked child, which does not own what it inherits."""
    owner = os.getpid()
    return lambda *arguments: cleanup(*arguments) if os.getpid() == owner else None


def remove(path: Path) -> None:
    """Remove a file or a folder, as far as that is possible."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def temporary(folder: Path, prefix: str, suffix: str, create: Callable[[Path], object]) -> Iterator[Path]:
    """Yield a new file or folder with a random name, locked until the block ends and then removed."""
    discard = in_this_process(remove)
    while True:
        path = folder / f"{prefix}{os.urandom(6).hex()}{suffix}"
        try:
            create(path)
            with locked(path, wait=True) as held:
                if held is not False:  # Another process may have cleared it just before it was locked.
                    yield path
                    return
        finally:
            discard(path)


def clear_abandoned(folder: Path, prefix: str, suffix: str) -> None:
    """Remove what `temporary` made for processes that have since died."""
    pattern = re.compile(re.escape(prefix) + "[0-9a-f]{12}" + re.escape(suffix))
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with locked(folder / name) as held:
                if held:
                    remove(folder / name)
