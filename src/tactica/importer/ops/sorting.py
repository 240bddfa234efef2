"""Sorting, and the operators that are built on it: TopK and Unique."""

from __future__ import annotations

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import graph, scalars, sizes
from tactica.ir.dtypes import BOOL, F32, I32, I64, U32, U64
from tactica.ir.graph import CustomKernel, Tensor
from tactica.ir.scalars import Scalar, equal, select
from tactica.ir.sizes import Size

from .indexing import scattered, stored_index
from .scans import counted, index_type, packed, tally
from .views import moved, reshaped

_MAX_RANKED = 32
_RUN_LENGTHS = (1, 2048, 65536)
"""Each kernel merges runs of one length into the next, and the last into whole rows."""

_EARLIER = """
      i64 d = 0;
      while (d + 1 < depth && b0[keys + x * depth + d] == b0[keys + y * depth + d]) ++d;
      const bool earlier = b0[keys + y * depth + d] < b0[keys + x * depth + d];"""

# A merge sort of positions that keeps only the first `keep` of each run. In each pass the lanes share out the
# results evenly, and each finds by bisection how far into the two runs its own share begins.
_MERGE = """
const i64 n = p0, keep = p1, sorted = p2, span = p3, depth = {depth};
const i64 chunks = (n + span - 1) / span, row = task / chunks, start = task % chunks * span, keys = row * n * depth;
const i64 length = b2[row] - start < span ? b2[row] - start : span;
i32 passes = length > 0;
while ((sorted << passes) < length) ++passes;
const {T} *from = b1 + row * n + start;
for (i64 width = sorted; passes > 0; width *= 2, --passes) {{
  {T} *to = (passes & 1 ? b3 : b4) + row * n + start;
  const i64 run = width < keep ? width : keep, both = 2 * width < length ? 2 * width : length;
  const i64 each = both < keep ? both : keep, total = (length + 2 * width - 1) / (2 * width) * each;
  const i64 share = (total + LANES - 1) / LANES;
  i64 left = total - lane * share < share ? total - lane * share : share;
  i64 base = left > 0 ? lane * share / each * 2 * width : 0, k = left > 0 ? lane * share % each : 0;
  for (; left > 0; base += 2 * width, k = 0) {{
    const i64 na = length - base < run ? length - base : run, rest = length - base - width;
    const i64 nb = rest < 0 ? 0 : rest < run ? rest : run;
    i64 stop = k + left < each ? k + left : each;
    left -= stop - k;
    if (stop > na + nb) stop = na + nb;
    i64 i = k > nb ? k - nb : 0, most = k < na ? k : na;
    while (i < most) {{
      const i64 middle = (i + most) / 2, x = from[base + middle], y = from[base + width + k - 1 - middle];{earlier}
      if (earlier) most = middle; else i = middle + 1;
    }}
    i64 j = k - i;
    for (; k < stop && i < na && j < nb; ++k) {{
      const i64 x = from[base + i], y = from[base + width + j];{earlier}
      to[base + k] = earlier ? y : x;
      j += earlier;
      i += !earlier;
    }}
    for (; k < stop; ++k) to[base + k] = i < na ? from[base + i++] : from[base + width + j++];
  }}
  from = to;
  SYNC();
}}
"""
_MERGE_IN_PYTHON = """
b3[:] = b1
for keys, order, count in zip(b0.reshape(-1, p0, p4), b3.reshape(-1, p0), b2 if p2 == 1 else ()):
    order[:count] = order[np.lexsort(keys[order[:count]].T[::-1])]
"""


def sort_key(value: Scalar, descending: bool = False) -> Scalar:
    """An integer that is ordered as the value is. NaN counts as the greatest, and the two zeros as equal."""
    if value.dtype.is_float:
        unsigned = U32 if value.dtype.compute is F32 else U64
        bits = scalars.bitcast(value.to(value.dtype.compute), unsigned)
        key = select(scalars.is_nan(value), unsigned.highest, select(value < 0, ~bits, bits | 1 << unsigned.bits - 1))
    else:
        key = value if value.dtype.bits >= 32 else value.to(I32)
    return ~key if descending else key


def merge_sorted(g: Builder, keys: Tensor, positions: Tensor, counts: Tensor, keep: Size, depth: Size = 1) -> Tensor:
    """Sort the first `counts` positions of each row, stably, by the `depth` keys that each one stands for.

    Only the first `keep` of a row's result mean anything.
    """
    *rows, n = positions.shape
    known = depth if isinstance(depth, int) else "p4"
    source = _MERGE.format(T="i32" if positions.dtype is I32 else "i64", depth=known, earlier=_EARLIER)
    lengths = [length for length in _RUN_LENGTHS if length == 1 or 2 * length < sizes.hi(n)]
    for length, span in zip(lengths, [*lengths[1:], None], strict=True):
        op = CustomKernel(
            outputs=[Tensor(positions.dtype, positions.shape) for _ in range(2)],
            arguments=[keys, positions, counts],
            parameters=(n, keep, length, span or n, depth),
            tasks=sizes.product(rows) * (sizes.ceildiv(n, span) if span else sizes.minimum(n, 1)),
            source=source,
            python=_MERGE_IN_PYTHON,
        )
        positions = g.add(op).output
    return positions


def _in_order(g: Builder, shape: tuple[Size, ...]) -> tuple[Tensor, Tensor]:
    """Every position of every row, and how many those are."""
    positions = g.loop(shape, lambda *i: scalars.of_size(i[-1], index_type(shape[-1])))
    return positions, g.loop(shape[:-1], lambda *_: scalars.of_size(shape[-1]))


def argsort(g: Builder, keys: Tensor, keep: Size) -> Tensor:
    """The positions of the `keep` least keys along the last axis, in order. The earlier of equal keys comes first."""
    *rows, n = keys.shape

    def first_where(row: tuple[Size, ...], values: Tensor, wanted: Scalar) -> Scalar:
        return graph.reduce("min", [n], lambda j: select(equal(values[(*row, j)], wanted), scalars.of_size(j), n))

    def rank(*i: Size) -> Scalar:
        def precedes(j: Size) -> Scalar:
            other = keys[(*i[:-1], j)]
            return select(sizes.lt(j, i[-1]), other <= keys[i], other < keys[i]).to(I32)

        return graph.reduce("add", [n], precedes)

    if sizes.hi(keep) <= 1:
        least = g.loop(rows, lambda *i: graph.reduce("min", [n], lambda j: keys[(*i, j)]))
        return g.loop((*rows, keep), lambda *i: first_where(i[:-1], keys, least[i[:-1]]))
    if sizes.hi(n) <= _MAX_RANKED:
        ranks = g.loop(keys.shape, rank)
        return g.loop((*rows, keep), lambda *i: first_where(i[:-1], ranks, scalars.of_size(i[-1], I32)))
    order = merge_sorted(g, keys, *_in_order(g, keys.shape), keep)
    return g.loop((*rows, keep), lambda *i: order[i].to(I64))


@lowering("TopK")
def top_k(g: Builder, x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    axis, keep = axis_of(axis, x.rank), g.dim(g.size(k), "K")
    rows = moved(g, x, axis, -1)
    n = rows.shape[-1]
    g.require(sizes.le(keep, n), f"its K, {{}}, to be at most the size of axis {axis}, {{}}", keep, n)
    order = argsort(g, g.map(lambda value: sort_key(value, bool(largest)), rows), keep)
    values = g.loop(order.shape, lambda *i: rows[(*i[:-1], stored_index(order[i], n))])
    return [moved(g, values, -1, axis), moved(g, order, -1, axis)]


def _taken(g: Builder, values: Tensor, positions: Tensor) -> Tensor:
    return g.loop(positions.shape, lambda k: values[stored_index(positions[k], values.numel)].to(I64))


def _placed(g: Builder, values: Tensor, permutation: Tensor) -> Tensor:
    """The inverse of `_taken`."""
    n = permutation.numel
    base = g.loop([n], lambda _: scalars.const(0, I64))
    return scattered(g, base, [n], lambda k: ([stored_index(permutation[k], n)], values[k].to(I64), 1))


@lowering("Unique")
def unique(g: Builder, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    data, along = (reshaped(g, x, [x.numel]), 0) if axis is None else (x, axis_of(axis, x.rank))
    n, width = data.shape[along], sizes.product(replaced(data.shape, along))
    rows, each = reshaped(g, moved(g, data, along, 0), [n, width]), 2 if x.dtype.is_complex else 1
    depth = sizes.maximum(width * each, 1)

    def key(k: Size, d: Size) -> Scalar:
        own = scalars.parts(rows.masked((k, d // each), sizes.lt(d, width * each)))
        return sort_key(select(sizes.eq(d % each, 0), own[0], own[-1]))

    keys = g.loop([n, depth], key)
    order = merge_sorted(g, keys, *_in_order(g, (n,)), n, depth)

    def is_new(k: Size) -> Scalar:
        own, previous = (stored_index(order[at], n) for at in (k, sizes.maximum(k - 1, 0)))
        differs = graph.reduce("max", [depth], lambda d: (~equal(keys[own, d], keys[previous, d])).to(I32))
        return differs.to(BOOL) | sizes.eq(k, 0)

    heads = g.loop([n], is_new)
    ranks, total = tally(g, heads)
    count = counted(g, total, n)
    starts = packed(g, heads, ranks, count)

    def run_length(k: Size) -> Scalar:
        more = sizes.lt(k + 1, count)
        return select(more, starts.masked([k + 1], more).to(I64), n) - starts[k].to(I64)

    first, lengths = _taken(g, order, starts), g.loop([count], run_length)
    inverse = _placed(g, g.map(lambda rank: rank - 1, ranks), order)
    if not sorted:
        arrival = argsort(g, first, count)
        first, lengths = _taken(g, first, arrival), _taken(g, lengths, arrival)
        inverse = _taken(g, _placed(g, g.loop([count], scalars.of_size), arrival), inverse)
    values = g.loop(
        replaced(data.shape, along, count), lambda *i: data[replaced(i, along, stored_index(first[i[along]], n))]
    )
    return [values, first, inverse, lengths]
