"""Blocks of weights, such as a variable's product or a table, that never underflow.

A block is plain while each weight that is not zero lies between 2**-300 and 2**64, so that any three can be
multiplied. Otherwise it is wide, and each entry is weight * 2**exponent. No other block's exponents are
touched, so they take no memory. A block fills whole vectors, and is padded with zeros.
"""

from typing import Any, NamedTuple

import numpy as np

from raybp._numba.addresses import floats_at
from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import by_reference, helper, inlined
from raybp._numba.elementary import exp
from raybp._numba.vectors import (
    all_less,
    if_less,
    lane_max,
    lane_sum,
    larger,
    load,
    on_bits,
    smaller,
    store,
    with_lane,
    zeros,
)
from raybp.arrays import Flags, Floats

LANES = 4
LOG_2 = float(np.log(2))
NOTHING = -1e300  # The exponent of zero. Unlike -inf, it can be subtracted from itself.

_PLAIN_BITS, _LARGEST_PLAIN = 300, 2.0**64
_SMALLEST_PLAIN = 2.0**-_PLAIN_BITS
_PLAIN_NATS = 200.0
_HEADROOM = 2.0**200  # Keeps a tiny probability from underflowing when it is divided by a large message.
_ROUNDER = 1.5 * 2.0**52  # Adding this rounds to a whole number, and leaves it in the lowest bits.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10

_shifted = on_bits(lambda b, bits, c: b.shl(bits, c(52)))
_mantissa = on_bits(lambda b, bits, c: b.or_(b.and_(bits, c(2**52 - 1)), c(0x3FF << 52)))
_biased_exponent = on_bits(lambda b, bits, c: b.or_(b.lshr(bits, c(52)), c(0x433 << 52)))


@by_reference
class Blocks(NamedTuple):
    """Block b starts at LANES * starts[b], in both `weights` and `exponents`.

    `wide` has a last flag more, which is set once any logs have made a wide block.
    """

    weights: Floats
    exponents: Floats
    starts: Offsets
    wide: Flags


@inlined
def start_of(blocks: Blocks, block: int) -> int:
    return LANES * np.int64(blocks.starts[np.uint64(block)])


@inlined
def padded(size: int) -> int:
    return (size + LANES - 1) & -LANES


@inlined
def power_of_two(exponent: Any) -> Any:
    """For a whole exponent up to 1023. Below -1022 it returns 0."""
    return _shifted(larger(exponent, -1023.0) + (_ROUNDER + 1023))


@inlined
def split(weight: Any, exponent: Any) -> tuple[Any, Any]:
    """Return the same number with a weight of 0, or from 1 to 2. The weight given is not subnormal."""
    own = _biased_exponent(weight) - (2.0**52 + 1023)
    return if_less(0.0, weight, _mantissa(weight), 0.0), if_less(0.0, weight, exponent + own, NOTHING)


@inlined
def read_lanes(blocks: Blocks, at: int, wide: bool) -> tuple[Any, Any]:
    return split(load(blocks.weights, at, LANES), load(blocks.exponents, at, LANES) if wide else zeros(LANES))


@inlined
def read_entry(blocks: Blocks, at: int, wide: bool) -> tuple[float, float]:
    return split(blocks.weights[at], blocks.exponents[at] if wide else 0.0)


@inlined
def are_plain(weights: Any) -> bool:
    return all_less(weights, if_less(weights, _SMALLEST_PLAIN, 5e-324, _LARGEST_PLAIN))


@inlined
def are_plain_logs(logs: Any) -> bool:
    """For logs below 1."""
    return all_less(-_PLAIN_NATS, if_less(NOTHING, logs, logs, 0.0))


@helper
def rescale(blocks: Blocks, block: int, size: int) -> float:
    """Divide a block by 2**n so that its largest weight is below 2, make it plain if it can be, and return n."""
    first, was_wide = start_of(blocks, block), blocks.wide[block]
    highs = lows = zeros(LANES) + NOTHING
    for at in range(first, first + size, LANES):
        weights, exponents = read_lanes(blocks, at, was_wide)
        highs, lows = larger(highs, exponents), larger(lows, if_less(0.0, weights, 0.0 - exponents, NOTHING))
    top = lane_max(highs) if lane_max(highs) > NOTHING else 0.0
    wide = blocks.wide[block] = top + lane_max(lows) > _PLAIN_BITS
    for at in range(first, first + size, LANES):
        weights, exponents = read_lanes(blocks, at, was_wide)
        store(blocks.weights, at, weights if wide else weights * power_of_two(exponents - top))
        if wide:
            store(blocks.exponents, at, exponents - top)
    return top


@inlined
def _from_weights(blocks: Blocks, block: int, size: int) -> float:
    """Make a block of the weights that are stored in its place. Return n, where it was divided by 2**n."""
    first, plain = start_of(blocks, block), True
    for at in range(first, first + size, LANES):
        plain &= are_plain(load(blocks.weights, at, LANES))
    blocks.wide[block] = not plain
    if plain:
        return 0.0
    for at in range(first, first + size, LANES):  # This leaves none subnormal.
        weights = load(blocks.weights, at, LANES)
        store(blocks.weights, at, if_less(weights, 1.0, weights * 2.0**64, weights))
        store(blocks.exponents, at, if_less(weights, 1.0, -64.0, 0.0))
    return rescale(blocks, block, size)


@inlined
def _from_logs(blocks: Blocks, block: int, size: int) -> float:
    """Make a block of the logs that are stored in its place. Return n, where it was divided by e**n.

    n is a whole number, so that a sum of millions of them has no rounding error.
    """
    first = start_of(blocks, block)
    highs = lows = zeros(LANES) + NOTHING
    for at in range(first, first + size, LANES):
        logs = load(blocks.weights, at, LANES)
        highs, lows = larger(highs, logs), larger(lows, if_less(NOTHING, logs, 0.0 - logs, NOTHING))
    top = np.floor(lane_max(highs)) if lane_max(highs) > NOTHING else 0.0
    wide = blocks.wide[block] = top + lane_max(lows) > _PLAIN_NATS
    if wide:
        blocks.wide[-1] = True
    for at in range(first, first + size, LANES):
        logs = load(blocks.weights, at, LANES) - top
        if wide:
            finite = larger(logs, NOTHING)
            exponents = (finite / LOG_2 - _ROUNDER) + _ROUNDER
            rest = (finite - exponents * _LOG_2_HIGH) - exponents * _LOG_2_LOW
            # Past 2**52 the rest is only rounding error.
            logs = if_less(NOTHING, logs, smaller(larger(rest, -2.0), 2.0), logs)
            store(blocks.exponents, at, exponents)
        store(blocks.weights, at, exp(logs))
    return top


@inlined
def lane_numbers() -> Any:
    return with_lane(with_lane(with_lane(zeros(LANES), 1, 1), 2, 2), 3, 3)


@inlined
def gather(values: Floats, at: int, step: int, count: int, padding: float) -> Any:
    """Return a vector of up to `count` values that lie `step` apart. It reads no others."""
    lanes = zeros(LANES)
    for lane in range(LANES):
        lanes = with_lane(lanes, values[np.uint64(at + min(lane, count - 1) * step)], lane)
    return if_less(lane_numbers(), count, lanes, padding)


@helper
def read_table(
    blocks: Blocks, block: int, address: int, rows: int, columns: int, inner: int, logarithmic: bool
) -> float:
    """Make a block of a model's table, and return the log of what it was divided by.

    The table has the shape (rows / inner, columns, inner), and the block has (rows, padded(columns)).
    """
    values, padding = floats_at(address), -np.inf if logarithmic else 0.0
    at, source, end, row = start_of(blocks, block), 0, inner, 0
    while row < rows:
        column = 0
        while column < columns:
            store(
                blocks.weights, at, gather(values, source + column * inner, inner, columns - column, padding)
            )
            at, column = at + LANES, column + LANES
        source, row = source + 1, row + 1
        if row == end:
            source, end = source + (columns - 1) * inner, end + inner
    if logarithmic:
        return _from_logs(blocks, block, rows * padded(columns))
    return _from_weights(blocks, block, rows * padded(columns)) * LOG_2


@inlined
def plain_exp(logs: Any) -> Any:
    """Return exp(logs) if that is plain, and otherwise something that is not plain either."""
    return exp(if_less(NOTHING, logs, smaller(larger(logs, -2 * _PLAIN_NATS), _PLAIN_NATS), logs))


@inlined
def multiply_plain(weights: Floats, first: int, size: int, other: int) -> bool:
    """Multiply plain weights by others, and return whether they are still plain."""
    plain, i = True, 0
    while i < size:
        product = load(weights, first + i, LANES) * load(weights, other + i, LANES)
        store(weights, first + i, product)
        plain, i = plain & are_plain(product), i + LANES
    return plain


@helper
def multiply(blocks: Blocks, block: int, size: int, other: int) -> float:
    """Multiply a block by another, whether they are plain or wide. Return as `rescale` does."""
    first, start, plain = start_of(blocks, block), start_of(blocks, other), True
    if blocks.wide[block] or blocks.wide[other]:
        for i in range(0, size, LANES):
            a, a_exponents = read_lanes(blocks, first + i, blocks.wide[block])
            b, b_exponents = read_lanes(blocks, start + i, blocks.wide[other])
            store(blocks.weights, first + i, a * b)
            store(blocks.exponents, first + i, a_exponents + b_exponents)
        blocks.wide[block], plain = True, False
    else:
        plain = multiply_plain(blocks.weights, first, size, start)
    return 0.0 if plain else rescale(blocks, block, size)


@inlined
def combine(a: Any, b: Any, maximise: bool) -> Any:
    return larger(a, b) if maximise else a + b


@inlined
def ratios_of(probabilities: Any, message: Any) -> Any:
    """Where a message is zero, so is the probability."""
    return probabilities * (_HEADROOM / larger(message, 2.0**-700))


@inlined
def lane_sums(a: Any, b: Any, c: Any, d: Any) -> Any:
    sums = with_lane(with_lane(a, lane_sum(a), 0), lane_sum(b), 1)
    return with_lane(with_lane(sums, lane_sum(c), 2), lane_sum(d), 3)
