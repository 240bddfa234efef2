"""Loops as CUDA kernels. A schedule is applied by rewriting the body, whose simplification finds the wide accesses."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tactica.backends import specs
from tactica.backends.specs import LoopSpec, Store
from tactica.backends.tactics import NAME, Implementation, KernelOptions, PendingLaunch
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import CudaKernel

from .emitter import CudaEmitter, PlainSource, exact_nodes, moved_bytes
from .target import Target

_MAX_HELD = 32
"""The most elements of a row that a thread keeps in registers."""
MAX_HELD_ROWS = 8
_MAX_EARLY_ELEMENTS = 16 << 10
"""A block that holds more has no registers left to load their weights ahead."""
_WARP = 32
_EXCHANGE_BYTES = 8 << 10
_STREAM_BYTES = 128 << 20
"""A loop this long gains more from a full L1 cache, where loads in flight wait, than from overlapping others."""


@dataclass(frozen=True)
class Schedule:
    """Each thread takes `lanes` neighbouring elements. A group of `group_size` threads shares each reduction."""

    lanes: int = 1
    threads: int = 256
    group_size: int = 1
    by_rows: bool = False
    """Whether a group's threads and lanes lie along the reduction, rather than across the outputs."""
    axis: int | None = None
    """A second variable, of which each thread takes `depth` neighbouring values, and a warp `weave` such runs."""
    depth: int = 1
    weave: int = 1
    patch: int = 1
    """The side of a square of warps that are numbered together."""

    def __str__(self) -> str:
        if self.axis is not None:
            return f"tiles v{self.lanes} t{self.threads} axis{self.axis} d{self.depth} w{self.weave} p{self.patch}"
        if self.group_size == 1:
            return f"pointwise v{self.lanes} t{self.threads}"
        return f"{'rows' if self.by_rows else 'columns'} v{self.lanes} t{self.threads} g{self.group_size}"


def _stores_of_run(spec: LoopSpec, variables: Shape, run: Size, lanes: int) -> list[Store]:
    points = (specs.point_at(variables, run * lanes + lane) for lane in range(lanes))
    return [store for point in points for store in spec.rewritten(rewrite.Rewriter(point)).stores]


class _ThreadGroup:
    """Spreads ranges over the threads of a group."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.lanes = schedule, schedule.lanes if schedule.by_rows else 1
        self.member = sizes.index("member", schedule.group_size)

    def spread(self, variables: Shape, name: str) -> tuple[Shape, list[tuple[dict[sizes.Atom, Size], Size]]]:
        """A variable to loop over, if one is needed, and the values and mask of each element that a trip takes."""
        length, group_size = specs.volume(variables), self._schedule.group_size
        lanes = self.lanes if sizes.divisible(length, self.lanes) else 1
        trips = sizes.ceildiv(length // lanes, group_size)
        held = sizes.hi(trips) * lanes <= (_MAX_HELD if self._schedule.by_rows else MAX_HELD_ROWS)
        turns = list(range(max(sizes.hi(trips), 1))) if held else [sizes.index(name, trips)]
        starts = [turn * group_size + self.member for turn in turns]
        elements = [
            (specs.point_at(variables, s * lanes + lane), sizes.lt(s, length // lanes))
            for s in starts
            for lane in range(lanes)
        ]
        return () if held else tuple(turns), elements

    def shared_reductions(self, roots: Sequence[Scalar]) -> dict[Scalar, Scalar]:
        schedule = self._schedule
        stride = 1 if schedule.by_rows else schedule.threads // schedule.group_size
        done: dict[Scalar, Scalar] = {}
        for node in specs.outer_reductions(*roots):
            kind, variables = node.detail
            looped, elements = self.spread(variables, f"turn_{variables[0]!r}")
            nothing = scalars.identity(kind, node.dtype)
            terms = (
                scalars.select(mask, rewrite.Rewriter(at, replace=done, mask=mask).scalar(node.args[0]), nothing)
                for at, mask in elements
            )
            own = scalars.reduce(kind, looped, _tree(kind, list(terms)))
            done[node] = scalars.node("across_threads", node.dtype, (own,), (kind, schedule.group_size, stride))
        return done


def _tree(kind: str, terms: list[Scalar]) -> Scalar:
    half = len(terms) // 2
    return scalars.apply(kind, _tree(kind, terms[:half]), _tree(kind, terms[half:])) if half else terms[0]


def kernel(
    label: str, emitter: CudaEmitter, options: KernelOptions, target: Target, grid: Size, threads: int
) -> Implementation:
    declared, arguments = emitter.signature()
    head = f'extern "C" __global__ __launch_bounds__({threads}) void {NAME}({", ".join(map("".join, declared))}) {{'
    streams = moved_bytes(emitter.slots.values(), options) >= _STREAM_BYTES
    source = PlainSource("cuda", label + "_stream" * streams, "\n".join([head, emitter.take_text(), "}\n"]))
    launch = CudaKernel((grid,), threads, tuple(arguments), dependent_launch=target.overlaps, prefers_l1=streams)
    return Implementation((PendingLaunch(launch, source),), emitter.guard)


def begin(emitter: CudaEmitter, stores: Sequence[Store], early: bool = True) -> None:
    roots = [root for store in stores for root in store.roots()]
    emitter.exact = exact_nodes(roots)
    if early:
        emitter.load_weights(roots)
    emitter.line("wait_for_previous();")
    emitter.line("let_next_start();")


def thread_index(count: Size, threads: int, emitter: CudaEmitter) -> Size:
    thread, kind = sizes.index("thread", count), emitter.index_type(count + threads)
    block = emitter.directed("blockIdx.x", sizes.ceildiv(count, threads))
    emitter.line(f"const {kind} thread = ({kind}){block} * {threads} + threadIdx.x;")
    emitter.line(f"if (thread >= {emitter.size(count)}) return;")
    emitter.define(thread, "thread")
    return thread


def _pointwise(spec: LoopSpec, schedule: Schedule, emitter: CudaEmitter) -> Size:
    count, lanes = specs.volume(spec.variables) // schedule.lanes, schedule.lanes
    thread = thread_index(count, schedule.threads, emitter)
    stores = _stores_of_run(spec, spec.variables, thread, lanes)
    begin(emitter, stores, early=not spec.serial)
    if spec.serial or spec.combine:
        with emitter.loops(spec.serial):
            emitter.store(stores[0], spec.combine)
    else:
        emitter.stores(stores)
    return sizes.ceildiv(count, schedule.threads)


def _tiled(spec: LoopSpec, schedule: Schedule, emitter: CudaEmitter) -> Size:
    """A thread's tile shares what does not change along the second variable, or turns a transpose in registers."""
    axis, (lanes, depth, weave) = schedule.axis, (schedule.lanes, schedule.depth, schedule.weave)
    assert axis is not None
    extents = list(map(specs.extent, spec.variables))
    counts = sizes.ceildiv(extents[axis], depth), extents[-1] // lanes
    # Warps that run together cover a square, so that both the reads and the writes use long runs of memory.
    warps = [schedule.patch if sizes.hi(n) >= 4 * schedule.patch * weave else 1 for n in counts]
    in_warp = (weave, _WARP // weave) if weave > 1 else (1, 1)
    spans = [count * lanes_of for count, lanes_of in zip(warps, in_warp, strict=True)]
    grid = list(extents)
    grid[axis], grid[-1] = map(sizes.ceildiv, counts, spans)
    count = sizes.product((*grid, *spans))
    *position, row, column, down, across = sizes.unflatten(
        thread_index(count, schedule.threads, emitter), (*grid, *warps, *in_warp)
    )
    down, across = row * in_warp[0] + down, column * in_warp[1] + across
    for at, within, span, length in zip((axis, -1), (down, across), spans, counts, strict=True):
        run = position[at] * span + within
        if not sizes.divisible(length, span):
            emitter.line(f"if ({emitter.size(run)} >= {emitter.size(length)}) return;")
        position[at] = sizes.index(f"run{at + 1}", length)
        emitter.define(position[at], emitter.size(run))
    stores = []
    for step, lane in itertools.product(range(depth), range(lanes)):
        point = list(position)
        point[axis], point[-1] = position[axis] * depth + step, position[-1] * lanes + lane
        mask = sizes.lt(point[axis], extents[axis])
        stores += [store.at(rewrite.binding(spec.variables, point), mask) for store in spec.stores]
    begin(emitter, stores)
    emitter.stores(stores)
    return sizes.ceildiv(count, schedule.threads)


def _cooperative(spec: LoopSpec, schedule: Schedule, emitter: CudaEmitter) -> Size:
    rows, across = specs.rows_and_across(spec) if schedule.by_rows else (spec.variables, ())
    group, groups = _ThreadGroup(schedule), schedule.threads // schedule.group_size
    lanes = 1 if schedule.by_rows else schedule.lanes
    count = specs.volume(rows) // lanes
    row, kind = sizes.index("row", count), emitter.index_type(count + groups)
    own, member = (
        (f"/ {schedule.group_size}", f"% {schedule.group_size}") if schedule.by_rows else (f"% {groups}", f"/ {groups}")
    )
    emitter.exchange_bytes = max(8 * schedule.threads, _EXCHANGE_BYTES if lanes > 1 else 0)
    emitter.threads = schedule.threads
    emitter.line(f"__shared__ __align__(16) u8 shared[{emitter.exchange_bytes}];")
    block = emitter.directed("blockIdx.x", sizes.ceildiv(count, groups))
    emitter.line(
        f"const {kind} wanted = ({kind}){block} * {groups} + threadIdx.x {own}, member = threadIdx.x {member};"
    )
    # Groups past the end repeat the last row, since every thread must reach the barriers.
    emitter.line(f"const {kind} row = wanted < {emitter.size(count)} ? wanted : {emitter.size(count)} - 1;")
    emitter.define(row, "row")
    emitter.define(group.member, "member")
    stores = _stores_of_run(spec, rows, row, lanes)
    shared = group.shared_reductions([root for store in stores for root in store.roots()])
    looped, elements = group.spread(across, "turn")
    stores = [store.at(point, mask, shared) for store in stores for point, mask in elements]
    begin(emitter, stores, early=not looped and len(stores) * schedule.threads <= _MAX_EARLY_ELEMENTS)
    if looped:
        emitter.values(list(shared.values()))
        emitter.hoist([store.value for store in stores], looped)
    with emitter.loops(looped):
        emitter.stores(stores, "row == wanted")
    return sizes.ceildiv(count, groups)


def render(spec: LoopSpec, schedule: Schedule, target: Target, options: KernelOptions) -> Implementation:
    emitter = CudaEmitter.of(spec, options)
    write = _cooperative if schedule.group_size > 1 else _pointwise if schedule.axis is None else _tiled
    blocks = write(spec, schedule, emitter)
    grid = blocks * spec.active * sizes.ge(specs.volume((*spec.variables, *spec.serial)), 1)
    return kernel(str(schedule).partition(" ")[0], emitter, options, target, grid, schedule.threads)
