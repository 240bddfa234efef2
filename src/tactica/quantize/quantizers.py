"""Puts a quantizer before each operand of the layers that run in eight bits.

An engine keeps the model as it came, and its `Quantization` among its options, so this runs for each plan. Weights are
quantized by steps of the graph, at load, which leaves them replaceable.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from tactica.errors import Error, listed
from tactica.importer.ops.quantized import INTERNAL
from tactica.ir.dtypes import E4M3FN, I8, DType
from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe
from tactica.report import BuildReport

from .layers import Layer, by_activation, find_layers, shared_channel_axis
from .settings import OTHER_CHANNELS, Quantization

EIGHT_BIT = {"int8": I8, "fp8": E4M3FN}


def _smoothing(name: str, readers: list[Layer], quantization: Quantization) -> dict[str, list[float]]:
    """The quantizers' attribute that gives each channel's range as a share of the whole tensor's."""
    limits = quantization.channel_ranges.get(name)
    if not limits:
        return {}
    channels, peak = list(map(str, range(readers[0].channels))), quantization.ranges[name]
    fits = OTHER_CHANNELS in limits and limits.keys() <= {*channels, OTHER_CHANNELS} and min(limits.values()) > 0
    if not fits or shared_channel_axis(readers) is None:
        raise Error(f"the channel ranges of {name!r} do not fit its {len(channels)} channels. Calibrate again.")
    return {"smoothing": [limits.get(channel, limits[OTHER_CHANNELS]) / peak for channel in channels]}


class Inserter:
    """Edits a copy of a model. With `switched`, each activation's quantizers obey a new boolean input."""

    def __init__(self, recipe: Recipe, quantization: Quantization, dtype: DType, switched: bool) -> None:
        self._recipe, self._quantization, self._dtype, self._switched = recipe, quantization, dtype, switched
        self._model = copy.deepcopy(recipe.model)
        self._graph = self._model.graph
        self._taken = {
            *recipe.weights,
            *(name for graph in graphs.nested(self._graph) for name in graphs.defined(graph)),
        }
        self._before: dict[int, list[onnx.NodeProto]] = {}
        self._weights: dict[tuple[str, int, str | None], str] = {}
        self.switches: dict[str, str] = {}
        """Each activation's boolean input, by which any set of layers can be quantized at run time."""

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def _add(self, operator: str, source: str, results: int, layer: Layer, **attributes: Any) -> Sequence[str]:
        """Put a quantizer before a layer, and give the names of its results."""
        inputs = [source, *([self.switches[layer.activation]] if self._switched else [])]
        outputs = [self._fresh(f"{source} in {self._dtype}") for _ in range(results)]
        to = helper.np_dtype_to_tensor_dtype(self._dtype.numpy)
        node = helper.make_node(
            operator, inputs, outputs, f"{layer.label}/quantize", None, INTERNAL, to=to, **attributes
        )
        self._before.setdefault(layer.position, []).append(node)
        return outputs

    def _activation(self, source: str, layer: Layer, smoothing: Mapping[str, Any], **more: Any) -> Sequence[str]:
        """`source` takes the ranges of the layer's own activation."""
        axis = {"channel_axis": layer.channel_axis} if smoothing else {}
        peak = float(self._quantization.ranges[layer.activation])
        zero = self._quantization.zero_points.get(layer.activation, 0)
        return self._add("QuantizeActivation", source, 2, layer, peak=peak, zero=zero, **smoothing, **axis, **more)

    def _quantize(self, name: str, readers: list[Layer], smoothing: Mapping[str, Any]) -> str:
        """Quantize the operands of one activation's layers, and give the name of its dequantized value."""
        if self._switched:
            self.switches[name] = self._fresh(f"quantize {name}")
            self._graph.input.append(helper.make_tensor_value_info(self.switches[name], onnx.TensorProto.BOOL, []))
        operand, dequantized = self._activation(name, readers[0], smoothing)
        for layer in readers:
            inputs = self._graph.node[layer.position].input
            key = inputs[1], layer.filter_axis, name if smoothing or self._switched else None
            if key not in self._weights:
                (self._weights[key],) = self._add("QuantizeWeight", inputs[1], 1, layer, axis=key[1], **smoothing)
            inputs[0], inputs[1] = operand, self._weights[key]
        return dequantized

    def insert(self, layers: list[Layer]) -> Recipe:
        graph, groups = self._graph, by_activation(layers)
        smoothing = {name: _smoothing(name, readers, self._quantization) for name, readers in groups.items()}
        dequantized = {name: self._quantize(name, readers, smoothing[name]) for name, readers in groups.items()}
        convolved = {layer.activation for layer in layers if layer.weight.ndim > 2}
        for node in graph.node:
            # A kernel stores one tensor, so a residual Add reads the same bytes as the convolution beside it.
            if self._dtype is I8 and graphs.operator(node) in ("Add", "Sum"):
                node.input[:] = [dequantized[name] if name in convolved else name for name in node.input]
        read = {*(name for node in graph.node for name in graphs.reads(node)), *graphs.output_names(self._model)}
        for position, node in enumerate(graph.node):
            # Rounding keeps values in order, so rounding before a MaxPool too changes nothing, and halves its input.
            if graphs.operator(node) == "MaxPool" and len(node.input) == len(node.output) == 1:
                name = node.output[0]
                if name in convolved and name not in read and node.input[0] not in groups:
                    layer = groups[name][0]._replace(position=position)
                    # Inside the pool's reduction, a NaN would go unnoticed.
                    node.input[0] = self._activation(node.input[0], layer, smoothing[name], stored=1)[1]
        nodes = [new for position, node in enumerate(graph.node) for new in (*self._before.get(position, ()), node)]
        graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output))
        self._model.opset_import.append(helper.make_opsetid(INTERNAL, 1))
        return dataclasses.replace(self._recipe, model=self._model)


def with_quantizers(
    recipe: Recipe,
    precision: str,
    quantization: Quantization,
    native: Collection[DType],
    simulate: bool,
    is_pinned: Callable[[str], object],
    report: BuildReport,
) -> Recipe:
    """`native` are the types that the device multiplies. With `simulate`, others are rounded to all the same."""
    dtype, ranges = EIGHT_BIT.get(precision), quantization.ranges
    if dtype is None or not ranges:
        return recipe
    if dtype not in native and not simulate:
        needs = " They need sm_89 or later, and NVRTC 12.4." * (precision == "fp8")
        report.fall_back(f"There are no {precision} kernels for this GPU, so the engine uses fp16 instead.{needs}")
        return recipe
    unpinned = (layer for layer in find_layers(recipe) if not is_pinned(layer.label))
    layers = [layer for layer in unpinned if layer.activation not in quantization.unquantized]
    if unknown := [layer.label for layer in layers if not ranges.get(layer.activation)]:
        names = listed(unknown)
        report.fall_back(f"These nodes are not quantized, since their input has no range, or 0: {names}.")
    ranged = [layer for layer in layers if ranges.get(layer.activation)]
    return Inserter(recipe, quantization, dtype, switched=False).insert(ranged)
