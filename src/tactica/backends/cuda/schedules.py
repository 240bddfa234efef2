"""Proposes schedules for a loop, the most promising first."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tactica.backends import specs
from tactica.backends.specs import LoopSpec
from tactica.backends.tactics import KernelOptions
from tactica.ir import scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size

from .loops import MAX_HELD_ROWS, Schedule
from .target import Target

_MAX_UNROLLED_NODES = 2500
_MAX_PIXEL_NODES = 8000
"""More is allowed where a thread takes a whole short axis, since much of that simplifies away."""
_SHORT_AXIS = 32
_SHORT_REDUCTION = 32
_VECTOR_BYTES = 16
_SHARED_ROWS = 4


def _power_of_two(at_least: float, low: int, high: int) -> int:
    return min(max(sizes.power_of_two(int(at_least)), low), high)


def _lane_counts(spec: LoopSpec, length: Size, limit: int = 8) -> list[int]:
    """The lane counts that divide a length and keep the kernel small, the largest first."""
    nodes = len(scalars.walk(*spec.roots()))
    usable = [n for n in (8, 4, 2) if n <= limit and sizes.divisible(length, n) and n * nodes <= _MAX_UNROLLED_NODES]
    return [*usable, 1] if length != 0 else [1]


def pointwise_schedules(spec: LoopSpec, target: Target, options: KernelOptions) -> list[Schedule]:
    if spec.serial or spec.combine:
        return [Schedule(threads=64)]
    count, itemsize = specs.volume(spec.variables), spec.store.slot.dtype.itemsize
    inner = specs.extent(spec.variables[-1]) if spec.variables else 1
    total = options.point(count)

    def rank(lanes: int) -> tuple[bool, ...]:
        fills = total // lanes >= 128 * target.processors or lanes <= 2
        return not sizes.divisible(inner, lanes), not fills, lanes * itemsize > 16

    def threads(each: int) -> int:
        return 256 if total // each >= 512 * target.processors else 128

    plain = [Schedule(lanes, threads(lanes)) for lanes in sorted(_lane_counts(spec, count), key=rank)]
    if spec.store.value.reduces:
        return plain
    nodes = scalars.walk(*spec.roots())
    likely, others = list[Schedule](), list[Schedule]()
    for axis, variable in list(enumerate(spec.variables))[::-1]:
        extent = specs.extent(variable)
        if not isinstance(extent, int) or extent > _SHORT_AXIS or extent * len(nodes) > _MAX_PIXEL_NODES:
            continue
        # Taking a whole short axis settles the tests on it, and shares all that does not depend on it.
        tested = any(sizes.free(variable) & atom.free for node in nodes for atom in _compound_atoms(node))
        shared = sum(node.varying and not sizes.free(variable) & node.free for node in nodes)
        if (tested or 3 * shared > len(nodes)) and len(spec.variables) > 1:
            found = likely if total // extent >= 128 * target.processors else others
            if variable is spec.variables[-1]:
                found.append(Schedule(extent, threads(extent)))
            else:
                for lanes in [
                    n for n in _lane_counts(spec, inner, 4) if n * extent * len(nodes) <= _MAX_UNROLLED_NODES
                ][:1]:
                    others.append(Schedule(lanes, threads(extent * lanes), axis=axis, depth=extent))
                found.append(Schedule(1, threads(extent), axis=axis, depth=extent))
    sharing = _sharing_columns(spec, plain[0].lanes)
    fills = total // (plain[0].lanes * _SHARED_ROWS) >= 256 * target.processors
    first = [*likely[:2], *_transposing(spec, options), *(sharing if fills else ()), plain[0], *sharing]
    first += _gathering_across(spec)
    return list(dict.fromkeys([*first, *others[:2], *plain[1:], *likely[2:], *others[2:]]))


def _compound_atoms(node: Scalar) -> Iterator[sizes.Atom]:
    return (
        atom for size in scalars.own_sizes(node) for atom in sizes.atoms(size) if atom.kind not in ("index", "data")
    )


def _sharing_columns(spec: LoopSpec, lanes: int) -> list[Schedule]:
    """For a loop that reads several values for each column, such as a norm's scales: a thread's rows share them."""
    if len(spec.variables) < 2 or not sizes.divisible(specs.extent(spec.variables[-1]), lanes):
        return []
    row, column = (sizes.atom_of(variable) for variable in spec.variables[-2:])
    shared = sum(column in load.free and row not in load.free for load in scalars.loads(*spec.roots()))
    is_small = lanes * _SHARED_ROWS * len(scalars.walk(*spec.roots())) <= _MAX_UNROLLED_NODES
    return [Schedule(lanes, 128, axis=len(spec.variables) - 2, depth=_SHARED_ROWS)] if shared > 1 and is_small else []


def _gathering_across(spec: LoopSpec) -> list[Schedule]:
    """For a gather whose indices lie along another variable than the output: a warp takes a patch, not a line."""
    for gather in (load for load in scalars.loads(spec.store.value) if load.children):
        for indices in scalars.loads(*gather.children):
            form = sizes.linear(indices.detail.indices[0], spec.variables)
            if form and 1 in form[1][:-1] and form[1][-1] not in (0, 1):
                lanes = _lane_counts(spec, specs.extent(spec.variables[-1]), 2)[0]
                return [Schedule(lanes, 256, axis=form[1].index(1), weave=weave, patch=2) for weave in (8, 4)]
    return []


def _transposing(spec: LoopSpec, options: KernelOptions) -> list[Schedule]:
    """For a loop whose largest input is contiguous along another variable than its output."""
    loads = scalars.loads(spec.store.value)
    if not loads or len(spec.variables) < 2:
        return []
    largest = max(loads, key=lambda load: options.point(load.detail.source.count))
    form = sizes.linear(largest.detail.indices[0], spec.variables)
    if form is None or 1 not in form[1][:-1] or form[1][-1] in (0, 1):
        return []
    axis = form[1].index(1)
    extent, inner = specs.extent(spec.variables[axis]), specs.extent(spec.variables[-1])
    if min(options.point.all((extent, inner))) < 8:
        return []
    lanes = _lane_counts(spec, inner, _VECTOR_BYTES // spec.store.slot.dtype.itemsize)[0]
    depth = _lane_counts(spec, extent, _VECTOR_BYTES // largest.detail.source.dtype.itemsize)[0]
    if lanes * depth * len(scalars.walk(spec.store.value)) > _MAX_UNROLLED_NODES:
        return []
    if depth == 1:  # Without wide loads, neighbouring threads must read neighbours.
        return [Schedule(lanes, 256, axis=axis, depth=1, weave=weave) for weave in ((16, 8) if lanes > 1 else (4, 8))]
    return [Schedule(lanes, 128, axis=axis, depth=depth, weave=w, patch=p) for w, p in ((8, 1), (4, 4), (4, 1), (8, 8))]


def is_contiguous(reduction: Scalar) -> bool:
    last = reduction.detail.variables[-1]
    moving = [load for load in scalars.loads(reduction) if sizes.free(last) <= load.free]
    forms = (sizes.linear(load.detail.indices[0], [last]) for load in moving)
    return any(form is None or form[1] == (1,) for form in forms) or not moving


def schedules(spec: LoopSpec, target: Target, options: KernelOptions) -> Iterator[Schedule]:
    """The most promising first."""
    pointwise = pointwise_schedules(spec, target, options)
    reductions = [] if spec.serial or spec.combine else specs.outer_reductions(*spec.roots())
    if not reductions or spec.store.mask is not specs.TRUE:
        yield from pointwise
        return
    value: Callable[[Size], int] = options.point
    longest = max(reductions, key=lambda node: value(specs.volume(node.detail.variables)))
    length = specs.volume(longest.detail.variables)
    rows, across = specs.rows_and_across(spec)
    count, full = max(value(specs.volume(rows)), 1), 256 * target.processors

    narrowest = min((load.detail.source.dtype.itemsize for load in scalars.loads(longest)), default=4)
    by_rows = []
    run = specs.extent(longest.detail.variables[-1])
    for lanes in _lane_counts(
        spec, run if sizes.divisible(run, 2) else length, 4 if narrowest > 2 and not across else 8
    )[:2]:
        vectors = value(length) / lanes
        # With few rows, each gets as many threads as it can use. With many, one warp or so needs no barriers.
        usual = vectors if count * vectors < 2 * full else vectors / max(24 // lanes, 1)
        for size in dict.fromkeys(_power_of_two(wish, 2, 1024) for wish in (usual, usual / 2, usual * 2, usual / 4)):
            by_rows.append(Schedule(lanes, max(size, 128 if count * size >= full else 32), size, by_rows=True))
    by_columns = []
    if not across:
        for lanes in _lane_counts(spec, specs.volume(rows), 8 if narrowest < 4 and 4 * count >= full else 4)[:2]:
            for width in (8, 32):
                # A reduction that reads its elements twice is fastest where a thread group's registers hold them all.
                least = value(length) / MAX_HELD_ROWS if len(reductions) > 1 else 0
                wish = min(value(length) / 2, 4 * full * lanes / count)
                size = _power_of_two(least if 0 < least <= 32 and 4 * count >= full else wish, 2, 1024 // width)
                by_columns.append(Schedule(lanes, max(size * width, 32), size))
    # A thread for each element repeats its row's reductions, which only a row that is always short can afford.
    most_alone = _SHORT_REDUCTION if across else 4096
    if not is_contiguous(longest) and not across:
        short = value(length) <= _SHORT_REDUCTION or (count >= 4 * full and len(reductions) == 1)
        yield from (*pointwise, *by_columns) if short else (*by_columns, *pointwise[:1], *by_rows[:1])
    elif value(length) <= _SHORT_REDUCTION // (4 if across else 1) and sizes.hi(length) <= most_alone:
        yield from (*pointwise[:3], *by_rows)
    else:
        yield from by_rows
