"""Moves the check for float16 overflow from a GEMM's large result to the smaller one of the GEMM that reads it.

An infinity in a row of A leaves no finite value in that row of the product, whatever the weights are.
"""

from __future__ import annotations

from tactica.ir import scalars
from tactica.ir.contractions import MatMul
from tactica.ir.dtypes import F16
from tactica.ir.graph import Graph
from tactica.ir.infinities import may_make_infinity
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .epilogue_outputs import FEW_ROWS

_STAYS_NONFINITE = {"add", "sub", "mul", "neg"}


def _shows_infinity(op: MatMul) -> bool:
    """Whether its epilogue cannot make a finite value of an infinity or NaN, as a ReLU would."""
    showing = {op.result}
    for node in scalars.walk(op.epilogue):
        if node.op in _STAYS_NONFINITE and not showing.isdisjoint(node.args):
            showing.add(node)
    return op.epilogue in showing


def _spoils_check(node: Scalar, checked: Tensor) -> bool:
    """Whether it may bring in a mask's infinity, or reads the checked tensor where the product may not."""
    if node.op != "load":
        return may_make_infinity(node)
    source = node.detail.source
    return source is checked or not (source.stored_as is F16 or source.phase is Phase.WEIGHTS or source.is_finite)


def _can_check(op: MatMul, context: Context) -> bool:
    a = op.a
    if not (a.is_narrowed and op.output.is_narrowed and type(a.producer) is MatMul and a.phase is Phase.RUN):
        return False
    if a.place or a.users != [op] or op.b is a or op.is_paired or not _shows_infinity(op):
        return False
    rows, read, stored = context.hint.all((op.shape[-2], a.numel, op.output.numel))
    pays = rows > FEW_ROWS and read > stored
    return pays and not any(_spoils_check(node, a) for node in scalars.walk(*op.bodies()))


def defer_overflow_checks(graph: Graph, context: Context) -> None:
    for op in graph.contractions() if context.precision.assumes_finite else ():
        if type(op) is MatMul and _can_check(op, context):
            op.a.is_checked_by_reader = True
            op.epilogue = scalars.apply("finite", op.epilogue)
