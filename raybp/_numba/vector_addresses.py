"""Vectors by address. LLVM does not join loads of single floats from a pointer into one."""

from typing import Any

from llvmlite import ir

from raybp._numba.deferred import compat, literal_intrinsic, types


@literal_intrinsic
def load_at(_: Any, address: Any, size: Any) -> Any:
    """As for `floats_at`, the caller of the kernel keeps the array alive, and knows its size."""
    pointer = ir.VectorType(ir.DoubleType(), size.literal_value).as_pointer()

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], pointer), align=8)

    return compat.Vector(size.literal_value)(types.int64, size), generate
