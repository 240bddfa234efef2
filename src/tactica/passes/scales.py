"""Folds the scales of quantized GEMMs into constants.

Where K is small, an epilogue that dequantizes, adds a bias and quantizes again takes as long as the GEMM itself.
"""

from __future__ import annotations

import math

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import Contraction
from tactica.ir.dtypes import F32
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase

from .context import Context

_MAX_ELEMENTS = 1 << 16


def _factor_of(node: Scalar) -> Scalar | None:
    """The factor by which a node multiplies its first argument, if that cannot be negative."""
    if node.op not in ("mul", "div"):
        return None
    other = node.args[1]
    if other.op == "const" and 1e-20 < other.number < 1e20:
        return other if node.op == "mul" else 1 / other
    return other if (node.op, other.op) == ("mul", "abs") else None


class _Folder:
    def __init__(self, op: Contraction) -> None:
        self._op = op
        self._own = {sizes.atom_of(variable) for variable in op.variables if not isinstance(variable, int)}
        self.added = loops.Helpers(op.nodes)

    def _is_fixed(self, value: Scalar) -> bool:
        """Whether it is a small function of the weights alone."""
        extents = [atom.args[1] for atom in value.free if atom in self._own]
        if len(extents) < len(value.free) or not all(isinstance(extent, int) for extent in extents):
            return False
        known = (load.detail.source.phase is Phase.WEIGHTS for load in scalars.loads(value))
        steady = not value.checks and all(node.op != "operand" for node in scalars.walk(value))
        return value.dtype is F32 and steady and all(known) and math.prod(extents) <= _MAX_ELEMENTS

    def _scaled(self, value: Scalar, factor: Scalar) -> Scalar:
        """value * factor, with the factor moved inward to where a constant can absorb it."""
        if value.op == "add" and not self._is_fixed(value):
            return self._scaled(value.args[0], factor) + self._scaled(value.args[1], factor)
        if value.op == "max" and value.args[1].number == 0:
            return scalars.maximum(self._scaled(value.args[0], factor), 0)
        if value.op == "mul" and not self._is_fixed(value) and self._is_fixed(value.args[1]):
            return value.args[0] * (value.args[1] * factor)
        return value * factor

    def distribute(self) -> None:
        """Move the output quantizer's scale, which is the epilogue's last, into the constants before it."""
        for node in reversed(scalars.walk(self._op.epilogue)):
            if (factor := _factor_of(node)) is not None and self._is_fixed(factor):
                folded = rewrite.Rewriter(replace={node: self._scaled(node.args[0], factor)})
                self._op.epilogue = folded.scalar(self._op.epilogue)
                return

    def _stored(self, value: Scalar) -> Scalar:
        used = [variable for variable in self._op.variables if sizes.free(variable) & value.free]
        return scalars.load(self.added.tabled(value, used), used)

    def precompute(self) -> None:
        reached = scalars.walk(self._op.epilogue, into=lambda node: not self._is_fixed(node))
        worked = [node for node in reached if node.op in ("mul", "div", "abs") and self._is_fixed(node)]
        self._op.epilogue = rewrite.Rewriter(replace={x: self._stored(x) for x in worked}).scalar(self._op.epilogue)


def fold_scales(graph: Graph, context: Context) -> None:
    """Make relu(acc * a * b + bias) * k into relu(acc * scale + shift), with those two worked out at load.

    That rounds differently, so it is left to precisions that already allow as much.
    """
    additions: dict[Op, list[Op]] = {}
    for op in graph.contractions() if context.narrow else ():
        quantizes = op.output.stored_as in context.eight_bit
        if op.output.phase is Phase.RUN and (quantizes or op.operands()[0].dtype in context.eight_bit):
            folder = _Folder(op)
            if quantizes:
                folder.distribute()
            folder.precompute()
            additions[op] = folder.added
    graph.insert_before(additions)
