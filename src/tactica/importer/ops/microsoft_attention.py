"""onnxruntime's forms of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import I64
from tactica.ir.scalars import Scalar, apply, clamp, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from .attention import (
    Attended,
    after_past,
    attend,
    merge_heads,
    only_where,
    reader,
    rotated,
    rotated_by_table,
    split_heads,
)
from .attributes import check_among, check_rank, check_shape, evenly, only
from .contractions import matmul
from .elementwise import summed
from .normalization import rms_norm
from .quantized import MICROSOFT, scaled_matmul
from .views import concat, narrowed, reshaped

_ROTARY_BASE = 10000.0


def _refuse(**features: Any) -> None:
    if used := [name for name, value in features.items() if value]:
        raise ValueError(f"tactica does not support its {used[0]}; export the model without it")


def _visible(g: Builder, mask: Tensor, shape: Shape, past: Size) -> Callable[[Size, Size, Size], Scalar]:
    """Whether a query of a batch item may see a key, from any of the forms of a padding mask."""
    batch, _, queries, keys = shape
    check_rank(mask, "mask", 1, 2, 3, 4)
    if mask.rank == 4:  # One square for the longest sequence.
        g.require(sizes.ge(sizes.minimum(*mask.shape[2:]), keys), "a mask for at least {} keys", keys)
        square = reader(g, mask, "mask", (batch, 1, *mask.shape[2:]))
        return lambda n, i, j: square(n, 0, past + i, j) > 0
    if mask.rank == 3:
        by_query = reader(g, mask, "mask", (batch, queries, keys))
        return lambda n, i, j: by_query(n, i, j) > 0
    if mask.rank == 2:
        by_key = reader(g, mask, "mask", (batch, keys))
        return lambda n, i, j: by_key(n, j) > 0
    count, has_starts = mask.shape[0], sizes.eq(mask.shape[0], 2 * batch)
    known = sizes.either(has_starts, sizes.either(sizes.eq(count, batch), sizes.eq(count, 3 * batch + 2)))
    g.require(known, "a mask with an end, or an end and a start, for each of {} items, not {} numbers", batch, count)
    return lambda n, i, j: (mask[n].to(I64) > j) & (mask.masked([n + batch], has_starts).to(I64) <= j)


def _masked_attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Size,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Attended:
    shape = (*q.shape[:3], k.shape[2])
    visible = _visible(g, mask, shape, past) if mask else None
    shift = reader(g, bias, "attention bias", shape) if bias else None

    def adjust(score: Scalar, n: Size, h: Size, i: Size, j: Size) -> Scalar:
        if shift:
            score += shift(n, h, i, j).to(score.dtype)
        if visible:
            score += select(visible(n, i, j), scalars.const(0, score.dtype), mask_filter_value)
        # A lone query is the newest token, and sees every key.
        horizon = sizes.choose(sizes.eq(shape[2], 1), shape[3], past)
        return only_where(sizes.le(j, i + horizon), score) if unidirectional else score

    return attend(g, q, k, v, adjust, scale=scale or None)


def _pieces(g: Builder, x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    g.same(x.shape[-1], sizes.total(widths), "the width of its packed Q, K and V and the sum of their own")
    return [narrowed(g, x, x.rank - 1, sizes.total(widths[:k]), width) for k, width in enumerate(widths)]


def _self_attention(
    g: Builder,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **scoring: Any,
) -> list[Tensor]:
    check_rank(projected, "input", 3)
    _refuse(past_present_share_buffer=past_present_share_buffer)
    widths: Shape = tuple(qkv_hidden_sizes) or (evenly(g, projected.shape[2], 3, "projected features"),) * 3
    q, k, v = (split_heads(g, piece, num_heads) for piece in _pieces(g, projected, widths))
    seen: Size = 0
    if past is not None:
        check_shape(g, past, "past", 2, *k.shape[:2], seen := past.shape[-2], k.shape[3])
    if do_rotary:
        width = rotary_embedding_dim or q.shape[3]

        def angle(_: Size, i: Size, pair: Size) -> tuple[Scalar, Scalar]:
            position, share, whole = (scalars.of_size(n, q.dtype.compute) for n in (seen + i, 2 * pair, width))
            turned = position * apply("exp", share / whole * -math.log(_ROTARY_BASE))
            return apply("cos", turned), apply("sin", turned)

        q, k = (rotated(g, x, angle, width, 0) for x in (q, k))
    if past is not None:
        earlier = (reshaped(g, narrowed(g, past, 0, which, 1), past.shape[1:]) for which in range(2))
        k, v = (after_past(g, old, new) for old, new in zip(earlier, (k, v), strict=True))
    y = merge_heads(g, _masked_attention(g, q, k, v, mask, bias, seen, **scoring).result)
    return [y, concat(g, *(reshaped(g, x, (1, *x.shape)) for x in (k, v)), axis=0)] if any(g.node.outputs[1:]) else [y]


@lowering("Attention", domain=MICROSOFT)
def projected_attention(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    return _self_attention(g, summed(g, matmul(g, x, w), bias), mask, past, attention_bias, **attributes)


@lowering("QAttention", domain=MICROSOFT)
def quantized_attention(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    projected = scaled_matmul(g, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(g, projected, mask, past, None, **attributes)


def _unpacked(g: Builder, x: Tensor, count: int) -> list[Tensor]:
    """The tensors in [batch, position, head, which, feature], each as [batch, position, head * feature]."""
    check_shape(g, x, "packed input", *x.shape[:3], count, x.shape[-1])
    return [reshaped(g, narrowed(g, x, 3, k, 1), (*x.shape[:2], x.shape[2] * x.shape[4])) for k in range(count)]


@lowering("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    g: Builder,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    **scoring: Any,
) -> list[Tensor]:
    _refuse(past_sequence_length=past_length, cache_indirection=beams)
    given = _unpacked(g, q, 3) if k is None else [q, *_unpacked(g, k, 2)] if v is None else [q, k, v]
    check_rank(given[0], "queries", 3)
    if (past_k is None) != (past_v is None):
        raise ValueError("it needs both past tensors, or neither")
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in given]
    biases: Sequence[Tensor | None] = _pieces(g, bias, widths) if bias else [None] * 3
    # Keys and values that come split into heads are from an earlier call, and have their bias already.
    q, k, v = (
        x if x.rank == 4 else split_heads(g, summed(g, x, shift), num_heads)
        for x, shift in zip(given, biases, strict=True)
    )
    k, v = after_past(g, past_k, k), after_past(g, past_v, v)
    attended = _masked_attention(g, q, k, v, mask, attention_bias, past_k.shape[2] if past_k else 0, **scoring)
    return [merge_heads(g, attended.result), k, v, attended.adjusted]


def _cached(g: Builder, past: Tensor | None, new: Tensor, start: Callable[[Size], Scalar], capacity: Size) -> Tensor:
    """A cache with `new` from each batch item's start on, what was there before it, and zeros after it."""
    batch, heads, count, width = new.shape
    if past is not None:
        check_shape(g, past, "past", batch, heads, past.shape[-2], width)

    def element(n: Size, h: Size, j: Size, d: Size) -> Scalar:
        offset = j - start(n)
        fresh = select(offset < count, new[n, h, scalars.as_index(clamp(offset, 0, count - 1), count), d], 0)
        return select(offset < 0, past.masked((n, h, j, d), sizes.lt(j, past.shape[2])), fresh) if past else fresh

    return g.loop((batch, heads, capacity, width), element, cache_write=past and (past, new, start))


@lowering("GroupQueryAttention", domain=MICROSOFT)
def grouped_attention(
    g: Builder,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    **_for_the_other_inputs: Any,
) -> list[Tensor]:
    _refuse(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    _refuse(**{"quantized cache or query lengths": any((k_scale, v_scale, *others))})
    check_rank(q, "queries", 3)
    if k is None or v is None:
        width = evenly(g, q.shape[2], num_heads + 2 * kv_num_heads, "packed features")
        q, k, v = _pieces(g, q, [width * heads for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = split_heads(g, q, num_heads), split_heads(g, k, kv_num_heads), split_heads(g, v, kv_num_heads)
    q = rms_norm(g, q, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)[0] if q_gain else q
    k = rms_norm(g, k, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)[0] if k_gain else k
    (batch, _, count, _), total = q.shape, g.dim(g.size(total_length), "its total_sequence_length")
    g.same(k.shape[2], count, "the numbers of its queries and its new keys")
    g.require(sizes.ge(count, 1) * sizes.le(count, total), "from 1 to {} new tokens, not {}", total, count)
    g.same(last_keys.numel, batch, "the number of its seqlens_k and its batch size")
    capacity, last = sizes.maximum(total, past_k.shape[-2] if past_k else 0), reshaped(g, last_keys, [batch])
    ends = g.loop([batch], lambda n: scalars.of_size(g.index(last[n], total) + 1))

    def start(n: Size) -> Scalar:  # The prompts of a batch are padded on the right.
        return select(sizes.eq(count, total), 0, scalars.maximum(ends[n] - count, 0))

    listed = reader(g, positions, "position_ids", (batch, count)) if positions else None

    def position(n: Size, i: Size) -> Scalar:
        if listed is None:
            return start(n) + i
        is_prompt = sizes.eq(count, total)  # There onnxruntime counts on from the first position.
        return listed((1 - is_prompt) * n, (1 - is_prompt) * i).to(I64) + is_prompt * i

    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs its tables of cosines and sines")
        turning = (cos, sin, position, 2 * cos.shape[-1], rotary_interleaved)
        q, k = rotated_by_table(g, q, *turning), rotated_by_table(g, k, *turning)
    k, v = _cached(g, past_k, k, start, capacity), _cached(g, past_v, v, start, capacity)
    shift = reader(g, attention_bias, "attention bias", (batch, num_heads, count, total)) if attention_bias else None

    def adjust(score: Scalar, n: Size, h: Size, i: Size, j: Size) -> Scalar:
        own, allowed = start(n) + i, ends[n] > j
        if causal:
            allowed &= own >= j
        if local_window_size >= 0:
            allowed &= own - local_window_size < j
        return only_where(allowed, score + shift(n, h, i, j).to(score.dtype) if shift else score)

    keys, values = (narrowed(g, x, 2, 0, total) for x in (k, v))
    attended = attend(g, q, keys, values, adjust, scale=scale or None, softcap=softcap, may_be_empty=True)
    y = _with_sinks(g, attended, sinks) if sinks or smooth_softmax > 0 else attended.result
    return [merge_heads(g, y), k, v]


def _with_sinks(g: Builder, attended: Attended, sinks: Tensor | None) -> Tensor:
    """Each head has one more key, with a fixed score and no value, which takes its share of the weight."""
    y, scores = attended.result, g.cast(attended.adjusted, attended.result.dtype.compute)
    check_shape(g, sinks, "head_sink", y.shape[1])

    def kept(n: Size, h: Size, i: Size) -> Scalar:
        sink = sinks[h].to(scores.dtype) if sinks else 0
        rest = loops.reduce("add", scores.shape[3:], lambda j: apply("exp", scores[n, h, i, j] - sink))
        return 1 / (1 + 1 / rest)

    shares = g.loop(y.shape[:3], kept)
    return g.loop(y.shape, lambda *i: y[i] * shares[i[:3]])


@lowering("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    g: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    check_rank(x, "input", 3, 4)
    width = rotary_embedding_dim or 2 * cos.shape[-1]
    heads = x if x.rank == 4 else split_heads(g, x, num_heads or evenly(g, x.shape[2], width, "features"))
    if positions.rank < 2:
        first = only(g, positions, "position_ids")
        y = rotated_by_table(g, heads, cos, sin, lambda _, i: first + i, width, interleaved)
    else:
        position = reader(g, positions, "position_ids", (heads.shape[0], heads.shape[2]))
        y = rotated_by_table(g, heads, cos, sin, position, width, interleaved)
    return y if x.rank == 4 else merge_heads(g, y)


@lowering("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    g: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a time, a row and a column, and each pair of features turns by one of the three."""
    check_rank(x, "input", 3, 4)
    check_among(mrope_layout, "mrope_layout", (0, 1))
    check_among(len(mrope_section), "number of sections", [3])
    pairs, (times, rows, columns) = sum(mrope_section), mrope_section
    heads = x if x.rank == 4 else split_heads(g, x, num_heads or evenly(g, x.shape[2], 2 * pairs, "features"))
    g.same(rotary_embedding_dim or heads.shape[3], 2 * pairs, "the features that it rotates and twice its sections")
    check_shape(g, positions, "position_ids", 3, heads.shape[0], heads.shape[2])
    check_shape(g, cos, "table of cosines", cos.shape[0], pairs)
    check_shape(g, sin, "table of sines", *cos.shape)

    def stream(pair: Size) -> Size:
        if mrope_layout:
            return pair % 3 * sizes.lt(pair // 3, sizes.choose(sizes.eq(pair % 3, 1), rows, columns))
        return sizes.ge(pair, times) + sizes.ge(pair, times + rows)

    def rows_of(table: Tensor) -> Tensor:
        return g.loop(
            (*positions.shape[1:], pairs),
            lambda n, i, pair: table[g.index(positions[stream(pair), n, i], table.shape[0]), pair] * scale,
        )

    cosines, sines = rows_of(cos), rows_of(sin)
    y = rotated(g, heads, lambda *at: (cosines[at], sines[at]), 2 * pairs, interleaved)
    return y if x.rank == 4 else merge_heads(g, y)
