"""Kernels' machine code on disk.

numba's own cache misses changes to helpers in other files, crashes on a damaged file, and cannot be read without
importing numba. Here a file's name holds a digest of all that its code depends on, and its content a checksum.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import llvmlite
import msgpack
from llvmlite import binding

from raybp._numba.machine_code import MachineCode
from raybp.files.locks import locked
from raybp.limits import current_limits

_ROOT = Path(__file__).parents[2]
_COMPILER = "raybp._numba.compat"
_IMPORT = re.compile(r"\n(?:from ([\w.]+) )?import (\((?:[^)#]+|#.*)*|\w.*)")
_SETTINGS = "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT", "NUMBA_BOUNDSCHECK"
_LONGEST_WAIT = 120.0  # Seconds. A process that compiles for longer may have been suspended.


def cached(module: str, name: str, compile_it: Callable[[], MachineCode]) -> MachineCode:
    """Return a kernel's code, compiling it only if no other process has."""
    file = f"{name}-{source_digest(module)}-{_machine_digest()}.kernel"
    paths = [root / module / file for root in _roots()]
    if code := next(filter(None, map(_read, paths)), None):
        return code
    path = next((each for each in paths if _make_writable(each.parent)), None)
    return current_limits().compiling.run(partial(_compile_once, path, compile_it) if path else compile_it)


def _compile_once(path: Path, compile_it: Callable[[], MachineCode]) -> MachineCode:
    with _turn(path.parent):
        return _read(path) or _write(path, compile_it())


def _roots() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "raybp")]
    own = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "raybp")
    packages = [_ROOT / "raybp"]
    if os.environ.get("RAYBP_SENT"):  # This copy came with a job, and goes with it. A node may have its own.
        found = (Path(folder, "raybp").absolute() for folder in sys.path)
        packages = [each for each in found if each not in packages and os.path.isfile(each / "__init__.py")]
    return [*(each / "__pycache__" for each in packages), *[own] * own.is_absolute()]


def _make_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Wait until no other process is compiling into this folder, since it may be at the same kernel."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        with locked(folder.resolve()) as held:
            if held is not False or time.monotonic() > deadline:
                yield
                return
        time.sleep(0.05)


def _read(path: Path) -> MachineCode | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return MachineCode(*msgpack.unpackb(content[32:]))
    return None


def _write(path: Path, code: MachineCode) -> MachineCode:
    content, temporary = msgpack.packb(code), path.with_suffix(f".{os.urandom(6).hex()}")
    with contextlib.suppress(OSError):  # On a full disk, the next process compiles again.
        try:
            temporary.write_bytes(hashlib.sha256(content).digest() + content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    return code


@cache
def _machine_digest() -> str:
    """Machines of different types can share a folder."""
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features()
    versions = llvmlite.__version__, sys.implementation.cache_tag
    return _digest(repr((processor, versions, [os.environ.get(each) for each in _SETTINGS])).encode())


@cache
def source_digest(module: str) -> str:
    """Digest a module's source with the compiler's, and with every module of raybp that either imports."""
    found = [module, _COMPILER]
    for each in found:
        found += sorted(_read_source(each)[1].difference(found))
    return _digest("".join(_read_source(each)[0] for each in found).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@cache
def _read_source(module: str) -> tuple[str, set[str]]:
    """Return a module's digest, and what it imports from raybp."""
    source, names = Path(_source_file(module)).read_bytes(), set[str]()
    for base, listed in _IMPORT.findall("\n" + source.decode()):  # Parsing would slow every start.
        if base.startswith((".", "raybp")):
            base = importlib.util.resolve_name(base, module.rpartition(".")[0])
            is_package = _source_file(base).endswith("__init__.py")
            names.update([base, *(f"{base}.{name}" for name in re.findall(r"\w+", listed) if is_package)])
        elif not base:
            names.update(re.findall(r"[\w.]+", listed))
    return _digest(source), {n for n in names if n.startswith("raybp.") and os.path.isfile(_source_file(n))}


def _source_file(module: str) -> str:
    path = os.path.join(_ROOT, *module.split("."))
    return os.path.join(path, "__init__.py") if os.path.isdir(path) else f"{path}.py"
