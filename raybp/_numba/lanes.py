"""Moving records between memory and vectors, so that each lane of a vector works on a record of its own.

`places` is a tuple with a position for each lane.
"""

from typing import Any

from llvmlite import ir

from raybp._numba.deferred import compat, intrinsic, types

_DOUBLE, _LONG, _INDEX = ir.DoubleType(), ir.IntType(64), ir.IntType(32)


def _pointers(context: Any, builder: Any, signature: Any, arguments: Any, count: int = 0) -> list[Any]:
    """Given (array, places, offset), point at each lane's entry, or at `count` floats from there."""
    array, places = signature.args[:2]
    data = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[2]])
    pointers = [builder.gep(data, [builder.extract_value(arguments[1], i)]) for i in range(places.count)]
    kind = ir.VectorType(_DOUBLE, count).as_pointer()
    return [builder.bitcast(each, kind) for each in pointers] if count else pointers


def _shuffled(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INDEX, len(order)), list(order)))


def _joined(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def _alternate(size: int, first: int) -> list[int]:
    """Return the order that takes entry `first` of each pair from two vectors in turn: one instruction."""
    return [at + first + side for at in range(0, size, 2) for side in (0, size)] if size > 1 else [first]


@intrinsic
def spaced(_: Any, like: Any, first: Any, step: Any) -> Any:
    """Return the places first, first + step and so on, one for each lane of `like`."""
    result = types.UniTuple(types.int64, like.lanes)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = [builder.add(arguments[1], builder.mul(arguments[2], _LONG(i))) for i in range(like.lanes)]
        return context.make_tuple(builder, result, places)

    return result(like, types.int64, types.int64), generate


@intrinsic
def look_up(_: Any, array: Any, places: Any, offset: Any) -> Any:
    """Return the places that an array of 32-bit integers, none negative, holds at these."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = _pointers(context, builder, signature, arguments)
        return context.make_tuple(builder, places, [builder.zext(builder.load(p), _LONG) for p in pointers])

    return places(array, places, types.int64), generate


@intrinsic
def row_lengths(_: Any, starts: Any, row: Any, like: Any) -> Any:
    """Return the lengths of consecutive rows, one for each lane, and the largest. starts: 32-bit integers."""
    kind, result = ir.VectorType(_INDEX, like.lanes), types.Tuple([like, types.int64])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.gep(context.make_array(starts)(context, builder, arguments[0]).data, [arguments[1]])
        firsts, ends = (builder.bitcast(builder.gep(data, [_LONG(i)]), kind.as_pointer()) for i in (0, 1))
        lengths = builder.sub(builder.load(ends, align=4), builder.load(firsts, align=4))
        name, reducing = f"llvm.vector.reduce.umax.v{like.lanes}i32", ir.FunctionType(_INDEX, [kind])
        most = builder.call(compat.cgutils.get_or_insert_function(builder.module, reducing, name), [lengths])
        floats = builder.sitofp(lengths, ir.VectorType(_DOUBLE, like.lanes))
        return context.make_tuple(builder, result, [floats, builder.zext(most, _LONG)])

    return result(starts, types.int64, like), generate


@intrinsic
def gather(_: Any, array: Any, places: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = _pointers(context, builder, signature, arguments, 1)
        return _joined(builder, [builder.load(each, align=8) for each in pointers])

    return compat.Vector(places.count)(array, places, types.int64), generate


@intrinsic
def scatter(_: Any, array: Any, places: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for i, pointer in enumerate(_pointers(context, builder, signature, arguments)):
            builder.store(builder.extract_element(arguments[3], _INDEX(i)), pointer)

    return types.void(array, places, types.int64, vector), generate


@intrinsic
def gather_pair(_: Any, array: Any, places: Any, offset: Any) -> Any:
    """Gather at `offset` and at the next, for about the cost of one."""
    size, result = places.count, types.UniTuple(compat.Vector(places.count), 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = [builder.load(each, align=8) for each in _pointers(context, builder, signature, arguments, 2)]
        even, odd = _joined(builder, pairs[::2]), _joined(builder, pairs[1::2] or pairs)
        vectors = [_shuffled(builder, even, odd, _alternate(size, first)) for first in (0, 1)]
        return context.make_tuple(builder, result, vectors)

    return result(array, places, types.int64), generate


@intrinsic
def scatter_pair(_: Any, array: Any, places: Any, offset: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for i, pointer in enumerate(_pointers(context, builder, signature, arguments, 2)):
            builder.store(_shuffled(builder, arguments[3], arguments[4], [i, i + a.lanes]), pointer, align=8)

    return types.void(array, places, types.int64, a, b), generate


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose each 4 x 4 block of four vectors."""
    size = vectors[0].type.count
    pairs = [
        _shuffled(builder, vectors[i], vectors[i + 1], _alternate(size, first))
        for i in (0, 2)
        for first in (0, 1)
    ]
    halves = [[at + half + i for at in range(0, size, 4) for i in (0, 1, size, size + 1)] for half in (0, 2)]
    return [_shuffled(builder, pairs[first], pairs[first + 2], order) for order in halves for first in (0, 1)]


@intrinsic
def gather_four(_: Any, array: Any, places: Any, offset: Any) -> Any:
    """Gather at `offset` and at the next three. Fewer than four lanes get nothing."""
    result = types.UniTuple(compat.Vector(places.count), 4)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if places.count < 4:
            return context.get_constant_null(result)
        fours = [builder.load(each, align=8) for each in _pointers(context, builder, signature, arguments, 4)]
        rows = _transposed(builder, [_joined(builder, fours[i::4]) for i in range(4)])
        return context.make_tuple(builder, result, rows)

    return result(array, places, types.int64), generate


@intrinsic
def scatter_four(_: Any, array: Any, places: Any, offset: Any, vectors: Any) -> Any:
    """Undo `gather_four`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if places.count >= 4:
            rows = _transposed(builder, [builder.extract_value(arguments[3], i) for i in range(4)])
            for i, pointer in enumerate(_pointers(context, builder, signature, arguments, 4)):
                four = _shuffled(builder, rows[i % 4], rows[i % 4], range(i - i % 4, i - i % 4 + 4))
                builder.store(four, pointer, align=8)

    return types.void(array, places, types.int64, vectors), generate


def _prefetching(to_write: bool) -> Any:
    @intrinsic
    def operation(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(array)(context, builder, arguments[0]).data
            pointer = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INDEX, _INDEX, _INDEX])
            function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
            builder.call(function, [pointer, _INDEX(int(to_write)), _INDEX(3), _INDEX(1)])

        return types.void(array, types.int64), generate

    return operation


# Each starts to bring an entry into the cache, and any index is safe. The second also takes it from other cores'
# caches, which a store would otherwise wait for.
prefetch, prefetch_to_write = _prefetching(False), _prefetching(True)
