"""Operators that make a tensor from attributes or sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F32, F64, I64, OBJECT
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import check_rank

_MAX_RANGE = 2**62
_CONSTANT_TYPES = {
    "value_float": F32, "value_floats": F32, "value_int": I64, "value_ints": I64,
    "value_string": OBJECT, "value_strings": OBJECT,
}  # fmt: skip


@lowering("Constant")
def constant(g: Builder, **attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    return g.constant(value, _CONSTANT_TYPES.get(name))


@lowering("ConstantOfShape")
def constant_of_shape(g: Builder, shape: Tensor, *, value: np.ndarray[Any, Any] | None = None) -> Tensor:
    fill = g.constant(np.float32(0) if value is None else value.reshape(()))
    return g.loop([g.dim(extent) for extent in g.sizes(shape)], lambda *_: fill[()])


@lowering("EyeLike")
def eye_like(g: Builder, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    check_rank(x, "input", 2)
    kind = x.dtype if dtype is None else element_type(dtype)
    return g.loop(x.shape, lambda row, column: scalars.of_size(sizes.eq(column - row, k), kind))


@lowering("Shape", takes="strings")
def shape_of(g: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    dims = x.shape[start:end]
    return g.from_elements([len(dims)], [scalars.of_size(extent) for extent in dims], I64)


@lowering("Size", takes="strings")
def size_of(g: Builder, x: Tensor) -> Tensor:
    return g.from_elements([], [scalars.of_size(x.numel)], I64)


@lowering("Range")
def arange(g: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    (first,), (last,), (step,) = map(g.elements, (start, limit, delta))
    if dtype.is_float:
        span = (last - first) if step.number == 1 else (last - first).to(F64) / step.to(F64)
        count = g.size(scalars.apply("ceil", span).to(I64))
        if max(-sizes.lo(count), sizes.hi(count)) >= _MAX_RANGE:
            g.require(g.size(abs(span.to(F64)) < float("inf")), "finite bounds and a step other than 0")
    else:
        g.require(1 - sizes.eq(g.size(step), 0), "a step other than 0")
        count = -((g.size(first) - g.size(last)) // g.size(step))
    return g.loop([sizes.maximum(count, 0)], lambda i: first + step * scalars.of_size(i, dtype.compute))
