"""Attention on Hopper, with no stored scores: fills in attention.cuh."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tactica.backends import library_gemm, specs
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.target import MAX_HEAD, Target
from tactica.backends.specs import AttentionSpec
from tactica.backends.tactics import Implementation, KernelOptions, PendingLaunch
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BF16, F16
from tactica.plan.launches import CudaKernel

from . import machine, tma
from .tma import TensorMap

_WORKING_REGISTERS = 24


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    keys: int
    stages: int
    blocks_per_sm: int

    def __str__(self) -> str:
        return f"attention {64 * self.warpgroups}x{self.keys} s{self.stages} r{self.blocks_per_sm}"


def _atoms(features: int) -> tuple[int, int]:
    """The bytes of each piece of a row in shared memory, and their number."""
    nbytes = 64 if features <= 32 or 64 < features <= 96 else 128
    return nbytes, -(-2 * features // nbytes)


def _maps(spec: AttentionSpec) -> list[TensorMap]:
    return [found for operand in (spec.q, spec.k, spec.v) if (found := tma.of_matrix(operand))]


def _shared_bytes(spec: AttentionSpec, tiling: Tiling) -> int:
    depth, width = (math.prod(_atoms(sizes.hi(operand.shape[1]))) for operand in (spec.q, spec.v))
    return 64 * tiling.warpgroups * depth + tiling.stages * tiling.keys * (depth + width)


def tilings(spec: AttentionSpec, target: Target, options: KernelOptions) -> list[Tiling]:
    """The most promising first. None where these kernels do not apply."""
    found, point = _maps(spec), options.point
    heads = spec.q.shape[1], spec.v.shape[1]
    if (
        len(found) < 3
        or spec.q.slot.dtype not in (F16, BF16)
        or not all(point.all([c for m in found for c in m.guard]))
    ):
        return []
    if not all(isinstance(features, int) and features <= MAX_HEAD and features % 8 == 0 for features in heads):
        return []
    rows, length, batches = point.all((spec.q.shape[0], spec.k.shape[0], specs.volume(spec.batch)))
    by_key = [load for load in scalars.loads(spec.score) if sizes.free(spec.key) & load.free]
    per_key = 0.5 + sum(0.5 if sizes.free(spec.row) & load.free else 0.25 for load in by_key)
    costs = {}
    for most in (64, 128, 256):
        trips = max(math.ceil(length / most), 1)
        keys = max(math.ceil(length / trips / 16), 1) * 16
        registers = _WORKING_REGISTERS + math.prod(_atoms(sizes.hi(heads[1]))) // 4 + keys * max(per_key, 0.625)
        for groups in (1, 2) if rows > 64 else (1,):
            blocks = batches * math.ceil(rows / (64 * groups))
            for blocks_per_sm in range(5, 0, -1):
                tiling = Tiling(groups, keys, min(trips, 3 if keys <= 64 and trips > 4 else 2), blocks_per_sm)
                fits = registers <= machine.register_budget(4 * groups * blocks_per_sm)
                if fits and _shared_bytes(spec, tiling) <= machine.shared_budget(blocks_per_sm):
                    waves = math.ceil(blocks / target.processors)
                    alone = trips * (keys + 48) + 128
                    costs[tiling] = max(waves * groups * trips * keys / 2, math.ceil(waves / blocks_per_sm) * alone)
                    break
    return sorted(costs, key=costs.__getitem__)


def render(spec: AttentionSpec, tiling: Tiling, options: KernelOptions) -> Implementation:
    emitter, found, dtype = CudaEmitter(options, spec.store.slot.dtype), _maps(spec), spec.q.slot.dtype
    flat, unbatched = specs.flat_batch(spec.batch)
    depth, tile_rows = sizes.hi(spec.q.shape[1]), 64 * tiling.warpgroups
    (depth_bytes, depth_atoms), (width_bytes, width_atoms) = _atoms(depth), _atoms(sizes.hi(spec.v.shape[1]))
    width = width_atoms * width_bytes // 2
    tiles = parts.write_locate(emitter, spec, tile_rows, width)
    for name, described in zip("qkv", found, strict=True):
        head = f"void copy_{name}({machine.COPY_HEAD}, int batch, int row, int feature"
        with parts.function(emitter, head, {"batch": flat}):
            emitter.line(tma.copy(["feature", "row", *map(emitter.size, unbatched.sizes(described.outer))]))
    constants = parts.write_softmax(emitter, spec, tile_rows, tiling.keys, width) | {
        "WARPGROUPS": tiling.warpgroups,
        "STAGES": tiling.stages,
        "BLOCKS_PER_SM": tiling.blocks_per_sm,
        "DEPTH_BYTES": depth_bytes,
        "DEPTH_ATOMS": depth_atoms,
        "DEPTH_STEPS": -(-depth // 16),
        "WIDTH_BYTES": width_bytes,
        "WIDTH_ATOMS": width_atoms,
    }
    functions = [
        machine.wgmma_from_shared(tiling.keys, dtype, dtype),
        machine.wgmma_from_registers(width_bytes // 2, dtype),
    ]
    source, arguments = parts.source(
        "attention", emitter, constants, ["hopper/common"], ["softmax", "hopper/attention"], functions
    )
    boxes = zip(found, (tile_rows, tiling.keys, tiling.keys), (depth_bytes, depth_bytes, width_bytes), strict=True)
    launch = CudaKernel(
        grid=(tiles,),
        threads=128 * tiling.warpgroups,
        shared=_shared_bytes(spec, tiling) + machine.BARRIER_BYTES,
        dependent_launch=True,
        arguments=(*(one.argument((nbytes // 2, rows), nbytes) for one, rows, nbytes in boxes), *arguments),
    )
    limits = (sizes.lt(count, 2**30) for count in (tiles, spec.q.shape[0], spec.k.shape[0]))
    guard = (
        *library_gemm.nonempty(spec),
        *(condition for one in found for condition in one.guard),
        *limits,
        *emitter.guard,
    )
    return Implementation((PendingLaunch(launch, source),), guard)
