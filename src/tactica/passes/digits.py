"""Finds the floats that need all their digits, which neither 16-bit storage nor TF32 may round.

Most arithmetic passes a relative error on unchanged. A sine, a remainder or a rounding turns the error of a large
argument into one as large as its result, and a comparison turns any error into another answer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tactica.ir import scalars, sizes
from tactica.ir.contractions import Attention, Contraction, Conv
from tactica.ir.dtypes import BOOL, F32, I8, U8
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op, Primitive, Read
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase, Tensor

from .context import Context

_PERIODIC = {"sin", "cos", "tan", "rem"}
_ROUNDING = {"floor", "ceil", "round"}
_LINEAR = {"cast", "finite", "add", "sub", "mul", "exact_mul", "div", "neg", "abs", "min", "max", "reduce", "select"}
_SHORT_K = 16
"""A GEMM with no more terms than this waits for memory, so it loses little without the tensor cores."""


def _values(root: Scalar) -> list[Scalar]:
    """The nodes whose values go into it, without those that only find an element or choose a branch."""
    nodes = scalars.walk(root, into=lambda node: node.op != "load" and node.dtype is not BOOL)
    return [node for node in nodes if node.dtype is not BOOL]


def _sources(*roots: Scalar) -> list[Tensor]:
    return [node.detail.source for root in roots for node in _values(root) if node.op == "load"]


def _rounds(node: Scalar) -> bool:
    """Quantizers are left out: their levels are coarser than float16."""
    if node.op == "cast":
        return node.dtype.is_integer and node.dtype.bits > 8 and node.args[0].dtype.is_float
    return node.op in _ROUNDING


def _compares(node: Scalar) -> bool:
    """Whether it tests for equality or holds data against data. A threshold, as in ELU, needs no more digits."""
    if node.op not in ("eq", "lt", "le") or not node.args[0].dtype.is_float or node.args[0] is node.args[1]:
        return False
    if node.op == "eq" and any(0 < abs(arg.number or 0) < float("inf") for arg in node.args):
        return True
    return all(any(source.phase is Phase.RUN for source in _sources(arg)) for arg in node.args)


def _is_running_sum(op: Op) -> bool:
    """Whether it is a running sum. As a loop, that is a sum whose mask moves with the output while its terms stay."""

    def moving(parts: Iterable[sizes.Size]) -> set[sizes.Atom]:
        return {atom for part in parts for atom in sizes.free(part) if atom.kind == "index"}

    if not (isinstance(op, LoopNest) and op.body.reduces):
        return type(op) is Primitive  # Scans. Sorts and NMS need their digits too.
    return any(moving([load.detail.mask]) - moving(load.detail.indices) for load in scalars.loads(op.body))


def _feeding(ops: Sequence[Op], tensors: Iterable[Tensor], through: type | tuple[type, ...]) -> set[Tensor]:
    """These tensors, and those that they are made from by operations of some kinds."""
    found = set(tensors)
    for op in reversed(ops) if found else ():
        if isinstance(op, through) and not found.isdisjoint(op.outputs):
            found.update(_sources(op.body) if isinstance(op, LoopNest) else op.inputs())
    return found


def _from_integers(ops: Sequence[Op]) -> set[Tensor]:
    """Positions, counts and samples: made from sizes and integer inputs by scaling and shifting alone."""
    found: set[Tensor] = set()

    def counts(node: Scalar) -> bool:
        if node.op != "load":
            return node.op == "size"
        source = node.detail.source
        is_given = source.producer is None and source.phase is not Phase.WEIGHTS
        return source in found or (is_given and source.dtype.is_integer and source.dtype.bits > 8)

    def keeps(node: Scalar) -> bool:
        if node.op == "load":
            return node.detail.source.phase is Phase.WEIGHTS and not node.children
        return node.op == "const" or node.op in _LINEAR

    for op in (op for op in ops if isinstance(op, LoopNest)):
        nodes = _values(op.body)
        if any(map(counts, nodes)) and all(counts(node) or keeps(node) for node in nodes):
            found.add(op.output)
    return found


def _deciding_sizes(ops: Sequence[Op]) -> Iterator[tuple[Tensor, str]]:
    """The floats that are rounded to a size for later GEMMs, as durations are in speech synthesis."""
    last = max((at for at, op in enumerate(ops) if isinstance(op, Contraction)), default=0)
    sizing = _feeding(ops, (op.source for op in ops[:last] if isinstance(op, Read)), LoopNest)
    for op in ops:
        if isinstance(op, LoopNest) and op.output in sizing:
            rounded = (node for node in _values(op.body) if _rounds(node))
            yield from ((source, op.main) for source in _sources(*rounded))


def _summed_into_phases(ops: Sequence[Op], angles: set[Tensor]) -> Iterator[tuple[Tensor, str]]:
    """The frequencies of oscillators, whose errors add up over the whole signal."""
    for op in ops:
        if not angles.isdisjoint(op.outputs) and _is_running_sum(op):
            yield from ((source, op.main) for source in op.inputs() if source.dtype.is_float)


def _quantized_by_their_range(ops: Sequence[Op]) -> Iterator[tuple[Tensor, str]]:
    """The inputs of dynamic quantizers. An error in a tensor's peak moves its scale, and so each of its levels."""
    for op in ops:
        if isinstance(op, LoopNest) and op.output.dtype in (I8, U8) and op.output.phase is Phase.RUN:
            floats = [source for source in _sources(op.body) if source.dtype.is_float and source.phase is Phase.RUN]
            if any(source.producer and source.numel == 1 != op.output.numel for source in floats):
                yield from ((source, op.main) for source in floats)


def _is_shallow(op: Contraction, context: Context) -> bool:
    k_extents = op.b.shape[1:] if isinstance(op, Conv) else op.operands()[0].shape[-1:]
    return not isinstance(op, Attention) and context.hint(sizes.product(k_extents)) <= _SHORT_K


def _round_as_typed(ops: Sequence[Op], tensors: set[Tensor]) -> None:
    """A float16 tensor is rounded only if it is stored, so two kernels could otherwise disagree on its value."""
    for op in ops:
        if op.outputs and op.output in tensors and op.output.dtype.is_float and op.output.dtype.bits == 16:
            if isinstance(op, Contraction):
                op.epilogue = op.epilogue.to(F32).to(op.output.dtype)
            elif isinstance(op, LoopNest) and not (op.concat or op.body.op in ("load", "cast")):
                op.body = op.body.to(F32).to(op.output.dtype)


def keep_digits(graph: Graph, context: Context) -> None:
    """Tell the precision policy which tensors stay in float32, and which GEMMs multiply in it."""
    ops, policy = graph.ops, context.precision
    angles: list[Tensor] = []
    compared: list[Tensor] = []
    others: list[Tensor] = []
    for op in ops:
        for node in scalars.walk(*op.bodies()):
            if node.op in _PERIODIC:
                angles += _sources(*node.args)
            elif _compares(node):
                compared += _sources(*node.args)
            elif _rounds(node):
                others += _sources(*node.args)
        if _is_running_sum(op):
            others += op.inputs()
    _round_as_typed(ops, _feeding(ops, compared, LoopNest))

    # Where any error at all changes the result, everything that leads there is exact.
    causes = {tensor: node for tensor, node in policy.needed_by.items() if tensor in graph.outputs}
    causes.update(_deciding_sizes(ops))
    causes.update(_quantized_by_their_range(ops))
    causes.update(_summed_into_phases(ops, _feeding(ops, angles, LoopNest)))
    for op in reversed(ops) if causes else ():
        if cause := next((causes[tensor] for tensor in op.outputs if tensor in causes), None):
            causes.update(dict.fromkeys(_sources(op.body) if isinstance(op, LoopNest) else op.inputs(), cause))
            policy.needed_by.update((tensor, cause) for block in op.blocks() for tensor in block.outputs)
    policy.needed_by.update(causes)

    # Elsewhere it is enough to go back to a GEMM with a large K, which averages the errors of its operands.
    needed, counted = {*angles, *compared, *others, *causes}, _from_integers(ops)
    for op in reversed(ops):
        if isinstance(op, LoopNest) and op.output in needed:
            needed.update(_sources(op.body))
        elif isinstance(op, RecurrentLayer) and (reasons := [causes[x] for x in op.outputs if x in causes]):
            policy.exact[op] = reasons[0]
        elif isinstance(op, Contraction) and op.operands()[0].dtype is F32:
            is_cheap = op.output.phase is not Phase.RUN or not counted.isdisjoint(op.operands())
            if is_cheap or op.output in causes or (op.output in needed and _is_shallow(op, context)):
                policy.exact[op] = causes.get(op.output) if op.output.phase is Phase.RUN else None
                needed.update(op.operands())
    policy.wide |= needed
