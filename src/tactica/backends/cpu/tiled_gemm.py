"""A GEMM or convolution as one C function, from the parts in gemm.h.

A thread packs a block of columns into panels that stay in its cache, and runs tiles of rows against them. A convolution
reads its pixels where they lie, so it needs no im2col, and the epilogue takes each tile while that is in the cache.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tactica.backends import specs
from tactica.backends.library_gemm import nonempty
from tactica.backends.specs import GemmSpec, LoopSpec, Store, Strided
from tactica.backends.tactics import Implementation
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import Window
from tactica.ir.dtypes import F32
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Values

from .c_kernels import CpuEmitter, function

MIN_ROWS = 8
"""With fewer, packing the columns costs more than it saves."""
PANEL_COLUMNS = {"-march=x86-64-v3": 16, "-march=x86-64-v4": 32}
"""Two vectors, by the compiler's flag."""
_TILE_HEIGHTS = {16: (6, 5), 32: (8, 7)}
"""By the panel's columns: the rows that keep the FMA units busy and fit in the registers."""
_TILE_OVERHEAD = 0.5
"""What a tile costs beside its rows, in rows."""
_MIN_COLUMNS, _GEMV_COLUMNS = 8, 4
_MIN_CHANNELS = 4
_CACHE_LINE_FLOATS = 16
_MAX_K = 8192
"""A panel lies on the stack, and at this K takes up to 1 MiB."""
_MAX_GATHERED_K = 1024
_BLOCK_BYTES = 128 << 10
_MAX_BLOCK_COLUMNS = 256
_MAX_BLOCK_TILES = 64
"""So many tiles of rows meet every column before the next ones start, which keeps them in the cache."""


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
    """Whether it can read the operands, and the GEMM is large enough to fill its tiles or would need an im2col."""
    max_k = _MAX_K if _reads_in_place(spec) else _MAX_GATHERED_K if spec.space else 0
    can_read = _is_plain_float32(spec) and 0 < sizes.hi(spec.k_extent) <= max_k and _k_stride(spec) is not None
    return can_read and sizes.hi(spec.rows) >= MIN_ROWS and (bool(spec.space) or point(spec.columns) >= _MIN_COLUMNS)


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


def _runs(spec: GemmSpec) -> tuple[Shape, Size]:
    """The taps at which a row's runs start, and their length. With few channels a run spans the last axis of taps."""
    channels = spec.b.shape[1]
    return (spec.taps, channels) if _reads_in_place(spec) else (spec.taps[:-1], spec.taps[-1] * channels)


def _point_at_rows(spec: GemmSpec, emitter: CpuEmitter, height: int) -> None:
    """Write the pointers to a tile's rows. The last row stands in for those past the end, and zeros for padding."""
    a, rows, source, (starts, _) = spec.a, emitter.size(spec.rows), emitter.buffer(spec.a.slot), _runs(spec)
    image, *pixel = sizes.unflatten(spec.row, (a.shape[0], *spec.space))
    taps = tuple(sizes.index(f"tap{axis}", extent) for axis, extent in enumerate(spec.taps))

    def place(channel: Size, *tap: Size) -> tuple[Size, Size]:
        at = spec.window.positions(pixel, tap)
        return a.offset + sizes.dot((image, channel, *at), a.strides), sizes.product(map(sizes.inside, at, a.shape[2:]))

    with emitter.scope(f"for (i64 r = 0; r < {height}; ++r)"):
        emitter.define(spec.row, emitter.let("i64", f"LESSER(first_row + r, {rows} - 1)"))
        for coordinate in (image, *pixel):
            emitter.size(coordinate)  # Divides once, outside the loop over the taps.
        with emitter.loops(taps[: len(starts)]):
            run = f"[{emitter.size(sizes.flatten(taps[: len(starts)], starts))}][r]"
            if _reads_in_place(spec):
                address, inside = map(emitter.size, place(0, *taps))
                emitter.line(f"rows{run} = {inside} ? {source} + {address} : zeros;")
                return
            channel = sizes.index("channel", spec.b.shape[1])
            (start, starts_inside), (_, ends_inside) = (place(0, *taps[:-1], end) for end in (0, spec.taps[-1] - 1))
            is_dense = sizes.eq(a.strides[-1] * spec.window.dilations[-1], spec.b.shape[1]) * sizes.eq(a.strides[1], 1)
            address, is_whole = emitter.size(start), emitter.size(is_dense * starts_inside * ends_inside)
            emitter.line(f"rows{run} = {is_whole} ? {source} + {address} : patches{run};")
            with emitter.scope(f"if (!{is_whole})"), emitter.loops((taps[-1], channel)):
                address, inside = map(emitter.size, place(channel, *taps))
                # The load is not conditional, since GCC 12 vectorizes masked loads wrongly.
                element = emitter.let("float", f"{source}[{address} & -{inside}]")
                at = emitter.size(taps[-1] * spec.b.shape[1] + channel)
                emitter.line(f"patches{run}[{at}] = {inside} ? {element} : 0;")


def _store(spec: GemmSpec, emitter: CpuEmitter, first: tuple[str, str], counts: tuple[str, str]) -> None:
    """The epilogue of `results[row][column]`, in the order in which the output lies."""
    result, axes = scalars.operand("result", F32), list(zip("rn", (spec.row, spec.column), first, counts, strict=True))
    top, below = (rewrite.Rewriter(rewrite.binding([spec.row], [row])).size(spec.store.address) for row in (0, 1))
    with contextlib.ExitStack() as loops:
        for is_inner, (name, variable, start, count) in enumerate(axes[:: -1 if below - top == 1 else 1]):
            if is_inner:
                emitter.line("#pragma GCC ivdep")
            loops.enter_context(emitter.scope(f"for (i64 {name} = 0; {name} < {count}; ++{name})"))
            emitter.define(variable, emitter.let("i64", f"{start} + {name}"))
        emitter.remember(result, emitter.let("float", "results[r][n]"))
        emitter.store(spec.store.with_result(result))


def _point_at_columns(spec: GemmSpec, emitter: CpuEmitter, batch: Sequence[Size], at: Size, block: int) -> None:
    b = spec.b
    for variable, value in zip(spec.batch, batch, strict=True):
        emitter.define(variable, emitter.size(value))
    emitter.line(f"const i64 first_column = {emitter.size(at * block)}, stride = {emitter.size(b.strides[0])};")
    emitter.line(f"const i64 rest = {emitter.size(spec.columns)} - first_column;")
    emitter.line(f"const i64 width = LESSER(rest, {block});")
    emitter.line(f"const float *b = {emitter.buffer(b.slot)} + {emitter.size(b.offset)} + first_column * stride;")


def render_gemv(spec: GemmSpec) -> Implementation:
    """A task is every row against a few columns, which are read from memory once and are not packed."""
    a, emitter = spec.a, CpuEmitter()
    extents = [*map(specs.extent, spec.batch), sizes.ceildiv(spec.columns, _GEMV_COLUMNS)]
    emitter.line(f"float results[1][{_GEMV_COLUMNS}];")
    with emitter.each_task(extents) as (*batch, column_block):
        _point_at_columns(spec, emitter, batch, column_block, _GEMV_COLUMNS)
        with emitter.loops(specs.moving([spec.row])):
            row = f"{emitter.buffer(a.slot)} + {emitter.size(a.offset + spec.row * a.strides[0])}"
            emitter.line(f"multiply_row(results[0], {row}, b, stride, width, {emitter.size(spec.k_extent)});")
            _store(spec, emitter, (emitter.size(spec.row), "first_column"), ("1", "width"))
    return function(emitter, sizes.product(extents), spec.rows * spec.k_extent * _GEMV_COLUMNS).guarded(*nonempty(spec))


def _prefetch_epilogue(spec: GemmSpec, emitter: CpuEmitter, height: int) -> None:
    """Ask for a tile's outputs and residuals, which then arrive while it is multiplied."""
    loads = (load.detail for load in scalars.loads(spec.store.value) if not load.children)
    places = [(spec.store.slot, spec.store.address), *((slot, address) for slot, (address,), _ in loads)]
    with emitter.scope(f"for (i64 r = 0; r < {height}; ++r) for (i64 n = 0; n < PANEL; n += {_CACHE_LINE_FLOATS})"):
        emitter.define(spec.row, emitter.let("i64", "first_row + r"))
        emitter.define(spec.column, emitter.let("i64", "first_column + j + n"))
        for slot, address in places:
            form = sizes.linear(address, (spec.row, spec.column))
            if form and form[1][0] != 0 and form[1][1] == 1 and not list(scalars.embedded(address)):
                emitter.line(f"__builtin_prefetch({emitter.buffer(slot)} + {emitter.size(address)}, 0, 2);")


def _multiply(spec: GemmSpec, emitter: CpuEmitter, height: int, panel: int) -> None:
    """One tile against the panel of the columns from `j`. Half a panel takes half the time."""
    (starts, length), rows = _runs(spec), emitter.size(spec.rows)
    count = str(panel) if sizes.divisible(spec.columns, panel) else emitter.let("i64", "LESSER(width - j, PANEL)")
    runs, k_per_run, k_extent = map(emitter.size, (sizes.product(starts), length, spec.k_extent))
    multiply = f"({count} > VECTOR ? multiply_{height}x2 : multiply_{height}x1)"
    emitter.line(f"{multiply}(results[0], rows[0], {runs}, {k_per_run}, panels + j * {k_extent}, ahead, step);")
    filled = str(height) if sizes.divisible(spec.rows, height) else f"LESSER({rows} - first_row, {height})"
    _store(spec, emitter, ("first_row", "first_column + j"), (filled, count))


def render(spec: GemmSpec, panel: int, point: Values) -> Implementation:
    """A task is one tile of rows against one block of columns, which is some panels of `panel` columns each."""
    emitter, k_stride, max_k = CpuEmitter(), _k_stride(spec), sizes.hi(spec.k_extent)
    assert k_stride is not None
    height = min(_TILE_HEIGHTS[panel], key=lambda height: -(-point(spec.rows) // height) * (height + _TILE_OVERHEAD))
    starts, length = _runs(spec)
    runs = sizes.hi(sizes.product(starts))
    fitting = min(_BLOCK_BYTES // (max_k * F32.itemsize), _MAX_BLOCK_COLUMNS) // panel
    panels = max(min(fitting, -(-sizes.hi(spec.columns) // panel)), 1)
    block, tiles = panels * panel, sizes.ceildiv(spec.rows, height)
    row_blocks = sizes.maximum(sizes.ceildiv(tiles, _MAX_BLOCK_TILES), 1)
    block_tiles, column_blocks = sizes.ceildiv(tiles, row_blocks), sizes.ceildiv(spec.columns, block)
    extents: list[Size] = [*map(specs.extent, spec.batch), row_blocks, column_blocks, block_tiles]

    emitter.line(f'_Static_assert(PANEL == {panel}, "the compiler has other vectors than its flags say");')
    if _reads_in_place(spec):
        emitter.line(f"static float zeros[{sizes.hi(length)}];")
    else:
        emitter.line(f"float patches[{runs}][{height}][{sizes.hi(length)}];")
    emitter.line(f"float panels[{block * max_k}] __attribute__((aligned(64))), results[{height}][PANEL];")
    emitter.line(f"const float *rows[{runs}][{height}], *packed = 0;")
    emitter.line("i64 packed_width = 0;")
    with emitter.each_task(extents) as (*batch, row_block, column_block, tile):
        emitter.line(f"const i64 first_row = {emitter.size((row_block * block_tiles + tile) * height)};")
        rows, turn, k_extent, k_step = map(emitter.size, (spec.rows, tile, spec.k_extent, k_stride))
        emitter.line(f"if (first_row >= {rows}) continue;")
        _point_at_columns(spec, emitter, batch, column_block, block)
        each_panel = f"for (i64 j = 0; j < width; j += {panel})"
        with emitter.scope("if (b != packed || width != packed_width)"):
            with emitter.scope(each_panel):
                emitter.line(
                    f"pack_panel(panels + j * {k_extent}, b + j * stride, stride, {k_step}, width - j, {k_extent});"
                )
            emitter.line("packed = b, packed_width = width;")
        _point_at_rows(spec, emitter, height)
        with emitter.scope(each_panel):
            # The tiles of a block share the prefetch of the next block's weights.
            share = sizes.ceildiv(panel * F32.itemsize, sizes.maximum(block_tiles, 1)) * sizes.eq(k_stride, 1)
            emitter.line(f"const i64 step = rest > {block} + j ? {emitter.size(share)} : 0;")
            ahead = f"(char *)(step ? b + ({block} + j) * stride : b) + {turn} * step * {k_extent}"
            emitter.line(f"const char *ahead = {ahead};")
            _prefetch_epilogue(spec, emitter, height)
            _multiply(spec, emitter, height, panel)
    return function(emitter, sizes.product(extents), spec.k_extent * (height * block // 4)).guarded(*nonempty(spec))
