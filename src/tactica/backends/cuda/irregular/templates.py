"""Makes launches of the device functions in this package's headers, and of the portable kernels."""

from __future__ import annotations

from collections.abc import Mapping

from tactica.backends import c_operations as c
from tactica.backends import portable
from tactica.backends.cuda.emitter import PlainSource
from tactica.backends.cuda.families import Request, generic_for
from tactica.backends.cuda.parts import macros, template
from tactica.backends.specs import PrimitiveSpec, Slot
from tactica.backends.tactics import NAME, Implementation, PendingLaunch
from tactica.ir.sizes import Size
from tactica.plan.launches import Argument, CudaKernel, FaultFlag, Integer, Pointer

MAX_LENGTH = 2**30
"""The headers count the elements of a row, and the threads of a grid, in 32 bits."""
TRIED = (1, 2, 3, 4, 6, 12)
"""How many candidates are offered, by effort."""
_PORTABLE_LANES = 256


def header(name: str, **values: object) -> str:
    """A header, after the macros that it needs."""
    return template("irregular/collectives") + macros(**values) + template(f"irregular/{name}")


def _parameter(value: Slot | Size | FaultFlag) -> tuple[str, Argument[Size]]:
    if isinstance(value, Slot):
        return f"{c.storage_type(value.dtype)} *", Pointer(value.index)
    return ("i32 *", value) if isinstance(value, FaultFlag) else ("i64 ", Integer(value))


def launch(
    request: Request,
    label: str,
    before: str,
    body: str,
    blocks: Size,
    threads: int,
    given: Mapping[str, Slot | Size | FaultFlag],
) -> PendingLaunch:
    """A kernel whose `body` sees what is `given` by name. `before` is the text ahead of it, which may use THREADS."""
    types, arguments = zip(*map(_parameter, given.values()), strict=True)
    declared = (kind + name for kind, name in zip(types, given, strict=True))
    text = (
        f'{macros(THREADS=threads)}{before}extern "C" __global__ __launch_bounds__(THREADS) void {NAME}'
        f"({', '.join(declared)}) {{\n  wait_for_previous();\n  let_next_start();\n  {body}\n}}\n"
    )
    kernel = CudaKernel((blocks,), threads, arguments, dependent_launch=request.target.overlaps)
    return PendingLaunch(kernel, PlainSource("cuda", label, text))


@generic_for(PrimitiveSpec)
def _block_per_task(spec: PrimitiveSpec, request: Request) -> Implementation:
    kernel = portable.kernel(spec)
    before = macros(LANES="THREADS", SHARED="__shared__", **{"SYNC()": "__syncthreads()"})
    body, given = f"const i64 task = blockIdx.x, lane = threadIdx.x;\n{kernel.c}", kernel.arrays | kernel.parameters
    made = launch(request, spec.operation.kind, before, body, kernel.tasks, _PORTABLE_LANES, given)
    return Implementation((made,), scratch=kernel.scratch)
