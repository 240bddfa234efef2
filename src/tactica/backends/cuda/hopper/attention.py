"""Flash attention on Hopper: fills in attention.cuh or pipelined_attention.cuh."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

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
_FEW_KEYS = 256
_REGISTERS = {1: (248, 248), 2: (40, 232), 3: (32, 160)}
"""The registers of the pipelined kernel's producer and consumers, by the number of consumer warpgroups."""


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    keys: int
    stages: int
    blocks_per_sm: int = 1
    pipelined: bool = False
    ping_pong: bool = False

    def __str__(self) -> str:
        kind = " pipelined" + " ping-pong" * self.ping_pong if self.pipelined else f" r{self.blocks_per_sm}"
        return f"attention {64 * self.warpgroups}x{self.keys} s{self.stages}{kind}"


def _atoms(features: int) -> tuple[int, int]:
    """The bytes of each piece of a row in shared memory, and their number."""
    nbytes = 64 if features <= 32 or 64 < features <= 96 else 128
    return nbytes, -(-2 * features // nbytes)


def _maps(spec: AttentionSpec) -> list[TensorMap]:
    return [found for operand in spec.operands if (found := tma.of_matrix(operand))]


def _shared_bytes(spec: AttentionSpec, tiling: Tiling) -> int:
    head_dim, width = (math.prod(_atoms(sizes.hi(operand.shape[1]))) for operand in (spec.q, spec.v))
    return 64 * tiling.warpgroups * head_dim + tiling.stages * tiling.keys * (head_dim + width)


def _applies(spec: AttentionSpec, options: KernelOptions) -> bool:
    found, heads = _maps(spec), (spec.q.shape[1], spec.v.shape[1])
    if len(found) < 3 or spec.q.slot.dtype not in (F16, BF16):
        return False
    fits = all(isinstance(features, int) and features <= MAX_HEAD and features % 8 == 0 for features in heads)
    return fits and all(options.point.all([condition for one in found for condition in one.guard]))


def tilings(spec: AttentionSpec, target: Target, options: KernelOptions) -> list[Tiling]:
    """The most promising first. None where these kernels do not apply."""
    if not _applies(spec, options):
        return []
    rows, length, batches = options.point.all((spec.q.shape[0], spec.k.shape[0], specs.volume(spec.batch)))
    by_key = [load for load in scalars.loads(spec.score) if sizes.free(spec.key) & load.free and not spec.scale]
    shares = (0.5 if sizes.free(spec.row) & load.free else 0.25 for load in by_key)
    bias = sum(share / (1 + (load.detail.source.dtype.bits == 16)) for share, load in zip(shares, by_key, strict=True))
    held = _WORKING_REGISTERS + math.prod(_atoms(sizes.hi(spec.v.shape[1]))) // 4
    costs = {}

    def evenly(most: int) -> tuple[int, int]:
        """The trips over the keys, and the keys of each."""
        trips = max(math.ceil(length / most), 1)
        return trips, max(math.ceil(length / trips / 16), 1) * 16

    def waves(groups: int, is_persistent: bool = False) -> int:
        """Under a causal mask, a persistent block's long and short tile count as one."""
        run = 2 if is_persistent and spec.is_causal else 1
        return math.ceil(batches * math.ceil(rows / (64 * groups)) / run / target.processors)

    for (trips, keys), groups in itertools.product(map(evenly, (64, 128, 256)), (1, 2) if rows > 64 else (1,)):
        for count in range(5, 0, -1):
            tiling = Tiling(groups, keys, min(trips, 3 if keys <= 64 and trips > 4 else 2), count)
            fits = held + keys * max(0.5 + bias, 0.625) <= machine.register_budget(4 * groups * count)
            if fits and _shared_bytes(spec, tiling) <= machine.shared_budget(count):
                alone = trips * (keys + 48) + 128
                costs[tiling] = max(waves(groups) * groups * trips * keys / 2, math.ceil(waves(groups) / count) * alone)
                break
    for groups in (2, 3, 1) if length > _FEW_KEYS else ():
        # Under a mask, wider tiles would mostly add keys that are masked.
        widths = (128, 96, 64) if spec.key_ranges else (192, 176, 128, 96, 64)
        fitting: dict[int, tuple[int, Tiling]] = {}
        for (trips, keys), stages in itertools.product(map(evenly, widths), (3, 2)):
            tiling = Tiling(groups, keys, stages, pipelined=True)
            fits = held + keys * (0.75 + bias) < _REGISTERS[groups][1]
            if fits and _shared_bytes(spec, tiling) <= machine.shared_budget(1):
                fitting.setdefault(keys, (trips, tiling))
        for trips, tiling in list(fitting.values())[: 2 if groups > 1 else 1]:
            cost = waves(groups, is_persistent=True) * (trips * (tiling.keys + 16) * max(0.36 * groups, 0.6) + 128)
            costs[tiling] = cost * 1.03
            if groups > 1:
                costs[replace(tiling, ping_pong=True)] = cost
    return sorted(costs, key=costs.__getitem__)


def render(spec: AttentionSpec, tiling: Tiling, target: Target, options: KernelOptions) -> Implementation:
    emitter, found, dtype = CudaEmitter.of(spec, options), _maps(spec), spec.q.slot.dtype
    flat, unbatched = specs.flat_batch(spec.batch)
    head_dim, tile_rows = sizes.hi(spec.q.shape[1]), 64 * tiling.warpgroups
    (head_bytes, head_atoms), (width_bytes, width_atoms) = _atoms(head_dim), _atoms(sizes.hi(spec.v.shape[1]))
    width = width_atoms * width_bytes // 2
    count = options.point(specs.volume(spec.batch) * sizes.ceildiv(spec.q.shape[0], tile_rows))
    run = 2 if tiling.pipelined and spec.is_causal and count > target.processors else 1
    tiles = parts.write_locate(emitter, spec, tile_rows, width, alternating=run > 1)
    for name, described in zip("qkv", found, strict=True):
        head = f"void copy_{name}({machine.COPY_HEAD}, int batch, int row, int feature"
        with parts.function(emitter, head, {"batch": flat}):
            emitter.line(tma.copy(["feature", "row", *map(emitter.size, unbatched.sizes(described.outer))]))
    constants = parts.write_softmax(emitter, spec, tile_rows, tiling.keys, width) | {
        "WARPGROUPS": tiling.warpgroups,
        "STAGES": tiling.stages,
        "BLOCKS_PER_SM": tiling.blocks_per_sm,
        "HEAD_BYTES": head_bytes,
        "HEAD_ATOMS": head_atoms,
        "HEAD_STEPS": -(-head_dim // 16),
        "WIDTH_BYTES": width_bytes,
        "WIDTH_ATOMS": width_atoms,
    }
    if tiling.pipelined:
        constants |= dict(zip(("PRODUCER_REGISTERS", "CONSUMER_REGISTERS"), _REGISTERS[tiling.warpgroups], strict=True))
        constants |= {"PING_PONG": tiling.ping_pong, "RUN": run, "TILES": f"(i32){emitter.size(tiles)}"}
    functions = [machine.wgmma_from_shared(tiling.keys, dtype, dtype), machine.wgmma_from_registers(width, dtype)]
    after = [
        "softmax",
        "hopper/attention_tiles",
        "hopper/pipelined_attention" if tiling.pipelined else "hopper/attention",
    ]
    source, arguments = parts.source("attention", emitter, constants, ["hopper/common"], after, functions)
    boxes = zip(found, (tile_rows, tiling.keys, tiling.keys), (head_bytes, head_bytes, width_bytes), strict=True)
    launch = CudaKernel(
        grid=(sizes.minimum(sizes.ceildiv(tiles, run), target.processors) if tiling.pipelined else tiles,),
        threads=128 * (tiling.warpgroups + tiling.pipelined),
        shared=_shared_bytes(spec, tiling) + machine.BARRIER_BYTES,
        dependent_launch=True,
        arguments=(*(one.argument((nbytes // 2, rows), nbytes) for one, rows, nbytes in boxes), *arguments),
    )
    limits = (sizes.lt(count, 2**30) for count in (tiles, spec.q.shape[0], spec.k.shape[0]))
    addressable = (condition for one in found for condition in one.guard)
    guard = (*library_gemm.nonempty(spec), *addressable, *limits, *emitter.guard)
    return Implementation((PendingLaunch(launch, source),), guard)
