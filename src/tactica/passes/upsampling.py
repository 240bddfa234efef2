"""Folds a nearest-neighbour upsampling into the convolution that reads it, as a sub-pixel convolution."""

from __future__ import annotations

import math

from tactica.ir import loops, scalars, sizes
from tactica.ir.contractions import Conv, Window
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .simplify import behind

_LEAST_PIXELS = 512
"""With fewer, reading the weights, which this makes larger, takes longer than the arithmetic."""


def _factor(variable: Size, index: Size, before: Size, after: Size) -> int | None:
    """How many times a view repeats each element of an axis."""
    if index == variable and before == after:
        return 1
    atom = None if isinstance(index, int) else index.atom
    if atom and atom.kind == "div" and atom.args[0] == variable and isinstance(atom.args[1], int):
        return atom.args[1] if after == before * atom.args[1] else None
    return None


def _folded(op: Conv, context: Context) -> list[Op]:
    variables, load = behind(op.a)
    source, indices, _ = load.detail
    if source.rank != op.a.rank or op.groups != 1 or {*op.window.strides, *op.window.dilations} != {1}:
        return [op]
    factors = list(map(_factor, variables, indices, source.shape, op.a.shape))
    steps = [factor for factor in factors[2:] if factor]
    taps, pads = ([n for n in part if isinstance(n, int) and n >= 0] for part in (op.b.shape[2:], op.window.pads))
    if factors[:2] != [1, 1] or not len(steps) == len(taps) == len(pads) == op.a.rank - 2 or math.prod(steps) == 1:
        return [op]
    # Other windows would need zero weights, which turn an infinity beside them into NaN.
    if any((count - 1) % step or count < step for count, step in zip(taps, steps, strict=True)):
        return [op]
    if context.hint(source.shape[0] * sizes.product(source.shape[2:])) < _LEAST_PIXELS:
        return [op]
    filters = op.shape[1]

    def weight(f: Size, c: Size, *merged: Size) -> Scalar:
        """The sum of the taps that meet the same input pixel, at one phase of the output."""
        *phases, own = sizes.unflatten(f, (*steps, filters))

        def term(*within: Size) -> Scalar:
            at = [m * step + w - phase for m, step, w, phase in zip(merged, steps, within, phases, strict=True)]
            return op.b.masked((own, c, *at), sizes.product(map(sizes.inside, at, taps)))

        return loops.reduce("add", steps, term)

    shifts = [-pad % step for pad, step in zip(pads, steps, strict=True)]
    kernel = [(count - 1) // step + 1 for count, step in zip(taps, steps, strict=True)]
    cells = [sizes.ceildiv(n + shift, step) for n, shift, step in zip(op.shape[2:], shifts, steps, strict=True)]
    shape = (op.shape[0], math.prod(steps) * filters, *cells)
    window = Window(op.window.strides, op.window.dilations, tuple(map(sizes.ceildiv, pads, steps)))
    weights = loops.loop((shape[1], op.b.shape[1], *kernel), weight, op.nodes)
    result = Tensor(op.output.dtype, shape)
    conv = Conv(outputs=[result], nodes=op.nodes, shape=shape, a=source, b=weights.output, window=window)

    def shuffled(n: Size, f: Size, *pixel: Size) -> Scalar:
        at = [position + shift for position, shift in zip(pixel, shifts, strict=True)]
        channel = sizes.flatten((*map(sizes.mod, at, steps), f), (*steps, filters))
        return scalars.load(result, (n, channel, *map(sizes.floordiv, at, steps)))

    return [weights, conv, loops.into(op.output, shuffled)]


def fold_upsampling(graph: Graph, context: Context) -> None:
    """A 3x3 window over an image doubled in size sees only 2x2 of its pixels, so this saves 5/9 of the work."""
    convs = (op for op in graph.ops if isinstance(op, Conv) and op.b.phase is Phase.WEIGHTS)
    graph.replace({op: _folded(op, context) for op in convs if op.b.dtype.is_float and op.b.dtype.bits >= 16})
