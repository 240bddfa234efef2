"""Rules that move a node's work into the Conv or MatMul beside it. They may change the last bits."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tactica.onnx_model.graphs import Array

from .editor import Editor, Node, Result, argument, array_of, attributes, is_constant, rewrite


def _per_channel(operand: ir.Value, weight: Array) -> Array | None:
    value, channels = array_of(operand), weight.shape[0]
    if value is None or value.ndim > weight.ndim or not np.isfinite(value).all():
        return None
    shape = (1,) * (weight.ndim - value.ndim) + value.shape
    suits = shape[1] in (1, channels) and value.size == shape[1]
    return np.broadcast_to(value.reshape(-1), channels).astype(np.float64) if suits else None


def _affine(node: Node, other: ir.Value, weight: Array) -> tuple[Array, Array] | None:
    """The scale and shift of each channel, if that is all that the node does."""
    ones = np.ones(weight.shape[0])
    if node.op_type != "BatchNormalization":
        value = _per_channel(other, weight)
        return None if value is None else (value, 0 * ones) if node.op_type == "Mul" else (ones, value)
    given, values = attributes(node), list(map(array_of, node.inputs[1:]))
    parts = [value.astype(np.float64) for value in values if value is not None and value.shape == ones.shape]
    if len(parts) != 4 or any(value.name for value in node.outputs[1:]) or given.get("training_mode"):
        return None
    gain, shift, mean, variance = parts
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + given.get("epsilon", 1e-5))
    return scale, shift - mean * scale


def into_convolution(editor: Editor, node: Node) -> Result:
    """BatchNormalization, or a constant's Mul or Add, after a convolution."""
    if node.op_type not in ("BatchNormalization", "Mul", "Add") or editor.opset < 7:
        return None
    for source, other in (node.inputs[:2], node.inputs[1::-1])[: 1 if len(node.inputs) > 2 else 2]:
        conv = editor.producer(source, "Conv", only_use=True) if is_constant(other) else None
        weight = array_of(conv.inputs[1]) if conv else None
        if conv is None or weight is None or weight.dtype.kind != "f":
            continue
        bias = array_of(conv.inputs[2]) if any(conv.inputs[2:]) else np.zeros(weight.shape[0])
        if bias is None or (found := _affine(node, other, weight)) is None:
            continue
        scale, shift = found
        with np.errstate(all="ignore"):
            scaled = (weight * scale.reshape(-1, *[1] * (weight.ndim - 1))).astype(weight.dtype)
            shifted = (bias * scale + shift).astype(weight.dtype)
        if np.isfinite(scaled).all() and np.isfinite(shifted).all():
            weights = (
                conv.inputs[1] if node.op_type == "Add" else editor.constant(scaled, f"{conv.inputs[1].name}_scaled")
            )
            inputs = [conv.inputs[0], weights, editor.constant(shifted, f"{conv.inputs[1].name}_bias")]
            node.name = conv.name
            node.resize_outputs(1)
            return rewrite(node, "Conv", inputs, conv)
    return None


def padding_into_convolution(editor: Editor, node: Node) -> Result:
    pad = editor.producer(node.inputs[0], "Pad") if node.op_type == "Conv" else None
    given = attributes(node)
    if pad is None or any(pad.inputs[3:]) or given.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    pads, fill = argument(pad, 1, "pads"), argument(pad, 2, "value", 0)
    if not pads or fill not in (0, [0]) or attributes(pad).get("mode", "constant") != "constant":
        return None
    rank = len(pads) // 2
    if min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    spatial = np.add(pads[2:rank] + pads[rank + 2 :], given.get("pads", 0)).tolist()
    return rewrite(node, "Conv", [pad.inputs[0], *node.inputs[1:]], node, pads=spatial)


def into_gemm(editor: Editor, node: Node) -> Result:
    """A MatMul of two matrices, and a bias."""
    if node.op_type != "Add" or editor.opset < 7:
        return None
    facts = editor.facts
    for source, bias in (node.inputs, node.inputs[::-1]):
        matmul, dtype = editor.producer(source, "MatMul", only_use=True), facts.dtype(source)
        if matmul and dtype and dtype.is_float and is_constant(bias):
            are_matrices = all(len(facts.shape(value) or ()) == 2 for value in matmul.inputs)
            if are_matrices and facts.shape(source) == facts.shape(node.outputs[0]):
                return rewrite(node, "Gemm", [*matmul.inputs, bias])
    return None
