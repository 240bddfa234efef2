"""Chooses which float32 tensors are stored in 16 bits. Kernels compute in float32 either way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tactica.ir import scalars, sizes
from tactica.ir.contractions import Attention, Contraction, Conv
from tactica.ir.dtypes import F16, F32, DType
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, LoopNest, Op
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase, Tensor

from . import magnitudes
from .context import Context, Policy
from .magnitudes import Kind, Magnitude
from .simplify import behind

_FAR_SMALLER = 16
_SATURATING = {"exp", "sigmoid", "tanh", "erf", "pow"}
"""Their results come so near to 0 or 1 that 16 bits would round them there."""


def _pinned(op: Op, policy: Policy) -> DType | None:
    """Where the nodes of one operation disagree, only float32 serves them all."""
    types = {policy.pinned[node] for node in op.nodes if node in policy.pinned}
    return F32 if len(types) > 1 else next(iter(types), None)


def _magnitude(tensor: Tensor, policy: Policy) -> Magnitude:
    if tensor not in policy.magnitudes:
        policy.magnitudes[tensor] = magnitudes.of_source(tensor)
    return policy.magnitudes[tensor]


def _after_table(op: Contraction, policy: Policy) -> Magnitude | None:
    """Embeddings and the weights that they meet first are both known, so their product needs no guess."""
    for rows, weights in itertools.permutations(op.operands()):
        found, data = _magnitude(rows, policy), behind(weights)[1].detail.source.data
        k_extent = sizes.product(weights.shape[1:] if isinstance(op, Conv) else weights.shape[-1:])
        if found.is_measured and data is not None and isinstance(k_extent, int):
            scale = found.scale * magnitudes.root_mean_square(data) * math.sqrt(k_extent)
            return Magnitude(scale, cause=op.main) if scale > magnitudes.NEAR_LIMIT else None
    return None


def _estimate(op: Op, policy: Policy) -> Magnitude:
    if isinstance(op, LoopNest):
        return magnitudes.estimate(op.body, lambda tensor: _magnitude(tensor, policy), op.main)
    # Attention gives a mean of its values, whatever the scores.
    sources = [op.v] if isinstance(op, Attention) else op.operands() if isinstance(op, Contraction) else op.inputs()
    parts = [_magnitude(tensor, policy) for tensor in sources if tensor.dtype.is_float]
    extreme = [part for part in parts if not part.is_ordinary]
    if not isinstance(op, Contraction):
        return max(extreme, default=Magnitude(), key=lambda part: part.scale)._replace(kind=Kind.PLAIN)
    if not extreme and not isinstance(op, Attention) and (found := _after_table(op, policy)):
        return found
    kind = Kind.FIXED if {part.kind for part in parts} == {Kind.FIXED} else Kind.PLAIN
    return Magnitude(math.prod(part.scale for part in extreme), kind, extreme[0].cause if extreme else "")


def _overflows(tensor: Tensor, policy: Policy) -> bool:
    return policy.all_large or tensor in policy.overflowing or tensor.name in policy.large_tensors


def _was_seen_large(op: Op, policy: Policy) -> bool:
    """Only named tensors were measured as they are here. The others go by their node, and by what they read."""
    if isinstance(op, Attention):  # Its nodes may hold a large mask, but its result is a mean of its values.
        return _overflows(op.v, policy)
    if op.output.name and isinstance(op, LoopNest) and not op.is_view:
        return False
    if isinstance(op, LoopNest) and any(_overflows(tensor, policy) for tensor in op.inputs()):
        return True
    return not (isinstance(op, LoopNest) and op.is_view) and not policy.large_nodes.isdisjoint(op.nodes)


def _choose_operand_type(op: Contraction | RecurrentLayer, context: Context) -> DType:
    policy = context.precision
    pinned = _pinned(op, policy)
    wanted = pinned or (F32 if op in policy.exact else context.narrow or F32)
    if wanted is not F16:  # bfloat16 has the range of float32.
        return wanted
    # A recurrent layer multiplies its own output, which starts as one of its inputs.
    operands = op.operands() if isinstance(op, Contraction) else [op.output, *op.inputs()]
    if any(_overflows(tensor, policy) for tensor in operands):
        return F32
    extreme = [found for tensor in op.operands() if not (found := _magnitude(tensor, policy)).is_ordinary]
    if extreme and not pinned:
        policy.widened[op.main] = extreme[0].cause
        return F32
    return F16


def _sources(node: Scalar) -> list[Tensor]:
    """What a scalar reads, other than through a reduction."""
    return [n.detail.source for n in scalars.walk(node, into=lambda n: n.op != "reduce") if n.op == "load"]


def _divisors(ops: Sequence[Op]) -> set[Tensor]:
    """Probabilities and the like on their way to a division or a logarithm, which a rounded 0 would make infinite."""
    feeding: set[Tensor] = set()
    for op in reversed(ops):
        if isinstance(op, LoopNest) and op.output in feeding:
            feeding.update(_sources(op.body))
        for node in scalars.walk(*op.bodies()):
            if node.op in ("log", "log1p", "atanh", "div") or (node.op == "pow" and (node.args[1].number or 0) < 0):
                feeding.update(_sources(node.args[node.op == "div"]))
    found: set[Tensor] = set()
    for op in (op for op in ops if isinstance(op, LoopNest) and op.output in feeding and not op.body.reduces):
        if not found.isdisjoint(op.inputs()) or any(node.op in _SATURATING for node in scalars.walk(op.body)):
            found.add(op.output)
    return found


def _following(op: LoopNest, context: Context) -> DType | None:
    """The type of a loop that no contraction reads: that of its inputs, unless its values may not fit."""
    is_sum = op.body.op == "reduce" and op.body.detail.kind in ("add", "mul")
    if is_sum or not context.precision.magnitudes[op.output].is_ordinary:
        return None
    # A statistic or a scale is too small for its bytes to matter, and often needs the digits.
    most = _FAR_SMALLER * context.hint(op.output.numel)
    return context.narrow if any(x.storage and context.hint(x.numel) < most for x in op.inputs()) else None


def choose_storage(graph: Graph, context: Context) -> None:
    """Narrow what contractions read and write, and what follows from that without risk of overflow."""
    policy = context.precision
    if context.narrow is None and set(policy.pinned.values()) <= {F32}:
        return
    wide = policy.wide | _divisors(graph.ops)
    for op in graph.ops:
        if op.outputs and not isinstance(op, Control):
            policy.magnitudes.update(dict.fromkeys(op.outputs, _estimate(op, policy)))
            if _was_seen_large(op, policy):
                policy.overflowing.update(op.outputs)
        if _pinned(op, policy) is F32:
            wide.update(op.inputs(), op.outputs)

    read_as: dict[Tensor, DType] = {}
    for op in graph.contractions():
        if op.operands()[0].dtype is F32 and op.output.phase is Phase.RUN:
            dtype = op.operand_storage = _choose_operand_type(op, context)
            sources = [behind(operand)[1].detail.source for operand in op.operands()]
            read_as.update((source, dtype if read_as.get(source, dtype) is dtype else F32) for source in sources)

    for op in graph.ops:
        if isinstance(op, RecurrentLayer) and op.weights.dtype is F32:
            op.operand_storage = _choose_operand_type(op, context)
        if (
            not isinstance(op, (LoopNest, Contraction, RecurrentLayer))
            or op.output.dtype is not F32
            or op.output.phase is not Phase.RUN
        ):
            continue
        tensor = op.output
        chosen = read_as.get(tensor) or _pinned(op, policy)
        if chosen is None and isinstance(op, LoopNest):
            chosen = _following(op, context)
        elif chosen is None and (context.narrow is not F16 or policy.magnitudes[tensor].is_ordinary):
            chosen = context.narrow
        is_wide = tensor in wide or tensor.is_plain or (chosen is F16 and _overflows(tensor, policy))
        if chosen and chosen is not F32 and not is_wide:
            tensor.storage = chosen
