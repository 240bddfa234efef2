"""Reading a tensor between its elements. Coordinates are float32, each step rounded, as exporters' runtimes have it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BOOL, F32, F64, I32, DType
from tactica.ir.scalars import Scalar, apply, clamp, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_shape, evenly, one_of
from .contractions import conv
from .elementwise import by_parts
from .windows import slide

_GRID_MODES = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


class Tap(NamedTuple):
    position: Size
    weight: Scalar | None = None
    counts: Scalar | None = None
    """Whether it is part of the blend. A weight of 0 would not do, since that turns an infinity into NaN."""


def real(size: Size, dtype: DType = F32) -> Scalar:
    return scalars.of_size(size, dtype)


def nearest_inside(position: Scalar, extent: Size) -> Size:
    """A whole float as an index, clamped to the axis. The clamp is in integers, so that it holds for NaN too."""
    return scalars.as_index(clamp(clamp(position, -1, 2**30).to(I32), 0, scalars.of_size(extent - 1, I32)), extent)


def is_inside(position: Scalar, extent: Size) -> Scalar:
    return (position >= 0) & (position < real(extent, position.dtype))


def require_samples(g: Builder, space: Sequence[Size], count: Size) -> None:
    g.require(sizes.either(sizes.ge(sizes.product(space), 1), sizes.eq(count, 0)), "an input that is not empty")


def blending_type(dtype: DType) -> DType:
    return dtype.compute if dtype.is_float else F32 if dtype.bits <= 16 else F64


def blended_as(value: Scalar, dtype: DType) -> Scalar:
    """A blend in the type of what was blended. Integers are rounded, and a cubic's overshoot is cut off."""
    if dtype.is_float or dtype is BOOL:
        return value.to(dtype)
    highest = min(dtype.highest, dtype.highest * (1 - 2**-53)) if dtype.bits == 64 else dtype.highest
    return clamp(apply("round", value), dtype.lowest, highest).to(dtype)


def weighted_terms(x: Tensor, taps: Sequence[Sequence[Tap]]) -> list[Scalar]:
    """An element times its weight, for every combination of one tap for each axis."""
    wide, terms = blending_type(x.dtype), []
    for corner in itertools.product(*taps):
        weight = scalars.fold("mul", [tap.weight for tap in corner if tap.weight is not None])
        term = x[[tap.position for tap in corner]].to(wide) * weight.to(wide)
        tests = [tap.counts for tap in corner if tap.counts is not None]
        terms.append(select(scalars.fold("and", tests), term, 0) if tests else term)
    return terms


def blend(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Scalar:
    if all(tap.weight is None for axis in taps for tap in axis):
        return x[[axis[0].position for axis in taps]]
    return blended_as(scalars.fold("add", weighted_terms(x, taps)), x.dtype)


def cubic_near(distance: Scalar, a: float) -> Scalar:
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: Scalar, a: float) -> Scalar:
    return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a


def neighbours(at: Scalar, cubic: float | None = None) -> list[tuple[Scalar, Scalar]]:
    """The whole positions around a point, with their weights: two, or four if given a cubic's coefficient."""
    left = apply("floor", at)
    t = at - left
    if cubic is None:
        return [(left, 1 - t), (left + 1, t)]
    weights = [cubic_far(t + 1, cubic), cubic_near(t, cubic), cubic_near(1 - t, cubic), cubic_far(2 - t, cubic)]
    return [(left + k, weight) for k, weight in enumerate(weights, -1)]


def zero_outside(points: Sequence[tuple[Scalar, Scalar]], extent: Size) -> list[Tap]:
    return [Tap(nearest_inside(at, extent), weight, is_inside(at, extent)) for at, weight in points]


def clamped_taps(at: Scalar, extent: Size) -> list[Tap]:
    """RoiAlign's rule: a point up to a pixel outside takes the edge's value, and one further out counts as 0."""
    seen = (at >= -1) & (at <= real(extent, at.dtype))
    points = neighbours(clamp(at, 0, real(extent - 1, at.dtype)))
    return [Tap(nearest_inside(point, extent), weight, seen) for point, weight in points]


def _reflected(at: Scalar, extent: Size, align_corners: int) -> Scalar:
    low, span = (0.0, real(extent - 1, at.dtype)) if align_corners else (-0.5, real(extent, at.dtype))
    folded = apply("rem", abs(at - low), span * 2)
    return select(span > 0, scalars.minimum(folded, span * 2 - folded) + low, 0)


@lowering("GridSample")
@lowering("GridSample", domain="com.microsoft")
def grid_sample(
    g: Builder, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    rank, width, wide = x.rank - 2, one_of(mode, "mode", _GRID_MODES), grid.dtype.compute
    check_among(padding_mode, "padding_mode", ["zeros", "border", "reflection"])
    if rank < 1 or grid.rank != x.rank:
        raise ValueError("its input and its grid must have the same rank, of at least 3")
    batch = g.same(x.shape[0], grid.shape[0], "the batch sizes of its input and its grid")
    g.same(grid.shape[-1], rank, "its grid's last size and its number of spatial axes")
    require_samples(g, x.shape[2:], grid.numel)

    def located(coordinate: Scalar, extent: Size) -> Scalar:
        unit = coordinate.to(wide) + 1
        if align_corners:
            at = unit / 2 * real(extent - 1, wide)
        else:
            at = (apply("exact_mul", unit, real(extent, wide)) - 1) / 2
        if padding_mode == "reflection":
            return _reflected(at, extent, align_corners)
        # Half a pixel out, both taps are the edge. On the edge itself, its neighbour would count with a weight of 0.
        return clamp(at, -0.5, real(extent, wide) - 0.5) if padding_mode == "border" and width < 4 else at

    def taps(at: Scalar, extent: Size) -> list[Tap]:
        points = neighbours(at, -0.75 if width == 4 else None)
        if padding_mode == "zeros":
            return zero_outside(points, extent)
        if padding_mode == "reflection":
            points = [(_reflected(point, extent, align_corners), weight) for point, weight in points]
        return [Tap(nearest_inside(point, extent), weight) for point, weight in points]

    def element(image: Tensor, n: Size, c: Size, *i: Size) -> Scalar:
        space = x.shape[2:]
        point = [located(grid[(n, *i, rank - 1 - axis)], extent) for axis, extent in enumerate(space)]
        if width > 1:
            return blend(image, [[Tap(n)], [Tap(c)], *map(taps, point, space)])
        point = [apply("round", at) for at in point]
        value = image[(n, c, *map(nearest_inside, point, space))]
        return select(scalars.fold("and", map(is_inside, point, space)), value, 0) if padding_mode == "zeros" else value

    return by_parts(g, lambda image: g.loop((batch, x.shape[1], *grid.shape[1:-1]), lambda *i: element(image, *i)), x)


@lowering("AffineGrid")
def affine_grid(g: Builder, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *extents = g.sizes(size)
    rank, space, wide = len(extents), [g.dim(extent) for extent in extents], theta.dtype.compute
    check_shape(g, theta, "matrices", batch, rank, rank + 1)

    def unit(position: Size, extent: Size) -> Scalar:
        span = sizes.maximum(extent - 1, 1) if align_corners else extent
        return real(2 * position + (0 if align_corners else 1) - span, wide) / real(span, wide)

    def element(n: Size, *i: Size) -> Scalar:
        *at, row = i
        terms = [theta[n, row, rank - 1 - axis] * unit(at[axis], space[axis]) for axis in reversed(range(rank))]
        return scalars.fold("add", [*terms, theta[n, row, rank]])

    return g.loop((theta.shape[0], *space, rank), element)


@lowering("DeformConv")
def deformable_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Any = None,
    **geometry: Any,
) -> Tensor:
    """Each tap's sample becomes a channel, which leaves a convolution of single pixels."""
    if x.rank != w.rank or x.rank < 3:
        raise ValueError("its input and its weights must have the same rank, of at least 3")
    (batch, channels, *old), (filters, _, *taps), rank = x.shape, w.shape, x.rank - 2
    per_group = g.same(evenly(g, channels, group, "channels"), w.shape[1], "the channels of its input and weights")
    per_offset, count = evenly(g, channels, offset_group, "channels"), sizes.product(taps)
    window, space, _ = slide(g, x.shape[2:], taps, **geometry)
    check_shape(g, offsets, "offsets", batch, offset_group * count * rank, *space)
    check_shape(g, mask, "mask", batch, offset_group * count, *space)
    require_samples(g, old, offsets.numel)
    wide = x.dtype.compute

    def sample(n: Size, column: Size, *pixel: Size) -> Scalar:
        part, tap, own = sizes.unflatten(column, (group, count, per_group))
        channel = part * per_group + own
        which = channel // per_offset * count + tap
        regular = window.positions(pixel, sizes.unflatten(tap, taps))
        point = [real(at, wide) + offsets[(n, which * rank + axis, *pixel)].to(wide) for axis, at in enumerate(regular)]
        value = blend(x, [[Tap(n)], [Tap(channel)], *map(zero_outside, map(neighbours, point), old)])
        return value if mask is None else value * mask[(n, which, *pixel)]

    def weight(f: Size, column: Size, *_: Size) -> Scalar:
        return w[(f, column % per_group, *sizes.unflatten(column // per_group, taps))]

    samples = g.loop((batch, channels * count, *space), sample)
    return conv(g, samples, g.loop((filters, per_group * count, *[1] * rank), weight), bias, group=group)
