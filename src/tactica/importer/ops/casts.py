"""Conversions between element types."""

from __future__ import annotations

import math

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars
from tactica.ir.dtypes import BOOL, E8M0, F32, U32, DType
from tactica.ir.primitives import Reinterpret
from tactica.ir.scalars import Scalar, clamp, select
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import one_of


def rounded(x: Scalar, dtype: DType) -> Scalar:
    """A float with no more digits than a type holds, even if it is nominally of that type already."""
    return x.to(x.dtype.compute).to(dtype)


def _power_of_two(x: Scalar, saturate: int, round_mode: str) -> Scalar:
    least, greatest = 2.0**-127, 2.0**127
    carry = one_of(round_mode, "round_mode", {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0})
    size = abs(x.to(F32))
    bounded = clamp(size, least, greatest)
    # The least value is subnormal as a float32, so small ones are rounded at twice their size.
    scale = select(bounded < 1, scalars.const(2, F32), 1)
    power = scalars.bitcast((scalars.bitcast(bounded * scale, U32) + carry) & 0x7F800000, F32) / scale
    return select(scalars.equal(size, size if saturate else bounded), power, math.nan).to(E8M0)


def converted(x: Scalar, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Scalar:
    if dtype is E8M0:
        return _power_of_two(x, saturate, round_mode)
    if saturate and dtype.is_float and dtype.bits == 8:
        x = clamp(x.to(F32), -dtype.largest, dtype.largest)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 8:
        # The standard leaves what is out of range undefined, and its reference gives 0.
        x = select((x > dtype.lowest - 1) & (x < dtype.highest + 1), x, 0)
    return x.to(dtype)


def _cast(g: Builder, x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    return x if x.dtype is dtype else g.map(lambda value: converted(value, dtype, saturate, round_mode), x)


@lowering("Cast")
def cast(g: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(g, x, element_type(to), saturate, round_mode)


@lowering("CastLike")
def cast_like(g: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(g, x, like.dtype, saturate, round_mode)


@lowering("BitCast")
def bit_cast(g: Builder, x: Tensor, *, to: int) -> Tensor:
    source, target = x.dtype, element_type(to)
    widths = [8 if dtype is BOOL else dtype.bits for dtype in (source, target)]
    if widths[0] != widths[1]:
        raise ValueError(f"{source} has {widths[0]} bits, and {target} has {widths[1]}")
    if source.is_integer and target.is_integer:
        return g.cast(x, target)
    if source.bits >= 32 and not (source.is_complex or target.is_complex):
        return g.map(lambda value: scalars.bitcast(value, target), x)
    # A loop would widen narrow floats, which does not keep the bits of a NaN, and has no bits of a complex number.
    return g.primitive(Reinterpret(x.numel * source.itemsize), [x], (target, x.shape))[0]
