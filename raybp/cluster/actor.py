"""The shell that hosts a shard in a Ray actor. Envelopes go straight from actor to actor."""

import contextlib
import copy
import gc
import math
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

import numpy as np
import ray

from raybp.cluster.sockets import Sockets
from raybp.limits import Compiling, Limits, limited
from raybp.quantities import give_back_memory
from raybp.runtime.runner import Meter, Report
from raybp.runtime.shard import Command, Envelope, Shard
from raybp.version import __version__

CONCURRENT_CALLS = 8
_MOST_KEPT_IN_MEMORY = 2**27  # Bytes. A larger copy goes to a nameless file on this node.


class ShardActor:
    """One thread runs the command and alone touches the shard. Other calls reach it through a queue."""

    def __init__(self) -> None:
        if gpus := ray.get_gpu_ids():  # Ray does this too, unless the cluster has told it not to.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        self._shard: Shard | None = None
        self._peers: list[Any] = []
        self._events: queue.SimpleQueue[tuple[Envelope, float] | None] = queue.SimpleQueue()
        self._sockets = Sockets(lambda *event: self._events.put(event))
        self._running = threading.Lock()
        self._changed = threading.Condition()
        self._meter: Meter | None = None
        self._run = self._interrupted = self._abandoned = -1
        self._resting = True
        self._copies: dict[tuple[int, int], IO[bytes]] = {}  # By snapshot and shard.
        self._copying = threading.Lock()
        self._forgotten = -1
        self._compiling, self._compiling_told = Compiling(), 0.0
        gc.freeze()  # Or `clear` would search all of Ray's modules for garbage, while the next engine waits.

    def version(self, *after: object) -> str:
        """Ray first waits for any calls that are given as `after`."""
        return __version__

    def clear(self, number: int) -> None:
        """Forget an engine's shard and snapshots, and whatever else it may still send."""
        self.interrupt(number, True)
        self.forget(number, None)
        with self._running:
            self._shard, self._meter, self._peers = None, None, []
            self._sockets.connect({})
            with contextlib.suppress(queue.Empty):
                while True:
                    self._events.get_nowait()
        gc.collect()
        give_back_memory()

    def compiling(self) -> float:
        """Return the seconds that have gone on compiling since this was last asked."""
        with self._changed:
            before, self._compiling_told = self._compiling_told, self._compiling.seconds
            return self._compiling_told - before

    def unreachable(self, others: dict[str, Any], seconds: float) -> list[str]:
        """Return the names of those other actors that do not answer this one."""
        calls = {name: other.version.remote() for name, other in others.items()}
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)
        for name, call in list(calls.items()):
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(call, timeout=0)
                del calls[name]
        return list(calls)

    def link(self, number: int, step: Callable[..., Any], *arguments: Any) -> Any:
        """Take a step in setting up the sockets."""
        with self._running:
            return step(self._sockets, *arguments) if number > self._abandoned else None

    def load(self, number: int, index: int, kind: type[Shard], part: Any, peers: list[Any]) -> None:
        with self._running, limited(Limits(math.inf, lambda: math.inf, self._compiling)):
            if number > self._abandoned:  # Calls can overtake each other.
                self._shard, self._meter, self._peers = None, None, peers
                self._shard = kind(index, part)

    def call(self, number: int, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._running:
            if number <= self._abandoned:
                return None
            assert self._shard is not None
            return self._shard.call(Command(function, arguments))

    def keep(self, number: int, shard: int, offset: int, values: np.ndarray) -> bool:
        """Add to the copy of a shard's messages. Return False if there is no room."""
        with self._copying:
            if number <= max(self._forgotten, self._abandoned):
                return False
            if (number, shard) not in self._copies:
                self._copies[number, shard] = tempfile.SpooledTemporaryFile(_MOST_KEPT_IN_MEMORY)  # noqa: SIM115
            file = self._copies[number, shard]
            try:
                file.seek(offset * values.itemsize)
                file.write(values.data)
                file.flush()
            except OSError:
                return False
            return True

    def kept(self, number: int, shard: int, offset: int, length: int) -> np.ndarray:
        with self._copying:
            file, width = self._copies[number, shard], np.dtype(np.float64).itemsize
            file.seek(offset * width)
            return np.frombuffer(file.read(length * width))

    def forget(self, up_to: int, spared: int | None) -> None:
        with self._copying:
            self._forgotten = max(self._forgotten, up_to)
            for key in [key for key in self._copies if key[0] <= up_to and key[0] != spared]:
                with contextlib.suppress(OSError):
                    self._copies.pop(key).close()

    def run(self, order: tuple[int, Command, bool, float, float]) -> Report | None:
        """Ray takes as long to send each of several arguments as one tuple of them all."""
        number, command, traced, memory, seconds = order
        compiling = self._compiling
        deadline = time.monotonic() - compiling.seconds + seconds
        limits = Limits(memory, lambda: deadline + compiling.seconds - time.monotonic(), compiling)
        with self._running, limited(limits):
            if number <= self._abandoned:
                return None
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
                return replace(meter.final_report(), compiling=self.compiling()) if shard.done else None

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
            report.waiting, report.compiling = self._resting, self.compiling()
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
                if not self._sockets.send(envelope):
                    peer = self._peers[envelope.target]
                    peer.deliver.remote(envelope.header(), time.time(), envelope.arrays)
            with self._changed:
                meter.stepped(start, time.time())
            return
        self._rest(not shard.ready and self._events.empty())
        if self._events.empty():
            self._sockets.read_on_this_core()
        event = self._events.get()
        self._rest(False)
        if event is not None:
            envelope, sent = event
            shard.receive(envelope)
            with self._changed:
                meter.delivered(envelope.source, sent, time.time(), envelope.size)
