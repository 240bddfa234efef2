"""Gradient, by differentiating the primitives that a subgraph lowers to. It is meant to be right, not fast."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import Conv, MatMul
from tactica.ir.dtypes import BOOL
from tactica.ir.ops import LoopNest, Op, Scatter
from tactica.ir.scalars import Scalar, apply, equal, select
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Tensor

from .control import Body
from .indexing import scattered

_sqrt, _exp = partial(apply, "sqrt"), partial(apply, "exp")
_UNARY: dict[str, Callable[[Scalar, Scalar], Scalar | float]] = {
    "neg": lambda x, y: -1, "abs": lambda x, y: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "floor": lambda x, y: 0, "ceil": lambda x, y: 0, "round": lambda x, y: 0,
    "sqrt": lambda x, y: 0.5 / y, "erf": lambda x, y: _exp(-x * x) * (2 / math.sqrt(math.pi)),
    "exp": lambda x, y: y, "expm1": lambda x, y: y + 1, "log": lambda x, y: 1 / x, "log1p": lambda x, y: 1 / (1 + x),
    "sigmoid": lambda x, y: y * (1 - y), "tanh": lambda x, y: 1 - y * y, "tan": lambda x, y: 1 + y * y,
    "sin": lambda x, y: apply("cos", x), "cos": lambda x, y: -apply("sin", x),
    "sinh": lambda x, y: apply("cosh", x), "cosh": lambda x, y: apply("sinh", x),
    "asin": lambda x, y: 1 / _sqrt(1 - x * x), "acos": lambda x, y: -1 / _sqrt(1 - x * x),
    "atan": lambda x, y: 1 / (1 + x * x), "atanh": lambda x, y: 1 / (1 - x * x),
    "asinh": lambda x, y: 1 / _sqrt(x * x + 1), "acosh": lambda x, y: 1 / _sqrt(x * x - 1),
}  # fmt: skip
"""The slope of each function, from its argument and its result."""


def _shares(node: Scalar, seed: Scalar) -> Sequence[Scalar]:
    """What each argument gets of a node's adjoint."""
    a, b = node.args[0], node.args[-1]
    match node.op:
        case "add" | "sub":
            return seed, seed if node.op == "add" else -seed
        case "mul" | "exact_mul":
            return seed * b, seed * a
        case "div":
            return seed / b, -seed * node / b
        case "rem":
            return seed, -seed * (a - node) / b
        case "pow":
            return seed * b * apply("pow", a, b - 1), select(equal(a, 0), 0, seed * node * apply("log", a))
        case "max" | "min":
            return select(equal(node, b), 0, seed), select(equal(node, b), seed, 0)
        case "select":
            return seed, select(a, seed, 0), select(a, 0, seed)
        case "cast":
            return [seed.to(a.dtype.compute)]
    if node.op not in _UNARY:
        raise ValueError(f"it cannot differentiate the operation {node.op}")
    return [seed * _UNARY[node.op](a, node)]


def _reduction_share(node: Scalar, seed: Scalar, at: Shape, term: Scalar) -> Scalar:
    kind, variables = node.detail
    if kind == "add":
        return seed
    if kind == "mul":
        is_own = sizes.product(map(sizes.eq, variables, at))
        return seed * scalars.reduce("mul", variables, select(is_own, 1, node.args[0]))
    ties = scalars.reduce("add", variables, equal(node.args[0], node).to(seed.dtype))
    return select(equal(term, node), seed / ties, 0)


def _reached(root: Scalar, seed: Scalar, point: Shape, active: set[Tensor]) -> Iterator[tuple[Scalar, Scalar, Shape]]:
    """Each load of an active tensor, its adjoint, and the variables of the loops around it."""
    order, live = scalars.walk(root), set[Scalar]()
    for node in order:
        if node.dtype.is_float and (node.detail.source in active if node.op == "load" else live & {*node.args}):
            live.add(node)
    adjoints = {root: seed}
    for node in reversed(order):
        if node not in live or node not in adjoints:
            continue
        if node.op == "load":
            yield node, adjoints[node], point
        elif node.op == "reduce":
            at = loops.variables(list(map(sizes.extent_of, node.detail.variables)))
            term = rewrite.substitute(node.args[0], node.detail.variables, at)
            yield from _reached(term, _reduction_share(node, adjoints[node], at, term), (*point, *at), active)
        else:
            for argument, share in zip(node.args, _shares(node, adjoints[node]), strict=True):
                if argument in live:
                    adjoints[argument] = adjoints[argument] + share if argument in adjoints else share


def _as_loop(op: MatMul | Conv) -> LoopNest:
    a, b = op.a, op.b
    if isinstance(op, MatMul):
        return loops.loop(
            op.shape, lambda *i: loops.reduce("add", a.shape[-1:], lambda k: a[(*i[:-1], k)] * b[(*i[:-2], i[-1], k)])
        )

    def term(n: Size, f: Size, pixel: Shape, c: Size, *taps: Size) -> Scalar:
        at, channel = op.window.positions(pixel, taps), f // (op.shape[1] // op.groups) * b.shape[1] + c
        return a.masked((n, channel, *at), sizes.product(map(sizes.inside, at, a.shape[2:]))) * b[(f, c, *taps)]

    return loops.loop(op.shape, lambda n, f, *pixel: loops.reduce("add", b.shape[1:], partial(term, n, f, pixel)))


class _Tape:
    def __init__(self, g: Builder, active: set[Tensor]) -> None:
        self._g, self._active = g, active
        self.adjoints: dict[Tensor, Tensor] = {}

    def adjoint(self, tensor: Tensor) -> Tensor:
        if tensor in self.adjoints:
            return self.adjoints[tensor]
        return self._g.loop(tensor.shape, lambda *_: scalars.const(0, tensor.dtype.compute))

    def _written(self, base: Tensor, point: Shape, at: Shape, value: Scalar, mask: Scalar, how: str | None) -> Tensor:
        moving = [variable for variable in point if not isinstance(variable, int)]

        def update(*i: Size) -> tuple[Shape, Scalar, Scalar]:
            renamed = rewrite.Rewriter(rewrite.binding(moving, i))
            return renamed.sizes(at), renamed.scalar(value), renamed.scalar(mask)

        serial = [axis for axis, variable in enumerate(moving) if variable not in at]
        return scattered(self._g, base, list(map(sizes.extent_of, moving)), update, how, serial)

    def _spread(self, body: Scalar, seed: Scalar, point: Shape) -> None:
        for load, share, around in _reached(body, seed, point, self._active):
            source, at, mask = load.detail
            base = self.adjoint(source)
            whether = scalars.of_size(mask, BOOL)
            self.adjoints[source] = self._written(base, around, at, share.to(base.dtype), whether, "add")

    def undo(self, op: Op) -> None:
        seeds = self.adjoint(op.output)
        if isinstance(op, (LoopNest, MatMul, Conv)):
            loop = op if isinstance(op, LoopNest) else _as_loop(op)
            self._spread(loop.body, seeds[loop.variables], loop.variables)
        elif isinstance(op, Scatter) and op.combine in (None, "add"):
            point, at = op.variables, tuple(map(scalars.as_index, op.targets, seeds.shape))
            inside = sizes.product(map(sizes.inside, at, seeds.shape))
            self._spread(op.value, select(op.mask, seeds.masked(at, inside), 0), point)
            if op.combine is None:
                seeds = self._written(seeds, point, at, scalars.const(0, seeds.dtype), op.mask, None)
            self.adjoints[op.base] = self._g.map(lambda a, b: a + b, self.adjoint(op.base), seeds)
        else:
            raise ValueError(f"it cannot differentiate node {op.main!r}")


@lowering("Gradient", domain="ai.onnx.preview.training")
def gradient(
    g: Builder, *inputs: Tensor, body: Body, xs: Sequence[str], y: str, zs: Sequence[str] = ()
) -> list[Tensor]:
    """`body` gives y from xs and zs: see `importer.differentiated`. A y that is no scalar counts as its sum."""
    variables = [g.add(loops.loop(x.shape, lambda *i, x=x: x[i])).output for x in inputs[: len(xs)]]
    start = len(g.graph.ops)
    (result,) = body(*variables, *inputs[len(xs) :])
    ops, active = [], set(variables)
    for op in g.graph.ops[start:]:
        if not active.isdisjoint(op.inputs()):
            ops.append(op)
            active.update(op.outputs)
    tape = _Tape(g, active)
    tape.adjoints[result] = g.loop(result.shape, lambda *_: scalars.const(1, result.dtype.compute))
    for op in reversed(ops):
        if any(output in tape.adjoints for output in op.outputs):
            tape.undo(op)
    return [g.cast(tape.adjoint(variable), variable.dtype) for variable in variables]
