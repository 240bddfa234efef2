"""Keeps int2, int4 and int8 weights packed, however their dequantization was spelled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import NamedTuple

from tactica.errors import listed
from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import MatMul, View
from tactica.ir.dtypes import BF16, F16, F32, I32, U32, DType
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.packed_weights import TILE_COLUMNS, PackedMatMul, PackedWeights, Packing
from tactica.ir.scalars import Scalar, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .epilogue_outputs import FEW_ROWS
from .gated_epilogues import suits_tensor_cores

_LEAST_BLOCK = 16
_MAX_STEPS = 400
_NO_SHIFT, _UNIT = scalars.const(0, F32), scalars.const(1, F32)


class _Factors(NamedTuple):
    """(level - zero) * scale * gain, where the level is an int32 from 0 to below 2**bits."""

    level: Scalar
    bits: int
    zero: Scalar = _NO_SHIFT
    scale: Scalar = _UNIT
    gain: Scalar = _UNIT


class _Weights:
    """A GEMM's weights at one column and k, followed back through the loops that make them."""

    def __init__(self, op: MatMul) -> None:
        view, self._steps = op.views["b"], 0
        self.column, self.k = view.variables
        self.factors = self._factored(scalars.load(op.b, view.indices))

    def _factored(self, value: Scalar) -> _Factors | None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return None
        if value.dtype.is_integer:
            return _levels(value)
        if not value.dtype.is_float or value.dtype.bits < 16:
            return None
        if value.op == "load":
            producer = value.detail.source.producer
            return self._factored(producer.at(*value.detail[1:])) if isinstance(producer, LoopNest) else None
        if value.op == "cast":
            return self._factored(value.args[0])
        if value.op == "select" and not sizes.free(self.k) & value.args[0].free:
            return self._chosen(*value.args)
        if value.op == "add" and value.args[1].number == 0:
            return self._factored(value.args[0])
        if value.op not in ("mul", "div", "sub") or (inner := self._factored(value.args[0])) is None:
            return None
        other = value.args[1].to(F32)
        if value.op == "sub":
            return inner._replace(zero=inner.zero + other) if inner.scale is inner.gain is _UNIT else None
        if inner.scale is _UNIT or sizes.free(self.column) & other.free:
            return inner._replace(scale=scalars.apply(value.op, inner.scale, other))
        return inner._replace(gain=scalars.apply(value.op, inner.gain, other))

    def _chosen(self, condition: Scalar, first: Scalar, second: Scalar) -> _Factors | None:
        """Horizontally fused GEMMs choose between weights by their column."""
        if (a := self._factored(first)) is None:
            return None
        b = a._replace(level=scalars.const(0, I32), scale=_NO_SHIFT) if second.number == 0 else self._factored(second)
        if b is None:
            return None
        if a.gain is not b.gain:
            a, b = (one._replace(scale=one.scale * one.gain, gain=_UNIT) for one in (a, b))
        zero, scale = select(condition, a.zero, b.zero), select(condition, a.scale, b.scale)
        return _Factors(select(condition, a.level, b.level), max(a.bits, b.bits), zero, scale, a.gain)

    def at(self, value: Scalar, column: Size, k: Size) -> Scalar:
        """Past the ends, the last column and k stand in."""
        own = self.column, self.k
        point = [
            sizes.minimum(at, sizes.extent_of(variable) - 1) for at, variable in zip((column, k), own, strict=True)
        ]
        return rewrite.substitute(value, own, point)

    def is_steady(self, value: Scalar, block: int) -> bool:
        """Whether it is the same all through each block along K."""
        first, within = loops.variables((sizes.ceildiv(sizes.extent_of(self.k), block), block))
        return not sizes.free(within) & rewrite.substitute(value, [self.k], [first * block + within]).free


def _levels(value: Scalar) -> _Factors | None:
    """From a narrow integer, or from a field of a wider one."""
    if value.op == "and" and value.args[1].number in (3, 15, 255):
        return _Factors(value.to(I32), int(value.args[1].number).bit_length())
    if value.dtype.bits > 8:
        return _levels(value.args[0]) if value.op == "cast" and value.args[0].dtype.is_integer else None
    offset = -int(value.dtype.lowest)
    return _Factors(value.to(I32) + offset, value.dtype.bits, _NO_SHIFT + offset)


def _is_float16(value: Scalar) -> bool:
    """Whether float16 holds it exactly."""
    if value.op == "select":
        return all(map(_is_float16, value.args[1:]))
    if value.op == "load" and isinstance(producer := value.detail.source.producer, LoopNest):
        return _is_float16(producer.body)
    return value.number in (0, 1) or (_is_float16(value.args[0]) if value.op == "cast" else value.dtype is F16)


def _packed(op: MatMul, weights: _Weights, found: _Factors, packing: Packing) -> list[Op]:
    """The loops that repack the weights at load, and the GEMM that reads them."""
    added = loops.Helpers(op.nodes[:1])

    def made(shape: Shape, body: Callable[..., Scalar], storage: DType | None = None) -> Tensor:
        tensor = added.loop(shape, body)
        tensor.storage, tensor.is_stored = storage, True
        return tensor

    def word(column: Size, at: Size) -> Scalar:
        levels = ((weights.at(found.level, column, k).to(U32), shift) for k, shift in packing.held_by(at))
        return scalars.fold("or", (scalars.apply("shl", level, shift) for level, shift in levels))

    def by_block(value: Scalar, storage: DType | None) -> Tensor:
        def element(tile: Size, segment: Size, column: Size, block: Size) -> Scalar:
            return weights.at(value, tile * TILE_COLUMNS + column, segment * packing.segment + block * packing.block)

        return made(packing.blocks_shape, element, storage)

    words = made(packing.words_shape, word)
    scales = by_block(found.scale, F16 if _is_float16(found.scale) else None)
    zero = int(found.zero.number) if found.zero.number in range(256) else None
    zeros, gains, epilogue = by_block(found.zero, F16) if zero is None else None, None, op.epilogue
    if found.gain is not _UNIT:
        largest = loops.reduce("max", [packing.k_extent], lambda k: abs(weights.at(found.gain, 0, k)))
        peak = made((), lambda: scalars.maximum(largest, 1e-30))[()]
        gains = made((packing.k_extent,), lambda k: weights.at(found.gain, 0, k) / peak)
        results = (scalars.operand(name, op.result.dtype) for name in ("result", "odd"))
        epilogue = rewrite.Rewriter(replace={result: result * peak for result in results}).scalar(epilogue)
    kept = {field.name: getattr(op, field.name) for field in fields(op) if field.init}
    gemm = PackedMatMul(**kept, weights=PackedWeights(packing, words, scales, zeros, zero or 0, gains))
    shape, at = op.views["b"].shape, op.views["b"].variables
    gemm.b, gemm.views = Tensor(op.operand_type, shape), op.views | {"b": View(shape, at, at)}
    gemm.variables, gemm.store_at, gemm.result, gemm.epilogue = op.variables, op.store_at, op.result, epilogue
    return [*added, gemm]


def pack_weights(graph: Graph, context: Context) -> None:
    """Have each GEMM of dequantized weights read their levels, so that they take less memory and bandwidth.

    With many rows they are unpacked in each run. So those with one scale for a whole column, which are seldom meant to
    save memory, stay packed only where there may be few rows.
    """
    replacements: dict[Op, list[Op]] = {}
    refused: dict[str, list[str]] = {}
    for op in graph.ops if context.packs_weights else ():
        if not isinstance(op, MatMul) or len(op.shape) != 2 or op.b.phase is not Phase.WEIGHTS:
            continue
        columns, k_extent = op.views["b"].shape
        is_matrix = isinstance(columns, int) and isinstance(k_extent, int) and min(columns, k_extent) > 1
        if not is_matrix or op.output.phase is not Phase.RUN or not op.b.dtype.is_float or op.operand_type.bits < 16:
            continue
        weights, columns, k_extent = _Weights(op), sizes.hi(columns), sizes.hi(k_extent)
        if (found := weights.factors) is None:
            continue
        is_blocked = bool(sizes.free(weights.k) & found.scale.free)
        if not is_blocked and sizes.lo(op.shape[0]) > FEW_ROWS:
            continue
        segment = Packing(columns, k_extent, found.bits, _LEAST_BLOCK).segment
        blocks = (segment >> halvings for halvings in range((segment // _LEAST_BLOCK).bit_length()))
        block = next((n for n in blocks if weights.is_steady(found.scale, n) and weights.is_steady(found.zero, n)), 0)
        if op.operand_type not in (F16, BF16):
            reason = f"they are computed in {op.operand_type}"
        elif not block:
            reason = f"their blocks are not runs of a multiple of {_LEAST_BLOCK} along K"
        elif not suits_tensor_cores(op):
            reason = "their inputs' rows are not aligned to 16 bytes"
        else:
            replacements[op] = _packed(op, weights, found, Packing(columns, k_extent, found.bits, block))
            continue
        refused.setdefault(reason, []).extend([op.main] * is_blocked)
    for reason, names in refused.items():
        if names:
            context.notes.append(f"These layers' weights are unpacked at load, since {reason}: {listed(names)}.")
    graph.replace(replacements)
