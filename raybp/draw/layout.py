"""The second half of a layered layout: coordinates of boxes and edges, in points, with y downwards.

Boxes lie in horizontal bands. An edge runs straight down within a band and curves only between bands.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import networkx as nx
import numpy as np

from raybp.arrays import Floats
from raybp.draw.layers import Edge, Layers, outward

_BOX_GAP = 16.0
_LINE_GAP = 10.0
_PART_GAP = 28.0
_PORT_GAP = 13.0
_LEAST_BAND_GAP, _MOST_BAND_GAP = 20.0, 110.0
_STRAIGHTENING_SWEEPS = 120

Size = tuple[float, float]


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
