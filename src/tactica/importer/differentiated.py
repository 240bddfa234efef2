"""A Gradient node names tensors of the graph around it. This gives it that part of the graph as a body."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from tactica.onnx_model.graphs import reads


def _named(node: onnx.NodeProto, attribute: str) -> list[str]:
    texts = (text for a in node.attribute if a.name == attribute for text in (*a.strings, a.s) if text)
    return [text.decode(errors="replace") for text in texts]


def _lacks_body(node: onnx.NodeProto) -> bool:
    is_gradient = node.op_type == "Gradient" and node.domain == "ai.onnx.preview.training"
    return is_gradient and not any(attribute.HasField("g") for attribute in node.attribute)


def with_bodies(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    if not any(map(_lacks_body, nodes)):
        return nodes
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}

    def completed(node: onnx.NodeProto) -> onnx.NodeProto:
        inputs, outputs = [*_named(node, "xs"), *_named(node, "zs")], _named(node, "y")
        pending, kept = list(outputs), dict[int, onnx.NodeProto]()
        while pending:
            if (name := pending.pop()) not in inputs and name in makers and makers[name] not in kept:
                maker = kept[makers[name]] = onnx.NodeProto.FromString(nodes[makers[name]].SerializeToString())
                maker.output[:] = ["" if output in inputs else output for output in maker.output]
                pending += [*reads(maker), *(_named(maker, "y") if _lacks_body(maker) else ())]
        takes, gives = (list(map(onnx.helper.make_empty_tensor_value_info, names)) for names in (inputs, outputs))
        body = onnx.helper.make_graph([kept[position] for position in sorted(kept)], "differentiated", takes, gives)
        result = onnx.NodeProto.FromString(node.SerializeToString())
        result.attribute.append(onnx.helper.make_attribute("body", body))
        return result

    return [completed(node) if _lacks_body(node) else node for node in nodes]
