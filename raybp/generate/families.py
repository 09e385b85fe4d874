"""Draws each family's model in memory: a unary factor per variable, in order, and then the other factors."""

import math
from dataclasses import dataclass

import numpy as np

from raybp.arrays import Floats, Longs
from raybp.errors import InputError, TooLargeError
from raybp.kinds import Parity
from raybp.model import FactorGraph
from raybp.quantities import check_count, check_number

MAX_ENTRIES = 2**31
_MAX_STRENGTH = 1e100
_SPINS = np.array([-1.0, 1.0])
_CHECKS_PER_BIT, _BITS_PER_CHECK = 3, 6


def ising(
    size: int,
    *,
    coupling: float | None = None,
    field: float | None = None,
    spread: float = 1.0,
    field_spread: float | None = None,
    torus: bool = False,
    seed: int = 0,
) -> FactorGraph:
    """Return a size x size grid with p proportional to exp(sum J s s' + sum H s).

    State 0 is spin -1 and state 1 is spin +1. A given `coupling` J or `field` H holds everywhere.
    Otherwise each is drawn uniformly from [-spread, spread]; `field_spread` gives H a range of its own.
    Edges are listed site by site in memory order: the one to the right, then the one down.
    """
    return Grid("ising", size, 2, coupling, field, spread, field_spread, torus, seed).model()


def potts(
    size: int,
    states: int = 3,
    *,
    coupling: float | None = None,
    field: float | None = None,
    spread: float = 1.0,
    field_spread: float | None = None,
    torus: bool = False,
    seed: int = 0,
) -> FactorGraph:
    """Return a size x size grid with p proportional to exp(sum J [s = s'] + sum H(s)).

    A given `field` acts on state 0 alone; otherwise H is drawn for each site and state.
    The other parameters and the order of the edges are as in `ising`.
    """
    return Grid("potts", size, states, coupling, field, spread, field_spread, torus, seed).model()


@dataclass(frozen=True)
class Grid:
    """An Ising or Potts grid, any rows of which can be drawn without the others."""

    family: str
    size: int
    states: int
    coupling: float | None
    field: float | None
    spread: float
    field_spread: float | None
    torus: bool
    seed: int

    def model(self) -> FactorGraph:
        # A smaller torus would join a site to itself, or a pair twice.
        size = _whole("size of a torus", self.size, 3) if self.torus else _whole("size", self.size, 1)
        _check_entries(2 * (size * _whole("states", self.states, 2)) ** 2)
        return _pairwise(self.family, size * size, *self(0, size * size))

    def __call__(self, low: int, high: int) -> tuple[Floats, Longs, Floats]:
        """Return the unary log tables, edges and pairwise log tables of whole rows of sites."""
        size, is_ising = int(self.size), self.family == "ising"
        spread, field_spread = _spreads(self.spread, self.field_spread)
        sites = np.arange(low, high).reshape(-1, size)
        neighbours = np.stack([np.roll(sites, -1, axis=1), (sites + size) % size**2], axis=-1)
        edges = np.stack([np.repeat(sites, 2), neighbours.ravel()], axis=1)
        edges = edges if self.torus else edges[edges[:, 0] < edges[:, 1]]
        # One stream holds every field and then every coupling, a draw each.
        width = 1 if is_ising else self.states
        fields = self._values("field", self.field, field_spread, (high - low, width), low * width)
        before = (self.field is None) * size**2 * width + 2 * low - (0 if self.torus else low // size)
        couplings = self._values("coupling", self.coupling, spread, (len(edges), 1, 1), before)
        if is_ising:
            return fields * _SPINS, edges, couplings * np.outer(_SPINS, _SPINS)
        if self.field is not None:
            fields = fields * (np.arange(self.states) == 0)
        return fields, edges, couplings * np.eye(self.states)

    def _values(
        self, name: str, given: float | None, spread: float, shape: tuple[int, ...], skip: int
    ) -> Floats:
        stream = np.random.PCG64(_whole("seed", self.seed, 0)).advance(int(skip))
        if given is None:
            return np.random.Generator(stream).uniform(-spread, spread, shape)
        return np.array(_number(name, given, -_MAX_STRENGTH, _MAX_STRENGTH))


def tree(
    size: int, states: int = 2, *, spread: float = 1.0, field_spread: float | None = None, seed: int = 0
) -> FactorGraph:
    """Return a tree of `size` variables, each joined to an earlier one chosen uniformly.

    Pairwise log-weights are uniform in [-spread, spread], and so are unary ones unless `field_spread`
    is given.
    """
    random = _generator(seed)
    spreads = _spreads(spread, field_spread)
    _check_entries(_whole("size", size, 1) * _whole("states", states, 2) ** 2)
    children = np.arange(1, size)
    edges = np.stack([random.integers(children), children], axis=1)
    return _with_random_tables("tree", size, states, edges, spreads, random)


def power_law(
    size: int,
    states: int = 2,
    *,
    degree: float = 4.0,
    exponent: float = 2.5,
    spread: float = 1.0,
    field_spread: float | None = None,
    seed: int = 0,
) -> FactorGraph:
    """Return a Chung-Lu graph with hubs: the share of variables of degree d falls as d ** -exponent.

    size * degree / 2 edges are drawn, and self-loops and repeats are dropped, so the mean degree is at
    most `degree`. Variable 0 is the likeliest hub, and some variables have no edge. Tables are as in `tree`.
    """
    random = _generator(seed)
    spreads = _spreads(spread, field_spread)
    size, states = _whole("size", size, 1), _whole("states", states, 2)
    _check_entries(size * states**2)
    draws = math.ceil(size * _number("degree", degree, 0, MAX_ENTRIES) / 2)
    _check_entries(draws * states**2)
    weights = np.arange(1.0, size + 1) ** (-1 / (_number("exponent", exponent, 2, 100) - 1))
    ends = np.sort(random.choice(size, (draws, 2), p=weights / weights.sum()), axis=1)
    ends = ends[ends[:, 0] < ends[:, 1]]
    edges = np.stack(np.divmod(np.unique(ends[:, 0] * size + ends[:, 1]), size), axis=1)
    return _with_random_tables("power-law", size, states, edges, spreads, random)


def ldpc(size: int, *, flip: float = 0.07, seed: int = 0) -> FactorGraph:
    """Return the decoding problem of a regular (3, 6) parity-check code of `size` bits.

    The all-zero word is sent through a channel that flips each bit with probability `flip`, so
    decoding has succeeded when every bit's best state is 0.
    """
    random = _generator(seed)
    size, flip = _whole("size", size, _BITS_PER_CHECK), _number("flip", flip, 0, 1)
    if size % 2:
        raise InputError(f"size must be even, since a (3, 6) code has a check per two bits, not {size}.")
    _check_entries(size * _CHECKS_PER_BIT)
    checks = _parity_checks(size, random)
    flipped = random.random((size, 1)) < flip
    graph = FactorGraph("ldpc")
    bits = graph.add_variables(size)
    graph.add_factors(bits[:, None], np.where(flipped, [flip, 1 - flip], [1 - flip, flip]))
    graph.add_factors(checks, Parity())
    return graph


def _parity_checks(size: int, random: np.random.Generator) -> Longs:
    """Deal each bit to three checks, then deal again the few places where a check holds a bit twice."""
    places = random.permutation(np.repeat(np.arange(size), _CHECKS_PER_BIT))
    checks = places.reshape(-1, _BITS_PER_CHECK)
    while True:
        checks.sort(axis=1)
        rows, columns = np.nonzero(checks[:, 1:] == checks[:, :-1])
        if not rows.size:
            return checks
        moved = np.union1d(rows * _BITS_PER_CHECK + columns, random.integers(places.size, size=rows.size))
        places[moved] = random.permutation(places[moved])


def _with_random_tables(
    name: str, size: int, states: int, edges: Longs, spreads: tuple[float, float], random: np.random.Generator
) -> FactorGraph:
    spread, field_spread = spreads
    log_unary = random.uniform(-field_spread, field_spread, (size, states))
    log_pairwise = random.uniform(-spread, spread, (len(edges), states, states))
    return _pairwise(name, size, log_unary, edges, log_pairwise)


def _pairwise(name: str, count: int, log_unary: Floats, edges: Longs, log_pairwise: Floats) -> FactorGraph:
    graph = FactorGraph(name)
    variables = graph.add_variables(count, states=log_unary.shape[-1])
    graph.add_factors(variables[:, None], log_tables=log_unary)
    graph.add_factors(edges, log_tables=log_pairwise)
    return graph


def _spreads(spread: float, field_spread: float | None) -> tuple[float, float]:
    spread = _number("spread", spread, 0, _MAX_STRENGTH)
    return spread, spread if field_spread is None else _number("field_spread", field_spread, 0, _MAX_STRENGTH)


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(_whole("seed", seed, 0))


def _whole(name: str, value: int, least: int) -> int:
    check_count(name, value, least)
    return int(value)


def _number(name: str, value: float, least: float, most: float) -> float:
    check_number(name, value, f"a number from {least:g} to {most:g}", lambda x: least <= x <= most)
    return float(value)


def _check_entries(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise TooLargeError(
            f"This model would hold {entries:,} table entries, past the limit of {MAX_ENTRIES:,}. "
            "Choose a smaller size or fewer states."
        )
