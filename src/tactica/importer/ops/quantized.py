"""Quantization, and GEMMs and convolutions of quantized tensors, which accumulate exactly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import E8M0, F32, F64, I32, I64, U8, DType
from tactica.ir.scalars import Scalar, apply, clamp, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import check_shape, evenly, only
from .casts import converted, rounded
from .contractions import conv, matmul
from .elementwise import summed
from .reductions import reduced
from .views import narrowed, reshaped

MICROSOFT = "com.microsoft"
INTERNAL = "tactica.internal"
"""The domain of the nodes that calibration adds."""
_ROUNDER = 1.5 * 2**23
"""Adding it to a small float32 rounds that to the nearest integer, which is left in the low bits."""
_LEAST_PEAK = 1e-30
_EXACT_IN_FLOAT32 = 2**24
_MAX_PIECES = 16
_PIECE_ALIGNMENT = 16


def _unless_zero(zero: Tensor | None) -> Tensor | None:
    return None if zero is None or (zero.data is not None and not zero.data.astype(np.float32).any()) else zero


def _spread(
    g: Builder, parameter: Tensor | None, x: Tensor, axis: int, block_size: int, what: str
) -> Callable[[Sequence[Size]], Scalar]:
    """The scale or zero point of each element of x: one for all, one for each position on an axis, or for a block."""
    if parameter is None:
        return lambda i: scalars.const(0, I32)
    if parameter.numel == 1:
        # A scale stays out of the source, so that layers which differ only in their scales share a kernel.
        origin = (0,) * parameter.rank
        return lambda i: scalars.load(parameter, origin) if what == "scale" else parameter[origin]
    along = axis_of(axis, x.rank)
    if block_size > 0:
        check_shape(g, parameter, what, *replaced(x.shape, along, sizes.ceildiv(x.shape[along], block_size)))
        return lambda i: parameter[replaced(i, along, i[along] // block_size)]
    if parameter.rank != 1:
        raise ValueError(f"its {what} has rank {parameter.rank}, which needs a positive block_size")
    count, extent = parameter.shape[0], x.shape[along]
    fits = sizes.either(sizes.eq(count, 1), sizes.eq(count, extent))
    g.require(fits, f"one {what}, or one for each of the {{}} positions on axis {along}, not {{}}", extent, count)
    return lambda i: parameter[i[along] * (1 - sizes.eq(count, 1))]


def quantized(steps: Scalar, zero: Scalar, dtype: DType, saturate: int = 1, nan_is_zero: bool = False) -> Scalar:
    """A real number of steps from the zero point, as the nearest value of a type.

    In an integer type NaN becomes the lowest level, as in onnxruntime. A GPU is quicker to make it 0.
    """
    if dtype.is_float:
        return converted(steps.to(F32) + zero.to(F32), dtype, saturate)
    if dtype.bits <= 16 and steps.dtype.compute is F32:
        # This needs no conversion instruction, of which a GPU has few. NaN fails the comparisons.
        steps, low, high = steps.to(F32), dtype.lowest - zero.to(F32), dtype.highest - zero.to(F32)
        if nan_is_zero:
            bounded = select(scalars.equal(steps, steps), clamp(steps, low, high), 0)
        else:
            bounded = scalars.minimum(select(steps > low, steps, low), high)
        return (scalars.bitcast(bounded + _ROUNDER, I32) + zero.to(I32)).to(dtype)
    level = apply("round", steps.to(F64)) + zero.to(F64)
    return select(level > dtype.lowest, scalars.minimum(level, dtype.highest), dtype.lowest).to(dtype)


@lowering("QuantizeLinear")
@lowering("QuantizeLinear", domain=MICROSOFT)
def quantize(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else U8
    if zero and zero.dtype is not dtype:
        raise ValueError(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    scale_at = _spread(g, scale, x, axis, block_size, "scale")
    zero_at = _spread(g, _unless_zero(zero), x, axis, block_size, "zero point")
    division = element_type(precision) if precision else scale.dtype
    if not division.is_float or division is E8M0:
        division = F32

    def element(*i: Size) -> Scalar:
        steps = rounded(x[i], division) / rounded(scale_at(i), division)
        return quantized(rounded(steps, division), zero_at(i), dtype, saturate)

    return g.loop(x.shape, element)


@lowering("DequantizeLinear")
@lowering("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else F32 if scale.dtype is E8M0 else scale.dtype
    scale_at = _spread(g, scale, x, axis, block_size, "scale")
    zero_at = _spread(g, _unless_zero(zero), x, axis, block_size, "zero point")
    wide = dtype.compute
    return g.loop(x.shape, lambda *i: ((x[i].to(wide) - zero_at(i).to(wide)) * scale_at(i).to(wide)).to(dtype))


def _along(g: Builder, values: Sequence[float], x: Tensor, axis: int) -> Tensor:
    """A constant that broadcasts against x, with its values on one axis."""
    return g.constant(np.reshape(values, replaced((1,) * x.rank, axis_of(axis, x.rank), len(values))), F32)


def _limit(peaks: Tensor, at: Sequence[Size]) -> Scalar:
    return scalars.maximum(scalars.load(peaks, at), _LEAST_PEAK)


def _levels(g: Builder, x: Tensor, peaks: Tensor, dtype: DType, zero: int = 0) -> Tensor:
    inverse = g.loop(peaks.shape, lambda *i: (dtype.largest - zero) / _limit(peaks, i))

    def level(value: Scalar, factor: Scalar) -> Scalar:
        steps = value.to(F32) * abs(factor)  # The absolute value tells the passes that it keeps values in order.
        # fp8 would saturate an infinity, so that becomes NaN. For int8, see `backends.overflow.must_be_finite`.
        steps = steps + steps * 0 if dtype.is_float else steps + zero
        return quantized(steps, scalars.const(0, I32), dtype, nan_is_zero=True)

    return g.map(level, x, inverse)


def _dequantized(g: Builder, levels: Tensor, peaks: Tensor, x: Tensor, enabled: Tensor | None, zero: int = 0) -> Tensor:
    steps = g.loop(peaks.shape, lambda *i: _limit(peaks, i) / (levels.dtype.largest - zero))
    made = g.map(lambda level, step: ((level.to(F32) - zero) * step).to(x.dtype), levels, steps)
    return made if enabled is None else g.map(select, enabled, made, x)


@lowering("QuantizeActivation", domain=INTERNAL)
def quantize_activation(
    g: Builder,
    x: Tensor,
    enabled: Tensor | None = None,
    *,
    to: int,
    peak: float,
    zero: int = 0,
    smoothing: Sequence[float] = (1.0,),
    channel_axis: int = -1,
    stored: int = 0,
) -> list[Tensor]:
    """A Q/DQ pair whose highest level stands for `peak` times the channel's smoothing factor.

    The first result has one scale, as a GEMM needs, and so is x over the factors. The second is x. Where `enabled` is
    false, both are x unrounded.
    """
    whole, own = _along(g, [peak], x, 0), _along(g, [peak * factor for factor in smoothing], x, channel_axis)
    levels = _levels(g, x, own, element_type(to), zero)
    levels.is_stored = bool(stored)
    smoothed = _dequantized(g, levels, whole, x, enabled, zero)
    return [smoothed, _dequantized(g, levels, own, x, enabled, zero) if smoothing[1:] else smoothed]


@lowering("QuantizeWeight", domain=INTERNAL)
def quantize_weight(
    g: Builder, w: Tensor, enabled: Tensor | None = None, *, to: int, axis: int, smoothing: Sequence[float] = ()
) -> Tensor:
    """A symmetric Q/DQ pair with a scale for each position on `axis`, after each input channel takes its factor."""
    smoothed = g.map(lambda value, k: value.to(F32) * k, w, _along(g, smoothing, w, 1 - axis)) if smoothing else w
    others = [other for other in range(w.rank) if other != axis]
    peaks = reduced(g, "max", smoothed, others, lambda value: abs(value.to(F32)))
    return _dequantized(g, _levels(g, smoothed, peaks, element_type(to)), peaks, w, enabled)


@lowering("DynamicQuantizeLinear")
def quantize_dynamically(g: Builder, x: Tensor) -> list[Tensor]:
    def extreme(kind: str) -> Tensor:
        # Rows first, so that the work is shared out.
        rows = reduced(g, kind, x, [x.rank - 1]) if x.rank > 1 else x
        return reshaped(g, reduced(g, kind, rows, range(x.rank), after=lambda found: apply(kind, found, 0)), [])

    low, high = extreme("min"), extreme("max")
    scale = g.map(lambda a, b: select(scalars.equal(a, b), 1, (b - a) / 255), low, high)
    zero = g.map(lambda a, step: apply("round", clamp(-a / step, 0, 255)).to(U8), low, scale)
    return [quantize(g, x, scale, zero), scale, zero]


def _centered(g: Builder, x: Tensor, zero: Tensor | None, real: DType) -> Tensor:
    return g.cast(x, real) if zero is None else g.map(lambda value, origin: value.to(real) - origin.to(real), x, zero)


def _reach(x: Tensor, zero: Tensor | None) -> int:
    """How far an element can be from its zero point."""
    if not x.dtype.is_integer or x.dtype.bits > 8:
        raise ValueError(f"its operands must be 8-bit integers, not {x.dtype}")
    if zero is not None and zero.dtype is not x.dtype:
        raise ValueError(f"an operand is {x.dtype}, but its zero point is {zero.dtype}")
    ends = np.array([x.dtype.lowest, x.dtype.highest])
    origins = np.zeros(1) if zero is None else ends if zero.data is None else zero.data.astype(np.int64)
    return int(np.abs(np.subtract.outer(ends, origins)).max(initial=1))


def _exact_pieces(k_extent: Size, largest_term: Size) -> tuple[DType, list[tuple[Size, Size]]]:
    """A float type, and the (start, length) of pieces of a sum of integers that it adds without rounding.

    Floats have the fast kernels on every device. Operands up to 255 are exact in TF32 and in both 16-bit types too.
    """
    most = _EXACT_IN_FLOAT32 // max(sizes.hi(largest_term), 1)
    if sizes.hi(k_extent) <= most:
        return F32, [(0, k_extent)]
    most -= most % _PIECE_ALIGNMENT
    if not isinstance(k_extent, int) or k_extent > most * _MAX_PIECES:
        return F64, [(0, k_extent)]
    each = -(-k_extent // (-(-k_extent // most) * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT
    return F32, [(start, min(each, k_extent - start)) for start in range(0, k_extent, each)]


def _integer_sum(g: Builder, parts: Sequence[Tensor]) -> Tensor:
    def whole(part: Scalar) -> Scalar:
        return part.to(I64).to(I32) if part.dtype is F64 else apply("round", part).to(I32)

    return g.map(lambda *values: scalars.fold("add", map(whole, values)), *parts)


def _per_row(g: Builder, parameter: Tensor, a: Tensor) -> Tensor:
    """A left operand's scale or zero point, shaped to broadcast. A vector has one for each row."""
    if parameter.numel == 1:
        return reshaped(g, parameter, [])
    return reshaped(g, parameter, [parameter.shape[0], 1]) if parameter.rank == 1 and a.rank > 1 else parameter


def _per_column(g: Builder, parameter: Tensor) -> Tensor:
    return reshaped(g, parameter, []) if parameter.numel == 1 else parameter


@lowering("MatMulInteger")
def integer_matmul(
    g: Builder, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    inner = max(b.rank - 2, 0)
    k_extent = g.same(a.shape[-1], b.shape[inner], "the inner sizes of its operands")
    real, pieces = _exact_pieces(k_extent, _reach(a, a_zero) * _reach(b, b_zero))
    left = _centered(g, a, a_zero and _unless_zero(a_zero) and _per_row(g, a_zero, a), real)
    right = _centered(g, b, b_zero and _unless_zero(b_zero) and _per_column(g, b_zero), real)
    parts = [matmul(g, narrowed(g, left, a.rank - 1, *piece), narrowed(g, right, inner, *piece)) for piece in pieces]
    return _integer_sum(g, parts)


def _per_filter(g: Builder, parameter: Tensor, w: Tensor, trailing: int) -> Tensor:
    if parameter.numel == 1:
        return reshaped(g, parameter, [])
    filters = g.same(parameter.numel, w.shape[0], "the number of its filters and that of their parameters")
    return reshaped(g, parameter, [filters, *[1] * trailing])


@lowering("ConvInteger")
def integer_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int = 1,
    **geometry: Any,
) -> Tensor:
    channels = g.same(evenly(g, x.shape[1], group, "channels"), w.shape[1], "the channels of its input and weights")
    real, pieces = _exact_pieces(channels, _reach(x, x_zero) * _reach(w, w_zero) * sizes.product(w.shape[2:]))
    pixels = _centered(g, x, x_zero and g.loop([], lambda: only(g, x_zero, "input's zero point")), real)
    weights = _centered(g, w, w_zero and _unless_zero(w_zero) and _per_filter(g, w_zero, w, w.rank - 1), real)

    def part(start: Size, length: Size) -> Tensor:
        chosen = g.loop(
            replaced(x.shape, 1, group * length),
            lambda n, c, *at: pixels[(n, c // length * channels + start + c % length, *at)],
        )
        return conv(g, chosen, narrowed(g, weights, 1, start, length), group=group, **geometry)

    return _integer_sum(g, [part(*piece) for piece in pieces])


def requantized(
    g: Builder, accumulators: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = g.map(lambda a, b, y: a.to(F32) * b.to(F32) / y.to(F32), a_scale, b_scale, _per_column(g, scale))
    return g.map(
        lambda total, k, z: quantized(total.to(F32) * k, z, zero.dtype), accumulators, factor, _per_column(g, zero)
    )


@lowering("QLinearMatMul")
def quantized_matmul(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if a.dtype.is_float or b.dtype.is_float:
        accumulators = matmul(
            g, _centered(g, a, _per_row(g, a_zero, a), F32), _centered(g, b, _per_column(g, b_zero), F32)
        )
    else:
        accumulators = integer_matmul(g, a, b, a_zero, b_zero)
    scale, zero = _per_row(g, scale, a), _per_row(g, zero, a)
    return requantized(g, accumulators, _per_row(g, a_scale, a), _per_column(g, b_scale), scale, zero)


@lowering("QLinearConv")
def quantized_conv(
    g: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    accumulators = integer_conv(g, x, w, x_zero, w_zero, **geometry)
    accumulators = summed(g, accumulators, bias and _per_filter(g, bias, w, w.rank - 2))
    return requantized(g, accumulators, _per_column(g, x_scale), _per_filter(g, w_scale, w, w.rank - 2), scale, zero)


def scaled_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The MatMul of two quantized tensors, as floats."""
    factor = g.map(lambda x, y: x.to(F32) * y.to(F32), _per_row(g, a_scale, a), _per_column(g, b_scale))
    accumulators = integer_matmul(g, a, b, a_zero, b_zero)
    return summed(g, g.map(lambda total, k: (total.to(F32) * k).to(a_scale.dtype), accumulators, factor), bias)
