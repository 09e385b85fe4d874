"""Hard constraints. A variable is on in state 1, its second."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import Floats, log
from raybp.errors import ModelError
from raybp.model.base import as_floats, check_entries
from raybp.model.kind import Shape, Subfactor
from raybp.model.kinds.automaton import FREE, Arc, AutomatonKind, hidden_states


class Parity(AutomatonKind):
    """An even number of the variables are on, or an odd number where `odd` (one flag for all, or one each)."""

    def __init__(self, odd: ArrayLike = False) -> None:
        self.odd = odd

    def rows(self, shape: Shape) -> Floats:
        self._require_binary(shape)
        odd = as_floats(self.odd, "odd")
        if not np.isin(odd, (0, 1)).all():
            raise ModelError("Parity's odd must be true or false.")
        return log(np.stack([1 - odd, odd], axis=-1))

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        for position in range(len(shape)):
            last = position == len(shape) - 1
            yield [
                (h, x, 0, h ^ x) if last else (h, x, h ^ x, FREE)
                for h in hidden_states(position)
                for x in (0, 1)
            ]


class _Plain(AutomatonKind):
    def __init__(self) -> None:
        pass

    def rows(self, shape: Shape) -> Floats:
        self._require_binary(shape)
        return np.zeros(1)


class Or(_Plain):
    """The last variable is on exactly when any of the others is."""

    conditional = True
    _decisive = 1  # The state of an input that settles the output.

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        for position in range(len(shape) - 1):
            yield [(h, x, h | (x == cls._decisive), FREE) for h in hidden_states(position) for x in (0, 1)]
        yield [(h, cls._decisive if h else 1 - cls._decisive, 0, FREE) for h in hidden_states(len(shape) - 1)]


class And(Or):
    """The last variable is on exactly when all the others are."""

    _decisive = 0


class ExactlyOne(_Plain):
    """Exactly one of the variables is on."""

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        for position in range(len(shape) - 1):
            yield [(h, x, h + x, FREE) for h in hidden_states(position) for x in (0, 1) if h + x <= 1]
        yield [(h, 1 - h, 0, FREE) for h in hidden_states(len(shape) - 1)]


class Sparse(AutomatonKind):
    """Only the listed `configurations`, (m, arity) state indexes, are allowed: with m `weights`, or 1 each.

    All the factors of one call share the list. A row is the m log weights, then the configurations.
    """

    mergeable = False

    def __init__(self, configurations: ArrayLike, weights: ArrayLike = 1.0) -> None:
        self.configurations, self.weights = configurations, weights

    def rows(self, shape: Shape) -> Floats:
        listed = as_floats(self.configurations, "The configurations")
        weights = as_floats(self.weights, "The weights")
        has_rows = listed.size and listed.shape[1:] == (len(shape),)
        if not has_rows or weights.shape not in ((), listed.shape[:1]):
            raise ModelError(
                f"Sparse needs rows of {len(shape)} states and a weight each, "
                f"not shapes {listed.shape} and {weights.shape}."
            )
        if not ((listed >= 0) & (listed < shape) & (listed == np.floor(listed))).all():
            raise ModelError(
                f"A configuration has a state that its variable lacks. The numbers of states are {shape}."
            )
        if len(np.unique(listed, axis=0)) < len(listed):
            raise ModelError("A configuration is listed twice.")
        check_entries(weights, False, "The list of weights")
        return np.concatenate([log(np.broadcast_to(weights, len(listed))), listed.ravel()])

    @staticmethod
    def _split(row: Floats, arity: int) -> tuple[Floats, np.ndarray]:
        count = row.size // (arity + 1)
        return row[:count], row[count:].reshape(count, arity).astype(np.int64)

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        for position, column in enumerate(cls._split(row, len(shape))[1].T.tolist()):
            last = position == len(shape) - 1
            yield [
                (c if position else 0, x, 0 if last else c, FREE if position else c)
                for c, x in enumerate(column)
            ]

    @classmethod
    def log_values(cls, parameters: Floats, states: np.ndarray, shape: Shape) -> Floats:
        log_weights, listed = cls._split(parameters[0], len(shape))
        distinct, which = np.unique(np.concatenate([listed, states]), axis=0, return_inverse=True)
        values = np.full(len(distinct), -np.inf)
        values[which[: len(listed)]] = log_weights
        return values[which[len(listed) :]]

    @classmethod
    def log_range(cls, parameters: Floats, shape: Shape) -> float:
        return 2 * float(np.abs(np.nan_to_num(cls._split(parameters[0], len(shape))[0], neginf=0.0)).max())

    @classmethod
    def decompose(cls, parameters: Floats, shape: Shape) -> tuple[list[int], list[Subfactor]]:
        """One hidden variable says which configuration holds."""
        (log_weights, listed), hidden = cls._split(parameters[0], len(shape)), len(shape)
        agree = [
            log(column[:, None] == np.arange(size)).astype(np.float64)
            for column, size in zip(listed.T, shape, strict=True)
        ]
        pieces = [Subfactor((hidden, position), table[None]) for position, table in enumerate(agree)]
        return [len(listed)], [*pieces, Subfactor((hidden,), log_weights[None])]
