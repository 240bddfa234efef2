"""The `triton` family: a GEMM, implicit-GEMM convolution and attention, each with its epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tactica.backends import library_gemm, specs
from tactica.backends.cuda.emitter import kernel_arguments
from tactica.backends.cuda.families import AS_FAVOURITE, AS_RUNNER_UP, Family, Request, needing_tool
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.cuda.parts import MAX_FLOAT8_K
from tactica.backends.cuda.target import MAX_HEAD, Target
from tactica.backends.specs import AttentionSpec, GemmSpec
from tactica.backends.tactics import NAME, Candidate, Implementation, KernelOptions, PendingLaunch, Source
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BF16, E4M3FN, F16, F32, I8, I32
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.plan.launches import CudaKernel, FaultFlag, Integer

from .emitter import TYPES, TritonEmitter, can_write, type_name

# Triton has no code for the tensor cores of older cards.
TRITON = Family("triton", 30, lambda target: target.capability >= 80, needing_tool("triton"), tensor_cores=True)
_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n@triton.jit\n"


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    """In attention, the keys."""
    block_k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.block_k} w{self.warps} s{self.stages}"


def _covering(count: int, least: int = 16) -> int:
    return max(sizes.power_of_two(count), least)


def gemm_tilings(spec: GemmSpec, target: Target, options: KernelOptions) -> list[Tiling]:
    """The most promising first. None where the template does not apply."""
    dtype = spec.a.slot.dtype
    if dtype not in (F16, BF16, F32, I8, *([E4M3FN] if target.has_fp8 else [])) or spec.b.slot.dtype is not dtype:
        return []
    if spec.is_paired or not can_write(*spec.store.roots()) or spec.store.slot.dtype.name not in TYPES:
        return []
    rows, columns, channels, batches = options.point.all(
        (spec.rows, spec.columns, spec.b.shape[1], specs.volume(spec.batch))
    )
    exact = dtype is F32 and not options.tf32
    costs = {}
    for height, width in ((128, 256), (256, 64), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 32)):
        if exact and height * width > 128 * 64:
            continue
        height, width = min(height, _covering(rows)), min(width, _covering(columns))
        waves = batches * math.ceil(rows / height) * math.ceil(columns / width) / target.processors
        lone = waves <= 1 and height + width <= 128
        block_k = min(
            (64 if exact else 256 if lone else 128) // dtype.itemsize,
            _covering(channels, 32 if dtype.itemsize == 1 else 16),
        )
        room = target.shared_bytes // (1 if height * width >= 128 * 128 or lone else 2)
        stages = min(room // ((height + width) * block_k * dtype.itemsize), 4)
        if stages >= 2:
            tiling = Tiling(height, width, block_k, 8 if height * width >= 128 * 128 else 4, stages)
            costs[tiling] = math.ceil(waves) * (height * width + 64 * (height + width))
    return sorted(costs, key=costs.__getitem__)


def attention_tilings(spec: AttentionSpec, target: Target, options: KernelOptions) -> list[Tiling]:
    dtype, heads = spec.q.slot.dtype, (spec.q.shape[1], spec.v.shape[1])
    if dtype not in (F16, BF16, F32) or not can_write(spec.score, *spec.store.roots()):
        return []
    if max(map(sizes.hi, heads)) > MAX_HEAD or spec.store.slot.dtype.name not in TYPES:
        return []
    rows, keys, batches = options.point.all((spec.q.shape[0], spec.k.shape[0], specs.volume(spec.batch)))
    block_k, width = (_covering(sizes.hi(features)) for features in heads)
    shapes = [(64, 64), (128, 64), (64, 128), (32, 64), (64, 32), (32, 32), (16, 16)]
    if dtype is F32 and not options.tf32:
        shapes = shapes[3:]
    elif batches * rows >= 256 * target.processors:
        shapes[:2] = shapes[1::-1]
    found = []
    for height, length in shapes:
        height, length = min(height, _covering(rows)), min(length, _covering(keys))
        if (height * (block_k + length) + 2 * length * (block_k + width)) * dtype.itemsize <= target.shared_bytes:
            found.append(Tiling(height, length, block_k, 8 if height * width > 128 * 64 else 4, 2))
    return list(dict.fromkeys(found))


def _stored(value: Scalar) -> Scalar:
    return value.args[0] if value.op == "cast" else value


def _begin(emitter: TritonEmitter, spec: GemmSpec | AttentionSpec, grid: tuple[Size, ...], target: Target) -> list[str]:
    """Define the batch, and give the block's position in the rest of the grid."""
    if target.overlaps:
        emitter.line("tl.extra.cuda.gdc_wait()")
        emitter.line("tl.extra.cuda.gdc_launch_dependents()")
    extents = (*map(specs.extent, spec.batch), *grid)
    block = sizes.index("block", sizes.product(extents))
    emitter.define(block, emitter.let("tl.program_id(0)"))
    position = list(map(emitter.size, sizes.unflatten(block, extents)))
    for variable, text in zip(spec.batch, position, strict=False):
        emitter.define(variable, text)
    return position[len(spec.batch) :]


def _rendered(
    label: str, emitter: TritonEmitter, spec: GemmSpec | AttentionSpec, blocks: Size, tiling: Tiling, target: Target
) -> Implementation:
    slots = [emitter.slots[index] for index in sorted(emitter.slots)]
    signature = [(repr(slot), "*" + TYPES[slot.dtype.name]) for slot in slots]
    signature += [(name, kind) for (kind, _), name in emitter.parameters.items()]
    signature += [("flag", "*i32")] * emitter.reports
    text = f"{_HEADER}def {NAME}({', '.join(name for name, _ in signature)}):\n" + "\n".join(emitter.lines) + "\n"
    source = Source("triton", label, text, (tuple(signature), tiling.warps, tiling.stages))
    arguments = kernel_arguments(slots, emitter.parameters) + [FaultFlag()] * emitter.reports
    arguments += [Integer(0), Integer(0)]  # Triton's own scratch pointers, which these kernels do not use.
    grid = blocks * specs.volume(spec.batch)
    launch = CudaKernel((grid,), 32 * tiling.warps, tuple(arguments), dependent_launch=target.overlaps)
    limits = (sizes.lt(count, 2**30) for count in (grid, specs.extent(spec.row), specs.extent(spec.column)))
    return Implementation(
        (PendingLaunch(launch, source),), (*library_gemm.nonempty(spec), *limits, *emitter.widths.guard)
    )


def _precision(options: KernelOptions) -> str:
    return f"input_precision={'tf32' if options.tf32 else 'ieee'!r}"


def gemm(spec: GemmSpec, tiling: Tiling, target: Target, options: KernelOptions) -> Implementation:
    emitter = TritonEmitter(options, spec.store.slot.dtype, spec.store.roots())
    grid = sizes.ceildiv(spec.rows, tiling.rows), sizes.ceildiv(spec.columns, tiling.columns)
    down, across = _begin(emitter, spec, grid, target)
    masks = [
        emitter.define_tile(spec.row, f"{down} * {tiling.rows}", tiling.rows, 0, spec.rows),
        emitter.define_tile(spec.column, f"{across} * {tiling.columns}", tiling.columns, 1, spec.columns),
    ]
    channels, total = spec.b.shape[1], F32 if spec.a.slot.dtype.is_float else I32
    extents = (*spec.taps, sizes.ceildiv(channels, tiling.block_k))
    step, shape = sizes.index("step", sizes.product(extents)), f"({tiling.rows}, {tiling.columns})"
    emitter.line(f"acc = tl.zeros({shape}, {type_name(total)})")
    keywords = f"out_dtype={type_name(total)}"
    if spec.a.slot.dtype is E4M3FN and sizes.hi(spec.k_extent) > MAX_FLOAT8_K:
        keywords += f", max_num_imprecise_acc={tiling.block_k}"
    with emitter.scope(f"for step in range({emitter.size(sizes.product(extents))}):"):
        emitter.define(step, "step")
        *taps, block = sizes.unflatten(step, extents)
        # Their extent is padded so that they stay variables, with masks, even where there is one channel.
        of_a, of_b = (sizes.index(name, channels + tiling.block_k) for name in ("of_a", "of_b"))
        for axis, variable in enumerate((of_b, of_a)):
            emitter.define_tile(variable, emitter.size(block * tiling.block_k), tiling.block_k, axis, channels)
        a = _tile(emitter, spec.patch(spec.row, of_a, tuple(taps)), of_a, channels, (tiling.rows, tiling.block_k))
        b = _tile(emitter, spec.b.load(spec.column, of_b, *taps), of_b, channels, (tiling.block_k, tiling.columns))
        emitter.line(f"acc = tl.dot({a}, {b}, acc, {_precision(options)}, {keywords})")
    emitter.store(spec.store.with_result(scalars.operand("acc", total)), shape, masks)
    return _rendered("gemm", emitter, spec, sizes.product(grid), tiling, target)


def _tile(emitter: TritonEmitter, value: Scalar, k: Size, extent: Size, shape: tuple[int, int]) -> str:
    """An operand, which is zero past the end of K even where its address does not depend on that."""
    load = _stored(value)
    if not sizes.free(k) <= load.free:
        load = scalars.load(load.detail.source, load.detail.indices, load.detail.mask * sizes.lt(k, extent))
    return emitter.element(load, str(shape))


def attention(spec: AttentionSpec, tiling: Tiling, target: Target, options: KernelOptions) -> Implementation:
    emitter = TritonEmitter(options, spec.store.slot.dtype, [spec.score, *spec.store.roots()])
    (rows, features), length, columns = spec.q.shape, spec.k.shape[0], spec.v.shape[1]
    height, keys, block_k, width = tiling.rows, tiling.columns, tiling.block_k, _covering(sizes.hi(columns))
    (down,) = _begin(emitter, spec, (sizes.ceildiv(rows, height),), target)
    masks = [
        emitter.define_tile(spec.row, f"{down} * {height}", height, 0, rows),
        emitter.define_tile(spec.column, "0", width, 1, columns),
    ]
    of_q, of_k = (sizes.index(name, features + block_k) for name in ("of_q", "of_k"))
    emitter.define_tile(of_q, "0", block_k, 1, features)
    emitter.define_tile(of_k, "0", block_k, 0, features)
    q = _tile(emitter, spec.q.load(spec.row, of_q), of_q, features, (height, block_k))
    emitter.line(f"peaks = tl.full(({height},), float('-inf'), tl.float32)")
    emitter.line(f"totals = tl.zeros(({height},), tl.float32)")
    emitter.line(f"acc = tl.zeros(({height}, {width}), tl.float32)")
    with emitter.scope(f"for start in range(0, {emitter.size(length)}, {keys}):"):
        of_v = sizes.index("of_v", length + keys)
        inside = emitter.define_tile(spec.key, "start", keys, 1, length)
        emitter.define_tile(of_v, "start", keys, 0, length)
        k = _tile(emitter, spec.k.load(spec.key, of_k), of_k, features, (block_k, keys))
        emitter.line(f"products = tl.dot({q}, {k}, {_precision(options)})")
        scores = emitter.value(spec.scored(scalars.operand("products", F32)).to(F32))
        emitter.line(f"scores = tl.where({inside}, {scores}, float('-inf'))" if inside else f"scores = {scores}")
        emitter.line("highest = tl.maximum(peaks, tl.max(scores, 1))")
        emitter.line("shift = tl.where(highest == float('-inf'), 0.0, highest)")
        emitter.line("decay = tl.exp(peaks - shift)")
        emitter.line("weights = tl.exp(scores - shift[:, None])")
        emitter.line("totals = totals * decay + tl.sum(weights, 1)")
        emitter.line("peaks = highest")
        v = _tile(emitter, spec.v.load(of_v, spec.column), of_v, length, (keys, width))
        emitter.line(f"acc = tl.dot(weights.to({v}.dtype), {v}, acc * decay[:, None], {_precision(options)})")
    emitter.line("acc = acc * (1 / totals)[:, None]")
    if spec.zero_nans:
        emitter.line("acc = tl.where(totals[:, None] > 0, acc, 0.0)")
    emitter.store(spec.store.with_result(scalars.operand("acc", F32)), f"({height}, {width})", masks)
    return _rendered("attention", emitter, spec, sizes.ceildiv(rows, height), tiling, target)


def _count(request: Request) -> int:
    return request.count(AS_RUNNER_UP) if request.is_won() else max(request.count(AS_FAVOURITE) // 2, 2)


@TRITON.offers(GemmSpec)
def _gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    found = [] if is_depthwise(spec, request) else gemm_tilings(spec, request.target, request.options)
    return TRITON.candidates(gemm, spec, found[: _count(request)], request)


@TRITON.offers(AttentionSpec)
def _attentions(spec: AttentionSpec, request: Request) -> Iterator[Candidate]:
    target, options = request.target, request.options
    for tiling in attention_tilings(spec, target, options)[: _count(request)]:
        yield Candidate("triton", f"attention {tiling}", partial(attention, spec, tiling, target, options))
