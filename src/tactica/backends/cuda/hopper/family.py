"""The `hopper` family's candidates."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tactica.backends.cuda import nvrtc
from tactica.backends.cuda.families import AS_FAVOURITE, AS_RUNNER_UP, Family, Request
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.specs import AttentionSpec, GemmSpec, NormedGemmSpec
from tactica.backends.tactics import Candidate

from . import attention, attention_tilings, gemm, layouts, tilings

_OLDEST_NVRTC = (12, 3)


def _why_unusable() -> str | None:
    is_old = nvrtc.choose().version < _OLDEST_NVRTC
    return "Hopper's own kernels are not used, since they need NVRTC 12.3. Slower ones stand in." if is_old else None


HOPPER = Family("hopper", 10, lambda target: target.capability == 90, _why_unusable, tensor_cores=True)


@HOPPER.offers(GemmSpec, NormedGemmSpec)
def _gemms(spec: GemmSpec, request: Request) -> Iterator[Candidate]:
    target, options = request.target, request.options
    ways = [] if is_depthwise(spec, request) else layouts.operands(spec, options)
    count = request.count(AS_RUNNER_UP if spec.space and request.has("mma") else AS_FAVOURITE)
    for way, tiling in tilings.ranked(ways, target, options.point, count):
        settings = f"{tiling}{' slide' * (way.slide > 1)}"
        yield Candidate("hopper", settings, partial(gemm.render, way, tiling, target, options))


@HOPPER.offers(AttentionSpec)
def _attentions(spec: AttentionSpec, request: Request) -> list[Candidate]:
    applies = attention.applies(spec, request.options)
    found = attention_tilings.ranked(spec, request.target, request.options.point) if applies else []
    return HOPPER.candidates(attention.render, spec, found[: request.count(AS_FAVOURITE)], request)
