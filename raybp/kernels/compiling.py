"""Decorators that compile kernels safely.

numba's cache can return wrong numbers in two ways, and `kernel` closes both. Processes that compile
different signatures of one function poison it, so a kernel has the one signature its annotations give.
It also misses changes to helpers in other files, so a kernel's cache name holds a digest of them.
"""

import hashlib
import re
import threading
import typing
from collections.abc import Callable
from functools import cache, update_wrapper
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.compiler import Compiler

from raybp.kernels.extensions import Reference

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. Of the fast-math flags only fused
# multiply-add is safe everywhere: the others assume no infinities, or reorder products into underflow.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_FUSED = {"contract"}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


class _HelperCompiler(Compiler):
    """Leaves optimising to the kernel that links a helper in. numba would redo it at every depth of call."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library = _new_library(self, function)
        library._optimize_final_module = lambda: None
        if not self.state.flags.forceinline:
            add_module = library.add_ir_module
            library.add_ir_module = lambda module: add_module(_never_inlined(module, function.__name__))
        return super().compile_extra(function)


class _KernelCompiler(Compiler):
    """Keeps a kernel's copies of its helpers private.

    The process that compiles it would otherwise call the unoptimised ones, which are slower and round
    differently from those that later processes load from the cache.
    """

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library = _new_library(self, function)
        optimize = library._optimize_final_module

        def optimize_and_hide() -> None:
            optimize()
            for each in library._final_module.functions:
                if each.linkage.name == "linkonce_odr":
                    each.linkage = "internal"

        library._optimize_final_module = optimize_and_hide
        return super().compile_extra(function)


def _new_library(compiler: Compiler, function: Callable[..., Any]) -> Any:
    library = compiler.state.library = compiler.state.targetctx.codegen().create_library(
        function.__qualname__
    )
    library.enable_object_caching()
    return library


def _never_inlined(module: Any, name: str) -> Any:
    for function in module.functions:
        if name in function.name and function.blocks and "alwaysinline" not in function.attributes:
            function.attributes.add("noinline")
    return module


def _for_kernels(function: Function, **options: Any) -> Function:
    options = {"fastmath": _FUSED, "no_cpython_wrapper": True, **_OPTIONS, **options}
    return cast(Function, numba.njit(pipeline_class=_HelperCompiler, **options)(function))


def helper(function: Function) -> Function:
    """Compile a function that kernels call. It is never inlined, which keeps compiling quick."""
    return _for_kernels(function)


def inlined(function: Function) -> Function:
    """Compile a small function into its callers."""
    return _for_kernels(function, forceinline=True)


def view(function: Function) -> Function:
    """Paste in a helper that returns part of an array, which a call cannot do without reference counts."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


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
                function = self._function
                hints = typing.get_type_hints(function, include_extras=True)
                signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
                constants = [cell.cell_contents for cell in function.__closure__ or ()]
                variant = "".join(f"_{int(value)}" for value in constants if isinstance(value, int))
                module = function.__module__.rpartition(".")[2]
                function.__qualname__ = f"{function.__name__}{variant}_{_source_digest(module)}"
                self._compiled = numba.njit(
                    [signature], cache=True, fastmath=_FUSED, pipeline_class=_KernelCompiler, **_OPTIONS
                )(function)
            return self._compiled


def kernel(function: Function) -> Function:
    return cast(Function, Kernel(function))


def preload(*kernels: Callable[..., Any]) -> None:
    """Fill the cache now, so that actors on this machine do not all compile the same code."""
    for each in kernels:
        cast(Kernel, each).load()


@cache
def _source_digest(module: str) -> str:
    """Digest a kernel module's source with that of the kernel modules it imports."""
    source = (Path(__file__).parent / f"{module}.py").read_text(encoding="utf-8")
    imported = re.findall(r"^from raybp\.kernels\.(\w+) import", source, re.MULTILINE)
    return hashlib.sha256("".join([source, *map(_source_digest, imported)]).encode()).hexdigest()[:10]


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
