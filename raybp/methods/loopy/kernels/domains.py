"""The three domains that messages are computed in, and the two forms that numbers are stored in.

Max-sum stores logs. Sum-product stores weights, and one beyond 2**-800 or 2**800 is compressed to stay a float.
A compressed weight is still a good approximation, in absolute terms, so arithmetic on weights may use it as it
is; `to_log` recovers it exactly. Zero is stored as itself. Every function here takes floats or vectors.
"""

import math
from typing import Any

import numpy as np

from raybp._numba.compiling import compact_helper, inlined
from raybp._numba.elementary import exp, log, log_add, magnitude
from raybp._numba.vectors import all_less, if_less, larger, smaller, square_root

WEIGHTS, LOGS, MAX_SUM = range(3)

COMPRESSED = 2.0**-800
_LOG_COMPRESSED = -math.log(COMPRESSED)
# Dividing by a message above this leaves an error under 2**-440, which a result above it does not feel.
TRUSTED = 2.0**-360


@inlined
def zero(domain: int) -> float:
    return 0.0 if domain == WEIGHTS else -np.inf


@inlined
def unit(domain: int) -> float:
    return 1.0 if domain == WEIGHTS else 0.0


@inlined
def times(domain: int, a: Any, b: Any) -> Any:
    return a * b if domain == WEIGHTS else a + b


@inlined
def over(domain: int, a: Any, b: Any) -> Any:
    return a / b if domain == WEIGHTS else a - b


@compact_helper
def _log_add(a: Any, b: Any) -> Any:
    return log_add(a, b)


@inlined
def plus(domain: int, a: Any, b: Any) -> Any:
    return a + b if domain == WEIGHTS else larger(a, b) if domain == MAX_SUM else _log_add(a, b)


@inlined
def inverse(domain: int, total: Any) -> Any:
    """Return what normalises entries with this total. If all of them are zero, they stay so."""
    return if_less(zero(domain), total, over(domain, unit(domain), total), unit(domain))


@inlined
def if_finite(domain: int, x: Any, then: Any, otherwise: Any) -> Any:
    """Choose `otherwise` where x rules a state out: it is zero, or infinite odds."""
    return if_less(zero(domain), x, if_less(x, np.inf, then, otherwise), otherwise)


@inlined
def from_odds(domain: int, odds: Any) -> Any:
    """Return a binary variable's two entries: (1, odds), or (0, 1) if the odds are infinite."""
    return if_less(odds, np.inf, unit(domain), zero(domain)), if_less(odds, np.inf, odds, unit(domain))


@inlined
def is_within(x: Any, least: float) -> bool:
    """Whether every lane lies between `least` and its inverse."""
    return all_less(least, x) & all_less(x, 1.0 / least)


@compact_helper
def to_weight(logs: Any) -> Any:
    weight = exp(smaller(logs, _LOG_COMPRESSED))
    if all_less(magnitude(logs), _LOG_COMPRESSED):
        return weight
    beyond = square_root(magnitude(logs) * (1.0 / _LOG_COMPRESSED)) * (1.0 / COMPRESSED)
    return if_less(magnitude(logs), _LOG_COMPRESSED, weight, if_less(logs, 0.0, 1.0 / beyond, beyond))


@compact_helper
def to_log(weight: Any) -> Any:
    logs = log(weight)
    if is_within(weight, COMPRESSED):
        return logs
    beyond = if_less(weight, 1.0, COMPRESSED / weight, COMPRESSED * weight)
    return if_less(
        beyond, 1.0, logs, beyond * beyond * if_less(weight, 1.0, -_LOG_COMPRESSED, _LOG_COMPRESSED)
    )


@inlined
def loaded(domain: int, stored: Any) -> Any:
    return to_log(stored) if domain == LOGS else stored


@inlined
def stored(domain: int, value: Any) -> Any:
    return to_weight(value) if domain == LOGS else value
