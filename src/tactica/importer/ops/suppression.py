"""NonMaxSuppression, and the parts of it that vendors' forms share."""

from __future__ import annotations

from collections.abc import Callable

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F32, I64, DType
from tactica.ir.primitives import Sort, Suppress
from tactica.ir.scalars import Scalar, apply, maximum, minimum, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .indexing import stored_index
from .scans import compacted, counted, index_type
from .sorting import sort_key


def about_centre(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> list[Scalar]:
    """The corners of a box that is given as its centre and its size."""
    return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]


def ordered(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> list[Scalar]:
    """The least and the greatest corner, from any two that are opposite."""
    return [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]


def rotated(x: Scalar, y: Scalar, width: Scalar, height: Scalar, radians: Scalar) -> list[Scalar]:
    """A box of `Suppress`'s rotated geometry."""
    return [x, y, abs(width) / 2, abs(height) / 2, apply("cos", radians), apply("sin", radians), abs(width * height)]


def _setting(given: Tensor | None, default: float, dtype: DType) -> Scalar:
    if given is None:
        return scalars.const(default, dtype)
    present = sizes.ge(given.numel, 1)
    return select(present, given.masked((0,) * given.rank, present).to(dtype), default)


@lowering("NonMaxSuppression")
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    floor: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    return selected(g, boxes, scores, limit, overlap, floor, about_centre if center_point_box else ordered)


def selected(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None,
    overlap: Tensor | None,
    floor: Tensor | None,
    described: Callable[..., list[Scalar]],
) -> Tensor:
    """Rows of (image, class, box). `described` turns the numbers of a box into those that `Suppress` takes."""
    geometry, numbers = ("rotated", 5) if described is rotated else ("corners", 4)
    if boxes.rank != 3 or scores.rank != 3:
        raise ValueError(f"its boxes must be [batch, box, {numbers}] and its scores [batch, class, box]")
    g.same(boxes.shape[2], numbers, f"the numbers of a box and {numbers}")
    g.same(boxes.shape[0], scores.shape[0], "the batch sizes of its boxes and its scores")
    g.same(boxes.shape[1], scores.shape[2], "the counts of its boxes and its scores")
    images, classes, n = scores.shape
    tasks, position = images * classes, index_type(n)
    arguments = [g.map(lambda score: sort_key(score, descending=True), scores)]
    if floor is None or floor.numel == 0:
        counts = g.loop([tasks], lambda _: scalars.of_size(n, position))
    else:
        arguments += compacted(g, g.map(lambda score: score.to(F32) > _setting(floor, 0, F32), scores))
        counts = arguments[-1]
    (order,) = g.primitive(Sort(tasks, n, n), arguments, (position, (tasks, n)))

    wanted = _setting(limit, 0, I64)
    most = n if wanted.number is None else sizes.minimum(n, max(wanted.number, 0))
    settings = g.loop([], lambda: wanted), g.loop([], lambda: _setting(overlap, 0, F32))
    operation = Suppress(images, classes, n, n, most, geometry)
    shapes = g.loop(
        (images, n, operation.fields),
        lambda image, box, field: scalars.pick(
            described(*(boxes[image, box, k].to(F32) for k in range(numbers))), field
        ),
    )
    kept, taken = g.primitive(
        operation, [shapes, order, counts, *settings], (position, (tasks, most)), (position, [tasks])
    )
    is_taken = g.loop([tasks * most], lambda slot: scalars.of_size(slot % most) < taken[slot // most].to(I64))
    slots, total = compacted(g, is_taken)
    count = counted(g, g.cast(total, I64), tasks * most)

    def element(k: Size, field: Size) -> Scalar:
        slot = stored_index(slots[k], tasks * most)
        task = slot // most
        box = kept[task, slot % most].to(I64)
        return scalars.pick([scalars.of_size(task // classes), scalars.of_size(task % classes), box], field)

    return g.loop([count, 3], element)
