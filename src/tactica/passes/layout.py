"""Chooses which axis of each tensor is contiguous."""

from __future__ import annotations

from tactica.ir import scalars, sizes
from tactica.ir.contractions import Attention, Contraction, Conv
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .simplify import behind

_MAX_LOOPS_BEHIND = 6


def contiguous_axis(op: Contraction, operand: Tensor) -> int:
    """The axis of an operand along which tuned kernels read."""
    if isinstance(op, Conv):
        is_depthwise_filter = operand is op.b and op.groups == operand.shape[0] and operand.shape[1] == 1
        return 0 if is_depthwise_filter else 1
    return operand.rank - 1


def steps_by_one(size: Size, variable: Size) -> bool:
    for monomial, coefficient in sizes.terms(size):
        if coefficient == 1 and len(monomial) == 1:
            (atom,) = monomial
            if sizes.of_atom(atom) == variable or (atom.kind == "mod" and steps_by_one(atom.args[0], variable)):
                return True
    return False


def _largest_load(value: Scalar, variables: Shape, context: Context) -> Scalar | None:
    own, last = sizes.free_in(variables), sizes.free_in([v for v in variables if not isinstance(v, int)][-1:])
    # A load that does not move with the last axis, such as a Gather's indices, says nothing of the layout.
    loads = [x for x in scalars.loads(value) if x.detail.source.phase is Phase.RUN and last <= x.free]

    def rank(load: Scalar) -> tuple[int, bool, bool]:
        is_reduced = any(atom.kind == "index" for atom in load.free - own)
        touched = sizes.product(atom.args[1] for atom in load.free if atom.kind == "index")
        return (
            min(context.hint.all((touched, load.detail.source.numel))),
            load.detail.source.inner_axis is not None,
            not is_reduced,
        )

    return max(loads, key=rank, default=None)


def _inherited(loop: LoopNest, context: Context) -> int | None:
    """The axis along which the loop's largest input is contiguous."""
    if (largest := _largest_load(loop.body, loop.variables, context)) is None:
        return None
    # A reshape may have merged the contiguous axis with others, as before a GroupNorm, so look behind it.
    further: Scalar | None = largest
    for _ in range(_MAX_LOOPS_BEHIND):
        if further is None or (source := further.detail.source).is_plain:
            break
        if source.inner_axis is not None or not isinstance(source.producer, LoopNest):
            largest = further if source.inner_axis is not None and source.shape == loop.output.shape else largest
            break
        further = _largest_load(source.producer.at(further.detail.indices), loop.variables, context)
    source, indices, _ = largest.detail
    address, axes = source.address(indices), list(enumerate(loop.variables))[::-1]
    by_one = (axis for axis, variable in axes if steps_by_one(address, variable))
    # A channel shuffle has no axis that steps by one, but still has one that stays within the contiguous run.
    within = (axis for axis, v in axes if v != 0 and sizes.free(v) <= sizes.free(indices[source.axis_order[-1]]))
    return next(by_one, None if source.inner_axis is None else next(within, None))


def _lay_along(load: Scalar, variable: Size) -> bool:
    """Make a load contiguous along a variable, if its source's layout is still open and can be so."""
    source, indices, _ = load.detail
    axes = [axis for axis, index in enumerate(indices) if steps_by_one(index, variable)]
    if not axes or source.is_plain or source.inner_axis is not None:
        return False
    source.inner_axis = axes[-1]
    return True


def choose_layouts(graph: Graph, context: Context) -> None:
    """Put channels last around convolutions, make K contiguous for GEMMs, and give loops their inputs' layout."""
    for reader in graph.contractions():
        for operand in reader.operands():
            variables, load = behind(operand)
            if isinstance(reader, (Conv, Attention)) or operand is reader.operands()[0]:
                _lay_along(load, variables[contiguous_axis(reader, operand)])
    for attention in (op for op in graph.ops if isinstance(op, Attention)):
        for bias in scalars.loads(attention.score):
            if bias.detail.source.rank > 1 and _lay_along(bias, attention.key):
                bias.detail.source.is_stored = True
    for op in graph.ops:
        if isinstance(op, (LoopNest, Conv)) and not op.output.is_plain and op.output.inner_axis is None:
            axis = 1 if isinstance(op, Conv) else _inherited(op, context)
            if axis is not None and axis != op.output.rank - 1:
                op.output.inner_axis = axis
