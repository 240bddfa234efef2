"""Running sums and products, and the compaction that is built on them: NonZero and Compress."""

from __future__ import annotations

import numpy as np

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.host_values import is_small
from tactica.importer.registry import lowering
from tactica.ir import graph, scalars, sizes
from tactica.ir.dtypes import BOOL, F32, F64, I32, I64, DType
from tactica.ir.graph import CustomKernel, Tensor
from tactica.ir.scalars import Scalar, select
from tactica.ir.sizes import Size

from .indexing import scattered, stored_index
from .views import moved, reshaped

_ALWAYS_LOOPED = 16
_MAX_LOOPED = 256
_MAX_LOOPED_WORK = 1 << 20
_MAX_ONE_TASK = 32768
_SPAN = 8192
_MAX_LOOKS_BACK = 6
_C_TYPES = {F32: "float", F64: "double", I32: "u32", I64: "u64"}  # Unsigned, so that overflow wraps.

SHARED = """
#if LANES > 1
__shared__
#endif
"""
"""Before a declaration in a `CustomKernel`, makes the lanes of a task share it."""

# Each lane totals a slice, the lanes scan those totals together, and each goes through its slice again.
_SCAN = """
{shared} {T} totals[LANES];
const i64 n = p0, span = p1, chunks = (n + span - 1) / span, start = task % chunks * span;
const i64 length = n - start < span ? n - start : span, offset = task / chunks * n + start;
const i64 share = (length + LANES - 1) / LANES;
const i64 first = lane * share, last = first + share < length ? first + share : length;
{T} own = {nothing};
if (last < length) for (i64 i = first; i < last; ++i) own = own {op} ({T})b0[offset + i];
totals[lane] = own;
SYNC();
for (i32 back = 1; back < LANES; back *= 2) {{
  if (lane >= back) own = totals[lane - back] {op} own;
  SYNC();
  totals[lane] = own;
  SYNC();
}}
{T} total = lane ? ({T})b1[task] {op} totals[lane - 1] : ({T})b1[task];
for (i64 i = first; i < last; ++i) b2[offset + i] = total = total {op} ({T})b0[offset + i];
"""
_SCAN_IN_PYTHON = "b2[:] = np.{op}.accumulate(b0.reshape(-1, p0), 1, b2.dtype).reshape(-1)"


def index_type(extent: Size) -> DType:
    """The narrowest type that counts up to an extent."""
    return I32 if sizes.hi(extent) < 2**31 else I64


def _over(kind: str, x: Tensor, row: tuple[Size, ...], start: Size, length: Size, end: Size) -> Scalar:
    def term(r: Size) -> Scalar:
        counts = sizes.lt(start + r, end)
        return select(counts, x.masked((*row, start + r), counts), scalars.identity(kind, x.dtype))

    return graph.reduce(kind, [length], term)


def shifted(g: Builder, kind: str, totals: Tensor) -> Tensor:
    """Running totals that leave out their own element."""

    def element(*i: Size) -> Scalar:
        later = sizes.ge(i[-1], 1)
        return select(later, totals.masked((*i[:-1], i[-1] - 1), later), scalars.identity(kind, totals.dtype))

    return g.loop(totals.shape, element)


def running(g: Builder, kind: str, x: Tensor, split: bool = True) -> Tensor:
    """The running sum or product along the last axis. With `split`, a long row is shared among many tasks."""
    *rows, n = x.shape
    # A loop does quadratic work, but it fuses, and runs only once for each shape where its input allows.
    is_cheap = sizes.hi(n) <= _MAX_LOOPED and g.symbols.hint(x.numel * n) <= _MAX_LOOPED_WORK
    if is_cheap or sizes.hi(n) <= _ALWAYS_LOOPED:
        return g.loop(x.shape, lambda *i: _over(kind, x, i[:-1], 0, n, i[-1] + 1))
    wide = g.cast(x, x.dtype.compute if x.dtype.is_float else I32 if x.dtype is I32 else I64)
    if split and sizes.hi(n) > _MAX_ONE_TASK:
        span: Size = _SPAN
        chunks = sizes.ceildiv(n, span)
        totals = g.loop(
            (*rows, chunks), lambda *i: _over(kind, wide, i[:-1], i[-1] * _SPAN, sizes.minimum(n, _SPAN), n)
        )
        carries = shifted(g, kind, running(g, kind, totals, split=False))
    else:
        span, chunks = n, sizes.minimum(n, 1)
        carries = g.loop(rows, lambda *_: scalars.identity(kind, wide.dtype))
    sign, nothing = ("+", 0) if kind == "add" else ("*", 1)
    op = CustomKernel(
        outputs=[Tensor(wide.dtype, x.shape)],
        arguments=[wide, carries],
        parameters=(n, span),
        tasks=sizes.product(rows) * chunks,
        source=_SCAN.format(shared=SHARED, T=_C_TYPES[wide.dtype], op=sign, nothing=nothing),
        python=_SCAN_IN_PYTHON.format(op="add" if kind == "add" else "multiply"),
    )
    return g.cast(g.add(op).output, x.dtype)


@lowering("CumSum", "CumProd")
def cumulative(g: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (given,) = g.ints(axis)
    along, kind = axis_of(given, x.rank), "add" if g.node.op_type == "CumSum" else "mul"

    def flipped(t: Tensor) -> Tensor:
        return g.loop(t.shape, lambda *i: t[(*i[:-1], t.shape[-1] - 1 - i[-1])]) if reverse else t

    totals = running(g, kind, flipped(moved(g, x, along, -1)))
    return moved(g, flipped(shifted(g, kind, totals) if exclusive else totals), -1, along)


def tally(g: Builder, flags: Tensor) -> tuple[Tensor, Tensor]:
    """How many flags are set along the last axis up to each, itself included, and how many in each row."""
    *rows, n = flags.shape
    ranks = running(g, "add", g.cast(flags, index_type(n)))
    return ranks, g.loop(rows, lambda *i: ranks.masked((*i, n - 1), sizes.ge(n, 1)).to(I64))


def packed(g: Builder, flags: Tensor, ranks: Tensor, width: Size) -> Tensor:
    """The positions of the set flags of each row, and zeros after them up to `width`."""

    def update(*i: Size) -> tuple[tuple[Size, ...], Scalar, Scalar]:
        return (*i[:-1], stored_index(ranks[i] - 1, width)), scalars.of_size(i[-1], ranks.dtype), flags[i]

    base = g.loop((*flags.shape[:-1], width), lambda *_: scalars.const(0, ranks.dtype))
    return scattered(g, base, flags.shape, update)


def counted(g: Builder, count: Tensor, most: Size) -> Size:
    """A count that was computed from data, as a size."""
    return g.dim(g.size(count)) if count.data is not None or count in g._known else g.read_count(count, most)


def _is_all_set(g: Builder, flags: Tensor) -> bool:
    """Before it had Range, ONNX counted by a NonZero of ones."""
    body = flags[graph.variables(flags.shape)]
    for _ in range(_MAX_LOOKS_BACK):
        if len(scalars.loads(body)) == 1:
            body = graph.expand(body, lambda _: True)
    return body.number == 1


def set_positions(g: Builder, flags: Tensor) -> Tensor:
    """Where a row of flags is set."""
    if flags.data is not None:
        return g.constant(np.flatnonzero(flags.data), I64)
    if _is_all_set(g, flags):
        return g.loop(flags.shape, scalars.of_size)
    ranks, total = tally(g, flags)
    count = counted(g, total, flags.numel)
    if is_small(flags.shape):  # As a loop, which the host can follow where the flags come from sizes.
        return g.loop([count], lambda k: graph.reduce("add", flags.shape, lambda j: (ranks[j] <= k).to(I64)))
    return packed(g, flags, ranks, count)


@lowering("NonZero")
def nonzero(g: Builder, x: Tensor) -> Tensor:
    if x.data is not None and x.rank:
        return g.constant(np.nonzero(x.data), I64)
    found = set_positions(g, reshaped(g, g.cast(x, BOOL), [x.numel]))

    def element(axis: Size, k: Size) -> Scalar:
        result = scalars.const(0, I64)
        for candidate, position in enumerate(sizes.unflatten(stored_index(found[k], x.numel), x.shape)):
            result = select(sizes.eq(axis, candidate), scalars.of_size(position), result)
        return result

    return g.loop([x.rank, found.numel], element)


@lowering("Compress")
def compress(g: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype is not BOOL:
        raise ValueError("its condition must be one row of bools")
    data, along = (reshaped(g, x, [x.numel]), 0) if axis is None else (x, axis_of(axis, x.rank))
    extent = data.shape[along]
    length = sizes.minimum(extent, condition.numel)
    found = set_positions(g, condition if length == condition.numel else g.loop([length], lambda k: condition[k]))
    return g.loop(
        replaced(data.shape, along, found.numel),
        lambda *i: data[replaced(i, along, stored_index(found[i[along]], extent))],
    )
