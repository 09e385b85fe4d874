"""The type of a GPU kernel's arrays: an address, a size and perhaps a step.

numba's own arrays check each index for its sign, and a step in them keeps a thread's array out of registers.
"""

import importlib
import operator
from typing import Any
from unittest import mock

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import (
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

# numba-cuda 0.30 fails to load its operations on numpy 2.5, which dropped this name.
with mock.patch.object(np, "row_stack", getattr(np, "row_stack", lambda arrays: None), create=True):
    importlib.import_module("numba.cuda.np.arrayobj")

_ONE = ir.IntType(64)(1)


class Span(types.Type):
    """It takes an index, [start:] or [start::step]. A slice keeps the size of the whole."""

    def __init__(self, dtype: Any, stepped: bool = False) -> None:
        self.dtype, self.stepped = dtype, stepped
        super().__init__(f"{'Stepped' if stepped else 'Span'}({dtype})")


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        fields = [("data", types.CPointer(span.dtype)), ("size", types.int64)]
        super().__init__(manager, span, fields + [("step", types.int64)] * span.stepped)


make_attribute_wrapper(Span, "size", "size")


def _step(builder: Any, kind: Span, span: Any) -> Any:
    return builder.extract_value(span, 2) if kind.stepped else _ONE


def pointer_to(builder: Any, kind: Span, span: Any, index: Any) -> Any:
    return builder.gep(builder.extract_value(span, 0), [builder.mul(index, _step(builder, kind, span))], True)


def _entry(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    index = context.cast(builder, given[1], signature.args[1], types.int64)
    return pointer_to(builder, signature.args[0], given[0], index)


@type_callable(operator.getitem)
def _type_of_item(_: Any) -> Any:
    def typer(span: Any, index: Any) -> Any:
        if not isinstance(span, Span):
            return None
        if isinstance(index, types.SliceType):
            return Span(span.dtype, span.stepped or index.has_step)
        return span.dtype if isinstance(index, types.Integer) else None

    return typer


@type_callable(operator.setitem)
def _type_of_store(_: Any) -> Any:
    def typer(span: Any, index: Any, value: Any) -> Any:
        fits = isinstance(span, Span) and isinstance(index, types.Integer)
        return types.void if fits else None

    return typer


@lower_builtin(operator.getitem, Span, types.Integer)
def _load(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, _entry(context, builder, signature, given))


@lower_builtin(operator.setitem, Span, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    dtype = signature.args[0].dtype
    value = context.cast(builder, given[2], signature.args[2], dtype)
    context.pack_value(builder, dtype, value, _entry(context, builder, signature, given))
    return context.get_dummy_value()


@lower_builtin(operator.getitem, Span, types.SliceType)
def _slice(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    (kind, cut_kind), span = signature.args, given[0]
    cut = context.make_helper(builder, cut_kind, given[1])
    fields = [pointer_to(builder, kind, span, cut.start), builder.extract_value(span, 1)]
    step = builder.mul(cut.step, _step(builder, kind, span))
    return cgutils.pack_struct(builder, fields + [step] * signature.return_type.stepped)
