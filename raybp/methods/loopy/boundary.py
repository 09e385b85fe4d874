"""Variables that shards share. A mirror sends home its local product, and gets back that of all the others.

Everything sent is the logs of a product with no scale taken out, so the Bethe terms add up across shards.
"""

from collections.abc import Collection
from copy import copy
from typing import NamedTuple

import numpy as np

from raybp.arrays import Floats, Ints, Longs, distinct, row_of_each, spans, starts_of
from raybp.methods.loopy.backends import Backend
from raybp.methods.sharding.shard import GraphPart
from raybp.runtime.shard import Mailbox, Steps

_LEAST_SLICED = 16


class Links(NamedTuple):
    """The peers that take part in an exchange."""

    gather_to: Collection[int]
    gather_from: Collection[int]
    scatter_to: Collection[int]
    scatter_from: Collection[int]


class Boundary:
    """Each variable has one home, and a mirror on every other shard that has a factor on it."""

    def __init__(self, part: GraphPart, backend: Backend) -> None:
        self._backend = backend
        self.variables = distinct([*part.homes.values(), *part.mirrors.values()])
        self._states = part.states_of(self.variables)
        starts = starts_of(part.cardinalities[self.variables])
        self._owners = self.variables[row_of_each(starts)]

        def positions(variables: Ints) -> Longs | slice:
            at = spans(starts[np.searchsorted(self.variables, variables)], part.cardinalities[variables])
            # Where shards hold ranges of ids, these lie side by side, and a slice is far quicker.
            return slice(at[0], at[-1] + 1) if at.size > _LEAST_SLICED and at[-1] - at[0] < at.size else at

        self.homes = {shard: positions(variables) for shard, variables in sorted(part.homes.items())}
        self.mirrors = {shard: positions(variables) for shard, variables in sorted(part.mirrors.items())}
        self.all_links = Links(self.homes, self.mirrors, self.mirrors, self.homes)
        self.from_mirrors: dict[int, Floats] = {}
        self.from_home: dict[int, Floats] = {}
        self._log_prior = np.empty(0)

    def reset(self) -> None:
        """Call when the back end has just begun a query, and its base is its own factors and the query alone."""
        self._log_prior = self._backend.log_base[self._states]
        self.from_mirrors = {shard: np.zeros_like(self._log_prior[at]) for shard, at in self.mirrors.items()}
        self.from_home = {shard: np.zeros_like(self._log_prior[at]) for shard, at in self.homes.items()}

    def fork(self) -> "Boundary":
        """Return a boundary to try other products on. `apply` on this one undoes what it does."""
        other = copy(self)
        other.from_mirrors, other.from_home = dict(self.from_mirrors), dict(self.from_home)
        return other

    def local(self) -> Floats:
        return self._log_prior + self._backend.log_product(self._states)

    def replies(self, local: Floats, mirrors: Collection[int]) -> dict[int, Floats]:
        """Return, for each mirror, the product of everything but its own share."""
        finite, zeros = self._sum_from_mirrors()
        replies = {}
        for shard in mirrors:
            at, own = self.mirrors[shard], self.from_mirrors[shard]
            if zeros is None:
                replies[shard] = local[at] + (finite[at] - own)
                continue
            is_zero = own == -np.inf
            others = local[at] + (finite[at] - np.where(is_zero, 0.0, own))
            replies[shard] = np.where(zeros[at] > is_zero, -np.inf, others)
        return replies

    def apply(self) -> Ints:
        """Bring what has been heard into the variables' bases, and return those that this changes."""
        finite, zeros = self._sum_from_mirrors()
        log_base = finite if zeros is None else np.where(zeros > 0, -np.inf, finite)
        for shard, at in self.homes.items():
            log_base[at] = self.from_home[shard]
        log_base += self._log_prior
        changed = self._owners[log_base != self._backend.log_base[self._states]]
        changed = changed[np.diff(changed, prepend=np.int32(-1)) > 0]
        self._backend.log_base[self._states] = log_base
        self._backend.rebase(changed)
        return changed

    def exchange(self, mail: Mailbox, number: int, links: Links | None = None) -> Steps[Ints]:
        """Gather, then scatter. Return the variables whose bases changed."""
        if not self.variables.size:
            return self.variables
        links, local = links or self.all_links, self.local()
        going = {shard: local[self.homes[shard]] for shard in links.gather_to}
        self.from_mirrors.update((yield from mail.exchange("gather", number, going, links.gather_from)))
        replies = self.replies(local, links.scatter_to)
        self.from_home.update((yield from mail.exchange("scatter", number, replies, links.scatter_from)))
        return self.apply()

    def _sum_from_mirrors(self) -> tuple[Floats, Ints | None]:
        """Sum in shard order, whatever the order of arrival, so that runs repeat bit for bit.

        Zeros are counted apart, if there are any.
        """
        finite = np.zeros(self._states.size)
        if all(heard.min(initial=0.0) > -np.inf for heard in self.from_mirrors.values()):
            for shard, at in self.mirrors.items():
                finite[at] += self.from_mirrors[shard]
            return finite, None
        zeros = np.zeros(self._states.size, np.int32)
        for shard, at in self.mirrors.items():
            is_zero = self.from_mirrors[shard] == -np.inf
            finite[at] += np.where(is_zero, 0.0, self.from_mirrors[shard])
            zeros[at] += is_zero
        return finite, zeros


class Pusher:
    """Keeps peers up to date without a barrier.

    A link carries one envelope at a time: the next goes when the last is acknowledged, with the newest
    values. Queues are thus bounded, nothing overtakes, and a slow peer delays nobody.
    """

    def __init__(self, boundary: Boundary, mail: Mailbox) -> None:
        self._boundary, self._mail = boundary, mail
        self._peers = sorted({*boundary.homes, *boundary.mirrors})
        self._unacknowledged: set[int] = set()
        self._last_sent = self._outgoing(self._peers)  # An exchange has just told everyone this.

    @property
    def waiting(self) -> bool:
        return bool(self._unacknowledged)

    def pull(self) -> Ints:
        """Take in what has come, and return the variables that it changes."""
        boundary, mail = self._boundary, self._mail
        self._unacknowledged.difference_update(envelope.source for envelope in mail.take("taken"))
        envelopes = mail.take("push")
        for envelope in envelopes:
            stores = boundary.from_mirrors, boundary.from_home
            for values, store in zip(envelope.arrays, stores, strict=True):
                if values.size:
                    store[envelope.source] = values
            mail.send(envelope.source, "taken")
        return boundary.apply() if envelopes else boundary.variables[:0]

    def push(self) -> None:
        free = [peer for peer in self._peers if peer not in self._unacknowledged]
        for shard, arrays in self._outgoing(free).items():
            if not all(map(_unchanged, arrays, self._last_sent[shard])):
                self._mail.send(shard, "push", *arrays)
                self._last_sent[shard] = arrays
                self._unacknowledged.add(shard)

    def _outgoing(self, peers: list[int]) -> dict[int, tuple[Floats, Floats]]:
        if not peers:
            return {}
        boundary, local = self._boundary, self._boundary.local()
        replies = boundary.replies(local, [shard for shard in peers if shard in boundary.mirrors])
        return {
            shard: (local[boundary.homes.get(shard, slice(0))], replies.get(shard, local[:0]))
            for shard in peers
        }


def _unchanged(new: Floats, old: Floats) -> bool:
    """Taking a mirror's share out of a sum leaves rounding noise, which is not worth an envelope."""
    with np.errstate(invalid="ignore"):
        noise = 1e-15 * np.minimum(np.abs(new), np.abs(old))
        return bool(((new == old) | (np.abs(new - old) <= noise)).all())


class Stage(NamedTuple):
    """Part of a sequential sweep across shards: factors to update, then an exchange with some peers."""

    number: int
    factors: Ints
    links: Links
