"""Collect and distribute on one spanning forest after another (Wainwright, Jaakkola and Willsky, 2003)."""

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, row_of_each, spans
from raybp.graph.incidence import Incidence
from raybp.methods.loopy.kernels import priorities
from raybp.methods.loopy.messages import Messages


class SpanningTree:
    """Random forests, each preferring factors that no earlier one has, until every factor is in one."""

    def __init__(self) -> None:
        self._cycle: Ints | None = None

    def select(self, messages: Messages) -> Ints:
        if self._cycle is None:
            graph = messages.state.incidence
            covered = np.zeros(graph.factor_count, np.bool_)
            passes: list[np.ndarray] = []
            while not covered.all() and len(passes) < tuning.MOST_FORESTS:
                shuffled = messages.random.permutation(graph.factor_count).astype(np.int32)
                candidates = np.concatenate([shuffled[~covered[shuffled]], shuffled[covered[shuffled]]])
                chosen, roots = np.zeros_like(covered), np.arange(graph.variable_count, dtype=np.int32)
                priorities.span(graph.scope_starts, graph.scopes, candidates, roots, chosen)
                passes.append(_there_and_back(graph, np.flatnonzero(chosen)))
                covered |= chosen
            left_over = np.flatnonzero(~covered[row_of_each(graph.scope_starts)])  # Only on dense graphs.
            self._cycle = np.concatenate([*passes, left_over]).astype(np.int32)
        return self._cycle


def _there_and_back(graph: Incidence, factors: np.ndarray) -> np.ndarray:
    """Return the messages of a forest of factors: towards its roots, then away from them."""
    forest, count = graph.with_factors(factors), graph.variable_count
    walked = forest.as_forest()
    assert walked is not None
    nodes, parents = walked
    upward, above = factors[nodes[nodes >= count] - count], nodes[parents[nodes >= count]]
    sizes = np.diff(graph.scope_starts)[upward]
    messages = spans(graph.scope_starts[upward], sizes)
    inward = graph.scopes[messages] == np.repeat(above, sizes)
    return np.concatenate([messages[inward], messages[~inward][::-1]])
