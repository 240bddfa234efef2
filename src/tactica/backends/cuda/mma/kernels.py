"""The `mma` family, with its GEMMs, convolutions and attention: fills in this folder's templates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tactica.backends import library_gemm, specs
from tactica.backends.c_emitter import by_varying_factor
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.families import AS_FAVOURITE, AS_RUNNER_UP, Family, Request
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.cuda.target import MAX_HEAD, Target
from tactica.backends.specs import AttentionSpec, GemmSpec, NormedGemmSpec
from tactica.backends.tactics import Candidate, Implementation, KernelOptions, PendingLaunch
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BF16, E4M3FN, F16, F32, I8, DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import CudaKernel

MMA = Family("mma", 20, lambda target: target.capability >= 75, tensor_cores=True)
_CHUNK_BYTES = 16
_WHOLE_ROW = 64
# The warps down and across a block, and the rows and columns of each.
_SHAPES = (
    (2, 4, 64, 64), (4, 2, 64, 64), (2, 2, 64, 64), (2, 2, 64, 32), (2, 2, 32, 64), (4, 1, 64, 64), (4, 1, 64, 32),
    (4, 1, 32, 48), (4, 1, 32, 32), (2, 2, 32, 32), (4, 1, 16, 32), (4, 1, 32, 16), (2, 2, 16, 32), (2, 2, 16, 16),
    (1, 4, 16, 16),
)  # fmt: skip
# For attention: the warps across queries, the most keys that a warp takes at a time, and the warps across keys.
_FEW_QUERIES = (1, 64, 4), (2, 64, 2), (2, 128, 1), (2, 64, 4), (4, 128, 1), (4, 64, 1)
_MANY_QUERIES = (4, 64, 1), (8, 64, 1), (4, 128, 1), (4, 32, 1)
_WIDE_HEADS = (4, 32, 1), (2, 32, 1)


@dataclass(frozen=True)
class Tiling:
    """See gemm.cuh."""

    down: int
    across: int
    warp_rows: int
    warp_columns: int
    chunks: int
    stages: int

    @property
    def rows(self) -> int:
        return self.down * self.warp_rows

    @property
    def columns(self) -> int:
        return self.across * self.warp_columns

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * self.chunks * _CHUNK_BYTES

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} w{self.down}x{self.across} k{self.chunks} s{self.stages}"


def operand_types(target: Target, options: KernelOptions) -> list[DType]:
    newer = [BF16, *[F32] * options.tf32] if target.capability >= 80 else []
    return [F16, I8, *newer, *[E4M3FN] * target.has_fp8] if target.capability >= 75 else []


def instruction(dtype: DType, target: Target) -> dict[str, object]:
    kind, total = parts.PTX_TYPES[dtype.name], "f32" if dtype.is_float else "s32"
    shape = f"m16n8k{32 // dtype.itemsize}" if target.capability >= 80 else "m16n8k8" if dtype.is_float else "m8n8k16"
    return {
        "INSTRUCTION": f'"{shape}.row.col.{total}.{kind}.{kind}.{total}"',
        "IS_FLOAT": dtype.is_float,
        "Accumulator": "float" if dtype.is_float else "int",
        "ACCUMULATOR": '"+f"' if dtype.is_float else '"+r"',
    }


def alignment(spec: GemmSpec | AttentionSpec) -> Shape:
    """The conditions under which its operands can be read in chunks along their second axes."""
    conditions: list[Size] = []
    for operand in spec.operands:
        each, (groups, constant) = _CHUNK_BYTES // operand.slot.dtype.itemsize, by_varying_factor(operand.offset)
        steps = (constant, *groups.values(), operand.shape[1], operand.strides[0], *operand.strides[2:])
        conditions += sizes.eq(operand.strides[1], 1), *(sizes.eq(step % each, 0) for step in steps)
    return tuple(conditions)


def write_origin(
    emitter: CudaEmitter, spec: GemmSpec | AttentionSpec, name: str, extents: tuple[Size, Size],
    tile: tuple[int, int], element: Callable[[Size, Size], Scalar],
) -> None:  # fmt: skip
    """A function that finds a chunk, given the first element of each by row and chunk. Past the ends it gives zeros."""
    flat, unbatched = specs.flat_batch(spec.batch)
    row, chunk = sizes.index("row", extents[0]), sizes.index("chunk", extents[1])
    ((slot, (address,), mask),) = (load.detail for load in scalars.loads(unbatched.scalar(element(row, chunk))))
    with parts.function(emitter, f"Origin origin_{name}(int batch, int row, int chunk", {"batch": flat}):
        tests = []
        for text, variable, extent, span in zip(("row", "chunk"), (row, chunk), extents, tile, strict=True):
            ragged = not sizes.divisible(extent, span)
            emitter.define(variable, parts.clamped(emitter, text, extent, ragged))
            tests += [f"{text} < {emitter.size(extent)}"] * ragged
        inside = emitter.let("bool", " && ".join([emitter.size(mask), *tests]))
        emitter.line(f"return {{{emitter.buffer(slot)} + ({inside} ? {emitter.size(address)} : 0), {inside}}};")


def _lanes(spec: GemmSpec, warp_columns: int) -> int:
    widest = (_CHUNK_BYTES << spec.is_paired) // spec.store.slot.dtype.itemsize
    fitting = (
        n for n in (16, 8, 4) if n <= widest and warp_columns % (4 * n) == 0 and sizes.divisible(spec.columns, n)
    )
    return next(fitting, 2)


def gemm_tilings(spec: GemmSpec, target: Target, options: KernelOptions) -> list[Tiling]:
    """The most promising first. None where the template does not apply."""
    dtype, point = spec.a.slot.dtype, options.point
    if dtype not in operand_types(target, options) or spec.b.slot.dtype is not dtype:
        return []
    if not all(point.all(alignment(spec))):
        return []
    rows, columns, k_extent, batches = point.all((spec.rows, spec.columns, spec.k_extent, specs.volume(spec.batch)))
    length, costs = k_extent * dtype.itemsize / _CHUNK_BYTES, dict[Tiling, float]()
    for shape in _SHAPES:
        height, width = shape[0] * shape[2], shape[1] * shape[3]
        waves = math.ceil(batches * math.ceil(rows / height) * math.ceil(columns / width) / target.processors)
        # A block that is alone on its SM hides the memory's latency only by copying much at once.
        k_chunks = (16, 8) if waves == 1 and height + width <= 128 else (4, 8)
        # Nor has it another block to fill the gap at a barrier, so it takes long steps if it has room for three.
        if shape[0] * shape[1] > 4 and Tiling(*shape, 8, 3).shared_bytes <= target.shared_bytes:
            k_chunks = (8, 4)
        for rank, chunks in enumerate(k_chunks):
            chunks = min(chunks, next((n for n in (2, 4, 8) if n >= length), chunks))
            room = target.shared_bytes // (1 if waves == 1 or shape[0] * shape[1] > 4 else 2)
            steps = math.ceil(length / chunks)
            stages = min(room // Tiling(*shape, chunks, 1).shared_bytes, 4 if target.capability >= 80 else 2, steps + 1)
            if stages >= 2 and (target.capability >= 80 or (height + width) * chunks <= 256 * shape[0] * shape[1]):
                work = height * width * (1 + 12 / shape[2] + 12 / shape[3]) + 48 * (height + width)
                costs.setdefault(Tiling(*shape, chunks, stages), waves * steps * chunks * work * (1 + 0.15 * rank))
    return sorted(costs, key=costs.__getitem__)


def rendered(
    name: str, emitter: CudaEmitter, constants: dict[str, object], launch: tuple[Size, int, int], guard: Shape,
    target: Target, helpers: Sequence[str] = (), between: Sequence[str] = (),
) -> Implementation:  # fmt: skip
    between = ["softmax", "mma/attention_tiles"] if name.endswith("attention") else between
    source, arguments = parts.source(name, emitter, constants, ["mma/common", *helpers], [*between, f"mma/{name}"])
    grid, threads, shared = launch
    kernel = CudaKernel((grid,), threads, tuple(arguments), shared, dependent_launch=target.overlaps)
    return Implementation((PendingLaunch(kernel, source),), (*guard, sizes.lt(grid, 2**30), *emitter.guard))


def _bands(
    emitter: CudaEmitter, spec: GemmSpec, tiling: Tiling, target: Target, options: KernelOptions
) -> dict[str, object]:
    """The constants that make the tiles of a wave a square, where rows of tiles would be far wider than that."""
    counts = sizes.ceildiv(spec.rows, tiling.rows), sizes.ceildiv(spec.columns, tiling.columns)
    (down, across), band = options.point.all(counts), round(math.sqrt(target.processors * tiling.rows / tiling.columns))
    if down * across <= target.processors or across < 1.5 * band:
        return {"BAND": 1, "ROW_TILES": 1, "COLUMN_TILES": 1}
    return {"BAND": band, "ROW_TILES": emitter.size(counts[0]), "COLUMN_TILES": emitter.size(counts[1])}


def gemm(spec: GemmSpec, tiling: Tiling, target: Target, options: KernelOptions) -> Implementation:
    emitter, dtype = CudaEmitter.of(spec, options), spec.a.slot.dtype
    each = _CHUNK_BYTES // dtype.itemsize
    extents = (*spec.taps, sizes.ceildiv(spec.b.shape[1], each))
    chunks = sizes.product(extents)
    tiles = parts.write_locate(emitter, spec, tiling.rows, tiling.columns)

    def of_a(row: Size, chunk: Size) -> Scalar:
        *taps, run = sizes.unflatten(chunk, extents)
        return spec.patch(row, run * each, tuple(taps))

    def of_b(column: Size, chunk: Size) -> Scalar:
        *taps, run = sizes.unflatten(chunk, extents)
        return spec.b.load(column, run * each, *taps)

    write_origin(emitter, spec, "a", (spec.rows, chunks), (tiling.rows, tiling.chunks), of_a)
    write_origin(emitter, spec, "b", (spec.columns, chunks), (tiling.columns, tiling.chunks), of_b)
    lanes = _lanes(spec, tiling.warp_columns)
    second = parts.fused_second(spec, lanes)
    parts.write_epilogue(emitter, spec, lanes, (tiling.rows, tiling.columns), watches_by_tile=True, second=second)
    constants, finding_statistics = parts.write_statistics(emitter, spec, tiling.rows)
    constants |= instruction(dtype, target) | {name.upper(): value for name, value in vars(tiling).items()}
    constants |= {"LANES": lanes, "STEPS": f"(i32){emitter.size(sizes.ceildiv(chunks, tiling.chunks))}"}
    constants |= {"IS_TF32": dtype is F32, "EARLY_WEIGHTS": spec.b.slot.fixed and target.overlaps}
    constants |= _bands(emitter, spec, tiling, target, options)
    limits = (sizes.lt(count, 2**30) for count in (spec.rows, spec.columns, chunks))
    guard = (*library_gemm.nonempty(spec), *alignment(spec), *limits)
    launch = tiles, 32 * tiling.down * tiling.across, tiling.shared_bytes
    made = rendered("gemm", emitter, constants, launch, guard, target, between=finding_statistics)
    return replace(made, has_second_output=bool(second))


@dataclass(frozen=True)
class AttentionTiling:
    warps: int
    keys: int
    split_kv: int = 1

    def __str__(self) -> str:
        return f"attention {16 * self.warps}x{self.keys}" + f" split-kv{self.split_kv}" * (self.split_kv > 1)


def head_chunks(spec: AttentionSpec) -> tuple[int, int]:
    """The 16-byte chunks of a row of Q or K, and of one of V, in shared memory."""
    return -(-sizes.hi(spec.q.shape[1]) // 16) * 2, -(-sizes.hi(spec.v.shape[1]) // 32) * 4


def _attention_bytes(spec: AttentionSpec, tiling: AttentionTiling) -> int:
    head_dim, width = head_chunks(spec)
    operands = 16 * tiling.warps * head_dim + tiling.split_kv * tiling.keys * (head_dim + width)
    return max(operands, (tiling.split_kv - 1) * tiling.warps * 32 * (width + 1)) * _CHUNK_BYTES


def attention_tilings(spec: AttentionSpec, target: Target, options: KernelOptions) -> list[AttentionTiling]:
    dtype, heads = spec.q.slot.dtype, (spec.q.shape[1], spec.v.shape[1])
    if dtype not in (F16, BF16) or dtype not in operand_types(target, options):
        return []
    if not all(isinstance(n, int) and n <= MAX_HEAD for n in heads) or not all(options.point.all(alignment(spec))):
        return []
    rows, length, batches = options.point.all((spec.q.shape[0], spec.k.shape[0], specs.volume(spec.batch)))
    few = batches * rows < 64 * target.processors
    shapes = _FEW_QUERIES if few else _MANY_QUERIES
    found = []
    for warps, most, splits in shapes if sizes.hi(heads[1]) <= 128 else _WIDE_HEADS:
        shares = max(math.ceil(length / most / splits), 1) * splits
        if splits == 1 or length > most:
            found.append(AttentionTiling(warps, max(math.ceil(length / shares / 16), 1) * 16, splits))
    return [tiling for tiling in dict.fromkeys(found) if _attention_bytes(spec, tiling) <= target.shared_bytes]


def write_attention_origins(
    emitter: CudaEmitter, spec: AttentionSpec, rows: int, keys: int, query: Callable[[Size, Size], Scalar]
) -> None:
    """For tiles of so many rows and keys. `query` gives the element of Q at a row and a feature."""
    head_dim, width = head_chunks(spec)
    tiles, elements = ((rows, head_dim), (keys, head_dim), (keys, width)), (query, spec.k.load, spec.v.load)
    for name, operand, tile, element in zip("qkv", spec.operands, tiles, elements, strict=True):
        extents = operand.shape[0], operand.shape[1] // 8
        write_origin(emitter, spec, name, extents, tile, lambda row, chunk: element(row, chunk * 8))  # noqa: B023


def attention(spec: AttentionSpec, tiling: AttentionTiling, target: Target, options: KernelOptions) -> Implementation:
    emitter, (head_dim, width) = CudaEmitter.of(spec, options), head_chunks(spec)
    rows = 16 * tiling.warps
    tiles = parts.write_locate(emitter, spec, rows, 8 * width)
    write_attention_origins(emitter, spec, rows, tiling.keys * tiling.split_kv, spec.q.load)
    constants = instruction(spec.q.slot.dtype, target)
    constants |= parts.write_softmax(emitter, spec, rows, tiling.keys, 8 * width)
    constants |= {"WARPS": tiling.warps, "SPLIT_KV": tiling.split_kv, "HEAD_CHUNKS": head_dim, "WIDTH_CHUNKS": width}
    limits = (sizes.lt(operand.shape[0], 2**30) for operand in (spec.q, spec.k))
    guard = (*library_gemm.nonempty(spec), *alignment(spec), *limits)
    launch = tiles, 32 * tiling.warps * tiling.split_kv, _attention_bytes(spec, tiling)
    return rendered("attention", emitter, constants, launch, guard, target)


@MMA.offers(GemmSpec, NormedGemmSpec)
def _gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    target, options, count = request.target, request.options, request.count(AS_FAVOURITE)
    if isinstance(spec, NormedGemmSpec) and not spec.moments:
        return []
    if spec.space and request.has("mma"):  # The direct convolution suits it.
        count = request.count(AS_RUNNER_UP)
    elif request.has("hopper"):  # TMA moves a row at a time, so plain loads can win only where rows are short.
        count = request.count(AS_RUNNER_UP) + 2 if options.point(spec.b.shape[1]) % _WHOLE_ROW else 0
    found = [] if is_depthwise(spec, request) else gemm_tilings(spec, target, options)
    return MMA.candidates(gemm, spec, found[:count], request)


@MMA.offers(AttentionSpec)
def _attentions(spec: AttentionSpec, request: Request) -> list[Candidate]:
    count = 0 if request.has("hopper") else request.count(AS_FAVOURITE)
    found = attention_tilings(spec, request.target, request.options)
    return MMA.candidates(attention, spec, found[:count], request)
