"""Operators that only move elements about. They become index arithmetic in whatever reads them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from tactica.importer.branching import conditional
from tactica.importer.builder import Builder, Ints, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.index_maps import reshaped_indices
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_rank, evenly, only

_MAX_CONCAT_PIECES = 16


def reshaped(g: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """The same elements in a shape that is known to have as many."""
    return x if tuple(shape) == x.shape else g.loop(shape, lambda *i: x[reshaped_indices(i, shape, x.shape)])


def moved(g: Builder, x: Tensor, source: int, target: int) -> Tensor:
    """With one axis in another place."""
    source, target = axis_of(source, x.rank), axis_of(target, x.rank)
    order = [axis for axis in range(x.rank) if axis != source]
    return x if source == target else transpose(g, x, perm=[*order[:target], source, *order[target:]])


@lowering("Identity", takes="containers")
def identity(g: Builder, x: Tensor) -> Tensor:
    return x


@lowering("Reshape")
def reshape(g: Builder, x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    wanted = list(g.sizes(shape))
    for axis, extent in enumerate(wanted):
        if not allowzero and axis < x.rank:
            wanted[axis] = sizes.choose(sizes.eq(extent, 0), x.shape[axis], extent)
    inferred = [sizes.eq(extent, -1) for extent in wanted]
    g.require(sizes.le(sizes.total(inferred), 1), "at most one size of -1")
    given = [g.dim(sizes.choose(flag, 1, extent)) for flag, extent in zip(inferred, wanted, strict=True)]
    rest = sizes.floordiv(x.numel, sizes.product(given))
    dims = [
        extent if flag == 0 else g.dim(sizes.choose(flag, rest, extent))
        for flag, extent in zip(inferred, given, strict=True)
    ]
    count = sizes.product(dims)
    g.require_equal(x.numel, count, "as many elements after as before, but {} become {}")
    return reshaped(g, x, dims)


@lowering("Flatten")
def flatten(g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.rank <= axis <= x.rank:
        raise ValueError(f"its axis {axis} is out of range for rank {x.rank}")
    return reshaped(g, x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@lowering("Squeeze")
def squeeze(g: Builder, x: Tensor, axes: Ints | None = None) -> Tensor:
    given = () if axes is None else g.ints(axes)
    if given:
        return squeezed(g, x, {axis_of(axis, x.rank) for axis in given})

    def from_axis(axis: int, dropped: set[int]) -> list[Tensor]:
        if axis == x.rank:
            return [squeezed(g, x, dropped)]
        is_one = sizes.eq(x.shape[axis], 1)
        test = g.static(is_one) if g.symbols.from_inputs(is_one) else is_one
        return conditional(g, test, lambda: from_axis(axis + 1, {*dropped, axis}), lambda: from_axis(axis + 1, dropped))

    return from_axis(0, set())[0]


def squeezed(g: Builder, x: Tensor, dropped: Collection[int]) -> Tensor:
    for axis in sorted(dropped):
        g.require(sizes.eq(x.shape[axis], 1), f"axis {axis} to have size 1, not {{}}", x.shape[axis])
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    return g.loop(
        [x.shape[axis] for axis in kept], lambda *i: x[[i[kept.index(a)] if a in kept else 0 for a in range(x.rank)]]
    )


@lowering("Unsqueeze")
def unsqueeze(g: Builder, x: Tensor, axes: Ints) -> Tensor:
    given = g.ints(axes)
    rank = x.rank + len(given)
    added = {axis_of(axis, rank) for axis in given}
    kept = [axis for axis in range(rank) if axis not in added]
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return g.loop(shape, lambda *i: x[[i[axis] for axis in kept]])


@lowering("Transpose")
def transpose(g: Builder, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(reversed(range(x.rank))) if perm is None else [axis_of(axis, x.rank) for axis in perm]
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{order} is no permutation of {x.rank} axes")
    return g.loop([x.shape[axis] for axis in order], lambda *i: x[[i[order.index(a)] for a in range(x.rank)]])


@lowering("Expand")
def expand(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    result, (read, _) = g.broadcast(x.shape, tuple(map(g.dim, g.sizes(shape))))
    return x if result == x.shape else g.loop(result, lambda *i: x[read(i)])


@lowering("Tile", since=6)
def tile(g: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    shape = [extent * g.dim(count) for extent, count in zip(x.shape, g.sizes(repeats), strict=True)]
    return g.loop(shape, lambda *i: x[list(map(sizes.mod, i, x.shape))])


def _slice_bound(bound: Size, extent: Size, low: Size, high: Size) -> Size:
    if sizes.lo(bound) >= 2**31 - 1 and sizes.lo(bound) >= min(sizes.hi(extent), 2**62):
        return high
    if sizes.hi(bound) <= -(2**62):
        return low
    return sizes.clamp(bound + extent * sizes.lt(bound, 0), low, high)


@lowering("Slice")
def slice_(
    g: Builder, x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    begins = g.sizes(starts)
    chosen = range(len(begins)) if axes is None else [axis_of(axis, x.rank) for axis in g.ints(axes)]
    strides = [1] * len(begins) if steps is None else g.sizes(steps)
    shape, walks = list(x.shape), dict[int, tuple[Size, Size]]()
    for axis, start, end, step in zip(chosen, begins, g.sizes(ends), strides, strict=True):
        g.require(1 - sizes.eq(step, 0), "steps other than 0")
        extent, backward = x.shape[axis], sizes.lt(step, 0)
        start = _slice_bound(start, extent, 0, extent - backward)
        end = _slice_bound(end, extent, -backward, extent - backward)
        shape[axis], walks[axis] = g.dim(sizes.maximum(-((start - end) // step), 0)), (start, step)
    return g.loop(shape, lambda *i: x[[walks[a][0] + p * walks[a][1] if a in walks else p for a, p in enumerate(i)]])


def narrowed(g: Builder, x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    return g.loop(replaced(x.shape, axis, length), lambda *i: x[replaced(i, axis, i[axis] + start)])


@lowering("Split")
def split_(g: Builder, x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    extent, count = x.shape[axis], len(g.node.outputs)
    if split is None:
        each = sizes.ceildiv(extent, count)
        lengths = [g.dim(sizes.clamp(extent - each * k, 0, each)) for k in range(count)]
        starts = [each * k for k in range(count)]  # Running sums of such lengths would grow with each part.
    else:
        lengths = [g.dim(length) for length in g.sizes(split)]
        g.same(sizes.total(lengths), extent, "the sum of its parts and the size of the axis")
        starts = list(itertools.accumulate(lengths, initial=0))
    return [narrowed(g, x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowering("Concat")
def concat(g: Builder, *pieces: Tensor, axis: int) -> Tensor:
    if len(pieces) > _MAX_CONCAT_PIECES:
        groups = (pieces[k : k + _MAX_CONCAT_PIECES] for k in range(0, len(pieces), _MAX_CONCAT_PIECES))
        return concat(g, *(concat(g, *group, axis=axis) for group in groups), axis=axis)
    pieces = tuple(piece for piece in pieces if piece.shape != (0,)) or pieces[:1]
    axis, shape = axis_of(axis, pieces[0].rank), list(pieces[0].shape)
    for piece in pieces[1:]:
        if piece.rank != len(shape) or piece.dtype is not pieces[0].dtype:
            raise ValueError("its inputs differ in rank or in type")
        for a, extent in enumerate(piece.shape):
            shape[a] = shape[a] + extent if a == axis else g.same(shape[a], extent, f"its inputs' sizes on axis {a}")
    pieces = tuple(piece for piece in pieces if piece.shape[axis] != 0) or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    return g.loop(shape, lambda *i: loops.concatenated(pieces, axis, i), concat=(pieces, axis))


def _padded_position(position: Size, extent: Size, mode: str) -> Size:
    if mode == "edge":
        return sizes.clamp(position, 0, extent - 1)
    if mode == "wrap":
        return sizes.mod(position, extent)
    if mode == "reflect":
        period = sizes.maximum(2 * extent - 2, 1)
        return sizes.minimum(position % period, period - position % period)
    raise ValueError(f"its mode {mode!r} is unknown")


def padded_element(x: Tensor, at: Sequence[Size], axes: Collection[int], mode: str, value: Any) -> Scalar:
    """The element at a place that may lie outside x on some axes, by one of Pad's modes."""
    if mode != "constant":
        return x[[_padded_position(p, x.shape[a], mode) if a in axes else p for a, p in enumerate(at)]]
    inside = sizes.product(sizes.inside(at[axis], x.shape[axis]) for axis in axes)
    fill = (value[(0,) * value.rank] if value.numel != 0 else 0) if isinstance(value, Tensor) else value or 0
    return scalars.select(inside, x.masked(at, inside), fill)


@lowering("Pad", since=2)
def pad(
    g: Builder, x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in g.ints(axes)]
    amounts = g.sizes(pads)
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"it has {len(amounts)} pads for {len(chosen)} axes")
    shape, before = list(x.shape), dict[int, Size]()
    for axis, first, last in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if mode in ("reflect", "wrap") and not (sizes.nonnegative(first) and sizes.nonnegative(last)):
            start, end = sizes.maximum(-first, 0), sizes.maximum(-last, 0)  # What is cut off is not repeated.
            shape[axis] = g.dim(shape[axis] - start - end)
            x, first, last = narrowed(g, x, axis, start, shape[axis]), sizes.maximum(first, 0), sizes.maximum(last, 0)
        if (first, last) != (0, 0):
            shape[axis], before[axis] = g.dim(shape[axis] + first + last), first
            if mode != "constant":
                can_fill = sizes.either(sizes.ge(x.shape[axis], 1), sizes.eq(shape[axis], 0))
                g.require(can_fill, f"axis {axis} not to be empty in mode {mode}")

    def element(*i: Size) -> Scalar:
        at = [position - before.get(axis, 0) for axis, position in enumerate(i)]
        return padded_element(x, at, before, mode, value)

    return g.loop(shape, element)


@lowering("DepthToSpace")
def depth_to_space(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    check_rank(x, "input", 4)
    check_among(mode, "mode", ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    area = blocksize * blocksize
    g.require(sizes.eq(channels % area, 0), f"its {{}} channels to be a multiple of {area}", channels)

    def element(n: Size, c: Size, row: Size, column: Size) -> Scalar:
        cell = row % blocksize * blocksize + column % blocksize
        channel = cell * (channels // area) + c if mode == "DCR" else c * area + cell
        return x[n, channel, row // blocksize, column // blocksize]

    return g.loop([batch, channels // area, height * blocksize, width * blocksize], element)


@lowering("SpaceToDepth")
def space_to_depth(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    check_rank(x, "input", 4)
    check_among(mode, "mode", ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    area = blocksize * blocksize
    shape = [batch, channels * area, evenly(g, height, blocksize, "rows"), evenly(g, width, blocksize, "columns")]

    def element(n: Size, c: Size, row: Size, column: Size) -> Scalar:
        cell, channel = (c // channels, c % channels) if mode == "DCR" else (c % area, c // area)
        return x[n, channel, row * blocksize + cell // blocksize, column * blocksize + cell % blocksize]

    return g.loop(shape, element)


@lowering("CenterCropPad")
def center_crop_pad(g: Builder, x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    wanted = g.sizes(shape)
    if len(wanted) != len(chosen):
        raise ValueError(f"it has {len(wanted)} sizes for {len(chosen)} axes")
    result, shifts = list(x.shape), dict[int, Size]()
    for axis, extent in zip(chosen, wanted, strict=True):
        result[axis] = g.dim(extent)
        excess = x.shape[axis] - extent
        shifts[axis] = sizes.maximum(excess, 0) // 2 - sizes.maximum(-excess, 0) // 2

    def element(*i: Size) -> Scalar:
        at = [position + shifts.get(axis, 0) for axis, position in enumerate(i)]
        return x.masked(at, sizes.product(sizes.inside(at[axis], x.shape[axis]) for axis in shifts))

    return g.loop(result, element)


@lowering("Trilu")
def trilu(g: Builder, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ValueError("its input must have at least two dims")
    diagonal = scalars.of_size(0) if k is None else only(g, k, "k")

    def element(*i: Size) -> Scalar:
        offset = scalars.of_size(i[-1] - i[-2])
        return scalars.select(offset >= diagonal if upper else offset <= diagonal, x[i], 0)

    return g.loop(x.shape, element)
