"""GEMMs of few rows, which stream their weights at the memory's bandwidth. See streaming_gemm.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tactica.backends import library_gemm
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.families import Request
from tactica.backends.cuda.target import Target
from tactica.backends.specs import GemmSpec, NormedGemmSpec, PackedGemmSpec, Slot
from tactica.backends.tactics import Candidate, Implementation, KernelOptions
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, F16
from tactica.ir.packed_weights import SEGMENT_BYTES, TILE_COLUMNS, PackedWeights

from . import kernels

_WARPS = 8
_ROWS, _PACKED_ROWS = (1, 2, 4, 8, 16), (1, 2, 4, 8, 16, 32)
"""A kernel is made for one of these counts. Packed weights have no good alternative for longer."""
_SPARE_ROWS = (1, 4, 16, 32)
"""The counts that get a kernel though the tuner did not visit them."""
_TILINGS = (1, 2, 3, 5, 8, 12)
"""How many are tried, by effort."""
_MAX_PANEL_BYTES = 64 << 10
_RESERVED_BYTES = 1 << 10


@dataclass(frozen=True)
class _Tiling:
    rows: int
    split_k: int
    stages: int
    panel_segments: int
    blocks: int

    def __str__(self) -> str:
        return f"stream {self.rows} split{self.split_k} s{self.stages} p{self.panel_segments} g{self.blocks}"


@dataclass(frozen=True)
class _Problem:
    gemm: GemmSpec
    packed: PackedWeights[Slot] | None

    @property
    def bits(self) -> int:
        return self.packed.packing.bits if self.packed else 16

    @property
    def segment(self) -> int:
        return SEGMENT_BYTES * 8 // self.bits

    @property
    def stage_bytes(self) -> int:
        """The bytes of one step of all the warps."""
        packed, each = self.packed, SEGMENT_BYTES
        for slot in (packed.scales, packed.zeros) if packed else ():
            each += slot.dtype.itemsize * self.segment // packed.packing.block if slot and packed else 0
        return _WARPS * TILE_COLUMNS * each

    def positions(self, split_k: int) -> int:
        return math.ceil(sizes.hi(self.gemm.columns) / (TILE_COLUMNS * _WARPS // split_k))

    def shared_bytes(self, tiling: _Tiling) -> int:
        panel, statistics, partials = tiling.panel_segments * self.segment * 2 + 16, 16, _WARPS * 80
        return tiling.stages * self.stage_bytes + tiling.rows * (panel + statistics + partials)


def _applies(problem: _Problem, request: Request) -> bool:
    gemm, dtype = problem.gemm, problem.gemm.a.slot.dtype
    if gemm.batch or gemm.space or not (problem.packed or gemm.b.slot.fixed):
        return False
    if not all(isinstance(extent, int) and 0 < extent < 2**26 for extent in gemm.b.shape):
        return False
    is_typed = dtype is gemm.b.slot.dtype and (dtype is F16 or (dtype is BF16 and request.target.capability >= 80))
    return is_typed and all(request.options.point.all(kernels.alignment(gemm)))


def _tilings(problem: _Problem, rows: int, target: Target) -> list[_Tiling]:
    """The most promising first."""
    segments, costs = math.ceil(sizes.hi(problem.gemm.k_extent) / problem.segment), dict[_Tiling, float]()
    # Half of an SM leaves room for the next kernel to start on its weights.
    half, whole = target.shared_bytes // 2 - _RESERVED_BYTES, target.shared_bytes
    shares = [(half, 1, 1.0), (half * 2 // 3, 1, 1.1), (half // 2, 2, 1.15), (whole, 1, 1.3)]
    for room, each, handicap in shares if target.overlaps else [(half, 2, 1.0), (whole, 1, 1.05), (half // 2, 4, 1.1)]:
        for split_k in (n for n in (8, 4, 2, 1) if n < 2 * segments):
            positions, steps = problem.positions(split_k), math.ceil(segments / split_k)
            rounds = math.ceil(positions / (each * target.processors))
            fitting = min(_MAX_PANEL_BYTES, room * 0.6) // (rows * problem.segment * 2)
            panel = segments if fitting >= segments else int(fitting) // split_k * split_k
            bare = _Tiling(rows, split_k, 0, panel, math.ceil(positions / rounds))
            most = 8 if target.capability >= 80 else 1
            stages = min((room - problem.shared_bytes(bare)) // problem.stage_bytes, rounds * steps, most)
            if panel and stages >= min(2, rounds * steps, most):
                copies = 1 if panel == segments else rounds * math.ceil(segments / panel)
                together = math.ceil(bare.blocks / target.processors)
                waits = (rounds * steps / stages + 2 * copies) / 2
                cost = (together * rounds * (steps + 0.5 * (split_k > 1)) + waits) * handicap
                costs.setdefault(replace(bare, stages=stages), cost)
    return sorted(costs, key=costs.__getitem__)


def _render(problem: _Problem, tiling: _Tiling, target: Target, options: KernelOptions) -> Implementation:
    gemm, packed, dtype = problem.gemm, problem.packed, problem.gemm.a.slot.dtype
    emitter, (columns, k_extent) = CudaEmitter(options, gemm.store.slot.dtype), map(sizes.hi, gemm.b.shape)
    width = TILE_COLUMNS * _WARPS // tiling.split_k
    kernels.write_origin(
        emitter, gemm, "a", (gemm.rows, k_extent // 8), (tiling.rows, 1), lambda row, chunk: gemm.a.load(row, 8 * chunk)
    )
    slot, pitch, offset = gemm.b.slot, gemm.b.strides[0], gemm.b.offset
    if packed:
        slot, pitch, offset = packed.words, packed.packing.words_shape[1], 0
    each, chunks = 16 // slot.dtype.itemsize, math.ceil(k_extent * problem.bits / 128)
    kernels.write_origin(
        emitter, gemm, "b", (columns, chunks), (TILE_COLUMNS, 8),
        lambda column, chunk: slot.load(offset + column * pitch + chunk * each),
    )  # fmt: skip
    parts.write_epilogue(emitter, gemm, 2, (tiling.rows, width))
    constants = kernels.instruction(dtype, target) | {name.upper(): value for name, value in vars(tiling).items()}
    del constants["BLOCKS"]
    for name in ("scales", "zeros", "gains"):
        found = packed and getattr(packed, name)
        constants |= {name.upper(): emitter.buffer(found) if found else "0", f"HAS_{name.upper()}": bool(found)}
    constants |= {
        "WARPS": _WARPS,
        "COLUMNS": columns,
        "K_EXTENT": k_extent,
        "POSITIONS": problem.positions(tiling.split_k),
        "IS_FLOAT16": dtype is F16,
        "BITS": problem.bits,
        "BLOCK": packed.packing.block if packed else problem.segment,
        "ZERO": packed.zero if packed else 0,
        "Scale": "u16" if packed and packed.scales.dtype is F16 else "float",
        "HAS_STATISTICS": isinstance(gemm, NormedGemmSpec),
        "IS_CENTRED": parts.is_centred(gemm),
    }
    guard = (*library_gemm.nonempty(gemm), *kernels.alignment(gemm), sizes.le(gemm.rows, tiling.rows))
    launch = tiling.blocks, 32 * _WARPS, problem.shared_bytes(tiling)
    return kernels.rendered("streaming_gemm", emitter, constants, launch, guard, target)


@kernels.MMA.offers(GemmSpec, NormedGemmSpec, PackedGemmSpec, order=-5)
def _gemms(spec: GemmSpec | PackedGemmSpec, request: Request) -> Iterator[Candidate]:
    problem = _Problem(spec.gemm, spec.weights) if isinstance(spec, PackedGemmSpec) else _Problem(spec, None)
    if not _applies(problem, request):
        return
    rows, target, options = problem.gemm.rows, request.target, request.options
    counts = [n for n in (_PACKED_ROWS if problem.packed else _ROWS) if n >= sizes.lo(rows)]
    own = next((n for n in counts if n >= options.point(rows)), 0)
    if not own and not problem.packed:
        return
    served = 0
    for count in counts:
        if count == own or (count in _SPARE_ROWS and count > own and served < sizes.hi(rows)):
            for tiling in _tilings(problem, count, target)[: request.count(_TILINGS) if count == own else 1]:
                render, served = partial(_render, problem, tiling, target, options), count
                most = count if count < sizes.hi(rows) else None
                yield Candidate("mma", str(tiling), render, most_rows=most, is_untimed=not own)
