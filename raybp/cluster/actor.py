"""The shell that hosts a shard in a Ray actor. Envelopes go straight from actor to actor."""

import copy
import queue
import threading
import time
from typing import Any

import numpy as np

import raybp
from raybp.passing.envelope import Envelope
from raybp.passing.runner import Meter, Report
from raybp.passing.shard import Command, Part, Shard

CONCURRENT_CALLS = 6


class ShardActor:
    """One thread runs the command and alone touches the shard. Other calls reach it through a queue."""

    def __init__(self) -> None:
        self._shard: Shard | None = None
        self._peers: list[Any] = []
        self._events: queue.SimpleQueue[tuple[Envelope, float] | None] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._changed = threading.Condition()
        self._meter: Meter | None = None
        self._run = self._interrupted = self._abandoned = -1
        self._resting = True

    def version(self) -> str:
        return raybp.__version__

    def load(self, index: int, part: Part, peers: list[Any]) -> None:
        with self._running:
            self._shard, self._meter, self._peers = None, None, peers
            self._shard = Shard(index, part)

    def run(self, number: int, command: Command, traced: bool) -> Report | None:
        with self._running:
            shard = self._shard
            assert shard is not None
            shard.start(number, command)
            meter = Meter(shard, traced)
            with self._changed:
                self._run, self._meter, self._resting = number, meter, False
            try:
                while not shard.done and self._abandoned < number:
                    self._serve(shard, meter, number)
            finally:
                self._rest(True)
            with self._changed:
                return meter.final_report() if shard.done else None

    def deliver(self, header: bytes, sent: float, arrays: tuple[np.ndarray, ...]) -> None:
        self._events.put((Envelope.open(header, arrays), sent))

    def interrupt(self, number: int, abandon: bool) -> None:
        """Ask a command to end. Abandoning it does not wait for it to agree."""
        self._interrupted = max(self._interrupted, number)
        self._abandoned = max(self._abandoned, number if abandon else -1)
        self._events.put(None)

    def report(self, number: int, patience: float) -> Report | None:
        """Report on a command: once the shard has nothing to do, or after `patience` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._run == number and self._resting, patience)
            if self._run != number or self._meter is None:
                return None
            report = self._meter.report()
            report.status = copy.copy(report.status)
            report.status.idle &= self._resting and self._events.empty()
            return report

    def _rest(self, resting: bool) -> None:
        with self._changed:
            self._resting = resting
            self._changed.notify_all()

    def _serve(self, shard: Shard, meter: Meter, number: int) -> None:
        if self._interrupted >= number and not shard.mail.interrupted:
            shard.interrupt()
        if shard.ready and self._events.empty():
            start = time.time()
            for envelope in shard.step():
                self._peers[envelope.target].deliver.remote(envelope.header(), time.time(), envelope.arrays)
            with self._changed:
                meter.stepped(start, time.time())
            return
        self._rest(not shard.ready and self._events.empty())
        event = self._events.get()
        self._rest(False)
        if event is not None:
            envelope, sent = event
            shard.receive(envelope)
            with self._changed:
                meter.delivered(envelope.source, sent, time.time(), envelope.size)
