"""A plugin's own kernel, as a step of the graph."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from tactica.ir import sizes
from tactica.ir.ops import Primitive
from tactica.ir.primitives import Operation
from tactica.ir.sizes import Expr, Shape, Size
from tactica.ir.tensors import Tensor

from .values import Value, current

may_launch: ContextVar[bool] = ContextVar("may_launch", default=False)
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Plugin(Operation):
    """Only the plugin knows what its kernel computes."""


@dataclass(eq=False, kw_only=True)
class Launch(Primitive):
    """To the passes it is any kernel over plain arrays."""

    kernel: Any
    """CUDA C as text, or a Triton function."""
    given: tuple[Tensor | Size | float, ...]
    constants: dict[str, Any]
    grid: Shape
    threads: int
    shared: int


def _argument(value: Any) -> Tensor | Size | float:
    if isinstance(value, (Value, Expr)):
        return value._tensor if isinstance(value, Value) else value
    if isinstance(value, (numbers.Real, np.bool_)):
        return int(value) if isinstance(value, (numbers.Integral, np.bool_)) else float(value)
    raise TypeError(f"a kernel takes tensors, dims and numbers, not a {type(value).__name__}")


def launch(
    kernel: Any, /, *arguments: Any, grid: Size | Sequence[Size], threads: int = 128, shared: int = 0, **constants: Any
) -> None:
    """Run a kernel: the source of one CUDA C `__global__` function, or a `@triton.jit` function.

    It must fill the arguments that come from `empty`, and may only read the others. All are contiguous.
    `grid` counts blocks, along up to three axes. `shared` is the bytes of dynamic shared memory for CUDA C.
    `constants` are Triton's `tl.constexpr` arguments.
    """
    g, axes = current(), tuple(grid) if isinstance(grid, Sequence) else (grid,)
    if not may_launch.get():
        raise ValueError("it calls ops.launch, which needs form='kernel'")
    if not (isinstance(kernel, str) or hasattr(kernel, "arg_names")):
        raise TypeError(f"a kernel is CUDA C as text, or a @triton.jit function, not a {type(kernel).__name__}")
    if not 1 <= len(axes) <= 3 or not 1 <= threads <= 1024 or shared < 0:
        raise ValueError("a kernel takes a grid of 1 to 3 axes, 1 to 1024 threads, and no negative `shared`")
    axes = tuple(blocks if isinstance(blocks, Expr) else operator.index(blocks) for blocks in axes)
    for blocks, most in zip(axes, _GRID_LIMITS, strict=False):
        g.require(sizes.inside(blocks, most + 1), f"a grid of 0 to {most} blocks, not {{}}", blocks)
    values = [value for value in arguments if isinstance(value, Value)]
    made = list(dict.fromkeys(value._tensor for value in values if not value._is_filled))
    if not made:
        raise ValueError("its kernel has no result; pass it a tensor from ops.empty to fill")
    given = tuple(map(_argument, arguments))
    known = {atom for value in values if value._is_filled for extent in value.shape for atom in sizes.free(extent)}
    free = {atom for tensor in made for extent in tensor.shape for atom in sizes.free(extent)} - known
    if not all(g.symbols.from_inputs(sizes.of_atom(atom)) for atom in free):
        raise ValueError("the shape of a kernel's result must follow from those of its inputs")
    op = Launch(
        outputs=made, arguments=[value._tensor for value in values if value._is_filled],
        operation=Plugin(), kernel=kernel, given=given, constants=constants, grid=axes, threads=threads, shared=shared,
    )  # fmt: skip
    g.add(op)
    for value in values:
        value._is_filled = True
