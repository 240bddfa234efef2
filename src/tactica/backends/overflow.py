"""Which stores must watch for a value that float16 or int8 cannot hold. Each emitter writes the tests."""

from __future__ import annotations

import math

from tactica.ir import scalars
from tactica.ir.contractions import Attention
from tactica.ir.dtypes import F16
from tactica.ir.infinities import may_make_infinity
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Tensor

_BOUNDED = {"sigmoid", "tanh", "erf", "sin", "cos"}
_NO_LARGER = {"cast", "neg", "abs", "max", "min", "finite"}
_KEEPS_FINITE = {*_BOUNDED, *_NO_LARGER, "add", "sub", "mul", "select"}


def _fits(value: Scalar, operand_fits: bool) -> bool:
    """Whether its form alone shows that float16 holds it. Weights prove nothing, since a refit changes them."""
    fitting: set[Scalar] = set()
    for node in scalars.walk(value, into=lambda node: node.op != "load"):
        if node.op == "const":
            fits = abs(node.number) <= F16.largest or not math.isfinite(node.number)
        elif node.op == "load":
            fits = node.detail.source.stored_as is F16 or (node.dtype.bits <= 8 and not node.dtype.is_float)
        elif node.op == "operand":
            fits = operand_fits
        elif node.op == "select":
            fits = fitting.issuperset(node.args[1:])
        else:
            kind = node.detail.kind if node.op == "reduce" else node.op
            fits = kind in _BOUNDED or (kind in _NO_LARGER and fitting.issuperset(node.args))
        if fits:
            fitting.add(node)
    return value in fitting


def may_overflow(op: Op, output: Tensor) -> bool:
    """Whether the store of this narrowed output needs a check."""
    if output.is_checked_by_reader:
        return False
    if isinstance(op, Attention):  # Its result is a mean of its values.
        return not _fits(op.epilogue, op.v.stored_as is F16)
    return not (isinstance(op, LoopNest) and _fits(op.bodies()[op.outputs.index(output)], False))


def infinity_means_overflow(value: Scalar) -> bool:
    """Whether it is a GEMM's epilogue that meets no mask, and so is finite in float32 if the model's inputs are.

    Testing the stored halves then costs half as much. The host sees through the alarm that an infinite input raises.
    """
    nodes = scalars.walk(value, into=lambda node: node.op != "load")

    def may_be_infinite(node: Scalar) -> bool:
        if node.op != "load":
            return may_make_infinity(node)
        slot = node.detail.source
        return node.dtype.is_float and node.dtype is not F16 and not slot.fixed and not slot.finite

    return any(node.op == "operand" for node in nodes) and not any(map(may_be_infinite, nodes))


def _may_be_nonfinite(node: Scalar) -> bool:
    if node.op == "load":
        return not node.detail.source.fixed
    if node.op == "const":
        return not math.isfinite(node.number)
    return node.op not in _KEEPS_FINITE and not (node.op == "div" and node.args[1].number)


def must_be_finite(value: Scalar) -> list[Scalar]:
    """The floats in a stored value that are marked `finite`, or that a calibrated int8 quantizer takes to be.

    Most epilogues of int8 GEMMs have none, since all that they read is integers and weights.
    """
    found = []
    for node in scalars.walk(value, into=lambda node: node.op not in ("load", "reduce")):
        if node.op == "finite":
            found.append(node.args[0])
        elif node.op == "select" and node.args[0].op == "eq" and node.args[2].number == 0:
            steps = node.args[0].args[0]
            if node.args[0].args[1] is steps and node.args[1] is scalars.clamp(steps, -128, 127):
                parts = scalars.walk(steps, into=lambda part: part.dtype.is_float and part.op != "load")
                found += [steps] * any(_may_be_nonfinite(part) for part in parts if part.dtype.is_float)
    return found
