"""Convolutions, GEMMs and attention as calls to a library's GEMM, with loops before and after."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.dtypes import F16, DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size

from . import specs
from .describe import normalized
from .specs import AttentionSpec, GemmSpec, LoopSpec, NormedGemmSpec, Store, Strided
from .tactics import Implementation, joined


@dataclass(frozen=True)
class Library:
    loop: Callable[[LoopSpec], Implementation]
    multiply: Callable[[Shape, Strided, Strided, Strided], Implementation]
    """(batch, a[m, k], b[n, k], c[m, n]), where c is row-major."""
    reads: Callable[[Strided, Shape], bool]
    """Whether it can take an operand as it lies, given the batch."""
    operand_type: DType
    result_type: DType
    rounded: Callable[[Scalar], Scalar] | None = None
    """What each operand goes through, where the library stands in for hardware that has fewer digits."""


class Stages:
    def __init__(self, spec: GemmSpec | AttentionSpec, library: Library) -> None:
        self._spec, self._library = spec, library
        self.scratch = specs.Scratch(spec)
        self.parts: list[Implementation] = []

    def temporary(self, dtype: DType, shape: Shape, batch: Shape) -> Strided:
        extents = (*map(specs.extent, batch), *shape)
        slot, strides = self.scratch.take(dtype, sizes.product(extents)), sizes.contiguous_strides(extents)
        return Strided(slot, sizes.dot(batch, strides[: len(batch)]), shape, strides[len(batch) :])

    def gathered(self, variables: Shape, shape: Shape, value: Scalar) -> Strided:
        """A new matrix whose elements, in row-major order, are `value` at each point of `variables`."""
        batch = tuple(variable for variable in self._spec.batch if sizes.free(variable) <= value.free)
        matrix = self.temporary(self._library.operand_type, shape, batch)
        address = matrix.offset + specs.position_of(variables)
        rounded = self._library.rounded(value) if self._library.rounded else value
        self.add_loop(specs.moving((*batch, *variables)), Store(matrix.slot, address, rounded))
        return matrix

    def readable(self, matrix: Strided) -> Strided:
        library = self._library
        is_rounded = not library.rounded or matrix.slot.index >= self.scratch.first
        form = sizes.linear(matrix.offset, self._spec.batch)
        goes_forward = form is None or all(map(sizes.nonnegative, form[1]))  # No library takes a reversed batch.
        is_typed = is_rounded and matrix.slot.dtype is library.operand_type
        if is_typed and goes_forward and library.reads(matrix, self._spec.batch):
            return matrix
        at = sizes.index("p", matrix.shape[0]), sizes.index("q", matrix.shape[1])
        return self.gathered(at, matrix.shape, matrix.load(*at))

    def add_loop(self, variables: Shape, store: Store) -> None:
        self.parts.append(self._library.loop(LoopSpec(variables, store)))

    def multiply(self, a: Strided, b: Strided, target: Strided | None = None) -> Strided:
        a, b, batch = self.readable(a), self.readable(b), self._spec.batch
        target = target or self.temporary(self._library.result_type, (a.shape[0], b.shape[0]), batch)
        self.parts.append(self._library.multiply(batch, a, b, target))
        return target

    def loaded(self, result: Strided, row: Size, column: Size) -> Scalar:
        """An element of what the library stored, which cannot report an overflow that the epilogue may hide."""
        value = result.load(row, column)
        is_watched = result.slot.dtype is F16 and self._spec.store.slot.narrowed
        return scalars.apply("finite", value) if is_watched else value

    def finish(self, result: Scalar | None) -> Implementation:
        spec = self._spec
        if isinstance(spec, NormedGemmSpec):
            reduced = rewrite.Rewriter(replace=spec.statistics())
            for store in spec.row_outputs:
                self.add_loop(specs.moving([spec.row]), store.rewritten(reduced))
            spec = replace(spec, store=spec.store.rewritten(reduced))
        if result is not None and isinstance(spec, GemmSpec) and spec.is_paired:
            pair = sizes.index("pair", spec.columns // 2)
            results = (rewrite.substitute(result, [spec.column], [2 * pair + odd]) for odd in range(2))
            store = spec.store.rewritten(rewrite.Rewriter(rewrite.binding([spec.column], [2 * pair])))
            self.add_loop(specs.moving((*spec.batch, spec.row, pair)), store.with_result(*results))
        elif result is not None:
            self.add_loop(specs.moving((*spec.batch, spec.row, spec.column)), spec.store.with_result(result))
        return joined(self.parts, self.scratch.sizes).guarded(*nonempty(spec))


def nonempty(spec: GemmSpec | AttentionSpec) -> Shape:
    """The conditions under which no operand or result is empty. Tuned kernels leave those cases to the generic one."""
    extents = [*(n for x in spec.operands for n in x.shape), *map(specs.extent, spec.generic.variables)]
    return tuple(dict.fromkeys((spec.generic.active, *(sizes.ge(extent, 1) for extent in extents))))


def direct_target(spec: GemmSpec, dtype: DType) -> Strided | None:
    """The output as a row-major matrix, if the result goes there unchanged."""
    form = sizes.linear(spec.store.address, (spec.row, spec.column))
    if spec.store.mask is not specs.TRUE or spec.is_paired:
        return None
    if spec.store.value.op != "operand" or spec.store.slot.dtype is not dtype or form is None or form[1][1] != 1:
        return None
    usable = spec.rows != 1 and not spec.store.slot.watched
    return Strided(spec.store.slot, form[0], (spec.rows, spec.columns), form[1]) if usable else None


def gemm(spec: GemmSpec, library: Library) -> Implementation:
    stages, a, b = Stages(spec, library), spec.a, spec.b
    if spec.space:
        channel, *taps = (sizes.index(f"k{axis}", extent) for axis, extent in enumerate(b.shape[1:]))
        image, *pixel = (sizes.index(f"x{axis}", extent) for axis, extent in enumerate((a.shape[0], *spec.space)))
        patch = spec.patch(sizes.flatten((image, *pixel), (a.shape[0], *spec.space)), channel, tuple(taps))
        a = stages.gathered((image, *pixel, *taps, channel), (spec.rows, spec.k_extent), patch)
        k = sizes.flatten((*taps, channel), (*spec.taps, b.shape[1]))
        if sizes.dot((channel, *taps), b.strides[1:]) == k:
            b = Strided(b.slot, b.offset, (spec.columns, spec.k_extent), (b.strides[0], 1))
        else:
            weight = b.load(spec.column, channel, *taps)
            b = stages.gathered((spec.column, *taps, channel), (spec.columns, spec.k_extent), weight)
    target = direct_target(spec, library.result_type)
    if target is not None and library.reads(target, spec.batch):
        stages.multiply(a, b, target)
        return stages.finish(None)
    return stages.finish(stages.loaded(stages.multiply(a, b), spec.row, spec.column))


def attention(spec: AttentionSpec, library: Library) -> Implementation:
    stages, row, key = Stages(spec, library), spec.row, spec.key
    products = stages.multiply(spec.q, spec.k)
    score = spec.scored(products.load(row, key)).to(products.slot.dtype.compute)
    other = sizes.index("l", specs.extent(key))
    peak = scalars.reduce("max", [other], rewrite.substitute(score, [key], [other]))
    weights = stages.gathered((row, key), products.shape, scalars.apply("exp", score - peak))
    values = Strided(spec.v.slot, spec.v.offset, spec.v.shape[::-1], spec.v.strides[::-1])
    weighted = stages.multiply(weights, values).load(row, spec.column)
    return stages.finish(normalized(weighted, weights.load(row, key), key, spec.zero_nans))
