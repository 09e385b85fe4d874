"""The shape of an exact computation: a forest of nodes joined by separators."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raybp.arrays import Flags, Floats, Ints, Longs, inverse, row_of_each, starts_of, table_sizes, take_rows
from raybp.graph.incidence import Incidence
from raybp.model import FrozenModel


@dataclass(frozen=True, eq=False)
class TreeLayout:
    """Nodes are numbered so that each subtree is a range that ends with its root.

    A variable in no node is fixed by every query that uses this layout, or was pruned with its factors.
    """

    cardinalities: Ints
    scope_starts: Longs
    scopes: Ints
    separator_starts: Longs  # Of what each node shares with its parent.
    separators: Ints
    parents: Ints  # -1 at a root.
    factor_nodes: Ints  # -1 for a factor that was pruned.
    homes: Ints  # The node that takes each variable's likelihood and gives its marginal, or -1.
    maximises: Flags  # In marginal MAP, the nodes that maximise rather than sum.
    origins: Ints | None = None  # On a factor graph: each node's variable, or variable count + its factor.

    @property
    def node_count(self) -> int:
        return self.parents.size

    def scope(self, node: int) -> Ints:
        return self.scopes[self.scope_starts[node] : self.scope_starts[node + 1]]

    def separator(self, node: int) -> Ints:
        return self.separators[self.separator_starts[node] : self.separator_starts[node + 1]]

    def label(self, model: FrozenModel, node: int) -> str:
        if self.origins is None:
            return "{" + ", ".join(str(model.names.variable(v)) for v in self.scope(node).tolist()) + "}"
        origin = int(self.origins[node])
        if origin < model.variable_count:
            return str(model.names.variable(origin))
        return model.factor_label(origin - model.variable_count)

    @cached_property
    def node_sizes(self) -> Floats:
        return table_sizes(self.cardinalities, self.scope_starts, self.scopes)

    @cached_property
    def message_sizes(self) -> Floats:
        return table_sizes(self.cardinalities, self.separator_starts, self.separators) * (self.parents >= 0)

    @cached_property
    def counts_updates(self) -> Flags:
        """Whether a node's messages are updates: a clique's are, and those of a factor that is not unary."""
        if self.origins is None:
            return np.ones(self.node_count, np.bool_)
        return np.diff(self.scope_starts) > 1

    @cached_property
    def node_work(self) -> Floats:
        """Table entries that each node reads and writes in one direction."""
        children = np.bincount(self.parents[self.parents >= 0], minlength=self.node_count)
        factors = np.bincount(self.factor_nodes[self.factor_nodes >= 0], minlength=self.node_count)
        return self.node_sizes * (children + np.minimum(factors, 4) + 1) + 150


def forest_layout(model: FrozenModel) -> TreeLayout | None:
    """Lay out the factor graph itself, with a node per variable and factor, if it has no loop."""
    count, total = model.variable_count, model.variable_count + model.factor_count
    if model.end_count >= total:
        return None
    incidence = Incidence.of(model)
    walked = incidence.as_forest()
    if walked is None:
        return None
    origins, parents = walked
    nodes = inverse(origins)
    own_starts = np.concatenate([np.arange(count), incidence.scope_starts + count])
    own_scopes = np.concatenate([np.arange(count, dtype=np.int32), incidence.scopes])
    shared = np.minimum(origins, origins[parents])[parents >= 0]
    return TreeLayout(
        model.cardinalities,
        *take_rows(own_starts, own_scopes, origins),
        starts_of(parents >= 0),
        shared,
        parents,
        factor_nodes=nodes[count:],
        homes=nodes[:count],
        maximises=np.zeros(total, np.bool_),
        origins=origins,
    )


def smallest_nodes(starts: Longs, scopes: Ints, sizes: Floats, variable_count: int) -> Ints:
    """Return the smallest node that holds each variable, or -1."""
    nodes = row_of_each(starts)
    least = np.full(variable_count, np.inf)
    np.minimum.at(least, scopes, sizes[nodes])
    best = sizes[nodes] == least[scopes]
    homes = np.full(variable_count, -1, np.int32)
    np.maximum.at(homes, scopes[best], nodes[best])
    return homes


def split_tree(layout: TreeLayout, shards: int) -> Ints:
    """Give each shard a range of nodes, and so whole subtrees, of about equal work."""
    before = np.cumsum(layout.node_work) - layout.node_work / 2
    owners = (before * shards / layout.node_work.sum()).astype(np.int32)
    return np.minimum(owners, shards - 1)
