"""A simulated network that drives the real shards in virtual time.

Only time is modelled: a step costs its updates times `update_time`, and an envelope arrives after a seeded
delay. No clock is read, so one seed gives one trace, byte for byte.
"""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raybp.errors import InputError
from raybp.quantities import check_count, check_number, free_memory
from raybp.runtime.runner import Meter, Report, Watch
from raybp.runtime.shard import Command, Envelope, Shard

MAX_SHARDS = 5000
_STEP, _ARRIVE, _LOOK, _INTERRUPT = range(4)
_REORDERED_DELAY = 10.0


@dataclass(frozen=True)
class SimulatedCluster:
    """Stands in for a Cluster. Times are in seconds; the defaults are near those of Ray on one machine.

    latency: of an envelope or a driver's command. jitter: the mean of a random extra delay, as a share of it.
    reordering: the share of envelopes held up to ten times longer, so that later ones overtake them.
    stragglers: {shard: how many times slower}. bandwidth: bytes a second on each link.
    update_time: of one update. envelope_time: what sending or taking in one envelope costs a shard.
    """

    workers: int = 2
    latency: float = 5e-4
    jitter: float = 0.2
    reordering: float = 0.0
    stragglers: Mapping[int, float] = field(default_factory=dict)
    bandwidth: float = 1e9
    update_time: float = 5e-8
    envelope_time: float = 1e-4
    seed: int = 0

    simulated = True

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 1, MAX_SHARDS)
        check_count("seed", self.seed, 0)
        for name in ("latency", "jitter", "envelope_time"):
            check_number(name, getattr(self, name), "0 or more", lambda x: 0 <= x < math.inf)
        check_number("update_time", self.update_time, "more than 0", lambda x: 0 < x < math.inf)
        check_number("bandwidth", self.bandwidth, "more than 0", lambda x: x > 0)
        check_number("reordering", self.reordering, "from 0 to 1", lambda x: 0 <= x <= 1)
        if not isinstance(self.stragglers, Mapping):
            raise InputError(
                f"stragglers must map shards to how many times slower they are, not {self.stragglers!r}."
            )
        for shard, slowdown in self.stragglers.items():
            check_count("A straggler's shard", shard, 0, self.workers - 1)
            check_number("A straggler's slowdown", slowdown, "1 or more", lambda x: 1 <= x < math.inf)

    def runner(self) -> "SimulatedRunner":
        return SimulatedRunner(self)

    def threads_per_shard(self, shards: int) -> int:
        return 1

    def memory_per_shard(self, shards: int) -> int:
        return free_memory() // shards

    def most_shards(self) -> int:
        return MAX_SHARDS


class SimulatedRunner:
    """Runs shards in this process, in virtual time, over a network with seeded delays."""

    def __init__(self, network: SimulatedCluster) -> None:
        self._network = network
        self._shards: list[Shard] = []
        self.begin_query()

    @property
    def holds_shards(self) -> bool:
        return bool(self._shards)

    def begin_query(self, time_limit: float = math.inf) -> None:
        self.time, self.random = 0.0, np.random.default_rng(self._network.seed)
        self._number = 0  # Of the command. It is in every header, and so bears on sizes and times.

    def load(self, kind: type[Shard], parts: Sequence[Any]) -> None:
        self._shards = [kind(index, part) for index, part in enumerate(parts)]

    def run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        self._number += not watch.off_the_clock
        for shard, command in zip(self._shards, commands, strict=True):
            shard.start(self._number, command)
        if watch.off_the_clock:
            return [_run_alone(shard) for shard in self._shards]
        return _Simulation(self._network, self, self._shards, watch).run()

    def now(self) -> float:
        return self.time

    def close(self) -> None:
        self._shards = []


def _run_alone(shard: Shard) -> Report:
    while shard.ready:
        shard.step()
    assert shard.done, "A command off the clock cannot wait for mail."
    return Meter(shard, False).final_report()


class _Simulation:
    """One command, as a queue of events. A step's effects are computed at its start and seen at its end."""

    def __init__(
        self, network: SimulatedCluster, clock: SimulatedRunner, shards: list[Shard], watch: Watch
    ) -> None:
        self._network, self._clock, self._shards, self._watch = network, clock, shards, watch
        self._meters = [Meter(shard, watch.traced) for shard in shards]
        self._events: list[tuple[float, int, int, int, tuple[Envelope, float] | None]] = []
        self._tiebreak = itertools.count()
        self._free_at = [clock.time] * len(shards)
        self._arrived: list[list[tuple[Envelope, float]]] = [[] for _ in shards]
        self._step_due = [True] * len(shards)
        self._look_due = self._interrupted = False
        self._running = len(shards)

    def run(self) -> list[Report]:
        for index in range(len(self._shards)):
            self._add(self._clock.time + self._delay(), _STEP, index)
        while self._running:
            assert self._events, "Every shard is waiting, and nothing is in flight."
            self._clock.time, _, kind, index, payload = heapq.heappop(self._events)
            if kind == _STEP:
                self._step(index)
            elif kind == _LOOK:
                self._look()
            elif not self._shards[index].done:
                if payload:
                    self._arrived[index].append(payload)
                else:
                    self._shards[index].interrupt()
                self._wake(index)
        self._clock.time = max(self._free_at) + self._delay()
        return [meter.final_report() for meter in self._meters]

    def _add(self, time: float, kind: int, index: int, payload: tuple[Envelope, float] | None = None) -> None:
        heapq.heappush(self._events, (time, next(self._tiebreak), kind, index, payload))

    def _delay(self) -> float:
        network, random = self._network, self._clock.random
        delay = network.latency * (1 + network.jitter * random.exponential())
        return delay * random.uniform(1, _REORDERED_DELAY) if random.random() < network.reordering else delay

    def _wake(self, index: int) -> None:
        if not self._step_due[index]:
            self._step_due[index] = True
            self._add(max(self._clock.time, self._free_at[index]), _STEP, index)

    def _step(self, index: int) -> None:
        network, shard, start = self._network, self._shards[index], self._clock.time
        arrived, self._arrived[index] = self._arrived[index], []
        for envelope, sent in arrived:
            shard.receive(envelope)
            self._meters[index].delivered(envelope.source, sent, start, envelope.size)
        outgoing = shard.step()
        cost = shard.work * network.update_time + (len(arrived) + len(outgoing)) * network.envelope_time
        end = self._free_at[index] = start + cost * network.stragglers.get(index, 1.0)
        self._meters[index].stepped(start, end)
        for envelope in outgoing:
            arrival = end + self._delay() + envelope.size / network.bandwidth
            received = Envelope.open(envelope.header(), envelope.arrays)
            self._add(arrival, _ARRIVE, envelope.target, (received, end))
        self._step_due[index] = False
        self._running -= shard.done
        if shard.ready:
            self._wake(index)
        self._look_after(end)

    def _look_after(self, time: float) -> None:
        if not self._look_due and not self._interrupted:
            self._look_due = True
            self._add(time + (4 if self._watch.closely else 400) * self._network.latency, _LOOK, 0)

    def _look(self) -> None:
        self._look_due = False
        reports = [meter.report() for meter in self._meters]
        for report, free_at in zip(reports, self._free_at, strict=True):
            if free_at > self._clock.time:  # The status already shows the end of a step that is under way.
                report.status = replace(report.status, idle=False)
        if max(self._free_at) > self._clock.time:
            self._look_after(min(free_at for free_at in self._free_at if free_at > self._clock.time))
        if self._watch.observe(reports) and not self._interrupted:
            self._interrupted = True
            for index in range(len(self._shards)):
                self._add(self._clock.time + self._delay(), _INTERRUPT, index)
