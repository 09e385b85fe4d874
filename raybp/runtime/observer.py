"""Records a run's trace, and tells its callback how far it has come."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from raybp.results.stats import Progress
from raybp.results.trace import Delivery, Message, Trace, TracedBatch, TracedRound
from raybp.runtime.options import Options
from raybp.runtime.runner import Report


class Observer:
    """Records the trace of a run, and calls its callback."""

    def __init__(self, options: Options, simulated: bool) -> None:
        self.trace = Trace(simulated) if options.trace else None
        self.records_beliefs = options.trace in ("beliefs", "messages")
        self.records_messages = options.trace == "messages"
        self.label: Callable[[int], str] = str  # Names the ends of a message.
        self.paused = 0.0  # Seconds spent only on tracing.
        self._callback = options.callback
        self._busy: dict[int, float] = {}
        self._unseen: list[Message] = []

    def wants_stop(self, progress: Progress) -> bool:
        """Give the callback the progress and the new messages, and return whether it asks to stop."""
        if not self._callback:
            return False
        messages, self._unseen = sorted(self._unseen, key=lambda message: message.time), []
        answer = self._callback(replace(progress, messages=messages))
        return answer is not None and bool(answer)

    def record(self, reports: list[Report], start: float, finished: bool) -> None:
        """Add the shards' reports on a command to the trace. `start` is the runner's time at the call's start."""
        if self.trace is None:
            return
        zero = start + self.paused
        for shard, report in enumerate(reports):
            self._busy[shard] = self._busy.get(shard, 0.0) + report.busy * finished
            self.trace.spans += [(shard, begin - zero, end - zero) for begin, end in report.spans]
            self.trace.deliveries += [
                Delivery(source, shard, sent - zero, taken - zero, size)
                for source, sent, taken, size in report.deliveries
            ]
            self.trace.batches += [TracedBatch(time - zero, shard, *batch) for time, batch in report.batches]
            messages = [
                Message(time - zero, shard, self.label(source), self.label(target), values, (source, target))
                for time, (source, target, values) in report.messages
            ]
            self.trace.messages += messages
            self._unseen += messages if self._callback else []

    def add_round(
        self, seconds: float, shards: int, sent: int, running: Sequence[Report], **fields: Any
    ) -> None:
        assert self.trace is not None
        time, busy = seconds - self.paused, [self._busy.get(shard, 0.0) for shard in range(shards)]
        for shard, report in enumerate(running):
            busy[shard], sent = busy[shard] + report.busy, sent + report.status.bytes_sent
        waiting = tuple(max(time - each, 0.0) for each in busy)
        row = TracedRound(time=time, bytes=sent, busy=tuple(busy), waiting=waiting, **fields)
        self.trace.rounds.append(row)
