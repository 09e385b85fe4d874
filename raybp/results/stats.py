"""How a query ran, and how far it has come."""

from dataclasses import dataclass
from typing import Any, TypeVar

from raybp.results.trace import Message

Frozen = TypeVar("Frozen")

_NEW, _SET = object.__new__, object.__setattr__


def filled(kind: type[Frozen], fields: dict[str, Any]) -> Frozen:
    """Return kind(**fields), which keeps the dict. A frozen dataclass's own way takes a tenth of a small query."""
    made = _NEW(kind)
    _SET(made, "__dict__", fields)
    return made


@dataclass(frozen=True)
class Stats:
    """How a query ran. A round is as many updates as the graph has messages; a tree takes one."""

    method: str
    schedule: str
    damping: float = 0.0
    rounds: int = 0
    updates: int = 0
    residual: float = 0.0
    actors: int = 0
    recoveries: int = 0
    seconds: float = 0.0  # Virtual if `simulated`.
    bytes: int = 0  # Sent between shards.
    simulated: bool = False
    diagnosis: str | None = None  # If not converged: "oscillating", "slow", "stalled" or "stopped".
    device: str = "cpu"


@dataclass(frozen=True)
class Progress:
    """What a callback is given. It returns True to stop the run."""

    method: str
    seconds: float
    rounds: float
    updates: int
    residual: float | None  # Loopy propagation only.
    fraction: float | None  # Exact methods only: the share of the work that is done.
    messages: list[Message]  # Those sent since the last call, with trace="messages".
