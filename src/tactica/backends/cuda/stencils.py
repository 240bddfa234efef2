"""Depthwise convolutions and pools. A thread takes a strip of outputs whose windows overlap, and shares their loads."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from tactica.backends import specs
from tactica.backends.loop_order import main_load
from tactica.backends.specs import LoopSpec, Store
from tactica.backends.tactics import Implementation, KernelOptions
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape

from . import loops
from .emitter import CudaEmitter
from .target import Target

_THREADS = 128
_MAX_TAPS = 64
"""Along the strip."""
_MAX_UNROLLED_TERMS = 400
_MAX_ACCUMULATORS = 32
_LINE_BYTES = 128
# In cycles, roughly: a warp's instruction where few warps hide its latency, and a trip through L2.
_LONE_INSTRUCTION = 3
_LOAD_LATENCY = 350


@dataclass(frozen=True)
class Strip:
    """A thread takes `length` neighbouring values of the variable `axis`, by `lanes` of the last."""

    axis: int
    length: int
    lanes: int

    def __str__(self) -> str:
        return f"stencil v{self.lanes} axis{self.axis} d{self.length}"


@dataclass(frozen=True)
class _Stencil:
    reduction: Scalar
    axis: int
    tap: sizes.Size
    """The reduction's variable that moves along the axis."""
    step: int
    """How far the window moves, counted in taps, from one output to the next."""
    channels: Shape
    """In a grouped convolution, the variable of a group's input channels."""


def _stencil(spec: LoopSpec, options: KernelOptions) -> _Stencil | None:
    """The outermost axis along which the windows of a channels-last loop overlap."""
    reductions = [] if spec.serial or spec.combine else specs.outer_reductions(*spec.roots())
    reduction = next((node for node in reductions if main_load(node, options.point) is not None), None)
    if reduction is None or len(spec.variables) < 2:
        return None
    taps, found = reduction.detail.variables, []
    for load in scalars.loads(reduction):
        form = None if load.children else sizes.linear(load.detail.indices[0], (*spec.variables, *taps))
        by_output, by_tap = (form[1][: len(spec.variables) - 1], form[1][len(spec.variables) :]) if form else ((), ())
        for (axis, stride), (tap, gap) in itertools.product(enumerate(by_output), zip(taps, by_tap, strict=False)):
            count = specs.extent(tap)
            if isinstance(count, int) and count <= _MAX_TAPS and gap != 0:
                channels = taps[-1:] if taps[-1] != tap and by_tap[-1] == 1 else ()
                steps = (step for step in range(1, count) if stride == gap * step)
                found += [_Stencil(reduction, axis, tap, step, channels) for step in steps]
    return min(found, key=lambda stencil: (stencil.step, stencil.axis), default=None)


def strips(spec: LoopSpec, target: Target, options: KernelOptions) -> list[Strip]:
    """The most promising first. None where the loop has no such windows."""
    found, point = _stencil(spec, options), options.point
    if found is None:
        return []
    taps, window = point.all((specs.extent(found.tap), specs.volume(found.reduction.detail.variables)))
    extent, outputs = point.all((specs.extent(spec.variables[found.axis]), specs.volume(spec.variables)))
    loads, costs = scalars.loads(found.reduction), {}
    widest = 16 // min(load.detail.source.dtype.itemsize for load in loads)
    fitting = [n for n in (8, 4, 2) if n <= widest and sizes.divisible(specs.extent(spec.variables[-1]), n)]
    channels = sizes.hi(specs.volume(found.channels))
    for lanes, length in itertools.product(fitting or [1], (1, 2, 4, 7, 8)):
        tile = lanes * length
        if length > extent or tile > _MAX_ACCUMULATORS or tile * taps * channels > _MAX_UNROLLED_TERMS:
            continue
        trips = window // taps // channels
        inputs = ((length - 1) * found.step + taps) * ((channels if found.channels else lanes) + 4)
        weights = (len(loads) - 1) * taps * (lanes * channels + (lanes if found.channels else 1))
        instructions = 40 + trips * (inputs + weights) + tile * (window + 8)
        threads = outputs / extent / lanes * math.ceil(extent / length)
        latency = (
            instructions * _LONE_INSTRUCTION + (1 if tile * window <= _MAX_UNROLLED_TERMS else trips) * _LOAD_LATENCY
        )
        costs[Strip(found.axis, length, lanes)] = math.hypot(threads * instructions / 128 / target.processors, latency)
    return sorted(costs, key=costs.__getitem__)


def _unrolled(reduction: Scalar, variables: Shape) -> Scalar:
    """Written out as a chain, in which each product joins the sum by one FMA."""
    kind, every = reduction.detail
    points = itertools.product(*(range(sizes.hi(specs.extent(variable))) for variable in variables))
    terms = (rewrite.substitute(reduction.args[0], variables, point) for point in points)
    return scalars.reduce(
        kind, [variable for variable in every if variable not in variables], scalars.fold(kind, terms)
    )


def render(spec: LoopSpec, strip: Strip, target: Target, options: KernelOptions) -> Implementation:
    emitter, found = CudaEmitter.of(spec, options), _stencil(spec, options)
    assert found is not None
    taps, window = found.reduction.detail.variables, specs.volume(found.reduction.detail.variables)
    is_small = isinstance(window, int) and window * strip.lanes * strip.length <= _MAX_UNROLLED_TERMS
    unrolled = _unrolled(found.reduction, taps if is_small else (found.tap, *found.channels))
    spec = spec.rewritten(rewrite.Rewriter(replace={found.reduction: unrolled}))

    *extents, channels = map(specs.extent, spec.variables)
    extent, vectors = extents[strip.axis], channels // strip.lanes
    extents[strip.axis] = sizes.ceildiv(extent, strip.length)
    # A block takes a cache line of channels at many pixels, so that their windows meet in L1.
    line = _LINE_BYTES // (strip.lanes * spec.store.slot.dtype.itemsize)
    near = next((n for n in range(line, 2 * line + 1) if sizes.divisible(vectors, n)), vectors)
    outer, inner = extents[: strip.axis + 1], extents[strip.axis + 1 :]
    grid = (*outer, vectors // near if near != vectors else 1, *inner, near)
    *position, within = sizes.unflatten(loops.thread_index(sizes.product(grid), _THREADS, emitter), grid)
    vector = position.pop(len(outer)) * near + within
    # The last strip is moved back to end at the edge. It stores some outputs again, but needs no masks.
    position[strip.axis] = sizes.minimum(position[strip.axis] * strip.length, extent - strip.length)
    ranges = [*map(specs.extent, spec.variables[:-1]), vectors]
    ranges[strip.axis] = extent - strip.length + 1
    at = [sizes.index(f"at{axis}", count) for axis, count in enumerate(ranges)]
    for variable, value in zip(at, (*position, vector), strict=True):
        emitter.define(variable, emitter.size(value))
    stores: list[Store] = []
    for step, lane in itertools.product(range(strip.length), range(strip.lanes)):
        point = list(at)
        point[strip.axis], point[-1] = at[strip.axis] + step, at[-1] * strip.lanes + lane
        stores += spec.rewritten(rewrite.Rewriter(rewrite.binding(spec.variables, point))).stores
    loops.begin(emitter, stores)
    emitter.stores(stores)
    blocks = sizes.ceildiv(sizes.product(grid), _THREADS) * spec.active
    return loops.kernel("stencil", emitter, options, target, blocks, _THREADS).guarded(sizes.ge(extent, strip.length))
