"""What TensorRT's layers do and no ONNX operator can. Engine files hold these nodes, so their meaning is fixed."""

from __future__ import annotations

from tactica.importer.builder import Builder, axis_of
from tactica.importer.registry import lowering
from tactica.ir import sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .quantized import INTERNAL
from .views import padded_element


@lowering("Sample", domain=INTERNAL)
def sample(
    g: Builder,
    x: Tensor,
    starts: Tensor,
    counts: Tensor,
    steps: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "strict",
) -> Tensor:
    """A slice given by its size. Outside the input it is an error, or follows one of Pad's modes."""
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in g.ints(axes)]
    lists = g.sizes(starts), g.sizes(counts), g.sizes(steps)
    if any(len(values) != len(chosen) for values in lists):
        raise ValueError(f"its start, shape and stride have {list(map(len, lists))} entries, for {len(chosen)} axes")
    shape, walks = list(x.shape), dict[int, tuple[Size, Size]]()
    for axis, start, count, step in zip(chosen, *lists, strict=True):
        shape[axis], walks[axis] = g.dim(count), (start, step)
    is_empty = sizes.eq(sizes.product(shape), 0)
    for axis, (start, step) in walks.items():
        extent, last = x.shape[axis], start + (shape[axis] - 1) * step
        if mode == "strict":
            fits = sizes.either(is_empty, sizes.inside(start, extent) * sizes.inside(last, extent))
            g.require(fits, f"positions {{}} to {{}} to be within a size of {{}} on axis {axis}", start, last, extent)
        elif mode != "constant":
            g.require(sizes.either(is_empty, sizes.ge(extent, 1)), f"axis {axis} not to be empty")

    def element(*i: Size) -> Scalar:
        at = [walks[axis][0] + p * walks[axis][1] if axis in walks else p for axis, p in enumerate(i)]
        return x[at] if mode == "strict" else padded_element(x, at, walks, mode, fill)

    return g.loop(shape, element)


@lowering("Assert", domain=INTERNAL)
def assertion(g: Builder, x: Tensor, condition: Tensor, *, message: str) -> Tensor:
    """`x`, in the runs where every element of the condition holds."""
    text = repr(message).replace("{", "{{").replace("}", "}}")
    g.require(sizes.product(g.sizes(condition)), f"its assertion to hold: {text}")
    return x
