"""Puts a quantizer before each operand of the products that gain from eight bits.

An engine keeps the model as it came and the ranges among its options, so this runs for each plan. Weights are
quantized by steps of the graph, at load, which leaves them replaceable.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from tactica.importer.ops.quantized import INTERNAL
from tactica.ir import dtypes
from tactica.ir.dtypes import BF16, E4M3FN, F16, F32, I8, DType
from tactica.onnx_model.reader import Recipe
from tactica.passes.eight_bit import DEPTH_MULTIPLE, listed
from tactica.report import BuildReport

EIGHT_BIT = {"int8": I8, "fp8": E4M3FN}
_STANDARD = ("", "ai.onnx")
_NARROWABLE = (F32, F16, BF16)


class Site(NamedTuple):
    """A product of an activation with weights."""

    position: int
    label: str
    activation: str
    filter_axis: int


def _attribute(node: onnx.NodeProto, name: str) -> object:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), None)


def _weight_shape(name: str, recipe: Recipe, makers: Mapping[str, onnx.NodeProto]) -> tuple[int, ...] | None:
    """That of a float weight, which exporters may share through Identity, and transpose or cast in the graph."""
    flips = False
    for _ in range(8):
        if name in recipe.weights:
            array = recipe.weights[name]
            usable = dtypes.from_numpy(array.dtype) in _NARROWABLE and (array.ndim == 2 or not flips)
            return array.shape[:: -1 if flips else 1] if usable else None
        node = makers.get(name)
        if node is None or node.domain not in _STANDARD or len(node.input) != 1:
            break
        if node.op_type == "Transpose" and _attribute(node, "perm") in (None, [1, 0]):
            flips = not flips
        elif node.op_type != "Identity" and (node.op_type, _attribute(node, "to")) != ("Cast", onnx.TensorProto.FLOAT):
            break
        name = node.input[0]
    return None


def find_sites(recipe: Recipe) -> list[Site]:
    """Those whose depth suits the tensor cores, which leaves out stems and depthwise convolutions."""
    nodes = recipe.model.graph.node
    makers = {name: node for node in nodes for name in node.output}
    sites = []
    for position, node in enumerate(nodes):
        if node.domain not in _STANDARD or node.op_type not in ("Conv", "Gemm", "MatMul") or len(node.input) < 2:
            continue
        shape = _weight_shape(node.input[1], recipe, makers)
        if shape is None or len(shape) < 2 or (len(shape) > 2) != (node.op_type == "Conv") or not node.output:
            continue
        axis = 0 if node.op_type == "Conv" or _attribute(node, "transB") else 1
        if node.input[0] not in recipe.weights and 0 not in shape and shape[1 - axis] % DEPTH_MULTIPLE == 0:
            sites.append(Site(position, node.name or f"{node.op_type} -> {node.output[0]}", node.input[0], axis))
    return sites


def _pools_before(graph: onnx.GraphProto, sites: Sequence[Site]) -> Iterator[tuple[onnx.NodeProto, Site]]:
    """The pools that nothing reads once the sites read their quantizers, each with such a site moved to its place.

    Rounding keeps values in order, so doing it before a maximum too changes nothing, and halves what is stored.
    """
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # A subgraph may read any tensor.
    read = {*(name for node in graph.node for name in node.input), *(output.name for output in graph.output)}
    quantized = {site.activation: site for site in sites if site.activation not in read}
    for position, node in enumerate(graph.node):
        is_pool = node.op_type == "MaxPool" and node.domain in _STANDARD and len(node.input) == len(node.output) == 1
        if is_pool and node.output[0] in quantized:
            yield node, quantized[node.output[0]]._replace(position=position)


def _inserted(recipe: Recipe, sites: Sequence[Site], ranges: Mapping[str, float], dtype: DType) -> Recipe:
    model = onnx.ModelProto()
    model.CopyFrom(recipe.model)
    graph, to = model.graph, helper.np_dtype_to_tensor_dtype(dtype.numpy)
    taken = {*recipe.weights, *(name for node in graph.node for name in (*node.input, *node.output))}
    made: dict[tuple[str, int | None], str] = {}
    before: dict[int, list[onnx.NodeProto]] = {}

    def rounded(site: Site, name: str, axis: int | None) -> str:
        """For the node at the site's position. An activation takes the range of the site's."""
        if (name, axis) not in made:
            new = f"{name} in {dtype}"
            while new in taken:
                new += "'"
            taken.add(new)
            how = {"peak": ranges[site.activation]} if axis is None else {"axis": axis}
            node = helper.make_node("Requantize", [name], [new], f"{site.label}/quantize", domain=INTERNAL, to=to)
            node.attribute.extend(helper.make_attribute(key, value) for key, value in how.items())
            before.setdefault(site.position, []).append(node)
            made[name, axis] = new
        return made[name, axis]

    for site in sites:
        inputs = graph.node[site.position].input
        inputs[0], inputs[1] = rounded(site, inputs[0], None), rounded(site, inputs[1], site.filter_axis)
    if dtype is I8:
        # A kernel stores one tensor, so a residual sum reads the same bytes as the convolution beside it.
        shared = {site.activation for site in sites if graph.node[site.position].op_type == "Conv"}
        for node in graph.node:
            if node.op_type in ("Add", "Sum") and node.domain in _STANDARD:
                node.input[:] = [made[name, None] if name in shared else name for name in node.input]
    for pool, site in _pools_before(graph, sites):
        if (pool.input[0], None) not in made:
            pool.input[0] = rounded(site, pool.input[0], None)
    nodes = [new for position, node in enumerate(graph.node) for new in (*before.get(position, ()), node)]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output))
    model.opset_import.append(helper.make_opsetid(INTERNAL, 1))
    return dataclasses.replace(recipe, model=model)


def with_quantizers(
    recipe: Recipe,
    precision: str,
    ranges: Mapping[str, float],
    native: Collection[DType],
    simulate: bool,
    pinned: Collection[str],
    report: BuildReport,
) -> Recipe:
    """`native` are the types that the device multiplies. With `simulate`, others are rounded to all the same."""
    dtype = EIGHT_BIT.get(precision)
    if dtype is None or not ranges:
        return recipe
    if dtype not in native and not simulate:
        report.fall_back(f"There are no {precision} kernels for this GPU, so the engine uses fp16 instead.")
        return recipe
    sites = [site for site in find_sites(recipe) if site.label not in pinned]
    if unknown := [site.label for site in sites if not ranges.get(site.activation)]:
        report.fall_back(f"These nodes are not quantized, since their input has no range, or 0: {listed(unknown)}.")
    return _inserted(recipe, [site for site in sites if ranges.get(site.activation)], ranges, dtype)
