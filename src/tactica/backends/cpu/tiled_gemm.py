"""A GEMM or convolution as one C function, from the parts in gemm.h.

A thread packs a block of columns into panels that stay in its cache, and runs tiles of rows against them. A convolution
reads its pixels where they lie, so it needs no im2col, and the epilogue takes each tile while that is in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tactica.backends import specs
from tactica.backends.library_gemm import nonempty
from tactica.backends.specs import GemmSpec, LoopSpec, Store, Strided
from tactica.backends.tactics import Implementation
from tactica.ir import scalars, sizes
from tactica.ir.contractions import Window
from tactica.ir.dtypes import F32
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Values

from .c_kernels import CpuEmitter, function

MIN_ROWS = 8
"""With fewer, packing the columns costs more than it saves."""
PANEL_COLUMNS = {"-march=x86-64-v3": 16, "-march=x86-64-v4": 32}
"""Two vectors, by the compiler's flag."""
_TILE_ROWS, _MIN_COLUMNS, _GEMV_COLUMNS = 6, 16, 4
_MIN_CHANNELS = 8
_MAX_K = 8192
"""A panel lies on the stack, and at this K takes up to 1 MiB."""
_MAX_GATHERED_K = 1024
_BLOCK_BYTES = 128 << 10
_MAX_BLOCK_COLUMNS = 256
_MAX_BLOCK_TILES = 64
"""So many tiles of rows meet every column before the next ones start, which keeps them in the cache."""
_PREFETCHING_TILES = 8
"""A block's first tiles share the prefetch of the next block's weights."""


def _reads_in_place(spec: GemmSpec) -> bool:
    """If not, each tile's patches are gathered first, as for the three channels of an image."""
    return spec.a.strides[1] == 1 and (not spec.space or sizes.lo(spec.b.shape[1]) >= _MIN_CHANNELS)


def _is_plain_float32(spec: GemmSpec) -> bool:
    return type(spec) is GemmSpec and not spec.is_paired and {spec.a.slot.dtype, spec.b.slot.dtype} == {F32}


def _k_stride(spec: GemmSpec) -> Size | None:
    """Of the weights, if they lie evenly along K, with the channels of each tap together."""
    b = spec.b
    if not spec.space:
        return b.strides[1]
    channel, *taps = (sizes.index(f"k{axis}", extent) for axis, extent in enumerate(b.shape[1:]))
    is_packed = sizes.dot((channel, *taps), b.strides[1:]) == sizes.flatten((*taps, channel), (*spec.taps, b.shape[1]))
    return 1 if is_packed and isinstance(spec.k_extent, int) else None


def suits(spec: GemmSpec, point: Values) -> bool:
    """Whether it can read the operands, and the GEMM is large enough to fill its tiles."""
    max_k = _MAX_K if _reads_in_place(spec) else _MAX_GATHERED_K if spec.space else 0
    can_read = _is_plain_float32(spec) and 0 < sizes.hi(spec.k_extent) <= max_k and _k_stride(spec) is not None
    return can_read and sizes.hi(spec.rows) >= MIN_ROWS and point(spec.columns) >= _MIN_COLUMNS


def suits_gemv(spec: GemmSpec) -> bool:
    """Whether each row and each column is a run of memory."""
    return _is_plain_float32(spec) and not spec.space and spec.a.strides[1] == spec.b.strides[1] == 1


def plain(batch: Shape, a: Strided, b: Strided, c: Strided) -> GemmSpec:
    """The GEMM that stores a[m, k] by b[n, k] in c[m, n] as it is."""
    row, column, k = sizes.index("m", a.shape[0]), sizes.index("n", b.shape[0]), sizes.index("k", a.shape[1])
    store = Store(c.slot, c.offset + sizes.dot((row, column), c.strides), scalars.operand("result", c.slot.dtype))
    total = scalars.reduce("add", [k], a.load(row, k) * b.load(column, k))
    generic = LoopSpec(specs.moving((*batch, row, column)), store.with_result(total))
    return GemmSpec(batch, row, column, a.shape[0], b.shape[0], a, b, Window((), (), ()), (), store, generic)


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


def _store_row(spec: GemmSpec, emitter: CpuEmitter, results: str) -> None:
    result = scalars.operand("result", F32)
    emitter.line("#pragma GCC ivdep")
    with emitter.scope("for (i64 j = 0; j < width; ++j)"):
        emitter.define(spec.column, emitter.let("i64", "first_column + j"))
        emitter.remember(result, emitter.let("float", f"{results}[j]"))
        emitter.store(spec.store.with_result(result))


def _point_at_columns(spec: GemmSpec, emitter: CpuEmitter, batch: Sequence[Size], at: Size, block: int) -> None:
    b = spec.b
    for variable, value in zip(spec.batch, batch, strict=True):
        emitter.define(variable, emitter.size(value))
    emitter.line(f"const i64 first_column = {emitter.size(at * block)}, stride = {emitter.size(b.strides[0])};")
    emitter.line(f"const i64 rest = {emitter.size(spec.columns)} - first_column;")
    emitter.line(f"const i64 width = rest < {block} ? rest : {block};")
    emitter.line(f"const float *b = {emitter.buffer(b.slot)} + {emitter.size(b.offset)} + first_column * stride;")


def _finished(spec: GemmSpec, emitter: CpuEmitter, tasks: Size, work: Size) -> Implementation:
    emitter.line("if (overflowed) flag[1] = 1;")
    made = function(emitter, [(repr(slot), slot) for slot in emitter.slots.values()], tasks, work)
    return replace(made, guard=nonempty(spec))


def render_gemv(spec: GemmSpec) -> Implementation:
    """A task is every row against a few columns, which are read from memory once and are not packed."""
    a, emitter = spec.a, CpuEmitter()
    extents = [*map(specs.extent, spec.batch), sizes.ceildiv(spec.columns, _GEMV_COLUMNS)]
    task = sizes.index("task", sizes.product(extents))
    *batch, column_block = sizes.unflatten(task, extents)
    emitter.line(f"float results[{_GEMV_COLUMNS}];")
    emitter.line("i32 overflowed = 0;")
    with emitter.scope("for (i64 task = begin; task < end; ++task)"):
        emitter.define(task, "task")
        _point_at_columns(spec, emitter, batch, column_block, _GEMV_COLUMNS)
        with emitter.loops(specs.moving([spec.row])):
            row = f"{emitter.buffer(a.slot)} + {emitter.size(a.offset + spec.row * a.strides[0])}"
            emitter.line(f"multiply_row(results, {row}, b, stride, width, {emitter.size(spec.k_extent)});")
            _store_row(spec, emitter, "results")
    return _finished(spec, emitter, sizes.product(extents), spec.rows * spec.k_extent * _GEMV_COLUMNS)


def render(spec: GemmSpec, panel: int) -> Implementation:
    """A task is one tile of rows against one block of columns, which is some panels of `panel` columns each."""
    emitter, k_stride, max_k = CpuEmitter(), _k_stride(spec), sizes.hi(spec.k_extent)
    assert k_stride is not None
    channels, taps = spec.b.shape[1], sizes.hi(sizes.product(spec.taps))
    fitting = min(_BLOCK_BYTES // (max_k * F32.itemsize), _MAX_BLOCK_COLUMNS) // panel
    panels = max(min(fitting, -(-sizes.hi(spec.columns) // panel)), 1)
    block, tiles = panels * panel, sizes.ceildiv(spec.rows, _TILE_ROWS)
    row_blocks = sizes.maximum(sizes.ceildiv(tiles, _MAX_BLOCK_TILES), 1)
    block_tiles, column_blocks = sizes.ceildiv(tiles, row_blocks), sizes.ceildiv(spec.columns, block)
    extents: list[Size] = [*map(specs.extent, spec.batch), row_blocks, column_blocks, block_tiles]
    task = sizes.index("task", sizes.product(extents))
    *batch, row_block, column_block, tile = sizes.unflatten(task, extents)

    emitter.line(f'_Static_assert(PANEL == {panel}, "the compiler has other vectors than its flags say");')
    if _reads_in_place(spec):
        emitter.line(f"static float zeros[{sizes.hi(channels)}];")
    else:
        emitter.line(f"float patches[{_TILE_ROWS}][{max_k}];")
        taps, channels = 1, max_k
    emitter.line(f"float panels[{block * max_k}] __attribute__((aligned(64))), results[{_TILE_ROWS}][{block}];")
    emitter.line(f"const float *rows[{taps}][{_TILE_ROWS}], *packed = 0;")
    emitter.line("i64 packed_width = 0;")
    emitter.line("i32 overflowed = 0;")
    with emitter.scope("for (i64 task = begin; task < end; ++task)"):
        emitter.define(task, "task")
        emitter.line(f"const i64 first_row = {emitter.size((row_block * block_tiles + tile) * _TILE_ROWS)};")
        rows, turn, k_extent, k_step, depth = map(emitter.size, (spec.rows, tile, spec.k_extent, k_stride, channels))
        emitter.line(f"if (first_row >= {rows}) continue;")
        _point_at_columns(spec, emitter, batch, column_block, block)
        each_panel = f"for (i64 j = 0; j < width; j += {panel})"
        with emitter.scope("if (b != packed || width != packed_width)"):
            with emitter.scope(each_panel):
                emitter.line(
                    f"pack_panel(panels + j * {k_extent}, b + j * stride, stride, {k_step}, width - j, {k_extent});"
                )
            emitter.line("packed = b, packed_width = width;")
        _point_at_rows(spec, emitter)
        with emitter.scope(each_panel):
            emitter.line(f"const float *panel = panels + j * {k_extent};")
            share = f"b + ({block} + j + {turn} * {panel // _PREFETCHING_TILES}) * stride"
            emitter.line(f"const void *ahead = {turn} < {_PREFETCHING_TILES} && rest > {block} ? {share} : panel;")
            emitter.line(f"multiply_tile(results[0] + j, {block}, rows, {taps}, {depth}, panel, ahead);")
        with emitter.scope(f"for (i64 r = 0; r < {_TILE_ROWS} && first_row + r < {rows}; ++r)"):
            emitter.define(spec.row, emitter.let("i64", "first_row + r"))
            _store_row(spec, emitter, "results[r]")
    return _finished(spec, emitter, sizes.product(extents), spec.k_extent * (_TILE_ROWS * block // 4))
