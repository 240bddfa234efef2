"""The kernel of a `FaintCheck`, which only a GPU runs."""

from __future__ import annotations

import functools

from tactica.backends.cuda.families import Request, generic_for
from tactica.backends.specs import PrimitiveSpec, Slot
from tactica.backends.tactics import Implementation
from tactica.ir import sizes
from tactica.ir.primitives import FaintCheck
from tactica.ir.sizes import Size
from tactica.plan.launches import FaultFlag

from .templates import header, launch

_THREADS = 128
_VALUES_A_BLOCK = 1 << 16
"""Enough blocks to search an input of zeros quickly."""


@generic_for(FaintCheck)
def _blocks_per_input(spec: PrimitiveSpec, request: Request) -> Implementation:
    longest = functools.reduce(sizes.maximum, (slot.count for slot in spec.inputs))
    parts = sizes.clamp(sizes.ceildiv(longest, _VALUES_A_BLOCK), 1, request.target.processors)
    given: dict[str, Slot | Size | FaultFlag] = {"flag": FaultFlag()}
    lines = [f"const u32 inputs = {len(spec.inputs)}, input = blockIdx.x % inputs;", "const float *x; i64 count;"]
    for at, slot in enumerate(spec.inputs):
        given |= {f"x{at}": slot, f"count{at}": slot.count}
        lines.append(f"if (input == {at}) x = x{at}, count = count{at};")
    warps = _THREADS // 32
    lines.append(
        f"if (is_faint(x, count, blockIdx.x / inputs * {warps} + threadIdx.x / 32, parts * {warps})) flag[1] = 1;"
    )
    before = header("faint", FAINT=f"{FaintCheck.FAINT}f", LEAST_SIGNAL=FaintCheck.LEAST_SIGNAL)
    blocks = parts * len(spec.inputs)
    made = launch(request, "faint_check", before, "\n  ".join(lines), blocks, _THREADS, given | {"parts": parts})
    return Implementation((made,))
