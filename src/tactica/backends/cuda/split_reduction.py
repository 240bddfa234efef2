"""Spreads a few long reductions over the whole card: partial results first, then their totals, then the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tactica.backends import specs
from tactica.backends.specs import LoopSpec, Slot, Store
from tactica.backends.tactics import Implementation, KernelOptions, joined
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size

from .schedules import is_contiguous
from .target import Target

_BLOCKS_PER_SM = 8
_LEAST_ELEMENTS_PER_BLOCK = 4096
_COLUMNS_PER_BLOCK = 32
_LEAST_WORTHWHILE = 4


def parts_for(spec: LoopSpec, target: Target, options: KernelOptions) -> int | None:
    """Into how many parts to cut each reduction. None where one kernel already fills the card."""
    reductions = [] if spec.serial or spec.combine else specs.outer_reductions(*spec.roots())
    if not reductions:
        return None
    longest = max(reductions, key=lambda node: options.point(specs.volume(node.detail.variables)))
    rows, length = options.point.all(
        (specs.volume(specs.rows_and_across(spec)[0]), specs.volume(longest.detail.variables))
    )
    blocks = max(rows if is_contiguous(longest) else rows // _COLUMNS_PER_BLOCK, 1)
    parts = min(_BLOCKS_PER_SM * target.processors // blocks, rows * length // blocks // _LEAST_ELEMENTS_PER_BLOCK)
    return 1 << parts.bit_length() - 1 if parts >= _LEAST_WORTHWHILE else None


def _one_part(reduction: Scalar, body: Scalar, part: Size) -> Scalar:
    kind, variables = reduction.detail
    length, count = specs.volume(variables), specs.extent(part)
    # Parts are cut between whole vectors, so that their loads stay wide.
    lanes = next(n for n in (8, 4, 2, 1) if sizes.divisible(length, n))
    each = sizes.maximum(sizes.ceildiv(length // lanes, count), 1)
    run, lane = sizes.index("run", each), sizes.index("lane", lanes)
    at = sizes.unflatten((part * each + run) * lanes + lane, list(map(specs.extent, variables)))
    inside = sizes.lt(part * each + run, length // lanes)
    term = rewrite.Rewriter(rewrite.binding(variables, at), mask=inside).scalar(body)
    moving = [variable for variable in (run, lane) if not isinstance(variable, int)]
    return scalars.reduce(kind, moving, scalars.select(inside, term, scalars.identity(kind, reduction.dtype)))


def render(spec: LoopSpec, parts: int, loop: Callable[[LoopSpec], Implementation]) -> Implementation:
    first_slot, part = specs.slots_of(spec)[-1].index + 1, sizes.index("part", parts)
    slots: list[Slot] = []
    kernels: list[Implementation] = []
    totals: dict[Scalar, Scalar] = {}
    for reduction in specs.outer_reductions(*spec.roots()):
        rows = tuple(variable for variable in spec.variables if sizes.free(variable) <= reduction.free)
        count, row = specs.volume(rows), sizes.flatten(rows, list(map(specs.extent, rows)))
        for elements in (count * parts, count):
            slots.append(Slot(first_slot + len(slots), reduction.dtype.compute, elements))
        partial, total = slots[-2:]
        body = rewrite.Rewriter(replace=totals).scalar(reduction.args[0])
        summed = scalars.reduce(reduction.detail.kind, [part], partial.load(part * count + row))
        stores = Store(partial, part * count + row, _one_part(reduction, body, part)), Store(total, row, summed)
        kernels += [
            loop(LoopSpec(variables, store)) for variables, store in zip(((part, *rows), rows), stores, strict=True)
        ]
        totals[reduction] = total.load(row)
    kernels.append(loop(spec.rewritten(rewrite.Rewriter(replace=totals))))
    rendered = joined(kernels, tuple(slot.count * slot.dtype.itemsize for slot in slots))
    return replace(rendered, guard=(*rendered.guard, spec.active, sizes.ge(specs.volume(spec.variables), 1)))
