"""Watches for float16 underflow in float32 inputs: a faint input is so small throughout that it would lose digits.

The host looks at its own arrays before a run, and a kernel at those that are on the GPU.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tactica.ir.dtypes import F16, F32, U8
from tactica.ir.graph import Graph
from tactica.ir.interface import TensorSpec
from tactica.ir.ops import Control, Primitive
from tactica.ir.primitives import FaintCheck
from tactica.ir.sizes import hi
from tactica.ir.tensors import Tensor

_INPUTS_A_KERNEL = 64


def narrowed_inputs(graph: Graph, inputs: Sequence[TensorSpec], kept_wide: Container[str]) -> tuple[int, ...]:
    """The positions of the float32 inputs from which a float16 tensor may be made."""
    sources: set[Tensor] = set()
    for op in reversed(graph.ops):
        if op.blocks() or any(t.stored_as is F16 or t.whole in sources for t in op.outputs):
            sources.update(t.whole for t in op.inputs())
    return tuple(
        at
        for at, (spec, tensor) in enumerate(zip(inputs, graph.inputs, strict=True))
        if tensor.dtype is F32 and tensor.whole in sources and spec.name not in kept_wide
    )


def check_on_device(graph: Graph, positions: Sequence[int]) -> None:
    """The check ends the first segment, where no kernel waits for it, unless `arrange_waves` finds it a wave."""
    signals = [x for x in map(graph.inputs.__getitem__, positions) if hi(x.numel) >= FaintCheck.LEAST_SIGNAL]
    checks = [
        Primitive(outputs=[Tensor(U8, ())], operation=FaintCheck(), arguments=signals[at : at + _INPUTS_A_KERNEL])
        for at in range(0, len(signals), _INPUTS_A_KERNEL)
    ]
    end = next((at for at, op in enumerate(graph.ops) if isinstance(op, Control)), len(graph.ops))
    graph.ops = [*graph.ops[:end], *checks, *graph.ops[end:]]
