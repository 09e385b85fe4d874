"""Stand-ins for what only compiling needs. Importing numba takes longer than all the rest of a small command."""

import importlib
from collections.abc import Callable
from functools import cached_property
from typing import Any


class Deferred:
    """Makes an object when it is first used, and passes on its attributes."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @cached_property
    def made(self) -> Any:
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module ask for these.
            raise AttributeError(name)
        return getattr(self.made, name)

    def __call__(self, *arguments: Any) -> Any:
        return self.made(*arguments)

    @property
    def _numba_type_(self) -> Any:
        return compat.type_of(self.made)


compat: Any = Deferred(lambda: importlib.import_module("raybp._numba.compat"))
types: Any = Deferred(lambda: compat.types)


def intrinsic(function: Callable[..., Any], prefer_literal: bool = False) -> Any:
    """numba's decorator of this name."""
    return Deferred(lambda: compat.intrinsic(prefer_literal=prefer_literal)(function))


def literal_intrinsic(function: Callable[..., Any]) -> Any:
    """An intrinsic that sees the values of constant arguments."""
    return intrinsic(function, prefer_literal=True)
