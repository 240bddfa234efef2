"""Pools, and the operators that undo a sliding window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.contractions import Window
from tactica.ir.dtypes import I64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from .attributes import check_rank, check_shape, evenly
from .elementwise import by_parts
from .indexing import scattered
from .normalization import root
from .reductions import mean, reduced
from .views import reshaped
from .windows import overlap_add, per_axis, slide


def over_window(
    kind: str,
    x: Tensor,
    window: Window,
    taps: Sequence[int],
    i: Sequence[Size],
    term: Callable[[Scalar, Shape], Scalar],
) -> Scalar:
    """Reduce `term(element, position)` over the part of the window at `i` that lies inside x."""

    def tap(*r: Size) -> Scalar:
        at = window.positions(i[2:], r)
        inside = sizes.product(map(sizes.inside, at, x.shape[2:]))
        value = term(x.masked((*i[:2], *at), inside), at)
        return select(inside, value, scalars.identity(kind, value.dtype))

    return loops.reduce(kind, taps, tap)


@lowering("MaxPool")
def max_pool(
    g: Builder, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> list[Tensor]:
    window, space, _ = slide(g, x.shape[2:], kernel_shape, **geometry)
    peaks = g.loop((*x.shape[:2], *space), lambda *i: over_window("max", x, window, kernel_shape, i, lambda v, _: v))
    if not any(g.node.outputs[1:]):
        return [peaks]

    def position(*i: Size) -> Scalar:
        def candidate(value: Scalar, at: Shape) -> Scalar:
            order = -1 if storage_order else 1
            flat = sizes.flatten((*i[:2], *at[::order]), (*x.shape[:2], *x.shape[2:][::order]))
            is_peak = scalars.equal(value, peaks[i]) | scalars.is_nan(value)
            return select(is_peak, scalars.of_size(flat), scalars.identity("min", I64))

        return over_window("min", x, window, kernel_shape, i, candidate)

    return [peaks, g.loop(peaks.shape, position)]


@lowering("AveragePool")
def average_pool(
    g: Builder, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    window, space, after = slide(g, x.shape[2:], kernel_shape, **geometry)

    def element(*i: Size) -> Scalar:
        count: Size = 1
        for axis, first in enumerate(window.positions(i[2:], [0] * len(space))):
            low = -window.pads[axis] if count_include_pad else 0
            high = x.shape[2 + axis] + (after[axis] if count_include_pad else 0)
            gap = window.dilations[axis]
            end = sizes.minimum(kernel_shape[axis], sizes.ceildiv(high - first, gap))
            count *= end - sizes.maximum(0, sizes.ceildiv(low - first, gap))
        return over_window("add", x, window, kernel_shape, i, lambda v, _: v) / scalars.of_size(count, x.dtype.compute)

    return g.loop((*x.shape[:2], *space), element)


@lowering("GlobalAveragePool")
def global_average_pool(g: Builder, x: Tensor) -> Tensor:
    return mean(g, x, range(2, x.rank))


@lowering("GlobalMaxPool")
def global_max_pool(g: Builder, x: Tensor) -> Tensor:
    return reduced(g, "max", x, range(2, x.rank))


def _lp(g: Builder, x: Tensor, p: float) -> Tensor:
    if p <= 0:
        raise ValueError(f"its p must be above 0, not {p}")
    return g.map(lambda value: apply("pow", abs(value.to(x.dtype.compute)), p), x)


@lowering("LpPool")
def lp_pool(g: Builder, x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **geometry: Any) -> Tensor:
    window, space, _ = slide(g, x.shape[2:], kernel_shape, **geometry)
    powers = _lp(g, x, p)
    return g.loop(
        (*x.shape[:2], *space),
        lambda *i: root(over_window("add", powers, window, kernel_shape, i, lambda v, _: v), p).to(x.dtype),
    )


@lowering("GlobalLpPool")
def global_lp_pool(g: Builder, x: Tensor, *, p: float = 2) -> Tensor:
    return reduced(g, "add", _lp(g, x, p), range(2, x.rank), after=lambda total: root(total, p).to(x.dtype))


@lowering("MaxUnpool")
def max_unpool(
    g: Builder,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """The indices count the elements of the result, as MaxPool gave them for a tensor of that shape."""
    rank = len(kernel_shape)
    check_rank(x, "input", rank + 2)
    check_shape(g, indices, "indices", *x.shape)
    steps, pads = per_axis(strides, rank, "strides"), pads or [0] * (2 * rank)
    space = [(x.shape[2 + a] - 1) * steps[a] + kernel_shape[a] - pads[a] - pads[rank + a] for a in range(rank)]
    shape = [g.dim(extent) for extent in (g.sizes(output_shape) if output_shape else (*x.shape[:2], *space))]
    count = sizes.product(shape)
    g.require(sizes.either(sizes.ge(count, 1), sizes.eq(x.numel, 0)), "a result that is not empty")
    zeros = g.loop([count], lambda _: scalars.const(0, x.dtype))
    # Windows that overlap may name one element twice, but then with the same value.
    return reshaped(g, scattered(g, zeros, x.shape, lambda *i: ([g.index(indices[i], count)], x[i], 1)), shape)


@lowering("Col2Im")
def columns_to_image(g: Builder, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    """Each pixel gathers from the blocks that cover it, so that no two threads add to one."""
    check_rank(x, "input", 3)
    space, taps = (tuple(map(g.dim, g.sizes(shape))) for shape in (image_shape, block_shape))
    window, blocks, _ = slide(g, space, taps, **geometry)
    channels = evenly(g, x.shape[1], sizes.product(taps), "rows")
    g.same(x.shape[2], sizes.product(blocks), "the number of its columns and that of the blocks in its image")

    def element(columns: Tensor, n: Size, c: Size, *pixel: Size) -> Scalar:
        def read(block: Shape, tap: Shape, covers: Size) -> Scalar:
            row = sizes.flatten((c, *tap), (channels, *taps))
            return columns.masked((n, row, sizes.flatten(block, blocks)), covers)

        return overlap_add(window, blocks, taps, pixel, read)

    return by_parts(g, lambda columns: g.loop((x.shape[0], channels, *space), lambda *i: element(columns, *i)), x)
