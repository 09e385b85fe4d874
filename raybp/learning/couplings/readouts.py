"""Commands that sum up a loopy shard's last messages. What they return does not grow with the graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, Longs, log
from raybp.learning.couplings.powers import Powers
from raybp.methods.loopy.kernels import reading
from raybp.methods.loopy.shard import LoopyShard
from raybp.model import FactorGroup
from raybp.runtime.shard import Mailbox, Steps

_DROPPED_BITS = 48  # Of a weight's 52, to put it in a bin. Whole numbers up to 32 stay exact.


class Counts(NamedTuple):
    """The expected number of a coupling's edges with each pair of states, in bins of about equal weight."""

    weights: Floats  # (bins,)
    pairs: Floats  # (bins, the source's states, the target's)
    # The sums of the cavities and of their squares: (2, the source's states and the target's).
    moments: Floats

    @classmethod
    def joined(cls, pieces: "list[Counts]") -> "Counts":
        weights, bins = np.unique(np.concatenate([each.weights for each in pieces]), return_inverse=True)
        sums = np.zeros((weights.size, *pieces[0].pairs.shape[1:]))
        np.add.at(sums, bins, np.concatenate([each.pairs for each in pieces]))
        return cls(weights, sums, np.sum([each.moments for each in pieces], axis=0))

    @property
    def known_ends(self) -> Floats:
        """How much the cavities vary at each end. One label adds up to 1, and nodes that nothing is known of add 0."""
        (sums, squares), states = self.moments, self.pairs.shape[1]
        spread = np.maximum(squares - sums**2 / max(sums[:states].sum(), 1.0), 0.0)
        return np.add.reduceat(spread, [0, states])


class Ends(NamedTuple):
    """The edges of one coupling that have some chosen nodes at one end."""

    rows: Longs  # Among those nodes.
    cavities: Floats  # (states, edges): of the other end.
    weights: Floats | None

    def joined(self, more: "Ends") -> "Ends":
        pairs: Any = zip(self, more, strict=True)
        return Ends._make(None if own is None else np.hstack([own, other]) for own, other in pairs)


class Nodes(NamedTuple):
    ids: Ints
    types: np.ndarray
    beliefs: Floats  # Padded with zeros to the most states of any type.


def _edges(shard: LoopyShard) -> Iterator[tuple[int, int, FactorGroup, Floats | None]]:
    """Yield each group of edges: its number among those that pass messages, its coupling's, and any weights."""
    stored = shard.origin
    first = stored.store.manifest.schema.first_edge_series
    listed = [each for each in zip(stored.series, shard.part.groups, strict=False) if each[0] >= first]
    for number, (series, group) in enumerate(listed):
        yield number, series - first, group, stored.weights_of(series)


def _probabilities(logs: Floats) -> Floats:
    """Turn a row of logs for each edge into a column of probabilities."""
    columns = np.ascontiguousarray(logs.T)
    columns = np.exp(columns - columns.max(axis=0))
    return columns / columns.sum(axis=0)


def _at_home(shard: LoopyShard) -> tuple[int, np.ndarray]:
    """Return the local id of the first variable at home, and the type of each."""
    return shard.part.home.start, np.concatenate(shard.origin.types)  # type: ignore[attr-defined]


def totals(shard: LoopyShard, mail: Mailbox) -> Steps[list[Floats]]:
    """Return the sum of the beliefs of each type of node."""
    (first, types), nodes = _at_home(shard), shard.origin.store.manifest.schema.nodes
    sizes = np.array([node.count for node in nodes])
    sums, step = [np.zeros(size) for size in sizes], tuning.VARIABLES_AT_ONCE
    for at in range(0, types.size, step):
        own = types[at : at + step]
        beliefs, owners = shard.found_between(first + at, first + at + own.size), np.repeat(own, sizes[own])
        for index in np.flatnonzero(np.bincount(own)):
            sums[index] += beliefs[owners == index].reshape(-1, sizes[index]).T.copy().sum(axis=1)
        yield float(own.size)
    return sums


def counts(shard: LoopyShard, mail: Mailbox) -> Steps[tuple[list[Floats], dict[int, Counts]]]:
    """Return `totals`, and each coupling's factor beliefs, summed."""
    found, graph = {}, shard.backend.host.graph
    for number, coupling, group, weights in _edges(shard):
        log_table, pieces = log(shard.origin.overlay.couplings[coupling]), []
        step = max(tuning.ENTRIES_AT_ONCE // (sum(group.shape) if weights is None else log_table.size), 1)
        for at in range(0, len(group), step):
            logs = np.empty((min(step, len(group) - at), sum(group.shape)))
            reading.read_cavities(graph, number, at, logs.reshape(-1))
            left, right = map(_probabilities, np.split(logs, group.shape[:1], axis=1))
            own = None if weights is None else weights[at : at + step]
            powers = Powers(log_table, own)
            moments = np.hstack(
                [[each.sum(axis=1), np.einsum("se,se->s", each, each)] for each in (left, right)]
            )
            left /= (left * powers.messages(right)).sum(axis=0)
            if own is None:
                pieces.append(Counts(np.ones(1), powers.total(left, right)[None], moments))
            else:
                values, bins = _binned(own)
                pieces.append(Counts(values, powers.totals(left, right, bins, values.size), moments))
            yield float(len(logs))
        found[coupling] = Counts.joined(pieces)
    return (yield from totals(shard, mail)), found


def _binned(weights: Floats) -> tuple[Floats, Longs]:
    """Round weights to five binary digits. Return the values, and each weight's place among them."""
    keys = (weights.view(np.uint64) + np.uint64(1 << _DROPPED_BITS - 1) >> _DROPPED_BITS).view(np.int64)
    present = np.bincount(keys) > 0
    return (np.flatnonzero(present) << _DROPPED_BITS).view(np.float64), (np.cumsum(present) - 1)[keys]


def nodes(shard: LoopyShard, mail: Mailbox, ids: Ints) -> Nodes:
    """Return those of these nodes that are at home here."""
    (first, types), part, (found, local) = _at_home(shard), shard.part, shard.part.at_home(ids)
    width = max(node.count for node in shard.origin.store.manifest.schema.nodes)
    beliefs = np.zeros((found.size, width))
    beliefs[np.arange(width) < part.cardinalities[local][:, None]] = shard.found[part.states_of(local)]
    return Nodes(ids[found], types[local - first], beliefs)


def degrees(shard: LoopyShard, mail: Mailbox, ids: Ints) -> Longs:
    """Return how many edges each of these nodes has here."""
    found, local = shard.part.find(ids)
    result = np.zeros(ids.size, np.int64)
    result[found] = np.bincount(shard.backend.layout.targets, minlength=shard.part.cardinalities.size)[local]
    return result


def sample(shard: LoopyShard, mail: Mailbox, node_type: int, share: float, seed: int) -> Ints:
    """Return about this share of a type's nodes. The choice does not depend on the shards."""
    ids = (shard.origin.range[0] + np.flatnonzero(_at_home(shard)[1] == node_type)).astype(np.uint64)
    mixed = (ids + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> 31) * np.uint64(0xBF58476D1CE4E5B9)
    return ids[mixed < share * 2.0**64].astype(np.int32)


def neighbours(shard: LoopyShard, mail: Mailbox, ids: Ints) -> Steps[dict[tuple[int, int], Ends]]:
    """Return the edges of these nodes, by coupling and by the end at which the node is."""
    graph, (found, local) = shard.backend.host.graph, shard.part.find(ids)
    rows, result = np.full(shard.part.cardinalities.size, -1, np.int32), {}
    rows[local] = found
    for number, coupling, group, weights in _edges(shard):
        for end, column in enumerate(group.scopes.T):
            edges = np.flatnonzero(rows[column] >= 0)
            messages = (graph.message_starts[number] + 2 * edges + 1 - end).astype(np.int32)
            logs = np.empty((edges.size, group.shape[1 - end]))
            reading.read_messages(graph, messages, True, logs.reshape(-1))
            own = None if weights is None else weights[edges]
            result[coupling, end] = Ends(rows[column[edges]].astype(np.int64), _probabilities(logs), own)
            yield float(len(group))
    return result
