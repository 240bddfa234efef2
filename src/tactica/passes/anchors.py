"""Finds the loops that could be the epilogue of a GEMM, a convolution or attention: their anchor."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tactica.ir import reshape, scalars, sizes
from tactica.ir.graph import Contraction, Graph, LoopNest, Tensor
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size

_MAX_PERMUTED_AXES = 4


def loop_point(loop: LoopNest, load: Scalar, at: Sequence[Size]) -> Shape | None:
    """The one point of a loop at which `load` reads the element `at`, if it reads each element just once."""
    source, indices, mask = load.detail
    shape = loop.output.shape
    if mask != 1 or load.children or source.numel != loop.output.numel:
        return None
    moving = [axis for axis in range(source.rank) if source.shape[axis] != 1]
    if len(moving) > _MAX_PERMUTED_AXES:
        orders: Iterable[Sequence[int]] = [moving]
    else:
        orders = itertools.permutations(moving)
    # The load may be a reshape of a transpose, so look for an order of the source's axes that makes it linear.
    for order in orders:
        permuted = [source.shape[axis] for axis in order]
        position = sizes.flatten([indices[axis] for axis in order], permuted)
        point = reshape.inverse(loop.variables, shape, position, sizes.flatten([at[axis] for axis in order], permuted))
        if point is not None:
            return point
    return None


def find_anchors(graph: Graph) -> dict[Tensor, Contraction]:
    """Map each tensor to the latest contraction that it depends on, if it is an elementwise function of that."""
    anchors: dict[Tensor, Contraction] = {}
    latest: dict[Tensor, int] = {}
    for position, op in enumerate(graph.ops):
        if isinstance(op, Contraction):
            anchors[op.output], latest[op.output] = op, position
            continue
        newest = max((latest.get(tensor, -1) for tensor in op.inputs()), default=-1)
        latest.update(dict.fromkeys(op.outputs, newest))
        if isinstance(op, LoopNest) and newest >= 0 and not op.body.reduces:
            loads = [load for load in scalars.loads(op.body) if latest.get(load.detail.source) == newest]
            if all(
                load.detail.source in anchors and loop_point(op, load, load.detail.indices) is not None
                for load in loads
            ):
                anchors[op.output] = anchors[loads[0].detail.source]
    return anchors
