"""What a schedule sees of a join graph, and the built-in schedules there."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import NO_FLOATS, NO_IDS, Floats, Ints, log, spans, starts_of
from raybp.errors import InputError
from raybp.methods.join_graph import kernels
from raybp.methods.join_graph.part import JoinPart
from raybp.methods.schedule_view import ScheduleView, as_flat, as_rows, read_only
from raybp.schedules import priority_failure


class ClusterMessages(ScheduleView):
    """This shard's messages between clusters. `Messages` describes each method.

    A message's `factors` entry is the cluster that sends it, and its `variables` entry the one it goes to. A cluster's
    belief is that of its first variable.
    """

    def __init__(
        self, part: JoinPart, graph: kernels.Clusters, own: Ints, tolerance: float, seed: int
    ) -> None:
        self._part, self._graph, self._own = part, graph, own
        self.factors, self.variables = map(
            read_only, (graph.sources[own], graph.sources[graph.opposites[own]])
        )
        self.on_cut = read_only(part.owners[self.variables] != part.shard)
        peers = np.unique(part.owners[self.variables[self.on_cut]]).tolist()
        super().__init__(own.size, tolerance, seed, part.shard, peers)
        self.visits = np.zeros(own.size, np.int64)
        # Messages, of any shard, since `changed` was called.
        self._unseen = np.ones(graph.sources.size, np.bool_)
        self._states = part.graph.cardinalities[part.graph.variables]
        self._starts = starts_of(self._states)
        self._beliefs = np.repeat(1.0 / self._states, self._states)  # Of a peer's cluster: the last heard.

    def residuals(self, messages: ArrayLike | None = None) -> Floats:
        chosen = self._own if messages is None else self._own[self._checked(messages)]
        residuals = np.empty(chosen.size)
        kernels.propagate(self._graph, chosen, NO_FLOATS, 0.0, self._part.floor, residuals)
        return residuals

    def dependents(self, messages: ArrayLike) -> np.ndarray:
        graph, own = self._graph, self._own
        chosen = np.unique(self._checked(messages))
        heard = np.bincount(self.variables[chosen], minlength=graph.upward.size)
        return np.flatnonzero(heard[self.factors] > np.isin(graph.opposites[own], own[chosen]))

    def changed(self) -> np.ndarray:
        graph, unseen, self._unseen = self._graph, self._unseen, np.zeros_like(self._unseen)
        return np.flatnonzero(
            unseen[self._own] | np.isin(self.factors, graph.sources[graph.opposites[unseen]])
        )

    def beliefs(self, variables: ArrayLike) -> Floats:
        ids = as_flat(variables)
        for stranger in ids[~np.isin(ids, self.variables) | (ids.dtype.kind not in "iu")][:1].tolist():
            raise InputError(f"{stranger!r:.80} is not the id of a cluster that shard {self.shard} sends to.")
        ids = ids.astype(np.int32)
        self.own_beliefs(np.unique(ids[self._part.owners[ids] == self.shard]))
        return as_rows(log(self._beliefs[self._places(ids)]), self._states[ids])

    # What follows is for the engine.

    def touch(self, messages: Ints) -> None:
        """Note new values of these messages of the whole graph."""
        self._unseen[messages] = True

    def own_beliefs(self, clusters: Ints) -> Floats:
        found = np.zeros(self._states[clusters].sum())
        kernels.read_beliefs(self._graph, clusters, NO_IDS, found)
        self.hear_beliefs(clusters, found)
        return found

    def hear_beliefs(self, clusters: Ints, probabilities: Floats) -> None:
        self._beliefs[self._places(clusters)] = probabilities

    def _places(self, clusters: Ints) -> np.ndarray:
        return spans(self._starts[clusters], self._states[clusters])

    def _sizes(self, ids: Ints) -> np.ndarray:
        return self._graph.table_sizes[self._own[ids]]

    def _read(self, ids: Ints) -> Floats:
        return self._graph.values[spans(self._graph.table_starts[self._own[ids]], self._sizes(ids))]

    def _write(self, ids: Ints, logs: Floats) -> None:
        sizes = self._sizes(ids)
        totals = np.logaddexp.reduceat(logs, starts_of(sizes)[:-1]) if ids.size else logs
        self._graph.values[spans(self._graph.table_starts[self._own[ids]], sizes)] = logs - totals.repeat(
            sizes
        )
        self.touch(self._own[ids])


class Sweeps:
    """Up the order and down again, or all at once."""

    def __init__(self, parallel: bool = False) -> None:
        self.parallel = parallel

    def select(self, messages: ClusterMessages) -> np.ndarray:
        return np.arange(messages.count)


class Moving:
    """The messages that have not settled, in order."""

    def select(self, messages: ClusterMessages) -> np.ndarray:
        return np.flatnonzero(messages.residuals() >= messages.tolerance / 4)


class LargestQuarter:
    """Of those, up to a quarter of all the messages: by residual, or by the priority of a user's schedule."""

    def __init__(self, plug_in: Any = None) -> None:
        self._plug_in = plug_in

    def select(self, messages: ClusterMessages) -> np.ndarray:
        residuals = messages.residuals()
        moving = np.flatnonzero(residuals >= messages.tolerance / 4)
        keys = residuals[moving]
        if self._plug_in is not None:
            from raybp.methods.priority import compiled_priority

            priority = compiled_priority(self._plug_in)
            keys = np.array(list(map(priority.ctypes, keys.tolist(), messages.sent[moving].tolist())))
            if np.isnan(keys).any():
                raise priority_failure(self._plug_in)
        return moving[np.argsort(-keys, kind="stable")][: messages.count // 4 + 1]
