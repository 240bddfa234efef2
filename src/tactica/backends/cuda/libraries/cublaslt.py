"""The `cublaslt` family: GEMMs, and through stored patches or scores also convolutions and attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tactica.backends import library_gemm, specs
from tactica.backends.cuda.families import AS_LIBRARY, AS_RUNNER_UP, Family, Request, needing_tool
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.specs import AttentionSpec, GemmSpec, Strided
from tactica.backends.tactics import Candidate, Implementation, PendingLaunch
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, F16, F32, F64
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import CublasLtGemm, View, Workspace

_WORKSPACE = 4 << 20
_SMALL_OUTPUT = 1 << 15
CUBLASLT = Family("cublaslt", 50, why_unusable=needing_tool("cublaslt"))


def _batch_stride(matrix: Strided, batch: Shape) -> tuple[Size, Size] | None:
    flat, unbatched = specs.flat_batch(batch)
    form = sizes.linear(unbatched.size(matrix.offset), [flat])
    return form and (form[0], form[1][0])


def _reads(matrix: Strided, batch: Shape) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    by_rows = (across == 1 or columns == 1) and (rows == 1 or sizes.nonnegative(down - columns))
    by_columns = down == 1 and columns != 1 and sizes.nonnegative(across - rows)
    return (by_rows or by_columns) and _batch_stride(matrix, batch) is not None


def _gemm(spec: GemmSpec | AttentionSpec, rank: int, request: Request) -> Implementation:
    """With the algorithm that cuBLASLt ranks so. The first takes no workspace, so that any limit admits it."""
    dtype = spec.operands[0].slot.dtype
    is_narrow = isinstance(spec, GemmSpec) and spec.store.slot.dtype is dtype and not spec.is_unscaled
    result = dtype if is_narrow else dtype.compute

    def batched(matrix: Strided, batch: Shape) -> View[Size]:
        form = _batch_stride(matrix, batch)
        assert form is not None
        return View(matrix.slot.index, form[0], (specs.volume(batch), *matrix.shape), (form[1], *matrix.strides))

    def multiply(batch: Shape, a: Strided, b: Strided, c: Strided) -> Implementation:
        views, tf32 = (batched(a, batch), batched(b, batch), batched(c, batch)), request.options.tf32 and dtype is F32
        return Implementation((PendingLaunch(CublasLtGemm(*views, dtype, result, tf32, max(rank - 1, 0))),))

    library = library_gemm.Library(request.loop, multiply, _reads, dtype, result)
    rendered = library_gemm.gemm(spec, library) if isinstance(spec, GemmSpec) else library_gemm.attention(spec, library)
    if not rank:
        return rendered
    workspace = Workspace(specs.slots_of(spec)[-1].index + 1 + len(rendered.scratch), _WORKSPACE)
    launches = tuple(
        PendingLaunch(replace(one.launch, workspace=workspace)) if isinstance(one.launch, CublasLtGemm) else one
        for one in rendered.launches
    )
    return replace(rendered, launches=launches, scratch=(*rendered.scratch, workspace.nbytes))


def _ranked(spec: GemmSpec | AttentionSpec, request: Request, count: int) -> Iterator[Candidate]:
    for rank in range(count if spec.operands[0].slot.dtype in (F16, BF16, F32, F64) else 0):
        yield Candidate("cublaslt", str(rank), partial(_gemm, spec, rank, request), is_library=True)


@CUBLASLT.offers(GemmSpec, order=25)
def _best_guess(spec: GemmSpec, request: Request) -> Iterator[Candidate]:
    """Where tactica's own kernels do not apply, a large GEMM is likely to be faster here than in Triton."""
    is_large = request.options.point(specs.volume(spec.generic.variables)) > _SMALL_OUTPUT
    is_best = is_large and not spec.space and not request.has("hopper", "mma")
    return _ranked(spec, request, is_best * request.count(AS_LIBRARY))


@CUBLASLT.offers(GemmSpec, AttentionSpec)
def _after_the_others(spec: GemmSpec | AttentionSpec, request: Request) -> Iterator[Candidate]:
    if request.has("cublaslt") or is_depthwise(spec, request):
        count = 0
    elif isinstance(spec, AttentionSpec) or spec.space:
        # Stored patches or scores lose to any kernel that needs none, so here it is only the last resort.
        count = int(not request.has("hopper", "mma") and not (request.has("cudnn") and request.has("triton")))
    else:
        count = request.count(AS_RUNNER_UP if request.is_won() else AS_LIBRARY)
    return _ranked(spec, request, count)
