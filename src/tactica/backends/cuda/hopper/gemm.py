"""GEMMs and convolutions on Hopper: fills in gemm.cuh."""

from __future__ import annotations

from dataclasses import replace

from tactica.backends import library_gemm, specs
from tactica.backends.cuda import parts
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.target import Target
from tactica.backends.tactics import Implementation, KernelOptions, PendingLaunch
from tactica.ir import sizes
from tactica.ir.sizes import Size
from tactica.plan.launches import CudaKernel

from . import machine, tma
from .layouts import Operands, Tiling
from .tma import TensorMap


def _interleaved(b: TensorMap, lanes: int) -> TensorMap:
    """The tensor cores give a thread columns 2q and 2q + 1 of every 8. This order makes those neighbours."""
    (k_extent, columns), (stride,) = b.dims, b.strides
    dims = (k_extent, 2, 4, lanes // 2, columns // (4 * lanes))
    return replace(b, dims=dims, strides=(stride, lanes * stride, 2 * stride, 4 * lanes * stride))


def _write_copies(emitter: CudaEmitter, found: Operands, tiling: Tiling) -> None:
    spec = found.spec
    flat, unbatched = specs.flat_batch(spec.batch)
    step = sizes.index("step", found.steps)
    *taps, block = sizes.unflatten(step, (*found.taps, found.steps_per_tap))
    slid, row = sizes.index("slid", found.slide), sizes.index("row", found.rows)
    channel = block * found.block_k
    known = {"tile.batch": flat, "step": step, "slid": slid}

    def written(*coordinates: Size) -> list[str]:
        return [emitter.size(unbatched.size(coordinate)) for coordinate in coordinates]

    with parts.function(emitter, f"void copy_a({machine.COPY_HEAD}, Tile tile, int step", known):
        # The second tile of a pair may lie past the end, where no window may start.
        emitter.define(row, parts.clamped(emitter, "tile.row", found.rows, tiling.multicast > 1))
        if spec.space:
            image, *pixel = sizes.unflatten(row, (spec.a.shape[0], *found.space))
            corner = spec.window.positions(pixel, [0] * len(pixel))
            shifts = [tap * gap for tap, gap in zip(taps, spec.window.dilations, strict=True)]
            start = channel + sizes.total(spec.batch) * spec.a.shape[1]
            emitter.line(tma.copy(written(start, *corner[::-1], image), written(*shifts[::-1])))
        else:
            emitter.line(tma.copy(written(channel, row, *found.a.outer)))

    def b_coordinates() -> list[str]:
        k, *outer = written((sizes.flatten(taps, spec.taps) + slid) * spec.b.shape[1] + channel, *found.b.outer)
        column = f"(tile.column + half * {tiling.columns // tiling.multicast})"
        return [k, "0", "0", "0", f"{column} / {4 * found.lanes}"] if found.interleaves else [k, column, *outer]

    with parts.function(emitter, f"void copy_b({machine.COPY_HEAD}, Tile tile, int step, int slid, int half", known):
        emitter.line(tma.copy(b_coordinates(), multicast=tiling.multicast))
    with parts.function(
        emitter, "void prefetch_b(const TensorMap *map, Tile tile, int step, int slid, int half", known
    ):
        emitter.line(tma.prefetch(b_coordinates()))


def render(found: Operands, tiling: Tiling, target: Target, options: KernelOptions) -> Implementation:
    spec, lanes = found.spec, found.lanes
    emitter, second = CudaEmitter.of(spec, options), parts.fused_second(spec, lanes)
    band = tiling.rows * tiling.multicast
    down, across = sizes.ceildiv(found.rows, band), sizes.ceildiv(spec.columns, tiling.columns)
    batches = specs.volume(spec.batch)
    tiles = batches * down * across
    position = sizes.index("position", tiles)
    # Tiles that run together should share the larger operand, so that it is read from memory once.
    if tiling.resident_weights or options.point(spec.rows) * 4 >= options.point(spec.columns):
        batch, row, column = sizes.unflatten(position, (batches, down, across))
    else:
        batch, column, row = sizes.unflatten(position, (batches, across, down))
    emitter.line("struct Tile { int batch, row, column; };")
    with parts.function(emitter, "Tile locate(int position, int half", {}):
        emitter.define(position, emitter.directed("position", tiles))
        at = [f"(i32){emitter.size(size)}" for size in (batch, row * band, column * tiling.columns)]
        emitter.line(f"return {{{at[0]}, {at[1]} + half * {tiling.rows}, {at[2]}}};")
    _write_copies(emitter, found, tiling)
    dtype = spec.a.slot.dtype
    parts.write_epilogue(emitter, spec, lanes, (band, tiling.columns), found.reach, watches_by_tile=True, second=second)
    of_statistics, finding_statistics = parts.write_statistics(emitter, spec, band)

    cluster = tiling.split_k * tiling.multicast
    slots: Size = target.processors * tiling.blocks_per_sm // tiling.multicast
    if tiling.resident_weights:
        slots = sizes.maximum(slots // across, 1) * across
    held, room = found.held_moments(tiling), found.epilogue_room(tiling)

    def units_in(registers: int) -> int:
        return 2 * tiling.blocks * min(max(registers // max(found.epilogue_registers(tiling), 1), 1), tiling.columns)

    constants: dict[str, object] = {
        "Accumulator": "float" if dtype.is_float else "int",
        "BLOCKS": tiling.blocks,
        "TILE_COLUMNS": tiling.columns,
        "WARPGROUPS": tiling.warpgroups,
        "PING_PONG": tiling.ping_pong,
        "SPLIT_K": tiling.split_k,
        "MULTICAST": tiling.multicast,
        "BLOCKS_PER_SM": tiling.blocks_per_sm,
        "STAGES": tiling.stages,
        "RESIDENT_STEPS": found.resident_steps(tiling),
        "REALLOCATES": tiling.reallocates,
        "THREADS": 32 * tiling.warps,
        "CLUSTER_SHAPE": parts.cluster_shape(cluster),
        "ROW_BYTES": found.row_bytes,
        "SLIDE": found.slide,
        "REACH": found.reach,
        "PROMOTED_STEPS": found.promoted_steps,
        "LANES": lanes,
        "SHUFFLES": found.shuffles,
        "AHEAD": units_in(room),
        "EARLY": 0 if found.loads_late(tiling) else units_in(room - held),
        "HOLDS_MOMENTS": held > 0,
        "B_IS_FIXED": spec.b.slot.fixed,
        "STEPS": f"(i32){emitter.size(found.steps)}",
        "TILES": f"(i32){emitter.size(tiles)}",
        "ROW_TILES": f"(i32){emitter.size(down)}",
    }
    source, arguments = parts.source(
        "gemm",
        emitter,
        constants | of_statistics,
        ["hopper/common"],
        [*finding_statistics, "hopper/gemm"],
        [machine.wgmma_from_shared(tiling.columns, dtype, spec.b.slot.dtype)],
    )
    share = tiling.columns // tiling.multicast
    b_map, b_box = (
        (_interleaved(found.b, lanes), (2, 4, lanes // 2, share // (4 * lanes)))
        if found.interleaves
        else (found.b, (share,))
    )
    launch = CudaKernel(
        grid=((tiles if tiling.split_k > 1 else sizes.minimum(tiles, slots)) * cluster,),
        threads=32 * tiling.warps,
        shared=found.shared_bytes(tiling) + machine.BARRIER_BYTES,
        dependent_launch=True,
        arguments=(
            found.a.argument((found.block_k, tiling.rows + found.reach), found.row_bytes),
            b_map.argument((found.block_k, *b_box), found.row_bytes),
            *arguments,
        ),
    )
    limits = (
        *(sizes.lt(count, 2**30) for count in (found.rows, tiles * cluster)),
        sizes.ge(found.steps, tiling.split_k),
    )
    guard = (*library_gemm.nonempty(spec), *found.a.guard, *found.b.guard, *limits, *emitter.guard)
    return Implementation((PendingLaunch(launch, source),), guard, has_second_output=bool(second))
