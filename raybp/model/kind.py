"""Factors given by a rule and a few parameters instead of a table."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raybp import tuning
from raybp.arrays import Floats
from raybp.errors import ModelError, TooLargeError
from raybp.limits import check_limits

MAX_EXPANDED_ENTRIES = 2**26
Shape = tuple[int, ...]

_KINDS: dict[str, type["Kind"]] = {}


class Subfactor(NamedTuple):
    """One table of a decomposition, on positions of the factor's scope and then of its hidden variables."""

    positions: tuple[int, ...]
    log_tables: Floats  # (rows of parameters, *shape)


class Kind:
    """The base of factor kinds. An instance holds parameters; the class methods are the rule.

    To add a kind, subclass this and write `log_values`. Also write `log_messages` if loopy propagation
    should not use a table. Parameters are one row for all the factors of a call, or a row each.
    """

    conditional: ClassVar[bool] = False  # Whether it is a distribution of its last variable given the others.
    mergeable: ClassVar[bool] = True  # Whether factors with different parameters can share a group.
    sums_hidden_states: ClassVar[bool] = False  # If so, its decomposition does not serve max-sum.
    compiled: ClassVar[bool] = False  # Whether a built-in kernel computes its messages.

    def __init_subclass__(cls) -> None:
        """Register the kind. If a user's class redefines the rule, what it inherits no longer follows from it."""
        _KINDS[cls.name()] = cls

        def owner(name: str) -> int:
            return next(depth for depth, base in enumerate(cls.__mro__) if name in vars(base))

        def is_users(name: str) -> bool:
            return not cls.__mro__[owner(name)].__module__.startswith("raybp.")

        if any(map(is_users, ("log_values", "log_tables", "log_messages"))):
            cls.compiled = False
        overrides = sum("log_values" in vars(base) for base in cls.__mro__) > 2
        for name in ("log_messages", "decompose", "log_range", "log_tables", "sums_hidden_states"):
            if overrides and is_users("log_values") and owner(name) > owner("log_values"):
                setattr(cls, name, vars(Kind)[name])

    def __init__(self, parameters: ArrayLike = ()) -> None:
        self.parameters = parameters

    @classmethod
    def name(cls) -> str:
        """What a stored model calls this kind."""
        return cls.__name__ if cls.__module__.startswith("raybp.") else f"user:{cls.__qualname__}"

    @classmethod
    def passes_messages(cls) -> bool:
        """Whether the kind has a kernel or a `log_messages` of its own. If not, it is added as a table."""
        return cls.compiled or cls.log_messages.__func__ is not Kind.log_messages.__func__  # type: ignore[attr-defined]

    def rows(self, shape: Shape) -> ArrayLike:
        """Check that the kind suits variables with these numbers of states, and return its parameters."""
        return self.parameters

    @classmethod
    def log_values(cls, parameters: Floats, states: np.ndarray, shape: Shape) -> Floats:
        """Return n log weights. parameters: (n, p). states: (n, arity)."""
        raise ModelError(
            f"The kind {cls.__name__} needs a class method log_values(parameters, states, shape)."
        )

    @classmethod
    def log_messages(cls, parameters: Floats, log_cavities: list[Floats], maximise: bool) -> Sequence[Floats]:
        """Return, per position, the log of the sum (or maximum) of the factor times the other positions' cavities.

        parameters: (n, p). Each cavity and message: (n, states). Take no scale out: log Z depends on it.
        """
        raise NotImplementedError

    @classmethod
    def log_range(cls, parameters: Floats, shape: Shape) -> float:
        """Return a bound on the log of a factor's largest weight over its smallest that is not zero."""
        return 1e6

    @classmethod
    def decompose(cls, parameters: Floats, shape: Shape) -> tuple[list[int], list[Subfactor]] | None:
        """Return hidden variables' numbers of states, and small tables whose product sums to the factor."""
        return None

    @classmethod
    def log_tables(cls, parameters: Floats, shape: Shape) -> Floats:
        """Return a whole table per row of parameters."""
        size, count = math.prod(shape), len(parameters)
        if size * count > MAX_EXPANDED_ENTRIES or len(shape) > 60:
            raise TooLargeError(
                f"{count:,} {cls.__name__} factors on {len(shape):,} variables are too large to write as tables: "
                f"the limit is {MAX_EXPANDED_ENTRIES:,} entries."
            )
        scale = count * size / tuning.SHARE_FOR_EXPANDING
        check_limits(
            f"Writing the {cls.__name__} factors as tables", 8 * scale, tuning.KIND_SECONDS_PER_ENTRY * scale
        )
        tables, step = np.empty(count * size), max(1, 2**20 // (parameters.shape[1] + len(shape)))
        for first in range(0, tables.size, step):
            rows, entries = np.divmod(np.arange(first, min(first + step, tables.size)), size)
            states = (
                np.stack(np.unravel_index(entries, shape), axis=1) if shape else np.empty((rows.size, 0), int)
            )
            logs = cls.log_values(parameters[rows], states, shape)
            tables[first : first + step] = checked_logs(cls, logs, rows.shape)
        return tables.reshape(count, *shape)


def checked_logs(kind: type[Kind], logs: Any, shape: Shape) -> Floats:
    """Refuse what a user's rule returns unless it is log weights of the right shape."""
    array = np.asarray(logs, np.float64)
    if array.shape != shape or not (array < np.inf).all():
        found = f"shape {array.shape} instead of {shape}" if array.shape != shape else "NaN or +inf"
        raise ModelError(f"The kind {kind.__name__} returned {found}.")
    return array


class KindName(str):
    """A kind's name that takes its class along to actors, where nothing may have imported it yet."""

    rule: type[Kind]

    @classmethod
    def of(cls, rule: type[Kind]) -> "KindName":
        name = cls(rule.name())
        name.rule = rule
        return name


def find_kind(name: str) -> type[Kind]:
    """Return a kind by name. A name from a file never causes an import of the user's code."""
    if isinstance(name, KindName):
        return name.rule
    if name not in _KINDS:
        raise ModelError(f"The model has factors of the kind {name!r}. Define or import that class first.")
    return _KINDS[name]
