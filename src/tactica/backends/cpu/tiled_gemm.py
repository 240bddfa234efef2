"""A GEMM or convolution as one C function, from the parts in gemm.h.

A thread packs a block of columns into panels that stay in its cache, and runs tiles of rows against them. A convolution
reads its pixels where they lie, so it needs no im2col, and the epilogue takes each tile while that is in the cache.
"""

from __future__ import annotations

from dataclasses import replace

from tactica.backends import specs
from tactica.backends.library_gemm import nonempty
from tactica.backends.specs import GemmSpec
from tactica.backends.tactics import Implementation
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F32
from tactica.ir.sizes import Size
from tactica.ir.values import Values

from .c_kernels import CpuEmitter, function

MIN_ROWS = 8
"""With fewer, packing the columns costs more than it saves."""
_TILE_ROWS, _PANEL_COLUMNS = 6, 16
_MIN_CHANNELS = 8
_MAX_K = 8192
"""A panel lies on the stack, and at this K takes 512 KiB."""
_MAX_GATHERED_K = 1024
_BLOCK_BYTES = 128 << 10
_MAX_BLOCK_PANELS = 16
_MAX_BLOCK_TILES = 64
"""So many tiles of rows meet every column before the next ones start, which keeps them in the cache."""
_PREFETCHING_TILES = 8
"""A block's first tiles share the prefetch of the next block's weights."""


def _reads_in_place(spec: GemmSpec) -> bool:
    """If not, each tile's patches are gathered first, as for the three channels of an image."""
    return spec.a.strides[1] == 1 and sizes.lo(spec.b.shape[1]) >= _MIN_CHANNELS


def suits(spec: GemmSpec, point: Values) -> bool:
    """Whether it can read the operands, and the GEMM is large enough to fill its tiles."""
    a, b = spec.a, spec.b
    if type(spec) is not GemmSpec or spec.is_paired or {a.slot.dtype, b.slot.dtype} != {F32}:
        return False
    max_k = _MAX_K if _reads_in_place(spec) else _MAX_GATHERED_K if spec.space else 0
    if not isinstance(spec.k_extent, int) or not 0 < spec.k_extent <= max_k:
        return False
    channel, *taps = (sizes.index(f"k{axis}", extent) for axis, extent in enumerate(b.shape[1:]))
    is_packed = sizes.dot((channel, *taps), b.strides[1:]) == sizes.flatten((*taps, channel), (*spec.taps, b.shape[1]))
    return is_packed and point(spec.rows) >= MIN_ROWS and point(spec.columns) >= _PANEL_COLUMNS


def _point_at_rows(spec: GemmSpec, emitter: CpuEmitter) -> None:
    """Write the pointers to a tile's rows. The last row stands in for those past the end, and zeros for padding."""
    a, rows = spec.a, emitter.size(spec.rows)
    with emitter.scope(f"for (i64 r = 0; r < {_TILE_ROWS}; ++r)"):
        emitter.define(spec.row, emitter.let("i64", f"first_row + r < {rows} ? first_row + r : {rows} - 1"))
        image, *pixel = sizes.unflatten(spec.row, (a.shape[0], *spec.space))
        for coordinate in (image, *pixel):
            emitter.size(coordinate)  # Divides once, outside the loop over the taps.
        taps = tuple(sizes.index(f"tap{axis}", extent) for axis, extent in enumerate(spec.taps))
        with emitter.loops(taps):
            at = spec.window.positions(pixel, taps)
            inside = emitter.size(sizes.product(map(sizes.inside, at, a.shape[2:])))
            address = emitter.size(a.offset + sizes.dot((image, 0, *at), a.strides))
            tap, source = emitter.size(sizes.flatten(taps, spec.taps)), emitter.buffer(a.slot)
            if _reads_in_place(spec):
                emitter.line(f"rows[{tap}][r] = {inside} ? {source} + {address} : zeros;")
                return
            channel, stride = sizes.index("channel", spec.b.shape[1]), emitter.size(a.strides[1])
            with emitter.loops((channel,)):
                # The load is not conditional, since GCC 12 vectorizes masked loads wrongly.
                element = emitter.let(
                    "float", f"{source}[({address} + {emitter.size(channel)} * {stride}) & -{inside}]"
                )
                place = emitter.size(sizes.flatten((*taps, channel), (*spec.taps, spec.b.shape[1])))
                emitter.line(f"patches[r][{place}] = {inside} ? {element} : 0;")
        emitter.line("rows[0][r] = patches[r];")


def _epilogue(spec: GemmSpec, emitter: CpuEmitter) -> None:
    result = scalars.operand("result", F32)
    with emitter.scope(f"for (i64 r = 0; r < {_TILE_ROWS} && first_row + r < {emitter.size(spec.rows)}; ++r)"):
        emitter.define(spec.row, emitter.let("i64", "first_row + r"))
        emitter.line("#pragma GCC ivdep")
        with emitter.scope("for (i64 j = 0; j < width; ++j)"):
            emitter.define(spec.column, emitter.let("i64", "first_column + j"))
            emitter.remember(result, emitter.let("float", "results[r][j]"))
            emitter.store(spec.store.with_result(result))


def render(spec: GemmSpec) -> Implementation:
    """A task is one tile of rows against one block of columns."""
    b, emitter = spec.b, CpuEmitter()
    k_extent, channels, taps = map(sizes.hi, (spec.k_extent, b.shape[1], sizes.product(spec.taps)))
    fitting = _BLOCK_BYTES // (k_extent * _PANEL_COLUMNS * F32.itemsize)
    panels = max(min(fitting, _MAX_BLOCK_PANELS, -(-sizes.hi(spec.columns) // _PANEL_COLUMNS)), 1)
    block, tiles = panels * _PANEL_COLUMNS, sizes.ceildiv(spec.rows, _TILE_ROWS)
    row_blocks = sizes.maximum(sizes.ceildiv(tiles, _MAX_BLOCK_TILES), 1)
    block_tiles, column_blocks = sizes.ceildiv(tiles, row_blocks), sizes.ceildiv(spec.columns, block)
    extents: list[Size] = [*map(specs.extent, spec.batch), row_blocks, column_blocks, block_tiles]
    task = sizes.index("task", sizes.product(extents))
    *batch, row_block, column_block, tile = sizes.unflatten(task, extents)

    if _reads_in_place(spec):
        emitter.line(f"static float zeros[{channels}];")
    else:
        emitter.line(f"float patches[{_TILE_ROWS}][{k_extent}];")
        taps, channels = 1, k_extent
    emitter.line(f"float panels[{block * k_extent}] __attribute__((aligned(64))), results[{_TILE_ROWS}][{block}];")
    emitter.line(f"const float *rows[{taps}][{_TILE_ROWS}], *packed = 0;")
    emitter.line("i64 packed_width = 0;")
    emitter.line("i32 overflowed = 0;")
    with emitter.scope("for (i64 task = begin; task < end; ++task)"):
        emitter.define(task, "task")
        for variable, value in zip(spec.batch, batch, strict=True):
            emitter.define(variable, emitter.size(value))
        turn, stride = emitter.size(tile), emitter.size(b.strides[0])
        emitter.line(f"const i64 first_row = {emitter.size((row_block * block_tiles + tile) * _TILE_ROWS)};")
        emitter.line(f"if (first_row >= {emitter.size(spec.rows)}) continue;")
        emitter.line(f"const i64 first_column = {emitter.size(column_block * block)};")
        emitter.line(f"const i64 rest = {emitter.size(spec.columns)} - first_column;")
        emitter.line(f"const i64 width = rest < {block} ? rest : {block};")
        emitter.line(f"const float *b = {emitter.buffer(b.slot)} + {emitter.size(b.offset)} + first_column * {stride};")
        each_panel = f"for (i64 j = 0; j < width; j += {_PANEL_COLUMNS})"
        with emitter.scope("if (b != packed || width != packed_width)"):
            emitter.line(
                f"{each_panel} pack_panel(panels + j * {k_extent}, b + j * {stride}, {stride}, width - j, {k_extent});"
            )
            emitter.line("packed = b, packed_width = width;")
        _point_at_rows(spec, emitter)
        with emitter.scope(each_panel):
            emitter.line(f"const float *panel = panels + j * {k_extent};")
            share = f"b + ({block} + j + {turn} * {_PANEL_COLUMNS // _PREFETCHING_TILES}) * {stride}"
            emitter.line(f"const void *ahead = {turn} < {_PREFETCHING_TILES} && rest > {block} ? {share} : panel;")
            emitter.line(f"multiply_tile(results[0] + j, {block}, rows, {taps}, {channels}, panel, ahead);")
        _epilogue(spec, emitter)
    emitter.line("if (overflowed) flag[1] = 1;")
    slots = [(repr(slot), slot) for slot in emitter.slots.values()]
    made = function(emitter, slots, sizes.product(extents), _TILE_ROWS * block * k_extent // 8)
    return replace(made, guard=nonempty(spec))
