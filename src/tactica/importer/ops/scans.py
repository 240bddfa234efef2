"""Running sums and products, and the compaction that is built on them: NonZero and Compress."""

from __future__ import annotations

import numpy as np

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.host_values import is_small
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import BOOL, I32, I64, DType
from tactica.ir.primitives import Compact, Scan
from tactica.ir.scalars import Scalar, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .indexing import gathered, stored_index
from .views import reshaped

_ALWAYS_LOOPED = 16
_MAX_LOOPED = 256
_MAX_LOOPED_WORK = 1 << 20
_MAX_LOOKS_BACK = 6


def index_type(extent: Size) -> DType:
    """The narrowest type that counts up to an extent."""
    return I32 if sizes.hi(extent) < 2**31 else I64


def running(g: Builder, kind: str, x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running totals of a `Scan`'s kind along an axis. With `exclusive`, each leaves out its own element."""
    axis = axis_of(axis, x.rank)
    n = x.shape[axis]

    def element(*i: Size) -> Scalar:
        def term(j: Size) -> Scalar:
            at = n - 1 - j if reverse else j
            counts = sizes.le(j + int(exclusive), n - 1 - i[axis] if reverse else i[axis])
            return select(counts, x.masked(replaced(i, axis, at), counts), scalars.identity(kind, x.dtype))

        return loops.reduce(kind, [n], term)

    # A loop does quadratic work, but it fuses, and runs only once for each shape where its input allows.
    is_cheap = sizes.hi(n) <= _MAX_LOOPED and g.symbols.hint(x.numel * n) <= _MAX_LOOPED_WORK
    if is_cheap or sizes.hi(n) <= _ALWAYS_LOOPED:
        return g.loop(x.shape, element)
    if x.dtype.is_complex:
        raise ValueError(f"it does not work with {x.dtype}")
    scan = Scan(sizes.product(x.shape[:axis]), n, sizes.product(x.shape[axis + 1 :]), kind, exclusive, reverse)
    return g.primitive(scan, [x], (x.dtype, x.shape))[0]


@lowering("CumSum", "CumProd")
def cumulative(g: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = g.ints(axis)
    return running(g, "add" if g.node.op_type == "CumSum" else "mul", x, along, bool(exclusive), bool(reverse))


def compacted(g: Builder, flags: Tensor) -> list[Tensor]:
    """The positions of the set flags along the last axis, and how many there are in each row. See `Compact`."""
    *rows, n = flags.shape
    return g.primitive(Compact(sizes.product(rows), n), [flags], (index_type(n), flags.shape), (index_type(n), rows))


def counted(g: Builder, count: Tensor, most: Size) -> Size:
    """A count that was computed from data, as a size."""
    return g.dim(g.size(count)) if count.data is not None or count in g._known else g.read_count(count, most)


def _is_all_set(g: Builder, flags: Tensor) -> bool:
    """Before it had Range, ONNX counted by a NonZero of ones."""
    body = flags[loops.variables(flags.shape)]
    for _ in range(_MAX_LOOKS_BACK):
        if len(scalars.loads(body)) == 1:
            body = loops.expand(body, lambda _: True)
    return body.number == 1


def set_positions(g: Builder, flags: Tensor) -> Tensor:
    """Where a row of flags is set."""
    if flags.data is not None:
        return g.constant(np.flatnonzero(flags.data), I64)
    if _is_all_set(g, flags):
        return g.loop(flags.shape, scalars.of_size)
    if is_small(flags.shape):  # As loops, which the host can follow where the flags come from sizes.
        ranks = running(g, "add", g.cast(flags, I32))
        total = g.loop([], lambda: loops.reduce("add", flags.shape, lambda j: flags[j].to(I64)))
        count = counted(g, total, flags.numel)
        return g.loop([count], lambda k: loops.reduce("add", flags.shape, lambda j: (ranks[j] <= k).to(I64)))
    positions, total = compacted(g, flags)
    return g.loop([g.read_count(total, flags.numel)], lambda k: positions[k])


@lowering("NonZero")
def nonzero(g: Builder, x: Tensor) -> Tensor:
    if x.data is not None and x.rank:
        return g.constant(np.nonzero(x.data), I64)
    if x not in g.nonzeros:  # PyTorch writes one for each use of a mask, and their counts must be known to be equal.
        g.nonzeros[x] = set_positions(g, reshaped(g, g.cast(x, BOOL), [x.numel]))
    found = g.nonzeros[x]

    def element(axis: Size, k: Size) -> Scalar:
        point = sizes.unflatten(stored_index(found[k], x.numel), x.shape) if x.rank else [0]
        return scalars.pick(list(map(scalars.of_size, point)), axis)

    return g.loop([x.rank, found.numel], element)


@lowering("Compress")
def compress(g: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype is not BOOL:
        raise ValueError("its condition must be one row of bools")
    data, along = (reshaped(g, x, [x.numel]), 0) if axis is None else (x, axis_of(axis, x.rank))
    length = sizes.minimum(data.shape[along], condition.numel)
    found = set_positions(g, condition if length == condition.numel else g.loop([length], lambda k: condition[k]))
    return gathered(g, data, found, along)
