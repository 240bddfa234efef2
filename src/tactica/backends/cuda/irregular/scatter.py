"""Scatters whose updates may meet, in parallel and with the serial kernel's result, bit for bit.

Floats need their updates in order. So a stable sort groups the updates by their targets, and then one thread for each
target takes its own one after another. Integers give the same in any order, so they may use atomics.
Where an update replaces its target, an atomic maximum finds the last for each target, and only that one is stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tactica.backends import c_operations as c
from tactica.backends import specs
from tactica.backends.cuda import loops
from tactica.backends.cuda.emitter import CudaEmitter
from tactica.backends.cuda.families import CUDA, Request
from tactica.backends.specs import LoopSpec, Scratch, Slot, Store
from tactica.backends.tactics import Candidate, Implementation, joined
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.dtypes import I32, U32
from tactica.ir.primitives import Sort
from tactica.ir.sizes import Shape, Size

from .sort import Method, Sorter, methods
from .templates import MAX_LENGTH

_THREADS = 128
_FEW_UPDATES = 8
"""So few for each thread take no longer than further launches would."""
_BUSY_THREADS_PER_SM = 256
_ATOMICS = {"add": "atomicAdd", "max": "atomicMax", "min": "atomicMin"}


@dataclass(frozen=True)
class _Grouping:
    """Each point of `rows` is sorted on its own. The points of `across` share that sort, as a row's features do."""

    rows: Shape
    across: Shape
    key: Size
    """From 0 to below `limit`. Two updates of a row have the same target if and only if they have the same key."""
    limit: Size


def _grouping(spec: LoopSpec) -> _Grouping:
    address, serial = spec.store.address, sizes.free_in(spec.serial)
    moving = [term for term in sizes.terms(address) if any(atom.free & serial for atom in term[0])]
    key = sizes.polynomial(dict(moving))
    if len(moving) == 1:  # Its stride tells no targets apart.
        key = sizes.product(sizes.of_atom(atom) for atom in moving[0][0] if atom.varying)
    key //= max(sizes.content(key), 1)
    (low, high), used = sizes.extremes(key), sizes.free(key) | spec.store.mask.free
    rows = tuple(variable for variable in spec.variables if sizes.free(variable) <= used)
    return _Grouping(rows, tuple(v for v in spec.variables if v not in rows), key - low, high - low + 1)


def _by_atomics(spec: LoopSpec, request: Request) -> Implementation:
    points, dtype = (*spec.serial, *spec.variables), spec.store.slot.dtype
    emitter, count = CudaEmitter(request.options, dtype), specs.volume(points)
    thread = loops.thread_index(count, _THREADS, emitter)
    store = spec.store.rewritten(rewrite.Rewriter(specs.point_at(points, thread)))
    loops.begin(emitter, [store], early=False)
    value, mask = emitter.values([store.value, store.mask])
    kind = f"u{dtype.bits}" if spec.combine == "add" else c.storage_type(dtype)
    target = f"({kind} *){emitter.buffer(store.slot)} + {emitter.size(store.address)}"
    emitter.line(f"if ({mask}) {_ATOMICS[str(spec.combine)]}({target}, ({kind}){value});")
    blocks = sizes.ceildiv(count, _THREADS) * spec.active
    return loops.kernel("scatter_atomics", emitter, request.options, request.target, blocks, _THREADS)


def _last_wins(spec: LoopSpec, request: Request) -> Implementation:
    grouping, scratch, store = _grouping(spec), Scratch(spec), spec.store
    row, update = (specs.position_of(part) for part in (grouping.rows, spec.serial))
    winners = scratch.take(I32, specs.volume(grouping.rows) * grouping.limit)
    claim = Store(winners, row * grouping.limit + grouping.key, scalars.of_size(update, I32), store.mask)
    clearing = LoopSpec((*grouping.rows, *spec.serial), replace(claim, value=scalars.const(0, I32)))
    wins = store.mask & scalars.equal(winners.load(claim.address), claim.value)
    others, contiguous = specs.split_contiguous(spec)
    parts = [
        request.loop(clearing),
        _by_atomics(LoopSpec(grouping.rows, claim, spec.serial, "max"), request),
        request.loop(LoopSpec((*others, *spec.serial, *contiguous), replace(store, mask=wins))),
    ]
    return _guarded(joined(parts, scratch.sizes), spec, sizes.le(specs.volume(spec.serial), MAX_LENGTH))


def _guarded(made: Implementation, spec: LoopSpec, *conditions: Size) -> Implementation:
    """The serial kernel takes the shapes with nothing to do."""
    return made.guarded(*conditions, spec.active, sizes.ge(specs.volume(spec.variables), 1))


def _combining(spec: LoopSpec, grouping: _Grouping, order: Slot, ends: Slot, request: Request) -> Implementation:
    """A thread for each place in a sorted row and each vector of `across`. Only those at the start of a run work."""
    slot, length, width = spec.store.slot, specs.volume(spec.serial), specs.volume(grouping.across)
    lanes = next(n for n in (4, 2, 1) if sizes.divisible(width, n))
    box = specs.volume(grouping.rows), length, width // lanes
    emitter, count = CudaEmitter(request.options, slot.dtype), sizes.product(box)
    row, place, run = sizes.unflatten(loops.thread_index(count, _THREADS, emitter), box)

    def stores_of(update: Size) -> list[Store]:
        point = specs.point_at(grouping.rows, row) | specs.point_at(spec.serial, update)
        points = (point | specs.point_at(grouping.across, run * lanes + lane) for lane in range(lanes))
        return [spec.store.rewritten(rewrite.Rewriter(at)) for at in points]

    head, update = sizes.index("head", length), sizes.index("update", length)
    targets, updates = [store.address for store in stores_of(head)], [store.value for store in stores_of(update)]
    loops.begin(emitter, stores_of(head) + stores_of(update), early=False)
    emitter.line(f"const i32 end = {emitter.buffer(ends)}[{emitter.size(row * length + place)}];")
    emitter.line("if (!end) return;")
    emitter.line(f"const i32 *order = {emitter.buffer(order)} + {emitter.size(row * length)};")
    emitter.line(f"const i32 start = {emitter.size(place)}, head = order[start];")
    emitter.define(head, "head")
    held, totals = c.value_type(slot.dtype), [f"total{lane}" for lane in range(lanes)]
    for total, before in zip(totals, emitter.values([slot.load(address) for address in targets]), strict=True):
        emitter.line(f"{held} {total} = {before};")
    emitter.line("#pragma unroll 8")
    with emitter.scope("for (i32 at = start; at < end; ++at)"):
        emitter.define(update, emitter.let("i32", "order[at]"))
        for total, value in zip(totals, emitter.values(updates), strict=True):
            combined = emitter.let(held, emitter.combined(str(spec.combine), slot.dtype, total, value))
            emitter.line(f"{total} = {c.decoded(slot.dtype, c.encoded(slot.dtype, combined))};")
    results = (scalars.operand(total, slot.dtype.compute) for total in totals)
    emitter.stores([Store(slot, address, result) for address, result in zip(targets, results, strict=True)])
    blocks = sizes.ceildiv(count, _THREADS)
    return loops.kernel("combine_runs", emitter, request.options, request.target, blocks, _THREADS)


def _render(spec: LoopSpec, grouping: _Grouping, sort: Sort, method: Method, request: Request) -> Implementation:
    scratch, total, points = Scratch(spec), sort.rows * sort.length, (*grouping.rows, *spec.serial)
    keys, order, ends = (scratch.take(dtype, total) for dtype in (U32, I32, I32))
    # An update that is masked out gets a key past all targets.
    key = scalars.select(spec.store.mask, scalars.of_size(grouping.key, U32), scalars.of_size(grouping.limit, U32))
    keying = request.loop(LoopSpec(points, Store(keys, specs.position_of(points), key)))
    method(sorter := Sorter(sort, order, (keys,), scratch, request))
    sorter.add(
        "find_runs(keys, order, total, length, limit, ends);", sizes.ceildiv(total, _THREADS), _THREADS,
        keys=keys, order=order, total=total, length=sort.length, limit=grouping.limit, ends=ends,
    )  # fmt: skip
    made = joined([keying, sorter.implementation(), _combining(spec, grouping, order, ends, request)], scratch.sizes)
    return _guarded(made, spec, sizes.le(total, MAX_LENGTH), sizes.lt(grouping.limit, 2**32))


@CUDA.offers(LoopSpec, order=-1)
def _parallel_scatters(spec: LoopSpec, request: Request) -> Iterator[Candidate]:
    length = specs.volume(spec.serial)
    if sizes.hi(length) <= _FEW_UPDATES or any(slot.dtype.is_complex for slot in specs.slots_of(spec)):
        return
    if spec.combine is None:
        yield Candidate("cuda", "scatter last", partial(_last_wins, spec, request))
        return
    if spec.combine in _ATOMICS and spec.store.slot.dtype.is_integer and spec.store.slot.dtype.bits >= 32:
        yield Candidate("cuda", "scatter atomics", partial(_by_atomics, spec, request))
        return
    if request.options.point(specs.volume(spec.variables)) >= _BUSY_THREADS_PER_SM * request.target.processors:
        return  # The serial kernel fills the card.
    grouping = _grouping(spec)
    sort = Sort(specs.volume(grouping.rows), length, length)
    for name, method in methods(sort, min(max(sizes.hi(grouping.limit), 1).bit_length(), 32), False, request):
        yield Candidate("cuda", f"scatter {name}", partial(_render, spec, grouping, sort, method, request))
