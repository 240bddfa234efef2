"""Merges two 1x1 convolutions whose results are summed into one, over their inputs side by side.

That is the end of a bottleneck block with a projection shortcut. The shortcut's result is then never stored.
"""

from __future__ import annotations

import itertools

from tactica.ir import loops, sizes
from tactica.ir.contractions import Conv, Window
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase, Tensor

from .context import Context

_ALIGNMENT = 8
_LEAST_SAVED = 1 << 19
"""With fewer elements, a shortcut does better to run beside the long branch."""
_MAX_SUMS = 6
"""How many sums within sums are opened. A chain may be thousands long, and double its terms at each link."""


def _terms(value: Scalar, passed: list[Op], sums: int = _MAX_SUMS) -> list[Scalar]:
    """What it adds up, through the sums that nothing else reads. Those go into `passed`."""
    if not sums:
        return [value]
    if value.op == "add":
        return [term for part in value.args for term in _terms(part, passed, sums - 1)]
    if value.op == "load" and value.detail.mask == 1:
        source, indices, _ = value.detail
        if isinstance(loop := source.producer, LoopNest) and loop.body.op == "add" and len(source.users) == 1:
            passed.append(loop)
            return _terms(loop.at(indices), passed, sums)
    return [value]


def _pointwise(term: Scalar, context: Context) -> Conv | None:
    """The 1x1 convolution that a term reads, if nothing else does."""
    op = term.detail.source.producer if term.op == "load" and term.detail.mask == 1 else None
    if not isinstance(op, Conv) or len(op.output.users) > 1 or op.output.phase is not Phase.RUN:
        return None
    is_pinned = any(node in context.precision.pinned for node in op.nodes)
    # Weights that are worked out may be quantized ones, which are better left packed.
    if op.b.data is None or op.b.dtype is not op.output.dtype or is_pinned:
        return None
    axes = zip(op.shape[2:], op.a.shape[2:], op.window.strides, strict=True)
    is_unpadded = set(op.window.pads) == {0} and all(n == (m - 1) // step + 1 for n, m, step in axes)
    is_pointwise = op.groups == 1 and set(op.b.shape[2:]) == {1} and sizes.divisible(op.b.shape[1], _ALIGNMENT)
    return op if is_unpadded and is_pointwise else None


def _side_by_side(first: Tensor, second: Tensor, nodes: tuple[str, ...]) -> LoopNest:
    shape = (first.shape[0], first.shape[1] + second.shape[1], *first.shape[2:])
    joined = loops.loop(shape, lambda *i: loops.concatenated((first, second), 1, i), nodes)
    joined.concat = (first, second), 1
    return joined


def _merged(first: Conv, second: Conv) -> list[Op]:
    """The convolution comes last."""
    nodes, space = (*first.nodes, *second.nodes), first.shape[2:]
    added = loops.Helpers(nodes)

    def sampled(op: Conv) -> Tensor:
        if op.a.shape[2:] == space:
            return op.a
        corner = [0] * len(space)
        return added.loop((*op.a.shape[:2], *space), lambda n, c, *at: op.a[(n, c, *op.window.positions(at, corner))])

    a, b = _side_by_side(sampled(first), sampled(second), nodes), _side_by_side(first.b, second.b, nodes)
    window = Window((1,) * len(space), (1,) * len(space), (0,) * len(space))
    result = Tensor(first.output.dtype, first.shape)
    return [*added, a, b, Conv(outputs=[result], nodes=nodes, shape=first.shape, a=a.output, b=b.output, window=window)]


def _pays(first: Conv, second: Conv, context: Context) -> bool:
    """A strided input must be copied, and so must one that is the model's own."""
    copied = [op for op in (first, second) if op.a.shape[2:] != op.shape[2:] or not op.a.producer]
    pixels = first.output.numel // first.shape[1]
    return context.hint(pixels * (first.shape[1] - sizes.total(op.a.shape[1] for op in copied))) >= _LEAST_SAVED


def merge_projection_shortcuts(graph: Graph, context: Context) -> None:
    additions: dict[Op, list[Op]] = {}
    seen: set[Op] = set()
    for loop in reversed(graph.ops if context.tensor_cores else ()):
        if not isinstance(loop, LoopNest) or loop.body.op != "add" or loop.body.reduces or loop in seen:
            continue
        passed: list[Op] = []
        terms = _terms(loop.body, passed)
        seen.update(passed)
        convs = [(term, op) for term in terms if (op := _pointwise(term, context))]
        for (x, first), (y, second) in itertools.combinations(convs, 2):
            is_alike = first is not second and first.shape == second.shape and x.detail.indices == y.detail.indices
            if is_alike and _pays(first, second, context):
                additions[loop] = _merged(first, second)
                terms.remove(x)
                terms.remove(y)
                loop.body = sum(terms, additions[loop][-1].output[x.detail.indices])
                loop.nodes = (*(name for op in reversed(passed) for name in op.nodes), *loop.nodes)
                break
    graph.insert_before(additions)
