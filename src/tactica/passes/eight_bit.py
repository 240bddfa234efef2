"""Makes GEMMs and convolutions of dequantized tensors read the eight-bit ones, with the scales in the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tactica.errors import listed
from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import Conv, MatMul
from tactica.ir.dtypes import E4M3FN, F32, I8, I32, U8
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context

K_MULTIPLE = 16
"""Tuned kernels read K in pieces of 16 bytes."""
_STORED = (I8, U8, E4M3FN)
_MAX_K = 2**31 // 255 // 128
"""A longer K could overflow the int32 accumulators."""
_MAX_STEPS = 64
_MAX_DEQUANTIZER_NODES = 10
_NO_SHIFT, _UNIT = scalars.const(0, I32), scalars.const(1, F32)


class _Factors(NamedTuple):
    """(quantized - zero) * scale, where only the quantized value changes along K."""

    quantized: Scalar
    zero: Scalar = _NO_SHIFT
    scale: Scalar = _UNIT


class _Operand:
    def __init__(self, tensor: Tensor, kept_axes: int) -> None:
        self._tensor, self._steps = tensor, 0
        self._variables = loops.variables(tensor.shape)
        self._kept = self._variables[:kept_axes]
        self._summed = sizes.free_in(self._variables[kept_axes:])
        self.factors = self._factored(scalars.load(tensor, self._variables))

    def _is_steady(self, value: Scalar) -> bool:
        return self._summed.isdisjoint(value.free)

    def _factored(self, value: Scalar) -> _Factors | None:
        self._steps += 1
        if value.op == "load" and value.dtype in _STORED:
            # Unsigned values move down by 128, and their zero point with them.
            return _Factors((value ^ 128).to(I8), _NO_SHIFT - 128) if value.dtype is U8 else _Factors(value)
        if not value.dtype.is_float or value.dtype.bits < 16 or self._steps > _MAX_STEPS:
            return None
        if value.op == "load":
            producer = value.detail.source.producer
            if not isinstance(producer, LoopNest) or producer.body.reduces:
                return None
            return self._factored(producer.at(*value.detail[1:]))
        if value.op in ("cast", "finite"):
            return self._factored(value.args[0])
        if value.op == "select" and self._is_steady(value.args[0]):
            return self._chosen(*value.args)
        if value.op not in ("mul", "sub") or not self._is_steady(value.args[1]):
            return None
        inner, other = self._factored(value.args[0]), value.args[1]
        if inner is None:
            return None
        if value.op == "mul":
            return inner._replace(scale=inner.scale * other.to(F32))
        whole = other.number % 1 == 0 and abs(other.number) < 256 if other.op == "const" else _is_byte(other)
        if not whole or inner.scale is not _UNIT or inner.quantized.dtype is not I8:
            return None
        return inner._replace(zero=inner.zero + (other.args[0] if other.args else other).to(I32))

    def _chosen(self, condition: Scalar, first: Scalar, second: Scalar) -> _Factors | None:
        """Horizontally fused GEMMs and padded filters choose between weights by their column."""
        a = self._factored(first)
        b = _Factors(scalars.const(0, a.quantized.dtype)) if a and second.number == 0 else self._factored(second)
        if a is None or b is None or a.quantized.dtype is not b.quantized.dtype:
            return None
        return _Factors(*(select(condition, x, y) for x, y in zip(a, b, strict=True)))

    def stored(self, added: loops.Helpers) -> Tensor:
        assert self.factors is not None
        quantized = self.factors.quantized
        return added.loop(self._tensor.shape, lambda *i: rewrite.substitute(quantized, self._variables, i))

    def steady(self, value: Scalar, at: Sequence[Size], added: loops.Helpers) -> Scalar:
        """A scale or zero point at a point of the result. Unless it is one load, it is worked out beforehand."""
        if value.op not in ("const", "load"):
            used = [axis for axis, variable in enumerate(self._kept) if sizes.free(variable) & value.free]
            return added.tabled(value, [self._kept[axis] for axis in used])[[at[axis] for axis in used]]
        return rewrite.substitute(value, self._kept, at)


def _is_byte(value: Scalar) -> bool:
    return value.op == "cast" and value.args[0].dtype in (I8, U8)


def _weight_sums(op: MatMul | Conv, added: loops.Helpers) -> Scalar:
    """The result for an input of ones, which is what each unit of a zero point adds to the accumulators."""
    weights = op.b
    if isinstance(op, MatMul):
        k_extent = weights.shape[-1:]
        sums = added.loop(
            weights.shape[:-1], lambda *i: loops.reduce("add", k_extent, lambda k: weights[(*i, k)].to(I32))
        )
        return sums[(*op.variables[:-2], op.variables[-1])]
    filters, channels, *taps = weights.shape
    by_tap = added.loop(
        (*taps, filters), lambda *i: loops.reduce("add", [channels], lambda c: weights[(i[-1], c, *i[:-1])].to(I32))
    )
    window, space = op.window, op.a.shape[2:]

    def inside(pixel: Sequence[Size], tap: Sequence[Size]) -> Size:
        return sizes.product(map(sizes.inside, window.positions(pixel, tap), space))

    pixels: Shape = op.shape[2:]
    padded = inside(loops.variables(pixels), loops.variables(taps)) != 1

    def total(*i: Size) -> Scalar:
        return loops.reduce("add", taps, lambda *t: by_tap.masked((*t, i[-1]), inside(i[:-1], t) if padded else 1))

    sums = added.loop((*pixels, filters) if padded else (filters,), total)
    return sums[(*(op.variables[2:] if padded else ()), op.variables[1])]


def _obstacle(op: MatMul | Conv, a: _Factors, b: _Factors, context: Context) -> str | None:
    k_extents = op.b.shape[1:] if isinstance(op, Conv) else op.b.shape[-1:]
    if a.quantized.dtype is not b.quantized.dtype:
        return "their operands are of different types"
    if a.quantized.dtype not in context.eight_bit:
        return f"this device has no {a.quantized.dtype} kernels"
    if b.zero is not _NO_SHIFT:
        return "their weights have zero points"
    if not sizes.divisible(k_extents[0], K_MULTIPLE):
        return f"their K is no multiple of {K_MULTIPLE}"
    return "their sums could overflow int32" if sizes.hi(sizes.product(k_extents)) > _MAX_K else None


def _convert(op: MatMul | Conv, a: _Operand, b: _Operand) -> list[Op]:
    """Change the operation in place, and give the loops that must come before it."""
    assert a.factors is not None and b.factors is not None
    added = loops.Helpers(op.nodes)
    op.a, op.b = a.stored(added), b.stored(added)
    at = op.variables
    row, column = (at[:1], at[1:2]) if isinstance(op, Conv) else (at[:-1], (*at[:-2], at[-1]))
    result = scalars.operand("result", I32 if op.a.dtype is I8 else F32)
    total = result
    if a.factors.zero is not _NO_SHIFT:
        total -= a.steady(a.factors.zero, row, added) * _weight_sums(op, added)
    scale = a.steady(a.factors.scale, row, added) * b.steady(b.factors.scale, column, added)
    real = total.to(op.output.dtype.compute) * scale.to(op.output.dtype.compute)
    op.epilogue, op.result = rewrite.Rewriter(replace={op.result: real}).scalar(op.epilogue), result
    return added


def _inline_dequantizers(graph: Graph) -> None:
    """Have the other readers of a dequantized tensor, such as a residual sum, read its bytes too."""
    dequantizers: set[Op] = set()
    for op in graph.ops:
        if isinstance(op, LoopNest):
            if any(tensor.producer in dequantizers for tensor in op.inputs()):
                op.body = loops.expand(op.body, dequantizers.__contains__)
                op.concat = None
            moving = [tensor.dtype in _STORED for tensor in op.inputs() if tensor.phase is Phase.RUN]
            small = len(scalars.walk(op.body)) <= _MAX_DEQUANTIZER_NODES and not op.body.reduces
            if moving == [True] and small and op.body.op in ("mul", "cast") and op.output.dtype.bits >= 16:
                dequantizers.add(op)


def multiply_in_eight_bits(graph: Graph, context: Context) -> None:
    """Turn sum((a - zero) * s * b * t) into (sum(a * b) - zero * sum(b)) * s * t, where the device has such kernels."""
    if not any(tensor.dtype in _STORED for op in graph.ops if isinstance(op, LoopNest) for tensor in op.inputs()):
        return
    additions: dict[Op, list[Op]] = {}
    refused: dict[str, list[str]] = {}
    for op in graph.ops:
        if isinstance(op, (MatMul, Conv)) and op.output.dtype.is_float and op.output.phase is Phase.RUN:
            a, b = (_Operand(x, 1 if isinstance(op, Conv) else x.rank - 1) for x in (op.a, op.b))
            if a.factors is None or b.factors is None:
                if b.factors is not None:
                    refused.setdefault("their input is not quantized with one scale", []).append(op.main)
            elif reason := _obstacle(op, a.factors, b.factors, context):
                refused.setdefault(reason, []).append(op.main)
            else:
                additions[op] = _convert(op, a, b)
    for reason, names in refused.items():
        context.notes.append(f"These quantized layers are computed in floats, since {reason}: {listed(names)}.")
    if additions:
        _inline_dequantizers(graph)
        graph.insert_before(additions)
