"""The commands of a shard that holds part of a join graph."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raybp import tuning
from raybp.arrays import NO_FLOATS, Floats, Ints, spans
from raybp.errors import InputError
from raybp.methods.join_graph import kernels as clusters
from raybp.methods.join_graph.part import JoinPart
from raybp.runtime.shard import Job, Mailbox


class ClusterBeliefs(NamedTuple):
    log_z: float  # This shard's terms of the estimate.
    variables: Ints
    probabilities: Floats


class ClusterMessages:
    """What a schedule sees of a join graph: this shard's messages between clusters, numbered from 0.

    A message's `factors` entry is the cluster that sends it, and its `variables` entry the one it goes to.
    """

    def __init__(self, program: "JoinProgram", tolerance: float, random: np.random.Generator) -> None:
        self._program, self.tolerance, self.random = program, tolerance, random
        graph, own = program.graph, program.own
        self.count, self.factors, self.variables = (
            own.size,
            graph.sources[own],
            graph.sources[graph.opposites[own]],
        )

    def residuals(self) -> Floats:
        program, residuals = self._program, np.empty(self.count)
        clusters.propagate(program.graph, program.own, NO_FLOATS, 0.0, program.floor, residuals)
        return residuals

    def dependents(self, messages: ArrayLike) -> np.ndarray:
        graph, own = self._program.graph, self._program.own
        chosen = np.unique(self.checked(messages))
        heard = np.bincount(self.variables[chosen], minlength=graph.upward.size)
        return np.flatnonzero(heard[self.factors] > np.isin(graph.opposites[own], own[chosen]))

    def checked(self, messages: Any) -> Ints:
        ids = np.asarray(() if messages is None else messages).ravel()
        if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.count):
            raise InputError(f"A schedule must select integers from 0 to {self.count - 1}, not {ids!r:.80}.")
        return ids.astype(np.int32)


class JoinProgram:
    def __init__(self, part: JoinPart) -> None:
        self._part, self.graph, self.floor = part, part.allocate(), part.floor
        senders, receivers = part.owners[part.sources], part.owners[part.sources[part.opposites]]
        self.own = np.flatnonzero(senders == part.shard).astype(np.int32)
        self._clusters = np.flatnonzero(part.owners == part.shard).astype(np.int32)
        self._outgoing = {
            peer: self.own[receivers[self.own] == peer]
            for peer in np.unique(receivers[self.own]).tolist()
            if peer != part.shard
        }
        self._incoming = {peer: np.sort(part.opposites[sent]) for peer, sent in self._outgoing.items()}
        self._schedule: Any = None
        self._view: ClusterMessages | None = None

    def begin(self, mail: Mailbox, schedule: Any, tolerance: float, seed: int) -> int:
        """Start from uniform messages. Without a schedule, rounds are synchronous. Return the messages here."""
        self._reset(uniform=True)
        self._schedule = deepcopy(schedule)
        self._view = ClusterMessages(self, tolerance, np.random.default_rng([seed, mail.shard]))
        return self.own.size

    def advance(self, mail: Mailbox, damping: float, synchronous: bool) -> Job[float]:
        """Update about a round's worth of messages, tell the neighbours, and return the largest residual."""
        assert self._view is not None
        values, largest = self.graph.values, 0.0
        synchronous |= self._schedule is None
        out = values.copy() if synchronous else values
        while mail.status.updates < self.own.size and not mail.interrupted:
            chosen = (
                self.own if synchronous else self.own[self._view.checked(self._schedule.select(self._view))]
            )
            if not chosen.size:
                break
            for batch in self._batches(mail, self.graph.sources[chosen]):
                residuals = np.empty(batch.stop - batch.start)
                clusters.propagate(self.graph, chosen[batch], out, damping, self.floor, residuals)
                largest, mail.status.updates = (
                    max(largest, residuals.max()),
                    mail.status.updates + residuals.size,
                )
                yield self._work(self.graph.sources[chosen[batch]])
        if synchronous:
            values[:] = out
        self._send(mail, list(self._outgoing))
        yield from self._hear(mail, list(self._outgoing))
        return float(largest)

    def beliefs(self, mail: Mailbox) -> Job[ClusterBeliefs]:
        graph, own, layout = self.graph, self._clusters, self._part.graph
        rising = self.own[self.own < graph.sources.size // 2]
        sizes = layout.cardinalities[layout.variables[own]]
        log_z, pieces = clusters.read_beliefs(graph, own[:0], rising, NO_FLOATS), [NO_FLOATS]
        for batch in self._batches(mail, own):
            pieces.append(np.zeros(sizes[batch].sum()))
            log_z += clusters.read_beliefs(graph, own[batch], own[:0], pieces[-1])
            yield self._work(own[batch])
        if mail.interrupted:
            return ClusterBeliefs(0.0, own[:0], NO_FLOATS)
        homes = np.isin(own + 1, layout.bucket_starts)
        return ClusterBeliefs(
            log_z, layout.variables[own[homes]], np.concatenate(pieces)[np.repeat(homes, sizes)]
        )

    def bound(self, mail: Mailbox, power: float, number: int) -> Job[float]:
        """Make pass `number` of weighted mini-buckets, and return this shard's share of the bound.

        Shards take turns, since a bucket needs all its messages. Later passes usually bound more tightly.
        """
        graph, part, starts = self.graph, self._part, self._part.graph.bucket_starts
        below = [peer for peer in self._outgoing if peer < part.shard]
        above = [peer for peer in self._outgoing if peer > part.shard]
        if number == 0:
            self._reset(uniform=False)
        else:
            yield from self._hear(mail, above, "down")
            falling = self.own[part.between_buckets[self.own] & (self.own >= graph.sources.size // 2)]
            powers = np.repeat(power / np.diff(starts), np.diff(starts))
            for batch in self._batches(mail, graph.sources[falling]):
                clusters.bound_downward(graph, falling[batch], powers)
                yield self._work(graph.sources[falling[batch]])
            self._send(mail, below, "down")
        yield from self._hear(mail, below)
        buckets, bound = np.flatnonzero(part.owners[starts[:-1]] == part.shard), 0.0
        for batch in self._batches(mail, buckets, part.graph.bucket_work):
            first, last = int(buckets[batch][0]), int(buckets[batch][-1]) + 1
            bound += clusters.bound_upward(graph, first, last, power, 0.5 if number else 1.0)
            yield self._work(np.arange(starts[first], starts[last]))
        self._send(mail, above)
        return np.inf if mail.interrupted else bound

    def _reset(self, uniform: bool) -> None:
        graph, count = self.graph, self.graph.sources.size
        starts = graph.table_starts[: count + graph.upward.size + 1]
        graph.values[: starts[-1]] = 0.0
        if uniform:
            graph.values[: starts[count]] = np.repeat(
                -np.log(graph.table_sizes[:count]), np.diff(starts)[:count]
            )

    def _batches(self, mail: Mailbox, used: np.ndarray, work: Floats | None = None) -> Iterator[slice]:
        """Cut a list of clusters, or of whatever has this `work`, into steps, until the command is interrupted."""
        work = self._part.graph.cluster_work if work is None else work
        steps = np.cumsum(work[used]) // tuning.CLUSTER_WORK_PER_STEP
        edges = [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist(), used.size]
        for first, last in pairwise(edges):
            if last > first and not mail.interrupted:
                yield slice(first, last)

    def _work(self, used: np.ndarray) -> float:
        return float(self._part.graph.cluster_work[np.unique(used)].sum()) / 2 / tuning.WORK_PER_UPDATE

    def _places(self, messages: Ints) -> np.ndarray:
        return spans(self.graph.table_starts[messages], self.graph.table_sizes[messages])

    def _send(self, mail: Mailbox, peers: list[int], phase: str = "clusters") -> None:
        for peer in peers:
            mail.send(peer, phase, self.graph.values[self._places(self._outgoing[peer])])

    def _hear(self, mail: Mailbox, peers: list[int], phase: str = "clusters") -> Job[None]:
        for peer, values in (yield from mail.collect(phase, 0, peers)).items():
            self.graph.values[self._places(self._incoming[peer])] = values
