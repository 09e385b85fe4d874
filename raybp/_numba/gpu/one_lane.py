"""What `vectors`, `lanes` and `elementary` mean on a GPU, where a vector is one float and its places are one."""

import math
from typing import Any

import numpy as np

from raybp._numba import elementary, lanes, vectors


def _if_less(a: float, b: float, then: float, otherwise: float) -> float:
    return np.float64(then if a < b else otherwise)


def _store(array: Any, start: int, value: float) -> None:
    array[start] = value


def _rough_inverse(x: float) -> float:
    return np.int64((2046 << 52) - (np.float64(x).view(np.int64) & (2047 << 52))).view(np.float64)


ONE_LANE: dict[Any, Any] = {
    vectors.larger: lambda a, b: np.float64(a if a > b else b),
    vectors.smaller: lambda a, b: np.float64(a if a < b else b),
    vectors.filled: lambda like, value: np.float64(value),
    vectors.square_root: lambda x: np.float64(math.sqrt(x)),
    vectors.if_less: _if_less,
    vectors.all_less: lambda a, b: a < b,
    vectors.zeros: lambda size: 0.0,
    vectors.width: lambda like: 1,
    vectors.load_like: lambda array, start, like: array[start],
    vectors.store: _store,
    vectors.lane_sum: lambda x: x,
    vectors.lane_max: lambda x: x,
    lanes.spaced: lambda like, first, step: (np.int64(first),),
    lanes.look_up: lambda array, places, offset: (np.int64(array[places[0] + offset]),),
    lanes.gather: lambda array, places, offset: array[places[0] + offset],
    lanes.gather_pair: lambda array, places, at: (array[places[0] + at], array[places[0] + at + 1]),
    lanes.prefetch: lambda array, index: None,
    elementary.exp: lambda x: np.float64(math.exp(x) if x > -700.0 else 0.0),
    elementary.log: lambda x: np.log(x),
    elementary.magnitude: lambda x: abs(x),
    elementary.rough_inverse: _rough_inverse,
}
