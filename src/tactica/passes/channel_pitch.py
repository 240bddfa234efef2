"""Keeps the padding that was added to a convolution's filters in its stored result."""

from __future__ import annotations

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import Contraction, Conv
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Tensor

from .context import Context

_MAX_PADDING = 15


def _reads_alike(reader: Op, tensor: Tensor, padded: Tensor) -> bool:
    """Whether an operation could take the padded tensor in the other's place."""
    if not isinstance(reader, Contraction):
        return isinstance(reader, LoopNest)
    views = (reader.views[name] for name in reader.operand_names if getattr(reader, name) is tensor)
    own = 0 if isinstance(reader, Conv) else -2
    return all(sizes.linear(padded.address(view.indices), view.variables[own:]) for view in views)


def _keep_padding(op: Conv) -> list[Op]:
    """Returns the loop, if there is one, that only made that same padding."""
    tensor = op.output
    if (
        op.store_mask == 1
        or op.store_at != op.variables
        or tensor.is_plain
        or tensor.place
        or tensor.rank != len(op.shape)
    ):
        return []
    axis = tensor.axis_order[-1]
    is_cropped_once = op.store_mask == sizes.lt(op.variables[axis], tensor.shape[axis])
    if not is_cropped_once or not sizes.nonnegative(tensor.shape[axis] + _MAX_PADDING - op.shape[axis]):
        return []
    padded = Tensor(tensor.dtype, op.shape)
    padded.storage, padded.inner_axis, padded.is_stored = tensor.storage, tensor.inner_axis, True
    if not all(_reads_alike(reader, tensor, padded) for reader in tensor.users):
        return []
    zeros = tensor.masked(op.variables, op.store_mask)
    pads = [loop for loop in tensor.users if isinstance(loop, LoopNest) and loop.output.shape == op.shape]
    pads = [loop for loop in pads if loop.at(op.variables) is zeros and not (loop.output.is_plain or loop.output.place)]
    pads = [loop for loop in pads if (loop.output.stored_as, loop.output.strides) == (padded.stored_as, padded.strides)]
    padded = pads[0].output if pads else padded

    def moved(load: Scalar) -> Scalar:
        return scalars.load(padded, *load.detail[1:]) if load.detail.source is tensor else load

    for reader in (reader for reader in tensor.users if reader not in pads[:1]):
        reader.map_bodies(rewrite.Rewriter(on_load=moved).scalar)
        for name in reader.operand_names:
            if getattr(reader, name) is tensor:
                setattr(reader, name, padded)
    op.epilogue, op.store_mask, op.outputs = scalars.select(op.store_mask, op.epilogue, 0), 1, [padded]
    return list(pads[:1])


def keep_channel_pitch(graph: Graph, context: Context) -> None:
    """Store the added filters as zeros, so that each pixel starts on a whole chunk and its stores need no mask."""
    convs = [op for op in graph.ops if isinstance(op, Conv) and context.tensor_cores]
    graph.replace({loop: [] for op in convs for loop in _keep_padding(op)})
