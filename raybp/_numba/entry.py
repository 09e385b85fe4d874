"""The code through which Python calls a kernel. numba's own needs numba loaded, and is slow on large tuples.

It checks and converts the arguments, and releases the interpreter lock for the call.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.np.numpy_support import as_dtype

from raybp._numba.machine_code import CLASSES, ENTRY

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POINTER = _BYTE.as_pointer()
# Where the fields of PyObject, PyArrayObject and PyArray_Descr lie, in the binary interface of numpy 2.
_HEAD = object.__basicsize__
_TYPE, _DATA, _DIMENSIONS, _SHAPE, _DTYPE, _FLAGS = (_HEAD + at for at in (-8, 0, 8, 16, 40, 48))
_KIND, _BYTE_ORDER, _ITEM_SIZE = (_HEAD + at for at in (8, 10, 24))
_CONTIGUOUS_AND_ALIGNED, _WRITABLE = 0x101, 0x400


def write_entry(context: Any, module: Any, compiled: Any, name: str) -> None:
    """Add entry(CLASSES, arguments) to a module."""
    function = ir.Function(module, ir.FunctionType(_POINTER, [_POINTER, _POINTER]), ENTRY)
    builder, signature = ir.IRBuilder(function.append_basic_block()), compiled.signature
    python = context.get_python_api(builder)
    reader = _ArgumentReader(context, builder, python, function.args[0])
    arguments = reader.items(function.args[1], signature.args, name, range(len(signature.args)))
    thread = python.save_thread()
    status, result = context.call_conv.call_function(
        builder,
        context.declare_function(module, compiled.fndesc),
        signature.return_type,
        signature.args,
        arguments,
    )
    python.restore_thread(thread)
    reader.require(builder.not_(status.is_error), f"The kernel {name} failed.", RuntimeError)
    builder.ret(python.from_native_value(signature.return_type, result))


class _ArgumentReader:
    def __init__(self, context: Any, builder: Any, python: Any, classes: Any) -> None:
        self._context, self._builder, self._python, self._classes = context, builder, python, classes
        self._is_array = self._write_array_check()
        self._room: Any = None  # Where the next tuple goes, if not on the stack.

    def require(self, condition: Any, message: str, error: type = TypeError) -> None:
        with self._builder.if_then(self._builder.not_(condition), likely=False):
            self._python.err_set_string(self._class(error), message)
            self._builder.ret(_POINTER(None))

    def items(self, given: Any, kinds: Any, name: str, fields: Any) -> list[Any]:
        size = self._python.tuple_size(given)
        self.require(
            self._builder.icmp_signed("==", size, size.type(len(kinds))), f"{name} needs {len(kinds)} values."
        )
        return [
            self._value(self._python.tuple_getitem(given, i), kind, f"{name}[{field}]")
            for i, (kind, field) in enumerate(zip(kinds, fields, strict=True))
        ]

    def _class(self, which: type) -> Any:
        return self._python.tuple_getitem(self._classes, CLASSES.index(which))

    def _value(self, given: Any, kind: Any, name: str) -> Any:
        context, builder, python = self._context, self._builder, self._python
        if isinstance(kind, types.Array):
            return self._array(given, kind, name)
        if isinstance(kind, types.BaseNamedTuple):
            return context.make_tuple(builder, kind, self.items(given, kind.types, name, kind.fields))
        if hasattr(kind, "referent"):
            if kind.referent.fields[0] == "converted":
                return self._converted_once(given, kind.referent, name)
            return self._reference(given, kind.referent, name)
        convert = {types.int64: python.long_as_longlong, types.float64: python.float_as_double}
        value = convert.get(kind, python.object_istrue)(given)
        self.require(
            builder.icmp_unsigned("==", python.err_occurred(), _POINTER(None)), f"{name} must be {kind}."
        )
        return builder.trunc(value, ir.IntType(1)) if kind == types.boolean else value

    def _reference(self, given: Any, kind: Any, name: str) -> Any:
        builder, value_type = self._builder, self._context.get_value_type(kind)
        if self._room is None:
            with builder.goto_entry_block():
                pointer = builder.alloca(value_type)
        else:
            pointer = builder.bitcast(self._room, value_type.as_pointer())
            self._room = builder.gep(pointer, [_LONG(1)])
        builder.store(self._value(given, kind, name), pointer)
        return pointer

    def _converted_once(self, given: Any, kind: Any, name: str) -> Any:
        """Convert a tuple into its own first array, after a word that says which tuple that holds."""
        builder, first = self._builder, self._python.tuple_getitem(given, 0)
        self.require(builder.icmp_unsigned("!=", first, _POINTER(None)), f"{name} must be a tuple.")
        words = self._context.make_array(kind[0])(self._context, builder, self._array(first, kind[0], name))
        identity, start = builder.ptrtoint(given, _LONG), builder.gep(words.data, [_LONG(1)])
        with builder.if_then(builder.icmp_unsigned("!=", builder.load(words.data), identity), likely=False):
            self.require(
                builder.icmp_signed(">", words.nitems, _LONG(self._bytes(kind) // 8)),
                f"{name} has too little room.",
            )
            builder.store(_LONG(0), words.data)
            self._room = start
            self._reference(given, kind, name)
            self._room = None
            builder.store(identity, words.data)
        return builder.bitcast(start, self._context.get_value_type(kind).as_pointer())

    def _bytes(self, kind: Any) -> int:
        inner = sum(self._bytes(each.referent) for each in kind.types if hasattr(each, "referent"))
        return self._context.get_abi_sizeof(self._context.get_value_type(kind)) + inner

    def _array(self, given: Any, kind: Any, name: str) -> Any:
        builder, dtype = self._builder, as_dtype(kind.dtype)
        flags = _CONTIGUOUS_AND_ALIGNED | _WRITABLE * kind.mutable
        wanted = _BYTE(ord(dtype.kind)), _LONG(dtype.itemsize), _INT(flags)
        self.require(
            builder.call(self._is_array, [given, self._class(np.ndarray), *wanted]), f"{name} must be {kind}."
        )
        array = self._context.make_array(kind)(self._context, builder)
        array.data = _field(builder, given, _DATA, array.data.type)
        array.nitems, array.itemsize = (
            builder.load(_field(builder, given, _SHAPE, _LONG.as_pointer())),
            wanted[1],
        )
        array.shape = builder.insert_value(array.shape, array.nitems, 0)
        array.strides = builder.insert_value(array.strides, array.itemsize, 0)
        return array._getvalue()

    def _write_array_check(self) -> Any:
        """Return whether an object is a flat array with this kind and size of entry, and these flags."""
        module, truth = self._builder.module, ir.IntType(1)
        function = ir.Function(
            module, ir.FunctionType(truth, [_POINTER, _POINTER, _BYTE, _LONG, _INT]), "is_array"
        )
        function.linkage = "internal"
        function.attributes.add("noinline")
        given, array_class, kind, item_size, flags = function.args
        builder = ir.IRBuilder(function.append_basic_block())
        is_subtype = ir.Function(module, ir.FunctionType(_INT, [_POINTER, _POINTER]), "PyType_IsSubtype")

        def expect(found: Any, wanted: Any, operator: str = "==") -> None:
            with builder.if_then(builder.not_(builder.icmp_unsigned(operator, found, wanted))):
                builder.ret(truth(0))

        expect(builder.call(is_subtype, [_field(builder, given, _TYPE, _POINTER), array_class]), _INT(1))
        dtype = _field(builder, given, _DTYPE, _POINTER)
        expect(_field(builder, given, _DIMENSIONS, _INT), _INT(1))
        expect(builder.and_(_field(builder, given, _FLAGS, _INT), flags), flags)
        expect(_field(builder, dtype, _KIND, _BYTE), kind)
        expect(_field(builder, dtype, _ITEM_SIZE, _LONG), item_size)
        expect(_field(builder, dtype, _BYTE_ORDER, _BYTE), _BYTE(ord(">")), "!=")
        builder.ret(truth(1))
        return function


def _field(builder: Any, start: Any, offset: int, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(start, [_LONG(offset)]), kind.as_pointer()))
