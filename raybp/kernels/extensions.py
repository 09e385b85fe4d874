"""Two things that kernels need and numba lacks: tuples by reference, and arrays on the stack."""

from typing import Any, TypeVar

from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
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

Class = TypeVar("Class", bound=type)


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

    @typeof_impl.register(named_tuple)
    def _type_of(value: Any, _: Any) -> Reference:
        return Reference(types.BaseTuple.from_types([typeof(field) for field in value], named_tuple))

    named_tuple.by_reference = True  # type: ignore[attr-defined]
    return named_tuple


@register_model(Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.fields).get_value_type().as_pointer())


@unbox(Reference)
def _unbox(reference: Reference, value: Any, boxing: Any) -> NativeValue:
    native = boxing.unbox(reference.fields, value)
    pointer = cgutils.alloca_once_value(boxing.builder, native.value)
    return NativeValue(pointer, native.is_error, native.cleanup)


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


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, size: Any) -> Any:
    """Return an array of a constant number of floats. The compiler knows that nothing else points there."""
    array_type = types.float64[::1]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, eight = context.make_array(array_type)(context, builder), context.get_constant(types.intp, 8)
        data = cgutils.alloca_once(builder, ir.ArrayType(ir.DoubleType(), size.literal_value))
        data.align = 64
        shape = [context.get_constant(types.intp, size.literal_value)]
        data = builder.bitcast(data, array.data.type)
        context.populate_array(array, data=data, shape=shape, strides=[eight], itemsize=eight, meminfo=None)
        return array._getvalue()

    return array_type(size), generate
