"""Rules that move a node's work into the convolution or product beside it. They may change the last bits."""

from __future__ import annotations

import numpy as np
import onnx

from tactica.onnx_model import graphs
from tactica.onnx_model.graphs import Array

from .editor import Editor, Result


def _per_channel(editor: Editor, name: str, weight: Array) -> Array | None:
    value, channels = editor.value(name), weight.shape[0]
    if value is None or value.ndim > weight.ndim or not np.isfinite(value).all():
        return None
    shape = (1,) * (weight.ndim - value.ndim) + value.shape
    suits = shape[1] in (1, channels) and value.size == shape[1]
    return np.broadcast_to(value.reshape(-1), channels).astype(np.float64) if suits else None


def _affine(editor: Editor, node: onnx.NodeProto, other: str, weight: Array) -> tuple[Array, Array] | None:
    """The scale and shift of each channel, if that is all that the node does."""
    ones = np.ones(weight.shape[0])
    if node.op_type != "BatchNormalization":
        value = _per_channel(editor, other, weight)
        return None if value is None else (value, 0 * ones) if node.op_type == "Mul" else (ones, value)
    given, values = graphs.attributes(node), [editor.value(name) for name in node.input[1:]]
    parts = [value.astype(np.float64) for value in values if value is not None and value.shape == ones.shape]
    if len(parts) != 4 or any(node.output[1:]) or given.get("training_mode") or editor.opset < 7:
        return None
    gain, shift, mean, variance = parts
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + given.get("epsilon", 1e-5))
    return scale, shift - mean * scale


def into_convolution(editor: Editor, node: onnx.NodeProto) -> Result:
    """BatchNormalization, or a constant's Mul or Add, after a convolution."""
    if node.op_type not in ("BatchNormalization", "Mul", "Add") or editor.opset < 7:
        return None
    for source, other in (node.input[:2], node.input[1::-1])[: 1 if len(node.input) > 2 else 2]:
        conv = editor.producer(source, "Conv", only_use=True) if editor.is_constant(other) else None
        weight = editor.value(conv.input[1]) if conv else None
        if conv is None or weight is None or weight.dtype.kind != "f":
            continue
        bias = editor.value(conv.input[2]) if any(conv.input[2:]) else np.zeros(weight.shape[0])
        if bias is None or (found := _affine(editor, node, other, weight)) is None:
            continue
        scale, shift = found
        with np.errstate(all="ignore"):
            scaled = (weight * scale.reshape(-1, *[1] * (weight.ndim - 1))).astype(weight.dtype)
            shifted = (bias * scale + shift).astype(weight.dtype)
        if np.isfinite(scaled).all() and np.isfinite(shifted).all():
            weights = conv.input[1] if node.op_type == "Add" else editor.constant(scaled, f"{conv.input[1]}_scaled")
            inputs = [conv.input[0], weights, editor.constant(shifted, f"{conv.input[1]}_bias")]
            made = editor.like(node, "Conv", inputs, **graphs.attributes(conv))
            made.name = conv.name
            del made.output[1:]
            return made
    return None


def padding_into_convolution(editor: Editor, node: onnx.NodeProto) -> Result:
    pad = editor.producer(node.input[0], "Pad") if node.op_type == "Conv" else None
    given = graphs.attributes(node)
    if pad is None or any(pad.input[3:]) or given.get("auto_pad", b"NOTSET") != b"NOTSET":
        return None
    pads, fill = editor.argument(pad, 1, "pads"), editor.argument(pad, 2, "value", 0)
    if not pads or fill not in (0, [0]) or graphs.attributes(pad).get("mode", b"constant") != b"constant":
        return None
    rank = len(pads) // 2
    if min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    spatial = np.add(pads[2:rank] + pads[rank + 2 :], given.get("pads", 0)).tolist()
    return editor.like(node, "Conv", [pad.input[0], *node.input[1:]], **{**given, "pads": spatial})


def into_gemm(editor: Editor, node: onnx.NodeProto) -> Result:
    """A product of two matrices, and a bias."""
    if node.op_type != "Add" or editor.opset < 7:
        return None
    facts = editor.facts
    for source, bias in (node.input[:], node.input[::-1]):
        product, dtype = editor.producer(source, "MatMul", only_use=True), facts.dtype(source)
        if product and dtype and dtype.is_float and editor.is_constant(bias):
            are_matrices = all(len(facts.shape(name) or ()) == 2 for name in product.input)
            if are_matrices and facts.shape(source) == facts.shape(node.output[0]):
                return editor.like(node, "Gemm", [*product.input, bias])
    return None
