"""One shard's share of a tree, in local ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raybp.arrays import Flags, Ints, Longs, starts_of, table_sizes, take_rows
from raybp.graph import traversal
from raybp.graph.incidence import positions_by_key
from raybp.methods.junction_tree.kernels.collect_distribute import REMOTE, Nodes
from raybp.methods.junction_tree.kernels.tables import HEADER
from raybp.methods.junction_tree.layout import TreeLayout
from raybp.model import FactorGroup, FrozenModel

# A table to compute from a node's belief: the node, and the variables to keep.
RequestedTable = tuple[int, Ints]

SECTIONS = ("factors", "likelihoods", "marginals", "totals", "requested", "up", "down")


@dataclass(frozen=True, eq=False)
class TreePart:
    """Tables are numbered section by section. An edge is called by the id of its lower node."""

    nodes: Nodes
    node_ids: Ints
    maximises: Flags
    variable_ids: Ints
    cardinalities: Ints
    is_home: Flags
    factor_ids: Ints
    groups: list[tuple[FactorGroup, Longs]]  # With where their tables start.
    requested_ids: Ints
    edge_ids: Ints
    port_edges: Ints
    port_owners: Ints
    port_shards: Ints
    port_neighbours: Ints
    first_table: dict[str, int]
    table_starts: Longs
    table_sizes: Longs
    table_scope_starts: Longs
    table_variables: Ints
    arena_size: int
    frees_messages: bool
    threads: int


def _rows(owners: np.ndarray, values: np.ndarray, count: int) -> tuple[Longs, Ints]:
    starts, positions = positions_by_key(owners.astype(np.int32), count)
    return starts, values[positions].astype(np.int32)


def _numbered(flags: Flags) -> tuple[Ints, Ints]:
    """Return the flagged ids, and a map from id to position among them. Other ids, and -1, map to -1."""
    ids = np.flatnonzero(flags).astype(np.int32)
    positions = np.full(flags.size + 1, -1, np.int32)
    positions[ids] = np.arange(ids.size, dtype=np.int32)
    return ids, positions


def tree_part(
    model: FrozenModel,
    layout: TreeLayout,
    owners: Ints,
    shard: int,
    requested: Sequence[RequestedTable],
    frees_messages: bool,
    threads: int,
) -> TreePart:
    """Return the part that holds the nodes with owners[node] == shard.

    With `frees_messages` the part can only collect, and messages within it share memory.
    """
    assert not model.has_kinds, "A tree takes tables only."
    node_ids, local = _numbered(owners == shard)
    factor_ids, factor_table = _numbered(local[layout.factor_nodes] >= 0)
    edge_ids = np.flatnonzero((layout.parents >= 0) & ((local[:-1] >= 0) | (local[layout.parents] >= 0)))
    requested_ids = np.array([i for i, (node, _) in enumerate(requested) if local[node] >= 0], np.int32)
    roots = np.flatnonzero(layout.parents[node_ids] < 0)

    scope_starts, scopes = take_rows(layout.scope_starts, layout.scopes, node_ids)
    factor_starts, factor_scopes = take_rows(*model.scopes, factor_ids)
    separator_starts, separators = take_rows(layout.separator_starts, layout.separators, edge_ids)
    requested_scopes = [requested[i][1] for i in requested_ids]
    used = np.zeros(model.variable_count, np.bool_)
    for variables in (scopes, factor_scopes, *requested_scopes):
        used[variables] = True
    variable_ids, local_variable = _numbered(used)
    cardinalities = model.cardinalities[variable_ids]

    singles = np.ones(variable_ids.size, np.int64)
    arities = [
        np.diff(factor_starts),
        singles,
        singles,
        np.zeros(roots.size, np.int64),
        np.array([scope.size for scope in requested_scopes], np.int64),
        np.diff(separator_starts),
        np.diff(separator_starts),
    ]
    first = dict(zip(SECTIONS, starts_of([each.size for each in arities]).tolist(), strict=False))
    table_scope_starts = starts_of(np.concatenate(arities))
    listed = [factor_scopes, variable_ids, variable_ids, *requested_scopes, separators, separators]
    table_variables = local_variable[np.concatenate(listed)]
    sizes = table_sizes(cardinalities, table_scope_starts, table_variables).astype(np.int64)

    lower, upper = local[edge_ids], local[layout.parents[edge_ids]]
    to_child, to_parent = np.flatnonzero(upper >= 0), np.flatnonzero(lower >= 0)
    port_owners = np.concatenate([upper[to_child], lower[to_parent]])
    port_starts, ports = positions_by_key(port_owners, node_ids.size)
    port_edges, upward = np.concatenate([to_child, to_parent])[ports].astype(np.int32), ports >= to_child.size
    neighbours = np.where(upward, layout.parents[edge_ids[port_edges]], edge_ids[port_edges]).astype(np.int32)

    home_nodes = local[layout.homes[variable_ids]]
    homed = np.flatnonzero(home_nodes >= 0)
    requested_nodes = local[np.array([requested[i][0] for i in requested_ids], np.int32)]
    nodes = Nodes(
        scope_starts,
        local_variable[scopes],
        *_rows(
            np.concatenate([local[layout.factor_nodes[factor_ids]], home_nodes[homed]]),
            np.concatenate([np.arange(factor_ids.size), first["likelihoods"] + homed]),
            node_ids.size,
        ),
        *_rows(
            np.concatenate([home_nodes[homed], roots, requested_nodes]),
            np.concatenate([first["marginals"] + homed, np.arange(first["totals"], first["up"])]),
            node_ids.size,
        ),
        port_starts,
        port_in=(port_edges + np.where(upward, first["down"], first["up"])).astype(np.int32),
        port_out=(port_edges + np.where(upward, first["up"], first["down"])).astype(np.int32),
        port_node=np.where(local[neighbours] >= 0, local[neighbours], REMOTE).astype(np.int32),
        has_parent=layout.parents[node_ids] >= 0,
        counts_updates=layout.counts_updates[node_ids],
    )

    room = sizes + HEADER
    own_groups = [group.take(np.flatnonzero(factor_table[group.ids] >= 0)) for group in model.groups]
    own_groups = [group for group in own_groups if len(group)]
    for group in own_groups:
        if group.shared:
            room[factor_table[group.ids[1:]]] = 0
    inner = np.flatnonzero((lower >= 0) & (upper >= 0))
    if frees_messages:
        room[first["down"] :] = room[first["up"] + inner] = 0
    table_starts = starts_of(room)
    arena_size = int(table_starts[-1])
    if frees_messages:
        message_room = np.zeros(node_ids.size, np.int64)
        message_room[lower[inner]] = sizes[first["up"] + inner] + HEADER
        offsets, peak = stacked_offsets(local[layout.parents[node_ids]], message_room)
        table_starts[first["up"] + inner] = arena_size + offsets[lower[inner]]
        arena_size += peak
    groups = []
    for group in own_groups:
        own_tables = factor_table[group.ids]
        if group.shared:
            table_starts[own_tables] = table_starts[own_tables[0]]
        groups.append((group, table_starts[own_tables[: len(group.values)]]))

    return TreePart(
        nodes=nodes,
        node_ids=node_ids,
        maximises=layout.maximises[node_ids],
        variable_ids=variable_ids,
        cardinalities=cardinalities,
        is_home=home_nodes >= 0,
        factor_ids=factor_ids,
        groups=groups,
        requested_ids=requested_ids,
        edge_ids=edge_ids.astype(np.int32),
        port_edges=port_edges,
        port_owners=port_owners[ports],
        port_shards=owners[neighbours],
        port_neighbours=neighbours,
        first_table=first,
        table_starts=table_starts,
        table_sizes=sizes,
        table_scope_starts=table_scope_starts,
        table_variables=table_variables,
        arena_size=arena_size,
        frees_messages=frees_messages,
        threads=threads,
    )


def stacked_offsets(parents: Ints, sizes: Longs) -> tuple[Longs, int]:
    """Return where each node's message goes when spent messages give up their memory, and the peak."""
    offsets, tops = np.empty(parents.size, np.int64), np.zeros(4, np.int64)
    on_odd_stack = np.empty(parents.size, np.bool_)
    traversal.stack_messages(parents, sizes, np.empty(parents.size, np.int32), on_odd_stack, tops, offsets)
    return offsets + on_odd_stack * tops[2], int(tops[2] + tops[3])
