"""Flash attention on Hopper: fills in attention.cuh or pipelined_attention.cuh."""

from __future__ import annotations

from tactica.backends import library_gemm, specs
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.target import MAX_HEAD, Target
from tactica.backends.specs import AttentionSpec
from tactica.backends.tactics import Implementation, KernelOptions, PendingLaunch
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, F16
from tactica.plan.launches import CudaKernel

from . import machine, tma
from .attention_tilings import PIPELINED_REGISTERS, Tiling, atoms, is_one_trip, shared_bytes
from .tma import TensorMap


def _maps(spec: AttentionSpec) -> list[TensorMap]:
    return [found for operand in spec.operands if (found := tma.of_matrix(operand))]


def applies(spec: AttentionSpec, options: KernelOptions) -> bool:
    found, heads = _maps(spec), (spec.q.shape[1], spec.v.shape[1])
    if len(found) < 3 or spec.q.slot.dtype not in (F16, BF16):
        return False
    fits = all(isinstance(features, int) and features <= MAX_HEAD and features % 8 == 0 for features in heads)
    return fits and all(options.point.all([condition for one in found for condition in one.guard]))


def render(spec: AttentionSpec, tiling: Tiling, target: Target, options: KernelOptions) -> Implementation:
    emitter, found, dtype = CudaEmitter.of(spec, options), _maps(spec), spec.q.slot.dtype
    flat, unbatched = specs.flat_batch(spec.batch)
    head_dim, tile_rows = sizes.hi(spec.q.shape[1]), 64 * tiling.warpgroups
    (head_bytes, head_atoms), (width_bytes, width_atoms) = atoms(head_dim), atoms(sizes.hi(spec.v.shape[1]))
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
        "Q_STAGES": tiling.q_stages,
        "TILES": f"(i32){emitter.size(tiles)}",
        "HEAD_BYTES": head_bytes,
        "HEAD_ATOMS": head_atoms,
        "HEAD_STEPS": -(-head_dim // 16),
        "WIDTH_BYTES": width_bytes,
        "WIDTH_ATOMS": width_atoms,
    }
    if tiling.pipelined:
        constants["PRODUCER_REGISTERS"], constants["CONSUMER_REGISTERS"] = PIPELINED_REGISTERS[tiling.warpgroups]
        constants |= {"PING_PONG": tiling.ping_pong, "RUN": run}
    else:
        constants |= {
            "BLOCKS_PER_SM": tiling.blocks_per_sm,
            "PERSISTENT": tiling.persistent,
            "SPLIT_KV": tiling.split_kv,
            "CLUSTER_SHAPE": parts.cluster_shape(tiling.split_kv),
            "IS_ONE_TRIP": is_one_trip(spec, tiling),
            "BARRIER_BYTES": machine.BARRIER_BYTES,
        }
    functions = [machine.wgmma_from_shared(tiling.keys, dtype, dtype), machine.wgmma_from_registers(width, dtype)]
    after = [
        "softmax",
        "hopper/attention_tiles",
        "hopper/pipelined_attention" if tiling.pipelined else "hopper/attention",
    ]
    source, arguments = parts.source("attention", emitter, constants, ["hopper/common"], after, functions)
    boxes = zip(found, (tile_rows, tiling.keys, tiling.keys), (head_bytes, head_bytes, width_bytes), strict=True)
    blocks = sizes.ceildiv(tiles, run) * tiling.split_kv
    if tiling.pipelined or tiling.persistent:
        blocks = sizes.minimum(blocks, target.processors * tiling.blocks_per_sm)
    launch = CudaKernel(
        grid=(blocks,),
        threads=128 * (tiling.warpgroups + tiling.pipelined),
        shared=shared_bytes(spec, tiling) + machine.BARRIER_BYTES,
        dependent_launch=True,
        arguments=(*(one.argument((nbytes // 2, rows), nbytes) for one, rows, nbytes in boxes), *arguments),
    )
    limits = (sizes.lt(count, 2**30) for count in (tiles * tiling.split_kv, spec.q.shape[0], spec.k.shape[0]))
    addressable = (condition for one in found for condition in one.guard)
    guard = (*library_gemm.nonempty(spec), *addressable, *limits, *emitter.guard)
    return Implementation((PendingLaunch(launch, source),), guard)
