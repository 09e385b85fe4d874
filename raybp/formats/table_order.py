"""Why pyAgrum's XDSL and UAI files are refused.

pyAgrum reads and writes both with the first parent fastest. A network built there comes out in that order,
while a right file that only passed through it comes out right, and nothing tells the two apart.
"""

import numpy as np

from raybp.arrays import Floats

PYAGRUM_REFUSAL = (
    "pyAgrum wrote this file, and it orders a table's variables differently from the format. "
    "Load it in pyAgrum and use raybp.interop.from_pyagrum, or save a belief network there as .bifxml. "
    "If the tables are in the format's own order, delete {mark} from the file."
)


def depends_on_parent_order(table: Floats) -> bool:
    """Whether a conditional table would differ if its rows were listed with the first parent fastest."""
    reversed_parents = [*reversed(range(table.ndim - 1)), table.ndim - 1][: table.ndim]
    return not np.array_equal(table.ravel(), table.transpose(reversed_parents).ravel())
