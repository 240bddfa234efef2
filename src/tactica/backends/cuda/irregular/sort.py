"""Tactics for `Sort`: a merge sort, a radix sort, and a radix select ahead of the merge sort. See sort.cuh.

Each holds at every length. A pass that a shorter row does not need gets no blocks, and so is not launched.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from tactica.backends import c_operations as c
from tactica.backends.cuda.families import CUDA, Request
from tactica.backends.specs import PrimitiveSpec, Scratch, Slot
from tactica.backends.tactics import Candidate, Implementation, PendingLaunch
from tactica.ir import sizes
from tactica.ir.dtypes import U32, U64
from tactica.ir.primitives import Sort
from tactica.ir.sizes import Size

from .templates import MAX_LENGTH, TRIED, header, launch

_THREADS = 256
_LONGEST_RUN = 2048
_MERGE_WAYS = 8
_DIGITS = 256
_RADIX_LENGTH = 1 << 13
"""The shortest row for which a radix sort may win."""
_RADIX_ITEMS_PER_PASS = 1 << 16
"""With this many items for each of its passes, a radix sort is the likelier winner."""
_SELECTIVE = 8
"""A select pays where a row is this many times longer than what is kept of it."""
_SHORTEST_SELECT = 512


@dataclass
class Sorter:
    """Collects the launches of one sort."""

    sort: Sort
    order: Slot
    inputs: tuple[Slot, ...]
    scratch: Scratch
    request: Request
    launches: list[PendingLaunch] = field(default_factory=list)

    def implementation(self) -> Implementation:
        return Implementation(tuple(self.launches), (sizes.le(self.sort.length, MAX_LENGTH),), self.scratch.sizes)

    def add(self, call: str, blocks: Size, threads: int, reads_items: bool = False, **given: Slot | Size) -> None:
        """Launch a call of a function of sort.cuh."""
        key, position = (c.storage_type(slot.dtype) for slot in (self.inputs[0], self.order))
        before = header("sort", Key=key, Position=position, HAS_COUNTS=len(self.inputs) > 1, FROM_ITEMS=reads_items)
        label, blocks = call.partition("(")[0].partition("<")[0], blocks * sizes.ge(self.sort.keep, 1)
        self.launches.append(launch(self.request, label, before, call, blocks, threads, given))

    def _over_rows(
        self, call: str, items: Slot | None, length: Size, blocks: Size, threads: int, **given: Slot | Size
    ) -> None:
        """The call reads `rows`, which are an earlier kernel's items, or else the keys."""
        arrays = dict(zip(("keys", "positions", "row_counts"), self.inputs, strict=False))
        arrays |= {"items": items} if items else {}
        fields = ["keys", "positions, row_counts" if self.inputs[1:] else "nullptr, nullptr"]
        fields += ["(Item *)items" if items else "nullptr", "length", "1" if self.sort.words == 1 else "words"]
        call = call.replace("(rows", f"(Rows{{{', '.join(fields)}}}")
        named: dict[str, Slot | Size] = {**arrays, "length": length, "words": self.sort.words, "keep": self.sort.keep}
        self.add(call, blocks, threads, items is not None, **named, **given)

    def _items(self, length: Size) -> Slot:
        return self.scratch.take(U64, self.sort.rows * length * (self.inputs[0].dtype.itemsize // 4))

    def merge(self, run: int, items: Slot | None = None, length: Size | None = None) -> None:
        """Sort the keys, or rows of so many items, in runs, and then merge those."""
        rows, length = self.sort.rows, self.sort.length if length is None else length
        if sizes.hi(length) <= run:
            run = max(sizes.power_of_two(sizes.hi(length)), 2)
            tile = max(run, 2 * _THREADS)
        else:
            tile = run
        runs, spare = (self._items(length * sizes.lt(shortest, length)) for shortest in (run, run * _MERGE_WAYS))
        blocks = sizes.ceildiv(rows * sizes.ceildiv(length, run), tile // run)
        call = f"sort_runs<{run}>(rows, row_count, keep, (Item *)runs, order);"
        self._over_rows(call, items, length, blocks, tile // 2, row_count=rows, runs=runs, order=self.order)
        while run < min(sizes.hi(length), MAX_LENGTH):
            threads = sizes.ceildiv(length, run) * sizes.minimum(run, self.sort.keep)
            per_row = sizes.ceildiv(threads, _THREADS) * sizes.lt(run, length)
            call = f"merge_runs<{_MERGE_WAYS}>(rows, run, keep, (Item *)merged, order);"
            self._over_rows(call, runs, length, rows * per_row, _THREADS, run=run, merged=spare, order=self.order)
            runs, spare, run = spare, runs, run * _MERGE_WAYS

    def select(self, span: int, threads: int, twice: bool) -> None:
        """Keep the least of each span of a row, and with `twice` the least of those. Then sort what is left."""
        rows, keep, length = self.sort.rows, self.sort.keep, self.sort.length
        call, each = "select_least(rows, span, keep, left, (Item *)survivors);", sizes.maximum(span, 4 * keep)
        left = length // each * keep + sizes.minimum(length % each, keep)
        survivors, parts = self._items(left), sizes.ceildiv(length, each)
        self._over_rows(call, None, length, rows * parts, threads, span=each, left=left, survivors=survivors)
        if twice:
            items, survivors = survivors, self._items(keep)
            self._over_rows(call, items, left, rows, 1024, span=left, left=keep, survivors=survivors)
        self.merge(1024, survivors, keep if twice else left)

    def radix(self, bits: int, each: int) -> None:
        """A thread holds `each` items."""
        rows, length = self.sort.rows, self.sort.length
        tiles = sizes.ceildiv(length, _DIGITS * each)
        counts, totals = self.scratch.take(U32, rows * _DIGITS * tiles), self.scratch.take(U32, rows * _DIGITS)
        buffers = [self._items(length * (bits > passed)) for passed in (8, 16)]
        count = f"count_digits<{each}>(rows, shift, counts);"
        distribute = f"distribute<{each}>(rows, shift, counts, totals, is_last, keep, (Item *)moved, order);"
        items = None
        for turn, shift in enumerate(range(0, bits, 8)):
            self._over_rows(count, items, length, rows * tiles, _DIGITS, shift=shift, counts=counts)
            call = "scan_counts(tiles, counts, totals);"
            self.add(call, rows * _DIGITS, _DIGITS, tiles=tiles, counts=counts, totals=totals)
            self._over_rows(
                distribute, items, length, rows * tiles, _DIGITS, shift=shift, counts=counts, totals=totals,
                is_last=int(shift + 8 >= bits), moved=buffers[turn % 2], order=self.order,
            )  # fmt: skip
            items = buffers[turn % 2]


Method = Callable[[Sorter], None]


def _selections(sort: Sort, request: Request) -> Iterator[tuple[str, Method]]:
    rows, length, keep = request.options.point.all((sort.rows, sort.length, sort.keep))
    if length < max(_SELECTIVE * keep, _SHORTEST_SELECT):
        return
    # A span is long enough to leave few survivors, and no shorter than it takes to give each SM a few blocks.
    usual = max(math.isqrt(length * keep) // 2, rows * length // (4 * request.target.processors), 4096)
    for span in dict.fromkeys(sizes.power_of_two(min(wish, length)) for wish in (usual, 2 * usual, usual // 2)):
        threads, twice = min(max(span // 8, _THREADS), 1024), -(-length // span) * keep > max(1024, keep)
        yield f"select s{span}{' twice' * twice}", partial(Sorter.select, span=span, threads=threads, twice=twice)


def methods(sort: Sort, bits: int, is_compacted: bool, request: Request) -> list[tuple[str, Method]]:
    """Those to try, each with its name, the most promising first. No key has more than its lowest `bits` set."""
    rows, length = request.options.point.all((sort.rows, sort.length))
    runs = [_LONGEST_RUN] if sizes.hi(sort.length) <= _LONGEST_RUN else [1024, _LONGEST_RUN, 512]
    if 1024 * _MERGE_WAYS < length <= _LONGEST_RUN * _MERGE_WAYS:  # Longer runs then save a pass.
        runs = [_LONGEST_RUN, 512, 1024]
    merges = [(f"merge r{run}", partial(Sorter.merge, run=run)) for run in runs]
    families: list[list[tuple[str, Method]]] = [list(merges)]
    if sort.words == 1 and length >= _RADIX_LENGTH:
        counts = (8, 16) if bits <= 32 else (8,)
        radixes = [(f"radix i{each}", partial(Sorter.radix, bits=bits, each=each)) for each in counts]
        is_likelier = not is_compacted and rows * length >= _RADIX_ITEMS_PER_PASS * -(-bits // 8)
        families.insert(0 if is_likelier else 1, list(radixes))
    if sort.words == 1 and not is_compacted:
        families.insert(0, list(_selections(sort, request)))
    in_turn = dict(family[turn] for turn in range(3) for family in families if turn < len(family))
    return list(in_turn.items())[: request.count(TRIED)]


@CUDA.offers(PrimitiveSpec)
def _sorts(spec: PrimitiveSpec, request: Request) -> Iterator[Candidate]:
    if not isinstance(sort := spec.operation, Sort):
        return

    def render(method: Method) -> Implementation:
        method(sorter := Sorter(sort, spec.outputs[0], spec.inputs, Scratch(spec), request))
        return sorter.implementation()

    for name, method in methods(sort, spec.inputs[0].dtype.bits, len(spec.inputs) > 1, request):
        yield Candidate("cuda", name, partial(render, method))
