"""Sorting, and the operators that are built on it: TopK and Unique."""

from __future__ import annotations

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import BOOL, I32, I64, U32, U64
from tactica.ir.primitives import Sort
from tactica.ir.scalars import Scalar, equal, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .indexing import gathered, scattered, stored_index
from .scans import index_type, running, set_positions
from .views import moved, reshaped

_MAX_RANKED = 32


def sort_key(value: Scalar, descending: bool = False) -> Scalar:
    """An unsigned integer that is ordered as the value is. NaN counts as the greatest, and the two zeros as equal."""
    unsigned = U64 if value.dtype.bits > 32 else U32
    sign = 1 << unsigned.bits - 1
    if value.dtype.is_float:
        bits = scalars.bitcast(value.to(value.dtype.compute), unsigned)
        key = select(scalars.is_nan(value), unsigned.highest, select(value < 0, ~bits, bits | sign))
    else:
        key = value.to(unsigned) ^ sign if value.dtype.kind == "int" else value.to(unsigned)
    return ~key if descending else key


def argsort(g: Builder, keys: Tensor, keep: Size) -> Tensor:
    """The positions of the `keep` least keys along the last axis, in order. The earlier of equal keys comes first."""
    *rows, n = keys.shape

    def first_where(row: tuple[Size, ...], values: Tensor, wanted: Scalar) -> Scalar:
        return loops.reduce("min", [n], lambda j: select(equal(values[(*row, j)], wanted), scalars.of_size(j), n))

    def rank(*i: Size) -> Scalar:
        def precedes(j: Size) -> Scalar:
            other = keys[(*i[:-1], j)]
            return select(sizes.lt(j, i[-1]), other <= keys[i], other < keys[i]).to(I32)

        return loops.reduce("add", [n], precedes)

    if sizes.hi(keep) <= 1:
        least = g.loop(rows, lambda *i: loops.reduce("min", [n], lambda j: keys[(*i, j)]))
        return g.loop((*rows, keep), lambda *i: first_where(i[:-1], keys, least[i[:-1]]))
    if sizes.hi(n) <= _MAX_RANKED:
        ranks = g.loop(keys.shape, rank)
        return g.loop((*rows, keep), lambda *i: first_where(i[:-1], ranks, scalars.of_size(i[-1], I32)))
    (order,) = g.primitive(Sort(sizes.product(rows), n, keep), [keys], (index_type(n), (*rows, keep)))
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
    (order,) = g.primitive(Sort(1, n, n, depth), [keys], (index_type(n), (n,)))

    def is_new(k: Size) -> Scalar:
        own, previous = (stored_index(order[at], n) for at in (k, sizes.maximum(k - 1, 0)))
        differs = loops.reduce("max", [depth], lambda d: (~equal(keys[own, d], keys[previous, d])).to(I32))
        return differs.to(BOOL) | sizes.eq(k, 0)

    heads = g.loop([n], is_new)
    ranks, starts = running(g, "add", g.cast(heads, order.dtype)), set_positions(g, heads)
    count = starts.numel

    def run_length(k: Size) -> Scalar:
        more = sizes.lt(k + 1, count)
        return select(more, starts.masked([k + 1], more).to(I64), n) - starts[k].to(I64)

    first, lengths = _taken(g, order, starts), g.loop([count], run_length)
    inverse = _placed(g, g.map(lambda rank: rank - 1, ranks), order)
    if not sorted:
        arrival = argsort(g, g.map(sort_key, first), count)
        first, lengths = _taken(g, first, arrival), _taken(g, lengths, arrival)
        inverse = _taken(g, _placed(g, g.loop([count], scalars.of_size), arrival), inverse)
    return [gathered(g, data, first, along), first, inverse, lengths]
