"""Where to draw a model's variables and factors."""

import numpy as np

from raybp.arrays import Floats
from raybp.model import FrozenModel


def joining_factors(model: FrozenModel) -> dict[int, list[int]]:
    """Return the scopes of the factors that send messages, by id. For small models."""
    return {
        factor: scope
        for group in model.groups
        if group.arity > 1
        for factor, scope in zip(group.ids.tolist(), group.scopes.tolist(), strict=True)
    }


def grid_width(model: FrozenModel) -> int | None:
    """Return the row length if the variables are the sites of a grid or torus in memory order."""
    count = model.variable_count
    pairs = np.concatenate([np.empty((0, 2), int), *(g.scopes for g in model.groups if g.arity == 2)])
    gaps = np.abs(pairs[:, 0] - pairs[:, 1])
    width = int(np.bincount(gaps[gaps > 1], minlength=1).argmax())
    if width < 2 or count % width:
        return None
    across, down = np.count_nonzero(gaps == 1), np.count_nonzero(gaps == width)
    return width if across >= 0.9 * (count - count // width) and down >= 0.9 * (count - width) else None


def positions(model: FrozenModel) -> tuple[Floats, Floats]:
    """Return points in the unit square for the variables, and for `joining_factors`. For small models."""
    import networkx

    scopes, count, width = list(joining_factors(model).values()), model.variable_count, grid_width(model)
    if width:
        sites = np.stack(np.divmod(np.arange(count), width)[::-1], axis=1).astype(float)
        points = np.concatenate([sites, [sites[scope].mean(axis=0) for scope in scopes]])
    # On a torus, factors would hide each other.
    if not width or len(np.unique(points, axis=0)) < len(points):
        graph = networkx.empty_graph(count + len(scopes))
        graph.add_edges_from((count + row, v) for row, scope in enumerate(scopes) for v in scope)
        places = networkx.spring_layout(graph, pos=_unfolded(graph), iterations=60, seed=0)
        points = np.array([places[node] for node in range(len(graph))])
        points += 3 * points.argsort(axis=0).argsort(axis=0) / len(points)  # Ranks open up the crowded parts.
    points = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    return points[:count], points[count:]


def _unfolded(graph: object) -> dict[int, Floats]:
    """Start from classical scaling of the path lengths: from random places, springs leave a tangle."""
    import networkx

    lengths = networkx.floyd_warshall_numpy(graph)
    apart = np.isinf(lengths)
    lengths[apart] = lengths[~apart].max() / 2 + 2
    squares = lengths**2
    centred = squares - squares.mean(axis=0) - squares.mean(axis=1)[:, None] + squares.mean()
    points = np.linalg.eigh(centred)[1][:, :2]
    points = points / np.abs(points).max() + np.random.default_rng(0).normal(0, 0.01, points.shape)
    return dict(enumerate(points))
