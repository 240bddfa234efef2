"""The `mma` family's candidates."""

from __future__ import annotations

from tactica.backends.cuda.families import AS_FAVOURITE, AS_RUNNER_UP, Family, Request
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.specs import AttentionSpec, GemmSpec, NormedGemmSpec
from tactica.backends.tactics import Candidate

from . import kernels

_WHOLE_ROW = 64
MMA = Family("mma", 20, lambda target: target.capability >= 75, tensor_cores=True)


@MMA.offers(GemmSpec, NormedGemmSpec)
def _gemms(spec: GemmSpec, request: Request) -> list[Candidate]:
    target, options, count = request.target, request.options, request.count(AS_FAVOURITE)
    if isinstance(spec, NormedGemmSpec) and not spec.moments:
        return []
    if spec.space and request.has("mma"):  # The direct convolution suits it.
        count = request.count(AS_RUNNER_UP)
    elif request.has("hopper"):  # TMA moves a row at a time, so plain loads can win only where rows are short.
        count = request.count(AS_RUNNER_UP) + 2 if options.point(spec.b.shape[1]) % _WHOLE_ROW else 0
    found = [] if is_depthwise(spec, request) else kernels.gemm_tilings(spec, target, options)
    return MMA.candidates(kernels.gemm, spec, found[:count], request)


@MMA.offers(AttentionSpec)
def _attentions(spec: AttentionSpec, request: Request) -> list[Candidate]:
    count = 0 if request.has("hopper") else request.count(AS_FAVOURITE)
    found = kernels.attention_tilings(spec, request.target, request.options)
    return MMA.candidates(kernels.attention, spec, found[:count], request)
