"""Short vectors of floats held in registers. numba vectorises long loops, but not a handful of states.

Vectors take + - * / with each other and with floats, and the lanewise functions take either. Only `if_less` and
`all_less` may be given NaN.
"""

from functools import reduce
from typing import Any

from llvmlite import ir

from raybp._numba.deferred import compat, intrinsic, literal_intrinsic, types

_DOUBLE, _LONG, _INDEX = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_NO_NAN = ("nnan", "nsz")


def _is_vector(kind: Any) -> bool:
    return hasattr(kind, "lanes")


def _widest(*kinds: Any) -> Any:
    return next(filter(_is_vector, kinds), types.float64)


def _call(builder: Any, name: str, result: Any, arguments: list[Any], flags: tuple[str, ...]) -> Any:
    last = arguments[-1].type
    name += f".v{last.count}f64" if isinstance(last, ir.VectorType) else ".f64"
    signature = ir.FunctionType(result, [each.type for each in arguments])
    function = compat.cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, fastmath=flags)


def widened(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if _is_vector(given):
        return value
    value = context.cast(builder, value, given, types.float64)
    if not _is_vector(wanted):
        return value
    first = builder.insert_element(ir.Constant(ir.VectorType(_DOUBLE, wanted.lanes), None), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INDEX, wanted.lanes), None))


def _lanewise(emit: Any) -> Any:
    @intrinsic
    def operation(_: Any, a: Any, b: Any) -> Any:
        result = _widest(a, b)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            operands = (widened(context, builder, value, given, result) for value, given in pairs)
            return emit(builder, *operands)

        return result(a, b), generate

    return operation


# The maximum of floats or vectors. On floats, a loop that reduces with it can be vectorised.
larger = _lanewise(lambda builder, a, b: _call(builder, "llvm.maxnum", a.type, [a, b], _NO_NAN))
smaller = _lanewise(lambda builder, a, b: _call(builder, "llvm.minnum", a.type, [a, b], _NO_NAN))
filled = _lanewise(lambda builder, _, value: value)  # filled(like, value) is as wide as `like`.


@intrinsic
def square_root(_: Any, x: Any) -> Any:
    return x(x), lambda _, builder, __, given: _call(builder, "llvm.sqrt", given[0].type, list(given), ())


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return, lane by lane, `then` if a < b, and else `otherwise`."""
    result = _widest(a, b, then, otherwise)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        x, y, *choices = (widened(context, builder, value, given, result) for value, given in pairs)
        return builder.select(builder.fcmp_ordered("<", x, y), *choices)

    return result(a, b, then, otherwise), generate


def _part(builder: Any, vector: Any, first: int) -> Any:
    return builder.shuffle_vector(
        vector, vector, ir.Constant(ir.VectorType(_INDEX, 4), list(range(first, first + 4)))
    )


@intrinsic
def all_less(_: Any, a: Any, b: Any) -> Any:
    kind = _widest(a, b)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        a, b = (widened(context, builder, *pair, kind) for pair in pairs)
        lanes = getattr(kind, "lanes", 1)
        # LLVM would pack the results of a wider comparison together, with several slow shuffles.
        parts = (
            [(_part(builder, a, at), _part(builder, b, at)) for at in range(0, lanes, 4)]
            if lanes > 4
            else [(a, b)]
        )
        less, bits = (
            reduce(builder.and_, (builder.fcmp_ordered("<", *each) for each in parts)),
            ir.IntType(min(lanes, 4)),
        )
        return builder.icmp_unsigned("==", builder.bitcast(less, bits), bits(-1))

    return types.boolean(a, b), generate


@literal_intrinsic
def zeros(_: Any, size: Any) -> Any:
    kind = ir.VectorType(_DOUBLE, size.literal_value)
    return compat.Vector(size.literal_value)(size), lambda *_: ir.Constant(kind, None)


@intrinsic
def width(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: _LONG(vector.lanes)


def _address(context: Any, builder: Any, array_type: Any, array: Any, start: Any, size: int) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), ir.VectorType(_DOUBLE, size).as_pointer())


@literal_intrinsic
def load(_: Any, array: Any, start: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments[:2], size.literal_value), align=8)  # type: ignore[call-arg]

    return compat.Vector(size.literal_value)(array, types.int64, size), generate


@intrinsic
def load_like(_: Any, array: Any, start: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments[:2], like.lanes), align=8)  # type: ignore[call-arg]

    return like(array, types.int64, like), generate


@intrinsic
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2], vector.lanes), align=8)  # type: ignore[call-arg]

    return types.void(array, types.int64, vector), generate


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float64(vector, types.int64), lambda _, builder, __, arguments: builder.extract_element(
        *arguments
    )


@intrinsic
def with_lane(_: Any, vector: Any, value: Any, index: Any) -> Any:
    return vector(vector, types.float64, types.int64), lambda _, builder, __, given: builder.insert_element(
        *given
    )


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fadd", _DOUBLE, [_DOUBLE(-0.0), *arguments], ("reassoc",))

    return types.float64(vector), generate


@intrinsic
def lane_max(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fmax", _DOUBLE, list(arguments), _NO_NAN)

    return types.float64(vector), generate


def on_bits(emit: Any) -> Any:
    """Return a lanewise function of one argument. emit(builder, bits, constant) maps its bits to the result's."""

    @intrinsic
    def operation(_: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = ir.VectorType(_LONG, x.lanes) if _is_vector(x) else _LONG

            def constant(value: int) -> Any:
                return ir.Constant(kind, [value] * x.lanes if _is_vector(x) else value)

            bits = emit(builder, builder.bitcast(arguments[0], kind), constant)
            return builder.bitcast(bits, arguments[0].type)

        return x(x), generate

    return operation
