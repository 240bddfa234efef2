"""Describes operands to TMA, and writes the instructions that copy their tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tactica.backends.c_emitter import by_varying_factor
from tactica.backends.specs import GemmSpec, Slot, Strided
from tactica.ir import sizes
from tactica.ir.sizes import Shape, Size
from tactica.plan.launches import TmaDescriptor

_MAX_DIMS = 5
_ALIGNMENT = 16
_MAX_STEP = 8
_WINDOW_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial axes


@dataclass(frozen=True)
class TensorMap:
    """Dims go from the contiguous one outward, and `strides`, in elements, are those of all but the first."""

    slot: Slot
    offset: Size
    dims: Shape
    strides: Shape
    outer: Shape = ()
    """The coordinates on the last dims, in terms of the batch."""
    corners: tuple[Shape, Shape] | None = None
    """For a convolution, how far its first and last windows start from the image's first and last pixels."""
    steps: tuple[int, ...] = ()
    conditions: Shape = ()

    def _byte_strides(self) -> Shape:
        pairs = zip(self.dims[1:], self.strides, strict=True)
        return tuple(_ALIGNMENT if extent == 1 else stride * self.slot.dtype.itemsize for extent, stride in pairs)

    @property
    def guard(self) -> Shape:
        strides, start = self._byte_strides(), self.offset * self.slot.dtype.itemsize
        return (
            *(sizes.eq(nbytes % _ALIGNMENT, 0) for nbytes in (start, *strides)),
            *(sizes.inside(nbytes - 1, 2**40 - 1) for nbytes in strides),
            *(sizes.lt(extent, 2**31) for extent in self.dims),
            *self.conditions,
        )

    def argument(self, box: Sequence[int], row_bytes: int) -> TmaDescriptor[Size]:
        dtype, ones = self.slot.dtype, () if self.corners else (1,) * (len(self.dims) - len(box))
        place = self.slot.index, self.offset * dtype.itemsize
        return TmaDescriptor(
            *place, dtype, self.dims, self._byte_strides(), (*box, *ones), row_bytes, self.corners, self.steps
        )


def of_matrix(matrix: Strided) -> TensorMap | None:
    """Each term of the offset that changes with the batch becomes a dim."""
    (rows, k_extent), (row_stride, k_stride) = matrix.shape, matrix.strides
    groups, constant = by_varying_factor(matrix.offset)
    offset = constant + groups.pop((), 0)
    outer = tuple(sizes.polynomial({monomial: 1}) for monomial in groups)
    if k_stride != 1 or len(outer) + 2 > _MAX_DIMS or not all(map(sizes.nonnegative, outer)):
        return None
    dims = (k_extent, rows, *(sizes.extremes(coordinate)[1] + 1 for coordinate in outer))
    return TensorMap(matrix.slot, offset, dims, (row_stride, *groups.values()), outer)


def of_images(spec: GemmSpec) -> TensorMap | None:
    """The windows of a convolution. Its groups lie side by side along the channels."""
    a, window, rank = spec.a, spec.window, len(spec.space)
    form = sizes.linear(a.offset, spec.batch)
    if a.strides[1] != 1 or rank not in _WINDOW_BITS or max(window.strides) > _MAX_STEP:
        return None
    if form is None or any(stride != a.shape[1] for stride in form[1]):
        return None
    lower = [-pad for pad in window.pads]
    upper = [
        start + (count - 1) * step - (extent - 1)
        for start, count, step, extent in zip(lower, spec.space, window.strides, a.shape[2:], strict=True)
    ]
    span = 1 << _WINDOW_BITS[rank]
    conditions = [sizes.inside(corner + span // 2, span) for corner in (*lower, *upper)]
    conditions += [sizes.lt((taps - 1) * gap, span) for taps, gap in zip(spec.taps, window.dilations, strict=True)]
    return TensorMap(
        a.slot,
        form[0],
        (a.shape[1] * sizes.product(map(sizes.extent_of, spec.batch)), *a.shape[:1:-1], a.shape[0]),
        (*a.strides[:1:-1], a.strides[0]),
        corners=(tuple(lower[::-1]), tuple(upper[::-1])),
        steps=(1, *window.strides[::-1], 1),
        conditions=tuple(conditions),
    )


def _operands(code: str, values: Sequence[str], first: int) -> tuple[str, str]:
    kind = {"r": "i32", "h": "u16"}[code]
    places = ", ".join(f"%{first + at}" for at in range(len(values)))
    return f"{{{places}}}", ", ".join(f'"{code}"(({kind})({value}))' for value in values)


def copy(coordinates: Sequence[str], shifts: Sequence[str] = (), multicast: int = 1) -> str:
    """A statement that copies a box of `map` to `target` and signals `barrier`. `shifts` choose a window's tap."""
    places, bound = _operands("r", coordinates, 3)
    name = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global{'.im2col' if shifts else ''}"
    name += ".mbarrier::complete_tx::bytes" + (".multicast::cluster" if multicast > 1 else "")
    tail = ""
    if shifts or multicast > 1:
        more, also = _operands("h", shifts or [str(2**multicast - 1)], 3 + len(coordinates))
        tail, bound = ", " + (more if shifts else more.strip("{}")), f"{bound}, {also}"
    inputs = f'"r"(target), "l"(map), "r"(barrier), {bound}'
    return f'asm volatile("{name} [%0], [%1, {places}], [%2]{tail};" :: {inputs} : "memory");'


def prefetch(coordinates: Sequence[str]) -> str:
    places, bound = _operands("r", coordinates, 1)
    name = f"cp.async.bulk.prefetch.tensor.{len(coordinates)}d.L2.global"
    return f'asm volatile("{name} [%0, {places}];" :: "l"(map), {bound} : "memory");'
