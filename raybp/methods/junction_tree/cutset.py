"""Slicing: fix a few variables, and run a smaller tree once for each of their joint states."""

from dataclasses import replace

import numpy as np

from raybp.arrays import Floats, Ints, Longs, row_of_each, starts_of
from raybp.methods.junction_tree.layout import TreeLayout


def best_to_slice(layout: TreeLayout) -> int | None:
    """Return the variable whose slicing adds the least work for the memory that it frees."""
    states = layout.cardinalities.astype(np.float64)

    def share_left(starts: Longs, variables: Ints, amounts: Floats) -> Floats:
        held = np.bincount(variables, amounts[row_of_each(starts)], states.size) / max(amounts.sum(), 1.0)
        return 1 - held * (1 - 1 / states)

    freed = -np.log(share_left(layout.separator_starts, layout.separators, layout.message_sizes))
    added = np.log(states * share_left(layout.scope_starts, layout.scopes, layout.node_work))
    useful = np.flatnonzero(freed > 0)
    return int(useful[np.argmin((added[useful] + 1e-3) / freed[useful])]) if useful.size else None


def without(layout: TreeLayout, variable: int) -> TreeLayout:
    """Return the same tree for queries that fix this variable."""
    in_scope, in_separator = layout.scopes != variable, layout.separators != variable
    homes = layout.homes.copy()
    homes[variable] = -1
    return replace(
        layout,
        scope_starts=starts_of(in_scope)[layout.scope_starts],
        scopes=layout.scopes[in_scope],
        separator_starts=starts_of(in_separator)[layout.separator_starts],
        separators=layout.separators[in_separator],
        homes=homes,
    )
