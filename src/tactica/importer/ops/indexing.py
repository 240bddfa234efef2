"""Operators that take their indices from data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import BOOL, F64, I64, U64
from tactica.ir.ops import Scatter
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_shape
from .elementwise import by_parts


def stored_index(value: Scalar, extent: Size) -> Size:
    """A position that an earlier step worked out. It is clamped all the same: the tuner feeds steps any data."""
    known = scalars.as_size(value)
    if known is not None:
        return sizes.maximum(sizes.minimum(known, extent - 1), 0)
    return scalars.as_index(scalars.maximum(scalars.minimum(value.to(I64), extent - 1), 0), extent)


def strict_index(g: Builder, value: Scalar, extent: Size) -> Size:
    """Like `Builder.index`, where a negative one is an error too."""
    if not value.dtype.is_integer:
        raise ValueError(f"its indices must be integers, not {value.dtype}")
    return g.index(scalars.select(value < 0, extent, value.to(I64)), extent)


def gathered(
    g: Builder, data: Tensor, positions: Tensor, axis: int = 0, index: Callable[[Scalar, Size], Size] = stored_index
) -> Tensor:
    """The slices of `data` at positions along an axis. `index` decides what a position out of range means."""
    end = axis + positions.rank
    return g.loop(
        replaced(data.shape, axis, *positions.shape),
        lambda *i: data[(*i[:axis], index(positions[i[axis:end]], data.shape[axis]), *i[end:])],
    )


def _require_something_to_index(g: Builder, extent: Size, count: Size) -> None:
    need = "no indices into an empty axis, but has {}"
    if extent == 0:
        g.require_equal(count, 0, need)
    g.require(sizes.either(sizes.ge(extent, 1), sizes.eq(count, 0)), need, count)


def _require_within(g: Builder, indices: Tensor, data: Tensor, axis: int) -> None:
    if indices.rank != data.rank:
        raise ValueError("its data and its indices differ in rank")
    for other, (used, extent) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            g.require(
                sizes.le(used, extent), f"its indices' size on axis {other}, {{}}, to be at most {{}}", used, extent
            )
    _require_something_to_index(g, data.shape[axis], indices.numel)


@lowering("Gather")
def gather(g: Builder, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    _require_something_to_index(g, data.shape[axis], indices.numel)
    return gathered(g, data, indices, axis, g.index)


@lowering("GatherElements")
def gather_elements(g: Builder, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    _require_within(g, indices, data, axis)
    return g.loop(indices.shape, lambda *i: data[replaced(i, axis, g.index(indices[i], data.shape[axis]))])


def _tuple_at(g: Builder, indices: Tensor, at: Sequence[Size], extents: Shape) -> Shape:
    return tuple(g.index(indices[(*at, k)], extent) for k, extent in enumerate(extents))


def _indexed_axes(g: Builder, data: Tensor, indices: Tensor, first: int) -> Shape:
    depth = g.static(indices.shape[-1])
    if first + depth > data.rank:
        raise ValueError(f"its index tuples are {depth} long, for data of rank {data.rank}")
    _require_something_to_index(g, sizes.product(data.shape[first : first + depth]), indices.numel)
    return data.shape[first : first + depth]


@lowering("GatherND")
def gather_nd(g: Builder, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    extents, outer = _indexed_axes(g, data, indices, batch_dims), indices.rank - 1
    for axis in range(batch_dims):
        g.same(data.shape[axis], indices.shape[axis], f"the batch sizes on axis {axis}")
    return g.loop(
        (*indices.shape[:-1], *data.shape[batch_dims + len(extents) :]),
        lambda *i: data[(*i[:batch_dims], *_tuple_at(g, indices, i[:outer], extents), *i[outer:])],
    )


def scattered(
    g: Builder,
    base: Tensor,
    extents: Sequence[Size],
    update: Callable[..., tuple[Sequence[Size], Scalar, Scalar | Size]],
    combine: str | None = None,
    serial_axes: Sequence[int] = (),
) -> Tensor:
    """A copy of `base` with an update at each point of `extents`: `update(*point)` is (where, value, whether).

    Points that may hit the same element must differ only on `serial_axes`.
    """
    point = loops.variables(extents)
    with g.over(extents):
        where, value, whether = update(*point)
    op = Scatter(
        outputs=[Tensor(base.dtype, base.shape)],
        base=base,
        extents=tuple(extents),
        parallel=tuple(i for axis, i in enumerate(point) if axis not in serial_axes and not isinstance(i, int)),
        serial=tuple(i for axis, i in enumerate(point) if axis in serial_axes and not isinstance(i, int)),
        targets=[scalars.of_size(position) for position in where],
        value=value,
        mask=scalars.lift(whether, BOOL),
        combine=combine,
    )
    return g.add(op).output


def _updated(
    g: Builder, data: Tensor, updates: Tensor, where: Callable[..., Shape], reduction: str, meeting: Sequence[int]
) -> Tensor:
    """`where(*i)` is the target of `updates[i]`. Updates with one target differ only on the axes of `meeting`."""
    check_among(reduction, "reduction", ("none", "add", "mul", "max", "min", "mean"))
    if reduction != "mean":
        combine = None if reduction == "none" else reduction  # With none, the last update wins, as in onnxruntime.
        return scattered(g, data, updates.shape, lambda *i: (where(*i), updates[i], 1), combine, meeting)
    if data.dtype.is_complex:
        return by_parts(g, lambda base, new: _updated(g, base, new, where, reduction, meeting), data, updates)

    def total(term: Callable[[Scalar, Shape], Scalar]) -> Tensor:
        def update(*i: Size) -> tuple[Shape, Scalar, Size]:
            return where(*i), term(updates[i], where(*i)), 1

        return scattered(g, g.loop(data.shape, lambda *i: term(data[i], i)), updates.shape, update, "add", meeting)

    wide = F64 if data.dtype.is_float else U64 if data.dtype.kind == "uint" else I64
    counts = total(lambda *_: scalars.const(1, wide))
    if data.dtype.is_float:
        return g.map(lambda summed, n: (summed / n).to(data.dtype), total(lambda x, _: x.to(wide)), counts)

    def floored(whole: Scalar, rest: Scalar, n: Scalar) -> Scalar:
        return (whole + rest / n - (scalars.apply("rem", rest, n) < 0).to(wide)).to(data.dtype)

    # Quotients and remainders are summed apart, so that nothing overflows.
    wholes = total(lambda x, at: x.to(wide) / counts[at])
    return g.map(floored, wholes, total(lambda x, at: scalars.apply("rem", x.to(wide), counts[at])), counts)


@lowering("ScatterElements", "Scatter")
def scatter_elements(
    g: Builder, data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = axis_of(axis, data.rank)
    _require_within(g, indices, data, axis)
    check_shape(g, updates, "updates", *indices.shape)
    return _updated(
        g, data, updates, lambda *i: replaced(i, axis, g.index(indices[i], data.shape[axis])), reduction, [axis]
    )


@lowering("ScatterND")
def scatter_nd(g: Builder, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    extents, outer = _indexed_axes(g, data, indices, 0), indices.rank - 1
    check_shape(g, updates, "updates", *indices.shape[:-1], *data.shape[len(extents) :])
    return _updated(
        g, data, updates, lambda *i: (*_tuple_at(g, indices, i[:outer], extents), *i[outer:]), reduction, range(outer)
    )


@lowering("TensorScatter")
def tensor_scatter(
    g: Builder, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    check_among(mode, "mode", ("linear", "circular"))
    axis = axis_of(axis, cache.rank)
    if axis == 0:
        raise ValueError("its axis cannot be that of the batch")
    room, length = cache.shape[axis], update.shape[axis]
    check_shape(g, update, "update", *replaced(cache.shape, axis, length))
    g.require(sizes.le(length, room), "its update of {} positions to fit in its cache of {}", length, room)
    check_shape(g, starts, "write_indices", cache.shape[0])

    def write(*i: Size) -> tuple[Shape, Scalar, Size]:
        if starts is None:
            return i, update[i], 1
        position = starts[i[0]] + i[axis]
        if mode == "circular":
            position = scalars.apply("rem", scalars.apply("rem", position, room) + room, room)
        return replaced(i, axis, strict_index(g, position, room)), update[i], 1

    return scattered(g, cache, update.shape, write)


@lowering("OneHot")
def one_hot(g: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = axis_of(axis, indices.rank + 1)
    check_shape(g, values, "values", 2)
    classes = g.dim(g.size(g.cast(depth, I64)), "its depth")

    def element(*i: Size) -> Scalar:
        label = indices[replaced(i, axis)].to(I64)
        hot = scalars.equal(label, i[axis]) | scalars.equal(label, i[axis] - classes)
        return scalars.select(hot, values[1], values[0])

    return g.loop((*indices.shape[:axis], classes, *indices.shape[axis:]), element)


@lowering("ReverseSequence")
def reverse_sequence(g: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    check_among((batch_axis, time_axis), "pair of axes", [(0, 1), (1, 0)])
    check_shape(g, lengths, "sequence_lens", x.shape[batch_axis])
    steps = x.shape[time_axis]

    def element(*i: Size) -> Scalar:
        length, time = scalars.of_size(strict_index(g, lengths[i[batch_axis]], steps + 1)), i[time_axis]
        return x[replaced(i, time_axis, stored_index(scalars.select(length > time, length - 1 - time, time), steps))]

    return g.loop(x.shape, element)
