"""Recognizes attention however an exporter has spelled it, so that it can run as flash attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import Attention, MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor
from tactica.ir.values import Values

from .context import Context

MAX_HEAD_SIZE = 256
_MAX_NODES = 200
_FAR_SMALLER, _MAX_SPREAD = 4, 3
_MAX_GEMMS = 4
"""With relative positions, several MatMuls meet in a score. One is QK, and the others make its bias."""
_CHEAP_IN_SCORES = {"const", "size", "cast", "select", "and", "or", "not", "lt", "le", "eq", "add", "sub", "mul"}


class _Matcher:
    def __init__(self, graph: Graph, hint: Values) -> None:
        self._hint = hint
        position = {op: position for position, op in enumerate(graph.ops)}
        self._gemms: dict[Tensor, list[MatMul]] = {}
        """The last few MatMuls that each tensor comes from through loops alone, the latest first."""
        self._after_softmax: set[Tensor] = set()
        for op in graph.ops:
            if isinstance(op, MatMul):
                self._gemms[op.output] = [op]
            elif isinstance(op, LoopNest):
                found = {gemm for tensor in op.inputs() for gemm in self._gemms.get(tensor, ())}
                self._gemms[op.output] = sorted(found, key=position.__getitem__, reverse=True)[:_MAX_GEMMS]
                if op.softmax or not (op.body.reduces or self._after_softmax.isdisjoint(op.inputs())):
                    self._after_softmax.add(op.output)
        self.added: list[Op] = []
        self._nodes: list[str] = []

    def _expanded(self, body: Scalar, wanted: Callable[[LoopNest], bool]) -> Scalar:
        def allowed(loop: LoopNest) -> bool:
            if loop.softmax or loop.body.reduces or not wanted(loop):
                return False
            self._nodes.extend(loop.nodes)
            return True

        while len(scalars.walk(body)) < _MAX_NODES and (deeper := loops.expand(body, allowed)) is not body:
            body = deeper
        return body

    def _tabled(self, value: Scalar, over: Sequence[Size], shape: Shape) -> Tensor:
        self.added.append(loops.loop(shape, lambda *i: rewrite.substitute(value, over, i), tuple(self._nodes[-1:])))
        return self.added[-1].output

    def match(self, second: MatMul) -> Attention | None:
        """Walk back from the PV product, through the softmax, to the QK product."""
        if second.a not in self._after_softmax:
            return None
        self.added, self._nodes = [], []
        *batch, query, _ = second.variables
        (key,) = loops.variables(second.a.shape[-1:])
        if isinstance(key, int) or not second.output.dtype.is_float or second.output.dtype.bits > 32:
            return None
        weights, zero_nans = _bare(self._expanded(second.a[(*batch, query, key)], lambda loop: True))
        softmax = weights.detail.source.producer if weights.op == "load" else None
        if not isinstance(softmax, LoopNest) or softmax.softmax is None or weights.detail.mask != 1:
            return None
        (scores, axis), at = softmax.softmax, weights.detail.indices
        others = [index for position, index in enumerate(at) if position != axis]
        if at[axis] != key or scores.shape[axis] != sizes.extent_of(key) or _depend(others, [key]):
            return None
        for first in self._gemms.get(scores, ()):
            known = len(self._nodes)
            score = self._expanded(scores[at], lambda loop: first in self._gemms.get(loop.output, ()))  # noqa: B023
            products = [load for load in scalars.loads(score) if first in self._gemms.get(load.detail.source, ())]
            if len(products) == 1 and products[0].detail.source is first.output and products[0].detail.mask == 1:
                outer = products[0].detail.indices[:-2]
                if products[0].detail.indices[-2:] == (query, key) and not _depend(outer, [query, key]):
                    break
            del self._nodes[known:]
        else:
            return None
        heads = first.a.shape[-1], second.shape[-1]
        if products[0].children:
            return None
        if not all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in heads):
            return None

        factor = scalars.const(1, first.output.dtype.compute)
        operands = []
        for operand, length in ((first.a, second.shape[-2]), (first.b, sizes.extent_of(key))):
            point = loops.variables((length, heads[0]))
            value, scale = self._unscaled(operand[(*outer, *point)])
            factor *= scale
            operands.append(self._tabled(value, (*batch, *point), (*second.shape[:-2], length, heads[0])))
        column, shape = second.variables[-1], (*second.shape[:-2], sizes.extent_of(key), heads[1])
        values = self._tabled(second.b[(*batch, column, key)], (*batch, key, column), shape)
        if not operands[0].dtype is operands[1].dtype is values.dtype:
            return None
        nodes = tuple(dict.fromkeys((*first.nodes, *reversed(self._nodes), *softmax.nodes, *second.nodes)))
        product = scalars.operand("product", factor.dtype) * factor
        score = self._expanded(rewrite.Rewriter(replace={products[0]: product}).scalar(score), self._only_spreads)
        score = self._hoisted(score, batch, query, key)
        op = Attention(
            outputs=second.outputs, nodes=nodes, shape=second.shape,
            q=operands[0], k=operands[1], v=values, key=key, score=score, zero_nans=zero_nans,
        )  # fmt: skip
        op.score = rewrite.substitute(score, second.variables, op.variables)
        return op

    def _only_spreads(self, loop: LoopNest) -> bool:
        """Whether it only adds far smaller tensors, as relative positions by row and by column do."""
        loads, most = scalars.loads(loop.body), self._hint(loop.output.numel) // _FAR_SMALLER
        is_sum = all(node.op in ("load", "add", "cast") for node in scalars.walk(loop.body))
        is_small = all(self._hint(load.detail.source.numel) <= most for load in loads)
        return is_sum and is_small and 1 < len(loads) <= _MAX_SPREAD and bool(self._gemms.get(loop.output))

    def _unscaled(self, load: Scalar) -> tuple[Scalar, Scalar]:
        """An operand as a load and a factor, which costs nothing once it is applied to the scores."""
        scale = scalars.const(1, load.dtype.compute)
        for _ in range(_MAX_NODES):
            producer = load.detail.source.producer if load.op == "load" else None
            body = producer.at(*load.detail[1:]) if isinstance(producer, LoopNest) else load
            if body is not load and body.op == "load" and not body.children:
                load = body
            elif body.op in ("mul", "div") and body.args[0].op == "load" and not body.args[1].varying:
                load, scale = body.args[0], scalars.apply(body.op, scale, body.args[1])
            else:
                break
        return load, scale

    def _hoisted(self, score: Scalar, batch: list[Size], query: Size, key: Size) -> Scalar:
        """Store each mask or bias over only the indices that it depends on."""
        with_product = scalars.fed_by_operands(score)
        replacements = {}
        for part in dict.fromkeys(arg for node in scalars.walk(score) if node in with_product for arg in node.args):
            if part not in with_product and part.varying:
                whole = self._expanded(part, lambda loop: not self._gemms.get(loop.output))
                # What stays in the kernel is the cheap work that has as many indices as the whole has.
                for axes in ([query, key], [query, key, *(axis for axis in batch if _depend([axis], [whole]))]):
                    kept = {node for node in scalars.walk(whole) if all(_depend([axis], [node]) for axis in axes)}
                    if all(node.op in _CHEAP_IN_SCORES for node in kept):
                        replacements[part] = self._stored_narrowly(whole, kept, [*batch, query, key])
                        break
                else:
                    if any(_depend([axis], [part]) and not _depend([axis], [whole]) for axis in batch):
                        replacements[part] = self._stored_narrowly(whole, set(), [*batch, query, key])
        return rewrite.Rewriter(replace=replacements).scalar(score)

    def _stored_narrowly(self, whole: Scalar, kept: set[Scalar], variables: list[Size]) -> Scalar:
        replacements = {}
        for part in [arg for node in scalars.walk(whole) if node in kept for arg in node.args] if kept else [whole]:
            if part not in kept and part not in replacements and scalars.loads(part):
                used = [variable for variable in variables if _depend([variable], [part])]
                replacements[part] = self._tabled(part, used, tuple(map(sizes.extent_of, used)))[used]
        return rewrite.Rewriter(replace=replacements).scalar(whole)


def _depend(these: Sequence[Size], those: Sequence[Size | Scalar]) -> bool:
    """Whether the two share a loop variable."""
    atoms = {atom for size in these for atom in sizes.free(size) if atom.kind == "index"}
    return any(not isinstance(other, int) and not atoms.isdisjoint(other.free) for other in those)


def _bare(weights: Scalar) -> tuple[Scalar, bool]:
    """The attention weights without casts, and without the select that turns NaN to zero."""
    zero_nans = False
    while True:
        if weights.op == "cast" and weights.args[0].dtype.is_float and weights.dtype.bits >= 16:
            weights = weights.args[0]
        elif (
            weights.op == "select"
            and weights.args[1].number == 0
            and weights.args[0] is scalars.is_nan(weights.args[2])
        ):
            weights, zero_nans = weights.args[2], True
        else:
            return weights, zero_nans


def recognize_attention(graph: Graph, context: Context) -> None:
    """Replace each softmax(Q K^T) V by one operation that never stores the scores."""
    matcher = _Matcher(graph, context.hint)
    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if isinstance(op, MatMul) and (attention := matcher.match(op)):
            replacements[op] = [*matcher.added, attention]
    graph.replace(replacements)
    for op in graph.ops:
        if isinstance(op, LoopNest):
            op.softmax = None
