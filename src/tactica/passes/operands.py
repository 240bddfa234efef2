"""Gives heavy operations operands that their kernels can address."""

from __future__ import annotations

from typing import Any

from tactica.ir import sizes
from tactica.ir.graph import Contraction, Conv, Graph, MatMul, Op, Tensor, View

from .layout import contiguous_axis
from .precision import operand_type
from .simplify import behind, copy_of, fingerprint, heavy_ops, insert_before
from .state import Phase, State


def _usable_in_place(op: Contraction, operand: Tensor, producers: dict[Tensor, Op], state: State) -> bool:
    variables, load = behind(operand, producers)
    if state.stored_as(load.detail.source) is not operand_type(op, state):
        return False
    source, indices, _ = load.detail
    form = sizes.linear(state.address(source, indices), variables if isinstance(op, Conv) else variables[-2:])
    if form is None or any(sizes.lo(stride) < 0 for stride in form[1]):
        return False
    axis = contiguous_axis(op, operand) - operand.rank
    if operand.shape[axis] == 1 or form[1][axis] == 1:
        return True
    # A product can read activations transposed. Weights are packed at load, so they may as well be ideal.
    return isinstance(op, MatMul) and form[1][-2] == 1 and state.phase(source) is not Phase.WEIGHTS


def prepare_operands(graph: Graph, state: State) -> None:
    """Make each operand a strided view of stored memory of the right type, through a copy where it must."""
    producers = graph.producers()
    copies: dict[Any, Tensor] = {}
    additions: dict[Op, list[Op]] = {}
    for op in heavy_ops(graph):
        for name, operand in zip(op.operand_names, op.operands(), strict=True):
            if not _usable_in_place(op, operand, producers, state):
                copy, axis = copy_of(operand, producers), contiguous_axis(op, operand)
                operand = copies.setdefault((fingerprint(copy), axis, operand_type(op, state)), copy.output)
                if operand is copy.output:
                    additions.setdefault(op, []).append(copy)
                    state.storage[operand], state.inner[operand] = operand_type(op, state), axis
                    state.stored.add(operand)
            variables, load = behind(operand, producers)
            op.views[name] = View(operand.shape, variables, load.detail.indices)
            state.stored.add(load.detail.source)
            setattr(op, name, load.detail.source)
    insert_before(graph, additions)
