"""The fused and quantized operators that onnxruntime's optimizers write, but for attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering, pointwise
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F32, I32, U8
from tactica.ir.scalars import Scalar, apply, clamp, maximum, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attention import reader
from .attributes import check_among, check_rank, check_shape, evenly, one_of
from .contractions import conv, gemm, matmul
from .elementwise import gelu, summed, swish
from .normalization import affine, group_norm, rms_normalized, standardized
from .packed import packed_field
from .quantized import MICROSOFT, dequantize, integer_matmul, quantize, quantize_dynamically, scaled_matmul
from .views import moved, reshaped, transpose

pointwise("Gelu", domain=MICROSOFT)(lambda x: gelu(x))
pointwise("BiasGelu", domain=MICROSOFT)(lambda x, bias: gelu(x + bias))
pointwise("FastGelu", domain=MICROSOFT)(lambda *terms: gelu(scalars.fold("add", terms), "tanh"))
pointwise("QuickGelu", domain=MICROSOFT)(lambda x, alpha=1.702: swish(x, alpha))
pointwise("BiasAdd", domain=MICROSOFT)(lambda x, bias, skip: x + bias + skip)

ACTIVATIONS: dict[str, Callable[..., Scalar]] = {
    "": lambda x: x,
    "Relu": lambda x: maximum(x, 0),
    "Tanh": lambda x: apply("tanh", x),
    "Sigmoid": lambda x: apply("sigmoid", x),
    "LeakyRelu": lambda x, alpha: select(x < 0, x * alpha, x),
    "Clip": clamp,
    "HardSigmoid": lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1),
}


@lowering("BiasSplitGelu", domain=MICROSOFT)
def gated_gelu(g: Builder, x: Tensor, bias: Tensor) -> Tensor:
    biased, half = summed(g, x, bias), evenly(g, x.shape[-1], 2, "features")
    return g.loop((*x.shape[:-1], half), lambda *i: biased[i] * gelu(biased[(*i[:-1], i[-1] + half)]))


# Norms


@lowering("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    # The bias comes first, so that it can go into the epilogue of the GEMM that made x.
    total = summed(g, summed(g, x, bias), skip)
    normal, center, inverse = standardized(g, total, [total.rank - 1], epsilon)
    return [affine(g, normal, scale, shift, x), center, inverse, total]


@lowering("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    g: Builder, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = summed(g, summed(g, x, bias), skip)
    normal, inverse = rms_normalized(g, total, [total.rank - 1], epsilon)
    center = g.loop(inverse.shape, lambda *_: scalars.const(0, inverse.dtype))
    return [affine(g, normal, scale, None, x), center, inverse, total]


@lowering("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    g: Builder,
    tokens: Tensor,
    segments: Tensor | None,
    by_token: Tensor,
    by_position: Tensor,
    by_segment: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Tensor]:
    check_rank(tokens, "input_ids", 2)
    (batch, length), width = tokens.shape, by_token.shape[-1]
    if (segments is None) != (by_segment is None):
        raise ValueError("it needs both segment_ids and their embeddings, or neither")
    lookups = [(by_token, tokens), (by_position, positions), *([(by_segment, segments)] if by_segment else [])]
    for table, _ in lookups:
        check_shape(g, table, "embeddings", table.shape[0], width)
        g.require(sizes.either(sizes.ge(table.shape[0], 1), sizes.eq(tokens.numel, 0)), "embeddings that are not empty")
    if positions is None:
        most = by_position.shape[0]
        g.require(
            sizes.le(length, most), "at most {} tokens, for which it has positions, but there are {}", most, length
        )

    def looked_up(table: Tensor, ids: Tensor | None) -> Tensor:
        read = reader(g, ids, "ids", tokens.shape) if ids else None
        return g.loop(
            (batch, length, width), lambda n, i, d: table[g.index(read(n, i), table.shape[0]) if read else i, d]
        )

    total = summed(g, *(looked_up(*lookup) for lookup in lookups))
    seen = reader(g, mask, "mask", tokens.shape) if mask else None

    def count(n: Size) -> Scalar:
        if seen is None:
            return scalars.const(0, I32)
        return loops.reduce("add", [length], lambda i: scalars.equal(seen(n, i), 1).to(I32))

    return [affine(g, standardized(g, total, [2], epsilon)[0], scale, shift, total), g.loop([batch], count), total]


@lowering("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_norm(g: Builder, *inputs: Any, **attributes: Any) -> list[Tensor]:
    parts = zip(inputs[2:7], inputs[8:13], inputs[13:18], strict=True)
    tables: list[Any] = [levels and dequantize(g, levels, scale, zero) for levels, scale, zero in parts]
    return embed_layer_norm(g, *(*inputs[:2], *tables, inputs[7]), **attributes)


def channels_first(g: Builder, x: Tensor, channels_last: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    return moved(g, function(moved(g, x, -1, 1)), 1, -1) if channels_last else function(x)


@lowering("GroupNorm", domain=MICROSOFT)
def fused_group_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    y = channels_first(
        g, x, channels_last, lambda t: group_norm(g, t, scale, shift, num_groups=groups, epsilon=epsilon)
    )
    return g.map(swish, y) if activation else y


@lowering("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    g: Builder, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor, bias: Tensor | None = None, **settings: Any
) -> list[Tensor]:
    check_rank(x, "input", 4)
    trailing = [] if settings.get("channels_last", 1) else [1, 1]
    if skip.rank == 2:
        skip = reshaped(g, skip, (*skip.shape, 1, 1) if trailing else (skip.shape[0], 1, 1, skip.shape[1]))
    total = summed(g, summed(g, x, bias and reshaped(g, bias, (bias.numel, *trailing))), skip)
    return [fused_group_norm(g, total, scale, shift, **settings), total]


# GEMMs


@lowering("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, flipped: int, batch_inside: int) -> Tensor:
        order = [*range(1, x.rank - 1), 0, x.rank - 1] if batch_inside and x.rank > 2 else list(range(x.rank))
        return transpose(g, x, perm=[*order[:-2], *order[-2:][:: -1 if flipped else 1]])

    return g.map(lambda y: y * alpha, matmul(g, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)))


@lowering("FusedGemm", domain=MICROSOFT)
def fused_gemm(g: Builder, *inputs: Any, activation: str = "", **attributes: Any) -> Tensor:
    names = ("activation_alpha", "activation_beta", "activation_gamma")
    settings = [attributes.pop(name) for name in names if name in attributes]
    function = one_of(activation, "activation", ACTIVATIONS)
    return g.map(lambda y: function(y, *settings), gemm(g, *inputs, **attributes))


@lowering("FusedConv", domain=MICROSOFT)
def fused_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    function = one_of(activation, "activation", ACTIVATIONS)
    return g.map(lambda y: function(y, *activation_params), summed(g, conv(g, x, w, bias, **geometry), skip))


@lowering("NhwcConv", "NhwcFusedConv", domain=MICROSOFT)
def channels_last_conv(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, skip: Tensor | None = None, **settings: Any
) -> Tensor:
    w, skip = moved(g, w, -1, 1), skip and moved(g, skip, -1, 1)
    return channels_first(g, x, 1, lambda t: fused_conv(g, t, w, bias, skip, **settings))


@lowering("GemmFastGelu", domain=MICROSOFT)
def matmul_gelu(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return g.map(lambda y: gelu(y, "tanh"), summed(g, matmul(g, x, w), bias))


@lowering("MatMulNBits", domain=MICROSOFT)
def packed_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    blocks_of: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """The weights are unpacked once, at load."""
    check_among(bits, "bits", [2, 4, 8])
    if weight_prepacked:
        raise ValueError("its weights are packed for one of onnxruntime's kernels; export it without prepacking")
    if b.numel == 0:  # This stands for a projection that was left out.
        return summed(g, g.loop((*a.shape[:-1], g.dim(N)), lambda *_: scalars.const(0, a.dtype)), bias)
    if b.dtype is not U8 or block_size < 16 or block_size & (block_size - 1):
        raise ValueError("it needs uint8 weights, and a block_size that is a power of two from 16")
    blocks, per_byte = -(-K // block_size), 8 // bits

    def by_column(x: Tensor, what: str, width: int) -> Tensor:
        g.same(x.numel, N * width, f"the number of its {what} and the one that K, N and block_size imply")
        return reshaped(g, x, (N, width))

    b, scales = by_column(b, "packed bytes", blocks * block_size // per_byte), by_column(scales, "scales", blocks)
    zeros = zeros and by_column(zeros, "zero points", -(-blocks // per_byte) if zeros.dtype is U8 else blocks)
    if blocks_of is not None:
        check_rank(blocks_of, "g_idx", 1)
        g.require(sizes.ge(blocks_of.numel, K), "a g_idx of at least {} elements, not {}", K, blocks_of.numel)

    def weight(k: Size, n: Size) -> Scalar:
        block = g.index(blocks_of[k], blocks) if blocks_of else k // block_size
        if zeros is None:
            zero = scalars.const(2 ** (bits - 1), F32)
        else:
            zero = packed_field(zeros, (n, block), bits).to(F32) if zeros.dtype is U8 else zeros[n, block].to(F32)
        return ((packed_field(b, (n, k), bits).to(F32) - zero) * scales[n, block].to(F32)).to(a.dtype)

    return summed(g, matmul(g, a, g.loop((K, N), weight)), bias)


lowering("MatMulIntegerToFloat", domain=MICROSOFT)(scaled_matmul)


@lowering("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    g: Builder, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, scale, zero = quantize_dynamically(g, a)
    return scaled_matmul(g, levels, b, scale, b_scale, zero, b_zero, bias)


@lowering("QGemm", domain=MICROSOFT)
def quantized_gemm(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    accumulators = integer_matmul(g, transpose(g, a) if transA else a, transpose(g, b) if transB else b, a_zero, b_zero)
    y = g.map(lambda total, s, t: total.to(F32) * (s * t * alpha), summed(g, accumulators, bias), a_scale, b_scale)
    return y if scale is None else quantize(g, y, scale, zero)
