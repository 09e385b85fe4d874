"""The first half of a layered layout: each node's layer, and the order within layers.

Nodes are integers. An edge that spans layers gets a waypoint in each layer between its ends, which
takes up room there like a node. That is what keeps edges out of boxes.
"""

import math
import random
from bisect import bisect_right, insort
from itertools import pairwise

import networkx as nx

from raybp.errors import TooLargeError

MAX_WAYPOINTS = 20_000
_SWEEPS = 8
_SEARCH_BUDGET = 4000  # Fresh starts times nodes.

Edge = tuple[int, int]


def outward(graph: nx.Graph) -> list[Edge]:
    """Return a connected graph's edges pointing away from a root: a tree's centre, or else a far corner."""
    reach = nx.eccentricity(graph)
    root = (min if nx.is_tree(graph) else max)(graph, key=reach.__getitem__)
    visit = {node: index for index, node in enumerate(nx.bfs_tree(graph, root))}
    return [(a, b) if visit[a] < visit[b] else (b, a) for a, b in graph.edges]


def _depths(graph: nx.DiGraph) -> dict[int, int]:
    """Return the layers that make the edges shortest in total: the dual of a minimum-cost flow."""
    problem = nx.DiGraph()
    problem.add_nodes_from((v, {"demand": graph.in_degree(v) - graph.out_degree(v)}) for v in graph)
    problem.add_edges_from(graph.edges, weight=-1)
    _, flow = nx.network_simplex(problem)
    constraints = problem.reverse()
    constraints.add_edges_from(((a, b) for a, b in graph.edges if flow[a][b]), weight=1)
    depths = nx.single_source_bellman_ford_path_length(constraints, next(iter(graph)))
    top = min(depths.values())
    return {node: depth - top for node, depth in depths.items()}


class Layers:
    """A connected acyclic graph on nodes 0 to n - 1, in rows with few crossings. Waypoints count on from n.

    rows: each layer's nodes from left to right. chains: each edge's ends with the waypoints between.
    """

    def __init__(self, graph: nx.DiGraph) -> None:
        depths = _depths(graph)
        waypoints = sum(depths[b] - depths[a] - 1 for a, b in graph.edges)
        if waypoints > MAX_WAYPOINTS:
            raise TooLargeError(
                f"The graph is too tangled to draw: its edges pass {waypoints:,} layers in all, "
                f"and the limit is {MAX_WAYPOINTS:,}."
            )
        self.depth = [depths[node] for node in range(len(graph))]
        self.chains: dict[Edge, list[int]] = {}
        for a, b in graph.edges:
            first = len(self.depth)
            self.depth.extend(range(depths[a] + 1, depths[b]))
            self.chains[a, b] = [a, *range(first, len(self.depth)), b]
        self.above: list[list[int]] = [[] for _ in self.depth]
        self.below: list[list[int]] = [[] for _ in self.depth]
        for chain in self.chains.values():
            for upper, lower in pairwise(chain):
                self.below[upper].append(lower)
                self.above[lower].append(upper)
        self._position = [0] * len(self.depth)
        self.rows = self._best_rows()

    def _best_rows(self) -> list[list[int]]:
        shuffler = random.Random(0)
        best, best_score = [], (math.inf, math.inf)
        for _ in range(min(40, 1 + _SEARCH_BUDGET // len(self.depth))):
            rows = self._depth_first_rows(shuffler)
            for sweep in range(_SWEEPS):
                score = self._crossings(rows), self._slant(rows)
                if score < best_score:
                    best, best_score = [list(row) for row in rows], score
                neighbours = self.below if sweep % 2 else self.above
                for row in rows[::-1] if sweep % 2 else rows:
                    self._sort_by_barycentre(row, neighbours)
                for row in rows:
                    self._swap_neighbours(row)
        return best

    def _depth_first_rows(self, shuffler: random.Random) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(max(self.depth) + 1)]
        stack, seen = [shuffler.choice([v for v, above in enumerate(self.above) if not above])], set()
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                self._position[node] = len(rows[self.depth[node]])
                rows[self.depth[node]].append(node)
                neighbours = self.above[node] + self.below[node]
                stack += shuffler.sample(neighbours, len(neighbours))
        return rows

    def _sort_by_barycentre(self, row: list[int], neighbours: list[list[int]]) -> None:
        """Sort by the neighbours' mean position. Nodes without any keep their places."""
        position = self._position
        movable = [node for node in row if neighbours[node]]
        places = [position[node] for node in movable]
        movable.sort(key=lambda node: sum(position[v] for v in neighbours[node]) / len(neighbours[node]))
        for place, node in zip(places, movable, strict=True):
            row[place], position[node] = node, place

    def _swap_neighbours(self, row: list[int]) -> None:
        """Swap adjacent nodes unless that adds crossings. Taking ties lets a node travel along the row."""
        position = self._position
        for place in [*range(len(row) - 1), *range(len(row) - 3, -1, -1)]:
            left, right = row[place : place + 2]
            saved = sum(
                (position[a] > position[b]) - (position[a] < position[b])
                for side in (self.above, self.below)
                for a in side[left]
                for b in side[right]
            )
            if saved >= 0:
                row[place : place + 2] = right, left
                position[right], position[left] = place, place + 1

    def _slant(self, rows: list[list[int]]) -> float:
        """Return how far the edges would run sideways if every row were centred."""
        x = [place - len(rows[depth]) / 2 for place, depth in zip(self._position, self.depth, strict=True)]
        return sum((x[node] - x[lower]) ** 2 for node, below in enumerate(self.below) for lower in below)

    def _crossings(self, rows: list[list[int]]) -> int:
        total = 0
        for row in rows:
            ends: list[int] = []
            for node in row:
                for end in sorted(self._position[lower] for lower in self.below[node]):
                    total += len(ends) - bisect_right(ends, end)
                    insort(ends, end)
        return total
