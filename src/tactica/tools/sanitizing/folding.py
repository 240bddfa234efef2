"""Rules that work out now what does not depend on the inputs' data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tactica.ir import scalars, sizes
from tactica.ir.interface import MAX_VALUES
from tactica.ir.sizes import Shape
from tactica.onnx_model import model_files

from .. import comparing
from .editor import Editor, Node, Result, argument, array_of, attributes, is_constant, is_random, rewrite, subgraphs

VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
# Runtimes look for these to pick integer kernels.
_KEPT = ("QuantizeLinear", "DequantizeLinear")


def _inferred_types(editor: Editor, node: onnx.NodeProto, inputs: dict[str, onnx.TensorProto]) -> list[onnx.TypeProto]:
    types = {name: helper.make_tensor_type_proto(t.data_type, list(t.dims)) for name, t in inputs.items()}
    small = {name: t for name, t in inputs.items() if np.prod(t.dims) <= MAX_VALUES}
    schema, opsets = onnx.defs.get_schema(node.op_type, editor.opset), [helper.make_opsetid("", editor.opset)]
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, small, opset_imports=opsets)
    return [found[name] for name in node.output if name]


def _bytes(kind: onnx.TypeProto) -> int:
    dims = [max(dim.dim_value, 1) for dim in kind.tensor_type.shape.dim]
    return model_files.tensor_bytes(onnx.TensorProto(data_type=kind.tensor_type.elem_type, dims=dims))


def fold_constants(editor: Editor, node: Node) -> Result:
    """With ONNX's reference. What that cannot do, or would swell the file, stays a node."""
    operands = list(filter(None, node.inputs))
    if not all(map(is_constant, operands)) or node.op_type in _KEPT or is_random(node) or subgraphs(node):
        return None
    proto = ir.serde.serialize_node(node)
    inputs = {value.name: ir.serde.serialize_tensor(value.const_value) for value in operands}
    try:
        kinds, given = _inferred_types(editor, proto, inputs), sum(map(model_files.tensor_bytes, inputs.values()))
        if not all(kind.HasField("tensor_type") for kind in kinds):
            return None
        if inputs and sum(map(_bytes, kinds)) > max(editor.session.largest_fold, given):
            return None
        fed, made = (
            [onnx.ValueInfoProto(name=n) for n in dict.fromkeys(names) if n] for names in (inputs, proto.output)
        )
        evaluator = ReferenceEvaluator(helper.make_graph([proto], "fold", fed, made), opsets={"": editor.opset})
        with comparing.reference_warnings():
            values = evaluator.run(None, {name: onnx.numpy_helper.to_array(tensor) for name, tensor in inputs.items()})
        arrays = []
        for value, kind in zip(values, kinds, strict=True):
            arrays.append(np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)))
            dims = kind.tensor_type.shape.dim
            if all(dim.HasField("dim_value") for dim in dims) and kind.tensor_type.HasField("shape"):
                arrays[-1] = arrays[-1].reshape([dim.dim_value for dim in dims])
    except Exception:  # The reference has gaps, and no one class of errors.
        return None
    found = iter(arrays)
    return [next(found) if value.name else None for value in node.outputs]


def take_branch(editor: Editor, node: Node) -> Result:
    condition = array_of(node.inputs[0]) if node.op_type == "If" else None
    if condition is None or condition.size != 1:
        return None
    return editor.inline(node, attributes(node)["then_branch" if condition.item() else "else_branch"])


def fold_sizes(editor: Editor, node: Node) -> Result:
    """A tensor that sizes decide is a constant, the same as an earlier one, or a few dims picked from a Shape."""
    result = node.outputs[0]
    tensor, elements = editor.facts.tensors.get(result.name), editor.facts.elements(result)
    if tensor is None or elements is None or len(node.outputs) > 1 or node.op_type in _KEPT:
        return None
    if tensor.data is not None:
        return np.array(tensor.data)
    first = editor.seen.setdefault((tensor.dtype, tensor.shape, tuple(map(id, elements))), result)
    if first is not result:
        return first
    dims, shapes = [scalars.as_size(element) for element in elements], editor.seen.setdefault("shapes", {})
    if node.op_type == "Shape":
        shapes[result] = dims
    elif tensor.dtype.name == "int64" and None not in dims and shapes.keys().isdisjoint(node.inputs[:1]):
        for source, held in shapes.items():
            if all(dim in held for dim in dims):
                picks = np.array([held.index(dim) for dim in dims], np.int64).reshape(tensor.shape)  # type: ignore[arg-type]
                return rewrite(node, "Gather", [source, editor.constant(picks, f"{result.name}_axes")])
    return None


def _target(source: Shape, result: Shape, inferred: Sequence[int]) -> list[int] | None:
    """A constant shape for Reshape, in which 0 copies a dim and -1 is the rest. `inferred` axes were -1 already."""
    target = [
        extent if isinstance(extent, int) else 0 if source[axis : axis + 1] == (extent,) else -1
        for axis, extent in enumerate(result)
    ]
    if 0 in result or target.count(-1) > 1:
        return None
    others = (extent for extent, number in zip(result, target, strict=True) if number != -1)
    # The rest of nothing is undefined.
    is_safe = -1 not in target or target.index(-1) in inferred or all(sizes.lo(extent) > 0 for extent in others)
    return target if is_safe else None


def fold_views(editor: Editor, node: Node) -> Result:
    """A chain of views is one Reshape, whose shape need not be computed."""
    result = editor.facts.shape(node.outputs[0]) if node.op_type in VIEWS and editor.opset >= 5 else None
    if result is None:
        return None
    chain = [node.inputs[0]]
    while earlier := editor.producer(chain[-1], *VIEWS):
        chain.append(earlier.inputs[0])
    inferred: list[int] = []
    if node.op_type == "Reshape":
        given = [scalars.as_size(x) for x in editor.facts.elements(node.inputs[1]) or ()]
        inferred = [axis for axis, n in enumerate(argument(node, 1, "shape") or given) if n == -1]
    for source in reversed(chain):
        if (shape := editor.facts.shape(source)) == result:
            return source
        gains = source is not chain[0] or (node.op_type == "Reshape" and not is_constant(node.inputs[1]))
        if gains and shape is not None and (target := _target(shape, result, inferred)) is not None:
            dims = editor.constant(np.array(target, np.int64), f"{node.outputs[0].name}_shape")
            return rewrite(node, "Reshape", [source, dims])
    return None
