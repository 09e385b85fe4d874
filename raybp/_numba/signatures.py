"""The types of a kernel's arguments, from its annotations."""

import typing
from collections.abc import Callable
from typing import Any

import numpy as np


def argument_types(
    function: Callable[..., Any],
    types: Any,
    array: Callable[[np.dtype, bool], Any],
    reference: Callable[[Any], Any],
) -> tuple[Any, ...]:
    """array(dtype, readonly) and reference(named tuple) give the types that differ between CPU and GPU."""
    scalars = {int: types.int64, float: types.float64, bool: types.boolean}

    def type_of(hint: Any) -> Any:
        if hint in scalars:
            return scalars[hint]
        if hasattr(hint, "_fields"):
            fields = typing.get_type_hints(hint, include_extras=True).values()
            named = types.BaseTuple.from_types([type_of(field) for field in fields], hint)
            return reference(named) if hasattr(hint, "by_reference") else named
        readonly = typing.get_origin(hint) is typing.Annotated
        scalar = typing.get_args(typing.get_args(hint)[0] if readonly else hint)[-1]
        return array(np.dtype((typing.get_args(scalar) or (scalar,))[0]), readonly)

    hints = typing.get_type_hints(function, include_extras=True)
    # Building a named tuple would run Python code.
    assert not hasattr(hints.pop("return"), "_fields"), "A kernel returns only plain values."
    return tuple(map(type_of, hints.values()))
