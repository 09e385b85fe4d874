"""Compiling, and every use of numba's private hooks. It is imported only when a kernel is not in the cache.

A numba that lacks one of these hooks is refused on import. Kernels built without them could be silently wrong.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.extending import intrinsic as intrinsic

from raybp._numba.entry import write_entry
from raybp._numba.machine_code import MachineCode
from raybp._numba.signatures import argument_types
from raybp._numba.vector_type import Vector as Vector
from raybp.errors import RunError

try:
    from numba.core import cgutils
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler
    from numba.core.registry import cpu_target
    from numba.core.typing.templates import AttributeTemplate

    HOOKS = (
        JITCodeLibrary._optimize_final_module,
        JITCodeLibrary._get_compiled_object,
        JITCodeLibrary.add_ir_module,
        Compiler.compile_extra,
    )
except (ImportError, AttributeError) as error:
    raise RunError(
        f"raybp cannot compile its kernels with numba {numba.__version__} ({error}). "
        "Install raybp again, which installs a version that it supports."
    ) from error

_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,  # Kernels allocate nothing, so they need no reference counts.
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    # Of the fast-math flags only fused multiply-add is safe everywhere: the others assume no infinities, or
    # reorder products into underflow.
    "fastmath": {"contract"},
}


class _HelperCompiler(Compiler):
    """Leaves optimising to the kernel that links a helper in. numba would redo it at every depth of call."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        codegen = self.state.targetctx.codegen()
        library = self.state.library = codegen.create_library(function.__qualname__)
        library.enable_object_caching()
        library._optimize_final_module = lambda: None
        if not self.state.flags.forceinline:
            add_module = library.add_ir_module
            compact = hasattr(function, "compact")
            library.add_ir_module = lambda module: add_module(
                _never_inlined(module, function.__name__, compact)
            )
        return super().compile_extra(function)


def _never_inlined(module: Any, name: str, compact: bool) -> Any:
    for function in module.functions:
        if name in function.name and function.blocks and "alwaysinline" not in function.attributes:
            function.attributes.add("noinline")
            if compact:
                function.attributes.add("optsize")
    return module


def compile_helper(function: Callable[..., Any], **options: Any) -> Any:
    """Return a function for kernels to call. numba would compile it anew for each constant that it is given."""
    dispatcher = numba.njit(pipeline_class=_HelperCompiler, **_OPTIONS | options)(function)
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template(tuple(map(types.unliteral, given)), named)
    return dispatcher


def compile_kernel(function: Callable[..., Any]) -> MachineCode:
    """Compile a function for the one signature that its annotations give."""
    signature = argument_types(function, types, _array_type, Reference)
    with numba.core.compiler_lock.global_compiler_lock:
        compiled = numba.njit([signature], **_OPTIONS)(function).overloads[signature]
        assert not compiled.library.has_dynamic_globals, (
            "A cached kernel cannot hold this process's addresses."
        )
        context = compiled.target_context
        entry, module = context.codegen().create_library("entry"), context.create_module("entry")
        write_entry(context, module, compiled, function.__name__)
        entry.enable_object_caching()
        entry.add_ir_module(module)
        entry.finalize()
        functions = compiled.library._final_module.functions
        needs = [each.name for each in functions if each.is_declaration and not each.name.startswith("llvm.")]
        objects = [each._get_compiled_object() for each in (compiled.library, entry)]
    return MachineCode(objects, compiled.fndesc.llvm_func_name, needs)


def provide_symbols() -> None:
    """Tell LLVM of the functions that numba brings."""
    cpu_target.target_context.refresh()


def type_of(value: Any) -> types.Type:
    cpu_target.typing_context.refresh()
    return value if isinstance(value, types.Type) else cpu_target.typing_context.resolve_value_type(value)


def _array_type(dtype: np.dtype, readonly: bool) -> types.Type:
    return types.Array(numba.from_dtype(dtype), 1, "C", readonly=readonly)


class Reference(types.Type):
    """A pointer to a named tuple."""

    def __init__(self, referent: types.BaseNamedTuple) -> None:
        self.referent = referent
        super().__init__(f"Reference({referent})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return self.referent.instance_class.__name__, ()


@register_model(Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.referent).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> types.Type:
        return reference.referent[reference.referent.fields.index(name)]


@lower_getattr_generic(Reference)
def _load_field(context: Any, builder: Any, reference: Reference, pointer: Any, name: str) -> Any:
    field = builder.load(cgutils.gep_inbounds(builder, pointer, 0, reference.referent.fields.index(name)))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))  # Lets loops hoist the load.
    return field
