"""A simulated network that drives the real shards in virtual time.

Only time is modelled: a step has the cost of its activity, and an envelope arrives after a seeded delay. No clock is
read, so one seed gives one trace, byte for byte.
"""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raybp import tuning
from raybp.errors import InputError
from raybp.quantities import check_count, check_number, free_memory
from raybp.runtime.costs import OTHER_METHODS, TYPICAL, TYPICAL_COMMAND, TYPICAL_PLUG_IN, Cost
from raybp.runtime.runner import Meter, Report, Watch
from raybp.runtime.shard import Activity, Command, Envelope, Shard

MAX_SHARDS = 5000
_STEP, _ARRIVE, _LOOK, _INTERRUPT = range(4)
_REORDERED_DELAY = 10.0


@dataclass(frozen=True)
class SimulatedCluster:
    """Stands in for a Cluster. Times are in seconds; the defaults are near those of Ray on one machine.

    latency: of an envelope or a driver's command. jitter: the mean of a random extra delay, as a share of it.
    reordering: the share of envelopes held up to ten times longer, so that later ones overtake them.
    stragglers: {shard: how many times slower}. bandwidth: bytes a second on each link.
    envelope_time: what sending or taking in one envelope costs a shard.
    command_time: from the driver to the shards and back, if that is not twice the latency.
    costs: by schedule or command, as `raybp.study.calibrate` measures them. Those left out are typical ones.
    update_time: in place of those, one price for every update or checked message.
    """

    workers: int = 2
    latency: float = 5e-4
    jitter: float = 0.2
    reordering: float = 0.0
    stragglers: Mapping[int, float] = field(default_factory=dict)
    bandwidth: float = 1e9
    update_time: float | None = None
    envelope_time: float = 1e-4
    seed: int = 0
    command_time: float | None = None
    costs: Mapping[str, Cost] = field(default_factory=dict)

    simulated = True

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 1, MAX_SHARDS)
        check_count("seed", self.seed, 0)
        for name in ("latency", "jitter", "envelope_time"):
            check_number(name, getattr(self, name), "0 or more", lambda x: 0 <= x < math.inf)
        for name in ("update_time", "command_time"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), "more than 0", lambda x: 0 < x < math.inf)
        self._check_costs()
        check_number("bandwidth", self.bandwidth, "more than 0", lambda x: x > 0)
        check_number("reordering", self.reordering, "from 0 to 1", lambda x: 0 <= x <= 1)
        if not isinstance(self.stragglers, Mapping):
            raise InputError(
                f"stragglers must map shards to how many times slower they are, not {self.stragglers!r}."
            )
        for shard, slowdown in self.stragglers.items():
            check_count("A straggler's shard", shard, 0, self.workers - 1)
            check_number("A straggler's slowdown", slowdown, "1 or more", lambda x: 1 <= x < math.inf)

    def _check_costs(self) -> None:
        pairs = self.costs.values() if isinstance(self.costs, Mapping) else [None]
        for cost in pairs:
            if not isinstance(cost, tuple | list) or len(cost) != 2:
                raise InputError("costs must map names to pairs of seconds: for a step, and for an update.")
            for seconds in cost:
                check_number("Each of the costs", seconds, "0 or more", lambda x: 0 <= x < math.inf)
        if self.costs and self.update_time is not None:
            raise InputError("update_time charges every schedule alike, so it cannot go with measured costs.")

    def cost_of(self, activity: Activity | None) -> Cost:
        if self.update_time is not None:
            return Cost(0.0, self.update_time)
        if activity is None:
            return OTHER_METHODS
        usual = TYPICAL_PLUG_IN if activity.messages is None else TYPICAL_COMMAND
        return Cost(*self.costs.get(activity.name, TYPICAL.get(activity.name, usual)))

    def on_device(self, device: str) -> "SimulatedCluster":
        return self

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
        # The last command, and when its series began.
        self._series: tuple[Activity | None, float] = (None, 0.0)

    def load(self, kind: type[Shard], parts: Sequence[Any]) -> None:
        self._shards = [kind(index, part) for index, part in enumerate(parts)]

    def run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        try:
            return self._run(commands, watch)
        except BaseException:
            for shard in self._shards:
                shard.abandon()
            raise

    def _run(self, commands: Sequence[Command], watch: Watch) -> list[Report]:
        self._number += not watch.off_the_clock
        for shard, command in zip(self._shards, commands, strict=True):
            shard.start(self._number, command)
        if watch.off_the_clock:
            return [_run_alone(shard) for shard in self._shards]
        activities = [shard.activity(command) for shard, command in zip(self._shards, commands, strict=True)]
        activity, (last, since) = activities[0], self._series
        # Here the driver asks for one round at a time, so that it can trace them. A real one would not pay for that.
        goes_on = bool(activity and activity.in_series and activity == last)
        goes_on &= self.time - since < tuning.SECONDS_PER_COMMAND
        self._series = activity, since if goes_on else self.time
        return _Simulation(self._network, self, self._shards, activities, watch).run(goes_on)

    def step(self, shard: Shard, activity: Activity | None, is_first: bool) -> tuple[list[Envelope], float]:
        """Return what a step sends, and its seconds."""
        outgoing, units = self._units_of_step(shard, activity, is_first)
        cost = self._network.cost_of(activity)
        return outgoing, cost.step + units * cost.unit

    def _units_of_step(
        self, shard: Shard, activity: Activity | None, is_first: bool
    ) -> tuple[list[Envelope], float]:
        outgoing, work = shard.step(), shard.work
        # A traced round pauses more often. Between two exchanges it is one step here either way.
        while activity and activity.in_series and shard.ready and not outgoing:
            outgoing = shard.step()
            work += shard.work
        if activity is None or activity.messages is None or self._network.update_time is not None:
            return outgoing, work
        return outgoing, activity.messages * is_first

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
        self,
        network: SimulatedCluster,
        clock: SimulatedRunner,
        shards: list[Shard],
        activities: list[Activity | None],
        watch: Watch,
    ) -> None:
        self._network, self._clock, self._shards, self._watch = network, clock, shards, watch
        self._meters = [Meter(shard, watch.traced) for shard in shards]
        self._events: list[tuple[float, int, int, int, tuple[Envelope, float] | None]] = []
        self._tiebreak = itertools.count()
        self._free_at = [clock.time] * len(shards)
        self._arrived: list[list[tuple[Envelope, float]]] = [[] for _ in shards]
        self._step_due = [True] * len(shards)
        self._look_due = self._interrupted = False
        self._running, self._activities, self._is_first = len(shards), activities, [True] * len(shards)
        self._hop = network.latency if network.command_time is None else network.command_time / 2

    def run(self, goes_on: bool) -> list[Report]:
        """goes_on: the shards agreed among themselves to run this command, past two by way of shard 0."""
        network, count, now = self._network, len(self._shards), self._clock.time
        tally = (count > 2) * (network.latency + 2 * (count - 1) * network.envelope_time)
        answered = now + self._delay(self._hop)  # The last command.
        for index in range(count):
            self._add(now + tally if goes_on else answered + self._delay(self._hop), _STEP, index)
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
        self._clock.time = max(self._free_at)
        return [meter.final_report() for meter in self._meters]

    def _add(self, time: float, kind: int, index: int, payload: tuple[Envelope, float] | None = None) -> None:
        heapq.heappush(self._events, (time, next(self._tiebreak), kind, index, payload))

    def _delay(self, latency: float) -> float:
        network, random = self._network, self._clock.random
        delay = latency * (1 + network.jitter * random.exponential())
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
        outgoing, cost = self._clock.step(shard, self._activities[index], self._is_first[index])
        self._is_first[index] = False
        cost += (len(arrived) + len(outgoing)) * network.envelope_time
        end = self._free_at[index] = start + cost * network.stragglers.get(index, 1.0)
        self._meters[index].stepped(start, end)
        for envelope in outgoing:
            arrival = end + self._delay(network.latency) + envelope.size / network.bandwidth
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
            self._add(time + (4 if self._watch.closely else 400) * self._hop, _LOOK, 0)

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
                self._add(self._clock.time + self._delay(self._hop), _INTERRUPT, index)
