"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder
from tactica.ir import loops, sizes
from tactica.ir.contractions import Window
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size

from .attributes import check_among

PADDINGS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def per_axis(values: Sequence[int] | None, rank: int, what: str) -> tuple[int, ...]:
    """Strides or dilations, which default to 1."""
    result = tuple(values or [1] * rank)
    if len(result) != rank or min(result, default=1) < 1:
        raise ValueError(f"it needs {rank} positive {what}, not {list(result)}")
    return result


def slide(
    g: Builder,
    space: Shape,
    taps: Sequence[Size],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> tuple[Window, Shape, Shape]:
    """The window, the output's spatial shape, and the pads after the data."""
    rank = len(space)
    check_among(auto_pad, "auto_pad", PADDINGS)
    steps, gaps = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * (2 * rank)
    if len(pads) != 2 * rank or len(taps) != rank:
        raise ValueError(f"its kernel and pads do not fit an input with {rank} spatial axes")
    before, after, shape = list[Size](), list[Size](), list[Size]()
    for axis, (extent, stride) in enumerate(zip(space, steps, strict=True)):
        g.require(sizes.ge(taps[axis], 1), "a window of at least 1 on each axis, not {}", taps[axis])
        reach = (taps[axis] - 1) * gaps[axis] + 1
        first: Size = pads[axis]
        last: Size = pads[axis + rank]
        if auto_pad.startswith("SAME"):
            count = sizes.ceildiv(extent, stride)
            needed = sizes.maximum((count - 1) * stride + reach - extent, 0)
            first = needed // 2 if auto_pad == "SAME_UPPER" else needed - needed // 2
            last = needed - first
        else:
            room = extent + first + last - reach
            if ceil_mode:  # The last window may hang over the edge, but must start inside the data.
                count = sizes.minimum(sizes.ceildiv(room, stride), (extent + first - 1) // stride) + 1
            else:
                count = room // stride + 1
            g.require(
                sizes.ge(count, 0), "an input large enough for its window of {}, but one size is {}", reach, extent
            )
        before.append(first)
        after.append(last)
        shape.append(g.dim(count))
    return Window(steps, gaps, tuple(before)), tuple(shape), tuple(after)


def overlap_add(
    window: Window, blocks: Shape, taps: Shape, pixel: Shape, read: Callable[[Shape, Shape, Size], Scalar]
) -> Scalar:
    """The sum of read(block, tap, mask) over the places of the window, and its taps, that fall on a pixel."""
    # With no dilation the blocks that cover a pixel are neighbours, and may be far fewer than the taps.
    counts = tuple(
        sizes.minimum(sizes.ceildiv(size, stride), count) if dilation == 1 else size
        for size, count, stride, dilation in zip(taps, blocks, window.strides, window.dilations, strict=True)
    )

    def source(axis: int, turn: Size) -> tuple[Size, Size, Size]:
        """A block and a tap along an axis, and whether they meet at the pixel."""
        padded, stride, dilation = pixel[axis] + window.pads[axis], window.strides[axis], window.dilations[axis]
        if dilation == 1:
            block = sizes.minimum(padded // stride, blocks[axis] - 1) - turn
            tap = padded - block * stride
            return block, tap, sizes.inside(tap, taps[axis])
        start = padded - turn * dilation
        return start // stride, turn, sizes.eq(start % stride, 0)

    def term(*turns: Size) -> Scalar:
        block, tap, meet = zip(*map(source, range(len(turns)), turns), strict=True)
        return read(block, tap, sizes.product((*meet, *map(sizes.inside, block, blocks))))

    return loops.reduce("add", counts, term)
