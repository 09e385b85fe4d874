"""Whether a graph's separations agree with a small distribution's conditional independences.

Both obey the semi-graphoid axioms, zeros or not, so statements about two variables given any set of
the others decide every statement about sets. Giving only all the others would need a positive distribution.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from numbers import Real

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import Floats, log
from raybp.errors import ImpossibleEvidenceError, InputError, TooLargeError, UnknownNameError, suggest
from raybp.model import Model
from raybp.model.base import as_floats, check_entries
from raybp.model.tables import log_product, log_sum, log_tables_of, rescaled
from raybp.structure.graphs import Structure, variable_graph
from raybp.structure.separation import separates

MAX_VARIABLES = 10
MAX_ENTRIES = 2**16
TOLERANCE = 1e-10
_ROUNDING = 16 * np.finfo(np.float64).eps

Distribution = Model | ArrayLike
Variables = Sequence[Hashable] | None


def is_i_map(
    graph: Structure, distribution: Distribution, variables: Variables = None, *, tolerance: float = TOLERANCE
) -> bool:
    """Return whether every separation in the graph is an independence in the distribution.

    graph: a model or a networkx graph; directed ones are read by d-separation.
    distribution: a model, or a table of weights with an axis for each of `variables`. It may have up to
    10 variables and 65,536 entries.
    tolerance: how far p(a, b | c) may be from p(a | c) p(b | c), relative to its size.
    """
    verdicts = _verdicts(graph, distribution, variables, tolerance)
    return all(independent for separated, independent in verdicts if separated)


def is_d_map(
    graph: Structure, distribution: Distribution, variables: Variables = None, *, tolerance: float = TOLERANCE
) -> bool:
    """Return whether every independence in the distribution is a separation in the graph. See `is_i_map`."""
    verdicts = _verdicts(graph, distribution, variables, tolerance)
    return all(separated for separated, independent in verdicts if independent)


def is_perfect_map(
    graph: Structure, distribution: Distribution, variables: Variables = None, *, tolerance: float = TOLERANCE
) -> bool:
    """Return whether the graph is both an I-map and a D-map of the distribution. See `is_i_map`."""
    verdicts = _verdicts(graph, distribution, variables, tolerance)
    return all(separated == independent for separated, independent in verdicts)


def _verdicts(
    structure: Structure, distribution: Distribution, variables: Variables, tolerance: float
) -> Iterator[tuple[bool, bool]]:
    """Yield (separated, independent) for each two variables and each set of the others."""
    if not isinstance(tolerance, Real) or not 0 <= tolerance < 1:
        raise InputError(f"tolerance must be a number from 0 up to 1, not {tolerance!r}.")
    names, log_joint = _log_joint(distribution, variables)
    if log_joint.max() == -np.inf:
        raise ImpossibleEvidenceError("The distribution gives every assignment zero weight.")
    graph = _on_axes(variable_graph(structure), names)
    for axes, log_abc in _marginals(log_joint, frozenset(range(log_joint.ndim)), 0):
        without = {axis: log_sum(log_abc, axis) for axis in axes}
        for a, b in combinations(axes, 2):
            log_c = log_sum(without[a], b)
            # p(a, b, c) p(c) = p(a, c) p(b, c) needs no division, and zeros must match exactly.
            independent = np.allclose(log_abc + log_c, without[a] + without[b], _ROUNDING, tolerance)
            yield separates(graph, {a}, {b}, set(axes - {a, b})), independent


def _marginals(
    log_table: Floats, axes: frozenset[int], start: int
) -> Iterator[tuple[frozenset[int], Floats]]:
    """Yield the marginal on every subset of `axes` that lacks none below `start`."""
    yield axes, log_table
    for axis in range(start, log_table.ndim):
        yield from _marginals(log_sum(log_table, axis), axes - {axis}, axis + 1)


def _log_joint(distribution: Distribution, variables: Variables) -> tuple[list[Hashable], Floats]:
    if isinstance(distribution, Model):
        if variables is not None:
            raise InputError("`variables` names the axes of a table. A model has its own.")
        cardinalities = distribution.freeze().cardinalities
        _check_size(cardinalities)
        tables = map(rescaled, log_tables_of(distribution))
        return list(distribution.variables), log_product(tables, range(cardinalities.size), cardinalities)
    table = as_floats(distribution, "The joint table")
    names = [] if variables is None else list(variables)
    if len(names) != table.ndim or len(set(names)) < len(names) or not table.size:
        raise InputError(
            f"A joint table needs a different variable for each axis, and no empty axis, but it has shape "
            f"{table.shape} and variables is {variables!r}."
        )
    _check_size(np.array(table.shape))
    check_entries(table, False, "The joint table")
    return names, log(table)


def _check_size(cardinalities: np.ndarray) -> None:
    if cardinalities.size > MAX_VARIABLES:
        size = f"{cardinalities.size:,} variables"
    elif (entries := math.prod(cardinalities.tolist())) > MAX_ENTRIES:
        size = f"{entries:,} entries"
    else:
        return
    raise TooLargeError(
        f"The distribution has {size}, but checking every independence is limited to "
        f"{MAX_VARIABLES} variables and {MAX_ENTRIES:,} entries."
    )


def _on_axes(graph: nx.Graph, names: list[Hashable]) -> nx.Graph:
    """Return the graph with each node replaced by its axis in the joint table."""
    # As everywhere in a model, the integer 1 finds a variable called "1".
    known = {str(name): axis for axis, name in enumerate(names)} | {n: axis for axis, n in enumerate(names)}
    axes = {}
    for node in graph:
        axis = known.get(node, known.get(str(node)))
        if axis is None:
            raise UnknownNameError(f"The distribution has no variable {node!r}. {suggest(node, names)}")
        axes[node] = axis
    for axis, name in enumerate(names):
        if list(axes.values()).count(axis) != 1:
            raise InputError(f"The graph needs exactly one node for the distribution's variable {name!r}.")
    return nx.relabel_nodes(graph, axes)
