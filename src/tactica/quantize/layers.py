"""Finds the GEMMs and convolutions that gain from eight bits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from tactica.ir import dtypes
from tactica.ir.dtypes import BF16, F16, F32
from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe
from tactica.passes.eight_bit import K_MULTIPLE

_QUANTIZABLE = (F32, F16, BF16)
_MAX_NODES_AFTER_WEIGHT = 8


class Layer(NamedTuple):
    """A Conv, Gemm or MatMul node that multiplies an activation by a weight."""

    position: int
    label: str
    activation: str
    weight_name: str
    weight: graphs.Array
    """As the node reads it."""
    filter_axis: int
    channel_axis: int | None
    """The activation's axis that matches the weight's input channels. None for a grouped convolution."""
    flops_per_element: float
    """For each element of the activation."""

    @property
    def channels(self) -> int:
        return int(self.weight.shape[1 - self.filter_axis])


def _weight(name: str, recipe: Recipe, producers: Mapping[str, onnx.NodeProto]) -> tuple[str, graphs.Array] | None:
    """The float weight behind a name. Exporters share weights through Identity, and transpose or cast them."""
    transposed = False
    for _ in range(_MAX_NODES_AFTER_WEIGHT):
        if name in recipe.weights:
            array = recipe.weights[name]
            usable = dtypes.from_numpy(array.dtype) in _QUANTIZABLE and (array.ndim == 2 or not transposed)
            return (name, np.transpose(array) if transposed else array) if usable else None
        node = producers.get(name)
        if node is None or not graphs.is_standard(node) or len(node.input) != 1:
            break
        attributes = graphs.attributes(node)
        if node.op_type == "Transpose" and attributes.get("perm") in (None, [1, 0]):
            transposed = not transposed
        elif node.op_type != "Identity" and (node.op_type, attributes.get("to")) != ("Cast", onnx.TensorProto.FLOAT):
            break
        name = node.input[0]
    return None


def find_layers(recipe: Recipe) -> list[Layer]:
    """The layers whose K suits the tensor cores, which leaves out image stems and depthwise convolutions."""
    nodes = recipe.model.graph.node
    producers = {name: node for node in nodes for name in node.output}
    layers = []
    for position, node in enumerate(nodes):
        if graphs.operator(node) not in ("Conv", "Gemm", "MatMul") or len(node.input) < 2 or not node.output:
            continue
        found = _weight(node.input[1], recipe, producers)
        if found is None or node.input[0] in recipe.weights:
            continue
        (name, weight), attributes, is_conv = found, graphs.attributes(node), node.op_type == "Conv"
        filter_axis = 0 if is_conv or attributes.get("transB") else 1
        if weight.ndim < 2 or (weight.ndim > 2) != is_conv or not weight.size:
            continue
        channels, groups = weight.shape[1 - filter_axis], attributes.get("group", 1)
        if channels % K_MULTIPLE == 0:
            axis = None if groups != 1 else 1 if is_conv else 0 if attributes.get("transA") else -1
            flops = 2 * weight.size / max(channels * groups * math.prod(attributes.get("strides", ())), 1)
            layers.append(Layer(position, graphs.label(node), node.input[0], name, weight, filter_axis, axis, flops))
    return layers


def by_activation(layers: list[Layer]) -> dict[str, list[Layer]]:
    """Layers that read one activation, such as Q, K and V, share its quantizer and are decided together."""
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.activation, []).append(layer)
    return groups


def shared_channel_axis(readers: list[Layer]) -> int | None:
    """The axis on which an activation can be smoothed, if all of its layers sum over the same one."""
    first, *others = {layer.channel_axis for layer in readers}
    return None if others else first
