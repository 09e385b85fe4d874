"""Variables that shards share. A mirror sends home its local product, and gets back that of all the others."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from raybp.arrays import NO_FLOATS, NO_IDS, Floats, Ints, distinct
from raybp.methods.iterative import Round
from raybp.methods.loopy.backends import Backend, Link
from raybp.methods.schedule_view import Clocks
from raybp.methods.sharding.shard import GraphPart
from raybp.runtime.shard import Mailbox, Steps


class Links(NamedTuple):
    """The peers that take part in an exchange."""

    gather_to: Collection[int]
    gather_from: Collection[int]
    scatter_to: Collection[int]
    scatter_from: Collection[int]


class Boundary:
    """Each variable has one home, and a mirror on every other shard that has a factor on it."""

    def __init__(self, part: GraphPart, backend: Backend) -> None:
        self.backend, self.homes, self.mirrors = backend, sorted(part.homes), sorted(part.mirrors)
        self.clocks: Clocks | None = None  # Of a user's schedule. Each envelope then ends with them.
        self.variables = distinct([*part.homes.values(), *part.mirrors.values()])
        mirrored = np.sort(np.concatenate([NO_IDS, *part.mirrors.values()]))
        by_several = mirrored[1:][mirrored[1:] == mirrored[:-1]]
        # What these peers are told depends on no gather, so it need not wait for one.
        self._sole_mirrors = {
            peer for peer, own in part.mirrors.items() if not np.isin(own, by_several).any()
        }

    def send(self, mail: Mailbox, peer: int, phase: str, *arrays: np.ndarray, number: int = 0) -> None:
        mail.send(peer, phase, *arrays, *([self.clocks.told()] if self.clocks else []), number=number)

    def hear_clock(self, peer: int, arrays: tuple[np.ndarray, ...]) -> None:
        if self.clocks:
            self.clocks.hear(peer, arrays[-1])

    def exchange(self, mail: Mailbox, number: int, links: Links | None = None) -> Steps[Ints]:
        """Gather, then scatter. Return the variables whose beliefs changed."""
        if not self.variables.size:
            return NO_IDS
        return (yield from self._exchange(mail, number, links, Round(0, 0.0), Links((), (), (), ())))[0]

    def exchange_and_total(
        self, mail: Mailbox, number: int, own: Round, shards: int
    ) -> Steps[tuple[Ints, Round]]:
        """Exchange, and also return the round's totals over all shards. Past two shards they go by way of shard 0."""
        first, others = ([], range(1, shards)) if mail.shard == 0 else ([0], [])
        pair = [1 - mail.shard]
        tally = Links(pair, pair, (), ()) if shards == 2 else Links(first, others, others, first)
        return self._exchange(mail, number, None, own, tally)

    def _exchange(
        self, mail: Mailbox, number: int, links: Links | None, total: Round, tally: Links
    ) -> Steps[tuple[Ints, Round]]:
        """tally: the peers that get and give totals.

        Messages are taken in shard order, whatever the order of arrival, so that runs repeat bit for bit.
        """
        links = links or Links(self.homes, self.mirrors, self.mirrors, self.homes)

        def send(phase: str, targets: Collection[int], total_to: Collection[int]) -> None:
            for peer in sorted({*targets, *total_to}):
                values = self.backend.send(Link(peer, phase == "gather")) if peer in targets else NO_FLOATS
                self.send(mail, peer, phase, values, *[np.array(total)] * (peer in total_to), number=number)

        def receive(phase: str, sources: Collection[int], total_from: Collection[int]) -> Steps[list[Round]]:
            heard = yield from mail.hear(phase, number, {*sources, *total_from})
            for peer in sorted(sources):
                changed.append(self.backend.receive(Link(peer, phase != "gather"), heard[peer][0]))
                self.hear_clock(peer, heard[peer])
            return [Round(int(heard[peer][1][0]), float(heard[peer][1][1])) for peer in total_from]

        changed, early = (
            [NO_IDS],
            self._sole_mirrors.intersection(links.scatter_to).difference(tally.scatter_to),
        )
        send("gather", links.gather_to, tally.gather_to)
        send("scatter", early, ())
        late = set(links.scatter_to) - early
        yield from self.backend.catch_up(0.5 if late or tally.scatter_to else 1.0)
        rounds = [total, *(yield from receive("gather", links.gather_from, tally.gather_from))]
        total = Round(sum(each.updates for each in rounds), max(each.residual for each in rounds))
        send("scatter", late, tally.scatter_to)
        yield from self.backend.catch_up(1.0)
        told = yield from receive("scatter", links.scatter_from, tally.scatter_from)
        return np.concatenate(changed), told[0] if told else total


class Pusher:
    """Keeps peers up to date without a barrier.

    A link carries one envelope at a time: the next goes when the last is acknowledged, with the newest
    values. Queues are thus bounded, nothing overtakes, and a slow peer delays nobody.
    """

    def __init__(self, boundary: Boundary, mail: Mailbox, tolerance: float) -> None:
        self._boundary, self._mail, self._noise = boundary, mail, max(tolerance * 1e-3, 1e-13)
        self._peers = sorted({*boundary.homes, *boundary.mirrors})
        self._unacknowledged: set[int] = set()
        self._last_sent = {
            peer: self._outgoing(peer) for peer in self._peers
        }  # An exchange has just sent this.
        self._last_clocks = dict.fromkeys(self._peers, self._clock)

    @property
    def waiting(self) -> bool:
        return bool(self._unacknowledged)

    def pull(self) -> Ints:
        """Take in what has come, and return the variables that it changes."""
        mail, changed = self._mail, [NO_IDS]
        self._unacknowledged.difference_update(envelope.source for envelope in mail.take("taken"))
        for envelope in mail.take("push"):
            self._boundary.hear_clock(envelope.source, envelope.arrays)
            for values, to_home in zip(envelope.arrays, (False, True), strict=False):
                if values.size:
                    changed.append(self._boundary.backend.receive(Link(envelope.source, to_home), values))
            mail.send(envelope.source, "taken")
        return np.concatenate(changed)

    def push(self) -> None:
        for peer in (peer for peer in self._peers if peer not in self._unacknowledged):
            arrays, clock = self._outgoing(peer), self._clock
            if (
                not all(map(self._unchanged, arrays, self._last_sent[peer]))
                or clock != self._last_clocks[peer]
            ):
                self._boundary.send(self._mail, peer, "push", *arrays)
                self._last_sent[peer], self._last_clocks[peer] = arrays, clock
                self._unacknowledged.add(peer)

    @property
    def _clock(self) -> list[int]:
        return self._boundary.clocks.told().tolist() if self._boundary.clocks else []

    def _outgoing(self, peer: int) -> list[Floats]:
        boundary = self._boundary
        sides = (True, boundary.homes), (False, boundary.mirrors)
        return [
            boundary.backend.send(Link(peer, side)) if peer in peers else NO_FLOATS for side, peers in sides
        ]

    def _unchanged(self, new: Floats, old: Floats) -> bool:
        """Dividing a message out leaves rounding noise, which is not worth an envelope."""
        floor = self._noise * self._boundary.backend.layout.maximise
        return bool(np.isclose(new, old, self._noise, floor).all())


class Stage(NamedTuple):
    """Part of a sequential sweep across shards: factors to update, then an exchange with some peers."""

    number: int
    factors: Ints
    links: Links
