"""Compiling for a GPU, and every use of numba-cuda's private hooks. It needs no GPU, and no simulator."""

from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, dispatcher, types
from numba.cuda.compiler import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.extending import intrinsic
from numba.cuda.np.numpy_support import from_dtype

from raybp._numba.gpu import threads
from raybp._numba.gpu.device import BLOCK, WARP, Dialect, Kernel
from raybp._numba.gpu.rebinding import Rebinder
from raybp._numba.gpu.spans import Span, pointer_to
from raybp._numba.machine_code import MachineCode
from raybp._numba.signatures import argument_types

HOOKS = dispatcher.get_current_device, dispatcher.CUDADispatcher.compile_device, nvvm.compile_ir
_LONG, _PAIR = ir.IntType(64), ir.VectorType(ir.DoubleType(), 2)


def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> MachineCode:
    """Return a kernel's machine code for GPUs of this compute capability."""
    signature = argument_types(
        kernel.function, types, lambda dtype, _: Span(from_dtype(dtype)), lambda named: named
    )
    device, compile_ir = SimpleNamespace(compute_capability=capability), nvvm.compile_ir
    with (
        global_compiler_lock,
        # numba-cuda would ask the GPU at hand what to compile a helper for, and link it in once for each caller.
        mock.patch.object(dispatcher, "get_current_device", lambda: device),
        mock.patch.object(nvvm, "compile_ir", lambda texts, **rest: compile_ir(_last_copies(texts), **rest)),
    ):
        function = _rebinder(kernel.dialect).rebound(kernel.function)
        ptx = cuda.compile_ptx(function, signature, cc=capability, launch_bounds=(BLOCK, kernel.blocks))[0]
    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
    return MachineCode([bytes(cubin.code)], ptx.split(".entry ")[1].split("(")[0], [])


def _last_copies(modules: list[str]) -> list[str]:
    """A helper is linked only if it comes after its callers."""
    return list(dict.fromkeys(modules[::-1]))[::-1]


@cache
def _rebinder(dialect: Dialect) -> Rebinder:
    """Kernels share their helpers, whose code is the same for every GPU until it is linked into one."""

    def compile_helper(function: FunctionType, inlined: bool) -> Any:
        helper = cuda.jit(function, device=True, forceinline=inlined)
        template, compile_device = helper.get_call_template, helper.compile_device
        # numba would compile it anew for each constant that it is given.
        helper.get_call_template = lambda given, named: template(tuple(map(types.unliteral, given)), named)
        if function.__module__ in dialect.unrolled:
            helper.compile_device = lambda *given: _unrolled(compile_device(*given))
        return helper

    return Rebinder(dict(dialect.replacements) | _THREADS, compile_helper)


def _unrolled(compiled: Any) -> Any:
    """Put the hint on every test. Those of numba's loops end up where LLVM looks for it, and on others it is idle."""
    function = compiled.library.get_function(compiled.fndesc.llvm_func_name)
    module = function.module
    for test in (block.terminator for block in function.blocks):
        if isinstance(test, ir.ConditionalBranch) and not test.metadata:
            hint = module.add_metadata(["llvm.loop.unroll.full"])
            loop = test.metadata["llvm.loop"] = ir.MDValue(module, [], str(len(module.metadata)))
            loop.operands = loop, hint
    return compiled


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


@intrinsic
def _load_pair(_: Any, span: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pair = builder.load(builder.bitcast(pointer_to(builder, span, *given), _PAIR.as_pointer()), align=16)
        floats = [builder.extract_element(pair, _LONG(i)) for i in range(2)]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(types.float64, 2)(span, types.int64), generate


@intrinsic
def _store_pair(_: Any, span: Any, index: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pair = builder.insert_element(
            builder.insert_element(_PAIR(None), given[2], _LONG(0)), given[3], _LONG(1)
        )
        builder.store(
            pair, builder.bitcast(pointer_to(builder, span, *given[:2]), _PAIR.as_pointer()), align=16
        )

    return types.void(span, types.int64, types.float64, types.float64), generate


_THREADS = {
    threads.position: lambda: cuda.grid(2),
    threads.grid_size: lambda: cuda.gridsize(2),
    threads.own_floats: _own_array(types.float64),
    threads.own_longs: _own_array(types.int64),
    threads.constants: _constants,
    threads.replaced: _replaced,
    threads.atomic_add: _atomic("add"),
    threads.atomic_max: _atomic("max"),
    threads.load_pair: _load_pair,
    threads.store_pair: _store_pair,
    threads.sync_warp: lambda: cuda.syncwarp(0xFFFFFFFF),
    threads.warp_size: lambda: WARP,
    threads.shuffle: lambda value, lane: cuda.shfl_sync(0xFFFFFFFF, value, np.int32(lane)),
}
