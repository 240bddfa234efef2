"""Reshapes convolutions whose channel counts do not suit the tensor cores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tactica.ir import loops, scalars, sizes
from tactica.ir.contractions import Conv, Window
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context

_MULTIPLE = 8
_CHUNK_BYTES = 16
_FEW_CHANNELS = 8
_MAX_FOLDED_CHANNELS = 128
_PAIRED_FILTERS, _LEAST_PAIRED_TAPS, _LEAST_PAIRED_RESULTS = (32, 64), 4, 1 << 22


def _rounded(count: int, multiple: int = _MULTIPLE) -> int:
    return -(-count // multiple) * multiple


def _unfold_stem(op: Conv, added: loops.Helpers, itemsize: int, may_add_taps: bool) -> bool:
    """Space to depth: move each stride's pixels into channels, with the padding made real.

    Where the stride does not divide the window, that adds taps of zero weight, which turn an infinity beside the
    window into NaN. So only their common factor is moved, unless 16-bit pixels would then be mostly padding.
    Then the copy checks that each pixel is finite, and a run that finds otherwise has the engine rebuilt.
    Returns whether the copy makes that check.
    """
    x, w = op.a, op.b
    channels, *taps = map(sizes.hi, w.shape[1:])
    steps, rank = tuple(map(math.gcd, taps, op.window.strides)), len(taps)
    if may_add_taps and itemsize < 4 and math.prod(steps) * channels < _MULTIPLE:
        steps = op.window.strides
    strides = tuple(stride // step for stride, step in zip(op.window.strides, steps, strict=True))
    cell = (*steps, channels)
    least = _MULTIPLE if set(strides) == {1} else _CHUNK_BYTES // itemsize
    width = _rounded(math.prod(cell), 16 if math.prod(cell) > 8 else least)
    cells = [-(-count // step) for count, step in zip(taps, steps, strict=True)]

    def gathered(source: Tensor, shifts: Sequence[Size]) -> Callable[..., Scalar]:
        def element(n: Size, c: Size, *at: Size) -> Scalar:
            *phase, own = sizes.unflatten(c, cell)
            where = [at[a] * steps[a] + phase[a] - shifts[a] for a in range(rank)]
            inside = sizes.product(map(sizes.inside, where, source.shape[2:])) * sizes.lt(c, math.prod(cell))
            return source.masked((n, own, *where), inside)

        return element

    space = [
        sizes.maximum((n - 1) * stride + count, 0)
        for n, stride, count in zip(op.shape[2:], strides, cells, strict=True)
    ]
    pixel, adds_taps = gathered(x, op.window.pads), any(n % step for n, step in zip(taps, steps, strict=True))
    checked = (lambda *i: scalars.apply("finite", pixel(*i))) if adds_taps else pixel
    op.a = pixels = added.loop((x.shape[0], width, *space), checked)
    op.b = filters = added.loop((w.shape[0], width, *cells), gathered(w, [0] * rank))
    op.window = Window(strides, (1,) * rank, (0,) * rank)
    run = width * cells[-1]
    if cells[-1] > 1 and (run <= _MAX_FOLDED_CHANNELS or strides[-1] > 1):
        # With channels innermost, a row of the window is contiguous: read it as one long pixel.
        def row(source: Tensor, stride: int) -> Callable[..., Scalar]:
            return lambda n, c, *at: source[(n, c % width, *at[:-1], at[-1] * stride + c // width)]

        pixels.inner_axis = 1
        op.a = added.loop((x.shape[0], run, *space[:-1], op.shape[-1]), row(pixels, strides[-1]))
        op.b = added.loop((w.shape[0], run, *cells[:-1], 1), row(filters, 1))
        op.window = Window((*strides[:-1], 1), op.window.dilations, op.window.pads)
    return adds_taps


def _pays_to_pair(op: Conv, context: Context) -> bool:
    if op.window.strides != (1, 1) or op.shape[1] not in _PAIRED_FILTERS or not sizes.divisible(op.shape[2], 2):
        return False
    return sizes.hi(op.b.shape[2]) >= _LEAST_PAIRED_TAPS and context.hint(op.output.numel) >= _LEAST_PAIRED_RESULTS


def _pair_lines(op: Conv, added: loops.Helpers) -> list[Op]:
    """Computes two output lines at once. With few filters, reading pixels is the limit, and the two share most."""
    filters, channels, lines, columns = op.b.shape

    def weight(f: Size, c: Size, y: Size, x: Size) -> Scalar:
        return op.b.masked((f % filters, c, y - f // filters, x), sizes.inside(y - f // filters, lines))

    shape = (op.shape[0], 2 * filters, op.shape[2] // 2, op.shape[3])
    weights, window = added.loop((2 * filters, channels, lines + 1, columns), weight), Window((2, 1), (1, 1), (0, 0))
    pairs = replace(op, outputs=[Tensor(op.output.dtype, shape)], shape=shape, b=weights, window=window)
    return [pairs, loops.into(op.output, lambda n, f, y, x: pairs.output[n, y % 2 * filters + f, y // 2, x])]


def _pad_filters(op: Conv, added: loops.Helpers, filters: int) -> list[Op]:
    """To the count that a next convolution would pad its input to, so that the epilogue can store that."""
    count = _rounded(filters, _MULTIPLE if filters < _FEW_CHANNELS else 16)
    shape = (op.shape[0], count, *op.shape[2:])
    weights = added.padded(op.b, 0, count)
    wider = replace(op, outputs=[Tensor(op.output.dtype, shape)], shape=shape, b=weights)
    return [wider, loops.into(op.output, lambda *i: wider.output[i])]


def _reshaped(op: Conv, context: Context) -> list[Op]:
    dims = [extent for extent in op.b.shape if isinstance(extent, int) and extent]
    if op.groups != 1 or len(dims) != op.b.rank or not op.output.dtype.is_float or op.output.dtype.bits > 32:
        return [op]
    (filters, channels, *_), added = dims, loops.Helpers(op.nodes)
    if channels < _FEW_CHANNELS and set(op.window.dilations) == {1}:
        itemsize = min(op.a.dtype.itemsize, (context.narrow or op.a.dtype).itemsize)
        is_constant = op.b.data is not None  # Quantized weights have a scale for each filter.
        is_finite = _unfold_stem(op, added, itemsize, context.precision.assumes_finite and op.a.phase is Phase.RUN)
        if is_finite and is_constant and _pays_to_pair(op, context):
            paired = _pair_lines(op, added)
            return [*added, *paired]
    elif channels % _MULTIPLE:
        op.a, op.b = (added.padded(x, 1, _rounded(channels, 16)) for x in (op.a, op.b))
    last = _pad_filters(op, added, filters) if filters % _MULTIPLE else [op]
    return [*added, *last]


def shape_channels(graph: Graph, context: Context) -> None:
    """Give every dense convolution input and output channels that fill whole 16-byte chunks."""
    if context.tensor_cores:
        graph.replace({op: _reshaped(op, context) for op in graph.ops if isinstance(op, Conv)})
