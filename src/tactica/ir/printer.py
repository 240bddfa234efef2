"""A graph as text, for debugging."""

from __future__ import annotations

from tactica.ir.graph import Contraction, Graph, LoopNest, Op, Require, Tensor


def _declare(tensor: Tensor) -> str:
    return f"{tensor!r}: {tensor.dtype}{list(tensor.shape)}"


def _describe(op: Op) -> str:
    if isinstance(op, LoopNest):
        return f"loop{list(op.variables)} {', '.join(map(repr, op.bodies()))}"
    if isinstance(op, Require):
        return f"require {op.constraint.condition!r}"
    text = f"{type(op).__name__}{op.operands()}"
    return f"{text} then {list(op.store_at)} = {op.bodies()}" if isinstance(op, Contraction) else text


def show(graph: Graph, indent: str = "") -> str:
    lines = [f"{indent}graph({', '.join(map(_declare, graph.inputs))})"]
    for op in graph.ops:
        lines.append(f"{indent}  {', '.join(map(_declare, op.outputs))} = {_describe(op)}  # {' '.join(op.nodes[-3:])}")
        lines.extend(show(block, indent + "    ") for block in op.blocks())
    return "\n".join([*lines, f"{indent}  return {graph.outputs}"])
