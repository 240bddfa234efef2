"""Finds the loops that could be the epilogue of a GEMM, a convolution or attention: their anchor."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tactica.ir import index_maps, scalars, sizes
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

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
        wanted = sizes.flatten([at[axis] for axis in order], permuted)
        if (point := index_maps.solve_position(loop.variables, shape, position, wanted)) is not None:
            return point
    inverse = index_maps.invert(loop.variables, indices, at)
    return inverse and inverse[0]


def cropped_point(loop: LoopNest, load: Scalar, at: Sequence[Size]) -> tuple[Shape, Size] | None:
    """Like `loop_point` for a loop that may leave elements out, with the condition that it reads this one."""
    if (point := loop_point(loop, load, at)) is not None:
        return point, 1
    _, indices, mask = load.detail
    # An axis that may be empty, and is never longer than 1, has no variable to test.
    vanishes = any(sizes.hi(extent) <= 1 and extent != 1 for extent in loop.output.shape)
    return None if mask != 1 or load.children or vanishes else index_maps.invert(loop.variables, indices, at)


def depths(graph: Graph) -> dict[Op, int]:
    """Each contraction's rank by the longest chain of them that ends in it, and then by its position."""
    behind: dict[Tensor, int] = {}
    found: dict[Op, int] = {}
    for op in graph.ops:
        depth = max((behind.get(tensor, 0) for tensor in op.inputs()), default=0) + isinstance(op, Contraction)
        behind.update(dict.fromkeys(op.outputs, depth))
        if isinstance(op, Contraction):
            found[op] = depth
    return {op: rank for rank, op in enumerate(sorted(found, key=found.__getitem__))}


def find_anchors(graph: Graph) -> dict[Tensor, Contraction]:
    """Map each tensor to the deepest contraction that it depends on, if it is an elementwise function of that.

    So a residual sum joins its long branch, and a shortcut can run beside that.
    """
    anchors: dict[Tensor, Contraction] = {}
    latest: dict[Tensor, int] = {}
    ranks = depths(graph)
    for op in graph.ops:
        if isinstance(op, Contraction):
            anchors[op.output], latest[op.output] = op, ranks[op]
            continue
        newest = max((latest.get(tensor, -1) for tensor in op.inputs()), default=-1)
        latest.update(dict.fromkeys(op.outputs, newest))
        if isinstance(op, LoopNest) and newest >= 0 and not op.body.reduces:
            loads = [load for load in scalars.loads(op.body) if latest.get(load.detail.source) == newest]
            # Where several loops each read a part of a result, it is stored whole, so none is its epilogue.
            is_alone = len(loads) == 1 and len(loads[0].detail.source.users) == 1
            find = cropped_point if is_alone else loop_point
            if all(load.detail.source in anchors and find(op, load, load.detail.indices) is not None for load in loads):
                anchors[op.output] = anchors[loads[0].detail.source]
    return anchors
