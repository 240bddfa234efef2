"""Slice pushdown: computes only the part of a tensor that is read, as where a classifier takes one token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import Attention, Contraction, MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .simplify import behind

_LEAST_GAIN = 4
"""A slice may lose its place in an epilogue, so it has to be much smaller."""


class _Slice(NamedTuple):
    start: Size
    step: Size
    length: Size


def _slice_at(index: Size) -> tuple[_Slice, Size] | None:
    """The even steps that an index takes along an axis, and its own number among them."""
    variables = [sizes.of_atom(atom) for atom in sizes.free(index) if atom.kind == "index"]
    form = sizes.linear(index, variables) if len(variables) <= 1 else None
    if form is None or any(map(sizes.varying, (form[0], *form[1]))):
        return None
    if not variables:
        return _Slice(index, 0, 1), 0
    return _Slice(form[0], form[1][0], sizes.extent_of(variables[0])), variables[0]


def _slices_read(op: Op, readers: Sequence[Op], context: Context) -> dict[int, _Slice]:
    """The small slice that all readers share, for each axis that has one. Only work of every run is worth slicing."""
    tensor, found = op.output, dict[int, _Slice]()
    if tensor.phase is not Phase.RUN:
        return found
    loads = [load for reader in readers for load in scalars.loads(*reader.bodies()) if load.detail.source is tensor]
    for axis, extent in enumerate(tensor.shape if loads else ()):
        indices = [load.detail.indices[axis] for load in loads]
        read, *others = {(taken := _slice_at(index)) and taken[0] for index in indices}
        small = read and not others and 0 < _LEAST_GAIN * context.hint(read.length) <= context.hint(extent)
        # A reader may be masked or empty, so its index alone does not prove that the element exists.
        if read and small and sizes.within(indices[0], extent):
            found[axis] = read
    return found


def _shape(shape: Shape, slices: dict[int, _Slice]) -> Shape:
    return tuple(slices[axis].length if axis in slices else extent for axis, extent in enumerate(shape))


def _unsliced(indices: Sequence[Size], slices: dict[int, _Slice]) -> Shape:
    return tuple(
        slices[axis].start + slices[axis].step * at if axis in slices else at for axis, at in enumerate(indices)
    )


def _slice_loop(op: LoopNest, slices: dict[int, _Slice]) -> None:
    variables = loops.variables(_shape(op.output.shape, slices))
    op.body, op.variables, op.softmax, op.concat = op.at(_unsliced(variables, slices)), variables, None, None


def _slice_contraction(op: Contraction, slices: dict[int, _Slice]) -> list[LoopNest]:
    """Shrink the operation in place, and give the views of its operands that must come before it."""
    rows, columns = len(op.shape) - 2, len(op.shape) - 1
    last_axes = {"a": {rows: rows}, "b": {columns: rows}, "q": {rows: rows}, "k": {}, "v": {columns: columns}}
    views = []
    for name, operand in zip(op.operand_names, op.operands(), strict=True):
        axes = {axis: axis for axis in range(rows)} | last_axes[name]
        if own := {axes[axis]: part for axis, part in slices.items() if axis in axes}:
            variables, body = behind(operand)
            own_variables = loops.variables(shape := _shape(operand.shape, own))
            body = rewrite.substitute(body, variables, _unsliced(own_variables, own))
            view = LoopNest(outputs=[Tensor(operand.dtype, shape)], nodes=op.nodes, variables=own_variables, body=body)
            setattr(op, name, view.output)
            views.append(view)
    op.shape = _shape(op.shape, slices)
    variables = loops.variables(op.shape)
    op.map_bodies(rewrite.Rewriter(rewrite.binding(op.variables, _unsliced(variables, slices))).scalar)
    op.variables = op.store_at = variables
    return views


def _redirect(reader: Op, old: Tensor, new: Tensor, slices: dict[int, _Slice]) -> None:
    def moved(load: Scalar) -> Scalar:
        source, indices, mask = load.detail
        if source is not old:
            return load
        found = [axis in slices and _slice_at(index) for axis, index in enumerate(indices)]
        return scalars.load(new, [own[1] if own else index for own, index in zip(found, indices, strict=True)], mask)

    reader.map_bodies(rewrite.Rewriter(on_load=moved).scalar)


def push_down_slices(graph: Graph, context: Context) -> None:
    """Shrink each operation to what its readers take, from the outputs back, so that a slice passes up a chain."""
    whole = set(graph.outputs)
    readers: dict[Tensor, list[Op]] = {}
    pending, kept = list(graph.ops), []
    while pending:
        op = pending.pop()
        if isinstance(op, (LoopNest, MatMul, Attention)) and (old := op.output) not in whole:
            if old not in readers:
                continue  # It was the view of an operand that has been sliced.
            if slices := _slices_read(op, readers[old], context):
                if isinstance(op, LoopNest):
                    _slice_loop(op, slices)
                else:
                    pending += _slice_contraction(op, slices)
                op.outputs = [Tensor(old.dtype, _shape(old.shape, slices), old.name)]
                for reader in readers[old]:
                    _redirect(reader, old, op.output, slices)
        kept.append(op)
        whole.update(op.operands(), *(block.captures() for block in op.blocks()))
        for tensor in op.inputs():
            readers.setdefault(tensor, []).append(op)
    graph.ops = kept[::-1]
