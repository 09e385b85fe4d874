"""What a user asks of Ray for each worker."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from raybp.display import size_text
from raybp.errors import InputError
from raybp.quantities import check_number, parse_size

Resources = dict[str, float]

BYTES_PER_ACTOR = 130 * 2**20  # Python, numpy, numba and Ray, before any shard.
LEAST: Resources = {"CPU": 1, "memory": 2 * BYTES_PER_ACTOR}
_RAYS_OWN = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
_EXAMPLE = "as in {'CPU': 4, 'memory': '8GiB'} or CPU=4,memory=8GiB"


class Share(NamedTuple):
    """What a Cluster may use of one node."""

    cpus: float
    memory: float


class Place(NamedTuple):
    """Where an actor runs: its node, and the bundle that holds its GPU if it has one."""

    node: str
    bundle: int | None


def place_of(host: Mapping[str, Any]) -> Place:
    return Place(host["NodeID"], host.get("Bundle"))


def checked_resources(given: Any) -> Resources:
    """Return Ray's names and amounts, from a dict or from NAME=AMOUNT,NAME=AMOUNT."""
    if isinstance(given, str) and all("=" in each for each in given.split(",")):
        pairs = [each.rpartition("=")[::2] for each in given.split(",")]
    elif given is None or (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        pairs = list((given or {}).items())
    else:
        raise InputError(f"resources must name amounts, {_EXAMPLE}; not {given!r:.80}.")
    found: Resources = {}
    for written, value in pairs:
        name = _RAYS_OWN.get(written.strip().lower(), written.strip())
        if not name or name in found or name in ("bundle", "object_store_memory"):
            raise InputError(
                f"resources cannot name {name!r}{' twice' * (name in found)}. Write them {_EXAMPLE}."
            )
        amount: Any = value
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                amount = parse_size(value) if name == "memory" else float(value)
        label = f"In resources, {name}"
        if name == "memory":
            rule = f"a size from {size_text(BYTES_PER_ACTOR)} up, such as 8GiB"
            check_number(label, amount, rule, lambda x: BYTES_PER_ACTOR <= x < 2**49)
        else:
            rule = "a whole number from 1 up, or a fraction from 0.001 to 1"
            check_number(
                label, amount, rule, lambda x: 0.001 <= x < 1 or (1 <= x < 2**49 and x == math.floor(x))
            )
        found[name] = float(int(amount) if amount > 1 else amount)
    return found


def resources_text(resources: Resources) -> str:
    return ", ".join(
        f"{name}={size_text(amount) if name == 'memory' else f'{amount:g}'}"
        for name, amount in resources.items()
    )
