"""Lets every family's GEMM follow a folded norm, by finding the rows' statistics in a kernel of its own first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial

from tactica.backends import specs
from tactica.backends.specs import GemmSpec, LoopSpec, NormedGemmSpec, Store
from tactica.backends.tactics import Candidate, Implementation, joined
from tactica.ir import rewrite
from tactica.ir.dtypes import F32
from tactica.ir.sizes import Shape

from . import families
from .families import CUDA, Request

_BESIDE_FUSED = 2
"""How many to try where some family has offered kernels that find the statistics themselves."""


def _render(first: LoopSpec, scratch: Shape, inner: Candidate, request: Request) -> Implementation:
    gemm = inner.render()
    return joined([request.loop(first), gemm], (*scratch, *gemm.scratch))


@CUDA.offers(NormedGemmSpec, order=80)
def _staged(spec: NormedGemmSpec, request: Request) -> Iterator[Candidate]:
    statistics, scratch = spec.statistics(), specs.Scratch(spec)
    slots = [scratch.take(F32, spec.rows) for _ in statistics]
    own = [Store(slot, spec.row, value) for slot, value in zip(slots, statistics.values(), strict=True)]
    stores = [*own, *(store.rewritten(rewrite.Rewriter(replace=statistics)) for store in spec.row_outputs)]
    first = LoopSpec(specs.moving([spec.row]), stores[0], extra_outputs=tuple(stores[1:]))
    loaded = {operand: slot.load(spec.row) for operand, slot in zip(statistics, slots, strict=True)}
    generic = rewrite.Rewriter(replace={statistics[operand]: load for operand, load in loaded.items()})
    plain = GemmSpec(**{field.name: getattr(spec, field.name) for field in fields(GemmSpec)})
    store = spec.store.rewritten(rewrite.Rewriter(replace=loaded))
    plain = replace(plain, store=store, generic=replace(spec.generic, extra_outputs=()).rewritten(generic))
    found = families.candidates(plain, replace(request, ahead=[]))
    if any(one.most_rows for one in request.ahead):
        found = [one for one in found if not one.most_rows]
    is_served = any(one.family != "cuda" and not one.most_rows for one in request.ahead)
    if is_served and spec.moments:  # Those kernels lose nothing by the norm, so only a library could beat them.
        found = [] if request.is_won() else [one for one in found if one.is_library]
    for inner in found[:_BESIDE_FUSED] if is_served else found:
        render = partial(_render, first, scratch.sizes, inner, request)
        yield replace(inner, settings=f"{inner.settings} staged", render=render)
