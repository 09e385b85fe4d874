"""The record of a run, real or simulated. Times are seconds from the start of the query."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.arrays import Floats

if TYPE_CHECKING:
    import pandas

TRACE_FORMAT_VERSION = 1


@dataclass(frozen=True)
class TracedRound:
    """Totals so far, except the residual: the largest among the updates since the row before."""

    round: float
    time: float  # Without the pauses that tracing itself makes.
    updates: int
    residual: float
    free_energy: float | None  # Minus the Bethe log Z. Max-sum has none.
    bytes: int
    schedule: str
    damping: float
    busy: tuple[float, ...]  # Per shard.
    waiting: tuple[float, ...]
    beliefs: Floats | None = field(default=None, repr=False)  # Every state of every variable, end to end.


@dataclass(frozen=True)
class Message:
    """One message as it was sent, normalised. Its ends are named as in the model."""

    time: float
    shard: int
    source: str
    target: str
    probabilities: Floats

    def __str__(self) -> str:
        shown = " ".join(f"{value:.4f}" for value in self.probabilities[:8])
        return f"{self.source} -> {self.target}: [{shown}{' ...' if self.probabilities.size > 8 else ''}]"


@dataclass(frozen=True)
class Delivery:
    """One envelope, from when it left to when its shard could read it."""

    source: int
    target: int
    sent: float
    received: float
    bytes: int


@dataclass
class Trace:
    simulated: bool
    rounds: list[TracedRound] = field(default_factory=list)
    spans: list[tuple[int, float, float]] = field(default_factory=list)  # (shard, start, end) of busy time.
    deliveries: list[Delivery] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    updates_by_variable: np.ndarray | None = None

    @property
    def staleness(self) -> float:
        """The mean age, in seconds, of what a shard hears."""
        return (
            float(np.mean([each.received - each.sent for each in self.deliveries]))
            if self.deliveries
            else 0.0
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return a flat row per round, with columns busy_0, waiting_0 and so on per shard."""
        rows = []
        for each in self.rounds:
            row = {
                key: value for key, value in vars(each).items() if key not in ("busy", "waiting", "beliefs")
            }
            for shard, (busy, waiting) in enumerate(zip(each.busy, each.waiting, strict=True)):
                row |= {f"busy_{shard}": busy, f"waiting_{shard}": waiting}
            rows.append(row)
        return rows

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows())

    def to_chrome(self) -> dict[str, Any]:
        """Return the run in the trace format that Perfetto and chrome://tracing open."""

        def event(name: str, phase: str, shard: int, time: float, **more: Any) -> dict[str, Any]:
            return {"name": name, "ph": phase, "pid": 0, "tid": shard, "ts": round(time * 1e6, 3), **more}

        events = [event("process_name", "M", 0, 0, args={"name": "raybp" + " (simulated)" * self.simulated})]
        events += [
            event("thread_name", "M", s, 0, args={"name": f"shard {s}"})
            for s in sorted({s for s, _, _ in self.spans})
        ]
        events += [
            event("busy", "X", shard, start, dur=round((end - start) * 1e6, 3))
            for shard, start, end in self.spans
        ]
        for number, each in enumerate(self.deliveries):
            flow = {"cat": "envelope", "id": number, "args": {"bytes": each.bytes}}
            events += [
                event("envelope", "s", each.source, each.sent, **flow),
                event("envelope", "f", each.target, each.received, **flow),
            ]
        for row in self.rounds:
            counters = {
                "residual": row.residual,
                "updates": row.updates,
                "free energy": row.free_energy,
                "bytes": row.bytes,
            }
            events += [
                event(name, "C", 0, row.time, args={name: value})
                for name, value in counters.items()
                if value is not None
            ]
        for sent in self.messages:
            values = {"probabilities": sent.probabilities.tolist()}
            events.append(
                event(f"{sent.source} -> {sent.target}", "i", sent.shard, sent.time, s="t", args=values)
            )
        return {
            "traceEvents": events,
            "otherData": {"format_version": TRACE_FORMAT_VERSION, "simulated": self.simulated},
        }

    def save(self, path: str | Path) -> None:
        """Write the Chrome trace to a .json file, or the rounds to a .csv, .tsv, .parquet or .xlsx file."""
        from raybp.formats.files import text_output
        from raybp.formats.tables import table_output

        if str(path).lower().removesuffix(".gz").endswith(".json"):
            with text_output(path) as stream:
                json.dump(self.to_chrome(), stream)
            return
        rows = [
            row | {"simulated": self.simulated, "format_version": TRACE_FORMAT_VERSION} for row in self.rows()
        ]
        with table_output(path, list(rows[0]) if rows else ["round"]) as writer:
            writer.write([list(row.values()) for row in rows])
