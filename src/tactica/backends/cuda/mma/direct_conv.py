"""Grouped, depthwise and other narrow convolutions on the tensor cores. See direct_conv.cuh."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from tactica.backends import library_gemm, specs
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.families import Request
from tactica.backends.cuda.target import Target
from tactica.backends.specs import GemmSpec
from tactica.backends.tactics import Candidate, Implementation, KernelOptions
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import MOMENT_BLOCK
from tactica.ir.sizes import Shape

from . import kernels

_CHUNK = 8
_MAX_WEIGHT_REGISTERS = 81
_WORKING_REGISTERS = 56
_MAX_WARPS = 8
_MAX_DENSE_CHANNELS = 32
_LINES = (2, 4, 7, 8)
_TILINGS = (1, 1, 2, 3, 6, 12)
"""How many are tried, by effort."""
# In cycles, roughly.
_MMA_PIECE = 3
_TILE_LATENCY = 900


@dataclass(frozen=True)
class _Layer:
    """A convolution that the template can take, in its terms."""

    spec: GemmSpec
    width: int
    """The input channels of a group."""
    in_chunks: int
    out_chunks: int
    spans: int
    taps: tuple[int, ...]


@dataclass(frozen=True)
class _Tiling:
    layer: _Layer
    spans: int
    lines: int
    is_wide: bool

    @property
    def shape(self) -> tuple[int, int]:
        return (self.lines, 16) if self.is_wide else (2 * self.lines, 8)

    @property
    def warps(self) -> int:
        return self.spans * self.layer.out_chunks

    @property
    def halo(self) -> list[int]:
        window = self.layer.spec.window
        axes = zip(self.shape, window.strides, self.layer.taps, window.dilations, strict=True)
        return [(n - 1) * stride + (taps - 1) * gap + 1 for n, stride, taps, gap in axes]

    @property
    def stage_chunks(self) -> int:
        """The room for a halo, and later for its results."""
        (height, width), stride = self.halo, self.layer.spec.window.strides[1]
        halo = height * -(-width // stride) * stride * (self.spans * self.layer.in_chunks | 1)
        return max(halo, 32 * self.lines * (self.warps | 1))

    def blocks_per_sm(self, target: Target) -> int:
        registers = math.prod(self.layer.taps) * self.layer.in_chunks + 4 * self.lines + _WORKING_REGISTERS
        by_registers = 512 // registers * 4 // self.warps
        return min(by_registers, target.shared_bytes // (32 * self.stage_chunks + 1024), 32 // self.warps, 8)

    def __str__(self) -> str:
        return "direct {}x{}x{}".format(*self.shape, _CHUNK * self.warps)


def _layer(spec: GemmSpec, request: Request) -> _Layer | None:
    dtype, counts = spec.a.slot.dtype, (specs.volume(spec.batch), spec.columns, *spec.b.shape[1:])
    fixed = [count for count in counts if isinstance(count, int) and count]
    if len(fixed) != 5 or len(spec.space) != 2 or dtype.bits != 16 or spec.b.slot.dtype is not dtype:
        return None
    groups, columns, width, *taps = fixed
    if dtype not in kernels.operand_types(request.target, request.options) or math.prod(taps) == 1:
        return None
    if width == columns and _CHUNK % width == 0 and groups * width % _CHUNK == 0:
        found = _Layer(spec, width, 1, 1, groups * width // _CHUNK, tuple(taps))
    elif width % _CHUNK == columns % _CHUNK == 0 and (groups > 1 or width <= _MAX_DENSE_CHANNELS):
        found = _Layer(spec, width, width // _CHUNK, columns // _CHUNK, groups, tuple(taps))
    else:
        return None
    form = sizes.linear(spec.a.offset, spec.batch)
    if form is None or any(stride != width for stride in form[1]):
        return None
    fits = math.prod(taps) * found.in_chunks <= _MAX_WEIGHT_REGISTERS and found.out_chunks <= _MAX_WARPS
    return found if fits and all(request.options.point.all(_alignment(found))) else None


def _alignment(layer: _Layer) -> Shape:
    """Pixels are read in chunks, and weights in pairs unless the convolution is depthwise."""
    a, b = layer.spec.a, layer.spec.b
    at_first = rewrite.Rewriter(rewrite.binding(layer.spec.batch, [0] * len(layer.spec.batch)))
    steps = [(step, _CHUNK) for step in (at_first.size(a.offset), a.strides[0], *a.strides[2:])]
    conditions = [sizes.eq(a.strides[1], 1)]
    if layer.width > 1:
        steps += [(step, 2) for step in (at_first.size(b.offset), b.strides[0], *b.strides[2:])]
        conditions.append(sizes.eq(b.strides[1], 1))
    return *conditions, *(sizes.eq(step % multiple, 0) for step, multiple in steps)


def _cycles(tiling: _Tiling, request: Request) -> float:
    layer, processors = tiling.layer, request.target.processors
    images, *space = request.options.point.all((layer.spec.a.shape[0], *layer.spec.space))
    tiles = images * math.prod(-(-n // each) for n, each in zip(space, tiling.shape, strict=True))
    each_sm = math.ceil(tiles * layer.spans // tiling.spans / processors)
    pieces = math.prod(layer.taps) * layer.in_chunks
    copies = math.prod(tiling.halo) * tiling.spans * layer.in_chunks / 32 / tiling.warps
    of_warp = tiling.lines * (pieces * _MMA_PIECE + 30) + 16 * copies + 60
    # Pixels of under 64 bytes waste part of each trip to L2.
    waste = 1.15 if tiling.spans * layer.in_chunks < 4 and tiling.spans < layer.spans else 1
    in_turn = math.ceil(each_sm / tiling.blocks_per_sm(request.target))
    return math.hypot(each_sm * tiling.warps * of_warp * waste / 4, in_turn * (of_warp + _TILE_LATENCY))


def _splits_moments(tiling: _Tiling) -> bool:
    second = tiling.layer.spec.second
    return bool(second and second.is_moments and tiling.warps * _CHUNK % MOMENT_BLOCK)


def _tilings(layer: _Layer, request: Request) -> list[_Tiling]:
    spans = [n for n in range(1, _MAX_WARPS // layer.out_chunks + 1) if layer.spans % n == 0]
    found = (_Tiling(layer, *choice) for choice in itertools.product(spans, _LINES, (True, False)))
    fitting = [one for one in found if one.blocks_per_sm(request.target) and one.spans * layer.in_chunks <= 32]
    return sorted(fitting, key=lambda one: (_splits_moments(one), _cycles(one, request)))


def _ungrouped(spec: GemmSpec) -> GemmSpec:
    """With the columns of all groups side by side, for its epilogue."""
    columns = specs.volume(spec.batch) * spec.columns
    column = sizes.index("filter", columns)
    atoms = specs.point_at(spec.batch, column // spec.columns) | rewrite.binding([spec.column], [column % spec.columns])
    store = spec.store.rewritten(rewriter := rewrite.Rewriter(atoms))
    second = spec.second and replace(spec.second, store=spec.second.store.rewritten(rewriter))
    return replace(spec, batch=(), column=column, columns=columns, store=store, second=second)


def _write_operands(emitter: CudaEmitter, layer: _Layer) -> None:
    spec, a = layer.spec, layer.spec.a
    (top, left), filters = spec.window.pads, specs.volume(spec.batch) * spec.columns
    image, y, x = (sizes.index(name, extent) for name, extent in zip("nyx", (a.shape[0], *a.shape[2:]), strict=True))
    chunk = sizes.index("chunk", layer.spans * layer.in_chunks)
    with parts.function(
        emitter, "Origin origin_a(int image, int y, int x, int chunk", {"image": image, "chunk": chunk}
    ):
        tests = []
        for name, variable, pad, extent in zip("yx", (y, x), (top, left), a.shape[2:], strict=True):
            emitter.define(variable, text := emitter.let("i32", f"{name} - (i32){emitter.size(pad)}"))
            tests.append(f"(u32){text} < (u32){emitter.size(extent)}")
        first = rewrite.Rewriter(specs.point_at(spec.batch, 0)).size(a.offset)
        address = first + chunk * _CHUNK + sizes.dot((image, 0, y, x), a.strides)
        inside = emitter.let("bool", " && ".join(tests))
        emitter.line(f"return {{{emitter.buffer(a.slot)} + ({inside} ? {emitter.size(address)} : 0), {inside}}};")

    filter_, row = sizes.index("filter", filters), sizes.index("row", spec.rows)
    channel, *taps = (sizes.index(f"k{axis}", extent) for axis, extent in enumerate(spec.b.shape[1:]))
    in_group = rewrite.Rewriter(specs.point_at(spec.batch, filter_ // spec.columns))
    weight = in_group.scalar(spec.b.load(filter_ % spec.columns, channel, *taps))
    known = {"filter": filter_, "channel": channel, "y": taps[0], "x": taps[1]}
    with parts.function(emitter, "const u16 *weight_at(int filter, int channel, int y, int x", known):
        ((slot, (address,), _),) = (load.detail for load in scalars.loads(weight))
        emitter.line(f"return {emitter.buffer(slot)} + {emitter.size(address)};")
    k = sizes.index("k", spec.k_extent)
    term = in_group.scalar(spec.patch(row, channel, tuple(taps))) * weight
    with parts.function(
        emitter, "float product_at(int row, int filter, int k", {"row": row, "filter": filter_, "k": k}
    ):
        value = rewrite.substitute(term, (*taps, channel), sizes.unflatten(k, (*layer.taps, layer.width)))
        emitter.line(f"return {emitter.value(value)};")


def _render(spec: GemmSpec, tiling: _Tiling, target: Target, options: KernelOptions) -> Implementation:
    emitter, layer, dtype = CudaEmitter.of(spec, options), tiling.layer, spec.a.slot.dtype
    grid = (spec.a.shape[0], *map(sizes.ceildiv, spec.space, tiling.shape))
    position = sizes.index("position", tiles := sizes.product(grid))
    emitter.line("struct Tile { int image, y, x; };")
    with parts.function(emitter, "Tile locate(int position", {}):
        emitter.define(position, emitter.directed("position", tiles))
        corner = zip(sizes.unflatten(position, grid), (1, *tiling.shape), strict=True)
        emitter.line(f"return {{{', '.join(f'(i32){emitter.size(at * each)}' for at, each in corner)}}};")
    _write_operands(emitter, layer)
    ungrouped = _ungrouped(spec)
    second = None if _splits_moments(tiling) else ungrouped.second
    has_moments = bool(second and second.is_moments)
    tile = (2**30 if has_moments else 1, _CHUNK)  # Rows that do not fill it are tested.
    parts.write_epilogue(emitter, ungrouped, _CHUNK, tile, watches_by_tile=True, second=second)

    slices, blocks_per_sm = layer.spans // tiling.spans, tiling.blocks_per_sm(target)
    constants = kernels.instruction(dtype, target) | {
        "TYPE": f'"{parts.PTX_TYPES[dtype.name]}"',
        "GROUP_WIDTH": layer.width,
        "IN_CHUNKS": layer.in_chunks,
        "OUT_CHUNKS": layer.out_chunks,
        "SPANS": tiling.spans,
        "SLICES": slices,
        "LINES": tiling.lines,
        "IS_WIDE": tiling.is_wide,
        "STAGE_CHUNKS": tiling.stage_chunks,
        "BLOCKS_PER_SM": blocks_per_sm,
        "B_IS_FIXED": spec.b.slot.fixed,
        "HAS_MOMENTS": has_moments,
    }
    for name, pair in (("TAPS", layer.taps), ("STRIDE", spec.window.strides), ("DILATION", spec.window.dilations)):
        constants |= {f"{name}_Y": pair[0], f"{name}_X": pair[1]}
    for name, size in zip(("TILES", "OUT_HEIGHT", "OUT_WIDTH"), (tiles, *spec.space), strict=True):
        constants[name] = f"(i32){emitter.size(size)}"
    blocks = sizes.minimum(tiles, max(target.processors * blocks_per_sm // slices, 1)) * slices
    limits = (sizes.lt(count, 2**30) for count in (spec.rows, *spec.a.shape[2:]))
    guard = (*library_gemm.nonempty(spec), *_alignment(layer), *limits, *(sizes.ge(n, 1) for n in spec.a.shape[2:]))
    launch = blocks, 32 * tiling.warps, 32 * tiling.stage_chunks
    made = kernels.rendered("direct_conv", emitter, constants, launch, guard, target)
    return replace(made, has_second_output=bool(second))


def _candidates(layer: _Layer, request: Request) -> list[Candidate]:
    return kernels.MMA.candidates(_render, layer.spec, _tilings(layer, request)[: request.count(_TILINGS)], request)


def _is_favourite(layer: _Layer) -> bool:
    """Loops do as well where a depthwise filter has little to reuse, and implicit GEMMs where a group is wide."""
    is_reused = layer.width > 1 or layer.spec.window.strides == (1, 1)
    return is_reused and bool(layer.spec.batch) and layer.width < _MAX_DENSE_CHANNELS


@kernels.MMA.offers(GemmSpec, order=-1)
def _ahead_of_loops(spec: GemmSpec, request: Request) -> list[Candidate]:
    layer = _layer(spec, request)
    return _candidates(layer, request) if layer and _is_favourite(layer) else []


@kernels.MMA.offers(GemmSpec, order=25)
def _after_implicit_gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    layer = _layer(spec, request)
    return _candidates(layer, request)[:2] if layer and not _is_favourite(layer) else []
