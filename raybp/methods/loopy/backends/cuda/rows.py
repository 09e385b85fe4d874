"""Kernels that fill, move and sum arrays on a GPU. `rows` has `count` entries for each case."""

from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import Kernel, gpu
from raybp._numba.gpu.threads import grid_size, position
from raybp.arrays import Floats, Longs


def launch(kernel: Kernel, items: int, cases: int, *arguments: Any) -> None:
    """Launch a kernel that needs none of the shared scratch."""
    gpu().launch(kernel, items, cases, tuning.GPU_WAVES * gpu().most_threads, *arguments)


@Kernel
def fill(rows: Floats, count: int, first: int, value: float, keeps_finite: bool) -> None:
    """Fill each row from `first` on. keeps_finite: only where it is zero or infinite."""
    start, case = position()
    for at in range(case * count + first + start, (case + 1) * count, grid_size()[0]):
        if not (keeps_finite and 0.0 < abs(rows[at]) < np.inf):
            rows[at] = value


@Kernel
def repeat(row: Floats, rows: Floats) -> None:
    start, case = position()
    for at in range(start, row.size, grid_size()[0]):
        rows[case * row.size + at] = row[at]


@Kernel
def add_to_columns(rows: Floats, count: int, columns: Longs, values: Floats, step: int) -> None:
    """Add values to distinct columns, or to all if none is listed. step: between the values of two cases."""
    start, case = position()
    for i in range(start, columns.size or count, grid_size()[0]):
        rows[case * count + (columns[i] if columns.size else i)] += values[case * step + i]


@Kernel
def take_columns(rows: Floats, count: int, columns: Longs, out: Floats) -> None:
    start, case = position()
    for i in range(start, columns.size, grid_size()[0]):
        out[case * columns.size + i] = rows[case * count + columns[i]]


@Kernel
def add_up(rows: Floats, count: int, used: int, sums: Floats, width: int) -> None:
    """Add up each row's first `used` entries to `width` sums, in a fixed order."""
    start, case = position()
    for first in range(start, width, grid_size()[0]):
        total = 0.0
        for at in range(case * count + first, case * count + used, width):
            total += rows[at]
        sums[case * width + first] = total


@Kernel
def transpose(tables: Floats, size: int, out: Floats, first: int, step: int) -> None:
    """Write entry e of table t to out[first + t + e * step]."""
    for at in range(position()[0], tables.size, grid_size()[0]):
        out[first + at // size + at % size * step] = tables[at]
