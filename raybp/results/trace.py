"""The record of a run, real or simulated. Times are seconds from the start of the query."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from raybp.arrays import Floats
from raybp.errors import UnknownNameError, suggest

if TYPE_CHECKING:
    import pandas

TRACE_FORMAT_VERSION = 1

_COLUMNS = {
    "rounds": ("round", "time", "updates", "residual", "free_energy", "bytes", "schedule", "damping"),
    "messages": ("time", "shard", "source", "target", "state", "probability"),
    "deliveries": ("source", "target", "sent", "received", "bytes"),
    "batches": ("time", "shard", "clock", "slowest_peer", "size"),
}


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
    # Names may repeat; these do not. Nodes of a tree, or on loops a variable's id and a factor's ~id.
    ends: tuple[int, int] = field(repr=False)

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


@dataclass(frozen=True)
class TracedBatch:
    """One selection by a user's schedule, with the shard's clock and the least that it had heard from a peer."""

    time: float
    shard: int
    clock: int
    slowest_peer: int | None
    size: int


@dataclass(repr=False)
class Trace:
    """What a traced run recorded."""

    simulated: bool
    rounds: list[TracedRound] = field(default_factory=list)
    spans: list[tuple[int, float, float]] = field(default_factory=list)  # (shard, start, end) of busy time.
    deliveries: list[Delivery] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    updates_by_variable: np.ndarray | None = None  # Loopy propagation only.
    batches: list[TracedBatch] = field(default_factory=list)

    @property
    def staleness(self) -> float:
        """The mean age, in seconds, of what a shard hears."""
        ages = [each.received - each.sent for each in self.deliveries]
        return float(np.mean(ages)) if ages else 0.0

    def __repr__(self) -> str:
        counts = f"{len(self.rounds):,} rounds, {len(self.deliveries):,} envelopes, {len(self.messages):,} messages"
        return f"<Trace{' (simulated)' * self.simulated}: {counts}>"

    def columns(self, table: str = "rounds") -> list[str]:
        if table not in _COLUMNS:
            raise UnknownNameError(f"A trace has no table {table!r}. {suggest(table, _COLUMNS)}")
        shards = range(self._shard_count if table == "rounds" else 0)
        per_shard = [f"{name}_{shard}" for shard in shards for name in ("busy", "waiting")]
        return [*_COLUMNS[table], *per_shard, "simulated"]

    def rows(self, table: str = "rounds") -> list[dict[str, Any]]:
        """Return the "rounds", the "batches", the "deliveries" of envelopes, or the "messages" with a row per state."""
        columns = self.columns(table)
        if table == "messages":
            cells = [
                [each.time, each.shard, each.source, each.target, state, probability]
                for each in self.messages
                for state, probability in enumerate(each.probabilities.tolist())
            ]
        else:
            cells = [[getattr(each, name) for name in _COLUMNS[table]] for each in getattr(self, table)]
        if table == "rounds":
            for row, each in zip(cells, self.rounds, strict=True):
                row += [seconds for pair in zip(each.busy, each.waiting, strict=True) for seconds in pair]
                row += [None] * (len(columns) - 1 - len(row))  # A query may use fewer shards for some passes.
        return [dict(zip(columns, [*row, self.simulated], strict=True)) for row in cells]

    def to_pandas(self, table: str = "rounds") -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows(table), columns=self.columns(table))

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
        events += [
            event(f"clock {b.shard}", "C", b.shard, b.time, args={"clock": b.clock}) for b in self.batches
        ]
        for sent in self.messages:
            values = {"probabilities": sent.probabilities.tolist()}
            name = f"{sent.source} -> {sent.target}"
            events.append(event(name, "i", sent.shard, sent.time, s="t", args=values))
        return {
            "traceEvents": events,
            "otherData": {"format_version": TRACE_FORMAT_VERSION, "simulated": self.simulated},
        }

    def save(self, path: str | Path, table: str = "rounds") -> None:
        """Write the Chrome trace to a .json file, or one table to a .csv, .tsv, .parquet or .xlsx file."""
        from raybp.files.paths import suffix_of
        from raybp.files.writing import text_output
        from raybp.formats.tables import table_output

        columns = self.columns(table)
        if suffix_of(path) == ".json":
            with text_output(path) as stream:
                json.dump(self.to_chrome(), stream, allow_nan=False)
            return
        with table_output(path, [*columns, "format_version"]) as writer:
            writer.write([*row.values(), TRACE_FORMAT_VERSION] for row in self.rows(table))

    @property
    def _shard_count(self) -> int:
        return max((len(each.busy) for each in self.rounds), default=0)
