"""Matrix multiplication and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.contractions import Conv, MatMul, Window
from tactica.ir.dtypes import F64
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, evenly
from .elementwise import summed
from .normalization import per_channel
from .views import reshaped, transpose
from .windows import PADDINGS, overlap_add, per_axis, slide

_MAX_PADDING_WASTE = 8


def _same_type(a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype:
        raise ValueError(f"its operands have different types: {a.dtype} and {b.dtype}")


@lowering("MatMul")
def matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    _same_type(a, b)
    if not a.rank or not b.rank:
        raise ValueError("its operands must not be scalars")
    if b.rank == 1:
        column = matmul(g, a, reshaped(g, b, [b.shape[0], 1]))
        return reshaped(g, column, column.shape[:-1])
    if a.rank == 1:
        row = matmul(g, reshaped(g, a, [1, a.shape[0]]), b)
        return reshaped(g, row, (*row.shape[:-2], row.shape[-1]))
    k = g.same(a.shape[-1], b.shape[-2], "the inner sizes of its operands")
    if b.rank == 2 and a.rank > 2:  # One large GEMM instead of a batch of small ones.
        rows = matmul(g, reshaped(g, a, [sizes.product(a.shape[:-1]), a.shape[-1]]), b)
        return reshaped(g, rows, (*a.shape[:-1], b.shape[-1]))
    batch, (read_a, read_b) = g.broadcast(a.shape[:-2], b.shape[:-2])
    left = g.loop((*batch, a.shape[-2], k), lambda *i: a[(*read_a(i[:-2]), i[-2], i[-1])])
    right = g.loop((*batch, b.shape[-1], k), lambda *i: b[(*read_b(i[:-2]), i[-1], i[-2])])
    shape = (*batch, a.shape[-2], b.shape[-1])
    return g.add(MatMul(outputs=[Tensor(a.dtype, shape)], shape=shape, a=left, b=right)).output


@lowering("Gemm")
def gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and g.node.opset < 29):
        raise ValueError("its operands must be matrices")
    if transA and a.rank > 1:
        a = transpose(g, a, perm=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    product = matmul(g, a, transpose(g, b) if transB else b)
    if c is None or beta == 0:
        return product if alpha == 1 else g.map(lambda x: _times(x, alpha).to(a.dtype), product)
    if a.dtype.is_float or alpha == beta == 1:
        return g.map(lambda x, shift: x * alpha + shift * beta, product, c)
    return g.map(lambda x, shift: (_times(x, alpha) + _times(shift, beta)).to(a.dtype), product, c)


def _times(x: Scalar, factor: float) -> Scalar:
    return (x if x.dtype.is_float else x.to(F64)) * factor


def _biased(g: Builder, y: Tensor, bias: Tensor | None) -> Tensor:
    return summed(g, y, bias and per_channel(g, bias, y))


@lowering("Conv")
def conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **geometry: Any,
) -> Tensor:
    _same_type(x, w)
    if x.rank != w.rank or x.rank < 3:
        raise ValueError("its input and its weights must have the same rank, of at least 3")
    g.same(x.shape[1], w.shape[1] * group, "its input's channels and those that its weights expect")
    evenly(g, w.shape[0], group, "filters")
    window, space, _ = slide(g, x.shape[2:], w.shape[2:], **geometry)
    shape = (x.shape[0], w.shape[0], *space)
    op = Conv(outputs=[Tensor(x.dtype, shape)], shape=shape, a=x, b=w, window=window, groups=group)
    return _biased(g, g.add(op).output, bias)


@dataclass(frozen=True)
class _Phases:
    """Phases of a transposed convolution along one axis that have the same number of taps.

    Tap j takes the input at u to the output at u * stride + j * dilation. So taps that are `period` apart reach the
    same outputs, and make an ordinary convolution: a phase, which is numbered by its first tap.
    """

    stride: int
    dilation: int
    first: int = 0
    count: int = 1
    taps: Size = 0

    @property
    def common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.common

    def split(self, kernel: Size) -> list[_Phases]:
        """All that have any taps, in runs. Padding the shorter ones with zeros would turn an infinity into NaN."""
        lengths = [sizes.maximum(sizes.ceildiv(kernel - phase, self.period), 0) for phase in range(self.period)]
        runs = ((taps, list(run)) for taps, run in itertools.groupby(range(self.period), lengths.__getitem__))
        return [_Phases(self.stride, self.dilation, run[0], len(run), taps) for taps, run in runs if taps != 0]

    def locate(self, position: Size) -> tuple[Size, Size, Size]:
        """The phase among these and its element that give an output position, and the condition that one does."""
        phase = position // self.common * pow(self.dilation // self.common, -1, self.period) % self.period
        element = position // self.stride if self.dilation == 1 else (position - phase * self.dilation) // self.stride
        found = sizes.eq(position % self.common, 0) * sizes.inside(phase - self.first, self.count)
        return phase - self.first, element, found if self.dilation == 1 else found * sizes.ge(element, 0)


def _convolve_phases(
    g: Builder, x: Tensor, w: Tensor, group: int, axes: Sequence[_Phases], ends: Sequence[Size]
) -> Tensor:
    """Each phase as channels of [group, *phase, filter], for the output positions below `ends`."""
    counts, filters, per_group = [axis.count for axis in axes], w.shape[1], w.shape[0] // group

    def weight(f: Size, c: Size, *taps: Size) -> Scalar:
        part, *phases, own = sizes.unflatten(f, (group, *counts, filters))
        at = (a.first + phase + (a.taps - 1 - tap) * a.period for a, phase, tap in zip(axes, phases, taps, strict=True))
        return w[(part * per_group + c, own, *at)]

    cells = [sizes.ceildiv(end, axis.stride) for end, axis in zip(ends, axes, strict=True)]
    shape, gaps = (x.shape[0], group * math.prod(counts) * filters, *cells), [a.dilation // a.common for a in axes]
    window = Window((1,) * len(axes), tuple(gaps), tuple((a.taps - 1) * gap for a, gap in zip(axes, gaps, strict=True)))
    weights = g.loop((shape[1], per_group, *(axis.taps for axis in axes)), weight)
    return g.add(
        Conv(outputs=[Tensor(x.dtype, shape)], shape=shape, a=x, b=weights, window=window, groups=group)
    ).output


def _spread_pixels(g: Builder, x: Tensor, w: Tensor, group: int, window: Window, space: Shape) -> Tensor:
    """A transposed convolution as each pixel's product with the whole kernel, and an overlap-add of those."""
    pixels, taps, filters, per_group = x.shape[2:], w.shape[2:], w.shape[1], w.shape[0] // group
    rows, columns = (x.shape[0], *pixels), (filters, *taps)

    def pixel(part: Size, row: Size, c: Size) -> Scalar:
        n, *at = sizes.unflatten(row, rows)
        return x[(n, part * per_group + c, *at)]

    def weight(part: Size, c: Size, column: Size) -> Scalar:
        return w[(part * per_group + c, *sizes.unflatten(column, columns))]

    left = g.loop((group, sizes.product(rows), per_group), pixel)
    products = matmul(g, left, g.loop((group, per_group, sizes.product(columns)), weight))

    def element(n: Size, f: Size, *at: Size) -> Scalar:
        def read(block: Shape, tap: Shape, covers: Size) -> Scalar:
            row, column = sizes.flatten((n, *block), rows), sizes.flatten((f % filters, *tap), columns)
            return products.masked((f // filters, row, column), covers)

        return overlap_add(window, pixels, taps, at, read)

    return g.loop((x.shape[0], group * filters, *space), element)


@lowering("ConvTranspose")
def conv_transpose(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Ordinary convolutions that compute each phase of the stride as a channel, and then a pixel shuffle."""
    _same_type(x, w)
    rank = x.rank - 2
    check_among(auto_pad, "auto_pad", PADDINGS)
    if x.rank != w.rank or rank < 1:
        raise ValueError("its input and its weights must have the same rank, of at least 3")
    if len(pads or [0] * 2 * rank) != 2 * rank or len(output_padding or [0] * rank) != rank:
        raise ValueError(f"its pads or its output_padding do not fit an input with {rank} spatial axes")
    steps, gaps = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    channels = g.same(x.shape[1], w.shape[0], "its input's channels and those that its weights expect")
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[2:], gaps, strict=True)]
    crops, space = list[Size](), list[Size]()
    for axis, extent in enumerate(x.shape[2:]):
        full = (extent - 1) * steps[axis] + reach[axis] + (output_padding[axis] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else extent * steps[axis]
            excess = sizes.maximum(full - wanted, 0)
            crops.append(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2)
        else:
            crops.append(pads[axis] if pads else 0)
            wanted = full - crops[-1] - (pads[axis + rank] if pads else 0)
        space.append(g.dim(wanted))
    evenly(g, channels, group, "channels")
    filters, ends = w.shape[1], [extent + crop for extent, crop in zip(space, crops, strict=True)]
    # Where the kernel is far larger than the input, the convolutions would multiply little but padding.
    cells = math.prod(sizes.lo(sizes.ceildiv(end, step)) for end, step in zip(ends, steps, strict=True))
    if set(gaps) == {1} and cells > _MAX_PADDING_WASTE * math.prod(map(sizes.hi, x.shape[2:])):
        window = Window(tuple(steps), tuple(gaps), tuple(crops))
        return _biased(g, _spread_pixels(g, x, w, group, window, tuple(space)), bias)
    runs = (_Phases(step, gap).split(taps) for step, gap, taps in zip(steps, gaps, w.shape[2:], strict=True))
    parts = {axes: _convolve_phases(g, x, w, group, axes, ends) for axes in itertools.product(*runs)}

    def shuffled(n: Size, f: Size, *o: Size) -> Scalar:
        result = scalars.const(0, x.dtype)
        for axes, y in parts.items():
            located = (axis.locate(position + crop) for axis, position, crop in zip(axes, o, crops, strict=True))
            phases, elements, found = zip(*located, strict=True)
            channel = sizes.flatten((f // filters, *phases, f % filters), (group, *(a.count for a in axes), filters))
            mask = sizes.product(found)
            result = scalars.select(mask, y.masked((n, channel, *elements), mask), result)
        return result

    return _biased(g, g.loop((x.shape[0], group * filters, *space), shuffled), bias)
