"""The third step of an import: every node and edge is sent to its part.

An edge goes to the part of its end with fewer edges, so a hub's edges are spread over all parts.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raybp.arrays import Ints, Longs
from raybp.files.staging import StagedWrite
from raybp.store.edge_files import Edges
from raybp.store.edges.numbering import Numbered
from raybp.store.edges.scratch import Spill
from raybp.store.labels import numbers


class RunOfEdges(NamedTuple):
    """A run's edges, with what it takes to number their ends. The arrays have an entry per value of `by`."""

    edges: Spill
    replies: list[Spill]  # From each range of ids: the numbers of the run's ids, and their degrees.
    offsets: Longs  # Per range: what to add to those numbers.
    series: np.ndarray
    symmetric: np.ndarray

    def read(self, staged: StagedWrite) -> tuple[Ints, Ints, np.ndarray, dict[str, Any]]:
        """Return the edges' ends, whether each one's anchor is its target, and their series and any weights."""
        replies = [reply.arrays(staged) for reply in self.replies]
        ids = np.concatenate(
            [own + int(offset) for (own, _), offset in zip(replies, self.offsets, strict=False)]
        )
        degrees, table = np.concatenate([own for _, own in replies]), self.edges.read(staged)
        first, second = numbers(table["source"]), numbers(table["target"])
        values = numbers(table["value"]) if "value" in table.column_names else np.zeros(len(table), np.uint8)
        # Places are in the order of ids, so both directions of a symmetric edge become the same.
        turned = self.symmetric[values] & (second < first)
        first, second = np.where(turned, second, first), np.where(turned, first, second)
        more = {"series": self.series[values]} | (
            {"weight": numbers(table["weight"])} if "weight" in table.column_names else {}
        )
        return ids[first], ids[second], degrees[second] < degrees[first], more


def _parts_of(variables: np.ndarray, starts: Longs) -> np.ndarray:
    return np.searchsorted(starts.astype(np.int32), variables, side="right") - 1


def route_nodes(
    staged: StagedWrite, index: int, own: Numbered, first: int, order: Spill | None, starts: Longs
) -> tuple[Spill, Spill]:
    """Return a range's nodes in a piece per part, and the numbers of its ids in a piece per run of edges.

    first: the position of its first new node. order: their numbers, if these are not their positions.
    """
    nodes = own.nodes.read(staged)
    stored, positions = numbers(nodes["number"]).copy(), np.full(len(nodes), -1, np.int32)
    is_new = stored < 0
    positions[is_new] = np.arange(first, first + own.count)
    stored[is_new] = positions[is_new] if order is None else order.arrays(staged)[0]
    columns = {name: nodes[name].combine_chunks() for name in nodes.column_names}
    batch = pa.record_batch(columns | {"number": stored, "position": positions})
    matters = is_new | numbers(nodes["prior"].is_valid())
    routed = Spill.scatter(
        staged, f"sent-{index}", batch.filter(matters), _parts_of(stored[matters], starts), starts.size - 1
    )
    places = own.places.read(staged)
    replies = {"number": stored[numbers(places["place"])], "degree": numbers(places["degree"])}
    return routed, Spill.write(staged, f"replies-{index}", replies, own.place_starts)


def route_edges(staged: StagedWrite, number: int, run: RunOfEdges, starts: Longs) -> Spill:
    first, second, at_second, more = run.read(staged)
    columns = {"edge": Edges.pack(first, second, at_second)} | more
    parts = _parts_of(np.where(at_second, second, first), starts)
    return Spill.scatter(staged, f"routed-{number}", columns, parts, starts.size - 1)
