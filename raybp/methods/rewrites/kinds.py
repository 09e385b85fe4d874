"""Write a model's factor kinds out as small tables, for the methods that read only tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints
from raybp.errors import TooLargeError
from raybp.limits import check_limits
from raybp.methods.base import Problem
from raybp.model.factors import FactorGroup, FrozenModel, merge_groups
from raybp.request.tasks import Request, Task


@dataclass(frozen=True, eq=False)
class Expanded:
    """Any hidden variables come after the original's own."""

    model: FrozenModel
    original: FrozenModel
    log_constant: float = 0.0

    def request(self, original: Request) -> Request:
        return original

    def restore_states(self, states: Ints) -> Ints:
        return states[:, : self.original.variable_count]

    def restore_probabilities(self, probabilities: Floats) -> Floats:
        return probabilities[: self.original.state_starts[-1]]


def expand_kinds(problem: Problem) -> Problem | str:
    """Return the problem on a model of tables, or why that model would be too large."""
    model = problem.model
    sums = any(group.rule and group.rule.sums_hidden_states for group in model.groups)
    maximise = sums and problem.task in (Task.MAP, Task.K_BEST)
    hidden = problem.task not in (Task.FACTORS, Task.CLIQUES)
    try:
        tables = problem.run.cache.get(
            "kinds", (model, maximise, hidden), lambda: _expanded(model, maximise, hidden)
        )
    except TooLargeError as error:
        return str(error)
    return problem.rewritten(Expanded(tables, model))


def _expanded(model: FrozenModel, maximise: bool, hidden: bool) -> FrozenModel:
    def splits(group: FactorGroup) -> bool:
        is_large = math.prod(group.shape) > tuning.SMALL_TABLE
        return hidden and is_large and not (maximise and group.rule and group.rule.sums_hidden_states)

    return decomposed(model, splits)[0]


def decomposed(model: FrozenModel, splits: Callable[[FactorGroup], bool]) -> tuple[FrozenModel, list[Ints]]:
    """Return a model of tables with the same distribution over the same ids, which come first.

    A kind that `splits`, and has a decomposition, gains hidden variables, and the factor's id stays with its last
    piece. In a belief network that is the child's table, so interventions mask it and leave the rest summing to 1.
    For each group, also return the ids of its pieces, of shape (pieces, factors).
    """
    groups, cardinalities, piece_ids = [], [model.cardinalities], []
    table_of = [] if model.table_of is None else [model.table_of]
    variables, factors = model.variable_count, model.factor_count
    pieces_made = sum(group.arity for group in model.groups if group.rule)
    check_limits("Writing the factor kinds as tables", seconds=tuning.SECONDS_PER_PIECE * pieces_made)
    for group in model.groups:
        rule, count = group.rule, len(group)
        parts = rule.decompose(group.values, group.shape) if rule and splits(group) else None
        if parts is None:
            groups.append(group.as_tables())
            piece_ids.append(group.ids[None])
            continue
        sizes, pieces = parts
        added = np.arange(variables, variables + count * len(sizes), dtype=np.int32).reshape(
            len(sizes), count
        )
        columns = np.concatenate([group.scopes.T, added])
        ids = np.arange(factors, factors + count * (len(pieces) - 1), dtype=np.int32).reshape(-1, count)
        piece_ids.append(np.vstack([ids, group.ids]))
        for piece, own in zip(pieces, piece_ids[-1], strict=True):
            scopes = columns[list(piece.positions)].T.copy()
            groups.append(FactorGroup(own, scopes, np.ascontiguousarray(piece.log_tables), True))
        cardinalities.append(np.repeat(np.array(sizes, np.int32), count))
        table_of.append(ids.ravel())
        variables, factors = variables + added.size, factors + ids.size
    # The names stay as they are, so that no query or table of cases can reach a hidden variable.
    result = replace(model, cardinalities=np.concatenate(cardinalities), groups=merge_groups(groups))
    if model.normalised is None:
        return result, piece_ids
    normalised = np.append(model.normalised, np.ones(variables - model.variable_count, np.bool_))
    return replace(result, table_of=np.concatenate(table_of), normalised=normalised), piece_ids
