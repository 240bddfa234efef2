"""Tactics that call cuBLASLt and cuDNN, with loops for whatever those cannot do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tactica.backends import library_gemm, specs
from tactica.backends.specs import AttentionSpec, GemmSpec, LoopSpec, Strided
from tactica.backends.tactics import Implementation, KernelOptions, PendingLaunch
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, F16, F32, F64, DType
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import CublasLtGemm, CudnnConvolution, View, Workspace

_PRODUCT_WORKSPACE = 4 << 20
_CONVOLUTION_WORKSPACE = 16 << 20
_Loop = Callable[[LoopSpec], Implementation]


def _operand_type(spec: GemmSpec | AttentionSpec) -> DType:
    return (spec.a if isinstance(spec, GemmSpec) else spec.q).slot.dtype


def _batch_stride(matrix: Strided, batch: Shape) -> tuple[Size, Size] | None:
    flat, unbatched = specs.flat_batch(batch)
    form = sizes.linear(unbatched.size(matrix.offset), [flat])
    return form and (form[0], form[1][0])


def _reads(matrix: Strided, batch: Shape) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    by_rows = (across == 1 or columns == 1) and (rows == 1 or sizes.nonnegative(down - columns))
    by_columns = down == 1 and columns != 1 and sizes.nonnegative(across - rows)
    return (by_rows or by_columns) and _batch_stride(matrix, batch) is not None


def has_product(spec: GemmSpec | AttentionSpec) -> bool:
    return _operand_type(spec) in (F16, BF16, F32, F64)


def product(spec: GemmSpec | AttentionSpec, rank: int, loop: _Loop, setting: KernelOptions) -> Implementation:
    """With the algorithm that cuBLASLt ranks so. The first takes no workspace, so that any limit admits it."""
    dtype = _operand_type(spec)
    result = dtype if isinstance(spec, GemmSpec) and spec.store.slot.dtype is dtype else dtype.compute

    def batched(matrix: Strided, batch: Shape) -> View[Size]:
        form = _batch_stride(matrix, batch)
        assert form is not None
        return View(matrix.slot.index, form[0], (specs.volume(batch), *matrix.shape), (form[1], *matrix.strides))

    def multiply(batch: Shape, a: Strided, b: Strided, c: Strided) -> Implementation:
        views, tf32 = (batched(a, batch), batched(b, batch), batched(c, batch)), setting.tf32 and dtype is F32
        return Implementation((PendingLaunch(CublasLtGemm(*views, dtype, result, tf32, max(rank - 1, 0))),))

    library = library_gemm.Library(loop, multiply, _reads, dtype, result)
    rendered = (
        library_gemm.product(spec, library) if isinstance(spec, GemmSpec) else library_gemm.attention(spec, library)
    )
    if not rank:
        return rendered
    workspace = Workspace(specs.slots_of(spec)[-1].index + 1 + len(rendered.scratch), _PRODUCT_WORKSPACE)
    launches = tuple(
        PendingLaunch(replace(one.launch, workspace=workspace)) if isinstance(one.launch, CublasLtGemm) else one
        for one in rendered.launches
    )
    return replace(rendered, launches=launches, scratch=(*rendered.scratch, workspace.nbytes))


def _dense(shape: Shape) -> Shape:
    """The strides of a tensor with its channels last."""
    first, *space, channel = sizes.contiguous_strides((shape[0], *shape[2:], shape[1]))
    return first, channel, *space


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(extent == 1 or got == wanted for extent, got, wanted in zip(shape, strides, _dense(shape), strict=True))


def _whole(spec: GemmSpec) -> tuple[Strided, Strided] | None:
    """The images and filters of all the groups."""
    a, b, groups = spec.a, spec.b, specs.volume(spec.batch)
    forms = sizes.linear(a.offset, spec.batch), sizes.linear(b.offset, spec.batch)
    if forms[0] is None or forms[1] is None:
        return None
    steps = (a.strides[1], b.strides[0])
    if spec.batch:
        steps = (forms[0][1][0] // a.shape[1], forms[1][1][0] // b.shape[0])
    x = Strided(
        a.slot, forms[0][0], (a.shape[0], a.shape[1] * groups, *a.shape[2:]), (a.strides[0], steps[0], *a.strides[2:])
    )
    return x, Strided(b.slot, forms[1][0], (b.shape[0] * groups, *b.shape[1:]), (steps[1], *b.strides[1:]))


def has_convolution(spec: GemmSpec) -> bool:
    whole = _whole(spec) if len(spec.space) in (2, 3) and spec.a.slot.dtype in (F16, BF16, F32) else None
    return whole is not None and whole[0].strides[1] == 1 and _is_dense(whole[1].shape, whole[1].strides)


def convolution(spec: GemmSpec, rank: int, loop: _Loop, setting: KernelOptions) -> Implementation:
    whole, window, dtype = _whole(spec), spec.window, spec.a.slot.dtype
    assert whole is not None
    x, w = whole
    stages = library_gemm.Stages(spec, library_gemm.Library(loop, lambda *_: Implementation(()), _reads, dtype, dtype))
    y, shape = stages.temporary(dtype, (spec.rows, w.shape[0]), ()), (x.shape[0], w.shape[0], *spec.space)
    last = window.positions([count - 1 for count in spec.space], [count - 1 for count in spec.taps])
    after = tuple(sizes.maximum(end + 1 - extent, 0) for end, extent in zip(last, x.shape[2:], strict=True))
    strides = tuple(dense if n == 1 else own for n, own, dense in zip(x.shape, x.strides, _dense(x.shape), strict=True))
    launch = CudnnConvolution(
        View(x.slot.index, x.offset, x.shape, strides),
        View(w.slot.index, w.offset, w.shape, _dense(w.shape)),
        View(y.slot.index, 0, shape, _dense(shape)),
        dtype,
        tuple(window.pads),
        after,
        tuple(window.strides),
        tuple(window.dilations),
        exact=dtype is F32 and not setting.tf32,
        algorithm=rank,
        workspace=Workspace(stages.reserve(_CONVOLUTION_WORKSPACE), _CONVOLUTION_WORKSPACE),
    )
    aligned = tuple(sizes.eq(one.offset * dtype.itemsize % 16, 0) for one in whole)
    stages.parts.append(
        Implementation((PendingLaunch(launch),), (*aligned, *(sizes.ge(pad, 0) for pad in window.pads)))
    )
    return stages.finish(y.load(spec.row, sizes.total(spec.batch) * spec.columns + spec.column))
