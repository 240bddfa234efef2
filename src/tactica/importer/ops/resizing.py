"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F32, I64
from tactica.ir.scalars import Scalar, apply, maximum, minimum, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, one_of
from .elementwise import by_parts
from .sampling import (
    Tap,
    blend,
    blended_as,
    blending_type,
    cubic_far,
    cubic_near,
    is_inside,
    nearest_inside,
    neighbours,
    real,
    require_samples,
    zero_outside,
)

_CROP = "tf_crop_and_resize"
_COORDINATE_MODES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    _CROP,
)  # fmt: skip
_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
}


@dataclass(frozen=True)
class _Axis:
    old: Size
    new: Size
    scale: Scalar
    mode: str
    region: tuple[Scalar, ...]

    def source(self, position: Size) -> Scalar:
        """Where an output position lies in the input."""
        at, old, new, scale = real(position), self.old, self.new, self.scale
        several, last, gaps = sizes.ge(new, 2), real(old - 1), real(sizes.maximum(new - 1, 1))
        match self.mode:
            case "asymmetric":
                return at / scale
            case "half_pixel":
                return (at + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return select(several, (at + 0.5) / scale - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "half_pixel_symmetric":
                adjustment = real(new) / apply("exact_mul", scale, real(old))
                return apply("exact_mul", real(old) / 2, 1 - adjustment) + (at + 0.5) / scale - 0.5
            case "align_corners":
                # The whole size, as PyTorch and onnxruntime have it. ONNX's reference takes old * scale unrounded.
                return select(several, apply("exact_mul", at, last) / gaps, 0)
        start, end = self.region
        spread = apply("exact_mul", start, last) + at * (end - start) * last / gaps
        return select(several, spread, (start + end) * 0.5 * last)

    def repeats(self, nearest_mode: str) -> int | None:
        """How many times each element is repeated, where floats would compute just that."""
        halves = self.mode in ("half_pixel", "pytorch_half_pixel") and nearest_mode.startswith("round")
        if not halves and (self.mode, nearest_mode) != ("asymmetric", "floor"):
            return None
        return next((n for n in (2, 4, 8, 16) if self.scale.number == n), None)


def _by_sizes(g: Builder, olds: Sequence[Size], news: Sequence[Size], policy: str) -> list[tuple[Size, Scalar]]:
    extreme = one_of(policy, "keep_aspect_ratio_policy", {"stretch": None, "not_larger": "min", "not_smaller": "max"})
    scales = [
        scalars.const(1, F32) if old == new else real(new) / real(old) for old, new in zip(olds, news, strict=True)
    ]
    if extreme is None:
        return list(zip(news, scales, strict=True))
    scale = scalars.fold(extreme, scales)
    return [(g.size(apply("floor", apply("exact_mul", real(old), scale) + 0.5).to(I64)), scale) for old in olds]


def _by_scales(g: Builder, olds: Sequence[Size], scales: Sequence[Scalar]) -> list[tuple[Size, Scalar]]:
    result = []
    for old, scale in zip(olds, (scale.to(F32) for scale in scales), strict=True):
        g.require(g.size((scale > 0) & (scale < 2**31)), "scales that are above 0 and finite")
        result.append((old if scale.number == 1 else g.size(apply("floor", real(old) * scale).to(I64)), scale))
    return result


def _filtered(g: Builder, x: Tensor, along: int, axis: _Axis, cubic: float | None, exclude_outside: int) -> Tensor:
    """One axis through a filter that widens as the tensor shrinks."""
    squeeze = select(axis.scale > 0, minimum(axis.scale, 1), 1)
    radius = sizes.maximum(g.size(apply("ceil", (1 if cubic is None else 2) / squeeze).to(I64)), 1)
    # With a result that is not empty, the scale is at least 1 / (2 * old).
    radius = sizes.minimum(radius, 4 * axis.old + 1)

    def point(position: Size, tap: Size) -> Scalar:
        return apply("floor", axis.source(position)) + real(tap + 1 - radius)

    def weight(position: Size, tap: Size) -> Scalar:
        distance = abs((point(position, tap) - axis.source(position)) * squeeze)
        if cubic is None:
            value = maximum(1 - distance, 0)
        else:
            value = select(distance <= 1, cubic_near(distance, cubic), cubic_far(minimum(distance, 2), cubic))
        return select(is_inside(point(position, tap), axis.old), value, 0) if exclude_outside else value

    raw = g.loop((axis.new, 2 * radius), weight)
    totals = g.loop([axis.new], lambda position: loops.reduce("add", [2 * radius], lambda tap: raw[position, tap]))
    weights = g.loop(raw.shape, lambda position, tap: (raw[position, tap] / totals[position]).to(x.dtype))

    def element(*i: Size) -> Scalar:
        def term(tap: Size) -> Scalar:
            value, share = x[replaced(i, along, nearest_inside(point(i[along], tap), axis.old))], weights[i[along], tap]
            return select(scalars.equal(share, 0), 0, value * share)  # An infinity beyond the filter must stay out.

        return loops.reduce("add", [2 * radius], term)

    return g.loop(replaced(x.shape, along, axis.new), element)


def _interpolating(axis: _Axis, position: Size, cubic: float | None, exclude_outside: int) -> list[Tap]:
    points = neighbours(axis.source(position), cubic)
    if not exclude_outside:
        return [Tap(nearest_inside(at, axis.old), weight) for at, weight in points]
    total = scalars.fold("add", (select(is_inside(at, axis.old), weight, 0) for at, weight in points))
    return zero_outside([(at, weight / select(scalars.equal(total, 0), 1, total)) for at, weight in points], axis.old)


@lowering("Resize", since=11)
def resize(
    g: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    target: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    coordinates = coordinate_transformation_mode
    check_among(coordinates, "coordinate_transformation_mode", _COORDINATE_MODES)
    cubic = one_of(mode, "mode", {"nearest": None, "linear": None, "bilinear": None, "cubic": cubic_coeff_a})
    chosen = list(range(x.rank)) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    given = target if target is not None and target.numel != 0 else scales
    if given is None:
        raise ValueError("it has neither scales nor sizes")
    g.same(given.numel, len(set(chosen)), "the number of its scales or sizes and that of its axes")
    olds = [x.shape[axis] for axis in chosen]
    if given is target:
        found = _by_sizes(g, olds, g.sizes(given), keep_aspect_ratio_policy)
    else:
        found = _by_scales(g, olds, g.elements(given))
    bounds = [scalars.const(end, F32) for end in (0, 1) for _ in chosen]
    if coordinates == _CROP and roi is not None and roi.numel != 0:
        g.same(roi.numel, len(bounds), "the length of its roi and twice the number of its axes")
        bounds = [roi[k].to(F32) for k in range(len(bounds))]
        bounds = [end.to(F32) for end in g.elements(roi)] if roi.data is not None else bounds
    moving: dict[int, _Axis] = {}
    for k, (new, scale) in enumerate(found):
        region = tuple(bounds[k :: len(chosen)])
        if scale.number != 1 or [end.number for end in region] != [0, 1]:
            moving[chosen[k]] = _Axis(olds[k], g.dim(new), scale, coordinates, region)
    shape = [moving[axis].new if axis in moving else extent for axis, extent in enumerate(x.shape)]
    require_samples(g, [axis.old for axis in moving.values()], sizes.product(shape))

    def taps(along: int, position: Size) -> list[Tap]:
        if (axis := moving.get(along)) is None:
            return [Tap(position)]
        if mode != "nearest":
            return _interpolating(axis, position, cubic, exclude_outside)
        if count := axis.repeats(nearest_mode):
            return [Tap(sizes.minimum(position // count, axis.old - 1))]
        return [Tap(nearest_inside(one_of(nearest_mode, "nearest_mode", _ROUNDINGS)(axis.source(position)), axis.old))]

    def resized(data: Tensor) -> Tensor:
        if mode == "nearest" or not (antialias or len(moving) > (3 if cubic is None else 2)):
            return g.loop(shape, lambda *i: blend(data, [taps(along, position) for along, position in enumerate(i)]))
        wide = g.cast(data, blending_type(data.dtype))
        if antialias:
            for along in sorted(moving, reverse=True):
                wide = _filtered(g, wide, along, moving[along], cubic, exclude_outside)
        else:  # One axis at a time, since the terms would multiply.
            for along in moving:
                wide = _one_axis(g, wide, along, shape[along], taps)
        return g.map(lambda value: blended_as(value, data.dtype), wide)

    y = by_parts(g, resized, x)
    if coordinates != _CROP or not moving:
        return y

    def cropped(*i: Size) -> Scalar:
        points = ((axis.source(i[along]), real(axis.old - 1)) for along, axis in moving.items())
        outside = scalars.fold("or", ((at < 0) | (at > last) for at, last in points))
        if x.dtype.is_complex:
            return select(outside, extrapolation_value, y[i])
        return select(outside, blended_as(scalars.const(extrapolation_value, blending_type(x.dtype)), x.dtype), y[i])

    return g.loop(shape, cropped)


def _one_axis(g: Builder, x: Tensor, along: int, new: Size, taps: Callable[[int, Size], list[Tap]]) -> Tensor:
    def element(*i: Size) -> Scalar:
        return blend(x, [taps(axis, at) if axis == along else [Tap(at)] for axis, at in enumerate(i)])

    return g.loop(replaced(x.shape, along, new), element)


@lowering("Upsample", since=7)
@lowering("Resize", since=10)
def upsample(g: Builder, x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    factors = scales if isinstance(scales, Tensor) else g.constant(scales, F32)
    return resize(g, x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
