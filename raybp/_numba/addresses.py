"""Arrays and kernels by address. One kernel can then reach any number of tables without copying them."""

from typing import Any

from llvmlite import ir

from raybp._numba.deferred import compat, intrinsic, types


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """Return a pointer to index. The caller of the kernel keeps the array alive, and knows its size."""
    pointer = types.CPointer(types.float64)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """Call a kernel that returns an int, without compiling it in. The arguments must have exactly its types."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        kind = context.call_conv.get_function_type(types.int64, arguments.types)
        function = builder.inttoptr(given[0], kind.as_pointer())
        values = compat.cgutils.unpack_tuple(builder, given[1])
        return context.call_conv.call_function(builder, function, types.int64, arguments.types, values)[1]

    return types.int64(types.int64, arguments), generate


@intrinsic
def call_priority(_: Any, address: Any, residual: Any, sent: Any) -> Any:
    """Call the C function double(double, int64) at an address."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        kind = ir.FunctionType(given[1].type, [each.type for each in given[1:]])
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), given[1:])

    return types.float64(types.int64, types.float64, types.int64), generate
