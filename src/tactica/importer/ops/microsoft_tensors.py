"""onnxruntime's early forms of standard operators, and its small operators on plain tensors."""

from __future__ import annotations

import math
from typing import Any

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import BOOL, F32, F64, I32, I64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attention import split_heads
from .attributes import check_among, check_rank, check_shape, evenly, one_of
from .contractions import conv_transpose, matmul
from .elementwise import summed
from .indexing import gather, gather_nd, stored_index
from .microsoft import channels_first
from .normalization import softmax
from .pooling import max_pool
from .quantized import MICROSOFT
from .signals import fourier
from .sorting import unique
from .sources import arange
from .views import flatten, identity, pad, reshaped, trilu, unsqueeze

lowering("GatherND", domain=MICROSOFT)(gather_nd)
lowering("Trilu", domain=MICROSOFT)(trilu)
lowering("Pad", domain=MICROSOFT)(pad)
lowering("ExpandDims", domain=MICROSOFT)(unsqueeze)
lowering("MemcpyFromHost", "MemcpyToHost")(identity)


@lowering("Range", domain=MICROSOFT)
def counting(g: Builder, start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return arange(g, start, limit, delta or g.constant(1, start.dtype))


@lowering("Unique", domain=MICROSOFT)
def unique_in_order(g: Builder, x: Tensor) -> list[Tensor]:
    values, _, inverse, counts = unique(g, x, sorted=0)
    return [values, inverse, counts]


@lowering("TorchEmbedding", domain=MICROSOFT)
def embedding(g: Builder, table: Tensor, indices: Tensor, *for_training: Tensor | None) -> Tensor:
    return gather(g, table, indices)


@lowering("UnfoldTensor", domain=MICROSOFT)
def unfold(g: Builder, x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    axis = axis_of(dim, x.rank)
    g.require(sizes.le(size, x.shape[axis]) * int(step > 0), "a positive step, and a size of at most {}", x.shape[axis])
    shape = *replaced(x.shape, axis, g.dim((x.shape[axis] - size) // step + 1)), g.dim(size)
    return g.loop(shape, lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@lowering("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(g: Builder, x: Tensor, **geometry: Any) -> Tensor:
    return channels_first(g, x, 1, lambda t: max_pool(g, t, **geometry)[0])


@lowering("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_pads(
    g: Builder, x: Tensor, w: Tensor, pads: Tensor | None = None, bias: Tensor | None = None, **geometry: Any
) -> Tensor:
    return conv_transpose(g, x, w, bias, pads=g.ints(pads) if pads else None, **geometry)


@lowering("MatMulInteger16", domain=MICROSOFT)
def wide_integer_matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    accumulators = matmul(g, g.cast(a, F64), g.cast(b, F64))
    return g.map(lambda total: total.to(I64).to(I32), accumulators)


@lowering("CDist", domain=MICROSOFT)
def distances(g: Builder, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """From the differences, since expanding the square would lose the digits of points that are close."""
    takes_root = one_of(metric, "metric", {"sqeuclidean": False, "euclidean": True})
    check_rank(a, "first input", 2)
    check_shape(g, b, "second input", b.shape[0], a.shape[1])

    def element(i: Size, j: Size) -> Scalar:
        total = loops.reduce("add", [a.shape[1]], lambda k: apply("pow", a[i, k] - b[j, k], 2))
        return apply("sqrt", total) if takes_root else total

    return g.loop((a.shape[0], b.shape[0]), element)


@lowering("BiasSoftmax", domain=MICROSOFT)
def biased_softmax(g: Builder, x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    rows = flatten(g, x, axis=axis_of(axis, x.rank))
    count = evenly(g, bias.numel, rows.shape[1], "bias elements")
    each, shifts = evenly(g, rows.shape[0], count, "rows"), reshaped(g, bias, (count, rows.shape[1]))
    total = g.loop(rows.shape, lambda i, j: rows[i, j] + shifts[i // each if is_inner_broadcast else i % count, j])
    return reshaped(g, softmax(g, total, 1), x.shape)


@lowering("BiasDropout", domain=MICROSOFT)
def biased_dropout(
    g: Builder,
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int = 0,
) -> list[Tensor]:
    if training is not None:
        g.require(1 - g.size(training), "its training_mode to be off")
    return [summed(g, summed(g, x, bias), residual), g.loop(x.shape, lambda *_: scalars.const(1, BOOL))]


@lowering("ComplexMul", "ComplexMulConj", domain=MICROSOFT)
def complex_product(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    for x in (a, b):
        g.same(x.shape[-1], 2, "its inputs' last size and 2")
    shape, (left, right) = g.broadcast(a.shape[:-1], b.shape[:-1])
    sign = -1 if g.node.op_type == "ComplexMulConj" else 1

    def element(*i: Size) -> Scalar:
        (p, q), (r, s) = ([x[(*read(i[:-1]), k)] for k in (0, 1)] for x, read in ((a, left), (b, right)))
        return select(i[-1], p * s * sign + q * r, p * r - q * s * sign)

    return g.loop((*shape, 2), element)


@lowering("Rfft", "Irfft", domain=MICROSOFT)
def real_fourier(g: Builder, x: Tensor, *, signal_ndim: int = 1, normalized: int = 0, onesided: int = 1) -> Tensor:
    check_among((normalized, onesided), "pair of normalized and onesided", [(0, 1)])
    inverse = int(g.node.op_type == "Irfft")
    y = x if inverse else reshaped(g, x, (*x.shape, 1))
    last = y.rank - 2
    axes = range(axis_of(-signal_ndim, last + 1), last + 1)
    for axis in axes if inverse else reversed(axes):
        y = fourier(g, y, None, axis, inverse=inverse, onesided=int(axis == last))
    return reshaped(g, y, y.shape[:-1]) if inverse else y


@lowering("RelativePositionBias", domain=MICROSOFT)
def bucketed_bias(
    g: Builder, table: Tensor, queries: Tensor, keys: Tensor, *, max_distance: int, is_bidirectional: int = 0
) -> Tensor:
    """T5's. The table has the shape [bucket, head], but holds its elements by head."""
    check_rank(table, "table", 2)
    buckets, heads = g.static(table.shape[0]), table.shape[1]
    by_head, each = reshaped(g, table, (heads, buckets)), buckets // 2 if is_bidirectional else buckets
    exact = each // 2

    def element(_: Size, head: Size, i: Size, j: Size) -> Scalar:
        distance = scalars.of_size(sizes.maximum(i - j, j - i if is_bidirectional else 0), F32)
        far = apply("log", distance / exact) / math.log(max_distance / exact) * (each - exact)
        bucket = select(distance < exact, distance, scalars.minimum(far + exact, each - 1)).to(I64)
        return by_head[head, stored_index(bucket + sizes.lt(i, j) * (buckets - each), buckets)]

    return g.loop((1, heads, g.dim(g.size(queries)), g.dim(g.size(keys))), element)


@lowering("GatedRelativePositionBias", domain=MICROSOFT)
def gated_bias(
    g: Builder, q: Tensor, q_bias: Tensor, positions: Tensor, w: Tensor, bias: Tensor, gain: Tensor, *, num_heads: int
) -> Tensor:
    check_rank(q, "queries", 3)
    gates, half = summed(g, matmul(g, split_heads(g, summed(g, q, q_bias), num_heads), w), bias), w.shape[-1] // 2

    def gate(start: Size) -> Tensor:
        return g.loop(
            (*gates.shape[:3], 1),
            lambda *i: apply("sigmoid", loops.reduce("add", [half], lambda k: gates[(*i[:3], start + k)])),
        )

    return g.map(lambda u, r, a, p: (u * (r * a - 1) + 2) * p, gate(0), gate(half), gain, positions)


@lowering("GemmaRotaryEmbedding", domain=MICROSOFT)
def gemma_rotary(g: Builder, angles: Tensor, q: Tensor, q_turned: Tensor, k: Tensor, k_turned: Tensor) -> list[Tensor]:
    def turned(angle: Scalar, x: Scalar, other: Scalar) -> Scalar:
        return x * apply("cos", angle).to(x.dtype) + other * apply("sin", angle).to(x.dtype)

    return [g.map(turned, unsqueeze(g, angles, [1]), *pair) for pair in ((q, q_turned), (k, k_turned))]
