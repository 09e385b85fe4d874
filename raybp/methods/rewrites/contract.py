"""Shrink a model to the ways in which a few assignments can be recombined.

Neighbours that vary together across those assignments become one variable, with a state for each way that they were
seen. This is the renormalisation of Houdayer and Martin (1999): a region of any size can then change in one step.
"""

from dataclasses import replace

import numpy as np

from raybp.arrays import Ints, starts_of
from raybp.graph.incidence import Incidence
from raybp.graph.relevance import whole_model
from raybp.methods.rewrites.simplify import Rewriter, Simplified, model_of
from raybp.model import FrozenModel
from raybp.model.query import EMPTY_QUERY


def contract(model: FrozenModel, parents: Ints) -> Simplified:
    """parents: (a few, variables) states of a simplified model. Each of them is an assignment of the result."""
    count, ids = len(parents), np.arange(model.variable_count, dtype=np.int32)
    firsts = (parents[:, None] == parents[None]).argmax(axis=0)  # The first parent that has each one's state.
    is_first = firsts == np.arange(count)[:, None]
    patterns = np.unique(count ** np.arange(count) @ firsts, return_inverse=True)[1]
    rewriter = Rewriter(model, EMPTY_QUERY, whole_model(model))
    rewriter.recode(_leaders(model, patterns, ids), starts_of(is_first.sum(axis=0)), parents.T[is_first.T])
    contracted = rewriter.result(model)
    tables = []
    for group in contracted.model.groups:  # Many factors now join the same two regions.
        scopes, places = np.unique(group.scopes, axis=0, return_inverse=True)
        np.add.at(logs := np.zeros((len(scopes), *group.shape)), places.ravel(), group.values)
        tables.append((scopes, logs))
    return replace(contracted, model=model_of(model, contracted.model.cardinalities, tables))


def _leaders(model: FrozenModel, patterns: np.ndarray, ids: Ints) -> Ints:
    """Return one variable for each connected region of equal patterns."""
    starts, variables = model.scopes
    keys = (
        np.repeat(np.arange(model.factor_count) * (patterns.max() + 1), np.diff(starts)) + patterns[variables]
    )
    order = np.argsort(keys, kind="stable")
    bounds = np.append(np.flatnonzero(np.diff(keys[order], prepend=-1)), keys.size)
    # Each factor is split into one for each of its patterns.
    reached, distances = Incidence(model.cardinalities, bounds, variables[order]).breadth_first(ids)
    leaders, is_source = np.empty_like(ids), distances[reached] == 0
    leaders[reached] = reached[is_source][np.cumsum(is_source) - 1]
    return leaders
