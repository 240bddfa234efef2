"""Makes a model for one frame take a batch, by running it once for each frame."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tactica.onnx_model import graphs

_Shape = tuple[int, ...]


def frame_by_frame(model: onnx.ModelProto, shapes: Mapping[str, _Shape]) -> None:
    """Put the model's nodes in a Loop over the batch. `shapes` has those of its inputs and outputs for one frame."""
    graph, node, value = model.graph, helper.make_node, helper.make_tensor_value_info
    own = {name: f"{name} (one frame)" for name in shapes}
    for inner in graphs.walk(graph.node):
        inner.input[:], inner.output[:] = ([own.get(n, n) for n in names] for names in (inner.input, inner.output))
    for block in graphs.nested(graph)[1:]:
        for declared in (*block.input, *block.output, *block.initializer):
            declared.name = own.get(declared.name, declared.name)
    for weight in graph.initializer:
        weight.name = own.get(weight.name, weight.name)

    def constant(name: str, numbers: _Shape | int) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(numbers, np.int64), name))
        return name

    taking, joining = [], []
    for given in graph.input:
        name, taken = given.name, f"{given.name} (taken)"
        taking.append(node("Gather", [name, "(frame)"], [taken]))
        taking.append(node("Reshape", [taken, constant(f"{name} (shape)", shapes[name])], [own[name]]))
    stacks = [f"{output.name} (stacked)" for output in graph.output]
    for output, stack in zip(graph.output, stacks, strict=True):
        joined = constant(f"{output.name} (shape)", (-1, *shapes[output.name][1:]))
        joining.append(node("Reshape", [stack, joined], [output.name]))
    for declared in (*graph.input, *graph.output):
        dims: list[int | str] = ["batch", *shapes[declared.name][1:]]
        declared.type.CopyFrom(helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, dims))
    body = helper.make_graph(
        [*taking, *graph.node, node("Identity", ["(going)"], ["(goes on)"])],
        "one frame",
        [value("(frame)", TensorProto.INT64, []), value("(going)", TensorProto.BOOL, [])],
        [
            value("(goes on)", TensorProto.BOOL, []),
            *(value(own[y.name], y.type.tensor_type.elem_type, shapes[y.name]) for y in graph.output),
        ],
    )
    del graph.node[:]
    graph.node.append(node("Shape", [graph.input[0].name], ["(batch shape)"]))
    graph.node.append(node("Gather", ["(batch shape)", constant("(first)", 0)], ["(frames)"]))
    graph.node.extend([node("Loop", ["(frames)", ""], stacks, "frame by frame", body=body), *joining])
