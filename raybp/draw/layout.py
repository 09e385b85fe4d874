"""A layered layout: each node's layer, the order within layers, and then coordinates in points, with y downwards.

Nodes are integers. An edge that spans layers gets a waypoint in each layer between its ends, which takes up
room there like a node and so keeps edges out of boxes. Boxes lie in horizontal bands. An edge runs straight down
within a band, and curves only between bands.
"""

import math
import random
from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import networkx as nx
import numpy as np

from raybp.arrays import Floats
from raybp.errors import TooLargeError

MAX_WAYPOINTS = 20_000
_SWEEPS = 8
_SEARCH_BUDGET = 4000  # Fresh starts times nodes.

Edge = tuple[int, int]
_BOX_GAP = 16.0
_LINE_GAP = 10.0
_PART_GAP = 28.0
_PORT_GAP = 13.0
_LEAST_BAND_GAP, _MOST_BAND_GAP = 20.0, 110.0
_STRAIGHTENING_SWEEPS = 120

Size = tuple[float, float]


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


@dataclass(frozen=True)
class Arrangement:
    """corners: (boxes, 2), each box's top left. size: of the whole.

    routes: for each edge as given, (points, 2) from its upper end to its lower. Steps between points are
    vertical lines and curves in turn, beginning and ending with a line.
    """

    corners: Floats
    routes: dict[Edge, Floats]
    size: Size


def arrange(sizes: Sequence[Size], edges: Sequence[Edge], directed: bool) -> Arrangement:
    """Place boxes of the given (width, height), with unconnected parts on shelves, largest first."""
    graph = nx.empty_graph(len(sizes))
    graph.add_edges_from(edges)
    members = sorted(map(sorted, nx.connected_components(graph)), key=len, reverse=True)
    parts = []
    for nodes in members:
        local = {node: index for index, node in enumerate(nodes)}
        inner = [(local[a], local[b]) for a, b in edges if a in local]
        parts.append(_arrange_connected([sizes[node] for node in nodes], inner, directed))
    area = sum((part.size[0] + _PART_GAP) * (part.size[1] + _PART_GAP) for part in parts)
    shelf_width = max([1.5 * math.sqrt(area), *(part.size[0] for part in parts)])
    corners, routes = np.zeros((len(sizes), 2)), {}
    x = y = width = height = 0.0
    for nodes, part in zip(members, parts, strict=True):
        if x + part.size[0] > shelf_width:
            x, y = 0.0, height + _PART_GAP
        offset = np.array([x, y])
        corners[nodes] = part.corners + offset
        routes.update({(nodes[a], nodes[b]): route + offset for (a, b), route in part.routes.items()})
        width, height = max(width, x + part.size[0]), max(height, y + part.size[1])
        x += part.size[0] + _PART_GAP
    return Arrangement(corners, routes, (width, height))


def _arrange_connected(sizes: list[Size], edges: list[Edge], directed: bool) -> Arrangement:
    if not edges:
        return Arrangement(np.zeros((1, 2)), {}, sizes[0])
    layers = Layers(nx.DiGraph(edges if directed else outward(nx.Graph(edges))))
    padded = [*sizes, *[(0.0, 0.0)] * (len(layers.depth) - len(sizes))]
    widths, heights = np.array(padded).T
    x = np.array(_centres(layers, widths.tolist()))
    x -= (x - widths / 2).min()
    bands = [heights[row].max() for row in layers.rows]
    gaps = [_band_gap(row, layers, x) for row in layers.rows[:-1]]
    band_tops = np.cumsum([0, *np.add(bands[:-1], gaps)])[layers.depth]
    band_bottoms = band_tops + np.array(bands)[layers.depth]
    tops = (band_tops + band_bottoms - heights) / 2

    def port(node: int, other: int, neighbours: list[int]) -> float:
        """Spread a box's edges along its side in the order of their other ends."""
        rank = sum(x[neighbour] < x[other] for neighbour in neighbours)
        step = min(_PORT_GAP, 0.8 * widths[node] / len(neighbours))
        return x[node] + step * (rank - (len(neighbours) - 1) / 2)

    routes = {}
    for a, b in edges:
        chain = layers.chains.get((a, b)) or layers.chains[b, a]
        first, *between, last = chain
        start, end = port(first, chain[1], layers.below[first]), port(last, chain[-2], layers.above[last])
        points = [(start, tops[first] + heights[first]), (start, band_bottoms[first])]
        points += [(x[node], y) for node in between for y in (band_tops[node], band_bottoms[node])]
        routes[a, b] = np.array([*points, (end, band_tops[last]), (end, tops[last])])
    corners = np.stack([x - widths / 2, tops], axis=1)[: len(sizes)]
    return Arrangement(corners, routes, ((x + widths / 2).max(), band_bottoms.max()))


def _band_gap(row: list[int], layers: Layers, x: Floats) -> float:
    """Leave more room where edges run far sideways, since flat curves are hard to tell apart."""
    runs = [abs(x[node] - x[lower]) for node in row for lower in layers.below[node]]
    return min(_MOST_BAND_GAP, _LEAST_BAND_GAP + 0.07 * max(runs) + 0.008 * sum(runs))


def _centres(layers: Layers, widths: list[float]) -> list[float]:
    """Return x for every node, keeping each row's order and making edges, above all long ones, upright."""
    x = [0.0] * len(widths)
    packed = []
    for row in layers.rows:
        steps = (
            (widths[a] + widths[b]) / 2 + (_BOX_GAP if widths[a] and widths[b] else _LINE_GAP)
            for a, b in pairwise(row)
        )
        offsets = list(accumulate(steps, initial=0.0))
        packed.append((row, offsets))
        for node, offset in zip(row, offsets, strict=True):
            x[node] = offset - offsets[-1] / 2
    for sweep in range(_STRAIGHTENING_SWEEPS):
        # Reweighting turns least squares, by degrees, into least absolute distances.
        softness = 1 + 400 * 0.94**sweep
        for row, offsets in packed[::-1] if sweep % 2 else packed:
            wishes = []
            for node, offset in zip(row, offsets, strict=True):
                total = moment = 0.0
                for other in layers.above[node] + layers.below[node]:
                    weight = 1.0 if widths[node] or widths[other] else 8.0
                    weight /= softness + abs(x[other] - x[node])
                    total += weight
                    moment += weight * (x[other] - offset)
                wishes.append((total, moment))
            for node, offset, shift in zip(row, offsets, _rising_fit(wishes), strict=True):
                x[node] = offset + shift
    return x


def _rising_fit(wishes: list[tuple[float, float]]) -> list[float]:
    """Return the non-decreasing least-squares fit to (weight, weight * value) pairs, by pooling."""
    pools: list[tuple[float, float, int]] = []
    for weight, moment in wishes:
        count = 1
        while pools and pools[-1][1] / pools[-1][0] > moment / weight:
            last = pools.pop()
            weight, moment, count = weight + last[0], moment + last[1], count + last[2]
        pools.append((weight, moment, count))
    return [moment / weight for weight, moment, count in pools for _ in range(count)]
