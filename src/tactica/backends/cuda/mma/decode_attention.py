"""Attention for a few queries, split over the keys. See decode_attention.cuh."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tactica.backends import library_gemm, specs
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.families import Request
from tactica.backends.specs import AttentionSpec, LoopSpec, Slot
from tactica.backends.tactics import Candidate, Implementation, joined
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import KeyRanges
from tactica.ir.dtypes import F32
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size

from . import kernels

_TILE_ROWS = 16
_FEW_KEYS = 64
_BARRIER_BYTES = 8
_MAX_CLUSTER, _MAX_SPLITS = 8, 64
_TILINGS = (1, 2, 4, 6, 8, 12)
"""How many are tried, by effort."""


@dataclass(frozen=True)
class _Tiling:
    warps: int
    keys: int
    splits: int
    is_cluster: bool = False

    def __str__(self) -> str:
        return f"decode w{self.warps} k{self.keys} {'cluster' if self.is_cluster else 'split'}{self.splits}"


@dataclass(frozen=True)
class _Grouped:
    """An attention whose rows run over the `heads` that share their keys and values, and then over the queries."""

    spec: AttentionSpec
    heads: int
    queries: Size
    query: Callable[[Size, Size], Scalar]
    """The element of Q at a row and a feature."""

    @property
    def most_queries(self) -> int:
        return min(sizes.hi(self.queries), _TILE_ROWS // self.heads)

    @property
    def rows(self) -> int:
        return self.heads * self.most_queries

    @property
    def pitch(self) -> int:
        return 8 * kernels.head_chunks(self.spec)[1] + 4

    def shared_bytes(self, tiling: _Tiling) -> int:
        head_dim, width = kernels.head_chunks(self.spec)
        regions = tiling.warps * (_TILE_ROWS * head_dim + tiling.keys * (head_dim + width)) * 16
        return regions + tiling.is_cluster * (tiling.splits * self.rows * self.pitch * F32.itemsize + _BARRIER_BYTES)


def _grouped(spec: AttentionSpec, heads: int) -> _Grouped | None:
    """None unless runs of so many on the batch's last axis share their keys, values and key ranges."""
    last, queries = spec.batch[-1] if spec.batch else 0, spec.q.shape[0]
    if not sizes.divisible(specs.extent(last), heads):
        return None
    group, row = sizes.index("group", specs.extent(last) // heads), sizes.index("grouped", queries * heads)
    rewriter = rewrite.Rewriter(rewrite.binding((last, spec.row), (group * heads + row % heads, row // heads)))
    q, k, v = (operand.rewritten(rewriter) for operand in (spec.q, spec.k, spec.v))
    if sizes.free(row) & (sizes.free(k.offset) | sizes.free(v.offset)):
        return None
    if heads > 1 and any(sizes.free(last) & end.free for end in spec.key_ranges or ()):
        return None
    merged = replace(
        spec,
        batch=specs.moving((*spec.batch[:-1], group)),
        row=row,
        q=replace(q, shape=(queries * heads, q.shape[1])),
        k=k,
        v=v,
        score=rewriter.scalar(spec.score),
        store=spec.store.rewritten(rewriter),
        key_ranges=spec.key_ranges and KeyRanges(*map(rewriter.scalar, spec.key_ranges)),
    )
    return _Grouped(merged, heads, queries, lambda at, d: rewrite.substitute(q.load(row // heads, d), [row], [at]))


def _tilings(grouped: _Grouped, request: Request) -> list[_Tiling]:
    """The most promising first."""
    spec, target = grouped.spec, request.target
    batches, length = request.options.point.all((specs.volume(spec.batch), spec.k.shape[0]))

    def splits(blocks: int, keys: int, most: int) -> int:
        wanted = min(blocks // max(batches, 1), -(-keys // 128), most)
        return 1 << max(wanted, 1).bit_length() - 1

    def of(warps: int, keys: int, count: int) -> _Tiling:
        return _Tiling(warps, keys, count, target.capability >= 90 and 1 < count <= _MAX_CLUSTER)

    # A cache grows, so the first choice suits lengths beyond the tuner's.
    usual = splits(target.processors, min(sizes.hi(spec.k.shape[0]), max(4 * length, 1024)), _MAX_CLUSTER)
    many = splits(3 * target.processors, length, _MAX_SPLITS)
    found = [of(4 if usual > 1 else 8, 32, usual), of(4, 32, many), of(8, 64, 1), of(4, 64, usual)]
    found += [of(8, 32, max(usual // 2, 1)), _Tiling(4, 32, many), of(4, 32, usual), of(2, 32, usual)]
    wide = kernels.head_chunks(spec)[1] > 16
    fitting = (
        one for one in found if grouped.shared_bytes(one) <= target.shared_bytes and not (wide and one.keys > 32)
    )
    return list(dict.fromkeys(fitting))


def _merging(grouped: _Grouped, splits: int, slot: Slot) -> LoopSpec:
    """The kernel that merges the blocks' partial results, where they are not one cluster."""
    spec, pitch = grouped.spec, grouped.pitch
    batch, split = specs.position_of(spec.batch), sizes.index("r0", splits)
    start = ((batch * splits + split) * grouped.rows + spec.row) * pitch
    value, peak, total = (slot.load(start + at) for at in (spec.column, pitch - 4, pitch - 3))
    highest = scalars.reduce("max", [split], peak)
    weight = scalars.select(scalars.equal(peak, highest), 1, scalars.apply("exp", peak - highest))
    value, total = (scalars.reduce("add", [split], part * weight) for part in (value, total))
    result = scalars.select(total > 0, value / total, 0) if spec.zero_nans else value / total
    return LoopSpec(specs.moving((*spec.batch, spec.row, spec.column)), spec.store.with_result(result))


def _render(original: AttentionSpec, grouped: _Grouped, tiling: _Tiling, request: Request) -> Implementation:
    spec, target, scratch = grouped.spec, request.target, specs.Scratch(original)
    emitter, (head_dim, width) = CudaEmitter(request.options, spec.store.slot.dtype), kernels.head_chunks(spec)
    batches = specs.volume(spec.batch)
    parts.write_locate(emitter, replace(spec, key_ranges=None, q=replace(spec.q, shape=(1, 1))), 1, 8 * width)
    kernels.write_attention_origins(emitter, spec, _TILE_ROWS, tiling.keys, grouped.query)
    constants = kernels.instruction(spec.q.slot.dtype, target)
    constants |= parts.write_softmax(emitter, spec, _TILE_ROWS, tiling.keys, 8 * width)
    is_merged_later = tiling.splits > 1 and not tiling.is_cluster
    slot = scratch.take(F32, batches * tiling.splits * grouped.rows * grouped.pitch) if is_merged_later else None
    constants |= {
        "WARPS": tiling.warps,
        "SPLITS": tiling.splits,
        "IS_CLUSTER": tiling.is_cluster,
        "CLUSTER_SHAPE": parts.cluster_shape(tiling.splits if tiling.is_cluster else 1),
        "HEAD_CHUNKS": head_dim,
        "WIDTH_CHUNKS": width,
        "MOST_ROWS": grouped.rows,
        "ROW_COUNT": f"(i32){emitter.size(spec.q.shape[0])}",
        "PARTS": emitter.buffer(slot) if slot else 0,
    }
    limits = sizes.le(grouped.queries, grouped.most_queries), sizes.lt(spec.k.shape[0], 2**30)
    guard = (*library_gemm.nonempty(original), *kernels.alignment(original), *limits)
    launch = batches * tiling.splits, 32 * tiling.warps, grouped.shared_bytes(tiling)
    made = kernels.rendered(
        "decode_attention", emitter, constants, launch, guard, target, ["hopper/common"] * tiling.is_cluster
    )
    return joined([made, request.loop(_merging(grouped, tiling.splits, slot))], scratch.sizes) if slot else made


@kernels.MMA.offers(AttentionSpec, order=5)
def _attentions(spec: AttentionSpec, request: Request) -> Iterator[Candidate]:
    queries = request.options.point(spec.q.shape[0])
    if not 0 < queries <= _TILE_ROWS or sizes.hi(spec.k.shape[0]) <= _FEW_KEYS:
        return
    if not kernels.attention_tilings(spec, request.target, request.options):
        return
    grouped = next(filter(None, (_grouped(spec, heads) for heads in range(_TILE_ROWS // queries, 0, -1))))
    most = grouped.most_queries if grouped.most_queries < sizes.hi(grouped.queries) else None
    for tiling in _tilings(grouped, request)[: request.count(_TILINGS)]:
        yield Candidate("mma", str(tiling), partial(_render, spec, grouped, tiling, request), most_rows=most)
