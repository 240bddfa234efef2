"""Writes loops and reductions from Python functions of their indices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor, next_number


def variables(shape: Sequence[Size]) -> Shape:
    """New loop variables that range over a shape."""
    return tuple(sizes.index(f"i{next_number()}", extent) for extent in shape)


def loop(shape: Sequence[Size], body: Callable[..., Scalar], nodes: tuple[str, ...] = ()) -> LoopNest:
    indices = variables(shape)
    value = body(*indices)
    return LoopNest(outputs=[Tensor(value.dtype, tuple(shape))], nodes=nodes, variables=indices, body=value)


def into(output: Tensor, body: Callable[..., Scalar], nodes: tuple[str, ...] = ()) -> LoopNest:
    """A loop that computes a tensor which exists already, and so keeps its readers."""
    indices = variables(output.shape)
    return LoopNest(outputs=[output], nodes=nodes, variables=indices, body=body(*indices))


def concatenated(pieces: Sequence[Tensor], axis: int, point: Shape) -> Scalar:
    """The element at a point of these tensors, joined along an axis."""
    starts = list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))
    result = None
    for piece, start, end in reversed(list(zip(pieces, starts, starts[1:], strict=False))):
        inside = sizes.ge(point[axis], start) * sizes.lt(point[axis], end)
        value = piece.masked((*point[:axis], point[axis] - start, *point[axis + 1 :]), inside)
        result = value if result is None else scalars.select(inside, value, result)
    assert result is not None
    return result


class Helpers(list[Op]):
    """The loops that a pass puts before an operation, on behalf of some of the model's nodes."""

    def __init__(self, nodes: tuple[str, ...]) -> None:
        self._nodes = nodes

    def loop(self, shape: Sequence[Size], body: Callable[..., Scalar]) -> Tensor:
        self.append(loop(shape, body, self._nodes))
        return self[-1].output

    def tabled(self, value: Scalar, over: Sequence[Size]) -> Tensor:
        """The value at each point of some loop variables."""
        return self.loop(list(map(sizes.extent_of, over)), lambda *i: rewrite.substitute(value, over, i))

    def padded(self, x: Tensor, axis: int, extent: int) -> Tensor:
        """With zeros at the end of an axis."""
        shape = (*x.shape[:axis], extent, *x.shape[axis + 1 :])
        return self.loop(shape, lambda *i: x.masked(i, sizes.lt(i[axis], x.shape[axis])))


def expand(body: Scalar, wanted: Callable[[LoopNest], bool]) -> Scalar:
    """Replace the loads from wanted loops by those loops' bodies, one level deep."""
    producers = (load.detail.source.producer for load in scalars.loads(body))
    chosen = {op.output: op for op in dict.fromkeys(producers) if isinstance(op, LoopNest) and wanted(op)}

    def replace(load: Scalar) -> Scalar:
        source, indices, mask = load.detail
        return chosen[source].at(indices, mask) if source in chosen else load

    return rewrite.map_loads(body, replace) if chosen else body


def reduce(kind: str, extents: Sequence[Size], body: Callable[..., Scalar]) -> Scalar:
    """Combine `body(*indices)` over a box of indices with "add", "mul", "max" or "min"."""
    indices = variables(extents)
    value = body(*indices)
    for extent in extents:
        if sizes.hi(extent) <= 1:
            guarded = rewrite.Rewriter(mask=sizes.ge(extent, 1)).scalar(value) if extent != 1 else value
            value = scalars.select(sizes.ge(extent, 1), guarded, scalars.identity(kind, value.dtype))
    return scalars.reduce(kind, [i for i in indices if not isinstance(i, int)], value)
