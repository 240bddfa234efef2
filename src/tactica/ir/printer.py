"""A graph as text, for those who look into a build."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

from tactica.ir import scalars
from tactica.ir.contractions import Attention, Contraction, Conv
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopGroup, LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase, Tensor

_MAX_NESTING = 6
_SHOWN_APART = ("outputs", "nodes", "main", "payload", "recurrence", "targets", "value", "mask")


def _declare(tensor: Tensor) -> str:
    notes = [repr(tensor.name)] if tensor.name else []
    if tensor.stored_as is not tensor.dtype:
        notes.append(f"stored as {tensor.stored_as}")
    if tensor.axis_order != list(range(tensor.rank)):
        notes.append(f"axis order {tensor.axis_order}")
    if tensor.place:
        notes.append(f"in {tensor.whole!r} from {tensor.place.start} on axis {tensor.place.axis}")
    if tensor.data is None and tensor.phase is not Phase.RUN:
        notes.append("at load" if tensor.phase is Phase.WEIGHTS else "once a shape")
    return f"{tensor!r}: {tensor.dtype}{list(tensor.shape)}" + (f" ({', '.join(notes)})" if notes else "")


def _declare_all(tensors: Iterable[Tensor]) -> str:
    return ", ".join(map(_declare, tensors))


def _assignments(targets: Sequence[tuple[str, Scalar]]) -> list[str]:
    """Shared and deep subexpressions get lines of their own, so that the text grows only as the body does."""
    nodes = scalars.walk(*(value for _, value in targets), into=lambda node: bool(node.args))
    uses = Counter(arg for node in nodes for arg in node.args)
    lines: list[str] = []
    texts: dict[Scalar, tuple[str, int]] = {}
    for node in nodes:
        text = scalars.spelled(node, [texts[arg][0] for arg in node.args])
        nesting = max((texts[arg][1] + 1 for arg in node.args), default=0)
        if node.args and (uses[node] > 1 or nesting >= _MAX_NESTING):
            lines.append(f"%{len(lines)} = {text}")
            text, nesting = f"%{len(lines) - 1}", 0
        texts[node] = text, nesting
    return [*lines, *(f"{target} = {texts[value][0]}" for target, value in targets)]


def _work(op: Op) -> tuple[str, list[str]]:
    """What follows the operation's name on its line, and the lines below."""
    if isinstance(op, LoopNest):
        stores = zip(op.outputs, ((op.variables, op.body), *op.extra_outputs), strict=False)
        return str(list(op.variables)), _assignments([(f"{x!r}{list(at)}", value) for x, (at, value) in stores])
    if isinstance(op, Contraction):
        lines = [
            f"{name}{list(view.variables)} = {getattr(op, name)!r}{list(view.indices)}"
            for name, view in op.views.items()
        ]
        score = [(f"score[key {op.key}]", op.score)] if isinstance(op, Attention) else []
        lines += _assignments([*score, (f"{op.output!r}{list(op.store_at)}", op.epilogue)])
        lines += _work(op.second.loop)[1] if op.second else []
        window = f" {op.window}, groups={op.groups}" if isinstance(op, Conv) else ""
        return f"{list(op.variables)} of {op.operands()}{window}", lines
    if isinstance(op, LoopGroup):
        return "", [line for member in op.members for line in show_op(member).splitlines()]
    own = (field.name for field in dataclasses.fields(op) if field.name not in _SHOWN_APART)
    settings = ", ".join(f"{name}={value!r}" for name in own if not isinstance(value := getattr(op, name), Graph))
    return f"({settings})", _assignments([(f"body{at}", body) for at, body in enumerate(op.bodies())])


def show_op(op: Op, indent: str = "") -> str:
    head, lines = _work(op)
    results = f"{_declare_all(op.outputs)} = " if op.outputs else ""
    nodes = f"  # {', '.join(map(repr, op.nodes))}" if op.nodes else ""
    below = [*(f"{indent}    {line}" for line in lines), *(show(block, indent + "    ") for block in op.blocks())]
    return "\n".join([f"{indent}{results}{type(op).__name__}{head}{nodes}", *below])


def show(graph: Graph, indent: str = "") -> str:
    constants = [f"{indent}  {_declare(tensor)} = constant" for tensor in graph.captures() if tensor.data is not None]
    ops = [show_op(op, indent + "  ") for op in graph.ops]
    return "\n".join(
        [f"{indent}graph({_declare_all(graph.inputs)})", *constants, *ops, f"{indent}  return {graph.outputs}"]
    )
