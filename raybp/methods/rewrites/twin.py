"""The twin network of a counterfactual: the world as it was observed, beside the world after an intervention.

The model's own variables stand for the world after the intervention. Those that it can change get a twin in the
observed world, if they bear on the evidence. All the others, and so the roots, are shared by the two.
"""

import math
from dataclasses import replace

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Flags, Ints, find_sorted
from raybp.display import listed
from raybp.errors import InputError, ModelError
from raybp.graph.incidence import Incidence
from raybp.model.factors import FactorGroup, FrozenModel, merge_groups
from raybp.model.query import Query
from raybp.runtime.group import Cache


def twin_network(
    model: FrozenModel, seen: Query, done: Query, wanted: Ints | None, cache: Cache
) -> tuple[FrozenModel, Query]:
    """Return the model with its twins, which come last, and the query that observes `seen` and then sets `done`.

    Refuse if the answer for `wanted` depends on how a table's randomness carries over from one world to the other.
    """
    if not done.intervened.size:
        raise InputError("A counterfactual needs do: the states that are to be different.")
    assert model.table_of is not None and model.normalised is not None
    graph, count = Incidence.of(model), model.variable_count
    changed = _changed(graph, model.table_of, seen, done)
    # A table that does not sum to 1 has evidence folded into it.
    observed = np.concatenate([seen.fixed, seen.weighted, np.flatnonzero(~model.normalised)])
    explains = graph.ancestors(model.table_of, observed, NO_IDS)
    asked = np.arange(count) if wanted is None else wanted
    _check_determined(model, changed, explains & graph.ancestors(model.table_of, asked, done.intervened))

    changed[done.intervened] = True
    twinned = np.flatnonzero(changed & explains)
    observed_id = np.arange(count, dtype=np.int32)
    observed_id[twinned] = count + np.arange(twinned.size)
    twins = cache.get("twins", (model, twinned.tobytes()), lambda: _with_twins(model, twinned, observed_id))
    both = replace(
        seen,
        fixed=done.fixed,
        states=done.states,
        intervened=done.intervened,
        masked=done.masked,
        weighted=observed_id[seen.weighted],
    )
    return twins, both.with_fixed(observed_id[seen.fixed], seen.states)


def _changed(graph: Incidence, table_of: Ints, seen: Query, done: Query) -> Flags:
    """Flag the variables that are not set themselves, but that descend from one that may have had another state."""
    found, places = find_sorted(seen.fixed, done.fixed)
    sources = np.delete(
        done.fixed, np.arange(done.fixed.size)[found][seen.states[places] == done.states[found]]
    )
    children = np.empty(graph.factor_count, np.int32)
    children[table_of] = np.arange(graph.variable_count)
    distances, order = np.full((2, graph.variable_count), -1, np.int32)
    if sources.size:
        children[done.masked] = sources[0]  # No change passes through a table that was removed.
        downward = Incidence(graph.cardinalities, np.arange(children.size + 1), children)
        downward.reach(sources, distances, order, graph.factors_by_variable)
    distances[done.fixed] = -1
    return distances >= 0


def _with_twins(model: FrozenModel, twinned: np.ndarray, observed_id: Ints) -> FrozenModel:
    assert model.table_of is not None and model.normalised is not None
    groups, first = list(model.groups), model.factor_count - model.variable_count
    for group in model.groups:
        if len(own := group.take(np.flatnonzero(observed_id[group.scopes[:, -1]] >= model.variable_count))):
            scopes = observed_id[own.scopes]
            groups.append(replace(own, ids=first + scopes[:, -1], scopes=scopes))
    # The names stay as they are, so that no option can reach a twin.
    return replace(
        model,
        cardinalities=np.concatenate([model.cardinalities, model.cardinalities[twinned]]),
        groups=merge_groups(groups),
        table_of=np.concatenate([model.table_of, first + observed_id[twinned]]),
        normalised=np.concatenate([model.normalised, model.normalised[twinned]]),
    )


def _check_determined(model: FrozenModel, changed: Flags, in_both_worlds: Flags) -> None:
    assert model.normalised is not None
    name = model.names.variable
    for variable in np.flatnonzero(changed & ~model.normalised)[:1]:
        raise ModelError(
            f"The table of {name(variable)} does not sum to 1, so it does not say what would have happened. "
            "Normalise it, and give what was folded into it as a likelihood."
        )
    random: list[list[int]] = []
    for group in model.groups:
        if len(own := group.take(np.flatnonzero((changed & in_both_worlds)[group.scopes[:, -1]]))):
            random += own.scopes[np.broadcast_to(~_are_functions(own), len(own))].tolist()
    if random:
        *parents, child = min(random, key=lambda scope: scope[-1])
        others = [name(scope[-1]) for scope in random if scope[-1] != child]
        raise ModelError(
            f"The tables do not determine this counterfactual. The intervention can change {name(child)}, which is not "
            f"a function of its parents ({listed(list(map(name, parents)))}), and its table does not say whether "
            f"chance would have gone the same way. Add a root for that chance, such as {name(child)}Noise, as one "
            f"more parent of {name(child)}, and give {name(child)} a table of only zeros and ones."
            + f" Do the same for {listed(others)}." * bool(others)
            + " For the effect on a new case instead, use marginals with do."
        )


def _are_functions(group: FactorGroup) -> Flags:
    """Flag the conditional tables that leave one state for each state of the parents."""
    is_wide = math.prod(group.shape) > tuning.SMALL_TABLE
    if group.rule and is_wide and (parts := group.rule.decompose(group.values, group.shape)):
        # Pieces of zeros and ones give whole numbers, and a row of those that sums to 1 has a single 1.
        logs = (piece.log_tables.reshape(len(piece.log_tables), -1) for piece in parts[1])
        flags = (((each == 0) | (each == -np.inf)).all(axis=1) for each in logs)
        return np.all(np.broadcast_arrays(*flags), axis=0)
    rows = group.log_rows().reshape(len(group.values), -1, group.shape[-1])
    return ((rows > -np.inf).sum(axis=2) == 1).all(axis=1)
