"""Rules that drop nodes which do nothing, or do what others have done. None changes a result."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from tactica.onnx_model import graphs

from .editor import Editor, Result

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False, "Xor": False}
_ONE_SIDED = ("Sub", "Div", "Pow")
_OF_ONE = ("Concat", "Sum", "Min", "Max", "Mean")


def _same_shape(editor: Editor, a: str, b: str) -> bool:
    shape = editor.facts.shape(a)
    return shape is not None and shape == editor.facts.shape(b)


def _all_are(editor: Editor, name: str, number: float) -> bool:
    value = editor.value(name)
    return value is not None and value.size > 0 and value.dtype.kind != "O" and bool((value == number).all())


def _type_code(editor: Editor, name: str) -> int | None:
    if (dtype := editor.facts.dtype(name)) is not None:
        return helper.np_dtype_to_tensor_dtype(dtype.numpy)
    if editor.is_constant(name):
        return editor.tensor(name).data_type
    cast = editor.producer(name, "Cast")
    return graphs.attributes(cast).get("to") if cast else None


def _changes_nothing(editor: Editor, node: onnx.NodeProto) -> bool:
    given, source, result = graphs.attributes(node), node.input[0], node.output[0]
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            return not any(node.output[1:]) and (not graphs.is_random(node) or _all_are(editor, node.input[2], False))
        case "Cast":
            return _type_code(editor, source) == given.get("to", -1)
        case "CastLike":
            return _type_code(editor, source) == (_type_code(editor, node.input[1]) or -1)
        case "Transpose":
            return "perm" in given and given["perm"] == sorted(given["perm"])
        case "Pad":
            return set(editor.argument(node, 1, "pads") or [None]) == {0}
        case "Expand" | "Tile":
            return _same_shape(editor, source, result)
        case "Slice":
            return min(editor.argument(node, 4, "steps", [1]) or [0]) > 0 and _same_shape(editor, source, result)
        case "Split":
            return len(node.output) == 1
    return node.op_type in _OF_ONE and len(node.input) == 1


def drop_no_ops(editor: Editor, node: onnx.NodeProto) -> Result:
    if not node.input:
        return None
    if _changes_nothing(editor, node):
        return node.input[0]

    def passes(kept: str, *constants: str) -> bool:
        are_scalars = all(editor.is_constant(name) and not editor.tensor(name).dims for name in constants)
        return are_scalars or _same_shape(editor, kept, node.output[0])

    if node.op_type in _NEUTRAL and len(node.input) == 2:
        for kept, other in (node.input[:], node.input[::-1])[: 1 if node.op_type in _ONE_SIDED else 2]:
            if passes(kept, other) and _all_are(editor, other, _NEUTRAL[node.op_type]):
                return kept
    if node.op_type == "Where" and len(node.input) == 3:
        condition, first, second = node.input
        for truth, kept, other in ((True, first, second), (False, second, first)):
            if _all_are(editor, condition, truth) and passes(kept, condition, other):
                return kept
    return None


def _is_lossless(source: int | None, target: int) -> bool:
    if source is None or not {source, target} <= set(helper.get_all_tensor_dtypes()):
        return False
    a, b = map(helper.tensor_dtype_to_np_dtype, (source, target))
    # NumPy calls int64 to float64 safe.
    widens = a.kind == b.kind or a.kind == "b" or (a.kind, b.kind) == ("u", "i")
    return a.isbuiltin == b.isbuiltin == 1 and b.kind in "iuf" and widens and np.can_cast(a, b)


def _slicing(editor: Editor, node: onnx.NodeProto) -> list[list[int]] | None:
    """Constant starts, ends, axes and steps, where no axis counts from the end."""
    starts = editor.argument(node, 1, "starts") or []
    parts = [starts, editor.argument(node, 2, "ends"), editor.argument(node, 3, "axes", list(range(len(starts))))]
    parts.append(editor.argument(node, 4, "steps", [1] * len(starts)))
    return parts if all(parts) and min(parts[2]) >= 0 else None


def merge_pairs(editor: Editor, node: onnx.NodeProto) -> Result:
    """Two nodes of a kind in a row are one."""
    given, inner = graphs.attributes(node), editor.producer(node.input[0], node.op_type) if node.input else None
    if node.op_type == "Concat":
        pieces = [editor.producer(name, "Concat", only_use=True) for name in node.input]
        along = [
            p if p and graphs.attributes(p) == given and node.input[:].count(p.output[0]) == 1 else None for p in pieces
        ]
        inputs = [
            name for own, piece in zip(node.input, along, strict=True) for name in (piece.input if piece else [own])
        ]
        return editor.like(node, "Concat", inputs, **given) if any(along) else None
    if inner is None:
        return None
    if node.op_type == "Transpose" and "perm" in given and (first := graphs.attributes(inner).get("perm")):
        return editor.like(node, "Transpose", inner.input, perm=[first[axis] for axis in given["perm"]])
    if node.op_type == "Cast" and given.get("to") != onnx.TensorProto.STRING:
        source = _type_code(editor, inner.input[0])
        if _is_lossless(source, graphs.attributes(inner).get("to", 0)):
            return editor.like(node, "Cast", inner.input, **given)
    if node.op_type in ("Not", "Neg"):
        return inner.input[0]
    if node.op_type == "Slice" and editor.opset >= 10 and editor.producer(node.input[0], "Slice", only_use=True):
        a, b = _slicing(editor, inner), _slicing(editor, node)
        if a and b and set(a[2]).isdisjoint(b[2]):
            parts = (
                editor.constant(np.array(x + y, np.int64), f"{node.output[0]}_slice") for x, y in zip(a, b, strict=True)
            )
            return editor.like(node, "Slice", [inner.input[0], *parts])
    return None


def drop_repeats(editor: Editor, node: onnx.NodeProto) -> Result:
    """It must be the last rule, since it remembers the node as one that stays."""
    if not node.input or graphs.is_random(node) or any(graphs.subgraphs(node)):
        return None
    if not onnx.defs.has(node.op_type):  # A plugin that claims the standard's domain
        return None
    settings = sorted(attribute.SerializeToString(deterministic=True) for attribute in node.attribute)
    first = editor.seen.setdefault((node.op_type, *node.input, *settings, *map(bool, node.output)), node.output[:])
    return None if first == node.output else list(first)
