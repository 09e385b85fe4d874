"""The commands of a shard that holds part of a join graph."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, cast

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLOATS, Floats, Ints, batches, row_of_each, spans, starts_of
from raybp.methods.iterative import Beliefs, Check, IterativeShard, Round
from raybp.methods.join_graph import kernels
from raybp.methods.join_graph.messages import ClusterMessages, LargestQuarter
from raybp.methods.join_graph.part import JoinPart
from raybp.runtime.shard import Mailbox, Steps
from raybp.schedules import has_priority, is_plug_in


class JoinShard(IterativeShard):
    """Holds a range of whole buckets."""

    _view: ClusterMessages

    def __init__(self, index: int, part: JoinPart) -> None:
        super().__init__(index, part)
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
        self._beliefs: Beliefs | None = None  # Until a message changes.

    def begin(self, mail: Mailbox, tolerance: float, seed: int) -> int:
        """Start from uniform messages, and return how many there are here."""
        self._reset(uniform=True)
        self._view = ClusterMessages(self._part, self.graph, self.own, tolerance, seed)
        return self.own.size

    def set_schedule(self, mail: Mailbox, schedule: Any) -> None:
        self._schedule = LargestQuarter(schedule) if has_priority(schedule) else deepcopy(schedule)
        self._view.drop_batch()

    def clock(self, mail: Mailbox) -> tuple[int, bool]:
        return self._view.clock, self._view.clocks.is_waiting

    def advance(self, mail: Mailbox, damping: float, rounds: int, most: int) -> Steps[list[Round]]:
        view, residual, self._beliefs = self._view, 0.0, None
        view.batches = mail.batches if is_plug_in(self._schedule) else None
        while mail.status.updates < max(self.own.size, 1) and not mail.interrupted:
            ids = view.next_messages(self._schedule, 2**31)
            if not ids.size:
                break
            is_parallel = getattr(self._schedule, "parallel", False)
            residual = max(residual, (yield from self._update(mail, self.own[ids], damping, is_parallel)))
            np.add.at(cast(np.ndarray, view.visits), ids, 1)
            view.took(ids.size)
        yield from self._exchange(mail)
        return [Round(mail.status.updates, residual)]

    def check(self, mail: Mailbox) -> Steps[Check]:
        """The trial round is kept, since a second copy of the messages would not fit."""
        before = yield from self.beliefs(mail, True)
        residual = yield from self._update(mail, self.own, 0.0, True)
        yield from self._exchange(mail)
        after = yield from self.beliefs(mail, True)
        mail.status.updates = 0
        if mail.interrupted or before.probabilities.size != after.probabilities.size:
            return Check(2.0, 2.0)
        starts = starts_of(self.graph.cardinalities[after.variables])
        moves = np.bincount(row_of_each(starts), np.abs(after.probabilities - before.probabilities))
        return Check(residual, float(moves.max(initial=0.0)))

    def _update(self, mail: Mailbox, chosen: Ints, damping: float, is_parallel: bool) -> Steps[float]:
        """Return the largest residual."""
        values, largest, self._beliefs = self.graph.values, 0.0, None
        out = values.copy() if is_parallel else values
        for batch in self._batches(mail, self.graph.sources[chosen]):
            residuals = np.empty(batch.stop - batch.start)
            kernels.propagate(self.graph, chosen[batch], out, damping, self.floor, residuals)
            largest = max(largest, residuals.max())
            mail.status.updates += residuals.size
            yield self._work(self.graph.sources[chosen[batch]])
        if is_parallel:
            values[:] = out
        self._view.touch(chosen)
        return float(largest)

    def _exchange(self, mail: Mailbox) -> Steps[None]:
        """Swap messages with the neighbours. For a user's schedule, also swap clocks and the senders' beliefs."""
        view, sources, peers = self._view, self.graph.sources, list(self._outgoing)
        self._send(mail, peers)
        watching = peers if is_plug_in(self._schedule) else []
        for peer in watching:
            mail.send(
                peer, "state", view.clocks.told(), view.own_beliefs(np.unique(sources[self._outgoing[peer]]))
            )
        yield from self._hear(mail, peers)
        for peer, (clock, beliefs) in (yield from mail.hear("state", 0, watching)).items():
            view.clocks.hear(peer, clock)
            view.hear_beliefs(np.unique(sources[self._incoming[peer]]), beliefs)
            view.touch(self._incoming[peer])

    def beliefs(self, mail: Mailbox, listed: bool) -> Steps[Beliefs]:
        if self._beliefs:
            return self._beliefs
        graph, own, layout = self.graph, self._clusters, self._part.graph
        rising = self.own[self.own < graph.sources.size // 2]
        sizes = layout.cardinalities[layout.variables[own]]
        log_z, pieces = kernels.read_beliefs(graph, own[:0], rising, NO_FLOATS), [NO_FLOATS]
        for batch in self._batches(mail, own):
            pieces.append(np.zeros(sizes[batch].sum()))
            log_z += kernels.read_beliefs(graph, own[batch], own[:0], pieces[-1])
            yield self._work(own[batch])
        if mail.interrupted:
            return Beliefs(0.0)
        homes = np.isin(own + 1, layout.bucket_starts)
        probabilities = np.concatenate(pieces)[np.repeat(homes, sizes)]
        self._beliefs = Beliefs(log_z, layout.variables[own[homes]], probabilities)
        return self._beliefs

    def bound(self, mail: Mailbox, power: float, number: int) -> Steps[float]:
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
                kernels.bound_downward(graph, falling[batch], powers)
                yield self._work(graph.sources[falling[batch]])
            self._send(mail, below, "down")
        yield from self._hear(mail, below)
        buckets, bound = np.flatnonzero(part.owners[starts[:-1]] == part.shard), 0.0
        for batch in self._batches(mail, buckets, part.graph.bucket_work):
            first, last = int(buckets[batch][0]), int(buckets[batch][-1]) + 1
            bound += kernels.bound_upward(graph, first, last, power, 0.5 if number else 1.0)
            yield self._work(np.arange(starts[first], starts[last]))
        self._send(mail, above)
        return np.inf if mail.interrupted else bound

    def _reset(self, uniform: bool) -> None:
        graph, count, self._beliefs = self.graph, self.graph.sources.size, None
        starts = graph.table_starts[: count + graph.upward.size + 1]
        graph.values[: starts[-1]] = 0.0
        if uniform:
            logs = -np.log(graph.table_sizes[:count])
            graph.values[: starts[count]] = np.repeat(logs, np.diff(starts)[:count])

    def _batches(self, mail: Mailbox, used: np.ndarray, work: Floats | None = None) -> Iterator[slice]:
        """Cut a list of clusters, or of whatever has this `work`, into steps, until the command is interrupted."""
        work = self._part.graph.cluster_work if work is None else work
        return (some for some in batches(work[used], tuning.CLUSTER_WORK_PER_STEP) if not mail.interrupted)

    def _work(self, used: np.ndarray) -> float:
        return float(self._part.graph.cluster_work[np.unique(used)].sum()) / 2 / tuning.WORK_PER_UPDATE

    def _places(self, messages: Ints) -> np.ndarray:
        return spans(self.graph.table_starts[messages], self.graph.table_sizes[messages])

    def _send(self, mail: Mailbox, peers: list[int], phase: str = "clusters") -> None:
        for peer in peers:
            mail.send(peer, phase, self.graph.values[self._places(self._outgoing[peer])])

    def _hear(self, mail: Mailbox, peers: list[int], phase: str = "clusters") -> Steps[None]:
        for peer, values in (yield from mail.wait_for(phase, 0, peers)).items():
            self.graph.values[self._places(self._incoming[peer])] = values
