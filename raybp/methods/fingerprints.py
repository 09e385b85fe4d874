"""Digests that tell whether saved messages belong to the model, query and schedule at hand."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from raybp.schedules import name_of


def digest(*things: Any) -> str:
    """Return a digest of arrays, plain values, and dataclasses and containers of them."""
    state = hashlib.sha256()
    _feed(state, things)
    return state.hexdigest()[:32]


def model_fingerprint(model: Any) -> str:
    """Names play no part: they change no message."""
    stored = getattr(model, "fingerprint", None)
    return digest(model.cardinalities, model.groups) if stored is None else str(stored)


def schedule_fingerprint(schedule: Any) -> str | None:
    if schedule is None:
        return None
    settings = {name: value for name, value in getattr(schedule, "__dict__", {}).items() if name[0] != "_"}
    return name_of(schedule) + (f" ({digest(settings)[:8]})" if settings else "")


def _feed(state: Any, thing: Any) -> None:
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        state.update(f"{thing.dtype.str}{thing.shape}".encode())
        state.update(np.ascontiguousarray(thing).reshape(-1).view(np.uint8).data)
    elif isinstance(thing, list | tuple):
        state.update(b"[%d]" % len(thing))
        for each in thing:
            _feed(state, each)
    elif isinstance(thing, dict):
        _feed(state, sorted(thing.items(), key=lambda item: str(item[0])))
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        _feed(state, [getattr(thing, field.name) for field in dataclasses.fields(thing)])
    elif thing is None or isinstance(thing, str | int | float | np.generic):
        state.update(f"{thing};".encode())
    else:  # Its repr may hold an address, which would differ in the process that resumes.
        state.update(getattr(thing, "__qualname__", type(thing).__qualname__).encode())
