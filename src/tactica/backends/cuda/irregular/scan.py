"""Tactics for `Scan` and `Compact`, which share scan.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tactica.backends import c_operations as c
from tactica.backends.cuda.families import CUDA, Request
from tactica.backends.portable import total_type
from tactica.backends.specs import PrimitiveSpec, Scratch, Slot
from tactica.backends.tactics import Candidate, Implementation
from tactica.ir import sizes
from tactica.ir.primitives import Compact, Scan
from tactica.ir.sizes import Size

from .templates import MAX_LENGTH, TRIED, header, launch

_THREADS = 256
_THREADS_PER_SM = 2048
_MOST_PARTS = {1: 64, 32: 256, _THREADS: 2048}
"""By group size. Each part adds up the totals of all those before it, so their number must stay small."""
_MOST_UNSPLIT_TILES = 4
"""A row this short is done sooner by one thread group than by two kernels."""
_COALESCED_COLUMNS = 16
_LONGEST_WARP_ROW = 4096
_OPS = {"add": "Sum", "mul": "Product", "max": "UnsignedMax"}


@dataclass(frozen=True)
class _Tiling:
    """A group of threads takes a part of a row. Each of them holds `items` vectors of `vector` elements at a time."""

    group_size: int
    items: int
    vector: int

    def __str__(self) -> str:
        return f"scan g{self.group_size} i{self.items} v{self.vector}"


def _tilings(scan: Scan, itemsize: int, request: Request) -> Iterator[_Tiling]:
    outer, length, inner = request.options.point.all((scan.outer, scan.length, scan.inner))
    widths = (n for n in (4, 2) if n * itemsize <= 16 and sizes.divisible(scan.length, n))
    vector = next(widths, 1) if scan.inner == 1 and not scan.reverse else 1
    warps_fill = outer * inner >= 8 * request.target.processors and length <= _LONGEST_WARP_ROW
    group_sizes = [32, _THREADS] if warps_fill or sizes.hi(scan.length) <= 256 else [_THREADS, 32]
    if scan.inner != 1:
        group_sizes.insert(0 if inner >= _COALESCED_COLUMNS else 1, 1)
    most = 4 if vector > 1 else 8
    first, *others = group_sizes
    for size, items in [(first, most), (first, 2 * most), *((size, most) for size in others)]:
        yield _Tiling(size, min(items, sizes.power_of_two(-(-sizes.hi(scan.length) // (size * vector)))), vector)


def _render(spec: PrimitiveSpec, scan: Scan, tiling: _Tiling, request: Request) -> Implementation:
    (x,), rows, compacts = spec.inputs, scan.outer * scan.inner, isinstance(spec.operation, Compact)
    tile, total = tiling.group_size * tiling.items * tiling.vector, total_type(x.dtype)
    tiles = sizes.maximum(sizes.ceildiv(scan.length, tile), 1)
    filling = request.target.processors * _THREADS_PER_SM // tiling.group_size // sizes.maximum(rows, 1)
    wanted = sizes.clamp(filling * sizes.lt(_MOST_UNSPLIT_TILES, tiles), 1, _MOST_PARTS[tiling.group_size])
    per_part = sizes.maximum(sizes.ceildiv(tiles, wanted), 1)
    parts = sizes.ceildiv(tiles, per_part)
    groups, scratch = rows * parts, Scratch(spec)
    conversions = {
        "TERM(x)": "(x != 0)" if compacts else c.decoded(x.dtype, "x"),
        "RESULT(x)": c.encoded(x.dtype, f"({c.value_type(x.dtype)})x"),
    }
    before = header(
        "scan", GROUP_SIZE=tiling.group_size, ITEMS=tiling.items, VECTOR=tiling.vector, REVERSE=scan.reverse,
        Stored=c.storage_type(x.dtype), Total=c.storage_type(total), Op=_OPS[scan.combine], **conversions,
    )  # fmt: skip
    given: dict[str, Slot | Size] = {"x": x, "totals": scratch.take(total, groups), "groups": groups}
    given |= {"length": scan.length, "inner": scan.inner, "span": per_part * tile, "parts": parts}
    common = f"Part(length, {1 if scan.inner == 1 else 'inner'}, span, parts), groups, x, totals"
    blocks = sizes.ceildiv(groups, _THREADS // tiling.group_size)
    launches = []
    if (splits := sizes.lt(1, parts)) != 0:
        call = f"total_parts({common});"
        launches.append(launch(request, "total_parts", before, call, blocks * splits, _THREADS, given))
    outputs = dict(zip(("y", "counts"), spec.outputs, strict=False))
    call = f"{'compact' if compacts else f'scan<{int(scan.exclusive)}>'}({common}, {', '.join(outputs)});"
    launches.append(launch(request, spec.operation.kind, before, call, blocks, _THREADS, given | outputs))
    guard = sizes.le(scan.length, MAX_LENGTH), sizes.le(rows, MAX_LENGTH)
    return Implementation(tuple(launches), guard, scratch.sizes)


@CUDA.offers(PrimitiveSpec)
def _scans(spec: PrimitiveSpec, request: Request) -> Iterator[Candidate]:
    scan = spec.operation
    if isinstance(scan, Compact):
        scan = Scan(scan.rows, scan.length, 1, "add")
    if isinstance(scan, Scan):
        tilings = dict.fromkeys(_tilings(scan, spec.inputs[0].dtype.itemsize, request))
        for one in list(tilings)[: request.count(TRIED)]:
            yield Candidate("cuda", str(one), partial(_render, spec, scan, one, request))
