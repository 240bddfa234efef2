"""The `cudnn` family: convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tactica.backends import library_gemm, specs
from tactica.backends.cuda.families import AS_LIBRARY, AS_RUNNER_UP, Family, Request, needing_tool
from tactica.backends.cuda.loop_tactics import is_depthwise
from tactica.backends.specs import GemmSpec, Strided
from tactica.backends.tactics import Candidate, Implementation, PendingLaunch
from tactica.ir import sizes
from tactica.ir.dtypes import BF16, F16, F32, U8
from tactica.ir.sizes import Shape
from tactica.plan.launches import CudnnConvolution, View, Workspace

_WORKSPACE = 16 << 20
CUDNN = Family("cudnn", 40, why_unusable=needing_tool("cudnn"))


def _dense(shape: Shape) -> Shape:
    """The strides of a tensor with its channels last."""
    first, *space, channel = sizes.contiguous_strides((shape[0], *shape[2:], shape[1]))
    return first, channel, *space


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(extent == 1 or got == wanted for extent, got, wanted in zip(shape, strides, _dense(shape), strict=True))


def _operands(spec: GemmSpec) -> tuple[Strided, Strided] | None:
    """The images and filters of all the groups, if cuDNN can take them."""
    a, b, groups = spec.a, spec.b, specs.volume(spec.batch)
    if len(spec.space) not in (2, 3) or a.slot.dtype not in (F16, BF16, F32):
        return None
    if a.slot.dtype is F16 and spec.store.slot.dtype is not F16:
        return None  # cuDNN stores float16, which would lose the range and the digits that the output is wide for.
    forms = sizes.linear(a.offset, spec.batch), sizes.linear(b.offset, spec.batch)
    if forms[0] is None or forms[1] is None:
        return None
    steps = (a.strides[1], b.strides[0])
    if spec.batch:
        steps = (forms[0][1][0] // a.shape[1], forms[1][1][0] // b.shape[0])
    x = Strided(
        a.slot, forms[0][0], (a.shape[0], a.shape[1] * groups, *a.shape[2:]), (a.strides[0], steps[0], *a.strides[2:])
    )
    w = Strided(b.slot, forms[1][0], (b.shape[0] * groups, *b.shape[1:]), (steps[1], *b.strides[1:]))
    return (x, w) if x.strides[1] == 1 and _is_dense(w.shape, w.strides) else None


def _convolution(spec: GemmSpec, x: Strided, w: Strided, rank: int, guard: Shape, request: Request) -> Implementation:
    window, dtype = spec.window, x.slot.dtype
    stages = library_gemm.Stages(
        spec, library_gemm.Library(request.loop, lambda *_: Implementation(()), lambda *_: False, dtype, dtype)
    )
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
        exact=dtype is F32 and not request.options.tf32,
        algorithm=rank,
        workspace=Workspace(stages.scratch.take(U8, _WORKSPACE).index, _WORKSPACE),
    )
    aligned = tuple(sizes.eq(one.offset * dtype.itemsize % 16, 0) for one in (x, w))
    stages.parts.append(
        Implementation((PendingLaunch(launch),), (*guard, *aligned, *(sizes.ge(pad, 0) for pad in window.pads)))
    )
    return stages.finish(stages.loaded(y, spec.row, sizes.total(spec.batch) * spec.columns + spec.column))


@CUDNN.offers(GemmSpec)
def _convolutions(spec: GemmSpec, request: Request) -> Iterator[Candidate]:
    if (operands := _operands(spec)) is None:
        return
    point, count = request.options.point, request.count(AS_RUNNER_UP if request.is_won() else AS_LIBRARY)
    if is_depthwise(spec, request):
        count = int(request.options.effort > 3)
    # Planning a shape is slow, so where other kernels can use the tensor cores it keeps to the timed shape.
    only_here: Shape = ()
    if any(family.tensor_cores for family in request.families):
        only_here = tuple(sizes.eq(n, point(n)) for n in spec.a.shape if not isinstance(n, int))
    where = f" at {'x'.join(map(str, point.all(spec.a.shape)))}" if only_here else ""
    for rank in range(count):
        render = partial(_convolution, spec, *operands, rank, only_here, request)
        yield Candidate("cudnn", f"{rank}{where}", render, is_library=True)
