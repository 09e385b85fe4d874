"""Arrays by address, which lets one kernel reach the tables of any number of groups without copying them."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """Return a pointer to index. The caller of the kernel keeps the array alive, and knows its size."""
    pointer = types.CPointer(types.float64)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate
