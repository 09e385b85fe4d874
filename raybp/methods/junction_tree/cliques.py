"""From an elimination order to a junction tree, and what a query lets us leave out of it."""

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Ints, Longs, inverse, row_of_each, starts_of, table_sizes, take_rows
from raybp.graph import traversal
from raybp.graph.incidence import Incidence, order_forest, positions_by_key
from raybp.graph.ordering import Elimination, search_order
from raybp.graph.relevance import RelevantSubgraph
from raybp.methods.junction_tree.layout import TreeLayout, smallest_nodes
from raybp.model import FrozenModel


def junction_layout(
    model: FrozenModel,
    subgraph: RelevantSubgraph,
    affordable: float,
    seed: int,
    seconds: float,
    order: Ints | None = None,
) -> TreeLayout | None:
    """Triangulate and return the junction tree, or None if it is far past `affordable` entries.

    Variables in `order` are eliminated first and in that order, except those that must come last.
    """
    incidence, stages = graph_of(model, subgraph, order)
    elimination = search_order(incidence, stages, affordable, seed, seconds, tuning.FIRST_LENIENCY)
    return build_layout(model, subgraph, incidence, elimination) if elimination else None


def graph_of(
    model: FrozenModel, subgraph: RelevantSubgraph, order: Ints | None = None
) -> tuple[Incidence, Ints]:
    """Return the graph to triangulate, on the subgraph's variables renumbered, and the stage of each."""
    incidence = Incidence.of(model)
    if subgraph.factors.size < model.factor_count:
        incidence = incidence.with_factors(subgraph.factors)
    incidence = incidence.with_scope(subgraph.together)
    stages = np.zeros(model.variable_count, np.int32)
    if order is not None:
        stages[order] = np.arange(-order.size, 0)
    stages[subgraph.together] = stages[subgraph.maximised] = 1
    return incidence.on_variables(subgraph.variables), stages[subgraph.variables]


def _first_in_rows(starts: Longs, values: Ints) -> Ints:
    """Return each row's least value, or -1 for an empty row."""
    padded = np.append(values, np.iinfo(np.int32).max).astype(np.int32)
    return np.where(starts[1:] > starts[:-1], np.minimum.reduceat(padded, starts[:-1]), -1).astype(np.int32)


def build_layout(
    model: FrozenModel, subgraph: RelevantSubgraph, incidence: Incidence, elimination: Elimination
) -> TreeLayout:
    """Variables are called by their step in the order until the end, so sorting a scope puts it in order."""
    count = elimination.order.size
    factor_nodes = np.full(model.factor_count, -1, np.int32)
    if not count:
        factor_nodes[subgraph.factors] = 0
        empty, root = (np.zeros(2, np.int64), NO_IDS), np.full(1, -1, np.int32)
        homes = np.full(model.variable_count, -1, np.int32)
        maximises = np.zeros(1, np.bool_)
        return TreeLayout(model.cardinalities, *empty, *empty, root, factor_nodes, homes, maximises)
    steps, step_of = np.arange(count, dtype=np.int32), inverse(elimination.order)
    ids = np.flatnonzero(subgraph.variables).astype(np.int32)[elimination.order]
    starts = elimination.neighbour_starts
    later = step_of[elimination.neighbours]
    later = (np.sort(row_of_each(starts).astype(np.int64) * count + later) % count).astype(np.int32)
    degrees, parent_step = np.diff(starts), _first_in_rows(starts, later)
    maximises = np.isin(ids, subgraph.maximised)

    # A step's clique is not maximal when it is exactly the separator of one of its children.
    absorbs = (parent_step >= 0) & (degrees == degrees[parent_step] + 1)
    absorbs &= maximises == maximises[parent_step]
    absorbed_by, first = np.full(count, -1, np.int32), np.empty(count, np.int32)
    np.maximum.at(absorbed_by, parent_step[absorbs], steps[absorbs])
    traversal.follow_chains(absorbed_by, first)
    firsts = np.flatnonzero(absorbed_by < 0)
    clique_of = (np.cumsum(absorbed_by < 0, dtype=np.int32) - 1)[first]
    lasts = np.zeros(firsts.size, np.int32)
    np.maximum.at(lasts, clique_of, steps)

    above = np.where(parent_step[lasts] >= 0, clique_of[parent_step[lasts]], -1).astype(np.int32)
    children = np.flatnonzero(above >= 0).astype(np.int32)
    child_starts, positions = positions_by_key(above[children], firsts.size)
    walked = order_forest(child_starts, children[positions], np.flatnonzero(above < 0))
    assert walked is not None
    cliques, parents = walked

    members = np.insert(later, starts[:-1], steps)
    scope_starts, scopes = take_rows(starts_of(degrees + 1), members, firsts[cliques])
    separator_starts, separators = take_rows(starts, later, lasts[cliques])
    factor_steps = _first_in_rows(incidence.scope_starts, step_of[incidence.scopes])[:-1]
    # Constants join the last step.
    factor_nodes[subgraph.factors] = inverse(cliques)[clique_of[factor_steps]]
    scopes = ids[scopes]
    sizes = table_sizes(model.cardinalities, scope_starts, scopes)
    homes = smallest_nodes(scope_starts, scopes, sizes, model.variable_count)
    rows = scope_starts, scopes, separator_starts, ids[separators]
    return TreeLayout(model.cardinalities, *rows, parents, factor_nodes, homes, maximises[firsts[cliques]])
