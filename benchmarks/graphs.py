"""Random models as plain arrays, so that raybp and its peers are given the same thing."""

from typing import Any, NamedTuple

import numpy as np


class Graph(NamedTuple):
    unary: list[np.ndarray]  # Log tables of consecutive variables, an array for each number of states.
    factors: list[tuple[np.ndarray, np.ndarray]]  # Scopes, with a log table each or one for all.
    potts: float | None = None  # If set, the one table is Potts with this strength.

    @property
    def messages(self) -> int:
        return sum(scopes.size for scopes, _ in self.factors)

    def in_raybp(self) -> tuple[Any, list[np.ndarray]]:
        """Return the model, and the variables of each array of `unary`."""
        import raybp

        model, variables = raybp.FactorGraph(), []
        for rows in self.unary:
            variables.append(model.add_variables(len(rows), states=rows.shape[1]))
            model.add_factors(variables[-1][:, None], log_tables=rows)
        for scopes, tables in self.factors:
            if self.potts is None:
                model.add_factors(scopes, log_tables=tables)
            else:
                model.add_factors(scopes, raybp.kinds.Potts(self.potts))
        return model, variables


def grid_pairs(side: int) -> np.ndarray:
    x = np.arange(side * side).reshape(side, side)
    across, down = np.stack([x[:, :-1], x[:, 1:]], axis=-1), np.stack([x[:-1], x[1:]], axis=-1)
    return np.concatenate([across.reshape(-1, 2), down.reshape(-1, 2)])


def random_scopes(random: Any, variables: int, count: int, arity: int, skew: float = 1.0) -> np.ndarray:
    """With `skew` above 1, degrees follow a power law and ids say nothing of them."""
    scopes = random.permutation(variables)[(variables * random.random((count, arity)) ** skew).astype(int)]
    scopes = np.unique(np.sort(scopes, axis=1), axis=0)
    return scopes[(np.diff(scopes, axis=1) > 0).all(axis=1)]


def with_tables(random: Any, count: int, states: int, scopes: np.ndarray, spread: float = 0.5) -> Graph:
    tables = random.normal(0, spread, (len(scopes), *[states] * scopes.shape[1]))
    return Graph([random.normal(size=(count, states))], [(scopes, tables)])


def grid(random: Any, side: int, states: int = 2, spread: float = 0.5) -> Graph:
    return with_tables(random, side * side, states, grid_pairs(side), spread)


def ising(random: Any, side: int) -> Graph:
    """Fields and couplings uniform in [-1, 1]."""
    pairs, spins = grid_pairs(side), np.array([-1.0, 1.0])
    fields, couplings = random.uniform(-1, 1, side * side), random.uniform(-1, 1, len(pairs))
    return Graph([fields[:, None] * spins], [(pairs, couplings[:, None, None] * np.outer(spins, spins))])


def shuffled(random: Any, graph: Graph) -> Graph:
    """Return a graph of one kind of variable and factor, with both in a random order."""
    (unary,), ((scopes, tables),) = graph.unary, graph.factors
    ids, rows = random.permutation(len(unary)), random.permutation(len(scopes))
    return Graph([unary[np.argsort(ids)]], [(ids[scopes[rows]], tables[rows])])


def grid_and_a_triple(random: Any, side: int) -> Graph:
    graph = grid(random, side)
    graph.factors.append((np.array([[0, 1, side]]), random.normal(size=(1, 2, 2, 2))))
    return graph


def grid_with_zeros(random: Any, side: int, states: int = 2) -> Graph:
    graph = grid(random, side, states)
    tables = graph.factors[0][1]
    tables[random.random(len(tables)) < 0.2, 0, 1] = -np.inf
    return graph


def mixed_grid(random: Any, side: int, sizes: tuple[int, ...] = (2, 3, 5)) -> Graph:
    states = np.sort(random.choice(sizes, side * side))
    pairs, factors = random.permutation(side * side)[grid_pairs(side)], []
    for shape in np.unique(states[pairs], axis=0):
        own = pairs[(states[pairs] == shape).all(axis=1)]
        factors.append((own, random.normal(0, 0.5, (len(own), *shape))))
    return Graph([random.normal(size=((states == size).sum(), size)) for size in sizes], factors)


def sparse(random: Any, count: int, arity: int = 2) -> Graph:
    return with_tables(random, count, 2, random_scopes(random, count, 4 * count // arity, arity))


def power_law(random: Any, count: int, states: int) -> Graph:
    return with_tables(random, count, states, random_scopes(random, count, 3 * count, 2, 2.5), 0.3)


def potts_grid(random: Any, side: int, states: int) -> Graph:
    unary = random.normal(size=(side * side, states))
    return Graph([unary], [(grid_pairs(side), 0.7 * np.eye(states)[None])], 0.7)


def rbm(random: Any, side: int) -> Graph:
    pairs = np.indices((side, side)).reshape(2, -1).T + np.array([0, side])
    return with_tables(random, 2 * side, 2, pairs, 0.02)
