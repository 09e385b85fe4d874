"""Kinds that a small machine can evaluate, reading the scope one variable at a time.

The machine starts and ends in hidden state 0. One description gives a factor's values, its messages (a
pass forwards and one back, linear in the arity) and its decomposition for exact inference.
"""

from collections.abc import Iterator

import numpy as np

from raybp.arrays import Floats, Ints, starts_of
from raybp.errors import ModelError
from raybp.model.kind import Kind, Shape, Subfactor

# (hidden state before, the variable's state, hidden state after, the parameter that is its log weight or FREE)
Arc = tuple[int, int, int, int]
FREE = -1


class AutomatonKind(Kind):
    """A kind that a weighted automaton describes, reading its variables in order."""

    compiled = True

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        """Yield each position's arcs. `row` is one factor's parameters."""
        raise NotImplementedError

    @classmethod
    def automaton(cls, shape: Shape, row: Floats) -> tuple[Ints, int]:
        """Return the machine as the kernel reads it, and how many hidden states it has in all.

        The kernel reads where each position's arcs start, then where its hidden states do, then the arcs.
        """
        steps = list(cls.arcs(shape, row))
        widths = [1, *(max(arc[2] for arc in arcs) + 1 for arcs in steps)]
        arcs = np.array([arc for arcs in steps for arc in arcs]).ravel()
        machine = np.concatenate([starts_of(list(map(len, steps))), starts_of(widths), arcs])
        return machine.astype(np.int32), sum(widths)

    @classmethod
    def log_values(cls, parameters: Floats, states: np.ndarray, shape: Shape) -> Floats:
        reached = {0: np.zeros(len(states))}
        for column, arcs in zip(states.T, cls.arcs(shape, parameters[0]), strict=True):
            following: dict[int, Floats] = {}
            for before, state, after, weight in arcs:
                log_weight = parameters[:, weight] if weight != FREE else 0
                term = np.where(column == state, reached[before] + log_weight, -np.inf)
                following[after] = np.logaddexp(following[after], term) if after in following else term
            reached = following
        return reached[0]

    @classmethod
    def log_range(cls, parameters: Floats, shape: Shape) -> float:
        totals = np.abs(np.nan_to_num(parameters, neginf=0.0)).sum(axis=1)
        return float(totals.max() + np.log(shape[-1]) * len(shape))

    @classmethod
    def decompose(cls, parameters: Floats, shape: Shape) -> tuple[list[int], list[Subfactor]]:
        """A table per position, on (hidden before, variable, hidden after). For a conditional kind each is too."""
        arity, widths, pieces = len(shape), [1], []
        for position, arcs in enumerate(cls.arcs(shape, parameters[0])):
            widths.append(max(arc[2] for arc in arcs) + 1)
            rows = len(parameters) if any(arc[3] != FREE for arc in arcs) else 1
            tables = np.full((rows, widths[-2], shape[position], widths[-1]), -np.inf)
            for before, state, after, weight in arcs:
                entry = tables[:, before, state, after]
                np.logaddexp(entry, parameters[:, weight] if weight != FREE else 0.0, out=entry)
            scope: tuple[int, ...] = (arity + position - 1, position, arity + position)
            if position == 0:
                scope, tables = scope[1:], tables[:, 0]
            if position == arity - 1:
                scope, tables = scope[:-1], tables[..., 0]
            pieces.append(Subfactor(scope, tables))
        return widths[1:-1], pieces

    def _require_binary(self, shape: Shape) -> None:
        if not shape or set(shape) != {2}:
            raise ModelError(f"{type(self).__name__} needs one or more variables with two states each.")


def hidden_states(position: int, count: int = 2) -> range:
    return range(count if position else 1)
