"""Every use of numba's private hooks: two compilers, the cache and tuples by reference.

A numba that lacks one of these hooks is refused on import. Kernels built without them could be silently wrong.
"""

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import typeof, types
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from raybp.errors import RunError

try:
    from numba._dispatcher import compute_fingerprint
    from numba.core import cgutils
    from numba.core.caching import FunctionCache
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler
    from numba.core.serialize import dumps
    from numba.core.typing.templates import AttributeTemplate

    HOOKS = (
        FunctionCache._load_overload,
        JITCodeLibrary._optimize_final_module,
        JITCodeLibrary.add_ir_module,
        Compiler.compile_extra,
        FunctionCache._index_key,
    )
except (ImportError, AttributeError) as error:
    raise RunError(
        f"raybp cannot compile its kernels with numba {numba.__version__} ({error}). "
        "Install raybp again, which installs a version that it supports."
    ) from error

# Kernels allocate nothing, so they need no reference counts.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

Class = TypeVar("Class", bound=type)


class _HelperCompiler(Compiler):
    """Leaves optimising to the kernel that links a helper in. numba would redo it at every depth of call."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library = _new_library(self, function)
        library._optimize_final_module = lambda: None
        if not self.state.flags.forceinline:
            add_module = library.add_ir_module
            compact = hasattr(function, "compact")
            library.add_ir_module = lambda module: add_module(
                _never_inlined(module, function.__name__, compact)
            )
        return super().compile_extra(function)


class _KernelCompiler(Compiler):
    """Keeps a kernel's copies of its helpers private.

    The process that compiles it would otherwise call the unoptimised ones, which are slower and round
    differently from those that later processes load from the cache.
    """

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library = _new_library(self, function)
        optimize = library._optimize_final_module

        def optimize_and_hide() -> None:
            optimize()
            for each in library._final_module.functions:
                if each.linkage.name == "linkonce_odr":
                    each.linkage = "internal"

        library._optimize_final_module = optimize_and_hide
        return super().compile_extra(function)


def _new_library(compiler: Compiler, function: Callable[..., Any]) -> Any:
    codegen = compiler.state.targetctx.codegen()
    library = compiler.state.library = codegen.create_library(function.__qualname__)
    library.enable_object_caching()
    return library


def _never_inlined(module: Any, name: str, compact: bool) -> Any:
    for function in module.functions:
        if name in function.name and function.blocks and "alwaysinline" not in function.attributes:
            function.attributes.add("noinline")
            if compact:
                function.attributes.add("optsize")
    return module


class _CheckedFiles:
    """Stands in for numba's cache files, which crash the process if they are damaged. These carry a checksum."""

    def __init__(self, folder: str, name: str, wait: Callable[[Path], object]) -> None:
        self._stem, self._wait = Path(folder, name), wait

    def _path(self, key: Any) -> Path:
        _, processor, _ = key
        return self._stem.with_suffix(
            f".{hashlib.sha256(f'{processor}{numba.__version__}'.encode()).hexdigest()[:10]}.nbc"
        )

    def load(self, key: Any) -> Any:
        if (found := self._read(key)) is not None:
            return found
        self._wait(self._stem.parent)
        return self._read(key)

    def _read(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            content = self._path(key).read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return pickle.loads(content[32:])
        return None

    def save(self, key: Any, compiled: Any) -> None:
        content, path = dumps(compiled), self._path(key)
        temporary = path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # On a full disk, the next process compiles again.
            try:
                temporary.write_bytes(hashlib.sha256(content).digest() + content)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)


def compile_helper(function: Callable[..., Any], **options: Any) -> Any:
    """Return a function for kernels to call. numba would compile it anew for each constant that it is given."""
    dispatcher = numba.njit(pipeline_class=_HelperCompiler, **options)(function)
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template(tuple(map(types.unliteral, given)), named)
    return dispatcher


def compile_kernel(
    function: Callable[..., Any],
    signature: tuple[Any, ...],
    name: str,
    turn: Callable[[Path | None], contextlib.AbstractContextManager[None]],
    **options: Any,
) -> tuple[Any, int]:
    """Return a function compiled for one signature, and its address. In the cache, `name` must identify its code.

    turn: is given the cache's folder if the code is not there, and is held until it is.
    """
    function.__qualname__ = name  # Its symbols must differ from those of other variants in the cache.
    dispatcher = numba.njit(pipeline_class=_KernelCompiler, **OPTIONS, **options)(function)
    with contextlib.ExitStack() as held:
        try:
            dispatcher.enable_caching()
        except RuntimeError:  # No folder can be written, so each process compiles for itself.
            held.enter_context(turn(None))
        else:
            cache, stem = dispatcher._cache, f"{name}-{sys.implementation.cache_tag}"
            cache._cache_file = _CheckedFiles(cache.cache_path, stem, lambda at: held.enter_context(turn(at)))
            # numba would first import all that it can compile, and scipy: a third of a short command's time.
            # A kernel that counts no references links to none of it.
            cache.load_overload = cache._load_overload
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    compiled = dispatcher.overloads[signature]
    return _typing_tuples_once(dispatcher, signature), compiled.library.get_pointer_to_function(
        compiled.fndesc.llvm_func_name
    )


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """Call a kernel that returns an int, without compiling it in. The arguments must have exactly its types."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        kind = context.call_conv.get_function_type(types.int64, arguments.types)
        function = builder.inttoptr(given[0], kind.as_pointer())
        values = cgutils.unpack_tuple(builder, given[1])
        return context.call_conv.call_function(builder, function, types.int64, arguments.types, values)[1]

    return types.int64(types.int64, arguments), generate


def _typing_tuples_once(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """Go past the dispatcher with arguments of types that it has accepted before.

    It types every field of a tuple on every call, which costs far more than the call itself.
    """
    positions = [i for i, each in enumerate(signature) if isinstance(each, Reference)]
    if not positions:
        return dispatcher
    compiled, accepted = dispatcher.overloads[signature].entry_point, set()

    def call(*arguments: Any) -> Any:
        others, key = list(arguments), b""
        try:
            for i in positions:
                key += others[i].fingerprint
                others[i] = None
            key += compute_fingerprint(tuple(others))
        except NotImplementedError:  # A value of an unusual type, such as an enum.
            return dispatcher(*arguments)
        if key in accepted:
            return compiled(*arguments)
        result = dispatcher(*arguments)
        accepted.add(key)
        return result

    return call


class Reference(types.Type):
    """A pointer to a named tuple. By value, a tuple of 20 arrays is 140 arguments to every helper."""

    def __init__(self, fields: types.BaseNamedTuple) -> None:
        self.fields = fields
        super().__init__(f"Reference({fields})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return self.fields.instance_class.__name__, ()


def by_reference(named_tuple: Class) -> Class:
    """Make kernels take this NamedTuple as a pointer. They can read its fields, but not build one."""
    # Instances of a subclass remember the fingerprint of their types, and their form in a kernel. Copies do not.
    members = {name: getattr(named_tuple, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"fingerprint": cached_property(compute_fingerprint), "__getstate__": lambda _: None}
    subclass = type(named_tuple.__name__, (named_tuple,), members | {"by_reference": True})

    @typeof_impl.register(subclass)
    def _type_of(value: Any, _: Any) -> Reference:
        return Reference(types.BaseTuple.from_types([typeof(field) for field in value], subclass))

    return cast(Class, subclass)


@register_model(Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.fields).get_value_type().as_pointer())


@unbox(Reference)
def _unbox(reference: Reference, value: Any, boxing: Any) -> NativeValue:
    """Convert a tuple once, and keep the result on it as bytes, since that takes longer than a small kernel's work.

    The tuple holds its arrays, so their addresses last as long as it does.
    """
    builder, python, kind = boxing.builder, boxing.pyapi, boxing.context.get_value_type(reference.fields)

    def call(name: str, *given: Any) -> Any:
        signature = ir.FunctionType(python.pyobj, [each.type for each in given])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), given)

    kept, pointer = (
        cgutils.alloca_once(builder, each, zfill=True) for each in (python.pyobj, kind.as_pointer())
    )
    own = python.object_getattr_string(value, "__dict__")
    key = call("PyUnicode_FromString", boxing.context.insert_const_string(builder.module, "unboxed"))
    with builder.if_then(cgutils.is_not_null(builder, own)):
        builder.store(python.dict_getitem(own, key), kept)
        with builder.if_then(cgutils.is_null(builder, builder.load(kept)), likely=False):
            native = boxing.unbox(reference.fields, value)
            with builder.if_then(builder.not_(native.is_error)):
                start = builder.bitcast(cgutils.alloca_once_value(builder, native.value), python.cstring)
                size = python.py_ssize_t(boxing.context.get_abi_sizeof(kind))
                content = python.bytes_from_string_and_size(start, size)
                with builder.if_then(cgutils.is_not_null(builder, content)):
                    # Another thread's bytes must stay, if it came first.
                    builder.store(call("PyDict_SetDefault", own, key, content), kept)
                    python.decref(content)
    python.decref(own)
    python.decref(key)
    failed = cgutils.is_null(builder, builder.load(kept))
    with builder.if_then(builder.not_(failed)):
        builder.store(builder.bitcast(python.bytes_as_string(builder.load(kept)), kind.as_pointer()), pointer)
    return NativeValue(builder.load(pointer), failed)


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> types.Type:
        return reference.fields[reference.fields.fields.index(name)]


@lower_getattr_generic(Reference)
def _load_field(context: Any, builder: Any, reference: Reference, pointer: Any, name: str) -> Any:
    field = builder.load(cgutils.gep_inbounds(builder, pointer, 0, reference.fields.fields.index(name)))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))  # Lets loops hoist the load.
    return field
