"""Attention and rotary embeddings, spelled so that the attention pass makes one kernel of each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BOOL, I64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_rank, check_shape, evenly
from .contractions import matmul
from .normalization import softmax
from .views import concat, transpose

Adjust: TypeAlias = Callable[[Scalar, Size, Size, Size, Size], Scalar]
"""From a score, and its batch item, head, query and key, to the score with its masks and biases."""


class Attended(NamedTuple):
    """Whatever of these the model does not use is never computed."""

    result: Tensor
    scaled: Tensor
    capped: Tensor
    adjusted: Tensor
    weights: Tensor


def split_heads(g: Builder, x: Tensor, heads: Size) -> Tensor:
    """From [batch, position, head * feature] to [batch, head, position, feature]."""
    width = evenly(g, x.shape[2], heads, "features")
    return g.loop((x.shape[0], heads, x.shape[1], width), lambda n, h, i, d: x[n, i, h * width + d])


def merge_heads(g: Builder, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return g.loop((batch, length, heads * width), lambda n, i, f: x[n, f // width, i, f % width])


def after_past(g: Builder, past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else concat(g, past, new, axis=2)


def reader(g: Builder, x: Tensor, what: str, shape: Shape) -> Callable[..., Scalar]:
    """A tensor's elements by the indices of a shape that it broadcasts to."""
    if x.rank > len(shape):
        raise ValueError(f"its {what} must have rank {len(shape)} at most, not {x.rank}")
    moves = []
    for axis, (own, extent) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
        fits = sizes.either(sizes.eq(own, 1), sizes.eq(own, extent))
        g.require(fits, f"its {what} to have size 1 or {{}} on axis {axis}, not {{}}", extent, own)
        moves.append(1 if own == extent else 1 - sizes.eq(own, 1))
    return lambda *at: x[[i * move for i, move in zip(at[len(at) - x.rank :], moves, strict=True)]]


def attend(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adjust: Adjust,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    may_be_empty: bool = False,
) -> Attended:
    """All three are [batch, head, position, feature]. With `may_be_empty`, a row that sees no key gives zeros."""
    check_rank(q, "queries", 4)
    check_rank(k, "keys", 4)
    batch, heads, _, head_dim = q.shape
    check_shape(g, k, "keys", batch, k.shape[1], k.shape[2], head_dim)
    check_shape(g, v, "values", *k.shape[:3], v.shape[-1])
    sharing, wide = evenly(g, heads, k.shape[1], "query heads"), q.dtype.compute
    factor = scalars.const(scale, wide) if scale is not None else 1 / apply("sqrt", scalars.of_size(head_dim, wide))

    def for_each_head(x: Tensor) -> Tensor:
        return g.loop((batch, heads, k.shape[2], x.shape[3]), lambda n, h, j, d: x[n, h // sharing, j, d])

    scores = matmul(g, q, transpose(g, for_each_head(k), perm=(0, 1, 3, 2)))
    scaled = g.map(lambda score: score.to(wide) * factor, scores)
    capped = g.map(lambda score: apply("tanh", score / softcap) * softcap, scaled) if softcap > 0 else scaled
    adjusted = g.loop(scores.shape, lambda *i: adjust(capped[i], *i))
    weights = softmax(g, adjusted, 3)
    if may_be_empty:
        weights = g.map(lambda weight: select(scalars.is_nan(weight), 0, weight), weights)
    result = matmul(g, g.cast(weights, v.dtype), for_each_head(v))
    return Attended(*(g.cast(tensor, q.dtype) for tensor in (result, scaled, capped, adjusted, weights)))


def only_where(allowed: Scalar | Size, score: Scalar) -> Scalar:
    return select(allowed, score, -math.inf)


def _mask(g: Builder, mask: Tensor, shape: Shape) -> Adjust:
    """The keys beyond a short mask are masked out."""
    covered, keys = mask.shape[-1] if mask.rank else shape[3], shape[3]
    g.require(sizes.le(covered, keys), "its mask to cover at most its {} keys, not {}", keys, covered)
    read = reader(g, mask, "mask", (*shape[:3], covered))
    g.require(sizes.either(sizes.ge(covered, 1), sizes.eq(keys, 0)), "a mask that is not empty")

    def adjust(score: Scalar, n: Size, h: Size, i: Size, j: Size) -> Scalar:
        value = read(n, h, i, sizes.minimum(j, covered - 1))
        score = only_where(value, score) if mask.dtype is BOOL else score + value.to(score.dtype)
        return only_where(sizes.lt(j, covered), score)

    return adjust


@lowering("Attention", since=23)
def attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    check_rank(q, "queries", 3, 4)
    check_among(qk_matmul_output_mode, "qk_matmul_output_mode", range(4))
    if not q.rank == k.rank == v.rank or (past_k is None) != (past_v is None) or (past_k and lengths):
        raise ValueError("it needs Q, K and V of one rank, and either both past tensors, or lengths, or none of those")
    if flat := q.rank == 3:
        if min(q_num_heads, kv_num_heads) < 1:
            raise ValueError("with inputs of rank 3 it needs q_num_heads and kv_num_heads")
        q, k, v = split_heads(g, q, q_num_heads), split_heads(g, k, kv_num_heads), split_heads(g, v, kv_num_heads)
    k, v = after_past(g, past_k, k), after_past(g, past_v, v)
    masked = _mask(g, mask, (*q.shape[:3], k.shape[2])) if mask else None
    check_shape(g, lengths, "nonpad_kv_seqlen", q.shape[0])
    ahead = 0 if is_causal else right_window_size

    def adjust(score: Scalar, n: Size, h: Size, i: Size, j: Size) -> Scalar:
        key = scalars.of_size(j)
        own = scalars.of_size(i) + (lengths[n] - q.shape[2] if lengths else past_k.shape[2] if past_k else 0)
        allowed = key < lengths[n] if lengths else scalars.const(True, BOOL)
        if ahead >= 0:
            allowed &= key <= own + ahead
        if left_window_size >= 0:
            allowed &= key >= own - left_window_size
        return only_where(allowed, masked(score, n, h, i, j) if masked else score)

    may_be_empty = bool(mask or lengths or left_window_size >= 0)
    y, *stages = attend(g, q, k, v, adjust, scale=scale, softcap=softcap, may_be_empty=may_be_empty)
    return [merge_heads(g, y) if flat else y, k, v, stages[qk_matmul_output_mode]]


def rotated(
    g: Builder, x: Tensor, angle: Callable[[Size, Size, Size], tuple[Scalar, Scalar]], width: Size, interleaved: int
) -> Tensor:
    """Turn pairs among the first `width` features of x[batch, head, position, feature].

    `angle(batch, position, pair)` gives the cosine and the sine.
    """
    half = evenly(g, width, 2, "rotated features")
    g.require(sizes.le(width, x.shape[3]), "to rotate at most its {} features, not {}", x.shape[3], width)

    def element(n: Size, h: Size, i: Size, d: Size) -> Scalar:
        at = sizes.minimum(d, width - 1)
        pair, second = (at // 2, at % 2) if interleaved else (at % half, at // half)
        partner = x[n, h, i, 2 * pair + 1 - second if interleaved else pair + (1 - second) * half]
        cosine, sine = (part.to(x.dtype.compute) for part in angle(n, i, pair))
        own = x[n, h, i, d]
        return select(sizes.lt(d, width), own * cosine + partner * select(second, sine, -sine), own)

    return g.loop(x.shape, element) if width != 0 else x


def rotated_by_table(
    g: Builder, x: Tensor, cos: Tensor, sin: Tensor, position: Callable[[Size, Size], Scalar], width: Size, mixed: int
) -> Tensor:
    check_rank(cos, "table of cosines", 2)
    check_shape(g, sin, "table of sines", *cos.shape)
    g.require(sizes.le(width, 2 * cos.shape[1]), "tables for {} features, but they serve {}", width, 2 * cos.shape[1])
    g.require(sizes.either(sizes.ge(cos.shape[0], 1), sizes.eq(x.numel, 0)), "tables that are not empty")

    def rows_of(table: Tensor) -> Tensor:  # Every head of every layer needs the same.
        shape = x.shape[0], x.shape[2], table.shape[1]
        return g.loop(shape, lambda n, i, pair: table[g.index(position(n, i).to(I64), table.shape[0]), pair])

    cosines, sines = rows_of(cos), rows_of(sin)
    return rotated(g, x, lambda *at: (cosines[at], sines[at]), width, mixed)


@lowering("RotaryEmbedding", since=23)
def rotary_embedding(
    g: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    check_rank(x, "input", 3, 4)
    heads = split_heads(g, x, num_heads) if x.rank == 3 else x
    batch, _, length, features = heads.shape
    width = rotary_embedding_dim or features
    g.same(2 * cos.shape[-1], width, "twice the width of its tables and the number of features that it rotates")
    if positions is None:
        cosine, sine = (reader(g, table, "tables", (batch, length, cos.shape[-1])) for table in (cos, sin))
        y = rotated(g, heads, lambda *at: (cosine(*at), sine(*at)), width, interleaved)
    else:
        y = rotated_by_table(g, heads, cos, sin, reader(g, positions, "positions", (batch, length)), width, interleaved)
    return merge_heads(g, y) if x.rank == 3 else y
