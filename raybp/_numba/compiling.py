"""Decorators that compile kernels safely.

numba's cache can return wrong numbers in two ways, and `kernel` closes both. Processes that compile
different signatures of one function poison it, so a kernel has the one signature its annotations give.
It also misses changes to helpers in other files, so a kernel's cache name holds a digest of them.
"""

import ast
import filecmp
import hashlib
import importlib.util
import os
import re
import sys
import threading
import time
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, update_wrapper
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types

from raybp._numba.compat import OPTIONS, Reference, compile_helper, compile_kernel
from raybp.files.locks import locked
from raybp.limits import current_limits

Function = TypeVar("Function", bound=Callable[..., Any])

# Of the fast-math flags only fused multiply-add is safe everywhere: the others assume no infinities, or
# reorder products into underflow.
_FUSED = {"contract"}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^(?:from [\w.]+ )?import (?:\([^)]*\)|\w.*)", re.MULTILINE)
_LONGEST_WAIT = 120.0  # Seconds. A process that compiles for longer may have been suspended.
_PARSING = threading.Lock()  # In Python 3.11, two threads in ast.parse can fail each other.


def _for_kernels(function: Function, **options: Any) -> Function:
    options = {"fastmath": _FUSED, "no_cpython_wrapper": True, **OPTIONS, **options}
    return cast(Function, compile_helper(function, **options))


def helper(function: Function) -> Function:
    """Compile a function that kernels call. To keep compiling quick, only an `inlined` caller inlines it."""
    return _for_kernels(function)


def compact_helper(function: Function) -> Function:
    """Compile a helper once and small: its loops are too short to unroll, or it is seldom called."""
    vars(function)["compact"] = True
    return _for_kernels(function, forceinline=False)


def inlined(function: Function) -> Function:
    """Compile a small function into its callers."""
    return _for_kernels(function, forceinline=True)


def view(function: Function) -> Function:
    """Paste in a helper that returns part of an array, which a call cannot do without reference counts."""
    return cast(Function, numba.njit(inline="always", **OPTIONS)(function))


def reduction(function: Function) -> Function:
    """Compile a helper that only sums, in any order, so that it can use the vector units."""
    return _for_kernels(function, forceinline=True, fastmath=_FUSED | {"reassoc"})


class Kernel:
    """A function that Python calls, compiled on first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function
        self._compiled: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load())(*arguments)

    def load(self) -> Callable[..., Any]:
        with self._lock:
            if self._compiled is None:
                function = _with_installed_cache(self._function)
                hints = typing.get_type_hints(function, include_extras=True)
                # Building a named tuple runs Python code, and numba crashes if Ctrl-C lands there.
                assert not hasattr(hints.pop("return"), "_fields"), "A kernel returns only plain values."
                constants = [cell.cell_contents for cell in function.__closure__ or ()]
                variant = "".join(f"_{int(value)}" for value in constants if isinstance(value, int))
                name = f"{function.__name__}{variant}_{source_digest(function.__module__)}"
                signature = tuple(map(_numba_type, hints.values()))
                self._compiled, self.address = compile_kernel(
                    function, signature, name, _turn_to_compile, fastmath=_FUSED
                )
            return self._compiled


def _with_installed_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let the copy of raybp that came with a job use the cache of a node's own copy, if that has the same file."""
    own = Path(function.__code__.co_filename)
    if os.environ.get("RAYBP_SENT") and own.is_relative_to(_ROOT):
        for other in (Path(folder, own.relative_to(_ROOT)) for folder in sys.path):
            if (
                os.access(other, os.R_OK)
                and not other.samefile(own)
                and filecmp.cmp(other, own, shallow=False)
            ):
                function.__code__ = function.__code__.replace(co_filename=str(other))  # numba goes by this.
                break
    return function


@contextmanager
def _turn_to_compile(folder: Path | None) -> Iterator[None]:
    """Wait until no other process is compiling into this cache folder, since it may be at the same kernel."""
    deadline = time.monotonic() + _LONGEST_WAIT
    with current_limits().compiling.timing():
        while True:
            with locked(folder.resolve()) if folder and folder.is_dir() else nullcontext() as held:
                if held is not False or time.monotonic() > deadline:
                    yield
                    return
            time.sleep(0.05)


def kernel(function: Function) -> Function:
    return cast(Function, Kernel(function))


def address_of(function: Callable[..., Any]) -> int:
    """Return what `call_kernel` needs to call a kernel."""
    cast(Kernel, function).load()
    return cast(Kernel, function).address


@cache
def source_digest(module: str) -> str:
    """Digest a module's source with that of every module of raybp that it imports, directly or not."""
    found = [module]
    for each in found:
        found += sorted(_imports(each).difference(found))
    return hashlib.sha256(b"".join(_source_file(each).read_bytes() for each in found)).hexdigest()[:10]


@cache
def _imports(module: str) -> set[str]:
    names = []
    with _PARSING:  # Parsing whole modules would slow every start.
        tree = ast.parse(b"\n".join(_IMPORT.findall(_source_file(module).read_bytes())))
    for node in tree.body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return {name for name in names if name.startswith("raybp.") and _source_file(name).is_file()}


def _source_file(module: str) -> Path:
    path = _ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def _numba_type(hint: Any) -> types.Type:
    if hint in _SCALARS:
        return _SCALARS[hint]
    if hasattr(hint, "_fields"):
        fields = typing.get_type_hints(hint, include_extras=True).values()
        named = types.BaseTuple.from_types([_numba_type(field) for field in fields], hint)
        return Reference(named) if hasattr(hint, "by_reference") else named
    readonly = typing.get_origin(hint) is typing.Annotated
    array = typing.get_args(hint)[0] if readonly else hint
    scalar = typing.get_args(array)[-1]
    dtype = np.dtype((typing.get_args(scalar) or (scalar,))[0])
    return types.Array(numba.from_dtype(dtype), 1, "C", readonly=readonly)
