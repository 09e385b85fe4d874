"""exp and log within two units of the last place, for floats and vectors alike. The library's do not vectorise."""

from typing import Any

import numpy as np

from raybp._numba.compiling import inlined
from raybp._numba.vectors import if_less, larger, on_bits, smaller

_ROUNDER = 1.5 * 2.0**52 + 1023  # Adding this rounds to a whole number, and leaves it in the lowest bits.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first times an exponent is exact.
_ROOT_HALF, _ONE, _TWO_TO_52, _MANTISSA = 0x3FE6A09E667F3BCD, 0x3FF << 52, 0x433 << 52, 2**52 - 1

_power_of_two = on_bits(lambda b, bits, c: b.shl(bits, c(52)))
# x = mantissa * 2**exponent, with the mantissa between the square roots of 1/2 and 2.
_mantissa = on_bits(lambda b, bits, c: b.add(b.and_(b.sub(bits, c(_ROOT_HALF)), c(_MANTISSA)), c(_ROOT_HALF)))
_biased_exponent = on_bits(
    lambda b, bits, c: b.or_(b.lshr(b.add(bits, c(_ONE - _ROOT_HALF)), c(52)), c(_TWO_TO_52))
)
# The power of two that brings a positive number to between 1 and 2. It is far cheaper than a division.
rough_inverse = on_bits(lambda b, bits, c: b.sub(c(2 * _ONE), b.and_(bits, c(0x7FF << 52))))
magnitude = on_bits(lambda b, bits, c: b.and_(bits, c(2**63 - 1)))


@inlined
def exp(x: Any) -> Any:
    """For x up to 700. Below -700, and for NaN, it returns 0."""
    rounded = x * 1.4426950408889634 + _ROUNDER
    whole = rounded - _ROUNDER
    r = (x - whole * _LOG_2_HIGH) - whole * _LOG_2_LOW
    r2 = r * r
    odd = 1 / 5040 + r2 * (1 / 362880 + r2 * (1 / 39916800 + r2 * (1 / 6227020800)))
    even = 1 / 720 + r2 * (1 / 40320 + r2 * (1 / 3628800 + r2 * (1 / 479001600)))
    tail = (1 / 2 + r2 * (1 / 24 + r2 * even)) + r * (1 / 6 + r2 * (1 / 120 + r2 * odd))
    return if_less(-700.0, x, (1.0 + (r + r2 * tail)) * _power_of_two(rounded), 0.0)


@inlined
def log(x: Any) -> Any:
    """For x that is positive, finite and not subnormal."""
    m, exponent = _mantissa(x), _biased_exponent(x) - (2.0**52 + 1023)
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    z2 = z * z
    low = 2 / 3 + z2 * (2 / 7 + z2 * (2 / 11 + z2 * (2 / 15 + z2 * (2 / 19))))
    high = 2 / 5 + z2 * (2 / 9 + z2 * (2 / 13 + z2 * (2 / 17 + z2 * (2 / 21))))
    return exponent * _LOG_2_HIGH + (s * 2.0 + (s * z * (low + z * high) + exponent * _LOG_2_LOW))


@inlined
def log_add(a: Any, b: Any) -> Any:
    high = larger(a, b)
    return high + log(1.0 + exp(if_less(-np.inf, high, smaller(a, b) - high, -np.inf)))
