"""Decorators for kernels, and for the functions and tuples that they use."""

import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from raybp._numba.deferred import Deferred, compat

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


class Helper(Deferred):
    """A function that kernels call. A GPU's kernels compile `function` for themselves."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(lambda: compat.compile_helper(function, **options))
        self.function, self.is_inlined = function, bool(options.get("forceinline"))


def _for_kernels(function: Function, **options: Any) -> Function:
    return cast(Function, Helper(function, options))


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
    return _for_kernels(function, inline="always")


def reduction(function: Function) -> Function:
    """Compile a helper that only sums, in any order, so that it can use the vector units."""
    return _for_kernels(function, forceinline=True, fastmath={"contract", "reassoc"})


def by_reference(named_tuple: Class) -> Class:
    """Make kernels take this NamedTuple as a pointer. They can read its fields, but not build one.

    By value, a tuple of 20 arrays is 140 arguments to every helper.
    If its first field is `converted`, some zeroed Longs, it is checked and converted only once and kept there. Each
    such tuple needs an array of its own.
    """
    cast(Any, named_tuple).by_reference = True
    return named_tuple


class Kernel:
    """A function that Python calls, with the one signature that its annotations give. It loads on first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function
        self._entry: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        return (self._entry or self.load())(*arguments)

    def load(self) -> Callable[..., Any]:
        with self._lock:
            if self._entry is None:
                from raybp._numba.cache import cached

                function = self._function
                constants = [cell.cell_contents for cell in function.__closure__ or ()]
                name = function.__name__ + "".join(f"_{int(c)}" for c in constants if isinstance(c, int))
                code = cached(function.__module__, name, lambda: compat.compile_kernel(function))
                entry, self.address = code.load()
                self._entry = entry
            return self._entry


def kernel(function: Function) -> Function:
    return cast(Function, Kernel(function))


def address_of(function: Callable[..., Any]) -> int:
    """Return what `call_kernel` needs to call a kernel."""
    cast(Kernel, function).load()
    return cast(Kernel, function).address
