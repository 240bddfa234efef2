"""onnxruntime's operators on quantized tensors, other than its GEMMs of integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F32, I32, I64, U8
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attention import reader
from .attributes import check_among, check_rank, check_shape, one_of
from .contractions import matmul
from .indexing import stored_index
from .microsoft import ACTIVATIONS, channels_first
from .normalization import softmax_flattened, softmax_on_axis
from .packed import packed_field
from .pooling import average_pool, global_average_pool
from .quantized import MICROSOFT, dequantize, quantized, quantized_conv
from .recurrent import lstm
from .reductions import mean
from .views import concat, reshaped, squeeze, transpose

_FP4 = [level / 12 for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_BITSANDBYTES_LEVELS = {
    0: [*_FP4, *(-level for level in _FP4)],
    1: [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
}  # fmt: skip
"""By quant_type: FP4 and NF4."""


def _stored_like(g: Builder, y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    origin = zero or g.constant(0, like.dtype)
    return g.map(lambda value, step, z: quantized(value / step, z, like.dtype), y, scale, origin)


@lowering("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_pair(g: Builder, *inputs: Any) -> Tensor:
    op = "add" if g.node.op_type == "QLinearAdd" else "mul"
    y = g.map(lambda a, b: apply(op, a, b), dequantize(g, *inputs[:3]), dequantize(g, *inputs[3:6]))
    return _stored_like(g, y, inputs[6], (*inputs, None)[7], inputs[0])


def _softmax(g: Builder, x: Tensor, *, opset: int, **axis: int) -> Tensor:
    return (softmax_on_axis if opset >= 13 else softmax_flattened)(g, x, **axis)


def _mean(g: Builder, x: Tensor, *, axes: Sequence[int], keepdims: int) -> Tensor:
    y = mean(g, x, sorted(axis_of(axis, x.rank) for axis in axes))
    return y if keepdims else squeeze(g, y, axes)


_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    "QLinearSigmoid": lambda g, x: g.map(ACTIVATIONS["Sigmoid"], x),
    "QLinearLeakyRelu": lambda g, x, alpha=0.01: g.map(lambda v: ACTIVATIONS["LeakyRelu"](v, alpha), x),
    "QLinearGlobalAveragePool": global_average_pool,
    "QLinearAveragePool": average_pool,
    "QLinearSoftmax": _softmax,
    "QLinearReduceMean": _mean,
}


@lowering(*_ON_FLOATS, domain=MICROSOFT)
def quantized_unary(g: Builder, x: Tensor, *ranges: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
    x_scale, x_zero, scale = ranges[:3]
    real = dequantize(g, x, x_scale, x_zero)
    y = channels_first(g, real, channels_last, lambda t: _ON_FLOATS[g.node.op_type](g, t, **attributes))
    return _stored_like(g, y, scale, (*ranges, None)[3], x)


@lowering("QLinearConcat", domain=MICROSOFT)
def quantized_concat(g: Builder, scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    pieces = (dequantize(g, *triples[start : start + 3]) for start in range(0, len(triples), 3))
    return concat(g, *(_stored_like(g, piece, scale, zero, zero) for piece in pieces), axis=axis)


@lowering("QLinearWhere", domain=MICROSOFT)
def quantized_where(g: Builder, condition: Tensor, *inputs: Any) -> Tensor:
    y = g.map(select, condition, dequantize(g, *inputs[:3]), dequantize(g, *inputs[3:6]))
    return _stored_like(g, y, inputs[6], inputs[7], inputs[0])


@lowering("QLinearConv", domain=MICROSOFT)
def quantized_conv_in_any_layout(g: Builder, x: Tensor, *rest: Any, channels_last: int = 0, **geometry: Any) -> Tensor:
    return channels_first(g, x, channels_last, lambda t: quantized_conv(g, t, *rest, **geometry))


@lowering("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(g: Builder, x: Tensor, *inputs: Any, **attributes: Any) -> list[Tensor]:
    """The weights are dequantized at load, and the activations stay floats."""

    def weights(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        check_rank(levels, "weights", 3)
        scale, zero = (reshaped(g, t, (t.shape[0], 1, t.shape[1] if t.rank > 1 else 1)) for t in (scale, zero))
        real = g.map(lambda level, step, z: ((level.to(F32) - z.to(F32)) * step).to(x.dtype), levels, scale, zero)
        return transpose(g, real, perm=(0, 2, 1))

    w, r = weights(inputs[0], *inputs[7:9]), weights(inputs[1], *inputs[9:11])
    return lstm(g, x, w, r, *inputs[2:7], **attributes)


@lowering("GatherBlockQuantized", domain=MICROSOFT)
def gather_quantized(
    g: Builder,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """The table stays packed. An index out of range gives zeros, as its definition says."""
    axis, blocked, is_packed = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank), data.dtype is U8
    check_among(bits, "bits", (2, 4, 8))
    each = 8 // bits if is_packed else 1
    shape = (*data.shape[:-1], data.shape[-1] * each)
    size, extent, end = block_size or sizes.maximum(shape[blocked], 1), shape[axis], axis + indices.rank
    blocks = replaced(shape, blocked, sizes.ceildiv(shape[blocked], size))
    check_rank(scales, "scales", data.rank)
    g.require(sizes.either(sizes.ge(extent, 1), sizes.eq(indices.numel, 0)), "a table that is not empty")
    scale_at = reader(g, scales, "scales", blocks)
    check_shape(g, zeros, "zero points", *blocks[:-1], sizes.ceildiv(blocks[-1], each))

    def level(x: Tensor, at: Sequence[Size]) -> Scalar:
        return (packed_field(x, at, bits) if each > 1 else x[at]).to(F32)

    def element(*i: Size) -> Scalar:
        given = indices[i[axis:end]].to(I64)
        row = select(given < 0, given + extent, given)
        at = (*i[:axis], stored_index(row, extent), *i[end:])
        block = replaced(at, blocked, at[blocked] // size)
        zero = level(zeros, block) if zeros else 2 ** (bits - 1) if is_packed else 0
        value = (level(data, at) - zero) * scale_at(*block).to(F32)
        return select((row >= 0) & (row < extent), value, 0).to(scales.dtype)

    return g.loop(replaced(shape, axis, *indices.shape), element)


@lowering("MatMulBnb4", domain=MICROSOFT)
def bitsandbytes_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    peaks: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """The weights are unpacked once, at load. A byte has its first weight in its high bits."""
    levels = g.constant(one_of(quant_type, "quant_type", _BITSANDBYTES_LEVELS), F32)
    g.same(b.numel, -(-N * K // 2), "the number of its packed bytes and the one that K and N imply")
    g.same(peaks.numel, -(-N * K // block_size), "the length of its absmax and the number of its blocks")
    b, peaks = reshaped(g, b, [b.numel]), reshaped(g, peaks, [peaks.numel])

    def weight(n: Size, k: Size) -> Scalar:
        at = n * K + k
        code = apply("shr", b[at // 2].to(I32), 4 - at % 2 * 4) & 15
        return (levels[scalars.as_index(code, 16)] * peaks[at // block_size].to(F32)).to(a.dtype)

    weights = g.loop((N, K), weight)
    return matmul(g, a, transpose(g, weights) if transB else weights)
