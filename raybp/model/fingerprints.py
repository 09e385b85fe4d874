"""Digests that tell whether saved messages belong to the model, query and schedule at hand."""

import dataclasses
import hashlib
from types import FunctionType
from typing import Any

import numpy as np

_DEEPEST = 10  # A user's object may refer to itself.


def digest(*things: Any) -> str:
    """Return a digest of arrays, plain values, and containers and objects made of them."""
    state = hashlib.sha256()
    _feed(state, things, _DEEPEST)
    return state.hexdigest()[:32]


def settings_of(thing: Any) -> dict[str, Any]:
    """Return an object's fields, or its public attributes."""
    if dataclasses.is_dataclass(thing):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    return {name: value for name, value in getattr(thing, "__dict__", {}).items() if name[0] != "_"}


def _feed(state: Any, thing: Any, depth: int) -> None:
    """Never use an object's repr: it may hold an address, which would differ in the process that resumes."""
    parts: Any = ()
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        state.update(f"{thing.dtype.str}{thing.shape}".encode())
        state.update(np.ascontiguousarray(thing).reshape(-1).view(np.uint8).data)
    elif thing is None or isinstance(thing, str | bytes | int | float | np.generic):
        state.update(f"{thing!s};".encode())
    elif isinstance(thing, list | tuple):
        parts = thing
    elif isinstance(thing, dict):
        parts = [each for item in sorted(thing.items(), key=lambda item: str(item[0])) for each in item]
    elif isinstance(thing, FunctionType | type):
        parts = [thing.__qualname__]
    else:
        parts = [type(thing).__qualname__, settings_of(thing)]
    state.update(b"[%d]" % len(parts))
    for part in parts if depth else ():
        _feed(state, part, depth - 1)
