"""Proves that the rows of a batch do not affect each other.

The first axis of some inputs holds one row for each caller. The proof gives each tensor a `_Layout`, which says where
each row's elements lie. An operation has a layout if its formula at row n is the formula of a lone row, with every
load moved to row n of its source. Formulas are interned, so that test is an identity. Whatever is not proved counts
as dependent.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tactica.ir import loops, primitives, rewrite, scalars, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.contractions import Attention, Conv, MatMul
from tactica.ir.dtypes import I64
from tactica.ir.graph import Graph
from tactica.ir.ops import HostCall, If, LoopNest, Op, Primitive, Read, Require, Scatter, While
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Atom, Shape, Size
from tactica.ir.tensors import Tensor

_MAX_INLINED_DEPTH = 40
_MAX_ENUMERATED = 4
_ELEMENTWISE_ON_HOST = {"strings.cast", "strings.concat", "strings.decode", "strings.full_match", "mappings.places"}


class _Layout(NamedTuple):
    """Along `axis`, element (o, r) of row n is at (o * rows + n) * inner + r."""

    axis: int
    outer: Size
    inner: Size


_ROWS_FIRST = _Layout(0, 1, 1)


class _Formula(NamedTuple):
    """What an operation reads and computes at each point of a box."""

    shape: Shape
    variables: Shape
    bodies: Sequence[Scalar]


def why_rows_depend(
    graph: Graph, batched: Collection[Tensor], output_names: Sequence[str], resolved: Callable[[Size], Size]
) -> str | None:
    """None if row n of each output is proved to be what row n of the batched inputs gives alone. Else a clause.

    `graph` is as the importer made it, before any pass. The first dims of `batched` are either symbols whose bounds
    include 1, or all the same number. Other inputs are shared by the rows. `resolved` rewrites a size in terms of
    the dims that the graph's inputs have.
    """
    prover = _Prover(batched, resolved)
    if odd := next((x for x in graph.inputs if not prover.admits(x, x in batched)), None):
        return f"the batch is tied to another dim of input {odd.name!r}"
    prover.block(graph)
    if prover.fixed_by:
        return f"{prover.fixed_by} is compiled anew for other inputs"
    for name, output in zip(output_names, graph.outputs, strict=True):
        if output in prover.causes:
            return f"{prover.causes[output]} may let the rows of a batch affect each other"
        if prover.layouts.get(output) != _ROWS_FIRST:
            return f"the first axis of output {name!r} is not the batch"
    return None


def _whole(tensor: Tensor, leading: Sequence[Size]) -> Scalar:
    """Stands for any use of all the elements under these leading indices."""
    return loops.reduce("max", tensor.shape[len(leading) :], lambda *i: scalars.load(tensor, (*leading, *i)))


def _broadcast(tensor: Tensor, shape: Shape, at: Shape) -> Scalar:
    first = len(shape) - tensor.rank
    if any(own not in (1, extent) for own, extent in zip(tensor.shape, shape[first:], strict=True)):
        return _whole(tensor, ())
    return scalars.load(tensor, [0 if own == 1 else i for own, i in zip(tensor.shape, at[first:], strict=True)])


def _host_reads(op: HostCall, output: Tensor, at: Shape) -> list[Scalar] | None:
    name = f"{op.function}.{op.payload.get('function')}" if isinstance(op.payload, dict) else ""
    if name == "strings.encode":
        # The table of codes differs with the batch, but codes are only moved, compared and decoded.
        position = op.outputs.index(output)
        return [scalars.load(op.arguments[position - 1], at)] if position else []
    if name in _ELEMENTWISE_ON_HOST:
        return [_broadcast(argument, output.shape, at) for argument in op.arguments]
    return None


def _primitive_reads(op: Primitive, output: Tensor, at: Shape) -> list[Scalar] | None:
    operation, shape = op.operation, output.shape
    if len(op.arguments) != 1:
        return None
    (x,) = op.arguments
    if isinstance(operation, primitives.Reinterpret) and x.shape == shape:
        return [scalars.load(x, at)]
    if isinstance(operation, primitives.Determinant) and x.shape[:-2] == shape:
        return [_whole(x, at)]
    if isinstance(operation, primitives.Sort) and x.shape[:-1] == shape[:-1] and operation.words == 1:
        return [_whole(x, at[:-1]), scalars.of_size(at[-1])]
    if isinstance(operation, primitives.Scan) and x.shape == shape:
        for axis, length in enumerate(shape):
            if (sizes.product(shape[:axis]), length) == (operation.outer, operation.length):
                along = loops.reduce("max", [length], lambda j, a=axis: scalars.load(x, (*at[:a], j, *at[a + 1 :])))
                return [along]
    return None


def _formula(op: Op, output: Tensor) -> _Formula | None:
    """None for an operation that may read anything for any element."""
    if isinstance(op, LoopNest):
        return _Formula(output.shape, op.variables, [op.body])
    if isinstance(op, MatMul):
        *batch, m, n = op.variables
        return _Formula(op.shape, op.variables, [_whole(op.a, (*batch, m)), _whole(op.b, (*batch, n))])
    if isinstance(op, Conv):
        pads = map(scalars.of_size, op.window.pads)
        return _Formula(op.shape, op.variables, [_whole(op.a, op.variables[:1]), _whole(op.b, ()), *pads])
    if isinstance(op, Attention):
        *batch, query, _ = op.variables
        reads = [_whole(op.q, (*batch, query)), _whole(op.k, batch), _whole(op.v, batch)]
        return _Formula(op.shape, op.variables, [*reads, op.score])
    if isinstance(op, Scatter):
        moving = op.variables
        still = [scalars.of_size(extent) for extent in op.extents if sizes.hi(extent) <= 1]
        return _Formula(tuple(map(sizes.extent_of, moving)), moving, [*op.bodies(), *still])
    at = loops.variables(output.shape)
    if isinstance(op, HostCall) and (found := _host_reads(op, output, at)) is not None:
        return _Formula(output.shape, at, found)
    if isinstance(op, Primitive) and (found := _primitive_reads(op, output, at)) is not None:
        return _Formula(output.shape, at, found)
    return None


def _baked(constant: Tensor, rows: int) -> _Formula | None:
    """A formula for a constant that an exporter folded at a fixed batch: row numbers, or copies of one row."""
    data, at = constant.data, loops.variables(constant.shape)
    if data is None or not data.size:
        return None
    if constant.dtype is I64:
        first = int(data.flat[0])
        steps = [int(np.take(data, min(1, n - 1), axis).flat[0]) - first for axis, n in enumerate(data.shape)]
        grid = np.indices(data.shape, sparse=True)
        if max(map(abs, (first, *steps))) < 2**31 and (data == first + sum(map(np.multiply, grid, steps))).all():
            return _Formula(constant.shape, at, [scalars.of_size(first + sizes.dot(at, steps))])
    if data.shape[:1] == (rows,) and (data == data[:1]).all():
        return _Formula(constant.shape, at, [scalars.load(constant, (0, *at[1:]))])
    return None


def _sizes_held(op: Op) -> list[Size]:
    """The sizes that a primitive or a plugin's kernel is given beside its tensors."""
    fields = [*vars(op).values(), *(vars(op.operation).values() if isinstance(op, Primitive) else ())]
    items = (item for field in fields for item in (field if isinstance(field, tuple) else (field,)))
    return [item for item in items if isinstance(item, sizes.Expr)]


def _sources(bodies: Sequence[Scalar]) -> list[Tensor]:
    return list(dict.fromkeys(load.detail.source for load in scalars.loads(*bodies)))


class _Prover:
    """A tensor with neither a layout nor a cause is the same whatever the batch."""

    def __init__(self, batched: Collection[Tensor], resolved: Callable[[Size], Size]) -> None:
        self._resolved = resolved
        firsts = [tensor.shape[0] for tensor in batched]
        self._rows = firsts[0]
        self._row = sizes.index("row", self._rows)
        self._symbols = set(filter(None, map(sizes.as_symbol, firsts)))
        # A fixed batch has no lone row to compare with, so its first row serves.
        self._reference_rows = self._rows if isinstance(self._rows, int) else 1
        self._as_batch = dict.fromkeys(self._symbols, self._rows)
        self._as_reference: dict[Atom, Size] = dict.fromkeys(self._symbols, 1)
        self._found: dict[Atom, str] = {}
        """Sizes that a run finds from the rows, with the node that finds each."""
        self._inlined: dict[Tensor, _Formula] = {}
        self.layouts = dict.fromkeys(batched, _ROWS_FIRST)
        self.causes: dict[Tensor, str] = {}
        """For each tensor that differs with the batch and has no layout, the first node to blame."""
        self.fixed_by = ""
        """A node for which the graph holds only at some inputs, so that the proof would too."""

    def admits(self, tensor: Tensor, is_batched: bool) -> bool:
        """Whether an input has the batch on its first axis alone or, if it is shared, on none."""
        first = tensor.shape[0] if is_batched else self._rows
        if first != self._rows if isinstance(self._rows, int) else sizes.as_symbol(first) not in self._symbols:
            return False
        return not self._vary(tensor.shape[is_batched:])

    def block(self, graph: Graph) -> None:
        if isinstance(self._rows, int):
            self._inlined.update((x, found) for x in graph.captures() if (found := _baked(x, self._rows)))
        for op in graph.ops:
            if isinstance(op, Require):
                self._require(op.constraint)
            elif isinstance(op, Read):
                if not self._is_shared(op.source):
                    self._note_found(op.symbols, self._cause(op))
            elif isinstance(op, If):
                self._branch(op)
            elif isinstance(op, While):
                self._repeat(op)
            else:
                for output in op.outputs:
                    self._compute(op, output)

    def _vary(self, items: Iterable[Size | Scalar]) -> bool:
        atoms = {atom for item in items if not isinstance(item, int) for atom in item.free}
        return not (atoms.isdisjoint(self._symbols) and atoms.isdisjoint(self._found))

    def _is_shared(self, tensor: Tensor) -> bool:
        return tensor not in self.layouts and tensor not in self.causes

    def _cause(self, op: Op) -> str:
        inherited = [self.causes[tensor] for tensor in op.inputs() if tensor in self.causes]
        dims = (atom for tensor in op.outputs for extent in tensor.shape for atom in sizes.free(extent))
        inherited += sorted(self._found[atom] for atom in dims if atom in self._found)
        return inherited[0] if inherited else f"node {op.main!r}"

    def _note_found(self, found: Iterable[Size], cause: str) -> None:
        for size in found:
            if (atom := sizes.as_symbol(size)) and atom not in self._symbols:
                self._found.setdefault(atom, cause)

    def _require(self, constraint: Constraint) -> None:
        """Of the assumptions, only that two dims of a broadcast agree is harmless where it fails."""
        if not constraint.assumed or constraint.node.startswith("input "):
            return
        subjects = rewrite.Rewriter(self._as_batch).sizes(list(map(self._resolved, constraint.subjects)))
        if len(subjects) != 2 or (subjects[0] != subjects[1] and self._vary(subjects)):
            self.fixed_by = self.fixed_by or constraint.node

    def _settle(self, tensor: Tensor, layout: _Layout | None, cause: str | None) -> None:
        """A loop's body is gone through more than once, so this replaces what was known."""
        for table in (self.layouts, self.causes, self._inlined):
            table.pop(tensor, None)
        if layout:
            self.layouts[tensor] = layout
        elif cause:
            self.causes[tensor] = cause

    def _compute(self, op: Op, output: Tensor) -> None:
        formula = _formula(op, output)
        if formula is None:
            # An operation with no inputs draws random numbers, which each row must have of its own.
            is_shared = op.inputs() and all(map(self._is_shared, op.inputs()))
            is_shared = is_shared and not self._vary((*output.shape, *_sizes_held(op)))
            self._settle(output, None, None if is_shared else self._cause(op))
            if not is_shared and isinstance(op, HostCall):
                given = {extent for argument in op.arguments for extent in argument.shape}
                self._note_found(set(output.shape) - given, self._cause(op))
            return
        formula = formula._replace(bodies=list(map(self._inline, formula.bodies)))
        if isinstance(op, Scatter):
            formula = self._with_targets(op, formula)
        reads_rows = not all(map(self._is_shared, _sources(formula.bodies)))
        layout, cause = None, None
        if reads_rows or self._vary((*formula.shape, *formula.bodies)):
            layout, cause = self._layout(formula), self._cause(op)
            if layout and isinstance(op, Scatter):
                layout = self.layouts.get(op.base)
        self._settle(output, layout, cause)
        # Row numbers, such as Range(batch), have no layout, yet an index that is made of them may stay in its row.
        if isinstance(op, LoopNest) and not (reads_rows and layout):
            (body,) = formula.bodies
            if not body.reduces and body.depth < _MAX_INLINED_DEPTH:
                self._inlined[output] = formula

    def _with_targets(self, op: Scatter, formula: _Formula) -> _Formula:
        """A write stays in its row if a read from the same place would."""
        value, mask, *rest = formula.bodies
        at = list(map(scalars.as_index, rest[: op.base.rank], op.base.shape))
        return formula._replace(bodies=[scalars.load(op.base, at), value, mask, *rest[op.base.rank :]])

    def _inline(self, body: Scalar) -> Scalar:
        def replace(load: Scalar) -> Scalar:
            source, indices, mask = load.detail
            if (formula := self._inlined.get(source)) is None:
                return load
            rewriter = rewrite.Rewriter(rewrite.binding(formula.variables, indices), mask=mask)
            return scalars.select(mask, rewriter.scalar(formula.bodies[0]), 0)

        return rewrite.map_loads(body, replace) if any(x in self._inlined for x in _sources([body])) else body

    def _layout(self, formula: _Formula) -> _Layout | None:
        sources = _sources(formula.bodies)
        reductions = (node for node in scalars.walk(*formula.bodies) if node.op == "reduce")
        atoms = {atom for item in (*formula.shape, *formula.bodies) if not isinstance(item, int) for atom in item.free}
        if any(source in self.causes for source in sources) or not atoms.isdisjoint(self._found):
            return None
        if self._vary(extent for node in reductions for extent in scalars.own_sizes(node)):
            return None
        return next((one for one in self._candidates(formula.shape, sources) if self._holds(formula, one)), None)

    def _candidates(self, shape: Shape, sources: Sequence[Tensor]) -> Iterator[_Layout]:
        shape = rewrite.Rewriter(self._as_batch).sizes(shape)
        inners: list[Size] = []
        for source in sources:
            if known := self.layouts.get(source):  # A reshape joins the axis with some of those after it.
                joined = itertools.accumulate(source.shape[known.axis + 1 :], lambda a, b: a * b, initial=known.inner)
                inners += joined
        for axis, extent in enumerate(shape):
            each = extent // self._rows
            if each == 0 or each * self._rows != extent or self._vary((each, *shape[:axis], *shape[axis + 1 :])):
                continue
            for inner in dict.fromkeys((each, *inners, 1)):
                if (outer := sizes.floordiv(each, inner)) * inner == each:
                    yield _Layout(axis, outer, inner)

    def _holds(self, formula: _Formula, layout: _Layout) -> bool:
        variable = sizes.atom_of(formula.variables[layout.axis])
        within = sizes.index("within", layout.inner)

        def holds_at(outer: Size) -> bool:
            position = (outer * self._rows + self._row) * layout.inner + within
            first = outer * self._reference_rows * layout.inner + within
            batch = rewrite.Rewriter({**self._as_batch, variable: position})
            alone = rewrite.Rewriter({**self._as_reference, variable: first})
            moved = rewrite.Rewriter(on_load=self._in_row)
            return all(batch.scalar(body) is moved.scalar(alone.scalar(body)) for body in formula.bodies)

        if holds_at(sizes.index("outer", layout.outer)):
            return True
        # The pieces of a concatenation along the batch are told apart only by number.
        count = layout.outer if isinstance(layout.outer, int) else 0
        return 1 < count <= _MAX_ENUMERATED and all(map(holds_at, range(count)))

    def _in_row(self, load: Scalar) -> Scalar:
        source, indices, mask = load.detail
        if (layout := self.layouts.get(source)) is None:
            return load
        axis, outer, inner = layout
        at = indices[axis]
        if outer == 1 and self._reference_rows == 1:
            at = self._row * inner + at
        else:
            at = (at // (inner * self._reference_rows) * self._rows + self._row) * inner + at % inner
        return scalars.load(source, (*indices[:axis], sizes.recombine(at), *indices[axis + 1 :]), mask)

    def _merge(self, target: Tensor, sources: Sequence[Tensor], cause: str, stacked: bool = False) -> None:
        """Settle a tensor that takes the value of any of `sources`, or with `stacked` a stack of them."""
        blamed = [self.causes[source] for source in sources if source in self.causes]
        layouts = {self.layouts.get(source) for source in sources}
        pairs = [pair for source in sources for pair in zip(target.shape[stacked:], source.shape, strict=False)]
        loose = [own for own, given in pairs if own != given and self._vary([given])]
        self._note_found(loose, cause)
        if blamed or loose or len(layouts) > 1:
            self._settle(target, None, next(iter(blamed), cause))
        else:
            layout = layouts.pop()
            self._settle(target, layout and layout._replace(axis=layout.axis + stacked), None)

    def _steered_by_rows(self, op: Op, found: Iterable[Size]) -> None:
        given = {extent for tensor in op.inputs() for extent in tensor.shape}
        cause = self._cause(op)
        self._note_found({*found, *(extent for output in op.outputs for extent in output.shape)} - given, cause)
        for output in op.outputs:
            self._settle(output, None, cause)

    def _branch(self, op: If) -> None:
        if self._vary([op.condition]):
            return self._steered_by_rows(op, ())
        for block in op.blocks():
            self.block(block)
        for output, *results in zip(op.outputs, op.then.outputs, op.otherwise.outputs, strict=True):
            self._merge(output, results, f"node {op.main!r}")

    def _repeat(self, op: While) -> None:
        cause, body = f"node {op.main!r}", op.body
        for carried, first in zip(body.inputs, op.initial, strict=True):
            self._merge(carried, [first], cause)

        known = None
        while known != (now := ([carried in self.causes for carried in body.inputs], len(self._found))):
            known = now
            self.block(body)
            for carried, result in zip(body.inputs, body.outputs, strict=False):
                self._merge(carried, [carried, result], cause)
        if self._vary((op.limit, op.going_first, op.going_next)):
            return self._steered_by_rows(op, [op.counter])
        results = (*body.inputs, *body.outputs[len(body.inputs) :])
        for position, (output, result) in enumerate(zip(op.outputs, results, strict=True)):
            self._merge(output, [result], cause, stacked=position >= len(body.inputs))
