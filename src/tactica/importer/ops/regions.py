"""Pools over boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars
from tactica.ir.dtypes import F32, I64
from tactica.ir.scalars import Scalar, apply, clamp, maximum, minimum, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_rank, check_shape, one_of
from .sampling import Tap, clamped_taps, nearest_inside, real, require_samples, weighted_terms


def _longest(g: Builder, boxes: Size, length: Callable[[Size], Scalar], most: Size) -> Size:
    """The greatest of a whole float over the boxes. The host reads it, since it is the extent of a loop."""

    def bounded(box: Size) -> Scalar:
        value = length(box)
        return select(value > 0, minimum(value, real(most, value.dtype)), 0).to(I64)

    return g.read_count(g.loop([1], lambda _: maximum(loops.reduce("max", [boxes], bounded), 0)), most)


@lowering("RoiAlign")
def roi_align(
    g: Builder,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    coordinates = coordinate_transformation_mode or ("half_pixel" if g.node.opset >= 16 else "output_half_pixel")
    shift = one_of(coordinates, "coordinate_transformation_mode", {"half_pixel": 0.5, "output_half_pixel": 0.0})
    kind = one_of(mode.lower(), "mode", {"avg": "add", "max": "max"})
    check_rank(x, "input", 4)
    check_rank(images, "batch indices", 1)
    check_shape(g, boxes, "boxes", images.shape[0], 4)
    count, space, wide = images.shape[0], x.shape[2:], x.dtype.compute
    cells = g.dim(output_height), g.dim(output_width)
    require_samples(g, (x.shape[0], *space), count)

    def span(box: Size, axis: int) -> tuple[Scalar, Scalar, Scalar]:
        """Where a box starts, the length of its cells, and the number of samples across each."""
        start, end = (apply("exact_mul", boxes[box, k - axis].to(wide), spatial_scale) - shift for k in (1, 3))
        cell = (end - start if shift else maximum(end - start, 1)) / real(cells[axis], wide)
        return start, cell, scalars.const(sampling_ratio, wide) if sampling_ratio > 0 else apply("ceil", cell)

    # Samples are more than half a pixel apart, so however large a box is, only so many of them meet the image.
    trips = [
        sampling_ratio if sampling_ratio > 0 else _longest(g, count, lambda box: span(box, axis)[2], 2 * extent + 8)  # noqa: B023
        for axis, extent in enumerate(space)
    ]

    def taps(box: Size, axis: int, place: Size, trip: Size) -> tuple[list[Tap], Scalar]:
        (start, cell, samples), extent = span(box, axis), space[axis]
        first, number = start + apply("exact_mul", real(place, wide), cell), real(trip, wide)
        if sampling_ratio <= 0:
            skipped = apply("floor", (-1 - first) * samples / cell) - 1
            spare = samples - real(trips[axis], wide)
            number += select(spare > 0, clamp(skipped, 0, spare), 0)
        return clamped_taps(first + (number + 0.5) * cell / samples, extent), number < samples

    def element(box: Size, c: Size, row: Size, column: Size) -> Scalar:
        image = g.index(images[box], x.shape[0])

        def sample(down: Size, across: Size) -> Scalar:
            (rows, in_rows), (columns, in_columns) = taps(box, 0, row, down), taps(box, 1, column, across)
            value = scalars.fold(kind, weighted_terms(x, [[Tap(image)], [Tap(c)], rows, columns]))
            return select(in_rows & in_columns, value, scalars.identity(kind, wide))

        total = loops.reduce(kind, trips, sample)
        tall, broad = span(box, 0)[2], span(box, 1)[2]
        return select((tall > 0) & (broad > 0), total if kind == "max" else total / (tall * broad), 0).to(x.dtype)

    return g.loop((count, x.shape[1], *cells), element)


@lowering("MaxRoiPool")
def max_roi_pool(
    g: Builder, x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    check_rank(x, "input", 4)
    check_shape(g, boxes, "boxes", boxes.shape[0], 5)
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError(f"its pooled_shape must be two positive numbers, not {list(pooled_shape)}")
    count, space = boxes.shape[0], x.shape[2:]
    require_samples(g, (x.shape[0], *space), count)

    def corner(box: Size, k: int) -> Scalar:
        scaled = apply("exact_mul", boxes[box, k].to(F32), spatial_scale)
        return select(scaled < 0, apply("ceil", scaled - 0.5), apply("floor", scaled + 0.5))

    def cell(box: Size, axis: int) -> Scalar:
        return maximum(corner(box, 4 - axis) - corner(box, 2 - axis) + 1, 1) / pooled_shape[axis]

    def ends(box: Size, axis: int, place: Size) -> list[Scalar]:
        edges = apply("floor", real(place) * cell(box, axis)), apply("ceil", real(place + 1) * cell(box, axis))
        return [clamp(edge + corner(box, 2 - axis), 0, real(space[axis])) for edge in edges]

    trips = [_longest(g, count, lambda box: cell(box, axis) + 3, extent) for axis, extent in enumerate(space)]  # noqa: B023

    def element(box: Size, c: Size, row: Size, column: Size) -> Scalar:
        image = g.index(boxes[box, 0].to(I64), x.shape[0])
        (top, bottom), (left, right) = ends(box, 0, row), ends(box, 1, column)

        def pixel(down: Size, across: Size) -> Scalar:
            point = top + real(down), left + real(across)
            value = x[(image, c, *map(nearest_inside, point, space))]
            return select((point[0] < bottom) & (point[1] < right), value, -math.inf)

        return select((top < bottom) & (left < right), loops.reduce("max", trips, pixel), 0)

    return g.loop((count, x.shape[1], *pooled_shape), element)
