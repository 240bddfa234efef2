"""The `cuda` family's tactics for loops, and for the GEMMs that suit loops better than tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tactica.backends import specs
from tactica.backends.specs import AttentionSpec, GemmSpec, LoopSpec, NormedGemmSpec, PackedGemmSpec
from tactica.backends.tactics import Candidate, Implementation

from . import loops, split_reduction, stencils
from .families import CUDA, Request, generic_for
from .schedules import schedules

_SCHEDULES = (1, 2, 3, 5, 7, 12)
"""How many are tried, by effort."""
_NARROW_GROUP = 8
"""A group with fewer outputs than this wastes the tensor cores."""
_FEW_ROWS = 8


@generic_for(LoopSpec)
def _first_schedule(spec: LoopSpec, request: Request) -> Implementation:
    return loops.render(spec, next(schedules(spec, request.target, request.options)), request.target, request.options)


@generic_for(GemmSpec, NormedGemmSpec, PackedGemmSpec, AttentionSpec)
def _thread_per_element(spec: GemmSpec | PackedGemmSpec | AttentionSpec, request: Request) -> Implementation:
    return loops.render(spec.generic, loops.Schedule(), request.target, request.options)


def _scheduled(spec: LoopSpec, request: Request, count: int) -> list[Candidate]:
    found = list(dict.fromkeys(schedules(spec, request.target, request.options)))
    return CUDA.candidates(loops.render, spec, found[:count], request)


def _strips(spec: LoopSpec, request: Request) -> list[Candidate]:
    strips = stencils.strips(spec, request.target, request.options)
    return CUDA.candidates(stencils.render, spec, strips[: request.count(_SCHEDULES)], request)


@CUDA.offers(LoopSpec)
def _other_schedules(spec: LoopSpec, request: Request) -> Iterator[Candidate]:
    if any(slot.dtype.is_complex for slot in specs.slots_of(spec)):
        return  # The tuner compares only real numbers.
    for chunk in split_reduction.chunk_sizes(spec, request.target, request.options):
        render = partial(split_reduction.render, spec, chunk, request.options.point, request.loop)
        yield Candidate("cuda", f"split chunk{chunk}", render)
    yield from _strips(spec, request)
    yield from _scheduled(spec, request, request.count(_SCHEDULES))[1:]  # The first is the generic kernel's.


def has_narrow_groups(spec: GemmSpec, request: Request) -> bool:
    return bool(spec.batch) and request.options.point(spec.columns) < _NARROW_GROUP


def is_depthwise(spec: GemmSpec | AttentionSpec, request: Request) -> bool:
    """Whether it is a convolution whose groups are too narrow for the tensor cores to be worth timing."""
    return isinstance(spec, GemmSpec) and bool(spec.space) and has_narrow_groups(spec, request)


@CUDA.offers(GemmSpec, NormedGemmSpec)
def _thin_gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    rows, k_extent = request.options.point.all((spec.rows, spec.k_extent))
    is_thin = (
        has_narrow_groups(spec, request) or k_extent < _NARROW_GROUP or (rows < _FEW_ROWS and request.options.effort)
    )
    strips = _strips(spec.generic, request) if is_depthwise(spec, request) else []
    if strips and request.has("mma"):  # They seldom beat the direct convolution, so the best two will do.
        return strips[:2]
    count = min(request.count(_SCHEDULES), 2) if strips or request.has("mma") else request.count(_SCHEDULES)
    return strips + _scheduled(spec.generic, request, count if is_thin else 0)


@CUDA.offers(GemmSpec, order=90)
def _nearly_thin_gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    """Where the tensor cores are the likelier to win, but would be mostly idle."""
    rows = request.options.point(spec.rows)
    if request.has("cuda") or request.options.effort < 2:
        return []
    return _scheduled(spec.generic, request, 2 if rows <= 2 * _FEW_ROWS else 0)


@CUDA.offers(GemmSpec, order=100)
def _last_resort(spec: GemmSpec, request: Request) -> list[Candidate]:
    is_needed = all(candidate.is_library for candidate in request.ahead)
    return _scheduled(spec.generic, request, is_needed * (1 + bool(request.options.effort)))
