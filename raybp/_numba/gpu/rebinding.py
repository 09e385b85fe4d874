"""Copies of kernels' helpers in which other functions stand for some of those that they call."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from raybp._numba.compiling import Helper
from raybp._numba.deferred import Deferred


class Rebinder:
    """replacements: what stands for a helper or an intrinsic. A plain function there is rebound in turn.

    prepare(function, inlined): makes a copy fit to be called from a kernel.
    """

    def __init__(self, replacements: dict[Any, Any], prepare: Callable[[FunctionType, bool], Any]) -> None:
        self._replacements, self._prepare = replacements, prepare
        self._made: dict[Any, Any] = {}

    def rebound(self, function: Any) -> FunctionType:
        """Return a copy of a function that calls the copies of its helpers."""
        known = function.__globals__
        names = {name: self._copy(known[name]) for name in function.__code__.co_names if name in known}
        names |= {"__name__": function.__module__, "__builtins__": __builtins__}
        return FunctionType(function.__code__, names, function.__name__, None, function.__closure__)

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, Deferred | FunctionType):
            return value
        if value not in self._made:
            new = self._replacements.get(value, value)
            if isinstance(new, Helper):
                new = self._prepare(self.rebound(new.function), new.is_inlined)
            elif isinstance(new, FunctionType):
                new = self._prepare(self.rebound(new), True)
            self._made[value] = new
        return self._made[value]
