"""Writes a network's layers as one ONNX model."""

from __future__ import annotations

import onnx
from onnx import helper

from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe

from .control import Assembler, IAssertionLayer
from .records import ITensor, Records
from .writer import OPSETS, type_code

_FUNCTIONS = "tactica.layers"
_IR_VERSION = 11
_SAME_IN_EVERY_OPSET = ("Constant", "Conv", "ConvTranspose", "MatMul")


def _isolate(model: onnx.ModelProto, node: onnx.NodeProto) -> None:
    """Make a node a call of a function, which can have another opset than the parsed model."""
    opsets = [helper.make_opsetid(*entry) for entry in OPSETS.items()]
    reads, name = graphs.reads(node), f"{node.op_type}{len(model.functions)}"
    model.functions.append(helper.make_function(_FUNCTIONS, name, reads, list(node.output), [node], opsets))
    node.CopyFrom(helper.make_node(name, reads, list(node.output), node.name, domain=_FUNCTIONS))


def _in_file_order(nodes: list[onnx.NodeProto], parsed: Recipe | None) -> list[onnx.NodeProto]:
    """Parsed nodes keep their order where they can, since it decides how long tensors live."""
    place = {name: at for at, node in enumerate(parsed.model.graph.node if parsed else ()) for name in node.output}
    return graphs.in_order(
        sorted(nodes, key=lambda node: place.get(next(filter(None, node.output)), len(nodes) + len(place)))
    )


def assemble(network: Records, parsed: Recipe | None) -> tuple[Recipe, dict[ITensor, str]]:
    """The model without its outputs, and what the tensors of its main graph are called in it."""
    tensors = network._tensors.values()
    nested = graphs.nested(parsed.model.graph) if parsed else []
    taken = {*network._tensors, *(tensor.name for tensor in tensors), *(n for g in nested for n in graphs.defined(g))}
    assembler = Assembler(network, {*taken, *(parsed.weights if parsed else ())})
    w, names = assembler.w, assembler.names
    assembler.write(network._outputs)
    names.update({tensor: tensor._key for tensor in tensors if tensor._layer is None})
    for tensor in network._outputs:
        if names[tensor] in w.weights:  # The weight keeps its own name, for a refit.
            names[tensor] = w.Identity(names[tensor])
    for layer in network._layers:
        if isinstance(layer, IAssertionLayer):
            first = network._outputs[0]
            names[first] = layer._guarding(w, names[first], *assembler.values(layer._reads()))

    model = onnx.ModelProto(ir_version=_IR_VERSION)
    if parsed:
        model.CopyFrom(parsed.model)
        del model.graph.node[:], model.graph.input[:]
    model.graph.name = model.graph.name or "network"
    for node in _in_file_order(w.nodes, parsed):
        model.graph.node.add().CopyFrom(node)
    declared = {value.name: value for value in (parsed.model.graph.input if parsed else ())}
    for tensor in network._inputs:
        key, facts = tensor._key, tensor._declared()
        value = declared.get(key) or helper.make_tensor_value_info(key, type_code(facts.dtype), facts.shape)
        model.graph.input.append(value)
    opsets = graphs.opsets_of(model.opset_import)
    if opsets.get("", OPSETS[""]) != OPSETS[""]:
        own = {tensor._key for tensor in tensors if tensor._layer is not None and tensor._layer._source is not None}
        for node in model.graph.node:
            if not node.domain and own.isdisjoint(node.output) and node.op_type not in _SAME_IN_EVERY_OPSET:
                _isolate(model, node)
    used = {node.domain for node in graphs.walk(model.graph.node)} - opsets.keys()
    model.opset_import.extend(helper.make_opsetid(domain, OPSETS.get(domain, 1)) for domain in sorted(used))
    return Recipe(model, (parsed.weights if parsed else {}) | w.weights), names
