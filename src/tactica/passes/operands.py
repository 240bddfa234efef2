"""Gives GEMMs, convolutions, attention and recurrent layers operands that their kernels can address."""

from __future__ import annotations

from typing import Any

from tactica.ir import sizes
from tactica.ir.contractions import Contraction, Conv, MatMul, View
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .layout import contiguous_axis
from .simplify import behind, copy_of, fingerprint


def _usable_in_place(op: Contraction, operand: Tensor) -> bool:
    variables, load = behind(operand)
    if load.detail.source.stored_as is not op.operand_type:
        return False
    source, indices, _ = load.detail
    form = sizes.linear(source.address(indices), variables if isinstance(op, Conv) else variables[-2:])
    if form is None or any(sizes.lo(stride) < 0 for stride in form[1]):
        return False
    axis = contiguous_axis(op, operand) - operand.rank
    if operand.shape[axis] == 1 or form[1][axis] == 1:
        return True
    # A GEMM can read activations transposed. Weights are packed at load, so they may as well be ideal.
    return isinstance(op, MatMul) and form[1][-2] == 1 and source.phase is not Phase.WEIGHTS


def prepare_operands(graph: Graph, context: Context) -> None:
    """Make each operand a strided view of stored memory of the right type, through a copy where it must."""
    copies: dict[Any, Tensor] = {}
    additions: dict[Op, list[Op]] = {}
    for op in graph.contractions():
        for name, operand in zip(op.operand_names, op.operands(), strict=True):
            if not _usable_in_place(op, operand):
                copy, axis = copy_of(operand), contiguous_axis(op, operand)
                operand = copies.setdefault((fingerprint(copy), axis, op.operand_type), copy.output)
                if operand is copy.output:
                    additions.setdefault(op, []).append(copy)
                    operand.storage, operand.inner_axis = op.operand_type, axis
            variables, load = behind(operand)
            op.views[name] = View(operand.shape, variables, load.detail.indices)
            load.detail.source.is_stored = True
            setattr(op, name, load.detail.source)
    graph.insert_before(additions)


def prepare_recurrent_weights(graph: Graph, context: Context) -> None:
    """Give each layer a row-major copy of its own, in the type in which it multiplies. Constants are copied at load."""
    additions: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if isinstance(op, RecurrentLayer):
            additions[op] = [copy_of(op.weights)]
            op.weights = weights = additions[op][0].output
            weights.storage, weights.inner_axis, weights.is_stored = op.operand_storage, weights.rank - 1, True
    graph.insert_before(additions)
