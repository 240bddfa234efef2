"""The generated parts that the tensor-core templates share."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tactica.backends import c_operations as c
from tactica.backends import specs
from tactica.backends.cuda.emitter import CudaEmitter, exact_nodes, without_last_rounding
from tactica.backends.specs import AttentionSpec, GemmSpec, NormedGemmSpec, Store
from tactica.backends.tactics import Source
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import MEAN, MOMENT_BLOCK, QUERY_GROUP, ROW_STATISTICS, SCORE_BLOCK, VARIANCE
from tactica.ir.dtypes import F32, I32
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.plan.launches import Argument

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8"}
PTX_TYPES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
MAX_FLOAT8_K = 1024
"""The tensor cores truncate float8 accumulators to some 14 bits, which over more terms than this can cost over 1%."""


@contextlib.contextmanager
def function(emitter: CudaEmitter, head: str, variables: Mapping[str, Size]) -> Iterator[None]:
    """`head` lacks its closing bracket. `variables` are loop variables, by their C expressions."""
    with emitter.scope(f"INLINE {head}, PARAMETERS)"):
        for name, variable in variables.items():
            emitter.define(variable, name)
        yield


def two_step_struct(
    emitter: CudaEmitter, name: str, roots: Sequence[Scalar], place: Callable[[], None], values: str,
    finish: Callable[[], None],
) -> None:  # fmt: skip
    """Writes a struct whose `load` starts the loads of `roots`, so that `finish` need not wait for them."""
    where = "int batch, int row, int column"
    with emitter.scope(f"struct {name}"):
        with function(emitter, f"void load({where}", {}):
            place()
            emitter.members = []
            loads = [load for load in scalars.loads(*roots) if not load.children]
            held = dict(zip(loads, emitter.values(loads), strict=True))
            members, emitter.members = emitter.members, None
        with function(emitter, f"void finish({values}, {where}", {}):
            place()
            for load, text in held.items():
                emitter.remember(load, text)
            finish()
        for declaration in members:
            emitter.line(declaration)
    emitter.line(";")


def clamped(emitter: CudaEmitter, text: str, extent: Size, may_exceed: bool) -> str:
    return emitter.let("i32", f"min({text}, (i32){emitter.size(extent)} - 1)") if may_exceed else text


def _result_shape(spec: GemmSpec | AttentionSpec) -> tuple[Size, Size]:
    return (spec.rows, spec.columns) if isinstance(spec, GemmSpec) else (spec.q.shape[0], spec.v.shape[1])


def fused_second(spec: GemmSpec, lanes: int) -> specs.SecondOutput | None:
    """The second output, if an epilogue can make it where four neighbouring threads have a run of a row's columns."""
    has_blocks = 4 * lanes == MOMENT_BLOCK and sizes.divisible(spec.columns, MOMENT_BLOCK)
    return None if spec.second and spec.second.is_moments and not has_blocks else spec.second


def _write_moments(emitter: CudaEmitter, stores: Sequence[Store], target: Store, tests: Sequence[str]) -> None:
    """They are those of the values as stored, so that the mean cancels what the next GEMM makes of it."""
    dtype, values = stores[0].slot.dtype, emitter.values([without_last_rounding(store).value for store in stores])
    pairs = [emitter.let("u32", f"pair_{dtype.name}({a}, {b})") for a, b in zip(values[::2], values[1::2], strict=True)]
    stored = [
        emitter.let("float", c.decoded(dtype, f"(u16)({pair} >> {shift})")) for pair in pairs for shift in (0, 16)
    ]
    total = emitter.let("float", f"quad_sums({' + '.join(stored)}, {' + '.join(f'{x} * {x}' for x in stored)})")
    condition = " && ".join([*tests, emitter.value(target.mask), "threadIdx.x % 4 < 2"])
    emitter.line(
        f"if ({condition}) {emitter.buffer(target.slot)}[{emitter.size(target.address)} + threadIdx.x % 2] = {total};"
    )


def write_epilogue(
    emitter: CudaEmitter,
    spec: GemmSpec | AttentionSpec,
    lanes: int,
    tile: tuple[int, int],
    surplus: int = 0,
    watches_by_tile: bool = False,
    second: specs.SecondOutput | None = None,
) -> None:
    """The struct `Epilogue`, for `lanes` neighbouring columns, whose `column` counts in such units.

    Its `row` counts `surplus` more for each line of a convolution's pixels, at which nothing is stored. After a
    folded norm, the row's three statistics follow the results. With `watches_by_tile` it keeps the largest half that
    it has stored, which the template then gives to `watch_tile`.
    """
    flat, unbatched = specs.flat_batch(spec.batch)
    rows, columns = _result_shape(spec)
    result = F32 if spec.operands[0].slot.dtype.is_float else I32
    width = lanes if sizes.divisible(columns, lanes) else 1
    units = [sizes.index(f"unit{part}", columns // width) for part in range(lanes // width)]
    of_rows = spec.row_outputs if isinstance(spec, NormedGemmSpec) else ()

    def store_of(store: Store, part: int, lane: int) -> Store:
        here = store.rewritten(unbatched).rewritten(
            rewrite.Rewriter(rewrite.binding([spec.column], [units[part] * width + lane]))
        )
        results = (scalars.operand(f"result[{part * width + lane + odd}]", result) for odd in range(step))
        return here.with_result(*results)

    step = 2 if isinstance(spec, GemmSpec) and spec.is_paired else 1
    wanted = specs.epilogue_stores(spec.store, second)
    stores = [
        [store_of(one, part, lane) for one in wanted for lane in range(0, width, step)] for part in range(len(units))
    ]
    roots = [root for part in stores for one in part for root in one.roots()]
    ragged_columns = not sizes.divisible(columns, tile[1])
    positions = [f"(column * {len(units)} + {part})" for part in range(len(units))]

    counted, pixels = rows, sizes.product(())
    if surplus and isinstance(spec, GemmSpec):
        pixels = spec.space[-1]
        counted = spec.a.shape[0] * sizes.product(spec.space[:-1]) * (pixels + surplus)
    given = sizes.index("given", counted)
    line, pixel = given // (pixels + surplus), given % (pixels + surplus)
    ragged_rows = not sizes.divisible(counted, tile[0])

    def place() -> None:
        emitter.define(flat, "batch")
        emitter.define(given, clamped(emitter, "row", counted, ragged_rows))
        emitter.define(spec.row, emitter.size(line * pixels + sizes.minimum(pixel, pixels - 1)))
        for unit, position in zip(units, positions, strict=True):
            emitter.define(unit, clamped(emitter, position, columns // width, ragged_columns))

    def finish() -> None:
        for at, name in enumerate(ROW_STATISTICS if isinstance(spec, NormedGemmSpec) else ()):
            emitter.line(f"const float {name} = result[{lanes + at}];")
        for part, position in zip(stores, positions, strict=True):
            tests = [f"row < {emitter.size(counted)}"] if ragged_rows else []
            tests += [emitter.size(sizes.lt(pixel, pixels))] if surplus else []
            tests += [f"{position} < {emitter.size(columns // width)}"] if ragged_columns else []
            emitter.stores(part, " && ".join(tests))
            if second and second.is_moments:
                _write_moments(emitter, part, store_of(second.store, 0, 0), tests)
        if of_rows:
            emitter.stores(of_rows, f"column == 0 && row < {emitter.size(counted)}")

    emitter.exact = exact_nodes(roots)
    given_values = f"const {'float' if result.is_float else 'int'} *result" + ", u32 &largest" * watches_by_tile
    emitter.keeps_largest, emitter.nan_is_largest = watches_by_tile, spec.store.value.op == "finite"
    two_step_struct(emitter, "Epilogue", roots, place, given_values, finish)
    emitter.keeps_largest = False
    if watches_by_tile:
        with function(emitter, "void watch_tile(u32 largest", {}):
            if emitter.has_largest:
                emitter.report_overflow("nonfinite_halves(largest)")


def is_centred(spec: GemmSpec) -> bool:
    """Whether it needs the mean of each row of A, so that the zeros past the end of K would spoil it."""
    return isinstance(spec, NormedGemmSpec) and any(node.detail in (MEAN, VARIANCE) for node in spec.statistics())


def write_statistics(emitter: CudaEmitter, spec: GemmSpec, tile_rows: int) -> tuple[dict[str, object], list[str]]:
    """The constants and the template with which a GEMM finds the statistics of a folded norm, if it has one."""
    if not isinstance(spec, NormedGemmSpec):
        return {}, []
    if spec.moments:
        blocks = spec.k_extent // MOMENT_BLOCK
        block = sizes.index("block", blocks)
        with function(emitter, "Words<2> moments_of(int block, int row", {"block": block}):
            emitter.define(spec.row, clamped(emitter, "row", spec.rows, not sizes.divisible(spec.rows, tile_rows)))
            address = emitter.size((block * spec.rows + spec.row) * 2)
            emitter.line(f"return *(const Words<2> *)({emitter.buffer(spec.moments)} + {address});")
        return {"MOMENT_BLOCKS": blocks, "K_EXTENT": spec.k_extent}, ["block_moments"]
    widen = "from_float16(x)" if spec.a.slot.dtype.name == "float16" else "float_of_bits((u32)(x) << 16)"
    scan: dict[str, object] = {"SCANS_ROWS": True, "IS_CENTRED": is_centred(spec), "K_EXTENT": spec.k_extent}
    return scan | {"WIDEN(x)": widen}, ["moments"]


def _write_score(emitter: CudaEmitter, spec: AttentionSpec, tile_rows: int, tile_keys: int) -> None:
    """The struct `Score`, for a thread's eight of a block of scores. Its `row` and `column` count such blocks."""
    flat, unbatched = specs.flat_batch(spec.batch)
    rows, length = spec.q.shape[0], spec.k.shape[0]
    band, block = (sizes.index(name, sizes.ceildiv(n, SCORE_BLOCK)) for name, n in (("band", rows), ("block", length)))
    line, quad = sizes.index("line", 8), sizes.index("quad", 4)

    def score(right: int, lower: int, odd: int) -> Scalar:
        value = unbatched.scalar(spec.scored(scalars.operand(f"scores[{4 * right + 2 * lower + odd}]", F32)))
        row, pair = band * SCORE_BLOCK + 8 * lower + line, block * SCORE_BLOCK // 2 + 4 * right + quad
        key = sizes.minimum(2 * pair + odd, length - 1)
        if sizes.divisible(length, 2):
            key = 2 * sizes.minimum(pair, length // 2 - 1) + odd
        # Scores past the ends are dropped. So a load that stays in its buffer needs no clamp, and can be wide.
        found = [] if any(load.children for load in scalars.loads(value)) else scalars.loads(value)
        moved = {load: rewrite.substitute(load, (spec.row, spec.key), (row, 2 * pair + odd)) for load in found}
        wide = {load: new for load, new in moved.items() if all(map(_stays_inside, scalars.loads(new)))}
        inside = rewrite.binding((spec.row, spec.key), (sizes.minimum(row, rows - 1), key))
        return rewrite.Rewriter(inside, replace=wide).scalar(value).to(F32)

    roots = [score(*place) for place in itertools.product(range(2), repeat=3)]

    def place() -> None:
        emitter.define(flat, "batch")
        emitter.define(band, clamped(emitter, "row", specs.extent(band), not sizes.divisible(rows, tile_rows)))
        emitter.define(block, clamped(emitter, "column", specs.extent(block), not sizes.divisible(length, tile_keys)))
        emitter.define(line, emitter.let("i32", "threadIdx.x % 32 / 4"))
        emitter.define(quad, emitter.let("i32", "threadIdx.x % 4"))

    def finish() -> None:
        for at, value in enumerate(emitter.values(roots)):
            emitter.line(f"scores[{at}] = {value};")

    emitter.exact = exact_nodes(roots)
    two_step_struct(emitter, "Score", roots, place, "float *scores", finish)


def _stays_inside(load: Scalar) -> bool:
    return sizes.within(load.detail.indices[0], load.detail.source.count)


def _write_key_ranges(emitter: CudaEmitter, spec: AttentionSpec) -> None:
    flat, unbatched = specs.flat_batch(spec.batch)
    emitter.line("struct KeyRanges { int begin, end, plain_begin, plain_end; };")
    with function(emitter, "KeyRanges key_ranges(int batch, int row", {"batch": flat}):
        emitter.define(spec.row, clamped(emitter, "row", spec.q.shape[0], True))
        emitter.line(f"return {{{', '.join(emitter.values(list(map(unbatched.scalar, spec.key_ranges or ()))))}}};")


def write_softmax(emitter: CudaEmitter, spec: AttentionSpec, rows: int, keys: int, columns: int) -> dict[str, object]:
    """Writes what softmax.cuh calls, for tiles of this size, and gives its constants."""
    _write_score(emitter, spec, rows, keys)
    write_epilogue(emitter, spec, 8, (rows, columns))
    _write_key_ranges(emitter, spec)
    return {
        "HAS_RANGES": spec.key_ranges is not None,
        "RANGES_ARE_FIXED": all(load.detail.source.fixed for load in scalars.loads(*spec.key_ranges or ())),
        "QUERY_GROUP": QUERY_GROUP,
        "HAS_SCALE": spec.scale is not None,
        "SCALE": c.literal(spec.scale or 1.0, F32),
        "SOFTCAP": c.literal(spec.softcap or 0.0, F32),
        "KEYS": keys,
        "ZERO_NANS": spec.zero_nans,
        "PAIR": f"pair_{spec.q.slot.dtype.name}",
        "KEY_COUNT": f"(i32){emitter.size(spec.k.shape[0])}",
    }


def write_locate(
    emitter: CudaEmitter, spec: GemmSpec | AttentionSpec, rows: int, columns: int, alternating: bool = False
) -> Size:
    """The function that gives the tile at each position. Returns the number of tiles.

    Under a causal mask the last rows take longest. They start first, or are `alternating` with the first rows.
    """
    grid = (specs.volume(spec.batch), *map(sizes.ceildiv, _result_shape(spec), (rows, columns)))
    position = sizes.index("position", sizes.product(grid))
    emitter.line("struct Tile { int batch, row, column; };")
    with function(emitter, "Tile locate(int position", {}):
        is_ordered = isinstance(spec, AttentionSpec) and spec.is_causal
        emitter.define(position, "position" if is_ordered else emitter.directed("position", sizes.product(grid)))
        place = list(sizes.unflatten(position, grid))
        if alternating:
            place[1] = sizes.choose(place[1] % 2, place[1] // 2, grid[1] - 1 - place[1] // 2)
        elif isinstance(spec, AttentionSpec) and spec.is_causal:
            place[1] = grid[1] - 1 - place[1]
        batch, row, column = map(emitter.size, place)
        emitter.line(f"return {{(i32){batch}, (i32){row} * {rows}, (i32){column} * {columns}}};")
    return sizes.product(grid)


@functools.cache
def template(name: str) -> str:
    return (Path(__file__).parent / f"{name}.cuh").read_text()


def cluster_shape(blocks: int) -> str:
    return f"__cluster_dims__({blocks}, 1, 1)" if blocks > 1 else ""


def macros(**values: object) -> str:
    return "".join(f"#define {k} {int(v) if isinstance(v, bool) else v}\n" for k, v in values.items())


def source(
    label: str, emitter: CudaEmitter, constants: Mapping[str, object], before: Sequence[str], after: Sequence[str],
    functions: Sequence[str] = (),
) -> tuple[Source, list[Argument[Size]]]:  # fmt: skip
    """What the emitter has written, between templates, and the arguments for their PARAMETERS."""
    declared, arguments = emitter.signature()
    names = ", ".join(parameter for _, parameter in declared)
    text = macros(**constants, PARAMETERS=", ".join(map("".join, declared)), ARGUMENTS=names)
    text += "\n".join([*map(template, before), *functions, emitter.take_text(), *map(template, after)])
    return Source("cuda", label, text), arguments
