"""Spreads a few long reductions over the whole card: one kernel reduces chunks, and the next their results.

A mean and its variance share the one pass over memory. Each chunk gives its sum and its squared deviations from its own
mean, and those combine with no cancellation (Chan, Golub and LeVeque's pairwise algorithm).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tactica.backends import specs
from tactica.backends.loop_order import main_load
from tactica.backends.specs import LoopSpec, Store
from tactica.backends.tactics import Implementation, KernelOptions, joined
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Values

from .target import Target

_BLOCKS_PER_SM = 8
_LEAST_ELEMENTS_PER_BLOCK = 4096
_COLUMNS_PER_BLOCK = 32
_LEAST_PARTS = 4
_SHORT_RUN = 128
_HELD_IN_REGISTERS = {True: (8192, 2048), False: (256, 64)}
"""Chunks that a block can read twice without going to memory again, by whether they are contiguous."""


@dataclass(frozen=True)
class _Axes:
    """The variables of a reduction, by what its first kernel does with them."""

    rows: Shape
    chunked: Shape
    columns: Shape
    """A short contiguous run, such as a GroupNorm's channels in NHWC. It is left to the second kernel."""
    is_contiguous: bool
    """Whether neighbours in a chunk are neighbours in memory."""


def _axes(spec: LoopSpec, reduction: Scalar, point: Values) -> _Axes:
    rows = tuple(variable for variable in spec.variables if sizes.free(variable) <= reduction.free)
    variables, load = reduction.detail.variables, main_load(reduction, point)
    form = None if load is None else sizes.linear(load.detail.indices[0], (*rows, *variables))
    if not form:
        return _Axes(rows, variables, (), True)
    strides = dict(zip((*rows, *variables), point.all(form[1]), strict=True))
    rows, last = tuple(sorted(rows, key=lambda variable: -strides[variable])), variables[-1]
    run = point(specs.extent(last))
    if strides[last] == 1 and variables[1:] and run <= _SHORT_RUN and rows and strides[rows[-1]] == run:
        return _Axes(rows, variables[:-1], (last,), False)
    return _Axes(rows, variables, (), strides[last] == 1)


def _centre(reduction: Scalar, summed: Scalar) -> Scalar | None:
    """The m, where one reduction is the sum of (x - m)^2 and the other is that of x."""
    (kind, variables), square = reduction.detail, reduction.args[0]
    if {kind, summed.detail.kind} != {"add"} or square.op != "mul" or square.args[0] is not square.args[1]:
        return None
    extents = [tuple(map(specs.extent, node.detail.variables)) for node in (reduction, summed)]
    if square.args[0].op != "sub" or extents[0] != extents[1] or not square.dtype.is_float:
        return None
    x, centre = square.args[0].args
    is_fixed = all(sizes.atom_of(variable) not in centre.free for variable in variables)
    is_alike = x is rewrite.substitute(summed.args[0], summed.detail.variables, variables)
    return centre if is_fixed and is_alike and summed in scalars.walk(centre) else None


def chunk_sizes(spec: LoopSpec, target: Target, options: KernelOptions) -> list[int]:
    """The chunk sizes worth trying, the most promising first. None where one kernel already fills the card."""
    point, reductions = options.point, [] if spec.serial or spec.combine else specs.outer_reductions(*spec.roots())
    if not reductions:
        return []
    longest = max(reductions, key=lambda node: point(specs.volume(node.detail.variables)))
    axes = _axes(spec, longest, point)
    rows, length = point.all((specs.volume((*axes.rows, *axes.columns)), specs.volume(axes.chunked)))
    blocks = max(rows if axes.is_contiguous else rows // _COLUMNS_PER_BLOCK, 1)
    parts = min(_BLOCKS_PER_SM * target.processors // blocks, rows * length // blocks // _LEAST_ELEMENTS_PER_BLOCK)
    if parts < _LEAST_PARTS and not (axes.columns and length >= _LEAST_PARTS * _HELD_IN_REGISTERS[False][-1]):
        return []
    chunk = 1 << (length // max(parts, _LEAST_PARTS) - 1).bit_length()
    if any(_centre(second, first) is not None for first in reductions for second in reductions):
        return list(dict.fromkeys(min(chunk, most) for most in _HELD_IN_REGISTERS[axes.is_contiguous]))
    return [chunk]


class _Splitter:
    def __init__(self, spec: LoopSpec, chunk: int, point: Values, loop: Callable[[LoopSpec], Implementation]) -> None:
        self._spec, self._chunk, self._point, self._loop = spec, chunk, point, loop
        self.scratch = specs.Scratch(spec)
        self.kernels: list[Implementation] = []
        self.totals: dict[Scalar, Scalar] = {}
        """What stands for each reduction of the spec that has been split."""

    def _stored(self, variables: Shape, values: list[Scalar], merged: int = 1) -> list[Scalar]:
        """Adds a kernel that stores these in scratch memory, and gives their loads.

        The last `merged` variables become one, so that its vectors may cross from one group of channels to the next.
        """
        address, count = specs.position_of(variables), specs.volume(variables)
        stores = [Store(self.scratch.take(value.dtype.compute, count), address, value) for value in values]
        spec = LoopSpec(specs.moving(variables), stores[0], extra_outputs=tuple(stores[1:]))
        if merged > 1:
            flat, rewriter = specs.flat_batch(variables[-merged:])
            spec = replace(spec.rewritten(rewriter), variables=specs.moving((*variables[:-merged], flat)))
        self.kernels.append(self._loop(spec))
        return [store.slot.load(address) for store in stores]

    def _over_chunk(self, kind: str, axes: _Axes, part: Size, body: Scalar, name: str) -> Scalar:
        length = specs.volume(axes.chunked)
        # Chunks are cut between whole vectors, so that their loads stay wide.
        lanes = next(n for n in (8, 4, 2, 1) if sizes.divisible(length, n) and n < self._chunk)
        each = self._chunk // lanes
        run, lane = sizes.index(f"{name}_run", each), sizes.index(f"{name}_lane", lanes)
        at = sizes.unflatten((part * each + run) * lanes + lane, list(map(specs.extent, axes.chunked)))
        inside = sizes.lt(part * each + run, length // lanes)
        term = rewrite.Rewriter(rewrite.binding(axes.chunked, at), mask=inside).scalar(body)
        return scalars.reduce(
            kind, specs.moving((run, lane)), scalars.select(inside, term, scalars.identity(kind, body.dtype))
        )

    def split(self, reduction: Scalar, others: list[Scalar]) -> None:
        axes, kind = _axes(self._spec, reduction, self._point), reduction.detail.kind
        length, body = specs.volume(axes.chunked), rewrite.Rewriter(replace=self.totals).scalar(reduction.args[0])
        part = sizes.index("part", sizes.maximum(sizes.ceildiv(length, self._chunk), 1))
        count = scalars.of_size(sizes.minimum(length - part * self._chunk, self._chunk), body.dtype.compute)
        centres = {other: centre for other in others if (centre := _centre(other, reduction)) is not None}
        partials = [self._over_chunk(kind, axes, part, body, "sum")]
        if centres:
            mean = scalars.operand("mean", body.dtype)  # A stand-in, so that the chunk's mask stays out of the sum.
            squares = self._over_chunk("add", axes, part, (body - mean) * (body - mean), "squares")
            partials.append(rewrite.Rewriter(replace={mean: partials[0] / count}).scalar(squares))
        kept = (*axes.rows, part) if axes.is_contiguous else (part, *axes.rows, *axes.columns)
        summed, *deviations = self._stored(kept, partials, 1 + len(axes.columns))
        remaining = specs.moving((part, *axes.columns))
        totals = {reduction: scalars.reduce(kind, remaining, summed)}
        again = tuple(sizes.index(f"{variable!r}_again", specs.extent(variable)) for variable in remaining)
        for other, centre in centres.items():
            shift = summed / count - scalars.operand("centre", centre.dtype)
            term = rewrite.substitute(deviations[0] + count * shift * shift, remaining, again)
            known = rewrite.Rewriter(replace=self.totals | totals).scalar(centre)
            term = rewrite.Rewriter(replace={scalars.operand("centre", centre.dtype): known}).scalar(term)
            totals[other] = scalars.reduce("add", again, term)
        rows, across = specs.rows_and_across(self._spec)
        if across or len(others) > len(centres):
            totals = dict(zip(totals, self._stored(rows, list(totals.values())), strict=True))
        self.totals |= totals


def render(spec: LoopSpec, chunk: int, point: Values, loop: Callable[[LoopSpec], Implementation]) -> Implementation:
    splitter, reductions = _Splitter(spec, chunk, point, loop), specs.outer_reductions(*spec.roots())
    for reduction in reductions:
        if reduction not in splitter.totals:
            splitter.split(reduction, [x for x in reductions if x is not reduction and x not in splitter.totals])
    kernels = [*splitter.kernels, loop(spec.rewritten(rewrite.Rewriter(replace=splitter.totals)))]
    lengths = [specs.volume(spec.variables), *(specs.volume(node.detail.variables) for node in reductions)]
    return joined(kernels, splitter.scratch.sizes).guarded(spec.active, *(sizes.ge(n, 1) for n in lengths))
