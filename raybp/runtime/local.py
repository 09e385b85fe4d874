"""Shards in this process: the first in the calling thread, and any others on a thread each."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from raybp.errors import RunError
from raybp.runtime.runner import CLOSED, Meter, Report, Watch
from raybp.runtime.shard import Command, Envelope, Shard
from raybp.threads import on_threads

_SECONDS_BETWEEN_LOOKS = 0.02


class LocalRunner:
    def __init__(self) -> None:
        self._shards: list[Shard] = []

    @property
    def holds_shards(self) -> bool:
        return bool(self._shards)

    def begin_query(self, time_limit: float) -> None:
        pass

    def load(self, kind: type[Shard], parts: Sequence[Any]) -> None:
        self._shards = []  # Frees the old arrays before the new ones are made.
        self._shards = [kind(index, part) for index, part in enumerate(parts)]

    def run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        shards = self._shards
        if not shards:
            raise RunError(CLOSED)
        try:
            for shard, command in zip(shards, commands, strict=True):
                shard.start(0, command)
            return _run_alone(shards[0], watch) if len(shards) == 1 else _Team(shards, watch).run()
        except BaseException:
            for shard in shards:
                shard.abandon()
            raise

    now = staticmethod(time.perf_counter)

    def close(self) -> None:
        self._shards = []


def _run_alone(shard: Shard, watch: Watch) -> list[Report]:
    meter = Meter(shard, watch.traced)
    while True:
        start = time.perf_counter()
        shard.step()
        meter.stepped(start, time.perf_counter())
        if shard.done:
            return [meter.final_report()]
        if watch.observe([meter.report()]):
            shard.interrupt()
        assert shard.ready, "A shard with no peers is waiting for one."


class _Team:
    """One command on several shards. The calling thread also watches them all."""

    def __init__(self, shards: list[Shard], watch: Watch) -> None:
        self._shards, self._watch = shards, watch
        self._meters = [Meter(shard, watch.traced) for shard in shards]
        # Each entry is an envelope and when it was sent, or None to wake the thread.
        self._inboxes = [SimpleQueue[tuple[Envelope, float] | None]() for _ in shards]
        self._metering = threading.Lock()
        self._interrupted = self._ended = False

    def run(self) -> list[Report]:
        on_threads(self._host, len(self._shards), self._end)
        return [meter.final_report() for meter in self._meters]

    def _end(self) -> None:
        self._ended = True

    def _host(self, index: int) -> None:
        shard, awaited = self._shards[index], self._shards[index : index + 1 if index else None]
        while not self._ended and not all(each.done for each in awaited):
            self._take_mail(index)
            if self._interrupted and not shard.mail.interrupted:
                shard.interrupt()
            if shard.ready:
                self._step(index)
            if not index and not self._interrupted:
                with self._metering:
                    reports = [meter.report() for meter in self._meters]
                self._interrupted = self._watch.observe(reports)
        self._inboxes[0].put(None)

    def _take_mail(self, index: int) -> None:
        shard, inbox = self._shards[index], self._inboxes[index]
        with suppress(Empty):
            entry = inbox.get(not shard.ready, _SECONDS_BETWEEN_LOOKS)
            while True:
                if entry:
                    shard.receive(entry[0])
                    with self._metering:
                        self._meters[index].delivered(
                            entry[0].source, entry[1], time.perf_counter(), entry[0].size
                        )
                entry = inbox.get_nowait()

    def _step(self, index: int) -> None:
        start, outgoing, end = time.perf_counter(), self._shards[index].step(), time.perf_counter()
        with self._metering:
            self._meters[index].stepped(start, end)
        for envelope in outgoing:
            self._inboxes[envelope.target].put((envelope, end))
