"""Rules that drop nodes which do nothing, or do what others have done. None changes a result."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from .editor import Editor, Node, Result, argument, array_of, attributes, is_constant, is_random, rewrite, subgraphs

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False, "Xor": False}
_ONE_SIDED = ("Sub", "Div", "Pow")
_OF_ONE = ("Concat", "Sum", "Min", "Max", "Mean")


def _same_shape(editor: Editor, a: ir.Value, b: ir.Value) -> bool:
    shape = editor.facts.shape(a)
    return shape is not None and shape == editor.facts.shape(b)


def _all_are(value: ir.Value, number: float) -> bool:
    array = array_of(value)
    return array is not None and array.size > 0 and array.dtype.kind not in "OS" and bool((array == number).all())


def _type_code(editor: Editor, value: Any) -> int | None:
    if (dtype := editor.facts.dtype(value)) is not None:
        return helper.np_dtype_to_tensor_dtype(dtype.numpy)
    if is_constant(value):
        return int(value.const_value.dtype)
    cast = editor.producer(value, "Cast")
    return attributes(cast).get("to") if cast else None


def _changes_nothing(editor: Editor, node: Node) -> bool:
    given, source, result = attributes(node), node.inputs[0], node.outputs[0]
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            has_mask = any(value.name for value in node.outputs[1:])
            return not has_mask and (not is_random(node) or _all_are(node.inputs[2], False))
        case "Cast":
            return _type_code(editor, source) == given.get("to", -1)
        case "CastLike":
            return _type_code(editor, source) == (_type_code(editor, node.inputs[1]) or -1)
        case "Transpose":
            return "perm" in given and given["perm"] == sorted(given["perm"])
        case "Pad":
            return set(argument(node, 1, "pads") or [None]) == {0}
        case "Expand" | "Tile":
            return _same_shape(editor, source, result)
        case "Slice":
            return min(argument(node, 4, "steps", [1]) or [0]) > 0 and _same_shape(editor, source, result)
        case "Split":
            return len(node.outputs) == 1
    return node.op_type in _OF_ONE and len(node.inputs) == 1


def drop_no_ops(editor: Editor, node: Node) -> Result:
    if not node.inputs:
        return None
    if _changes_nothing(editor, node):
        return node.inputs[0]

    def passes(kept: ir.Value, *constants: Any) -> bool:
        are_scalars = all(is_constant(value) and not len(value.const_value.shape) for value in constants)
        return are_scalars or _same_shape(editor, kept, node.outputs[0])

    if node.op_type in _NEUTRAL and len(node.inputs) == 2:
        for kept, other in (node.inputs, node.inputs[::-1])[: 1 if node.op_type in _ONE_SIDED else 2]:
            if passes(kept, other) and _all_are(other, _NEUTRAL[node.op_type]):
                return kept
    if node.op_type == "Where" and len(node.inputs) == 3:
        condition, first, second = node.inputs
        for truth, kept, other in ((True, first, second), (False, second, first)):
            if _all_are(condition, truth) and passes(kept, condition, other):
                return kept
    return None


def _is_lossless(source: int | None, target: int) -> bool:
    if source is None or not {source, target} <= set(helper.get_all_tensor_dtypes()):
        return False
    a, b = map(helper.tensor_dtype_to_np_dtype, (source, target))
    # NumPy calls int64 to float64 safe.
    widens = a.kind == b.kind or a.kind == "b" or (a.kind, b.kind) == ("u", "i")
    return a.isbuiltin == b.isbuiltin == 1 and b.kind in "iuf" and widens and np.can_cast(a, b)


def _slicing(node: Node) -> list[list[int]] | None:
    """Constant starts, ends, axes and steps, where no axis counts from the end."""
    starts = argument(node, 1, "starts") or []
    parts = [starts, argument(node, 2, "ends"), argument(node, 3, "axes", list(range(len(starts))))]
    parts.append(argument(node, 4, "steps", [1] * len(starts)))
    return parts if all(parts) and min(parts[2]) >= 0 else None


def merge_pairs(editor: Editor, node: Node) -> Result:
    """Two nodes of a kind in a row are one."""
    given, inner = attributes(node), editor.producer(node.inputs[0], node.op_type) if node.inputs else None
    if node.op_type == "Concat":
        pieces = ((value, editor.producer(value, "Concat", only_use=True)) for value in node.inputs)
        inputs = tuple(v for own, p in pieces for v in (p.inputs if p and attributes(p) == given else [own]))
        return rewrite(node, "Concat", inputs, node) if inputs != tuple(node.inputs) else None
    if inner is None:
        return None
    if node.op_type == "Transpose" and "perm" in given and (first := attributes(inner).get("perm")):
        return rewrite(node, "Transpose", inner.inputs, perm=[first[axis] for axis in given["perm"]])
    if node.op_type == "Cast" and given.get("to") != onnx.TensorProto.STRING:
        source = _type_code(editor, inner.inputs[0])
        if _is_lossless(source, attributes(inner).get("to", 0)):
            return rewrite(node, "Cast", inner.inputs, node)
    if node.op_type in ("Not", "Neg"):
        return inner.inputs[0]
    if node.op_type == "Slice" and editor.opset >= 10 and editor.producer(node.inputs[0], "Slice", only_use=True):
        a, b, stem = _slicing(inner), _slicing(node), f"{node.outputs[0].name}_slice"
        if a and b and set(a[2]).isdisjoint(b[2]):
            parts = (editor.constant(np.array(x + y, np.int64), stem) for x, y in zip(a, b, strict=True))
            return rewrite(node, "Slice", [inner.inputs[0], *parts])
    return None


def drop_repeats(editor: Editor, node: Node) -> Result:
    """Common subexpression elimination. It must be the last rule, since it remembers the node as one that stays."""
    is_plugin = not onnx.defs.has(node.op_type)  # Some claim the standard's domain.
    if not node.inputs or is_random(node) or subgraphs(node) or is_plugin:
        return None
    settings = sorted(ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values())
    key = node.op_type, *node.inputs, *settings, *(bool(value.name) for value in node.outputs)
    first = editor.seen.setdefault(key, node)
    return None if first is node else list(first.outputs)
