"""Compiling for a GPU, and every use of numba-cuda's private hooks. It needs no GPU, and no simulator."""

from collections.abc import Callable
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

from cuda.core import Linker, LinkerOptions, ObjectCode
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, dispatcher, types
from numba.cuda.compiler import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.extending import intrinsic
from numba.cuda.np.numpy_support import from_dtype

from raybp._numba.gpu import threads
from raybp._numba.gpu.rebinding import Rebinder
from raybp._numba.gpu.spans import Span, pointer_to
from raybp._numba.machine_code import MachineCode
from raybp._numba.signatures import argument_types

_LONG = ir.IntType(64)


def compile_kernel(
    function: Callable[..., Any],
    replacements: tuple[Any, ...],
    capability: tuple[int, int],
    bounds: tuple[int, int],
) -> MachineCode:
    """Return a kernel's machine code for GPUs of this compute capability.

    bounds: the most threads in a block, and the fewest blocks that must fit on a multiprocessor.
    """
    signature = argument_types(function, types, lambda dtype, _: Span(from_dtype(dtype)), lambda named: named)
    device, compile_ir = SimpleNamespace(compute_capability=capability), nvvm.compile_ir
    with (
        global_compiler_lock,
        # numba-cuda would ask the GPU at hand what to compile a helper for, and link it in once for each caller.
        mock.patch.object(dispatcher, "get_current_device", lambda: device),
        mock.patch.object(nvvm, "compile_ir", lambda texts, **rest: compile_ir(_last_copies(texts), **rest)),
    ):
        kernel = _rebinder(replacements).rebound(function)
        ptx = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=bounds)[0]
    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
    return MachineCode([bytes(cubin.code)], ptx.split(".entry ")[1].split("(")[0], [])


def _last_copies(modules: list[str]) -> list[str]:
    """A helper is linked only if it comes after its callers."""
    return list(dict.fromkeys(modules[::-1]))[::-1]


@cache
def _rebinder(replacements: tuple[Any, ...]) -> Rebinder:
    """Kernels share their helpers, whose code is the same for every GPU until it is linked into one."""
    return Rebinder(dict(replacements) | _THREADS, _compile_helper)


def _compile_helper(function: FunctionType, inlined: bool) -> Any:
    """numba would compile it anew for each constant that it is given."""
    helper = cuda.jit(function, device=True, forceinline=inlined)
    template = helper.get_call_template
    helper.get_call_template = lambda given, named: template(tuple(map(types.unliteral, given)), named)
    return helper


def _own_array(dtype: Any) -> Any:
    @intrinsic
    def own_array(_: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            data = cgutils.alloca_once(builder, context.get_data_type(dtype), size.literal_value)
            return cgutils.pack_struct(builder, [data, given[0]])

        return (Span(dtype)(size), generate) if isinstance(size, types.Literal) else None

    return own_array


@intrinsic
def _constants(_: Any, values: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        entry, module = context.get_data_type(like.dtype), builder.module
        content = ir.Constant.literal_array([entry(each.literal_value) for each in values])
        array = ir.GlobalVariable(module, content.type, module.get_unique_name("constants"))
        array.linkage, array.global_constant, array.initializer = "internal", True, content
        return cgutils.pack_struct(builder, [builder.bitcast(array, entry.as_pointer()), _LONG(len(values))])

    return (like(values, like), generate) if isinstance(values[0], types.Literal) else None


@intrinsic
def _replaced(_: Any, named: Any, name: Any, value: Any) -> Any:
    if not isinstance(name, types.Literal):
        return None  # numba then tries again with the constant.
    at, kinds = named.fields.index(name.literal_value), list(named.types)
    kinds[at] = types.unliteral(value)
    result = types.BaseTuple.from_types(kinds, named.instance_class)

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        fields = cgutils.unpack_tuple(builder, given[0])
        return context.make_tuple(builder, result, [*fields[:at], given[2], *fields[at + 1 :]])

    return result(named, name, kinds[at]), generate


def _atomic(operation: str) -> Any:
    """Floats that are not negative order as their bits do, and only integers have an atomic maximum."""

    @intrinsic
    def atomic(_: Any, span: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            place = builder.bitcast(pointer_to(builder, span, *given[:2]), _LONG.as_pointer())
            return builder.atomic_rmw(operation, place, builder.bitcast(given[2], _LONG), "monotonic")

        return types.int64(span, types.int64, span.dtype), generate

    return atomic


def _warp_max(value: float) -> float:
    for step in range(5):
        value = max(value, cuda.shfl_xor_sync(0xFFFFFFFF, value, 1 << step))
    return 0.0 if cuda.laneid else value


_THREADS = {
    threads.position: lambda: cuda.grid(2),
    threads.grid_size: lambda: cuda.gridsize(2),
    threads.own_floats: _own_array(types.float64),
    threads.own_longs: _own_array(types.int64),
    threads.constants: _constants,
    threads.replaced: _replaced,
    threads.atomic_add: _atomic("add"),
    threads.atomic_max: _atomic("max"),
    threads.warp_max: _warp_max,
}
