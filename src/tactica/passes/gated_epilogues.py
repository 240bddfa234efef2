"""Folds a gate such as SwiGLU or GEGLU, which joins the two halves of a GEMM's columns, into that GEMM."""

from __future__ import annotations

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import MatMul, View
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase

from .anchors import cropped_point
from .context import Context

_CHUNK_BYTES = 16


def suits_tensor_cores(op: MatMul) -> bool:
    """Only tactica's own kernels have a paired epilogue, so the GEMM must be one that they take."""
    view, itemsize = op.views["a"], op.operand_type.itemsize
    form = sizes.linear(op.a.address(view.indices), view.variables)
    if form is None or form[1][1] != 1 or itemsize > 2:
        return False
    return all(sizes.divisible(size * itemsize, _CHUNK_BYTES) for size in (form[0], form[1][0], view.shape[1]))


def _paired(op: MatMul, gate: LoopNest, first: Scalar, second: Scalar) -> list[Op] | None:
    """The GEMM with its weights interleaved, so that one thread gets both columns of each pair."""
    (rows, columns), half = op.shape, op.shape[1] // 2
    paired = MatMul(outputs=gate.outputs, nodes=(*op.nodes, *gate.nodes), main=op.main, shape=op.shape, a=op.a, b=op.b)
    row, pair = paired.variables[0], paired.variables[1] // 2
    halves = [rewrite.binding(op.variables, (row, pair + start)) for start in (0, half)]
    first_at, second_at = (rewrite.Rewriter(binding).sizes(op.store_at) for binding in halves)
    found = cropped_point(gate, first, first_at)
    if found is None or found[1] != 1 or gate.output.numel != rows * half or second.detail.mask != 1:
        return None
    to_point = rewrite.binding(gate.variables, found[0])
    if rewrite.Rewriter(to_point).sizes(second.detail.indices) != second_at:
        return None
    results = [scalars.operand(name, op.result.dtype) for name in ("result", "odd")]
    values = {
        load: rewrite.Rewriter(binding, replace={op.result: result}).scalar(op.epilogue)
        for load, binding, result in zip((first, second), halves, results, strict=True)
    }
    view = op.views["b"]
    weights = loops.loop(
        (columns, view.shape[1]),
        lambda n, k: rewrite.substitute(op.b[view.indices], view.variables, (n // 2 + n % 2 * half, k)),
        op.nodes,
    )
    weights.output.storage, weights.output.is_stored = op.operand_type, True
    paired.b, paired.result, paired.operand_storage = weights.output, op.result, op.operand_type
    paired.views = {"a": op.views["a"], "b": View(view.shape, weights.variables, weights.variables)}
    paired.epilogue, paired.store_at = rewrite.Rewriter(to_point, replace=values).scalar(gate.body), found[0]
    paired.is_paired = True
    return [weights, paired]


def _gate_of(op: MatMul) -> LoopNest | None:
    result, (gate, *others) = op.output, op.output.users
    if others or result.is_plain or result.is_stored or result.phase is not Phase.RUN or op.store_mask != 1:
        return None
    if len(op.shape) != 2 or not isinstance(op.shape[1], int) or op.shape[1] % 4 or op.b.phase is not Phase.WEIGHTS:
        return None
    return gate if isinstance(gate, LoopNest) and not gate.body.reduces and suits_tensor_cores(op) else None


def fuse_gates(graph: Graph, context: Context) -> None:
    """The GEMM then stores half as much, and nothing reads that back."""
    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops if context.tensor_cores else ():
        if isinstance(op, MatMul) and (gate := _gate_of(op)) and gate not in replacements:
            loads = [load for load in scalars.loads(gate.body) if load.detail.source is op.output]
            if len(loads) == 2 and (ops := _paired(op, gate, *loads) or _paired(op, gate, *loads[::-1])):
                replacements[op], replacements[gate] = [], ops
    graph.replace(replacements)
