"""The `triton` family's candidates."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tactica.backends.cuda.families import AS_FAVOURITE, AS_RUNNER_UP, Family, Request, needing_tool
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.specs import AttentionSpec, GemmSpec
from tactica.backends.tactics import Candidate

from . import kernels

# Triton has no code for the tensor cores of older cards.
TRITON = Family("triton", 30, lambda target: target.capability >= 80, needing_tool("triton"), tensor_cores=True)


def _count(request: Request) -> int:
    return request.count(AS_RUNNER_UP) if request.is_won() else max(request.count(AS_FAVOURITE) // 2, 2)


@TRITON.offers(GemmSpec)
def _gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    found = [] if is_depthwise(spec, request) else kernels.gemm_tilings(spec, request.target, request.options)
    return TRITON.candidates(kernels.gemm, spec, found[: _count(request)], request)


@TRITON.offers(AttentionSpec)
def _attentions(spec: AttentionSpec, request: Request) -> Iterator[Candidate]:
    target, options = request.target, request.options
    for tiling in kernels.attention_tilings(spec, target, options)[: _count(request)]:
        yield Candidate("triton", f"attention {tiling}", partial(kernels.attention, spec, tiling, target, options))
