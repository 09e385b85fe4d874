"""Compiles a user's priority(residual, sent). numba is imported only for a schedule that has one."""

import inspect
import math
import threading
from collections import namedtuple
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numba
import numpy as np

from raybp.errors import InputError
from raybp.limits import current_limits
from raybp.runtime.group import Cache

_COMPILED = Cache()  # Each query gets a copy of its schedule, and on actors a new copy of the code.
_KEPT = 64
_COMPILING = threading.Lock()  # Shards on threads all ask at once.


def compiled_priority(schedule: Any) -> Any:
    """Return a numba cfunc. A method may read numbers from `self`, which become constants."""
    function, own = schedule.priority, None
    if inspect.ismethod(function):
        owner, function = function.__self__, function.__func__
        found = {name: getattr(owner, name, None) for name in function.__code__.co_names}
        numbers = {name: value for name, value in found.items() if isinstance(value, int | float | np.number)}
        fields: Any = namedtuple("Schedule", [*numbers, "is_schedule"], rename=True)  # type: ignore[misc]
        # numba goes by these names, which may start with an underscore.
        fields._fields = *numbers, "is_schedule"  # type: ignore[assignment]
        own = fields._make([*numbers.values(), True])
    function = getattr(function, "py_func", function)  # The user may have compiled it.
    try:
        used = inspect.getclosurevars(function)
        constants = (
            *used.nonlocals.values(),
            *used.globals.values(),
            function.__defaults__,
            own and own._fields,
            own,
        )
        key = function.__code__, *(each if isinstance(each, Hashable) else object() for each in constants)
        make = partial(current_limits().compiling.run, partial(_compile, function, own))
        with _COMPILING:
            return _COMPILED.get("priority", key, make, _KEPT)
    except (numba.errors.NumbaError, TypeError) as error:
        cause = " ".join(
            [line for line in str(error).splitlines() if line and "mode pipeline" not in line][:3]
        )
        raise InputError(
            f"The priority of {type(schedule).__name__} must be a function of (residual, sent) that returns a number, "
            f"and that numba can compile: {cause}"
        ) from None


def _compile(function: Callable[..., float], own: Any) -> Any:
    inner, first = numba.njit(error_model="numpy")(function), () if own is None else (own,)
    # Here its errors name its own lines.
    inner.compile((*map(numba.typeof, first), numba.float64, numba.int64))

    def guarded(residual: float, sent: int) -> float:
        try:
            return inner(*(first + (residual, sent)))  # noqa: RUF005
        except Exception:  # It cannot pass through a kernel.
            return math.nan

    return numba.cfunc("float64(float64, int64)")(guarded)
